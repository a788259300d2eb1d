"""Turns the items that pytest collected into the tests of a manifest."""

from __future__ import annotations

import inspect
import linecache
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType

import pytest
from pytest_rerunfailures import get_reruns_condition, get_reruns_count
from pytest_shard.pytest_shard import sha256hash

from nox_tiers.plan.manifest import Reruns, Test, join_ties
from nox_tiers.plugin.ids import Ids
from nox_tiers.plugin.marks import demand_of, model_requests
from nox_tiers.plugin.traits import TraitReader
from nox_tiers.run.messages import PytestRun

_ORDER_MARKS = frozenset({"order", "run", "first", "second", "last", "incremental"})
_DEPENDENCY_MARKS = frozenset({"dependency", "depends"})
_NO_RERUNS = Reruns()


def describe(
    items: Mapping[str, pytest.Item], ids: Ids, run: PytestRun, traits_of: TraitReader
) -> tuple[Test, ...]:
    """Return a manifest's test for each item. The keys of `items` are the tests' identities."""
    files = {identity: ids.file_of(item) for identity, item in items.items()}
    test_groups = _test_groups(items, files)
    tests, shards = [], run.shards
    for identity, (test_id, item) in zip(items, ids.numbered(items.values()), strict=True):
        test_group = test_groups.get(identity)
        test = Test(
            test_id,
            files[identity],
            test_group=test_group,
            traits=traits_of(item),
            reruns=_reruns(item),
            hashed_shard=sha256hash(ascii(test_group) if test_group else item.nodeid) % shards
            if shards > 1
            else 0,
            numbered_id=None if identity == test_id else identity,
            code=_digest_of(item) if run.learns_devices else 0,
        )
        try:
            tests.append(test._replace(demand=demand_of(item), models=model_requests(item)))
        except ValueError as error:
            line = "" if item.location[1] is None else f":{item.location[1] + 1}"
            tests.append(test._replace(mistake=f"{test.file}{line}: {error}"))
    return tuple(tests)


def _digest_of(item: pytest.Item) -> int:
    """Return a digest of the test function's source, which stays the same if the function moves."""
    with suppress(Exception):  # A plugin's item has no function, and a callable object has no code.
        return _digest_of_code(inspect.unwrap(item.function).__code__)  # type: ignore[attr-defined]
    return 0


@lru_cache(maxsize=1)  # The cases of one function come in a row.
def _digest_of_code(code: CodeType) -> int:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return zlib.crc32("".join(inspect.getblock(lines)).encode(errors="replace"))


def _test_groups(items: Mapping[str, pytest.Item], files: Mapping[str, str]) -> dict[str, str]:
    """Return the name of its test group for each test that must share a process with others.

    The name is shown in messages.
    """
    ties: dict[str, list[str]] = {}
    ordered: set[str] = set()
    dependent: set[str] = set()
    across_files = False
    for identity, item in items.items():
        # Only the plugin knows how its items depend on each other, as a notebook's cells do.
        if item.getparent(pytest.Module) is None:
            ties.setdefault(identity, []).append(f"{files[identity]}, whose tests a plugin made,")
        for mark in item.iter_markers():
            if mark.name == "xdist_group":
                name = mark.args[0] if mark.args else mark.kwargs.get("name", "default")
                ties.setdefault(identity, []).append(f'the xdist_group "{name}"')
            elif mark.name in _ORDER_MARKS:
                ordered.add(files[identity])
            elif mark.name in _DEPENDENCY_MARKS:
                dependent.add(files[identity])
                across_files |= mark.kwargs.get("scope") in ("session", "package")
    for identity, file in files.items():
        if file in dependent and across_files:
            ties.setdefault(identity, []).append("the files with dependency marks")
        elif file in dependent or file in ordered:
            ties.setdefault(identity, []).append(f"{file}, with its ordering or dependency marks,")
    return join_ties(ties)


def _reruns(item: pytest.Item) -> Reruns:
    """Return pytest-rerunfailures' settings for this test, for attempts that need a new process."""
    config = item.config
    if not hasattr(config.option, "reruns") or not (times := get_reruns_count(item)):
        return _NO_RERUNS
    mark = item.get_closest_marker("flaky")
    of_mark = mark.kwargs if mark else {}
    if "condition" in of_mark and not _condition_is_true(item):
        return _NO_RERUNS

    def patterns(name: str) -> tuple[str, ...]:
        given = of_mark.get(name, _rerun_patterns(config, name))
        given = [given] if isinstance(given, str | type) else given
        return tuple(getattr(pattern, "__name__", pattern) for pattern in given or ())

    return Reruns(int(times), patterns("only_rerun"), patterns("rerun_except"))


def _condition_is_true(item: pytest.Item) -> bool:
    """Evaluate the `flaky` mark's condition, and return False if that raises.

    A condition may refer to the test's exception, and after a crash there is none.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return bool(get_reruns_condition(item))
        except (Exception, pytest.fail.Exception):
            return False


def _rerun_patterns(config: pytest.Config, name: str) -> list[str]:
    try:
        return list(config.getoption(name, None) or config.getini(name) or ())
    except ValueError:  # Older releases have no such setting.
        return []
