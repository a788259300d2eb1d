"""The tiers, hardware groups and suites come from sessions/. The sessions here check nox-tiers."""

import sys
from importlib import metadata
from pathlib import Path

import nox

import nox_tiers

nox_tiers.register()

BENCHMARKS = (
    "race",
    "unedited",
    "on_gpu",
    "policy",
    "costs",
    "history",
    "chaos",
    "orders",
    "imports",
    "compare",
    "generated",
    "histories",
    "selection",
    "selection_scale",
    "growth",
    "ranks",
    "cluster",
)
# Between them, these meet most of what we use of pytest, xdist, nox and the rest.
BROAD_TESTS = ["tests/integration/results/test_released.py", "tests/integration/run/test_reruns.py"]


@nox.session(venv_backend="none")
def test(session):
    """Test nox-tiers itself; arguments go to pytest"""
    session.run(
        sys.executable,
        "-m",
        "pytest",
        *(session.posargs or ["-n", "6", "--dist", "worksteal", "-q", "--durations=40"]),
        # The tests start hundreds of Python processes, which should not each compile everything.
        env={"PYTHONDONTWRITEBYTECODE": ""},
    )


@nox.session(venv_backend="none")
def lint(session):
    """Check style, types and the import rules"""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    session.run(sys.executable, "-m", "mypy", "--strict", "src")
    session.run(str(Path(sys.executable).with_name("lint-imports")))


@nox.session(default=False)
def oldest(session):
    """Test on the oldest libraries that pyproject.toml allows"""
    floors = [line for line in metadata.requires("nox-tiers") if "extra ==" not in line]
    pins = [line.replace(">=", "==") for line in floors]
    session.install(
        "-e", ".", *pins, "pytest-cov", "pytest-timeout", "hypothesis", "check-jsonschema"
    )
    session.run("pytest", "-n", "4", "-q", *(session.posargs or BROAD_TESTS))


@nox.session(venv_backend="none", default=False)
def bench(session):
    """Run a benchmark, such as race; see docs/benchmarks.md"""
    if not session.posargs or session.posargs[0] not in BENCHMARKS:
        session.error(f"name one, as in `nox -s bench -- costs --help`: {', '.join(BENCHMARKS)}")
    name, *arguments = session.posargs
    session.run(sys.executable, f"benchmarks/{name}.py", *arguments)
