"""Writes the first line of a verdict, which says whether to fix, rebase, retry or wait."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.plan.job import JobKey
from nox_tiers.results.outcomes import PASSING
from nox_tiers.results.result import Comparison, Result, Row, StepEnd
from nox_tiers.terminal_text import one_line
from nox_tiers.units import count_of
from nox_tiers.wording import listing

_MOST_NAMED = 2


def headline(result: Result, plan: BuildPlan) -> str:
    """Return the verdict's first line.

    Of several problems, it names one that needs a change to the code before one that a retry fixes.
    """
    assert result.build
    ends = result.build.steps
    if result.status == "passed":
        return _nothing_failed(result, plan, ends)
    places = _Places(result, plan)
    comparison = result.comparison or Comparison("")
    failing = result.failed_rows
    newly_failing = set(comparison.newly_failing)
    if new := [row for row in failing if row.id in newly_failing or not result.comparison]:
        return _new_failures(new, comparison, places, plan) + _never_ran(ends, places.keys_of(new))
    with_failing_tests = places.keys_of(failing)
    if failed := [
        end for end in ends if end.ending == "failed" and end.key not in with_failing_tests
    ]:
        return _failed_step(failed[0], ends, places, plan)
    if failing:
        return _old_failures(failing, comparison, places, plan)
    if lost := [end for end in ends if end.ending == "lost"]:
        return _lost_steps(lost, ends, places)
    awaited = {step.key for step in plan.steps if step.is_awaited}
    if unfinished := [end for end in ends if end.ending == "not finished" and end.key in awaited]:
        return f"Wait: {places.what_happened(unfinished[0])} Then retry this verdict."
    is_worth_a_retry = result.faults and all(fault.retry for fault in result.faults)
    return f"{'Retry' if is_worth_a_retry else 'Fix'}: {_sentence(result.reason)}"


def not_judged(result: Result, plan: BuildPlan) -> str:
    """Return a phrase for the steps that the verdict cannot judge, or "" if it knows of none.

    A step's outcome does not cover the steps that it uploaded, and the agent cannot list those. Nor
    can it be asked about a step whose key the upload has changed. So the build may be red although
    the verdict finds nothing wrong.
    """
    assert result.build
    uploaders = {step.key for step in plan.raw if step.uploads_steps}
    started = [end.key for end in result.build.steps if end.ending not in ("held", "skipped")]
    if keys := [key for key in started if key in uploaders]:
        return f"the steps that {_few(keys)} uploaded"
    raw = {step.key for step in plan.raw}
    if keys := [end.key for end in result.build.steps if "$" in end.key and end.key in raw]:
        return f"{_few(keys)}, since a step's key must have no variable in it"
    return ""


def _nothing_failed(result: Result, plan: BuildPlan, ends: Sequence[StepEnd]) -> str:
    if unseen := not_judged(result, plan):
        return (
            f"Check the build's page: this verdict cannot judge {unseen}. No other step has failed."
        )
    steps, tests = Counter(end.ending for end in ends), Counter(row.outcome for row in result.tests)
    ran = count_of(steps["passed"] + steps["excused"], "step")
    if result.tests:
        passed = sum(tests[outcome] for outcome in PASSING)
        sentences = [f"Passed: {count_of(passed, 'test')} in {ran}."]
    elif steps["passed"]:
        sentences = [f"Passed: {ran}, with no tests of nox-tiers."]
    else:
        sentences = ["Passed: no step had to run."]
    if count := tests["flaky"]:
        sentences.append(f"{count_of(count, 'test')} passed only on a later attempt.")
    if count := tests["quarantined"]:
        sentences.append(f"{count_of(count, 'test')} failed under a quarantine or a soft_fail.")
    if result.tests and (count := steps["held"] + steps["skipped"]):
        sentences.append(f"{count_of(count, 'step')} did not have to run.")
    if count := steps["not finished"]:
        sentences.append(f"{count_of(count, 'step')} had not finished, and will be judged later.")
    # A raw step may have uploaded steps in a way that we cannot detect, as through a plugin.
    raw = {step.key for step in plan.raw}
    if any(end.key in raw and end.ending in ("passed", "excused") for end in ends):
        sentences.append("This does not cover any steps that a raw step may have uploaded.")
    return " ".join(sentences)


def _new_failures(
    rows: Sequence[Row], comparison: Comparison, places: _Places, plan: BuildPlan
) -> str:
    """Return the line for failures that the history does not have."""
    if plan.is_of_default_branch:
        return f"Fix the default branch: {places.failing(rows)}.{_last_passed(rows, comparison)}"
    # Only a pass at the merge base itself proves that the change is to blame.
    passed_before = [row for row in rows if row.id in comparison.last_passed]
    if comparison.is_merge_base and passed_before:
        return f"Fix your change: {places.failing(passed_before)}, and not at your merge base."
    line = f"Fix: {places.failing(rows)}."
    if comparison.is_merge_base:
        return f"{line} That is new, or did not run at your merge base."
    if comparison.base:
        return f"{line} Your merge base has no result, so the cause may be on the default branch."
    return line


def _old_failures(
    rows: Sequence[Row], comparison: Comparison, places: _Places, plan: BuildPlan
) -> str:
    """Return the line for failures that the history has too."""
    failing = places.failing(rows)
    if plan.is_of_default_branch:
        return f"Fix the default branch: {failing}, as before.{_last_passed(rows, comparison)}"
    where = "at your merge base" if comparison.is_merge_base else "on the default branch"
    if set(comparison.mended_since).issuperset(row.id for row in rows):
        where = "at your merge base" if comparison.is_merge_base else "before your merge base"
        return f"Rebase: {failing}, and {where} too. The default branch has the fix."
    move = "Wait for a fix, then rebase" if comparison.is_merge_base else "Wait for a fix"
    return f"{move}: {failing}, and {where} too."


def _failed_step(end: StepEnd, ends: Sequence[StepEnd], places: _Places, plan: BuildPlan) -> str:
    """Return the line for a step that failed without a failing test."""
    what = places.what_happened(end) + _never_ran(ends, {end.key})
    if any(step.key == end.key for step in plan.raw):
        # The service reports the same outcome for a failed command and for a lost agent.
        return (
            f"Fix or retry: {what} Its log shows whether its command failed or its agent was lost."
        )
    return f"Fix: {what} See its log."


def _lost_steps(lost: Sequence[StepEnd], ends: Sequence[StepEnd], places: _Places) -> str:
    keys = [end.key for end in lost]
    others = f" Retry {_few(keys[1:])} too." if len(keys) > 1 else ""
    return (
        f"Retry: {places.what_happened(lost[0])}{others}{_never_ran(ends, set(keys))} "
        "Check the log first, in case the cause is a wrong command or setting."
    )


def _last_passed(rows: Sequence[Row], comparison: Comparison) -> str:
    tests = list(dict.fromkeys(row.id for row in rows))
    known = [test for test in tests if test in comparison.last_passed]
    if not known:
        return ""
    subject = "It" if len(tests) == 1 else one_line(known[0], 200)
    return f" {subject} last passed at commit {comparison.last_passed[known[0]]}."


def _never_ran(ends: Sequence[StepEnd], causes: set[str]) -> str:
    stopped = [end.key for end in ends if end.ending == "never ran" and end.cause in causes]
    return f" So {_few(stopped)} never ran." if stopped else ""


def _few(names: Sequence[str]) -> str:
    return listing(names, most=_MOST_NAMED)


def _sentence(text: str) -> str:
    return one_line(text, 400).rstrip(".") + "."


class _Places:
    """Names the step, and the shard, in which something happened."""

    def __init__(self, result: Result, plan: BuildPlan) -> None:
        self._run_infos = {run.info.id: run.info for run in result.runs}
        self._jobs = {job.key: job for job in plan.jobs}
        self._by_member = {member: job for job in plan.jobs for member in job.members}

    def what_happened(self, end: StepEnd) -> str:
        """Return a sentence such as "the step x (shard 2/2) left no result."."""
        return f"the step {self._name(end.key, end.shards)} {_sentence(end.detail)}"

    def keys_of(self, rows: Sequence[Row]) -> set[str]:
        """Return the keys of the steps that ran these tests."""
        return {job.key for row in rows if (job := self._job_of(row))}

    def failing(self, rows: Sequence[Row]) -> str:
        """Return a clause such as "a.py::test_x fails in the step y"."""
        shards_by_step: dict[str, set[int]] = {}
        for row in rows:
            if job := self._job_of(row):
                shards = shards_by_step.setdefault(job.key, set())
                if (info := self._run_infos.get(row.run)) and info.num_shards > 1:
                    shards.add(info.shard_id)
        tests = list(dict.fromkeys(map(_subject_of, rows)))
        clause = f"{_few(tests)} {'fails' if len(tests) == 1 else 'fail'}"
        steps = [self._name(key, sorted(shards)) for key, shards in shards_by_step.items()]
        if not steps:
            return clause
        return f"{clause} in the {'step' if len(steps) == 1 else 'steps'} {_few(steps)}"

    def _job_of(self, row: Row) -> PlannedJob | None:
        return self._by_member.get(JobKey(row.tier, row.suite, row.hardware))

    def _name(self, key: str, shards: Sequence[int]) -> str:
        """Return a step's key with its shards, counted from 1 as in the service's labels."""
        job = self._jobs.get(key)
        if not shards or not job or not job.shards:
            return key
        numbers = listing((f"{shard + 1}/{job.shards}" for shard in shards), most=4)
        return f"{key} ({'shard' if len(shards) == 1 else 'shards'} {numbers})"


def _subject_of(row: Row) -> str:
    """Return what failed. A row without "::" is a file or folder that could not be collected."""
    name = one_line(row.id, 200)
    return name if "::" in row.id else f"the collection of {name}"
