"""A matrix of Pythons from a uv.lock, with real uv. It needs an index, and a second Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.projects import Project

from nox_tiers.host.environments.pythons import why_missing
from nox_tiers.project.specs import EnvironmentSpec

HERE = f"{sys.version_info.major}.{sys.version_info.minor}"
OTHER = "3.11" if HERE == "3.12" else "3.12"
PYPROJECT = """
[project]
name = "engine"
version = "1"
requires-python = ">=3.10"
[dependency-groups]
test = ["iniconfig==2.0.0"]
dev = ["six", "pathspec==0.9.0", "filelock==3.16.1"]
[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
"""
TEST = """
import importlib.metadata, importlib.util, pathlib, sys, engine, pytest
@pytest.mark.model("org/tiny")
def test_a(record_property, model):
    assert (model.path / "config.json").exists()
    assert pathlib.Path(engine.__file__).is_relative_to(pathlib.Path.cwd())
    assert not any(map(importlib.util.find_spec, ["six", "yaml", "jinja2", "huggingface_hub"]))
    assert [*map(importlib.metadata.version, ["iniconfig", "filelock"])] == ["2.0.0", "3.16.1"]
    record_property("python", "%d.%d" % sys.version_info[:2])
"""


def by_suite(run, field):
    return {row["suite"]: row[field] for row in run.rows}


def test_each_cell_runs_on_its_own_python_and_a_second_checkout_reuses_them(project, hub, tmp_path):
    uv = pytest.importorskip("uv").find_uv_bin()
    if why := why_missing(EnvironmentSpec("e", python=OTHER), tmp_path, is_built=True):
        pytest.skip(why)
    project.declare(f"""
        l2 = Tier("l2")
        pythons = [
            Environment(name, python=python, lock="uv.lock", groups=["test"])
            for name, python in [("here", "{HERE}"), ("other", "{OTHER}"), ("absent", "3.98")]
        ]
        script = [
            "! pip list && uv pip check && uvx --version",
            "! echo $PATH | grep -F {Path(uv).parent}",
            "! {sys.executable} -m pytest 2> error && grep -q 'the Python that runs nox' error",
            "uv run python -c 'import sys; print(sys.prefix)' > prefix",
        ]
        tiny = Model("org/tiny", revision="{hub.add("org/tiny")}")
        unit = Suite("unit", environment=pythons)
        with_uv = Suite("with-uv", parts=[Command(" && ".join(script))], environment="other")
    """)
    project.write("sessions/lint.py", "import nox")  # The environments have no nox.
    project.write("pyproject.toml", PYPROJECT)
    project.write("src/engine/__init__.py", "")
    project.write("tests/test_a.py", TEST)
    subprocess.run([uv, "lock", "-q", "-p", sys.executable], cwd=project.root, check=True)
    second = Project(tmp_path / "second")
    shutil.copytree(project.root, second.root, dirs_exist_ok=True)
    shared = {"NOX_TIERS_ENV_DIR": str(tmp_path / "envs")} | hub.env(project.scratch)

    run = project.run("unit", env=shared)
    assert run.returncode == 0, run.output
    assert by_suite(run, "outcome") == {
        "unit-here": "passed",
        "unit-other": "passed",
        "unit-absent": "unavailable",
    }
    assert "is added, not the locked 0.9.0" in run.output  # nox-tiers needs a later pathspec.
    seen = by_suite(run, "properties")
    assert [dict(seen[cell])["python"] for cell in ("unit-here", "unit-other")] == [HERE, OTHER]
    recorded = {part["suite"]: part["installed"] for part in run.result["runs"][0]["digests"]}
    assert f"cpython {OTHER}." in str(recorded["unit-other"])

    activated = {"PATH": f"{Path(uv).parent}:{project.env['PATH']}"}
    run = project.run("l2", "--suite", "with-uv", env=shared | activated)
    assert run.returncode == 0, run.output
    assert (project.root / "prefix").read_text().startswith(shared["NOX_TIERS_ENV_DIR"])
    assert not (project.root / ".venv").exists()

    cells = ["--suite", "unit-other", "--suite", "unit-absent"]
    run = second.run("l2", *cells, env=shared | {"CI": "true"})
    assert run.returncode == 75, run.output
    assert by_suite(run, "outcome") == {"unit-other": "passed", "unit-absent": "not_run"}
    assert 'sessions/ci.py:4: Environment("absent"): needs Python 3.98' in run.output
    assert "installing the environment" not in run.output

    second.write("pyproject.toml", PYPROJECT.replace('"six", ', ""))
    run = second.run("l2", "--suite", "unit-here", env=shared)
    assert run.returncode == 1
    assert "uv.lock is out of date" in run.row("unit-here::part 0")["message"]


@pytest.mark.parametrize(
    "words", [["-s", "l2", "--python", HERE], ["-k", "l2", "--force-python", OTHER]]
)
def test_noxs_options_that_choose_a_python_are_refused(project, words):
    run = project.nox(*words)
    assert run.returncode == 2
    assert f"{words[2]} cannot be used" in run.output
