"""Finds the words of a piece of code: all that it mentions. record.py says how they are spelled."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile

from nox_tiers.usage.imports import names_imported
from nox_tiers.usage.record import ANY_NAME, ANY_OWN_NAME

_DOTTED = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_LAST_PART = re.compile(r"(?:\S*/)?([\w.-]+)")
# This matches an annotation in quotes, such as "list[Item]" or "Item | None".
_QUOTED_TYPE = re.compile(r"[\w.]+ *[\[|][\w.,|\[\] '\"]+")
_LONGEST_STRING = 120
_IMPORTERS = {"import_module", "__import__", "importorskip", "run_module", "resolve_name", "locate"}
# These only find the file of what they are given, and cannot get at its names.
_LOCATORS = {"inspect.getfile", "inspect.getsourcefile", "importlib.resources.files"}
_RUNS_ANY_CODE = {"eval", "exec", "run_path", "exec_module", "load_module", "load_entry_point"}
# The text of any code that finds modules while it runs has one of these words.
LATE_FINDERS = {*_IMPORTERS, *_RUNS_ANY_CODE, "modules"}


def chain_of(node: ast.AST) -> list[str]:
    """Return ["a", "b"] for `a.b`, or [] if the expression does not start with a name."""
    if isinstance(node, ast.Attribute):
        return [*head, node.attr] if (head := chain_of(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


@lru_cache(maxsize=8)
def nodes_in(tree: ast.AST) -> tuple[ast.AST, ...]:
    """Return all nodes of a tree. This is cached, since walking is most of an outline's cost."""
    return tuple(ast.walk(tree))


class Imports:
    """Knows what each imported name of a file stands for, wherever in the file the import is."""

    def __init__(self, path: str, tree: ast.Module) -> None:
        self._path = path
        self._targets: dict[str, dict[str, None]] = {}
        for node in nodes_in(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, target, _ in names_imported(self._path, node):
                    self._targets.setdefault(name, {})[target] = None

    def resolve(self, chain: list[str]) -> list[str]:
        """Return the dotted names that a chain may stand for, if its first name is imported."""
        targets = self._targets.get(chain[0], ()) if chain else ()
        return [".".join([target, *chain[1:]]) for target in targets]

    def words(self, nodes: Iterable[ast.AST | None]) -> set[str]:
        """Return all that these nodes mention."""
        words: set[str] = set()
        # A node is "taken" if the code gets hold of its value, and does not just call it.
        pending = [(node, True) for node in nodes if node]
        while pending:
            node, is_taken = pending.pop()
            if chain := chain_of(node):
                words.update(self._of_chain(chain, is_taken))
                continue
            if isinstance(node, ast.Constant):
                if isinstance(node.value, str):
                    words.update(_of_string(node.value))
            elif isinstance(node, ast.Attribute):
                words.add(f".{node.attr}")
                if is_taken:
                    words.add(f"&.{node.attr}")
            elif isinstance(node, ast.arg):  # pytest finds fixtures by the names of arguments.
                words.add(node.arg)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                words.update(f"@{imported}" for _, _, imported in names_imported(self._path, node))
            elif isinstance(node, ast.Call | ast.Subscript):
                words.update(self.found_late(node))
            callee = node.func if isinstance(node, ast.Call) else None
            may_take = not callee or _LOCATORS.isdisjoint(self.resolve(chain_of(callee)))
            for child in ast.iter_child_nodes(node):
                pending.append((child, may_take and child is not callee))
        return words

    def _of_chain(self, chain: list[str], is_taken: bool) -> Iterator[str]:
        yield chain[0]
        yield from (f".{attribute}" for attribute in chain[1:])
        if len(chain) > 1:
            yield f"{chain[0]}."
        # Taking a special attribute, such as `__dict__`, gives away as much as taking its owner.
        plain = [chain[0], *takewhile(lambda name: not name.startswith("__"), chain[1:])]
        is_taken = is_taken or plain != chain
        for reference in self.resolve(chain):
            yield f"@{reference}"
        if is_taken and chain[len(plain) :] not in (["__file__"], ["__name__"], ["__version__"]):
            yield f"&{plain[0]}" if len(plain) == 1 else f"&.{plain[-1]}"
            yield from (f"&@{reference}" for reference in self.resolve(plain))

    def found_late(self, node: ast.Call | ast.Subscript) -> Iterator[str]:
        """Yield the words of code that looks names up while it runs, as `import_module` does."""
        is_call = isinstance(node, ast.Call)
        target = node.func if isinstance(node, ast.Call) else node.value
        key = next(iter(node.args), None) if isinstance(node, ast.Call) else node.slice
        chain = chain_of(target)
        names = [*self.resolve(chain), ".".join(chain)]
        last = getattr(target, "attr", None) or names[0].rpartition(".")[2]
        uses_sys_modules = any(name.startswith("sys.modules") for name in names)
        if uses_sys_modules or (is_call and last in _IMPORTERS):
            if isinstance(key, ast.Constant) and not str(key.value).startswith("."):
                yield f"&@{str(key.value).replace(':', '.')}"
            else:
                yield ANY_OWN_NAME if key and chain_of(key) == ["__name__"] else ANY_NAME
        elif is_call and last in _RUNS_ANY_CODE and (len(chain) == 1 or "_" in last):
            yield ANY_NAME  # The condition above keeps `model.eval()` out.
        elif is_call and chain in (["globals"], ["vars"], ["locals"], ["dir"]) and not key:
            yield ANY_OWN_NAME


def _of_string(text: str) -> Iterator[str]:
    """Yield the words of a string, which may name an attribute, a file, a type or a module."""
    if len(text) > _LONGEST_STRING:
        return
    if text.isidentifier():
        yield text  # It may name a fixture, or a type that is defined later.
    if _QUOTED_TYPE.fullmatch(text):
        for name in re.findall(r"[\w.]+", text):
            yield from _of_string(name)
    if last := _LAST_PART.fullmatch(text):
        yield f".{last[1]}"
    if _DOTTED.fullmatch(text):
        yield from (f"{kind}{text.replace(':', '.')}" for kind in ("@", "&@"))
