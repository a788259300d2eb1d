"""Suites that nobody has tuned: what nox-tiers makes of them by measuring.

    python benchmarks/unedited.py auto     # devices="auto" against perfect marks
    python benchmarks/unedited.py cores    # CPU-bound tests with a slow import, against pytest
    python benchmarks/unedited.py cores --checkout FOLDER --python PYTHON [-- PYTEST_ARGUMENTS]

`auto` runs on the tests' stand-in driver: the tests sleep, and hold memory that it counts.
`cores` declares two cards, and gives each test a claim of 2 GiB.
"""

import argparse
import ast
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from suite import ENGINE

DRIVER = Path(__file__).resolve().parents[1] / "tests" / "support" / "fake_nvml"
NOXFILE = "import nox_tiers\n\nnox_tiers.register()\n"
SESSIONS = 'from nox_tiers import *\n\nl2 = Tier("l2")\nsuite = Suite("s", paths=["tests"], {})\n'
ON_THE_DRIVER = """\
import time
from contextlib import ExitStack
import pytest
from fake_memory import taking

{mark}
@pytest.mark.parametrize("seconds", {times})
def test_case(seconds):
    with ExitStack() as held:
        for device in range({devices}):
            held.enter_context(taking({gib}, device))
        time.sleep(seconds)
        with taking({spike}):
            pass
"""
BUSY = """\
import pytest
import engine

@pytest.mark.parametrize("case", range({cases}))
def test_case(case):
    engine.work_for({seconds})
"""
CLAIMS = """
def pytest_itemcollected(item):
    import pytest
    item.add_marker(pytest.mark.devices(1, memory="2GiB"))
"""


def write(root, files):
    for name, text in {"noxfile.py": NOXFILE, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def timed(label, root, command, **env):
    env = os.environ | {"NOX_TIERS_LOCK_DIR": str(root / "leases")} | env
    began = time.perf_counter()
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    counts = [line for line in done.stdout.splitlines() if " passed" in line][-1:]
    print(f"{label:28}{seconds:7.1f} s  status {done.returncode}  {''.join(counts)}", flush=True)
    return seconds


def auto(options):
    walls = {}
    for marked in (True, False):
        dice, files = random.Random(options.seed), {}
        for number in range(40):
            devices, gib = dice.choices([(1, dice.uniform(1, 18)), (1, 60), (2, 45)], [17, 2, 1])[0]
            spike = round(dice.choice([0, 0, 0.1 * gib]), 1)
            need = f', memory="{gib + spike + 0.3:.1f}GiB"' if gib < 40 else ""
            files[f"tests/test_{number}.py"] = ON_THE_DRIVER.format(
                mark=f"@pytest.mark.devices({devices}{need})" * marked,
                times=[round(dice.uniform(0.2, 1.5), 2) for _ in range(dice.randint(2, 6))],
                devices=devices,
                gib=round(gib, 1),
                spike=spike,
            )
        with tempfile.TemporaryDirectory() as folder:
            root, name = Path(folder), "perfect marks" if marked else "auto"
            files["sessions/ci.py"] = SESSIONS.format("" if marked else 'devices="auto"')
            write(root, files | {"nvml.json": '{"gpus": [{}, {}, {}, {}, {}, {}, {}, {}]}'})
            path = os.pathsep.join(filter(None, [str(DRIVER), os.environ.get("PYTHONPATH")]))
            env = {"FAKE_NVML": str(root / "nvml.json"), "PYTHONPATH": path}
            command = [sys.executable, "-m", "nox", "-s", "l2"]
            walls[marked] = [timed(f"{name}, run {n}", root, command, **env) for n in (1, 2, 3)]
    for run in (1, 2):
        print(f"run {run + 1}: {walls[False][run] / walls[True][run]:.2f} x perfect marks")


def cores(options):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "project"
        if options.checkout:
            shutil.copytree(options.checkout, root)
            if (root / "src").is_dir():  # The tests must import the copy, which --edit changes.
                os.environ["PYTHONPATH"] = str(root / "src")
        else:
            test = BUSY.format(cases=5, seconds=options.seconds)
            files = {f"tests/test_{number}.py": test for number in range(24)}
            write(root, files | {"engine.py": ENGINE.format(shared=1.5)})
        write(root, {"sessions/ci.py": SESSIONS.format("")})
        with (root / "conftest.py").open("a") as conftest:
            conftest.write(CLAIMS)
        timed("compiling", root, [options.python, "-m", "pytest", "--collect-only", "tests"])
        first = run_nox(options, root, "with no timings")
        whole = race(options, root, "with timings", ["tests"])
        print(f"  with no timings, once: {first / whole:.2f} x")
        if options.file:
            race(options, root, "on one file", [options.file], options.file)
        if options.edit:
            narrowed_by_usage(options, root)


def race(options, root, label, paths, *arguments):
    """Alternate nox-tiers with the better of one pytest and xdist, and return the peer's time."""
    pytest = [options.python, "-m", "pytest", "-q", *paths, *options.arguments]
    count = len(os.sched_getaffinity(0))
    peers = {"one pytest": pytest, f"pytest -n {count}": [*pytest, f"-n{count}"]}
    seconds, better = min((timed(name, root, peers[name]), name) for name in peers)
    theirs, ours = [seconds], [run_nox(options, root, label, *arguments)]
    for _ in range(options.repeats - 1):
        theirs.append(timed(better, root, peers[better]))
        ours.append(run_nox(options, root, label, *arguments))
    print(f"  {label}: {median(ours) / median(theirs):.2f} x {better}, {median(theirs):.1f} s")
    return median(theirs)


def run_nox(options, root, label, *arguments):
    nox = [options.python, "-m", "nox", "-s", "l2", "--", *arguments, *options.arguments]
    return timed(f"nox-tiers {label}", root, nox, NOX_TIERS_DEVICES=options.devices)


def narrowed_by_usage(options, root):
    """Record usage, edit one function, and race pytest on just the tests that usage picks."""
    run_nox(options, root, "recording", "--record-usage")
    file, _, name = options.edit.partition("::")
    tree = ast.parse((root / file).read_text())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    last = next(function for function in functions if function.name == name).body[-1]
    lines = (root / file).read_text().splitlines(keepends=True)
    lines.insert(last.lineno - 1, " " * last.col_offset + "str()\n")
    (root / file).write_text("".join(lines))
    out = root.parent / "out"
    run_nox(options, root, "to list the tests", "--select=usage", f"--out={out}")
    ids = [row["id"] for row in json.loads((out / "result.json").read_text())["tests"]]
    race(options, root, "by usage", [test for test in ids if "::" in test], "--select=usage")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=["auto", "cores"])
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.2, help="of a core, for each test")
    parser.add_argument("--checkout", type=Path, help="a project with tests/, which is copied")
    parser.add_argument("--python", default=sys.executable, help="one that can run its tests")
    parser.add_argument("--devices", default="2xH100:80GiB", help="declared cards, or cpu")
    parser.add_argument("--repeats", type=int, default=3, help="of each race, for its medians")
    parser.add_argument("--file", help="also time a run of this one test file")
    parser.add_argument("--edit", metavar="FILE::FUNCTION", help="also time selection by usage")
    options = parser.parse_intermixed_args()
    {"auto": auto, "cores": cores}[options.name](options)


if __name__ == "__main__":
    main()
