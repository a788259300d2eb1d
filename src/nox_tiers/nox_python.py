"""Lets code that runs in a test environment find the Python that runs nox."""

from __future__ import annotations

import os
import sys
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
