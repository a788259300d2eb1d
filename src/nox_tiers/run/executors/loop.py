"""The event loop, which gives events to the coordinator and its commands to the executors."""

from __future__ import annotations

import asyncio
import os
import resource
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nox_tiers.host.cpu import available_memory
from nox_tiers.host.environments.installed import installed_in
from nox_tiers.host.ledger import LedgerEntry, describe_holder
from nox_tiers.host.processes.orders import GRACE_SECONDS
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.scheduling.search import best_order
from nox_tiers.results.result import Fault
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run.coordinator import STOP_SECONDS, Coordinator
from nox_tiers.run.executors.background import Background, in_thread
from nox_tiers.run.executors.children import Children
from nox_tiers.run.executors.host import Host
from nox_tiers.run.executors.installs import Installs
from nox_tiers.run.messages import ChunkDone, Finished, Ready
from nox_tiers.run.progress import Report
from nox_tiers.run.shared import RunSettings
from nox_tiers.secrets.hiding import Secrets

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A process that SIGTERM killed has the first status. A shell whose command it killed has the
# second.
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
_SIGNAL_SECONDS = 1.0
_OPEN_FILES = 8192  # The limit on open files is raised to this, since each worker takes about six.
_TICKS_PER_RAM_READING = 4  # A reading costs more than all else that an idle run does.
_TICKS_PER_USAGE_READING = 2
_MEASURING_SECONDS = 2.0  # Wait this long for the driver, if later runs will rely on its answer.
# Python switches threads this often, so that a search in another thread hardly delays the loop.
_SWITCH_SECONDS = 0.0002


def catch_signals(handler: Callable[[int, object], None]) -> None:
    """Give the signals that stop a run to `handler`. Under nohup, SIGHUP stays ignored."""
    for number in SIGNALS:
        is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_nohup:
            signal.signal(number, handler)


