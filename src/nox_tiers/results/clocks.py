"""Working out the wall-clock of each tier and job from a run's spans.

The clock counts only while something is collecting, starting or running. Waiting for an install,
a download or a device is reported separately, and does not count against a budget.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from nox_tiers.results.result import ON_THE_CLOCK, Run, Span, SuiteTime, TierTime

# Where two kinds of wait overlap, the time goes to the one that comes first here.
_WAITS = ("install", "setup", "fetch", "lease")
_SHORTEST_WAIT = 0.05  # A wait of fewer seconds is not reported.


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the time during which at least one of the intervals was in progress."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def time_taken(spans: Iterable[Span]) -> float:
    return covered((span.start, span.end) for span in spans)


def on_the_clock(run: Run, tier: str) -> list[Span]:
    """Return the run's spans that count against this tier's budget."""
    return _spans_of_tier(run, tier, ON_THE_CLOCK)


def _spans_of_tier(run: Run, tier: str, activities: Collection[str]) -> list[Span]:
    if all(declared.name != tier for declared in run.info.tiers):
        return []
    return [span for span in run.spans if span.activity in activities and span.tier in (tier, None)]


def tier_times(runs: Sequence[Run]) -> tuple[TierTime, ...]:
    """Return each tier's time in its slowest run.

    It has the longest wait of each kind in any of the runs, and the device time of them all.
    """
    by_name: dict[str, list[TierTime]] = {}
    for run in runs:
        for time in _tier_times_in(run):
            by_name.setdefault(time.name, []).append(time)
    joined = []
    for times in by_name.values():
        kinds = dict.fromkeys(kind for time in times for kind in time.waits)
        waits = {kind: max(time.waits.get(kind, 0.0) for time in times) for kind in kinds}
        device_seconds = round(sum(time.device_seconds for time in times), 3)
        slowest = max(times, key=lambda time: time.seconds)
        joined.append(replace(slowest, waits=waits, device_seconds=device_seconds))
    return tuple(joined)


def _tier_times_in(run: Run) -> Iterator[TierTime]:
    device_seconds = round(run.info.gpus * run.seconds, 3)
    for tier in run.info.tiers:
        spans = on_the_clock(run, tier.name)
        seconds = so_far = time_taken(spans)
        waits = {}
        for activity in _WAITS:
            spans += _spans_of_tier(run, tier.name, [activity])
            if (waited := time_taken(spans) - so_far) >= _SHORTEST_WAIT:
                waits[activity] = round(waited, 3)
            so_far += waited
        if run.queued >= _SHORTEST_WAIT:
            waits["queue"] = round(run.queued, 3)
        yield TierTime(tier.name, round(seconds, 3), tier.budget_seconds, waits, device_seconds)


def suite_times(runs: Sequence[Run]) -> tuple[SuiteTime, ...]:
    """Return each job's time in its slowest run."""
    slowest: dict[tuple[str, str, str], SuiteTime] = {}
    for run in runs:
        active: dict[tuple[str | None, ...], list[Span]] = {}
        for span in run.spans:
            if span.activity in ON_THE_CLOCK:
                active.setdefault((span.tier, span.suite, span.hardware), []).append(span)
        for job in run.info.jobs:
            seconds = round(time_taken(active.get(job.key, ())), 3)
            if job.key not in slowest or seconds >= slowest[job.key].seconds:
                time = SuiteTime(job.suite, job.tier, job.hardware, seconds, job.budget_seconds)
                slowest[job.key] = time
    return tuple(slowest.values())
