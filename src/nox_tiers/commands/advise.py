"""Say what to change to save time, the largest saving first. It edits nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.moving import advise_moving
from nox_tiers.advice.outlook import look_ahead
from nox_tiers.advice.savings import advise_including, advise_swapping
from nox_tiers.advice.survey import Survey, survey
from nox_tiers.advice.trends import advise_memory, advise_on_history
from nox_tiers.commands.arguments import Call, Parser, check_name
from nox_tiers.commands.folders import state_folder
from nox_tiers.commands.preparing import prepare, warn
from nox_tiers.devices.inventory import find_machine
from nox_tiers.planning.estimates import Estimates
from nox_tiers.planning.jobs import jobs_of
from nox_tiers.records.job import Request
from nox_tiers.records.machine import Machine
from nox_tiers.records.result import Result
from nox_tiers.records.timings import Timings
from nox_tiers.records.units import count_of
from nox_tiers.reports.text import indented, show
from nox_tiers.results import history, timings
from nox_tiers.results.folders import find_folders, read_folder
from nox_tiers.results.storage import to_json
from nox_tiers.runner.execution import describe_machine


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
    tiers = options.tier or list(project.tiers)
    for tier in tiers:
        check_name("--tier", tier, project.tiers)
    state_folder(root)
    results = _results(root, options.folders)
    learned = Timings() if options.folders else timings.or_none(timings.read_learned, root, warn)
    for result in reversed(results) if options.folders else ():
        timings.absorb(learned, timings.timings_in(result))
    committed = timings.or_none(timings.read_committed, root, warn)
    estimates = cache(lambda group: Estimates(learned, committed, hardware=group))
    machine = find_machine(os.environ)
    jobs = [job for tier in tiers for job in jobs_of(project, project.tiers[tier])]
    found = survey(project, machine, Request(no_venv=call.no_venv), jobs)
    memory, unmeasured = advise_memory(results)
    advice = [
        *(each for tier in tiers for each in _moving(call, tier, machine, found, learned, results)),
        *advise_including(project, found.parts, estimates),
        *advise_swapping(project, found.parts, estimates, call.prefix),
        *memory,
        *advise_on_history(results),
    ]
    advice.sort(key=lambda each: -each.minutes)
    notes = (
        []
        if learned.hardware or committed.hardware
        else ["No timings are recorded yet; run a tier first."]
    )
    if unmeasured:
        notes.append(
            f"Memory is not measured for {count_of(unmeasured, 'test')}: it can be told only on a "
            "real device that a test has to itself, as with --serial."
        )
    show(
        to_json({"advice": advice, "notes": notes}, indent=1)
        if options.json
        else _text(advice, notes)
    )
    return 0


def _results(root: Path, folders: Sequence[Path]) -> list[Result]:
    if not folders:
        return list(history.latest_first(root))
    results = map(read_folder, find_folders(folders))
    return sorted(results, key=lambda each: -max((run.info.began for run in each.runs), default=0))


def _moving(
    call: Call,
    tier: str,
    machine: Machine,
    found: Survey,
    learned: Timings,
    results: Sequence[Result],
) -> Iterator[Advice]:
    """As the tier runs on this machine."""
    project = call.project
    if not project.tiers[tier].budget or not jobs_of(project, project.tiers[tier]):
        return
    plan = replace(
        prepare(project, Request(tier, no_venv=call.no_venv), Path(), machine), learned=learned
    )
    outlook = look_ahead(plan, found)
    tests = [
        (each.surveyed.job.hardware.name, t.test.id)
        for each in outlook.prospects
        for t in each.load.tests
    ]
    if 2 * sum(outlook.estimates(group).measured(test) is not None for group, test in tests) <= len(
        tests
    ):
        return  # guesses are no ground for moving tests
    ids = {test for _, test in tests}
    measured = (
        time.seconds
        for result in results
        if len(result.runs) == 1 and result.runs[0].info.machine == describe_machine(plan)
        if ids
        == {row.id for row in result.tests if row.attempts and not row.resumed and not row.swapped}
        for time in result.tiers
        if time.name == tier
    )
    yield from advise_moving(outlook, project.tiers[tier], next(measured, None))


def _text(advice: Sequence[Advice], notes: Sequence[str]) -> str:
    blocks = [
        f"{number}. {each.kind}: saves {each.minutes:,.2f} {each.measure} minutes a run\n"
        f"{indented(each.finding)}\n{indented(each.edit)}\n"
        for number, each in enumerate(advice, start=1)
    ]
    return "\n".join([*(blocks or ["Nothing to advise."]), *notes])
