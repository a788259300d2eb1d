"""Reading the few pytest settings that the tools need, without the slow import of pytest."""

from __future__ import annotations

import configparser
import posixpath
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nox_tiers.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on tomli, so it is installed.

# These are the files in the order that pytest tries them, each with its section. A file that is
# named after pytest is used even if it lacks the section.
_SECTIONS = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
SETTINGS_FILES = tuple(_SECTIONS)
_DEFAULT_NORECURSEDIRS = "*.egg .* _darcs build CVS dist node_modules venv {arch}"


@dataclass(frozen=True)
class PytestSettings:
    """The project's pytest settings, and the name of the file that they came from."""

    values: Mapping[str, Any]
    file: str | None = None

    @classmethod
    def of(cls, root: Path) -> PytestSettings:
        for name, section in _SECTIONS.items():
            if (root / name).is_file():
                values = read_section(root / name, section)
                if values is not None or "pytest" in name:
                    return cls(values or {}, name)
        return cls({})

    def words(self, name: str, default: str = "") -> list[str]:
        """Return a setting as a list, whether it was written as one or as a string."""
        value = self.values.get(name, default)
        return value.split() if isinstance(value, str) else [str(word) for word in value or ()]

    @property
    def addopts(self) -> list[str]:
        value = self.values.get("addopts")
        try:
            return shlex.split(value) if isinstance(value, str) else self.words("addopts")
        except ValueError:  # A quote is never closed. pytest itself will report that.
            return []

    @property
    def testpaths(self) -> list[str]:
        return [posixpath.normpath(path) for path in self.words("testpaths")]

    @property
    def pythonpath(self) -> list[str]:
        return self.words("pythonpath")

    @property
    def python_files(self) -> list[str]:
        return self.words("python_files", "test_*.py *_test.py")

    def is_in_norecursedirs(self, file: str) -> bool:
        """Return whether `norecursedirs` keeps pytest out of a folder above this file."""
        patterns = self.words("norecursedirs", _DEFAULT_NORECURSEDIRS)
        *folders, _ = file.split("/")
        places = [*folders, *("/".join(folders[: depth + 1]) for depth in range(len(folders)))]
        return any(
            fnmatchcase(place, pattern.rstrip("/")) for place in places for pattern in patterns
        )


def read_section(file: Path, section: str) -> Mapping[str, Any] | None:
    """Return a section of an INI or TOML file, or None if the file has no such section."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix != ".toml":
            parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
            parser.read_string(text, file.name)
            return dict(parser[section]) if parser.has_section(section) else None
        table: Any = tomllib.loads(text)
    except (ValueError, configparser.Error) as error:
        raise UserError(f"{file.name} cannot be read: {error}; correct it first") from None
    for key in section.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table.get("ini_options", table) if isinstance(table, dict) else None
