"""Say what to change to save time, the largest saving first. It edits nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.earlier_runs import advise_on_history
from nox_tiers.advice.including import advise_including
from nox_tiers.advice.model_use import advise_swapping
from nox_tiers.advice.over_budget import advise_on_budget
from nox_tiers.advice.packing import advise_learning, advise_memory
from nox_tiers.advice.survey import Survey, survey
from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.cli.running.preparing import prepare
from nox_tiers.host.inventory import find_machine
from nox_tiers.plan.estimates import by_group
from nox_tiers.plan.job import Request
from nox_tiers.plan.manifest import Demand
from nox_tiers.plan.quarantines import quarantined
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.timings import learning
from nox_tiers.plan.timings.format import Timings
from nox_tiers.project.specs import Project
from nox_tiers.results.folders import find_folders, read_each_run_once
from nox_tiers.results.history import local
from nox_tiers.results.history.access import read_snapshot
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Result
from nox_tiers.storage import to_json
from nox_tiers.terminal_text import indented, one_line, show, warn
from nox_tiers.units import count_of
from nox_tiers.wording import check_name, listing

_MOST_SHOWN = 50


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_argument(
        "folders",
        nargs="*",
        metavar="DIR",
        type=Path,
        help="run folders, such as CI's; default: the latest local runs",
    )
    parser.add_argument("--tier", metavar="NAME", action="append", help="default: every tier")
    parser.add_json()
    options = parser.parse_intermixed_args(call.arguments)
    project, root = call.project, call.project.root
    tiers = list(dict.fromkeys(options.tier or project.tiers))
    for tier in tiers:
        check_name("--tier", tier, project.tiers)
    state_folder(root)
    results, learned = _read_runs(root, options.folders)
    committed = learning.or_empty(learning.read_committed, root, warn)
    from_store = read_snapshot(project).timings
    estimates = by_group(learned, from_store, committed)
    machine = find_machine(os.environ)
    jobs = [job for tier in tiers for job in jobs_of(project, project.tiers[tier])]
    surveyed = survey(project, machine, Request(no_venv=call.no_venv), jobs)
    memory, unmeasured = advise_memory(results, _demands(surveyed))
    advice = [
        *advise_including(project, surveyed.parts, estimates),
        *advise_swapping(project, surveyed.parts, estimates, call.prefix),
        *memory,
        *advise_learning(project, surveyed.parts, results, estimates),
        *advise_on_history(project, results, _unquarantined(project, surveyed)),
    ]
    for name in dict.fromkeys(job.tier.name for job in jobs if job.tier.budget):
        plan = prepare(project, Request(name, no_venv=call.no_venv), machine)
        plan = replace(plan, learned=learned)
        advice += advise_on_budget(plan, project.tiers[name], surveyed, results)
    advice.sort(key=lambda piece: -piece.minutes)
    timed = bool(learned.hardware or from_store.hardware or committed.hardware)
    notes = list(_notes(surveyed, unmeasured, call.prefix, timed=timed))
    if options.json:
        show(to_json({"advice": advice, "notes": notes}, indent=1))
    else:
        show("\n".join([*_blocks(advice), *notes]))
    return 0


def _read_runs(root: Path, folders: Sequence[Path]) -> tuple[list[Result], Timings]:
    """Return the results in the folders, or else the local ones, and the timings of those runs.

    The latest result comes first.
    """
    if not folders:
        return list(local.latest_first(root)), learning.or_empty(learning.read_learned, root, warn)
    results = sorted(
        read_each_run_once(find_folders(folders)),
        key=lambda result: -max(run.info.began for run in result.runs),
    )
    timings = Timings()
    for result in reversed(results):
        learning.absorb_result(timings, result)
    return results, timings


def _demands(surveyed: Survey) -> dict[tuple[str, str], Demand]:
    """Return the demands by test and group, wherever a `memory=` mark could let tests share."""
    return {
        (test.id, part.job.hardware.name): part.routing.demands[test.id]
        for part in surveyed.parts
        if part.job.hardware.share and not part.part.command
        for test in part.selected.tests
        if test.id in part.routing.demands and (test.demand or not part.job.suite.learns_devices)
    }


def _unquarantined(project: Project, surveyed: Survey) -> set[str]:
    tests = set()
    for part in surveyed.parts:
        ids = part.routing.demands.keys()
        tests |= ids - quarantined(project.quarantines, ids, part.job.hardware.name).keys()
    return tests


def _notes(
    surveyed: Survey, unmeasured: Sequence[str], prefix: str, *, timed: bool
) -> Iterator[str]:
    if not timed:
        yield "No timings are recorded yet; run a tier first."
    outcomes = (known for part in surveyed.parts for known in part.routing.known_outcomes)
    if broken := dict.fromkeys(known.id for known in outcomes if known.outcome in FAILING):
        yield one_line(
            f"No advice for these, as they have errors (see `nox -s {prefix}audit`): "
            f"{listing(broken, most=3)}"
        )
    if unmeasured:
        yield (
            f"Memory is not measured for {count_of(len(unmeasured), 'test')}: it can be measured "
            "only on a real device that a test has to itself, as with --serial."
        )


def _blocks(found: Sequence[Advice]) -> Iterator[str]:
    advice = [piece for piece in found if piece.is_worthwhile]
    if not advice:
        yield "Nothing to advise."
    for number, piece in enumerate(advice[:_MOST_SHOWN], start=1):
        heading = f"{number}. {piece.kind}"
        if piece.saves_much:
            heading += f": saves {piece.minutes:,.2f} {piece.measure} minutes a run"
        yield heading
        yield indented(f"{piece.finding}\n-> {piece.edit}") + "\n"
    if len(advice) > _MOST_SHOWN:
        yield f"and {len(advice) - _MOST_SHOWN:,} more; see --json"
