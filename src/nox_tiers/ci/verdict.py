"""Joins the results of a build's jobs into one verdict.

The results are compared with the plan, so a job that is missing makes the build red.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nox_tiers.ci.handover import Gathered
from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.ci.step_ends import JudgedStep, StepFate, judge_steps
from nox_tiers.ci.timing import BuildClock
from nox_tiers.results.joining import merge
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import BuildEnd, Fault, Result, StepEnd
from nox_tiers.usage.savings import with_left_out_steps


def absent_jobs(plan: BuildPlan, results: Sequence[Result]) -> list[str]:
    """Return the keys of the jobs that the plan expects, and of which there is no whole run."""
    return [
        judged.step.key
        for judged in judge_steps(plan, results, {})
        if judged.fate in (StepFate.NO_RESULT, StepFate.NARROWED) and not judged.runs
    ]


def judge_build(gathered: Gathered, how_held: str = "held") -> Result:
    """Return the result of a whole build. Its headline is left empty: that needs the history."""
    plan = gathered.plan
    steps = judge_steps(plan, gathered.results, gathered.states)
    runs = {judged.step.key: judged.runs for judged in steps if isinstance(judged.step, PlannedJob)}
    without_runs = [job for job in plan.jobs if not runs[job.key]]
    results = list(_results_that_count(gathered.results, steps))
    faults = [fault for judged in steps for fault in _faults_of(judged)]
    held_suites = {suite for job in without_runs for suite in job.suites}
    merged = merge(results, faults, may_be_empty=not results, held_suites=held_suites)
    # The service may report a failed job although all results pass. That fails the build. If the
    # build is red anyway, the service's report would only repeat it.
    if gathered.doubts and merged.status == "passed":
        doubts = [Fault(doubt, retry=True) for doubt in gathered.doubts]
        merged = merge(results, doubts, may_be_empty=True)
    clock = BuildClock(plan, runs)
    ends = [judged.as_recorded(clock.seconds_of(judged.step.key)) for judged in steps]
    held_lines = filter(None, (_held_line(judged, how_held) for judged in steps))
    spared = [job.spared for job in without_runs if job.spared]
    return replace(
        merged,
        tiers=tuple(map(clock.with_queue, merged.tiers)),
        held=(*merged.held, *held_lines),
        notes=tuple(dict.fromkeys([*merged.notes, *_false_starts(gathered.results), *plan.notes])),
        savings=with_left_out_steps(merged, spared, plan.planned_at or time.time()),
        build=_build_end(plan, ends, gathered.results),
    )


def _results_that_count(results: Sequence[Result], steps: Sequence[JudgedStep]) -> Iterator[Result]:
    jobs = {judged.step.name: judged for judged in steps if isinstance(judged.step, PlannedJob)}
    for result in results:
        if not result.runs and any(fault.step for fault in result.faults):
            continue  # That attempt could not start, which `_false_starts` reports.
        judged = jobs.get(result.runs[0].info.step) if len(result.runs) == 1 else None
        fate = judged.fate if judged else None
        if fate in (StepFate.RUNNING, StepFate.NOT_STARTED, StepFate.SOFT_FAILED):
            continue  # `merge` would report the shards that have left no result as missing.
        yield _with_failures_excused(result) if fate is StepFate.TESTS_SOFT_FAILED else result


def _faults_of(judged: JudgedStep) -> Iterator[Fault]:
    """Yield what is wrong with a step, except what its results show, such as a failed test."""
    step, runs = judged.step, judged.runs
    is_unfinished = judged.ending == "not finished"
    is_red = judged.has_failed or (is_unfinished and step.is_awaited)
    what_happened = f"the step {step.key} {judged.detail}"
    if not isinstance(step, PlannedJob):
        if is_red:
            yield Fault(what_happened, step=step.key)
        return
    job = f"{step.job} in {step.job.tier}"
    if is_red and (is_unfinished or not runs):
        yield Fault(f"{job} is missing: {what_happened}", step=step.key)
    elif judged.ending == "lost":
        yield Fault(what_happened, step=step.key)
    if runs and runs[0].info.step and step.shards not in (None, runs[0].info.num_shards):
        shards = runs[0].info.num_shards
        yield Fault(f"{job} ran in {shards} shards, not {step.shards}; start a new build")


def _held_line(judged: JudgedStep, how_held: str) -> str | None:
    """Return the line that lists a step which has not passed, and does not fail the build."""
    step, fate = judged.step, judged.fate
    job = step.job if isinstance(step, PlannedJob) else None
    name = f"{job} in {job.tier}" if job else step.key
    if fate is StepFate.HELD:
        return f"{name}: {how_held.format(suite=job.suite) if job else 'waits behind a block'}"
    if judged.ending == "not finished" and not step.is_awaited:
        return f"{name}: {judged.detail}; a later verdict judges the step {step.key}"
    if fate is StepFate.SKIPPED and job:
        return f"{name}: skipped by its own condition"
    if fate is StepFate.SOFT_FAILED:
        return f"{name}: did not pass, which its soft_fail allows"
    return None


def _false_starts(results: Iterable[Result]) -> Iterator[str]:
    """Yield a note for each attempt of a step that could not start."""
    for result in results:
        for fault in result.faults:
            if fault.step and not result.runs:
                yield f"an attempt of {fault.step} could not start, since {fault.message}"


def _with_failures_excused(result: Result) -> Result:
    """Return the result of a step with soft_fail, changed so that it cannot fail the verdict."""
    rows = []
    for row in result.tests:
        if row.outcome in FAILING or row.outcome == "not_run":
            message = f"Its step has soft_fail.\n{row.message}"
            row = replace(row, outcome="quarantined", message=message)
        rows.append(row)
    notes = (*result.notes, *(fault.message for fault in result.faults))
    runs = tuple(replace(run, interrupted=False) for run in result.runs)
    return replace(result, tests=tuple(rows), faults=(), notes=notes, runs=runs)


def _build_end(plan: BuildPlan, ends: Iterable[StepEnd], results: Iterable[Result]) -> BuildEnd:
    """Return the build's steps, time and cost. Every attempt counts, since each used a machine."""
    prices = {job.name: job.hourly_cost for job in plan.jobs}
    attempts = {run.info.id: run for result in results for run in result.runs}.values()
    costs = [run.seconds / 3600 * price for run in attempts if (price := prices.get(run.info.step))]
    return BuildEnd(
        "",
        tuple(ends),
        seconds=plan.planned_at and round(max(0.0, time.time() - plan.planned_at), 3),
        machine_seconds=round(sum(run.seconds for run in attempts), 3),
        cost=round(sum(costs), 4) if costs else None,
    )
