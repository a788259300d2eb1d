"""Works out what became of each step of a plan.

There are two sources. A job leaves results, and the service reports a `State` for each step. The
two are turned into one `StepFate`, and each fate has the `Ending` that result.json records.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from graphlib import TopologicalSorter

from nox_tiers.ci.handover import State
from nox_tiers.ci.plan import BuildPlan, PlannedJob, PlannedStep
from nox_tiers.plan.job import JobKey
from nox_tiers.results.joining import latest_attempts
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Ending, Fault, Result, Run, StepEnd
from nox_tiers.results.verdict import exit_status


class StepFate(Enum):
    """What happened to a step: its ending, and the words that follow its name in a report."""

    PASSED = "passed", ""
    HELD = "held", ""
    SKIPPED = "skipped", ""
    SOFT_FAILED = "excused", ""
    TESTS_SOFT_FAILED = "excused", "failed: {}"
    TESTS_FAILED = "failed", "failed: {}"
    RAW_STEP_FAILED = "failed", "failed"
    BAD_INPUT = "failed", "could not start, since {}"
    NARROWED = "failed", "ran only some of its tests, since its command line narrowed the run"
    BAD_MACHINE = "lost", "could not start, since {}"
    CUT_SHORT = "lost", "stopped before its end: {}"
    NO_RESULT = "lost", "left no result: its machine was lost, or the job failed before nox started"
    FAILED_AFTER_TESTS = "lost", "failed after its tests had passed"
    ABORTED = "lost", "timed out, expired or was cancelled"
    DEPENDENCY_FAILED = "never ran", "never ran, since {} failed"
    RUNNING = "not finished", "has not finished"
    NOT_STARTED = "not finished", "has not started"

    def __init__(self, ending: Ending, words: str) -> None:
        self.ending, self.words = ending, words


# A step that has left no results is judged by the state that the service reports.
_BY_STATE: dict[State, StepFate] = {
    "passed": StepFate.PASSED,
    "failed": StepFate.RAW_STEP_FAILED,
    "aborted": StepFate.ABORTED,
    "excused": StepFate.SOFT_FAILED,
    "skipped": StepFate.SKIPPED,
    "running": StepFate.RUNNING,
    "waiting": StepFate.NOT_STARTED,
    "unknown": StepFate.NO_RESULT,
}


@dataclass(frozen=True)
class JudgedStep:
    """A step of the plan, with what became of it."""

    step: PlannedStep
    fate: StepFate
    cause: str = ""  # This replaces the {} in the fate's words.
    shards: tuple[int, ...] = ()  # If the step has several shards, the fate is about these.
    runs: tuple[Run, ...] = ()  # For a job, these are the latest attempts of its shards.

    @property
    def ending(self) -> Ending:
        return self.fate.ending

    @property
    def has_failed(self) -> bool:
        return self.ending in ("failed", "lost", "never ran")

    @property
    def detail(self) -> str:
        return self.fate.words.format(self.cause)

    def as_recorded(self, seconds: float | None) -> StepEnd:
        blamed = self.cause if self.fate is StepFate.DEPENDENCY_FAILED else ""
        return StepEnd(self.step.key, self.ending, self.detail, self.shards, blamed, seconds)


def judge_steps(
    plan: BuildPlan, results: Sequence[Result], states: Mapping[str, State]
) -> list[JudgedStep]:
    """Return what became of each step that does work, in the order of the plan."""
    steps = {step.key: step for step in plan.steps}
    evidence = _Evidence(results)
    judged: dict[str, JudgedStep] = {}
    # A step is judged after those that it waits for, since their failure may have stopped it.
    for key in TopologicalSorter({key: step.after for key, step in steps.items()}).static_order():
        if step := steps.get(key):
            dependencies = [judged[other] for other in step.after if other in judged]
            judged[key] = _judge(step, states.get(key, "unknown"), evidence, dependencies)
    return [judged[step.key] for step in plan.steps if not step.is_barrier]


class _Evidence:
    """The results that a build's jobs have left, sorted by job."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._refusals: dict[str, dict[int, Fault]] = {}
        self._whole_runs: dict[JobKey, list[tuple[Run, Result]]] = {}
        self._narrowed: set[JobKey] = set()
        for result in results:
            if not result.runs:
                for fault in result.faults:
                    self._refusals.setdefault(fault.step, {})[fault.shard] = fault
        for result in latest_attempts([result for result in results if result.runs]):
            for run in result.runs:
                self._add_run(run, result)

    def _add_run(self, run: Run, result: Result) -> None:
        jobs = {JobKey(job.tier, job.suite, job.hardware) for job in run.info.jobs}
        if not run.info.has_whole_jobs:
            self._narrowed |= jobs
            return
        if not run.info.named_hardware:  # The machine may have been unable to run some jobs.
            unavailable = {row.job_key for row in result.tests if row.outcome == "unavailable"}
            available = {row.job_key for row in result.tests if row.outcome != "unavailable"}
            jobs -= unavailable - available
        for job in jobs:
            self._whole_runs.setdefault(job, []).append((run, result))

    def runs_of(self, job: PlannedJob) -> list[tuple[Run, Result]]:
        """Return the latest attempt of each shard, or nothing unless all its suites have run."""
        by_member = []
        for member in job.members:
            runs = self._whole_runs.get(member, [])
            names = ("", job.name)  # A run that no generated step started has no step name.
            by_member.append([(run, result) for run, result in runs if run.info.step in names])
        return by_member[0] if all(by_member) else []

    def refusals_of(self, job: PlannedJob) -> dict[int, Fault]:
        """Return, by shard, why the job could not start, as on a machine without its GPUs."""
        return self._refusals.get(job.name, {})

    def was_narrowed(self, job: PlannedJob) -> bool:
        return not self._narrowed.isdisjoint(job.members)


