"""Keeps the pytests of a gang in step, and speaks for them as one controller or worker.

Every rank gets a test only when all have ended the one before. So they run the same tests in the
same order, and tear down the same fixtures at the same points.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from signal import SIGABRT
from typing import Any

from nox_tiers.host.processes.orders import End
from nox_tiers.results.outcomes import FAILING
from nox_tiers.run import messages as m
from nox_tiers.run.commands import Send
from nox_tiers.run.events import TICK_SECONDS, Gone, Said
from nox_tiers.run.gangs.gang import Gang
from nox_tiers.run.gangs.members import Member
from nox_tiers.run.gangs.merging import merged_manifest, merged_outcome
from nox_tiers.run.gangs.stragglers import Stragglers
from nox_tiers.wording import CAPTURED, listing


class Ranks(Gang):
    """A gang of pytests."""

    def __init__(self, name: str, members: Sequence[Member], *, is_debugged: bool = False) -> None:
        super().__init__(name, members)
        self._is_patient = is_debugged or len(self._working) == 1
        self._now, self._stragglers = 0.0, Stragglers(len(self._working))
        # These messages are passed on as one, when every rank has sent one of that type.
        self._gathered: dict[type, dict[int, Any]] = {}
        self._imports: dict[int, m.Collecting] = {}
        self._done: dict[int, m.Done] = {}
        self._may_leave: set[int] = set()
        self._ending_session: set[int] = set()
        self._tasks: deque[m.Task] = deque()
        self._after_chunk: m.Task | None = None
        self._orders_seen = 0
        self._chunk_ends = self._has_task = self._is_paused = False
        self._test_start: float | None = None
        self._awaiting_answer: list[int] = []
        self._finish: m.Finish | None = None
        self._wanting_models: deque[tuple[int, m.ModelWanted]] = deque()

    def send(self, message: object) -> None:
        match message:
            case m.Collect() | m.Work():
                for rank in self._working:
                    self._tell([rank], _for_rank(message, rank))
            case m.RunTasks(tasks, following, ends_chunk=ends_chunk):
                self._tasks += tasks
                self._after_chunk, self._chunk_ends = following, ends_chunk
                self._orders_seen += 1
            case m.Proceed():
                self._tell(self._awaiting_answer, message)
                self._awaiting_answer, self._is_paused = [], False
            case m.Finish():
                self._finish = message
            case m.ModelReply():
                self._tell([self._wanting_models.popleft()[0]], message)
                if self._wanting_models:
                    self._say(self._wanting_models[0][1])
        self._go_on()

    def _go_on(self) -> None:
        """Give all ranks their next order, unless they are in a test."""
        if self._has_task or self._may_leave:
            return
        if self._finish:
            self._may_leave.update(self._working)
            self._tell(self._working, self._finish)
        elif self._tasks and not self._is_paused:
            self._give_next_task()

    def _give_next_task(self) -> None:
        """Give the ranks a test, once it is sure what follows it. They then need not ask singly."""
        if len(self._tasks) == 1 and not self._chunk_ends:
            self._say(m.WhatNext(self._orders_seen))
            return
        task, self._has_task = self._tasks.popleft(), True
        following = self._tasks[0] if self._tasks else self._after_chunk
        order = m.RunTasks((task,), following, is_sure=True, ends_chunk=not self._tasks)
        self._tell(self._working, order)

    def hear(self, member: int, message: object) -> None:
        if self._is_ending:  # Our own signal may be the cause of whatever a rank says now.
            return
        match message:
            case m.Collecting():
                self._imports[member] = message
                if message.file:
                    self._stragglers.import_began(member, message.file)
                if member == 0:
                    self._say(message)
            case m.Started() if self._test_start is None:
                self._test_start = self._now
                self._say(message)
            case m.EarlyOutcome():
                self._stragglers.note(member, message)
            case m.ModelWanted():  # A reply does not name its request, so ask one at a time.
                self._wanting_models.append((member, message))
                if len(self._wanting_models) == 1:
                    self._say(message)
            case m.TornDown(error, last=False):
                if error:  # That one rank has had no error says nothing of the others.
                    self._say(m.TornDown(f"On {self._members[member].label}:\n{error}", last=False))
            case m.SessionEnds():  # Until all have said so, a rank may still be in the test.
                self._ending_session.add(member)
                if len(self._ending_session) == len(self._working):
                    self._say(m.SessionEnds())
            case m.PluginSummary() if member == 0:
                self._say(message)
            case m.StalePreload():
                self._say(message)
            case m.Refused():
                self._say(message)
                self._say(m.RanksEnded())
            case m.Collected() | m.Ready() | m.Finished() | m.ChunkDone() | m.TornDown() | m.Done():
                self._gather(member, message)

    def _gather(self, rank: int, message: object) -> None:
        match message:
            case m.Collected():
                self._may_leave.add(rank)
            case m.Done():
                self._done[rank] = message
            case m.Finished():
                self._stragglers.note(rank, m.EarlyOutcome(message.outcome, message.message))
            case m.TornDown(error) if error:
                self._stragglers.note(rank, m.EarlyOutcome("error", error))
        gathered = self._gathered.setdefault(type(message), {})
        gathered[rank] = message
        if len(gathered) == len(self._working):
            del self._gathered[type(message)]
            self._say(self._merged(gathered))
            self._stragglers.all_have_moved_on()
            self._go_on()

    def _merged(self, messages: dict[int, Any]) -> object:
        by_label = self._by_label(messages)
        match first := messages[0]:
            case m.Collected():
                manifests = {
                    self._members[rank].label: messages[rank].manifest for rank in self._working
                }
                return m.Collected(merged_manifest(manifests), hosts=False)
            case m.Finished():
                finished = merged_outcome(by_label)
                self._has_task, self._test_start = False, None
                self._awaiting_answer = [rank for rank in messages if messages[rank].awaits_answer]
                self._is_paused = finished.awaits_answer
                return finished
            case m.ChunkDone():
                return m.ChunkDone(tuple(pid for done in messages.values() for pid in done.leaks))
            case m.TornDown():
                errors = (
                    f"On {rank}:\n{down.error}" for rank, down in by_label.items() if down.error
                )
                return m.TornDown(next(errors, ""))
            case m.Done():
                return max(messages.values())
        return first

    def _by_label(self, messages: dict[int, Any]) -> dict[str, Any]:
        """Return the messages by their ranks' labels, starting with the first rank in trouble."""
        ranks = dict.fromkeys([*self._stragglers.troubles, *sorted(messages)])
        return {self._members[rank].label: messages[rank] for rank in ranks if rank in messages}

    def tick(self) -> None:
        self._now += TICK_SECONDS
        if self._is_ending or self._is_patient:
            return
        self._stragglers.tick()
        if self._stragglers.are_overdue:
            self._end(self._waiting_ranks(), End("dump_stacks"))
            self.end(End("interrupt"))
        elif self._stragglers.failure_is_due and self._test_start is not None:
            self._say(m.SlowTeardown(self._outcome_so_far().message))

    def _waiting_ranks(self) -> list[int]:
        finished = self._gathered.get(m.Finished, {})
        return [rank for rank in self._working if rank not in finished]

    def _has_ended_well(self, member: int) -> bool:
        has_finished = member in self._may_leave and member in self._done
        return has_finished and super()._has_ended_well(member)

    def _output_of(self, member: int) -> str:
        output, trouble = super()._output_of(member), self._stragglers.troubles.get(member)
        if self._culprit not in (None, member) and len(self._working) > 1:
            output = ""  # It would show only that we interrupted this rank.
        return f"{output}\n{trouble.message}".strip() if trouble else output

    def _report_end(self) -> None:
        if self._stragglers.are_overdue and self._culprit is None:
            if self._test_start is not None:
                self._say(self._outcome_without_the_rest(self._now - self._test_start))
                self._say(m.RanksEnded())
            self._culprit, trouble = next(iter(self._stragglers.troubles.items()))
            if trouble.file:
                self._imports[self._culprit] = m.Collecting(trouble.file, 0)
            end = self._ends[self._culprit]
            exited = end.exited._replace(status=-SIGABRT, left_others_waiting=True)
            self._ends[self._culprit] = Gone(end.process, exited)
        if self._culprit is not None:
            for last_words in (self._imports, self._done):
                if self._culprit in last_words:
                    self._say(last_words[self._culprit])
        super()._report_end()

    def _outcome_so_far(self) -> m.Finished:
        results = dict.fromkeys(self._working, m.Finished("passed"))
        for rank, early in self._stragglers.troubles.items():
            results[rank] = m.Finished(early.outcome, early.message, error=early.error)
        return merged_outcome(self._by_label(results | self._gathered.get(m.Finished, {})))

    def _outcome_without_the_rest(self, seconds: float) -> m.Finished:
        """Return the failure of a test that some ranks were still running when nox ended them."""
        finished, waiting = self._outcome_so_far(), self._waiting_ranks()
        labels = listing((self._members[rank].label for rank in waiting), most=3)
        if finished.outcome not in FAILING:
            first = self._members[next(iter(self._stragglers.troubles))].label
            message = (
                f"It {finished.outcome} on {first}, and then {labels} did not end it in time. Let "
                "all ranks leave the test at the same point."
            )
            finished = finished._replace(outcome="failed", message=message)
        stacks = "\n".join(filter(None, self._last_lines_of(waiting, super()._output_of)))
        message = (
            f"{finished.message}{CAPTURED}as nox ended {labels}, still in this test ---\n{stacks}"
        )
        return finished._replace(message=message, seconds=seconds, spoils_worker=True)

    def _say(self, message: object) -> None:
        self.outbox.append(Said(self.name, message))

    def _tell(self, ranks: Sequence[int], message: object) -> None:
        if not self._is_ending:
            self.outbox.extend(Send(self._members[rank].launch.process, message) for rank in ranks)


def _for_rank(first_message: m.Collect | m.Work, rank: int) -> m.Collect | m.Work:
    """Give a rank its own name and seeds.

    Under torchrun, ranks draw different random numbers. If they drew the same ones here, a test
    that compares their values would pass even if nothing were ever sent between them.
    """
    if not rank:
        return first_message
    run = replace(first_message.run, seed=first_message.run.seed + rank)
    if isinstance(first_message, m.Collect):
        return replace(first_message, run=run)
    name, seed = f"{first_message.name}-rank{rank}", f"{first_message.seed} rank {rank}"
    return replace(first_message, run=run, name=name, seed=seed)
