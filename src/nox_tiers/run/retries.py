"""Decides whether a test runs again in another process, and remembers that until it does.

A failed attempt counts. It is followed by another only if the user asked for reruns, or if its
error shows that another test on the same card or host caused it (see neighbours.py). A later pass
is then `flaky`.

An attempt is discarded only if the worker's devices may explain it: the test skipped, went
differently under an xfail mark, or was not collected as the controller had collected it. The test
then runs again with all devices.

Reruns within one process are left to pytest-rerunfailures, as under plain pytest. Workers that
die before their first test are handled in failed_starts.py.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from nox_tiers.plan.all_devices import may_get_more, seen_at_collection
from nox_tiers.plan.job import Placement
from nox_tiers.plan.routing import Claim, RoutedTest
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Row
from nox_tiers.run.messages import Trouble
from nox_tiers.run.outbox import Outbox
from nox_tiers.run.scoreboard import Scoreboard
from nox_tiers.units import count_of, show_size
from nox_tiers.wording import listing


class Attempt(NamedTuple):
    """One try of a test, which has ended."""

    test: RoutedTest
    row: Row  # The test gets this row if no other attempt follows.
    trouble: Trouble | None = None
    error: str = ""  # The patterns of `only_rerun` are matched against this text.
    # This says that a worker's pytest has reported the attempt, and has made any reruns. It is
    # False for a crash, a timeout, a command or a gang, so nox does both for those.
    reported: bool = True


class Retry(NamedTuple):
    """The claim with which a test runs again, and what the user is told about it."""

    claim: Claim
    note: str = ""


class Retries:
    """Takes each attempt of a part's tests, and either records it or plans another."""

    def __init__(
        self,
        out: Outbox,
        scoreboard: Scoreboard,
        placement: Placement,
        tests: Sequence[RoutedTest],
        *,
        in_one_process: bool,
    ) -> None:
        """`in_one_process` says that one process runs all tests, so none is retried alone."""
        self._out, self._scoreboard, self._placement = out, scoreboard, placement
        self._tests, self._in_one_process = tests, in_one_process
        # Failed tests wait here, with their next claims, until their worker hands its chunk back.
        self._failed: dict[str, RoutedTest] = {}
        # Tests that may need every device wait here, each with its note, until the rest are done.
        self._deferred: dict[str, tuple[RoutedTest, str]] = {}
        # These tests have a devices mark, and had other parameters in a worker with fewer devices.
        self.with_other_parameters: set[str] = set()

    def follow(self, attempt: Attempt, *, is_stopped: bool) -> None:
        """Record the attempt as its test's last, or arrange for another."""
        test, row = attempt.test, attempt.row
        if row.id in self._deferred and row.outcome not in FAILING:
            self._scoreboard.set_aside(row)  # It runs again in any case, with its test group.
        elif attempt.trouble in ("unconfirmed", "other_parameters") and (
            retry := retry_after_difference(attempt, self._placement)
        ):
            self._scoreboard.set_aside(row)
            if attempt.trouble == "other_parameters" and not may_get_more(test, self._placement):
                self.with_other_parameters.add(row.id)
            self.defer(test, retry)
        elif row.outcome not in FAILING or is_stopped or not self._retry_failure(attempt):
            self._scoreboard.record_attempt(row, reported=attempt.reported)

    def _retry_failure(self, attempt: Attempt) -> bool:
        """Plan another attempt after a failure, if one is allowed. Return whether it is."""
        if self.retry_alone(attempt):
            return True
        needs_new_process = attempt.trouble == "needs_new_process" or not attempt.reported
        if needs_new_process and self.has_reruns_left(attempt):
            self._plan_after_failure(attempt, attempt.test.claim)
            return True
        return False

    def retry_alone(self, attempt: Attempt) -> bool:
        """If neighbours caused this failure, plan an attempt without them and return True."""
        retry = None if self._in_one_process else retry_without_neighbours(attempt)
        if retry:
            self._plan_after_failure(attempt, retry.claim)
            self._out.note(retry.note)
        return retry is not None

    def _plan_after_failure(self, attempt: Attempt, claim: Claim) -> None:
        test, row = attempt.test, attempt.row
        self._scoreboard.set_aside(row)
        self._scoreboard.count_failure(row)
        if attempt.trouble == "out_of_memory" and claim != test.claim:
            test = test._replace(ran_short=True)
        self._failed[row.id] = test._replace(claim=claim)

    def has_reruns_left(self, attempt: Attempt) -> bool:
        """Return whether the settings of pytest-rerunfailures allow a rerun after this failure."""
        times, only, never = attempt.test.test.reruns
        return (
            self._scoreboard.failed_attempts(attempt.row.id) + attempt.row.attempts <= times
            and (not only or any(re.search(pattern, attempt.error) for pattern in only))
            and not any(re.search(pattern, attempt.error) for pattern in never)
        )

    def needs_new_worker(self, test_id: str) -> bool:
        """Return whether this test has just failed, and is to run again in another process."""
        return test_id in self._failed

    def unfinished(self, tests: Iterable[RoutedTest]) -> list[RoutedTest]:
        """Return those of the tests that have no row yet and are not deferred."""
        still_open = self._scoreboard.open
        return [
            routed
            for routed in tests
            if routed.test.id in still_open and routed.test.id not in self._deferred
        ]

    def take_back(self, chunk: Sequence[RoutedTest]) -> list[RoutedTest]:
        """Return the tests of a worker's chunk that must be queued again, with their next claims.

        If a failed test gets a new claim, the rest of its file moves with it, to share a process.
        """
        failed: dict[str, RoutedTest] = {}
        new_claims: dict[tuple[str, Claim], Claim] = {}
        for routed in chunk:
            if retried := self._failed.pop(routed.test.id, None):
                failed[routed.test.id] = retried
                new_claims[routed.test.file, routed.claim] = retried.claim
        again = []
        for routed in self.unfinished(chunk):
            claim = new_claims.get((routed.test.file, routed.claim), routed.claim)
            again.append(failed.get(routed.test.id) or routed._replace(claim=claim))
        return again

    def defer(self, routed: RoutedTest, retry: Retry) -> None:
        """Put a test off until the rest of its part is done.

        The tests that must share its process go with it, even those that have passed.
        """
        if routed.test.id in self._deferred:
            return
        widened = may_get_more(routed, self._placement)
        for member in self._test_groups.get(routed.test.test_group, [routed]):
            test_id = member.test.id
            if test_id not in self._deferred and self._scoreboard.reopen(test_id):
                note = retry.note if test_id == routed.test.id else ""
                self._deferred[test_id] = member._replace(claim=retry.claim, widened=widened), note

    @cached_property
    def _test_groups(self) -> dict[str | None, list[RoutedTest]]:
        groups: dict[str | None, list[RoutedTest]] = {}
        for routed in self._tests:
            if routed.test.test_group:
                groups.setdefault(routed.test.test_group, []).append(routed)
        return groups

    @property
    def only_deferred_are_left(self) -> bool:
        return self._scoreboard.open.keys() <= self._deferred.keys()

    def take_deferred(self) -> list[RoutedTest]:
        """Return the deferred tests in the order of collection, and say why they run again."""
        deferred, self._deferred = self._deferred, {}
        ids_by_note: dict[str, list[str]] = {}
        for test_id, (_, note) in deferred.items():
            if note:
                ids_by_note.setdefault(note, []).append(test_id)
        for note, ids in ids_by_note.items():
            job, count = self._placement.job.key, count_of(len(ids), "test")
            self._out.note(f"{job}: {count} {note}: {listing(ids, most=3)}")
        ids_in_order = (routed.test.id for routed in self._tests)
        return self.unfinished(
            deferred[test_id][0] for test_id in ids_in_order if test_id in deferred
        )