def _judge(
    step: PlannedStep, state: State, evidence: _Evidence, dependencies: Sequence[JudgedStep]
) -> JudgedStep:
    if isinstance(step, PlannedJob) and (evidence.runs_of(step) or evidence.refusals_of(step)):
        return _judge_by_results(step, state, evidence)
    fate = _BY_STATE[state]
    if isinstance(step, PlannedJob) and state in ("passed", "failed", "aborted", "skipped"):
        fate = StepFate.NO_RESULT  # Only its results can make a job pass.
    if fate in (StepFate.PASSED, StepFate.SOFT_FAILED, StepFate.SKIPPED, StepFate.RUNNING):
        return JudgedStep(step, fate)
    # A step whose dependency failed never started, whatever the service calls that.
    if failed := next((other for other in dependencies if other.has_failed), None):
        if step.is_held:
            return JudgedStep(step, StepFate.HELD)
        is_indirect = failed.fate is StepFate.DEPENDENCY_FAILED
        blamed = failed.cause if is_indirect else failed.step.key
        return JudgedStep(step, StepFate.DEPENDENCY_FAILED, blamed)
    if excuse := _reason_not_to_have_run(step, state):
        return JudgedStep(step, excuse)
    if isinstance(step, PlannedJob) and evidence.was_narrowed(step):
        return JudgedStep(step, StepFate.NARROWED)
    return JudgedStep(step, fate)


def _reason_not_to_have_run(step: PlannedStep, state: State) -> StepFate | None:
    """Return the fate for a step that the plan allows to have left nothing, or else None."""
    if step.is_barrier:
        return StepFate.PASSED
    # The service may call a job "passed" when its condition has skipped it.
    has_run = state in ("failed", "aborted") or (state == "passed" and not step.may_be_skipped)
    if has_run:
        return None
    if step.is_held:
        return StepFate.HELD
    if state == "unknown" and isinstance(step, PlannedJob) and step.may_fail:
        return StepFate.SOFT_FAILED
    if step.may_be_skipped:
        return StepFate.SKIPPED
    if step.is_judged_later:
        return StepFate.NOT_STARTED
    return None


def _judge_by_results(job: PlannedJob, state: State, evidence: _Evidence) -> JudgedStep:
    attempts = evidence.runs_of(job)
    runs = tuple(run for run, _ in attempts)
    total = runs[0].info.num_shards if runs else job.shards or 1

    def judged(fate: StepFate, cause: str = "", shards: Sequence[int] = ()) -> JudgedStep:
        return JudgedStep(job, fate, cause, tuple(sorted(shards)) if total > 1 else (), runs)

    red = {run.info.shard_id: result for run, result in attempts if result.status != "passed"}
    failing = [shard for shard, result in red.items() if _would_fail_on_any_machine(result)]
    missing = sorted(set(range(total)) - {run.info.shard_id for run in runs})
    refusals = evidence.refusals_of(job)
    refused = [shard for shard in missing if shard in refusals]
    if state == "excused" and (missing or len(red) > len(failing)):
        return judged(StepFate.SOFT_FAILED)
    if failing:
        fate = StepFate.TESTS_SOFT_FAILED if job.may_fail else StepFate.TESTS_FAILED
        return judged(fate, red[failing[0]].reason, failing)
    if state == "running" and (missing or red):
        return judged(StepFate.RUNNING)
    if refused:
        fault = refusals[refused[0]]
        if job.may_fail and not fault.retry:
            return judged(StepFate.SOFT_FAILED)
        fate = StepFate.BAD_MACHINE if fault.retry else StepFate.BAD_INPUT
        return judged(fate, fault.message.splitlines()[0], refused)
    if red:
        return judged(StepFate.CUT_SHORT, red[min(red)].reason, list(red))
    if missing:
        return judged(StepFate.NO_RESULT, shards=missing)
    if state in ("failed", "aborted"):
        return judged(StepFate.FAILED_AFTER_TESTS)
    return judged(StepFate.PASSED)


def _would_fail_on_any_machine(result: Result) -> bool:
    if any(row.outcome in FAILING for row in result.tests):
        return True
    return result.status != "interrupted" and exit_status(result) == 1
