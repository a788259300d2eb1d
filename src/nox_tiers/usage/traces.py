"""Reads the log of a worker and its descendants, and divides it into stretches.

A stretch is one step of the worker's work, such as a test or the set-up of a shared fixture. The
worker ends each with an entry that is called a cut.
"""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from operator import itemgetter
from pathlib import Path, PurePosixPath

import msgspec

from nox_tiers.usage.outlining import is_test_file, outline_of
from nox_tiers.usage.record import (
    ANY_NAME,
    EMPTY,
    FACTS,
    LISTED,
    LOADED,
    OPENED,
    SEES_ANY_NAME,
    SIGNATURE,
    STARTS_PROGRAMS,
    UNSEEN,
    Cut,
    Unit,
)
from nox_tiers.usage.tracing import log
from nox_tiers.usage.tree import Tree

_SILENT_CHILD = (FACTS, UNSEEN + "a Python or a script was started, and recorded nothing")
_ANY_NAME = (FACTS, SEES_ANY_NAME)
_IMPORTED = re.compile(r"[\n:;][ \t]*import +([\w., ]+)")
_IMPORTED_FROM = re.compile(r"from +(\w+)[\w.]* +import\b")
_LOOKED_UP = re.compile(r"(?:import_module\(|__import__\(|modules\[|modules\.get\()\s*f?['\"](\w+)")


@dataclass(eq=False)
class Trace:
    """Says what one process used: the worker in one stretch, or a descendant in all its life."""

    units: set[Unit] = field(default_factory=set)
    # These are pairs of a caller and a callee.
    calls: set[tuple[Unit, Unit]] = field(default_factory=set)
    loose: set[Unit] = field(default_factory=set)  # Some callers of these units are unknown.
    # A compiler read these functions, and may never call them.
    compiled: set[Unit] = field(default_factory=set)
    kept: set[Unit] = field(default_factory=set)  # A library may have these files in its cache.
    starters: set[Unit] = field(default_factory=set)  # These units started other processes.
    awaited: int = 0  # This many Pythons that it started have not written to the log.


@dataclass
class Stretch:
    """A worker's work up to a cut, and the descendants that were alive in it."""

    own: Trace = field(default_factory=Trace)
    children: list[Trace] = field(default_factory=list)
    cut: Cut | None = None  # The last stretch has none.

    def of_children(self) -> set[Unit]:
        """Return what the descendants used, with a gap if one of them has logged nothing."""
        units = set[Unit]().union(*(child.units for child in self.children))
        if any(trace.awaited for trace in (self.own, *self.children)):
            units.add(_SILENT_CHILD)
        return units


