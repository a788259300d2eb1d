"""Judging a run, by comparing the tests that it selected with the rows that it recorded.

No process's exit status is trusted here. A selected test without a row fails the run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nox_tiers.errors import RETRY_ELSEWHERE
from nox_tiers.results.clocks import suite_times, tier_times
from nox_tiers.results.outcomes import DID_NOT_RUN, FAILING
from nox_tiers.results.result import (
    FORMAT,
    Covered,
    Ended,
    Event,
    Fault,
    Note,
    PartKey,
    Result,
    Row,
    Run,
    RunInfo,
    Selected,
    Span,
    Status,
    SuiteTime,
    Surroundings,
    TierTime,
)
from nox_tiers.results.rows import Rows
from nox_tiers.units import count_of, show_duration
from nox_tiers.usage.savings import savings_of

_NEVER_RAN = "the run ended before this had an outcome"


def judge_events(events: Sequence[Event]) -> Result:
    """Return the verdict on one run's journal, which may have been cut short."""
    info = events[0]
    assert isinstance(info, RunInfo)
    first_selections: dict[PartKey, Selected] = {}
    expected: dict[PartKey, list[str]] = {}
    for event in events:
        if isinstance(event, Selected):
            first_selections.setdefault(event.key, event)
            expected.setdefault(event.key, []).extend(event.ids)
    selections = list(first_selections.values())
    ids = [event.id for event in events if isinstance(event, Row)]
    ids += [test for of_part in expected.values() for test in of_part]
    recorded = Rows(ids, ((info, selected) for selected in selections))
    for event in events:
        if isinstance(event, Row):
            recorded.add(event, None if event.resumed else info)
        elif isinstance(event, Selected) and event is first_selections[event.key]:
            recorded.collected(event, event.ids, info)
    rows = [*_take_expected_rows(info, expected, recorded), *recorded.all()]
    spans = [event for event in events if isinstance(event, Span)]
    ended = next((event for event in events if isinstance(event, Ended)), None)
    if ended is None:
        spans += _spans_of(rows)
        ended = Ended(max((span.end for span in spans), default=0.0), interrupted=True)
    run = Run(
        info,
        ended.seconds,
        ended.interrupted,
        digests=tuple(replace(selected, ids=()) for selected in selections),
        spans=tuple(spans),
        written=ended.written,
        coverage=tuple(event for event in events if isinstance(event, Covered)),
        surroundings=next((e for e in reversed(events) if isinstance(e, Surroundings)), None),
        carried_from=tuple(dict.fromkeys(row.run for row in rows if row.resumed)),
    )
    return judge(
        [run],
        rows,
        [event for event in events if isinstance(event, Fault)],
        [event.message for event in events if isinstance(event, Note)],
        may_be_empty=bool(info.step) or any(selected.elsewhere for selected in selections),
    )


def _take_expected_rows(
    info: RunInfo, expected: Mapping[PartKey, Sequence[str]], recorded: Rows
) -> Iterator[Row]:
    """Take each selected test's row out of `recorded`, or make a "not_run" row if it has none.

    A part that was never collected gets one row, under the part's label.
    """
    for job in info.jobs:
        for index, label in job.parts.items():
            part = (*job.key, index)
            for test in expected.get(part, [label]):
                row = recorded.pop(part, test)
                yield row or Row(test, *part, "not_run", message=_NEVER_RAN, run=info.id)


def _spans_of(rows: Sequence[Row]) -> Iterator[Span]:
    """Yield a span for each test that ran. A killed run never wrote its last spans."""
    for row in rows:
        if row.start is not None and not row.resumed:
            end = row.start + row.seconds
            yield Span("run", row.start, end, row.id, *row.job_key, row.worker, row.devices)


