"""Show what would run where, and for how long, without running it. With only a test id or a path,
show which jobs run it, or why none does."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nox_tiers.advice.outlook import Outlook, Prospect, look_ahead
from nox_tiers.advice.survey import survey
from nox_tiers.advice.whereabouts import whereabouts
from nox_tiers.commands import options
from nox_tiers.commands.arguments import Call
from nox_tiers.commands.folders import state_folder
from nox_tiers.commands.preparing import prepare
from nox_tiers.devices.declared import parse_declared
from nox_tiers.devices.inventory import find_machine
from nox_tiers.planning.forecast import Forecast
from nox_tiers.records.job import Request
from nox_tiers.records.machine import Machine
from nox_tiers.records.result import FAILING
from nox_tiers.records.units import count_of, show_duration, show_size
from nox_tiers.reports.junit import headline
from nox_tiers.reports.text import one_line, show, table
from nox_tiers.results.storage import to_json
from nox_tiers.runner.execution import describe_machine

_MOST_LINES = 60


def main(call: Call) -> int:
    parser = options.selection_parser(call, __doc__)
    parser.add_argument(
        "--devices", metavar="DEVICES", help="what if the machine were, say, 8xH100:80GiB"
    )
    parser.add_json()
    request, given = options.parse(parser, call, Request())
    here = machine = find_machine(os.environ)
    state_folder(call.project.root)
    if request.paths and not (request.tier or request.suites or request.hardware or given.devices):
        return _show_whereabouts(call, here, request, as_json=given.json)
    if given.devices:
        machine = replace(
            here, gpus=parse_declared(given.devices, "--devices"), declared=True, notes=()
        )
    plan = prepare(call.project, request, Path(), machine)
    jobs = [placement.job for placement in plan.placements]
    outlook = look_ahead(
        plan, survey(call.project, machine if here.declared else here, request, jobs)
    )
    facts = _facts(outlook, outlook.forecast())
    show(to_json(facts, indent=1) if given.json else "\n".join(_lines(facts)))
    return int(any(job["errors"] for job in facts["jobs"]))


def _show_whereabouts(call: Call, machine: Machine, request: Request, *, as_json: bool) -> int:
    found = whereabouts(call.project, machine, request)
    if as_json:
        show(to_json({"tests": found}, indent=1))
        return 0
    for test in found[:_MOST_LINES]:
        show(one_line(test.id) + ("" if test.runs_in else ": no job runs it"))
        rows = [["  runs in", job, ""] for job in test.runs_in]
        rows += [["  not in", job, why] for job, why in test.not_in.items()]
        show(table(rows) if rows else f"  {test.problem}")
    if len(found) > _MOST_LINES:
        show(f"and {len(found) - _MOST_LINES:,} more; see --json")
    return 0


def _facts(outlook: Outlook, forecast: Forecast) -> dict[str, Any]:
    plan = outlook.plan
    tiers = {each.job.tier.name: each.job.tier.budget for each in plan.placements}
    jobs = [_job_facts(outlook, prospect) for prospect in outlook.prospects]
    return {
        "machine": describe_machine(plan),
        "tiers": [
            {"name": name, "seconds": round(forecast.seconds, 2), "budget_seconds": budget}
            for name, budget in tiers.items()
        ],
        "seconds": round(forecast.seconds, 2),
        "guessed_tests": sum(job["guessed_tests"] for job in jobs),
        "held": plan.held,
        "jobs": jobs,
        "schedule": [
            {
                "file": slot.chunk.batch.name,
                "suite": slot.load.placement.job.suite.name,
                "tests": slot.chunk.stop - slot.chunk.start,
                "devices": slot.devices,
                "memory": slot.chunk.batch.lane.memory,
                "start": round(slot.start, 2),
                "end": round(slot.end, 2),
                "guess": not slot.chunk.batch.measured,
            }
            for slot in forecast.slots
        ],
    }


def _job_facts(outlook: Outlook, prospect: Prospect) -> dict[str, Any]:
    seen, job = prospect.surveyed, prospect.surveyed.job
    estimates = outlook.estimates(job.hardware.name)
    ids = [each.test.id for each in prospect.load.tests]
    removed = Counter(seen.removed.values())
    removed.update(f"belonging to {other.key}" for other in seen.routing.passed_on.values())
    removed.update({"the other shards": prospect.in_other_shards})
    removed.update(
        f"{v.outcome}: {headline(v.message)}" for v in prospect.verdicts if v.outcome not in FAILING
    )
    setups = sum(map(estimates.setup, {each.test.file for each in prospect.load.tests}))
    return {
        **job.key._asdict(),
        "part": seen.part.index,
        "collected": len(seen.collected.tests),
        "tests": ids,
        "work_seconds": round(setups + sum(map(estimates.test, ids)), 2),
        "budget_seconds": job.budget,
        "guessed_tests": sum(estimates.measured(each) is None for each in ids),
        "removed": dict(+removed),
        "errors": {v.id: v.message for v in prospect.verdicts if v.outcome in FAILING},
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    rows = [["start", "end", "devices", "tests", "file", ""]]
    for slot in facts["schedule"][:_MOST_LINES]:
        devices = ",".join(slot["devices"]) + (
            f" ({show_size(slot['memory'])})" if slot["memory"] else ""
        )
        times = [show_duration(slot["start"]), show_duration(slot["end"])]
        rows.append(
            [*times, devices or "none", str(slot["tests"]), slot["file"], "guess" * slot["guess"]]
        )
    yield table(rows, right=(0, 1, 3))
    if (more := len(facts["schedule"]) - _MOST_LINES) > 0:
        yield f"and {more:,} more; see --json"
    for job in facts["jobs"]:
        budget = f", budget {show_duration(job['budget_seconds'])}" if job["budget_seconds"] else ""
        work = f"{show_duration(job['work_seconds'])} of work{budget}"
        yield "\n" + one_line(
            f"{job['suite']} on {job['hardware']}: {len(job['tests']):,} of "
            f"{count_of(job['collected'], 'test')}, {work}"
        )
        yield from (
            f"  {count:,} removed by {one_line(why)}" for why, count in job["removed"].items()
        )
        yield from (
            f"  error: {one_line(test)}: {one_line(headline(why))}"
            for test, why in job["errors"].items()
        )
    yield from (f"held: {one_line(line)}" for line in facts["held"])
    yield ""
    for tier in facts["tiers"]:
        budget, seconds = tier["budget_seconds"], tier["seconds"]
        against = (
            f", {seconds / budget:.0%} of its budget of {show_duration(budget)}" if budget else ""
        )
        over = "; OVER BUDGET, see `nox -s advise`" if budget and seconds > budget else ""
        yield one_line(
            f"{tier['name']}: about {show_duration(seconds)} on {facts['machine']}{against}{over}"
        )
    if guessed := facts["guessed_tests"]:
        yield (
            f"The times of {count_of(guessed, 'test')} are guesses: nothing is recorded for them "
            "yet."
        )
