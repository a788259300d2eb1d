"""A plugin that tells the recorder where each test and shared fixture begins and ends."""

from __future__ import annotations

import sys
from collections.abc import Generator
from itertools import count
from pathlib import Path

# These functions are bound now, so that a test's mocks cannot replace them.
from posix import O_RDONLY, close, fstat, kill, pread
from posix import open as open_file

import msgspec
import pytest

from nox_tiers.plugin import pytest_adapter
from nox_tiers.usage.record import Cut, CutKind
from nox_tiers.usage.tracing.log import PIDS
from nox_tiers.usage.tracing.recorder import Recorder


class UsageCuts:
    """Writes a marker, called a cut, into the usage log where a test or a fixture begins or ends.

    Only shared fixtures get cuts: those whose scope is wider than one test. Each cut lists the
    descendant processes that are alive, and the shared fixtures that were used.
    """

    def __init__(self, recorder: Recorder, log: Path) -> None:
        self._recorder, self._pids, self._read = recorder, f"{log}{PIDS}", 0
        self._children: set[int] = set()
        self._fixtures: dict[pytest.FixtureDef[object], int] = {}
        self._numbers = count()
        self._requested: tuple[int, ...] = ()
        self._test = ""
        recorder.lead(str(log))

    def expect(self, identity: str) -> None:
        """Name the test that is about to run."""
        self._test = identity

    def cut(self, kind: CutKind, **more: object) -> None:
        cut = Cut(kind, tuple(self._living()), **more)  # type: ignore[arg-type]
        self._recorder.cut(msgspec.json.encode(cut).decode())

    def _living(self) -> set[int]:
        """Return the pids of the descendants that have written to the log and are still alive."""
        file = open_file(self._pids, O_RDONLY)
        try:
            born = pread(file, fstat(file).st_size - self._read, self._read)
        finally:
            close(file)
        self._read += len(born)
        self._children = set(filter(_is_alive, {*self._children, *map(int, born.split())}))
        return self._children

    def _shared(self, names: list[str]) -> tuple[int, ...]:
        """Return the numbers of the live shared fixtures that have one of these names."""
        return tuple(
            number for fixture, number in self._fixtures.items() if fixture.argname in names
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.cut("test begins")
        self._requested = tuple(self._fixtures.values())
        # We cannot record what such an item uses. The code of a doctest, for example, has no file.
        if not isinstance(item, pytest.Function):
            self._recorder.blind("it is no Python function")
        result = yield
        marks = " ".join(sorted({mark.name for mark in item.iter_markers()}))
        test = self._test.encode(errors="replace").decode()
        self.cut(
            "test ends",
            fixtures=self._requested,
            test=test,
            marks=marks,
            sees_all_threads=hasattr(sys, "monitoring"),
        )
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        self._requested = self._shared(pytest_adapter.fixtures_asked_for(item))
        # Shared fixtures may be torn down now. This keeps the test's own work apart from that.
        if self._fixtures and (nextitem is None or nextitem.parent is not item.parent):
            self.cut("teardown begins")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        self.cut("fixture begins")
        try:
            return (yield)
        finally:
            others = self._shared(request.fixturenames)
            self._fixtures[fixturedef] = next(self._numbers)
            self.cut("fixture ends", fixtures=(self._fixtures[fixturedef], *others))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        if fixturedef in self._fixtures:
            self.cut("fixture is gone", fixtures=(self._fixtures.pop(fixturedef),))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self.cut("session ends")


def _is_alive(pid: int) -> bool:
    try:
        kill(pid, 0)  # Signal 0 only checks that the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
