"""Telling a polluted test from a flaky one.

A test is flaky if it both fails and passes under the same conditions. It is polluted instead if it
fails only when certain other tests have run before it in its worker.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row, RunInfo
from nox_tiers.results.workers import placed, rows_by_worker


def conditions_of(row: Row, info: RunInfo) -> Hashable:
    """Return what must be the same for a failure and a pass to show that a test is flaky."""
    return row.key, info.code, info.pytest_args, info.addopts


class WorkerOrders:
    """Looks for polluters in the order in which the workers of some results ran their tests."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._results = results

    @cached_property
    def _workers(self) -> dict[object, Sequence[Row]]:
        workers = (rows for result in self._results for rows in rows_by_worker(result))
        return {(rows[0].run, rows[0].worker, rows[0].part_key): rows for rows in workers}

    def _ran_before(self, row: Row) -> list[str]:
        rows = self._workers.get((row.run, row.worker, row.part_key), ())
        start = row.start or 0
        return [other.id for other in rows if (other.start or 0) < start and other.id != row.id]

    def suspects(self, failures: Sequence[Row], passes: Sequence[Row]) -> list[str]:
        """Return the tests that ran before every failure, unless they all ran before a pass too."""
        retried = [row for row in failures if row.outcome == "flaky"]
        if not all(map(_only_its_worker_changed, retried)):
            return []
        common = self._ran_before(placed(failures[0]))
        for failure in failures[1:]:
            earlier = set(self._ran_before(placed(failure)))
            common = [test for test in common if test in earlier]
        before_passes = [set(self._ran_before(row)) for row in (*passes, *retried)]
        if not before_passes or any(tests.issuperset(common) for tests in before_passes):
            return []
        harmless = set().union(*before_passes)
        # If each of them also ran before some pass, then it takes several of them together.
        return [test for test in common if test not in harmless] or common

    def search_for(self, failure: Row) -> str:
        """Return the command that finds the polluter. The user fills in the run's folder."""
        by_run = {run.info.id: result for result in self._results for run in result.runs}
        return RerunCommands(by_run[failure.run]).find_polluter(failure, "DIR")


def _only_its_worker_changed(flaky: Row) -> bool:
    """Return whether the test passed in another worker, with the same claim as it failed with."""
    failed = placed(flaky)
    same_claim = (len(failed.devices), failed.memory) == (len(flaky.devices), flaky.memory)
    return failed.worker != flaky.worker and same_claim
