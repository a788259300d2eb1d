"""Finding the critical path, which is the chain of spans that set a tier's wall-clock.

Spans record when things happened, and not what they waited for. So the chain is inferred, backwards
from the last span on the clock: a span waited for something that ended just as it began.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from nox_tiers.results.clocks import on_the_clock, time_taken
from nox_tiers.results.page.naming import run_name
from nox_tiers.results.result import ON_THE_CLOCK, Activity, Result, Run, Span
from nox_tiers.results.workers import WorkByWorker, WorkerRows
from nox_tiers.terminal_text import one_line
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

_JITTER = 0.002  # One span's end and the next one's start are separate readings of the clock.
_COINCIDENCE = 0.25  # An end and a start within this many seconds count as simultaneous.
_NEAREST = 32  # Of the ends on each side of a start, only this many are looked at.
_MOST_STEPS = 30
_NOTICEABLE_SECONDS = 0.05
_NAMES: dict[Activity, str] = {
    "collect": "collection",
    "spare": "start-up, ahead",
    "start": "start-up",
    "run": "running",
    "install": "install",
    "setup": "setup",
    "fetch": "download",
    "lease": "waiting for devices",
}


class CriticalPath(NamedTuple):
    """The spans that set one tier's wall-clock."""

    tier: str
    run: Run  # The tier's slowest run.
    spans: list[Span]  # They are in order of time, and may overlap or have gaps between them.


def critical_paths(result: Result) -> list[CriticalPath]:
    """Return a path for each tier in which anything ran."""
    paths = []
    for tier in result.tiers:
        if runs := [run for run in result.runs if on_the_clock(run, tier.name)]:
            slowest = max(runs, key=lambda run: time_taken(on_the_clock(run, tier.name)))
            paths.append(CriticalPath(tier.name, slowest, critical_path(slowest, tier.name)))
    return paths


def critical_path(run: Run, tier: str) -> list[Span]:
    by_end = sorted(run.spans, key=_end_and_start)
    index: int | None = by_end.index(max(on_the_clock(run, tier), key=_end_and_start))
    chain: dict[int, Span] = {}
    while index is not None and index not in chain:
        chain[index] = by_end[index]
        index = _cause_of(index, by_end)
    return list(reversed(chain.values()))


def _end_and_start(span: Span) -> tuple[float, float]:
    return span.end, span.start


def _cause_of(index: int, by_end: Sequence[Span]) -> int | None:
    """Return the index of the span that this one most likely waited for."""
    span = by_end[index]
    ended = bisect_right(by_end, span.start + _JITTER, hi=index, key=lambda other: other.end)
    nearest = range(max(0, ended - _NEAREST), min(index, ended + _NEAREST))
    if candidates := [near for near in nearest if _ends_as_it_begins(by_end[near], span)]:
        return max(candidates, key=lambda near: _likelihood(by_end[near], span))
    # A worker that has given up a test may take a long time to tear its fixtures down.
    for later in range(ended, len(by_end)):
        if by_end[later].start < span.start and _ran_the_file_of(by_end[later], span):
            return later
    return ended - 1 if ended else None


def _ends_as_it_begins(cause: Span, span: Span) -> bool:
    # A worker can start while the one that ran tests before it is still exiting.
    overlap = _COINCIDENCE if cause.activity == "run" else _JITTER
    return cause.start <= span.start and -overlap <= span.start - cause.end <= _COINCIDENCE


def _likelihood(cause: Span, span: Span) -> tuple[float, ...]:
    """Return the signs that `span` waited for `cause`, with the strongest first."""
    # Installs, downloads and leases have no tier, and serve every job.
    prepared_its_job = not cause.worker and (not cause.tier or _job_of(cause) == _job_of(span))
    return (
        span.worker is not None and cause.worker == span.worker,
        _ran_the_file_of(cause, span),  # A new attempt waits for the one before it.
        prepared_its_job or not set(cause.devices).isdisjoint(span.devices),
        -abs(span.start - cause.end),
    )


def _ran_the_file_of(cause: Span, span: Span) -> bool:
    is_same_file = bool(span.label) and cause.label == span.label
    return is_same_file and cause.activity == "run" and _job_of(cause) == _job_of(span)


