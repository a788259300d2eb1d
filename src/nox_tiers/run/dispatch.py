"""Puts one part's tests into the scheduler's queues, and writes the orders for its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from nox_tiers.host.machine import Device
from nox_tiers.plan.all_devices import seen_at_collection
from nox_tiers.plan.learned_demands import Setting, setting_here
from nox_tiers.plan.manifest import Manifest
from nox_tiers.plan.routing import Claim, RoutedTest
from nox_tiers.plan.scheduling import batches
from nox_tiers.plan.scheduling.one_worker import has_room_for_two, one_worker_will_do
from nox_tiers.plan.scheduling.state import Batch, Chunk, WorkerKind
from nox_tiers.results.outcomes import FAILING, Outcome
from nox_tiers.run import variables
from nox_tiers.run.briefing import Briefing
from nox_tiers.run.collection import PartCollection
from nox_tiers.run.controller import ControllerProcess
from nox_tiers.run.failed_starts import FailedStart, FailedStarts
from nox_tiers.run.messages import Task, Work
from nox_tiers.run.models import PartModels
from nox_tiers.run.retries import Attempt, Retries
from nox_tiers.run.scoreboard import Scoreboard
from nox_tiers.run.shared import Shared
from nox_tiers.run.tasks import Steps

_MOST_LOST_CHUNKS = 3  # A part stops once no worker could start for this many chunks in a row.


class Dispatch:
    """The side of a part that the scheduler and its workers see. It knows when the part stops."""

    # `begin` sets these, once the part's tests are known. Only early workers exist before that.
    retries: Retries
    failed_starts: FailedStarts
    _briefing: Briefing

    def __init__(
        self,
        shared: Shared,
        collection: PartCollection,
        models: PartModels,
        queue: Callable[[Sequence[Batch], bool], None],
    ) -> None:
        """`queue` adds batches to the scheduler: at the front, if its second argument is true."""
        self._shared, self._queue_batches = shared, queue
        self.collection, self.models = collection, models
        self.placement, self.job, self.part = collection.placement, collection.job, collection.part
        self.scoreboard = Scoreboard(shared, self.job, self.part)
        self.manifest = Manifest()
        self.has_begun = self.has_queued = False
        self._early_deaths: list[FailedStart] = []
        # Once the part is stopped, the tests that are left get this outcome and message.
        self.stopped: tuple[Outcome, str] | None = None
        self._one_claim: Claim | None = None  # This is set if one process runs all the tests.
        self._kinds: dict[Claim, WorkerKind] = {}
        self._lost_chunks = 0
        # This is True if the controller is to become the only worker, and run all tests as one
        # batch. If that later proves impossible, ordinary workers run them, one at a time.
        self._for_controller = False

    @property
    def _is_serial(self) -> bool:
        return self._shared.plan.request.serial or self.manifest.one_process or self._for_controller

    def placeholders_for(self, guessed: Sequence[RoutedTest]) -> list[Batch]:
        """Return batches with no tests, which stand for those that are worth an early worker.

        No worker starts early if the controller is likely to run the tests itself. Nor does one for
        tests that could never have a second worker beside them, since their imports have no reason
        to expect other imports at the same time.
        """
        plan, made = self._shared.plan, self._batches_of(guessed)
        machine, all_devices = plan.machine, seen_at_collection(self.placement)
        get_fewer = any(routed.claim.devices < all_devices for routed in guessed)
        counts = plan.estimates(self.job.hardware.name).counts_devices(self.job.suite.name)
        if one_worker_will_do(made, machine) and not (counts and get_fewer):
            return []
        made = [batch for batch in made if has_room_for_two(batch.kind, machine)]
        return [replace(batch, tests=(), cuts=()) for batch in made]

    def begin(self, manifest: Manifest, tests: Sequence[RoutedTest]) -> None:
        """Queue the part's tests. Those that need models are queued when their models are ready."""
        self.manifest, self.has_begun = manifest, True
        groups: Iterable[Sequence[RoutedTest]] = batches.gather(tests).values()
        if self._shared.plan.replay:
            groups = batches.by_claim(tests).values()
        elif tests and self._is_serial:
            self._one_claim = batches.one_claim_for([routed.claim for routed in tests])
            groups = [tests]
        elif self.job.suite.parallel == 1:  # No file may overtake one that waits for its model.
            groups = [tests]

        out, scoreboard, placement = self._shared.out, self.scoreboard, self.placement
        self._briefing = Briefing(manifest, tests)
        self.retries = Retries(
            out, scoreboard, placement, tests, in_one_process=self._one_claim is not None
        )
        self.failed_starts = FailedStarts(out, scoreboard, self.retries, placement, tests)
        for death in self._early_deaths:
            self.failed_starts.early_worker_died(death)

        by_models: dict[frozenset[str], list[RoutedTest]] = {}
        for group in groups:
            needed = frozenset().union(*map(self.models.needed_by, group))
            by_models.setdefault(needed, []).extend(group)
        if len(by_models) == 1 and self._controller_should_run(tests):
            self._for_controller = True
            self._kinds.clear()  # The cached kinds of worker were made to run side by side.
            by_models = {next(iter(by_models)): list(tests)}  # They keep pytest's order.
        self._queue(by_models.pop(frozenset(), []))
        for models, waiting in by_models.items():
            self._shared.tasks.start(self._queue_when_fetched(models, waiting))

    def _controller_should_run(self, tests: Sequence[RoutedTest]) -> bool:
        """Return whether one worker will do for the tests, and the controller could be that one."""
        controller, plan = self.collection.controller, self._shared.plan
        if not controller or len({routed.claim for routed in tests}) != 1:
            return False
        # The controller stays a controller, so that its log shows a failed import in full.
        if self.manifest.failed_imports:
            return False
        if plan.replay and not plan.replay.ran_in_controller:
            return False
        claim, kind = tests[0].claim, self._kind_for(tests[0].claim)
        likely_devices = [plan.machine.devices[index] for index in kind.pool[: kind.width]]
        if not self._can_convert(controller, claim, likely_devices, port=0):
            return False
        made = self._batches_of(tests)
        # Memory that one file leaves behind would be measured as the next file's, so measuring
        # several files may need a new worker for each.
        if claim.auto == "measuring" and len(made) > 1:
            return False
        return one_worker_will_do(made, plan.machine)

    def _can_convert(
        self,
        controller: ControllerProcess,
        claim: Claim,
        devices: Sequence[Device],
        port: int | None,
    ) -> bool:
        # Hooks in a controller that has become a worker see only the tests of that process. If a
        # retry needs a second process, they miss the remaining tests. If a test skips with fewer
        # devices and runs again, they see a skip that does not count. So they are sure to see the
        # whole session only if it has one test, which will not be repeated for a skip.
        tests = self.manifest.tests
        may_skip = claim.auto == "learned" or claim.devices < seen_at_collection(self.placement)
        is_whole = len(tests) == 1 and (tests[0].demand is not None or not may_skip)
        wanted = self.variables_for(claim, devices, port)
        return controller.can_become_worker(wanted, is_whole_session=is_whole)

    def take_controller(
        self, claim: Claim, devices: Sequence[Device], port: int | None
    ) -> ControllerProcess | None:
        """Return the controller if it is to become the worker that has just got this lease."""
        if not (controller := self.collection.controller):
            return None
        if self._for_controller and self._can_convert(controller, claim, devices, port):
            return self.collection.give_up_controller()
        controller.stay_controller()
        return None

    def variables_for(
        self, claim: Claim, devices: Sequence[Device], port: int | None
    ) -> dict[str, str]:
        """Return the environment variables that tell a worker about its share of the host."""
        machine, given = self._shared.plan.machine, self.collection.env
        # A learned claim only decides who shares a card, so a test must not be able to see it.
        claim = Claim(len(devices)) if claim.counted else claim
        alone = bool(self.job.suite.exclusive)
        return {
            **variables.of_threads(machine, devices, claim, given, alone=alone),
            **variables.of_port(port, given, self.collection.installed.torch),
            **variables.of_job(self.job),
            **variables.of_claim(claim, devices),
            **variables.seeing(machine, devices),
        }

    def _queue_when_fetched(
        self, models: Iterable[str], tests: Sequence[RoutedTest]
    ) -> Steps[None]:
        if self.stopped:
            return
        failures = yield from self.models.fetch(models)
        if self.stopped:
            return
        for routed in tests:
            missing = [model for model in self.models.needed_by(routed) if model in failures]
            if missing:
                failure = failures[missing[0]]
                outcome: Outcome = "not_run" if failure.retry else "error"
                self.scoreboard.record_unrun(routed.test.id, outcome, failure.problem)
        self._queue([routed for routed in tests if routed.test.id in self.scoreboard.open])

    def queue_deferred(self) -> None:
        self._queue(self.retries.take_deferred())

    def requeue(self, chunk: Sequence[RoutedTest]) -> None:
        """Put whatever a worker did not finish of its chunk back at the front of the queue."""
        if chunk:
            self._queue(self.retries.take_back(chunk), first=True)

    def _queue(self, tests: Sequence[RoutedTest], *, first: bool = False) -> None:
        if not tests or self.stopped:
            return
        made, self.has_queued = self._batches_of(tests), True
        self._queue_batches(made[::-1] if first else made, first)

    def _batches_of(self, tests: Sequence[RoutedTest]) -> list[Batch]:
        estimates = self._shared.plan.estimates(self.job.hardware.name)
        if self._shared.plan.replay or self._for_controller:
            return [
                batches.make_batch(self._kind_for(claim), group, estimates, splittable=False)
                for claim, group in batches.by_claim(tests).items()
            ]
        suite, serial = self.job.suite, self._is_serial
        return batches.make_batches(tests, suite, estimates, self._kind_for, serial=serial)

    def _kind_for(self, claim: Claim) -> WorkerKind:
        if self._one_claim and claim.devices <= self._one_claim.devices:
            claim = self._one_claim
        if claim not in self._kinds:
            plan = self._shared.plan
            self._kinds[claim] = batches.kind_for(
                self,
                claim,
                self.placement,
                plan.machine,
                None if self.part.command else plan.estimates(self.job.hardware.name),
                serial=self._is_serial,
                collecting_seconds=self.manifest.start_seconds,
            )
        return self._kinds[claim]

    def claim_of(self, kind: WorkerKind) -> Claim:
        return next(claim for claim, known in self._kinds.items() if known is kind)

    @cached_property
    def setting(self) -> Setting:
        """The devices and conditions under which `devices="auto"` measures this part's tests."""
        return setting_here(self._shared.plan.project, self.placement, self.part)

    def has_fewer_devices(self, kind: WorkerKind) -> bool:
        """Return whether such a worker sees fewer devices than the controller. Ranks never do."""
        seen = kind.width // self.placement.nodes_here(self.part.nodes)
        return not self.part.ranks and seen < seen_at_collection(self.placement)

    def work_for(self, worker: str, chunk: Chunk) -> Work:
        """Return the first message to a worker that is started for this chunk."""
        batch, kind = chunk.batch, chunk.batch.kind
        only_files = None
        if not kind.reusable:
            only_files = frozenset(routed.test.file for routed in batch.tests)
        work = Work(
            self.collection.run,
            worker,
            alone=self.collection.controller is None,
            only_files=only_files,
            crashed=self.failed_starts.files_to_skip(kind.width),
            fewer_devices=self.has_fewer_devices(kind),
            auto=self.claim_of(kind).auto,
            seed=self._seed_for(batch.tests[chunk.start].test.id) if batch.tests else "",
        )
        suspects = self.retries.with_other_parameters
        return self._briefing.fill_in(work, self.scoreboard.open, suspects)

    def _seed_for(self, first_test: str) -> str:
        """Return a worker's random seed. Under --reproduce, it is that of the original worker."""
        replay, run = self._shared.plan.replay, self._shared.settings.run_id
        if replay:
            first_rows = (rows[0] for rows in replay.of(self.scoreboard.key))
            run = next((row.run for row in first_rows if row.id == first_test), run)
        return f"{run} {first_test} {self.scoreboard.failed_attempts(first_test)}"

    def task_for(self, routed: RoutedTest, devices: Sequence[Device]) -> Task:
        """Return the order to run one test, for a worker that has these devices."""
        test = routed.test
        failed = self.scoreboard.failed_attempts(test.id)
        reruns_left = max(0, test.reruns.times - failed) if failed else None
        if self.part.is_distributed:  # No rank may try again by itself, so nox reruns them all.
            reruns_left = 0
        return Task(
            test.identity,
            test.file,
            test.test_group,
            self.models.of_marks(routed),
            reruns_left=reruns_left,
            env=tuple(variables.of_claim(routed.claim, devices).items()) if self._one_claim else (),
            is_reported=test.id in self.scoreboard.rows,
            is_quarantined=self.scoreboard.is_quarantined(test.id),
        )

    def attempt_ended(self, attempt: Attempt) -> None:
        """Record an attempt that has ended, or arrange for another.

        A test that failed because the model hub could not deliver its model is `not_run`.
        """
        row, self._lost_chunks = attempt.row, 0
        if row.outcome in FAILING and self.models.explains(row.message):
            self.scoreboard.record_attempt(replace(row, outcome="not_run"))
        else:
            self.retries.follow(attempt, is_stopped=self.stopped is not None)

    def start_failed(self, death: FailedStart) -> None:
        """Take the news that a worker died before any test, and stop if none can start."""
        if not self.has_begun:
            self._early_deaths.append(death)
        elif not death.chunk:
            self.failed_starts.early_worker_died(death)
        elif self.failed_starts.worker_died(death):
            self._lost_chunks += 1
        if self._lost_chunks >= _MOST_LOST_CHUNKS:
            self.stop("its workers cannot start")

    def forget_early_deaths(self) -> None:
        self._early_deaths.clear()

    def halt(self, reason: str) -> None:
        """Stop and fail the part because a plugin has stopped a session, as pytest would."""
        if not self.scoreboard.is_red:
            self.scoreboard.fault(f"pytest stopped: {reason}")
        self.stop(f"pytest stopped: {reason}")
        if self._shared.plan.request.debugging:  # To quit the debugger is to end the whole run.
            self._shared.stop.ask(f"pytest stopped: {reason}")

    def stop(self, reason: str, outcome: Outcome = "not_run") -> None:
        """Let running tests end, and start no more."""
        self.stopped = self.stopped or (outcome, reason)
