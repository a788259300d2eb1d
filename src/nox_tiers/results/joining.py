"""Joining the results of several runs into one, for `report` and for a build's verdict.

There are three rules, which --resume (resuming.py) follows too:

1. Rows join only if their runs had the same conditions (agreement.py), and shards the same split.
2. Every test that any of the runs selected must have an outcome.
3. A failure counts until a real retry passes the test, which is then flaky (rows.py). A real retry
   is not narrowed, and is either a whole run or the same shard of the same split.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from nox_tiers.plan.job import JobKey
from nox_tiers.results import agreement
from nox_tiers.results.coverage_floors import FLOOR_WAITS, judge_joined_floors
from nox_tiers.results.result import Fault, PartKey, Result, Row, Run, RunInfo
from nox_tiers.results.rows import Rows, are_side_by_side, covers_shard
from nox_tiers.results.sizes import tests_that_no_size_ran
from nox_tiers.results.verdict import judge
from nox_tiers.wording import listing

_UNSHARDED = (0, 1)


def merge(
    results: Sequence[Result],
    faults: Sequence[Fault] = (),
    *,
    may_be_empty: bool = False,
    held_suites: Collection[str] | None = None,
) -> Result:
    """Return one verdict on all the results.

    Only a build's verdict gives `held_suites`. They are the suites with a step that did not run, so
    that their coverage is incomplete.
    """
    with_repeats = _with_repeats(results)
    latest = [result for result, repeat in with_repeats if not repeat]
    # Where a later run did the same work, the earlier result's faults and notes are dropped. Its
    # rows are kept, so that a failure is not forgotten, unless the code or conditions have changed.
    with_rows = [old for old, repeat in with_repeats if not repeat or not _is_outdated(old, repeat)]
    runs = list({run.info.id: run for result in latest for run in result.runs}.values())
    every_run = [run for result in with_rows for run in result.runs]
    all_faults = [
        *_disagreement_faults(every_run),
        *faults,
        *_shard_faults(runs),
        *_remaining_faults(latest),
    ]
    if any(not result.runs and result.status != "passed" for result in latest):
        all_faults.append(Fault("a result that did not pass has no record of its run"))
    repeated = {run.info.id for run in every_run} - {run.info.id for run in runs}
    rows = [carried(row) if row.run in repeated else row for row in _rows_of(with_rows)]
    notes = [note for result in latest for note in result.notes]
    is_build = held_suites is not None
    if not all_faults:
        all_faults += tests_that_no_size_ran(runs, rows)
    if not all_faults and (len(runs) > 1 or is_build):
        notes = [note for note in notes if note != FLOOR_WAITS]
        for finding in judge_joined_floors(runs, rows, held_suites or ()):
            if isinstance(finding, Fault):
                all_faults.append(finding)
            else:
                notes.append(finding.message)
    held = tuple(dict.fromkeys(line for result in latest for line in result.held))
    all_held = bool(held) and not any(run.info.jobs for run in runs)
    merged = judge(runs, rows, all_faults, notes, may_be_empty=may_be_empty or all_held)
    swaps = tuple(swap for result in latest for swap in result.swaps)
    return replace(merged, held=held, swaps=swaps)


def latest_attempts(results: Sequence[Result]) -> list[Result]:
    """Return the results whose work no later result has repeated, the oldest first."""
    return [result for result, repeat in _with_repeats(results) if not repeat]


def carried(row: Row) -> Row:
    """Return the row, marked as coming from an earlier run."""
    return replace(row, resumed=True, start=None)


def _disagreement_faults(runs: Sequence[Run]) -> Iterator[Fault]:
    changed = agreement.changed_files(agreement.neighbouring_modules(runs))
    for difference in chain(agreement.disagreements(runs), changed):
        yield Fault(
            f"these runs cannot be joined, since {difference}; "
            "run them again under the same conditions"
        )


def _remaining_faults(results: Sequence[Result]) -> Iterator[Fault]:
    """Yield the faults that still count. A retry of all of a part clears that part's fault."""
    for index, result in enumerate(results):
        for fault in result.faults:
            later_runs = (run for later in results[index + 1 :] for run in later.runs)
            part = fault.part
            if not part or not any(_retried_all_of(part, run, result) for run in later_runs):
                yield fault


def _retried_all_of(part: PartKey, run: Run, earlier: Result) -> bool:
    info = run.info
    labels = [job.parts.get(part[3]) for job in info.jobs if job.key == part[:3]]
    if info.filters or (info.paths and not any(label in info.paths for label in labels)):
        return False
    for old in earlier.runs:
        if are_side_by_side(info, old.info) or not covers_shard(info, old.info.shard):
            return False
    return any(selected.key == part and not selected.held for selected in run.digests)


