"""A Python that tests run with, and how its templates are started."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from nox_tiers.host.processes.starting import Recipe, ahead_of_need
from nox_tiers.nox_python import NOX_PYTHON
from nox_tiers.plan.job import Request
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.specs import Project
from nox_tiers.seeds import HASH_SEED, Seeds, first_seeds

_WARMER = "nox_tiers.plugin.warm_up:warm_up"
# An outer pytest or nox-tiers may have left these variables, which would mislead the tests.
_STALE = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST", "NOX_TIERS_MEMORY_", "NOX_TIERS_PORT", NOX_PYTHON)


class Python(NamedTuple):
    """An interpreter that tests run with."""

    executable: str
    virtual: bool = False
    # This is the implementation's name and then `sys.version`, so it tells one build from another.
    build: str = " ".join([sys.implementation.name, *sys.version.split()])

    @property
    def version(self) -> str:
        """The implementation and its version, such as "cpython 3.12.1"."""
        return " ".join(self.build.split()[:2])

    @property
    def prefix(self) -> Path:
        """The folder that has its bin/, which for a virtual one is the environment's own."""
        return Path(self.executable).parent.parent

    def variables(self, declared: Mapping[str, str]) -> dict[str, str]:
        """Return the `declared` variables, with those added that activate this Python."""
        folder = Path(self.executable).parent
        path = declared.get("PATH") or os.environ.get("PATH", os.defpath)
        folders, virtual = path.split(os.pathsep), {}
        if self.virtual:
            # As `activate` does, leave the virtualenv that was active. Otherwise a program that
            # this environment lacks, such as `coverage`, would run tests on that one's Python.
            if "PATH" not in declared:
                folders = [entry for entry in folders if not _is_of_a_virtualenv(entry)]
            virtual = {"VIRTUAL_ENV": str(self.prefix), NOX_PYTHON: sys.executable}
        return {**declared, **virtual, "PATH": os.pathsep.join([str(folder), *folders])}

    def for_uv(self) -> dict[str, str]:
        """Return the variables with which a script's `uv run` uses this environment as it is.

        uv would otherwise run the project's own .venv, which may have another Python.
        """
        if not self.virtual:
            return {}
        folder = str(self.prefix)
        return {"UV_PROJECT_ENVIRONMENT": folder, "UV_PYTHON": self.executable, "UV_NO_SYNC": "1"}


def _is_of_a_virtualenv(folder_on_path: str) -> bool:
    return os.path.exists(Path(folder_on_path).parent / "pyvenv.cfg")  # noqa: PTH110 (never raises)


def keep_uv_on_path(environment: Path) -> None:
    """Link uv into an environment if it lies in a virtualenv, which scripts will not see."""
    for name in ("uv", "uvx"):
        program, link = shutil.which(name), environment / "bin" / name
        if program and _is_of_a_virtualenv(str(Path(program).parent)) and not link.exists():
            link.unlink(missing_ok=True)  # It may lead to a virtualenv that is gone.
            link.symlink_to(Path(program).absolute())


def inherited() -> dict[str, str]:
    """Return the variables that every child process inherits from nox."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_STALE)}
    if "NOX_TIERS_PORT" in os.environ and env.get("MASTER_PORT") == os.environ["NOX_TIERS_PORT"]:
        del env["MASTER_PORT"]
        env.pop("PET_MASTER_PORT", None)
    return {"PYTHONFAULTHANDLER": "1"} | env


def recipe_for(
    python: str, env: Mapping[str, str], cwd: Path, preload: Sequence[str] | None
) -> Recipe:
    """Return how to start a template. Unless `preload` is None, the template imports pytest."""
    whole = inherited() | dict(env)
    return Recipe(
        python, frozenset(whole.items()), cwd, () if preload is None else (_WARMER, *preload)
    )


def head_start(
    project: Project, named: Request, build_seed: str | None, *, no_venv: bool
) -> AbstractContextManager[None]:
    """Start the template that the run will probably need first, while nox does its own imports.

    That is possible only for a pytest part that needs no install and no `setup`. A wrong guess
    costs one unused process.
    """
    tier = project.tiers[named.tier or next(iter(project.tiers))]
    for job in jobs_of(project, tier):
        is_named = not named.suites or job.suite.name in named.suites
        if not is_named or not (no_venv or job.environment.system):
            continue
        part = job.parts[0]
        cwd = project.root / part.cwd
        is_plain = part.cwd_on_path and not (part.command or part.is_distributed)
        if not is_plain or job.suite.setup or not cwd.is_dir():
            continue
        env = Python(sys.executable).variables(part.env)
        seeds = Seeds.made_from(build_seed.encode()) if build_seed else first_seeds()
        env.setdefault(HASH_SEED, os.environ.get(HASH_SEED) or seeds.hash_seed)
        return ahead_of_need(recipe_for(sys.executable, env, cwd, job.environment.preload))
    return nullcontext()
