"""What --reproduce makes of a result. test_debugging.py has real runs."""

from dataclasses import replace

import pytest
from support.made_results import made_result

from nox_tiers.cli.running.reproducing import _without_hidden, unreproduced
from nox_tiers.errors import UserError
from nox_tiers.plan.replay import Replay
from nox_tiers.results.result import EarlierAttempt, Row
from nox_tiers.results.workers import with_unrun

MADE = made_result(1)


@pytest.mark.parametrize(
    ("then", "now", "is_enough"),
    [
        ("--db=x://[hidden]@db", "", False),
        ("--db=x://[hidden]@db", "--db=x://[hidden]@db", False),
        ("--db=x://[hidden]@db", "--db x://u:p@db", True),
        ("--db [hidden]", "--db=real", True),
        ("-o key=[hidden]", "-o other=1", False),
        ("-o key=[hidden]", "-okey=real", True),
    ],
)
def test_a_hidden_argument_must_be_given_again(then, now, is_enough):
    recorded = ["--a", *then.split(), "--b=1"]
    if is_enough:
        assert _without_hidden(recorded, now.split()) == ["--a", "--b", "1"]
    else:
        with pytest.raises(UserError, match="give that argument again"):
            _without_hidden(recorded, now.split())


def test_an_argument_that_is_typed_again_is_not_passed_twice():
    assert _without_hidden(["--a", "--b=1"], ["--a"]) == ["--b", "1"]


def ran(test, worker, start, **fields):
    return replace(MADE.tests[0], id=test, worker=worker, start=start, **fields)


def unrun(test):
    return Row(test, *MADE.tests[0].key[1:], "not_run")


def order(*rows):
    return [[row.id for row in worker] for worker in with_unrun(replace(MADE, tests=rows))]


def test_what_never_ran_follows_its_files_last_worker_or_has_its_own():
    rows = ran("a::1", "gw0", 1), ran("a::2", "gw1", 2), ran("b::1", "gw0", 3)
    never = map(unrun, ["a::3", "c::1", "c::2", "engine"])
    assert order(*rows, *never) == [["a::1", "b::1"], ["a::2", "a::3"], ["c::1", "c::2"]]


def test_a_flaky_test_is_replayed_where_it_failed():
    earlier = (EarlierAttempt("crashed", 2, 0.1, "gw0"),)
    first, again = ran("a::1", "gw0", 1), ran("a::2", "gw1", 3, earlier=earlier)
    assert order(first, replace(again, outcome="flaky")) == [["a::1", "a::2"]]
    assert order(first, again) == [["a::1"], ["a::2"]]  # The earlier attempt did not count.


def test_a_skip_answers_neither_a_failure_nor_a_hang():
    rows = ran("a::1", "gw0", 1), ran("a::2", "gw0", 2, outcome="failed")
    rows += unrun("a::3"), unrun("a::4")
    now = {row.key: replace(row, outcome="skipped") for row in rows}
    [fault] = unreproduced(Replay((rows,)), now)
    assert [row.id for row in rows if row.id in fault] == ["a::2", "a::3"]
