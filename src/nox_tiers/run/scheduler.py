"""Carries out the scheduling policy in a live run: takes leases, and hands chunks to workers.

The policy itself is in plan/scheduling/policy.py. Workers are started only in answer to `HostSeen`,
since a lease can be taken only while the host's ledger is locked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean

from nox_tiers.host.processes.orders import End
from nox_tiers.host.processes.resources import Resources
from nox_tiers.plan.scheduling.policy import settle, take_next_chunk
from nox_tiers.plan.scheduling.search import widest_first
from nox_tiers.plan.scheduling.state import (
    Assign,
    Batch,
    Chunk,
    Retire,
    Slot,
    Start,
    State,
    Wait,
    WorkerKind,
)
from nox_tiers.results.result import Fault
from nox_tiers.run.command_worker import CommandWorker
from nox_tiers.run.commands import Lease, LookAtHost, Search
from nox_tiers.run.dispatch import Dispatch
from nox_tiers.run.early_worker import EarlyWorker
from nox_tiers.run.events import HostSeen, Searched
from nox_tiers.run.pytest_worker import PytestWorker
from nox_tiers.run.shared import Shared
from nox_tiers.run.waits import DeviceWait, StartGaps
from nox_tiers.run.worker import WorkerProcess

_BURST_SECONDS = 0.4  # Before the first worker starts, wait this long for a further manifest.
# A look reads the host's ledger and asks the driver (`LookAtHost`). With this interval, there is
# one on every second tick.
_LOOK_SECONDS = 0.15


class Scheduler:
    """Keeps the queues of chunks and the live workers, and decides when to ask the policy."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._out = shared, shared.out
        # Until workers have been measured, each is expected to keep one core busy.
        self._state = replace(State.of(shared.plan.machine), usual_cores=1.0, unproven_cores=1.0)
        self._wait, self._gaps = DeviceWait(shared, self._state), StartGaps(shared.out)
        self._needs_order = False  # Chunks have been queued that no search has seen.
        self._searching: list[Chunk] | None = None  # The running search began with this order.
        self._workers: dict[str, WorkerProcess] = {}
        self._in_slot: dict[Slot, WorkerProcess] = {}
        self._running: set[Slot] = set()  # These slots had a chunk when we last looked.
        self._starting: list[PytestWorker] = []  # These workers have booked a turn to import.
        self._numbers = count()
        self._placed: set[WorkerKind] = set()  # Since the last look, these have been given a chunk.
        self._parts_collecting, self._last_collected = 0, -_BURST_SECONDS
        self._must_look = self._is_looking = False
        self._looked_at = 0.0
        # Tests have ended since the look at the host began, so it may show memory that is now free.
        self._look_is_stale = False
        self.lacks_ram = False  # The policy is holding a worker back for want of RAM.

    def workers_of(self, dispatch: Dispatch) -> list[WorkerProcess]:
        """Return the live workers of one part."""
        workers = self._workers.values()
        return [worker for worker in workers if worker.dispatch is dispatch and not worker.exited]

    def worker(self, name: str) -> WorkerProcess | None:
        return self._workers.get(name)

    def collection_began(self) -> None:
        self._parts_collecting += 1

    def collection_ended(self) -> None:
        self._parts_collecting -= 1
        self._last_collected = self._out.now

    def queue(self, batches: Sequence[Batch], first: bool) -> None:
        """Add batches at the back of the queue, for the search to order, or else at the front."""
        self._state.add(map(Chunk.whole, batches), first=first)
        if not first and not self._shared.plan.request.serial:
            self._needs_order = True
        self._must_look = True

    def offer(self, placeholders: Sequence[Batch]) -> None:
        """Start early workers for as many of these batches as there is room for at once."""
        self._state.add(map(Chunk.whole, placeholders))
        self._state.reorder(widest_first(self._state))
        self._must_look = True

    @property
    def has_placeholders(self) -> bool:
        """Whether the policy has yet to look at the batches that were offered."""
        return any(map(_is_guessed, self._state.queues))

    def _drop_placeholders(self) -> None:
        for kind in list(filter(_is_guessed, self._state.queues)):
            self._state.drop_queue(kind)

    def tick(self) -> None:
        """Look at the host regularly, since no event announces other runs or an overdue test."""
        self._must_look |= self._out.now - self._looked_at >= _LOOK_SECONDS

    def memory_seen(self, used: Mapping[int, int]) -> None:
        for slot, worker in self._in_slot.items():
            is_known = slot.mask and all(device in used for device in slot.mask)
            worker.peaks.sample([used[device] for device in slot.mask] if is_known else None)

    def usage_seen(self, usage: Mapping[str, Resources]) -> None:
        for name in usage.keys() & self._workers.keys():
            self._workers[name].usage_seen(usage[name])

    def _estimate_resources(self) -> None:
        """Tell the policy how much RAM there is, and what to expect of a file with no timings.

        What the live workers use is the best guess for such a file.
        """
        gauges = [worker.gauge for worker in self._in_slot.values()]
        self._state.set_ram(self._shared.processes.spare_ram + sum(gauge.ram for gauge in gauges))
        if measured := [gauge for gauge in gauges if gauge.cores_wanted is not None]:
            cores = fmean(gauge.cores_wanted or 0.0 for gauge in measured)
            self._state.set_usual(cores, int(fmean(gauge.ram for gauge in measured)))

    def _book_turns(self) -> None:
        """Tell the policy which workers are still importing, since only a few may do so at once.

        This is done at each look, because a start seldom takes just as long as was estimated.
        """
        self._starting = [
            worker
            for worker in self._in_slot.values()
            if isinstance(worker, PytestWorker) and worker.phase == "starting"
        ]
        self._state.book_turns((worker.slot.kind, worker.launched_at) for worker in self._starting)

    def advance(self) -> None:
        """Let each worker act on the last event, and ask for a search or a look if one is due."""
        state = self._state
        state.set_time(self._out.now)
        for kind in [kind for kind in state.queues if _dispatch_of(kind).stopped]:
            state.drop_queue(kind)
        for worker in [worker for worker in self._workers.values() if not worker.exited]:
            worker.advance()
        self._forget_what_has_ended()
        for worker in self._workers.values():
            if isinstance(worker, PytestWorker):
                self._keep_busy(worker)
        if state.queues and any(worker.phase != "starting" for worker in self._starting):
            self._must_look = True  # A turn to import has become free for another worker.
        # Several parts may finish collecting at almost the same time. Wait briefly for the others,
        # or the first would take every device before the policy has seen their tests.
        is_in_burst = self._parts_collecting and state.now - self._last_collected < _BURST_SECONDS
        if is_in_burst and not state.slots:
            return
        if self._searching is None and self._awaits_order:
            self._searching = state.order()
            self._out.put(Search(state.with_order(self._searching)))
        is_due = self._must_look or self._gaps.has_one_due()
        has_work = state.queues or self._workers or self._wait.is_on
        if is_due and has_work and not self._is_looking and not self._awaits_order:
            self._must_look, self._is_looking, self._looked_at = False, True, state.now
            self._look_is_stale = False
            self._out.put(LookAtHost(self._shared.processes.count("controller")))

    def _keep_busy(self, worker: PytestWorker) -> None:
        """Choose a worker's next chunk as its last test is torn down, and hand that over after it.

        The worker must know by then whether it goes on, since pytest tears down the session
        fixtures as part of the last test. That needs no lease, and so no look at the host.
        """
        if worker.wants_next_chunk and not self._awaits_order:
            self._update_estimates()
            worker.promise(take_next_chunk(self._state, worker.slot))
        if not worker.slot.chunk and (chunk := worker.take_promised()):
            self._state.begin_chunk(worker.slot, chunk)
            self._chunk_given(worker)
            worker.advance()

    def _chunk_given(self, worker: WorkerProcess) -> None:
        worker.take_chunk()
        self._gaps.join(worker)
        self._placed.add(worker.slot.kind)
        self._running.add(worker.slot)

    def _update_estimates(self) -> None:
        for worker in self._in_slot.values():
            worker.update_estimate(self._out.now)
        self._estimate_resources()
        self._book_turns()

    @property
    def _awaits_order(self) -> bool:
        return self._needs_order and bool(self._state.queues)

    def _forget_what_has_ended(self) -> None:
        for slot in [slot for slot in self._running if not slot.chunk]:
            self._running.remove(slot)
            self._must_look = self._look_is_stale = True
        for worker in [worker for worker in self._workers.values() if worker.exited]:
            del self._workers[worker.name], self._in_slot[worker.slot]
            self._state.remove_slot(worker.slot)
            self._must_look = self._look_is_stale = True

    def searched(self, event: Searched) -> None:
        """Use the order that the search found, unless the queue has changed since it began."""
        if self._searching == self._state.order():
            self._needs_order = False
            if self._searching != event.order:
                self._state.reorder(event.order)
        self._searching = None

    def host_seen(self, host: HostSeen) -> None:
        """Bring the policy's state up to date, and start whatever now has room."""
        self._is_looking = False
        if host.others.leased:
            self._shared.processes.saw_other_runs()
        if host.lost_from:
            self._out.note(
                f"this run's leases were deleted from {host.lost_from}, and written again. Another "
                "run may have shared its devices; set NOX_TIERS_LOCK_DIR to a folder that is never "
                "cleaned"
            )
        self._state.set_time(self._out.now)
        self._state.set_rivals(host.others, more_coming=self._parts_collecting > 0)
        self._update_estimates()
        self._gaps.book()
        if self._awaits_order or self._look_is_stale:
            self._must_look = True
        else:
            self._follow_policy(host)

    def _follow_policy(self, host: HostSeen) -> None:
        wait = None
        for action in settle(self._state):
            if isinstance(action, Wait):
                wait = None if _is_guessed(action.kind) else action
                continue
            slot = self._state.apply(action)
            if isinstance(action, Start):
                self._in_slot[slot] = self._new_worker(slot)
            if isinstance(action, Start | Assign):
                self._chunk_given(self._in_slot[slot])
            elif isinstance(action, Retire):
                self._in_slot[slot].retire()
        self._drop_placeholders()
        self._book_turns()
        self.lacks_ram = self._state.lacks_ram()
        problem = self._wait.follow(wait, host, self._placed)
        self._placed = set()
        if wait and problem:
            self._give_up(wait.kind, problem)

    def _new_worker(self, slot: Slot) -> WorkerProcess:
        """Return a worker for the slot, and ask for its lease. It is launched once it has that."""
        worker_class: type[WorkerProcess] = EarlyWorker if _is_guessed(slot.kind) else PytestWorker
        if _dispatch_of(slot.kind).part.command:
            worker_class = CommandWorker
        name = f"gw{next(self._numbers)}"
        worker = self._workers[name] = worker_class(self._shared, name, slot)
        memory = self._state.claims(slot.kind, slot.mask)
        self._out.put(Lease(name, memory, slot.kind.exclusive, worker.claim.auto == "measuring"))
        return worker

    def _give_up(self, kind: WorkerKind, problem: str) -> None:
        """Record the tests that wait for this kind of worker as not_run, and blame the machine."""
        self._out.fault(Fault(problem, retry=True))
        for chunk in self._state.drop_queue(kind):
            for routed in chunk.batch.tests[chunk.start : chunk.stop]:
                _dispatch_of(kind).scoreboard.record_unrun(routed.test.id, "not_run", problem)

    def host_failed(self, problem: str) -> None:
        """Give up on every test that still needs the ledger. Those that have devices go on."""
        self._is_looking = False
        for worker in self._workers.values():
            if not worker.has_lease or worker.awaits_gap:
                worker.end(End("interrupt"))
        self._drop_placeholders()
        for kind in list(self._state.queues):
            self._give_up(kind, problem)
        self._wait.end()


def _dispatch_of(kind: WorkerKind) -> Dispatch:
    assert isinstance(kind.owner, Dispatch)
    return kind.owner


def _is_guessed(kind: WorkerKind) -> bool:
    """Return whether the chunks of this kind are placeholders, as its tests are not yet known."""
    return not _dispatch_of(kind).has_begun