def _rows_of(results: Sequence[Result]) -> list[Row]:
    """Return the row that counts for each test. `results` are the oldest first."""
    runs = [run for result in results for run in result.runs]
    every_row = [row for result in results for row in result.tests]
    rows = Rows(
        (row.id for row in every_row),
        ((run.info, selected) for run in runs for selected in run.digests),
    )
    for row in every_row:
        if row.resumed:  # A row that was carried forward is older than any that was not.
            rows.add(row)
    for result in results:
        ids: dict[PartKey, list[str]] = {}
        for row in result.tests:
            ids.setdefault(row.part_key, []).append(row.id)
        for run in result.runs:
            for selected in run.digests:
                rows.collected(selected, ids.get(selected.key, ()), run.info)
        infos = {run.info.id: run.info for run in result.runs}
        only_run = result.runs[0].info if len(infos) == 1 else None
        for row in result.tests:
            if not row.resumed:
                rows.add(row, infos.get(row.run, only_run))
    return rows.all()


def _with_repeats(results: Sequence[Result]) -> list[tuple[Result, Run | None]]:
    """Return the results, the oldest first, each with a later run that did its work again.

    A result has None if any of its work was not done again.
    """
    later: dict[tuple[object, ...], list[Run]] = {}  # The keys are a job and a shard.

    def repeat_of(old: RunInfo) -> Run | None:
        job = min(old.job_keys, default=None)
        candidates = (*later.get((job, old.shard), ()), *later.get((job, _UNSHARDED), ()))
        return next((new for new in candidates if _does_again(new.info, old)), None)

    oldest_first = sorted(results, key=lambda result: result.last_start)
    pairs = []
    for result in reversed(oldest_first):
        repeats = [repeat_of(run.info) for run in result.runs]
        pairs.append((result, repeats[0] if repeats and all(repeats) else None))
        for run in result.runs:
            for job in run.info.job_keys or [None]:
                later.setdefault((job, run.info.shard), []).append(run)
    return pairs[::-1]


def _does_again(new: RunInfo, old: RunInfo) -> bool:
    """Return whether the new run set out to do everything that the old one did."""
    if new.is_narrowed_by_user and (new.paths, new.filters) != (old.paths, old.filters):
        return False
    if new.selects_by_usage and not old.selects_by_usage:
        return False
    return old.job_keys <= new.job_keys and not are_side_by_side(new, old)


def _is_outdated(result: Result, repeat: Run) -> bool:
    """Return whether the same command has since run under other conditions, such as newer code.

    The earlier result is then about something that no longer exists, and is left out.
    """
    *earlier, now = agreement.conditions_by_part([*result.runs, repeat])
    for run, before in zip(result.runs, earlier, strict=True):
        differing = set()
        for part in before.keys() & now.keys():
            ignoring = agreement.ignored_between(run.info, repeat.info)
            if not (before[part].python and now[part].python):  # One of them never collected it.
                ignoring += agreement.INSTALLED
            differing.update(before[part].differences(now[part], ignoring))
        if not differing or "arguments" in differing:
            return False
    return True


def _shard_faults(runs: Sequence[Run]) -> Iterator[Fault]:
    """Yield a fault for each job that lacks a shard, or whose shards disagree on the split."""
    shard_ids: dict[tuple[JobKey, int], set[int]] = {}
    splits: dict[tuple[PartKey, int], set[str]] = {}
    for run in runs:
        if (total := run.info.num_shards) == 1:
            continue
        for job in run.info.jobs:
            shard_ids.setdefault((JobKey(*job.key), total), set()).add(run.info.shard_id)
        for selected in run.digests:
            if selected.digest:
                splits.setdefault((selected.key, total), set()).add(selected.digest)
    for (key, total), present in shard_ids.items():
        if missing := sorted(set(range(total)) - present):
            names = listing(f"shard {number}" for number in missing)
            yield Fault(f"{key} in {key.tier} is missing {names} (--shard-id, of {total} shards)")
    for (part, _), digests in splits.items():
        if len(digests) > 1:
            yield Fault(
                f"the shards of {JobKey(*part[:3])} collected different tests, or split them "
                "differently, so some may be lost; run all shards on the same code, kind of "
                "machine and record of usage, and keep test ids free of random or "
                "host-dependent values"
            )
