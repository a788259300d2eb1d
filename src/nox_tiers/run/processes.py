"""The coordinator's view of its child processes: when each may start, and how long it may take."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf
from typing import Literal

from nox_tiers.host.machine import Machine
from nox_tiers.host.processes.orders import End, Exited
from nox_tiers.plan.scheduling.state import START_TURN_SECONDS, ram_to_keep_free, starts_at_once
from nox_tiers.run.commands import Launch, Send, Stop
from nox_tiers.run.events import Gone
from nox_tiers.run.messages import Collecting, Done, SessionOver
from nox_tiers.run.outbox import Outbox
from nox_tiers.units import show_duration, show_size

EXIT_SECONDS = 10.0  # Python gets this long to exit once pytest is done.
_EXIT_SECONDS_PER_TEST = 0.0005  # It gets more for each test, whose item and reports it must free.


class Process:
    """Keeps one child's time limit, and the record of how it ended."""

    role: Literal["controller", "worker", "other"] = "other"
    is_script = False  # This is True for a user's shell script, which may install packages.

    def __init__(self, out: Outbox, name: str) -> None:
        self._out, self.name = out, name
        self.launched_at: float | None = None
        self.is_importing = False
        self.file: str | None = None  # pytest is importing this file, or this folder's conftest.
        self.pytest_status: int | None = None
        self._status_of_session: int | None = None  # This is known before pytest returns.
        self.exited: Exited | None = None
        self.output = ""
        self.timed_out: str | None = None  # This describes the time limit at which nox ended it.
        self.interrupted = False  # nox ended it for a reason that is not its fault.
        self.limit: float | None = None
        self.deadline = inf

    @property
    def is_ending(self) -> bool:
        return bool(self.exited or self.interrupted or self.timed_out)

    def start(self, *, is_importing: bool) -> None:
        self.launched_at, self.is_importing = self._out.now, is_importing
        self._launch()

    def _launch(self) -> None:
        """Give the commands that start the process and send its first message."""
        raise NotImplementedError

    def hear(self, message: object) -> None:
        """Act on a message from the process."""
        if isinstance(message, Collecting):
            self.file = message.file
            self.allow(self.limit)
        elif isinstance(message, SessionOver):
            self._status_of_session = message.status
        elif isinstance(message, Done):
            self.pytest_status = message.status
            self.allow(EXIT_SECONDS + _EXIT_SECONDS_PER_TEST * message.tests)

    def gone(self, event: Gone) -> None:
        self.exited, self.output, self.is_importing = event.exited, event.output, False
        # Some conftests call os._exit in pytest_unconfigure, to avoid a hang as Python exits.
        status = self._status_of_session
        if self.pytest_status is None and status is not None and event.exited.status in (0, status):
            self.pytest_status, self.exited = status, event.exited._replace(status=0)

    def hand_over(self) -> None:
        """Count as ended without fault, since the real process goes on under another name."""
        self.exited, self.interrupted = Exited(0), True

    def send(self, message: object) -> None:
        self._out.put(Send(self.name, message))

    def allow(self, seconds: float | None) -> None:
        """Start a new time limit from now. None is for no limit."""
        self.limit = seconds
        self.deadline = inf if seconds is None else self._out.awake + seconds

    def end(self, order: End, *, timed_out: str | None = None) -> None:
        """End the process. It counts as interrupted, unless `timed_out` names a time limit."""
        if self.exited:
            return
        if not self.is_ending:
            self.timed_out, self.interrupted = timed_out, timed_out is None
        self.deadline = inf
        if self.launched_at is None:
            self.timed_out, self.interrupted = None, True
            self.gone(Gone(self.name, Exited(0)))
        else:
            self._out.put(Stop(self.name, order))


class SetupScript(Process):
    """The shell that runs a suite's `setup`."""

    is_script = True

    def __init__(self, out: Outbox, launch: Launch) -> None:
        super().__init__(out, launch.process)
        self._command = launch
        self.exported: Mapping[str, str | None] | None = {}  # See `Gone.exported`.

    def _launch(self) -> None:
        self._out.put(self._command)

    def gone(self, event: Gone) -> None:
        super().gone(event)
        self.exported = event.exported


