"""Keeps all the state of a run and makes its decisions. It takes an event and returns commands."""

from __future__ import annotations

from math import inf

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.processes.orders import End
from nox_tiers.plan.placing import prerequisites
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.selecting import Router
from nox_tiers.results.result import Fault
from nox_tiers.run import events as e
from nox_tiers.run import messages
from nox_tiers.run.commands import Command
from nox_tiers.run.job import JobRun, Turns
from nox_tiers.run.outbox import Outbox
from nox_tiers.run.part import PartRun
from nox_tiers.run.processes import Processes
from nox_tiers.run.scheduler import Scheduler
from nox_tiers.run.shared import RunSettings, Shared, StopRequest
from nox_tiers.run.supplies import Supplies
from nox_tiers.run.tasks import Steps, Tasks
from nox_tiers.run.timeline import Timeline
from nox_tiers.wording import listing

# When a run is stopped, its processes get this long to end. CI services soon kill a cancelled job,
# and the report still has to be written.
STOP_SECONDS = 5.0


class Coordinator:
    """Starts a run's jobs, passes each event to the object that it concerns, and ends the run."""

    def __init__(self, plan: Plan, settings: RunSettings) -> None:
        out = self._out = Outbox()
        processes = self._processes = Processes(out, plan.machine)
        shared = self._shared = Shared(
            plan, settings, out, Timeline(out), Tasks(), processes, StopRequest()
        )
        self._supplies, self._scheduler = Supplies(shared), Scheduler(shared)
        self._jobs = [
            JobRun(shared, self._supplies, self._scheduler, placement)
            for placement in plan.placements
        ]
        self._jobs_with_timeout = {run.job.key: run for run in self._jobs if run.job.timeout}
        self.parts = [part for run in self._jobs for part in run.parts]
        self._is_stopped = self.is_done = False
        self._abandon_at = inf  # Processes that are still alive at this time are given up on.
        # These are the results of `Plan.installs` and `Plan.fetches`, for the tools that only build
        # environments or fetch models.
        self.install_errors: list[UserError | MachineFault] = []
        self.fetched: dict[str, messages.Fetched] = {}
        self._start_jobs()
        shared.tasks.start(self._run_to_the_end())

    def handle(self, event: e.Event, now: float) -> list[Command]:
        """Return the commands that answer an event. `now` is in seconds since the run began."""
        self._out.set_time(now)
        self._pass_on(event)
        if not _is_routine(event):
            self._advance()
        return self._out.take()

    def _pass_on(self, event: e.Event) -> None:
        scheduler = self._scheduler
        match event:
            case e.Said(process, message):
                self._processes.hear(process, message)
            case e.Tick(free_ram):
                for job, seconds in self._shared.timeline.tick().items():
                    if job in self._jobs_with_timeout:
                        self._jobs_with_timeout[job].check_timeout(seconds)
                self._processes.tick(free_ram)
                scheduler.tick()
                if self._out.now >= self._abandon_at:
                    self._processes.abandon_all()
            case e.Gone(process, exited):
                if exited.stuck and (worker := scheduler.worker(process)):
                    where = f"{process}, on {listing(worker.labels) or 'no device'},"
                    cause = "has a process that survives SIGKILL; reset the device or the host"
                    self._out.fault(Fault(f"{where} {cause}", retry=True))
                    self._stop("a device is stuck")
                self._processes.gone(event)
                if exited.lost_host:
                    problem = f"the node {exited.lost_host} has stopped answering"
                    self._out.fault(Fault(problem, retry=True))
                    self._stop(problem)
            case e.InstallEnded():
                self._supplies.install_ended(event)
            case e.InstalledSeen():
                self._supplies.installed_seen(event)
            case e.Searched():
                scheduler.searched(event)
            case e.HostSeen():
                scheduler.host_seen(event)
            case e.MemorySeen(used):
                scheduler.memory_seen(used)
            case e.UsageSeen(usage):
                scheduler.usage_seen(usage)
            case e.HostFailed(message):
                scheduler.host_failed(message)
            case e.Leased(process, port) if worker := scheduler.worker(process):
                worker.leased(port)
            case e.GapOver(process) if worker := scheduler.worker(process):
                worker.gap_is_over()
            case e.Signalled(name):
                is_second_signal = self._abandon_at < inf
                self._out.say_once(f"{name}: stopping")
                order = End("kill" if is_second_signal else "interrupt")
                self._abort(f"the run was interrupted by {name}", order)
            case e.Cancelled(reason):
                # This is a fault, since it may cut short a teardown that would have failed.
                self._out.fault(Fault(reason))
                self._abort(reason, End("interrupt"))
            case e.Broke(fault):
                self._out.fault(fault)
                self._abort(fault.message.partition("\n")[0], End("interrupt"))

    def _advance(self) -> None:
        """Let every task and worker act on what is now true, until none has more to do."""
        while True:
            if self._shared.stop.reason and not self._is_stopped:
                self._stop(self._shared.stop.reason)
            if self._shared.tasks.advance():
                continue
            commands_before = len(self._out.commands)
            self._scheduler.advance()
            self._processes.start_those_due(queue_lacks_ram=self._scheduler.lacks_ram)
            if len(self._out.commands) == commands_before:
                return

    def _stop(self, reason: str, order: End | None = None) -> None:
        """Start no more tests. With an `order`, end the running ones too."""
        self._is_stopped = True
        for run in self._jobs:
            run.stop(reason, order)

    def _abort(self, reason: str, order: End) -> None:
        """End every process, and wait for them no longer than STOP_SECONDS."""
        self._stop(reason, order)
        self._abandon_at = min(self._abandon_at, self._out.now + STOP_SECONDS)
        self._supplies.stop()
        self._processes.end_all(order)

    def _start_jobs(self) -> None:
        plan, tasks = self._shared.plan, self._shared.tasks
        router = Router.of(plan)
        if plan.probes is None:  # A run with probes only wants manifests, and routes no test.
            collecting = {
                part.scoreboard.key: part.collection
                for part in self.parts
                if _collects_at_once(part)
            }
            for run in self._jobs:
                run.find_overlaps(router, collecting)
        by_suite: dict[tuple[str, str], list[JobRun]] = {}
        for run in self._jobs:
            by_suite.setdefault((run.job.tier.name, run.job.suite.name), []).append(run)
        turns = Turns(tasks, max(16, 2 * len(plan.machine.gpus), len(plan.machine.cores)))
        for run in sorted(self._jobs, key=lambda run: bool(run.job.suite.exclusive)):
            earlier_jobs: list[JobRun] = []
            for suite in prerequisites(plan.project, run.job.suite.name):
                earlier_jobs += by_suite.get((run.job.tier.name, suite), [])
            tasks.start(run.steps(earlier_jobs, turns, router))

    def _run_to_the_end(self) -> Steps[None]:
        """Install and fetch what the plan asks for outright, then wait for every job to end."""
        plan, supplies = self._shared.plan, self._supplies
        for environment in (*plan.installs, *plan.fetches.values()):
            if error := (yield from supplies.install(environment, unless=lambda: self._is_stopped)):
                self.install_errors.append(error)
                self._is_stopped = True
        if not self._is_stopped:
            self.fetched = yield from supplies.fetch(plan.fetches, {})
        yield from (run.done for run in self._jobs)
        self._abort("the run has ended", End("interrupt"))  # This ends downloads that nobody needs.
        yield lambda: not self._processes
        self._shared.timeline.close()
        self.is_done = True


def _collects_at_once(part: PartRun) -> bool:
    """Return whether a part is collected without waiting for a setup, a suite or another part.

    An overlapping job can safely wait for such a manifest. It collects any other part itself.
    """
    suite = part.job.suite
    return not (suite.after or suite.setup or suite.ordered or suite.exclusive)


def _is_routine(event: e.Event) -> bool:
    """Return whether an event is a reading, or a message that concerns only its sender.

    Such events come for each test or file, so it would be slow to let everything act on them.
    """
    if isinstance(event, e.UsageSeen | e.MemorySeen):
        return True
    message = event.message if isinstance(event, e.Said) else None
    if isinstance(message, messages.Finished):
        return not message.awaits_answer and not message.trouble
    return isinstance(message, messages.Started | messages.Collecting)
