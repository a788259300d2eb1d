"""Decides which tests --resume runs again, and which passes it carries forward.

A test may fail only because of what ran before it. If it ran again without that, it would pass, and
the run would be green where pytest is red. So a failed test runs again in one process with its
whole file and with every test that ran before it in its worker, in the order of their collection.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf

from nox_tiers.plan.manifest import join_ties
from nox_tiers.plan.routing import Claim, RoutedTest
from nox_tiers.results.outcomes import FAILED_ONCE, PASSING
from nox_tiers.results.result import Row

_FAILED = FAILED_ONCE - PASSING


def to_run_again(
    tests: Sequence[RoutedTest], rows: Mapping[str, Row | None]
) -> tuple[list[RoutedTest], list[Row]]:
    """Return all the tests, and the earlier rows of those that passed and need not run again.

    Tests that must now share a process are given a common test group. `rows` has each test's row in
    the earlier run, or None if it had none.
    """
    unfinished_files = set()
    for routed in tests:
        row = rows[routed.test.id]
        if row is None or row.outcome == "not_run" or row.outcome in _FAILED:
            unfinished_files.add(routed.test.file)
    last_failures = _last_failures(filter(None, rows.values()))

    # A tie names a file, an earlier worker or a test group whose tests must share a process.
    ties: dict[str, list[str]] = {}
    needed = set()  # These tests must run again, and so must all that share a process with them.
    for test, *_ in tests:
        row = rows[test.id]
        ties[test.id] = _workers_that_failed_later(row, last_failures) if row else []
        if test.file in unfinished_files:
            ties[test.id].append(test.file)
        if ties[test.id] or not row or row.outcome not in PASSING:
            needed.add(test.id)
        if test.test_group:
            ties[test.id].append(test.test_group)
    group_of = join_ties(ties)
    needed_groups = {group_of[test_id] for test_id in needed if test_id in group_of}

    regrouped, passes = [], []
    for routed in tests:
        test, row = routed.test, rows[routed.test.id]
        if group_of.get(test.id) in needed_groups:
            routed = routed._replace(test=test._replace(test_group=group_of[test.id]))
        elif row and test.id not in needed:
            passes.append(replace(row, id=test.id, start=None))
        regrouped.append(routed)
    return _with_one_learned_claim(regrouped), passes


def _attempts_of(row: Row) -> list[tuple[str, float | None]]:
    """Return the worker and start of each attempt of a test, the last attempt first."""
    attempts = [(row.worker, row.start), *((tried.worker, tried.start) for tried in row.earlier)]
    return [(f"worker {worker} of run {row.run}", start) for worker, start in attempts if worker]


def _last_failures(rows: Iterable[Row]) -> dict[str, float]:
    """Return when the last failing test began, for each worker in which a test failed.

    A row that an earlier --resume carried forward has no start. It counts as its worker's last.
    """
    latest: dict[str, float] = {}
    for row in rows:
        if row.outcome in _FAILED and row.worker:
            worker, start = _attempts_of(row)[0]
            latest[worker] = max(latest.get(worker, -inf), inf if start is None else start)
    return latest


def _workers_that_failed_later(row: Row, last_failures: Mapping[str, float]) -> list[str]:
    """Return the workers that ran this test, and in which it or a later test failed."""
    return [
        worker
        for worker, start in _attempts_of(row)
        if worker in last_failures and (start is None or start <= last_failures[worker])
    ]


def _with_one_learned_claim(tests: Sequence[RoutedTest]) -> list[RoutedTest]:
    """Under devices="auto", measure again each test group whose tests have different claims.

    A worker serves only one claim, and the earlier run may have changed the claims of some tests.
    """
    claims: dict[str | None, set[Claim]] = {}
    for routed in tests:
        if routed.claim.auto and routed.test.test_group:
            claims.setdefault(routed.test.test_group, set()).add(routed.claim)
    return [
        routed._replace(claim=Claim(routed.claim.devices, auto="measuring"))
        if routed.claim.auto and len(claims.get(routed.test.test_group, ())) > 1
        else routed
        for routed in tests
    ]
