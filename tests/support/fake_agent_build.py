"""A stand-in for Buildkite's server. It runs each job in a fresh checkout.

A job is a shell of its own. But to save time, plain calls of `pipeline` and `report` run in the
test's process, and other plain calls of nox in a fork, unless the build is given `real_tools=True`.
"""

import html
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from support.fake_agent_tools import call_as_step
from support.projects import PATIENCE, new_process, wait_until
from support.warm_python import Fork

AGENT_STATE = ("uploads", "artifacts", "annotations", "meta-data", "steps", "retried", "outages")
_FOR_THE_AGENT = ("BUILDKITE_JOB_ID", "BUILDKITE_AGENT_ACCESS_TOKEN")
_ONLY_NOX = r"nox [^|&;<>\n]*"
# A verdict asks twice about each step, so where that succeeds, the shell answers without Python.
_QUICK_ANSWER = """\
if [ "$1 $2 $4" = "step get --step" ] && [ ! -e "$FAKE_BUILD/outages/step get" ] &&
   [ -n "$BUILDKITE_AGENT_ACCESS_TOKEN" ] && [ -n "$BUILDKITE_JOB_ID" ]; then
    cat "$FAKE_BUILD/steps/$5/$3" 2>/dev/null && exit
fi
"""


def _words_of(line, env):
    """Return the words that the shell makes of a command."""
    script = f"printf '%s\\0' {line}"
    return subprocess.check_output(["/bin/bash", "-c", script], env=env, text=True).split("\0")[:-1]


@dataclass
class Job:
    key: str
    shard: int
    attempt: int
    status: int
    log: str


