"""The nox process's side of one pytest worker: feeding it, timing it, and judging how it ends."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from nox_tiers.devices.ledger import Held
from nox_tiers.planning.routing import Admitted
from nox_tiers.planning.state import Seat
from nox_tiers.processes.launcher import Child, describe_exit
from nox_tiers.processes.orders import End, Exited, Spawn
from nox_tiers.records import messages as m
from nox_tiers.records.model import ModelRequest
from nox_tiers.records.outcomes import FAILING, Outcome
from nox_tiers.records.units import show_duration
from nox_tiers.runner.collector import deadline_in, import_limit, turn_to_start
from nox_tiers.runner.occupant import Occupant
from nox_tiers.runner.processes import EXIT_SECONDS

if TYPE_CHECKING:
    from nox_tiers.runner.dispatch import Dispatch

_AHEAD_SECONDS = 0.1  # of tests sent ahead; the rest can still go to another worker
_SESSION_FINISH_SECONDS = 300.0  # for plugins' last hooks, such as saving coverage

Phase = Literal["starting", "importing", "testing", "idle", "tearing down", "finishing", "exiting"]


class PytestWorker(Occupant):
    def __init__(self, part: Dispatch, seat: Seat, lease: Held) -> None:
        super().__init__(part, seat, lease)
        self.is_starting = True
        self._phase: Phase = "starting"
        self._deadline: float | None = None
        # The chunk's first test that has no end, and its first that is unsent.
        self._position = self._sent = seat.chunk.start if seat.chunk else 0
        self._told_last = self._told_finish = self._progressed = self._gone = False
        self._reached_a_file = False
        self._own_seconds = 0.0  # of this chunk's tests so far
        self._test_start, self._tries = 0.0, 0
        self._last: Admitted | None = None
        self._strays: tuple[int, ...] = ()
        self._status: int | None = None

    async def work(self) -> None:
        async with turn_to_start(self.context):
            if self.seat.leaving:
                self.part.requeue(self._unfinished())
                return
            child = self._spawn()
            while self._phase == "starting" and await self._next(child):
                pass
        self.is_starting = False
        self.context.scheduler.wake()
        while await self._next(child):
            pass

    def _spawn(self) -> Child:
        part, context, seat = self.part, self.context, self.seat
        batch = seat.chunk.batch if seat.chunk else seat.ahead_of
        assert batch
        self.doing("start", batch.name)
        pipes: list[int] = []
        if part.controller:
            (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
            part.controller.send(m.Attach(self.name), [ours_in, ours_out])
            pipes = [theirs_in, theirs_out]
        spawn = Spawn(
            part.process_env | self.variables(part.claim_of(self.seat.lane)),
            str(context.project.root / part.part.cwd),
            "nox_tiers.plugin.worker:main",
            terminal=context.request.debugging,
        )
        assert part.template
        lease = self.lease.descriptor
        self.child = context.processes.spawn(
            part.template, spawn, self.log, lease=lease, files=pipes
        )
        if self.late_lease:
            self.child.hold(self.late_lease.descriptor)
        files = tuple(dict.fromkeys(each.test.file for each in self._unfinished() or batch.tests))
        self.child.send(m.Work(part.run, self.name, files, alone=part.controller is None))
        self._enter("starting")
        return self.child

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._deadline = deadline_in(self._limit())

    def _limit(self) -> float | None:
        job = self.part.job
        if self._phase == "exiting":
            return EXIT_SECONDS
        if self.context.request.debugging or self._phase == "idle":
            return None
        if self._phase == "finishing":
            return _SESSION_FINISH_SECONDS
        return (
            import_limit(job) if self._phase in ("starting", "importing") else job.tier.test_timeout
        )

    async def _next(self, child: Child) -> bool:
        """Deal with one message. False once the worker is gone."""
        if self._gone:
            return False
        match await child.receive(self._deadline):
            case m.Started(log_size):
                child.mark_output(log_size)
                self._started()
            case m.Finished() as finished:
                self._finished(child, finished)
            case m.ChunkDone(strays):
                self._chunk_done(strays)
            case m.Ready(unobtrusive):
                self.part.unobtrusive &= unobtrusive
                self._await_turn()
            case m.Collecting():
                self._reached_a_file = True
                self._enter(self._phase)
            case m.ModelWanted(request):
                self.context.processes.task(self._get_model(child, request))
            case m.Refused(message):
                self.part.refuse(message)
            case m.TornDown(error):
                self._enter("finishing")
                if error:
                    self.tally.blame(self._last and self._last.test.id, "error", error)
            case m.Summary() as summary if self.part.controller is None:
                self.part.show_summary(self.log, summary)
            case m.Done(status):
                self._status = status
                self._deadline = deadline_in(EXIT_SECONDS)
                self._phase = "exiting" if self._phase == "finishing" else self._phase
            case Exited() as exited:
                self._exited(child, exited)
                return False
            case None:
                limit, self._deadline = show_duration(self._limit() or EXIT_SECONDS), None
                self.end(End("dump_stacks"), timed_out=f"its limit of {limit}")
        return True

    def take_chunk(self) -> None:
        assert self.seat.chunk
        self._position = self._sent = self.seat.chunk.start
        self._told_last = self._progressed = False
        self._own_seconds = 0.0
        if self._phase != "starting":
            asyncio.get_running_loop().call_soon(self._await_turn)  # it may be cut first

    def _await_turn(self) -> None:
        if self._told_finish:
            self._enter("tearing down")
        elif self.is_spare:
            self._enter("idle")
            self.doing(None)
        elif delay := self.start_delay():
            self._enter("idle")
            self.doing("run", "waiting for its start_gap")
            asyncio.get_running_loop().call_later(delay, self._begin_chunk)
        else:
            self._begin_chunk()

    def _begin_chunk(self) -> None:
        if self.seat.chunk and not self._told_finish and not self._gone:
            self.doing("run", self.seat.chunk.batch.name)
            self._enter("importing")
            self._feed()

    def chunk_was_cut(self) -> None:
        if self.seat.chunk and self._sent > self.seat.chunk.start:
            self._feed()

    def _feed(self) -> None:
        if not self.child or not (chunk := self.seat.chunk) or self._told_last or self._told_finish:
            return
        elapsed, until = chunk.batch.elapsed, chunk.stop
        if chunk.batch.cuts:
            until = max(self._sent, min(self._position + 2, chunk.stop))
            while until < chunk.stop and elapsed[until] - elapsed[self._position] < _AHEAD_SECONDS:
                until += 1
            if until < chunk.stop and until - self._sent < (self._sent - self._position) / 2:
                return  # it has plenty; fewer, larger messages
        tasks = [
            self.part.task(test, self.devices, was_spare=self.seat.ahead_of is not None)
            for test in chunk.batch.tests[self._sent : until]
        ]
        self._sent = self.seat.committed = until
        self._told_last = until == chunk.stop
        self.child.send(m.RunTasks(tuple(tasks), self._told_last))

    def _unfinished(self) -> Sequence[Admitted]:
        chunk = self.seat.chunk
        return chunk.batch.tests[self._position : chunk.stop] if chunk else ()

    def _current(self) -> Admitted:
        assert self.seat.chunk
        return self.seat.chunk.batch.tests[self._position]

    def update_estimate(self, now: float) -> None:
        if self.seat.chunk:
            self.seat.keep_up(self._position, now)

    def _started(self) -> None:
        if self._phase != "testing":
            self._test_start, self._tries = self.context.recorder.now(), 0
            self.seat.begin_test(self._position, asyncio.get_running_loop().time())
            self.show(self._current().test.id)
        self._tries += 1
        self._enter("testing")

    def _finished(self, child: Child, finished: m.Finished) -> None:
        if finished.differs and self.seat.ahead_of:
            self._enter("importing")
            self._no_more_spares("collected other tests")
            self.retire()
            return
        test = self._last = self._current()
        self._position += 1
        self._progressed = True
        self._own_seconds += finished.seconds - finished.fixture_seconds - finished.session_seconds
        self.seat.learn_pace(self._position, self._own_seconds)
        self._enter("tearing down" if self._told_finish else "importing")
        if self.interrupted and finished.outcome in FAILING:
            return  # our own signal may be why
        row = self.row(
            test,
            finished.outcome,
            finished.message,
            self._test_start,
            attempts=finished.attempts,
            asked_for=finished.asked_for,
            seconds=round(finished.seconds, 4),
            fixture_seconds=round(finished.fixture_seconds, 4),
            session_seconds=round(finished.session_seconds, 4),
        )
        if self.part.wants_another_try(test, row, finished.trouble):
            self._position -= 1
        if finished.halt:
            self.part.stop(f"pytest stopped: {finished.halt}")
        if finished.trouble:
            self.retire()
        elif finished.outcome in FAILING and not self._told_finish:
            child.send(m.Proceed())
        self._feed()

    def _no_more_spares(self, what: str) -> None:
        """Its imports may have met the test that had its devices, so a plain worker decides."""
        self.part.unobtrusive = False
        self.context.recorder.note(
            f"{self.part.job.key}: {self.name} started before its devices were free, and {what}; "
            "later workers waited for theirs"
        )

    def _chunk_done(self, strays: tuple[int, ...]) -> None:
        self._strays = strays
        if strays:  # it tears down in order, and only then does its keeper end what is left
            self.retire()
        elif not self._told_finish:
            self._enter("idle")
        self.context.scheduler.chunk_done(self.seat)

    def retire(self) -> None:
        self.seat.leaving = True
        if self.child and not self._told_finish:
            self._told_finish = True
            self.child.send(m.Finish(self.tally.failures))
            if self._phase == "idle":
                self._enter("tearing down")

    async def _get_model(self, child: Child, request: ModelRequest) -> None:
        """The test's clock, and the budget's, stop meanwhile."""
        now = asyncio.get_running_loop().time()
        left, self._deadline = self._deadline and self._deadline - now, None
        child.post(m.Proceed())  # so that the wait for a message takes the new deadline
        test = self._current() if self._phase == "testing" else None
        self.doing("fetch", request.id or "a model")
        child.send(await self.part.models.answer(request, len(self.devices)))
        if not child.exited:
            self.doing("run", test.test.file if test else "")
            self._deadline = deadline_in(left)
            child.post(m.Proceed())

    def _exited(self, child: Child, exited: Exited) -> None:
        self.seat.leaving = self._gone = True
        self.report_stuck(exited)
        if self.interrupted:
            return
        self._report_leaks(exited)
        clean = exited.status == 0 and not self.timed_out
        if self._phase == "exiting" and clean:
            if self._status and not self.tally.failures:
                self.tally.fault(
                    f"pytest in {self.name} ended with {self._status}:\n{child.last_output()}"
                )
        else:
            self._judge_death(child, exited)
        self.part.requeue(self._unfinished())
        self.seat.chunk = None

    def _report_leaks(self, exited: Exited) -> None:
        if self._phase == "testing":
            self.report_leftovers(self._current().test.file, exited.leftovers)
        elif self._last:
            sure = any(each.pid in self._strays for each in exited.leftovers) or self.seat.chunk
            culprit = self._last.test.file if sure else f"a session fixture of {self.part.job.key}"
            self.report_leftovers(culprit, exited.leftovers)

    def _judge_death(self, child: Child, exited: Exited) -> None:
        outcome: Outcome = "timed_out" if self.timed_out else "crashed"
        if self.timed_out:
            how = f"timed out at {self.timed_out}"
        elif self._status is not None and exited.status == 0:
            how = "left pytest early"
        else:
            how = describe_exit(exited)
        cause = f"{'Timeout' if self.timed_out else 'Crashed'}: its worker, {self.name}, {how}"
        output = child.last_output()
        if self._phase == "testing":
            test = self._current()
            row = self.row(
                test, outcome, f"{cause}.\n{output}".strip(), self._test_start, attempts=self._tries
            )
            if not self.part.stopped and self.tally.may_rerun(
                test.test, row, f"{cause} ({outcome})"
            ):
                self.tally.try_again(row)
            else:
                self.tally.record(row)
        elif self.seat.ahead_of and not self._last:
            if not self.part.stopped:
                self._no_more_spares(how)
        elif self._phase == "tearing down":
            message = f"{cause}, in the teardown of session fixtures.\n{output}".strip()
            self.tally.blame(self._last and self._last.test.id, outcome, message)
        elif self._phase in ("starting", "importing") and not self._progressed:
            if not self.part.stopped:
                self.part.could_not_begin(
                    self._reached_a_file,
                    self._unfinished(),
                    outcome,
                    f"{cause}, before any test.\n{output}",
                )
        else:
            when = "as it exited" if self._phase in ("finishing", "exiting") else "between tests"
            after = f", after {self._last.test.id}" if self._last else ""
            self.tally.fault(f"worker {self.name} {how} {when}{after}\n{output}".strip())