def _job_of(span: Span) -> tuple[str | None, ...]:
    return span.tier, span.suite, span.hardware


class PathLine(NamedTuple):
    """One line of the table."""

    span: Span
    name: str
    where: str
    tests: str  # How many tests ran in the step.
    earlier_attempt: str  # The longest attempt in the step that had to be made again.


class PathTable(NamedTuple):
    """The longest steps of one critical path, under a sentence that sums the path up."""

    caption: str
    steps: list[PathLine]
    seconds: float  # The bars are drawn on this scale.


def path_table(result: Result, path: CriticalPath, work: WorkByWorker) -> PathTable:
    spans = _without_overlap(path.spans)
    longest = sorted(spans, key=_seconds, reverse=True)[:_MOST_STEPS]
    steps = [
        _step(result, span, work.get((path.run.info.id, span.worker), WorkerRows()))
        for span in sorted(longest, key=lambda span: span.start)
    ]
    where = f", in its slowest run, {run_name(path.run.info)}" if len(result.runs) > 1 else ""
    caption = f"What set the wall-clock of {path.tier}{where}: {_totals(spans)}."
    if len(spans) > _MOST_STEPS:
        caption += f" The {_MOST_STEPS} longest of {len(spans):,} steps:"
    return PathTable(caption, steps, spans[-1].end or 1)


def _without_overlap(spans: Sequence[Span]) -> list[Span]:
    """End each span where the next one begins, because it delays the tier only until then."""
    shortened = [
        replace(span, end=max(span.start, min(span.end, following.start)))
        for span, following in pairwise(spans)
    ]
    return [*shortened, spans[-1]]


def _seconds(span: Span) -> float:
    return span.end - span.start


def _totals(spans: Sequence[Span]) -> str:
    """Say how much of the path each kind of activity took, the longest first."""
    totals: dict[str, float] = {}
    for span in spans:
        name = _NAMES[span.activity] + ("" if span.activity in ON_THE_CLOCK else " (off the clock)")
        totals[name] = totals.get(name, 0.0) + _seconds(span)
    totals["between steps"] = spans[-1].end - spans[0].start - sum(totals.values())
    longest, *others = sorted(totals, key=lambda name: -totals[name])
    names = [longest, *(name for name in others if totals[name] >= _NOTICEABLE_SECONDS)]
    return listing(f"{show_duration(totals[name])} {name}" for name in names)


def _step(result: Result, span: Span, work: WorkerRows) -> PathLine:
    devices = f" on {listing(span.devices, most=8)}" if span.devices else ""
    where = " · ".join(filter(None, [span.suite, (span.worker or "") + devices]))
    if span.activity != "run":
        return PathLine(span, _NAMES[span.activity], where, "", "")
    tests, attempt = _describe_tests(result, span, work), _describe_attempts(result, span, work)
    return PathLine(span, _NAMES[span.activity], where, tests, attempt)


def _describe_tests(result: Result, span: Span, work: WorkerRows) -> str:
    def start_of(index: int) -> float:
        return result.tests[index].start or 0.0

    first, stop = (bisect_left(work.tests, edge, key=start_of) for edge in (span.start, span.end))
    if not (rows := [result.tests[index] for index in work.tests[first:stop]]):
        return ""
    fixtures = sum(row.shared_seconds for row in rows)
    shared = f", {show_duration(fixtures)} in fixtures" if fixtures >= _NOTICEABLE_SECONDS else ""
    return count_of(len(rows), "test") + shared


def _describe_attempts(result: Result, span: Span, work: WorkerRows) -> str:
    within = [pair for pair in work.attempts if span.start <= pair[1].start < span.end]
    if not within:
        return ""
    index, longest = max(within, key=lambda pair: pair[1].seconds)
    more = f", and {len(within) - 1:,} more" if len(within) > 1 else ""
    name = one_line(result.tests[index].id.split("::", 1)[-1])
    ended = f"{longest.outcome} after {show_duration(longest.seconds)}"
    return f"earlier attempt of {name}: {ended}{more}"
