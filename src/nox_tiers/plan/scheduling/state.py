"""The state that the policy looks at, and the actions that it can order.

A live run and a simulation share both. Tests are gathered into batches, and a worker is given a
chunk: a whole batch, or a piece of one. Chunks wait in one queue for each kind of worker, and each
live worker has a slot. Importing keeps a core busy, so starting workers take turns at it.
"""

from __future__ import annotations

import heapq
from bisect import insort
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from math import inf
from typing import NamedTuple

from nox_tiers.host.machine import Machine
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.units import GIB

START_TURN_SECONDS = 10.0  # One worker's start delays the next by this long at most.
# A worker may be started this many seconds before its turn to import. A live run looks at the clock
# only ten times a second, so it would otherwise start workers late.
_START_AHEAD = 0.3
_LEAST_PACE = 1e-6
# A worker's pace is the time that its tests took, divided by their estimate. This many seconds are
# added to both, so that a small delay early in a chunk does not change the pace much.
_PACE_PRIOR = 1.0


def starts_at_once(machine: Machine) -> int:
    """Return how many processes may be importing at the same time."""
    return max(2, len(machine.cores))


def ram_to_keep_free(machine: Machine) -> int:
    return min(2 * GIB, machine.memory // 10)


@dataclass(frozen=True, eq=False)
class WorkerKind:
    """Describes a set of interchangeable workers: those of one part, for tests with one claim."""

    owner: object  # This identifies the part that the workers belong to.
    pool: tuple[int, ...]  # It may use these devices, which are indexes into State.capacity.
    devices: int
    memory: int = 0  # It takes this much of each device. 0 means the whole device.
    # This is set only for packed workers (see space.py), whose `devices` and `memory` come from
    # measurements. It is the kind that their tests would have had without those. The part leases as
    # many whole devices as that kind takes. Each packed worker sees them all, and shares them only
    # with workers of the same part.
    unpacked: WorkerKind | None = None
    reserve: int = 0  # This much must stay free on a device that it shares.
    # These are sets of linked cards. If there are any, a worker's devices all come from one set.
    cliques: tuple[tuple[int, ...], ...] = ()
    # Each quota is a name and a limit. Among all the kinds that have a quota of that name, at most
    # that many workers run at once.
    quotas: tuple[tuple[Hashable, int], ...] = ()
    exclusive: bool = False  # It needs the whole host to itself.
    keeps_order: bool = False  # Its chunks run whole and in collection order, as under pytest.
    reusable: bool = True  # A worker may take another chunk after its first.
    start_seconds: float = 0.0
    import_seconds: float = 0.0  # This much of `start_seconds` comes before any fixture.
    start_gap: float = 0.0  # Two chunks on one device begin at least this many seconds apart.

    @property
    def width(self) -> int:
        """How many devices its workers see."""
        return self.unpacked.devices if self.unpacked else self.devices

    @property
    def turn_seconds(self) -> float:
        """How long a starting worker keeps its turn to import."""
        return min(self.import_seconds or self.start_seconds, START_TURN_SECONDS)


@dataclass(frozen=True, eq=False)
class Batch:
    """Tests that share fixtures, in collection order. Usually they are the tests of one file."""

    kind: WorkerKind
    name: str
    tests: Sequence[RoutedTest]
    # `elapsed[n]` is the estimated time of the first n tests, so it has one entry more than
    # `tests`.
    elapsed: Sequence[float]
    setup: float = 0.0  # Each worker of the batch spends this long on its shared fixtures.
    cuts: Sequence[int] = ()  # Another worker may take over at any of these positions.
    measured: bool = False  # The times come from timings, and are not guessed.
    cores: float | None = None  # Its worker keeps this many cores busy, if that is known.
    ram: int | None = None


class Chunk(NamedTuple):
    """The stretch of a batch that one worker runs."""

    batch: Batch
    start: int
    stop: int

    @classmethod
    def whole(cls, batch: Batch) -> Chunk:
        return cls(batch, 0, len(batch.elapsed) - 1)

    @property
    def seconds(self) -> float:
        batch = self.batch
        return batch.setup + batch.elapsed[self.stop] - batch.elapsed[self.start]

    def cut(self, at: int) -> tuple[Chunk, Chunk]:
        return Chunk(self.batch, self.start, at), Chunk(self.batch, at, self.stop)


class Waiting(NamedTuple):
    """A chunk in a queue."""

    rank: float  # The lowest rank goes first. No two chunks have the same.
    seconds: float
    chunk: Chunk


@dataclass(eq=False, slots=True)
class Slot:
    """A live worker, as the policy sees it. It keeps its devices until its process is gone."""

    id: int
    kind: WorkerKind
    devices: tuple[int, ...]  # Its memory is counted on these devices.
    mask: tuple[int, ...]  # It sees all these devices, of which `devices` come first.
    chunk: Chunk | None = None
    free_at: float = 0.0  # Its chunk is expected to end at this time.
    committed: int = 0  # The tests before this position can no longer be taken from it.
    leaving: bool = False
    pace: float = 1.0  # Its chunk's tests are taking this many times as long as estimated.
    cores: float = 0.0  # It keeps this many cores busy: an estimate at first, and then measured.
    ram: int = 0
    # These follow the progress of its chunk, which matters most where there are no timings.
    setup_seen: float | None = None  # Its fixtures took this long. None: no test has ended yet.
    _first_seconds: float = 0.0
    _later_seconds: float = 0.0
    _test_began: float = 0.0
    _test_due: float = 0.0

    def take(self, chunk: Chunk, begins: float) -> None:
        self.chunk, self.committed, self.pace, self.setup_seen = chunk, chunk.start + 1, 1.0, None
        self._later_seconds = 0.0
        self.begin_test(chunk.start, begins)

    def commit(self, position: int) -> None:
        """Record that the worker has been sent the tests before `position`."""
        self.committed = position

    def end_chunk(self) -> None:
        self.chunk = None

    @contextmanager
    def as_if_idle(self) -> Iterator[None]:
        chunk, self.chunk = self.chunk, None
        try:
            yield
        finally:
            self.chunk = chunk

    def leave(self) -> None:
        self.leaving = True

    def exit_by(self, time: float) -> None:
        """Expect the worker, which has no chunk, to have freed its devices at this time."""
        self.free_at = time

    def expect_use(self, cores: float, ram: int) -> None:
        self.cores, self.ram = cores, ram

    def stay_busy_until(self, time: float) -> None:
        self.free_at = max(self.free_at, time)

    def usage_seen(self, ram: int, cores: float | None) -> None:
        """Take what the worker was measured to use. `cores` is None until that is known."""
        self.ram = max(self.ram, ram)
        if cores is not None:
            self.cores = cores

    def _seconds_from(self, position: int) -> float:
        assert self.chunk
        elapsed, stop = self.chunk.batch.elapsed, self.chunk.stop
        return self.pace * (elapsed[stop] - elapsed[min(position, stop)])

    def begin_test(self, position: int, now: float) -> None:
        assert self.chunk
        setup = self.chunk.batch.setup if position == self.chunk.start else 0.0
        self.free_at = now + setup + self._seconds_from(position)
        self._test_began, self._test_due = now, self.free_at - self._seconds_from(position + 1)

    def keep_up(self, position: int, now: float) -> None:
        """Update `free_at` while the test at `position` runs.

        A test that is ten seconds overdue is expected to need ten more.
        """
        assert self.chunk
        if not self.chunk.batch.measured and self.chunk.start < position < self.chunk.stop:
            so_far = self._later_seconds + now - self._test_began
            self.pace = max(self.pace, self._pace_after_first(position + 1, so_far))
        late = max(0.0, now - self._test_due)
        self.free_at = max(self.free_at, now + late + self._seconds_from(position + 1))

    def learn_pace(self, position: int, seconds: float, setup: float = 0.0) -> None:
        """Note that the test before `position` took `seconds`, and its shared fixtures `setup`."""
        assert self.chunk
        start, batch = self.chunk.start, self.chunk.batch
        self.setup_seen = (self.setup_seen or 0.0) + setup
        if position == start + 1:
            self._first_seconds = seconds
        else:
            self._later_seconds += seconds
        if batch.measured:
            taken = self._first_seconds + self._later_seconds
            expected = batch.elapsed[position] - batch.elapsed[start]
            self.pace = (taken + _PACE_PRIOR) / (expected + _PACE_PRIOR)
        else:
            self.pace = self._pace_after_first(position, self._later_seconds)

    def _pace_after_first(self, position: int, seconds: float) -> float:
        """Return the pace without the first test, which often pays for imports and caches."""
        assert self.chunk
        elapsed = self.chunk.batch.elapsed
        expected = elapsed[position] - elapsed[self.chunk.start + 1]
        return max(_LEAST_PACE, seconds / expected if expected else 0.0)

    @property
    def setup(self) -> float | None:
        """The seconds of fixtures that another worker would repeat, or None if not yet known."""
        assert self.chunk
        return self.chunk.batch.setup if self.chunk.batch.measured else self.setup_seen

    def give_up_tail(self, at: int) -> Chunk:
        """Cut the chunk at this position, and return the tail, timed at the pace seen so far."""
        assert self.chunk
        self.chunk, tail = self.chunk.cut(at)
        batch = tail.batch
        self.free_at -= self.pace * (tail.seconds - batch.setup)
        if batch.measured:
            return tail
        elapsed = [self.pace * seconds for seconds in batch.elapsed]
        timed = replace(batch, elapsed=elapsed, setup=self.setup_seen or 0.0, measured=True)
        return tail._replace(batch=timed)


class Start(NamedTuple):
    """Start a worker for this chunk."""

    waiting: Waiting
    devices: tuple[int, ...]
    mask: tuple[int, ...]


class Assign(NamedTuple):
    """Give this chunk to an idle worker."""

    waiting: Waiting
    slot: Slot


class Retire(NamedTuple):
    """Let an idle worker go."""

    slot: Slot


class Split(NamedTuple):
    """Take the tests from position `at` on out of a worker's chunk, and queue them again."""

    slot: Slot
    at: int


class Wait(NamedTuple):
    """Wait in the host's queue for these devices, which other runs have leased."""

    kind: WorkerKind
    devices: tuple[int, ...]


Action = Start | Assign | Retire | Split | Wait


@dataclass(frozen=True)
class Others:
    """What other runs on the host have leased, or are waiting for."""

    leased: Mapping[int, int] = field(default_factory=dict)  # This has the bytes on each device.
    wanted: Mapping[int, int] = field(default_factory=dict)  # Runs that asked first wait for these.
    present: bool = False  # There is some lease or earlier wait, so an exclusive suite must wait.
    exclusive: bool = False  # One of those leases or waits is for the whole host.


def next_start_at(turns: Sequence[float]) -> float:
    """Return when the next worker may be started, which is shortly before its turn to import."""
    return turns[0] - _START_AHEAD if turns else -inf


def take_turn(turns: list[float], kind: WorkerKind, now: float) -> float:
    """Book the next free turn to import, and return when it begins."""
    if not turns or not kind.start_seconds:
        return now
    begins = max(now, turns[0])
    heapq.heapreplace(turns, begins + kind.turn_seconds)
    return begins


@dataclass
class State:
    """The chunks that wait, the workers that are live, and what the host has room for."""

    capacity: Sequence[int]  # This has the memory of each device.
    now: float = 0.0
    queues: dict[WorkerKind, list[Waiting]] = field(default_factory=dict)
    slots: dict[int, Slot] = field(default_factory=dict)
    others: Others = field(default_factory=Others)
    # Only so many workers import at once. This heap has one entry for each of those places: the
    # time at which it is next free.
    turns: list[float] = field(default_factory=list)
    more_coming: bool = False  # Some parts are still being collected, and may need room too.
    # Under a `start_gap`, this says when the next chunk may begin on each device.
    next_start: dict[int, float] = field(default_factory=dict)
    slots_made: int = 0
    first_rank: float = 0
    last_rank: float = 0
    cores: float = inf
    ram: float = inf  # All workers together may take this much.
    # A file that was never measured is expected to use this much.
    usual_cores: float = 0.0
    usual_ram: int = 0
    # A new worker for such a file is expected to use at least this many cores, until it is
    # measured.
    unproven_cores: float = 0.0

    @classmethod
    def of(cls, machine: Machine, now: float = 0.0) -> State:
        capacity = [device.memory for device in machine.devices]
        ram = machine.memory - ram_to_keep_free(machine)
        turns = [now] * starts_at_once(machine)
        return cls(capacity, now, turns=turns, cores=len(machine.cores), ram=ram)

    def cores_for(self, batch: Batch, *, new_worker: bool = False) -> float:
        if batch.cores is not None:
            return batch.cores
        return max(self.usual_cores, self.unproven_cores) if new_worker else self.usual_cores

    def ram_for(self, batch: Batch) -> int:
        return self.usual_ram if batch.ram is None else batch.ram

    def set_time(self, now: float) -> None:
        self.now = now

    def set_rivals(self, others: Others, *, more_coming: bool) -> None:
        """Record who else wants devices: other runs, and parts that are still being collected."""
        self.others, self.more_coming = others, more_coming

    def set_ram(self, ram: float) -> None:
        self.ram = ram

    def set_usual(self, cores: float, ram: int) -> None:
        self.usual_cores, self.usual_ram = cores, ram

    def book_turns(self, starting: Iterable[tuple[WorkerKind, float | None]]) -> None:
        """Work out `turns` again, from the workers that are still starting.

        `starting` has the kind of each, and the time of its launch, or None if that is still to
        come.
        """
        self.turns = [self.now] * len(self.turns)
        for kind, launched_at in starting:
            begins = self.turns[0] if launched_at is None else launched_at
            heapq.heapreplace(self.turns, max(self.now, begins + kind.turn_seconds))

    def drop_queue(self, kind: WorkerKind) -> list[Chunk]:
        """Remove and return the chunks that wait for this kind of worker."""
        return [waiting.chunk for waiting in self.queues.pop(kind, ())]

    def remove_slot(self, slot: Slot) -> None:
        del self.slots[slot.id]

    def lacks_ram(self) -> bool:
        """Return whether the first chunk of some queue needs more RAM than busy workers leave."""
        taken = [slot.ram for slot in self.slots.values() if slot.chunk]
        waiting = (self.ram_for(queue[0].chunk.batch) for queue in self.queues.values())
        return bool(taken) and any(ram > self.ram - sum(taken) for ram in waiting)

    def add(self, chunks: Iterable[Chunk], *, first: bool = False) -> None:
        for chunk in chunks:
            if first:
                rank = self.first_rank = self.first_rank - 1
            else:
                rank = self.last_rank = self.last_rank + 1
            insort(
                self.queues.setdefault(chunk.batch.kind, []), Waiting(rank, chunk.seconds, chunk)
            )

    def claims(self, kind: WorkerKind, devices: Iterable[int]) -> dict[int, int]:
        """Return the bytes that a worker of this kind leases on each of these devices."""
        share = 0 if kind.unpacked else kind.memory
        return {device: share or self.capacity[device] for device in devices}

    def order(self) -> list[Chunk]:
        """Return the chunks of all queues, in the order in which they will be tried."""
        return [waiting.chunk for waiting in sorted(chain.from_iterable(self.queues.values()))]

    def reorder(self, chunks: Iterable[Chunk]) -> None:
        chunks, self.queues = self._as_allowed(chunks), {}
        self.add(chunks)

    def _as_allowed(self, chunks: Iterable[Chunk]) -> Iterable[Chunk]:
        """Return the chunks, with those of each `keeps_order` kind put back in their order."""
        kept = {kind: iter(queue) for kind, queue in self.queues.items() if kind.keeps_order}
        if not kept:
            return chunks
        return [
            next(kept[chunk.batch.kind]).chunk if chunk.batch.kind in kept else chunk
            for chunk in chunks
        ]

    def with_order(self, chunks: Iterable[Chunk]) -> State:
        """Return a copy to simulate on, with these chunks queued and no other run on the host."""
        other = State(self.capacity, self.now, turns=self.turns[:], slots_made=self.slots_made)
        other.cores, other.ram = self.cores, self.ram
        other.usual_cores, other.usual_ram = self.usual_cores, self.usual_ram
        other.slots = {slot.id: replace(slot) for slot in self.slots.values()}
        other.next_start = self.next_start.copy()
        other.add(self._as_allowed(chunks))
        return other

    def apply(self, action: Start | Assign | Retire | Split) -> Slot:
        """Change the queues and slots as the action says, and return the slot that it concerns."""
        if isinstance(action, Retire):
            action.slot.leave()
            return action.slot
        if isinstance(action, Split):
            self.add([action.slot.give_up_tail(action.at)], first=True)
            return action.slot
        chunk = self.dequeue(action.waiting)
        if isinstance(action, Assign):
            self.begin_chunk(action.slot, chunk)
            return action.slot
        slot = Slot(self.slots_made, chunk.batch.kind, action.devices, action.mask)
        self.slots[slot.id] = slot
        self.slots_made += 1
        self.begin_chunk(slot, chunk, new_worker=True)
        return slot

    def dequeue(self, waiting: Waiting) -> Chunk:
        kind = waiting.chunk.batch.kind
        self.queues[kind].remove(waiting)
        if not self.queues[kind]:
            del self.queues[kind]
        return waiting.chunk

    def begin_chunk(self, slot: Slot, chunk: Chunk, *, new_worker: bool = False) -> None:
        """Give the chunk to a worker, which may first have to start, or to await a start_gap."""
        kind, begins = slot.kind, self.now
        if new_worker:
            begins = take_turn(self.turns, kind, self.now) + kind.start_seconds
        if kind.start_gap:
            begins = max([begins, *(self.next_start.get(device, 0.0) for device in slot.devices)])
            self.next_start |= dict.fromkeys(slot.devices, begins + kind.start_gap)
        slot.take(chunk, begins)
        cores = self.cores_for(chunk.batch, new_worker=new_worker)
        slot.expect_use(cores, self.ram_for(chunk.batch))
