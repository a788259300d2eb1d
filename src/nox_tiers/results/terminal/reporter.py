"""Passing everything that a run reports to the journal and the screen, without its secrets."""

from __future__ import annotations

import time
from dataclasses import replace

from nox_tiers.results.journal import Journal
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Row, RowKey, Selected
from nox_tiers.results.terminal.progress import Lines, WorkerStatus
from nox_tiers.run import progress
from nox_tiers.secrets.hiding import Secrets


class Reporter:
    """Receives a run's reports. It also keeps the texts that are shown when the run is over."""

    def __init__(self, journal: Journal, view: Lines, secrets: Secrets) -> None:
        self.journal, self.secrets, self._view = journal, secrets, view
        self.rows: dict[RowKey, Row] = {}  # These keep their real ids, secrets included.
        self.sections: dict[tuple[str, str], None] = {}  # Each key is a title and its text.
        self.warnings: dict[str, None] = {}
        self.has_failure = False

    def __call__(self, report: progress.Report) -> None:
        board, hide = self._view.board, self.secrets.hide
        match report:
            case progress.Doing(worker, None):
                board.set_worker(worker, None)
            case progress.Doing(worker, what, devices):
                shown = self.secrets.hide_in_id(what or "")
                board.set_worker(worker, WorkerStatus(shown, devices, time.monotonic()))
            case Row():
                self._row(report)
            case progress.Clocks(seconds):
                board.set_clocks(seconds)
                self._view.tick(time.monotonic())
            case progress.Say(text):
                self._view.say(hide(text))
            case progress.Output(text, ""):
                self._view.output(text)
            case progress.Output(text, script):
                self._view.script_output(self.secrets.hide_in_id(script), text)
            case progress.WaitingFor(subject, text):
                board.set_wait(subject, text and hide(text))
            case progress.Importing(process, path):
                board.set_import(process, path and hide(path), time.monotonic())
            case progress.Verbosity(part, level):
                board.set_verbosity(part, level)
            case progress.Section(title, text, warnings):
                self.warnings |= dict.fromkeys(map(hide, warnings))
                if text.strip():
                    self.sections[hide(title), hide(text)] = None
            case Selected():
                board.expect(len(report.ids))
                self.journal.write(report)
            case _:
                self.journal.write(report)

    def _row(self, row: Row) -> None:
        earlier = self.rows.get(row.key)
        self._view.board.count(row.outcome, instead_of=earlier.outcome if earlier else None)
        self.rows[row.key] = row
        self.has_failure |= row.outcome in FAILING
        shown = self.journal.write(row)
        assert isinstance(shown, Row)
        if not earlier or replace(earlier, awaits_teardown=False) != row:
            self._view.row(shown)
