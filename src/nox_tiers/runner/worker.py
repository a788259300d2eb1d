"""The nox process's side of one pytest worker: starting it, feeding it and timing it."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING

from nox_tiers.devices.ledger import Held
from nox_tiers.planning.routing import Admitted
from nox_tiers.planning.state import Seat
from nox_tiers.processes.launcher import Child
from nox_tiers.processes.orders import End, Exited, Spawn
from nox_tiers.records import messages as m
from nox_tiers.records.model import ModelRequest
from nox_tiers.records.outcomes import FAILING
from nox_tiers.records.units import show_duration
from nox_tiers.runner.collector import deadline_in, import_limit
from nox_tiers.runner.feed import Feed
from nox_tiers.runner.occupant import Occupant
from nox_tiers.runner.processes import exit_limit
from nox_tiers.runner.start_turns import turn_to_start
from nox_tiers.runner.worker_exit import Phase, Trail, judge_exit

if TYPE_CHECKING:
    from nox_tiers.runner.dispatch import Dispatch

_SESSION_FINISH_SECONDS = 300.0  # for plugins' last hooks, such as saving coverage


class PytestWorker(Occupant):
    def __init__(self, part: Dispatch, seat: Seat, lease: Held) -> None:
        super().__init__(part, seat, lease)
        self.starting_since = asyncio.get_running_loop().time()
        self._trail = Trail(Feed(seat))
        self._deadline: float | None = None
        self._told_finish = self._gone = False
        self._exit_limit = exit_limit(0)
        self._doubted: list[Admitted] = []  # excused by a mark only here; for a plain worker

    async def work(self) -> None:
        async with turn_to_start(self.context):
            if self.seat.leaving:
                self.part.requeue(self._trail.feed.unfinished())
                return
            began, child = self.context.recorder.now(), self._spawn()
            while self._trail.phase == "starting" and await self._next(child):
                pass
        self.starting_since = None
        self.context.scheduler.has_started(self.context.recorder.now() - began)
        while await self._next(child):
            pass

    def _spawn(self) -> Child:
        part, context, seat = self.part, self.context, self.seat
        batch = seat.chunk.batch if seat.chunk else seat.ahead_of
        assert batch
        self.doing("spare" if self.is_spare else "start", batch.name)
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
        files = tuple(
            dict.fromkeys(each.test.file for each in self._trail.feed.unfinished() or batch.tests)
        )
        self.child.send(m.Work(part.run, self.name, files, part.controller is None, self.is_spare))
        self._enter("starting")
        return self.child

    def _enter(self, phase: Phase) -> None:
        self._trail.phase = phase
        self._deadline = deadline_in(self._limit())

    def _limit(self) -> float | None:
        job = self.part.job
        if self._trail.phase == "exiting":
            return self._exit_limit
        if self.context.request.debugging or self._trail.phase == "idle":
            return None
        if self._trail.phase == "finishing":
            return _SESSION_FINISH_SECONDS
        return (
            import_limit(job)
            if self._trail.phase in ("starting", "importing")
            else job.tier.test_timeout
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
                self._trail.reached_a_file = True
                self._enter(self._trail.phase)
            case m.ModelWanted(request):
                self.context.processes.task(self._get_model(child, request))
            case m.Refused(message):
                self.part.refuse(message)
            case m.TornDown(error):
                self._enter("finishing")
                if error:
                    self.tally.blame(self._trail.last and self._trail.last.test.id, "error", error)
            case m.Summary() as summary if self.part.controller is None:
                self.part.show_summary(self.log, summary)
            case m.Done(status, tests):
                self._trail.status, self._exit_limit = status, exit_limit(tests)
                self._deadline = deadline_in(self._exit_limit)
                if self._trail.phase == "finishing":
                    self._trail.phase = "exiting"
            case Exited() as exited:
                self._exited(child, exited)
                return False
            case None:
                limit, self._deadline = show_duration(self._limit() or self._exit_limit), None
                self.end(End("dump_stacks"), timed_out=f"its limit of {limit}")
        return True

    def take_chunk(self) -> None:
        assert self.seat.chunk
        self._trail.feed = Feed(self.seat)
        self.queue_for_gap()
        if self._trail.phase != "starting":
            asyncio.get_running_loop().call_soon(self._await_turn)  # it may be cut first
        elif self.child:
            self.doing("start", self.seat.chunk.batch.name)

    def _await_turn(self) -> None:
        if self._told_finish:
            self._enter("tearing down")
        elif self.is_spare:
            self._enter("idle")
            self.doing(None)
        elif self.seat.lane.start_gap:
            self._enter("idle")
            self.doing("run", "waiting for its start_gap")
            self.context.processes.task(self._begin_after_gap())
        else:
            self._begin_chunk()

    async def _begin_after_gap(self) -> None:
        await self.await_gap()
        self._begin_chunk()

    def _begin_chunk(self) -> None:
        if self.seat.chunk and not self._told_finish and not self._gone:
            self.doing("run", self.seat.chunk.batch.name)
            self._enter("importing")
            self._send_tests()

    def chunk_was_cut(self) -> None:
        if self._trail.feed.has_begun:
            self._send_tests()

    def _send_tests(self) -> None:
        feed = self._trail.feed
        if self.child and not self._told_finish and (tests := feed.to_send()) is not None:
            tasks = tuple(self.part.task(test, self.devices) for test in tests)
            self.child.send(m.RunTasks(tasks, feed.sent_last))

    def update_estimate(self, now: float) -> None:
        if self.seat.chunk:
            self.seat.keep_up(self._trail.feed.position, now)

    def _started(self) -> None:
        if self._trail.phase != "testing":
            self._trail.test_start, self._trail.tries = self.context.recorder.now(), 0
            self.seat.begin_test(self._trail.feed.position, asyncio.get_running_loop().time())
            self.show(self._trail.feed.current().test.id)
        self._trail.tries += 1
        self._enter("testing")

    def _finished(self, child: Child, finished: m.Finished) -> None:
        feed = self._trail.feed
        if finished.missing and self.began_as_spare and not feed.progressed:
            self._enter("importing")
            self.part.no_more_spares(f"{self.name} collected other tests")
            self.retire()
            return
        test = self._trail.last = feed.current()
        feed.advance(finished.seconds - finished.fixture_seconds - finished.session_seconds)
        self._enter("tearing down" if self._told_finish else "importing")
        if self.interrupted and finished.outcome in FAILING:
            return  # our own signal may be why
        row = self.row(
            test,
            finished.outcome,
            finished.message,
            self._trail.test_start,
            attempts=finished.attempts,
            asked_for=finished.asked_for,
            seconds=round(finished.seconds, 4),
            fixture_seconds=round(finished.fixture_seconds, 4),
            session_seconds=round(finished.session_seconds, 4),
        )
        if finished.by_mark and not (test.test.skipped or test.test.may_fail):
            self._doubted.append(test)
            self.part.no_more_spares(f"{self.name} found other skip or xfail conditions true")
        elif self.part.wants_another_try(test, row, finished.trouble):
            feed.step_back()
        if finished.halt:
            self.part.stop(f"pytest stopped: {finished.halt}")
        if finished.trouble:
            self.retire()
        elif finished.outcome in FAILING and not self._told_finish:
            child.send(m.Proceed())
        self._send_tests()

    def _chunk_done(self, strays: tuple[int, ...]) -> None:
        self._trail.strays = strays
        # It tears down in order, and only then does its keeper end any strays.
        if strays or self._doubted:
            self.retire()
        elif not self._told_finish:
            self._enter("idle")
        self.context.scheduler.chunk_done(self.seat)

    def retire(self) -> None:
        self.seat.leaving = True
        if self.child and not self._told_finish:
            self._told_finish = True
            self.child.send(m.Finish(self.tally.failures))
            if self._trail.phase == "idle":
                self._enter("tearing down")

    async def _get_model(self, child: Child, request: ModelRequest) -> None:
        """The test's clock, and the budget's, stop meanwhile."""
        now = asyncio.get_running_loop().time()
        left, self._deadline = self._deadline and self._deadline - now, None
        child.post(m.Proceed())  # so that the wait for a message takes the new deadline
        test = self._trail.feed.current() if self._trail.phase == "testing" else None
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
        judge_exit(self, self._trail, exited, child.last_output())
        self.part.requeue([*self._doubted, *self._trail.feed.unfinished()])
        self.seat.chunk = None
