"""The scheduling policy: decides which workers to start, reuse, split or retire.

Live runs and simulations both use it. state.py explains batches, chunks, slots and kinds of worker,
and space.py explains packed workers.

Waiting chunks are tried in order, the lowest `rank` first. The first that has no room reserves the
devices that will be free soonest. Later chunks may use those devices only if they are due to end by
the time that all of them are free. A further worker starts only if there is a core for it, and it
would be ready in time to help.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, islice
from math import inf

from nox_tiers.plan.scheduling.space import Space, first_for, linked
from nox_tiers.plan.scheduling.state import (
    Action,
    Assign,
    Batch,
    Chunk,
    Retire,
    Slot,
    Split,
    Start,
    State,
    Wait,
    Waiting,
    WorkerKind,
    next_start_at,
    take_turn,
)

_BACKFILL_DEPTH = 24  # A chunk that fills a gap is looked for this far down a queue.
# An idle worker is replaced by one of another kind only if that kind's chunk is longer than its own
# next chunk, by at least this many times the seconds that the new worker takes to start.
_STARTS_WORTH_A_SWAP = 4
_SPARE_CORE = 0.25  # This lets nearly idle tests run even when every core is busy.
# After a split, a second worker repeats the fixtures, and may first have to start. The split must
# save at least as much time as that costs. For a file with no timings, this share of the cost is
# enough, since a file that has already proved long tends to be longer still.
_GUESSED_MARGIN = 0.25
_LEAST_SAVING = 0.25  # A split that saves fewer seconds than this is lost in the noise.


def decide(state: State) -> list[Action]:
    """Return the actions to take now. The state is not changed."""
    room = _Room(state)
    if not state.queues and not state.more_coming and (split := _split(state, room)):
        return [split]
    taken = room.keep_warm()
    heads = [
        (queue[position].rank, position, queue)
        for kind, queue in state.queues.items()
        if (position := taken.get(kind, 0)) < len(queue)
    ]
    heapq.heapify(heads)
    while heads:
        _, position, queue = heapq.heappop(heads)
        if (position := room.place(queue, position)) < len(queue):
            heapq.heappush(heads, (queue[position].rank, position, queue))
    room.retire(room.idle[:])
    return room.actions


def settle(state: State) -> Iterator[Action]:
    """Yield the actions of `decide`, and call it again for as long as they may lead to more.

    The caller must apply each action to the state before it takes the next.
    """
    again = True
    while again:
        actions = decide(state)
        yield from actions
        # A split's tail needs a worker, and the last chunk to be placed may be worth a split.
        split = any(isinstance(action, Split) for action in actions)
        placed = any(isinstance(action, Start | Assign) for action in actions)
        again = split or (placed and not state.queues)


def take_next_chunk(state: State, slot: Slot) -> Chunk | None:
    """Take from the queue the chunk that this worker would get if its own had already ended.

    Return None if it would be retired instead.
    """
    with slot.as_if_idle():
        actions = decide(state)
        if actions and isinstance(split := actions[0], Split):
            state.apply(split)
            actions = decide(state)
    for action in actions:
        if isinstance(action, Assign) and action.slot is slot:
            return state.dequeue(action.waiting)
    return None


class _Room:
    """Tracks the room on the host during one call of `decide`, as its actions fill it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.actions: list[Action] = []
        self.capacity = state.capacity
        vacant = list(state.capacity)
        for claims in (state.others.leased, state.others.wanted):
            for device, size in claims.items():
                vacant[device] -= size
        # `free` and `live` count every worker. `soon` and `working` count only the busy ones, so
        # they show the room that there will be once idle and leaving workers are gone.
        self.free = Space(state.capacity, vacant)
        self.soon = Space(state.capacity, vacant)
        self.idle: list[Slot] = []
        # For each busy worker, this has the time at which it will be free, its kind and its mask.
        self.busy: list[tuple[float, WorkerKind, Sequence[int]]] = []
        # These count the workers under each quota.
        self.live: dict[Hashable, int] = defaultdict(int)
        self.working: dict[Hashable, int] = defaultdict(int)
        self.slots = len(state.slots)
        self.closed = state.others.exclusive  # Nothing may start, because of an exclusive suite.
        # The first chunk that found no room has reserved these devices, from this time on.
        self.reserved: Sequence[int] | None = None
        self.reserved_from = inf
        # If that chunk is for a packed worker, and its part already has the cards but they are
        # full, this is the part.
        self.reserved_within: object = None
        # Busy workers leave this many cores and this much RAM.
        self.cores, self.ram = state.cores + _SPARE_CORE, state.ram
        self.turns = state.turns[:]
        for slot in state.slots.values():
            self._take(self.free, self.live, slot.kind, slot.mask)
            if slot.chunk:
                self._take(self.soon, self.working, slot.kind, slot.mask)
                self.busy.append((slot.free_at, slot.kind, slot.mask))
                self.closed |= slot.kind.exclusive
                self.cores -= slot.cores
                self.ram -= slot.ram
            elif not slot.leaving:
                self.idle.append(slot)

    @staticmethod
    def _take(
        space: Space, counts: dict[Hashable, int], kind: WorkerKind, mask: Sequence[int]
    ) -> None:
        space.take(kind, mask)
        for name, _ in kind.quotas:
            counts[name] += 1

    def _occupy(self, batch: Batch, mask: Sequence[int], until: float, *, new: bool) -> None:
        kind = batch.kind
        self.cores -= self.state.cores_for(batch, new_worker=new)
        self.ram -= self.state.ram_for(batch)
        self._take(self.soon, self.working, kind, mask)
        self.busy.append((until, kind, mask))
        self.closed |= kind.exclusive

    def keep_warm(self) -> dict[WorkerKind, int]:
        """Give idle workers the next chunks of their own queues, even if it is not their turn.

        This is done where the chunk that is first in line needs the same devices, and is not much
        longer. Starting a new worker for that one would cost time and gain little. Return how many
        chunks of each queue were taken.
        """
        queues, taken = self.state.queues, dict[WorkerKind, int]()
        if not self.idle or len(queues) < 2 or self.state.others.present:
            return taken
        first = min(queue[0] for queue in queues.values())
        first_kind = first.chunk.batch.kind
        first_needs = first_kind.devices, first_kind.memory, first_kind.pool
        worth_a_swap = _STARTS_WORTH_A_SWAP * first_kind.start_seconds
        for slot in self.idle[:]:
            kind, position = slot.kind, taken.get(slot.kind, 0)
            is_alike = (kind.devices, kind.memory, kind.pool) == first_needs
            if is_alike and kind is not first_kind and position < len(queues.get(kind, ())):
                waiting = queues[kind][position]
                is_close = first.seconds - waiting.seconds < worth_a_swap
                if is_close and self._reuse(waiting, self.soon.fitting(kind)):
                    taken[kind] = position + 1
        return taken

    def place(self, queue: Sequence[Waiting], position: int) -> int:
        """Try to find room for the chunk at this position of its queue.

        Return the next position to try, or the length of the queue if no later chunk is worth a
        try.
        """
        waiting = queue[position]
        kind = waiting.chunk.batch.kind
        if kind.quotas and any(self.working[name] >= most for name, most in kind.quotas):
            return len(queue)
        others = self.state.others
        if self.closed or (kind.exclusive and (self.busy or others.present)):
            if self.reserved is None and (others.exclusive or (kind.exclusive and others.present)):
                self.reserved = ()
                self.actions.append(Wait(kind, kind.pool[: kind.devices]))
            self.closed = True
            return len(queue)
        roomy = self.soon.fitting(kind)
        if len(roomy) < kind.devices:
            if self.reserved is None:
                self._reserve(kind)
            return len(queue)
        if not self._has_ram_for(waiting.chunk.batch):
            return len(queue)
        if self._reuse(waiting, roomy):
            return position + 1
        # Only so many workers may import at once. While no turn to import is near, start no worker:
        # by the time that one comes, a live worker may be idle and can take the chunk.
        is_turn_far = next_start_at(self.turns) > self.state.now and kind.start_seconds
        if is_turn_far and not any(slot.kind is kind for slot in self.idle):
            return len(queue)
        if not is_turn_far and self._start(queue, position, roomy):
            return position + 1
        may_backfill = not kind.keeps_order and position < _BACKFILL_DEPTH + self.slots
        return position + 1 if may_backfill else len(queue)

    def _has_ram_for(self, batch: Batch) -> bool:
        return not self.busy or self.state.ram_for(batch) <= self.ram

    def _has_core_for(self, waiting: Waiting) -> bool:
        """Return whether there is enough CPU to spare for a new worker for this chunk.

        One core is always enough, even for tests that could use more.
        """
        batch = waiting.chunk.batch
        # Imports keep a core busy, however little the tests after them do.
        importing = batch.kind.import_seconds
        needed = importing + waiting.seconds * min(1.0, self.state.cores_for(batch))
        return not self.busy or needed <= self.cores * (importing + waiting.seconds)

    def _start_pays(self, queue: Sequence[Waiting], position: int) -> bool:
        """Return whether a new worker would help.

        It would not if the busy workers of its kind could finish the whole queue just as soon.
        """
        now, kind = self.state.now, queue[position].chunk.batch.kind
        left = [until - now for until, holder, _ in self.busy if holder is kind]
        ready = max(0.0, min(self.turns, default=now) - now) + kind.start_seconds
        if not left or not kind.reusable or ready <= min(left):
            return True
        enough = len(left) * (ready + queue[position].seconds) - sum(left)
        queued = accumulate(waiting.seconds for waiting in islice(queue, position, None))
        return any(seconds > enough for seconds in queued)

    def _allowed(self, devices: list[int], until: float) -> list[int]:
        """Return those of the devices that a chunk may use until then, despite the reservation."""
        if not self.reserved or until <= self.reserved_from:
            return devices
        return [device for device in devices if device not in self.reserved]

    def _for_masks(self, kind: WorkerKind, until: float) -> list[int]:
        """Return the devices that a packed worker may have in its mask until the time `until`.

        Devices that another chunk of its own part has reserved are included, since having a card in
        the mask takes none of its memory.
        """
        assert kind.unpacked
        devices = self.soon.for_masks(kind)
        if self.reserved_within is not kind.owner:
            devices = linked(kind.unpacked, self._allowed(devices, until))
        return devices if len(devices) >= kind.width else []

    def _reuse(self, waiting: Waiting, roomy: list[int]) -> bool:
        """Give the chunk to an idle worker of its kind, and return whether there was one."""
        kind, until = waiting.chunk.batch.kind, self.state.now + waiting.seconds
        if not kind.reusable:
            return False
        allowed = set(self._allowed(roomy, until))
        visible = set(self._for_masks(kind, until)) if kind.unpacked else allowed
        for slot in self.idle:
            if slot.kind is kind and allowed >= set(slot.devices) and visible >= set(slot.mask):
                self.idle.remove(slot)
                self._occupy(waiting.chunk.batch, slot.mask, until, new=False)
                self.actions.append(Assign(waiting, slot))
                return True
        return False

    def _start(self, queue: Sequence[Waiting], position: int, roomy: list[int]) -> bool:
        """Start a worker for the chunk, and return whether the chunk has found room.

        If idle workers are in the way, they are retired, and the room is kept for a later start.
        """
        waiting = queue[position]
        batch = waiting.chunk.batch
        kind = batch.kind
        until = self.state.now + kind.start_seconds + waiting.seconds
        allowed = self._allowed(roomy, until)
        visible = self._for_masks(kind, until) if kind.unpacked else allowed
        allowed = linked(kind, [device for device in allowed if device in visible])
        if len(allowed) < kind.devices or not self._has_core_for(waiting):
            return False
        if not self._start_pays(queue, position):
            return False
        take_turn(self.turns, kind, self.state.now)
        free = set(self.free.fitting(kind))
        mask = devices = self._pick_devices(kind, allowed, free)
        crowded = set(devices) - free
        if kind.unpacked:
            mask = self._mask_around(kind.unpacked, devices, visible)
            crowded |= set(mask).difference(self.free.for_masks(kind))
        full = {name for name, most in kind.quotas if self.live[name] >= most}
        leaving_exclusive = any(slot.kind.exclusive for slot in self.state.slots.values())
        alone = (kind.exclusive and self.slots > 0) or leaving_exclusive
        if crowded or full or alone:
            self._make_way(kind, crowded, full, alone)
        else:
            self.actions.append(Start(waiting, devices, mask))
        self.slots += 1
        self._take(self.free, self.live, kind, mask)
        self._occupy(batch, mask, until, new=True)
        return True

    def _pick_devices(
        self, kind: WorkerKind, allowed: list[int], free: set[int]
    ) -> tuple[int, ...]:
        # While other work waits for whole devices, fill the fullest first. Otherwise, spread out.
        fill = 1 if any(other.devices and not other.memory for other in self.state.queues) else -1
        reserved = self.reserved or ()
        left = self.soon.left
        allowed.sort(
            key=lambda device: (device not in free, device not in reserved, fill * left[device])
        )
        return tuple(sorted(first_for(kind, allowed)))

    def _mask_around(
        self, unpacked: WorkerKind, devices: tuple[int, ...], visible: list[int]
    ) -> tuple[int, ...]:
        """Return a packed worker's mask: the devices that its memory counts on, then the others.

        The others follow by number, wrapping around after the last, as in 2,3,0,1. If there are
        more than it needs, those that its part has already leased are preferred.
        """

        def distance(device: int) -> int:
            return (device - devices[0]) % len(self.capacity)

        rest = [device for device in visible if device not in devices]
        rest.sort(key=lambda device: (not self.soon.is_packed(device), distance(device)))
        further = first_for(unpacked, [*devices, *rest])[len(devices) :]
        return (*devices, *sorted(further, key=distance))

    def _make_way(
        self, kind: WorkerKind, crowded: set[int], full: set[Hashable], alone: bool
    ) -> None:
        """Retire the idle workers on `crowded` devices or in `full` quotas, or all if `alone`."""

        def is_in_the_way(slot: Slot) -> bool:
            packed_together = kind.unpacked and slot.kind.unpacked and slot.kind.owner is kind.owner
            devices = slot.devices if packed_together else slot.mask
            fills_a_quota = any(name in full for name, _ in slot.kind.quotas)
            return alone or fills_a_quota or not crowded.isdisjoint(devices)

        self.retire([slot for slot in self.idle if is_in_the_way(slot)])

    def retire(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self.idle.remove(slot)
            self.actions.append(Retire(slot))

    def _reserve(self, waiting: WorkerKind) -> None:
        """Reserve for a kind of worker the devices that will have room for it soonest."""
        kind = waiting
        if kind.unpacked and self.soon.for_masks(kind):
            self.reserved_within = kind.owner
        elif kind.unpacked:  # Its part must first lease the cards, as an unmarked test would.
            kind = kind.unpacked
        space = self.soon.copy()
        ready = space.fitting(kind)
        for until, holder, mask in sorted(self.busy, key=lambda busy: busy[0]):
            space.give_back(holder, mask)
            ready += [device for device in space.fitting(kind) if device not in ready]
            if len(ready) >= kind.devices:
                self.reserved, self.reserved_from = first_for(kind, ready[::-1]), until
                return
        # Our own workers cannot free enough, so the rest must come from other runs.
        needed = kind.memory + kind.reserve
        large_enough = {device for device in kind.pool if self.capacity[device] >= needed}
        rest = sorted(large_enough - set(ready), key=lambda device: (-space.left[device], device))
        self.reserved, self.reserved_from = first_for(kind, ready + rest), -inf
        self.actions.append(Wait(waiting, tuple(self.reserved)))

    def places_for(self, slot: Slot) -> int:
        """Return how many more workers like this one the devices, quotas, cores and RAM allow."""
        kind = slot.kind
        if self.closed:
            return 0
        roomy = self.soon.fitting(kind)
        if kind.memory:
            left = self.soon.left
            places = sum((left[device] - kind.reserve) // kind.memory for device in roomy)
        else:
            places = len(roomy)
        if len(roomy) < kind.devices:
            most: float = 0
        else:
            most = places // kind.devices if kind.devices else inf
        limits = [most, *(limit - self.working[name] for name, limit in kind.quotas)]
        limits += [self.cores / max(0.01, min(1.0, slot.cores)), self.ram / max(1, slot.ram)]
        return int(min(*limits, 1 << 20))


def _split(state: State, room: _Room) -> Split | None:
    """Return a split of the chunk that will end last, if that saves more time than it costs."""
    busy = [slot for slot in state.slots.values() if slot.chunk and not slot.leaving]
    busy.sort(key=lambda slot: -slot.free_at)
    # Without timings, any chunk may be the one that ends last, so all are tried.
    is_sure = all(slot.chunk and slot.chunk.batch.measured for slot in busy)
    splits = (_split_of(slot, busy, state.now, room) for slot in busy[: 1 if is_sure else None])
    return next(filter(None, splits), None)


def _split_of(slot: Slot, busy: Sequence[Slot], now: float, room: _Room) -> Split | None:
    """Return the split of this worker's chunk, if there is room for a helper and it saves time."""
    if not (chunk := slot.chunk) or not chunk.batch.cuts or (setup := slot.setup) is None:
        return None
    if (places := room.places_for(slot)) < 1:
        return None
    warm = any(idle.kind is slot.kind for idle in room.idle)
    wait = max(0.0, min(room.turns, default=now) - now)
    cost = setup + (0 if warm else wait + slot.kind.start_seconds)
    left = slot.free_at - now
    least = max(_LEAST_SAVING, cost * (1 if chunk.batch.measured else _GUESSED_MARGIN))
    if left < cost + least:
        return None
    # The free places are shared among the busy workers, in proportion to the work they have left.
    all_left = sum(max(0.0, other.free_at - now - cost) for other in busy)
    helpers = max(1, min(round(places * (left - cost) / all_left), int(left / (cost + 0.01)) - 2))
    elapsed = chunk.batch.elapsed
    not_begun = bisect_right(elapsed, elapsed[chunk.stop] - left / slot.pace)
    cut = cut_near(chunk, (left - cost) / (helpers + 1) / slot.pace, max(not_begun, slot.committed))
    if cut is None:
        return None
    tail = slot.pace * (elapsed[chunk.stop] - elapsed[cut])
    saving = left - max(left - tail, cost + tail)
    return Split(slot, cut) if saving > least else None


def cut_near(chunk: Chunk, tail_seconds: float, earliest: int) -> int | None:
    """Return the cut, at `earliest` or later, whose tail comes closest to taking `tail_seconds`."""
    cuts, elapsed = chunk.batch.cuts, chunk.batch.elapsed
    low, high = bisect_left(cuts, max(earliest, chunk.start + 1)), bisect_left(cuts, chunk.stop)
    if low >= high:
        return None
    ideal = elapsed[chunk.stop] - tail_seconds
    after = bisect_left(cuts, ideal, low, high - 1, key=elapsed.__getitem__)
    return min(cuts[max(low, after - 1) : after + 1], key=lambda cut: abs(elapsed[cut] - ideal))
