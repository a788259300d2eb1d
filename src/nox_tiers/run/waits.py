"""The two waits that involve other runs on the host: for their devices, and for a start_gap."""

from __future__ import annotations

from collections.abc import Container

from nox_tiers.plan.scheduling.state import START_TURN_SECONDS, State, Wait, WorkerKind
from nox_tiers.run.commands import AwaitGap, QueueFor
from nox_tiers.run.events import HostSeen
from nox_tiers.run.outbox import Outbox
from nox_tiers.run.progress import Say
from nox_tiers.run.shared import Shared
from nox_tiers.run.worker import WorkerProcess
from nox_tiers.units import show_duration
from nox_tiers.wording import listing


class DeviceWait:
    """Keeps this run's place among the runs that wait for devices, and knows when to give up."""

    def __init__(self, shared: Shared, state: State) -> None:
        self._shared, self._out, self._state = shared, shared.out, state
        self._wait: Wait | None = None
        self._said: object = None
        self._blocked_since: float | None = None

    @property
    def is_on(self) -> bool:
        return self._wait is not None

    def follow(
        self, wait: Wait | None, host: HostSeen, placed: Container[WorkerKind]
    ) -> str | None:
        """Begin, continue or end the wait, as the policy has just decided.

        `placed` has the kinds of worker that the policy has just given a chunk. Return a reason to
        give up, once memory that no lease explains has blocked the wait for too long.
        """
        served = self._wait is not None and self._wait.kind in placed
        if served or (wait is None and self._state.slots):
            self._blocked_since = None
        if wait is None:
            self.end()
            return None
        if self._wait is None:
            self._shared.timeline.begin(self, "lease")
        self._wait = wait
        memory = self._state.claims(wait.kind, wait.devices)
        self._out.put(QueueFor(memory, wait.kind.exclusive, served))
        runs = {
            f"leased by {run.name}"
            for run in host.runs
            if run.exclusive or wait.kind.exclusive or not run.devices.isdisjoint(wait.devices)
        }
        blocked = {
            device: host.blocked[device] for device in wait.devices if device in host.blocked
        }
        text = f"waiting for devices: {listing([*sorted(runs), *blocked.values()])}"
        self._out.waiting_for("lease", text)
        # Print a line when the cause changes, but not for each new amount of memory.
        if (runs or blocked) and self._said != (runs, blocked.keys()):
            self._said = runs, blocked.keys()
            self._out.put(Say(text))
        return self._reason_to_give_up(listing(blocked.values()))

    def _reason_to_give_up(self, blocked: str) -> str | None:
        patience = self._shared.settings.release_timeout
        if not blocked:
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = self._out.awake
        elif self._out.awake - self._blocked_since >= patience:
            return (
                f"after {show_duration(patience)}, {blocked}; end that process, leave the device "
                "out of the mask, or raise NOX_TIERS_RELEASE_TIMEOUT"
            )
        return None

    def end(self) -> None:
        if self._wait:
            self._wait = self._said = None
            self._shared.timeline.end(self)
            self._out.waiting_for("lease", None)
            self._out.put(QueueFor(None))


class StartGaps:
    """Lines up the workers that wait for a start_gap, so that they begin in the plan's order.

    Engines measure free memory as they start, so two that start together both guess wrong.
    """

    def __init__(self, out: Outbox) -> None:
        self._out = out
        # The value is the last time at which the worker was not ready, so it tells how long the
        # worker has been waiting only for those ahead of it.
        self._line: dict[WorkerProcess, float] = {}

    def join(self, worker: WorkerProcess) -> None:
        if worker.awaits_gap:
            self._line[worker] = self._out.now

    def _next(self) -> WorkerProcess | None:
        """Return the first worker that is ready and has nobody ahead of it on its devices.

        A worker whose imports take very long does not delay those behind it for ever.
        """
        taken: set[int] = set()
        for worker in list(self._line):
            if worker.exited:
                del self._line[worker]
                continue
            if not worker.is_ready:
                self._line[worker] = self._out.now
            elif taken.isdisjoint(worker.slot.devices) or (
                self._out.now - self._line[worker] > START_TURN_SECONDS
            ):
                return worker
            taken.update(worker.slot.devices)
        return None

    def has_one_due(self) -> bool:
        return self._next() is not None

    def book(self) -> None:
        """Book a time to begin for each worker whose turn has come. The ledger must be locked."""
        while worker := self._next():
            del self._line[worker]
            self._out.put(AwaitGap(worker.name, worker.slot.devices, worker.slot.kind.start_gap))
