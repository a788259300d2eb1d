"""Searches for the polluters of a test: the earlier tests that make it fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple


class SearchEnd(NamedTuple):
    """How a search ended, with the positions of the polluters if it found any."""

    verdict: Literal["passes", "fails alone", "polluted", "unsteady"]
    polluters: tuple[int, ...] = ()


def find_polluters(earlier: int, fails_after: Callable[[Sequence[int]], bool]) -> SearchEnd:
    """Find which of the `earlier` tests, that ran before a test, make it fail.

    `fails_after` runs the earlier tests at the given positions, then the test, and returns whether
    the test failed. Bisection finds the shortest prefix of the list that breaks the test. The last
    test of that prefix is a polluter. It is kept, and the search goes on among the tests before it,
    until the polluters found so far are enough to break the test.
    """
    if not fails_after(range(earlier)):
        return SearchEnd("passes")
    if not earlier or fails_after(()):
        return SearchEnd("fails alone")
    needed: tuple[int, ...] = ()
    enough = earlier  # The test fails after this many earlier tests, followed by `needed`.
    while enough:
        too_few = 0
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if fails_after((*range(middle), *needed)):
                enough = middle
            else:
                too_few = middle
        enough -= 1
        needed = (enough, *needed)
        if enough and fails_after(needed):
            break
    # Check once more, or a test that fails by chance would always have some other test blamed.
    return SearchEnd("polluted", needed) if fails_after(needed) else SearchEnd("unsteady")
