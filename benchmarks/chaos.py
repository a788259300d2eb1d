"""Kill and suspend processes, fill disks and delete locks while runs share two devices.

    python benchmarks/chaos.py --rounds 500 --seed 0 --jobs 2

Round N uses the seed `--seed` + N, which fixes its tests, victims and delays, though not the
machine's timing. Every second round has two runs; the others have one.
The folder of a round with a fault is kept. The full disk is a small tmpfs, and so needs root.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from chaos_judge import DEVICE_GIB, Seen, faults_of_round

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.mock_hub import MockHub  # noqa: E402
from support.projects import PATIENCE, Project  # noqa: E402

RUNS = ("a", "b")
TEST_TIMEOUT = 5  # seconds; only a suspended nox waits as long
MODEL = "org/tiny"
# For each kind of process: the chance that it is a victim, and its longest life if it is.
ODDS = {"worker": (0.35, 0.25), "controller": (0.2, 1.2), "downloader": (0.5, 0.8)}


class Run:
    def __init__(self, name, project, seed, files):
        self.name, self.tests, self.kills = name, [], Counter()
        self._seed, self._seen, self._met = seed, set(), Counter()
        self._due = []  # each a time, and what to do then
        self.mishaps = Counter()
        self._disk = None
        chance = random.Random(f"{seed} {name}")
        self.has_failure = chance.random() < 0.15
        self.reruns = chance.choice([0, 1, 2])
        self._write_tests(project, chance, files)
        # These follow the start of some test.
        self._plots = {
            chance.randrange(1, 3 * files): plot
            for odds, plot in ((0.1, self._suspend_nox), (0.15, self._fill), (0.15, self._delete))
            if chance.random() < odds
        }
        self._leases = project.scratch / "leases"

    def _write_tests(self, project, chance, files):
        demands = [(1, 30), (1, 45), (2, 30), (1, None), (2, None)]
        failing = (chance.randrange(2), chance.randrange(3)) if self.has_failure else None
        for file, (devices, gib) in enumerate(chance.sample(demands, files)):
            path = f"tests/{self.name}/test_{self.name}{file}.py"
            memory = f', memory="{gib}GiB"' if gib else ""
            lines = ["import pytest", f"pytestmark = pytest.mark.devices({devices}{memory})"]
            needs_model = file == 1 and chance.random() < 0.35
            for number in range(3):
                settings = {
                    "devices": devices,
                    "gib": gib or DEVICE_GIB,
                    "seconds": round(chance.uniform(0.01, 0.08), 3),
                    "leaks": chance.random() < 0.08,
                    "fails": (file, number) == failing,
                }
                lines += [f"@pytest.mark.model({MODEL!r})"] if needs_model else []
                lines += [f"def test_{number}(work): work(**{settings})"]
                self.tests.append(f"{path}::test_{number}")
            project.write(path, "\n".join(lines))

    def start(self, project, cleanup):
        self.out = project.scratch / f"disk-{self.name}" / "out"
        self.out.parent.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", self.out.parent]
        if self._fill in self._plots.values() and not os.geteuid() and not subprocess.call(mount):
            self._disk = self.out.parent
            cleanup.callback(subprocess.call, ["umount", "--lazy", self._disk])
        arguments = ["--out", self.out, f"--reruns={self.reruns}"]
        # Only a cold nox is the ancestor of its workers, and no other process may be killed.
        self._running = project.start(
            self.name, *arguments, env={"CHAOS_RUN": self.name}, cold=True
        )
        self._nox = psutil.Process(self._running.process.pid)

    def seen(self):
        files = (self.out / name for name in ("result.json", "junit.xml"))
        texts = [file.read_text() if file.exists() else None for file in files]
        full = bool(self.mishaps["disks filled"])
        return Seen(
            self.name, self.tests, self.status, self._running.output, *texts, self.kills, full
        )

    @property
    def status(self):
        return self._running.process.poll()

    def disturb(self, events, *, seek_downloaders):
        for event in (event for event in events if event["run"] == self.name):
            if event["kind"] == "began":
                self._met["test"] += 1
                self._plots.get(self._met["test"], list)()
            elif event["kind"] in ODDS:
                with suppress(psutil.Error):
                    process = psutil.Process(event["pid"])
                    if process.create_time() == event["born"]:
                        self._meet(event["kind"], process)
        with suppress(psutil.Error):
            for process in self._nox.children(recursive=True) if seek_downloaders else ():
                if "nox_tiers.models.downloader" in process.cmdline():
                    self._meet("downloader", process)
        for due in [due for due in self._due if due[0] <= time.monotonic()]:
            self._due.remove(due)
            with suppress(psutil.Error):
                due[1]()

    def _later(self, seconds, action):
        self._due.append((time.monotonic() + seconds, action))

    def _suspend(self, process, seconds, what="processes suspended"):
        with suppress(psutil.Error):
            process.suspend()
            self.mishaps[what] += 1
            self._later(seconds, process.resume)

    def _suspend_nox(self):
        self._suspend(self._nox, TEST_TIMEOUT + 0.5, "noxes suspended")

    def _fill(self):
        if self._disk:
            self.mishaps["disks filled"] += 1
            with suppress(OSError):
                (self._disk / "ballast").write_bytes(bytes(4 << 20))

    def _delete(self):
        self.mishaps["lock folders deleted"] += 1
        shutil.rmtree(self._leases, ignore_errors=True)

    def _meet(self, kind, process):
        if process in self._seen:
            return
        self._seen.add(process)
        self._met[kind] += 1
        chance = random.Random(f"{self._seed} {self.name} {kind} {self._met[kind]}")
        odds, longest = ODDS[kind]
        if chance.random() < odds:
            if kind == "downloader" and chance.random() < 0.5:
                process = process.parent()  # which holds the model's lock
            self._later(chance.uniform(0, longest), lambda: self._kill(kind, process))
        elif chance.random() < 0.2:
            seconds = chance.uniform(0.1, 1)
            self._later(chance.uniform(0, longest), lambda: self._suspend(process, seconds))

    def _kill(self, kind, process):
        with suppress(psutil.Error):
            if process and self._nox in process.parents() and process.status() != "zombie":
                process.kill()
                self.kills[kind] += 1


def play(seed):
    """Returns the round's totals and its faults."""
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-"))
    project = Project(folder)
    names, files = (RUNS, 2) if seed % 2 else (RUNS[:1], 4)
    runs = [Run(name, project, seed, files) for name in names]
    suites = [f'Suite("{name}", paths=["tests/{name}"])' for name in names]
    tier = f'Tier("l2", test_timeout="{TEST_TIMEOUT}s")'
    project.declare(f'l2 = {tier}\ntiny = Model("{MODEL}")\nsuites = [{", ".join(suites)}]')
    project.write("conftest.py", (HERE / "chaos_witness.py").read_text())
    project.devices(f"2xH100:{DEVICE_GIB}GiB")
    with MockHub() as hub, ExitStack() as cleanup:
        hub.add(MODEL)
        hub.fail("slow", file="model.safetensors", seconds=0.3)
        project.env |= hub.env(project.scratch) | {"CHAOS_RECORDS": str(project.scratch)}
        cleanup.callback(project.close)
        for run in runs:
            run.start(project, cleanup)
        events = _watch(project, runs)
        deleted = any(run.mishaps["lock folders deleted"] for run in runs)
        seen, leases = [run.seen() for run in runs], project.scratch / "leases"
        faults = list(faults_of_round(seen, events, project.processes(), deleted and leases))
    totals = Counter("runs green" if run.status == 0 else "runs not green" for run in runs)
    for run in runs:
        totals.update({f"{kind}s killed": count for kind, count in run.kills.items()})
        totals.update(run.mishaps, tests=len(run.tests))
    if not faults:
        shutil.rmtree(folder)
    return totals, [f"seed {seed}: {fault} (see {folder})" for fault in faults]


def _watch(project, runs):
    events = []
    deadline = time.monotonic() + PATIENCE
    with (project.scratch / "events").open("a+") as log:
        unread, ticks = "", 0
        while True:
            live = [run for run in runs if run.status is None]
            *lines, unread = (unread + log.read()).split("\n")
            events += (fresh := [json.loads(line) for line in lines])
            if not live or time.monotonic() > deadline:
                return events
            ticks += 1
            for run in live:
                run.disturb(fresh, seek_downloaders=ticks % 10 == 0)
            time.sleep(0.015)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--jobs", type=int, default=1, help="rounds at once")
    options = parser.parse_args()
    names = ["rounds", "tests", *(f"{kind}s killed" for kind in ODDS)]
    totals = Counter(dict.fromkeys([*names, "runs green", "runs not green", "faults"], 0))
    began = time.monotonic()
    with ThreadPoolExecutor(options.jobs) as pool:
        for counts, faults in pool.map(play, range(options.seed, options.seed + options.rounds)):
            totals.update(counts, rounds=1, faults=len(faults))
            for fault in faults:
                print(fault, flush=True)
    for name, count in [*totals.items(), ("seconds", round(time.monotonic() - began))]:
        print(f"{name:>20}  {count}")
    return 1 if totals["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