class Logs:
    """Reads a run's logs, and turns the paths and lines in them into units."""

    def __init__(self, tree: Tree, files: Collection[str]) -> None:
        """Only opening one of `files` counts as a use. They exclude the files that git ignores."""
        self._tree, self._files = tree, files
        self._folders = {str(folder) for file in files for folder in PurePosixPath(file).parents}
        self._place_of, self._lines = cache(tree.place_of), cache(self._lines_of)
        self._units, self._is_foreign = cache(self._units_of), cache(self._imports_nothing_of_ours)

    def read(self, path: Path) -> list[Stretch]:
        stretches, living = [Stretch()], dict[str, Trace]()
        things: dict[tuple[str, str], log.Thing] = {}
        starts = _Starts(stretches)
        worker = None
        for pid, kind, *fields in _entries(path):
            now = stretches[-1]
            if kind == log.LEADS:
                worker = pid
            elif kind in (log.STARTED, log.FORKED):
                now.children.append(living.setdefault(pid, Trace()))
                starts.heard(living[pid], living.get(fields[0]), fields[1:])
            elif kind == log.DEFINED:
                things[pid, fields[0]] = fields[1], int(fields[2]), "\t".join(fields[3:])
            elif kind == log.USED:
                trace = now.own if pid == worker else living.setdefault(pid, Trace())
                thing, caller = things[pid, fields[0]], things.get((pid, fields[1]))
                if thing[0] == log.LIBRARY and pid == worker:
                    # A library is logged only once, and any test may call it.
                    trace = stretches[0].own
                self._add(trace, thing, caller)
                if thing[0] == log.PYTHON:
                    starts.expect(trace, thing[2])
            elif kind == log.CUT:
                starts.match()
                now.cut = msgspec.json.decode(fields[0], type=Cut)
                alive = (living[child] for child in map(str, now.cut.alive) if child in living)
                stretches.append(Stretch(children=list(alive)))
        starts.match()
        starts.pass_up(reversed(living.values()))
        if Path(f"{path}{log.SPOILT}").exists():
            stretches[0].own.units.add((FACTS, UNSEEN + "its log could not be written"))
        return stretches

    def all_units(self, paths: Iterable[Path]) -> set[Unit]:
        """Return every unit that appears in these logs."""
        stretches = (stretch for path in paths for stretch in self.read(path))
        return {unit for stretch in stretches for unit in stretch.own.units | stretch.of_children()}

    def _add(self, trace: Trace, thing: log.Thing, caller: log.Thing | None) -> None:
        units, callers = self._units(thing), self._units(caller)[:1] if caller else ()
        if thing[0] == log.SIGNED and units and _only_finds_fixtures(units[0], callers):
            return
        trace.units.update(units)
        trace.calls.update(product(callers, units[:1]))
        if not callers:
            trace.loose.update(units[:1])
        if thing[0] == log.READ:
            trace.compiled.update(units[:1])
        elif thing[0] == log.KEPT:
            trace.kept.update(units)
        elif thing[0] in (log.PYTHON, log.COPY, log.PROGRAM):
            trace.starters.update(callers)

    def _units_of(self, thing: log.Thing) -> tuple[Unit, ...]:
        """Return the units that an entry of the log stands for, the most specific first."""
        kind, line, text = thing
        if kind == log.BLIND:
            return ((FACTS, UNSEEN + text),)
        if kind == log.PROGRAM:
            return ((FACTS, STARTS_PROGRAMS),)
        if kind == log.LIBRARY:
            return (_ANY_NAME,) if self._imports_ours(text) else ()
        if kind in (log.PYTHON, log.COPY):
            return ()
        file, module = text, ""
        if kind == log.NAMED:
            file, _, module = text.rpartition("\n")
        path, has_our_lines = self._place_of(file) if file.startswith("/") else (None, False)
        if path is None:
            is_foreign = kind != log.CODE or "-packages/" in file or self._is_foreign(file)
            return () if is_foreign else (_ANY_NAME,)
        if kind in (log.OPENED, log.KEPT):
            return ((path, OPENED),) if path in self._files or path in self._folders else ()
        if kind == log.LISTED:
            return ((path, LISTED),) if path in self._folders else ()
        if not has_our_lines or not self._tree.outline(path):
            return (path, OPENED), (path, LOADED), _ANY_NAME
        if kind == log.NAMED:
            self._tree.add_alias(path, module)
            return ()
        if name := self._function_at(path, line, is_inner=kind == log.INNER):
            return (path, name + SIGNATURE if kind == log.SIGNED else name), (path, LOADED)
        return ((path, LOADED),)

    def _function_at(self, path: str, line: int, *, is_inner: bool) -> str | None:
        """Return the function that contains a line.

        A lambda or a comprehension in a function's decorators or defaults is not part of it.
        """
        functions = self._lines(path)
        if not (index := bisect_right(functions, line, key=itemgetter(0))):
            return None
        _, body, last, name = functions[index - 1]
        return None if line > last or (is_inner and line < body) else name

    def _imports_ours(self, library: str) -> bool:
        """Return whether an installed file seems to import the project.

        There are thousands of such files, so their text is only searched, and not parsed.
        """
        try:
            text = Path(library).read_bytes().decode(errors="replace")
        except OSError:
            return False
        names = {*_IMPORTED_FROM.findall(text), *_LOOKED_UP.findall(text)}
        for line in _IMPORTED.findall(f"\n{text}"):
            names.update(re.findall(r"(?:^|,) *(\w+)", line))
        return any(name in self._tree.packages for name in names - sys.stdlib_module_names)

    def _imports_nothing_of_ours(self, file: str) -> bool:
        """Return whether a file outside the checkout surely imports nothing from the project.

        That is true of the code that a compiler generates. Any other may mention any name.
        """
        try:
            outline = outline_of(file.rpartition("/")[2], Path(file).read_bytes())
        except OSError:  # The file is gone, or the code was given with -c.
            return False
        if not outline:
            return False
        words = {word for piece in outline.pieces() for word in piece.words}
        packages = {word.lstrip("&@").partition(".")[0] for word in words if "@" in word[:2]}
        return ANY_NAME not in words and packages.isdisjoint(self._tree.packages)

    def _lines_of(self, path: str) -> list[tuple[int, int, int, str]]:
        """Return the `lines` and the name of each function of a file, in order."""
        outline = self._tree.outline(path) or EMPTY
        return sorted((*function.lines, name) for name, function in outline.functions.items())


