"""Judges what code may do besides giving a value.

Whatever is not known to be harmless is assumed to do anything.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeGuard

from nox_tiers.usage.modules import reachable
from nox_tiers.usage.words import Imports, chain_of, nodes_in

Def = ast.FunctionDef | ast.AsyncFunctionDef

# Calling anything whose name begins like one of these only makes a value.
_HARMLESS = (
    *("abc.", "collections.", "contextlib.contextmanager", "contextlib.asynccontextmanager"),
    *("dataclasses.", "datetime.", "decimal.Decimal", "enum.", "fractions.", "functools."),
    *("itertools.", "logging.getLogger", "math.", "os.environ.get", "os.getenv", "os.path."),
    *("pathlib.", "pytest.mark.", "pytest.param", "re.", "string.", "threading.Lock"),
    *("types.", "typing.", "typing_extensions.", "unittest.skip"),
)
# These built-in functions only make a value.
_BUILT_IN = set(dir(builtins)) - {"delattr", "eval", "exec", "filter", "input", "map", "next"}
_BUILT_IN -= {"__import__", "breakpoint", "exit", "open", "print", "quit", "setattr", "type"}
# Methods with these names are taken to be those of strings, dicts, sets, paths or properties.
_OF_VALUES = {*dir(str), "copy", "get", "items", "keys", "union", "values", "resolve"}
_OF_PROPERTIES = {"deleter", "getter", "setter"}
# These decorators call the function each time.
_TRANSPARENT = {"abstractmethod", "asynccontextmanager", "classmethod", "contextmanager", "deleter"}
_TRANSPARENT |= {"fixture", "overload", "override", "property", "setter", "staticmethod", "wraps"}
_OWNERS = {"self", "cls"}  # A call of a method on one of these may do anything.
# Python calls these methods only when a lookup misses.
ON_A_MISS = {"__get__", "__getattr__", "__missing__"}
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.While, ast.Match, ast.With)
# These make a new object, which nothing else can know yet.
_FRESH = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_FILLS = {"add", "append", "extend", "insert", "put", "set", "setdefault", "store", "update"}


def decorator_names(node: Def | ast.ClassDef) -> list[list[str]]:
    return [chain_of(getattr(decorator, "func", decorator)) for decorator in node.decorator_list]


def is_wrapped(function: Def) -> bool:
    """Return whether the function has a decorator that may answer without calling it."""
    return any(chain[-1:] and chain[-1] not in _TRANSPARENT for chain in decorator_names(function))


class Effects:
    """Judges the side effects of one file's code, following its own functions and classes."""

    def __init__(self, tree: ast.Module, imports: Imports) -> None:
        self._imports = imports
        self._top_level = {
            node.name: node for node in tree.body if isinstance(node, Def | ast.ClassDef)
        }
        self._asking: set[str] = set()  # These are being judged, so a call of one is recursion.
        self._defs: dict[str, list[Def]] = {}
        for node in nodes_in(tree):
            if isinstance(node, Def):
                self._defs.setdefault(node.name, []).append(node)
        self._stores, self._callees = cache(_stores), cache(self._callees_of)
        self._is_harmless = cache(self._calling_is_harmless)

    def are_possible(self, nodes: Iterable[ast.AST], decorators: Iterable[ast.expr] = ()) -> bool:
        """Return whether evaluating these nodes may change more than the names that they bind."""
        callees = [getattr(decorator, "func", decorator) for decorator in decorators]
        if any(map(self._registers, callees)):
            return True
        for node in _evaluated([*nodes, *decorators]):
            if isinstance(node, ast.Call):
                callees.append(node.func)
            elif _is_store_into(node):
                return True
        return not all(map(self._only_makes_a_value, callees))

    def _registers(self, decorator: ast.expr) -> bool:
        """Return whether a decorator may register its function, as `@app.get` does.

        A call of `get` is harmless anywhere else.
        """
        if not isinstance(decorator, ast.Attribute) or decorator.attr in _OF_PROPERTIES:
            return False
        return decorator.attr == "register" or not self._imports.resolve(chain_of(decorator))

    def _only_makes_a_value(self, callee: ast.expr) -> bool:
        chain = chain_of(callee)
        if len(chain) == 1 and chain[0] in self._top_level:
            return chain[0] not in self._asking and self._is_harmless(chain[0])
        if names := self._imports.resolve(chain):
            return all(name.startswith(_HARMLESS) for name in names)
        if isinstance(callee, ast.Attribute):
            return callee.attr in _OF_VALUES | _OF_PROPERTIES
        return bool(chain) and chain[0] in _BUILT_IN

    def _calling_is_harmless(self, name: str) -> bool:
        """Return whether calling this top-level function or class only makes a value."""
        node = self._top_level[name]
        self._asking.add(name)
        try:
            if isinstance(node, Def):
                return self._keeps_to_itself(node, set())
            if node.bases or node.keywords or self.are_possible((), node.decorator_list):
                return False
            methods = (member for member in node.body if isinstance(member, Def))
            special = (method for method in methods if method.name.startswith("__"))
            return all(self._keeps_to_itself(method, {"self"}) for method in special)
        finally:
            self._asking.discard(name)

    def notices_subclasses(self, member: ast.stmt) -> bool:
        """Return whether a member of a class is a hook that may register each new subclass."""
        if not isinstance(member, Def) or member.name != "__init_subclass__":
            return False
        return not self._keeps_to_itself(member, {"cls"})

    def _keeps_to_itself(self, function: Def, private: set[str]) -> bool:
        """Return whether the function changes only objects that it made, or those in `private`."""
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        for node in nodes:
            if isinstance(node, ast.Assign) and isinstance(node.value, _FRESH):
                private.update(target.id for target in node.targets if isinstance(target, ast.Name))
        for node in nodes:
            if isinstance(node, ast.Global | ast.Nonlocal | ast.Import | ast.ImportFrom):
                return False
            if _is_store_into(node) and getattr(node.value, "id", "") not in private:
                return False
            if isinstance(node, ast.Call):
                chain = chain_of(node.func)
                is_private = len(chain) == 2 and chain[0] in private - _OWNERS
                if not is_private and not self._only_makes_a_value(node.func):
                    return False
        return not self.are_possible((), function.decorator_list)

    def remembers(self, function: Def) -> bool:
        """Return whether the function reads a place that it may have filled, as a cache does."""
        if function.name in ON_A_MISS:
            return bool(self._stores(function))
        nodes = nodes_in(function)
        if not any(isinstance(node, _BRANCHES) for node in nodes):
            return False
        read = {
            place
            for node in nodes
            if not isinstance(getattr(node, "ctx", None), ast.Store) and (place := _place(node))
        }
        # A new object holds nothing from before, unless all objects share their attributes.
        if function.name in ("__init__", "__post_init__"):
            if ".__dict__" in self._stores(function):
                return True
            read -= {f".{chain[1]}" for node in nodes if (chain := chain_of(node))[:-1] == ["self"]}
        writers = reachable([function, *self._defs_named(read)], self._callees)
        return any(not read.isdisjoint(self._stores(writer)) for writer in writers)

    def _callees_of(self, function: Def) -> list[Def]:
        calls = (node for node in nodes_in(function) if isinstance(node, ast.Call))
        return self._defs_named(_place(call.func) for call in calls)

    def _defs_named(self, places: Iterable[str]) -> list[Def]:
        """Return this file's functions with these names. `__init__` fills only a new object."""
        names = {place.lstrip(".") for place in places} - {"__init__"}
        return [function for name in names for function in self._defs.get(name, ())]

    def fills(self, function: Def) -> tuple[str, ...]:
        """Return the top-level names, of any module, that the function binds or stores into."""
        nodes = nodes_in(function)
        filled = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        local = {node.id for node in nodes if _is_stored_name(node)}
        local.update(node.arg for node in nodes if isinstance(node, ast.arg))
        targets: list[ast.AST] = [node for node in nodes if _is_store_into(node)]
        for node in nodes:
            callee = node.func if isinstance(node, ast.Call) else None
            if isinstance(callee, ast.Attribute) and callee.attr in _FILLS:
                targets.append(callee.value)
        for target in targets:
            chain = chain_of(target.value if isinstance(target, ast.Subscript) else target)
            if chain[:1] == ["cls"]:  # All objects of the class share `cls.table`.
                filled.update(chain[1:])
            elif chain and chain[0] not in local:
                filled.update(chain)
        return tuple(sorted(filled))


