"""Groups jobs into steps, links each step to those it waits for, and picks the steps to run.

A pipeline and a local run with --changed both decide here, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from nox_tiers.errors import UserError
from nox_tiers.plan.auto_shards import fewest_shards
from nox_tiers.plan.changes.decisions import Changes, Decision, decide_job
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Job
from nox_tiers.plan.placing import prerequisites
from nox_tiers.plan.resolving import every_job_of, suites_of, with_included
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import HardwareSpec, Project
from nox_tiers.project.step_keys import dependencies_of, excuses_of, key_of, named_by


@dataclass(eq=False)
class JobStep:
    """The work of one CI machine: a job, and the jobs of the suites that its suite includes."""

    job: Job
    # These are the step's jobs that have parts to run. `job` is not among them if its suite only
    # includes others.
    members: Sequence[Job]
    after: list[JobStep] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The generated name of the step, which ignores any key that the user gives it."""
        return slug(*self.job.key)

    @property
    def key(self) -> str:
        return key_of(self.job.step) or self.name

    @property
    def names(self) -> set[str]:
        """All the names by which a person may ask for this step, in lower case."""
        names = [self.name, *self.job.key]
        for job in (self.job, *self.members):
            names += filter(None, (job.suite.name, job.suite.group, job.suite.cell_of))
        return {name.lower() for name in names}

    @property
    def own_dependencies(self) -> list[Any]:
        """The `depends_on` entries that the user wrote in the `step=` of any of its jobs."""
        entries: list[Any] = []
        for job in (self.job, *self.members):
            for entry in dependencies_of(job.step):
                if entry not in entries:
                    entries.append(entry)
        return entries

    @property
    def declared_shards(self) -> int | None:
        """The number of shards, or None for shards="auto", whose number depends on the timings."""
        if self.job.shards:
            wanted = [self.job.shards]
        else:
            wanted = [member.shards for member in self.members if member.shards]
        return None if "auto" in wanted else max(map(int, wanted), default=1)

    def shards(
        self, project: Project, estimates: Callable[[str], Estimates], left_out: Container[str] = ()
    ) -> int:
        """Return the number of shards. `left_out` has the tests that selection by usage omits."""
        job = self.job
        budget = job.budget or job.tier.budget
        return self.declared_shards or fewest_shards(
            project, self.members, budget, estimates(job.hardware.name), left_out
        )


def steps_of(
    project: Project,
    tier: str,
    has_machines: Callable[[HardwareSpec], bool] = lambda group: group.is_in_ci,
) -> list[JobStep]:
    """Return the steps of a tier, on the hardware groups that have machines in CI."""
    jobs = every_job_of(project, project.tiers[tier])
    return _as_steps(project, [job for job in jobs if has_machines(job.hardware)])


def _as_steps(project: Project, jobs_of_tier: Sequence[Job]) -> list[JobStep]:
    suites = suites_of(project)
    # A suite with a matrix has no step, so that each of its cells gets a machine of its own.
    jobs = {
        (job.suite.name, job.hardware.name): job for job in jobs_of_tier if not job.suite.matrix
    }
    member_names = {name: with_included(name, suites) for name in suites}
    included = {
        (member, group)
        for (suite, group), job in jobs.items()
        for member in member_names[suite][1:]
        if (member, group) in jobs and _can_answer_for(job, jobs[member, group])
    }
    steps = []
    for (suite, group), job in jobs.items():
        members = [jobs[name, group] for name in member_names[suite] if (name, group) in jobs]
        members = [member for member in members if member.parts]
        if members and (suite, group) not in included:
            steps.append(JobStep(job, members))
    _link(project, steps)
    return steps


def _can_answer_for(includer: Job, included: Job) -> bool:
    """Return whether an included suite may go without a step of its own.

    It may not if the includer's step can be skipped, or can fail softly, where its own could not.
    But if the includer has no tests, its `step=` can only be meant for the suites that it includes.
    """
    return not includer.parts or excuses_of(includer.step) in ({}, excuses_of(included.step))


