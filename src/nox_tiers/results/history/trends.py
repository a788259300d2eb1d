"""Working out trends from many runs: each tier's time, failing and flaky tests, and the cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import median

from nox_tiers.project.specs import AS_FOUND, Project
from nox_tiers.results.history.access import store_of
from nox_tiers.results.history.flaky import flaky_and_polluted
from nox_tiers.results.history.format import Summary
from nox_tiers.results.history.local import latest_first
from nox_tiers.results.history.summaries import (
    Read,
    is_whole,
    last_passes,
    passing_in,
    summary_of,
    without_output,
)
from nox_tiers.results.history.trend_format import (
    Cost,
    Failing,
    Jump,
    Point,
    ShadowSavings,
    TierTrend,
    Trends,
)
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Result, Row

# A tier jumps at a run if the median of _WINDOW runs, from that one on, is _JUMP times the median
# of the _WINDOW runs before it, and _LEAST_JUMP_SECONDS more. On each side, at least _FEWEST runs
# must be at that side's level.
_WINDOW, _FEWEST = 5, 3
_JUMP, _LEAST_JUMP_SECONDS = 1.15, 1.0
_MOST_SUMMARIES = 5000
_MOST_PARTIAL_RESULTS = 50  # To see what fails now, at most this many results of a tier are read.


def trends_of_all_runs(project: Project) -> Trends:
    """Return the trends in the history store, and in this checkout's runs that it lacks."""
    store = store_of(project)
    summaries = store.summaries(_MOST_SUMMARIES) if store else {}
    stored = {machine.run for summary in summaries.values() for machine in summary.machines}
    local = {
        result.runs[0].info.id: result
        for result in latest_first(project.root)
        if result.runs and result.runs[0].info.id not in stored
    }
    for name, result in local.items():
        summaries[name] = summary_of(result, whole=is_whole(result), in_ci=False)

    def read(names: Sequence[str]) -> dict[str, Result]:
        elsewhere = [name for name in names if name not in local]
        found = store.results(elsewhere) if store else {}
        # A local run is put in the form that the store has, so that the two can be compared.
        return found | {name: without_output(local[name]) for name in names if name in local}

    return trends_of(project, summaries, read)


def trends_of(project: Project, summaries: Mapping[str, Summary], read: Read) -> Trends:
    """Return the trends in these summaries. `read` fetches a result by its summary's name."""
    ordered = dict(sorted(summaries.items(), key=lambda item: item[1].began))
    counted = _of_ci(ordered)
    tiers = dict.fromkeys(project.tiers)
    tiers |= {tier.name: None for summary in ordered.values() for tier in summary.tiers}
    tier_trends = (_trend(tier, ordered) for tier in tiers)
    flaky, polluted = flaky_and_polluted(project, summaries, read)
    by_suite, by_queue = _costs(project, counted.values())
    return Trends(
        runs=len({time.run for summary in ordered.values() for time in summary.machines}),
        since=min((summary.began for summary in ordered.values()), default=None),
        tiers=tuple(trend for trend in tier_trends if trend.points),
        flaky=tuple(sorted(flaky, key=lambda test: -test.minutes)),
        by_suite=by_suite,
        by_queue=by_queue,
        polluted=tuple(polluted),
        selection=_shadow_savings(counted.values()),
        failing=tuple(test for tier in tiers for test in _failing(tier, counted, read)),
    )


def _of_ci(summaries: Mapping[str, Summary]) -> Mapping[str, Summary]:
    """Return only CI's summaries, if it has any. A laptop's times do not belong among them."""
    return {name: summary for name, summary in summaries.items() if summary.in_ci} or summaries


def _failing(tier: str, summaries: Mapping[str, Summary], read: Read) -> Iterator[Failing]:
    """Yield the tests that failed when the tier last ran them. `summaries` are the oldest first.

    A red run is often not whole, because its failure kept other tests from running. So this starts
    from the tier's latest whole run, and brings that up to date with each later run.
    """
    names: list[str] = []
    for name, summary in summaries.items():
        if summary.has_tier(tier):
            if summary.is_whole:
                names.clear()
            names.append(name)
    results = read(names[-_MOST_PARTIAL_RESULTS:])
    failures: dict[Hashable, tuple[Row, str]] = {}
    # A build's result must come after the failed attempts of its jobs, which are stored separately.
    for name, result in sorted(results.items(), key=lambda item: item[1].last_start):
        if any(run.info.is_narrowed_by_user or run.info.swaps for run in result.runs):
            continue  # A user narrowed this run by hand, or tried another model.
        for row in passing_in(result, [row for row, _ in failures.values()]):
            del failures[row.key[:4]]
        for row in result.tests:
            if row.tier == tier and row.outcome in FAILING:
                failures[row.key[:4]] = row, summaries[name].commit
    failed_at = {row.id: commit for row, commit in failures.values()}
    passes = last_passes([row for row, _ in failures.values()], summaries, read)
    for test, commit in failed_at.items():
        yield Failing(test, tier, commit, passes.get(test, ""))


