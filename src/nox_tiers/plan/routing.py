"""Decides which job runs each collected test, and what the test claims of this machine.

A suite may run on several sizes: hardware groups with the same accelerator but different numbers of
devices or amounts of memory. Every size works from the manifests of all sizes, so that they agree
on which of them runs a test.

A job leaves a test to another only if it knows that the other runs it just as strictly. Where it
cannot know that, both run the test.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from nox_tiers.errors import UserError
from nox_tiers.models.choosing import ModelLimits, UndeclaredModel, choose_model
from nox_tiers.models.specs import ModelRequest, ModelSpec
from nox_tiers.plan import fit
from nox_tiers.plan.job import Job, Placement
from nox_tiers.plan.manifest import Auto, Demand, KnownOutcome, Manifest, Test
from nox_tiers.plan.placing import kind_of, size_of
from nox_tiers.plan.timings.format import DeviceUse
from nox_tiers.results.outcomes import FAILING


class Claim(NamedTuple):
    """The devices and memory that a test takes of this machine."""

    devices: int
    memory: int = 0  # The test needs this many bytes on each device.
    shared: bool = False  # Other tests may use the rest of its devices' memory.
    alone: bool = False  # No other worker may be on the host.
    auto: Auto = ""
    # Under a learned claim, the test sees all of `devices`, and is expected to use only this many.
    counted: int = 0
    worker: int | None = None  # Under --reproduce, tests share a process only if this is equal.


class RoutedTest(NamedTuple):
    """A test that this job runs, with what it takes of this machine."""

    test: Test
    claim: Claim
    models: tuple[str, ...]  # This has the id of the model chosen for each of its `model` marks.
    widened: bool = False  # The test gets all devices, because it skipped or differed with fewer.
    use: DeviceUse | None = None  # Under devices="auto", an earlier run measured this.
    ran_short: bool = False  # It ran out of memory under its learned claim, and now runs alone.


@dataclass
class Routing:
    """Where each test of a part's manifest goes."""

    runnable: list[RoutedTest] = field(default_factory=list)
    known_outcomes: list[KnownOutcome] = field(default_factory=list)
    # This has every test that belongs to the job, even those that cannot run on this machine.
    demands: dict[str, Demand] = field(default_factory=dict)
    # An included suite or another size runs these tests instead.
    passed_on: dict[str, Job] = field(default_factory=dict)
    # An included suite of this run takes these tests. They run here too if they skip there.
    fallbacks: list[RoutedTest] = field(default_factory=list)
    # For each smaller size, these are the tests left to it that no mark skips or xfails here.
    left_to: dict[str, list[str]] = field(default_factory=dict)
    # If the suite has other sizes, these are the tests that a mark skips or xfails in this one.
    excused: list[str] = field(default_factory=list)
    misfits: set[str] = field(default_factory=set)  # These tests are errors, as they fit no size.
    modelless: set[str] = field(default_factory=set)  # These are errors, as no model suits them.
    in_other_sizes: int = 0  # Other sizes run this many tests, not counting skipped ones.
    notes: list[str] = field(default_factory=list)
    undeclared_model: bool = False


class _Fit(NamedTuple):
    """How a test fits one size, or why it does not."""

    demand: Demand
    models: tuple[str, ...] = ()
    problem: str | None = None
    lacks_model: bool = False
    undeclared_model: bool = False


