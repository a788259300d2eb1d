"""What a Python has installed, read from its folders so that no process need be started."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.processes.opened_files import content_of
from nox_tiers.results.conditions import Installed, digest_of

_SOURCE_FOLDERS = (".", "src", "python")  # where projects keep their packages


class Distribution(NamedTuple):
    """One installed package."""

    name: str  # in its canonical spelling
    version: str
    metadata: Path  # its .dist-info or .egg-info folder
    origin: dict[str, Any]  # pip's record of where it came from, which is empty for an index

    @property
    def is_local_project(self) -> bool:
        return "dir_info" in self.origin

    @property
    def is_editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))

    @property
    def fingerprint(self) -> str:
        """A digest of its list of files.

        A version is not enough: `pip install .` replaces an editable project with a copy of it.
        """
        return digest_of([self.metadata.name, content_of(self.metadata / "RECORD"), self.origin])


def distributions_in(environment: Path) -> list[Distribution]:
    return _distributions_under(environment.glob("lib/*/site-packages"))


def installed_in(python: Python, search_path: str, root: Path, cwd: Path) -> Installed:
    """Return the version of `python`, and a digest of the distributions that tests can import.

    `search_path` is the tests' PYTHONPATH.
    """
    folders = [cwd / entry for entry in search_path.split(os.pathsep) if entry]
    if python.virtual:
        folders += python.prefix.glob("lib/*/site-packages")
    else:
        folders += [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    installed = _distributions_under(folders)
    # The commit counts too, because a branch keeps its version from one commit to the next.
    releases = {
        package.metadata.name + str(package.origin.get("vcs_info", ""))
        for package in installed
        if not _is_project_under_test(package, root)
    }
    torch = next((package.version for package in installed if package.name == "torch"), "")
    return Installed(python.version, digest_of(sorted(releases)), torch)


def needs_of_projects(environment: Path) -> dict[str, list[str]]:
    """Return the requirements and extras of each local project that an environment has."""
    needs = {}
    for package in distributions_in(environment):
        if package.is_local_project:
            text = (package.metadata / "METADATA").read_text(errors="replace")
            headers = text.partition("\n\n")[0]
            lines = re.findall(r"^(?:Requires-|Provides-Extra).*", headers, re.MULTILINE)
            needs[package.name] = sorted(lines)
    return needs


def versions_in(environment: Path) -> dict[str, str]:
    return {package.name: package.version for package in distributions_in(environment)}


def fingerprints_in(environment: Path) -> dict[str, str]:
    return {package.name: package.fingerprint for package in distributions_in(environment)}


def canonical(name: str) -> str:
    """Return the one spelling by which names of packages, extras and groups are compared."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _distributions_under(folders: Iterable[Path]) -> list[Distribution]:
    distributions = []
    for folder in folders:
        with suppress(OSError):
            for metadata in folder.iterdir():
                if metadata.suffix in (".dist-info", ".egg-info"):
                    distributions.append(_described_by(metadata))
    return distributions


def _described_by(metadata: Path) -> Distribution:
    name, _, rest = metadata.stem.partition("-")
    origin = {}
    with suppress(OSError, ValueError, TypeError):
        origin = dict(json.loads((metadata / "direct_url.json").read_bytes()))
    return Distribution(canonical(name), rest.partition("-")[0], metadata, origin)


def _is_project_under_test(package: Distribution, root: Path) -> bool:
    """Return whether a distribution is the user's own project.

    That one is left out of the digest: its version may change with each commit, and its code is
    compared anyway.
    """
    module = package.metadata.stem.partition("-")[0].lower()
    folder = Path(unquote(str(package.origin.get("url", ""))).removeprefix("file://"))
    sources = [root / source for source in _SOURCE_FOLDERS]
    return (
        (package.is_local_project and folder.is_relative_to(root))
        or package.metadata.parent.resolve() in sources
        or any((source / module / "__init__.py").is_file() for source in sources)
    )
