"""Whether the sizes of a suite have, between them, run the tests that the larger left out."""

import pytest

from nox_tiers.results.joining import merge
from nox_tiers.results.result import ByUsage, Ended, JobInfo, Row, RunInfo, Selected, TierInfo
from nox_tiers.results.verdict import judge_events

KEPT, LEFT = "tests/test_a.py::test_kept", "tests/test_b.py::test_left"


def result_of(size, outcomes, shard=(0, 1), filters=(), **selected):
    part = ("l2", "engine", size, 0)
    jobs = (JobInfo(*part[:3], {0: "tests"}),)
    info = RunInfo(
        f"{size}{shard}", 1, "", (TierInfo("l2"),), jobs, code="one", filters=filters,
        shard_id=shard[0], num_shards=shard[1],
    )  # fmt: skip
    rows = [Row(test, *part, outcome, run=info.id) for test, outcome in outcomes.items()]
    return judge_events([info, Selected(*part, tuple(outcomes), **selected), *rows, Ended(1)])


def lost(*smaller):
    large = result_of("large", {KEPT: "passed"}, left_to={"small": (LEFT,)})
    return [fault.message for fault in merge([large, *smaller]).faults if LEFT in fault.message]


@pytest.mark.parametrize(
    "small",
    [
        result_of("small", {}),
        result_of("small", {"tests/test_b.py": "skipped"}),
        result_of("small", {LEFT: "skipped"}, excused=(LEFT,)),
        result_of("small", {LEFT: "xfailed"}, excused=(LEFT,)),
    ],
    ids=["not collected", "module skipped", "marked to skip", "marked to fail"],
)
def test_a_test_that_the_smaller_machine_collects_otherwise_is_lost(small):
    assert len(lost(small)) == 1
    assert len(lost(small, result_of("mirror", {LEFT: "passed"}))) == 1


@pytest.mark.parametrize(
    "small",
    [
        [result_of("small", {LEFT: "passed"})],
        [result_of("small", {"tests/test_b.py": "quarantined"})],
        [result_of("small", {}, by_usage=ByUsage((LEFT,), 1, {}, None, is_shadow=False))],
        [result_of("small", {}, left_to={"tiny": (LEFT,)})],
        [result_of("small", {}, (0, 2)), result_of("small", {LEFT: "passed"}, (1, 2))],
        [result_of("small", {}, filters=("-k other",))],
        [],
    ],
    ids=["ran", "import failed", "usage", "passed on", "other shard", "narrowed", "no run"],
)
def test_a_test_that_is_accounted_for_in_another_way_is_not_lost(small):
    assert lost(*small) == []
