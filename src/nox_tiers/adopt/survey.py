"""What a project's tests look like, from its files alone: nothing of it is imported."""

from __future__ import annotations

import configparser
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nox_tiers.planning.jobs import split_filters
from nox_tiers.records.errors import UserError
from nox_tiers.records.paths import covers

_toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")

# In pytest's order, with the section that each must have.
_SETTINGS = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
_SKIPPED = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv")
_MARK = re.compile(rb"^[^#\n]*?\bmark\.(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Survey:
    settings_file: str | None
    files: Sequence[str]  # of tests
    marks: frozenset[str]  # those in use
    default_marks: str | None  # the -m of addopts
    install: Sequence[str]  # a guess at pip's arguments


def survey(root: Path) -> Survey:
    name, settings = _settings(root)

    def words(option: str) -> list[str]:
        value = settings.get(option, [])
        try:
            return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value))
        except ValueError as error:
            raise UserError(f"{name}: {option} cannot be split ({error}); correct it") from None

    patterns = words("python_files") or ["test_*.py", "*_test.py"]
    places = [os.path.normpath(path) for path in words("testpaths")] or ["."]
    sources = [
        file
        for file in _python_files(root, words("norecursedirs") or _SKIPPED)
        if any(covers(place, file) for place in places)
    ]
    tests = [f for f in sources if any(fnmatch(f"/{f}", f"*/{each}") for each in patterns)]
    marked = [*tests, *(file for file in sources if Path(file).name == "conftest.py")]
    marks = {mark.decode() for file in marked for mark in _MARK.findall((root / file).read_bytes())}
    expressions = split_filters(words("addopts"))[1]
    default_marks = expressions[-1] if expressions else None
    return Survey(name, tests, frozenset(marks), default_marks, _install(root))


def _settings(root: Path) -> tuple[str | None, Mapping[str, Any]]:
    for name, section in _SETTINGS.items():
        if (root / name).is_file():
            found = _section(root / name, section)
            if found or name.lstrip(".").startswith("pytest."):
                return name, found.get("ini_options", found)
    return None, {}


def _section(file: Path, section: str) -> Mapping[str, Any]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix != ".toml":
            parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
            parser.read_string(text, file.name)
            return dict(parser[section]) if parser.has_section(section) else {}
        table = _toml.loads(text)
    except (ValueError, configparser.Error) as error:
        raise UserError(f"{file.name} cannot be read: {error}; correct it first") from None
    for key in section.split("."):
        table = table[key] if isinstance(table.get(key), dict) else {}
    return dict(table)


def _python_files(root: Path, skipped: Sequence[str]) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        if folder != str(root) and ("pyvenv.cfg" in names or "conda-meta" in folders):
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if not any(fnmatch(f, each) for each in skipped))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (file.relative_to(root).as_posix() for file in files if file.is_file())


def _install(root: Path) -> list[str]:
    pyproject = root / "pyproject.toml"
    extras = _section(pyproject, "project.optional-dependencies") if pyproject.is_file() else {}
    if extra := next((name for name in ("test", "tests", "testing", "dev") if name in extras), ""):
        return ["-e", f".[{extra}]"]
    lists = sorted(file.name for file in root.glob("requirements*.txt"))
    return [word for name in lists for word in ("-r", name)] or ["-e", "."]
