"""A run that is stopped or killed leaves a report, no process and no lease."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support.probing import (
    assert_green,
    assert_red,
    junit_cases,
    ledger_fixture,
    note,
    notes,
    wait_for,
    write,
)
from support.projects import PATIENCE, Running, wait_until


@pytest.fixture
def busy(project):
    """A run in which one test has passed, the next is deaf and has a server, and one waits."""
    project.devices("1xH100:80GiB")
    write(
        project,
        "conftest.py",
        """
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                note("controller", os.getpid())
        """,
    )
    write(
        project,
        "tests/test_a.py",
        """
        def test_first(): pass
        def test_stuck():
            assert is_free("device")
            if not notes("mended"):
                leak("device")
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                note("stuck", os.getpid())
                hang_in_c()
        def test_last(): pass
        """,
    )
    running = project.start(cold=True)
    wait_for(project, running, "stuck")
    wait_until(lambda: '"passed"' in (running.out / "events.jsonl").read_text())
    return running


def assert_stops(project, running, number, send=os.kill):
    """The coordinator's unit tests check how soon it stops, with a clock that they set."""
    send(running.process.pid, number)
    run = running.wait()
    assert not project.processes()
    assert run.returncode not in (0, 75)
    assert run.result["status"] == "interrupted"
    assert any(case.findall("error") for case in junit_cases(run))
    assert "Traceback" not in run.output
    return run


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["ctrl-c", "term"],
)
def test_a_signal_leaves_a_full_report_and_no_process(project, busy, number, send):
    run = assert_stops(project, busy, number, send)
    assert run.outcomes == {"test_first": "passed", "test_stuck": "not_run", "test_last": "not_run"}


def test_signals_that_keep_coming_do_not_cost_the_report(project, busy):
    while busy.process.poll() is None:
        os.killpg(busy.process.pid, signal.SIGINT)
        time.sleep(0.001)
    run = busy.wait()
    assert run.returncode != 0
    assert (busy.out / "junit.xml").exists(), run.output
    assert run.result["status"] == "interrupted"
    assert not project.processes()


def test_a_signal_to_the_group_during_setup_collection_and_a_command(project):
    project.devices("2xH100:80GiB")
    project.declare(
        """
        l2 = Tier("l2")
        imports = Suite("imports", paths=["tests"])
        setup = Suite("setup", paths=["tests"], setup=["python stuck.py"])
        command = Suite("command", parts=[Command("trap 'exit 0' INT TERM; python stuck.py")])
        later = Suite("later", paths=["tests"], after=["command"])
        """
    )
    write(project, "stuck.py", "note('stuck'); hang_in_c()")
    write(project, "tests/test_a.py", "import stuck")
    running = project.start(cold=True)
    wait_for(project, running, "stuck", 3)
    run = assert_stops(project, running, signal.SIGTERM, os.killpg)
    assert {(row["suite"], row["outcome"]) for row in run.rows} == {
        (suite, "not_run") for suite in ("imports", "setup", "command", "later")
    }


def test_an_interrupt_tears_fixtures_down_and_starts_no_further_session(project):
    project.declare('l2 = Tier("l2")\nl3 = Tier("l3")')
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.fixture(scope="session")
        def server():
            yield
            note("torn down")
        def test_a(server):
            if attempt("running") == 1: time.sleep(600)
        """,
    )
    out = project.scratch / "out"
    command = [sys.executable, "-m", "nox", "-s", "l2", "l3", "--", "--out", str(out)]
    running = Running(command, project, out, {})
    wait_for(project, running, "running")
    assert_stops(project, running, signal.SIGINT, os.killpg)
    assert notes(project, "torn down")
    assert len(notes(project, "running")) == 1


def test_after_nox_is_killed_the_device_comes_back_and_the_folder_can_be_read(project, busy):
    os.killpg(busy.process.pid, signal.SIGKILL)
    note(project, "mended")
    after = project.run("l2", "--resume", busy.out)  # This needs the device, and the server gone.
    assert_green(after)
    assert not project.processes()

    merged = project.scratch / "merged"
    assert project.tool("report", busy.out, "--out", merged).returncode not in (0, 75)
    result = json.loads((merged / "result.json").read_text())
    assert result["status"] == "interrupted"
    assert [row["outcome"] for row in result["tests"]] == ["passed", "not_run", "not_run"]


def test_after_a_controller_is_killed_its_workers_end_and_the_run_is_red(project, busy):
    [controller] = wait_for(project, busy, "controller")
    os.kill(controller, signal.SIGKILL)
    run = busy.wait()
    assert run.outcomes["test_first"] == "passed"
    assert run.outcomes["test_stuck"] in ("not_run", "crashed")
    assert len(run.rows) == 3
    assert "controller" in run.output
    assert_red(run)
    assert not project.processes()


def test_a_reader_that_goes_away_does_not_cost_the_report(project):
    write(project, "tests/test_a.py", "def test_a(): wait_for('gone')\ndef test_b(): assert False")
    out = project.scratch / "out"
    command = [sys.executable, "-m", "nox", "-s", "l2", "--", "--out", str(out)]
    with subprocess.Popen(
        command, cwd=project.root, env=project.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as nox:
        assert any(line.startswith(b"l2") for line in nox.stdout)
        nox.stdout.close()
        note(project, "gone")
        assert nox.wait(PATIENCE) != 0
    result = json.loads((out / "result.json").read_text())
    assert result["status"] != "passed"
    assert len(result["tests"]) == 2
    assert not project.processes()


@pytest.mark.parametrize(
    ("number", "entries", "runs_again"),
    [(signal.SIGINT, 1, True), (signal.SIGKILL, 1, True), (signal.SIGINT, 0, False)],
    ids=["failed", "never-ran", "passed"],
)
def test_resume_carries_a_pass_only_if_the_teardown_after_it_has_passed(
    project, number, entries, runs_again
):
    project.declare('l2 = Tier("l2")')
    write(project, "conftest.py", ledger_fixture("session"))
    write(project, "tests/test_a.py", f"def test_writes(ledger): ledger += [1] * {entries}")
    waits = 'def test_waits(ledger):\n    note("waits")\n    notes("mended") or time.sleep(600)'
    write(project, "tests/test_b.py", waits)
    project.write(".gitignore", "__pycache__")
    running = project.start("l2", "--serial", cold=True)
    wait_for(project, running, "waits")
    wait_until(lambda: '"passed"' in (running.out / "events.jsonl").read_text())
    os.kill(running.process.pid, number)
    running.process.wait()
    wait_until(lambda: not project.processes())
    note(project, "mended")
    second = project.run("l2", "--serial", "--resume", running.out)
    assert ("the ledger is not empty" in second.output) == runs_again
    assert (second.returncode, second.row("test_writes")["resumed"]) == (runs_again, not runs_again)