def route(
    placement: Placement,
    manifest: Manifest,
    models: Mapping[str, ModelSpec],
    *,
    sizes: Sequence[tuple[Job, Manifest]] = (),
    included: Sequence[tuple[Job, Routing]] = (),
    included_elsewhere: Sequence[tuple[Job, Manifest]] = (),
    only_skips: Callable[[Job, str], bool] = lambda job, test_id: False,
) -> Routing:
    """Sort a part's tests into those that run here, those that cannot, and those of other jobs.

    `sizes` has what the suite's other sizes collected. `included` has what its included suites run
    on the same hardware group, and `included_elsewhere` what they collected for other groups.
    `only_skips` tells from the timings whether a test has skipped whenever a job ran it.
    """
    job = placement.job
    this_size = _Size(job, manifest.tests, models)
    taken = {
        routed.test.identity: owner
        for owner, other in included
        for routed in other.runnable
        if (test := this_size.tests.get(routed.test.identity)) and _stands_in(routed.test, test)
    }
    of_included: dict[str, list[tuple[Job, Test]]] = {}
    for owner, collected in included_elsewhere:
        for theirs in collected.tests:
            of_included.setdefault(theirs.identity, []).append((owner, theirs))
    tests_by_job: dict[Job, list[Test]] = {}
    for sibling, collected in sizes:
        tests_by_job.setdefault(sibling, []).extend(collected.tests)
    all_sizes = [this_size, *(_Size(*item, models) for item in tests_by_job.items())]
    all_sizes.sort(key=lambda size: (size.job.optional, size.rank))
    known_outcomes = _known_outcomes_to_report(job, manifest, sizes)
    routing = Routing(known_outcomes=known_outcomes, notes=this_size.notes())
    claim_for = cache(lambda demand: claim_here(demand, placement))
    groups_elsewhere = set()
    is_on_gpus = placement.pool and placement.pool[0].vendor != "cpu"
    devices_here = len(fit.most_for_one_test(job.hardware, placement.pool)) if is_on_gpus else 1
    for test in this_size.tests.values():
        selecting = [size for size in all_sizes if test.identity in size.tests]
        alike = [
            size
            for size in selecting
            if size.packages == this_size.packages and _stands_in(size.tests[test.identity], test)
        ]
        size, fitted = _choose_size(test.identity, alike, devices_here)
        if fitted.problem:  # None of those can run it, so any size that can will have to do.
            size, fitted = _choose_size(test.identity, selecting, devices_here)
        is_left_to_smaller = size_of(size.job) < size_of(job) and not test.is_excused
        if is_left_to_smaller and test.demand is None and only_skips(size.job, test.id):
            # It skips itself there as it runs, perhaps for want of devices. So both sizes run it.
            own_fit = _choose_size(test.identity, [this_size], devices_here)
            size, fitted = (size, fitted) if own_fit[1].problem else own_fit
        for owner, theirs in of_included.get(test.identity, ()):
            if fitted.problem or (_stands_in(theirs, test) and _may_rely_on(owner, job)):
                taken.setdefault(test.identity, owner)
        # Groups of the same size are mirrors, and each of them runs the test.
        if size_of(size.job) != size_of(job) or test.identity in taken:
            groups_elsewhere.add(test.test_group)
            routing.passed_on[test.id] = taken.get(test.identity, size.job)
            can_run = not (test.skipped or test.mistake or fitted.problem or placement.unavailable)
            if test.identity in taken and can_run and size_of(size.job) == size_of(job):
                claim = claim_for(fitted.demand)
                if not isinstance(claim, str):
                    routing.fallbacks.append(RoutedTest(test, claim, fitted.models))
            if test.identity not in taken and not test.skipped:
                routing.in_other_sizes += 1
                if is_left_to_smaller:
                    routing.left_to.setdefault(size.job.hardware.name, []).append(test.id)
            continue
        if sizes and test.is_excused:
            routing.excused.append(test.id)
        routing.demands[test.id] = fitted.demand
        if placement.unavailable:
            known_outcomes.append(KnownOutcome(test.id, "unavailable", placement.unavailable))
        elif problem := test.mistake or fitted.problem:
            known_outcomes.append(KnownOutcome(test.id, "error", problem))
            if not test.mistake:
                (routing.modelless if fitted.lacks_model else routing.misfits).add(test.id)
            routing.undeclared_model |= fitted.undeclared_model
        elif isinstance(claim := claim_for(fitted.demand), str):
            known_outcomes.append(KnownOutcome(test.id, "unavailable", claim))
        else:
            routing.runnable.append(RoutedTest(test, claim, fitted.models))
    groups_here = {routed.test.test_group for routed in routing.runnable}
    for test_group in sorted(filter(None, groups_elsewhere & groups_here)):
        routing.notes.append(
            f"the tests of {test_group} should share a process, but some belong to another "
            "hardware group or to an included suite, so they run in separate jobs"
        )
    # What neither this job nor an included one can run gets one row, unless that row is a failure.
    reported = {known[:2] for _, other in included for known in other.known_outcomes}
    reported |= {known[:2] for _, other in included_elsewhere for known in other.known_outcomes}
    routing.known_outcomes = [
        known for known in known_outcomes if known.outcome in FAILING or known[:2] not in reported
    ]
    return routing


