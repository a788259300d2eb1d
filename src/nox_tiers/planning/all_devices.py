"""Giving all the devices that collection saw to tests which skip, or differ, with fewer."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.planning import fit
from nox_tiers.planning.estimates import Estimates
from nox_tiers.planning.routing import Admitted, Claim
from nox_tiers.records.job import Placement


def seen_at_collection(placement: Placement) -> int:
    """Cores do not count: no mask hides them."""
    devices = fit.most_for_one_test(placement.job.hardware, placement.pool)
    return sum(device.vendor != "cpu" for device in devices)


def may_get_more(test: Admitted, placement: Placement) -> bool:
    """A test's own mark always stands."""
    return test.test.demand is None and test.claim.devices < seen_at_collection(placement)


def with_all_devices(test: Admitted, placement: Placement) -> Admitted:
    return test._replace(claim=Claim(seen_at_collection(placement), decisive=True), widened=True)


def as_remembered(
    tests: Sequence[Admitted], placement: Placement, estimates: Estimates
) -> Sequence[Admitted]:
    """Those that needed all devices in an earlier run get them at once, with their bonds."""
    known = estimates.needing_all_devices({each.test.file for each in tests})
    wide = {each.test for each in tests if each.test.id in known and may_get_more(each, placement)}
    if not wide:
        return tests
    ids, bonds = {test.id for test in wide}, {test.bond for test in wide if test.bond}
    return [
        with_all_devices(each, placement)
        if each.test.id in ids or each.test.bond in bonds
        else each
        for each in tests
    ]
