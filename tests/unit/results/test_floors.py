"""--cov-fail-under is judged on the data of all tests, or not at all."""

import pytest

from nox_tiers.results.coverage_floors import (
    FLOOR_WAITS,
    judge_floors,
    judge_joined_floors,
    scope_of,
)
from nox_tiers.results.result import Covered, Fault, Note, Row, Run, RunInfo

PART = ("l2", "s", "cpu", 0)


def run(missing, *, floor=80, total=10, scope="", **fields):
    covered = Covered(scope, (PART,), floor, 0, {"a.py": total}, {"a.py": tuple(missing)})
    return Run(RunInfo("run", 0, "", (), (), **fields), 1, False, coverage=(covered,))


@pytest.mark.parametrize(
    ("missing", "total", "floor", "kinds"),
    [("12", 10, 80, []), ("123", 10, 80, [Fault]), ("1", 1000, 100, [Fault]), ("1", 200, 99.6, [])],
)
def test_one_run_is_judged_as_coverage_py_would(missing, total, floor, kinds):
    assert list(map(type, judge_floors(run(missing, floor=floor, total=total), []))) == kinds


@pytest.mark.parametrize(("second", "kinds"), [("456", []), ("2345", [Fault])])
def test_a_line_is_missing_only_if_every_shard_missed_it(second, kinds):
    shards = [run(lines, num_shards=2, shard_id=n) for n, lines in enumerate(["12345", second])]
    assert list(judge_floors(shards[0], [])) == [Note(FLOOR_WAITS)]
    assert list(map(type, judge_joined_floors(shards, [], ()))) == kinds


def test_with_data_missing_it_is_not_judged_and_says_why():
    crashed = Row("t.py::a", *PART, "crashed", 1, run="run")
    findings = [
        *judge_floors(run("12345"), [crashed]),
        *judge_floors(run("12345", held=("another suite",)), []),
        *judge_joined_floors([run("12345", step="l2_s")], [], ["another"]),
    ]
    assert findings == [
        Note(f"the coverage floor is not judged, since {cause}")
        for cause in (
            "there is no data for t.py::a",
            "selection left tests out",
            "some steps did not run",
        )
    ]


def test_steps_are_judged_together_only_if_their_conditions_agree():
    steps = [
        run("1234", floor=10, scope=scope_of("", [10]), step="a"),
        run("5", floor=100, scope=scope_of("", [100]), step="b"),
    ]
    [fault] = judge_joined_floors(steps, [], ())
    assert "is 90.00%, under its floor of 100%" in fault.message


def test_a_parts_own_floor_does_not_wait_for_other_suites():
    alone = run("123", scope=scope_of("s 0", [80]), step="s", held=("another suite",))
    assert list(map(type, judge_floors(alone, []))) == [Fault]
