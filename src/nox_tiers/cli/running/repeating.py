"""Running tests again and again to learn why one fails: --until-fail and --find-polluter."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nox_tiers.cli.running.folders import empty_folder
from nox_tiers.cli.running.preparing import with_jobs
from nox_tiers.cli.running.runner import secrets_of
from nox_tiers.errors import UserError
from nox_tiers.plan.job import Part
from nox_tiers.plan.polluters import SearchEnd, find_polluters
from nox_tiers.plan.replay import Replay
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.paths import file_of
from nox_tiers.results.outcomes import FAILED_ONCE, PASSING
from nox_tiers.results.rerun import RerunCommands, plain_pytest
from nox_tiers.results.result import Result, Row
from nox_tiers.seeds import fresh_seeds
from nox_tiers.terminal_text import one_line, show
from nox_tiers.units import count_of


class Round(NamedTuple):
    """One of the repeated runs, which has ended but has not been published yet."""

    result: Result
    publish: Callable[[Path], int]  # This takes the run's folder, and returns the exit status.


RunOnce = Callable[[Plan, Path], Round]


def until_fail(plan: Plan, times: int, out: Path, run: RunOnce) -> int:
    """Run the plan up to `times` times, until a test fails, and return the exit status.

    Only the last run is kept. A failure counts even if a rerun or a quarantine excuses it.
    """
    for number in range(1, times + 1):
        empty_folder(out)
        result, publish = run(plan, out)
        if not plan.replay:  # A reproduced run keeps the seeds that were recorded.
            plan = replace(plan, seeds=fresh_seeds())
        failed = [row for row in result.tests if row.outcome in FAILED_ONCE]
        if failed or result.status != "passed":
            status = publish(out)
            cause = f"{one_line(failed[0].id)} failed" if failed else one_line(result.reason)
            show(f"Stopped in run {number:,} of {times:,}: {cause}")
            return status or 1
        show(f"Run {number:,} of {times:,} passed")
    status = publish(out)
    show(f"No test failed in {count_of(times, 'run')}")
    return status


class _NoAnswer(Exception):
    """A run ended without showing whether the test fails. The message says why."""


class PolluterSearch:
    """Finds which earlier tests make a test fail, by running it after fewer and fewer of them.

    plan/polluters.py chooses the tests of each run. The last run in which the test failed is kept
    in the folder `out`.
    """

    def __init__(self, plan: Plan, out: Path, run: RunOnce) -> None:
        assert plan.replay
        [rows] = plan.replay.workers
        *self._earlier, self._test = rows
        self._plan, self._out, self._run = plan, out, run
        self._runs = 0
        self._kept: Round | None = None
        self._job = next(job for job in plan.jobs if job.key == self._test.job_key)
        self._part = next(part for part in self._job.parts if part.index == self._test.part)
        if self._part.command:
            raise UserError(
                f"{self._test.id} is a command, and shares no process; leave out --find-polluter"
            )

    def search(self) -> int:
        """Run the search, print what it found, and return the exit status."""
        try:
            answer = find_polluters(len(self._earlier), self._fails_after)
            explanation = self._explain(answer)
        except _NoAnswer as why:
            answer, explanation = None, f"The search stopped, since {why}."
        assert self._kept
        status = self._kept.publish(self._out)
        show(f"\n{explanation}")
        if answer and answer.verdict == "passes":
            return status
        return status or 1

    def _fails_after(self, positions: Sequence[int]) -> bool:
        rows = [self._earlier[position] for position in positions]
        how = f"after {count_of(len(rows), 'test')}" if rows else "alone"
        return self._fails(rows, self._part, how)

    def _plan_for(self, earlier: Sequence[Row], part: Part) -> Plan:
        """Return a plan that runs the earlier tests and then the test, with `part` as its part."""
        # An -x in the project's settings must not stop the run before it reaches the test.
        part = replace(part, args=(*part.args, "--maxfail=0"))
        parts = tuple(part if other is self._part else other for other in self._job.parts)
        jobs = [job for job in self._plan.jobs if job is not self._job]
        plan = with_jobs(self._plan, [*jobs, replace(self._job, parts=parts)])
        return replace(plan, replay=Replay(((*earlier, self._test),)))

    def _fails(self, earlier: Sequence[Row], part: Part, how: str) -> bool:
        """Run the test after `earlier`, and return whether it failed. `how` describes the run."""
        plan = self._plan_for(earlier, part)
        self._runs += 1
        with tempfile.TemporaryDirectory(prefix="nox-tiers-") as folder:
            ended = self._run(plan, Path(folder))
            outcomes = {row.key: row.outcome for row in ended.result.tests if row.worker}
            outcome = outcomes.get(self._test.key)
            is_answer = (
                outcome in FAILED_ONCE | PASSING
                and ended.result.status != "interrupted"
                and all(row.key in outcomes for row in earlier)
            )
            if outcome in FAILED_ONCE or not is_answer or not self._kept:
                empty_folder(self._out)
                shutil.copytree(
                    folder, self._out, dirs_exist_ok=True, copy_function=shutil.copyfile
                )
                self._kept = ended
        if outcome == "skipped":
            raise _NoAnswer(f"{one_line(self._test.id)} skipped {how}")
        if not is_answer:
            raise _NoAnswer(f"run {self._runs} was incomplete")
        show(f"Run {self._runs}: {outcome} {how}")
        return outcome in FAILED_ONCE

    def _explain(self, answer: SearchEnd) -> str:
        assert self._kept
        test = one_line(self._test.id)
        again = RerunCommands(self._kept.result).until_fail(self._test)
        if answer.verdict == "passes":
            return (
                f"{test} does not fail here, in the same order as there. The cause may be chance, "
                f"the machine, or a test in another worker. To repeat it:\n{again}"
            )
        if answer.verdict == "unsteady":
            return f"{test} both failed and passed after the same tests, so it is flaky:\n{again}"
        if answer.verdict == "fails alone":
            own_file = replace(self._part, narrowing=(file_of(self._test.id),))
            if self._job.suite.isolate or self._fails((), own_file, "with no other file imported"):
                line = self._pytest_line([self._test])
                return f"{test} fails alone, even with no other test file imported:\n{line}"
            return (
                f"{test} fails alone, but passes if only its own file is imported. Every worker "
                "imports every test file, so look for one that changes shared state as it is "
                'imported, or give the suite isolate="file".'
            )
        polluters = [self._earlier[position] for position in answer.polluters]
        which = "this test" if len(polluters) == 1 else f"these {len(polluters)} tests together"
        lines = [f"Found in {self._runs} runs: {test} passes alone, and fails after {which}:"]
        lines += [f"  {one_line(row.id)}" for row in polluters]
        return "\n".join([*lines, self._pytest_line([*polluters, self._test])])

    def _pytest_line(self, rows: Sequence[Row]) -> str:
        return secrets_of(self._plan).hide(plain_pytest(self._part, [row.id for row in rows]))
