"""Decides whether one process that has already imported a part's tests should run all of them."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.host.machine import Machine
from nox_tiers.plan.scheduling.search import widest_first
from nox_tiers.plan.scheduling.simulation import simulate
from nox_tiers.plan.scheduling.state import Batch, Chunk, State, WorkerKind

# One process keeps its devices until its last test ends, even if other parts wait for them. So it
# gets several files only if, together, they take at most this many times as long as starting a new
# worker would.
_MOST_STARTS = 10


def has_room_for_two(kind: WorkerKind, machine: Machine) -> bool:
    """Return whether two workers of this kind could run at the same time."""
    if kind.exclusive or any(most == 1 for _, most in kind.quotas):
        return False
    places = len(kind.pool)
    if kind.memory:
        sizes = (machine.devices[index].memory for index in kind.pool)
        places = sum((size - kind.reserve) // kind.memory for size in sizes)
    return places >= 2 * kind.devices


def one_worker_will_do(batches: Sequence[Batch], machine: Machine) -> bool:
    """Return whether one process that has imported these batches should run them all.

    It should if new workers, which must first import, would finish them no sooner.
    """
    kinds = {batch.kind for batch in batches}
    if len(kinds) != 1:
        return False
    [kind] = kinds
    if len(batches) == 1 and not (batches[0].cuts and has_room_for_two(kind, machine)):
        return True
    # A test with no timings may take minutes.
    if not all(batch.measured for batch in batches):
        return False
    chunks = [Chunk.whole(batch) for batch in batches]
    session_fixtures = kind.start_seconds - kind.import_seconds if kind.import_seconds else 0.0
    in_one_process = session_fixtures + sum(chunk.seconds for chunk in chunks)
    if in_one_process > _MOST_STARTS * kind.start_seconds:
        return False
    state = State.of(machine)
    state.add(chunks)
    return in_one_process <= simulate(state.with_order(widest_first(state)))[0]
