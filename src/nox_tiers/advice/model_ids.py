"""Finds the model ids that are written in test code, and the tests that use each one.

Nothing is imported. Names are followed from a test to the constants, helpers and fixtures of its
own file and of the conftests above it.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Flag, auto
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nox_tiers.advice.code_reading import parse

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
# A file's name, a media type or a URL's path may look like an id.
_NO_MODEL = re.compile(r"\.[a-z]{2,11}$|^(application|audio|image|text|video|v\d)/")
_ABOUT_MODELS = re.compile(
    r"model|pretrained|repo_id|download|checkpoint|^LLM$|^pipeline$", re.IGNORECASE
)
# What applies to every test of a file is kept under this name: its `pytestmark`, its autouse
# fixtures, and the calls that it makes as it is imported.
_EVERY_TEST = "pytestmark"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Mention(NamedTuple):
    """A place where code names a model."""

    model: str
    hard_coded: bool  # Otherwise the id goes to `models.get`, where --swap-model can replace it.
    parameter: bool  # The id is a parameter, so maybe only some cases get it.


class _Context(Flag):
    """What surrounds a string or a name."""

    NOTHING = 0
    ABOUT_MODELS = auto()  # A word such as "model" or "from_pretrained" is near.
    ASKED_FOR = auto()  # It is an argument of `models.get`.
    PARAMETER = auto()
    NOT_LOADED = auto()  # It is only compared, or is in a `model` mark, which collection reports.


class _Use(NamedTuple):
    """A string or a name in the code, with its surroundings."""

    text: str
    is_name: bool
    context: _Context


# For each name, this has the strings and names in each definition, and whether that is a constant.
_Definitions = dict[str, list[tuple[set[_Use], bool]]]


class ModelIds:
    """Finds the models that tests name in their code. It parses each file only once."""

    def __init__(self, root: Path, declared: Collection[str]) -> None:
        self._root, self._declared = root, declared
        self._definitions = cache(self._read)
        self._of_function = cache(self._follow_test)
        self._unclaimed = cache(self._find_unclaimed)

    def of_tests(self, cases: Mapping[str, str]) -> Iterator[tuple[str, Mention]]:
        """Yield each test's id with each model that it names.

        `cases` maps a test's id to a text that shows the values of its parameters.
        """
        by_function: dict[tuple[str, str], list[str]] = {}
        for test in cases:
            file, _, name = test.partition("::")
            by_function.setdefault((file, name.partition("[")[0]), []).append(test)
        for (file, name), tests in by_function.items():
            every = self._of_function(file, name) | self._unclaimed(file)
            loaded = (use for use in every if _Context.NOT_LOADED not in use.context)
            mentions = sorted(set(map(_mention, loaded)))
            choices = {mention.model for mention in mentions if mention.parameter}
            shown = {test: _shown_in(cases[test], choices) for test in tests}
            # If no case shows which id it gets, each may get them all.
            told_apart = any(shown.values())
            for test in tests:
                for mention in mentions:
                    if not (mention.parameter and told_apart) or mention.model in shown[test]:
                        yield test, mention

    def _read(self, file: str) -> _Definitions:
        by_name: _Definitions = {}
        for name, nodes, is_constant in _definitions(parse(self._root / file).body):
            by_name.setdefault(name, []).append((set(_uses(nodes)), is_constant))
        return by_name

    def _follow_test(self, file: str, name: str) -> set[_Use]:
        *classes, function = name.split("::")
        # An inherited method is defined under another class's name.
        names = [name if name in self._definitions(file) else f"::{function}", *classes[:1]]
        conftests = [str(folder / "conftest.py") for folder in PurePosixPath(file).parents]
        return self._follow([file, *conftests], [*names, _EVERY_TEST])

    def _find_unclaimed(self, file: str) -> set[_Use]:
        """Return the file's ids that no test is seen to use, and so any test may use."""
        names = list(self._definitions(file))
        tests = [name for name in names if name.rpartition("::")[2].startswith("test")]
        claimed = {use.text for name in tests for use in self._of_function(file, name)}
        return {use for use in self._follow([file], names) if use.text not in claimed}

    def _follow(self, files: Sequence[str], names: Iterable[str]) -> set[_Use]:
        """Return the model ids that these names lead to. `files` has the nearest scope first."""
        scopes = [self._definitions(file) for file in files]
        pending = [_Use(name, True, _Context.NOTHING) for name in names]
        seen = set(pending)
        while pending:
            name, _, context = pending.pop()
            by_scope = [scope[name] for scope in scopes if name in scope]
            visible = by_scope if name == _EVERY_TEST else by_scope[:1]
            for uses, is_constant in chain.from_iterable(visible):
                if is_constant:  # Its value counts as if it stood where its name does.
                    uses = {use._replace(context=use.context | context) for use in uses}
                pending += [use for use in uses - seen if use.is_name]
                seen |= uses
        return {use for use in seen if not use.is_name and self._is_model(use.text, use.context)}

    def _is_model(self, text: str, context: _Context) -> bool:
        if text in self._declared:
            return "/" in text or _Context.ABOUT_MODELS in context
        if not _HUB_ID.fullmatch(text) or _Context.ABOUT_MODELS not in context:
            return False
        if _Context.ASKED_FOR in context:
            return True
        return not _NO_MODEL.search(text) and not (self._root / text).exists()


