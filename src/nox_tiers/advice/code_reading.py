"""What a test file imports, read without importing it."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path


def parse(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # collection reports it
        return ast.Module([], [])


def imported_files(root: Path, file: str, folders: Sequence[str]) -> Iterator[str]:
    """The project's own modules that it imports directly, looked for in these folders."""
    parents = (root / file).parents
    everywhere = [parents[0], *(root / folder for folder in folders)]
    for level, names in _imports(parse(root / file)):
        places = parents[level - 1 : level] if level else everywhere
        modules = (place.joinpath(*name.split(".")) for name in names for place in places)
        files = (each for m in modules for each in (Path(f"{m}.py"), m / "__init__.py"))
        found = next(filter(Path.is_file, files), None)
        if found and found.is_relative_to(root):
            yield found.relative_to(root).as_posix()


def _imports(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """For each imported name: its leading dots, and the modules that may hold it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, [alias.name]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            yield from ((node.level, [f"{module}.{alias.name}", module]) for alias in node.names)
