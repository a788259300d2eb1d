"""Finds what every job of every tier would select on its own hardware, with few collections.

Parts that differ only in their filters share a collection, in which each filter is evaluated but
not applied. If that collection turns out to read the name of its tier or hardware group, the parts
with another name are collected again.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from nox_tiers.cli.running.runner import execute_quietly
from nox_tiers.errors import UserError
from nox_tiers.host.accelerators.names import vendor_of
from nox_tiers.host.environments.pythons import why_missing
from nox_tiers.host.machine import Device, Machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Job, Part, Placement, Request
from nox_tiers.plan.manifest import Filter, KnownOutcome, Manifest
from nox_tiers.plan.narrowing import is_wanted
from nox_tiers.plan.overlaps import OtherPart
from nox_tiers.plan.resolving import command_manifest, split_filters
from nox_tiers.plan.routing import Routing
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.selecting import Router
from nox_tiers.project.paths import Scope, file_of
from nox_tiers.project.pytest_settings import PytestSettings
from nox_tiers.project.specs import HardwareSpec, Project
from nox_tiers.results.outcomes import FAILING
from nox_tiers.run import variables

# A collection that failed is taken to have read both of these, since either may be the cause.
_JOB_VARIABLES = frozenset({"NOX_TIERS_TIER", "NOX_TIERS_HARDWARE"})
# A group's own machines are assumed to have these, where the group does not say.
_ANY_MEMORY, _ANY_CORES, _USUAL_GPUS = 1 << 50, 1024, 8
_Parts = Sequence[tuple[Job, Part]]


@dataclass
class Surveyed:
    """What one part collects and selects."""

    job: Job
    part: Part
    collected: Manifest  # This is from before any filter.
    selected: Manifest
    removed: dict[str, str]  # For each test that is not selected, this names the filter.
    routing: Routing = field(default_factory=Routing)  # This is on the group's own machines.


@dataclass
class Survey:
    """What all the parts that were asked about collect and select."""

    parts: list[Surveyed]
    seconds: float  # The quickest collection took this long.
    router: Router
    by_part: dict[Part, Surveyed]  # This also has the parts that only overlap with `parts`.

    def route(
        self, surveyed: Surveyed, placement_of: Callable[[Surveyed], Placement | None]
    ) -> Routing:
        """Route a part as a run would. `placement_of` gives None for a part that is not in it."""
        if not (placement := placement_of(surveyed)):
            return Routing()

        def selected_by(other: OtherPart) -> Manifest:
            return self.by_part[other.part].selected

        included = [
            (other.job, self.route(self.by_part[other.part], placement_of))
            for other in self.router.included(surveyed.job, surveyed.part)
        ]
        return self.router.route(placement, surveyed.part, surveyed.selected, selected_by, included)


def survey(
    project: Project,
    machine: Machine,
    request: Request,
    jobs: Sequence[Job] | None = None,
    *,
    imagined: Machine | None = None,
    router: Router | None = None,
) -> Survey:
    """Collect and route the tests of `jobs`, or of every job. No test is run.

    Of `request`, only the pytest arguments, the paths and --no-venv count. If the project declares
    no hardware group, tests are fitted to `imagined`, or else to this machine.
    """
    keys = None if jobs is None else {job.key for job in jobs}
    router = router or Router(project, request.pytest_args)
    tiers = project.tiers if jobs is None else dict.fromkeys(job.tier.name for job in jobs)
    wanted = []
    for tier in tiers:
        for job in chain.from_iterable(router.jobs_by_suite(tier).values()):
            if keys is None or job.key in keys:
                wanted += [(job, part) for part in job.parts]
    needed, seen = list(wanted), set(wanted)
    for job, part in needed:  # The list grows, since an included part has overlaps of its own.
        others = [other for other in router.overlapping(job, part) if other not in seen]
        needed += others
        seen.update(others)
    filters = _Filters(PytestSettings.of(project.root))
    plan = Plan(project, replace(request, collect_only=True), machine)
    manifests, seconds = _collect(plan, needed, filters)
    by_part = {}
    for job, part in needed:
        collected = manifests[part]
        removed = filters.removed(job, part, collected, request)
        kept = tuple(test for test in collected.tests if test.id not in removed)
        by_part[part] = Surveyed(job, part, collected, replace(collected, tests=kept), removed)
    found = Survey([by_part[part] for _, part in wanted], seconds, router, by_part)

    def on_own_machines(surveyed: Surveyed) -> Placement:
        pool = _pool_of(surveyed.job.hardware, imagined or machine)
        # A group is taken to have as many machines as a test needs.
        return Placement(surveyed.job, pool, hosts=("any",) * surveyed.part.nodes)

    for surveyed in found.parts:
        surveyed.routing = found.route(surveyed, on_own_machines)
    return found


def machine_of(group: HardwareSpec, here: Machine) -> Machine:
    """Return one of the group's machines. It has this machine's cores, as a group declares none."""
    gpus = _pool_of(group, here) if group.accelerator else ()
    return replace(here, gpus=gpus, declared=True, notes=())


def _pool_of(group: HardwareSpec, machine: Machine) -> tuple[Device, ...]:
    """Return the devices of one of the group's own machines."""
    if group.is_as_found:
        return fit.matching(group, machine)
    if not group.accelerator:
        return (machine.cores[0],) * (group.devices or _ANY_CORES)
    name, memory = group.accelerator, group.memory or _ANY_MEMORY
    labels = map(str, range(group.devices or _USUAL_GPUS))
    return tuple(Device(label, label, name, vendor_of(name), memory) for label in labels)