def _mention(use: _Use) -> Mention:
    hard_coded = _Context.ASKED_FOR not in use.context
    return Mention(use.text, hard_coded, parameter=_Context.PARAMETER in use.context)


def _shown_in(text: str, models: Collection[str]) -> set[str]:
    """Return the ids that are in the text. Longer ones go first, as one may begin with another."""
    shown = set()
    for model in sorted(models, key=len, reverse=True):
        if model in text:
            shown.add(model)
            text = text.replace(model, " ")
    return shown


def _definitions(body: Iterable[ast.AST]) -> Iterator[tuple[str, Sequence[ast.AST], bool]]:
    """Yield each name that the code defines, its nodes, and whether it is a constant."""
    for node in body:
        if isinstance(node, _Function):
            autouse = any("autouse=True" in text for text in map(ast.unparse, node.decorator_list))
            yield _EVERY_TEST if autouse else node.name, [node], False
        elif isinstance(node, ast.ClassDef):
            tests = {
                member: member.name
                for member in node.body
                if isinstance(member, _Function) and member.name.startswith("test")
            }
            shared = [member for member in node.body if member not in tests]
            yield node.name, [*node.decorator_list, *node.bases, *shared], False
            for test, name in tests.items():
                yield f"{node.name}::{name}", [test], False
                yield f"::{name}", [test], False
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from ((name, [node], True) for name in _labels(node))
        elif isinstance(node, ast.Expr):
            yield _EVERY_TEST, [node], False
        elif isinstance(node, ast.stmt | ast.ExceptHandler):  # This looks inside `if` and `try`.
            yield from _definitions(ast.iter_child_nodes(node))


def _uses(nodes: Sequence[ast.AST]) -> Iterator[_Use]:
    pending = [(node, _Context.NOTHING) for node in nodes]
    while pending:
        node, context = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield _Use(node.value, False, context)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield _Use(node.id, True, context)
        elif isinstance(node, ast.arg):  # An argument may name a fixture.
            yield _Use(node.arg, True, context)
        elif _called(node).endswith("usefixtures"):
            yield from (use._replace(is_name=True) for use in _uses(getattr(node, "args", [])))
        else:
            inner = _within(node, context)
            pending += [(child, inner) for child in ast.iter_child_nodes(node)]


def _within(node: ast.AST, context: _Context) -> _Context:
    """Return the surroundings of a node's children, given those of the node."""
    called = _called(node)
    if any(map(_ABOUT_MODELS.search, _labels(node))):
        context |= _Context.ABOUT_MODELS
    if called.endswith("models.get"):
        context |= _Context.ABOUT_MODELS | _Context.ASKED_FOR
    if called.endswith("parametrize") or (isinstance(node, ast.keyword) and node.arg == "params"):
        context |= _Context.PARAMETER
    if called == "mark.model" or isinstance(node, ast.Compare):
        context |= _Context.NOT_LOADED
    elif called:  # A call loads its model, even if its result is only compared.
        context &= ~_Context.NOT_LOADED
    return context


def _called(node: ast.AST) -> str:
    """Return the last two words of the name that a node calls, such as "models.get"."""
    if not isinstance(node, ast.Call):
        return ""
    return f"{_last_word(getattr(node.func, 'value', None))}.{_last_word(node.func)}"


def _last_word(node: object) -> str:
    return getattr(node, "attr", None) or str(getattr(node, "id", ""))


def _labels(node: ast.AST) -> list[str]:
    """Return the names that say what a node's values are for: a function, variable or keyword."""
    if isinstance(node, ast.Call):
        name = _last_word(node.func)
        return [ast.unparse(node.args[0])] if name == "parametrize" and node.args else [name]
    if isinstance(node, ast.Assign):
        return [_last_word(name) for target in node.targets for name in _unpacked(target)]
    if isinstance(node, ast.AnnAssign):
        return [_last_word(node.target)]
    return [node.arg or ""] if isinstance(node, ast.keyword) else []


def _unpacked(target: ast.expr) -> Sequence[ast.expr]:
    return target.elts if isinstance(target, ast.Tuple) else [target]
