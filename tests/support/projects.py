"""A user's project in a temporary folder, driven through real nox processes."""

import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import psutil
from support.warm_python import TAG, Fork

# With this line in a test file or a conftest, the controller cannot run the tests itself.
NEEDS_A_WORKER = "import os; os.getenv('NOX_TIERS_PORT')\n"
PATIENCE = 300  # seconds; only a hang comes near it
NOXFILE = "import nox_tiers\n\nnox_tiers.register()\n"
_OUTER = ("NOX", "BUILDKITE", "PYTEST_", "COV", "HF_", "CUDA_", "HIP_", "ROCR_", "OMP_", "MASTER_")
_OUTER += ("ZE_", "ASCEND_RT_", "GITHUB_", "CI", "PET_")


@dataclass
class Finished:
    returncode: int
    stdout: str
    stderr: str
    out: Path | None

    @property
    def output(self):
        return self.stdout + self.stderr

    @cached_property
    def result(self):
        assert self.out is not None
        assert (self.out / "result.json").exists(), self.output
        return json.loads((self.out / "result.json").read_text())

    @property
    def rows(self):
        return self.result["tests"]

    @property
    def outcomes(self):
        """By what follows the file in each id, or by the file for a row of its own."""
        found = {row["id"].split("::", 1)[-1]: row["outcome"] for row in self.rows}
        assert len(found) == len(self.rows), "names repeat; look at .rows instead"
        return found

    def row(self, name):
        [row] = [row for row in self.rows if name in (row["id"], row["id"].split("::", 1)[-1])]
        return row


new_process = partial(subprocess.Popen, start_new_session=True)


class Running:
    def __init__(self, command, project, out, env, start=new_process):
        self.out = out
        self._logs = project.new_logs()
        with (
            Path(os.devnull).open() as stdin,
            self._logs[0].open("wb") as stdout,
            self._logs[1].open("wb") as stderr,
        ):
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            self.process = start(command, cwd=project.root, env=project.env_with(env), **streams)

    @property
    def output(self):
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def wait(self, patience=PATIENCE):
        status = self.process.wait(patience)
        return Finished(status, *(log.read_text(errors="replace") for log in self._logs), self.out)


class Project:
    def __init__(self, folder):
        self.root, self.scratch = folder / "project", folder / "scratch"
        self.scratch.mkdir(parents=True)
        self._tag = uuid.uuid4().hex
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_OUTER)},
            "NOX_TIERS_DEVICES": "cpu",
            "NOX_TIERS_LOCK_DIR": str(self.scratch / "leases"),
            "HF_HOME": str(self.scratch / "hf"),
            "HF_ENDPOINT": "http://127.0.0.1:9",  # no test may reach the real hub
            TAG: self._tag,
        }
        self.write("noxfile.py", NOXFILE)
        self.write("pytest.ini", "[pytest]\npythonpath = .\n")
        self.declare('l2 = Tier("l2")')

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def declare(self, text):
        """The text begins at line 2 of sessions/ci.py."""
        self.write(
            "sessions/ci.py", "from nox_tiers import *\n" + textwrap.dedent(text).lstrip("\n")
        )

    def devices(self, declared):
        self.env["NOX_TIERS_DEVICES"] = declared

    def env_with(self, more):
        """Return the project's variables with these added. A value of None removes one."""
        env = self.env | (more or {})
        return {name: str(value) for name, value in env.items() if value is not None}

    def new_logs(self):
        name = uuid.uuid4().hex[:8]
        return [self.scratch / f"{name}.{stream}" for stream in ("out", "err")]

    def start(self, session="l2", *args, nox_args=(), env=None, cold=False):
        """Start a run of tests, with a new --out. A `cold` run is no fork, but a new Python."""
        out = self.scratch / f"out-{uuid.uuid4().hex[:8]}"
        args = [*nox_args, "-s", session, "--", "--out", out, *args]
        command = [sys.executable, "-m", "nox", *map(str, args)]
        return Running(command, self, out, env, start=new_process if cold else Fork)

    def run(self, session="l2", *args, nox_args=(), env=None):
        """Run tests to their end, with a new --out."""
        return self.start(session, *args, nox_args=nox_args, env=env).wait()

    def nox(self, *args, env=None):
        command = [sys.executable, "-m", "nox", *map(str, args)]
        return Running(command, self, None, env, start=Fork).wait()

    def tool(self, name, *args, env=None):
        return self.nox("-s", name, "--", *args, env=env)

    def python(self, *args, env=None):
        return Running([sys.executable, *map(str, args)], self, None, env).wait()

    def git(self, *args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, "-c", "commit.gpgsign=false", *map(str, args)]
        return subprocess.run(
            command, cwd=self.root, check=True, capture_output=True, text=True
        ).stdout

    def processes(self):
        """Every live process that descends from one that this project started."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(TAG) == self._tag:
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
