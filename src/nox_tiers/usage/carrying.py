"""Works out what a test depends on although only an earlier test of its worker ran it.

A cache that is hit runs nothing, so the log alone would miss the code that filled the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, product

from nox_tiers.usage.effects import ON_A_MISS
from nox_tiers.usage.modules import Modules, Name, reachable
from nox_tiers.usage.record import EMPTY, LOADED, Function, Outline, Unit, owner_and_name
from nox_tiers.usage.traces import Stretch

_ANYWHERE = ""  # This replaces the file of a name that may be an attribute of any object.
_Graph = Mapping[Unit, set[Unit]]


class Carrying:
    """Follows what one worker has run, and adds to each test what it may have got from a cache.

    A function "remembers" if a later call may get what an earlier call worked out. A test that
    calls or mentions such a function is treated as using all that the function has called before.
    Caches in child processes do not matter, since they end with the child.
    """

    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self._outlines, self._modules = outlines, Modules(outlines, ())
        self._earlier: set[Unit] = set()
        # This has all that each remembering function has used so far, also through its callees.
        self._led_to: dict[Unit, set[Unit]] = {}
        # These are the remembering functions, by the names through which code can reach them.
        self._remembering: dict[Name, set[Unit]] = {}
        # These ran in an import, or are files that a library read. They count for all later tests.
        self._lasting: set[Unit] = set()
        self._mentions, self._wrapped = cache(self._names_in), cache(self._wrappers)
        self._made_from = cache(self._sources_of)

    def complete(self, stretch: Stretch) -> set[Unit]:
        """Return all that a stretch depends on.

        Call this for each stretch of the worker, in order.
        """
        trace, of_children = stretch.own, stretch.of_children()
        fresh, used = trace.units - self._earlier, trace.units | of_children
        # A function that starts a process counts as calling all that the children ran.
        called, callers = dict[Unit, set[Unit]](), dict[Unit, set[Unit]]()
        for caller, callee in chain(trace.calls, product(trace.starters, of_children)):
            called.setdefault(caller, set()).add(callee)
            callers.setdefault(callee, set()).add(caller)
        for unit in fresh:
            self._note_if_it_remembers(unit)
        for unit in trace.compiled:
            self._remember(unit, *_names_of(unit), *_names_of_owner(unit))
            # Functions that were compiled together may have been inlined, and are then never read
            # again.
            self._led_to[unit] |= trace.compiled
        for unit in self._fillers(trace.units, callers):
            self._remember(unit)
        callees = self._callees_in(called, trace.loose)
        for unit in trace.units & self._led_to.keys():
            self._led_to[unit] |= reachable([unit], callees)
        is_first = not self._earlier
        self._earlier |= fresh
        if is_first:  # The first stretch counts for all tests anyway.
            return used
        # A module is imported only once, and may keep what its `__getattr__` has found.
        once = [unit for unit in fresh if unit[1] in (LOADED, "__getattr__")]
        self._lasting |= self._with_cached(reachable(once, callees)) | trace.kept
        return self._with_cached(used) | self._lasting

    def _callees_in(self, called: _Graph, loose_units: set[Unit]) -> Callable[[Unit], set[Unit]]:
        """Return a function that gives the units which a unit may have called.

        Some callers of `loose_units` are unknown, so any code that mentions one counts as a caller.
        """
        loose: dict[Name, set[Unit]] = {}
        for unit in loose_units:
            # Python calls special methods by itself, for any code that uses the class.
            is_special = unit[1].rstrip("'").endswith("__")
            for name in _names_of_owner(unit) if is_special else _names_of(unit):
                loose.setdefault(name, set()).add(unit)

        @cache
        def callees(unit: Unit) -> set[Unit]:
            mentioned = (loose[name] for name in self._mentions(unit) & loose.keys())
            return called.get(unit, set()).union(*mentioned)

        return callees

    def _with_cached(self, units: Iterable[Unit]) -> set[Unit]:
        """Return these units, and all that went into the caches which they call or mention."""

        def kept(unit: Unit) -> set[Unit]:
            cached = self._led_to.get(unit, set())
            if unit[1] == LOADED:  # A module's top level mentions much that it does not call.
                return cached
            names = self._mentions(unit) & self._remembering.keys()
            return cached.union(*(self._remembering[name] for name in names))

        return reachable(units, kept)

    def _note_if_it_remembers(self, unit: Unit) -> None:
        if not (function := self._function(unit)):
            return
        owner, name = owner_and_name(unit[1])
        if function.is_wrapped:
            self._remember(unit, *_names_of(unit))
        # A function that keeps its own cache is called on a hit too, so the log shows who uses it.
        # But Python calls `__missing__` and its like only on a miss, so there a mention counts.
        if function.remembers:
            self._remember(unit, *(_names_of_owner(unit) if name in ON_A_MISS else ()))
        if not owner:
            for wrapper in self._wrapped(unit[0]).get(name, ()):
                self._remember(unit, *_names_of((unit[0], wrapper)))

    def _remember(self, unit: Unit, *names: Name) -> None:
        self._led_to.setdefault(unit, set())
        for name in names:
            self._remembering.setdefault(name, set()).add(unit)

    def _fillers(self, units: set[Unit], callers: _Graph) -> Iterator[Unit]:
        """Yield the functions that read a top-level name, and called something that fills it."""
        for unit in units:
            writer = self._function(unit)
            if not writer or not writer.fills:
                continue
            for caller in reachable([unit], lambda callee: callers.get(callee, ())) - {unit}:
                reader = self._function(caller)
                if reader and any(word.lstrip(".") in writer.fills for word in reader.words):
                    yield caller

    def _function(self, unit: Unit) -> Function | None:
        return self._outlines.get(unit[0], EMPTY).functions.get(unit[1])

    def _wrappers(self, path: str) -> dict[str, list[str]]:
        """Return, for each function of a file, the names that `name = cache(function)` gives it."""
        wrappers: dict[str, list[str]] = {}
        for statement in self._outlines[path].statements:
            if statement.function or statement.is_class or len(statement.binds) != 1:
                continue
            taken = {word[1:] for word in statement.words if word[0] == "&"}
            calls_something = any(word.isidentifier() for word in set(statement.words) - taken)
            if calls_something:
                for name in taken:
                    wrappers.setdefault(name, []).append(statement.binds[0])
        return wrappers

    def _names_in(self, unit: Unit) -> frozenset[Name]:
        """Return the names that a function, or a module's top level, mentions."""
        outline = self._outlines.get(unit[0], EMPTY)
        if function := outline.functions.get(unit[1]):
            words = function.words
        elif unit[1] == LOADED:
            statements = (statement for statement in outline.statements if not statement.imports)
            words = tuple(word for statement in statements for word in statement.words)
        else:
            return frozenset()
        names = set(self._modules.named_by(unit[0], words))
        # To mention a table or an object is also to mention what it was made from.
        names.update(*map(self._made_from, list(names)))
        imported = {name for path, name in names if path != unit[0]}
        attributes = {word[1:] for word in words if word[0] == "."} - imported
        return frozenset((*names, *((_ANYWHERE, attribute) for attribute in attributes)))

    def _sources_of(self, name: Name) -> set[Name]:
        """Return the names from which the value of a top-level variable was made."""
        path, variable = name
        outline = self._outlines.get(path, EMPTY)
        if variable in outline.docs:  # It is a class.
            return set()
        sources: set[Name] = set()
        for statement in outline.statements:
            if variable in statement.binds and not (statement.function or statement.imports):
                sources.update(self._modules.named_by(path, statement.words))
        return sources


def _names_of(unit: Unit) -> tuple[Name, ...]:
    """Return the names by which code can mention this function."""
    owner, name = owner_and_name(unit[1])
    return ((_ANYWHERE, name),) if owner else ((_ANYWHERE, name), (unit[0], name))


def _names_of_owner(unit: Unit) -> tuple[Name, ...]:
    """Return the names by which code can mention this method, or a class that it is in."""
    parts = unit[1].rstrip("'").split(".")
    return (unit[0], parts[0]), *((_ANYWHERE, part) for part in parts)
