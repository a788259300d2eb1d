"""What a run prints and what it leaves."""

import os
import pty
import re
import select
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from support.fake_agent_tools import call
from support.projects import PATIENCE, wait_until
from support.refusals import refusal_of
from support.shared_runs import once
from support.witness import Witness

from nox_tiers.errors import UserError


def run_mixed(project):
    project.devices("2xH100:80GiB")
    project.declare("""
        l2 = Tier("l2", budget="10m")
        gpu = Hardware("h100", accelerator="H100", devices=4)
        unit = Suite("unit", paths=["tests"], budget="7m", devices=2)
    """)
    project.write(
        "tests/test_a.py",
        r"""
        import pytest
        def test_passes(): pass
        @pytest.mark.parametrize("text", ["it's [a] $b <c>"])
        def test_fails(text):
            print("said \x1b[31m\x00 before", "failing")
            assert 6 * 7 == 43
        @pytest.fixture
        def broken(): raise OSError("no server")
        def test_errs(broken): pass
        @pytest.mark.skip(reason="not today")
        def test_skips(): pass
        @pytest.mark.xfail
        def test_xfails(): assert False
        @pytest.mark.devices(4)
        def test_wide(): pass
        """,
    )
    return project.run()


@pytest.fixture
def mixed(tmp_path_factory):
    """A project, and its finished run with an outcome of each ordinary kind."""
    run, project = once(tmp_path_factory, "mixed", run_mixed)
    return project, run


def test_result_json_has_the_agreed_fields(mixed):
    _, run = mixed
    assert (run.result["format"], run.result["status"]) == (1, "failed")
    [tier] = run.result["tiers"]
    assert (tier["name"], tier["budget_seconds"]) == ("l2", 600)
    assert tier["seconds"] > 0
    expected = {
        "id": "tests/test_a.py::test_passes",
        "tier": "l2",
        "suite": "unit",
        "hardware": "h100",
        "part": 0,
        "outcome": "passed",
        "attempts": 1,
        "devices": ["0", "1"],
    }
    assert {name: run.row("test_passes")[name] for name in expected} == expected
    assert run.row("test_passes")["seconds"] >= 0
    assert {name.partition("[")[0]: outcome for name, outcome in run.outcomes.items()} == {
        "test_passes": "passed",
        "test_fails": "failed",
        "test_errs": "error",
        "test_skips": "skipped",
        "test_xfails": "xfailed",
        "test_wide": "unavailable",
    }


def test_junit_xml_agrees_with_the_result_and_workers_leave_logs(mixed):
    _, run = mixed
    junit = ElementTree.parse(run.out / "junit.xml")
    counts = [
        len(junit.findall(f".//{tag}")) for tag in ("testcase", "failure", "error", "skipped")
    ]
    assert counts == [6, 1, 1, 3]
    assert "43" in junit.find(".//failure").text
    logs = list(run.out.rglob(f"*{run.row('test_passes')['worker']}*.log"))
    assert any("tests/test_a.py" in log.read_text(errors="replace") for log in logs)


def test_the_summary_gives_failures_budgets_and_what_was_unavailable(mixed):
    _, run = mixed
    for words in ("43", "before failing", "no server", "unavailable", "4 devices", "declared"):
        assert words in run.stdout
    assert re.search(r"l2 .*10m", run.stdout)
    assert re.search(r"unit .*7m", run.stdout)
    assert str(run.out) in run.stdout


def test_a_log_holds_plain_lines(mixed):
    _, run = mixed
    assert not {"\x1b", "\r", "\x00"} & set(run.output)


