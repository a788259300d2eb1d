"""Finds a good order for the waiting chunks, by simulating the policy on many orders.

The search runs once, before the chunks start. It tries a few rules of thumb, and then random
changes, for an effort that grows with the length of the run. Searching on while tests run would
gain little, since the policy itself splits a chunk that turns out to be long.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from math import inf

from nox_tiers.plan.scheduling.policy import cut_near
from nox_tiers.plan.scheduling.simulation import simulate
from nox_tiers.plan.scheduling.state import Chunk, State, WorkerKind

_MOST_CHUNKS = 400  # With more chunks than this, a plain rule is as good as any search.
# The search may simulate this many steps for each second of the run. That takes about a hundredth
# of the run, and at most two seconds or so.
_EFFORT_A_SECOND = 250
_MOST_EFFORT = 50_000
# An order that has more chunks counts as better only if each extra chunk saves this share of the
# remaining time.
_WORTHWHILE = 0.002


def share_of(kind: WorkerKind, capacity: Sequence[int]) -> float:
    """Return how many devices a worker of this kind takes. Half a card's memory counts as 0.5."""
    if not kind.memory or not kind.devices:
        return kind.devices
    return kind.devices * kind.memory / capacity[kind.pool[0]]


def widest_first(state: State) -> list[Chunk]:
    """Return the chunks with those that need most devices first, and among them the longest.

    A chunk that needs many devices cannot fill a gap later. This order needs no good timings.
    """
    # A part that packs its tests leases the cards for all of them, so its chunks stay together.
    packing = [id(kind.owner) for kind in state.queues if kind.unpacked]

    def key(chunk: Chunk) -> tuple[bool, int, int, int, float]:
        kind = chunk.batch.kind
        if kind.exclusive:  # These run one at a time, so they may as well keep their order.
            return True, 0, 0, 0, 0.0
        part = packing.index(id(kind.owner)) if kind.unpacked else -1
        return False, -kind.width, part, -kind.devices, -chunk.seconds

    return sorted(state.order(), key=key)


def _rules_of_thumb(state: State) -> Iterator[list[Chunk]]:
    chunks = widest_first(state)
    yield chunks
    kinds = dict.fromkeys(chunk.batch.kind for chunk in chunks)
    positions = {kind: position for position, kind in enumerate(kinds)}
    yield sorted(chunks, key=lambda chunk: positions[chunk.batch.kind])
    yield sorted(chunks, key=lambda chunk: -chunk.seconds)
    yield sorted(chunks, key=lambda chunk: not chunk.batch.kind.memory)
    yield sorted(
        chunks, key=lambda chunk: -chunk.seconds * share_of(chunk.batch.kind, state.capacity)
    )
    widest = chunks[0].batch.kind.devices
    yield sorted(chunks, key=lambda chunk: (chunk.batch.kind.devices < widest, -chunk.seconds))


def improve(state: State, effort: int) -> list[Chunk]:
    """Return the best order that is found within `effort` simulated steps."""
    best = state.order()
    best_end, spent = simulate(state.with_order(best))
    dice = random.Random(0)
    starts = _rules_of_thumb(state)
    current, current_end = best, best_end
    while best and spent < effort and best_end < inf:
        order = next(starts, None) or _changed(current, dice)
        margin = _WORTHWHILE * (best_end - state.now)
        # Now and then a slightly worse order is the way to a better one.
        bar = current_end + margin * dice.expovariate(0.5) - margin * (len(order) - len(current))
        end, steps = simulate(state.with_order(order), give_up_at=bar)
        spent += steps + len(order) // 8
        if end <= bar:
            current, current_end = order, end
            if end + margin * len(order) < best_end + margin * len(best):
                best, best_end = order, end
    return best


def _changed(order: Sequence[Chunk], dice: random.Random) -> list[Chunk]:
    """Return the order with one random change: a chunk is split, rejoined, swapped or moved."""
    changed = list(order)
    position = dice.randrange(len(changed))
    roll = dice.random()
    if roll < 0.15:
        candidates = dice.choices(range(len(changed)), k=4)
        longest = max(candidates, key=lambda index: changed[index].seconds)
        if halves := _halves(changed[longest], dice.uniform(0.3, 0.7)):
            changed[longest] = halves[0]
            changed.insert(dice.randrange(len(changed) + 1), halves[1])
            return changed
    elif roll < 0.25 and _rejoin(changed, position):
        return changed
    if roll < 0.6:
        other = dice.randrange(len(changed))
        changed[position], changed[other] = changed[other], changed[position]
    else:
        changed.insert(dice.randrange(len(changed)), changed.pop(position))
    return changed


def _halves(chunk: Chunk, tail_share: float) -> tuple[Chunk, Chunk] | None:
    """Cut a chunk in two, if each half's tests take longer than a worker's start and fixtures."""
    batch = chunk.batch
    cut = cut_near(chunk, (chunk.seconds - batch.setup) * tail_share, 0)
    if cut is None or not batch.measured:
        return None
    halves = chunk.cut(cut)
    cost = batch.setup + batch.kind.start_seconds
    return halves if all(half.seconds - batch.setup > cost for half in halves) else None


def _rejoin(order: list[Chunk], position: int) -> bool:
    """Join the chunk at this position to the next piece of its batch. Return whether it had one."""
    head = order[position]
    for tail in order:
        if tail.batch is head.batch and tail.start == head.stop:
            order[position] = Chunk(head.batch, head.start, tail.stop)
            order.remove(tail)
            return True
    return False


def best_order(state: State, most_effort: int = _MOST_EFFORT) -> list[Chunk]:
    """Return the order in which the waiting chunks should start. Some may have been split."""
    chunks = widest_first(state)
    measured = sum(
        chunk.seconds for chunk in chunks if chunk.batch.measured and not chunk.batch.kind.exclusive
    )
    is_mostly_guessed = 2 * measured < sum(chunk.seconds for chunk in chunks)
    if is_mostly_guessed or not 1 < len(chunks) <= _MOST_CHUNKS:
        return chunks
    seconds = simulate(state.with_order(chunks))[0] - state.now
    return improve(state.with_order(chunks), int(min(most_effort, _EFFORT_A_SECOND * seconds)))
