"""What a uv.lock contains, and the commands by which uv checks it and installs from it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from nox_tiers.errors import UserError
from nox_tiers.host.environments.failures import failed_step
from nox_tiers.host.environments.pyproject import check_groups_and_extras, read_toml, table
from nox_tiers.project.specs import EnvironmentSpec

# With these variables, uv would install something other than what is declared, or somewhere else.
OVERRIDING_VARIABLES = (
    *("UV_FROZEN", "UV_LOCKED", "UV_ISOLATED", "UV_PROJECT", "UV_WORKING_DIR", "VIRTUAL_ENV"),
    *("UV_DEV", "UV_NO_DEV", "UV_NO_GROUP", "UV_NO_DEFAULT_GROUPS", "UV_NO_EDITABLE"),
    *("UV_NO_INSTALL_PROJECT", "UV_NO_INSTALL_LOCAL", "UV_NO_INSTALL_WORKSPACE"),
    *("UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_MANAGED_PYTHON", "UV_VENV_CLEAR", "UV_VENV_SEED"),
)


def find_uv() -> str:
    """Return uv's path. As for nox, that is $UV, or the one beside nox's Python, or one on PATH."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if uv := shutil.which(os.environ.get("UV") or "uv", path=folders):
        return uv
    where = "where the variable UV says" if os.environ.get("UV") else "beside nox or on PATH"
    raise UserError(f"lock= needs uv, which is not {where}; install it, as with `pip install uv`")


class UvLock:
    """The lock file of one environment."""

    def __init__(self, spec: EnvironmentSpec, root: Path) -> None:
        assert spec.lock
        self._spec = spec
        self.file = Path(os.path.normpath(root / spec.lock))
        packages = read_toml(self.file).get("package", [])
        if not isinstance(packages, list) or not all(
            isinstance(package, dict) and "name" in package for package in packages
        ):
            raise UserError(f"{spec.lock} is not a lock file of uv; write it again with `uv lock`")
        self._packages = packages
        # The folder of each local project, by its name. A virtual one is never installed.
        self.editable, self.not_editable = self._paths("editable"), self._paths("directory")
        members = [*self.editable.values(), *self._paths("virtual").values()]
        self.folders = [self.file.parent, *members, *self.not_editable.values()]
        self.archives = list(self._paths("path").values())
        # These archives are on the web, and the lock has a hash of each.
        self.urls = [url for _, url in self._sources("url")]
        self.commits = {url.rpartition("#")[2] for _, url in self._sources("git")}
        # If the noxfile belongs to one member of a workspace, that member is the one to test.
        self.project = root if root in members else self.file.parent

    def _sources(self, kind: str) -> list[tuple[str, str]]:
        """Return the name and the path or URL of each package that has this kind of source."""
        return [
            (package["name"], str(place))
            for package in self._packages
            if (place := table(package, "source").get(kind))
        ]

    def _paths(self, kind: str) -> dict[str, Path]:
        places = self._sources(kind)
        return {name: Path(os.path.normpath(self.file.parent / place)) for name, place in places}

    def pins(self) -> list[tuple[str, str]]:
        """Return each locked name and version, of any group. A name may have several versions."""
        packages = (package for package in self._packages if "version" in package)
        return [(package["name"], package["version"]) for package in packages]

    def versions(self) -> dict[str, str]:
        """Return the locked version of each package that has only one."""
        times = Counter(name for name, _ in self.pins())
        return {name: version for name, version in self.pins() if times[name] == 1}

    def check(self, python: str) -> None:
        """Raise unless the lock is up to date with the project, and has what is asked for."""
        document = read_toml(self.project / "pyproject.toml")
        if "project" in document:  # Otherwise it is a workspace, whose members have the groups.
            check_groups_and_extras(self._spec, document)
        done = subprocess.run(
            [find_uv(), "lock", "--locked", "--project", self.project, "--python", python],
            env={name: os.environ[name] for name in os.environ.keys() - OVERRIDING_VARIABLES},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if "needs to be updated" in done.stderr:
            raise UserError(
                f"{self._spec.lock} is out of date with pyproject.toml or uv's settings; "
                "run `uv lock`, and commit the result"
            )
        if done.returncode:
            remedy = "Correct python= if uv names the Python, and otherwise run `uv lock`."
            raise failed_step(f"uv cannot use {self._spec.lock}", done.stderr, remedy)

    def sync_arguments(self, python: str) -> list[str]:
        """Return uv's arguments to install what is locked. They build each local project anew."""
        spec = self._spec
        # In an update, --inexact keeps the packages that were added on top of the lock.
        words = ["sync", "--locked", "--inexact", f"--project={self.project}", f"--python={python}"]
        words += ["--no-install-package=nox-tiers"]
        words += [f"--reinstall-package={name}" for name in self.editable]
        if spec.groups:
            words += ["--no-default-groups", *(f"--group={group}" for group in spec.groups)]
        return [*words, *(f"--extra={extra}" for extra in spec.extras)]
