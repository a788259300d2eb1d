"""Running one project under plain pytest and under nox-tiers, and holding the two together."""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

NOXFILE = "import nox_tiers\n\nnox_tiers.register()\n"

RECORDER = """
import json, os
rows, files = [], set()

def pytest_configure(config):
    global root
    root = config.rootpath

def row(nodeid, outcome):
    file, separator, names = nodeid.partition("::")
    file = os.path.relpath(root / file, os.environ["ORACLE_ROOT"])
    rows.append([file + separator + names, outcome])

def pytest_collectreport(report):
    if not report.passed and report.nodeid not in files:  # doctest collects a file again
        files.add(report.nodeid)
        row(report.nodeid, "error" if report.failed else "skipped")

def pytest_runtest_logstart(nodeid):
    row(nodeid, None)

def pytest_runtest_logreport(report):
    outcome = rows[-1][1]
    if report.failed and outcome != "failed":
        outcome = "error" if report.when in ("setup", "teardown") else "failed"
    elif outcome or hasattr(report, "context"):  # a subtest counts only if it fails
        pass
    elif report.skipped:
        outcome = "xfailed" if hasattr(report, "wasxfail") else "skipped"
    elif report.when == "call":
        outcome = "passed"
    rows[-1][1] = outcome

def pytest_unconfigure():
    with open(os.environ["ORACLE_FILE"], "w") as file:
        json.dump(rows, file)
"""


class Ran(NamedTuple):
    rows: Counter  # of (id, outcome): some collectors give two tests one id
    status: int
    output: str

    def counts(self):
        outcomes = Counter(outcome for _, outcome in self.rows.elements())
        return ", ".join(f"{count:,} {name}" for name, count in outcomes.most_common())


def call(command, cwd, env):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def plain_pytest(python, root, args, env, cwd="."):
    """It goes on after an import error, as nox-tiers does."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "oracle_recorder.py").write_text(RECORDER)
        file = Path(scratch, "rows.json")
        path = os.pathsep.join(filter(None, [scratch, env.get("PYTHONPATH")]))
        env = env | {"PYTHONPATH": path, "ORACLE_ROOT": str(root), "ORACLE_FILE": str(file)}
        pytest = [
            python,
            "-m",
            "pytest",
            "-p",
            "oracle_recorder",
            "--continue-on-collection-errors",
        ]
        done = call([*pytest, *args], root / cwd, env)
        rows = json.loads(file.read_text()) if file.exists() else []
    return Ran(Counter(map(tuple, rows)), done.returncode, done.stdout)


def nox_tiers(python, root, args, env, shards=1):
    """Several shards are judged as one, by `report`."""
    nox = [python, "-m", "nox", "--no-venv", "-s"]
    with tempfile.TemporaryDirectory() as scratch:
        env = env | {"NOX_TIERS_LOCK_DIR": f"{scratch}/locks"}
        out, runs = Path(scratch, "out"), []
        for shard in range(shards):
            own = ["--out", out / str(shard), f"--shard-id={shard}", f"--num-shards={shards}"]
            runs.append(call([*nox, "l2", "--", *own, *args], root, env))
        result = out / "0" / "result.json"
        if shards > 1:
            result = Path(scratch, "merged", "result.json")
            runs.append(call([*nox, "report", "--", out, "--out", result.parent], root, env))
        rows = json.loads(result.read_text())["tests"] if result.exists() else []
    found = Counter((re.sub(r"#\d+$", "", row["id"]), row["outcome"]) for row in rows)
    return Ran(found, runs[-1].returncode, "\n".join(run.stdout for run in runs))


def differences(theirs, ours, *, stopped_early=False):
    """Where pytest `stopped_early`, which tests ran depends on their order."""
    # A run in which everything is skipped is red on purpose.
    green = not theirs.status and any(each in ("passed", "xfailed") for _, each in theirs.rows)
    found = []
    if green != (ours.status == 0):
        colours = ["red", "green"]
        found.append(f"the verdict: pytest {colours[green]}, nox-tiers {colours[not green]}")
    by_test = {}
    for side, rows in enumerate((theirs.rows - ours.rows, ours.rows - theirs.rows)):
        for test, outcome in rows.elements():
            by_test.setdefault(test, ([], []))[side].append(outcome)
    for test, (one, other) in sorted(by_test.items()):
        if not stopped_early or (one and set(other) - {"not_run"}):
            found.append(f"{test}: pytest {one or 'has none'}, nox-tiers {other or 'has none'}")
    return found
