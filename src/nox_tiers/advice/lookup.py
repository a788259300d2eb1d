"""Answers `plan TEST`: which jobs run a test, and why the others do not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from nox_tiers.advice.findings import enclosing_subjects
from nox_tiers.advice.survey import Surveyed, survey
from nox_tiers.host.machine import Machine
from nox_tiers.plan.job import Job, Request
from nox_tiers.plan.narrowing import narrow
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.paths import Scope, covers, file_of, is_glob
from nox_tiers.project.specs import Project
from nox_tiers.results.history.access import read_snapshot
from nox_tiers.results.junit import headline
from nox_tiers.usage.choice import UNREACHED, reasons_to_run
from nox_tiers.usage.selecting import Selector

# A survey collects without the part's own filters, so only these can have deselected a test.
_DESELECTED = "deselected by a conftest, a plugin, or --deselect in addopts"


@dataclass
class Lookup:
    """The jobs that run one test, and why the others do not."""

    id: str
    runs_in: list[str] = field(default_factory=list)
    not_in: dict[str, str] = field(default_factory=dict)  # This has the reason for each job.
    problem: str = ""  # This says why a path has no test.
    by_usage: dict[str, str] = field(default_factory=dict)  # Selection by usage says this, by job.


def _job_name(job: Job) -> str:
    name = f"{job.tier.name}: {job.key}"
    return f"{name} (optional)" if job.optional else name


def look_up(project: Project, machine: Machine, request: Request) -> list[Lookup]:
    """Return a lookup for each test under the request's paths, and for each path with no test."""
    jobs = narrow(
        (job for tier in project.tiers.values() for job in jobs_of(project, tier)), request
    )
    parts = survey(project, machine, request, jobs).parts if jobs else ()
    lookups = lookups_by_test(parts)
    selector = cache(lambda: Selector(project, request, read_snapshot(project).usage))
    for part in parts:
        if part.part.command or (request.select or part.job.tier.select) == "paths":
            continue
        choice = selector().choice(part.job, part.part)
        tests = [routed.test for routed in part.routing.runnable]
        reasons = reasons_to_run(choice, tests, part.selected)
        for test in tests:
            if test.id in reasons:
                decision = f"selection by usage would run it now: {reasons[test.id]}"
            else:
                decision = f"selection by usage would leave it out now: {UNREACHED}"
            lookups[test.id].by_usage[_job_name(part.job)] = decision
    return _of_paths(lookups, jobs, request)


def _of_paths(lookups: Mapping[str, Lookup], jobs: Sequence[Job], request: Request) -> list[Lookup]:
    """Return the lookups that the paths ask for. A broken file stands for all of its tests."""
    scope = Scope(request.paths)
    above_paths = {subject for path in request.paths for subject in enclosing_subjects(path)}
    wanted = {
        test: lookup
        for test, lookup in lookups.items()
        if scope.has_test(test) or test in above_paths
    }
    above_tests = {subject for test in wanted for subject in enclosing_subjects(test)}
    for path in request.paths:
        if path in above_tests or not wanted.keys().isdisjoint(enclosing_subjects(path)):
            continue
        if is_glob(file_of(path)) and any(covers(path, test) for test in wanted):
            continue
        if narrow(jobs, replace(request, paths=(path,))):
            wanted[path] = Lookup(path, problem="pytest collects no such test there")
        else:
            wanted[path] = Lookup(path, problem="it is in no suite's paths")
    return list(wanted.values())


def lookups_by_test(parts: Iterable[Surveyed]) -> dict[str, Lookup]:
    lookups: dict[str, Lookup] = {}

    def lookup_of(test: str) -> Lookup:
        return lookups.setdefault(test, Lookup(test))

    for part in parts:
        job, routing = _job_name(part.job), part.routing
        for routed in routing.runnable:
            lookup_of(routed.test.id).runs_in.append(job)
        for test, filter_name in part.removed.items():
            lookup_of(test).not_in[job] = f"removed by {filter_name}"
        for test in part.collected.deselected:
            lookup_of(test).not_in[job] = _DESELECTED
        for test, other_job in routing.passed_on.items():
            lookup_of(test).not_in[job] = f"it belongs to {other_job.key}"
        for known in routing.known_outcomes:
            lookup_of(known.id).not_in[job] = f"{known.outcome}: {headline(known.message)}"
    return lookups
