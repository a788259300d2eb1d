"""Finds the files that import or name a changed file, by reading them. Nothing is imported.

The search works backwards from the change, and parses only the files whose text contains the name
that it is looking for. Any folder may be on `sys.path`, so `import utils` counts for every
utils.py. No recording says what a name meant, so even `import queue` counts for every queue.py.
"""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from nox_tiers.project.paths import PathIndex, fixed_part, folders_above
from nox_tiers.usage.imports import module_names_of, names_imported, parse, text_of, with_packages
from nox_tiers.usage.outlining import is_test_file
from nox_tiers.usage.record import ANY_NAME
from nox_tiers.usage.words import LATE_FINDERS, Imports, nodes_in

_WORD = re.compile(r"\w+")
_NAME = re.compile(r"[\w.-]+")
_MOST_PARTS = 32  # Further parts of a dotted name are ignored.
_LARGEST_TEXT = 1 << 20  # A file that is not Python, and has more bytes, is taken for data.


class Lead(NamedTuple):
    """Says which changed file another file depends on."""

    changed: str
    # If the dependency is only a guess, this is the file whose imports cannot be known.
    doubt: str = ""


class _Mentions(NamedTuple):
    """The modules and files that one file refers to."""

    modules: dict[str, set[str]]  # These dotted names are keyed by their last parts.
    files: frozenset[str]  # These are the last parts of the paths in its strings.
    is_doubtful: bool  # The file may import anything.


