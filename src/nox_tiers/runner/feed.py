"""A worker's way through one chunk: which tests it has been sent, and which have ended."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.planning.routing import Admitted
from nox_tiers.planning.state import Seat

_AHEAD_SECONDS = 0.1  # of tests sent ahead; the rest can still go to another worker


class Feed:
    """It looks at the seat's chunk each time, since a split shortens that."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._first = seat.chunk.start if seat.chunk else 0
        self.position = self._sent = self._first  # the first test with no end, and the first unsent
        self.sent_last = self.progressed = False
        self._own_seconds = 0.0

    @property
    def has_begun(self) -> bool:
        return self._sent > self._first

    def current(self) -> Admitted:
        assert self._seat.chunk
        return self._seat.chunk.batch.tests[self.position]

    def unfinished(self) -> Sequence[Admitted]:
        chunk = self._seat.chunk
        return chunk.batch.tests[self.position : chunk.stop] if chunk else ()

    def advance(self, seconds: float) -> None:
        """The current test took this long, without its shared fixtures."""
        self.position += 1
        self.progressed = True
        self._own_seconds += seconds
        self._seat.learn_pace(self.position, self._own_seconds)

    def step_back(self) -> None:
        self.position -= 1

    def to_send(self) -> Sequence[Admitted] | None:
        """None while the worker needs no word. They then count as sent."""
        if not (chunk := self._seat.chunk) or self.sent_last:
            return None
        elapsed, position, until = chunk.batch.elapsed, self.position, chunk.stop
        if chunk.batch.cuts:
            until = max(self._sent, min(position + 2, chunk.stop))
            while until < chunk.stop and elapsed[until] - elapsed[position] < _AHEAD_SECONDS:
                until += 1
            if until < chunk.stop and until - self._sent < (self._sent - position) / 2:
                return None  # it has plenty; fewer, larger messages
        tests = chunk.batch.tests[self._sent : until]
        self._sent = self._seat.committed = until
        self.sent_last = until == chunk.stop
        return tests
