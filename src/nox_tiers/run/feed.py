"""Follows a worker through one chunk: which tests it has been sent, and which have ended."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.scheduling.state import Chunk, Slot

# A worker is sent about this many seconds of tests ahead. The rest can still go to another worker.
_AHEAD_SECONDS = 0.1


class Feed:
    """A worker's position in its chunk.

    The chunk is always read from the slot, since the policy may give its tail to another worker.
    """

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self.position = slot.chunk.start if slot.chunk else 0  # The first test that has not ended.
        self._sent = self.position  # The first test that has not been sent.

    def current(self) -> RoutedTest:
        assert self._slot.chunk
        return self._slot.chunk.batch.tests[self.position]

    def first_unsent(self) -> RoutedTest | None:
        chunk = self._slot.chunk
        assert chunk
        return None if self._sent == chunk.stop else chunk.batch.tests[self._sent]

    def advance(self, seconds: float, setup: float) -> None:
        """Move past the current test, which took `seconds`, plus `setup` for shared fixtures."""
        self.position += 1
        self._slot.learn_pace(self.position, seconds, setup)

    def take_next_tests(self, *, at_least_one: bool) -> Sequence[RoutedTest]:
        """Return the tests to send now, and count them as sent."""
        chunk = self._slot.chunk
        assert chunk
        until = self._send_until(chunk) if chunk.batch.cuts else chunk.stop
        if at_least_one:
            until = max(until, min(self._sent + 1, chunk.stop))
        elif until < chunk.stop and until - self._sent < (self._sent - self.position) / 2:
            return ()  # The worker has plenty, and fewer, larger messages are cheaper.
        tests = chunk.batch.tests[self._sent : until]
        self._sent = until
        self._slot.commit(until)
        return tests

    def _send_until(self, chunk: Chunk) -> int:
        """Return the position of the first test that the worker does not need yet."""
        elapsed, position = chunk.batch.elapsed, self.position
        ahead, limit = _AHEAD_SECONDS, chunk.stop
        if not chunk.batch.measured:
            # With no timings, go by this worker's speed so far. That is a weak guess, so send no
            # more tests ahead than the worker has already finished in this chunk.
            ahead, limit = ahead / self._slot.pace, min(limit, 2 * position - chunk.start)
        until = max(self._sent, min(position + 1, chunk.stop))
        while until < limit and elapsed[until] - elapsed[position] < ahead:
            until += 1
        return until
