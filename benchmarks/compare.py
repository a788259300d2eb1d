#!/usr/bin/env python3
"""Run other people's suites under plain pytest and under `nox -s l2`, and compare the two.

    compare.py suites     five suites from their source releases, bare and with popular plugins
    compare.py plugins    what the plugins that write files or send results leave behind
    compare.py FOLDER [--python PYTHON] [--devices 2xH100:80GiB] [-- PYTEST ARGUMENTS]

The first two install this checkout into a scratch environment. A folder is copied first, and runs
with a Python that already has nox-tiers and all that its tests need.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import compare_plugins
import oracle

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
    declare(root, f"l2 = Tier('l2', args={suite.args!r})")
    return root


def declare(root, text):
    (root / "noxfile.py").write_text(oracle.NOXFILE)
    (root / "sessions").mkdir(exist_ok=True)
    (root / "sessions" / "compared.py").write_text(f"from nox_tiers import *\n{text}\n")


def compare(python, name, root, args, more, env):
    """The tier has `args`, and the command line `more`."""
    theirs = oracle.plain_pytest(python, root, ["-p", "no:nox_tiers", *args, *more], env)
    ours = oracle.nox_tiers(python, root, more, env)
    (root / "pytest.log").write_text(theirs.output)
    (root / "nox.log").write_text(ours.output)
    by_order = depending_on_order(python, root, theirs, ours, env)
    rows = Counter((test, by_order.get(test, outcome)) for test, outcome in theirs.rows.elements())
    found = oracle.differences(theirs._replace(rows=rows), ours) if rows else ["no test ran"]
    print(f"  {name:32}{len(found)} differ; {theirs.counts()}", flush=True)
    for line in found[:20]:
        print(f"    {line}")
    for test, outcome in by_order.items():
        print(f"    {test} depends on the order: by itself, plain pytest has it {outcome} too")
    return len(found)


def depending_on_order(python, root, theirs, ours, env):
    """The tests that differ, and have our outcome when plain pytest runs them by themselves."""
    differing = list(ours.rows - theirs.rows)[:20]
    alone = (oracle.plain_pytest(python, root, [test], env).rows for test, _ in differing)
    return dict(row for row, rows in zip(differing, alone, strict=True) if row in rows)


def compare_suites(python, folder):
    roots = {suite.release: fetch(python, suite, folder) for suite in SUITES}

    def one(suite, more):
        name, env = f"{suite.release:20}{suite.style}", os.environ | dict(suite.env)
        return compare(python, name, roots[suite.release], suite.args, more, env)

    print("as released")
    differences = sum(one(suite, []) for suite in SUITES)
    print("with plugins")
    pip(python, "install", *PLUGINS)
    differences += sum(one(suite, ["--cov=.", "--timeout=300"]) for suite in SUITES)
    print("with --forked")
    pip(python, "install", "pytest<9.2")  # on 9.2, forked tests fail in plain pytest too
    return differences + one(SUITES[0], ["--forked"])


def compare_folder(options, folder):
    source = Path(options.what)
    root = shutil.copytree(source, folder / "project", symlinks=True)
    each = None if options.devices == "cpu" else 1
    declare(root, f"l2 = Tier('l2', args={options.args!r})\nall = Suite('all', devices={each})")
    count = 0 if options.devices == "cpu" else int(options.devices.partition("x")[0])
    mask = ",".join(map(str, range(count)))
    env = os.environ | {"NOX_TIERS_DEVICES": options.devices, "CUDA_VISIBLE_DEVICES": mask}
    return compare(options.python, f"{source.name}, {options.devices}", root, options.args, [], env)


def scratch_python(folder):
    subprocess.run([sys.executable, "-m", "virtualenv", "--quiet", folder / "venv"], check=True)
    python = folder / "venv" / "bin" / "python"
    pip(python, "install", "--editable", CHECKOUT)
    return python


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="?", default="suites", help="suites, plugins, or a folder")
    parser.add_argument("args", nargs="*", help="after --: pytest's arguments, for a folder")
    parser.add_argument("--python", help="use this one for a folder, or for plugins that it has")
    parser.add_argument(
        "--devices", default="cpu", help="declare these; each test gets one, and pytest sees all"
    )
    parser.add_argument("--quick", action="store_true", help="plugins: only as two suites")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        if options.what == "suites":
            differences = compare_suites(scratch_python(folder), folder)
        elif options.what == "plugins":
            if not (python := options.python):
                pip(python := scratch_python(folder), "install", *compare_plugins.PLUGINS)
            differences = compare_plugins.compare_all(python, folder, quick=options.quick)
        elif Path(options.what).is_dir():
            options.python = options.python or sys.executable
            differences = compare_folder(options, folder)
        else:
            parser.error(f"{options.what} is no folder")
    sys.exit(int(bool(differences)))


if __name__ == "__main__":
    main()
