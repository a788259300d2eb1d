"""Choosing the row that counts when several runs had the same test, without dropping a failure."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from nox_tiers.project.paths import PathIndex, Scope
from nox_tiers.results.outcomes import DID_NOT_RUN, FAILED_ONCE, FAILING, PASSING
from nox_tiers.results.result import PartKey, Row, RunInfo, Selected, ShardOfSplit
from nox_tiers.secrets.hiding import stored_ids

_STILL_FAILED = (
    "\n\nIt passed in a later run that was narrowed, or split into other shards. That run may have "
    "lacked the test that causes the failure, so the failure still counts."
)


def are_side_by_side(one: RunInfo, other: RunInfo) -> bool:
    """Return whether these are two shards of one job, or two steps of one build.

    Neither of them is then a retry of the other.
    """
    siblings = one.num_shards == other.num_shards and one.shard_id != other.shard_id
    return siblings or bool(one.step and other.step and one.step != other.step)


def covers_shard(run: RunInfo, shard: tuple[int, int] | None) -> bool:
    """Return whether the run had no shards, or was the shard with this id and number of shards."""
    return run.num_shards == 1 or shard == run.shard


class Rows:
    """Keeps the one row that counts for each test. Add the oldest rows first."""

    def __init__(self, ids: Iterable[str], selections: Iterable[tuple[RunInfo, Selected]]) -> None:
        """Take every id and every selection of the runs whose rows will be added.

        All ids are needed in advance, because runs that knew different secrets hid different words
        in them.
        """
        self._stored_id = stored_ids(ids)
        self._splits = {(run.id, selected.key): selected.digest for run, selected in selections}
        self._rows: dict[PartKey, dict[str, tuple[Row, RunInfo | None]]] = {}

    def add(self, row: Row, run: RunInfo | None = None) -> None:
        """Add a row of this run. A row that was carried forward has no run."""
        if (test := self._stored_id(row.id)) != row.id:
            row = replace(row, id=test)
        if run and run.num_shards > 1 and row.outcome in FAILING:
            row = replace(row, failed_in=self._shard_of(row, run))
        rows = self._rows.setdefault(row.part_key, {})
        if test not in rows:
            rows[test] = row, run
            return
        old, old_run = rows[test]
        side_by_side = run and old_run and are_side_by_side(run, old_run)
        if old.outcome in FAILING and (side_by_side or row.outcome in DID_NOT_RUN):
            return
        if old.outcome == "not_run" and side_by_side:
            return
        if old.run == row.run:  # A run may correct its own row.
            rows[test] = row, run
            return
        message = old.message.removesuffix(_STILL_FAILED)
        if old.outcome in FAILING and row.outcome in FAILING:
            if row.failed_in != old.failed_in:  # No single shard can retry both failures.
                row = replace(row, failed_in=None)
        elif old.outcome in FAILING and not self._is_retry(row, run, old):
            if row.outcome in PASSING:
                rows[test] = replace(old, message=message + _STILL_FAILED), old_run
            return
        elif old.outcome in FAILED_ONCE and row.outcome in PASSING:
            attempts = max(row.attempts, old.attempts + 1)
            row = replace(row, outcome="flaky", attempts=attempts, message=message)
        rows[test] = row, run

    def _shard_of(self, row: Row, run: RunInfo) -> ShardOfSplit:
        split = self._splits.get((run.id, row.part_key), "")
        return ShardOfSplit(run.shard_id, run.num_shards, split)

    def _is_retry(self, row: Row, run: RunInfo | None, failure: Row) -> bool:
        """Return whether the test ran again with all the tests that it had failed with."""
        if run is None:
            # The row was carried forward. If it is flaky, an earlier run has retried the failure.
            return row.outcome in FAILED_ONCE
        if run.is_narrowed:
            return False
        return run.num_shards == 1 or self._shard_of(row, run) == failure.failed_in

    def collected(self, selected: Selected, ids: Collection[str], run: RunInfo) -> None:
        """Drop the earlier rows of whole files and parts that this run has now collected.

        A file that did not import has one row. Once its tests have rows of their own, that one is
        no longer needed.
        """
        part = selected.key
        if run.filters or not (rows := self._rows.get(part)):
            return
        _, suite, _, index = part
        whole_parts = [f"{suite}::setup"]
        whole_parts += [job.parts.get(index, "") for job in run.jobs if job.suite == suite]
        files = PathIndex(selected.imported or ())
        scope, selected_again = Scope(run.paths), set(map(self._stored_id, ids))
        for test, (row, old_run) in list(rows.items()):
            if row.attempts or ("::" in test and test not in whole_parts):
                continue
            # A retry need only have the same shard number. It cannot have the same split, since the
            # earlier split lacked the tests of the file that did not import.
            is_retry = covers_shard(run, row.failed_in[:2] if row.failed_in else None)
            if row.outcome in FAILING and (run.is_narrowed or not is_retry):
                continue
            was_read = test in whole_parts or selected.imported is None or bool(files.under(test))
            is_replaced = was_read and test not in selected_again and scope.has_test(test)
            if is_replaced and not (old_run and are_side_by_side(run, old_run)):
                del rows[test]

    def pop(self, part: PartKey, test: str) -> Row | None:
        row, _ = self._rows.get(part, {}).pop(self._stored_id(test), (None, None))
        return row

    def all(self) -> list[Row]:
        return [row for rows in self._rows.values() for row, _ in rows.values()]
