"""Makes the outline of a Python file: its functions, and what it does as it is imported."""

from __future__ import annotations

import ast
import hashlib
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nox_tiers.usage.effects import Def, Effects, decorator_names, is_wrapped
from nox_tiers.usage.imports import names_imported
from nox_tiers.usage.record import FOR_TYPES, Function, NoticedBy, Outline, Statement
from nox_tiers.usage.words import Imports, chain_of

# Raise this whenever outlines or recordings come out differently. Earlier recordings then leave no
# test out, and the next recording makes all outlines anew.
RULES = 4

# pytest, or Python itself, looks these names up, so they matter although no code mentions them.
_FOUND_BY_PYTEST = re.compile(r"pytest.*|collect_ignore.*|(set_?up|tear_?down).*|__test__", re.I)
_FOUND_BY_PYTHON = {"__getattr__", "__dir__", "__path__"}


def is_test_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.endswith("_test.py") or (name.startswith("test_") and name.endswith(".py"))


def outline_of(path: str, source: bytes) -> Outline | None:
    """Return the file's outline, or None if this Python cannot compile it."""
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            tree = ast.parse(source, path)
            compile(tree, path, "exec", dont_inherit=True)  # Only this finds a misplaced `await`.
        # The garbage collector may have warned of something else in the meantime.
        warns = any(warning.filename == path for warning in warned)
        return _Outliner(path, tree).outline(warns=warns)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def digest_of(*pieces: object) -> str:
    """Return a short digest of these values. Code counts without its comments and formatting."""
    texts = [ast.unparse(piece) if isinstance(piece, ast.AST) else piece for piece in pieces]
    return hashlib.blake2b(ascii(texts).encode(), digest_size=8).hexdigest()


class _Place(NamedTuple):
    """Says which classes and which conditions a statement is inside."""

    classes: tuple[str, ...] = ()
    guard: str = ""
    words: frozenset[str] = frozenset()  # The guard mentions these words.


