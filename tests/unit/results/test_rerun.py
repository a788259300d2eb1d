"""A command that is offered for running a test again selects that test."""

import pytest

from nox_tiers.plan.job import Part
from nox_tiers.results.rerun import RerunCommands, plain_pytest
from nox_tiers.results.result import JobInfo, Row, RunInfo, TierInfo
from nox_tiers.results.verdict import judge_events

PART = ("l2", "s", "cpu", 0)


@pytest.mark.parametrize(
    ("test", "filters", "words"),
    [
        ("a.py::t", ("-m slow", "-k a or b"), "a.py::t --suite s -m slow -k 'a or b'"),
        ("a.py::t", ("-k [hidden]",), "a.py::t --suite s -k ''"),
        ("s::part 0", ("-m slow",), "--suite s -m slow"),
        ("s::build", ("-m slow",), "s::build --suite s"),
    ],
)
def test_the_runs_filters_replace_those_of_addopts_again(test, filters, words):
    jobs = (JobInfo(*PART[:3], {0: "tests"}),)
    result = judge_events([RunInfo("run", 0, "", (TierInfo("l2"),), jobs, filters=filters)])
    assert RerunCommands(result).command(Row(test, *PART, "failed")) == f"nox -s l2 -- {words}"


def test_plain_pytest_gets_both_kinds_of_filter():
    part = Part(0, {}, ".", marks=("slow",), keywords=("a", "b"))
    line = plain_pytest(part, ["a.py::t"])
    assert line == "python -m pytest -m '(slow)' -k '(a) and (b)' a.py::t"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--runslow",), "--runslow"),
        (("--runslow", "--hardware=h100"), "-- --runslow --hardware=h100"),
        (("--suites", "all"), "-- --suites all"),
    ],
)
def test_a_plugins_option_that_resembles_ours_stays_after_a_second_separator(args, words):
    jobs = (JobInfo(*PART[:3], {0: "tests"}),)
    result = judge_events([RunInfo("run", 0, "", (TierInfo("l2"),), jobs, pytest_args=args)])
    line = RerunCommands(result).command(Row("a.py::t", *PART, "failed"))
    assert line == f"nox -s l2 -- a.py::t --suite s {words}"
