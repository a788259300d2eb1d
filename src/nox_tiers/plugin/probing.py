"""For the tools that explain a selection: which filters each test passes, and its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pytest
from _pytest.mark import KeywordMatcher, MarkMatcher
from _pytest.mark.expression import Expression

from nox_tiers.records.manifest import Filter, Probed


def probe(items: Mapping[str, pytest.Item], filters: Sequence[Filter]) -> dict[str, Probed]:
    compiled = {}
    for each in filters:
        try:
            compiled[each] = Expression.compile(each.expression)
        except Exception as error:
            raise pytest.UsageError(f'{each.option} "{each.expression}": {error}') from None
    found = {}
    for key, item in items.items():
        matchers: dict[str, Any] = {"-m": _mark_matcher(item), "-k": KeywordMatcher.from_item(item)}
        failed = (f for f, test in compiled.items() if not test.evaluate(matchers[f.option]))
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        values = tuple(f"{name}={_shown(value)}" for name, value in parameters.items())
        found[key] = Probed(frozenset(failed), values, item.get_closest_marker("skip") is not None)
    return found


def _mark_matcher(item: pytest.Item) -> object:
    from_item = getattr(MarkMatcher, "from_item", None)  # before pytest 9.2
    return from_item(item) if from_item else MarkMatcher.from_markers(item.iter_markers())


def _shown(value: object) -> str:
    with suppress(Exception):
        return repr(value)[:80]
    return "?"
