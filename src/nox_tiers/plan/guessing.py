"""Guesses from the timings which tests a part will run, before it has been collected.

The guess only decides which workers start early. A wrong one costs some imports, and never changes
which tests run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nox_tiers.plan.job import Job, Part, Placement
from nox_tiers.plan.learned_demands import setting_here
from nox_tiers.plan.manifest import Demand, Manifest, Test
from nox_tiers.plan.overlaps import OtherPart
from nox_tiers.plan.resolving import split_filters
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.selecting import Router, share_of
from nox_tiers.project.expressions import evaluate
from nox_tiers.project.paths import Scope, file_of
from nox_tiers.results.conditions import Installed


def guess_tests(
    plan: Plan, router: Router, placement: Placement, part: Part, installed: Installed
) -> Sequence[RoutedTest]:
    """Return the tests that this run would have if the part collected what its timings list."""
    if split_filters(plan.request.pytest_args)[1]:  # Timings do not say what -m will select.
        return ()
    conditions = setting_here(plan.project, placement, part).conditions
    # Selection by usage runs every test that loads a changed module, unless collection shows that
    # the module still imports. The guess assumes that it does.
    modules = frozenset(doubt.path for choice in plan.choices.values() for doubt in choice.doubts)
    failed = {test_id for choice in plan.choices.values() for test_id in choice.failed}

    def manifest_of(other: OtherPart) -> Manifest:
        tests = {test.id: test for test in _timed_tests(plan, other.job, other.part, conditions)}
        # Selection by usage also runs the tests that come before a failed one in its file. A failed
        # test may have no timings, so it is added here as a copy of another test of that file.
        by_file = {test.file: test for test in tests.values()}
        for test_id in sorted(failed - tests.keys()):
            if neighbour := by_file.get(file_of(test_id)):
                tests[test_id] = neighbour._replace(id=test_id)
        return Manifest(tuple(tests.values()), modules=modules, installed=installed)

    manifest = manifest_of(OtherPart(placement.job, part))
    routing = router.route(placement, part, manifest, manifest_of)
    return share_of(plan, placement, part, manifest, routing).runnable


def _timed_tests(plan: Plan, job: Job, part: Part, conditions: str) -> Iterator[Test]:
    """Yield the part's timed tests, each as if it had a mark for what its file last took."""
    estimates = plan.estimates(job.hardware.name)
    declared = Scope(part.paths)
    for file, ids in estimates.tests_under(part.narrowing or part.paths, job.tier.name).items():
        timings, demand = estimates.of_file(file), None
        is_learned = job.suite.learns_devices and timings.device_use
        if timings.devices is not None and not is_learned:
            demand = Demand(timings.devices, timings.memory or None)
        for test_id in filter(declared.has_test, ids):
            if all(_may_match(keywords, test_id) for keywords in part.keywords):
                use = estimates.device_use(test_id, conditions)
                yield Test(test_id, file, demand, code=use.code if use else 0)


def _may_match(keywords: str, test_id: str) -> bool:
    """Return whether -k selects a test, as far as its id tells. pytest also looks at its marks."""
    try:
        return evaluate(keywords, lambda word: word.lower() in test_id.lower())
    except ValueError:  # pytest will say what is wrong with the expression.
        return False
