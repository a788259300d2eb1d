"""`report` on pieces of a tier, as a pipeline written by hand makes them."""

import json

from support.fake_agent_tools import call


def test_pieces_of_a_tier_are_green_only_with_every_job(project):
    project.declare("""
        l2 = Tier("l2")
        cpu, gpu = Hardware("cpu"), Hardware("gpu", accelerator="H100")
        def suite(name, hardware):
            return Suite(name, parts=[Command("true", name="x", devices=1)], hardware=[hardware])
        suites = [suite("a", "cpu"), suite("b", "gpu"), suite("c", Target("cpu", optional=True))]
    """)
    results = project.scratch / "results"

    def statuses():
        return [
            call(project, "report", results, *tier).returncode for tier in ([], ["--tier", "l2"])
        ]

    project.run("l2", "--suite", "a", "--out", results / "a")
    assert statuses() == [1, 1]
    assert "b on gpu in l2 is missing" in call(project, "report", results).stdout
    assert call(project, "report", results / "a").returncode == 0
    assert call(project, "report", results, "--tier", "l2", "--held", "l2_b_gpu").returncode == 0
    project.devices("1xH100:80GiB")
    project.run("l2", "--suite", "b", "--hardware", "gpu", "--out", results / "b")
    assert statuses() == [0, 0]


def test_a_size_that_has_no_queue_is_expected_too(project):
    project.declare("""
        l2 = Tier("l2")
        one = Hardware("one", accelerator="H100", queue="gpu")
        four = Hardware("four", accelerator="H100", devices=4)
        engine = Suite("engine", paths=["tests"])
    """)
    small = "import pytest\n@pytest.mark.devices(1)\ndef test_small(): pass\n"
    project.write("tests/test_a.py", small + "def test_large(): assert False")
    project.devices("1xH100:80GiB")
    run = project.run("l2", "--hardware", "one")
    assert run.outcomes == {"test_small": "passed"}
    report = call(project, "report", run.out, "--tier=l2")
    assert (report.returncode, "engine on four in l2 is missing" in report.stdout) == (1, True)
    assert call(project, "report", run.out, "--tier=l2", "--held=l2_engine_four").returncode == 0


def test_a_merged_copy_is_no_further_run(project):
    project.write("tests/test_a.py", "import os\ndef test_a(): assert os.environ['GOOD']")
    results = project.scratch / "results"

    def advice():
        return json.loads(call(project, "advise", "--json", results).stdout)

    project.run("l2", "--out", results / "bad")
    project.run("l2", "--out", results / "good", env={"GOOD": "1"})
    before = advice()
    call(project, "report", results / "bad", "--out", results / "merged")
    assert json.loads((results / "merged/result.json").read_text())["tests"]
    assert advice() == before
    assert before["advice"]


def test_only_a_job_that_a_change_left_out_counts_as_held(project):
    project.declare("""
        l2 = Tier("l2")
        smoke = Suite("smoke", paths=["smoke"], sources=["smoke"])
        engine = Suite("engine", paths=["tests"], after=["smoke"], sources=["tests"])
    """)
    project.write("smoke/test_s.py", "def test_s(): pass")
    project.write("tests/test_a.py", "def test_a(): pass")
    project.write(".gitignore", "__pycache__")
    narrowed = project.run("l2", "tests/test_a.py")
    report = call(project, "report", narrowed.out, "--tier=l2", "--held=l2_engine_local")
    assert (report.returncode, "smoke on local in l2 is missing" in report.stdout) == (1, True)
    report = call(project, "report", narrowed.out, "--tier=l2")
    assert "the step l2_engine_local ran only some of its tests" in report.stdout

    project.git("init", "-qb", "main")
    project.git("add", "-A")
    project.git("commit", "-qm", "First")
    project.write("smoke/test_s.py", "def test_other(): pass")
    changed = project.run("l2", "--changed=main")
    assert call(project, "report", changed.out, "--tier=l2").returncode == 0

    project.write("tests/test_a.py", "def test_a(): assert False")
    later = project.run("l2", "--suite=smoke")
    report = call(project, "report", changed.out, later.out, "--tier=l2")
    assert (report.returncode, "engine on local in l2 is missing" in report.stdout) == (1, True)


SIZES = """
    l2 = Tier("l2")
    small = Hardware("small", accelerator="A100", memory="40GiB")
    large = Hardware("large", accelerator="A100", devices=2, memory="80GiB")
    engine = Suite("engine", paths=["tests"], devices=1)
"""


MACHINES = {"small": "1xA100:40GiB", "large": "2xA100:80GiB"}


def run_alone(project, size):
    project.devices(MACHINES[size])
    return project.run("l2", "--hardware", size, env={"MACHINE": size})


def test_a_test_that_only_the_larger_machine_would_run_is_not_lost(project):
    project.declare(SIZES)
    project.write(
        "tests/test_a.py",
        """
        import os, pytest
        def test_anywhere(): pass
        @pytest.mark.skipif(os.environ["MACHINE"] == "small", reason="too little memory")
        def test_hungry(): assert False
        """,
    )
    large, small = run_alone(project, "large"), run_alone(project, "small")
    report = call(project, "report", small.out, large.out, "--tier=l2")
    assert (small.outcomes["test_hungry"], large.outcomes) == ("skipped", {})
    assert report.returncode == 1
    assert "no size of engine in l2 ran tests/test_a.py::test_hungry. large left" in report.stdout


def test_a_test_that_has_only_skipped_on_the_smaller_size_runs_on_the_larger_too(project):
    project.declare(SIZES)
    project.write(
        "tests/test_a.py",
        """
        import os, pytest
        def test_anywhere(): pass
        def test_two():
            if "," not in os.environ["CUDA_VISIBLE_DEVICES"]: pytest.skip("needs two")
            assert False
        """,
    )
    small, large = run_alone(project, "small"), run_alone(project, "large")
    assert (small.outcomes["test_two"], large.outcomes) == ("skipped", {"test_two": "failed"})