def retry_after_difference(attempt: Attempt, placement: Placement) -> Retry | None:
    """Return how to repeat a test that skipped or differed, perhaps because of its devices."""
    all_devices = Claim(seen_at_collection(placement))
    if attempt.test.claim.auto == "learned":  # The test may have asked how much memory is free.
        note = "skipped or differed on a shared card, and so ran alone"
        return Retry(all_devices._replace(auto="measuring"), note)
    if may_get_more(attempt.test, placement):
        return retry_with_all_devices(placement)
    if attempt.trouble == "other_parameters":
        # The parameters may differ in every process, as a free port does. An attempt with all
        # devices shows whether the devices were the cause.
        return Retry(all_devices)
    return None


def retry_with_all_devices(placement: Placement) -> Retry:
    devices = seen_at_collection(placement)
    note = (
        f"skipped or differed with fewer devices, and so got all {devices}, which later runs will "
        "give from the start; to give a test fewer, add a devices mark"
    )
    return Retry(Claim(devices), note)


def retry_without_neighbours(attempt: Attempt) -> Retry | None:
    """Return how to repeat a failure whose own words show that our sharing caused it.

    These are the only failures that get an attempt which the user did not ask for.
    """
    claim, test_id = attempt.test.claim, attempt.row.id
    is_learned = claim.auto == "learned"
    unpacked = Claim(claim.devices, auto="measuring") if is_learned else claim
    if attempt.trouble == "address_in_use" and attempt.row.neighbours and not claim.alone:
        note = (
            f"{test_id} found its address in use while other tests ran, and was tried again "
            "alone; let it take its port from NOX_TIERS_PORT"
        )
        return Retry(unpacked._replace(alone=True), note)
    if attempt.trouble != "out_of_memory":
        return None
    if is_learned and attempt.row.neighbours:
        note = f"{test_id} ran out of memory on a shared device, and was measured again alone"
        return Retry(unpacked, note)
    if claim.shared and not is_learned:
        note = (
            f"{test_id} ran out of memory on a shared device, and was tried again alone: its "
            f"claim of {show_size(claim.memory)} is too small, or another test changed the free "
            "memory that its engine had measured; raise its memory=, or give the engine a fixed "
            "size"
        )
        return Retry(claim._replace(shared=False), note)
    return None
