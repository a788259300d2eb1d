"""Gives all devices to the tests that turn out to need them.

These are tests with no `devices` mark that skip, or are collected differently, in a worker that has
fewer devices than collection had.
"""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.plan import fit
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Placement
from nox_tiers.plan.routing import Claim, RoutedTest


def seen_at_collection(placement: Placement) -> int:
    """Return how many GPUs pytest sees as it collects. Cores do not count: no mask hides them."""
    devices = fit.most_for_one_test(placement.job.hardware, placement.pool)
    return sum(device.vendor != "cpu" for device in devices)


def may_get_more(test: RoutedTest, placement: Placement) -> bool:
    """Return whether a test may be given more devices. One with a `devices` mark never is."""
    return test.test.demand is None and test.claim.devices < seen_at_collection(placement)


def widen_known_tests(
    tests: Sequence[RoutedTest], placement: Placement, estimates: Estimates
) -> Sequence[RoutedTest]:
    """Give all devices to the tests that needed them in an earlier run, and to their groups."""
    known = estimates.needing_all_devices({routed.test.file for routed in tests})
    wide = [
        routed.test
        for routed in tests
        if routed.test.id in known and may_get_more(routed, placement)
    ]
    if not wide:
        return tests
    ids = {test.id for test in wide}
    test_groups = {test.test_group for test in wide if test.test_group}
    claim = Claim(seen_at_collection(placement))
    return [
        routed._replace(claim=claim, widened=True)
        if routed.test.id in ids or routed.test.test_group in test_groups
        else routed
        for routed in tests
    ]
