"""Estimates how long tests, fixtures and workers' starts will take, from timings or by guessing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import fsum

from nox_tiers.plan.manifest import Manifest
from nox_tiers.plan.timings.format import (
    ANY_HARDWARE,
    DeviceUse,
    FileTimings,
    HardwareTimings,
    Timings,
)
from nox_tiers.project.paths import PathIndex, Scope

_GUESSED_TEST_SECONDS = 1.0
_GUESSED_START_SECONDS = 0.5


class Estimates:
    """The expected times on one hardware group.

    Where that group has no time, another group's is used, and then one imported from another tool.
    """

    def __init__(self, *sources: Timings, hardware: str) -> None:
        groups = [item for source in sources for item in sorted(source.hardware.items())]
        ranked = sorted(groups, key=lambda item: (item[0] != hardware, item[0] == ANY_HARDWARE))
        self._best_first = [group for _, group in ranked]
        self._this_group = [group for name, group in groups if name == hardware]
        self._this_or_imported = [
            group for name, group in groups if name in (hardware, ANY_HARDWARE)
        ]
        self._merged: dict[str, FileTimings] = {}
        self._always_skipped: dict[str, set[str]] = {}
        self._guesses: dict[str, float] = {}  # This is the time of an untimed test, by file.
        files = next((group.files for group in self._best_first if group.files), {})
        times = [seconds for file in files.values() for seconds in file.tests.values()]
        self._mean_of_all = _mean(times) if times else _GUESSED_TEST_SECONDS

    def of_file(self, file: str) -> FileTimings:
        """Return the best timings of a file, with the tests of all other timings added."""
        if file not in self._merged:
            records = _records_of(file, self._best_first)
            times: dict[str, float] = {}
            for record in reversed(records):
                times |= record.tests
            self._guesses[file] = _mean(times.values()) if times else self._mean_of_all
            self._merged[file] = replace(
                records[0] if records else FileTimings(),
                tests={name: 0.0 for record in records for name in record.skipped} | times,
                all_devices=[name for record in records for name in record.all_devices],
            )
        return self._merged[file]

    @cached_property
    def files(self) -> PathIndex:
        """All the files that have timings."""
        return PathIndex(file for group in self._best_first for file in group.files)

    @cached_property
    def _known_tiers(self) -> set[str]:
        records = (record for group in self._best_first for record in group.files.values())
        return {tier for record in records for tier in record.tiers}

    def tests_under(self, paths: Sequence[str], tier: str) -> dict[str, list[str]]:
        """Return the ids of the tier's timed tests by file. An empty list of paths selects all."""
        scope, by_file = Scope(paths), {}
        for file in dict.fromkeys(
            file for path in paths or ["."] for file in self.files.under(path)
        ):
            ids = (f"{file}::{name}" for name in self._tests_in(file, tier))
            by_file[file] = list(filter(scope.has_test, ids))
        return by_file

    def _tests_in(self, file: str, tier: str) -> Collection[str]:
        """Return the names of the file's tests that the tier has run before.

        If no run has recorded the tier, or the file, return all of the file's timed tests.
        """
        timings = self.of_file(file)
        if tier in self._known_tiers and timings.tiers:
            return timings.tiers.get(tier, ())
        return timings.tests

    def gone_from(self, manifest: Manifest, tier: str) -> tuple[str, ...]:
        """Return the tier's tests that have timings, but that their files no longer contain."""
        timed = set()
        for file in manifest.imported:
            for record in _records_of(file, self._this_or_imported):
                names = record.tiers.get(tier, ()) if record.tiers else record.tests
                timed.update([f"{file}::{name}" for name in names])
        collected = {*(test.id for test in manifest.tests), *manifest.deselected}
        return tuple(sorted(timed - collected))

    def measured(self, test_id: str) -> float | None:
        """Return a test's recorded seconds, or None if it has never been timed."""
        file, _, name = test_id.partition("::")
        return self.of_file(file).tests.get(name)

    def device_use(self, test_id: str, conditions: str) -> DeviceUse | None:
        """Return the devices and memory that a test used on this group, under these conditions.

        Unlike a time, a measurement from another group or other conditions is not a useful guess.
        """
        file, _, name = test_id.partition("::")
        for record in _records_of(file, self._this_group):
            if (use := record.device_use.get(name)) and use.conditions == conditions:
                return use
        return None

    def only_skips(self, test_id: str) -> bool:
        """Return whether the test has skipped on this group, and has never been timed there."""
        file, _, name = test_id.partition("::")
        if file not in self._always_skipped:
            records = _records_of(file, self._this_group)
            skipped = {name for record in records for name in record.skipped}
            self._always_skipped[file] = skipped.difference(*(record.tests for record in records))
        return name in self._always_skipped[file]

    def needing_all_devices(self, files: Iterable[str]) -> set[str]:
        """Return the tests of these files that skipped or differed when given fewer devices."""
        return {f"{file}::{name}" for file in files for name in self.of_file(file).all_devices}

    def are_measured(self, ids: Sequence[str]) -> bool:
        """Return whether most of these tests are timed, so that a few new ones do not matter."""
        return 2 * sum(self.measured(test_id) is not None for test_id in ids) > len(ids)

    def test(self, test_id: str) -> float:
        """Return a test's seconds. An untimed test gets the mean of its file, or of all files."""
        seconds = self.measured(test_id)
        return self._guesses[test_id.partition("::")[0]] if seconds is None else seconds

    def setup(self, file: str) -> float:
        """Return the seconds of a file's module and class fixtures."""
        return self.of_file(file).setup

    def start(self, suite: str, collecting_seconds: float = 0.0) -> float:
        """Return the seconds that a worker takes to start.

        With no timings, the guess is `collecting_seconds`, which is how long the controller took.
        """
        if group := self._group_that_started(suite):
            return group.starts[suite]
        return collecting_seconds or _GUESSED_START_SECONDS

    def imports(self, suite: str) -> float:
        """Return the seconds of a worker's start that come before its session fixtures."""
        group = self._group_that_started(suite)
        return group.imports.get(suite, 0.0) if group else 0.0

    def allows_early_workers(self, suite: str) -> bool:
        """Return whether the suite's workers may start while its controller still collects.

        Its imports must have been timed, and no run on this group may have had to collect it again
        because of such workers. See run/early_start.py.
        """
        has_failed = any(suite in group.collected_alone for group in self._this_group)
        return self.imports(suite) > 0 and not has_failed

    def counts_devices(self, suite: str) -> bool:
        """Return whether the suite's imports have been seen to count this group's devices."""
        return any(suite in group.counting_devices for group in self._this_group)

    def _group_that_started(self, suite: str) -> HardwareTimings | None:
        return next((group for group in self._best_first if suite in group.starts), None)


def by_group(*sources: Timings) -> Callable[[str], Estimates]:
    """Return a function from a hardware group's name to its estimates. Earlier sources win."""
    return cache(lambda group: Estimates(*sources, hardware=group))


def _records_of(file: str, groups: Iterable[HardwareTimings]) -> list[FileTimings]:
    return [group.files[file] for group in groups if file in group.files]


def _mean(times: Collection[float]) -> float:
    return fsum(times) / len(times)
