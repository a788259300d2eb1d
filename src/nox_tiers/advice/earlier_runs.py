"""Advice from earlier runs: flaky and polluted tests, and tests that became slower.

Whether a test is flaky or polluted is decided by `trends_of`, so `report --history` agrees.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import mean, median
from typing import Literal

from nox_tiers.advice.advice import Advice
from nox_tiers.project.specs import Project
from nox_tiers.results.comparing import is_slower
from nox_tiers.results.history.local import rows_that_ran
from nox_tiers.results.history.summaries import summary_of
from nox_tiers.results.history.trends import trends_of
from nox_tiers.results.result import Result, Row, RunInfo
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

_Runs = Sequence[tuple[Row, RunInfo]]  # These are one test's runs, the latest first.


def advise_on_history(
    project: Project, results: Sequence[Result], tests: Collection[str]
) -> Iterator[Advice]:
    """Yield advice about the tests with these ids. `results` must have the latest first."""
    runs_by_test: dict[str, list[tuple[Row, RunInfo]]] = {}
    for row, info in rows_that_ran(results):
        if row.id in tests:
            runs_by_test.setdefault(row.id, []).append((row, info))
    yield from _flaky_and_polluted(project, results, runs_by_test)
    for test, runs in runs_by_test.items():
        # Times can be compared only within one job, on one machine, with the same arguments.
        comparable: dict[object, list[tuple[Row, RunInfo]]] = {}
        for row, info in runs:
            comparable.setdefault((row.key, info.machine, info.pytest_args), []).append((row, info))
        if slower := list(filter(None, (_slower(test, alike) for alike in comparable.values()))):
            yield max(slower, key=lambda advice: advice.minutes)


def _flaky_and_polluted(
    project: Project, results: Sequence[Result], runs_by_test: Mapping[str, _Runs]
) -> Iterator[Advice]:
    by_name = {str(index): result for index, result in enumerate(results) if result.runs}
    summaries = {
        name: summary_of(result, whole=False, in_ci=False) for name, result in by_name.items()
    }
    trends = trends_of(project, summaries, lambda names: {name: by_name[name] for name in names})
    for flaky in trends.flaky:
        if runs := runs_by_test.get(flaky.id):
            edit = f"Fix it. Until then: {flaky.quarantine}"
            yield _failing("flaky", flaky.failures, runs, "passed with the same code.", edit)
    for polluted in trends.polluted:
        if runs := runs_by_test.get(polluted.id):
            when = (
                f"only where its worker had first run {listing(polluted.suspects, most=3)}. "
                "Otherwise it passed with the same code."
            )
            edit = f"Confirm it, with the folder of a run in which it failed: {polluted.search}"
            yield _failing("polluted", polluted.failures, runs, when, edit)


def _failing(
    kind: Literal["flaky", "polluted"], failures: int, runs: _Runs, details: str, edit: str
) -> Advice:
    """Return advice whose saving is the time that the test's failures waste in an average run."""
    test = runs[0][0].id
    minutes = failures / len(runs) * mean(row.seconds for row, _ in runs) / 60
    finding = f"{test} failed in {failures} of {count_of(len(runs), 'run')}, and {details}"
    return Advice(kind, minutes, "test", finding, edit, (test,))


def _slower(test: str, runs: _Runs) -> Advice | None:
    latest = runs[0][0]
    earlier = [row.own_seconds for row, _ in runs[1:] if row.outcome == "passed"]
    if latest.outcome != "passed" or not earlier:
        return None
    seconds, usual = latest.own_seconds, median(earlier)
    if not is_slower(seconds, than=usual):
        return None
    return Advice(
        "slower",
        (seconds - usual) / 60,
        "test",
        f"{test} took {show_duration(seconds)} on {latest.hardware}, and a median of "
        f"{show_duration(usual)} in {count_of(len(earlier), 'earlier run')}.",
        "Look at what changed since the run before. If the new time is intended, this advice "
        "stops once more runs have taken as long.",
        (test,),
    )
