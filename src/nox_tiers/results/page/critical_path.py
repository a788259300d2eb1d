"""Describing a critical path for the page: what each step was, and how long it took."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from nox_tiers.results.critical_path import CriticalPath
from nox_tiers.results.page.naming import run_name
from nox_tiers.results.page.workers import Work, WorkByWorker
from nox_tiers.results.result import ON_THE_CLOCK, Activity, Result, Span
from nox_tiers.terminal_text import one_line
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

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


class Step(NamedTuple):
    """One line of the table."""

    span: Span
    name: str
    where: str
    tests: str  # How many tests ran in the step.
    earlier_attempt: str  # The longest attempt in the step that had to be made again.


class PathTable(NamedTuple):
    """The longest steps of one critical path, under a sentence that sums the path up."""

    caption: str
    steps: list[Step]
    seconds: float  # The bars are drawn on this scale.


def path_table(result: Result, path: CriticalPath, work: WorkByWorker) -> PathTable:
    spans = _without_overlap(path.spans)
    longest = sorted(spans, key=_seconds, reverse=True)[:_MOST_STEPS]
    steps = [
        _step(result, span, work.get((path.run.info.id, span.worker), Work()))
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


def _step(result: Result, span: Span, work: Work) -> Step:
    devices = f" on {listing(span.devices, most=8)}" if span.devices else ""
    where = " · ".join(filter(None, [span.suite, (span.worker or "") + devices]))
    if span.activity != "run":
        return Step(span, _NAMES[span.activity], where, "", "")
    tests, attempt = _describe_tests(result, span, work), _describe_attempts(result, span, work)
    return Step(span, _NAMES[span.activity], where, tests, attempt)


def _describe_tests(result: Result, span: Span, work: Work) -> str:
    def start_of(index: int) -> float:
        return result.tests[index].start or 0.0

    first, stop = (bisect_left(work.tests, edge, key=start_of) for edge in (span.start, span.end))
    if not (rows := [result.tests[index] for index in work.tests[first:stop]]):
        return ""
    fixtures = sum(row.shared_seconds for row in rows)
    shared = f", {show_duration(fixtures)} in fixtures" if fixtures >= _NOTICEABLE_SECONDS else ""
    return count_of(len(rows), "test") + shared


def _describe_attempts(result: Result, span: Span, work: Work) -> str:
    within = [pair for pair in work.attempts if span.start <= pair[1].start < span.end]
    if not within:
        return ""
    index, longest = max(within, key=lambda pair: pair[1].seconds)
    more = f", and {len(within) - 1:,} more" if len(within) > 1 else ""
    name = one_line(result.tests[index].id.split("::", 1)[-1])
    ended = f"{longest.outcome} after {show_duration(longest.seconds)}"
    return f"earlier attempt of {name}: {ended}{more}"
