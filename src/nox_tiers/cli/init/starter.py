"""Writes the first sessions/ for a project that has tests, but no pipeline to import."""

from __future__ import annotations

import posixpath
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.cli.init.noxfiles import Noxfile
from nox_tiers.cli.init.requirements import Requirements
from nox_tiers.plan.resolving import split_filters
from nox_tiers.project.paths import Scope
from nox_tiers.project.python_source import GeneratedCall, Names, assignment, comment, module
from nox_tiers.units import count_of

_MARK = re.compile(rb"^[^#\n]*?\bmark\.(\w+)", re.MULTILINE)
_SLOW_MARKS = ("slow", "slow_test", "veryslow", "long", "expensive", "nightly", "weekly")
_MOST_SUITES = 8


class Tests:
    """A project's test files and marks, found without importing any of its code."""

    def __init__(self, root: Path) -> None:
        project = ProjectFiles(root)
        self._settings = project.settings
        modules = list(filter(Scope(self._settings.testpaths).has_file, project.modules))
        self.files = sorted(filter(project.is_named_like_a_test, modules))
        conftests = [file for file in modules if posixpath.basename(file) == "conftest.py"]
        sources = map(project.read, [*self.files, *conftests])
        self.marks = {mark.decode() for source in sources for mark in _MARK.findall(source)}

    @property
    def l2_marks(self) -> str | None:
        if "core_model" in self.marks:
            return self.with_addopts("core_model")
        not_slow = [f"not {mark}" for mark in _SLOW_MARKS if mark in self.marks]
        return self.with_addopts(" and ".join(not_slow)) if not_slow else None

    def with_addopts(self, marks: str) -> str:
        """Join `marks` with the -m in the project's addopts, since pytest keeps only the last."""
        addopts = self._settings.addopts
        for start in reversed(range(len(addopts))):
            others, last, _ = split_filters(addopts[start:])
            if last:
                return f"({last[0]}) and {marks}"
            if "-m=" in others:  # The last -m is empty, and selects every test.
                break
        return marks

    def describe(self) -> str:
        settings = f", by the settings in {self._settings.file}" if self._settings.file else ""
        if not self.files:
            return f"Found no test file{settings}; is this the project's top folder?"
        marks = self.l2_marks
        selects = f'those that match -m "{marks}"' if marks else "all that plain pytest does"
        return f"Found {count_of(len(self.files), 'test file')}{settings}. l2 runs {selects}."


def modules_for(tests: Tests, needs: Requirements, noxfile: Noxfile) -> dict[str, str]:
    """Return the text of each file to write in sessions/, by its name."""
    about = f"What runs when. `nox -l` lists the names, and `nox -s {noxfile.prefix}l2` runs one."
    names = Names({*noxfile.taken_names, "gpu", "default"})
    name = names.take("tests", "all")
    suite = comment(
        "This suite runs pytest's own test paths. The first run gives each test all GPUs and "
        "measures what it uses, so that later runs can put several tests on one GPU. If tests "
        "share state, parallel=1 and split=False keep them in order on one worker."
    ) + assignment("tests", GeneratedCall("Suite", name, devices="auto"))
    blocks = [*_tiers(tests), suite, _environment(needs)]
    return {"tiers.py": module(about, [*blocks, *_examples(tests.files, names, noxfile.prefix)])}


def _tiers(tests: Tests) -> list[str]:
    l2 = GeneratedCall("Tier", "l2", marks=tests.l2_marks, budget="10m", on="pull_request")
    blocks = [comment("Pull requests. A run that is over its budget warns.") + assignment("l2", l2)]
    if {"core_model", "advanced_model"} <= tests.marks:
        marks = tests.with_addopts("advanced_model")
        l3 = GeneratedCall("Tier", "l3", marks=marks, includes=["l2"], budget="30m", on="merge")
        blocks.append(comment("After a merge.") + assignment("l3", l3))
    nightly = GeneratedCall("Tier", "nightly", budget="3h", on="schedule")
    return [*blocks, comment("All that plain pytest runs.") + assignment("nightly", nightly)]


def _environment(needs: Requirements) -> str:
    if not needs.are_stated:
        about = "With no Environment, tests run in the Python that runs nox."
        return _commented_out(about, [needs.as_environment()])
    return comment(
        "The tests run in this environment, which the first run installs. Without it, or with "
        "`nox --no-venv`, they run in the Python that runs nox."
    ) + assignment("default", needs.as_environment())


def _examples(files: Sequence[str], names: Names, prefix: str) -> list[str]:
    """Return further declarations, commented out so that the tests stay those of plain pytest."""
    suites = [
        GeneratedCall(
            "Suite", names.take(posixpath.basename(path), "tests"), paths=[path], devices="auto"
        )
        for path in _folders(files)
    ]
    examples = {
        "In place of the suite above, each folder can be a suite with its own session. "
        f"`nox -s {prefix}audit` then lists the files that are in no suite.": suites,
        "With no Hardware, tests use this machine's devices. CI needs a queue= or runs_on=.": [
            GeneratedCall("Hardware", "gpu", accelerator="nvidia", devices=1, queue="gpu")
        ],
    }
    return [_commented_out(about, calls) for about, calls in examples.items() if calls]


def _commented_out(about: str, calls: list[GeneratedCall]) -> str:
    code = "".join(assignment(str(call.arguments[0]), call) for call in calls)
    code = f"from nox_tiers import {calls[0].name}\n{code}"
    return comment(about) + "#\n" + textwrap.indent(code, "# ")


def _folders(files: Sequence[str]) -> list[str]:
    """Return the largest of the folders directly inside the one that contains all tests."""
    folders = [posixpath.dirname(file) for file in files]
    top = posixpath.commonpath(folders) if folders else ""
    depth = len(top.split("/")) if top else 0
    below = Counter("/".join(path.split("/")[: depth + 1]) for path in folders if path != top)
    return sorted(dict(below.most_common(_MOST_SUITES))) or ([top] if top else [])
