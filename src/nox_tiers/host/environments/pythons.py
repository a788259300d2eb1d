"""Finds the interpreter that `Environment(python=)` names, with the library that nox uses."""

from __future__ import annotations

import logging
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.project.values import check_python_version

# This also runs on Python 2, which is then reported as too old and not as broken.
_SAY_BUILD = (
    "import sys; "
    "print(getattr(getattr(sys, 'implementation', 0), 'name', 'cpython') + ' ' + sys.version)"
)


class MissingPython(MachineFault):
    """This machine cannot run an environment's Python."""


def python_for(spec: EnvironmentSpec, root: Path, *, is_built: bool) -> Python:
    """Return the interpreter to build an environment from, or to use as it is if none is built."""
    running = Python(sys.executable)
    if not spec.python:
        return running
    found = _find(spec.python, root)
    if not is_built:
        is_elsewhere = found and Path(found.executable).parent != Path(sys.executable).parent
        if not found or found.build != running.build or (spec.system and is_elsewhere):
            cause = "system=True" if spec.system else "--no-venv"
            raise MissingPython(
                f"needs Python {spec.python}, but {cause} uses the Python that runs nox, which is "
                f"{running.version}; run nox with that Python, or leave out {cause}"
            )
        return running
    if not found:
        raise MissingPython(
            f"needs Python {spec.python}, and this machine has none that runs; install it, put it "
            "on PATH (with pyenv, make it active), or correct python="
        )
    try:
        check_python_version(*map(int, re.findall(r"\d+", found.version)[:2]))
    except ValueError as error:
        raise UserError(str(error)) from None
    return found


def why_missing(spec: EnvironmentSpec, root: Path, *, is_built: bool) -> str | None:
    """Return why this machine lacks an environment's Python, or None if it has it."""
    try:
        python_for(spec, root, is_built=is_built)
    except MissingPython as missing:
        return str(missing)
    except UserError:  # It is too old on any machine, so the install reports that as an error.
        pass
    return None


@cache
def _find(wanted: str, root: Path) -> Python | None:
    if os.sep in wanted:
        return ask(os.path.normpath(root / os.path.expanduser(wanted)))  # noqa: PTH111
    # The running Python is the first that a search would find, and searching is slow.
    if wanted == f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}":
        return Python(sys.executable)

    from python_discovery import get_interpreter

    logging.getLogger("python_discovery").setLevel(logging.CRITICAL)  # It logs each candidate.
    try:
        found = get_interpreter(wanted)
    except (OSError, RuntimeError, ValueError):
        return None
    return ask(found.executable) if found and found.executable else None


def ask(executable: str) -> Python | None:
    """Run an interpreter to learn what it is. Return None if it does not run, as a shim may not."""
    try:
        answer = subprocess.run(
            [executable, "-E", "-S", "-c", _SAY_BUILD],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    build = " ".join(os.fsdecode(answer.stdout).split())
    return Python(executable, build=build) if re.match(r"[a-z]+ \d+\.\d+", build) else None
