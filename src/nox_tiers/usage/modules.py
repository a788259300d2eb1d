"""Follows imports through a tree's outlines: what a reference stands for, and what a file loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import TypeVar

from nox_tiers.usage.imports import ModuleTable, inits_above
from nox_tiers.usage.record import EMPTY, Outline

Node = TypeVar("Node")

# This is a file and a name at its top level. The name "" is the module itself.
Name = tuple[str, str]
_MOST_HOPS = 8  # A name is followed through at most this many imports in a row.


def reachable(roots: Iterable[Node], next_of: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the roots, and all to which `next_of` leads from them in any number of steps."""
    reached = set(roots)
    pending = list(reached)
    while pending:
        fresh = set(next_of(pending.pop())) - reached
        reached |= fresh
        pending += fresh
    return reached


class Modules(ModuleTable):
    """The table of a tree's modules, with the outlines that say what some of them import."""

    def __init__(self, outlines: Mapping[str, Outline], paths: Iterable[str]) -> None:
        aliases = {path: outline.aliases for path, outline in outlines.items()}
        super().__init__([*paths, *outlines], aliases)
        self._outlines = outlines
        self.names_in = cache(lambda reference: frozenset(self._names_in(reference, 0)))
        self._bindings = cache(self._bindings_in)

    def named_by(self, path: str, words: Iterable[str]) -> Iterator[Name]:
        """Yield the top-level names that these words of a file stand for."""
        for word in words:
            if word[0] == "@":
                yield from self.names_in(word[1:])
            elif word.isidentifier():
                yield path, word
                for source in self._bindings(path).get("*", ()):
                    yield from self.names_in(source.removesuffix("*") + word)

    def _names_in(self, reference: str, depth: int) -> Iterator[Name]:
        """Yield the name that a dotted reference stands for, and each that it passes on the way."""
        parts = reference.split(".")
        yield from ((path, "") for path in self.files_of(reference))
        for index in range(1, len(parts)):
            for path in self.files_of(".".join(parts[:index])):
                yield path, parts[index]
                bindings = self._bindings(path) if depth < _MOST_HOPS else {}
                starred = (
                    source.removesuffix("*") + parts[index] for source in bindings.get("*", ())
                )
                for target in bindings.get(parts[index]) or starred:
                    if (further := ".".join([target, *parts[index + 1 :]])) != reference:
                        yield from self._names_in(further, depth + 1)

    def _bindings_in(self, path: str) -> dict[str, set[str]]:
        """Return, for each name that the file imports, the dotted names that it may stand for."""
        bindings: dict[str, set[str]] = {}
        for statement in self._outlines.get(path, EMPTY).statements:
            # This leaves out `import a.b`, which binds only `a`.
            if statement.imports and f"@{statement.imports}" in statement.words:
                bindings.setdefault(statement.binds[0], set()).add(statement.imports)
        return bindings

    def imports_of(self, path: str) -> list[tuple[str, str]]:
        """Return the files and libraries that a file imports, in order, each with its guard."""
        imports = []
        for statement in self._outlines.get(path, EMPTY).statements:
            if statement.is_run_import:
                names = self.loaded_by(statement.imports)
                imports += [(name, statement.guard) for name in names if name != path]
        return list(dict.fromkeys(imports))

    def closure(self, path: str) -> set[tuple[str, str]]:
        """Return all that loading a file loads, each with its guard.

        An import with a guard may not happen, so it is listed but not followed any further.
        """

        def loads(entry: tuple[str, str]) -> list[tuple[str, str]]:
            file, guard = entry
            if guard or file not in self._outlines:
                return []
            return [*self.imports_of(file), *((init, "") for init in self.packages_of(file))]

        return reachable([(path, "")], loads)

    def may_lead_back(self, start: str, path: str) -> bool:
        """Return whether `start` may import `path`, other than through the packages above `path`.

        Anything may import a package's own __init__.py.
        """
        packages = set(self.packages_of(path))
        return path in packages or path in reachable(
            [start], lambda file: {name for name, _ in self.imports_of(file)} - packages
        )

    def packages_of(self, path: str) -> list[str]:
        """Return the __init__.py files of the packages that contain this file."""
        return [init for init in inits_above(path) if init in self._outlines]
