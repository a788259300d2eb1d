"""Gives a part the tests, order and claims that its workers had in the run being reproduced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from nox_tiers.plan.all_devices import seen_at_collection
from nox_tiers.plan.job import Placement
from nox_tiers.plan.manifest import Demand, KnownOutcome
from nox_tiers.plan.routing import Claim, RoutedTest, Routing, claim_here
from nox_tiers.project.paths import covers
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import PartKey, Row, RowKey
from nox_tiers.secrets.hiding import stored_ids

_GONE = (
    "it was in that run, but this job no longer selects it; check out the code of that run, or "
    "reproduce a newer one"
)


@dataclass(frozen=True)
class Replay:
    """The rows of some workers of an earlier run, each worker's in the order in which they ran.

    A row whose `worker` is None is of a test that the earlier run never reached.
    """

    workers: tuple[tuple[Row, ...], ...]
    # The user also asked for these failures, which happened in no worker, such as a failed import.
    other_failures: frozenset[RowKey] = frozenset()
    ran_in_controller: bool = False  # The only worker was the process that had collected.

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.id for rows in self.workers for row in rows))

    def of(self, part: PartKey) -> list[tuple[Row, ...]]:
        """Return the workers that ran tests of this part."""
        return [rows for rows in self.workers if rows[0].part_key == part]


def recorded_claim(rows: Sequence[Row], placement: Placement) -> Claim | str:
    """Return the claim that an earlier worker needs on this machine, or why it cannot have one."""
    rows = [row for row in rows if row.worker]
    if not rows:
        return Claim(0)
    if any(row.learned for row in rows):  # A worker with a learned claim saw all the devices.
        return Claim(seen_at_collection(placement))
    memories = [row.memory for row in rows]
    demand = Demand(max(len(row.devices) for row in rows), max(memories) if all(memories) else None)
    return claim_here(demand, placement)


def as_recorded(
    replay: Replay, part: PartKey, placement: Placement, routing: Routing
) -> tuple[list[RoutedTest], list[KnownOutcome]]:
    """Return the tests to run, in their earlier order, and outcomes for those that cannot run."""
    stored_id = stored_ids(replay.ids)
    may_run = (*routing.runnable, *routing.fallbacks)
    runnable = {stored_id(routed.test.id): routed for routed in may_run}
    tests: list[RoutedTest] = []
    outcomes = {
        known.id: known
        for known in routing.known_outcomes
        if (known.id, *part) in replay.other_failures
    }
    worker_numbers = count()  # Tests share a process only if their claims have the same number.
    for rows in replay.of(part):
        worker, worker_claim = next(worker_numbers), recorded_claim(rows, placement)
        assert isinstance(worker_claim, Claim)  # This was checked before the run began.
        usual_claims = {runnable[row.id].claim for row in rows if row.worker and row.id in runnable}
        for row in rows:
            if routed := runnable.get(row.id):
                # A test that never ran shares the worker only if an ordinary run would let it.
                claim = worker_claim if routed.claim in usual_claims else routed.claim
                is_isolated = not row.worker and placement.job.suite.isolate == "test"
                claim = claim._replace(worker=next(worker_numbers) if is_isolated else worker)
                tests.append(routed._replace(claim=claim))
                continue
            # The test cannot run. Its file may have failed to import, or been skipped.
            causes = (
                known for known in routing.known_outcomes if covers(stored_id(known.id), row.id)
            )
            if (cause := next(causes, None)) and cause.outcome in FAILING:
                outcomes[cause.id] = cause
            # Even a skipped test is `not_run` and fails this run, since without that test the run
            # is not the one that was to be reproduced.
            else:
                message = cause.message if cause else _GONE
                outcomes[row.id] = KnownOutcome(row.id, "not_run", message)
    return tests, list(outcomes.values())
