"""What every job of every tier would select, on its own hardware, from few collections.

Parts that differ only in marks share a collection, in which each filter is evaluated and not
applied. A conftest that selects by NOX_TIERS_TIER or NOX_TIERS_HARDWARE is seen once only.
"""

from __future__ import annotations

import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nox_tiers.planning import fit, rivals
from nox_tiers.planning.jobs import jobs_of
from nox_tiers.planning.narrowing import is_wanted
from nox_tiers.planning.routing import Routing, route
from nox_tiers.records.job import Job, Part, Placement, Request
from nox_tiers.records.machine import Device, Machine
from nox_tiers.records.manifest import Filter, Manifest, Verdict
from nox_tiers.records.paths import Scope, file_of
from nox_tiers.records.project import AS_FOUND, HardwareSpec, Project
from nox_tiers.records.result import FAILING
from nox_tiers.records.vendors import vendor_of
from nox_tiers.reports.progress import Silent
from nox_tiers.runner.collector import command_manifest
from nox_tiers.runner.execution import execute
from nox_tiers.runner.supervisor import Plan

_ANY_MEMORY = 1 << 50
_ANY_CORES = 1024


@dataclass
class Surveyed:
    job: Job
    part: Part
    collected: Manifest  # before any filter
    selected: Manifest
    removed: dict[str, str]  # for each other test, the filter that removed it
    routing: Routing = field(default_factory=Routing)


@dataclass
class Survey:
    parts: list[Surveyed]
    seconds: dict[tuple[str, str], float]  # that collecting took, by suite and group


def survey(
    project: Project, machine: Machine, request: Request, jobs: Sequence[Job] | None = None
) -> Survey:
    """Of `jobs`, or all. Only `request`'s pytest arguments, paths and --no-venv count."""
    tiers = project.tiers if jobs is None else dict.fromkeys(job.tier.name for job in jobs)
    every = {tier: jobs_of(project, project.tiers[tier], request.pytest_args) for tier in tiers}
    by_suite: dict[str, dict[str, list[Job]]] = {tier: {} for tier in tiers}
    for job in (job for tier in tiers for job in every[tier]):
        by_suite[job.tier.name].setdefault(job.suite.name, []).append(job)
    keys = None if jobs is None else {job.key for job in jobs}
    wanted = [
        (j, p)
        for tier in tiers
        for j in every[tier]
        if keys is None or j.key in keys
        for p in j.parts
    ]
    sizes = {p: list(rivals.other_sizes(j, p, by_suite[j.tier.name])) for j, p in wanted}
    included = {
        p: list(rivals.included_parts(project, j, p, by_suite[j.tier.name])) for j, p in wanted
    }
    needed = dict.fromkeys([*wanted, *(r for _, p in wanted for r in (*sizes[p], *included[p]))])
    manifests, seconds = _collect(project, machine, request, list(needed))
    seen = {part: _filtered(job, part, manifests[part], request) for job, part in needed}
    for job, part in wanted:
        seen[part].routing = route(
            Placement(job, pool_of(job.hardware, machine)),
            seen[part].selected,
            project.models,
            sizes=[(rival.job, seen[rival.part].selected) for rival in sizes[part]],
            included=[(rival.job, seen[rival.part].selected) for rival in included[part]],
        )
    return Survey([seen[part] for _, part in wanted], seconds)


def pool_of(group: HardwareSpec, machine: Machine) -> tuple[Device, ...]:
    """The devices of one of the group's own machines."""
    if group is AS_FOUND:
        return fit.matching(group, machine)
    if not group.accelerator:
        return (machine.cores[0],) * (group.devices or _ANY_CORES)
    name, memory = group.accelerator, group.memory or _ANY_MEMORY
    labels = map(str, range(group.devices or 1))
    return tuple(Device(label, label, name, vendor_of(name), memory) for label in labels)


