"""Spares: workers that do their imports while earlier tests still have their devices."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import islice

from nox_tiers.planning.simulation import simulate
from nox_tiers.planning.state import Action, Lane, Seat, Start, State

INTERVAL_SECONDS = 1.0  # between looks ahead, while nothing happens
_CHUNKS_AHEAD = 32
_MOST_SPARES = 16
_CAUTION = 2  # a start may take this many times as long as estimated


def spares_at_once(state: State) -> int:
    """Half the cores are left to running tests, and to starts that cannot wait."""
    return max(1, len(state.starters) // 2)


def next_spare(state: State, allowed: Callable[[Lane], bool]) -> Start | None:
    """The soonest start that has no spare, if it is time to begin on those that are coming."""
    lanes = {lane for lane in state.queues if lane.ahead_seconds is not None and allowed(lane)}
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
        if batch.lane in lanes and batch not in stranded:
            soonest = soonest or start
            backlog += batch.lane.start_seconds / spares_at_once(state)
            lead = _CAUTION * max(backlog, batch.lane.start_seconds) + INTERVAL_SECONDS
            if time - state.now <= lead:
                return soonest
    return None


def needless(state: State, allowed: Callable[[Lane], bool]) -> list[Seat]:
    """The others stay, even once the plan has changed: it may well change back."""

    def may_serve(spare: Seat) -> bool:
        queue = state.queues.get(spare.lane, ())
        return any(spare.lane.reusable or each.chunk.batch is spare.ahead_of for each in queue)

    return [
        spare
        for spare in state.spares
        if not spare.leaving
        and (state.others.present or not allowed(spare.lane) or not may_serve(spare))
    ]
