"""nox-tiers as users install it, in a project outside this checkout. Needs a package index."""

import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from venv import create as create_venv

import pytest
from support.projects import Project

CHECKOUT = Path(__file__).parents[3]
TEST = """
import pathlib, sys, nox_tiers
def test_a():
    assert pathlib.Path(nox_tiers.__file__).is_relative_to(sys.prefix)
    assert pathlib.Path(nox_tiers.__file__).with_name("py.typed").exists()
    pathlib.Path(__file__).with_suffix(".prefix").write_text(sys.prefix)
"""
DECLARED = """
l2 = Tier("l2")
system = Environment("system", system=True)
built = Environment("built", install=["nox-tiers"])
suites = [Suite(name, paths=f"test_{name}.py", environment=name) for name in ("system", "built")]
"""


def call(project, *command):
    done = subprocess.run(
        command,
        cwd=project.root,
        env=project.env | {"PIP_COMPILE": "0", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    """A git repository with what this checkout contains now, committed or not."""
    copy = Project(tmp_path / "source")
    shutil.copytree(CHECKOUT / "src", copy.root / "src", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, copy.root)
    copy.git("init")
    copy.git("add", ".")
    copy.git("commit", "-m", "Copy")
    return copy


def test_a_wheel_built_from_git_runs_a_tier_with_and_without_an_environment(project, source):
    venv = project.scratch / "venv"
    create_venv(venv, symlinks=True)
    install = ["pip", "--python", venv, "install"]
    if find_spec("uv"):  # It builds the same wheel several seconds sooner.
        install = ["uv", "pip", "install", "--no-cache", "--python", venv]
    call(project, sys.executable, "-m", *install, "--no-deps", f"git+{source.root.as_uri()}")
    shutil.rmtree(source.root)  # An environment must get nox-tiers from the installed copy.
    # Installing the dependencies is the slow part, so this Python borrows those of the tests.
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    project.declare(DECLARED)
    tests = [project.write(f"test_{name}.py", TEST) for name in ("system", "built")]
    system, built = (test.with_suffix(".prefix") for test in tests)
    call(project, venv / "bin/python", "-m", "nox", "-s", "l2")
    assert system.read_text() == str(venv)
    assert Path(built.read_text()).is_relative_to(project.root)

    # The built environment has only the declared dependencies. They must be enough for nox too.
    call(project, Path(built.read_text(), "bin/nox"), "-s", "system")
    assert system.read_text() == built.read_text()
