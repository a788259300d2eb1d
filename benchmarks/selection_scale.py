"""How long selecting takes with a record of 100,000 tests and 50,000 functions.

The project is generated, and so is its record: no test runs. Each test uses 100 functions that all
use, 300 from the 20 modules nearest its own, and 100 from anywhere.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nox_tiers.plan.job import Request
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.loading import load_project
from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.record import LOADED, Recording, Usage, outline_key
from nox_tiers.usage.recording import Table
from nox_tiers.usage.selecting import LOCAL_USAGE
from nox_tiers.usage.settings import SelectionDigests, key_of
from nox_tiers.usage.stored import write_usage
from nox_tiers.usage.tree import Tree

MODULES, FUNCTIONS, TESTS = 1000, 50, 100  # the last two in each module
SESSIONS = """\
from nox_tiers import Hardware, Suite, Tier

l2 = Tier("l2", select="usage")
cpu = Hardware("cpu", queue="cpu")
suite = Suite("s", paths=["tests"], sources=["engine"])
"""
FUNCTION = """
def f{n}(batch, scale=1):
    rows = [other.f{n}(each.value_{n}, LIMIT) for each in batch.items_{m}()]
    return sum(rows) * scale + len(batch.cache.blocks)
"""


def write_project(root):
    files = {"noxfile.py": "import nox_tiers\n\nnox_tiers.register()\n", "sessions/ci.py": SESSIONS}
    for m in range(MODULES):
        head = f"from engine import m{(m + 1) % MODULES} as other\n\nLIMIT = 1\n"
        files[f"engine/m{m}.py"] = head + "".join(
            FUNCTION.format(n=n, m=m) for n in range(FUNCTIONS)
        )
        files[f"tests/test_{m}.py"] = f"from engine import m{m}\n\ndef test_case(case): m{m}.f0()\n"
    for name, text in (files | {"engine/__init__.py": ""}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    identity = "-c user.name=x -c user.email=x@example.invalid"
    subprocess.run(
        f"git init -q && git add . && git {identity} commit -qm x", shell=True, cwd=root, check=True
    )


def write_record(root):
    project, dice = load_project(root), random.Random(0)
    [job], tree = jobs_of(project, project.tiers["l2"]), Tree(project, None)
    units = [(f"engine/m{m}.py", f"f{n}") for m in range(MODULES) for n in range(FUNCTIONS)]
    tests = [f"tests/test_{m}.py::test_case[{n}]" for m in range(MODULES) for n in range(TESTS)]
    table = Table(tests)
    for number, test in enumerate(tests):
        first = min(number // TESTS, MODULES - 20) * FUNCTIONS
        near = dice.sample(units[first : first + 20 * FUNCTIONS], 300)
        table.add(test, [*near, *dice.sample(units, 100), (test.partition("::")[0], "test_case")])
    paths = [path for path in tree.files if path.startswith(("engine/", "tests/"))]
    collection = [*units[:100], *((path, LOADED) for path in paths)]
    table.add_to_all(tests, collection)
    key, whole = (
        key_of(project, Request(), job, job.parts[0]),
        SelectionDigests(project, Request()).of(job, job.parts[0], "l2"),
    )
    marks = [""] * len(tests)
    recording = Recording(
        time.time(), "l2", *key, tree.digest, tests, marks, *table.packed(), whole, rules=RULES
    )
    recording.collection = collection
    outlines = {outline_key(path, tree.files[path]): tree.outline(path) for path in paths}
    (root / LOCAL_USAGE).parent.mkdir()
    write_usage(root / LOCAL_USAGE, Usage(1, [recording], {tree.digest: tree.files}, outlines))


def select(root, label, old, new, modules):
    for m in modules:
        file = root / f"engine/m{m}.py"
        file.write_text(file.read_text().replace(old, new, 1))
    command = [sys.executable, "-m", "nox", "-s", "pipeline", "--", "--tier=l2", "--changed=HEAD"]
    began = time.perf_counter()
    with subprocess.Popen(
        command, cwd=root, stdout=subprocess.DEVNULL, stderr=-1, text=True
    ) as nox:
        said = nox.stderr.read().splitlines()[1]
        peak = os.wait4(nox.pid, 0)[2].ru_maxrss
    print(f"{label:32}{time.perf_counter() - began:5.1f} s {peak / 1000:5.0f} MB  {said[:110]}")
    subprocess.run(["git", "checkout", "-q", "."], cwd=root, check=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_project(root := Path(folder))
        if not os.fork():  # a child's peak memory counts what its parent holds
            write_record(root)
            os._exit(0)
        os.wait()
        print(f"the record has {(root / LOCAL_USAGE).stat().st_size / 1e6:.0f} MB")
        select(root, "a comment", "LIMIT", "# why\nLIMIT", [500])
        select(root, "one function", "* scale", "/ scale", [500])
        select(root, "one constant", "LIMIT = 1", "LIMIT = 2", [500])
        select(
            root, "a constant in each of 50 files", "LIMIT = 1", "LIMIT = 2", range(10, 1000, 20)
        )


if __name__ == "__main__":
    main()
