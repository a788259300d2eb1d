"""Turning collected items into a manifest's tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks
from pytest_rerunfailures import get_reruns_count
from pytest_shard.pytest_shard import sha256hash

from nox_tiers.plugin.marks import demand_of, model_requests
from nox_tiers.plugin.tree import Ids
from nox_tiers.records.manifest import Reruns, Test

_ORDER_MARKS = frozenset({"order", "run", "first", "second", "last", "incremental"})
_DEPENDENCY_MARKS = frozenset({"dependency", "depends"})
_NO_RERUNS = Reruns()


def by_id(items: Iterable[pytest.Item], ids: Ids) -> dict[str, pytest.Item]:
    """Items that share an id, as some plugins make them, are numbered: none may be lost."""
    found: dict[str, pytest.Item] = {}
    repeats: Counter[str] = Counter()
    for item in items:
        key = ids.of(item)
        repeats[key] += 1
        found[key if repeats[key] == 1 else f"{key}#{repeats[key]}"] = item
    return found


def is_skipped(item: pytest.Item) -> bool:
    return _holds(evaluate_skip_marks, item)


def may_fail(item: pytest.Item) -> bool:
    return _holds(evaluate_xfail_marks, item)


def _holds(marks: Callable[[pytest.Item], object], item: pytest.Item) -> bool:
    try:
        return marks(item) is not None
    except (Exception, pytest.fail.Exception):  # pytest will report it, at the test's set-up
        return False


def describe(items: Mapping[str, pytest.Item], ids: Ids, shards: int) -> tuple[Test, ...]:
    files = {key: ids.file_of(item) for key, item in items.items()}
    bonds = _bonds(items, files)
    tests = []
    for key, item in items.items():
        bond = bonds.get(key)
        hashed = sha256hash(ascii(bond) if bond else _encodable(key)) % shards if shards > 1 else 0
        test = Test(
            key,
            files[key],
            None,
            (),
            bond,
            is_skipped(item),
            _reruns(item),
            hashed,
            may_fail=may_fail(item),
        )
        try:
            tests.append(test._replace(demand=demand_of(item), models=model_requests(item)))
        except ValueError as error:
            line = "" if item.location[1] is None else f":{item.location[1] + 1}"
            tests.append(test._replace(mistake=f"{files[key]}{line}: {error}"))
    return tuple(tests)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _bonds(items: Mapping[str, pytest.Item], files: Mapping[str, str]) -> dict[str, str]:
    """For each test that must share a process with others, a name for all of them."""
    ties: dict[str, list[str]] = {}
    ordered: set[str] = set()
    dependent: set[str] = set()
    across_files = False
    for key, item in items.items():
        for mark in item.iter_markers():
            if mark.name == "xdist_group":
                name = mark.args[0] if mark.args else mark.kwargs.get("name", "default")
                ties.setdefault(key, []).append(f'the xdist_group "{name}"')
            elif mark.name in _ORDER_MARKS:
                ordered.add(files[key])
            elif mark.name in _DEPENDENCY_MARKS:
                dependent.add(files[key])
                across_files |= mark.kwargs.get("scope") in ("session", "package")
    for key, file in files.items():
        if file in dependent and across_files:
            ties.setdefault(key, []).append("the files with dependency marks")
        elif file in dependent or file in ordered:
            ties.setdefault(key, []).append(f"{file}, with its ordering or dependency marks,")
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in leaders:
            name = leaders[name]
        return name

    for names in ties.values():
        first, *others = sorted(set(map(leader, names)))
        leaders |= dict.fromkeys(others, first)
    return {key: leader(names[0]) for key, names in ties.items()}


def _reruns(item: pytest.Item) -> Reruns:
    """pytest-rerunfailures' settings for this test, for the attempts that need a new process."""
    config = item.config
    if not hasattr(config.option, "reruns") or not (times := get_reruns_count(item)):
        return _NO_RERUNS
    mark = item.get_closest_marker("flaky")
    own = mark.kwargs if mark else {}
    if not own.get("condition", True):
        return _NO_RERUNS

    def patterns(name: str) -> tuple[str, ...]:
        found = own.get(name, _rerun_patterns(config, name))
        found = [found] if isinstance(found, str | type) else found
        return tuple(getattr(each, "__name__", each) for each in found or ())

    return Reruns(int(times), patterns("only_rerun"), patterns("rerun_except"))


def _rerun_patterns(config: pytest.Config, name: str) -> list[str]:
    try:
        return list(config.getoption(name, None) or config.getini(name) or ())
    except ValueError:  # older releases have no such setting
        return []
