#!/usr/bin/env python3
"""Run other people's suites under plain pytest and under `nox -s l2`: ids and outcomes must agree.

Each suite is fetched as a source release, and installed with this checkout into a scratch
environment. A second pass adds five popular plugins.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
PLUGINS = ["pytest-cov", "pytest-asyncio", "pytest-timeout", "pytest-randomly", "pytest-forked"]


class Suite(NamedTuple):
    release: str
    style: str
    args: list[str]
    needs: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()


SUITES = [
    Suite("cachetools==5.5.2", "unittest", ["tests"]),
    Suite("aiofiles==24.1.0", "asyncio", ["tests"], ("pytest-asyncio",)),
    Suite("priority==2.0.0", "hypothesis", ["test"], ("hypothesis",)),
    Suite("toolz==1.0.0", "doctests", ["toolz", "--doctest-modules"]),
    Suite(
        "einops==0.8.1",
        "PyTorch",
        ["einops/tests", "-k", "not compile and not notebook"],
        ("torch==2.13.0", "numpy"),
        (("EINOPS_TEST_BACKENDS", "numpy,torch"),),
    ),
]

RECORDER = """
import json
outcomes = {}

def pytest_collectreport(report):
    if not report.passed:
        outcomes[report.nodeid] = "error" if report.failed else "skipped"

def pytest_runtest_logreport(report):
    if report.failed and outcomes.get(report.nodeid) != "failed":
        outcomes[report.nodeid] = "error" if report.when in ("setup", "teardown") else "failed"
    elif report.skipped:
        outcomes.setdefault(report.nodeid, "xfailed" if hasattr(report, "wasxfail") else "skipped")
    elif report.when == "call":
        outcomes.setdefault(report.nodeid, "passed")

def pytest_sessionfinish():
    with open("plain.json", "w") as file:
        json.dump(outcomes, file)
"""


def pip(python, *arguments):
    done = subprocess.run([python, "-m", "pip", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def fetch(python, suite, folder):
    name = suite.release.partition("=")[0]
    pip(python, "download", "--no-deps", f"--no-binary={name}", "--dest", folder, suite.release)
    with tarfile.open(next(folder.glob(f"{name}-*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    root = next(path for path in folder.glob(f"{name}-*") if path.is_dir())
    pip(python, "install", "--editable", root, *suite.needs)
    (root / "recorder.py").write_text(RECORDER)
    (root / "noxfile.py").write_text("import nox_tiers\n\nnox_tiers.register()\n")
    (root / "sessions").mkdir()
    tier = f'from nox_tiers import Tier\nl2 = Tier("l2", args={suite.args!r})\n'
    (root / "sessions" / "tiers.py").write_text(tier)
    return root


def compare(python, suite, root, more):
    env = os.environ | dict(suite.env) | {"NOX_TIERS_LOCK_DIR": str(root / "locks")}
    (root / "plain.json").unlink(missing_ok=True)
    plain = ["pytest", "-p", "recorder", "-p", "no:nox_tiers", "--continue-on-collection-errors"]
    for command in ([*plain, *suite.args], ["nox", "-s", "l2", "--", "--out", "out"]):
        subprocess.run([python, "-m", *command, *more], cwd=root, env=env, capture_output=True)
    theirs = json.loads((root / "plain.json").read_text())
    rows = json.loads((root / "out" / "result.json").read_text())["tests"]
    ours = {row["id"]: row["outcome"] for row in rows}
    different = sorted(test for test in theirs | ours if theirs.get(test) != ours.get(test))
    counts = ", ".join(f"{count} {name}" for name, count in Counter(theirs.values()).items())
    print(f"  {suite.release:20}{suite.style:12}{len(different)} differ; {counts}", flush=True)
    for test in different[:10]:
        print(f"    {test}: pytest {theirs.get(test)}, nox-tiers {ours.get(test)}")
    return len(different)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        subprocess.run([sys.executable, "-m", "virtualenv", "--quiet", folder / "venv"], check=True)
        python = folder / "venv" / "bin" / "python"
        pip(python, "install", "--editable", CHECKOUT)
        roots = [fetch(python, suite, folder) for suite in SUITES]
        differences = 0
        for title, more in (("as released", []), ("with plugins", ["--cov=.", "--timeout=300"])):
            print(title)
            if more:
                pip(python, "install", *PLUGINS)
            for suite, root in zip(SUITES, roots, strict=True):
                differences += compare(python, suite, root, more)
        print("with --forked")
        pip(python, "install", "pytest<9.2")  # on 9.2, forked tests fail in plain pytest too
        differences += compare(python, SUITES[0], roots[0], ["--forked"])
    sys.exit(int(bool(differences)))


if __name__ == "__main__":
    main()
