"""Decides when to stop waiting for the other ranks, after one has failed or skipped.

They may be blocked for ever in a collective, such as a barrier, that this rank will never reach.
"""

from __future__ import annotations

from collections import Counter
from math import inf

from nox_tiers.results.outcomes import FAILING
from nox_tiers.run.events import TICK_SECONDS
from nox_tiers.run.messages import EarlyOutcome

# After one rank has failed or skipped, the others get this long to finish the same import, or the
# body of the same test.
AFTER_FAILURE_SECONDS, AFTER_SKIP_SECONDS = 5.0, 10.0
# Once all have left the body, their teardowns get this long. Those may be slow, but they may also
# be stuck, if one rank has missed a collective.
TEARDOWN_SECONDS = 60.0

_THE_TEST = ""  # This is the key of the running test. The key of an import is its file.


class Stragglers:
    """Keeps the ranks' early outcomes, and times each import or test in which they disagree."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._outcomes: dict[str, dict[int, EarlyOutcome]] = {}
        self._importers: dict[str, set[int]] = {}  # These ranks have begun to import each file.
        self._ticks: Counter[str] = Counter()
        self._overdue: str | None = None

    def import_began(self, rank: int, file: str) -> None:
        self._importers.setdefault(file, set()).add(rank)

    def note(self, rank: int, early: EarlyOutcome) -> None:
        """Record a rank's outcome. A failure is never replaced, and a pass replaces nothing."""
        outcomes = self._outcomes.setdefault(early.file, {})
        before = outcomes.get(rank)
        if not before or (before.outcome not in FAILING and early.outcome != "passed"):
            outcomes.pop(rank, None)
            outcomes[rank] = early

    def all_have_moved_on(self) -> None:
        self._outcomes.clear()
        self._ticks.clear()

    @property
    def troubles(self) -> dict[int, EarlyOutcome]:
        """The failures and skips of the overdue import, or else of the test, the earliest first."""
        return self._troubles_in(self._overdue or _THE_TEST)

    def _troubles_in(self, key: str) -> dict[int, EarlyOutcome]:
        outcomes = self._outcomes.get(key, {}).items()
        return {rank: early for rank, early in outcomes if early.outcome != "passed"}

    @property
    def are_overdue(self) -> bool:
        return self._overdue is not None

    @property
    def failure_is_due(self) -> bool:
        """Whether to show a failure now, without waiting any longer for the ranks to end the test.

        This is true for only one tick, so that the failure is shown once.
        """
        has_failed = any(early.outcome in FAILING for early in self.troubles.values())
        return has_failed and self._ticks[_THE_TEST] == round(AFTER_FAILURE_SECONDS / TICK_SECONDS)

    def tick(self) -> None:
        for key in self._outcomes:
            if (patience := self._patience(key)) < inf:
                self._ticks[key] += 1
                if self._overdue is None and self._ticks[key] >= round(patience / TICK_SECONDS):
                    self._overdue = key

    def _patience(self, key: str) -> float:
        outcomes = self._outcomes[key]
        kinds = {early.outcome for early in outcomes.values()}
        has_failed = not FAILING.isdisjoint(kinds)
        seconds = AFTER_FAILURE_SECONDS if has_failed else AFTER_SKIP_SECONDS
        if key != _THE_TEST:  # A rank that has not yet reached this file is only slower.
            return seconds if self._importers.get(key, set()) - outcomes.keys() else inf
        if kinds == {"passed"}:
            return inf
        if len(outcomes) < self._ranks:
            return seconds
        return TEARDOWN_SECONDS if has_failed or len(kinds) > 1 else inf