def _shadow_savings(summaries: Iterable[Summary]) -> ShadowSavings | None:
    """Add up what selection by usage would have saved and missed, under select="shadow"."""
    runs, seconds, of_seconds, missed = 0, 0.0, 0.0, []
    for summary in _each_build_once(summaries):
        if (savings := summary.savings) and savings.is_shadow:
            runs += 1
            seconds += savings.seconds
            of_seconds += savings.of_seconds
            where = f" at {summary.commit}" if summary.commit else ""
            missed += [test + where for test in savings.missed]
    if not runs:
        return None
    return ShadowSavings(runs, round(seconds, 3), round(of_seconds, 3), tuple(missed))


def _each_build_once(summaries: Iterable[Summary]) -> list[Summary]:
    """Drop the duplicates that a build leaves when its verdict is run again."""
    return list({summary.began: summary for summary in summaries}.values())


def _trend(tier: str, ordered: Mapping[str, Summary]) -> TierTrend:
    of_tier = {name: run for name, run in ordered.items() if run.is_whole and run.has_tier(tier)}
    runs = _each_build_once(_of_ci(of_tier).values())
    points = [
        Point(run.began, run.commit, time.seconds, time.budget_seconds)
        for run in runs
        for time in run.tiers
        if time.name == tier
    ]
    seconds = [point.seconds for point in points]
    jumps, last_jump = [], 0
    for index in range(1, len(points)):
        before = slice(max(index - _WINDOW, last_jump), index)
        after = slice(index, index + _WINDOW)
        if _is_jump(seconds[before], seconds[after]):
            commits = points[index].commit, points[index - 1].commit
            medians = median(seconds[before]), median(seconds[after])
            suite = _grew_most(tier, runs[before], runs[after])
            jumps.append(Jump(points[index].time, *commits, *medians, suite))
            last_jump = index
    return TierTrend(tier, tuple(points), tuple(jumps))


def _is_jump(before: Sequence[float], after: Sequence[float]) -> bool:
    """Return whether the times rose between these two stretches of runs, and stayed up.

    Each side may have one outlier, but not next to the jump, where it would shift the blame.
    """
    old, new = median(before), median(after)
    middle = (old + new) / 2
    quick, slow = [time < middle for time in before], [time > middle for time in after]
    return (
        new >= max(_JUMP * old, old + _LEAST_JUMP_SECONDS)
        and all(sum(side) >= max(_FEWEST, len(side) - 1) for side in (quick, slow))
        and all((quick[-1], *slow[:2]))
    )


def _grew_most(tier: str, before: Sequence[Summary], after: Sequence[Summary]) -> str:
    """Return the job whose median time grew most, or "" if the tier has only one job."""
    growth: dict[str, float] = defaultdict(float)
    for sign, summaries in ((-1, before), (1, after)):
        runs = []
        for summary in summaries:
            jobs = (job for job in summary.suites if job.tier == tier)
            runs.append({f"{job.name} on {job.hardware}": job.seconds for job in jobs})
        for job in dict.fromkeys(job for times in runs for job in times):
            growth[job] += sign * median(times.get(job, 0.0) for times in runs)
    return max(growth, key=growth.__getitem__) if len(growth) > 1 else ""


def _costs(project: Project, summaries: Iterable[Summary]) -> list[tuple[Cost, ...]]:
    """Return the costs by suite and the costs by queue, each with the highest first."""
    by_suite: dict[str, Cost] = {}
    by_queue: dict[str, Cost] = {}
    for time in {time for summary in summaries for time in summary.machines}:
        group, hours = project.hardware.get(time.hardware, AS_FOUND), time.seconds / 3600
        queue = group.queue or group.runner_group or ", ".join(group.runs_on) or time.hardware
        for totals, name in ((by_suite, time.suite), (by_queue, queue)):
            old = totals.get(name, Cost(name))
            money = old.money if group.cost is None else (old.money or 0) + group.cost * hours
            device_hours = old.device_hours + hours * time.gpus
            totals[name] = Cost(name, old.machine_hours + hours, device_hours, money)
    return [
        tuple(sorted(totals.values(), key=lambda cost: (-(cost.money or 0), -cost.machine_hours)))
        for totals in (by_suite, by_queue)
    ]
