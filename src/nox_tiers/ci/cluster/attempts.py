"""Judges a job on a cluster by its journals, and decides whether it is submitted again.

Slurm's own verdict on a job is never trusted: it reports success for one whose node has died.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nox_tiers.ci.cluster.submissions import Submission
from nox_tiers.errors import RETRY_ELSEWHERE
from nox_tiers.results.journal import parse_journal
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Ended, Fault, Result, Row, RowKey, RunInfo, Surroundings
from nox_tiers.results.verdict import judge, judge_events

MOST_ATTEMPTS = 3
_LINES_OF_OUTPUT = 30
_WHAT_SLURM_DID = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached Slurm's time limit; raise its --time, or give its suite more shards",
    "DEADLINE": "reached Slurm's deadline",
    "OUT_OF_MEMORY": "ran out of the RAM that Slurm gave it; raise its --mem",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost its node",
}
# After one of these, another attempt would end in the same way, or is not wanted.
_FINAL_STATES = ("CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY")


# A job writes this to its journal after the rows that it carries from an earlier attempt. Its
# digests are empty, so a --resume without --on matches it with no checkout, and carries no pass.
END_OF_CARRIED_ROWS = Surroundings("", "")


class JobJournal(NamedTuple):
    """The journal of one attempt of a job, and the verdict on it."""

    data: bytes
    result: Result


def usable_journal(data: bytes, name: Path | str) -> JobJournal | None:
    """Judge a journal, unless it was cut short so early that carried rows may be missing."""
    events = parse_journal(data, name)
    return JobJournal(data, judge_events(events)) if END_OF_CARRIED_ROWS in events else None


class Attempts:
    """What the attempts of one job have found so far."""

    def __init__(self, name: str, planned: RunInfo, earlier: JobJournal | None = None) -> None:
        """`planned` says what the job is to do. `earlier` is its journal from a resumed run."""
        self._name, self._planned = name, planned
        self.count = 0
        self.latest = earlier  # The next attempt goes on from this.
        # These are the failures and faults of all attempts. They count even if a later attempt
        # does not meet them, since the user has not asked for reruns.
        self.failures: dict[RowKey, Row] = {}
        self._faults: list[Fault] = []
        self._notes: list[str] = []
        self._queued = 0.0

    def ended(self, submission: Submission, *, was_stopped: bool = False) -> bool:
        """Record the end of an attempt, and return whether the job should be submitted again.

        `was_stopped` says that we have cancelled the job ourselves.
        """
        self.count += 1
        self._queued += submission.queued or 0.0
        if journal := usable_journal(bytes(submission.journal), f"the journal of {self._name}"):
            self.latest, result = journal, journal.result
            self.failures |= {
                row.key: row for row in result.tests if row.outcome in FAILING and not row.resumed
            }
            self._faults += [fault for fault in result.faults if not fault.retry]
            if not result.runs[0].interrupted:
                # It came to its end. Only a fault of its machine is a reason to run the rest.
                problems = [fault.message for fault in result.faults if fault.retry]
                has_more = any(row.outcome == "not_run" for row in result.tests)
                if problems and has_more and not was_stopped:
                    return self._try_again(f"said: {problems[0]}")
                return False
        if was_stopped:
            return False
        cause, may_help = _why_unfinished(submission, has_begun=bool(journal))
        if may_help and self._try_again(cause):
            return True
        output = "\n".join(submission.output.strip().splitlines()[-_LINES_OF_OUTPUT:])
        message = f"the job {self._name} (id {submission.id}) {cause}\n{output}".strip()
        self._faults.append(Fault(message, retry=may_help))
        return False

    def _try_again(self, cause: str) -> bool:
        """Return whether the job has an attempt left. If it has, note why it needs that."""
        if self.count >= MOST_ATTEMPTS:
            return False
        without_remedy = cause.partition("; ")[0]
        self._notes.append(f"the job {self._name} was submitted again after it {without_remedy}")
        return True

    def result(self, why_not_run: str) -> Result:
        """Return the job's result. If it never began, its parts are "not_run", for this reason."""
        if self.latest:
            latest = self.latest.result
            rows = {row.key: row for row in latest.tests} | self.failures
        else:
            latest = judge_events([self._planned, Ended(0.0)])
            rows = {row.key: replace(row, message=why_not_run) for row in latest.tests}
        run = replace(latest.runs[0], interrupted=False, queued=self._queued)
        faults = [*self._faults, *latest.faults]
        notes = [*self._notes, *latest.notes]
        return judge([run], list(rows.values()), faults, notes, may_be_empty=True)


def _why_unfinished(submission: Submission, *, has_begun: bool) -> tuple[str, bool]:
    """Return why an attempt did not finish its journal, and whether another attempt may help."""
    state, status = submission.state, submission.status
    if status is not None and status < 128 and status != RETRY_ELSEWHERE and not has_begun:
        remedy = "; correct the Cluster's nox=" if status in (126, 127) else ""
        return f"ended with status {status} before it ran any test{remedy}", False
    if state in _WHAT_SLURM_DID:
        return _WHAT_SLURM_DID[state], state not in _FINAL_STATES
    if not submission.output:
        return "left no output; check that its nodes can write to the Cluster's folder=", True
    if status == RETRY_ELSEWHERE:
        return "could not use its machine", True
    return "was lost before it had finished", True
