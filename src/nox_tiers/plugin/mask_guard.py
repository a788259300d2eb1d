"""A worker's plugin that notices when the project overwrites the worker's device mask."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from os import environb, fsdecode  # These are bound now, so that mocks cannot replace them.

import pytest

from nox_tiers.host.accelerators.vendor import entries_of
from nox_tiers.host.accelerators.vendors import MASKS
from nox_tiers.plugin.pytest_adapter import is_autouse


class MaskGuard:
    """Checks the mask after imports, and after session, package and autouse fixtures.

    A test, and a fixture that it asks for, may change the mask for the processes that it starts.
    """

    def __init__(self) -> None:
        self._given = {name: _value_of(name) for name in MASKS}
        self.problem: str | None = None  # This is set once a fixture has widened the mask.

    @property
    def _guarded(self) -> Mapping[str, str | None]:
        """The masks to check. A host without GPUs gives no mask, and has no device to protect."""
        return self._given if set(self._given.values()) != {None} else {}

    def expect(self, variables: Mapping[str, str]) -> None:
        """Record the masks among these variables as the ones that this worker was given."""
        self._given |= {name: variables[name] for name in MASKS if name in variables}

    def changed_by_imports(self) -> str | None:
        """Return an error message if a conftest or an import has changed the mask."""
        for name, given in self._guarded.items():
            if _visible(now := _value_of(name)) != _visible(given):
                return _complaint(name, given, now, "a conftest or an import")
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        if fixturedef.scope not in ("session", "package") and not is_autouse(fixturedef):
            return (yield)
        before = {name: _value_of(name) for name in MASKS}
        result = yield
        for name, given in self._guarded.items():
            now = _value_of(name)
            leased, visible = _visible(given) or set(), _visible(now) or set()
            if now != before[name] and not visible <= leased:
                self.problem = _complaint(name, given, now, f"the fixture {fixturedef.argname}")
        return result

    def pytest_runtest_logfinish(self) -> None:
        if all(_value_of(name) == given for name, given in self._given.items()):
            self.problem = None


def _value_of(name: str) -> str | None:
    value = environb.get(name.encode())
    return None if value is None else fsdecode(value)


def _visible(mask: str | None) -> set[str] | None:
    return None if mask is None else set(entries_of(mask)) - {"-1"}


def _complaint(name: str, given: str | None, now: str | None, culprit: str) -> str:
    return (
        f"{name} was {given!r} when this worker started, and {culprit} changed it to {now!r}, so "
        "tests would use devices leased to others. Remove that line, or skip it when "
        '"NOX_TIERS_TIER" is in os.environ.'
    )
