"""Spares: workers that do their imports while earlier tests still have their devices."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from itertools import islice

from nox_tiers.planning.simulation import simulate
from nox_tiers.planning.state import Action, Lane, Seat, Start, State

INTERVAL_SECONDS = 1.0  # between looks ahead, while nothing happens
_CHUNKS_AHEAD = 32
_MOST_SPARES = 16
_CAUTION = 2  # a start may take this many times as long as estimated

Allowed = Callable[[Lane, Sequence[int]], bool]  # whether a spare may be on these devices


def importers(state: State, testing: int) -> int:
    """How many workers may be starting at once, so that each running test keeps a core."""
    return max(1, len(state.starters) - testing)


def next_spare(state: State, allowed: Allowed) -> Start | None:
    """The soonest start that has no spare, if it is time to begin on those that are coming."""
    lanes = {lane for lane in state.queues if lane.ahead_seconds is not None and allowed(lane, ())}
    # What other runs will leave us cannot be foreseen.
    if not lanes or not state.seats or state.others.present or len(state.spares) >= _MOST_SPARES:
        return None
    first = islice(heapq.merge(*state.queues.values()), _CHUNKS_AHEAD)
    future = state.with_order(waiting.chunk for waiting in first)
    cold: list[tuple[float, Start]] = []

    def watch(action: Action, seat: Seat, now: float) -> None:
        # A rank below zero is the tail of a split that is yet to be made.
        if isinstance(action, Start) and not action.spare and action.waiting.rank > 0:
            cold.append((now, action))

    simulate(future, watch=watch)
    stranded = {spare.ahead_of for spare in future.spares}  # one wrong guess a file is enough
    soonest, backlog = None, 0.0
    for time, start in cold:
        batch = start.waiting.chunk.batch
        if batch.lane in lanes and batch not in stranded and allowed(batch.lane, start.devices):
            soonest = soonest or start
            backlog += batch.lane.start_seconds / importers(state, len(state.seats))
            lead = _CAUTION * max(backlog, batch.lane.start_seconds) + INTERVAL_SECONDS
            if time - state.now <= lead:
                return soonest
    return None


def needless(state: State, allowed: Allowed) -> list[Seat]:
    """The others stay, even once the plan has changed: it may well change back."""

    def is_wanted(spare: Seat) -> bool:
        serves = any(spare.can_serve(each.chunk.batch) for each in state.queues.get(spare.lane, ()))
        return serves and not state.others.present and allowed(spare.lane, spare.devices)

    return [spare for spare in state.spares if not spare.leaving and not is_wanted(spare)]
