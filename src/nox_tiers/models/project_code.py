"""Telling a project's own code from libraries, and reading it without importing it."""

from __future__ import annotations

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT_MARKS = ("noxfile.py", "pyproject.toml", ".git")


def is_library_file(filename: str) -> bool:
    path = Path(filename)
    return (
        filename.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(Path(__file__).parents[1])
    )


def is_library_module(name: str) -> bool:
    module = sys.modules.get(name)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if place:
        return is_library_file(place)
    package = name.partition(".")[0]  # a compiled submodule may have no file of its own
    return package in sys.stdlib_module_names or (package != name and is_library_module(package))


def checkout_of(file: Path) -> Path:
    marked = (f for f in file.parents if any((f / mark).exists() for mark in _ROOT_MARKS))
    return next(marked, file.parent)


def imported_sources(importer: Path, module: str, level: int, names: Iterable[str]) -> list[str]:
    """The syntax of the project's files that an import statement would read.

    Recipes import inside the function, so that declaring them stays cheap. Further imports are
    followed only within a folder, or one would bring in the whole of the package under test.
    """
    pending = list(_files_for(importer, module, level, names))
    sources: dict[Path, str] = {}
    while pending:
        file = pending.pop()
        if file in sources:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue  # the build will report it
        sources[file] = ast.dump(tree)
        pending += [found for found in _imports_of(file, tree) if found.parent == file.parent]
    return sorted(sources.values())


def _imports_of(file: Path, tree: ast.AST) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_for(file, alias.name, 0, ())
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names]
            yield from _files_for(file, node.module or "", node.level, names)


def _files_for(importer: Path, module: str, level: int, names: Iterable[str]) -> Iterator[Path]:
    if level:
        folders = list(importer.parents[level - 1 : level])
    else:  # the project's folders come last, for processes that do not have them on the path
        folders = [*map(Path, sys.path), importer.parent, checkout_of(importer)]
    for name in ("", *names):  # in `from a import b`, b may be a module
        stems = [folder.joinpath(*module.split("."), name).absolute() for folder in folders]
        files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
        file = next(filter(Path.is_file, files), None)
        if file and not is_library_file(str(file)):
            yield file
