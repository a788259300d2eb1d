"""Advice from earlier runs: memory marks, flaky tests and slower tests."""

from dataclasses import replace
from itertools import count

import pytest
from support.made_results import made_result

from nox_tiers.advice.earlier_runs import advise_on_history
from nox_tiers.advice.packing import advise_memory
from nox_tiers.plan.manifest import Demand
from nox_tiers.project.specs import Project
from nox_tiers.results.result import EarlierAttempt
from nox_tiers.units import GIB

MADE = made_result(1)
TEST = MADE.tests[0].id


RUN_NUMBERS = count()


def run(info=None, **fields):
    """Return the result of a new run of one test, with these fields in its info and its row."""
    info = replace(MADE.runs[0].info, **{"id": f"run-{next(RUN_NUMBERS)}", **(info or {})})
    row = replace(MADE.tests[0], **{"run": info.id, **fields})
    return replace(MADE, tests=(row,), runs=(replace(MADE.runs[0], info=info),))


@pytest.fixture
def advise(tmp_path):
    project = Project(tmp_path, tiers={})
    return lambda results, tests=(TEST,): list(advise_on_history(project, results, tests))


@pytest.mark.parametrize(
    ("demand", "peaks", "mark"),
    [
        (Demand(1), [5], 'devices(1, memory="7GiB")'),
        (Demand(1), [2, 5], 'devices(1, memory="7GiB")'),
        (Demand(2, 40 * GIB, cpu=False), [5], 'devices(2, memory="7GiB", cpu=False)'),
        (Demand(1, 4 * GIB), [5], 'devices(1, memory="7GiB")'),
        (Demand(1, 4 * GIB), [75], "devices(1)"),
        (Demand(1, 7 * GIB), [5], None),
        (Demand(1), [50], None),
    ],
)
def test_memory_marks(demand, peaks, mark):
    results = [run(peak_memory=peak * GIB) for peak in peaks]
    advice, unmeasured = advise_memory(results, {(TEST, "h100"): demand})
    assert [mark in each.edit for each in advice] == [True] * bool(mark)
    assert not unmeasured


@pytest.mark.parametrize("peak", [None, 0])
def test_no_mark_is_advised_without_a_peak(peak):
    assert advise_memory([run(peak_memory=peak)], {(TEST, "h100"): Demand(1)}) == ([], [TEST])


@pytest.mark.parametrize(
    ("latest_first", "kinds"),
    [
        ([run(), run()], []),
        ([run(outcome="flaky")], ["flaky"]),
        ([run(), run(outcome="failed")], ["flaky"]),
        ([run(), run(outcome="quarantined")], ["flaky"]),  # as in `report --history`
        ([run(), run({"code": "older"}, outcome="failed")], []),
        ([run(), run({"swaps": {"a": "b"}}, outcome="failed")], []),
        ([run(), run({"pytest_args": ("-Werror",)}, outcome="failed")], []),
        ([run(), run({"pytest_args": ("-x",)}, outcome="failed")], ["flaky"]),
        ([run({"data": {"a": "1"}}), run({"data": {"a": "2"}}, outcome="failed")], []),
        ([run({"step": "s", "data": {"a": "1"}}), run({"step": "s"}, outcome="failed")], ["flaky"]),
        ([run(seconds=9), run(), run()], ["slower"]),
        ([run(seconds=9), run({"machine": "faster"})], []),
        ([run(seconds=9, fixture_seconds=8), run()], []),
        ([run(seconds=0.3), run(seconds=0.1)], []),
        ([run(), run(seconds=9)], []),
    ],
)
def test_flaky_and_slower(advise, latest_first, kinds):
    assert [each.kind for each in advise(latest_first)] == kinds


def test_a_test_that_is_gone_gets_no_advice(advise):
    results = [run(outcome="flaky", peak_memory=GIB)]
    assert not advise(results, tests=())
    assert advise_memory(results, {}) == ([], [])


def after(name, earlier, outcome):
    rows = [replace(MADE.tests[0], id=test, start=0.0, run=name) for test in earlier]
    result = run({"id": name}, outcome=outcome, run=name)
    return replace(result, tests=(*rows, *result.tests))


@pytest.mark.parametrize(
    ("failed_after", "passed_after", "kind"),
    [
        (["ab", "ac"], ["bc"], "polluted"),
        (["ab"], ["a", "b"], "polluted"),
        (["ab"], ["abc"], "flaky"),
        (["a", "b"], [""], "flaky"),
        ([""], ["a"], "flaky"),
    ],
)
def test_pollution_is_told_from_flakiness(advise, failed_after, passed_after, kind):
    results = [after(f"f{at}", each, "failed") for at, each in enumerate(failed_after)]
    results += [after(f"p{at}", each, "passed") for at, each in enumerate(passed_after)]
    [advice] = advise(results)
    assert advice.kind == kind
    assert ("--find-polluter" in advice.edit) == (kind == "polluted")


@pytest.mark.parametrize(
    ("memory", "passed_after", "kind"),
    [(20, [], "polluted"), (20, ["a"], "flaky"), (5, [], "flaky")],
)
def test_a_rerun_in_a_fresh_worker_does_not_hide_pollution(advise, memory, passed_after, kind):
    result = after("f", "a", "flaky")
    first, row = result.tests
    crash = EarlierAttempt("crashed", 1.0, 0.5, row.worker, row.devices, memory * GIB)
    results = [replace(result, tests=(first, replace(row, worker="gw1", earlier=(crash,))))]
    results += [after("p", each, "passed") for each in passed_after]
    [advice] = advise(results)
    assert advice.kind == kind
