"""Starts a part's first workers while its controller still collects, so that they import at once.

Which workers a part needs is known only after collection, so these are guessed from the timings.
Each takes a real lease, for a placeholder chunk that has no tests. There are four steps:

1. The controller loads its conftests and waits, since workers inherit what these set.
2. The early workers load theirs. Only then does the controller go on, so that a conftest which
   empties a folder as pytest starts cannot disturb its collection.
3. All of them collect. If their imports may have disturbed each other, or a worker lacks something
   that it would have had later, the part starts over with no early worker. The timings remember it.
4. The placeholders end, and the policy uses or retires the workers like any others that are idle.
"""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.host.processes.orders import End
from nox_tiers.plan.guessing import guess_tests
from nox_tiers.plan.selecting import Router
from nox_tiers.run.controller import ControllerProcess
from nox_tiers.run.dispatch import Dispatch
from nox_tiers.run.early_worker import EarlyWorker
from nox_tiers.run.scheduler import Scheduler
from nox_tiers.run.shared import Shared
from nox_tiers.run.tasks import Steps


def collect_beside_workers(
    shared: Shared, scheduler: Scheduler, dispatch: Dispatch, router: Router
) -> Steps[None]:
    """Wait until the part's collection is done, and meanwhile start workers if that pays."""
    collection = dispatch.collection
    yield lambda: collection.host_of_early_workers or collection.is_done
    if not (controller := collection.host_of_early_workers):
        return
    tests = guess_tests(
        shared.plan, router, dispatch.placement, dispatch.part, collection.installed
    )
    scheduler.offer(dispatch.placeholders_for(tests))
    yield lambda: not scheduler.has_placeholders
    workers = [
        worker for worker in scheduler.workers_of(dispatch) if isinstance(worker, EarlyWorker)
    ]
    yield lambda: all(worker.has_begun_to_collect or worker.exited for worker in workers)
    controller.proceed()
    if workers:
        yield from _keep_or_end(shared, dispatch, controller, workers)
    yield lambda: collection.is_done


def _keep_or_end(
    shared: Shared,
    dispatch: Dispatch,
    controller: ControllerProcess,
    workers: Sequence[EarlyWorker],
) -> Steps[None]:
    """Wait until all have collected, and then keep the workers, or end them and start over."""
    yield lambda: controller.collected or controller.is_ending
    if not controller.collected:
        # Whatever ended the controller has probably ended its workers too, and is reported once.
        _discard(dispatch, workers)
        return
    yield lambda: all(worker.found or worker.exited for worker in workers)
    if doubt := _reason_to_start_over(controller, workers):
        job, collection = dispatch.job.key, dispatch.collection
        shared.out.note(f"{job} was collected again, with no worker beside it: {doubt}")
        _discard(dispatch, workers)  # If any has died, starting early is the probable cause.
        yield lambda: collection.is_done and all(worker.exited for worker in workers)
        yield from collection.start_over()
    else:
        shared.tasks.start(_end_placeholders(shared, dispatch, workers))


def _discard(dispatch: Dispatch, workers: Sequence[EarlyWorker]) -> None:
    """End the workers, and blame no test for those that have died."""
    dispatch.forget_early_deaths()
    for worker in workers:
        worker.end(End("interrupt"))


def _reason_to_start_over(controller: ControllerProcess, workers: Sequence[EarlyWorker]) -> str:
    """Return why the result may differ from that of workers which start later, or else ""."""
    assert controller.configured
    assert controller.collected
    if controller.collected.has_new_xdist_hooks:
        return "a conftest that pytest loads only as it collects has hooks that set up workers"
    manifest = controller.collected.manifest
    to_run = {test.identity for test in manifest.tests if not test.skipped}
    set_later = {name for name, _ in manifest.env.items() - controller.configured.env.items()}
    for worker in workers:
        if missing := set_later - worker.own_variables:
            return f"a conftest set {min(missing)} only in the controller, as it collected"
        if not worker.found:
            continue
        if extra := worker.found.to_run - to_run:
            return f"{min(extra)} was skipped or missing in the controller, but not in a worker"
        # With fewer devices, a test may well skip. plugin/comparison.py then gives it more.
        lacking = to_run - worker.found.to_run
        if lacking and not worker.dispatch.has_fewer_devices(worker.slot.kind):
            return f"{min(lacking)} was skipped or missing in a worker, but not in the controller"
    return ""


def _end_placeholders(
    shared: Shared, dispatch: Dispatch, workers: Sequence[EarlyWorker]
) -> Steps[None]:
    """Free the workers once there are tests for them, since the policy retires any idle worker.

    Tests may have to wait for their models. The workers keep their devices for that only as long
    as it would take to start them again.
    """
    deadline = shared.out.now + max(worker.slot.kind.start_seconds for worker in workers)
    yield lambda: dispatch.has_queued or not dispatch.scoreboard.open or shared.out.now > deadline
    for worker in workers:
        worker.slot.end_chunk()
