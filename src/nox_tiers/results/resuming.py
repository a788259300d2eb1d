"""Deciding what --resume carries forward from an earlier result. The rules are in joining.py."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from nox_tiers.errors import UserError
from nox_tiers.project.fingerprint import blob_hash
from nox_tiers.results import agreement
from nox_tiers.results.conditions import Conditions, in_words
from nox_tiers.results.joining import carried
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Fault, PartKey, Result, Row, Run, RunInfo
from nox_tiers.results.verdict import overruns

NOT_CARRIED = "no pass is carried forward"


def to_resume(
    earlier: Result, run: RunInfo, root: Path, source: str, change: str | None
) -> list[Row | Fault]:
    """Return the rows and faults that the journal of `run` starts with.

    A pass among them need not run again. A pass that cannot be trusted comes back as "not_run",
    with the reason. `change` says how the shell or the checkout has changed since `earlier` ended.
    """
    # `agreement` lets the steps of a build differ in their code and data. Resumed runs may not
    # differ, so the names of their steps are removed first.
    runs = [replace(old, info=replace(old.info, step="")) for old in earlier.runs]
    runs.append(Run(replace(run, step=""), 0, False))
    _refuse_other_command(runs, root, source)
    doubts = _doubts_by_part(earlier, runs)
    too_slow = dict(overruns(earlier))
    other_shards = {
        old.info.id
        for old in earlier.runs
        if old.info.num_shards == run.num_shards and old.info.shard_id != run.shard_id
    }
    cut_short = _workers_without_teardown(earlier.tests)
    rows = []
    for row in earlier.tests:
        if row.run in other_shards:
            continue
        doubt = doubts.get(row.part_key) or too_slow.get(row.tier) or too_slow.get(row.job_key)
        if (row.run, row.worker) in cut_short and not doubt:
            doubt = f"{NOT_CARRIED}, since its worker ended before it had torn its fixtures down"
        if change and not doubt:
            doubt = f"{NOT_CARRIED}, since {change}"
        if doubt and row.outcome not in FAILING:
            row = replace(row, outcome="not_run", message=doubt)
        rows.append(carried(row))
    jobs = {row.job_key for row in earlier.tests}
    jobs.update(job for old in earlier.runs for job in old.info.job_keys)
    if not (run.is_narrowed_by_user or run.selects_by_usage) and jobs <= run.job_keys:
        return [*rows]
    # This run does less than the earlier one. It might not notice a fault again, so those are kept.
    parts = {row.part_key for row in rows}
    faults = [fault for fault in earlier.faults if not fault.retry and fault.part not in parts]
    return [*rows, *faults]


def _workers_without_teardown(rows: Iterable[Row]) -> set[tuple[str, str | None]]:
    """Return the run and name of each worker that never finished tearing its fixtures down.

    That teardown might have failed for what any of its tests did.
    """
    timed = sorted((row for row in rows if row.start is not None), key=lambda row: row.start or 0)
    last_rows = {(row.run, row.worker): row for row in timed}
    return {worker for worker, row in last_rows.items() if row.awaits_teardown}


def _refuse_other_command(runs: Sequence[Run], root: Path, source: str) -> None:
    """Refuse the last of the runs if it has other code, arguments or shards than the others.

    The user can put those back. Any other change only keeps the passes from being carried.
    """
    *earlier, new = runs
    modules = agreement.neighbouring_modules(earlier)
    modules.append({file: blob_hash(root / file) for digests in modules for file in digests})
    without_data = [replace(run, info=replace(run.info, data=None)) for run in runs]
    problems = chain(agreement.disagreements(without_data), agreement.changed_files(modules))
    problem = next(problems, None) if earlier else "it never began"
    if problem:
        raise UserError(
            f"the run in {source} cannot be resumed, since {problem}; run it in the same way, or "
            "without --resume, or use --lf to try only the failures"
        )
    old = earlier[0].info
    if len(earlier) == 1 and old.shard != new.info.shard:
        wanted = f"--shard-id {old.shard_id} --num-shards {old.num_shards}"
        raise UserError(f"the run in {source} had {wanted}; resume it with the same")


def _doubts_by_part(earlier: Result, runs: Sequence[Run]) -> dict[PartKey, str]:
    """Return the parts that must run again in full, each with the reason."""
    # The cause of a part's fault may lie in any of its tests, or in all of them together.
    doubts = {fault.part: fault.message for fault in earlier.faults if fault.part}
    for fault in (fault for fault in earlier.faults if fault.suites):
        doubts |= {
            row.part_key: fault.message for row in earlier.tests if row.suite in fault.suites
        }
    for run in earlier.runs:
        for covered in run.coverage:
            doubts |= dict.fromkeys(covered.parts, "its coverage must be measured again")
    *of_earlier_runs, now = agreement.conditions_by_part(runs)
    data_now = next(iter(now.values()), Conditions()).data
    for by_part in of_earlier_runs:
        for part, before in by_part.items():
            after = now.get(part) or replace(before, data=data_now)
            if change := in_words(before, after, ignoring=agreement.INSTALLED):
                doubts[part] = f"{NOT_CARRIED}, since {change}"
    return doubts
