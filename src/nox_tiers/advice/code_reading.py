"""Reads a project's Python files without running them: which have tests, and what they import."""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from nox_tiers.plan.changes.own_paths import OwnPaths, conftests_for
from nox_tiers.plan.job import Part
from nox_tiers.project.fingerprint import code_files, files_in
from nox_tiers.project.paths import PathIndex, covers, matches_python_files
from nox_tiers.project.pytest_settings import PytestSettings
from nox_tiers.usage import imports

_MAY_HAVE_TESTS = re.compile(
    r"^\s*(?:async\s+)?def test|^\s*class \w*Test|^\s*raise\b|\bskip\(", re.MULTILINE
)
_DEFINES_TESTS = re.compile(r"^\s*(?:async\s+)?def test", re.MULTILINE)
_QUOTED_SCRIPT = re.compile(r"""["'/](\w+\.py)["']""")
_SETUP_FILES = ("pyproject.toml", "setup.py")


class ProjectFiles:
    """The Python files in the folders that pytest would search."""

    def __init__(self, root: Path) -> None:
        self._root, self.settings = root, PytestSettings.of(root)
        self._candidates = [file for file in code_files(root) if file.endswith(".py")]
        self._own_paths = OwnPaths(root)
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
        return PathIndex(file for file in named if _MAY_HAVE_TESTS.search(self.text(file)))

    def read(self, file: str) -> bytes:
        return (self._root / file).read_bytes()

    def text(self, file: str) -> str:
        return imports.text_of(self.read(file))

    def tests_of(self, parts: Sequence[Part]) -> list[str]:
        """Return the test files under the paths of these parts."""
        paths: list[str] = []
        for part in parts:
            if part.command:  # A command may call pytest itself, so each word may be a path.
                words = (word.strip("\"'") for word in part.command.run.split())
                paths += [
                    posixpath.normpath(f"{part.cwd}/{word}") for word in words if word.strip("./")
                ]
            else:
                paths += part.paths or self._own_paths.default_tests(part.cwd)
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
        source = self.text(file)
        if not _DEFINES_TESTS.search(source):
            return True
        return ("__main__" in source and name in self._in_strings) or file in self._imported

    @cached_property
    def _in_strings(self) -> set[str]:
        """The names of the Python files that other modules have in strings, as to launch them."""
        names = set()
        for file in self.modules:
            source = self.text(file)
            names |= set(_QUOTED_SCRIPT.findall(source)) - {posixpath.basename(file)}
        return names

    @cached_property
    def _imported(self) -> set[str]:
        return {other for file in self.modules for other in self.imported_by(file) if other != file}

    @cached_property
    def _checkout(self) -> set[str]:
        """All files of the checkout. git lists a submodule as only its folder."""
        files = set(self._own_paths.files.under("."))
        for folder in [file for file in files if (self._root / file).is_dir()]:
            files.update(posixpath.join(folder, file) for file in files_in(self._root / folder))
        return files

    @cached_property
    def _table(self) -> imports.ModuleTable:
        return imports.ModuleTable(self._checkout)

    @cached_property
    def _source_folders(self) -> list[str]:
        """The folders from which the project's packages are imported, or installed."""
        setups = (file for file in self._checkout if posixpath.basename(file) in _SETUP_FILES)
        tops = [".", *sorted(set(map(posixpath.dirname, setups)) - {""})]
        return [*self.settings.pythonpath, *(top + inner for top in tops for inner in ("", "/src"))]

    def conftests_of(self, file: str) -> list[str]:
        """Return the conftests that apply to a file, the nearest first."""
        found = (path for path in conftests_for([file]) if (self._root / path).is_file())
        return sorted(found, key=len, reverse=True)

    def _imported_by(self, file: str) -> list[str]:
        """Return the project's modules that a file imports directly."""
        bases = map(self._table.base_folder, [file, *self.conftests_of(file)])
        search_path = [*bases, *self._source_folders]
        found = []
        for node in ast.walk(parse(self._root / file)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                # The name of a relative import comes out as a whole path, from the noxfile.
                folders = ["."] if getattr(node, "level", 0) else search_path
                names = imports.names_imported(file, node)
                found += [self._table.find(imported, folders) for _, _, imported in names]
        return list(filter(None, found))


def parse(file: Path) -> ast.Module:
    """Return the file's syntax tree. A broken file gives an empty one, as collection reports it."""
    try:
        tree = imports.parse(file.read_bytes())
    except OSError:
        tree = None
    return tree or ast.Module([], [])