def test_the_printed_command_reruns_exactly_that_failure(mixed):
    project, run = mixed
    [command] = re.findall(r"rerun: (nox -s .*test_fails.*)", run.stdout)
    script = f'nox() {{ "$0" -m nox "$@"; }}; {command}'
    subprocess.run(
        ["bash", "-c", script, sys.executable], cwd=project.root, env=project.env, timeout=PATIENCE
    )
    [junit] = {path.resolve() for path in project.root.glob(".nox-tiers/runs/*/junit.xml")}
    [case] = ElementTree.parse(junit).iter("testcase")
    assert case.get("name").startswith("test_fails[")
    assert case.find("failure") is not None


def test_a_run_replaces_an_earlier_one_keeps_other_files_and_writes_through_links(project):
    project.write("tests/test_a.py", "def test_a(): pass")
    project.declare('l2 = Tier("l2")\nhistory = History("store")')
    theirs = [
        project.write(name, "theirs")
        for name in (
            "store/results/2024-03-01/accuracy.csv",
            "store/usage/2024-03-01/0900/notes.json.gz",
            "out/logs/gw0-server.log",
            "out/notes.txt",
            ".nox-tiers/history/0.json",
            "../scratch/leases/dhcp.lease",
        )
    ]
    old = project.write(f"store/results/2024-03-01/0900/{1:019}-0123abcd.json.gz", "ours")
    (project.root / "link.xml").symlink_to("real.xml")
    run = project.tool("l2", "--out", "out", "--junitxml", "link.xml")
    assert run.returncode == 0, run.output
    assert "test_a" in (project.root / "real.xml").read_text()
    project.write("tests/test_a.py", "def test_b(): assert False")
    run = project.tool("l2", "--out", "out", "--junitxml", "link.xml")
    run.out = project.root / "out"
    assert (run.returncode, run.outcomes) == (1, {"test_b": "failed"})
    assert [file.read_text() for file in theirs] == ["theirs"] * len(theirs)
    assert not old.parent.exists()
    assert (project.root / "link.xml").is_symlink()
    [case] = ElementTree.parse(project.root / "real.xml").iter("testcase")
    assert (case.get("name"), case.find("failure") is not None) == ("test_b", True)

    page = project.write("reports/report.html", "<!doctype html><title>Accuracy</title>")
    assert "report.html, which nox-tiers did not write" in refusal_of(project, "--out", "reports")
    with pytest.raises(UserError, match=r"report\.html, which nox-tiers did not write"):
        call(project, "report", run.out, "--out", page.parent)
    assert list(page.parent.iterdir()) == [page]
    assert "Accuracy" in page.read_text()


def test_even_a_narrow_terminal_shows_collection_each_test_and_the_budget_live(project):
    project.devices("2xH100:80GiB")
    project.declare('l2 = Tier("l2", budget="10m")')
    waiting = ("devices(1)", "wait_for(lambda: os.path.exists('go'))")
    Witness(project).write("tests/test_a.py", test_waits=waiting)
    wait = "import os, time\nwhile not os.path.exists('collected'): time.sleep(0.02)"
    project.write("tests/test_b.py", wait)
    ours, theirs = pty.openpty()
    unset = ("CI", "NO_COLOR")
    env = {name: value for name, value in project.env.items() if name not in unset}
    process = subprocess.Popen(
        [sys.executable, "-m", "nox", "-s", "l2"],
        cwd=project.root,
        env=env | {"TERM": "xterm-256color", "COLUMNS": "40"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    screen = bytearray()

    def has_ended():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0] and (data := os.read(ours, 65536)):
                screen.extend(data)
        return process.poll() is not None

    wait_until(lambda: has_ended() or b"collecting: 2 files so far" in screen)
    project.write("collected", "")
    wait_until(lambda: has_ended() or b"test_waits" in screen)
    live = screen.decode(errors="replace")
    project.write("go", "")
    wait_until(has_ended)
    has_ended()
    os.close(ours)
    assert process.returncode == 0, live
    assert "10m" in live
    assert "\x1b[" in live
    assert screen.rfind(b"\x1b[?25h") >= screen.rfind(b"\x1b[?25l"), "the cursor stays hidden"
