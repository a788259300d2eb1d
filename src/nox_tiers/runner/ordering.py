"""When, and how hard, a live run searches for a better order."""

from __future__ import annotations

from nox_tiers.planning import search
from nox_tiers.planning.state import State

_SLICE = 800  # simulated steps: a few hundredths of a second, in which no message is read
_TOLERANCE = 1.3


class Ordering:
    """A little at once, and the rest while the first tests run."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._stale = self._worth_it = False
        self._effort = self._seed = 0

    def start_over(self) -> None:
        self._stale = True

    def before_deciding(self) -> None:
        if self._stale:
            self._stale = False
            self._effort, self._seed = search.plan(self._state), 0
            self._worth_it = self._effort > 0

    def heed(self, pace: float) -> None:
        """Search again once a chunk has proved its estimate wrong."""
        if self._worth_it and not 1 / _TOLERANCE < pace < _TOLERANCE:
            self._effort = max(self._effort, 4 * _SLICE)

    def wants_time(self) -> bool:
        return self._effort > 0 and bool(self._state.queues)

    def search_a_little(self) -> None:
        self._seed += 1
        self._effort -= _SLICE
        self._state.reorder(search.improve(self._state, _SLICE, self._seed)[0])
