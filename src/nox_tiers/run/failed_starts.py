"""Decides what follows when a worker crashes or hangs before its first test.

Such a death is a failure, as it would be under plain pytest. One test takes the blame, as the last
test does for a failed teardown, and another worker is started so that the rest still run.

The one excuse is that we gave the worker fewer devices than collection had. It applies only while
no worker with that number of devices has got past the same point.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nox_tiers.plan.all_devices import may_get_more, seen_at_collection
from nox_tiers.plan.job import Placement
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.project.paths import covers
from nox_tiers.results.outcomes import FAILING, Outcome
from nox_tiers.results.result import Row
from nox_tiers.run.messages import Work
from nox_tiers.run.neighbours import SHORT_OF_MEMORY, fatal_errors
from nox_tiers.run.outbox import Outbox
from nox_tiers.run.retries import Attempt, Retries, retry_with_all_devices
from nox_tiers.run.scoreboard import Scoreboard
from nox_tiers.units import count_of

MOST_FATAL_IMPORTS = 20  # A part is given up once this many of its files cannot be imported.


class FailedStart(NamedTuple):
    """A worker that ended before it had run any test."""

    work: Work
    devices: int
    file: str | None  # This is the file or folder that it was importing, if any.
    chunk: Sequence[RoutedTest]
    outcome: Outcome
    cause: str  # This is one line that says how it ended.
    output: str
    had_neighbours: bool

    @property
    def message(self) -> str:
        return f"{self.cause}\n{self.output}"

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(SHORT_OF_MEMORY.search(fatal_errors(self.output)))


class FailedStarts:
    """Blames each failed start of a part on a test, and gives up on those that keep failing."""

    def __init__(
        self,
        out: Outbox,
        scoreboard: Scoreboard,
        retries: Retries,
        placement: Placement,
        tests: Sequence[RoutedTest],
    ) -> None:
        self._out, self._scoreboard, self._retries = out, scoreboard, retries
        self._placement, self._tests = placement, tests
        # Deaths are counted by the number of devices, and by the file or else the blamed test.
        self._deaths: Counter[tuple[int, str]] = Counter()
        self._excused: list[FailedStart] = []  # Fewer devices may be the cause of these.
        self._started: list[tuple[int, Work]] = []  # These workers got through their imports.
        # These are the files that workers no longer import, by the workers' number of devices.
        self._fatal_imports: dict[int, dict[str, FailedStart]] = {}

    def files_to_skip(self, devices: int) -> frozenset[str]:
        """Return the files and folders that a new worker with this many devices must not import."""
        return frozenset(self._fatal_imports.get(devices, ()))

    def worker_started(self, work: Work, devices: int) -> None:
        """Take note that a worker has collected, which may disprove the excuse of another."""
        self._started.append((devices, work))
        excused, self._excused = self._excused, []
        for death in excused:
            self._blame_or_excuse(death)

    def worker_died(self, death: FailedStart) -> bool:
        """Deal with a failed start. Return whether tests of its chunk now have no way to run."""
        if self._retry_alone(death):
            return False
        skipped = self.files_to_skip(death.devices)
        if death.file in death.work.crashed or len(skipped) >= MOST_FATAL_IMPORTS:
            death = death._replace(file=None)  # Skipping that file is no help.
        blamed = self._test_to_blame(death).test
        is_blamed = self._blame_or_excuse(death)
        key = death.devices, death.file or blamed.id
        self._deaths[key] += 1
        # At least one more worker is tried, to show whether the death was chance. A hang that has
        # already been blamed on a test is too slow to repeat, unless the user asked for reruns.
        further_workers = blamed.reruns.times
        if not (is_blamed and death.outcome == "timed_out"):
            further_workers = max(1, further_workers)
        if self._deaths[key] <= further_workers:
            return False
        if death.file is None:
            return self._give_up_chunk(death)
        if death.file not in skipped:
            self._fatal_imports.setdefault(death.devices, {})[death.file] = death
            self._out.note(
                f"workers with {count_of(death.devices, 'device')} no longer import "
                f"{death.file}. {death.cause}"
            )
        return False

    def early_worker_died(self, death: FailedStart) -> None:
        """Count the death of a worker that had no chunk yet, against any suitable test.

        If it ran out of memory, its guessed claim or its neighbours may be the cause. A worker
        with a real chunk will then meet the same shortage, and is dealt with as usual.
        """
        if self._tests and not death.ran_out_of_memory:
            self._blame_or_excuse(death._replace(chunk=self._tests))

    def _retry_alone(self, death: FailedStart) -> bool:
        """If the worker ran out of memory on a shared card, retry it alone and return True."""
        waiting = self._retries.unfinished(death.chunk)
        if not waiting or not death.ran_out_of_memory:
            return False
        attempt = self._attempt(waiting[0], death)
        return self._retries.retry_alone(attempt._replace(trouble="out_of_memory"))

    def _blame_or_excuse(self, death: FailedStart) -> bool:
        """Count the death as a failed attempt and return True, or excuse it and return False."""
        has_fewer = death.devices < seen_at_collection(self._placement)
        if has_fewer and not self._another_got_past(death):
            self._excused.append(death)
            return False
        attempt = self._attempt(self._test_to_blame(death), death)
        stands = not self._retries.has_reruns_left(attempt)
        self._scoreboard.count_failure(attempt.row, stands=stands)
        self._out.note(f"{death.cause} That counts as a failed attempt of {attempt.row.id}")
        return True

    def _another_got_past(self, death: FailedStart) -> bool:
        return any(
            devices == death.devices and (death.file is None or _imports(work, death.file))
            for devices, work in self._started
        )

    def _test_to_blame(self, death: FailedStart) -> RoutedTest:
        """Return a test of the file that was being imported, or else one of the worker's chunk."""
        candidates = []
        if death.file is not None:
            candidates = [routed for routed in self._tests if covers(death.file, routed.test.file)]
        in_chunk = {routed.test.id for routed in death.chunk}

        def unsuitability(routed: RoutedTest) -> tuple[bool, ...]:
            test = routed.test
            return (
                self._scoreboard.is_quarantined(test.id),  # That would excuse the whole file.
                bool(test.skipped),  # It could not pass in a rerun.
                test.id not in self._scoreboard.open,
                test.id not in in_chunk,
            )

        return min(candidates or death.chunk, key=unsuitability)

    def _attempt(self, routed: RoutedTest, death: FailedStart) -> Attempt:
        row = self._scoreboard.row(routed.test.id, death.outcome, death.message)
        row = replace(row, attempts=1, neighbours=death.had_neighbours)
        return Attempt(routed, row, error=f"{death.cause} ({death.outcome})", reported=False)

    def _give_up_chunk(self, death: FailedStart) -> bool:
        """Deal with the tests of a chunk for which no worker could start.

        An unmarked test that had fewer devices is tried again with all of them. Any other test
        fails as the worker did. Return whether any test failed.
        """
        has_failed = False
        for routed in self._retries.unfinished(death.chunk):
            if may_get_more(routed, self._placement):
                self._retries.defer(routed, retry_with_all_devices(self._placement))
                continue
            message = death.message
            if routed.claim.devices < seen_at_collection(self._placement):
                message += "\nIf a conftest needs more devices, raise this test's devices mark."
            row = self._scoreboard.row(routed.test.id, death.outcome, message)
            self._scoreboard.record_attempt(row, reported=False)
            has_failed = True
        return has_failed

    def explain(self, routed: RoutedTest, row: Row, devices: int) -> Row:
        """Return the row of a test that its worker did not collect, with any known cause."""
        for file, death in self._fatal_imports.get(devices, {}).items():
            if row.outcome in FAILING and covers(file, routed.test.file):
                return replace(row, outcome=death.outcome, message=death.message, attempts=0)
        return row


def _imports(work: Work, file: str) -> bool:
    """Return whether a worker with these orders imports this file or folder."""
    if any(covers(skipped, file) for skipped in work.crashed):
        return False
    return work.only_files is None or any(covers(file, wanted) for wanted in work.only_files)
