"""A worker's plugin that notices processes which outlive the file that started them."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import pytest

from nox_tiers.processes import family


class Strays:
    def __init__(self) -> None:
        self._keeper = os.getppid()  # which adopts whatever detaches itself
        self._owned: set[int] = set()

    def _alive(self) -> set[int]:
        everyone = family.descendants(self._keeper)
        others = (process for process in everyone if process.pid != os.getpid())
        return {process.pid for process in others if not family.is_python_helper(process)}

    def own_all(self) -> None:
        """Whatever conftests and plugins have started belongs to the session."""
        self._owned = self._alive()

    @contextmanager
    def _owning(self) -> Iterator[None]:
        before = self._alive()
        try:
            yield
        finally:
            self._owned |= self._alive() - before

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        if fixturedef.scope not in ("session", "package"):
            return (yield)
        with self._owning():
            return (yield)

    def find(self) -> tuple[int, ...]:
        alive = self._alive()
        self._owned &= alive
        theirs = {each.pid for pid in self._owned for each in family.descendants(pid)}
        return tuple(sorted(alive - self._owned - theirs))
