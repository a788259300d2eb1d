"""Simulates a run: applies the policy's actions, and assumes that every estimate is right."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from math import inf

from nox_tiers.plan.scheduling.policy import settle
from nox_tiers.plan.scheduling.state import (
    Assign,
    Retire,
    Slot,
    Split,
    Start,
    State,
    Wait,
    next_start_at,
)

EXIT_SECONDS = 0.1  # A retired worker frees its devices after this long.


def simulate(
    state: State,
    *,
    give_up_at: float = inf,
    watch: Callable[[Start | Assign | Retire | Split, Slot, float], None] | None = None,
) -> tuple[float, int]:
    """Return the time at which all work ends, and the number of steps that simulating took.

    This uses up `state`. The time is infinite if the work cannot end, or ends after `give_up_at`.
    `watch` is told of each action, with its slot and the time.
    """
    for slot in state.slots.values():
        if not slot.chunk:
            slot.exit_by(state.now + EXIT_SECONDS)
    due = [(slot.free_at, slot.id) for slot in state.slots.values() if slot.chunk or slot.leaving]
    heapq.heapify(due)
    end, steps = state.now, 0
    while True:
        steps += 1 + len(state.slots) // 8
        for action in settle(state):
            if not isinstance(action, Wait):
                slot = state.apply(action)
                if isinstance(action, Retire):
                    slot.exit_by(state.now + EXIT_SECONDS)
                heapq.heappush(due, (slot.free_at, slot.id))
                if watch:
                    watch(action, slot, state.now)
        while due and (due[0][1] not in state.slots or state.slots[due[0][1]].free_at != due[0][0]):
            heapq.heappop(due)  # The slot is gone, or a split has changed its time.
        start_at = next_start_at(state.turns) if state.queues else -inf
        if state.now < start_at and (not due or start_at < due[0][0]):
            state.set_time(start_at)
            continue
        if not due:
            return (inf if state.queues else end), steps
        time, slot_id = heapq.heappop(due)
        state.set_time(max(state.now, time))
        slot = state.slots[slot_id]
        if slot.chunk:
            end = state.now
            slot.end_chunk()
            if end > give_up_at:
                return inf, steps
        else:
            state.remove_slot(slot)
