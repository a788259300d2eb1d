"""Notices which environment variables are read and set while modules are imported.

There are three reasons:

- A project may change a variable that a preloaded module has already read. Under plain pytest the
  module would be imported after the change, and see the new value.
- If collection reads the name of the tier or the hardware group, its result cannot be reused for
  another tier or group.
- A controller cannot become a worker if a variable that it has read would then have to change.
"""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, SupportsIndex

from nox_tiers.run.messages import StalePreload

_OF_PYTEST = ("PYTEST_", "COV_CORE_")
_ENVIRON_MODULES = ("os", "collections.abc")  # The methods of os.environ are defined in these.
# These packages go through the environment only to find their own variables.
_KEEP_NO_COPY = ("nox_tiers", "_pytest", "tqdm")
_Environ = type(os.environ)
_readers: dict[str, str] = {}  # This maps a variable to the first preloaded module that read it.
# This maps a prefix, which may be empty, to the first module that read all such variables.
_scanners: dict[str, str] = {}
_defaulted: set[str] = set()  # Preloaded modules have set these variables themselves.


class _Name(str):
    """A variable's name that records which prefixes it is tested for, as tqdm tests for TQDM_."""

    prefixes: set[str]

    def startswith(self, prefix: Any, *more: Any) -> bool:
        self.prefixes.update([prefix] if isinstance(prefix, str) else prefix)
        return super().startswith(prefix, *more)


def _names_noting(names: Iterable[str], prefixes: set[str]) -> Iterator[str]:
    for name in map(_Name, names):
        name.prefixes = prefixes
        yield name


@contextmanager
def noting_reads(module: str) -> Iterator[set[str]]:
    """Record what a preloaded module reads as it is imported. Yield the names that it asks for."""
    read: set[str] = set()
    scans: list[set[str]] = []

    class Watched(_Environ):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> object:
            if _asks_by_name(sys._getframe(1)):
                read.add(name)
            return super().__getitem__(name)

        def __iter__(self) -> object:
            # The standard library copies the environment only to start a program with it.
            if _package_of(sys._getframe(1)) in sys.stdlib_module_names:
                return super().__iter__()
            scans.append(set())
            return _names_noting(super().__iter__(), scans[-1])

    before = set(os.environ)
    with _environ_as(Watched):
        yield read
    _defaulted.update(os.environ.keys() - before)
    for name in read:
        _readers.setdefault(name, module)
    for prefix in (prefix for prefixes in scans for prefix in prefixes or [""]):
        _scanners.setdefault(prefix, module)


def _asks_by_name(caller: FrameType) -> bool:
    """Return whether the caller asks for one variable, and is not copying the whole environment."""
    code = caller.f_code
    if caller.f_globals.get("__name__") in _ENVIRON_MODULES:
        return code.co_name in ("get", "__contains__", "setdefault", "pop")
    return dis.opname[code.co_code[caller.f_lasti]] in ("BINARY_SUBSCR", "BINARY_OP")


def _package_of(caller: FrameType) -> str:
    """Return the package of the nearest caller that is not a method of os.environ."""
    while caller.f_back and caller.f_globals.get("__name__") in _ENVIRON_MODULES:
        caller = caller.f_back
    return str(caller.f_globals.get("__name__", "")).partition(".")[0]


class Reads:
    """The variables that collection has read, as far as Python can tell."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._copiers: set[str] = set()  # These packages have gone through all the variables.

    def note_lookup(self, name: str, caller: FrameType) -> None:
        if _asks_by_name(caller) and _package_of(caller) != "nox_tiers":
            self._names.add(name)

    def note_copy(self, package: str) -> None:
        if package not in sys.stdlib_module_names and package not in _KEEP_NO_COPY:
            self._copiers.add(package)

    @property
    def names(self) -> frozenset[str] | None:
        """The names of the variables, or None if something may have kept a copy of all."""
        return None if self._copiers else frozenset(self._names)

    def among(self, own_names: Iterable[str]) -> frozenset[str]:
        """Return which of these variables, all of them nox-tiers' own, collection may have read.

        If the project's code has copied the whole environment, it may have read any of them. A copy
        by an installed library does not count, since no library knows these variables.
        """
        files = (getattr(sys.modules.get(package), "__file__", "") for package in self._copiers)
        by_project = any("-packages/" not in (file or "") for file in files)
        return frozenset(name for name in own_names if by_project or name in self._names)


def snapshot() -> dict[bytes, bytes]:
    """Return a copy of the environment, without the cost of being watched."""
    return dict(os.environb)


def set_since(before: Mapping[bytes, bytes]) -> dict[str, str]:
    """Return the variables that have got a new value since this snapshot."""
    changed = os.environb.items() - before.items()
    return {os.fsdecode(name): os.fsdecode(value) for name, value in changed}


@contextmanager
def watching(on_stale: Callable[[StalePreload], None], reads: Reads) -> Iterator[None]:
    """Watch the environment during collection, and note in `reads` what is read.

    Call `on_stale` if the project changes a variable that a preloaded module has read.
    """

    def check(name: str, value: str | None) -> None:
        scanners = (module for prefix, module in _scanners.items() if name.startswith(prefix))
        scanner = None if name.startswith(_OF_PYTEST) else next(scanners, None)
        if (module := _readers.get(name, scanner)) and value != os.environ.get(name):
            on_stale(
                StalePreload(module, f"reads {name}, which the project sets; move that to env=")
            )

    class Watched(_Environ):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> object:
            reads.note_lookup(name, sys._getframe(1))
            return super().__getitem__(name)

        def __iter__(self) -> object:
            reads.note_copy(_package_of(sys._getframe(1)))
            return super().__iter__()

        def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # The module `copy` calls this.
            reads.note_copy("unknown")
            return super().__reduce_ex__(protocol)

        def __setitem__(self, name: str, value: str) -> None:
            check(name, value)
            super().__setitem__(name, value)

        def __delitem__(self, name: str) -> None:
            check(name, None)
            super().__delitem__(name)

        def setdefault(self, key: str, value: str) -> object:
            # Under plain pytest this call would have come first and set the variable. Here a
            # preloaded module has already set it, so the project's value would be lost.
            if key in _defaulted:
                check(key, value)
            return super().setdefault(key, value)

    with _environ_as(Watched):
        yield


@contextmanager
def _environ_as(kind: type) -> Iterator[None]:
    environ = os.environ
    environ.__class__ = kind
    try:
        yield
    finally:
        environ.__class__ = _Environ
