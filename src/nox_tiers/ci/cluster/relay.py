"""Shows the progress of a cluster's jobs, and keeps a copy of what they write as it comes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from nox_tiers.ci.cluster import agent
from nox_tiers.ci.cluster.submissions import Submission, Submissions
from nox_tiers.results.journal import parse_journal
from nox_tiers.results.outcomes import Outcome
from nox_tiers.results.result import Row, RowKey, RunInfo, Selected
from nox_tiers.results.terminal.progress import Lines
from nox_tiers.storage import log_of_job, note_log
from nox_tiers.units import count_of

_MOST_SHOWN = 10


class Relay:
    """Writes each attempt's journal and output into the run's logs/, as NAME.jsonl and NAME.log.

    So even a nox that is killed leaves what --resume needs.
    """

    def __init__(self, logs: Path, view: Lines) -> None:
        self._logs, self.view, self._board = logs, view, view.board
        self._copied: Counter[str] = Counter()  # This has the bytes written to each file.
        self._lines: Counter[str] = Counter()  # This has the lines read from each journal.
        self._run_ids: dict[str, str] = {}  # This has the id of each attempt's run.
        self._selected: set[RowKey] = set()
        self._outcomes: dict[RowKey, Outcome] = {}

    def keep(self, name: str, content: bytes | bytearray) -> bytes:
        """Add to a file what `content` has gained since the last call, and return that."""
        if gained := bytes(content[self._copied[name] :]):
            if not self._copied[name]:
                note_log(self._logs / name)
            with (self._logs / name).open("ab" if self._copied[name] else "wb") as file:
                file.write(gained)
            self._copied[name] = len(content)
        return gained

    def keep_logs(self, submission: Submission, logs: Mapping[str, bytes]) -> None:
        """Write the logs of a job's workers, under names that no other job's logs have."""
        if run_id := self._run_ids.get(submission.name):
            for name, content in logs.items():
                self.keep(log_of_job(run_id, name), content)

    def update(self, submission: Submission) -> None:
        """Copy what a job has written since the last call, and show its new rows."""
        self.keep(f"{submission.name}.log", submission.files[agent.OUTPUT])
        name, journal = f"{submission.name}.jsonl", submission.journal
        if len(journal) == self._copied[name]:
            return
        gained = self.keep(name, journal[: journal.rfind(b"\n") + 1])
        events = parse_journal(gained, self._logs / name, self._lines[name] + 1)
        self._lines[name] += len(events)
        for event in events:
            if isinstance(event, RunInfo):
                self._run_ids[submission.name] = event.id
            elif isinstance(event, Selected):
                known = len(self._selected)
                self._selected.update((test, *event.key) for test in event.ids)
                self._board.expect(len(self._selected) - known)
            elif isinstance(event, Row) and event.outcome != "not_run":
                self._board.count(event.outcome, instead_of=self._outcomes.get(event.key))
                self._outcomes[event.key] = event.outcome
                self.view.row(event)

    def show_states(self, submissions: Submissions) -> None:
        """Show where the jobs run and what they last said, and why the others are pending."""
        lines = []
        for job in submissions.under_way:
            if job.state != "PENDING":
                last_words = job.files[agent.OUTPUT][-300:].decode(errors="replace")
                last_line = last_words.strip().rpartition("\n")[2]
                where = f" on {job.nodes}" if job.nodes else ""
                lines.append(f"{job.shown_name}{where}: {last_line or 'starting'}")
        if len(lines) > _MOST_SHOWN:
            lines = [f"{count_of(len(lines), 'job')} running"]
        lines += submissions.pending().values()
        for number in range(max(len(lines), len(self._board.waits))):
            self._board.set_wait(str(number), lines[number] if number < len(lines) else None)
        self.view.tick(time.monotonic())
