"""What one worker is doing, for the timeline and the screen."""

from __future__ import annotations

import time
from contextlib import ExitStack

from nox_tiers.records.job import JobKey
from nox_tiers.records.result import Activity
from nox_tiers.reports.board import Doing
from nox_tiers.runner.context import Context


class WorkerStatus:
    def __init__(self, context: Context, job: JobKey) -> None:
        self.name = f"gw{next(context.worker_numbers)}"
        self.log = context.logs / f"{self.name}.log"
        self.devices: tuple[str, ...] = ()  # those that it holds
        self._recorder, self._job = context.recorder, job
        self._span = ExitStack()

    def doing(self, activity: Activity | None, label: str = "") -> None:
        """End the span of what it was doing, and begin the next."""
        self._span.close()
        self._recorder.board.workers.pop(self.name, None)
        if activity:
            span = self._recorder.span(activity, label, self._job, self.name, self.devices)
            self._span.enter_context(span)
            self.show(label if activity == "run" else f"{activity}: {label}")

    def show(self, what: str) -> None:
        shown = self._recorder.secrets.hide_in_id(what)
        self._recorder.board.workers[self.name] = Doing(shown, self.devices, time.monotonic())
