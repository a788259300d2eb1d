"""Implements devices="auto": turns measurements into claims, and attempts into measurements.

An unmarked test first runs with all devices to itself, and its peak memory is measured. Later runs
let it share cards with other tests of its part, although it still sees all of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from nox_tiers.plan import fit
from nox_tiers.plan.all_devices import seen_at_collection
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Job, Part, Placement
from nox_tiers.plan.job_declaration import declaration_of
from nox_tiers.plan.manifest import Demand, Test
from nox_tiers.plan.routing import Claim, RoutedTest, claim_here, largest
from nox_tiers.plan.timings.format import DeviceUse
from nox_tiers.project.specs import Project
from nox_tiers.results.conditions import Aspect, Conditions
from nox_tiers.units import GIB

# A test that ran out of memory for no clear reason keeps whole cards for this many runs.
DOUBTED_RUNS = 20
_HEADROOM = 1.2
_CONTEXT_BYTES = GIB // 2
# A demand is rounded up to a card's memory divided by one of these numbers. A worker serves only
# one size of demand, so few sizes mean few workers.
_TESTS_PER_CARD = (16, 8, 6, 4, 3, 2, 1.5)

# A measurement stays valid when these change. They change too often to measure again, and differ
# between a laptop and CI. That is safe, since a wrong measurement changes only who shares a card.
_IGNORED: tuple[Aspect, ...] = ("code", "data", "arguments", "python", "packages")


class Setting(NamedTuple):
    """The cards that an unmarked test sees, and the declaration under which it is measured."""

    devices: int
    memory: int | None  # Each card has this much. None means that a card of any size will do.
    conditions: str = ""  # This is a digest of the declaration.


def setting_in(project: Project, job: Job, part: Part, devices: int, memory: int | None) -> Setting:
    """Return the setting of a part on this many cards, with this much memory each."""
    conditions = Conditions(declaration=declaration_of(project, job, part))
    return Setting(devices, memory, conditions.digest(ignoring=_IGNORED))


def setting_here(project: Project, placement: Placement, part: Part) -> Setting:
    """Return the setting of a part on this machine's real cards."""
    cards = fit.most_for_one_test(placement.job.hardware, placement.pool)
    memory = min(card.memory for card in cards)
    return setting_in(project, placement.job, part, seen_at_collection(placement), memory)


def setting_as_declared(project: Project, job: Job, part: Part) -> Setting:
    """Return the setting of a part on its group's declared cards, on which all shards agree."""
    return setting_in(project, job, part, job.hardware.devices or 1, job.hardware.memory)


def with_margin(peak: int) -> int:
    """Return the bytes to set aside for a test with this measured peak."""
    return int(peak * _HEADROOM + _CONTEXT_BYTES)


def use_of(test: Test, estimates: Estimates, setting: Setting) -> DeviceUse | None:
    """Return the test's measurement, if it is still valid.

    It is not valid once the test is edited, or sees more cards or cards of another size.
    """
    use = estimates.device_use(test.id, setting.conditions)
    if not use or use.code != test.code or use.of_devices < setting.devices:
        return None
    smaller, larger = sorted([use.of_memory, setting.memory or use.of_memory])
    return use if smaller >= fit.NOMINAL_SHARE * larger else None


def demand_for(use: DeviceUse, reserve: int = 0) -> Demand:
    """Round a measurement up to a demand. A test that took over half a card gets whole cards."""
    room = use.of_memory - reserve
    if 2 * use.memory <= room:
        for count in _TESTS_PER_CARD:
            if (size := int(room / count)) >= with_margin(use.memory):
                return Demand(use.devices, size)
    return Demand(use.devices)