def _collect(
    project: Project, machine: Machine, request: Request, needed: Sequence[tuple[Job, Part]]
) -> tuple[dict[Part, Manifest], dict[tuple[str, str], float]]:
    alike: dict[Hashable, list[tuple[Job, Part]]] = {}
    manifests = {part: command_manifest(job, part) for job, part in needed if part.command}
    placements: list[Placement] = []
    # What is installed for absent hardware, such as a ROCm build, may not even import here.
    usable = {
        job.suite.name: job.environment
        for job, _ in needed
        if fit.closest_devices(job.hardware, machine)[1]
    }
    for job, part in ((job, part) for job, part in needed if not part.command):
        here = (
            fit.closest_devices(job.hardware, machine)[1]
            if job.hardware is not AS_FOUND
            else machine.gpus
        )
        environment = job.environment if here else usable.get(job.suite.name, job.environment)
        pool = here or machine.cores
        visible = sum(d.vendor != "cpu" for d in fit.most_for_one_test(job.hardware, pool))
        files = tuple(dict.fromkeys(map(file_of, part.paths)))
        suite = replace(job.suite, after=(), ordered=False, exclusive=False)
        signature = (
            files,
            part.args,
            frozenset(part.env.items()),
            part.cwd,
            environment,
            visible,
            suite.setup,
            suite.isolate,
        )
        if signature not in alike:
            bare = replace(
                part, index=len(alike), paths=files, marks=(), keywords=(), narrowing=request.paths
            )
            placements.append(
                Placement(
                    replace(job, suite=suite, environment=environment, parts=(bare,), timeout=None),
                    pool,
                )
            )
        alike.setdefault(signature, []).append((job, part))
    probes = tuple(dict.fromkeys(each for _, part in needed for each in _filters(part)))
    with tempfile.TemporaryDirectory(prefix="nox-tiers-") as scratch:
        listing = replace(request, collect_only=True)
        execution = execute(
            Plan(project, listing, machine, placements, Path(scratch), probes=probes), Silent
        )
        execution.finish()
    if execution.signal:
        raise KeyboardInterrupt
    seconds = {}
    for run, members in zip(execution.parts, alike.values(), strict=True):
        rows = (row for row in execution.recorder.rows.values() if row.key[1:] == run.tally.key)
        failed = tuple(
            Verdict(row.id, "error", row.message) for row in rows if row.outcome in FAILING
        )
        for job, part in members:
            manifests[part] = run.collected or Manifest(verdicts=failed)
            seconds[job.suite.name, job.hardware.name] = execution.recorder.board.clock(
                run.job.key
            ).seconds
    return manifests, seconds


def _filters(part: Part) -> Iterator[Filter]:
    yield from (Filter("-m", expression) for expression in part.marks)
    yield from (Filter("-k", expression) for expression in part.keywords)


def _filtered(job: Job, part: Part, manifest: Manifest, request: Request) -> Surveyed:
    scope = Scope(part.paths if any("::" in path for path in part.paths) else ())
    names = {each: _name_of(each, job) for each in _filters(part)}
    removed = {}
    for test in manifest.tests:
        if part.command:
            if not is_wanted(job, part, request.paths, request):
                removed[test.id] = "the command line"
        elif not scope.has_test(test.id):
            removed[test.id] = f"the paths of {job.suite.name}"
        elif failed := next((f for f in names if f in manifest.probed[test.id].fails), None):
            removed[test.id] = names[failed]
    kept = tuple(test for test in manifest.tests if test.id not in removed)
    return Surveyed(job, part, manifest, replace(manifest, tests=kept), removed)


def _name_of(each: Filter, job: Job) -> str:
    owners: Mapping[str | None, str] = {
        job.suite.marks: job.suite.name,
        job.hardware.marks: job.hardware.name,
    }
    if each.option == "-m" and each.expression in owners:
        return f'the marks of {owners[each.expression]}, "{each.expression}"'
    if each.option == "-m" and job.tier.marks and job.tier.marks in each.expression:
        return f'the marks of {job.tier.name}, "{each.expression}"'
    return f'{each.option} "{each.expression}"'
