"""Working out what a project's tests need to have installed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nox_tiers.cli.init.package import Package
from nox_tiers.host.environments.installed import canonical
from nox_tiers.host.environments.requirements_files import lines_of
from nox_tiers.project.python_source import GeneratedCall

_LOCK = "uv.lock"
_FOR_TESTS = ("test", "tests", "testing")


@dataclass(frozen=True)
class Requirements:
    """The places in which a project lists what its tests need."""

    is_installable: bool
    is_locked: bool
    groups: Sequence[str]
    extras: Sequence[str]
    files: Sequence[str]  # These requirements files are a guess, for a project that says no more.

    @property
    def are_stated(self) -> bool:
        return bool(self.is_locked or self.groups or self.extras)

    @property
    def pip_arguments(self) -> list[str]:
        return [*self._install, *(word for group in self.groups for word in ("--group", group))]

    @property
    def _install(self) -> list[str]:
        """pip's arguments. They name the checkout, so that nothing brings in a release of it."""
        project = f".[{','.join(self.extras)}]" if self.extras else "."
        words = ["-e", project] if self.is_installable else []
        return [*words, *(word for file in self.files for word in ("-r", file))]

    def as_environment(self) -> GeneratedCall:
        if self.is_locked:
            return GeneratedCall(
                "Environment", "default", lock=_LOCK, groups=self.groups, extras=self.extras
            )
        # With groups alone, the environment installs the checkout if that is a package.
        install = self._install if self.extras or not self.groups else None
        return GeneratedCall("Environment", "default", install=install, groups=self.groups)


def find_requirements(root: Path) -> Requirements:
    package = Package(root)
    is_locked = (root / _LOCK).is_file() and (root / "pyproject.toml").is_file()
    groups, extras = package.groups, package.extras
    if is_locked and (older := package.section("tool.uv").get("dev-dependencies")):
        groups["dev"] = [*groups.get("dev", ()), *older]
    chosen_groups, chosen_extras = _choose(groups, extras)
    files = [] if is_locked or chosen_groups or chosen_extras else list(_files(package))
    return Requirements(package.is_installable, is_locked, chosen_groups, chosen_extras, files)


def _choose(groups: Mapping[str, Any], extras: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the groups and the extras for the tests.

    Those that are named for tests come first. If they lack pytest, the list that has it is added,
    since that has pytest's plugins too. The last resort is `dev`.
    """
    lists = {("group", name): listed for name, listed in groups.items()}
    lists |= {("extra", name): listed for name, listed in extras.items()}
    chosen = [key for key in lists if key[1].lower() in _FOR_TESTS]
    for_developers = [key for key in lists if key[1].lower() == "dev"]
    with_pytest = [key for key in (*for_developers, *lists) if "pytest" in str(lists[key])]
    if not set(chosen).intersection(with_pytest):
        chosen += with_pytest[:1]
    chosen = chosen or for_developers
    return (
        [name for kind, name in chosen if kind == "group"],
        [name for kind, name in chosen if kind == "extra"],
    )


def _files(package: Package) -> Iterator[str]:
    """Yield the requirements files, except any that would install a release of the project."""
    for file in filter(Path.is_file, sorted(package.root.glob("requirements*.txt"))):
        if package.name not in map(_name_in, lines_of(file.read_bytes())):
            yield file.name


def _name_in(line: str) -> str | None:
    """Return the package that a line asks for. A bare URL is taken to be named after it."""
    named = re.match(r"(\w[\w.-]*)\s*(?:$|[\[(<>=!~;@])", line)
    match = named or re.search(r"://.*/([\w.-]+?)(?:\.git)?(?:[@#].*)?$", line)
    return canonical(match[1]) if match else None