class Processes:
    """Keeps the table of live processes, and the line of those that wait for a turn to import."""

    def __init__(self, out: Outbox, machine: Machine) -> None:
        self._out = out
        self._live: dict[str, Process] = {}
        self._in_line: deque[Process] = deque()
        self._most_importing = starts_at_once(machine)
        self._least_ram = ram_to_keep_free(machine)
        self._free_ram = machine.memory
        self._names_made = 0
        self._company_until = -inf  # The host was last seen to have several workers at this time.
        self.scripts_run = 0

    @property
    def spare_ram(self) -> int:
        return self._free_ram - self._least_ram

    def new_name(self) -> str:
        self._names_made += 1
        return f"p{self._names_made}"

    def count(self, role: str) -> int:
        return sum(process.role == role for process in self._live.values())

    def saw_other_runs(self) -> None:
        self._company_until = self._out.now

    def had_company(self, worker: Process) -> bool:
        """Return whether any other worker has been on the host since this one began."""
        if any(other.role == "worker" and other is not worker for other in self._live.values()):
            return True
        return self._company_until > (worker.launched_at or 0.0)

    def start(self, process: Process, *, is_importing: bool = False) -> None:
        self._live[process.name] = process
        process.start(is_importing=is_importing)

    def convert(self, controller: Process, worker: Process) -> None:
        """Let a worker take the place of a controller, which counts as ended from now on."""
        del self._live[controller.name]
        controller.hand_over()
        self.start(worker)

    def start_in_turn(self, process: Process) -> None:
        """Start a pytest process when there is a core for its imports."""
        self._in_line.append(process)

    def start_those_due(self, *, queue_lacks_ram: bool) -> None:
        """Start waiting processes while there is a turn to import, and RAM to spare.

        There is one turn for each core, and at least two. A process gives up its turn after
        START_TURN_SECONDS, even if it is still importing. `queue_lacks_ram` says that the scheduler
        is itself holding workers back for want of RAM, so that one message covers both waits.
        """
        recently = self._out.now - START_TURN_SECONDS
        lacks_ram = queue_lacks_ram
        while self._in_line:
            if self._in_line[0].exited:
                self._in_line.popleft()
                continue
            importing = sum(
                process.is_importing and (process.launched_at or 0) > recently
                for process in self._live.values()
            )
            if importing >= self._most_importing:
                break
            # More workers are no help to a host that is about to swap, or to kill one.
            if self.spare_ram < 0 and self.count("worker"):
                lacks_ram = True
                break
            self.start(self._in_line.popleft(), is_importing=True)
        self._show_wait_for_ram(lacks_ram)

    def _show_wait_for_ram(self, is_waiting: bool) -> None:
        if not is_waiting:
            self._out.waiting_for("ram", None)
            return
        text = f"waiting for RAM: another worker would leave less than {show_size(self._least_ram)}"
        self._out.say_once(text)
        self._out.note(
            "the host ran short of RAM, so fewer workers ran at once than its devices had room for"
        )
        self._out.waiting_for("ram", text)

    def tick(self, free_ram: int) -> None:
        """End each process that has passed its time limit."""
        self._free_ram = free_ram
        for process in self._live.values():
            if self._out.awake >= process.deadline:
                limit = f"its limit of {show_duration(process.limit or 0)}"
                process.end(End("dump_stacks"), timed_out=limit)

    def hear(self, name: str, message: object) -> None:
        if name in self._live:
            self._live[name].hear(message)

    def gone(self, event: Gone) -> None:
        if process := self._live.pop(event.process, None):
            if process.is_script:
                self.scripts_run += 1
            process.gone(event)
            if process.role == "worker" and self.count("worker"):
                self._company_until = self._out.now

    def end_all(self, order: End) -> None:
        for process in [*self._live.values(), *self._in_line]:
            process.end(order)

    def abandon_all(self) -> None:
        """Stop waiting for the processes that have not ended, and treat them as lost."""
        for name in list(self._live):
            self.gone(Gone(name, Exited(None)))

    def __iter__(self) -> Iterator[Process]:
        return iter(self._live.values())

    def __bool__(self) -> bool:
        return bool(self._live)