class Loop:
    """Keeps the clock and the order of events, and carries out commands. It decides nothing."""

    def __init__(
        self, plan: Plan, settings: RunSettings, secrets: Secrets, report: Callable[[Report], None]
    ) -> None:
        self.coordinator = Coordinator(plan, settings)
        self.signal: int | None = None
        self._report, self._began = report, time.monotonic()
        self._root = plan.project.root
        self._events: deque[e.Event] = deque()
        self._background = Background()
        self._children = Children(plan.project.root, settings.folder / "logs", secrets, report)
        self.installs = Installs(plan, self._children, report)
        tiers = dict.fromkeys(job.tier.name for job in plan.jobs)
        run = LedgerEntry(settings.run_id, describe_holder(" and ".join(tiers)), 0.0)
        self._host = Host(plan.machine, run, self._children.hold, self.post)
        self._after_sample: list[e.Said | e.Gone] = []
        self._errors = 0

    def now(self) -> float:
        return round(time.monotonic() - self._began, 4)

    def run(self, cancelled: Callable[[], str | None] | None = None) -> None:
        """Run the plan to its end.

        `cancelled` is called once a second, in a thread, and may return a reason to stop.
        """
        with _tuned_process():
            asyncio.run(self._run(cancelled))

    async def _run(self, cancelled: Callable[[], str | None] | None) -> None:
        loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        loop.set_exception_handler(lambda _, details: self._broke(details))

        # Use ordinary signal handlers, and not asyncio's. Those are removed when the loop ends, and
        # a Ctrl-C after that would lose the report.
        def on_signal(number: int, _: object) -> None:
            self.signal = self.signal or number
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.post, e.Signalled(signal.Signals(number).name))

        catch_signals(on_signal)
        if cancelled:
            await self._ask(cancelled)
            self._background.start(self._keep_asking(cancelled))
        self._tick()
        await self._done.wait()
        await self._background.close()
        await self._children.close(0.5 if self.signal else STOP_SECONDS + GRACE_SECONDS)
        self._host.close()
        for fault in self.installs.changed_by_scripts():
            self._report(fault)
        self.installs.close()

    def post(self, event: e.Event) -> None:
        """Give an event to the coordinator, and carry out its answer.

        If a command causes a further event, that waits until the rest of the answer is carried out.
        """
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events and not self._done.is_set():
            with self._catching():
                for command in self.coordinator.handle(self._events[0], self.now()):
                    with self._catching():
                        self._carry_out(command)
            self._events.popleft()
            if self.coordinator.is_done:
                self._done.set()

    def _carry_out(self, command: c.Command) -> None:
        match command:
            case c.Send(process, message):
                self._children.send(process, message)
            case c.Stop(process, order):
                self._children.stop(process, order)
            case c.Launch():
                python = self.installs.python_of(command.environment)
                leases = self._host.descriptors_of(command.process)
                self._children.launch(command, python, self._heard, leases)
            case c.Convert():
                leases = self._host.descriptors_of(command.process)
                self._children.convert(command, self._heard, leases)
            case c.PartEnded(part):
                self._children.part_ended(part)
            case c.LookAtHost(controllers):
                self._background.start(self._host.look(controllers))
            case c.Lease() | c.QueueFor() | c.AwaitGap():
                self._host.carry_out(command)
                if isinstance(command, c.Lease) and command.measured:
                    self._background.start(self._host.keep_sampling(command.process))
            case c.Release():
                self._host.release(command)
            case c.Install():
                self._background.start(self._install(command))
            case c.ListInstalled(number, environment, search_path, cwd):
                path = os.environ.get("PYTHONPATH", "") if search_path is None else search_path
                python = self.installs.python_of(environment)
                installed = installed_in(python, path, self._root, self._root / cwd)
                self.post(e.InstalledSeen(number, installed))
            case c.Search():
                self._background.start(self._search(command))
            case _:
                self._report(command)

    def _heard(self, event: e.Said | e.Gone) -> None:
        exited = event.exited if isinstance(event, e.Gone) else None
        if exited and (exited.status in _TERMINATED or exited.lost_host) and not self.signal:
            # When Slurm ends a job, it sends SIGTERM to all of its processes, on all its nodes.
            # Hold this event back for a moment: if nox then gets the signal too, the test was
            # interrupted, and has not crashed.
            asyncio.get_running_loop().call_later(_SIGNAL_SECONDS, self._post_in_order, event)
        else:
            self._post_in_order(event)

    def _post_in_order(self, event: e.Said | e.Gone) -> None:
        """Post an event from a process, after any reading that the coordinator needs with it.

        A test's memory is sampled as it ends. Events that come meanwhile wait, to keep their order.
        """
        message = event.message if isinstance(event, e.Said) else None
        if isinstance(message, Ready | ChunkDone):
            self.post(e.UsageSeen(self._children.usage(event.process)))
        if self._after_sample:
            self._after_sample.append(event)
        elif isinstance(message, Finished) and (
            message.is_measured or self._host.sample_is_due(event.process)
        ):
            self._after_sample.append(event)
            seconds = _MEASURING_SECONDS if message.is_measured else e.TICK_SECONDS
            self._background.start(self._sample(seconds))
        else:
            self.post(event)

    async def _sample(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._host.sample(), seconds)
        events, self._after_sample = self._after_sample, []
        for event in events:
            self.post(event)

    def _tick(self, number: int = 0, free_ram: int = 0) -> None:
        free_ram = free_ram if number % _TICKS_PER_RAM_READING else available_memory()
        asyncio.get_running_loop().call_later(e.TICK_SECONDS, self._tick, number + 1, free_ram)
        if not number % _TICKS_PER_USAGE_READING and (usage := self._children.usage()):
            self.post(e.UsageSeen(usage))
        self.post(e.Tick(free_ram))
        self._children.tick()

    async def _install(self, command: c.Install) -> None:
        self.post(await self.installs.install(command.environment))

    async def _search(self, command: c.Search) -> None:
        self.post(e.Searched(await in_thread(lambda: best_order(command.state))))

    async def _ask(self, cancelled: Callable[[], str | None]) -> None:
        if reason := await in_thread(cancelled):
            self.post(e.Cancelled(reason))

    async def _keep_asking(self, cancelled: Callable[[], str | None]) -> None:
        while True:
            await asyncio.sleep(1)
            await self._ask(cancelled)

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._broke({"exception": error})

    def _broke(self, details: dict[str, Any]) -> None:
        """Stop the run after an unexpected error, so that it frees its devices and fails."""
        self._errors += 1
        if self._errors > 1:
            return
        if isinstance(error := details.get("exception"), OSError):
            remedy = "check this machine's disk and limits"
            fault = Fault(f"the run cannot go on: {error}; {remedy}", retry=True)
        else:
            trace = "".join(traceback.format_exception(error)) if error else details["message"]
            fault = Fault(f"a bug in nox-tiers; please report it\n{trace}")
        # If the coordinator itself is broken it may never finish, so set a deadline.
        asyncio.get_running_loop().call_later(STOP_SECONDS + 1, self._done.set)
        self.post(e.Broke(fault))


@contextmanager
def _tuned_process() -> Iterator[None]:
    """Raise the limit on open files, and make threads take turns quickly within the block."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _OPEN_FILES:
        most = min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
