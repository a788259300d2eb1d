"""Measure --on against a real Slurm with sshd on this machine. It needs root.

    python benchmarks/cluster.py overhead | tier | many | faults --rounds 100

overhead: a run with nothing to send, against the same run under `srun`.
tier:     sleeping tests on two hosts, against the bound.
many:     200 jobs, and how often Slurm is asked about them.
faults:   seeded rounds in which nodes, jobs, the connection and nox itself are lost.
"""

import argparse
import json
import random
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.clusters import NOX, SlurmCluster
from support.projects import Project, Running, wait_until

GROUP = """
l2 = Tier("l2")
h100 = Hardware("h100", accelerator="H100", cluster="lab", slurm="--gres=gpu:h100:4 -c 8")
"""
MISHAPS = (
    "switch_off",
    "cut_off",
    "cancel",
    "preempt",
    "time_limit",
    "disconnect",
    "kill",
    "interrupt",
)


@contextmanager
def new_project(cluster, declarations):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        closing(Project(Path(folder))) as project,
    ):
        cluster.adopt(project, declarations)
        yield project


def timed(start):
    began = time.monotonic()
    run = start().wait(3600)
    assert run.returncode == 0, run.output
    return time.monotonic() - began, run


def overhead(cluster, _options):
    with new_project(cluster, GROUP) as project:
        project.write("tests/test_a.py", "def test_a(): pass")
        srun = f"cd {shlex.quote(str(project.root))} && srun --gres=gpu:h100:4 -c 8 env {NOX} -s l2"
        ssh = [str(cluster.folder / "bin" / "ssh"), "login", srun]
        starts = {
            "--on": lambda: project.start("l2", "--on", "lab", cold=True),
            "srun": lambda: Running(ssh, project, None, {}),
        }
        timed(starts["--on"])
        for name, start in starts.items():
            times = sorted(round(timed(start)[0], 2) for _ in range(7))
            print(f"{name}: median {statistics.median(times)} s of {times}")


def tier(cluster, _options):
    chance, work = random.Random(0), 0.0
    with new_project(cluster, GROUP + 'all = Suite("all", shards=2)') as project:
        for file in range(24):
            times = [round(chance.uniform(1, 7), 2) for _ in range(5)]
            work += sum(times)
            tests = f"@pytest.mark.parametrize('t', {times})\ndef test_sleeps(t): time.sleep(t)"
            project.write(f"tests/test_{file}.py", f"import time, pytest\n{tests}")
        for name in ("first run", "with timings", "with timings"):
            seconds, run = timed(lambda: project.start("l2", "--on", "lab", cold=True))
            on_the_clock = run.result["tiers"][0]["seconds"]
            bound = work / 8
            print(
                f"{name}: {seconds / bound:.2f} times the bound of {bound:.0f} s from end to end, "
                f"{on_the_clock / bound:.2f} by the tier's clock"
            )


def many(cluster, _options):
    group = GROUP.replace("h100:4 -c 8", "h100:1 -c 1")
    with new_project(cluster, group + 'all = Suite("all", shards=200)') as project:
        for file in range(200):
            project.write(f"tests/test_{file}.py", "def test_a(): pass")
        cluster.run("scontrol", "setdebugflags", "+Protocol")
        seconds, run = timed(lambda: project.start("l2", "--on", "lab", cold=True))
        print(f"{len(run.rows)} tests in {len(run.result['runs'])} jobs took {seconds:.0f} s")
    log = (cluster.folder / "log" / "slurmctld.log").read_text()
    asked = re.findall(r"T(\d+):(\d+):([\d.]+)\].*REQUEST_JOB_INFO", log)
    moments = sorted({3600 * int(h) + 60 * int(m) + float(s) for h, m, s in asked})
    gaps = [later - earlier for earlier, later in pairwise(moments) if later - earlier > 0.01]
    print(f"Slurm's log has {len(gaps) + 1} requests for jobs, at least {min(gaps):.2f} s apart")


