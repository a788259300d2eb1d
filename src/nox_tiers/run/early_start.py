"""Starts a part's first workers while its controller still collects, so that they import at once.

Which workers a part needs is known only after collection, so these are guessed from the timings.
Each takes a real lease, for a placeholder chunk that has no tests. There are four steps:

1. The controller loads its conftests and waits, since workers inherit what these set.
2. The early workers load theirs. Only then does the controller go on, so that a conftest which
   empties a folder as pytest starts cannot disturb its collection.
3. All of them collect. If their imports may have disturbed each other, or a worker lacks something
   that it would have had later, the part starts over with no early worker. The timings remember it.
   An import that has failed by then still fails the run, unless that lack explains it.
4. The placeholders end, and the policy uses or retires the workers like any others that are idle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nox_tiers.host.processes.orders import End
from nox_tiers.plan.guessing import guess_tests
from nox_tiers.plan.manifest import KnownOutcome, Manifest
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
        dispatch.forget_early_deaths()
        _end(workers)
        return
    yield lambda: all(worker.found or worker.exited for worker in workers)
    failed_imports = []
    if doubt := _what_workers_lack(controller, workers):
        dispatch.forget_early_deaths()  # That lack is the probable cause of any worker's failure.
    else:
        failed_imports = list(_unexcused_failures(workers))
        doubt = _difference(controller.collected.manifest, workers, failed_imports)
    if not doubt:
        shared.tasks.start(_end_placeholders(shared, dispatch, workers))
        return
    shared.out.note(f"{dispatch.job.key} was collected again, with no worker beside it: {doubt}")
    _end(workers)
    yield lambda: dispatch.collection.is_done and all(worker.exited for worker in workers)
    yield from dispatch.collection.start_over(failed_imports)


def _end(workers: Sequence[EarlyWorker]) -> None:
    for worker in workers:
        worker.end(End("interrupt"))


def _what_workers_lack(controller: ControllerProcess, workers: Sequence[EarlyWorker]) -> str:
    """Return what workers that start later would get and these did not, or else ""."""
    assert controller.configured
    assert controller.collected
    if controller.collected.has_new_xdist_hooks:
        return "a conftest that pytest loads only as it collects has hooks that set up workers"
    changes = controller.collected.manifest.env.items() - controller.configured.env.items()
    for worker in workers:
        if missing := {name for name, _ in changes} - worker.own_variables:
            return f"a conftest set {min(missing)} only in the controller, as it collected"
    return ""


def _unexcused_failures(workers: Sequence[EarlyWorker]) -> Iterator[KnownOutcome]:
    """Yield the workers' failed imports, apart from those that fewer devices may have caused.

    As in failed_starts.py, fewer devices are no excuse if the same import worked in another worker
    with that number of devices.
    """
    failed = {worker: worker.found.failed_imports for worker in workers if worker.found}
    for worker, failures in failed.items():
        peers = [other for other in failed if other.slot.kind.width == worker.slot.kind.width]
        for failure in failures:
            all_failed = all(failure.id in {known.id for known in failed[peer]} for peer in peers)
            if not (all_failed and worker.has_fewer_devices):
                yield failure


def _difference(
    manifest: Manifest, workers: Sequence[EarlyWorker], failed_imports: Sequence[KnownOutcome]
) -> str:
    """Return how a worker's tests differ from the controller's, or "" if they do not."""
    failed_in_controller = {known.id for known in manifest.failed_imports}
    if failed := {known.id for known in failed_imports} - failed_in_controller:
        return f"the import of {min(failed)} failed in a worker, but not in the controller"
    to_run = {test.identity for test in manifest.tests if not test.skipped}
    for worker in workers:
        if not worker.found:
            continue
        if extra := worker.found.to_run - to_run:
            return f"{min(extra)} was skipped or missing in the controller, but not in a worker"
        # With fewer devices, a test may well skip. plugin/comparison.py then gives it more.
        if (lacking := to_run - worker.found.to_run) and not worker.has_fewer_devices:
            return f"{min(lacking)} was skipped or missing in a worker, but not in the controller"
    return ""


def _end_placeholders(
    shared: Shared, dispatch: Dispatch, workers: Sequence[EarlyWorker]
) -> Steps[None]:
    """End the early workers' placeholder chunks, once there are real tests to give them.

    If that were done sooner, the policy would find the workers idle and retire them. Tests may have
    to wait for their models, and the workers keep their devices meanwhile, but only for as long as
    it would take to start them again.
    """
    deadline = shared.out.now + max(worker.slot.kind.start_seconds for worker in workers)
    yield lambda: dispatch.has_queued or not dispatch.scoreboard.open or shared.out.now > deadline
    for worker in workers:
        worker.slot.end_chunk()
