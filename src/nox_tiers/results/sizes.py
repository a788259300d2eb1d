"""Checks that each size of a suite has run the tests that a larger size left to it.

A size that runs alone collects for the others on its own machine. Their machines may collect
something else, as when a test is skipped on cards with less memory. That shows only once their
results are joined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from nox_tiers.project.paths import Scope
from nox_tiers.results.result import Fault, Row, Run
from nox_tiers.secrets.hiding import stored_ids
from nox_tiers.wording import listing

_JobKey = tuple[str, str, str]


@dataclass
class _Size:
    """What the whole runs of one job did with its tests."""

    handled: set[str] = field(default_factory=set)  # It ran these, or passed them on in its turn.
    excused: set[str] = field(default_factory=set)
    left_to: dict[str, dict[str, None]] = field(default_factory=dict)


def tests_that_no_size_ran(runs: Sequence[Run], rows: Sequence[Row]) -> Iterator[Fault]:
    """Yield a fault for each size that lacked or excused tests which a larger size left to it.

    The runs must have all the shards of each job. A size that has no run is not looked at, since
    the build's plan says whether it may be missing.
    """
    sizes = _sizes_of(runs)
    for (tier, suite, larger), size in sizes.items():
        for smaller, left in size.left_to.items():
            if not (taker := sizes.get((tier, suite, smaller))):
                continue
            # An included suite on that group may have run a test in its place.
            there = [row for row in rows if (row.tier, row.hardware) == (tier, smaller)]
            if lost := _lost(list(left), taker, there):
                yield Fault(
                    f"no size of {suite} in {tier} ran {listing(lost, most=3)}. {larger} left "
                    f"that to {smaller}, whose machine does not collect it, or marks it to skip or "
                    "xfail. Give such a test a devices mark that asks for the devices or the "
                    f"memory that it needs, or have the `marks` of {smaller} exclude it"
                )


def _sizes_of(runs: Sequence[Run]) -> dict[_JobKey, _Size]:
    sizes: dict[_JobKey, _Size] = {}
    for run in runs:
        if not run.info.has_whole_jobs:
            continue
        for part in run.digests:
            size = sizes.setdefault(part.key[:3], _Size())
            size.handled.update(part.held, *part.left_to.values())
            size.excused.update(part.excused)
            for smaller, ids in part.left_to.items():
                size.left_to.setdefault(smaller, {}).update(dict.fromkeys(ids))
    return sizes


def _lost(left: Sequence[str], taker: _Size, rows: Sequence[Row]) -> list[str]:
    """Return those of the tests left to a size that it did not run in earnest."""
    known = [*taker.handled, *(row.id for row in rows)]
    spelled = stored_ids(chain(left, known))
    ran = set(map(spelled, known)).difference(map(spelled, taker.excused))
    # A file that did not import has one row for all its tests, and that row reports the failure.
    broken = [row.id for row in rows if "::" not in row.id and row.outcome != "skipped"]
    is_broken = Scope(broken).has_test
    return [test for test in left if spelled(test) not in ran and not (broken and is_broken(test))]
