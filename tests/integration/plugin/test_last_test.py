"""As under pytest, a worker's session fixtures are torn down as part of its last test."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from support.probing import ledger_fixture, write

from nox_tiers.host.processes.link import Link, link_pair
from nox_tiers.run import messages as m

CONFTEST = """
    import logging, os, pytest

    @pytest.fixture(scope="session", autouse=True)
    def server():
        yield
        logging.error("the server died")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport():
        report = yield
        if "the server died" in report.caplog:
            report.outcome, report.longrepr = "failed", "it logged an error"
        return report

    def pytest_runtest_teardown(item, nextitem):
        worker = os.environ.get("PYTEST_XDIST_WORKER", "master")
        with open(f"order-{worker}", "a") as file:
            print(item.nodeid, nextitem and nextitem.nodeid, file=file)
"""
# These mocks are still in force as the worker asks nox what comes next.
TESTS = """
    import os, socket, pytest

    @pytest.mark.devices(1)
    @pytest.mark.parametrize("case", range(3))
    def test_it(case, monkeypatch):
        monkeypatch.setattr(os, "getpid", lambda: 1)
        monkeypatch.setattr(socket.socket, "sendall", None)
        monkeypatch.setattr(socket.socket, "recv", None)
"""


@pytest.mark.parametrize("args", [(), ("--serial",)], ids=str)
def test_hooks_see_each_real_next_test_and_the_end_of_the_session(project, args):
    project.devices("2xH100:80GiB")
    project.declare('l2 = Tier("l2")')
    project.write("conftest.py", CONFTEST)
    for name in "abcd":
        project.write(f"tests/test_{name}.py", TESTS)
    run = project.run("l2", *args)
    last_tests = set()
    for file in project.root.glob("order-*"):
        tests, following = zip(*map(str.split, file.read_text().splitlines()), strict=True)
        assert following == (*tests[1:], "None")
        last_tests.add(tests[-1])
    assert {row["id"] for row in run.rows if row["outcome"] != "passed"} == last_tests
    assert len(run.rows) == 12
    assert "it logged an error" in run.output


def test_no_excuse_of_the_last_test_covers_a_session_fixture(project):
    project.declare(
        """
        l2 = Tier("l2")
        names = "known", "expected", "flaky"
        suites = [Suite(name, paths=[f"tests/test_{name}.py"]) for name in names]
        known = Quarantine("tests/test_known.py", reason="it is known", until="2999-01-01")
        """
    )
    project.write(
        "conftest.py",
        """
        import itertools, pytest

        starts = itertools.count()

        @pytest.fixture(scope="session", autouse=True)
        def server():
            yield
            assert next(starts), "the first server died"
        """,
    )
    project.write("tests/test_known.py", "def test_known(): pass")
    project.write(
        "tests/test_expected.py", "import pytest\n@pytest.mark.xfail\ndef test_expected(): assert 0"
    )
    project.write(
        "tests/test_flaky.py", "import pytest\n@pytest.mark.flaky(reruns=1)\ndef test_flaky(): pass"
    )
    run = project.run()
    assert run.row("test_expected")["outcome"] == run.row("test_flaky")["outcome"] == "error"
    [fault] = run.result["faults"]
    assert fault["message"].startswith("known on local: tearing down fixtures")


def test_no_excuse_covers_a_module_fixture_that_pytest_would_have_kept(project):
    """The xfail test is the last of its file in its worker, but not under plain pytest."""
    project.devices("2xH100:80GiB")
    project.declare(
        """
        l2 = Tier("l2")
        h100 = Hardware("h100", accelerator="H100", devices=2)
        all = Suite("all", paths=["tests"], hardware=["h100"])
        """
    )
    write(project, "conftest.py", ledger_fixture("module"))
    project.write(
        "tests/test_a.py",
        """
        import pytest

        @pytest.mark.devices(1)
        def test_dirties(ledger): ledger.append(1)

        @pytest.mark.devices(1)
        @pytest.mark.xfail
        def test_expected(ledger): assert 0

        @pytest.mark.devices(2)
        def test_wide(ledger): pass
        """,
    )
    run = project.run()
    assert run.returncode == 1
    assert "the ledger is not empty" in run.output


def test_a_wrong_guess_leaves_no_fixture_up_if_a_plugin_bypasses_the_teardown_hook(project):
    """This test plays nox, since only luck would make it split a file at this very moment."""
    project.write(
        "conftest.py",
        """
        def pytest_runtest_protocol(item, nextitem):
            if item.name == "test_forked":  # pytest-forked does this after its child has ended.
                item.session._setupstate.teardown_exact(nextitem)
                return True
        """,
    )
    ids = [f"test_a.py::test_{name}" for name in ("first", "forked", "guessed")]
    project.write("test_a.py", "\n".join(f"def {test.split('::')[1]}(): pass" for test in ids))
    project.write("test_b.py", "def test_other(): pass")
    first, forked, guessed = (m.Task(test, "test_a.py") for test in ids)
    other = m.Task("test_b.py::test_other", "test_b.py")
    run = m.PytestRun(project.root, (), (".",), (), (), (), "part", 1, project.root)
    ours, theirs = link_pair()
    link, code = Link(ours), f"import {Link.__module__} as l, nox_tiers.plugin.worker as w"
    command = [sys.executable, "-c", f"{code}; w.main(l.Link({theirs}), ())"]
    with subprocess.Popen(command, cwd=project.root, pass_fds=[theirs]), closing(link):
        os.close(theirs)
        link.send(m.Work(run, "gw0", alone=True))
        link.send(m.RunTasks((first, forked), guessed))
        answers = {
            m.WhatNext: [m.RunTasks((), other, is_sure=True, ends_chunk=True)],
            m.ChunkDone: [m.RunTasks((other,), None, is_sure=True, ends_chunk=True)],
        }
        outcomes = []
        while len(outcomes) < 3:
            message = link.receive().message
            if isinstance(message, m.Finished):
                outcomes.append(message.outcome)
            for answer in answers.pop(type(message), ()):
                link.send(answer)
    assert outcomes[-1] == "passed"


def test_a_timeout_mark_ends_before_the_session_fixtures_unless_pytest_would_end_with_it(project):
    project.declare('l2 = Tier("l2")')
    project.write(
        "conftest.py",
        """
        import pathlib, signal, pytest

        @pytest.fixture(scope="session", autouse=True)
        def server(request):
            name = request._pyfuncitem.name
            yield
            if signal.getitimer(signal.ITIMER_REAL)[0]:
                pathlib.Path(f"timed-{name}").touch()
        """,
    )
    test = "import pytest\n@pytest.mark.timeout(600)\n@pytest.mark.devices({})\ndef test_{}(): pass"
    project.write("tests/test_a.py", test.format(0, "first"))
    project.write("tests/test_b.py", test.format(1, "last"))
    assert project.run().returncode == 0
    assert [file.name for file in project.root.glob("timed-*")] == ["timed-test_last"]


def test_a_worker_may_take_longer_to_end_than_execnet_allows(project):
    project.declare('l2 = Tier("l2")')
    project.write(
        "conftest.py",
        """
        import pathlib, time

        def pytest_unconfigure(config):
            if hasattr(config, "workerinput"):
                time.sleep(5.5)
                pathlib.Path("uploaded").touch()
        """,
    )
    project.write("tests/test_a.py", "def test_a(): pass\ndef test_b(): pass")
    assert project.run().returncode == 0
    assert (project.root / "uploaded").exists()
