"""Keeps the outcomes of one part, so that each of its tests gets exactly one row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.manifest import KnownOutcome
from nox_tiers.plan.quarantines import quarantined
from nox_tiers.project.specs import QuarantineSpec
from nox_tiers.results.outcomes import CUT_SHORT, FAILING, PASSING, Outcome
from nox_tiers.results.result import EarlierAttempt, Fault, PartKey, Row, Selected
from nox_tiers.run.shared import Shared


class _Failures(NamedTuple):
    """The failed attempts of a test that has no final row yet."""

    attempts: int
    last: Row
    stands: bool  # No rerun was allowed, so a later pass does not make the test `flaky`.


class Scoreboard:
    """Knows which of a part's tests still need a row, and writes the rows of the others."""

    def __init__(self, shared: Shared, job: Job, part: Part) -> None:
        self._shared, self._out, self._job = shared, shared.out, job
        self.key: PartKey = (*job.key, part.index)
        # Until the part's tests are known, one row is expected for the part as a whole, so a part
        # that is stopped before it has collected still shows as not run.
        self._open: dict[str, None] = {job.label(part): None}
        self.rows: dict[str, Row] = {}
        self.failures = self._maxfail = 0
        self.is_clean = True  # Nothing has failed or been left unrun.
        self.is_complete = True  # Every test ran to its end.
        self.has_fault = False
        # No worker's pytest reported these outcomes, so the controller's plugins must be told.
        self.unreported: dict[str, KnownOutcome] = {}
        self._failures: dict[str, _Failures] = {}
        self._earlier: dict[str, list[EarlierAttempt]] = {}
        self._quarantines: dict[str, QuarantineSpec] = {}

    @property
    def open(self) -> Mapping[str, None]:
        """The ids of the tests that still need a row, in order."""
        return self._open

    @property
    def is_red(self) -> bool:
        """Whether the part has already failed, so that a failing status of pytest is no news."""
        return bool(self.failures) or self.has_fault

    def is_quarantined(self, test_id: str) -> bool:
        return test_id in self._quarantines

    def failed_attempts(self, test_id: str) -> int:
        """Return how many attempts of a test that is still open have failed."""
        failures = self._failures.get(test_id)
        return failures.attempts if failures else 0

    def expect(self, selected: Selected, maxfail: int) -> None:
        """Write to the journal which tests the part has selected, and expect a row for each."""
        self._open, self._maxfail = dict.fromkeys(selected.ids), maxfail
        self._out.put(selected)
        declared = self._shared.plan.project.quarantines
        matches = quarantined(declared, self._open, self._job.hardware.name)
        for test_id, quarantine in matches.items():
            if quarantine.until >= self._shared.settings.today:
                self._quarantines[test_id] = quarantine
            else:
                self._out.note(f"the quarantine of {quarantine.test} ended on {quarantine.until}")

    def expect_nothing_more(self) -> None:
        """Stop expecting rows, because the run only collects."""
        self._open.clear()

    def row(self, test_id: str, outcome: Outcome, message: str = "") -> Row:
        """Return a new row of this part, without recording it."""
        return Row(test_id, *self.key, outcome, message=message, run=self._shared.settings.run_id)

    def record_unrun(self, test_id: str, outcome: Outcome, message: str) -> None:
        """Record an outcome that did not come from running the test. No quarantine excuses it.

        If the test has failed and was waiting for another attempt, it keeps that failure.
        """
        if failures := self._failures.get(test_id):
            self.record_attempt(replace(failures.last, attempts=0))
        else:
            self.write(self.row(test_id, outcome, message), reported=False)

    def record_attempt(self, row: Row, *, reported: bool = True) -> None:
        """Record a test's last attempt, in the light of its earlier failures and any quarantine.

        `reported` says whether a worker's pytest has told its plugins of the attempt.
        """
        if failures := self._failures.pop(row.id, None):
            failure = failures.last
            row = replace(row, attempts=row.attempts + failures.attempts)
            if failures.stands and row.outcome not in FAILING:
                row = replace(row, outcome=failure.outcome, message=failure.message)
                reported = False
            elif row.outcome in PASSING:
                row = replace(row, outcome="flaky", message=failure.message)
            elif row.outcome == "skipped":  # A skip does not show that the failure has gone.
                row = replace(failure, attempts=row.attempts)
        if row.outcome in FAILING and (quarantine := self._quarantines.get(row.id)):
            excuse = f"Quarantined until {quarantine.until}: {quarantine.reason}"
            row = replace(row, outcome="quarantined", message=f"{excuse}\n{row.message}")
        self.write(row, reported=reported)

    def write(self, row: Row, *, reported: bool = True) -> None:
        """Make this the test's row, and send it to the journal."""
        if attempts := self._earlier.get(row.id):
            this = row.worker, row.start  # The row may come from an attempt that was set aside.
            others = (attempt for attempt in attempts if (attempt.worker, attempt.start) != this)
            row = replace(row, earlier=tuple(others))
        self._open.pop(row.id, None)
        self.rows[row.id] = row
        self.is_complete &= row.outcome != "not_run" and row.outcome not in CUT_SHORT
        self.is_clean &= row.outcome != "not_run" and row.outcome not in FAILING
        if row.outcome in FAILING:
            self.failures += 1
            self._shared.stop.count_failure(self._maxfail)
        if not reported and row.outcome != "not_run":
            self.unreported[row.id] = KnownOutcome(row.id, row.outcome, row.message)
        self._out.put(row)

    def set_aside(self, row: Row) -> None:
        """Keep the time and place of an attempt that another will follow, for the final row."""
        if row.outcome == "flaky":
            self.count_failure(row)
        if row.worker and row.start is not None:
            attempt = EarlierAttempt(
                row.outcome, row.start, row.seconds, row.worker, row.devices, row.memory
            )
            if attempt not in self._earlier.setdefault(row.id, []):
                self._earlier[row.id].append(attempt)

    def count_failure(self, failure: Row, *, stands: bool = False) -> None:
        """Remember a failed attempt, so that the test can no longer end as `passed`.

        A pass makes the test `flaky`, unless the failure `stands`. A failed import may be blamed
        on a test that another worker has already run, and its row is then written again.
        """
        finished = None if failure.id in self._open else self.rows.get(failure.id)
        if finished and (finished.outcome in FAILING or finished.outcome == "quarantined"):
            return
        attempts = self.failed_attempts(failure.id) + failure.attempts
        before = self._failures.get(failure.id)
        if before and before.stands:
            failure, stands = before.last, True
        self._failures[failure.id] = _Failures(attempts, failure, stands)
        if finished:
            self.record_attempt(finished)

    def reopen(self, test_id: str) -> bool:
        """Expect a new row for a test, unless it has failed. Return whether it may run again."""
        row = self.rows.get(test_id)
        if test_id not in self._open and row and row.outcome not in PASSING | {"skipped"}:
            return False
        self._open[test_id] = None
        if row:
            self.set_aside(row)
        return True

    def record_teardown_error(self, test_id: str | None, outcome: Outcome, message: str) -> None:
        """Blame a failed teardown on this test, or make it a fault if the row cannot show it."""
        row = self.rows.get(test_id or "")
        if not row or row.id in self._open or row.id in self._quarantines or row.outcome in FAILING:
            self.fault(f"tearing down fixtures: {message}")
        else:
            self.write(replace(row, outcome=outcome, message=message), reported=False)

    def record_teardown(self, worker: str, test_ids: Sequence[str]) -> None:
        """Record that a worker, which ran these tests in this order, has torn its fixtures down."""
        rows = (self.rows.get(test_id) for test_id in reversed(test_ids))
        last = next((row for row in rows if row and row.worker == worker), None)
        if last and last.awaits_teardown:
            self.rows[last.id] = replace(last, awaits_teardown=False)
            self._out.put(self.rows[last.id])

    def fault(self, message: str) -> None:
        """Fail the part for a reason that is no test's outcome."""
        self.is_clean, self.has_fault = False, True
        self._out.fault(Fault(f"{self._job.key}: {message}", part=self.key))

    def close(self, outcome: Outcome, reason: str) -> None:
        """Give this outcome to every test that has no row yet."""
        for test_id in list(self._open):
            self.record_unrun(test_id, outcome, reason)
