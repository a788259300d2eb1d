"""Working out what a project's tests need to have installed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from nox_tiers.cli.init.package import Package
from nox_tiers.host.environments.installed import canonical
from nox_tiers.host.environments.requirements_files import lines_of
from nox_tiers.host.environments.uv_lock import UvLock
from nox_tiers.project.python_source import GeneratedCall
from nox_tiers.project.specs import EnvironmentSpec

_FOR_TESTS = ("test", "tests", "testing")
_FILES = ("*requirements*.txt", "requirements/*.txt", "test*/requirements*.txt")
_MAIN_FILE = "requirements.txt"
# The patch version is dropped, since machines differ in it. A "t" is for a free-threaded build.
_PINNED_PYTHON = re.compile(r"(?:c?python|(pypy))?[-@]?(3\.\d\d)(?:\.\d+)?(t)?")


@dataclass(frozen=True)
class Requirements:
    """The places in which a project lists what its tests need."""

    is_installable: bool
    are_stated: bool  # If not, the project has no list for its tests, and the rest is a guess.
    lock: str | None = None
    groups: Sequence[str] = ()
    extras: Sequence[str] = ()
    more: Sequence[str] = ()  # These are pip's arguments for requirements files and packages.
    python: str | None = None  # If this is None, the Python that runs nox will do.

    @property
    def pip_arguments(self) -> list[str]:
        return [*self._install, *(word for group in self.groups for word in ("--group", group))]

    @property
    def _install(self) -> list[str]:
        """pip's arguments. They name the checkout, so that nothing brings in a release of it."""
        project = f".[{','.join(self.extras)}]" if self.extras else "."
        return ["-e", project, *self.more] if self.is_installable else list(self.more)

    def as_environment(self) -> GeneratedCall:
        environment = partial(GeneratedCall, "Environment", "default", python=self.python)
        if self.lock:
            return environment(lock=self.lock, groups=self.groups, extras=self.extras)
        # With groups alone, the environment installs the checkout if that is a package.
        install = self._install if self.extras or not self.groups else None
        return environment(install=install, groups=self.groups)


def find_requirements(root: Path) -> Requirements:
    """Return the packages and the Python that the project names for its tests."""
    package, lock = Package(root), _lock_for(root)
    folders = [root, (root / lock).parent] if lock else [root]
    python = _pinned_python(folders) or _least_python(package)
    return replace(_find_packages(package, lock), python=python)


def _pinned_python(folders: Sequence[Path]) -> str | None:
    """Return the version in `.python-version`, on which uv and pyenv would run the tests."""
    for file in (folder / ".python-version" for folder in folders):
        lines = lines_of(file.read_bytes()) if file.is_file() else []
        if lines and (pinned := _PINNED_PYTHON.match(lines[0])):
            return "".join(pinned.groups(""))
    return None


def _least_python(package: Package) -> str | None:
    """Return the oldest Python that the project allows, if it does not allow the running one."""
    try:
        allowed = SpecifierSet(str(package.section("project").get("requires-python", "")))
    except InvalidSpecifier:  # The install will report it.
        return None
    if allowed.contains(".".join(map(str, sys.version_info[:3]))):
        return None
    releases = (f"3.{minor}.{patch}" for minor in range(10, 30) for patch in range(30))
    oldest = next(filter(allowed.contains, releases), None)
    return oldest.rpartition(".")[0] if oldest else None


def _find_packages(package: Package, lock: str | None) -> Requirements:
    """Look for groups and extras. Without those or a lock, try Poetry's groups, and then files."""
    groups = package.groups
    if lock and (older := package.section("tool.uv").get("dev-dependencies")):
        groups["dev"] = [*groups.get("dev", ()), *older]
    lists = {(name, "group"): listed for name, listed in groups.items()}
    lists |= {(name, "extra"): listed for name, listed in package.extras.items()}
    if (chosen := _choose(lists)) or lock:
        return Requirements(
            package.is_installable,
            are_stated=True,
            lock=lock,
            groups=[name for name, kind in chosen if kind == "group"],
            extras=[name for name, kind in chosen if kind == "extra"],
        )
    lists = {(name, "poetry"): listed for name, listed in package.poetry_groups.items()}
    if chosen := _choose(lists):
        packages = dict.fromkeys(name for key in chosen for name in lists[key])
        return Requirements(package.is_installable, are_stated=True, more=list(packages))
    lists = _files_of(package)
    chosen = _choose(lists)
    files = [file for purpose, file in lists if file == _MAIN_FILE or (purpose, file) in chosen]
    more = [word for file in files for word in ("-r", file)]
    return Requirements(package.is_installable, are_stated=bool(chosen), more=more)


def _lock_for(root: Path) -> str | None:
    """Return the path to the project's uv.lock, or to that of the workspace that it is in.

    Without its workspace's lock, a member would be tested with releases of the other members.
    """
    if not (root / "pyproject.toml").is_file():
        return None
    if (root / "uv.lock").is_file():
        return "uv.lock"
    for folder in root.parents:
        if (folder / "uv.lock").is_file() and Package(folder).section("tool.uv.workspace"):
            lock = os.path.relpath(folder / "uv.lock", root)
            is_member = UvLock(EnvironmentSpec("default", lock=lock), root).project == root
            return lock if is_member else None
    return None


def _choose(lists: Mapping[tuple[str, str], Any]) -> list[tuple[str, str]]:
    """Return the keys of the lists that the tests need. A key starts with its list's purpose.

    Those that are named for tests come first. If they lack pytest, the list that has it is added,
    since that has pytest's plugins too. The last resort is `dev`.
    """
    chosen = [key for key in lists if key[0].lower() in _FOR_TESTS]
    for_developers = [key for key in lists if key[0].lower() == "dev"]
    with_pytest = [key for key in (*for_developers, *lists) if "pytest" in str(lists[key])]
    if not set(chosen).intersection(with_pytest):
        chosen += with_pytest[:1]
    return chosen or for_developers


def _files_of(package: Package) -> dict[tuple[str, str], list[str]]:
    """Return the lines of each requirements file, by its purpose and path.

    The purpose is the rest of the path, such as "dev" for requirements/dev.txt. A file that would
    install a release of the project is left out.
    """
    files = {}
    for file in (file for pattern in _FILES for file in package.root.glob(pattern)):
        lines = lines_of(file.read_bytes()) if file.is_file() else []
        if lines and package.name not in map(_name_in, lines):
            path = file.relative_to(package.root).as_posix()
            purpose = path.removesuffix(".txt").replace("requirements", "").strip("-_./")
            files[purpose, path] = lines
    return dict(sorted(files.items()))


def _name_in(line: str) -> str | None:
    """Return the package that a line asks for. A bare URL is taken to be named after it."""
    named = re.match(r"(\w[\w.-]*)\s*(?:$|[\[(<>=!~;@])", line)
    match = named or re.search(r"://.*/([\w.-]+?)(?:\.git)?(?:[@#].*)?$", line)
    return canonical(match[1]) if match else None
