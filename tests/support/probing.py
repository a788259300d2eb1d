"""This side of probe.py: putting it in a project, and reading what that project's tests noted."""

import json
import textwrap
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from support.projects import wait_until

_IMPORTS = "import os, signal, subprocess, sys, time\nimport pytest\nfrom probe import *\n"


def write(project, name, text):
    """A module that may use all of probe.py, and the usual imports."""
    _folder(project)
    for helper in ("probe.py", "watching.py"):
        if not (project.root / helper).exists():
            project.write(helper, Path(__file__).with_name(helper).read_text())
    return project.write(name, _IMPORTS + textwrap.dedent(text))


def ledger_fixture(scope):
    """The source of a fixture whose teardown fails if any test has left an entry in it."""
    return textwrap.dedent(f"""
        @pytest.fixture(scope="{scope}")
        def ledger():
            entries = []
            yield entries
            assert not entries, "the ledger is not empty"
        """)


def _folder(project):
    folder = project.scratch / "notes"
    folder.mkdir(exist_ok=True)
    return folder


def note(project, name):
    with (_folder(project) / name).open("a") as file:
        file.write("true\n")


def notes(project, name):
    path = _folder(project) / name
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def wait_for(project, running, name, count=1):
    _wait(running, lambda: len(notes(project, name)) >= count)
    return notes(project, name)


def wait_for_output(running, text):
    _wait(running, lambda: text in running.output)


def _wait(running, condition):
    wait_until(lambda: condition() or running.process.poll() is not None)
    assert condition(), running.output


def company(project, name):
    """For each one that called `visit`: who else was there at the same time."""
    inside, met = set(), {}
    for step, who in notes(project, name):
        if step == "in":
            met.setdefault(who, set()).update(inside)
            for other in inside:
                met[other].add(who)
            inside.add(who)
        else:
            inside.discard(who)
    return met


def junit_cases(run):
    """Having checked that every total matches the cases beneath it."""
    root = ElementTree.parse(run.out / "junit.xml").getroot()
    for suite in root.iter("testsuite"):
        cases = list(suite.iter("testcase"))
        kinds = Counter(child.tag for case in cases for child in case)
        totals = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
        assert totals == [len(cases), kinds["failure"], kinds["error"], kinds["skipped"]]
    return list(root.iter("testcase"))


def assert_red(run):
    """Not green, and not worth a retry elsewhere."""
    assert run.returncode not in (0, 75), run.output
    assert run.result["status"] in ("failed", "error"), run.output
    assert "a bug in nox-tiers" not in run.output
    assert any(case.findall("failure") + case.findall("error") for case in junit_cases(run))


def assert_green(run):
    assert (run.returncode, run.result["status"]) == (0, "passed"), run.output
