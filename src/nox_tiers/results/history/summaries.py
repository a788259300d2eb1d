"""Cutting a result down for the store, and using its summary to avoid reading it.

The store gets two versions of each result: the result without its output, and a small summary.
A search, such as the one for a test's last pass, reads many summaries and only a few results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from nox_tiers.digests import digest
from nox_tiers.project.paths import PathIndex, file_of
from nox_tiers.results.conditions import significant_arguments
from nox_tiers.results.history.files import FORMAT
from nox_tiers.results.history.format import Failure, MachineTime, Summary
from nox_tiers.results.outcomes import FAILED_ONCE, FAILING, PASSING
from nox_tiers.results.result import Result, Row, Run, RunInfo

_MOST_FAILURES = 200  # A run with more is broken, and says nothing about flaky tests.
_MOST_RESULTS = 20  # The search for last passes stops after these, since a new test has none.

Read = Callable[[Sequence[str]], Mapping[str, Result]]  # This fetches results by their names.


def is_whole(result: Result, *, is_build: bool = False) -> bool:
    """Return whether every test of the result's tiers ran, and nothing narrowed or stopped it.

    A build is made of pieces, but its verdict has already checked that none is missing.
    """
    if not result.runs or result.faults:
        return False
    for run in result.runs:
        info = run.info
        if info.is_narrowed_by_user or info.swaps or info.held:
            return False
        if any(part.held for part in run.digests):
            return False
        if not is_build and (info.is_piece_of_tier or info.num_shards > 1 or not info.is_of_tier):
            return False
    for row in result.tests:
        # A failure without an attempt, such as a file that did not import, kept tests from running.
        if row.outcome == "not_run" or (row.outcome in FAILING and not row.attempts):
            return False
        if row.resumed and not is_build:
            return False
    return True


def without_output(result: Result) -> Result:
    """Remove whatever may contain a secret. A store is kept for a long time, and read by many."""
    rows = tuple(replace(row, message="", properties=()) for row in result.tests)
    runs = tuple(
        replace(run, info=_without_arguments(run.info), written=(), coverage=(), surroundings=None)
        for run in result.runs
    )
    return replace(result, tests=rows, runs=runs, faults=(), notes=(), reason="", comparison=None)


def _without_arguments(info: RunInfo) -> RunInfo:
    """Replace the arguments by digests, because any of them may be a secret.

    A digest is long enough to tell runs apart, and too short to confirm a guess at a secret.
    """

    def short_digest(*words: str) -> tuple[str, ...]:
        if not any(words):
            return ()
        return (digest((info.code, words))[:4],)

    return replace(
        info,
        data={},
        pytest_args=short_digest(*significant_arguments(info.pytest_args)),
        filters=short_digest(*info.filters),
        addopts="".join(short_digest(*significant_arguments(info.addopts.split()))),
    )


def summary_of(result: Result, *, whole: bool, in_ci: bool) -> Summary:
    infos = [run.info for run in result.runs]
    failures = [
        Failure(row.id, row.outcome, row.run)
        for row in result.tests
        if row.outcome in FAILED_ONCE and not row.resumed
    ]
    return Summary(
        FORMAT,
        min(info.began for info in infos),
        next((info.commit for info in infos if info.commit), ""),
        in_ci,
        whole,
        result.tiers,
        result.suites,
        tuple(time for run in result.runs for time in _machine_times(run)),
        tuple(failures) if len(failures) <= _MOST_FAILURES else (),
        result.savings and replace(result.savings, reasons={}),
    )


def _machine_times(run: Run) -> Iterator[MachineTime]:
    """Divide a run's time among its suites, in proportion to the time of their processes."""
    # Each suite starts with a tiny time, so that the division is even if no process ever ran.
    busy = dict.fromkeys(((job.suite, job.hardware) for job in run.info.jobs), 1e-9)
    for span in run.spans:
        if (job := (span.suite or "", span.hardware or "")) in busy:
            busy[job] += span.end - span.start
    for job, seconds in busy.items():
        share = round(run.seconds * seconds / sum(busy.values()), 3)
        yield MachineTime(run.info.id, run.info.code, *job, share, run.info.gpus)


def last_passes(
    failing: Sequence[Row], summaries: Mapping[str, Summary], read: Read
) -> dict[str, str]:
    """Return the last commit at which each failing test passed, by the test's id."""
    commits: dict[str, str] = {}
    results_left = _MOST_RESULTS
    for name, summary in sorted(summaries.items(), key=lambda item: -item[1].began):
        failed_there = {test.id for test in summary.failures if test.outcome not in PASSING}
        wanted = [
            row
            for row in failing
            if row.id not in commits and row.id not in failed_there and summary.has_tier(row.tier)
        ]
        if not summary.commit or not wanted:
            continue
        for result in read([name]).values():
            commits |= {row.id: summary.commit for row in passing_in(result, wanted)}
        results_left -= 1
        if not results_left:
            break
    return commits


def passing_in(result: Result, failures: Sequence[Row]) -> Iterator[Row]:
    """Yield the failures that pass in this other result, in the same tier, suite and hardware.

    Some failures stand for many tests: a file or folder that did not import, or a suite's setup.
    Such a failure has no row where all goes well, so it passes if any of its tests does.
    """
    outcomes = {row.key[:4]: row.outcome for row in result.tests}
    passed_files: dict[tuple[str, ...], set[str]] = {}
    for row in result.tests:
        if row.outcome in PASSING:
            passed_files.setdefault(row.job_key, set()).add(file_of(row.id))
    files_by_job = {job: PathIndex(files) for job, files in passed_files.items()}
    for failure in failures:
        files = files_by_job.get(failure.job_key, PathIndex(()))
        if outcome := outcomes.get(failure.key[:4]):
            passes = outcome in PASSING
        elif failure.is_of_whole_part:
            passes = bool(files)
        else:
            passes = "::" not in failure.id and bool(files.under(failure.id))
        if passes:
            yield failure