def judge(
    runs: Sequence[Run],
    rows: Sequence[Row],
    faults: Sequence[Fault],
    notes: Sequence[str],
    *,
    may_be_empty: bool = False,
) -> Result:
    """Return the verdict on these rows. A tier that ran no test fails, unless `may_be_empty`."""
    result = Result(
        FORMAT,
        "passed",
        tier_times(runs),
        tuple(rows),
        suites=suite_times(runs),
        faults=tuple(dict.fromkeys(faults)),
        notes=tuple(dict.fromkeys(notes)),
        held=tuple(line for run in runs for line in run.info.held),
        runs=tuple(runs),
        savings=savings_of(runs, rows),
    )
    status, reason = _status(result, may_be_empty)
    return replace(result, status=status, reason=reason)


def _status(result: Result, may_be_empty: bool) -> tuple[Status, str]:
    outcomes = Counter(row.outcome for row in result.tests)
    if any(run.interrupted for run in result.runs):
        return "interrupted", "the run was stopped"
    if failing := [row for row in result.tests if row.outcome in FAILING]:
        # The id of a file or a folder has no "::".
        tests = sum("::" in row.id and not row.is_of_whole_part for row in failing)
        reasons = [f"{count_of(tests, 'test')} did not pass"] if tests else []
        if tests < len(failing):
            reasons.append("some tests could not be collected or set up")
        return "failed", ", and ".join(reasons)
    if result.faults:
        return "error", result.faults[0].message.partition("\n")[0]
    if outcomes["not_run"]:
        return "error", f"{count_of(outcomes['not_run'], 'test')} did not run"
    if not may_be_empty and (reason := _why_empty(result)):
        return "error", reason
    if overrun := next(overruns(result), None):
        return "over_budget", overrun[1]
    return "passed", ""


def _why_empty(result: Result) -> str | None:
    """Return the reason to fail a result in which some tier has run no test."""
    if not result.runs:
        return "there is no run to judge"
    jobs = [job for run in result.runs for job in run.info.jobs]
    prerequisites = {(*job.key, index) for job in jobs for index in job.prerequisites}
    selections = [selected for run in result.runs for selected in run.digests]
    excused = {
        row.tier
        for row in result.tests
        if row.outcome not in DID_NOT_RUN and row.part_key not in prerequisites
    }
    excused |= {selected.tier for selected in selections if selected.held}
    # Selection by usage may find that all tests belong to another size, whose step is held.
    with_tests_elsewhere = {
        selected.tier
        for selected in selections
        if selected.elsewhere and selected.by_usage and not selected.by_usage.is_shadow
    }
    for tier in (tier.name for tier in result.tiers if tier.name not in excused):
        if any(row.tier == tier for row in result.tests):
            return f"nothing ran in {tier}: every test was skipped or unavailable"
        if tier not in with_tests_elsewhere:
            return f"nothing was selected in {tier}; check its marks and paths, and any -k or -m"
    return None


def is_over(time: TierTime | SuiteTime) -> bool:
    return time.budget_seconds is not None and time.seconds > time.budget_seconds


def over_budget(result: Result) -> list[str]:
    """Return the names of the tiers and suites that took longer than their budgets."""
    times: list[TierTime | SuiteTime] = [*result.tiers, *result.suites]
    return [time.name for time in times if is_over(time)]


def overruns(result: Result) -> Iterator[tuple[object, str]]:
    """Yield each overrun that fails the run, as a tier's name or a job's key, and a message."""
    tiers = (tier for run in result.runs for tier in run.info.tiers)
    strict = {tier.name for tier in tiers if tier.over_budget == "fail"}
    times: dict[object, TierTime | SuiteTime] = {
        tier.name: tier for tier in result.tiers if tier.name in strict
    }
    for suite in result.suites:
        if suite.tier in strict:
            times[suite.tier, suite.name, suite.hardware] = suite
    for key, time in times.items():
        if is_over(time):
            took, budget = show_duration(time.seconds), show_duration(time.budget_seconds or 0)
            yield key, f"{time.name} took {took}, and its budget is {budget}"


def exit_status(result: Result) -> int:
    if result.status == "passed":
        return 0
    only_machine_faults = result.faults and all(fault.retry for fault in result.faults)
    return RETRY_ELSEWHERE if result.status == "error" and only_machine_faults else 1