def learned_demands(
    tests: Sequence[Test], job: Job, estimates: Estimates, setting: Setting
) -> dict[str, Demand]:
    """Return a demand for each unmarked test. One that is not yet measured gets all the cards."""
    all_cards = Demand(setting.devices)

    def demand_of(test: Test) -> Demand:
        use = use_of(test, estimates, setting)
        if use and use.devices <= setting.devices:
            return demand_for(use, job.hardware.reserve)
        return all_cards

    marked_groups = {test.test_group for test in tests if test.demand} - {None}
    tests = [test for test in tests if not test.demand and test.test_group not in marked_groups]
    # The tests of a file may share state, so they get one demand, which keeps them in one process.
    units: dict[str, list[Test]] = {}
    for test in tests:
        units.setdefault(test.id if job.suite.isolate == "test" else test.file, []).append(test)
    demands: dict[str, Demand] = {}
    for unit in units.values():
        running = (test for test in unit if not test.skipped and not estimates.only_skips(test.id))
        if needs := set(map(demand_of, running)):
            demands |= dict.fromkeys((test.id for test in unit), largest(needs))
    # A file whose tests all skip takes the commonest demand, so that it needs no worker of its own.
    commonest = Counter(demands.values()).most_common(1)[0][0] if demands else all_cards
    by_group: dict[str, set[Demand]] = {}
    for test in tests:
        demands.setdefault(test.id, commonest)
        if test.test_group:
            by_group.setdefault(test.test_group, set()).add(demands[test.id])
    for test in tests:
        if test.test_group:
            demands[test.id] = largest(by_group[test.test_group])
    return demands


def with_learned_claims(
    tests: Sequence[RoutedTest], placement: Placement, estimates: Estimates, setting: Setting
) -> Sequence[RoutedTest]:
    """Return the tests, with each unmarked one either packed as measured, or to be measured."""
    demands = learned_demands([routed.test for routed in tests], placement.job, estimates, setting)

    @cache
    def claim_for(demand: Demand) -> Claim:
        claim = claim_here(demand, placement)
        if isinstance(claim, str) or (claim.devices == setting.devices and not claim.shared):
            return Claim(setting.devices, auto="measuring")
        return claim._replace(devices=setting.devices, counted=claim.devices, auto="learned")

    def with_claim(routed: RoutedTest) -> RoutedTest:
        use = use_of(routed.test, estimates, setting)
        return routed._replace(claim=claim_for(demands[routed.test.id]), use=use)

    return [with_claim(routed) if routed.test.id in demands else routed for routed in tests]


def measurement_after(
    test: RoutedTest, setting: Setting, peaks: Sequence[int] | None, *, passed: bool
) -> DeviceUse | None:
    """Return the measurement to store after an attempt of a test.

    `peaks` has the attempt's peak memory on each device, in the order of its mask.
    """
    known, claim = test.use, test.claim
    # A measurement that claims all the cards makes the next run measure the test again. Storing
    # nothing would not do, since an older measurement in the committed timings would then count.
    measure_again = DeviceUse(
        devices=setting.devices,
        memory=setting.memory or 0,
        of_devices=setting.devices,
        of_memory=setting.memory or 0,
        code=test.test.code,
        conditions=setting.conditions,
    )
    if not passed:
        return measure_again if known else None
    # This measurement was doubted, and counts down its DOUBTED_RUNS. See the end of this function.
    if known and known.is_valid_for and not test.ran_short:
        runs_left = known.is_valid_for - 1
        return replace(known, is_valid_for=runs_left) if runs_left > 0 else measure_again
    if not peaks:
        return known
    # A test that used only its fourth card still needs four, and one that used none needs one.
    devices = max((index + 1 for index, peak in enumerate(peaks) if peak), default=1)
    if claim.auto == "learned":
        has_grown = devices > claim.counted or (claim.shared and max(peaks) > claim.memory)
        return measure_again if known and has_grown else known
    measured = replace(measure_again, devices=devices, memory=max(peaks))
    is_as_before = known and devices <= known.devices and max(peaks) <= with_margin(known.memory)
    if test.ran_short and is_as_before:
        # The test has not grown, so a neighbour or a spike between two samples caused the shortage.
        return replace(measured, memory=measured.of_memory, is_valid_for=DOUBTED_RUNS)
    return measured