def _collect(plan: Plan, needed: _Parts, filters: _Filters) -> tuple[dict[Part, Manifest], float]:
    """Return each part's unfiltered manifest, and the seconds of the quickest collection."""
    manifests = {part: command_manifest(job, part, ()) for job, part in needed if part.command}
    probes = tuple(dict.fromkeys(rule for _, part in needed for rule in filters.expressions(part)))
    seconds = []
    variables_read: set[str] = set()  # Parts that differ in these cannot share a collection.
    while left := [(job, part) for job, part in needed if part not in manifests]:
        shared = _shared_collections(plan, needed, left, filters, variables_read)
        execution = execute_quietly(replace(plan, placements=list(shared), probes=probes))
        result = execution.result()
        seconds += [suite.seconds for suite in result.suites]
        for run, members in zip(execution.parts, shared.values(), strict=True):
            rows = (row for row in run.scoreboard.rows.values() if row.outcome in FAILING)
            failures = tuple(KnownOutcome(row.id, "error", row.message) for row in rows)
            # A run that broke has no rows, and must not pass for one with no tests.
            failures = failures or tuple(
                KnownOutcome(run.job.suite.name, "error", fault.message) for fault in result.faults
            )
            failed = Manifest(known_outcomes=failures, reads=_JOB_VARIABLES)
            manifest = run.collection.manifest or failed
            variables_read |= manifest.reads
            for job, part in members:
                if _values_of(manifest.reads, job) == _values_of(manifest.reads, run.job):
                    manifests[part] = manifest
    return manifests, min(seconds, default=0.0)


def _values_of(names: Collection[str], job: Job) -> tuple[str, ...]:
    return tuple(value for name, value in variables.of_job(job).items() if name in names)


def _shared_collections(
    plan: Plan, needed: _Parts, left: _Parts, filters: _Filters, variables_read: Collection[str]
) -> dict[Placement, list[tuple[Job, Part]]]:
    """Return each collection to make, with the parts that it serves."""
    machine = plan.machine
    # What is installed for absent hardware, such as a ROCm build, may not even import here. So
    # such a job is collected in the environment of another job of its suite, if one can run here.
    usable = {job.suite.name: job.environment for job, _ in needed if _devices_for(job, machine)}
    placements: dict[Hashable, Placement] = {}
    shared: dict[Placement, list[tuple[Job, Part]]] = {}
    for job, part in left:
        here = _devices_for(job, machine)
        environment = job.environment if here else usable.get(job.suite.name, job.environment)
        if why_missing(environment, plan.project.root, is_built=plan.must_build(environment)):
            environment = replace(environment, python=None)  # Any Python can list its tests.
        pool = here or machine.cores
        bare = replace(filters.unfiltered(part), index=len(shared), narrowing=plan.request.paths)
        signature = (
            (bare.paths, bare.args, frozenset(bare.env.items()), bare.cwd, bare.cwd_on_path),
            (bare.ranks, bare.nodes, environment, job.suite.setup, job.suite.isolate),
            sum(device.vendor != "cpu" for device in fit.most_for_one_test(job.hardware, pool)),
            _values_of(variables_read, job),
        )
        if signature not in placements:
            suite = replace(job.suite, after=(), ordered=False, exclusive=None)
            alone = replace(job, suite=suite, environment=environment, parts=(bare,), timeout=None)
            placements[signature] = Placement(alone, pool)
        shared.setdefault(placements[signature], []).append((job, part))
    return shared


