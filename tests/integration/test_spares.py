"""Workers that do their imports while an earlier test still has their devices."""

import json

import pytest
from support.projects import wait_until
from support.witness import Witness, assert_passed, overlapping

# The second file's import, in a worker, is what the first file's test waits for.
IMPORT = """
import os, pathlib, pytest
from witness import *
in_worker = "PYTEST_XDIST_WORKER" in os.environ
early = in_worker and not list(FOLDER.glob("ended.*.here"))
if in_worker:
    signal("imported")
{more}

def test_second():
    note(early=early)
"""
AWAIT_IMPORT = "wait_for(lambda: list(FOLDER.glob('imported.*.here'))); time.sleep(0.5)"


@pytest.fixture
def witness(project):
    project.devices("1xH100:80GiB")
    project.declare('l2 = Tier("l2")\nsuite = Suite("all", isolate="file")')
    return Witness(project)


def write_files(project, witness, more="", body=AWAIT_IMPORT):
    witness.write("tests/test_a.py", test_first=("", f"{body}; signal('ended')"))
    project.write("tests/test_b.py", IMPORT.format(more=more))


def test_the_next_file_is_imported_during_a_test_and_runs_only_after_it(project, witness):
    write_files(project, witness)
    run = project.run()
    assert_passed(run)
    first, second = witness.take()
    assert second.notes == {"early": True}
    assert overlapping([first, second]) == []
    assert first.env["NOX_TIERS_PORT"] != second.env["NOX_TIERS_PORT"]
    assert run.row("test_second")["devices"] == second.devices == ["0"]
    starts = [span for span in run.result["runs"][0]["spans"] if span["activity"] == "start"]
    assert [span["devices"] for span in starts] == [["0"], []]


@pytest.mark.parametrize(
    ("more", "conftest", "suite"),
    [
        ("import sys, unittest.mock as m; sys.modules['torch'] = m.Mock()", "", ""),
        ("import subprocess; server = subprocess.Popen(['sleep', '60'])", "", ""),
        ("", "def pytest_sessionstart(): pass", ""),
        ("", "", "parallel=1"),
        ("", "", "exclusive=True"),
    ],
    ids=["starts CUDA", "starts a process", "session hook", "parallel", "exclusive"],
)
def test_imports_that_could_disturb_a_test_wait_their_turn(project, witness, more, conftest, suite):
    project.declare(f'l2 = Tier("l2")\nsuite = Suite("all", isolate="file", {suite})')
    project.write("tests/conftest.py", conftest)
    write_files(project, witness, more, body="time.sleep(1.5)")
    assert_passed(project.run())
    assert witness.take_by_name()["test_second"].notes == {"early": False}


@pytest.mark.parametrize(
    "more",
    [
        "if early: os._exit(3)",
        "if early: raise RuntimeError('out of memory')",
        "if early: pytest.skip('no memory is free', allow_module_level=True)",
        "pytestmark = pytest.mark.skipif(early, reason='no memory is free')",
    ],
    ids=["crash", "error", "module skip", "skip mark"],
)
def test_what_goes_wrong_only_beside_another_test_costs_no_test(project, witness, more):
    write_files(project, witness, more)
    run = project.run()
    assert_passed(run)
    assert run.outcomes == {"test_first": "passed", "test_second": "passed"}
    assert run.row("test_second")["attempts"] == 1
    assert witness.take_by_name()["test_second"].notes == {"early": False}
    assert "started before its devices were free" in run.stdout


def test_a_failure_under_x_leaves_the_spare_unused(project, witness):
    write_files(project, witness, body=f"{AWAIT_IMPORT}; assert False")
    run = project.run("l2", "-x")
    assert run.outcomes == {"test_first": "failed", "test_second": "not_run"}
    assert run.result["faults"] == []
    assert project.processes() == []


def test_a_spares_keeper_holds_its_device_in_case_nox_is_killed(project, witness):
    write_files(project, witness, "def test_long(): signal('running'); time.sleep(600)")
    run = project.start()
    wait_until(lambda: list(witness.folder.glob("running.*")))
    leases = (project.scratch / "leases").glob("*.lease")
    [claim] = [str(path) for path in leases if json.loads(path.read_text())["memory"]]
    others = [process for process in project.processes() if process.pid != run.process.pid]
    wait_until(lambda: any(file.path == claim for each in others for file in each.open_files()))
    run.process.kill()
    run.wait()
    wait_until(lambda: not project.processes())
