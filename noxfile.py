"""The tiers, hardware groups and suites come from sessions/. `test` and `lint` check nox-tiers."""

import sys
from pathlib import Path

import nox

import nox_tiers

nox_tiers.register()


@nox.session(venv_backend="none")
def test(session):
    """Test nox-tiers itself; arguments go to pytest"""
    session.run(sys.executable, "-m", "pytest", *(session.posargs or ["-n", "3", "-q"]))


@nox.session(venv_backend="none")
def lint(session):
    """Check style, types and the import layers"""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    session.run(sys.executable, "-m", "mypy", "--strict", "src")
    session.run(str(Path(sys.executable).with_name("lint-imports")))
