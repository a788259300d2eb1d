#!/usr/bin/env python3
"""What nox-tiers itself costs. Run it on a quiet machine.

`preload` needs a Python that has torch and transformers; name it with --python.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from suite import ENGINE, Workload, write_project

PYTEST = ["-m", "pytest", "-q", "-p", "no:nox_tiers"]
L2 = ["-m", "nox", "--no-venv", "-s", "l2"]
TIER = 'l2 = Tier("l2")\n'


class Project:
    def __init__(self, root, python):
        self.root, self.python = root, python
        self.env = os.environ | {"NOX_TIERS_DEVICES": "cpu", "NOX_TIERS_LOCK_DIR": f"{root}/locks"}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def write(self, sessions, files, text):
        for folder in ("tests", "sessions"):
            (self.root / folder).mkdir(exist_ok=True)
        (self.root / "noxfile.py").write_text("import nox_tiers\n\nnox_tiers.register()\n")
        (self.root / "pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
        (self.root / "sessions" / "ci.py").write_text("from nox_tiers import *\n" + sessions)
        for number in range(files):
            (self.root / "tests" / f"test_{number}.py").write_text(text)

    def start(self, arguments):
        with (self.root / "output.log").open("wb") as log:
            command = [self.python, *arguments]
            return subprocess.Popen(command, cwd=self.root, env=self.env, stdout=log, stderr=log)

    def measure(self, arguments):
        """Seconds, and the peak memory in MB of the largest process that it waited for."""
        began = time.perf_counter()
        _, status, usage = os.wait4(self.start(arguments).pid, 0)
        if status:
            sys.exit((self.root / "output.log").read_text()[-3000:])
        return time.perf_counter() - began, usage.ru_maxrss / 1000

    def seconds(self, arguments, times=1):
        return median(self.measure(arguments)[0] for _ in range(times))


def cases(count):
    return f"import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_it(n): pass\n"


def one_test(project):
    project.write(TIER, 1, "def test_it(): pass\n")
    project.seconds(L2)
    print(f"nox -l: {project.seconds(['-m', 'nox', '-l'], 7):.2f} s")
    print(f"one empty test: {project.seconds(L2, 7):.2f} s")


def slow_import(project):
    """Run one test by its id, in a project whose imports keep a core busy for 5 s."""
    marked = 'import engine, pytest\n@pytest.mark.devices(1, memory="8GiB")\ndef test_it(): pass\n'
    project.write(TIER, 3, marked)
    engine = project.root / "tests" / "engine.py"
    engine.write_text(ENGINE.format(shared=5))
    test = "tests/test_0.py::test_it"
    plain = project.seconds([*PYTEST, test], 3)
    print(f"one test with 5 s of imports, under pytest: {plain:.2f} s")
    counting = "import os\nos.environ.get('CUDA_VISIBLE_DEVICES')\n"
    for devices, preamble in (("cpu", ""), ("4xH100:80GiB", ""), ("4xH100:80GiB", counting)):
        engine.write_text(preamble + ENGINE.format(shared=5))
        where = f"{devices}, which the imports count" if preamble else devices
        project.env["NOX_TIERS_DEVICES"] = devices
        shutil.rmtree(project.root / ".nox-tiers", ignore_errors=True)
        for label in ("no timings", "timings"):
            seconds = project.seconds([*L2, "--", test])
            print(f"on {where}, with {label}: {seconds:.2f} s, {seconds / plain:.2f} x pytest")


def many_tests(project):
    project.write(TIER, 100, cases(200))
    project.seconds([*PYTEST, "--collect-only"])
    plain, ours = [*PYTEST, "-n2", "--junitxml=junit.xml"], L2
    # A machine's speed drifts, so each goes first once.
    runs = [project.measure(command) for command in (plain, ours, ours, plain)]
    theirs, mine = (runs[0][0] + runs[3][0]) / 2, (runs[1][0] + runs[2][0]) / 2
    print(f"20,000 tests: {mine:.1f} s, {runs[1][1]:.0f} MB; pytest -n2: {theirs:.1f} s")
    print(f"20,000 tests: {mine / theirs:.2f} x pytest -n2")


def most_tests(project):
    project.write(TIER, 1000, cases(200))
    print("200,000 tests: {:.1f} s, {:.0f} MB".format(*project.measure(L2)))


def suites(project):
    for count in (30, 300):
        declared = (
            f'all = [Suite(f"s{{n}}", paths=[f"tests/test_{{n}}.py"]) for n in range({count})]'
        )
        project.write(TIER + declared, count, "def test_it(): pass\n")
        print("{} suites: {:.1f} s, {:.0f} MB".format(count, *project.measure(L2)))


def pipeline(project):
    groups = [("h100", "H100"), ("mi300x", "MI300X"), ("cpu", None)]
    declared = f"""
