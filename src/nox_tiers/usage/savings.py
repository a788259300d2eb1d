"""Works out what selection by usage has saved, or would have, and puts that into words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nox_tiers.results.history.trend_format import ShadowSavings
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import PartKey, Result, Row, Run, Savings
from nox_tiers.units import count_of, show_duration
from nox_tiers.usage.choice import MOST_REASONS, LeftOutStep

_MOST_MISSED = 50
_DAY = 86400


def savings_of(runs: Sequence[Run], rows: Sequence[Row]) -> Savings | None:
    """Return the savings of these runs, or None if none of them selected by usage."""
    # Every shard of a part reports the same choice, so each part counts once.
    parts = {part.key: part.by_usage for run in runs for part in run.digests if part.by_usage}
    if not parts:
        return None
    left_out: dict[PartKey, set[str]] = {key: set(part.held) for key, part in parts.items()}
    ran_anyway = [row for row in rows if row.id in left_out.get(row.part_key, ())]
    is_shadow = all(part.is_shadow for part in parts.values())
    total_seconds = sum(row.seconds for row in rows)
    if is_shadow:
        saved_seconds = sum(row.seconds for row in ran_anyway)
    else:
        saved_seconds = sum(part.seconds for part in parts.values())
        total_seconds += saved_seconds
    made = [part.recorded for part in parts.values() if part.recorded is not None]
    reasons = sum((Counter(part.reasons) for part in parts.values()), Counter[str]())
    count = sum(map(len, left_out.values()))
    return Savings(
        is_shadow,
        held=count,
        tests=len(rows) + count - len(ran_anyway),
        seconds=round(saved_seconds, 3),
        of_seconds=round(total_seconds, 3),
        record_age=max(0.0, round(runs[0].info.began - min(made))) if made else None,
        reasons=dict(reasons.most_common()),
        missed=tuple(dict.fromkeys(row.id for row in ran_anyway if row.outcome in FAILING)),
    )


def with_left_out_steps(result: Result, steps: Sequence[LeftOutStep], now: float) -> Savings | None:
    """Return the savings of a build, including those of its steps that took no machine."""
    ran = sum(row.seconds for row in result.tests)
    saved = result.savings or Savings(False, 0, len(result.tests), 0, ran, None, {}, ())
    if not steps or saved.is_shadow:
        return result.savings
    tests, seconds = sum(step.tests for step in steps), sum(step.seconds for step in steps)
    return replace(
        saved,
        held=saved.held + tests,
        tests=saved.tests + tests,
        seconds=saved.seconds + seconds,
        of_seconds=saved.of_seconds + seconds,
        record_age=max(saved.record_age or 0.0, *(round(now - step.recorded) for step in steps)),
    )


def savings_block(savings: Savings | None) -> tuple[str, list[str]]:
    """Return the title and the lines that the terminal, a build's verdict and the page show."""
    if not savings:
        return "", []
    title = "Selection by usage, as a shadow" if savings.is_shadow else "Selection by usage"
    return title, list(_lines(savings))


def _lines(savings: Savings) -> Iterator[str]:
    tests = f"{savings.held:,} of {count_of(savings.tests, 'test')}"
    time = _time(savings.seconds, savings.of_seconds)
    if savings.is_shadow:
        yield f"it would have left out {tests}, and saved {time}"
    else:
        yield f"{tests} left out, since nothing that they used has changed; saved about {time}"
    if (age := savings.record_age) is not None:
        shown = count_of(int(age // _DAY), "day") if age > 2 * _DAY else show_duration(age)
        yield f"the record is {shown} old"
    verb = "would run" if savings.is_shadow else "selected"
    for why, count in list(savings.reasons.items())[:MOST_REASONS]:
        yield f"{count:,} {verb}: {why}"
    if savings.is_shadow:
        yield f"it would have missed {_failures(len(savings.missed))}"
    yield from (f"MISSED {test}" for test in savings.missed[:_MOST_MISSED])


def watch_lines(watch: ShadowSavings) -> Iterator[str]:
    """Yield what the history says that selection would have saved and missed, over many runs."""
    yield (
        f"in {count_of(watch.runs, 'run')} of everything, it would have saved "
        f"{_time(watch.seconds, watch.of_seconds)}, and missed {_failures(len(watch.missed))}"
    )
    yield from (f"MISSED {test}" for test in watch.missed[:_MOST_MISSED])


def _time(seconds: float, whole: float) -> str:
    share = seconds / (whole or 1)
    if whole < 1:  # Durations are shown in whole seconds.
        return f"{share:.0%} of test time"
    return f"{show_duration(seconds)} of test time ({share:.0%} of {show_duration(whole)})"


def _failures(count: int) -> str:
    return count_of(count, "failure") if count else "no failure"