def _stands_in(theirs: Test, ours: Test) -> bool:
    """Return whether the marks and parameters of another job's test are as strict as ours."""
    if ours.skipped:
        return True
    if theirs.skipped:
        return False
    if (theirs.traits.parameters, theirs.models) != (ours.traits.parameters, ours.models):
        return False
    if ours.traits.xfail == "lenient":  # Ours cannot fail.
        return True
    return theirs.traits.xfail == ours.traits.xfail


def _may_rely_on(included: Job, job: Job) -> bool:
    """Return whether `job` may leave a test to an included suite on another hardware group.

    `job` may have collected for that suite, without its setup and its packages, and so cannot be
    sure that it has the test. But a test that is declared for another accelerator never runs here.
    """
    collects_alike = not included.suite.setup and included.environment == job.environment
    return collects_alike or kind_of(included) != kind_of(job)


class _Size:
    """The tests that one hardware group collected, and how each of them fits that group."""

    def __init__(self, job: Job, tests: Sequence[Test], models: Mapping[str, ModelSpec]) -> None:
        self.job = job
        self.rank = (*size_of(job), job.hardware.name)
        # A size that runs alone collects for the others with its own packages. So it can rely only
        # on those that have the same.
        self.packages = job.environment, job.hardware.image, job.hardware.nox
        self._fit = cache(self._work_out_fit)
        self.tests: dict[str, Test] = {}
        self._models = models
        self._demands_by_group: dict[str, set[Demand | None]] = {}
        for test in tests:
            # A skipped test needs no model. That is how a project avoids a gated or huge one.
            needs_no_model = test.skipped and test.models
            self.tests[test.identity] = test._replace(models=()) if needs_no_model else test
            if test.test_group:
                self._demands_by_group.setdefault(test.test_group, set()).add(test.demand)

    def notes(self) -> list[str]:
        return [
            f"the tests of {test_group} share a process, so each gets the most devices and memory "
            "that any of them asks for"
            for test_group, demands in self._demands_by_group.items()
            if len(demands) > 1
        ]

    def fit_of(self, test: Test, unmarked: Demand) -> _Fit:
        """Return how the test fits. `unmarked` is the demand of a test with no `devices` mark."""
        if not test.test_group:
            return self._fit(test.demand or unmarked, test.models)
        demands = [demand or unmarked for demand in self._demands_by_group[test.test_group]]
        return self._fit(largest(demands), test.models)

    def _work_out_fit(self, demand: Demand, requests: tuple[ModelRequest, ...]) -> _Fit:
        group = self.job.hardware
        try:
            limits = ModelLimits.of(self.job, demand.devices)
            chosen = tuple(choose_model(request, self._models, limits).id for request in requests)
        except UserError as error:
            is_undeclared = isinstance(error, UndeclaredModel)
            return _Fit(demand, (), str(error), lacks_model=True, undeclared_model=is_undeclared)
        if fit.fits_group(demand, group) or not (demand.cpu or group.accelerator):
            return _Fit(demand, chosen)
        return _Fit(
            demand,
            problem=f"it needs {fit.describe_demand(demand)}, and fits no size of its suite: the "
            f"largest, {group.name}, is {fit.describe_group(group)}. Add a larger group to the "
            "suite's hardware=, or lower the test's devices mark.",
        )


