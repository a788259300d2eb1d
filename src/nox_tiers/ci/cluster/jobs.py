"""Plans the jobs that a cluster gets: one for each shard of each step, as in a pipeline."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from nox_tiers.ci.launching import timeout_minutes
from nox_tiers.errors import UserError
from nox_tiers.plan.job import Job, Shard
from nox_tiers.plan.placing import family_of, size_of
from nox_tiers.plan.steps import JobStep, in_order, steps_for
from nox_tiers.project.specs import AS_FOUND, ClusterSpec, HardwareSpec, Project

_CORES_FOR_A_GPU = 2
_CORES_OF_A_CPU_GROUP = 2
_ASKS_FOR_GPUS = re.compile(r"(?<!\S)(--gpus|-G|--(gres|tres-per-task)[= ]\S*gpu)")
_CORE_OPTIONS = ("--cpus-per-", "-c", "--mincpus", "--exclusive")


@dataclass(frozen=True, eq=False)
class ClusterJob:
    """One shard of one step."""

    step: str
    shard: Shard
    group: HardwareSpec
    members: Sequence[Job]
    after: tuple[str, ...]  # These steps must have passed first.
    options: tuple[str, ...]  # These are for sbatch.

    @property
    def name(self) -> str:
        return f"{self.step}.{self.shard.id}" if self.shard.total > 1 else self.step

    @property
    def tier(self) -> str:
        return self.members[0].tier.name


def groups_on(project: Project, cluster: ClusterSpec) -> list[HardwareSpec]:
    """Return the hardware groups whose machines are in this cluster."""
    if not project.hardware:
        return [AS_FOUND]
    if groups := [group for group in project.hardware.values() if group.cluster == cluster.name]:
        return groups
    raise UserError(
        f"{project.place_of('Cluster', cluster.name)} has no hardware group; give "
        f'cluster="{cluster.name}" to each Hardware whose machines are there'
    )


def without_counterparts(jobs: Sequence[Job], groups: Sequence[HardwareSpec]) -> list[Job]:
    """Drop the jobs on other hardware whose tests will all run on these groups anyway.

    Two kinds of job on other hardware stay, to be reported as unavailable: those whose suite does
    not run on these groups at all, and those on a larger or smaller group of the same accelerator.
    Such groups share a suite's tests out, so each has tests that the others do not run.
    """
    there = [job for job in jobs if job.hardware in groups]
    suites = {job.key[:2] for job in there}
    sizes: dict[object, set[object]] = {}
    for job in there:
        sizes.setdefault(family_of(job), set()).add(size_of(job))
    return [
        job
        for job in jobs
        if job.hardware in groups
        or job.key[:2] not in suites
        or size_of(job) not in sizes.get(family_of(job), [size_of(job)])
    ]


def plan_jobs(
    project: Project, cluster: ClusterSpec, jobs: Sequence[Job], shards: Callable[[JobStep], int]
) -> list[ClusterJob]:
    """Return the cluster's jobs, each after those that it waits for."""
    tiers = dict.fromkeys(job.tier.name for job in jobs)
    planned = []
    for step in chain.from_iterable(in_order(steps_for(project, tier, jobs)) for tier in tiers):
        group, total = step.job.hardware, 1 if cluster.slurm is None else shards(step)
        nodes = max(part.nodes for job in step.members for part in job.parts)
        options = sbatch_options(cluster, group, nodes, timeout_minutes(step))
        after = tuple(other.name for other in step.after)
        planned += [
            ClusterJob(step.name, Shard(number, total), group, step.members, after, options)
            for number in range(total)
        ]
    return planned


def sbatch_options(
    cluster: ClusterSpec, group: HardwareSpec, nodes: int = 1, minutes: int | None = None
) -> tuple[str, ...]:
    """Return the options of one job. The user's come last, and so replace ours."""
    if cluster.slurm is None:
        return ()
    given = (*cluster.slurm, *group.slurm)
    ours = [f"--nodes={nodes}", "--ntasks-per-node=1"]
    if nodes > 1:  # If one node fails, nox reports that with the node's log.
        ours.append("--no-kill")
    if minutes:
        ours.append(f"--time={minutes}")
    if group.accelerator and not _ASKS_FOR_GPUS.search(" ".join(given)):
        # A --gres of the user's, for something else, would replace ours.
        has_gres = any(word.partition("=")[0] == "--gres" for word in given)
        ours.append(f"{'--gpus-per-node=' if has_gres else '--gres=gpu:'}{group.devices or 1}")
    if not any(word.startswith(_CORE_OPTIONS) for word in given):  # Slurm's default is one core.
        if group.accelerator:
            cores = _CORES_FOR_A_GPU * (group.devices or 1)
        else:
            cores = group.devices or _CORES_OF_A_CPU_GROUP
        ours.append(f"--cpus-per-task={cores}")
    return (*ours, *given)
