"""What a test file says, read without importing it: its imports, and the model ids in it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nox_tiers.records.paths import file_of

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILE_ENDING = re.compile(r"\.[a-z]{2,11}$")
_ABOUT_MODELS = re.compile(
    r"model|pretrained|repo_id|download|checkpoint|^LLM$|^pipeline$", re.IGNORECASE
)


class HardCoded(NamedTuple):
    model: str
    file: str
    line: int
    test: str | None  # the test function that holds it; None: the file as a whole

    def concerns(self, ids: Iterable[str], every_id: Collection[str] = ()) -> list[str]:
        """Which of these tests use it. As a parameter, it is in the ids of those that do."""
        near = [each for each in ids if file_of(each) == self.file and self._is_in(each)]
        named = any(self.model in each for each in (*near, *every_id) if self._is_in(each))
        return [each for each in near if self.model in each] if named else near

    def _is_in(self, test_id: str) -> bool:
        return self.test in (None, test_id.partition("[")[0].rpartition("::")[2])


@lru_cache(maxsize=16)
def _parse(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # collection reports it
        return ast.Module([], [])


def hard_coded(root: Path, file: str, declared: Collection[str]) -> list[HardCoded]:
    found = []
    pending: list[tuple[ast.AST, str | None, bool]] = [(_parse(root / file), None, False)]
    while pending:
        node, test, about_models = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            likely = about_models and _HUB_ID.fullmatch(text) and not _FILE_ENDING.search(text)
            if (text in declared and (about_models or "/" in text)) or (
                likely and not (root / text).exists()
            ):
                found.append(HardCoded(text, file, node.lineno, test))
        elif not _goes_through_a_fixture(node):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith(
                "test"
            ):
                test = node.name
            about_models = about_models or any(map(_ABOUT_MODELS.search, _names_in(node)))
            pending += [(child, test, about_models) for child in ast.iter_child_nodes(node)]
    return sorted(found, key=lambda each: each.line)


def _goes_through_a_fixture(node: ast.AST) -> bool:
    """A mark or `models.get`, and a comparison, which loads nothing."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("mark.model", "models.get"))
    return isinstance(node, ast.Compare)


def _names_in(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return [ast.unparse(node.args[0])] if name == "parametrize" and node.args else [name]
    if isinstance(node, ast.Assign):
        return [ast.unparse(target) for target in node.targets]
    if isinstance(node, ast.AnnAssign):
        return [ast.unparse(node.target)]
    return [node.arg or ""] if isinstance(node, ast.keyword) else []


def imported_files(root: Path, file: str, folders: Sequence[str]) -> Iterator[str]:
    """The project's own modules that it imports directly, looked for in these folders."""
    here = (root / file).parent
    for node in ast.walk(_parse(root / file)):
        places = [here, *(root / folder for folder in folders)]
        if isinstance(node, ast.Import):
            choices = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            places = [(root / file).parents[node.level - 1]] if node.level else places
            choices = [
                [f"{node.module or ''}.{alias.name}", node.module or ""] for alias in node.names
            ]
        else:
            continue
        for names in choices:
            modules = (place.joinpath(*name.split(".")) for name in names for place in places)
            files = (f for m in modules for f in (m.with_name(f"{m.name}.py"), m / "__init__.py"))
            if (found := next(filter(Path.is_file, files), None)) and found.is_relative_to(root):
                yield found.relative_to(root).as_posix()
