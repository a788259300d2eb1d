"""A week of builds. Each gets the right verdict, and a first line that says what to do.

The same week is played under act if WEEK_UNDER_ACT is set. That takes several minutes.
"""

import html
import os
import re
import shutil
from typing import NamedTuple

import pytest
from support.acting import play
from support.advising import edit
from support.fake_agent_build import Build
from support.fake_agent_tools import MERGE, PULL_REQUEST, call, init

WORKFLOW = ".github/workflows/nox-tiers.yml"


class Verdict(NamedTuple):
    is_green: bool
    first_line: str


class Buildkite:
    UPLOAD = "nox -s pipeline -- --upload"

    def __init__(self, project):
        self._project, self._build = project, None

    def build(self, kind, *, loses=None):
        by_kind = {"pull_request": PULL_REQUEST, "schedule": MERGE | {"SOURCE": "schedule"}}
        self._build = Build(self._project, **by_kind.get(kind, MERGE))
        self._build.losses[loses, 0] = 3
        return self._verdict(self._build.start(self.UPLOAD))

    def rebuild(self):
        self._build = self._build.rebuild(self.UPLOAD)
        return self._verdict(self._build)

    def retry(self, step):
        return self._verdict(self._build.retry(step).retry("l2_verdict"))

    def change_the_image(self):
        edit(self._project, "sessions/ci.py", "engine:1", "engine:2")

    def _verdict(self, build):
        return Verdict(build.is_green, build.first_line)


class GitHub:
    def __init__(self, project):
        self._project, self._event = project, None
        assert init(project, "--github").returncode == 0

    def build(self, kind, *, loses=None):
        shutil.rmtree(self._project.scratch / "act/store", ignore_errors=True)
        self._event = "push" if kind == "merge" else kind
        return self._play(only="suite:b" if loses else None)

    def rebuild(self):
        return self._play(attempt=2)

    def retry(self, step):
        return self._play(attempt=2, only=f"step:{step}")

    def change_the_image(self):
        edit(self._project, WORKFLOW, "name: nox-tiers\n", "name: nox-tiers\n# engine:2\n")

    def _play(self, **options):
        played = play(self._project, self._event, **options)
        line = re.findall(r"<p><strong>(.*?)</strong>", played.log)[-1]
        return Verdict(played.jobs["verdict"] == "success", html.unescape(line))


def commit(project, **texts):
    for name, text in texts.items():
        project.write(name, text)
    project.git("add", "-A")
    project.git("commit", "-qm", "A change")
    return project.git("rev-parse", "--short=12", "HEAD").strip()


def branch(project, name):
    project.git("switch", "-qc", name, "main")


UNDER_ACT = pytest.mark.skipif("WEEK_UNDER_ACT" not in os.environ, reason="set WEEK_UNDER_ACT=1")


@pytest.mark.parametrize("service", [Buildkite, pytest.param(GitHub, marks=UNDER_ACT)])
def test_a_week_of_builds(project, service):
    project.declare(f"""
        l2 = Tier("l2", on="pull_request", ignore=["*.md"], select="usage")
        l3 = Tier("l3", on="merge", includes=["l2"], record_usage=True, budget="1h")
        nightly = Tier("nightly", on="schedule", budget="1h")
        cpu = Hardware("cpu", queue="cpu", runs_on="ubuntu-latest", step={{"image": "engine:1"}})
        a = Suite("a", paths=["tests/test_a.py"], sources=["a.py"])
        b = Suite("b", parts=[Command("true", name="x")], sources=["b/"])
        history = History({str(project.scratch / "store")!r})
    """)
    project.write("a.py", "def works(): return True")
    project.write("tests/test_a.py", "import a\ndef test_it(): assert a.works()")
    project.write(".gitignore", "__pycache__")
    project.git("init", "-qb", "main")
    ci, both = service(project), Verdict(True, "Passed: 2 tests in 2 steps.")
    good = commit(project)
    assert ci.build("merge") == both

    branch(project, "docs")
    commit(project, **{"README.md": "Words"})
    assert ci.build("pull_request") == (True, "Passed: no step had to run.")

    branch(project, "image")
    ci.change_the_image()
    commit(project)
    lost = ci.build("pull_request", loses="l2_a_cpu")
    assert not lost.is_green
    assert lost.first_line.startswith(
        "Retry: the step l2_a_cpu left no result: its machine was lost"
    )
    assert ci.retry("l2_a_cpu") == both

    branch(project, "flaky")
    tried = project.scratch / "tried"
    once = f"import os\ndef works(): return os.path.exists('{tried}') or os.mkdir('{tried}')"
    commit(project, **{"a.py": once})
    fails = "tests/test_a.py::test_it fails in the step l2_a_cpu"
    line = f"Fix your change: {fails}, and not at your merge base."
    assert ci.build("pull_request") == (False, line)
    remarks = "1 test passed only on a later attempt. 1 step did not have to run."
    assert ci.retry("l2_a_cpu") == (True, f"Passed: 1 test in 1 step. {remarks}")

    project.git("switch", "-q", "main")
    assert ci.build("schedule") == ci.rebuild() == both
    trends = call(project, "report", "--history").stdout
    assert re.findall(r"^(\w+): the last .* of (\d) whole", trends, re.MULTILINE) == [
        ("l3", "1"),
        ("nightly", "2"),
    ]

    commit(project, **{"a.py": "def works(): return False"})
    line = f"Fix the default branch: {fails.replace('l2', 'l3')}. It last passed at commit {good}."
    assert ci.build("merge") == (False, line)
    assert f"last passed at commit {good}" in call(project, "report", "--history").stdout

    branch(project, "innocent")
    commit(project, **{"a.py": "def works(): return not True"})
    line = f"{fails}, and at your merge base too."
    assert ci.build("pull_request") == (False, f"Wait for a fix, then rebase: {line}")
    project.git("switch", "-q", "main")
    commit(project, **{"a.py": "def works(): return True"})
    assert ci.build("merge") == both
    project.git("switch", "-q", "innocent")
    assert ci.build("pull_request") == (False, f"Rebase: {line} The default branch has the fix.")

    branch(project, "typo")
    edit(project, "sessions/ci.py", "l2 = Tier", "l2 = Teir")
    commit(project)
    broken = ci.build("pull_request")
    assert not broken.is_green
    assert re.match(r"Fix: .* sessions/ci.py:2", broken.first_line)
