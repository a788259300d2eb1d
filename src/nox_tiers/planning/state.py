"""What the policy looks at, and what it can order. A live run and a simulation share both."""

from __future__ import annotations

import heapq
from bisect import insort
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from nox_tiers.planning.routing import Admitted
from nox_tiers.records.machine import Machine

START_TURN_SECONDS = 10.0  # the longest that one worker's start holds up the next
_PACE_PRIOR = 1.0  # seconds as estimated, so that one hiccup changes little


def starts_at_once(machine: Machine) -> int:
    return max(2, len(machine.cores))


@dataclass(frozen=True, eq=False)
class Lane:
    """Work that one kind of worker can do: one part of a job, with one claim."""

    owner: object
    pool: tuple[int, ...]  # indexes into State.capacity
    devices: int
    memory: int = 0  # on each device; 0 is the whole device
    reserve: int = 0
    quotas: tuple[tuple[Hashable, int], ...] = ()  # a name, and the most workers that may bear it
    exclusive: bool = False
    reusable: bool = True
    start_seconds: float = 0.0
    ahead_seconds: float | None = None  # of those, what a spare does early; None: it has no spares
    start_gap: float = 0.0  # between two chunks' starts on one device


@dataclass(frozen=True, eq=False)
class Batch:
    """Tests that share fixtures, in collection order: mostly one file."""

    lane: Lane
    name: str
    tests: Sequence[Admitted]
    elapsed: Sequence[float]  # before each test, and after the last
    setup: float = 0.0
    cuts: Sequence[int] = ()  # the tests at which another worker may take over
    measured: bool = False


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
    rank: float  # unique; the lowest goes first
    seconds: float
    chunk: Chunk


@dataclass(eq=False, slots=True)
class Seat:
    """A live worker. Its claim stands until it is gone; a spare has none yet."""

    id: int
    lane: Lane
    devices: tuple[int, ...]
    chunk: Chunk | None = None
    free_at: float = 0.0  # an estimate
    committed: int = 0  # the chunk's tests before this one can no longer be taken from it
    leaving: bool = False
    pace: float = 1.0  # how many times as long as estimated its chunk's tests are taking
    ahead_of: Batch | None = None  # what it imported, if it began as a spare

    def can_serve(self, batch: Batch) -> bool:
        """As a spare. An isolated file must be the only one that its process has imported."""
        return batch.lane is self.lane and (self.lane.reusable or batch is self.ahead_of)

    def _rest(self, position: int) -> float:
        assert self.chunk
        elapsed, stop = self.chunk.batch.elapsed, self.chunk.stop
        return self.pace * (elapsed[stop] - elapsed[min(position, stop)])

    def begin_test(self, position: int, now: float) -> None:
        assert self.chunk
        setup = self.chunk.batch.setup if position == self.chunk.start else 0.0
        self.free_at = now + setup + self._rest(position)

    def keep_up(self, position: int, now: float) -> None:
        """A test that is overdue may end at any moment, and the others are still to come."""
        self.free_at = max(self.free_at, now + self._rest(position + 1))

    def learn_pace(self, position: int, seconds: float) -> None:
        """The chunk's tests before `position` took this long, without their fixtures."""
        assert self.chunk
        elapsed = self.chunk.batch.elapsed
        expected = elapsed[position] - elapsed[self.chunk.start]
        self.pace = (seconds + _PACE_PRIOR) / (expected + _PACE_PRIOR)


class Start(NamedTuple):
    waiting: Waiting
    devices: tuple[int, ...]
    spare: Seat | None = None


class Assign(NamedTuple):
    waiting: Waiting
    seat: Seat


class Retire(NamedTuple):
    seat: Seat


class Split(NamedTuple):
    seat: Seat
    at: int


class Wait(NamedTuple):
    """Other runs hold what the next chunk needs: keep its place in their queue."""

    lane: Lane
    devices: tuple[int, ...]


Action = Start | Assign | Retire | Split | Wait


@dataclass(frozen=True)
class Others:
    """The rest of the host."""

    held: Mapping[int, int] = field(default_factory=dict)  # bytes, by device
    wanted: Mapping[int, int] = field(default_factory=dict)  # by runs that were waiting first
    present: bool = False  # any lease or earlier wait at all, which holds up an exclusive lane
    exclusive: bool = False  # one of them is for the whole host


