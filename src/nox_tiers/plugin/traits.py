"""Reads the traits of a test that may differ between two collections: skip, xfail, parameters."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Literal, TypeVar

import pytest

from nox_tiers.plan.manifest import Traits
from nox_tiers.plugin.pytest_adapter import evaluate_skip_marks, evaluate_xfail_marks

T = TypeVar("T")

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
_DEEPEST = 6


class TraitReader:
    """Reads the traits of items. Create it with all collected items, then call it with one."""

    def __init__(self, collected: Iterable[pytest.Item]) -> None:
        ids = [item.nodeid for item in collected]
        self._with_id = Counter(ids)
        self._of_function = Counter(nodeid.partition("[")[0] for nodeid in ids)
        # Many tests often share one large value, so digests are cached by the value's id(). The
        # value is kept too, so that no other object gets that id.
        self._digests: dict[int, tuple[object, int]] = {}

    def __call__(self, item: pytest.Item) -> Traits:
        case = getattr(item, "callspec", None)
        values = list(case.params.values()) if case else []
        # An id such as `size0` only gives a position in a list, and means another test where the
        # list is shorter. So the number of cases counts as a parameter.
        if case and any(
            _is_positional(name, value, case.id) for name, value in case.params.items()
        ):
            values.append(self._of_function[item.nodeid.partition("[")[0]])
        if self._with_id[item.nodeid] > 1:
            values.append(self._with_id[item.nodeid])
        digest = self._digest(values, 0) if values else 0
        skip, late = _skip(item)
        return Traits(skip, _xfail(item), digest, late)

    def _digest(self, value: object, depth: int) -> int:
        """Return a digest of plain data. Of any other object, use only the type.

        The text of such an object may contain an address, which differs between processes.
        """
        if type(value) in _SCALARS:
            # str() refuses a very long integer.
            text = hex(value) if type(value) is int else ascii(value)
            return zlib.crc32(text.encode())
        if id(value) not in self._digests:
            members = []
            with suppress(Exception):  # A mock or a proxy may only claim to be a container.
                members = _members(value) if depth < _DEEPEST else []
            digests = [self._digest(member, depth + 1) for member in members]
            digests = sorted(digests) if type(value) in (set, frozenset) else digests
            self._digests[id(value)] = value, zlib.crc32(ascii((type(value), digests)).encode())
        return self._digests[id(value)][1]


def _members(value: object) -> list[object]:
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value)]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return [vars(value)]
    if isinstance(value, PurePath):
        return [str(value)]
    if isinstance(value, enum.Enum):
        return [value.name]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


def _is_positional(name: str, value: object, case_id: str) -> bool:
    """Return whether pytest named this case by its position, and its value cannot identify it."""
    return not _is_plain(value) and bool(re.search(rf"\b{re.escape(name)}\d+\b", case_id))


def _is_plain(value: object) -> bool:
    """Return whether the value is simple enough for its digest to tell it from other values."""
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(type(member) in _SCALARS for member in _members(value))
    return type(value) in _SCALARS


def _skip(item: pytest.Item) -> tuple[str | None, bool]:
    """Return the reason to skip the test, if any, and whether its fixtures are set up first."""
    if mark := _evaluated(evaluate_skip_marks, item):
        return str(mark.reason), False
    for owner in _unittest_owners(item):
        if getattr(owner, "__unittest_skip__", False):
            return str(getattr(owner, "__unittest_skip_why__", "")), not isinstance(owner, type)
    return None, False


def skip_as(traits: Traits, item: pytest.Item) -> None:
    """Make the item skip here if it skipped in the collection that found these traits."""
    if traits.skip is None or _skip(item)[0] is not None:
        return
    if traits.skips_late:
        item.runtest = partial(pytest.skip, traits.skip)  # type: ignore[method-assign]
    else:
        item.add_marker(pytest.mark.skip(traits.skip))


def _xfail(item: pytest.Item) -> Literal["lenient", "strict"] | None:
    if any(
        getattr(owner, "__unittest_expecting_failure__", False) for owner in _unittest_owners(item)
    ):
        return "strict"
    if not (mark := _evaluated(evaluate_xfail_marks, item)) or item.config.option.runxfail:
        return None
    return "strict" if (mark.strict or mark.raises) and mark.run else "lenient"


def _unittest_owners(item: pytest.Item) -> tuple[object, ...]:
    """Return the objects on which unittest's skip and expectedFailure decorators leave a flag.

    They only flag a TestCase and its methods, but wrap a plain function so that it raises.
    """
    if not isinstance(item, pytest.Function):
        return ()
    if type(item).__name__ == "TestCaseFunction":
        return item.cls, getattr(item.cls, item.name, None)
    return (item.function,) if hasattr(item.function, "__unittest_skip__") else ()


def _evaluated(marks: Callable[[pytest.Item], T], item: pytest.Item) -> T | None:
    try:
        return marks(item)
    except (Exception, pytest.fail.Exception):
        # pytest will report this error when it sets the test up.
        return None