class Importers:
    """Finds what depends on changed files. It reads each file at most once."""

    def __init__(
        self, root: Path, files: Collection[str], may_guess: Callable[[str], bool]
    ) -> None:
        """`may_guess` is true of the files whose computed imports and paths may lead anywhere."""
        self._root, self._files, self._may_guess = root, PathIndex(files), may_guess
        self._mentions, self._users = cache(self._mentions_in), cache(self._users_by_spelling)

    def leading_to(self, changed: Collection[str]) -> dict[str, Lead]:
        """Return the changed files, and all that import or name one, directly or through others."""
        leads: dict[str, Lead] = {}
        asked: set[tuple[str, str]] = set()
        self._spread({file: Lead(file) for file in changed}, leads, asked)
        for file in changed:
            self._spread(dict.fromkeys(self._users_of_folders(file), Lead(file)), leads, asked)
        if module := next((file for file in leads if file.endswith(".py")), None):
            doubtful = {file: Lead(leads[module].changed, file) for file in self._doubtful}
            self._spread(doubtful, leads, asked)
        return leads

    def _spread(
        self, starts: dict[str, Lead], leads: dict[str, Lead], asked: set[tuple[str, str]]
    ) -> None:
        """Add `starts` to `leads`, and then every file that uses one of them, and so on."""
        queue = [file for file in starts if file not in leads]
        leads.update({file: starts[file] for file in queue})
        for file in queue:
            for other in self._users_of(file, asked):
                if other not in leads:
                    leads[other] = leads[file]
                    queue.append(other)

    def _users_of(self, file: str, asked: set[tuple[str, str]]) -> Iterator[str]:
        """Yield the files that import or name this one.

        Many files may share a name, so `asked` remembers the names that have been followed already.
        """
        folder, name = posixpath.split(file)
        wanted = [("file", name)]
        if name == "__init__.py":  # Python runs it before any module of its package.
            yield from (path for path in self._files.under(folder or ".") if path.endswith(".py"))
        if name.endswith(".py"):
            wanted += [("module", module) for module in module_names_of(file)]
        else:  # Code often names only the folder of its data.
            wanted.append(("file", posixpath.basename(folder)))
        for kind, text in wanted:
            if (kind, text) not in asked:
                asked.add((kind, text))
                word = text.rpartition(".")[2] if kind == "module" else text
                yield from self._users(word).get((kind, text), ())

    def _users_of_folders(self, file: str) -> Iterator[str]:
        """Yield the files that name a folder above this one, and so may read or run all in it.

        A folder with tests does not count, and nor does a string in the code under test, since
        words such as "tests" and "models" are too common.
        """
        for folder in folders_above(file):
            if folder not in self._folders_with_tests:
                name = posixpath.basename(folder)
                yield from filter(self._may_guess, self._users(name).get(("file", name), ()))

    @cached_property
    def _folders_with_tests(self) -> set[str]:
        tests = filter(is_test_file, self._files.under("."))
        return {folder for test in tests for folder in folders_above(test)}

    def _users_by_spelling(self, name: str) -> dict[tuple[str, str], list[str]]:
        """Return the files that mention this file name or module, by how they spell it."""
        files_per_word = [self._files_by_word.get(word, []) for word in _WORD.findall(name)]
        users: dict[tuple[str, str], list[str]] = {}
        for file in min(files_per_word, key=len, default=[]):
            mentions = self._mentions(file)
            if name in mentions.files:
                users.setdefault(("file", name), []).append(file)
            for module in mentions.modules.get(name, ()):
                users.setdefault(("module", module), []).append(file)
        return users

    @cached_property
    def _doubtful(self) -> list[str]:
        words = (*LATE_FINDERS, "pytest_plugins")
        files = {file for word in words for file in self._files_by_word.get(word, ())}
        return sorted(
            file for file in files if self._may_guess(file) and self._mentions(file).is_doubtful
        )

    @cached_property
    def _files_by_word(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for file in self._files.under("."):
            for word in set(_WORD.findall(text_of(self._read(file)))):
                files.setdefault(word, []).append(file)
        return files

    def _read(self, file: str) -> bytes:
        path = self._root / file
        try:
            if not path.is_file():
                return b""
            if not file.endswith(".py") and path.stat().st_size > _LARGEST_TEXT:
                return b""
            source = path.read_bytes()
        except OSError:
            return b""
        return b"" if b"\0" in source else source

    def _mentions_in(self, file: str) -> _Mentions:
        source = self._read(file)
        tree = parse(source) if file.endswith(".py") else None
        if tree is None:  # In a script or a notebook, for example, any word may be a name.
            text = text_of(source)
            names = frozenset(_NAME.findall(text))
            modules = _by_last_part([*names, *_WORD.findall(text)])
            return _Mentions(modules, names, is_doubtful=file.endswith(".py"))
        imports = Imports(file, tree)
        references: list[str] = []
        files: set[str] = set()
        is_doubtful = any(map(_computes_plugins, nodes_in(tree)))
        for node in nodes_in(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                references += [imported for _, _, imported in names_imported(file, node)]
            elif isinstance(node, ast.Call | ast.Subscript):
                is_doubtful = is_doubtful or ANY_NAME in imports.found_late(node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                files.update(_names_in_path(node.value))
                references += _modules_in(node.value)
        return _Mentions(_by_last_part(references), frozenset(files), is_doubtful)


def _computes_plugins(node: ast.AST) -> bool:
    """Return whether this sets `pytest_plugins` to anything but plain strings."""
    match node:
        case ast.Assign(targets=[ast.Name(id="pytest_plugins")], value=value):
            return any(isinstance(part, ast.Name) for part in ast.walk(value))
    return False


def _names_in_path(text: str) -> Iterator[str]:
    """Yield the file names in a string, which may be a path, a pattern or a command line."""
    for path in (text, *text.split()):
        folder, name = posixpath.split(path.rstrip("/"))
        if "*" in name:
            yield from map(posixpath.basename, (folder, fixed_part(path)))
        elif path == text or folder or "." in name:  # This skips the words of a sentence.
            yield name


def _modules_in(text: str) -> list[str]:
    """Return the modules that a string may name, as in `pytest_plugins`, `patch` or `python -m`."""
    if _NAME.fullmatch(text) or "import " in text:
        return _NAME.findall(text)
    return [name for name in _NAME.findall(text) if "." in name] + re.findall(r"-m +(\w+)", text)


def _by_last_part(references: Iterable[str]) -> dict[str, set[str]]:
    """Return these modules and their packages, keyed by the last parts of their names."""
    modules: dict[str, set[str]] = {}
    for reference in set(references):
        shortened = ".".join(reference.strip(".").split(".")[:_MOST_PARTS])
        for module in with_packages(shortened):
            modules.setdefault(module.rpartition(".")[2], set()).add(module)
    return modules