@dataclass
class State:
    capacity: Sequence[int]
    now: float = 0.0
    queues: dict[Lane, list[Waiting]] = field(default_factory=dict)
    seats: dict[int, Seat] = field(default_factory=dict)
    spares: list[Seat] = field(default_factory=list)  # importing, or waiting for their devices
    others: Others = field(default_factory=Others)
    starters: list[float] = field(default_factory=list)  # when each core is free to start a worker
    more_coming: bool = False  # parts are being collected, whose tests may need the room
    next_start: dict[int, float] = field(default_factory=dict)  # by device, under a start_gap
    spares_from: float = inf  # in a simulation, when it could have begun to start spares
    seats_made: int = 0
    first_rank: float = 0
    last_rank: float = 0

    @classmethod
    def of(cls, machine: Machine, now: float = 0.0) -> State:
        capacity = [device.memory for device in machine.devices]
        return cls(capacity, now, starters=[now] * starts_at_once(machine))

    def add(self, chunks: Iterable[Chunk], *, first: bool = False) -> None:
        for chunk in chunks:
            if first:
                rank = self.first_rank = self.first_rank - 1
            else:
                rank = self.last_rank = self.last_rank + 1
            insort(
                self.queues.setdefault(chunk.batch.lane, []), Waiting(rank, chunk.seconds, chunk)
            )

    def order(self) -> list[Chunk]:
        return [each.chunk for each in sorted(w for queue in self.queues.values() for w in queue)]

    def reorder(self, chunks: Iterable[Chunk]) -> None:
        self.queues = {}
        self.add(chunks)

    def with_order(self, chunks: Iterable[Chunk]) -> State:
        """A copy to simulate on, which has the host to itself."""
        copy = State(self.capacity, self.now, starters=self.starters[:], seats_made=self.seats_made)
        copy.seats = {seat.id: replace(seat) for seat in self.seats.values()}
        copy.spares = [replace(spare) for spare in self.spares if not spare.leaving]
        copy.spares_from, copy.next_start = self.now, self.next_start.copy()
        copy.add(chunks)
        return copy

    def add_spare(self, batch: Batch, devices: tuple[int, ...]) -> Seat:
        spare = self._new_seat(batch.lane, devices)
        spare.ahead_of, spare.free_at = batch, self.now + (batch.lane.ahead_seconds or 0.0)
        self.spares.append(spare)
        return spare

    def _new_seat(self, lane: Lane, devices: tuple[int, ...]) -> Seat:
        self.seats_made += 1
        return Seat(self.seats_made - 1, lane, devices)

    def _time_to_start(self, start: Start) -> float:
        lane = start.waiting.chunk.batch.lane
        ahead = lane.ahead_seconds or 0.0
        if start.spare:
            imported = start.spare.free_at
        elif not self.starters or not lane.start_seconds:
            return lane.start_seconds
        else:
            foreseen = ahead and start.waiting.rank > 0  # not a split's tail, nor a second try
            begins = max(min(self.spares_from if foreseen else inf, self.now), self.starters[0])
            turn = min(ahead or lane.start_seconds, START_TURN_SECONDS)
            heapq.heapreplace(self.starters, begins + turn)
            imported = begins + ahead
        return max(0.0, imported - self.now) + lane.start_seconds - ahead

    def apply(self, action: Start | Assign | Retire | Split) -> Seat:
        if isinstance(action, Retire):
            action.seat.leaving = True
            return action.seat
        if isinstance(action, Split):
            seat = action.seat
            assert seat.chunk
            seat.chunk, tail = seat.chunk.cut(action.at)
            seat.free_at -= seat.pace * (tail.seconds - tail.batch.setup)
            self.add([tail], first=True)
            return seat
        _, seconds, chunk = action.waiting
        lane = chunk.batch.lane
        self.queues[lane].remove(action.waiting)
        if not self.queues[lane]:
            del self.queues[lane]
        if isinstance(action, Start):
            if action.spare:
                self.spares.remove(action.spare)
            seat = action.spare or self._new_seat(lane, action.devices)
            self.seats[seat.id] = seat
            begins = self.now + self._time_to_start(action)
        else:
            seat, begins = action.seat, self.now
        if lane.start_gap:
            begins = max([begins, *(self.next_start.get(device, 0.0) for device in seat.devices)])
            self.next_start |= dict.fromkeys(seat.devices, begins + lane.start_gap)
        seat.chunk, seat.committed, seat.free_at = chunk, chunk.start + 1, begins + seconds
        seat.pace = 1.0
        return seat
