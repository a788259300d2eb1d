"""With timings, real workers import beside the controller, and the outcomes stay pytest's."""

import json

from support.witness import assert_passed

CONFTEST = """
    import os

    def pytest_configure(config):
        if not hasattr(config, "workerinput"):
            os.environ["FROM_CONTROLLER"] = "yes"

    def pytest_configure_node(node):
        node.workerinput["greeting"] = "hello"

    def pytest_collectreport(report):
        if report.skipped and "PYTEST_XDIST_WORKER" in os.environ:
            print(report.nodeid, file=open("skips", "a"))
"""
TEST = """
    import os, pathlib, time, pytest

    # No process gets past this import until the controller and both workers have begun it.
    name = os.environ.get("PYTEST_XDIST_WORKER", "controller")
    pathlib.Path(f"began-{name}").touch()
    while len(list(pathlib.Path().glob("began-*"))) < 3:
        time.sleep(0.02)

    @pytest.mark.devices(1)
    def test_it(pytestconfig):
        assert len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) == 1
        assert os.environ["FROM_CONTROLLER"] == "yes"
        assert pytestconfig.workerinput["greeting"] == "hello"
"""


def timed_project(project):
    project.devices("2xH100:80GiB")
    project.declare('l2 = Tier("l2", test_timeout="2m")\ns = Suite("s", paths=["tests"])')
    project.write("conftest.py", CONFTEST)
    files = ["tests/test_a.py", "tests/test_b.py"]
    for file in files:
        project.write(file, TEST)
    times = {file: {"tests": {"test_it": 60}, "devices": 1, "cores": 0.1} for file in files}
    known = {"starts": {"s": 5}, "imports": {"s": 5}, "files": times}
    project.write("sessions/timings.json", json.dumps({"format": 1, "hardware": {"local": known}}))


def test_early_workers_get_all_that_later_ones_would(project):
    timed_project(project)
    project.write("tests/test_c.py", "import pytest\npytest.importorskip('no_such_module')")
    run = project.run()
    assert_passed(run)
    assert {row["worker"] for row in run.rows if "::" in row["id"]} == {"gw0", "gw1"}
    assert (project.root / "skips").read_text() == "tests/test_c.py\n"


def test_collecting_again_finds_a_missed_test_and_keeps_a_failed_import(project):
    timed_project(project)
    # This stands for an import that reads a folder just as a worker's import empties it.
    disturbed_once = """
        import os, pytest
        cases = [1, 2]
        if "PYTEST_XDIST_WORKER" not in os.environ and not os.path.exists("disturbed"):
            open("disturbed", "w").close()
            cases = [1]

        @pytest.mark.devices(1)
        @pytest.mark.parametrize("case", cases)
        def test_case(case): assert case == 1
    """
    project.write("tests/test_c.py", disturbed_once)
    fails_once = """
        import os
        if os.environ.get("PYTEST_XDIST_WORKER") == "gw0":
            raise RuntimeError("only the first import fails")
        def test_it(): pass
    """
    project.write("tests/test_d.py", fails_once)
    run = project.run()
    assert run.returncode == 1
    assert run.row("test_case[2]")["outcome"] == "failed"
    assert "was collected again" in run.output
    [fault] = run.result["faults"]
    assert "only the first import fails" in fault["message"]


def test_one_test_of_a_suite_that_counts_devices_imports_beside_the_controller(project):
    project.devices("2xH100:80GiB")
    counts = """
        import os, pathlib, time, pytest
        CARDS = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        pathlib.Path(f"began-{os.getpid()}").touch()
        while len(list(pathlib.Path().glob("began-*"))) < int(os.environ["TOGETHER"]):
            time.sleep(0.02)

        @pytest.mark.devices(1)
        def test_it(): assert len(CARDS) == 1
    """
    project.write("tests/test_a.py", counts)
    assert_passed(project.run(env={"TOGETHER": "1"}))
    for file in project.root.glob("began-*"):
        file.unlink()
    assert_passed(project.run("l2", "tests/test_a.py::test_it", env={"TOGETHER": "2"}))
