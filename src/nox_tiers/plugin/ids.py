"""Our names for pytest's nodes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest


class Ids:
    """Ids start at the noxfile. pytest's own start at its root, which may be another folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[Path, str | None] = {}  # None where pytest's id serves

    def of(self, node: pytest.Item | pytest.Collector) -> str:
        if node.path not in self._files:
            alike = node.config.rootpath == self._root and node.path.is_relative_to(self._root)
            self._files[node.path] = None if alike else os.path.relpath(node.path, self._root)
        if (file := self._files[node.path]) is None:
            return node.nodeid or "."
        _, separator, names = node.nodeid.partition("::")
        return file + separator + names

    def file_of(self, item: pytest.Item) -> str:
        file = next((node for node in item.listchain() if isinstance(node, pytest.File)), item)
        return self.of(file).partition("::")[0]

    def numbered(self, items: Iterable[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
        """Some plugins give several items one id. The second is then `id#2`, and so on."""
        repeats: Counter[str] = Counter()
        for item in items:
            repeats[name := self.of(item)] += 1
            yield name if repeats[name] == 1 else f"{name}#{repeats[name]}", item
