"""Tells a part's workers what its controller collected, so they can compare their own tests."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from nox_tiers.plan.manifest import Manifest, Test
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.results.outcomes import CUT_SHORT
from nox_tiers.run.messages import Expected, Work


class Briefing:
    """Adds to each new worker's orders which tests it should find, and which it must not run."""

    def __init__(self, manifest: Manifest, to_run: Sequence[RoutedTest]) -> None:
        self._by_file: dict[str, list[Test]] = {}
        for test in manifest.tests:
            self._by_file.setdefault(test.file, []).append(test)
        self._to_run = {routed.test.id for routed in to_run}
        # Under devices="auto", a test may be packed onto a shared card with no measurement of its
        # own, as when it has only ever skipped. A skip is then expected, so the test is not
        # compared with the manifest, and does not run again alone.
        self._may_skip = {
            routed.test.id for routed in to_run if routed.claim.counted and not routed.use
        }
        problems = manifest.known_outcomes
        self._crashed = frozenset(
            problem.id for problem in problems if problem.outcome in CUT_SHORT
        )
        self._errors_to_report = frozenset(problem.id for problem in problems)

    def fill_in(self, work: Work, still_open: Container[str], suspects: Container[str]) -> Work:
        """Return the orders with what the manifest adds. `Work` describes each field."""
        files = self._by_file if work.only_files is None else work.only_files
        tests = [test for file in files for test in self._by_file.get(file, ())]
        # The worker deselects every test that is not wanted. With a controller, whose plugins see
        # the reports of all workers, that leaves all the tests of this run. With none, the worker
        # is a whole pytest session, so it keeps only the tests that have no row yet.
        wanted = still_open if work.alone else self._to_run
        expected = {}
        if work.fewer_devices or work.auto == "learned":
            expected = {
                test.identity: Expected(test.traits, test.demand is not None)
                for test in tests
                if test.id in wanted and test.id not in self._may_skip
            }
        # Only the first worker tells its plugins of collection errors, so they upload each once.
        errors, self._errors_to_report = self._errors_to_report, frozenset()
        return replace(
            work,
            crashed=work.crashed | self._crashed,
            deselected=frozenset(test.identity for test in tests if test.id not in wanted),
            known_problems=errors,
            suspects={
                test.identity: test.traits.parameters for test in tests if test.id in suspects
            },
            expected=expected,
        )
