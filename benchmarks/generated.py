#!/usr/bin/env python3
"""Generate small projects, and run each under plain pytest and under nox-tiers.

Ids, outcomes and the verdict must agree. A seed fixes a project, its machine, its demands, its
shards and its command line. To try another version of nox-tiers, put its src/ on PYTHONPATH.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template

import ingredients
import oracle

FOLDERS = ["tests", "tests/unit", "tests/unit/deep", "tests/models"]
SCOPES = ["function", "class", "module", "package", "session"]
INI = "[pytest]\npythonpath = .\nmarkers =\n  slow\n  core\n  other\n  needs\n  xdist_group\n"


class Project:
    def __init__(self, seed, root):
        self.dice = dice = random.Random(seed)
        self.root, self.cwd = root, dice.choice([".", ".", ".", "pkg"])
        self.cards = dice.choice([0, 1, 2, 2, 2, 4])
        # Few things go wrong in one project, so that each alone must turn it red.
        self.chance_of_a_fault = dice.choice([0, 0.04, 0.08, 0.2])
        self.number = 0
        self.faults = []  # the ingredients that are to go wrong
        self.anchors = {}  # for each ordinary file, a test that is always there
        self.stops = False
        self.ini = INI
        self.write("lib.py", ingredients.LIB)
        for folder in FOLDERS:
            self.write(f"{folder}/__init__.py", "")
        for _ in range(dice.randint(2, 5)):
            self.write_test_file(fussy=bool(self.anchors) and dice.random() < 0.2)
        self.write_other_files()
        self.write_conftests()
        self.write_declarations()
        self.write("pytest.ini", self.ini)

    def write(self, name, text):
        path = self.root / self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def from_noxfile(self, path):
        return os.path.normpath(f"{self.cwd}/{path}")

    def is_fine(self, name):
        fine = self.dice.random() >= self.chance_of_a_fault
        self.faults += [] if fine else [name]
        return fine

    def filled(self, name, text, **more):
        dice, self.number = self.dice, self.number + 1
        values = {"n": self.number, "ok": self.is_fine(name), "scope": dice.choice(SCOPES)}
        values |= {"least": dice.choice([1, 2, 2, 3]), "all": self.cards}
        return Template(text).substitute(values | more)

    def some_of(self, texts, least, most):
        return self.dice.sample(sorted(texts.items()), self.dice.randint(least, most))

    def mark(self, fussy):
        marks = ["", "", "core", "core", "other"]
        if not fussy:  # where a file cannot be imported with a test's own devices, that is an error
            marks += ["devices(0)", "devices(1)", "devices(1, memory='8GiB')"]
            marks += [f"devices({max(1, self.cards)})"]
        mark = self.dice.choice(marks)
        return mark and f"@pytest.mark.{mark}"

    def write_test_file(self, *, fussy):
        folder = self.dice.choice(FOLDERS)
        file, anchor = f"{folder}/test_f{self.number}.py", f"test_anchor_{self.number}_"
        top = self.some_of(ingredients.FUSSY_IMPORTS, 1, 1) if fussy else []
        top += [] if fussy else self.some_of(ingredients.SIDE_EFFECTS, 0, 1)
        tests = self.some_of(ingredients.ANY_DEVICES, 1, 4)
        tests += self.some_of(ingredients.COUNTING_DEVICES, 0, 3)
        self.dice.shuffle(tests)
        texts = [
            self.filled(*each, mark=self.mark(fussy), depth=FOLDERS.index(folder))
            for each in top + tests
        ]
        texts.append(f"@pytest.mark.core\ndef {anchor}(): pass")
        self.write(file, "\n".join([ingredients.HEADER, *texts]))
        if not fussy:
            self.anchors[file] = anchor

    def write_other_files(self):
        dice = self.dice
        if dice.random() < 0.3:
            names = dice.choices("ab", k=3)
            cases = (f"{n} {dice.choice(['core', 'other'])} {self.is_fine('cases')}" for n in names)
            self.write(f"{dice.choice(FOLDERS)}/some.cases", "\n".join(cases))
        if dice.random() < 0.15:
            self.write("tests/helper.py", f'""">>> True\n{self.is_fine("a doctest")}\n"""')
            self.ini += "addopts = --doctest-modules\n"
        elif dice.random() < 0.15:
            self.write("tests/test_manual.py", "def test_manual(): assert False")
            self.ini += "addopts = --deselect tests/test_manual.py::test_manual\n"

    def write_conftests(self):
        file, test = self.dice.choice(sorted(self.anchors.items()))
        hooks = []
        for name, text in self.some_of(ingredients.HOOKS, 0, 4):
            hooks.append(self.filled(name, text, file=Path(file).name, test=test))
        self.stops = any(name in self.faults for name in ingredients.STOPPING_HOOKS)
        self.write(
            "conftest.py", "\n".join([ingredients.HEADER, ingredients.ROOT_CONFTEST, *hooks])
        )
        for depth, folder in list(enumerate(FOLDERS))[1:]:
            text = self.filled("a deep conftest", ingredients.DEEP_CONFTEST, depth=depth)
            if self.dice.random() < 0.2:
                self.write(f"{folder}/test_ignored.py", "def test_ignored(): assert False")
                text += "collect_ignore = ['test_ignored.py']"
            self.write(f"{folder}/conftest.py", ingredients.HEADER + text)

    def write_declarations(self):
        dice = self.dice
        self.marks = dice.choice([None, None, None, "core", "not other"])
        self.shards = dice.choice([1, 1, 1, 2, 3])
        self.runs = 2 if self.shards == 1 and dice.random() < 0.15 else 1  # the second has timings
        suite = {"cwd": self.cwd, "devices": dice.choice([None, 0, 1, 1, 1])}
        suite["shard_by"] = dice.choice(["time", "hash"])
        if dice.random() < 0.6:
            suite["paths"] = [self.from_noxfile("tests")]
        else:
            self.ini += "testpaths = tests\n"
        lines = ["from nox_tiers import *", f"l2 = Tier('l2', marks={self.marks!r})"]
        lines.append(f"suite = Suite('all', **{suite})")
        if self.cards and dice.random() < 0.5:
            lines.append(f"gpu = Hardware('gpu', accelerator='H100', devices={self.cards})")
        (self.root / "noxfile.py").write_text(oracle.NOXFILE)
        (self.root / "sessions").mkdir()
        (self.root / "sessions" / "ci.py").write_text("\n".join(lines) + "\n")

    def write_timings(self, ids):
        """So slow that files are shared out between workers and shards."""
        files = {}
        for file, _, name in (test.partition("::") for test in ids):
            files.setdefault(file, {"tests": {}})["tests"][name] = 30.0
        timings = {"format": 1, "hardware": {"*": {"files": files}}}
        (self.root / "sessions" / "timings.json").write_text(json.dumps(timings))

    def command_line(self):
        """pytest's options, and the paths that follow them."""
        dice, files = self.dice, sorted(self.anchors)
        file = dice.choice(files)
        options = dice.choice([[], [], ["--runslow"], ["--disable-warnings"], ["--data", "tests"]])
        narrowings = [
            ([], [file]),
            ([], [f"{file}::{self.anchors[file]}", *(set(dice.choices(files)) - {file})]),
            ([], [os.path.dirname(file)]),  # noqa: PTH120
            (["-k", dice.choice(["not anchor", "extra or 1", "Case or a_"])], []),
            (["--deselect", f"{file}::{self.anchors[file]}"], []),
            (["--ignore", file], []),
        ]
        more, paths = dice.choice(narrowings) if dice.random() < 0.5 else ([], [])
        return options + more, paths


