"""Reads a project's Python files without running them: which have tests, and what they import.

`audit` fails on what is found here, so each import is resolved to the one file that Python would
load. `usage/importers.py` cannot serve: for safe selection it counts every file that may be meant.
"""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from pathlib import Path

from nox_tiers.plan.job import Part
from nox_tiers.project.fingerprint import code_files
from nox_tiers.project.paths import PathIndex, covers, matches_python_files
from nox_tiers.project.pytest_settings import PytestSettings
from nox_tiers.usage import imports

_MAY_HAVE_TESTS = re.compile(
    rb"^\s*(?:async\s+)?def test|^\s*class \w*Test|^\s*raise\b|\bskip\(", re.MULTILINE
)
_DEFINES_TESTS = re.compile(rb"^\s*(?:async\s+)?def test", re.MULTILINE)
_QUOTED_SCRIPT = re.compile(r"""["'/](\w+\.py)["']""")


class ProjectFiles:
    """The Python files in the folders that pytest would search."""

    def __init__(self, root: Path) -> None:
        self._root, self.settings = root, PytestSettings.of(root)
        self._candidates = [file for file in code_files(root) if file.endswith(".py")]
        self.imported_by = cache(self._imported_by)

    @cached_property
    def modules(self) -> list[str]:
        return list(filter(self._is_searched, self._candidates))

    def _is_searched(self, file: str) -> bool:
        if "/site-packages/" in file or self.settings.is_in_norecursedirs(file):
            return False
        return (self._root / file).is_file()  # git also lists a link that leads nowhere.

    def is_named_like_a_test(self, file: str) -> bool:
        return matches_python_files(file, self.settings.python_files)

    @cached_property
    def tests(self) -> PathIndex:
        """The files that are named like tests, unless they plainly have none."""
        named = filter(self._is_searched, filter(self.is_named_like_a_test, self._candidates))
        return PathIndex(file for file in named if _MAY_HAVE_TESTS.search(self.read(file)))

    def read(self, file: str) -> bytes:
        return (self._root / file).read_bytes()

    def tests_of(self, parts: Sequence[Part]) -> list[str]:
        """Return the test files under the paths of these parts."""
        paths: list[str] = []
        for part in parts:
            if part.command:  # A command may call pytest itself, so each word may be a path.
                words = (word.strip("\"'") for word in part.command.run.split())
                paths += [
                    posixpath.normpath(f"{part.cwd}/{word}") for word in words if word.strip("./")
                ]
            elif part.paths:
                paths += part.paths
            elif part.cwd == "." and self.settings.testpaths:
                paths += self.settings.testpaths
            else:
                paths.append(part.cwd)
        return list(dict.fromkeys(file for path in paths for file in self.tests.under(path)))

    def is_helper(self, file: str) -> bool:
        """Return whether a file is a module of the project that is only named like a test file."""
        *folders, name = file.split("/")
        if not folders or "test" in folders or "tests" in folders:
            return False
        if folders[0] != "src" and not (self._root / folders[0] / "__init__.py").is_file():
            return False
        if self.settings.testpaths:
            return not any(covers(path, file) for path in self.settings.testpaths)
        # With no testpaths, tests may lie beside the code. No other module imports or starts those.
        source = self.read(file)
        if not _DEFINES_TESTS.search(source):
            return True
        return (b"__main__" in source and name in self._in_strings) or file in self._imported

    @cached_property
    def _in_strings(self) -> set[str]:
        """The names of the Python files that other modules have in strings, as to launch them."""
        names = set()
        for file in self.modules:
            source = self.read(file).decode(errors="replace")
            names |= set(_QUOTED_SCRIPT.findall(source)) - {posixpath.basename(file)}
        return names

    @cached_property
    def _imported(self) -> set[str]:
        return {other for file in self.modules for other in self.imported_by(file) if other != file}

    def _imported_by(self, file: str) -> list[str]:
        """Return the project's modules that a file imports directly."""
        root, parents = self._root, (self._root / file).parents
        top_folders = [root / folder for folder in (".", "src", *self.settings.pythonpath)]
        found = []
        for level, names in _imports(parse(root / file)):
            folders = parents[level - 1 : level] if level else [parents[0], *top_folders]
            module = _find_module(names, folders)
            if module and module.is_relative_to(root):
                found.append(module.relative_to(root).as_posix())
        return found


def parse(file: Path) -> ast.Module:
    """Return the file's syntax tree. A broken file gives an empty one, as collection reports it."""
    try:
        tree = imports.parse(file.read_bytes())
    except OSError:
        tree = None
    return tree or ast.Module([], [])


def _find_module(names: Sequence[str], folders: Sequence[Path]) -> Path | None:
    for name, folder in product(names, folders):
        stem = folder.joinpath(*name.split("."))
        for file in (Path(f"{stem}.py"), stem / "__init__.py"):
            if file.is_file():
                return file
    return None


def _imports(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """Yield each imported name's count of leading dots, and the modules that may define it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, [alias.name]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            yield from ((node.level, [f"{module}.{alias.name}", module]) for alias in node.names)