class Round:
    """One run with up to two mishaps, which is resumed if it was cut short."""

    def __init__(self, cluster, project, seed):
        self.cluster, self.project, self.chance = cluster, project, random.Random(seed)
        self.ids, self.done, self._off = [], Counter(), set()
        self._witness = project.scratch / "witness"
        self._witness.touch()
        flawed = self.chance.randrange(12)
        flaw = self.chance.choice([None, None, "always", "once"])
        for file in range(4):
            lines = ["import os, time"]
            for case in range(3):
                name = f"tests/test_{file}.py::test_{case}"
                fails = {"always": "True", "once": f"{name + ' failed'!r} not in open(W).read()"}
                condition = fails.get(flaw if len(self.ids) == flawed else None, "False")
                self.ids.append(name)
                lines += [
                    f"def test_{case}():",
                    f"    W = {str(self._witness)!r}",
                    f"    time.sleep({self.chance.uniform(0.2, 1.2):.2f})",
                    f"    outcome = 'failed' if {condition} else 'passed'",
                    f"    print({name!r}, outcome, file=open(W, 'a'), flush=True)",
                    "    assert outcome == 'passed'",
                ]
            project.write(f"tests/test_{file}.py", "\n".join(lines))
        self.always_fails = self.ids[flawed] if flaw == "always" else None

    def play(self):
        """Return what went wrong."""
        running = self.project.start("l2", "--on", "lab", cold=True)
        for _ in range(self.chance.choice([1, 1, 2])):
            wait_until(lambda: self.cluster.jobs("RUNNING") or running.process.poll() is not None)
            time.sleep(self.chance.uniform(0, 3))
            if running.process.poll() is None and (jobs := self.cluster.jobs("RUNNING")):
                job, node, _ = self.chance.choice(sorted(jobs))
                with suppress(psutil.Error):
                    # One node must stay, or the jobs would be pending until someone mended one.
                    mishap = self.chance.choice(MISHAPS[2:] if self._off else MISHAPS)
                    self._strike(mishap, running, job, node)
                    self.done[mishap] += 1
        run = running.wait()
        faults = self._judge(run, is_resumed=False)
        if run.returncode and (run.out / "logs" / "cluster.json").exists():
            resumed = self.project.run("l2", "--on", "lab", "--resume", run.out)
            faults += self._judge(resumed, is_resumed=True)
            if resumed.returncode and all(row["outcome"] != "failed" for row in resumed.rows):
                faults.append(f"the resumed run is red:\n{resumed.output}")
        return faults

    def _strike(self, mishap, running, job, node):
        cluster = self.cluster
        if mishap in ("switch_off", "cut_off"):
            self._off.add(node)
            if mishap == "cut_off":  # It goes on running, and writing to the shared folder.
                cluster.run("ip", "link", "set", node, "down")
            else:
                cluster.switch_off(node)
            cluster.mark_down(node)
        elif mishap == "cancel":
            cluster.run("scancel", job)
        elif mishap == "preempt":
            urgent = ["-p", "urgent", "-w", node, "--exclusive", "--output=/dev/null"]
            cluster.run("sbatch", *urgent, "--wrap", "true")
        elif mishap == "time_limit":
            # Slurm looks at time limits only twice a minute, so keep the job from ending first.
            cluster.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
            cluster.run("scancel", "--full", "--signal=STOP", job)
        elif mishap == "disconnect":
            for ssh in psutil.Process(running.process.pid).children():
                ssh.kill()
        elif mishap in ("kill", "interrupt"):
            running.process.send_signal(signal.SIGKILL if mishap == "kill" else signal.SIGINT)

    def _judge(self, run, *, is_resumed):
        faults, deadline = [], time.monotonic() + 60
        self._restore_nodes()
        while jobs := self.cluster.jobs():
            if time.monotonic() > deadline:
                faults.append(f"jobs are left: {jobs}")
                break
            time.sleep(0.2)
        if "Traceback" in run.output:
            faults.append(f"a traceback:\n{run.output}")
        if not (run.out / "result.json").exists():
            is_green = self.project.tool("report", run.out).returncode == 0
            return faults + ["a killed run is green"] * is_green
        witnessed = self._witness.read_text()
        rows = Counter(row["id"] for row in run.rows if row["id"] in self.ids)
        stand_ins = [row for row in run.rows if row["id"] not in self.ids]
        # A shard that never collected has one row in place of its tests'.
        if max(rows.values(), default=1) > 1 or (len(rows) < len(self.ids) and not stand_ins):
            faults.append(f"not one outcome for each test: {rows}")
        if run.returncode == 0 and (self.always_fails or stand_ins):
            faults.append("a false green")
        for row in run.rows:
            if row["outcome"] in ("passed", "flaky") and f"{row['id']} passed" not in witnessed:
                faults.append(f"{row['id']} never passed")
            if (
                row["outcome"] in ("failed", "crashed", "error")
                and f"{row['id']} failed" not in witnessed
            ):
                faults.append(f"{row['id']} never failed: {row['message']}")
        for journal in run.out.glob("logs/*.jsonl"):
            events = map(json.loads, journal.read_text().splitlines())
            for failed in (
                e["Row"]["id"] for e in events if e.get("Row", {}).get("outcome") == "failed"
            ):
                if run.row(failed)["outcome"] not in ("failed", *["flaky"] * is_resumed):
                    faults.append(f"the failure of {failed} was dropped")
        return faults

    def _restore_nodes(self):
        while self._off:
            node = self._off.pop()
            if (self.cluster.folder / "pid" / node).exists():
                self.cluster.switch_off(node)
            self.cluster.switch_on(node)
            self.cluster.run("scontrol", "update", f"NodeName={node}", "State=RESUME")


def faults(cluster, options):
    done, endings, faulty = Counter(), Counter(), 0
    for seed in range(options.seed, options.seed + options.rounds):
        with new_project(cluster, GROUP + 'all = Suite("all", shards=2, parallel=1)') as project:
            played = Round(cluster, project, seed)
            try:
                found = played.play()
            except subprocess.TimeoutExpired:
                found = ["it hung"]
        done += played.done
        faulty += bool(found)
        endings.update(
            dict(
                line.split()
                for line in cluster.run("squeue", "-h", "-t", "all", "-o", "%i %T").splitlines()
            ).items()
        )
        print(f"seed {seed}: {dict(played.done)} {'; '.join(found)}", flush=True)
    print(f"{faulty} of {options.rounds} rounds had a fault; mishaps: {dict(done)}")
    print(f"Slurm's states of the jobs: {dict(Counter(state for _, state in endings))}")
    return int(faulty > 0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    benchmarks = {function.__name__: function for function in (overhead, tier, many, faults)}
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with closing(SlurmCluster()) as cluster:
        return benchmarks[options.name](cluster, options)


if __name__ == "__main__":
    sys.exit(main())
