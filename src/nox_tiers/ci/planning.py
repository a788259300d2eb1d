"""Makes the plan of a build from the declarations and from what has changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from nox_tiers.ci.plan import BuildPlan, PlannedJob, PlannedStep
from nox_tiers.ci.raw_steps import Step, ancestors_among, graph_of, in_upload_order, raw_steps
from nox_tiers.errors import UserError
from nox_tiers.plan.changes.decisions import Changes, Decision
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Job
from nox_tiers.plan.placing import family_of, size_of
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.steps import JobStep, decide_step, in_order, steps_of, with_what_they_need
from nox_tiers.project.specs import HardwareSpec, Project
from nox_tiers.project.step_keys import is_conditional, may_fail, named_by
from nox_tiers.usage.choice import LeftOutStep, StepChoice


def steps_of_tiers(
    project: Project, tiers: Sequence[str], has_machines: Callable[[HardwareSpec], bool]
) -> list[JobStep]:
    """Return the steps of these tiers, each after the steps that it waits for."""
    return [step for tier in tiers for step in in_order(steps_of(project, tier, has_machines))]


def sizes_without_machines(
    project: Project, tiers: Sequence[str], has_machines: Callable[[HardwareSpec], bool]
) -> list[Job]:
    """Return the jobs that get no step, although the steps of other sizes leave tests to them."""
    jobs = [job for tier in tiers for job in jobs_of(project, project.tiers[tier])]
    with_step = {(family_of(job), size_of(job)) for job in jobs if has_machines(job.hardware)}
    families = {family for family, _ in with_step}
    return [
        job
        for job in jobs
        if family_of(job) in families and (family_of(job), size_of(job)) not in with_step
    ]


@dataclass(frozen=True)
class Planner:
    """Decides which steps of a build run, what each waits for, and how many shards it has."""

    project: Project
    checkout: Path  # This is the top of the checkout, where raw steps run.
    changes: Changes
    estimates: Callable[[str], Estimates]
    by_usage: Callable[[Sequence[Job]], StepChoice]
    asked_for: Collection[str]  # A person has asked for the held steps that have these names.

    def fill_in(self, plan: BuildPlan, steps: Sequence[JobStep]) -> BuildPlan:
        """Return the plan with its jobs and its raw steps."""
        # The graph is built twice. The first has every job held, so a job has only the dependencies
        # that were declared, and that decides which jobs run. The second puts the running jobs in
        # their places in the upload, where a raw `wait` may give them more dependencies.
        written = raw_steps(self.project, plan.tiers)
        declared = self._graph(plan, written, steps, running=())
        job_keys = {step.key for step in steps}
        # A job must run if a raw step that starts by itself waits for it. This maps the key of each
        # such job to the key of that raw step.
        needed_by: dict[str, str] = {}
        for key, raw in declared.items():
            if not (key in job_keys or raw.is_held or raw.gates):
                needed_by |= dict.fromkeys(raw.after, key)
        choices = {step: self._choice_by_usage(step) for step in steps}
        decisions = with_what_they_need(
            {step: self._decide(step, choices[step], needed_by.get(step.key)) for step in steps}
        )
        running = {step for step in steps if decisions[step].runs and not declared[step.key].gates}
        graph = self._graph(plan, written, steps, running)
        jobs = [
            self._planned(step, decisions[step], choices[step], graph[step.key]) for step in steps
        ]
        return replace(plan, jobs=tuple(jobs), raw=_raw_steps_of(graph, jobs))

    def _graph(
        self,
        plan: BuildPlan,
        raw: Sequence[Step],
        steps: Sequence[JobStep],
        running: Collection[JobStep],
    ) -> dict[str, PlannedStep]:
        """Return what each step waits for, if these jobs run and the others are held."""
        upload = in_upload_order(
            raw,
            [_dependencies_only(step, is_held=False) for step in steps if step in running],
            [_dependencies_only(step, is_held=True) for step in steps if step not in running],
        )
        return graph_of(upload, plan.verdict_key, self.checkout)

    def _choice_by_usage(self, step: JobStep) -> StepChoice | None:
        """Return which of the step's tests the change can reach, or None if usage has no say."""
        changes = self.changes
        runs_all_tests = (
            step.job.tier.select != "usage"
            or changes.everything
            or step.names.intersection(self.asked_for)
            or any(job.key in changes.whole for job in (step.job, *step.members))
        )
        if runs_all_tests or not decide_step(step, changes).runs:
            return None
        return self.by_usage(step.members)

    def _decide(self, step: JobStep, choice: StepChoice | None, needed_by: str | None) -> Decision:
        if choice:
            reason = choice.why or "nothing that its tests used has changed"
            decision = Decision(bool(choice.why), reason)
        else:
            decision = decide_step(step, self.changes)
        if decision.runs:
            return decision
        if needed_by:
            return Decision(True, f"{needed_by} runs after it")
        if names := step.names.intersection(self.asked_for):
            return Decision(True, f"someone asked for {min(names)}")
        return decision

    def _planned(
        self, step: JobStep, decision: Decision, choice: StepChoice | None, place: PlannedStep
    ) -> PlannedJob:
        """Return the job as the plan has it. `place` is its step in the graph."""
        if place.gates:
            decision = Decision(False, f"it depends on {place.gates[0]}, which waits for a person")
        job = replace(_as_declared(step, decision), after=place.after, gates=place.gates)
        # Whoever starts a held step wants all of its tests, so only a running step selects.
        if choice and decision.runs:
            shards = step.shards(self.project, self.estimates, choice.left_out)
            return replace(job, shards=shards, selects=True)
        if choice and not choice.why:
            seconds = sum(map(self.estimates(step.job.hardware.name).test, choice.left_out))
            spared = LeftOutStep(len(choice.left_out), round(seconds), int(choice.made))
            job = replace(job, spared=spared)
        return replace(job, shards=step.shards(self.project, self.estimates))


