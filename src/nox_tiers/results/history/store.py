"""Writing results to a history store, and reading from it what a build needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TypeVar

from nox_tiers.errors import UserError
from nox_tiers.plan.timings import learning
from nox_tiers.project.specs import HistorySpec, Project
from nox_tiers.results.history.files import FORMAT, Shelf, StoreFault, StoreFiles, name_at, time_of
from nox_tiers.results.history.format import Snapshot, Stored, Summary
from nox_tiers.results.history.summaries import summary_of, without_output
from nox_tiers.results.result import Result, SuiteTime, TierTime
from nox_tiers.units import parse_duration
from nox_tiers.usage import stored as usage_files
from nox_tiers.usage.record import Usage

T = TypeVar("T")

_DEFAULT_TIMEOUT = "10s"
_LONGER = 3  # A write, or a read that a shard cannot do without, waits this many times as long.
_FOR_USAGE = 6  # A record of usage may be large, so its time limits are multiplied by this too.
_READERS = 16  # This many files are read at once.
_MOST_WARNINGS = 5  # Further damaged files are skipped in silence.
_SNAPSHOTS_TRIED = 5  # If the latest snapshot is damaged, an earlier one is used.
_MOST_ABSORBED = 64  # A new snapshot takes in at most this many results.
_LATE_SECONDS = 900.0  # Clocks differ, so a result may appear this long after the time in its name.
_MOST_AHEAD = 86400.0  # A run that began more seconds than this in the future counts as damaged.
# Each record of usage contains the one before it. Older ones stay only for builds in progress.
_USAGE_KEPT = 3 * 86400.0


@dataclass
class HistoryStore:
    """One project's shared store. A problem with it gives a warning, and never an exception."""

    files: StoreFiles
    keep: float  # Files older than this many seconds are deleted.
    patience: float  # An ordinary read waits this many seconds.
    tell: Callable[[str], None]  # This shows a warning to the user.
    _damaged: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, project: Project, environ: Mapping[str, str], tell: Callable[[str], None]
    ) -> HistoryStore | None:
        """Return the store that the variables or the declarations name, if there is one."""
        declared = project.history or HistorySpec("")
        if not (url := environ.get("NOX_TIERS_HISTORY", "").strip() or declared.url):
            return None
        try:
            patience = parse_duration(environ.get("NOX_TIERS_HISTORY_TIMEOUT") or _DEFAULT_TIMEOUT)
        except ValueError as error:
            raise UserError(f"NOX_TIERS_HISTORY_TIMEOUT: {error}") from None
        return cls(StoreFiles(url, project.root), declared.keep, patience, tell)

    def _attempt(self, work: Callable[[], T], otherwise: T, timeouts: float = 1) -> T:
        """Return what `work` returns. If it fails or is too slow, warn and return `otherwise`.

        Its time limit is `timeouts` times that of an ordinary read.
        """
        try:
            return self.files.within(timeouts * self.patience, work)
        except StoreFault as fault:
            self.tell(f"warning: {fault}; going on without it")
            return otherwise

    def _read(self, shelf: Shelf, name: str, kind: type[T]) -> T | None:
        """Return a file's record, or warn and return None if the file cannot be used."""
        try:
            record = self.files.read(shelf, name, kind)
            if isinstance(record, Snapshot):
                learning.check(record.timings, f"{shelf}/{name}", "it may be deleted")
            elif isinstance(record, Summary | Stored) and not _has_possible_times(record):
                raise UserError(f"{shelf}/{name}: damaged (an impossible time); it may be deleted")
        except UserError as error:
            if len(self._damaged) < _MOST_WARNINGS:
                self._damaged.append(name)
                self.tell(f"warning: in the history at {self.files}, {error}")
            return None
        return record

    def _read_all(self, shelf: Shelf, names: Sequence[str], kind: type[T]) -> dict[str, T]:
        """Read many files. Each batch has its own time limit, so only a hang ends a long read."""
        records: dict[str, T | None] = {}
        try:
            for first in range(0, len(names), _READERS):
                batch = names[first : first + _READERS]
                reads = [partial(self._read, shelf, name, kind) for name in batch]
                answers = self.files.all_within(_LONGER * self.patience, reads)
                records |= zip(batch, answers, strict=True)
        except StoreFault as fault:
            self.tell(f"warning: {fault}; going on without the rest of it")
        return {name: record for name, record in records.items() if record}

    def _read_snapshot(self, name: str) -> Snapshot | None:
        snapshot = self._read("snapshots", name, Snapshot)
        return replace(snapshot, name=name) if snapshot else None

    def _read_latest_snapshot(self) -> Snapshot:
        names = islice(self.files.latest_first("snapshots"), _SNAPSHOTS_TRIED)
        return next(filter(None, map(self._read_snapshot, names)), Snapshot())

    def latest_snapshot(self) -> Snapshot:
        """Return the latest snapshot that can be read, or else an empty one with no name."""
        return self._attempt(self._read_latest_snapshot, Snapshot())

    def snapshot_named(self, name: str) -> Snapshot | None:
        return self._attempt(lambda: self._read_snapshot(name), None, _LONGER)

    def results(self, names: Sequence[str]) -> dict[str, Result]:
        """Return the results with these names, without any that cannot be read."""
        records = self._read_all("results", names, Stored)
        return {name: stored.result for name, stored in records.items()}

    def base_among(self, tiers: Sequence[str]) -> Result | None:
        """Return the latest whole result of the first of these tiers that has one.

        A result from outside CI is used only if CI has left none for any of the tiers.
        """

        def find() -> Stored | None:
            snapshot = self._read_latest_snapshot()
            for bases in (snapshot.bases, snapshot.local_bases):
                for tier in tiers:
                    if tier in bases:
                        return self._read("results", bases[tier], Stored)
            return None

        stored = self._attempt(find, None)
        return stored.result if stored else None

    def summaries(self, most: int) -> dict[str, Summary]:
        """Return the latest summaries, each under the name that it shares with its result."""

        def latest() -> list[str]:
            return list(islice(self.files.many_latest_first("summaries"), most))

        return self._read_all("summaries", self._attempt(latest, [], _LONGER), Summary)

    def write_result(
        self,
        result: Result,
        *,
        whole: bool,
        in_ci: bool,
        replaced: Sequence[Result] = (),
        edited: bool = False,
    ) -> None:
        """Write a result, its summary and a new snapshot, and delete the files that are too old.

        `replaced` are the earlier attempts of jobs that were retried. `edited` says that the code
        had uncommitted edits, so that no later run may be compared with this one.
        """

        def write_one(attempt: Result, *, is_final: bool) -> None:
            if not attempt.runs:
                return
            name, is_whole = name_at(time.time()), whole and is_final
            is_base = is_whole and not edited
            stored = Stored(FORMAT, without_output(attempt), is_base, is_final, in_ci)
            self.files.write("results", name, stored)
            self.files.write("summaries", name, summary_of(attempt, whole=is_whole, in_ci=in_ci))

        def write() -> None:
            for attempt in replaced:
                write_one(attempt, is_final=False)
            write_one(result, is_final=True)
            self._write_snapshot()
            self.files.forget_before(time.time() - self.keep)

        self._attempt(write, None, _LONGER)

    def usage(self, name: str) -> Usage | None:
        return self._attempt(lambda: self._read_usage(name), None, _FOR_USAGE)

    def _read_usage(self, name: str) -> Usage | None:
        try:
            return usage_files.decode(self.files.read_packed("usage", name), f"usage/{name}")
        except UserError as error:
            self.tell(f"warning: in the history at {self.files}, {error}")
            return None

    def write_usage(self, records: Sequence[Usage]) -> None:
        """Merge these records of usage with the latest one, and write that as a new file.

        Call this before `write_result`, whose snapshot names the latest record. If two builds write
        at once, one of them may be lost. That is safe, because an older record is still valid.
        """

        def write() -> None:
            latest = next(self.files.latest_first("usage"), None)
            earlier = (latest and self._read_usage(latest)) or Usage()
            packed = usage_files.encode(usage_files.merge([earlier, *records]))
            self.files.write_packed("usage", name_at(time.time()), packed)
            self.files.forget_before(time.time() - _USAGE_KEPT, ["usage"])

        if any(record.recordings for record in records):
            self._attempt(write, None, _LONGER * _FOR_USAGE)

    def _write_snapshot(self) -> None:
        """Write a snapshot that adds the newer results to the latest one.

        Its name is chosen before the results are listed. So if several builds write at once, the
        one with the latest name has seen the results of them all.
        """
        name = name_at(time.time())
        snapshot = self._read_latest_snapshot()
        since = time_of(snapshot.name) - _LATE_SECONDS if snapshot.name else 0.0
        recent = islice(self.files.latest_first("results", since), _MOST_ABSORBED)
        for result_name in sorted(set(recent).difference(snapshot.absorbed)):
            if stored := self._read("results", result_name, Stored):
                _absorb(snapshot, result_name, stored)
        snapshot.absorbed = sorted(snapshot.absorbed)[-2 * _MOST_ABSORBED :]
        snapshot.usage = next(self.files.latest_first("usage"), "")
        self.files.write("snapshots", name, replace(snapshot, name=name))


