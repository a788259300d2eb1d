"""Lets code that runs in a test environment find the Python that runs nox."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# This variable is set only for the processes of an environment that nox-tiers has built.
NOX_PYTHON = "NOX_TIERS_NOX_PYTHON"


def nox_python() -> str:
    """Return a Python that has all of nox-tiers' requirements, which a test environment lacks."""
    return os.environ.get(NOX_PYTHON) or sys.executable


def has_left_its_environment() -> bool:
    """Return whether this process was meant for a test environment, but runs on nox's Python."""
    outer = os.environ.get(NOX_PYTHON)
    return bool(outer and Path(outer).parent == Path(sys.executable).parent)


@contextmanager
def with_packages_of_nox() -> Iterator[None]:
    """Let imports fall back on the packages of the Python that runs nox.

    sessions/ is written for that Python, but a test environment reads it too, to find a model.
    """
    import subprocess

    borrowed = []
    if python := os.environ.get(NOX_PYTHON):
        command = [python, "-c", "import sys; print(*sys.path, sep='\\n')"]
        folders = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        borrowed = [name for name in folders if is_of_packages(name) and name not in sys.path]
    sys.path += borrowed
    try:
        yield
    finally:
        sys.path[:] = [name for name in sys.path if name not in borrowed]


def is_of_packages(path: str) -> bool:
    """Return whether a path is, or lies in, a folder into which packages are installed."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
