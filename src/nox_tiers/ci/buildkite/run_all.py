"""Handles the block that runs all held steps at once.

Each held job already waits behind a block of its own, and a step cannot wait for either of two
blocks. So the step behind the run-all block uploads a copy of each held job, under another key.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from nox_tiers.ci.buildkite import agent
from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.project.paths import slug


def block_key(plan: BuildPlan) -> str:
    return f"run-all_{slug(*plan.tiers)}"


def upload_key(plan: BuildPlan) -> str:
    return f"{block_key(plan)}_upload"


def jobs_to_offer(plan: BuildPlan) -> list[PlannedJob]:
    """Return the jobs that the run-all block starts. A single held job needs no such block."""
    jobs = [job for job in plan.jobs if job.is_held and not job.gates]
    return jobs if len(jobs) > 1 else []


def with_new_copies(plan: BuildPlan) -> BuildPlan:
    """Return the plan in which all held jobs run: as copies, unless they have already started."""
    held = jobs_to_offer(plan)
    # A job whose state is unknown is copied too, since running it twice only costs time.
    copied = [job for job in held if agent.state_of(job.key) in ("waiting", "unknown")]
    return _with_started(plan, {job.name for job in held}, copied, is_judged_later=False)


def with_uploaded_copies(plan: BuildPlan) -> BuildPlan:
    """Return the plan with the copies that the build has by now in place of their held jobs.

    Every verdict uses this, so that none can post a result that overlooks the copies.
    """
    held = jobs_to_offer(plan)
    if not held or agent.state_of(upload_key(plan)) == "waiting":
        return plan
    copied = [job for job in held if agent.state_of(_key_of_copy(job)) != "unknown"]
    return _with_started(plan, {job.name for job in copied}, copied, is_judged_later=True)


def _key_of_copy(job: PlannedJob) -> str:
    return f"{job.name}_all"


def _with_started(
    plan: BuildPlan, names: Collection[str], copied: Collection[PlannedJob], is_judged_later: bool
) -> BuildPlan:
    """Return the plan in which the named jobs are not held, and the copied ones have new keys."""
    new_keys = {job.key: _key_of_copy(job) for job in copied}
    jobs = []
    for job in plan.jobs:
        if job.name in names:
            job = replace(
                job,
                key=new_keys.get(job.key, job.key),
                after=tuple(new_keys.get(key, key) for key in job.after),
                is_held=False,
                is_judged_later=is_judged_later,
                reason="someone asked for all held steps",
            )
        jobs.append(job)
    return replace(plan, jobs=tuple(jobs))
