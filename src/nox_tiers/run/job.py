"""Takes one job from start to end: it waits for its turn, runs its setup, then runs its parts."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nox_tiers.host.accelerators.vendors import MASKS
from nox_tiers.host.processes.orders import End, describe_exit, shell
from nox_tiers.plan.job import Placement
from nox_tiers.plan.overlaps import OtherPart
from nox_tiers.plan.selecting import Router
from nox_tiers.project.paths import slug
from nox_tiers.results.result import Fault, PartKey
from nox_tiers.run import variables
from nox_tiers.run.collection import PartCollection
from nox_tiers.run.commands import Launch, Stop
from nox_tiers.run.part import PartRun
from nox_tiers.run.processes import SetupScript
from nox_tiers.run.progress import Say
from nox_tiers.run.scheduler import Scheduler
from nox_tiers.run.shared import Shared
from nox_tiers.run.supplies import Supplies
from nox_tiers.run.tasks import Flag, Steps, Tasks
from nox_tiers.units import show_duration


class Turns:
    """Limits which jobs, and how many parts, are under way at the same time."""

    def __init__(self, tasks: Tasks, most_parts: int) -> None:
        self._tasks = tasks
        self._jobs, self._has_exclusive = 0, False
        self._free = most_parts  # Each part keeps a controller, with all its imports, in RAM.
        self._line: deque[Flag] = deque()
        self._begun: dict[PartKey, PartRun] = {}

    def begin_job(self, *, exclusive: bool) -> Steps[None]:
        """Wait for a job's turn. An exclusive job runs alone, even in its setup and imports."""
        yield lambda: not (self._jobs if exclusive else self._has_exclusive)
        self._jobs, self._has_exclusive = self._jobs + 1, exclusive

    def end_job(self) -> None:
        self._jobs, self._has_exclusive = self._jobs - 1, False

    def begin_part(self, part: PartRun) -> Steps[None]:
        if self._free:
            self._free -= 1
        else:
            self._line.append(Flag())
            yield self._line[-1]
        self._begun[part.scoreboard.key] = part

    def once_begun(self, key: PartKey) -> Steps[PartRun]:
        """Wait until another part has got its turn, and return it."""
        yield lambda: key in self._begun
        return self._begun[key]

    def end_part(self) -> None:
        if self._line:
            self._tasks.set(self._line.popleft())
        else:
            self._free += 1