def _has_possible_times(record: Summary | Stored) -> bool:
    """Return whether dates, charts and estimates can use the record's numbers.

    JSON allows any number, even NaN, which fails each of these comparisons.
    """
    numbers: list[float] = []
    if isinstance(record, Summary):
        clocks: list[TierTime | SuiteTime] = [*record.tiers, *record.suites]
        for clock in clocks:
            numbers += [clock.seconds, clock.budget_seconds or 0]
        for machine in record.machines:
            numbers += [machine.seconds, machine.gpus]
        moments = [record.began]
    else:
        for row in record.result.tests:
            numbers += [row.seconds, row.fixture_seconds, row.session_seconds]
        numbers += [run.seconds for run in record.result.runs]
        moments = [run.info.began for run in record.result.runs]
    latest = time.time() + _MOST_AHEAD
    has_possible_dates = all(0 <= moment < latest for moment in moments)
    return has_possible_dates and all(0 <= number < 1e9 for number in numbers)


def _absorb(snapshot: Snapshot, name: str, stored: Stored) -> None:
    snapshot.absorbed.append(name)
    if stored.teaches:
        learning.absorb_result(snapshot.timings, stored.result, weight=learning.RECENT_WEIGHT)
    if stored.is_whole:
        bases = snapshot.bases if stored.in_ci else snapshot.local_bases
        for tier in stored.result.tiers:
            bases[tier.name] = max(name, bases.get(tier.name, ""))