class _Starts:
    """Matches each Python that was started with one that then wrote to the log.

    A start without a match is a gap in the record.
    """

    def __init__(self, stretches: list[Stretch]) -> None:
        self._stretches = stretches
        # For each digest of a command line, this has who started it, and in which stretch.
        self._waiting: dict[str, list[tuple[Trace, int]]] = {}
        self._heard: list[tuple[Trace, list[str]]] = []
        self._parents: dict[Trace, set[Trace]] = {}  # The worker itself is not listed as a parent.

    def expect(self, starter: Trace, digest: str) -> None:
        starter.awaited += 1
        self._waiting.setdefault(digest, []).append((starter, len(self._stretches) - 1))

    def heard(self, child: Trace, parent: Trace | None, digests: list[str]) -> None:
        self._heard.append((child, digests))
        parents = self._parents.setdefault(child, set())
        if parent:
            parents.add(parent)

    def match(self) -> None:
        """Match the new children with their starts.

        Call this at the end of a stretch, since the worker writes its entries only then.
        """
        for child, digests in self._heard:
            if starts := next(filter(None, map(self._waiting.get, digests)), None):
                starter, since = starts.pop()
                starter.awaited -= 1
                if starter in self._parents:  # A shell may stand between the two.
                    self._parents[child].add(starter)
                for stretch in self._stretches[since:-1]:  # The child counts from its start on.
                    stretch.children.append(child)
        self._heard.clear()
        # A Python that a script starts late could not be told from one that a later test has
        # started, so such starts are matched only within their stretch.
        self._waiting.pop(log.ANY_PYTHON, None)

    def pass_up(self, youngest_first: Iterable[Trace]) -> None:
        """Add what each child used to its parents, which may keep its results after it ends."""
        for child in youngest_first:
            for parent in self._parents.get(child, ()):
                parent.units |= child.units
                parent.awaited = parent.awaited or child.awaited


def _only_finds_fixtures(signature: Unit, readers: Collection[Unit]) -> bool:
    """Return whether this is a test's signature, read by a plugin or by the test's own decorator.

    Like pytest's own reading, that concerns only the test, although it happens during collection.
    """
    path, name = signature
    owner, _, function = name.rpartition(".")
    if not (is_test_file(path) and function.startswith("test")):
        return False
    # Other top-level code that inspects a test function must mention its name, and is found by
    # that. A method can be inspected without such a mention.
    return not readers or ((path, LOADED) in readers and not owner)


def _entries(path: Path) -> Iterator[list[str]]:
    with path.open("rb") as file:
        rest = b""
        while block := file.read(1 << 20):
            whole, _, rest = (rest + block).rpartition(b"\0")
            for entry in filter(None, whole.decode(errors="surrogatepass").split("\0")):
                yield entry.split("\t")