class Build:
    def __init__(self, project, machines=None, checkout=None, *, real_tools=False, **variables):
        """`machines` gives each attempt's devices, by queue; the last one stands for the rest."""
        self._project, self._machines = project, machines or {}
        self._source, self._real_tools = checkout or project.root, real_tools
        self._variables = {f"BUILDKITE_{name}": value for name, value in variables.items()}
        self.state = project.scratch / f"build-{uuid.uuid4().hex[:8]}"
        self._variables["BUILDKITE_BUILD_ID"] = self.state.name
        for name in (*AGENT_STATE, "agent", "bin"):
            (self.state / name).mkdir(parents=True)
        agent = Path(__file__).with_name("fake_agent.py")
        self._command("agent/buildkite-agent", sys.executable, "-S", agent, first=_QUICK_ANSWER)
        self._command("bin/nox", sys.executable, "-m", "nox")
        self.steps, self.jobs, self.passed = [], [], {}
        self._never_ran = []  # These steps had a dependency that failed.
        self._uploaded = {}  # This has the keys of the steps that each step has uploaded.
        self.losses = {}  # This says how often a job's agent is lost, by key and shard.
        self.cancels = {}  # A job is cancelled once its function here accepts its log so far.

    def _command(self, name, *words, first=""):
        script = f'#!/bin/sh\n{first}exec {shlex.join(map(str, words))} "$@"\n'
        (self.state / name).write_text(script)
        (self.state / name).chmod(0o755)

    def start(self, command, **more):
        self._add([{"key": "upload", "command": command, **more}], at=0)
        return self.play()

    def rebuild(self, command):
        """Start a rebuild. Its source is the web page, whatever started the original."""
        variables = {name.removeprefix("BUILDKITE_"): v for name, v in self._variables.items()}
        variables |= {"SOURCE": "ui", "REBUILT_FROM_BUILD_ID": self.state.name}
        return type(self)(self._project, self._machines, self._source, **variables).start(command)

    def outage(self, command, *, is_over=False):
        """Make one command of the agent fail, or work again."""
        file = self.state / "outages" / command
        file.unlink() if is_over else file.touch()

    def unblock(self, key):
        self.passed[key] = True
        return self.play()

    def retry(self, key, shard=0):
        """Retry one job, as a person would, and play the steps that it releases."""
        [step] = [step for step in self.steps if step["key"] == key]
        self._run(step, shard, len(self.statuses(key, shard)))
        self._finish(step)
        for waiting in self._never_ran:
            del self.passed[waiting]
        self._never_ran.clear()
        return self.play()

    def play(self):
        while step := next(filter(self._is_ready, self.steps), None):
            broken = [
                key for key, may_fail in self._needs(step) if not self.passed[key] and not may_fail
            ]
            if step.get("skip") or step.get("if") == "false":
                self.passed[step["key"]] = True
                self._set_state(step, "ignored")
            elif broken:
                self.passed[step["key"]] = False
                self._never_ran.append(step["key"])
            elif "wait" in step:
                self.passed[step["key"]] = True
            else:
                for shard in range(step.get("parallelism", 1)):
                    self._with_retries(step, shard)
                self._finish(step)
        return self

    @property
    def is_green(self):
        """Whether the build looks green, as it does at a block unless the block says otherwise."""
        waiting = [step for step in self.steps if step["key"] not in self.passed]
        is_pending = any(step.get("blocked_state") == "running" for step in waiting)
        return all(self.passed.values()) and not is_pending

    @property
    def first_line(self):
        return html.unescape(re.sub("<[^>]*>", "", self.annotation[1].partition("\n")[0]))

    @property
    def ran(self):
        return list(dict.fromkeys(job.key for job in self.jobs))

    def _add(self, steps, at):
        for step in steps:
            step.setdefault("key", uuid.uuid4().hex)
            self._set_state(step, "waiting_for_dependencies")
        self.steps[at:at] = steps

    def _set_state(self, step, state, outcome="neutral"):
        folder = self.state / "steps" / step["key"]
        folder.mkdir(exist_ok=True)
        (folder / "state").write_text(state)
        (folder / "outcome").write_text(outcome)

    def _finish(self, step):
        shards = range(step.get("parallelism", 1))
        has_failed = any(self.statuses(step["key"], shard)[-1] for shard in shards)
        failure = "soft_failed" if step.get("soft_fail") else "hard_failed"
        self._set_state(step, "finished", failure if has_failed else "passed")
        self.passed[step["key"]] = not has_failed or bool(step.get("soft_fail"))

    def statuses(self, key, shard=0):
        return [job.status for job in self.jobs if (job.key, job.shard) == (key, shard)]

    def log(self, key):
        return [job.log for job in self.jobs if job.key == key][-1]

    def result(self, key):
        [file] = (self.state / "artifacts" / f"{key}-0").rglob("result.json")
        return json.loads(file.read_text())

    @property
    def annotation(self):
        [file] = (self.state / "annotations").iterdir()
        return json.loads(file.read_text())

    @property
    def logs(self):
        return "\n".join(f"== {job.key} {job.shard}: {job.status}\n{job.log}" for job in self.jobs)

    def _needs(self, step):
        """Return the key of each step that this one waits for, and whether that may fail."""
        may_fail = step.get("allow_dependency_failure") or step.get("continue_on_failure")
        earlier = self.steps[: self.steps.index(step)]
        if "wait" in step:
            return [(each["key"], may_fail) for each in earlier]
        if "depends_on" not in step:
            return [(each["key"], may_fail) for each in earlier if each.keys() & {"block", "wait"}]
        entries = step["depends_on"] or []
        needs = []
        for entry in [entries] if isinstance(entries, str) else entries:
            entry = {"step": entry} if isinstance(entry, str) else entry
            assert entry["step"] in {other["key"] for other in self.steps}, "a missing dependency"
            # Waiting for a step also means waiting for the steps that it has uploaded.
            keys = [entry["step"], *self._uploaded.get(entry["step"], ())]
            needs += [(key, may_fail or entry.get("allow_failure")) for key in keys]
        return needs

    def _is_ready(self, step):
        waiting = "block" not in step and step["key"] not in self.passed
        return waiting and all(key in self.passed for key, _ in self._needs(step))

    def _with_retries(self, step, shard):
        rules = [dict(rule) for rule in step.get("retry", {}).get("automatic", ())]
        while status := self._run(step, shard, len(self.statuses(step["key"], shard))):
            ending = {"exit_status": status, "signal_reason": "none"}
            matching = (r for r in rules if all(r.get(k, v) == v for k, v in ending.items()))
            if not (rule := next(matching, None)) or not rule["limit"]:
                break
            rule["limit"] -= 1
        return status

    def _run(self, step, shard, attempt):
        key = step["key"]
        artifacts = self.state / "artifacts" / f"{key}-{shard}"
        if artifacts.exists():
            artifacts.rename(self.state / "retried" / f"{key}-{shard}-{attempt}")
        if attempt < self.losses.get((key, shard), 0):
            self.jobs.append(Job(key, shard, attempt, -1, "The agent was lost"))
            return -1
        checkout = self.state / f"checkout-{len(self.jobs)}"
        shutil.copytree(self._source, checkout)
        self._set_state(step, "running")
        status, log = self._execute(step, self._variables_of(step, shard, attempt), checkout)
        self.jobs.append(Job(key, shard, attempt, status, log))
        for pattern in step.get("artifact_paths", ()):
            for file in filter(Path.is_file, checkout.glob(pattern)):
                (artifacts / file.relative_to(checkout)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, artifacts / file.relative_to(checkout))
        for file in sorted((self.state / "uploads").iterdir()):
            uploaded = json.loads(file.read_text())
            self._add(uploaded, at=self.steps.index(step) + 1)
            self._uploaded.setdefault(key, []).extend(new["key"] for new in uploaded)
            file.unlink()
        return status

    def _execute(self, step, variables, checkout):
        """Run a job, and return its exit status and its log."""
        command, env = self._launch(step, variables, checkout)
        may_be_called = not (self._real_tools or "plugins" in step)
        if may_be_called and (done := call_as_step(command[-1], checkout, env)):
            return done.returncode, done.output
        start = new_process
        if may_be_called and re.fullmatch(_ONLY_NOX, command[-1]):
            start, command = Fork, [sys.executable, "-m", *_words_of(command[-1], env)]
        log = checkout.with_suffix(".log")
        with Path(os.devnull).open() as nothing, log.open("wb") as output:
            job = start(command, cwd=checkout, env=env, stdin=nothing, stdout=output, stderr=output)
        if wants_cancel := self.cancels.get(step["key"]):
            wait_until(lambda: wants_cancel(log.read_text()) or job.poll() is not None)
            os.killpg(job.pid, signal.SIGTERM)
        return job.wait(PATIENCE), log.read_text()

    def _variables_of(self, step, shard, attempt):
        job = {"CI": "true", "BUILDKITE": "true"} | self._variables | step.get("env", {})
        job |= dict.fromkeys(_FOR_THE_AGENT, uuid.uuid4().hex)
        job["BUILDKITE_RETRY_COUNT"] = str(attempt)
        job["BUILDKITE_AGENT_META_DATA_QUEUE"] = step.get("agents", {}).get("queue", "default")
        if "parallelism" in step:
            job["BUILDKITE_PARALLEL_JOB"] = str(shard)
            job["BUILDKITE_PARALLEL_JOB_COUNT"] = str(step["parallelism"])
        return job

    def _launch(self, step, job, checkout):
        """Return the job's command line and variables. Only `ContainerBuild` runs plugins."""
        assert "plugins" not in step
        command = step.get("command") or "\n".join(step["commands"])
        return ["/bin/bash", "-e", "-c", command], self._on_the_host(job) | job

    def _on_the_host(self, job):
        machines = self._machines.get(job["BUILDKITE_AGENT_META_DATA_QUEUE"], ["cpu"])
        return self._project.env | {
            "FAKE_BUILD": str(self.state),
            "PATH": os.pathsep.join(
                [str(self.state / "bin"), str(self.state / "agent"), os.defpath]
            ),
            "NOX_TIERS_DEVICES": machines[
                min(int(job["BUILDKITE_RETRY_COUNT"]), len(machines) - 1)
            ],
        }
