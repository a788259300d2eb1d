"""Comparing a result with an earlier one, and putting the differences into words.

A comparison only informs the reader. It never excuses a failure.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from nox_tiers.project.paths import PathIndex, file_of
from nox_tiers.results.outcomes import FAILING, PASSING
from nox_tiers.results.result import Comparison, Result, Row, Slower
from nox_tiers.units import show_duration

# A test is slower if it takes this many times as long, and this many seconds more.
_SLOWER, _NOTICEABLE_SECONDS = 1.5, 0.5


def is_slower(seconds: float, *, than: float) -> bool:
    return seconds > max(_SLOWER * than, than + _NOTICEABLE_SECONDS)


def compare(result: Result, base: Result, name: str, root: Path) -> Comparison:
    """Return what differs from `base`, which the reports will call `name`.

    `base` may be a run of a wider tier, and `result` may have left suites out.
    """
    now = {key_across_tiers(row): row for row in result.tests}
    before = {key_across_tiers(row): row for row in base.tests}
    newly_failing, also_failing, fixed, now_skipped, new, slower = [], [], [], [], [], []
    seconds_added = 0.0
    for key, row in now.items():
        old = before.get(key)
        if row.outcome in FAILING and old and old.outcome in FAILING:
            also_failing.append(row)
        elif row.outcome in FAILING:
            newly_failing.append(row)
        if old is None:
            if row.attempts:
                new.append(row)
                seconds_added += row.own_seconds
        elif row.outcome == "skipped" and old.outcome != "skipped" and old.attempts:
            now_skipped.append(row)
        elif row.outcome in PASSING and old.outcome in FAILING:
            fixed.append(row)
        elif row.outcome in PASSING and old.outcome in PASSING:
            took, takes = old.own_seconds, row.own_seconds
            seconds_added += takes - took
            if is_slower(takes, than=took):
                slower.append(Slower(row.id, round(took, 3), round(takes, 3)))
    files = PathIndex(file_of(row.id) for row in result.tests if "::" in row.id)
    absent = []
    for old in (row for key, row in before.items() if key not in now):
        # A file or folder that could not be collected had one row. It is not gone if its tests are
        # here now.
        if "::" in old.id or not files.under(old.id):
            absent.append(old)
        elif old.outcome in FAILING:
            fixed.append(old)
    vanished = _vanished(result, absent, root)
    return Comparison(
        name,
        newly_failing=_ids(newly_failing),
        also_failing=_ids(also_failing),
        mended=_ids(fixed),
        vanished=_ids(vanished),
        now_skipped=_ids(now_skipped),
        new=_ids(new),
        slower=tuple(sorted(slower, key=lambda test: test.before - test.now)),
        seconds_added=round(seconds_added - sum(row.own_seconds for row in vanished), 3),
    )


def _vanished(result: Result, absent: list[Row], root: Path) -> list[Row]:
    """Return the absent rows whose tests are really gone, and were not merely left out.

    A test is gone if its job ran in full without it, or if its source no longer has it.
    """
    shards = {run.info.shard_id for run in result.runs}
    whole_jobs: set[tuple[str, str, str]] = set()
    for info in (run.info for run in result.runs):
        if not info.is_narrowed_by_user and len(shards) >= info.num_shards:
            whole_jobs |= info.job_keys
    known = {row.id for row in result.tests}
    known.update(test for run in result.runs for part in run.digests for test in part.held)
    not_imported = {row.id for row in result.tests if "::" not in row.id}
    text_of = cache(lambda file: (root / file).read_text(errors="replace"))

    def is_deleted(row: Row) -> bool:
        if (file := file_of(row.id)) == row.suite:  # The row is a command's, which has no file.
            return False
        if not (root / file).is_file():
            return True
        # A method may be inherited, so only the name of its class is looked for.
        name = row.id.partition("[")[0].split("::")[1] if "::" in row.id else ""
        return name.isidentifier() and not re.search(rf"\b{name}\b", text_of(file))

    vanished = []
    for row in absent:
        if row.id in known or file_of(row.id) in not_imported or row.outcome == "not_run":
            continue
        if row.job_key in whole_jobs or is_deleted(row):
            vanished.append(row)
    return vanished


def key_across_tiers(row: Row) -> tuple[str, str, str]:
    """Return the key by which the same test is found in the result of another tier."""
    return row.id, row.suite, row.hardware


def _ids(rows: list[Row]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(row.id for row in rows))


def heading(comparison: Comparison) -> str:
    added = comparison.seconds_added
    amount = show_duration(abs(added))
    change = "as long" if amount == "0s" else f"{amount} {'less' if added < 0 else 'more'}"
    return f"Against {comparison.base}, the tests take {change}"


def lists(comparison: Comparison) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the title and the lines of each list that is not empty."""
    slower = [
        f"{test.id}: {show_duration(test.before)} -> {show_duration(test.now)}"
        for test in comparison.slower
    ]
    by_title = {
        "Newly failing": comparison.newly_failing,
        "Failing there too": comparison.also_failing,
        "Of those, since fixed on the default branch": comparison.mended_since,
        "Last passed": [f"{test} at {commit}" for test, commit in comparison.last_passed.items()],
        "Fixed": comparison.mended,
        "Vanished": comparison.vanished,
        "Now skipped": comparison.now_skipped,
        "New": comparison.new,
        "Slower": slower,
    }
    return ((title, lines) for title, lines in by_title.items() if lines)
