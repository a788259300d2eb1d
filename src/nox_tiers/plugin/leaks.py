"""A plugin that notices processes which outlive the test file that started them."""

from __future__ import annotations

import posix  # Tests mock the functions of `os` and `pathlib`, and leave these alone.
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil
import pytest

from nox_tiers.host.processes import family


class Leaks:
    """Finds the processes that tests have left running.

    A process is no leak if it belongs to the whole session: if it was running before the first
    test, or a session or package fixture started it.
    """

    def __init__(self) -> None:
        self._keeper = posix.getppid()  # The keeper adopts every process that detaches itself.
        self._of_session: set[int] = set()
        self._from_imports: set[int] = set()

    def alive(self) -> set[int]:
        """Return the pids of all processes that this one has started, directly or not."""
        if self._surely_alone():
            return set()
        # A fixture may have mocked `open`, and psutil may then raise anything.
        with suppress(Exception):
            everyone = family.descendants(self._keeper)
            others = (process for process in everyone if process.pid != posix.getpid())
            return {process.pid for process in others if not family.is_python_helper(process)}
        return set()

    def has_started_any(self) -> bool:
        """Return whether any descendant is alive, even one of Python's own helpers."""
        return not self._surely_alone() and len(family.descendants(self._keeper)) > 1

    def _surely_alone(self) -> bool:
        """Return True if this process has no descendants, without listing all of the host's."""
        with suppress(OSError):
            own = posix.getpid()
            return not _children_of(own) and _children_of(self._keeper) == [own]
        return False

    @contextmanager
    def _adding_to(self, pids: set[int]) -> Iterator[None]:
        """Add to `pids` the processes that are started in the block, and outlive it."""
        before = self.alive()
        try:
            yield
        finally:
            pids |= self.alive() - before

    def importing(self) -> AbstractContextManager[None]:
        return self._adding_to(self._from_imports)

    def accept_running(self) -> None:
        """Count all that is running now as the session's. Call this before the first test."""
        self._of_session |= self.alive()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        if fixturedef.scope not in ("session", "package"):
            return (yield)
        with self._adding_to(self._of_session):
            return (yield)

    def find(self) -> tuple[int, ...]:
        """Return the pids of the live processes that do not belong to the session."""
        alive = self.alive()
        self._of_session &= alive
        return tuple(sorted(alive - _with_descendants(self._of_session)))

    def end_those_of_imports(self) -> None:
        """End the processes that test files started as they were imported.

        A controller does this, since it runs no test and each worker starts them again.
        """
        pids = _with_descendants(self._from_imports)

        def left() -> list[psutil.Process]:
            return [process for process in family.descendants(self._keeper) if process.pid in pids]

        if pids:
            family.end_all(left)


def _children_of(pid: int) -> list[int]:
    """Return the first few children of each of a process's threads, as Linux lists them."""
    children = []
    for thread in posix.listdir(f"/proc/{pid}/task"):
        file = posix.open(f"/proc/{pid}/task/{thread}/children", posix.O_RDONLY)
        try:
            children += posix.read(file, 4096).split()
        finally:
            posix.close(file)
    return list(map(int, children))


def _with_descendants(pids: set[int]) -> set[int]:
    return pids | {process.pid for pid in pids for process in family.descendants(pid)}
