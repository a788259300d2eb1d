"""The coordinator's side of one pytest worker. It sends tests, times them and judges the exit.

The other side, which runs in the worker's process, is plugin/worker.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from nox_tiers.host.processes.orders import End, Exited, describe_exit
from nox_tiers.models.specs import ModelRequest
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.scheduling.state import Chunk, Slot
from nox_tiers.results.outcomes import FAILING, Outcome
from nox_tiers.results.result import Row
from nox_tiers.run import messages as m
from nox_tiers.run.commands import Convert
from nox_tiers.run.controller import ControllerProcess
from nox_tiers.run.events import Gone
from nox_tiers.run.failed_starts import FailedStart
from nox_tiers.run.feed import Feed
from nox_tiers.run.neighbours import SHORT_OF_MEMORY, fatal_errors
from nox_tiers.run.progress import Doing, Say
from nox_tiers.run.retries import Attempt
from nox_tiers.run.shared import Shared
from nox_tiers.run.tasks import Steps
from nox_tiers.run.worker import WorkerProcess

_SESSION_FINISH_SECONDS = 300.0  # Plugins get this long for their last hooks, as to save coverage.
_QUICK_FIXTURE_SECONDS = 1.0  # Session fixtures this quick are cheap to set up in a new worker.
_PYTEST_WAS_STOPPED = 2  # This is pytest's exit status after `quit` in its debugger.

Phase = Literal["starting", "idle", "between tests", "testing", "tearing down", "finishing"]


class PytestWorker(WorkerProcess):
    """Tracks how far one pytest worker has got, and answers its messages."""

    _work: m.Work  # This is the first message to the worker, and is set when it is launched.

    def __init__(self, shared: Shared, name: str, slot: Slot) -> None:
        super().__init__(shared, name, slot)
        assert slot.chunk
        self._first_chunk = slot.chunk
        self._former_controller: ControllerProcess | None = None
        self.phase: Phase = "starting"
        self._feed = Feed(slot)
        self._is_retired = self._awaits_answer = False
        self._orders_sent = 0
        self._has_asked = False  # It waits to be told which test is next.
        self._knows_chunk_ends = False
        self._promised: Chunk | None = None  # It has been told that it gets this chunk next.
        self._test_start, self._file_shown = 0.0, ""
        self._test_attempts = 0  # pytest-rerunfailures may start the running test several times.
        # This is set once the running test has got to the teardown of the session fixtures.
        self._session_end: m.SessionEnds | None = None
        self._last_test: RoutedTest | None = None
        self._test_ids: list[str] = []  # It has finished these tests.
        self._leaked_pids: tuple[int, ...] = ()
        self._start_seconds = self._session_fixture_seconds = 0.0

    @property
    def is_ready(self) -> bool:
        return self.has_lease and self.phase == "idle"

    def take_chunk(self) -> None:
        super().take_chunk()
        self._feed, self._knows_chunk_ends = Feed(self.slot), False

    def leased(self, port: int | None) -> None:
        super().leased(port)
        if not self.exited:
            self._start_with_lease()

    def _start_with_lease(self) -> None:
        dispatch = self.dispatch
        self._former_controller = dispatch.take_controller(self.claim, self._devices, self._port)
        if self._former_controller:
            self._shared.processes.convert(self._former_controller, self)
        else:
            self._shared.processes.start_in_turn(self)

    def _launch(self) -> None:
        dispatch, manifest = self.dispatch, self.dispatch.manifest
        self._work = dispatch.work_for(self.name, self._first_chunk)
        if self._former_controller:
            echo = self._echoes(manifest.uncaptured)
            self._out.put(Convert(self._former_controller.name, self.name, self._log, echo))
            self.send(replace(self._work, env=self._variables()))
        else:
            self._start_new_process(
                dispatch.collection.controller, manifest.env, manifest.uncaptured
            )
        self._enter("starting")

    def _echoes(self, uncaptured: bool) -> bool:
        """Return whether to show the worker's log as it grows. A debugger has the screen itself."""
        return uncaptured and not self._shared.plan.request.debugging

    def _start_new_process(
        self, controller: ControllerProcess | None, inherited: Mapping[str, str], uncaptured: bool
    ) -> None:
        env = {**inherited, **self._variables()}
        launch = self.dispatch.collection.launch(self.name, self._log, "worker", env, self._devices)
        name = controller.name if controller else None
        self._out.put(launch._replace(controller=name, echo=self._echoes(uncaptured)))
        self.send(self._work)
        self._show_activity("start", self._first_chunk.batch.name)

    def _enter(self, phase: Phase) -> None:
        """Move to a phase, and start its time limit."""
        self.phase = phase
        if phase == "idle" or self._shared.plan.request.debugging:
            self.allow(None)
        elif phase == "finishing":
            self.allow(_SESSION_FINISH_SECONDS)
        elif phase in ("testing", "tearing down"):
            self.allow(self.dispatch.job.tier.test_timeout)
        else:
            self.allow(self.dispatch.collection.import_limit)

    def advance(self) -> None:
        chunk = self.slot.chunk
        if self.dispatch.stopped or not (chunk or self.dispatch.scoreboard.open):
            self.retire()
        if self._is_retired or self.is_ending:
            return
        if self._awaits_answer:
            self._awaits_answer = False
            self.send(m.Proceed())
        if chunk and self.is_ready and not self.awaits_gap:
            self._show_file(chunk.batch.name)
            self._enter("between tests")
        self._send_tests()

    def _show_file(self, file: str) -> None:
        self._file_shown = file
        self._show_activity("run", file)

    @property
    def _takes_tests(self) -> bool:
        is_in_chunk = self.phase in ("between tests", "testing") and not self._knows_chunk_ends
        return is_in_chunk and not (self._is_retired or self.is_ending or self._awaits_answer)

    def _send_tests(self) -> None:
        if not self._takes_tests:
            return
        if tests := self._feed.take_next_tests(at_least_one=self._has_asked):
            following = self._feed.first_unsent()
            self._send_order(tests, following, ends_chunk=not following and self._has_last_chunk)

    @property
    def _has_last_chunk(self) -> bool:
        """Whether the worker surely gets no further chunk, whatever the policy may decide."""
        assert self.slot.chunk
        left_here = self.slot.chunk.stop - self._feed.position
        return not self.slot.kind.reusable or len(self.dispatch.scoreboard.open) <= left_here

    @property
    def wants_next_chunk(self) -> bool:
        return self._has_asked and self._takes_tests and not self._feed.first_unsent()

    def promise(self, chunk: Chunk | None) -> None:
        """Tell the worker which chunk follows its present one. None means that it will leave."""
        self._promised = chunk
        self._send_order((), chunk.batch.tests[chunk.start] if chunk else None, ends_chunk=True)

    def take_promised(self) -> Chunk | None:
        chunk, self._promised = self._promised, None
        return chunk

    def _give_back_promised(self) -> None:
        if chunk := self.take_promised():
            self.dispatch.requeue(chunk.batch.tests[chunk.start : chunk.stop])

    def _send_order(
        self, tests: Sequence[RoutedTest], following: RoutedTest | None, *, ends_chunk: bool
    ) -> None:
        tasks = tuple(self.dispatch.task_for(routed, self._devices) for routed in tests)
        next_task = following and self.dispatch.task_for(following, self._devices)
        self.send(m.RunTasks(tasks, next_task, is_sure=ends_chunk, ends_chunk=ends_chunk))
        self._orders_sent += 1
        self._has_asked, self._knows_chunk_ends = False, ends_chunk

    def retire(self) -> None:
        super().retire()
        self._give_back_promised()
        if self._is_retired or self.exited:
            return
        self._is_retired = True
        if self.phase == "starting":  # It has no test to finish, and its imports may take long.
            self.end(End("interrupt"))
            return
        scoreboard = self.dispatch.scoreboard
        unreported = tuple(scoreboard.unreported.values()) if self._former_controller else ()
        self.send(m.Finish(scoreboard.failures, unreported))
        if self.phase == "idle":
            self._enter("tearing down")

    def gone(self, event: Gone) -> None:
        self._give_back_promised()
        super().gone(event)

    def update_estimate(self, now: float) -> None:
        if self.slot.chunk:
            self.slot.keep_up(self._feed.position, now)

    def hear(self, message: object) -> None:
        match message:
            case m.Started():
                self._test_started()
            case m.Finished():
                self._test_finished(message)
            case m.Ready() if not self.is_ending and not self._is_retired:
                self._collected()
            case m.StalePreload():
                self.dispatch.collection.stop_preloading(message)
                self.end(End("interrupt"))
            case m.WhatNext(orders_seen):
                self._has_asked = orders_seen == self._orders_sent
            case m.SessionEnds():
                self._session_end = message
                self.peaks.count_last_sample()
                self._enter(self.phase)  # The session fixtures get a time limit of their own.
            case m.ChunkDone(leaks):
                self._chunk_done(leaks)
            case m.ModelWanted(request):
                self._shared.tasks.start(self._get_model(request))
            case m.Refused(reason):
                self.dispatch.stop(reason, "error")
            case m.SlowTeardown(failure):
                test = self._feed.current().test.id
                self._out.put(Say(f"{test} has failed, and is still in its teardown.\n{failure}"))
            case m.RanksEnded():
                self.end(End("interrupt"))
            case m.TornDown(error, last):
                if not error:
                    self.dispatch.scoreboard.record_teardown(self.name, self._test_ids)
                # After a timeout, the test's own row says what went wrong, and may be tried again.
                elif not self.timed_out:
                    self._teardown_failed("error", error)
                if last:
                    self.can_change_outcomes = False
                    self._enter("finishing")
            case m.PluginSummary() if self._last_test:
                self.dispatch.collection.show_summary(message, self._log)
            case _:
                super().hear(message)

    def _collected(self) -> None:
        self.is_importing = False
        self._start_seconds = self._out.now - (self.launched_at or 0.0)
        self.peaks.imports_ended()
        self.dispatch.failed_starts.worker_started(self._work, self.slot.kind.width)
        self._enter("idle")
        if self.awaits_gap:
            self._show_activity("run", "waiting for its start_gap")

    def _test_started(self) -> None:
        if self.phase != "testing":
            self._test_start, self._test_attempts = self._out.now, 0
            self.slot.begin_test(self._feed.position, self._out.now)
            # A chunk may have several files. Each gets its own span on the timeline, from which the
            # timings learn how much CPU and RAM that file uses.
            if (file := self._feed.current().test.file) != self._file_shown:
                self._show_file(file)
            self._out.put(Doing(self.name, self._feed.current().test.id, self.labels))
        self._test_attempts += 1
        self._session_end = None
        self._enter("testing")

    def _test_finished(self, finished: m.Finished) -> None:
        routed, dispatch = self._feed.current(), self.dispatch
        setup = finished.fixture_seconds + finished.session_seconds
        self._session_fixture_seconds += finished.session_seconds
        self._feed.advance(finished.seconds - setup, setup)
        self._test_ids.append(routed.test.id)
        self._enter("tearing down" if self._is_retired else "between tests")
        if finished.ran:
            self._last_test = routed
        if self.interrupted and finished.outcome in FAILING:
            return  # Our own signal may be the cause. The test stays open, and will be not_run.
        row = self._row(routed, self._test_start, finished)
        if finished.ran or finished.trouble:
            is_plain = not dispatch.part.is_distributed
            dispatch.attempt_ended(
                Attempt(routed, row, finished.trouble, finished.error, reported=is_plain)
            )
        else:
            row = dispatch.failed_starts.explain(routed, row, self.slot.kind.width)
            dispatch.scoreboard.record_attempt(row, reported=False)
        if finished.halt:
            dispatch.halt(finished.halt)
        if finished.spoils_worker or dispatch.retries.needs_new_worker(row.id):
            self.retire()
        self._awaits_answer = finished.awaits_answer
        self._send_tests()

    def _chunk_done(self, leaked_pids: tuple[int, ...]) -> None:
        self.dispatch.requeue(self.chunk_tests)
        self.slot.end_chunk()
        self._leaked_pids = leaked_pids
        if not self._is_retired:
            self._enter("idle")
        # The keeper ends leaked processes once the worker has torn down its fixtures and left.
        was_last = self._knows_chunk_ends and not self._promised
        if was_last or leaked_pids or self._would_measure_wrongly():
            self.retire()

    def _would_measure_wrongly(self) -> bool:
        """Return whether memory that earlier tests left behind would spoil the next measurement.

        If the session fixtures were slow, they probably own that memory. A new worker would only
        set them up again, so this one is kept.
        """
        return (
            self.claim.auto == "measuring"
            and self._session_fixture_seconds < max(_QUICK_FIXTURE_SECONDS, self._start_seconds)
            and self.peaks.has_left_memory(self._devices[0].memory)
        )

    def _get_model(self, request: ModelRequest) -> Steps[None]:
        """Answer a call of `models.get`. The test's time limit and the budget pause meanwhile."""
        limit, seconds_left = self.limit, self.deadline - self._out.awake
        self.allow(None)
        self._show_activity("fetch", request.id or "a model")
        reply = yield from self.dispatch.models.answer(request, len(self._devices))
        if not self.exited:
            self.send(reply)
            self._show_activity("run", self._last_file())
            self.limit, self.deadline = limit, self._out.awake + seconds_left

    def _last_file(self) -> str:
        routed = self._feed.current() if self.phase == "testing" else self._last_test
        return routed.test.file if routed else ""

    def _teardown_failed(self, outcome: Outcome, message: str) -> None:
        """Blame a failed teardown on the last test that ran, as pytest does."""
        test_id = self._last_test.test.id if self._last_test else None
        if self.interrupted:
            test_id = None  # The teardown followed a later test, which was cut short.
        self.dispatch.scoreboard.record_teardown_error(test_id, outcome, message)

    def _judge_exit(self, exited: Exited) -> None:
        scoreboard, status = self.dispatch.scoreboard, self.pytest_status
        if culprit := self._last_file():
            files = {routed.test.file for routed in self._first_chunk.batch.tests}
            has_leaked = any(process.pid in self._leaked_pids for process in exited.leftovers)
            if not has_leaked and not self.slot.chunk:
                culprit = f"an import or a session fixture of {self.dispatch.job.key}"
            elif self._former_controller and len(files) > 1:
                culprit = f"a test of {self.dispatch.job.key}"  # Its files were all one chunk.
            self._note_leftovers(culprit, exited.leftovers)
        if self.phase != "finishing" or status is None or exited.status != 0 or self.timed_out:
            self._judge_death(exited)
        elif status and not scoreboard.is_red:
            scoreboard.fault(
                f"pytest in worker {self.name} ended with status {status}:\n{self.output}"
            )

    def _judge_death(self, exited: Exited) -> None:
        """Record a crash or a timeout against whatever the worker was doing."""
        left_early = self.pytest_status is not None and exited.status == 0
        how = "left pytest early" if left_early else describe_exit(exited)
        outcome: Outcome = "crashed"
        if self.timed_out:
            outcome, how = "timed_out", f"timed out at {self.timed_out}"
        cause = f"{'Timeout' if self.timed_out else 'Crashed'}: its worker, {self.name}, {how}"
        in_teardown = f"{cause}, in the teardown of session fixtures.\n{self.output}"
        if self.phase == "testing" and self._session_end:
            # There is no rerun, as a new worker would lack what earlier tests did to the fixtures.
            row = self._row_of_death(outcome, f"{in_teardown}\n\n{self._session_end.failure}")
            self.dispatch.scoreboard.record_attempt(row, reported=False)
        elif self.phase == "testing":
            self._died_in_test(outcome, cause)
        elif self.phase == "tearing down":
            self._teardown_failed(outcome, in_teardown)
        elif self._last_test or self.phase == "finishing" or not self.slot.chunk:
            when = "once its tests were over" if self.phase == "finishing" else "between tests"
            after = f"; its last test was {self._last_test.test.id}" if self._last_test else ""
            message = f"worker {self.name} {how} {when}{after}\n{self.output}"
            self.dispatch.scoreboard.fault(message.strip())
        elif self._shared.plan.request.debugging and self.pytest_status == _PYTEST_WAS_STOPPED:
            self.dispatch.halt("Quitting debugger")  # It had opened for an import.
        elif not self.dispatch.stopped:  # In a part that has stopped, its tests will be not_run.
            self._died_before_tests(outcome, cause)

    def _row_of_death(self, outcome: Outcome, message: str) -> Row:
        seconds = self._out.now - self._test_start
        finished = m.Finished(outcome, message.strip(), self._test_attempts, seconds)
        return self._row(self._feed.current(), self._test_start, finished)

    def _died_in_test(self, outcome: Outcome, cause: str) -> None:
        routed, row = self._feed.current(), self._row_of_death(outcome, f"{cause}.\n{self.output}")
        trouble: m.Trouble | None = None
        if SHORT_OF_MEMORY.search(fatal_errors(self.output)):
            trouble = "out_of_memory"
        error = f"{cause} ({outcome})"
        self.dispatch.attempt_ended(Attempt(routed, row, trouble, error, reported=False))

    def _died_before_tests(self, outcome: Outcome, cause: str) -> None:
        when = f"as it imported {self.file}" if self.file else "before any test"
        death = FailedStart(
            self._work,
            self.slot.kind.width,
            self.file or None,
            self.chunk_tests,
            outcome,
            f"{cause}, {when}.",
            self.output,
            had_neighbours=self._shared.processes.had_company(self),
        )
        self.dispatch.start_failed(death)
