"""Finds out which -m and -k filters each test passes, for the tools that explain a selection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import pytest

from nox_tiers.plan.manifest import Filter, Probed
from nox_tiers.plugin.pytest_adapter import Expression, matchers_of


def probe(items: Mapping[str, pytest.Item], filters: Sequence[Filter]) -> dict[str, Probed]:
    """Return, for each test, its parameters and the filters that it fails. Deselect nothing."""
    compiled = {}
    for rule in filters:
        try:
            compiled[rule] = Expression.compile(rule.expression)
        except Exception as error:
            raise pytest.UsageError(f'{rule.option} "{rule.expression}": {error}') from None
    # Most -m filters depend only on the names of a test's marks, which many tests share. Only `-m
    # "name(key=value)"` and -k must be evaluated for each test.
    by_names = [rule for rule in compiled if rule.option == "-m" and "=" not in rule.expression]
    by_item = [rule for rule in compiled if rule not in by_names]

    def failing(rules: Sequence[Filter], item: pytest.Item) -> frozenset[Filter]:
        if not rules:
            return frozenset()
        matchers = matchers_of(item)
        return frozenset(
            rule for rule in rules if not compiled[rule].evaluate(matchers[rule.option])
        )

    by_marks: dict[frozenset[str], frozenset[Filter]] = {}
    probed = {}
    for key, item in items.items():
        marks = frozenset(mark.name for mark in item.iter_markers())
        if marks not in by_marks:
            by_marks[marks] = failing(by_names, item)
        by_itself = failing(by_item, item)
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        values = tuple(f"{name}={_shown(value)}" for name, value in parameters.items())
        fails = by_marks[marks] | by_itself if by_itself else by_marks[marks]
        probed[key] = Probed(fails, values, "skip" in marks, item.nodeid)
    return probed


def _shown(value: object) -> str:
    with suppress(Exception):
        return repr(value)[:80]
    return "?"
