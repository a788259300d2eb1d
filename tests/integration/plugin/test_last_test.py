"""As under pytest, a worker's session fixtures are torn down as part of its last test."""

import pytest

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
        suites = [Suite(name, paths=[f"tests/test_{name}.py"]) for name in ("known", "expected")]
        known = Quarantine("tests/test_known.py", reason="it is known", until="2999-01-01")
        """
    )
    project.write(
        "conftest.py",
        """
        import pytest

        @pytest.fixture(scope="session", autouse=True)
        def server():
            yield
            raise RuntimeError("the server died")
        """,
    )
    project.write("tests/test_known.py", "def test_known(): pass")
    project.write(
        "tests/test_expected.py", "import pytest\n@pytest.mark.xfail\ndef test_expected(): assert 0"
    )
    run = project.run()
    assert run.row("test_expected")["outcome"] == "error"
    [fault] = run.result["faults"]
    assert fault["message"].startswith("known on local: tearing down fixtures")
