"""Takes one part from start to end: it collects, picks its own tests, runs them, and reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nox_tiers.errors import MachineFault
from nox_tiers.host.processes.orders import End, describe_exit
from nox_tiers.plan.empty_parts import why_empty
from nox_tiers.plan.job import Part, Placement
from nox_tiers.plan.manifest import Manifest, Test
from nox_tiers.plan.overlaps import OtherPart
from nox_tiers.plan.resuming import to_run_again
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.selecting import Router, Share, share_of
from nox_tiers.results.conditions import installed_change
from nox_tiers.results.result import Fault, Selected
from nox_tiers.results.resuming import NOT_CARRIED
from nox_tiers.run.collection import PartCollection
from nox_tiers.run.commands import PartEnded
from nox_tiers.run.controller import ControllerProcess
from nox_tiers.run.dispatch import Dispatch
from nox_tiers.run.early_start import collect_beside_workers
from nox_tiers.run.fallbacks import IncludedPart, settings_of, skipped_by_included
from nox_tiers.run.messages import Finish
from nox_tiers.run.models import PartModels
from nox_tiers.run.progress import Verbosity
from nox_tiers.run.scheduler import Scheduler
from nox_tiers.run.shared import Shared
from nox_tiers.run.supplies import Supplies
from nox_tiers.run.tasks import Steps
from nox_tiers.wording import listing

_REPORTING_SECONDS = 600.0  # A controller's plugins get this long to write their reports.


class PartRun:
    """Runs the stages of one part in order, and judges how its controller ends."""

    def __init__(
        self,
        shared: Shared,
        supplies: Supplies,
        scheduler: Scheduler,
        placement: Placement,
        part: Part,
    ) -> None:
        self._shared, self._scheduler = shared, scheduler
        self.placement, self.job, self.part = placement, placement.job, part
        self.collection = PartCollection(shared, supplies, placement, part)
        models = PartModels(shared, supplies, self.job, part, self.collection.env.values)
        self.dispatch = Dispatch(shared, self.collection, models, scheduler.queue)
        self.scoreboard = self.dispatch.scoreboard
        # These parts may take some of its tests: those on other groups, and included ones on this.
        self._on_other_groups: dict[OtherPart, PartCollection] = {}
        self._included: list[PartRun] = []
        self.has_share = False  # `share` is final. It stays empty if the part was not collected.
        self.has_all_rows = False  # It will run no further test.
        self.share = Share()
        self.has_other_conditions = False  # Its packages are not those of the run that is resumed.
        self._deselected: list[Test] = []  # These were collected, but do not run here.
        self._has_tests = self._told_finish = False
        self._timed_out: str | None = None

    def add_overlap(self, other: OtherPart, collection: PartCollection) -> None:
        self._on_other_groups[other] = collection

    def add_included(self, part: PartRun) -> None:
        self._included.append(part)

    def stop(self, reason: str, order: End | None = None, timed_out: str | None = None) -> None:
        """Start nothing more of this part. With an `order`, end its running tests too."""
        self.dispatch.stop(reason)
        self._timed_out = self._timed_out or timed_out
        self.collection.stop(order or End("interrupt"), timed_out)
        if order:
            for worker in self._scheduler.workers_of(self.dispatch):
                worker.end(order, timed_out=timed_out)

    def steps(self, router: Router) -> Steps[None]:
        collection, dispatch = self.collection, self.dispatch
        yield from self._collect(router)
        if collection.controller:
            self._shared.tasks.start(self._watch(collection.controller))
        if collection.error:
            self._could_not_collect(collection.error)
        elif dispatch.stopped:
            for hung in collection.hung_imports(self._timed_out):
                self.scoreboard.record_unrun(*hung)
        elif collection.manifest and self._shared.plan.probes is None:
            self._take_share(router, collection.manifest)
            self.has_share = True
            yield from self._run_tests(collection.manifest)
            yield from self._run_fallbacks(collection.manifest)
        self.has_share = self.has_all_rows = True
        yield from self._close()

    def _collect(self, router: Router) -> Steps[None]:
        """Wait for the manifests of this and the overlapping parts, and for included shares."""
        dispatch, others = self.dispatch, self._on_other_groups.values()
        self._scheduler.collection_began()
        self.collection.start()
        if not dispatch.stopped:
            for other in others:
                other.start()
        yield from collect_beside_workers(self._shared, self._scheduler, dispatch, router)
        yield lambda: dispatch.stopped or all(other.is_done for other in others)
        yield lambda: dispatch.stopped or all(part.has_share for part in self._included)
        self._scheduler.collection_ended()

    def _could_not_collect(self, error: Exception) -> None:
        label = self.job.label(self.part)
        if self.collection.unavailable:
            self.scoreboard.record_unrun(label, "unavailable", self.collection.unavailable)
        elif isinstance(error, MachineFault):
            self._shared.out.fault(Fault(str(error), retry=True))
            self.scoreboard.record_unrun(label, "not_run", str(error))
        else:
            self.scoreboard.record_unrun(label, "error", str(error))

    def _take_share(self, router: Router, manifest: Manifest) -> None:
        """Work out which tests of the manifest belong to this part and shard, and expect them."""
        plan, scoreboard = self._shared.plan, self.scoreboard
        # A part that could not be collected takes no test from anyone.
        manifests = {
            other: collection.manifest or Manifest()
            for other, collection in self._on_other_groups.items()
        }
        included = [(part.job, part.share.routing) for part in self._included]
        routing = router.route(self.placement, self.part, manifest, manifests.__getitem__, included)
        share = self.share = share_of(plan, self.placement, self.part, manifest, routing)
        selected = Selected(
            *scoreboard.key,
            tuple(dict.fromkeys(share.ids)),
            share.digest,
            share.elsewhere,
            gone=plan.estimates(self.job.hardware.name).gone_from(manifest, self.job.tier.name),
            imported=manifest.imported,
            outside=dict(manifest.outside),
            by_usage=share.by_usage,
            installed=manifest.installed,
            started_over=self.collection.has_started_over,
            counted_devices=self.collection.has_counted_devices,
            left_to={size: tuple(ids) for size, ids in routing.left_to.items()},
            excused=tuple(routing.excused),
        )
        scoreboard.expect(selected, manifest.maxfail)
        self._shared.out.put(Verbosity(scoreboard.key, manifest.verbosity))
        if routing.undeclared_model:
            self._shared.stop.ask("a test names a model that is not declared")
        for note in routing.notes:
            self._shared.out.note(note)
        for known in share.known_outcomes:
            scoreboard.record_unrun(*known)
        if manifest.objection and not self.placement.unavailable:
            scoreboard.fault(f"pytest failed the session as it collected: {manifest.objection}")
        for failure in self.collection.failures_not_repeated(manifest):
            scoreboard.fault(
                f"{failure.id} failed as it was imported, although it did not when it was imported "
                "again. If several processes cannot import it at once, use --serial.\n"
                f"{failure.message}"
            )
        sizes = (manifests[other] for other in manifests if other.job.suite is self.job.suite)
        empty = why_empty(self.job, self.part, plan.request, manifest, sizes)
        if empty and not self.placement.unavailable and not plan.replay:
            scoreboard.fault(empty)
        self.share = replace(share, runnable=self._carry_final_failures(share.runnable))
        if scoreboard.key in plan.carried_installed:
            self._carry_passes(manifest)

    def _carry_final_failures(self, tests: Sequence[RoutedTest]) -> Sequence[RoutedTest]:
        """When a job is run again after its machine was lost, keep the failures that it had.

        Return the other tests. Only they run, so a lost machine gives no failure a second chance.
        """
        plan, runnable = self._shared.plan, []
        if not plan.final_failures:
            return tests
        for routed in tests:
            key = plan.carried_id(routed.test.id), *self.scoreboard.key
            if key in plan.final_failures and key in plan.carried:
                self.scoreboard.write(replace(plan.carried[key], id=routed.test.id, start=None))
            else:
                runnable.append(routed)
        return runnable

    def _carry_passes(self, manifest: Manifest) -> None:
        """Under --resume, copy the rows of tests that passed before, and run only the rest."""
        plan, key = self._shared.plan, self.scoreboard.key
        if change := installed_change(plan.carried_installed[key], manifest.installed):
            self._shared.out.note(f"{self.job.key}: {NOT_CARRIED}, since {change}")
            self.has_other_conditions = True
            return
        if judge := manifest.may_fail_session:
            self._shared.out.note(
                f"{self.job.key}: {NOT_CARRIED}, since {judge} may fail the session "
                "for what its tests do together"
            )
            return
        tests = self.share.runnable
        ids = (routed.test.id for routed in tests)
        rows = {test_id: plan.carried.get((plan.carried_id(test_id), *key)) for test_id in ids}
        runnable, passes = to_run_again(tests, rows)
        self.share = replace(self.share, runnable=runnable)
        for row in passes:
            self.scoreboard.write(row)

    def _run_tests(self, manifest: Manifest) -> Steps[None]:
        dispatch, scoreboard = self.dispatch, self.scoreboard
        if self._shared.plan.request.collect_only:
            scoreboard.expect_nothing_more()
        tests = [routed for routed in self.share.runnable if routed.test.id in scoreboard.open]
        to_run = {routed.test.id for routed in tests}
        self._has_tests = bool(tests)
        self._deselected = [test for test in manifest.tests if test.id not in to_run]
        dispatch.begin(manifest, tests)
        yield from self._wait_for_rows()

    def _run_fallbacks(self, manifest: Manifest) -> Steps[None]:
        """Run the tests that an included suite has skipped, if that suite has other settings."""
        plan, dispatch, fallbacks = self._shared.plan, self.dispatch, self.share.routing.fallbacks
        if not fallbacks or plan.replay or plan.request.collect_only:
            return
        ours = settings_of(self.job, self.part)
        if all(settings_of(other.job, other.part) == ours for other in self._included):
            return
        yield lambda: dispatch.stopped or all(other.has_all_rows for other in self._included)
        included = [
            IncludedPart(other.share, other.scoreboard.rows, plan.choices.get(other.scoreboard.key))
            for other in self._included
        ]
        choice = plan.choices.get(self.scoreboard.key)
        tests: Sequence[RoutedTest] = skipped_by_included(fallbacks, included, manifest, choice)
        if dispatch.stopped or not tests:
            return
        ids = dict.fromkeys(routed.test.id for routed in tests)
        self._shared.out.note(
            f"{self.job.key} also ran what an included suite had skipped: {listing(ids, most=3)}"
        )
        self.scoreboard.expect(Selected(*self.scoreboard.key, tuple(ids)), manifest.maxfail)
        tests = self._carry_final_failures(tests)
        self.share = replace(self.share, runnable=[*self.share.runnable, *tests])
        self._has_tests = True
        self._deselected = [test for test in self._deselected if test.id not in ids]
        # The workers so far have deselected these tests, so they need new ones.
        yield lambda: not self._scheduler.workers_of(dispatch)
        dispatch.begin(manifest, tests)
        yield from self._wait_for_rows()

    def _wait_for_rows(self) -> Steps[None]:
        dispatch, scoreboard = self.dispatch, self.scoreboard
        while scoreboard.open and not dispatch.stopped:
            dispatch.queue_deferred()
            yield lambda: dispatch.stopped or self._deferred_may_run()
            # Wait for the last teardowns, unless there are deferred tests to run first.
            yield lambda: scoreboard.open or self._outcomes_are_settled()

    def _deferred_may_run(self) -> bool:
        if not self.dispatch.retries.only_deferred_are_left:
            return False
        # A worker that still has a chunk may yet report on tests that have been deferred.
        return not any(worker.slot.chunk for worker in self._scheduler.workers_of(self.dispatch))

    def _outcomes_are_settled(self) -> bool:
        workers = self._scheduler.workers_of(self.dispatch)
        return not any(worker.can_change_outcomes for worker in workers)

    def _close(self) -> Steps[None]:
        """Give every test a row, and wait for the part's processes to end."""
        dispatch, controller = self.dispatch, self.collection.controller
        workers_of = self._scheduler.workers_of
        yield self._outcomes_are_settled
        if dispatch.stopped:
            self.scoreboard.close(*dispatch.stopped)
        if controller and not controller.exited:
            self._finish(controller)
        yield lambda: not workers_of(dispatch) and (not controller or controller.exited)
        if controller and self._told_finish and self._has_tests and not controller.interrupted:
            self._judge(controller)
        self._shared.out.put(PartEnded(self.collection.run.name))

    def _finish(self, controller: ControllerProcess) -> None:
        """Tell the controller that the tests are over, so that its plugins write their reports."""
        scoreboard, self._told_finish = self.scoreboard, True
        deselected = frozenset(
            test.identity for test in self._deselected if test.id not in scoreboard.unreported
        )
        unreported = tuple(scoreboard.unreported.values())
        controller.send(Finish(scoreboard.failures, unreported, deselected, scoreboard.is_complete))
        controller.allow(_REPORTING_SECONDS)

    def _watch(self, controller: ControllerProcess) -> Steps[None]:
        """Stop the part if its controller halts the session, or ends before it is told to."""
        yield lambda: controller.halted or controller.exited
        if controller.halted:
            self.dispatch.halt(controller.halted)
        yield lambda: controller.exited
        if not self._told_finish and not controller.interrupted:
            self._fault(controller, "before all tests had run")
            self.stop("its pytest controller ended", End("kill"))

    def _judge(self, controller: ControllerProcess) -> None:
        """Fail the part if its controller died, or ended with a failure that no row shows."""
        assert controller.exited
        if controller.summary:
            self.collection.show_summary(controller.summary, controller.log)
        status = controller.pytest_status
        if status is None or controller.exited.status != 0:
            self._fault(controller, "after the last test")
        elif status and not self.scoreboard.is_red:
            self.scoreboard.fault(
                f"pytest ended with status {status} although no test failed\n"
                f"{controller.last_lines}"
            )

    def _fault(self, controller: ControllerProcess, when: str) -> None:
        assert controller.exited
        how = "did not exit in time" if controller.timed_out else describe_exit(controller.exited)
        if controller.pytest_status is not None and not self._told_finish:
            how = f"left pytest with status {controller.pytest_status}"
        self.scoreboard.fault(f"its pytest controller {how} {when}\n{controller.last_lines}")
