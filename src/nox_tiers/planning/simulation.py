"""Playing the policy forward on estimates."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from math import inf

from nox_tiers.planning.policy import settle
from nox_tiers.planning.state import Assign, Retire, Seat, Split, Start, State, Wait

EXIT_SECONDS = 0.1  # from retiring a worker until its devices are free


def simulate(
    state: State,
    *,
    give_up_at: float = inf,
    watch: Callable[[Start | Assign | Retire | Split, Seat, float], None] | None = None,
) -> tuple[float, int]:
    """Use up `state`. Returns when the work ends, and a measure of the effort spent here."""
    for seat in state.seats.values():
        if not seat.chunk:
            seat.free_at = state.now + EXIT_SECONDS
    due = [(s.free_at, s.id) for s in state.seats.values() if s.chunk or s.leaving]
    heapq.heapify(due)
    end, steps = state.now, 0
    while True:
        steps += 1 + len(state.seats) // 8
        for action in settle(state):
            if not isinstance(action, Wait):
                seat = state.apply(action)
                if isinstance(action, Retire):
                    seat.free_at = state.now + EXIT_SECONDS
                heapq.heappush(due, (seat.free_at, seat.id))
                if watch:
                    watch(action, seat, state.now)
        while due and (due[0][1] not in state.seats or state.seats[due[0][1]].free_at != due[0][0]):
            heapq.heappop(due)  # overtaken by a split
        if not due:
            return (inf if state.queues else end), steps
        time, seat_id = heapq.heappop(due)
        state.now = max(state.now, time)
        seat = state.seats[seat_id]
        if seat.chunk:
            end, seat.chunk = state.now, None
            if end > give_up_at:
                return inf, steps
        else:
            del state.seats[seat_id]