def _devices_for(job: Job, machine: Machine) -> tuple[Device, ...]:
    if job.hardware.is_as_found:
        return machine.gpus
    return fit.closest_devices(job.hardware, machine)[1]


class _Filters:
    """Applies a part's filters after collection, so as to say which one removed each test."""

    def __init__(self, settings: PytestSettings) -> None:
        try:
            addopts = [*settings.addopts, *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
        except ValueError as error:
            raise UserError(f"PYTEST_ADDOPTS: {error}; correct its quotes") from None
        _, marks, keywords = split_filters(addopts)
        # pytest keeps only the last -m and -k, so these count only in a part that has none.
        self._marks, self._keywords = marks[-1:], keywords[-1:]

    def unfiltered(self, part: Part) -> Part:
        """Return the part without its filters. An empty expression overrides that of addopts."""
        return replace(
            part,
            paths=tuple(dict.fromkeys(map(file_of, part.paths))),
            args=_split_deselected(part.args)[0],
            marks=("",) if self._marks else (),
            keywords=("",) if self._keywords else (),
        )

    def expressions(self, part: Part) -> Iterator[Filter]:
        for option, own, of_addopts in (
            ("-m", part.marks, self._marks),
            ("-k", part.keywords, self._keywords),
        ):
            replaces_addopts = own or f"{option}=" in part.args  # See `split_filters`.
            yield from (Filter(option, text) for text in (own if replaces_addopts else of_addopts))

    def removed(self, job: Job, part: Part, manifest: Manifest, request: Request) -> dict[str, str]:
        """Return, for each test that the part does not select, the first filter that removes it."""
        if part.command:
            wanted = is_wanted(job, part, request.paths, request)
            return {} if wanted else {test.id: "the command line" for test in manifest.tests}
        scope = Scope(part.paths if any("::" in path for path in part.paths) else ())
        descriptions = {rule: _describe(rule, job, part) for rule in self.expressions(part)}
        prefixes = set(_split_deselected(part.args)[1])
        lengths = set(map(len, prefixes))
        removed = {}
        for test in manifest.tests:
            probed = manifest.probed[test.id]
            ids = (test.id, probed.pytest_id)
            if not scope.has_test(test.id):
                removed[test.id] = f"the paths of {job.suite.name}"
            elif failed := [rule for rule in descriptions if rule in probed.fails]:
                removed[test.id] = descriptions[failed[0]]
            elif any(name[:length] in prefixes for name in ids for length in lengths):
                removed[test.id] = "--deselect"
        return removed


def _split_deselected(args: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Return the arguments other than --deselect, and the prefixes of ids that those deselect."""
    others, prefixes = [], []
    words = iter(args)
    for word in words:
        option, _, value = word.partition("=")
        if option == "--deselect":
            prefixes.append(value or next(words, ""))
        else:
            others.append(word)
    return tuple(others), prefixes


def _describe(rule: Filter, job: Job, part: Part) -> str:
    """Return a filter as the user knows it, with the declaration or setting that it came from."""
    option, expression = rule.option, rule.expression
    if expression not in (part.marks if option == "-m" else part.keywords):
        return f'{option} "{expression}" in addopts'
    if option == "-m":
        for owner in (job.hardware, job.suite):
            if expression == owner.marks:
                return f'the marks of {owner.name}, "{expression}"'
        if job.tier.marks and expression == part.marks[0]:
            return f'the marks of {job.tier.name}, "{expression}"'
    return f'{option} "{expression}"'
