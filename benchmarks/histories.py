#!/usr/bin/env python3
"""Generate histories of edits, runs and reports, and judge each step against plain pytest.

No run may be green where plain pytest is red, drop a failed attempt, lose a file of the user's, or
store a secret. A seed fixes a project and its steps. The version under test is the one that this
Python imports: to try another, put its src/ on PYTHONPATH.
"""

import argparse
import inspect
import os
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from histories_dice import Dice
from histories_machine import Machine
from histories_steps import History

import nox_tiers

SOURCE = Path(nox_tiers.__file__).parents[1]
CAN_IGNORE = "ignore" in inspect.signature(nox_tiers.Tier).parameters
# A product that is always red has no false green. More needless reds than this fail the benchmark.
MOST_NEEDLESS_REDS = 0.05


def try_seed(seed, scratch, options):
    dice = Dice(seed, options.python, CAN_IGNORE)
    folder = scratch / str(seed)
    bytecode = Path(sys.pycache_prefix or scratch / "bytecode")
    history = History(Machine(folder, dice.design, SOURCE, bytecode), dice.first_state())
    try:
        dice.play(history)
    except TimeoutError as error:
        history.add_faults([f"hang: {error}"])
    findings = history.findings
    if options.keep and (findings.faults or findings.needless_reds):
        kept = options.keep / str(seed)
        ignore = shutil.ignore_patterns("tmp", "leases")  # these can hold sockets
        shutil.copytree(folder, kept, symlinks=True, ignore=ignore, dirs_exist_ok=True)
        (kept / "output.log").write_text("\n".join(history.screens))
    shutil.rmtree(folder)
    return findings


def show(seed, findings):
    print(f"seed {seed}:", *findings.faults, *findings.needless_reds, sep="\n  ")
    for number, step in enumerate(findings.steps, 1):
        print(f"    {number}. {step}", flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=20, metavar="N")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="of the first history")
    parser.add_argument("--jobs", type=int, default=2, metavar="J", help="histories at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave those with a finding here")
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        type=lambda path: str(Path(path).absolute()),
        metavar="PATH",
        help="another version of Python, with nox-tiers installed, that histories may change to",
    )
    options = parser.parse_args()
    if options.histories < 1 or options.jobs < 1:
        parser.error("--histories and --jobs must be at least 1")
    for python in options.python:
        if not shutil.which(python):
            parser.error(f"{python} is not a program")
    return options


def main():
    options = parse_options()
    seeds = range(options.first, options.first + options.histories)
    totals, kinds = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        tried = pool.map(lambda seed: try_seed(seed, Path(scratch).resolve(), options), seeds)
        for seed, findings in zip(seeds, tried, strict=True):
            totals.update(calls=findings.calls, faulty=int(bool(findings.faults)))
            totals.update(due=findings.due_greens, needless=len(findings.needless_reds))
            kinds.update({fault.partition(":")[0] for fault in findings.faults})
            if findings.faults or findings.needless_reds:
                show(seed, findings)
    cpu_seconds = sum(os.times()[:4])  # of this process and its children
    print(
        f"{len(seeds):,} histories with {totals['calls']:,} calls of nox took "
        f"{cpu_seconds / len(seeds):.1f} CPU-seconds each. "
        f"{totals['faulty']:,} have a fault."
    )
    for kind, count in kinds.most_common():
        print(f"  {kind}: {count:,}")
    print(f"Of {totals['due']:,} calls with no reason to be red, {totals['needless']:,} were.")
    sys.exit(int(totals["faulty"] > 0 or totals["needless"] > MOST_NEEDLESS_REDS * totals["due"]))


if __name__ == "__main__":
    main()
