"""Finding the tests that both failed and passed under the same conditions, in the same job.

Such a test is polluted if it failed only when certain other tests had run before it in its worker.
Otherwise it is flaky.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import cache

from nox_tiers.project.specs import Project
from nox_tiers.results.agreement import arguments_of, conditions_by_part
from nox_tiers.results.conditions import Conditions
from nox_tiers.results.history.format import Summary
from nox_tiers.results.history.local import rows_that_ran
from nox_tiers.results.history.summaries import Read
from nox_tiers.results.history.trend_format import Flaky, Polluted
from nox_tiers.results.outcomes import FAILED_ONCE, FAILING, PASSING
from nox_tiers.results.owners import Owners
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import PartKey, Row, Run, RunInfo
from nox_tiers.results.workers import Workers, placed, rows_by_worker, worker_of

_MOST_RESULTS = 200  # At most this many results are read in full.
_QUARANTINE = timedelta(days=14)


def flaky_and_polluted(
    project: Project, summaries: Mapping[str, Summary], read: Read
) -> tuple[list[Flaky], list[Polluted]]:
    ever_failed = {failure.id for summary in summaries.values() for failure in summary.failures}
    results = list(read(_worth_reading(summaries)).values())
    runs = {run.info.id: run for result in results for run in result.runs}
    result_of_run = {run.info.id: result for result in results for run in result.runs}
    conditions = dict(zip(runs, conditions_by_part(list(runs.values())), strict=True))

    @cache
    def digest_of(run: str, part: PartKey) -> str:
        return _digest_of_conditions(runs[run].info, conditions[run].get(part))

    # A run may be in several results, as when a verdict ran again, so its id is in the key.
    by_test: dict[str, dict[Hashable, dict[str, Row]]] = {}
    for row, _ in rows_that_ran(results):
        if row.id in ever_failed:
            by_conditions = by_test.setdefault(row.id, {})
            alike = row.key, digest_of(row.run, row.part_key)
            by_conditions.setdefault(alike, {})[row.run] = row
    owners = Owners(project)

    @cache  # This sorts every row, and is needed only if some test has both failed and passed.
    def workers() -> Workers:
        return {key: rows for result in results for key, rows in rows_by_worker(result).items()}

    flaky, polluted = [], []
    for test, by_conditions in by_test.items():
        failures, passes = [], []
        for by_run in by_conditions.values():
            outcomes = {row.outcome for row in by_run.values()}
            if outcomes & FAILED_ONCE and outcomes & PASSING:
                failures += [row for row in by_run.values() if row.outcome in FAILED_ONCE]
                passes += [row for row in by_run.values() if row.outcome == "passed"]
        if not failures:
            continue
        first = failures[0]
        its_owners = owners.of(test, first.suite)
        if suspects := _suspects(failures, passes, workers()):
            search = RerunCommands(result_of_run[first.run]).find_polluter(first, "DIR")
            polluted.append(Polluted(test, len(failures), tuple(suspects), its_owners, search))
        else:
            flaky.append(_describe_flaky(test, failures, runs, its_owners))
    return flaky, polluted


def _digest_of_conditions(run: RunInfo, recorded: Conditions | None) -> str:
    """Return what must be the same for a failure and a pass to show that a test is flaky.

    What an earlier release did not record is empty, so its runs match only each other.
    """
    conditions = recorded or Conditions(run.code, arguments=arguments_of(run))
    if run.step:  # In a build's clean checkout, an untracked file belongs to the machine.
        conditions = replace(conditions, data={})
    return conditions.digest(ignoring=())


def _suspects(failures: Sequence[Row], passes: Sequence[Row], workers: Workers) -> list[str]:
    """Return the tests that ran before every failure, unless they all ran before a pass too."""

    def ran_before(row: Row) -> list[str]:
        rows, start = workers.get(worker_of(row), ()), row.start or 0
        return [other.id for other in rows if (other.start or 0) < start and other.id != row.id]

    retried = [row for row in failures if row.outcome == "flaky"]
    if not all(map(_only_its_worker_changed, retried)):
        return []
    common = ran_before(placed(failures[0]))
    for failure in failures[1:]:
        earlier = set(ran_before(placed(failure)))
        common = [test for test in common if test in earlier]
    before_passes = [set(ran_before(row)) for row in (*passes, *retried)]
    if not before_passes or any(tests.issuperset(common) for tests in before_passes):
        return []
    harmless = set().union(*before_passes)
    # If each of them also ran before some pass, then it takes several of them together.
    return [test for test in common if test not in harmless] or common


def _only_its_worker_changed(flaky: Row) -> bool:
    """Return whether the test passed in another worker, with the same claim as it failed with."""
    failed = placed(flaky)
    same_claim = (len(failed.devices), failed.memory) == (len(flaky.devices), flaky.memory)
    return failed.worker != flaky.worker and same_claim


def _describe_flaky(
    test: str, failures: Sequence[Row], runs: Mapping[str, Run], owners: tuple[str, ...]
) -> Flaky:
    seconds = 0.0
    for row in failures:
        if row.outcome in FAILING:  # Someone had to run its whole job again.
            seconds += runs[row.run].seconds
        elif row.outcome in PASSING:  # Only its extra attempts were wasted.
            seconds += row.seconds * (1 - 1 / max(2, row.attempts))
    commits = dict.fromkeys(filter(None, (runs[row.run].info.commit for row in failures)))
    quarantine = f'Quarantine({test!r}, reason="flaky", until="{date.today() + _QUARANTINE}")'
    return Flaky(test, len(failures), round(seconds / 60, 4), tuple(commits), owners, quarantine)


def _worth_reading(summaries: Mapping[str, Summary]) -> list[str]:
    """Return the names of the latest results that could show a flaky test.

    Such a result has a test that passed on a retry, or has code that failed and ran more than once.
    """
    code_digest = {
        time.run: time.code for summary in summaries.values() for time in summary.machines
    }
    failed = {
        code_digest.get(test.run) for summary in summaries.values() for test in summary.failures
    }
    failed_codes = {
        name: {time.code for time in summary.machines} & failed
        for name, summary in summaries.items()
    }
    times_run = Counter(code for codes in failed_codes.values() for code in codes)
    names = []
    for name, summary in sorted(summaries.items(), key=lambda item: -item[1].began):
        has_flaky = any(test.outcome == "flaky" for test in summary.failures)
        if has_flaky or any(times_run[code] > 1 for code in failed_codes[name]):
            names.append(name)
    return names[:_MOST_RESULTS]
