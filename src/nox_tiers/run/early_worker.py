"""A worker that starts before its part's tests are known. early_start.py says when and why."""

from __future__ import annotations

from nox_tiers.host.processes.orders import Exited
from nox_tiers.plan.scheduling.state import Slot
from nox_tiers.run import messages as m
from nox_tiers.run.pytest_worker import PytestWorker
from nox_tiers.run.shared import Shared


class EarlyWorker(PytestWorker):
    """Collects, says what it has found, and then waits for the rest of its orders."""

    def __init__(self, shared: Shared, name: str, slot: Slot) -> None:
        super().__init__(shared, name, slot)
        self.has_begun_to_collect = False
        self.found: m.Found | None = None
        self._was_never_needed = False

    @property
    def own_variables(self) -> set[str]:
        """The variables that nox or the worker's own conftests set, so it need not inherit them."""
        return {*self._variables(), *(self.found.variables if self.found else ())}

    @property
    def has_fewer_devices(self) -> bool:
        return self.dispatch.has_fewer_devices(self.slot.kind)

    @property
    def _is_waiting(self) -> bool:
        return self.found is not None and self._work.is_early and not self.is_ending

    def _start_with_lease(self) -> None:
        # The controller is waiting, and the policy has already given this worker a turn to import.
        self._shared.processes.start(self, is_importing=True)

    def _launch(self) -> None:
        controller = self.dispatch.collection.host_of_early_workers
        assert controller
        assert controller.configured
        controller.stay_controller()
        self._work = m.Work(self.dispatch.collection.run, self.name, alone=False, is_early=True)
        inherited, uncaptured = controller.configured
        self._start_new_process(controller, inherited, uncaptured)
        self._enter("starting")

    def hear(self, message: object) -> None:
        self.has_begun_to_collect |= isinstance(message, m.Collecting)
        if isinstance(message, m.Found):
            self.found = message
            self.allow(None)
            # End the start's span here, or the timings would count the wait as starting time.
            self._show_activity(None)
        else:
            super().hear(message)

    def take_chunk(self) -> None:
        super().take_chunk()
        if self._is_waiting:
            assert self.slot.chunk
            self._first_chunk = self.slot.chunk
            self._send_the_rest()
            self._enter("starting")

    def retire(self) -> None:
        """Let a worker that was never needed end its session in the usual way, with no test.

        A worker that is still starting would be interrupted, and pytest-cov would call it failed.
        """
        if self._is_waiting and self.dispatch.has_begun and not self.dispatch.stopped:
            self._was_never_needed = True
            self._send_the_rest()
            self._enter("idle")
        super().retire()

    def _send_the_rest(self) -> None:
        self._work = self.dispatch.work_for(self.name, self._first_chunk)
        self.send(self._work)

    def _judge_exit(self, exited: Exited) -> None:
        # A hook may fail a session that ran no test. That is not counted for a worker that was
        # never needed, since only our wrong guess made that session.
        if not self._was_never_needed:
            super()._judge_exit(exited)
