"""Works out shards="auto": the fewest shards that fit the budget.

A pipeline decides this without importing any test, so the tests are those that the timings list.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache
from math import ceil

from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.learned_demands import learned_demands, setting_as_declared
from nox_tiers.plan.manifest import Demand, Test
from nox_tiers.plan.shards import Weighted, split_by_time, weight_of
from nox_tiers.project.specs import Project

_MOST_SHARDS = 64
_NEARLY_AS_FAST = 1.05
_ROUNDING = 1e-9


def fewest_shards(
    project: Project,
    jobs: Sequence[Job],
    budget: float | None,
    estimates: Estimates,
    left_out: Container[str] = (),
) -> int:
    """Return the fewest shards in which the jobs of one step fit the budget.

    If no number fits, return the fewest that take at most 5% longer than the largest allowed number
    of shards would.
    """
    by_id = {}
    for job in jobs:
        for part in job.parts:
            for weighted in _weighted_tests(project, job, part, estimates):
                by_id[weighted.test.id] = weighted
    tests = [weighted for test_id, weighted in by_id.items() if test_id not in left_out]
    if budget is None or not tests or all(job.suite.ordered for job in jobs):
        return 1
    devices = jobs[0].hardware.devices or 1
    # Each shard imports everything twice: once to collect, and again in a worker.
    startup = 2 * max(estimates.start(job.suite.name) for job in jobs)
    longest = max(estimates.setup(test.file) + estimates.test(test.id) for test, _ in tests)
    work = sum(estimates.test(test.id) * weight for test, weight in tests) / devices

    @cache
    def seconds(count: int) -> float:
        slowest = max(shard.cost for shard in split_by_time(tests, jobs[0].suite, estimates, count))
        return startup + max(slowest / devices, longest)

    # Fewer shards than this cannot fit, even if the split is perfect.
    least = ceil(work / max(budget - startup, longest, _ROUNDING) - _ROUNDING)
    least = max(1, min(_MOST_SHARDS, least))
    most = min(_MOST_SHARDS, max(least, len(tests)))
    for count in range(least, min(least + 2, most) + 1):  # The answer is usually one of these.
        if seconds(count) <= budget:
            return count
    if seconds(most) <= budget:
        first, goal = least, budget
    else:
        first, goal = 1, _NEARLY_AS_FAST * seconds(most)
    return next(count for count in range(first, most + 1) if seconds(count) <= goal)


def _weighted_tests(
    project: Project, job: Job, part: Part, estimates: Estimates
) -> Iterator[Weighted]:
    """Yield the part's timed tests, each with the share of the machine that it takes."""
    group = job.hardware
    paths = (job.label(part),) if part.command else part.paths
    setting = setting_as_declared(project, job, part)
    # Only `parallel` tests run at once, so even the smallest takes that share of the machine.
    least_weight = (group.devices or 1) / job.suite.parallel if job.suite.parallel else 0.0
    for file, ids in estimates.tests_under(paths, job.tier.name).items():
        tests, measured = [], []
        for test_id in ids:
            use = estimates.device_use(test_id, setting.conditions)
            tests.append(Test(test_id, file, code=use.code if use else 0))
            if use:
                measured.append(tests[-1])
        timings = estimates.of_file(file)
        learned = {}
        if job.suite.learns_devices and group.accelerator and timings.device_use:
            learned = learned_demands(measured, job, estimates, setting)
        devices = (group.devices or 1) if timings.devices is None else timings.devices
        for test in tests:
            demand = learned.get(test.id, Demand(devices, timings.memory or None))
            yield Weighted(test, max(least_weight, weight_of(demand, group)))