class JobRun:
    """Runs the stages of one job in order, and stops the job at its suite's timeout."""

    def __init__(
        self, shared: Shared, supplies: Supplies, scheduler: Scheduler, placement: Placement
    ) -> None:
        self._shared, self._supplies = shared, supplies
        self.placement, self.job = placement, placement.job
        self.parts = [
            PartRun(shared, supplies, scheduler, placement, part) for part in self.job.parts
        ]
        self.done, self._is_stopped = Flag(), False
        self._has_timed_out = False
        self._setup: SetupScript | None = None
        self._of_others: dict[OtherPart, PartCollection] = {}

    def find_overlaps(self, router: Router, collecting: Mapping[PartKey, PartCollection]) -> None:
        """Give each part the collections of the parts on other groups that may take its tests.

        `collecting` has this run's collections that wait for nothing, and these are shared. If the
        other part is not among them, this job collects that part itself, in its own environment
        and after its own setup. plan/routing.py knows how far such a manifest can be relied on.
        """
        for part in self.parts:
            for other in router.on_other_groups(self.job, part.part):
                part.add_overlap(other, collecting.get(other.key) or self._collection_of(other))

    def _collection_of(self, other: OtherPart) -> PartCollection:
        if other not in self._of_others:
            job = replace(other.job, environment=self.job.environment)
            narrowing = next((part.narrowing for part in self.job.parts if part.narrowing), ())
            self._of_others[other] = PartCollection(
                self._shared,
                self._supplies,
                replace(self.placement, job=job),
                replace(other.part, narrowing=narrowing),
                on_behalf_of=self.job.key,
            )
        return self._of_others[other]

    def stop(self, reason: str, order: End | None = None, timed_out: str | None = None) -> None:
        """Start nothing more of this job. With an `order`, end its running tests too."""
        self._is_stopped = True
        if self._setup:
            self._setup.end(order or End("interrupt"))
        for collection in self._of_others.values():
            collection.stop(order or End("interrupt"))
        for part in self.parts:
            part.stop(reason, order, timed_out)

    def steps(self, earlier_jobs: Sequence[JobRun], turns: Turns, router: Router) -> Steps[None]:
        suite = self.job.suite
        yield from self._wait_for(earlier_jobs)
        yield from self._wait_for_included(turns, router)
        yield from turns.begin_job(exclusive=bool(suite.exclusive))
        yield from self._set_up()
        ends = [Flag() for _ in self.parts]
        for part, end in zip(self.parts, ends, strict=True):
            self._shared.tasks.start(self._run_part(part, turns, router, end))
            if suite.ordered:
                yield end
                if not part.scoreboard.is_clean and not self._shared.plan.request.collect_only:
                    self.stop("an earlier part of this ordered suite did not pass")
        yield from ends
        if self._setup:  # A server that it started has been left running until now.
            self._shared.out.put(Stop(self._setup.name, End("interrupt")))
        turns.end_job()
        self._shared.tasks.set(self.done)

    def _wait_for(self, earlier_jobs: Sequence[JobRun]) -> Steps[None]:
        """Wait for the jobs that this one runs `after`, and stop if any did not pass."""
        if self._shared.plan.request.collect_only:
            return
        for other in earlier_jobs:
            yield other.done
            if not all(part.scoreboard.is_clean for part in other.parts):
                self.stop(f"it runs after {other.job.suite.name}, which did not pass")

    def _wait_for_included(self, turns: Turns, router: Router) -> Steps[None]:
        """Wait until the included parts of this run that may take our tests have got their turns.

        Only their own collections, which follow their setups, show which tests they run. If this
        job took its turn first, it could hold up the very parts that it waits for.
        """
        plan = self._shared.plan
        if plan.probes is not None or not self.job.suite.includes:  # Probes route no test.
            return
        in_run = {(*job.key, part.index) for job in plan.jobs for part in job.parts}
        for part in self.parts:
            for other in router.included(self.job, part.part):
                if other.key in in_run:
                    part.add_included((yield from turns.once_begun(other.key)))

    def _set_up(self) -> Steps[None]:
        shared, job = self._shared, self.job
        if not job.suite.setup or self.placement.unavailable:
            return
        error = yield from self._supplies.install(job.environment, unless=lambda: self._is_stopped)
        if error or self._is_stopped:  # Each part reports the error for itself.
            return
        cwd = shared.plan.project.root / (job.suite.cwd or ".")
        env = variables.of_script({*shared.settings.shell, *job.env}) | variables.of_job(job)
        # The script may start a server, and the code that the server uses must be recorded too.
        if shared.plan.usage_logs and shared.plan.records(job):
            env |= variables.of_usage(shared.plan.usage_logs / f"{slug(*job.key)}.setup.log")
        spawn = shell("\n".join(job.suite.setup), env, cwd)._replace(linger=True)
        name, log = shared.processes.new_name(), f"{slug(*job.key)}-setup.log"
        launch = Launch(
            name, log, spawn, job.environment, job.env, script=job.setup_id, exports=True
        )
        setup = self._setup = SetupScript(shared.out, launch)
        shared.out.put(Say(f"{job.key}: running its setup"))
        shared.timeline.begin(setup, "setup", job.setup_id, job.key)
        shared.processes.start(setup)
        yield lambda: setup.exited
        shared.timeline.end(setup)
        if problem := _problem_with(setup):
            self.parts[0].scoreboard.record_unrun(job.setup_id, "error", problem.strip())
            self.stop("its setup failed")
            return
        for collection in (*(part.collection for part in self.parts), *self._of_others.values()):
            collection.env.follow(setup.exported or {})

    def _run_part(self, part: PartRun, turns: Turns, router: Router, end: Flag) -> Steps[None]:
        yield from turns.begin_part(part)
        yield from part.steps(router)
        turns.end_part()
        self._shared.tasks.set(end)

    def check_timeout(self, seconds: float) -> None:
        """Stop the job if it has reached its timeout. `seconds` omits time spent only waiting."""
        timeout = self.job.timeout
        if timeout is None or seconds < timeout or self._shared.plan.request.debugging:
            return
        if not self._has_timed_out and not self._shared.tasks.is_set(self.done):
            self._has_timed_out, limit = True, f"the suite's timeout of {show_duration(timeout)}"
            self._shared.out.fault(Fault(f"{self.job.key} was stopped at {limit}"))
            self.stop(f"it was stopped at {limit}", End("dump_stacks"), limit)


def _problem_with(setup: SetupScript) -> str | None:
    """Return why no test may run after this setup script, if there is a reason."""
    assert setup.exited
    if setup.interrupted:  # Its job has been stopped already.
        return None
    if setup.exited.status != 0:
        return f"Its setup {describe_exit(setup.exited)}.\n{setup.output}"
    if setup.exported is None:
        return (
            "Its setup left the shell from inside a function or a sourced file, so the variables "
            "that it exported cannot be passed on to the tests. Let the script reach its last "
            "line, or run that step as `bash FILE` and set the variables in the suite's env=."
        )
    for mask in MASKS:
        if mask in setup.exported:
            return (
                f"Its setup changes {mask}, but each test is given its own devices. Set that only "
                f"for the command that needs it, as in `{mask}=0 ./server &`."
            )
    return None
