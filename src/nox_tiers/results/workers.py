"""Working out from a result which tests each worker ran, and in what order."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from nox_tiers.project.paths import file_of
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import EarlierAttempt, PartKey, Result, Row, RowKey

Workers = dict[Hashable, list[Row]]  # Each worker's rows, under the key that `worker_of` gives.


def worker_of(row: Row) -> Hashable:
    return row.run, row.worker, row.part_key


def rows_by_worker(result: Result) -> Workers:
    """Return each worker's rows in order of time. Rows that were carried forward are left out.

    A test with several attempts appears once, in the worker that `placed` chooses.
    """
    workers: Workers = {}
    rows = (placed(row) for row in result.tests if row.worker and row.start is not None)
    for row in sorted(rows, key=lambda row: row.start or 0.0):
        workers.setdefault(worker_of(row), []).append(row)
    return workers


def placed(row: Row) -> Row:
    """Return the row with the worker, time and devices of the attempt that is worth explaining.

    That is the last failed attempt of a flaky test, and the last attempt of any other.
    """
    failed = [attempt for attempt in row.earlier if attempt.outcome in FAILING]
    if row.outcome != "flaky" or not failed:
        return row
    last = failed[-1]
    return replace(
        row, worker=last.worker, start=last.start, devices=last.devices, memory=last.memory
    )


def with_unrun(result: Result) -> list[tuple[Row, ...]]:
    """Return each worker's rows, together with the tests that never ran.

    Such a test goes last in the last worker of its file, or else in a new worker. A killed run does
    not record where a test hung, and that is the likeliest place.
    """
    workers = list(rows_by_worker(result).values())
    ran = [(row, worker) for worker in workers for row in worker]
    ran.sort(key=lambda pair: pair[0].start or 0)
    last_workers = {(file_of(row.id), row.part_key): worker for row, worker in ran}
    parts: dict[PartKey, tuple[str, str]] = {}
    for run in result.runs:
        for job in run.info.jobs:
            parts |= {(*job.key, index): (run.info.id, label) for index, label in job.parts.items()}
    for row in result.tests:
        run_id, label = parts.get(row.part_key, ("", row.id))
        # The row of a whole part names no test to run.
        is_test = "::" in row.id and row.id not in (label, f"{row.suite}::setup")
        if row.outcome == "not_run" and row.start is None and is_test:
            if (file := (file_of(row.id), row.part_key)) not in last_workers:
                last_workers[file] = []
                workers.append(last_workers[file])
            last_workers[file].append(replace(row, worker=None, run=run_id))
    return [tuple(rows) for rows in workers]


def after_others(result: Result) -> set[RowKey]:
    """Return the tests that were not the first in their worker, and so may have been polluted."""
    return {row.key for rows in rows_by_worker(result).values() for row in rows[1:]}


@dataclass
class WorkerRows:
    """What one worker ran. A test is given by the index of its row in the result."""

    tests: list[int] = field(default_factory=list)  # These are in order of time.
    # These are the attempts that later ones replaced.
    attempts: list[tuple[int, EarlierAttempt]] = field(default_factory=list)


# The keys are a run's id and a worker's name.
WorkByWorker = dict[tuple[str, str | None], WorkerRows]


def work_by_worker(result: Result) -> WorkByWorker:
    """Return all attempts of each worker, as the page draws them."""
    only_run = result.runs[0].info.id if len(result.runs) == 1 else ""
    by_worker: WorkByWorker = {}
    for index, row in enumerate(result.tests):
        if row.resumed:
            continue
        run = row.run or only_run
        if row.worker and row.start is not None:
            by_worker.setdefault((run, row.worker), WorkerRows()).tests.append(index)
        for attempt in row.earlier:
            work = by_worker.setdefault((run, attempt.worker), WorkerRows())
            work.attempts.append((index, attempt))
    for work in by_worker.values():
        work.tests.sort(key=lambda index: result.tests[index].start or 0.0)
    return by_worker
