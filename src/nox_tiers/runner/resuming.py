"""--resume: which rows of an earlier run stand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.records.errors import UserError
from nox_tiers.records.job import Request, Shard
from nox_tiers.records.outcomes import PASSING
from nox_tiers.records.result import Result, Row, RowKey
from nox_tiers.results.folders import read_folder
from nox_tiers.runner.part import PartRun


def read_earlier(folder: Path, code: str, request: Request) -> Result:
    earlier = read_folder(folder)
    if not earlier.runs or any(run.info.code != code for run in earlier.runs):
        raise UserError(
            f"the code has changed since the run in {folder}, so its passes prove nothing; "
            "run without --resume, or use --lf to try only the failures"
        )
    if any(run.info.swaps != request.swaps for run in earlier.runs):
        raise UserError(
            f"the run in {folder} had other models; resume it with the same --swap-model"
        )
    info = earlier.runs[0].info
    if len(earlier.runs) == 1 and Shard(info.shard_id, info.num_shards) != request.shard:
        wanted = f"--shard-id {info.shard_id} --num-shards {info.num_shards}"
        raise UserError(f"the run in {folder} had {wanted}; resume it with the same")
    return earlier


def passes_of(earlier: Result) -> dict[RowKey, Row]:
    """Not those of a part that had a fault, which would otherwise be forgotten."""
    faulty = {fault.part for fault in earlier.faults}
    return {r.key: r for r in earlier.tests if r.outcome in PASSING and r.key[1:] not in faulty}


def left_out(earlier: Result, parts: Sequence[PartRun], *, narrowed: bool) -> Iterator[Row]:
    """The earlier rows that this run did not select, failures too."""
    covered = {part.tally.key for part in parts}
    selected = {(test, *part.tally.key) for part in parts for test in part.selected}
    faulty = {fault.part: fault.message for fault in earlier.faults}
    for row in earlier.tests:
        if row.key not in selected and (narrowed or row.key[1:] not in covered):
            if row.outcome in PASSING and (fault := faulty.get(row.key[1:])):
                row = replace(row, outcome="not_run", message=fault)
            yield replace(row, resumed=True, start=None)