def largest(demands: Collection[Demand]) -> Demand:
    """Return the smallest demand that satisfies all of these demands."""
    memories = [demand.memory for demand in demands if demand.devices]
    return Demand(
        max(demand.devices for demand in demands),
        max(filter(None, memories)) if memories and all(memories) else None,
        all(demand.cpu for demand in demands),
        max(demand.nodes for demand in demands),
    )


def _choose_size(identity: str, sizes: Sequence[_Size], devices_here: int) -> tuple[_Size, _Fit]:
    """Return the first of these sizes that the test fits. All of them select it.

    If none fits, return the largest, which then reports the error.
    """
    top = max(sizes, key=lambda size: size.rank)
    suite, group = top.job.suite, top.job.hardware
    # A test with no `devices` mark gets the suite's `devices`, or else all of the largest size.
    unmarked_takes_all = suite.devices is None and group.accelerator is not None
    if suite.devices is not None:
        unmarked = Demand(suite.devices)
    elif unmarked_takes_all:
        unmarked = Demand(group.devices or devices_here)
    else:
        unmarked = Demand(devices_here)
    for size in sizes:
        test = size.tests[identity]
        if test.demand is None and size.rank[:2] < top.rank[:2]:
            # An unmarked test may skip or xfail only because this size has too few devices.
            is_excused_here = test.is_excused and not top.tests[identity].is_excused
            if unmarked_takes_all or is_excused_here:
                continue
        if not (fitted := size.fit_of(test, unmarked)).problem:
            return size, fitted
    return top, top.fit_of(top.tests[identity], unmarked)


def claim_here(demand: Demand, placement: Placement) -> Claim | str:
    """Return the claim that meets a demand on this machine, or the reason why none can."""
    group, pool = placement.job.hardware, placement.pool
    if demand.nodes > 1:
        return _claim_for_nodes(demand, placement)
    if not demand.devices:
        return Claim(0)
    if pool[0].vendor == "cpu":
        if not demand.cpu:
            return "needs a GPU (cpu=False), and runs on CPU here"
        return Claim(min(demand.devices, len(pool)))
    usable = fit.usable_for(demand.devices, pool)
    room_to_share = [device.memory - group.reserve for device in usable if device.shareable]
    if group.share and demand.memory and fit.fits(demand, room_to_share):
        return Claim(demand.devices, demand.memory, shared=True)
    if fit.fits(demand, [device.memory / fit.NOMINAL_SHARE for device in usable]):
        return Claim(demand.devices, demand.memory or 0)
    return f"needs {fit.describe_demand(demand)}, and this machine has {fit.describe(pool)}"


def _claim_for_nodes(demand: Demand, placement: Placement) -> Claim | str:
    nodes_here = placement.nodes_here(demand.nodes)
    claim = claim_here(demand._replace(devices=demand.devices * nodes_here, nodes=1), placement)
    if isinstance(claim, str):
        return f"to stand in for {demand.nodes} nodes, it {claim}" if nodes_here > 1 else claim
    if nodes_here > 1:
        return claim
    # No lease covers the devices of other hosts, so tests that span hosts take turns.
    return claim._replace(shared=False, alone=True)


def _known_outcomes_to_report(
    job: Job, manifest: Manifest, sizes: Sequence[tuple[Job, Manifest]]
) -> list[KnownOutcome]:
    """Return the manifest's known outcomes, without the skips that this size should not report.

    A module that skips itself gets a row from one size only. It gets none if another size found
    tests in it.
    """
    elsewhere: set[str] = set()
    for sibling, other in sizes:
        if size_of(sibling) == size_of(job):
            continue
        elsewhere.update(test.file for test in other.tests)
        if (sibling.optional, sibling.hardware.name) < (job.optional, job.hardware.name):
            skips = (known for known in other.known_outcomes if known.outcome == "skipped")
            elsewhere.update(skip.id for skip in skips)
    return [
        known
        for known in manifest.known_outcomes
        if known.outcome != "skipped" or known.id not in elsewhere
    ]