def _evaluated(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes that run when these are evaluated, which the body of a lambda does not."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)


def _is_store_into(node: ast.AST) -> TypeGuard[ast.Attribute | ast.Subscript]:
    return isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)


def _place(node: ast.AST) -> str:
    """Return the place that a node refers to: `name`, or `.name` for an attribute of any object.

    A string counts as an attribute too, since it may be given to `hasattr`.
    """
    if isinstance(node, ast.Subscript):
        return _place(node.value)
    if isinstance(node, ast.Constant):
        return f".{node.value}" if isinstance(node.value, str) else ""
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _stores(function: Def) -> set[str]:
    """Return the places that the function fills, and that outlive its call."""
    nodes = nodes_in(function)
    declarations = (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
    declared = {name for node in declarations for name in node.names}
    local: set[str] = set()
    for statement in function.body:
        if isinstance(getattr(statement, "value", None), _FRESH):
            local.update(node.id for node in ast.walk(statement) if _is_stored_name(node))
    places = {_place(node) for node in nodes if _is_store_into(node)}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _FILLS:
            places.add(_place(call.func.value))
        elif chain_of(call.func)[-1:] in (["setattr"], ["__setattr__"]):
            places.update(map(_place, call.args[-2:-1]))
    return (places - local - {""}) | declared


def _is_stored_name(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
