"""The record of what a model's build read, and the check that all of that is still the same."""

from __future__ import annotations

import functools
import os
import platform
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nox_tiers.digests import digest
from nox_tiers.host.processes.opened_files import content_of, files_under
from nox_tiers.models import settings

FORMAT = 1
# How a build used a path, which decides what must stay the same about that path.
Use = Literal[
    "content",  # the file was read
    "existence",  # the build only asked whether there is such a file or folder
    "size",  # it asked for the file's size
    "status",  # it may have seen the file's size, permissions and time of change
    "listing",  # it listed the folder
    "modules",  # Python searched the folder for modules
    "tree",  # a child process may have looked for any name below the folder
]
# These variables differ between runs that are otherwise alike. So they are ignored for a build that
# reads the whole environment, unless it also asks for one by name.
_EVER_CHANGING = ("_", "OLDPWD", "PWD", "SHLVL", "PYTHONHASHSEED")


@dataclass
class BuildRecord:
    """What one build depended on. It is stored in the cache, so it has no variable's value."""

    format: int
    snapshot: str = ""
    environment: str = ""  # its name, or empty for a Python that we did not install
    recipe: str = ""  # a digest of the model's id and revision; the code is among the paths
    # a digest of the interpreter and the names of its packages, from `Present.python`
    python: str = ""
    # Each entry has how a path was used, its name, and its `Present.state` at that time.
    paths: list[tuple[Use, str, str]] = field(default_factory=list)
    distributions: dict[str, str] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)
    read_every_variable: bool = False
    values: str = ""  # one digest of all those variables' values, so none can be guessed alone
    branches: list[tuple[str, str, str]] = field(default_factory=list)  # model, name and commit
    unknown: str = ""  # if set, what the build did that cannot be checked; it is never reused


def build_variables() -> dict[str, str]:
    """Return the variables that a recipe gets.

    Those of pytest are removed, since a build must not depend on which test asked for it first.
    """
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


def library_folders() -> list[Path]:
    folders = (Path(entry) for entry in dict.fromkeys(sys.path))
    return [folder for folder in folders if folder.name in ("site-packages", "dist-packages")]


class Present:
    """Describes today's files, packages and variables, so that a record can be compared with them.

    Each file is looked at only once.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        folders = (self.root, *self.root.parents)
        checkouts = (folder for folder in folders if (folder / ".git").exists())
        self.top = next(checkouts, self.root)
        self.cache = settings.cache_root().resolve()
        self._states: dict[tuple[Use, str], str] = {}

    def difference(self, record: BuildRecord) -> str | None:
        """Return the first reason why this process cannot use the recorded build, or None."""
        if record.unknown:
            return record.unknown
        if record.python != self.python():
            return "Python or the set of installed packages changed"
        for name, state in record.distributions.items():
            if self.distribution(name) != state:
                return f"the package {name} changed"
        if record.values != self.values(record):
            return "a variable that it read changed"
        return self.changed_path(record)

    def changed_path(self, record: BuildRecord) -> str | None:
        for use, name, state in record.paths:
            if self.state(use, name) != state:
                return f"{name} changed" if name != "." else "a file was added or removed"
        return None

    def name_of(self, path: Path) -> str:
        """Return the name under which a path is recorded.

        A path inside the checkout is made relative, so that other checkouts can reuse the build.
        """
        return os.path.relpath(path, self.root) if path.is_relative_to(self.top) else str(path)

    def state(self, use: Use, name: str) -> str:
        if (use, name) not in self._states:
            try:
                self._states[use, name] = self._read_state(use, self.root / name)
            except OSError:
                self._states[use, name] = "unreadable"
        return self._states[use, name]

    def _read_state(self, use: Use, path: Path) -> str:
        if use == "content":
            return content_of(path)
        if use in ("size", "status") and path.is_file():
            status = path.stat()
            if use == "size":
                return f"{status.st_size} bytes"
            return f"{status.st_size} bytes, {stat.filemode(status.st_mode)}, {status.st_mtime_ns}"
        if use in ("existence", "size", "status") or not path.is_dir():
            return "folder" if path.is_dir() else "file" if path.exists() else "missing"
        if use == "tree":
            files = files_under(path.resolve(), besides=[self.cache])
            return digest(sorted(map(self.name_of, files)))
        entries = [entry for entry in path.iterdir() if entry.name != "__pycache__"]
        if use == "modules":
            entries = list(filter(_is_module, entries))
        return digest(sorted(entry.name for entry in entries))

    def python(self) -> str:
        """Return a digest of the interpreter, and of all that decides what an import finds."""
        path_files = [
            self._portable(file.read_text(errors="replace"))
            for folder in library_folders()
            for file in sorted({*folder.glob("*.pth"), *folder.glob("__editable__*.py")})
        ]
        search_path = self._portable(os.environ.get("PYTHONPATH", ""))
        return digest(
            (sys.version, platform.machine(), sorted(self.installed), path_files, search_path)
        )

    @functools.cached_property
    def installed(self) -> dict[str, Path]:
        """The .dist-info folder of each installed distribution, by the distribution's name."""
        metadata: dict[str, Path] = {}
        for folder in library_folders():
            for info in sorted(folder.glob("*.dist-info")):
                metadata.setdefault(info.name.partition("-")[0].lower(), info)
        metadata.pop("nox_tiers", None)
        return metadata

    def files_of(self, distribution: str) -> list[tuple[str, str]]:
        """Return each file that the distribution installed in site-packages, with its hash."""
        try:
            lines = (self.installed[distribution] / "RECORD").read_text(errors="replace")
        except (KeyError, OSError):
            return []
        files = []
        for line in lines.splitlines():
            match line.rsplit(",", 2):
                case [file, file_hash, _] if file_hash and not file.startswith(".."):
                    files.append((file, file_hash))
        return sorted(files)

    def distribution(self, name: str) -> str:
        """Return a distribution's version and a digest of its files.

        The version is not enough, since a local project keeps its version as it changes.
        """
        if name not in self.installed:
            return "missing"
        files = [row for row in self.files_of(name) if ".dist-info/" not in row[0]]
        return f"{self.installed[name].stem.partition('-')[2]} {digest(files)}"

    def values(self, record: BuildRecord) -> str:
        """Return one digest of today's values of the variables that the build read."""
        variables = build_variables()
        names = set(record.variables)
        if record.read_every_variable:
            names.update(filter(_is_stable, variables))
        values = {name: self._portable(variables[name]) for name in names & variables.keys()}
        return digest([(name, values.get(name)) for name in sorted(names)])

    def _portable(self, text: str) -> str:
        """Replace the folders of this checkout and environment, which differ for each copy."""
        return text.replace(sys.prefix, "<environment>").replace(str(self.top), "<checkout>")


def _is_stable(variable: str) -> bool:
    return variable not in _EVER_CHANGING and not variable.startswith("NOX_TIERS_")


def _is_module(path: Path) -> bool:
    return path.suffix in (".py", ".so") or os.path.exists(path / "__init__.py")  # noqa: PTH110
