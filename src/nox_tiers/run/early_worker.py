"""A worker that starts before its part's tests are known. early_start.py says when and why."""

from __future__ import annotations

from nox_tiers.plan.scheduling.state import Slot
from nox_tiers.run import messages as m
from nox_tiers.run.pytest_worker import PytestWorker
from nox_tiers.run.shared import Shared


class EarlyWorker(PytestWorker):
    """Collects, says what it has found, and then waits for the rest of its orders."""

    def __init__(self, shared: Shared, name: str, slot: Slot) -> None:
        super().__init__(shared, name, slot)
        self.is_configured = False  # It has loaded its conftests, and has begun to collect.
        self.found: m.Found | None = None

    def _start_with_lease(self) -> None:
        # The controller is waiting, and the policy has already given this worker a turn to import.
        self._shared.processes.start(self, is_importing=True)

    def _launch(self) -> None:
        controller = self.dispatch.collection.waiting_controller
        assert controller
        assert controller.configured
        controller.stay_controller()
        self._work = m.Work(self.dispatch.collection.run, self.name, alone=False, is_early=True)
        self._start_new_process(
            controller, controller.configured.env, controller.configured.uncaptured
        )
        self._enter("starting")

    def hear(self, message: object) -> None:
        self.is_configured |= isinstance(message, m.Collecting)
        if isinstance(message, m.Found):
            self.found, self.is_importing = message, False
            self.allow(None)
        else:
            super().hear(message)

    def take_chunk(self) -> None:
        super().take_chunk()
        if self.found and self._work.is_early:
            assert self.slot.chunk
            self._first_chunk = self.slot.chunk
            self._send_the_rest()
            self._enter("starting")

    def retire(self) -> None:
        """If the worker was never needed, let its session end in the usual way, with no test."""
        is_waiting = self.found and self._work.is_early and not self.is_ending
        if is_waiting and self.dispatch.has_begun and not self.dispatch.stopped:
            self._send_the_rest()
            self._enter("idle")
        super().retire()

    def _send_the_rest(self) -> None:
        self._work = self.dispatch.work_for(self.name, self._first_chunk)
        self.send(self._work)
