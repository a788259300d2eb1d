"""The commands that fill an environment's folder: with pip, or with uv if there is a lock."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nox_tiers.errors import UserError
from nox_tiers.host.environments import own_wheel
from nox_tiers.host.environments.installed import canonical, versions_in
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.uv_lock import OVERRIDING_VARIABLES, UvLock, find_uv
from nox_tiers.run.executors.background import in_thread
from nox_tiers.wording import listing

PIP_VARIABLES = {
    # If one requirement has a hash, pip wants one for all, and the checkout and our own
    # requirements have none. With this, pip still checks each hash that is given.
    "PIP_NO_REQUIRE_HASHES": "1",
    "PIP_USER": "0",  # A user's settings may say otherwise, which a virtualenv refuses.
}
# With these variables, pip would install somewhere else, and leave the environment empty.
PIP_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")
_NO_PIP = """#!/bin/sh
echo "This environment was built by uv, and has no pip. Use 'uv pip' instead." >&2
exit 1
"""


class InstallCommand(NamedTuple):
    """One command of an install."""

    argv: Sequence[str]
    log: Path
    remedy: str  # This is shown if the command fails.
    env: Mapping[str, str] = {}
    unset: tuple[str, ...] = ()


RunStep = Callable[[InstallCommand], Awaitable[None]]


class Pip:
    """Installs into one folder with pip."""

    def __init__(self, folder: Path, log: Path, run: RunStep) -> None:
        self._folder, self._log, self._run = folder, log, run
        self._python = str(folder / "bin" / "python")

    async def create(self, python: Python) -> None:
        argv = virtualenv_command(python, self._folder)
        await self._run(InstallCommand(argv, self._log, "Check its python=."))

    async def install_nox_tiers(self, *, is_first: bool = False) -> None:
        requires_all = is_first or own_wheel.has_all_it_requires(versions_in(self._folder))
        wheel = await in_thread(partial(own_wheel.write, self._folder, requires_all=requires_all))
        await self._pip("install", "--no-deps", "--force-reinstall", str(wheel))

    async def install_declared(
        self, arguments: Sequence[str], copies: Mapping[Path, Path], *, only_projects: bool
    ) -> None:
        """Install the arguments. pip builds each local project anew, and keeps other packages."""
        await self._pip("install", *(["--no-deps"] if only_projects else []), *arguments)

    async def would_upgrade(self, names: set[str], arguments: Sequence[str]) -> bool:
        """Return whether a fresh install would give one of these packages another version."""
        report = self._log.with_name("report.json")
        options = ["--dry-run", "--upgrade", "--upgrade-strategy=eager", "--retries=1"]
        await self._pip("install", *options, f"--report={report}", *arguments)
        changed = json.loads(report.read_bytes())["install"]
        return any(canonical(package["metadata"]["name"]) in names for package in changed)

    async def uninstall(self, names: Sequence[str]) -> None:
        await self._pip("uninstall", "--yes", *names)

    async def _pip(self, *arguments: str) -> None:
        argv = [self._python, "-m", "pip", "--disable-pip-version-check", *arguments]
        remedy = (
            "Check its install=, and the index that pip uses. If it has pins, try `nox -s lock`."
        )
        await self._run(InstallCommand(argv, self._log, remedy, PIP_VARIABLES, PIP_DESTINATIONS))


def virtualenv_command(python: Python, folder: Path) -> list[str]:
    options = ["--no-periodic-update", f"--python={python.executable}"]
    return [sys.executable, "-m", "virtualenv", *options, str(folder)]


def _must_fit() -> str:
    return (
        f"nox-tiers adds {', '.join(own_wheel.requirements())}, and anything in install=. If a "
        "locked version does not fit these, raise it with `uv lock --upgrade-package NAME`."
    )


class Uv(Pip):
    """Installs what a uv.lock says, and then adds the rest without moving any of that."""

    def __init__(
        self, folder: Path, log: Path, run: RunStep, lock: UvLock, say: Callable[[str], None]
    ) -> None:
        super().__init__(folder, log, run)
        self._lock, self._say = lock, say
        self._pins = folder / "locked.txt"  # It lists the versions that nothing may move.
        # The file is given as a URL, since uv splits this option's value at spaces.
        self._within_pins = f"--constraint={self._pins.as_uri()}"

    async def create(self, python: Python) -> None:
        options = ["--allow-existing", "--no-project", f"--python={python.executable}"]
        await self._uv(["venv", *options, str(self._folder)], "Check its python=.")

    async def install_declared(
        self, arguments: Sequence[str], copies: Mapping[Path, Path], *, only_projects: bool
    ) -> None:
        remedy = "Correct its groups=, extras= or python=, or the project's pyproject.toml."
        await self._uv(self._lock.sync_arguments(self._python), remedy)
        synced = versions_in(self._folder)
        for program in (self._folder / "bin" / name for name in ("pip", "pip3")):
            if not program.exists():  # Or else a script's `pip install` would reach another Python.
                program.write_text(_NO_PIP)
                program.chmod(0o755)
        # uv builds in place, where an earlier build may have left modules that are now deleted.
        for name, project in self._lock.not_editable.items():
            if name in synced and name != "nox-tiers":
                await self._pip("install", "--no-deps", "--reinstall", str(copies[project]))
        if only_projects:
            await self._pip("install", "--no-deps", *arguments)
        else:
            await self._add(arguments, versions_in(self._folder))

    async def _add(self, arguments: Sequence[str], synced: dict[str, str]) -> None:
        """Install more packages, without moving those that are `synced` from the lock.

        A package that only another group locks gets its locked version too, unless uv refuses that.
        """
        locked = self._lock.versions()
        preferred = {name: locked[name] for name in locked.keys() - synced.keys()}
        while True:
            pins = preferred | synced
            pins.pop("nox-tiers", None)
            self._pins.write_text("".join(f"{name}=={pins[name]}\n" for name in sorted(pins)))
            try:
                await self._pip("install", self._within_pins, *arguments)
                break
            except UserError as error:
                in_the_way = preferred.keys() & set(re.findall(r"[\w-]+(?===|\{)", str(error)))
                if not in_the_way:
                    raise
                preferred = {name: preferred[name] for name in preferred.keys() - in_the_way}
        now = versions_in(self._folder)
        if moved := [name for name in synced if now.get(name) != synced[name]]:
            raise UserError(f"the locked version of {listing(moved)} was replaced. {_must_fit()}")
        for name in sorted(now.keys() & locked.keys()):
            if now[name] != locked[name] and (name not in synced or name == "nox-tiers"):
                self._say(f"note: {name} {now[name]} is added, not the locked {locked[name]}")

    async def would_upgrade(self, names: set[str], arguments: Sequence[str]) -> bool:
        upgrades = [f"--upgrade-package={name}" for name in sorted(names)]
        await self._pip("install", "--dry-run", *upgrades, self._within_pins, *arguments)
        return "Would make no changes" not in self._log.read_text(errors="replace")

    async def uninstall(self, names: Sequence[str]) -> None:
        await self._pip("uninstall", *names)

    async def _pip(self, *arguments: str) -> None:
        await self._uv(["pip", *arguments, f"--python={self._python}"], _must_fit())

    async def _uv(self, arguments: Sequence[str], remedy: str) -> None:
        env = {"UV_PROJECT_ENVIRONMENT": str(self._folder)}
        argv = [find_uv(), *arguments]
        await self._run(InstallCommand(argv, self._log, remedy, env, OVERRIDING_VARIABLES))