class _Outliner:
    """Builds one file's outline. Blocks are flattened, so that each statement counts by itself."""

    def __init__(self, path: str, tree: ast.Module) -> None:
        self._path, self._tree, self._is_test_file = path, tree, is_test_file(path)
        self._imports = Imports(path, tree)
        self._effects = Effects(tree, self._imports)
        self._statements: list[Statement] = []
        self._functions: dict[str, Function] = {}
        self._docs: dict[str, str] = {}
        self._hooked: list[str] = []

    def outline(self, *, warns: bool) -> Outline:
        """Pass `warns` if the compiler warns of the file, as it does of a stray backslash."""
        self._docs[""], body = _split(self._tree)
        self._block(body, _Place())
        if warns:  # Where warnings are errors, the file cannot be imported.
            self._add(_Place(), ["warning"], (), (), "name")
        texts = [
            (function.body, function.signature, function.doc)
            for function in self._functions.values()
        ]
        digest = digest_of([statement.digest for statement in self._statements], texts, self._docs)
        statements, hooked = tuple(self._statements), tuple(self._hooked)
        return Outline(digest, statements, self._functions, self._docs, hooked, rules=RULES)

    def _add(
        self,
        place: _Place,
        text: Sequence[object],
        binds: Iterable[str],
        words: Iterable[str],
        reach: NoticedBy,
        *,
        may_raise: bool = True,
        function: str = "",
        imports: str = "",
    ) -> None:
        """Add a statement. One that is inside a class counts as a part of that class."""
        names = place.classes[:1] or tuple(binds)
        if reach == "name" and not place.classes:
            reach = _reach_of(names)
        # Importing a script does not show that its `__main__` block works.
        if "__name__" in place.words and may_raise:
            reach = "all"
        digest = digest_of(place.guard, place.classes, *text)
        mentioned = tuple(sorted({*words, *place.words}))
        self._statements.append(
            Statement(digest, names, mentioned, reach, may_raise, function, imports, place.guard)
        )

    def _block(self, body: Iterable[ast.stmt], place: _Place) -> None:
        for node in body:
            if isinstance(node, Def):
                self._function(node, place)
            elif isinstance(node, ast.ClassDef):
                self._class(node, place)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, target, imported in names_imported(self._path, node):
                    reach: NoticedBy = "all" if imported.startswith("__future__.") else "name"
                    text = [name, imported]
                    self._add(place, text, [name], [f"@{target}"], reach, imports=imported)
            elif _blocks_of(node):
                self._compound(node, place)
            elif not isinstance(node, ast.Pass) and not _is_literal_line(node):
                self._simple(node, place)

    def _simple(self, node: ast.stmt, place: _Place) -> None:
        binds = _bound_by(node)
        # `+=` may change a list that other names share, and a bare call is there for its effect.
        acts = isinstance(node, ast.AugAssign | ast.Raise | ast.Expr) and binds != ["__all__"]
        reach: NoticedBy = "all" if acts or self._effects.are_possible([node]) else "name"
        words = set() if binds == ["__all__"] else self._imports.words([node])
        is_plain = isinstance(node, ast.Assign) and _is_literal(node.value)
        is_plain = is_plain and len(binds) == 1 and not place.classes
        self._add(place, [node], binds, words - {*binds}, reach, may_raise=not is_plain)

    def _compound(self, node: ast.stmt, place: _Place) -> None:
        heads = [head for head in _heads_of(node) if head]
        # Which branch of a `try` runs depends on all that is in it.
        decisive = heads if isinstance(node, ast.If) else [node]
        words, text = self._imports.words(decisive), [digest_of(*decisive)]
        # The condition of an `if` is taken to have no side effects.
        acts = not isinstance(node, ast.If | ast.Try) and self._effects.are_possible(heads)
        binds = [name for head in heads for name in _bound_by(head)]
        self._add(place, text, binds, words, "all" if acts else "name")
        for index, block in enumerate(_blocks_of(node)):
            is_for_types = not index and chain_of(getattr(node, "test", node))[-1:] == [FOR_TYPES]
            guard = FOR_TYPES if is_for_types else digest_of(place.guard, text, index)
            self._block(block, _Place(place.classes, guard, place.words | words))

    def _is_test(self, node: Def | ast.ClassDef) -> bool:
        """Return whether pytest collects this function or class.

        Its decorators then count as marks.
        """
        names = [node.name, *(member.name for member in node.body if isinstance(member, Def))]
        is_named_so = any(name.startswith("test") for name in names)
        return self._is_test_file and is_named_so and not _is_fixture(node)

    def _class(self, node: ast.ClassDef, place: _Place) -> None:
        inside = place._replace(classes=(*place.classes, node.name))
        self._docs[".".join(inside.classes)], body = _split(node)
        heads = [*node.bases, *node.keywords, *getattr(node, "type_params", ())]
        decorators = () if self._is_test(node) else node.decorator_list
        metaclasses = [
            chain_of(keyword.value) for keyword in node.keywords if keyword.arg == "metaclass"
        ]
        has_metaclass = any(chain[-1:] != ["ABCMeta"] for chain in metaclasses)
        if has_metaclass or any(map(self._effects.notices_subclasses, body)):
            self._hooked.append(inside.classes[0])
        acts = has_metaclass or self._effects.are_possible(heads, decorators)
        # The header mentions its own class, so that any change inside also counts as a change to
        # what its decorators do.
        words = self._imports.words([*heads, *node.decorator_list]) | {inside.classes[0]}
        text = [*heads, "@", *node.decorator_list]
        self._add(inside, text, (), words, "all" if acts else "name")
        self._block(body, inside)

    def _function(self, node: Def, place: _Place) -> None:
        name = qualified = ".".join([*place.classes, node.name])
        # This may be a property's setter, or another branch's version.
        while name in self._functions:
            name += "'"
        doc, body = _split(node)
        signature = [node.args, node.returns, *getattr(node, "type_params", ())]
        is_test = self._is_test(node)
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        annotations = [node.returns, *(argument.annotation for argument in _args(node))]
        evaluated = [*defaults, *filter(None, annotations)]
        first = min(part.lineno for part in (node, *node.decorator_list))
        self._functions[name] = Function(
            (first, node.body[0].lineno, node.end_lineno or first),
            digest_of(*body),
            digest_of(*signature),
            doc,
            tuple(sorted(self._imports.words([*signature, *body]))),
            remembers=not is_test and self._effects.remembers(node),
            is_wrapped=not is_test and is_wrapped(node),
            fills=self._effects.fills(node),
            signature_words=tuple(sorted(self._imports.words(evaluated))),
        )
        reach: NoticedBy = "name"
        if _is_fixture(node):
            reach = "name" if place.classes else "file"
        elif not is_test and self._effects.are_possible((), node.decorator_list):
            reach = "all"
        text = [type(node).__name__, qualified, *node.decorator_list]
        if any(chain[-1:] == ["register"] for chain in decorator_names(node)):
            text += signature  # `singledispatch` takes the type from an annotation.
        if self._effects.are_possible(defaults):
            reach, text = "all", [*text, *defaults]
        may_raise = bool(node.decorator_list) or not all(map(_is_literal, evaluated))
        # A new test changes nothing for the others of its class.
        if is_test and place.classes:
            place = place._replace(classes=())
        words = self._imports.words(node.decorator_list)
        self._add(place, text, [qualified], words, reach, may_raise=may_raise, function=name)
        # Defaults are worked out on import, so a change to what they mention may break that.
        if computed := [default for default in defaults if not _is_literal(default)]:
            self._add(place, [qualified], [qualified], self._imports.words(computed), reach)


def _is_fixture(node: Def | ast.ClassDef) -> bool:
    return any(chain[-1:] == ["fixture"] for chain in decorator_names(node))


def _reach_of(names: Sequence[str]) -> NoticedBy:
    if not _FOUND_BY_PYTHON.isdisjoint(names):
        return "all"
    return "file" if any(map(_FOUND_BY_PYTEST.fullmatch, names)) else "name"


def _split(node: ast.Module | ast.ClassDef | Def) -> tuple[str, list[ast.stmt]]:
    """Return a digest of the docstring, and the rest of the body.

    The digest ignores the spaces that a formatter may change.
    """
    if (doc := ast.get_docstring(node)) is None:
        return "", node.body
    return digest_of(*(line.rstrip() for line in doc.strip().splitlines())), node.body[1:]


def _args(node: Def) -> Iterable[ast.arg]:
    return (child for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg))


def _blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    branches = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
    return [*blocks, *(branch.body for branch in branches)] if branches or blocks[0] else []


def _heads_of(node: ast.stmt) -> Iterable[ast.AST]:
    """Yield all parts of a compound statement except its blocks."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from (
                part for part in ast.iter_child_nodes(child) if not isinstance(part, ast.stmt)
            )
        elif not isinstance(child, ast.stmt):
            yield child


def _bound_by(node: ast.AST) -> list[str]:
    names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
    bound = [name.id for name in names if not isinstance(name.ctx, ast.Load)]
    patterns = (child for child in ast.walk(node) if isinstance(child, ast.MatchAs | ast.MatchStar))
    return [*bound, *(pattern.name for pattern in patterns if pattern.name)]


def _is_literal_line(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