def _link(project: Project, steps: Sequence[JobStep]) -> None:
    """Fill in each step's `after`, from its suites' `after=` and the user's `depends_on`."""
    by_suite: dict[str, list[tuple[JobStep, Job]]] = {}
    for step in steps:
        for member in step.members:
            by_suite.setdefault(member.suite.name, []).append((step, member))
    by_key = {step.key: step for step in steps}
    for step in steps:
        needed = [by_key[key] for key in map(named_by, step.own_dependencies) if key in by_key]
        own_suites = dict.fromkeys(job.suite.name for job in (step.job, *step.members))
        earlier = [suite for name in own_suites for suite in prerequisites(project, name)]
        for suite in earlier:
            if places := by_suite.get(suite):
                mandatory = [other for other, member in places if not member.optional]
                needed += mandatory or [other for other, _ in places]
            else:  # The suite has no step in this tier, so wait for what it would wait for.
                earlier += [name for name in prerequisites(project, suite) if name not in earlier]
        # The run on a machine orders that machine's suites itself. So a step never waits for one of
        # its own suites, not even where that suite also has a step on another hardware group.
        step.after = [
            other for other in dict.fromkeys(needed) if other.job.suite.name not in own_suites
        ]


def in_order(steps: Sequence[JobStep]) -> list[JobStep]:
    """Return the steps as declared, except that each comes after those that it waits for."""
    try:
        TopologicalSorter({step: step.after for step in steps}).prepare()
    except CycleError as error:
        cycle = " -> ".join(str(step.job.key) for step in reversed(error.args[1]))
        raise UserError(
            f"these steps would wait for each other: {cycle}; an included suite runs in its "
            "includer's step, so move one out of includes=, or drop one after="
        ) from None
    ordered: dict[JobStep, None] = {}
    pending = list(reversed(steps))
    while pending:
        if waiting := [other for other in pending[-1].after if other not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def decide_step(step: JobStep, changes: Changes) -> Decision:
    """Decide whether a step runs, which it does if the change affects any of its jobs."""
    jobs = list(step.members)
    # A suite that only includes others adds a reason to run only if it has `sources` of its own.
    if not step.job.parts and step.job.sources:
        jobs.append(step.job)
    decisions = {job: decide_job(job, changes) for job in jobs}
    job = next((job for job in jobs if decisions[job].runs), jobs[0])
    runs, reason = decisions[job]
    return Decision(runs, reason if job.key == step.job.key else f"for {job.suite.name}, {reason}")


def with_what_they_need(decisions: Mapping[JobStep, Decision]) -> dict[JobStep, Decision]:
    """Return the decisions, changed so that every step which a running step waits for runs too."""
    decided = dict(decisions)
    running = [step for step, decision in decided.items() if decision.runs]
    for step in running:
        for other in step.after:
            if not decided[other].runs:
                decided[other] = Decision(True, f"{step.job.suite.name} runs after it")
                running.append(other)
    return decided


def decide_jobs(project: Project, jobs: Sequence[Job], changes: Changes) -> dict[Job, Decision]:
    """Decide the jobs of a local run. A job runs if it would in a pipeline of just these jobs."""
    decisions = {job: decide_job(job, changes) for job in jobs}
    for tier in dict.fromkeys(job.tier.name for job in jobs):
        steps = steps_for(project, tier, jobs)
        decided = with_what_they_need({step: decide_step(step, changes) for step in steps})
        for step, decision in decided.items():
            if decision.runs:
                decisions |= {job: decision for job in step.members if not decisions[job].runs}
    return decisions


def steps_for(project: Project, tier: str, jobs: Iterable[Job]) -> list[JobStep]:
    """Return the steps that a pipeline of just these jobs would have in this tier."""
    in_tier = [job for job in jobs if job.tier.name == tier]
    groups = {job.hardware.name for job in in_tier}
    # A suite that only includes others has no job to run, but its members share its step.
    declared = every_job_of(project, project.tiers[tier])
    includers = [job for job in declared if not job.parts and job.hardware.name in groups]
    return _as_steps(project, in_tier + includers)