groups = [Hardware(name, accelerator=kind, queue=name) for name, kind in {groups}]
all = [Suite(f"s{{n}}", paths=[f"tests/test_{{n}}.py"]) for n in range(300)]
"""
    project.write(TIER + declared, 300, "raise SystemExit('no test may be imported')\n")
    seconds = project.seconds(["-m", "nox", "-s", "pipeline", "--", "--tier", "l2"], 3)
    print(f"the pipeline of 300 suites on 3 groups: {seconds:.2f} s")


def idle(project):
    project.write(TIER, 1, "import time\ndef test_it(): time.sleep(16)\n")
    project.env["NOX_TIERS_DEVICES"] = "1xH100:80GiB"
    runs = [project.start(L2), project.start(L2)]  # one waits for its test, the other for a lease
    time.sleep(5)
    trees = [
        [each, *each.children(recursive=True)] for each in (psutil.Process(r.pid) for r in runs)
    ]

    def used():
        return [sum(sum(process.cpu_times()[:2]) for process in tree) for tree in trees]

    before = used()
    time.sleep(10)
    shares = [f"{(after - start) / 10:.1%}" for start, after in zip(before, used(), strict=True)]
    print(f"of a core, waiting for a test and for a lease, in either order: {', '.join(shares)}")
    for run in runs:
        run.terminate()
        run.wait()


def planning(_):
    for files in (400, 5000):  # the most that are searched over, and many more
        plan_files(files, 100_000 // files)


def plan_files(count, tests_each):
    import random

    from nox_tiers.host.inventory import find_machine
    from nox_tiers.plan.estimates import Estimates
    from nox_tiers.plan.job import Request
    from nox_tiers.plan.manifest import Demand, Manifest, Test
    from nox_tiers.plan.placing import place, select_jobs
    from nox_tiers.plan.routing import route
    from nox_tiers.plan.scheduling.forecast import Load, forecast
    from nox_tiers.plan.timings.format import FileTimings, HardwareTimings, Timings
    from nox_tiers.project.specs import Project as Declared
    from nox_tiers.project.specs import TierSpec

    dice, tests, files = random.Random(0), [], {}
    demands = [Demand(1), Demand(2), Demand(4), Demand(8), Demand(1, 8 << 30), Demand(1, 20 << 30)]
    for file in (f"tests/test_{number}.py" for number in range(count)):
        files[file] = FileTimings(
            30, {f"test_{n}": dice.expovariate(0.1) for n in range(tests_each)}
        )
        demand = dice.choice(demands)
        tests += [Test(f"{file}::{name}", file, demand) for name in files[file].tests]
    project = Declared(Path(), {"l2": TierSpec("l2")})
    machine = find_machine({"NOX_TIERS_DEVICES": "64xH100:80GiB"})
    began = time.perf_counter()
    [placement] = place(select_jobs(project, Request("l2")), machine, named=False)
    admitted = route(placement, Manifest(tuple(tests)), {}).runnable
    estimates = Estimates(
        Timings(hardware={"local": HardwareTimings(files=files)}), hardware="local"
    )
    forecast(
        project, machine, [Load(placement, placement.job.parts[0], admitted)], lambda _: estimates
    )
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    seconds = time.perf_counter() - began
    print(
        f"planning 100,000 tests in {count} files for 64 devices: {seconds:.1f} s, {memory:.0f} MB"
    )


def preload(project):
    text = "import torch\nfrom transformers import LlamaForCausalLM\ndef test_it(): pass\n"
    times = []
    for modules in ([], ["torch", "transformers.models.llama.modeling_llama"]):
        declared = f"""
default = Environment("default", system=True, preload={modules})
suite = Suite("all", isolate="file")
"""
        project.write(TIER + declared, 16, text)
        times.append(project.seconds(L2))
    print(f"16 isolated files: {times[0]:.1f} s cold, {times[1]:.1f} s with preload")


def forecast_error(project, workload):
    workload = Workload.load(workload)
    write_project(workload, project.root)
    project.env["NOX_TIERS_DEVICES"] = f"{workload.devices}xH100:{workload.memory_gib}GiB"
    project.seconds(L2)
    command = [project.python, "-m", "nox", "-s", "plan", "--", "--json"]
    done = subprocess.run(
        command, cwd=project.root, env=project.env, capture_output=True, check=True
    )
    planned = json.loads(done.stdout)["seconds"]
    project.seconds([*L2, "--", "--out", "out"])
    measured = json.loads((project.root / "out" / "result.json").read_text())["tiers"][0]["seconds"]
    print(f"plan {planned:.1f} s, measured {measured:.1f} s: {planned / measured - 1:+.1%}")


# `planning` is last, since a child's peak memory begins at this process's own.
COSTS = [one_test, slow_import, many_tests, most_tests, suites, pipeline, idle, preload, planning]


def main():
    names = {cost.__name__: cost for cost in COSTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"{', '.join(names)}; or a workload, to check `plan`"
    )
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_intermixed_args()
    for name in options.names or [name for name in names if name != "preload"]:
        with tempfile.TemporaryDirectory() as folder:
            project = Project(Path(folder), options.python)
            if name in names:
                names[name](project)
            else:
                forecast_error(project, Path(name))


if __name__ == "__main__":
    main()