def _as_declared(step: JobStep, decision: Decision) -> PlannedJob:
    """Return a job with what its declarations say, and with no dependencies yet."""
    return PlannedJob(
        key=step.key,
        is_held=not decision.runs,
        may_be_skipped=is_conditional(step.job.step),
        job=step.job.key,
        suites=tuple(member.suite.name for member in step.members),
        reason=decision.reason,
        shards=step.declared_shards,
        may_fail=may_fail(step.job.step),
        hourly_cost=step.job.hardware.cost,
    )


def _raw_steps_of(
    graph: Mapping[str, PlannedStep], jobs: Sequence[PlannedJob]
) -> tuple[PlannedStep, ...]:
    """Return the graph's raw steps, and mark those that the first verdict cannot wait for."""
    # The verdict must never wait for a block, and three kinds of step may hide one: a step of
    # another upload, a held job, and a step that uploads others. Buildkite makes whatever waits for
    # that last kind wait for the uploaded steps too.
    may_block = {key for step in graph.values() for key in step.after if key not in graph}
    may_block |= {key for key, step in graph.items() if step.uploads_steps}
    may_block |= {job.key for job in jobs if job.is_held}
    blockers, job_keys = ancestors_among(graph, may_block), {job.key for job in jobs}
    return tuple(
        replace(step, is_judged_later=bool(step.gates or blockers[key] or step.uploads_steps))
        for key, step in graph.items()
        if key not in job_keys
    )


def _dependencies_only(step: JobStep, *, is_held: bool) -> Step:
    """Return a job as a Buildkite step that has only the keys which decide its order."""
    needs = [*map(named_by, step.own_dependencies), *(other.key for other in step.after)]
    written: Step = {"key": step.key}
    if needs or is_held or "depends_on" in step.job.step:
        written["depends_on"] = list(dict.fromkeys(needs))
    return written


def declared_steps(project: Project, plan: BuildPlan) -> dict[str, JobStep]:
    """Return the declarations of the plan's jobs by name, for the settings that the plan lacks."""
    groups = {job.job.hardware for job in plan.jobs}
    steps = steps_of_tiers(project, plan.tiers, lambda group: group.name in groups)
    declared = {step.name: step for step in steps}
    if declared.keys() != {job.name for job in plan.jobs}:
        raise UserError(
            "sessions/ declares different jobs on this machine than on the one that planned the "
            "build; keep it from depending on the machine or its variables"
        )
    return declared


def plan_of_folders(
    project: Project, tiers: Sequence[str], held: Collection[str], *, with_optional: bool
) -> BuildPlan:
    """Return what `report` expects of runs that `pipeline` did not start.

    `held` are the names of steps that need not have run. No job waits for another, since the
    user's own pipeline decides that. So each missing job is reported in its own right.
    """
    sizes = {job.key for job in sizes_without_machines(project, tiers, attrgetter("is_in_ci"))}
    jobs = []
    for tier in tiers:
        steps = steps_of(project, tier, lambda _: True)
        in_ci = [
            step
            for step in steps
            if step.job.hardware.is_in_ci or any(job.key in sizes for job in step.members)
        ]
        for step in in_ci or steps:
            is_optional = all(job.optional for job in step.members)
            is_held = step.name in held or (is_optional and not (in_ci and with_optional))
            jobs.append(_as_declared(step, Decision(not is_held, "")))
    return BuildPlan(tuple(tiers), tuple(jobs))
