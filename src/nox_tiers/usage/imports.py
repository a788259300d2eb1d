"""Resolves imports: what an import statement names, and which of the project's files that is.

Nothing is imported. Selection does not know `sys.path`, so it takes a file to be importable by
every ending of its path. `audit` must not guess, so it gives the folders to search.
"""

from __future__ import annotations

import ast
import posixpath
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib.util import decode_source
from itertools import filterfalse, zip_longest


def parse(source: bytes) -> ast.Module | None:
    """Return the syntax tree of this source, or None if this Python cannot read it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def text_of(source: bytes) -> str:
    """Decode a file as Python would, by its byte-order mark or coding line, or else as UTF-8."""
    try:
        return decode_source(source)
    except (SyntaxError, ValueError, LookupError):
        return source.decode(errors="replace")


def dotted(path: str) -> str:
    """Return a file's longest possible module name: `src.a.b` for src/a/b.py."""
    parts = [part.replace(".", "_") for part in path.removesuffix(".py").split("/") if part != ".."]
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


def module_names_of(path: str) -> list[str]:
    """Return every name that may import a file: `src.a.b`, `a.b` and `b` for src/a/b.py."""
    parts = dotted(path).split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def usual_names_of(path: str) -> list[str]:
    """Return the names of a file without those of Python's own modules.

    `import logging` hardly ever means the project's engine/logging.py. Where it does, a recording
    sees that, and keeps the name as an alias of the file.
    """
    full_name, *shorter = module_names_of(path)
    return [full_name, *filterfalse(_comes_with_python, shorter)]


def _comes_with_python(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def with_packages(module: str) -> list[str]:
    """Return the modules that importing this one loads: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def inits_above(path: str) -> list[str]:
    """Return the path of __init__.py in each folder above a file, outermost first."""
    parts = path.split("/")
    return ["/".join([*parts[:end], "__init__.py"]) for end in range(1, len(parts))]


def names_imported(path: str, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """Yield each name that a statement of this file binds, what it stands for, and what it imports.

    `import a.b` gives ("a", "a", "a.b"). In p/m.py, `from . import x` gives ("x", "p.x", "p.x").
    """
    if isinstance(node, ast.Import):
        for alias in node.names:
            target = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or target, target, alias.name
        return
    package = dotted(path).split(".")
    if not path.endswith("__init__.py"):
        package.pop()
    base = package[: len(package) - node.level + 1] if node.level else []
    for alias in node.names:
        target = ".".join(filter(None, [*base, node.module, alias.name]))
        yield alias.asname or alias.name, target, target


class ModuleTable:
    """The project's Python files, by the names that import them."""

    def __init__(self, paths: Iterable[str], aliases: Mapping[str, Iterable[str]] = {}) -> None:
        """`aliases` has, for some of the files, further names by which they were imported."""
        self._paths = {path for path in paths if path.endswith(".py")}
        self._other_names = aliases

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for path in sorted(self._paths):
            for module in (*usual_names_of(path), *self._other_names.get(path, ())):
                files.setdefault(module, []).append(path)
        return files

    def files_of(self, module: str) -> list[str]:
        """Return every file that this name may stand for."""
        return self._files.get(module, [])

    def loaded_by(self, imported: str) -> list[str]:
        """Return the project's files that an import may load, or else the name of its library.

        A module that comes with Python gives nothing.
        """
        files = [path for module in with_packages(imported) for path in self.files_of(module)]
        if files or _comes_with_python(imported):
            return files
        return [imported.partition(".")[0]]

    def find(self, imported: str, search_path: Iterable[str]) -> str | None:
        """Return the file from which Python would take a name, if these folders were `sys.path`."""
        for folder in search_path:
            for module in reversed(with_packages(imported)):
                stem = posixpath.normpath(f"{folder}/{module.replace('.', '/')}")
                for path in (f"{stem}/__init__.py", f"{stem}.py"):
                    if path in self._paths:
                        return path
        return None

    def base_folder(self, path: str) -> str:
        """Return the folder that pytest adds to `sys.path` to import a file.

        That is the nearest one above the file that is not a package.
        """
        folder = posixpath.dirname(path)
        while f"{folder}/__init__.py" in self._paths:
            folder = posixpath.dirname(folder)
        return folder or "."

    @cached_property
    def installable(self) -> dict[str, list[str]]:
        """The names that the project may be installed under, with the folders that contain them."""
        names: dict[str, list[str]] = {}
        for path in sorted(self._paths):
            # A namespace package has no __init__.py, so each folder down to the first one that has
            # such a file may be the top of a package.
            folder = ""
            for part, init in zip_longest(path.split("/"), inits_above(path)):
                folders = names.setdefault(part.removesuffix(".py"), [])
                if folder not in folders:
                    folders.append(folder)
                if init in self._paths:
                    break
                folder += f"{part}/"
        return names