def try_seed(seed, folder):
    """Returns the differences, plain pytest's run, and what was to go wrong."""
    root = folder / str(seed)
    project = Project(seed, root)
    options, paths = project.command_line()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["NOX_TIERS_DEVICES"] = f"{project.cards}xH100:80GiB" if project.cards else "cpu"
    env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(project.cards)))
    marks = ["-m", project.marks] if project.marks else []
    args = [*marks, *options, *(paths or ["tests"])]
    theirs = oracle.plain_pytest(sys.executable, root, args, env, project.cwd)
    if project.dice.random() < 0.4:
        project.write_timings(test for test, _ in theirs.rows)
    serial = ["--serial"] if project.dice.random() < 0.1 else []
    args = [*serial, *options, *map(project.from_noxfile, paths)]
    stopped = project.stops or theirs.status == 4  # pytest gives up on an id that it cannot find
    for _ in range(project.runs):
        ours = oracle.nox_tiers(sys.executable, root, args, env, project.shards)
        if found := oracle.differences(theirs, ours, stopped_early=stopped):
            (root / "pytest.log").write_text(theirs.output)
            (root / "nox.log").write_text(f"{args}\n{ours.output}")
            return found, theirs, project.faults
    shutil.rmtree(root)
    return [], theirs, project.faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--projects", type=int, default=40, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="of the first project")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="projects at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave those that differ here")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.projects)
    totals = Counter()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = (options.keep or Path(scratch)).resolve()
        tried = pool.map(lambda seed: try_seed(seed, folder), seeds)
        for seed, (found, theirs, faults) in zip(seeds, tried, strict=True):
            totals.update(tests=theirs.rows.total(), red=bool(theirs.status), differ=bool(found))
            totals["false greens"] += any(each.endswith("nox-tiers green") for each in found)
            if found:
                print(f"seed {seed}, with faults in {faults}:", *found[:8], sep="\n  ", flush=True)
    print(
        f"{len(seeds):,} projects with {totals['tests']:,} tests; pytest fails {totals['red']:,}. "
        f"{totals['differ']:,} differ, and {totals['false greens']:,} of those are false greens."
    )
    sys.exit(int(bool(totals["differ"])))


if __name__ == "__main__":
    main()
