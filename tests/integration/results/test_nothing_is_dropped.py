"""No test, failure or run goes missing from a verdict."""

import fcntl
import json
import os
from pathlib import Path

from support.fake_agent_tools import call
from support.made_results import made_result
from support.probing import assert_green, assert_red, notes, write
from support.refusals import refusal_of
from support.witness import assert_passed, assert_refused

from nox_tiers.cli.running.folders import write_reports
from nox_tiers.results.folders import read_folder

ITEMS_OF_A_PLUGIN = """
    class Lines(pytest.File):
        def collect(self):
            for line in self.path.read_text().split():
                yield Line.from_parent(self, name=line)
    class Line(pytest.Item):
        def runtest(self):
            note("ran", [self.name, os.getpid()])
    def pytest_collect_file(file_path, parent):
        if file_path.suffix == ".lines":
            return Lines.from_parent(parent, path=file_path)
"""


def test_a_part_that_pytest_finds_empty_fails_unless_the_tier_or_the_user_emptied_it(project):
    write(project, "tests/test_a.py", "def test_a(): pass")
    write(project, "tests/test_b.py", "@pytest.mark.nightly\ndef test_b(): pass")
    write(project, "tests/test_c.py", "def test_c(): pass")
    project.declare("""
        l2 = Tier("l2", marks="not nightly")
        a = Suite("a", paths=["tests/test_a.py"])
        nightly = Suite("nightly", paths=["tests/test_b.py"])
        stale = Suite("stale", paths=["tests/test_c.py"], args=["-k", "renamed_long_ago"])
    """)
    run = project.run()
    assert_red(run)
    assert "check the suite's marks and args" in run.output
    assert run.outcomes == {"test_a": "passed"}
    assert [fault["part"] for fault in run.result["faults"]] == [["l2", "stale", "local", 0]]
    assert_green(project.run("l2", "tests/test_a.py"))


def test_a_host_whose_gpus_cannot_be_read_is_no_cpu_host(project):
    driver = project.scratch / "nvml.json"
    driver.write_text(json.dumps({"init_error": "LibRmVersionMismatch"}))
    write(project, "tests/test_a.py", "def test_a(): pass")
    host = {
        "NOX_TIERS_DEVICES": None,
        "CUDA_VISIBLE_DEVICES": "0,1",
        "FAKE_NVML": str(driver),
        "PYTHONPATH": str(Path(__file__).parents[2] / "support" / "fake_nvml"),
    }
    run = project.run(env=host)
    assert (run.returncode, run.result["status"]) == (75, "error")
    assert "NVML cannot read them" in run.output


def test_groups_of_one_size_each_run_every_test(project):
    project.declare("""
        l2 = Tier("l2")
        groups = [Hardware(mode, env={"MODE": mode}) for mode in ("eager", "graph")]
    """)
    write(project, "tests/test_a.py", "def test_a(): assert os.environ['MODE'] == 'eager'")
    project.nox("-s", "graph", "l2", "--", "--out", out := project.scratch / "out")
    of_group, of_tier = (read_folder(folder).tests for folder in (out, out / "l2"))
    assert [(row.hardware, row.outcome) for row in of_group] == [("graph", "failed")]
    assert {row.hardware: row.outcome for row in of_tier} == {"eager": "passed", "graph": "failed"}


def test_old_unnamed_folders_go_and_report_judges_the_latest_call_wherever_it_is(project):
    write(project, "tests/test_a.py", "def test_a(): pass")
    write(project, "tests/test_b.py", "def test_b(): assert False")
    project.declare("""
        l2 = Tier("l2")
        suites = [Suite(name, paths=[f"tests/test_{name}.py"]) for name in "ab"]
    """)
    runs = project.root / ".nox-tiers" / "runs"
    generated = [runs / f"20260101T0000{second:02}-l2-abcd" for second in range(31)]
    # Format 1 had other names, and a user could keep such a folder by deleting a file in it.
    kept = [runs / "20250101-000000-l2-abcd", runs / "named"]
    for age, folder in enumerate([*kept, *generated]):
        os.utime(project.write(folder / "events.jsonl", ""), (age, age))
    live = os.open(generated[0], os.O_RDONLY)
    fcntl.flock(live, fcntl.LOCK_SH)
    run = project.nox("-s", "a", env={"UV": "no-such-uv"})
    os.close(live)
    assert [folder for folder in (*kept, *generated) if not folder.exists()] == [generated[1]]
    assert "uv binary" not in run.output
    assert_passed(run)

    assert project.nox("-s", "a", "b", "--", "--out", "out").returncode == 1
    assert_refused(call(project, "report", project.root / "out"), "test_b")
    assert_refused(call(project, "report"), "test_b")

    (project.root / "out/b").rename(project.scratch / "b")
    (project.root / "out/link").symlink_to(project.scratch / "b")
    (project.root / "out/circle").symlink_to(project.root / "out")
    assert_refused(call(project, "report", project.root / "out"), "test_b")


def test_a_refused_run_leaves_no_old_green_in_its_folder(project):
    write(project, "tests/test_a.py", "def test_a(): pass")
    write_reports(made_result(1), out := project.scratch / "out")
    assert_passed(call(project, "report", out))
    assert "nonesuch" in refusal_of(project, "--out", out, "--suite", "nonesuch")
    assert_refused(call(project, "report", out), "a run was refused")


def test_the_items_of_a_plugins_file_all_run_and_stay_together(project):
    write(project, "conftest.py", ITEMS_OF_A_PLUGIN)
    project.write("tests/cases.lines", "bug bug bug#2")
    project.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests"], shard_by="hash")')
    shards = [project.run("l2", "--shard-id", shard, "--num-shards", 2) for shard in range(2)]
    assert sorted(sorted(run.outcomes) for run in shards) == [[], ["bug", "bug#2", "bug#3"]]
    names, processes = zip(*notes(project, "ran"), strict=True)
    assert (names, len(set(processes))) == (("bug", "bug", "bug#2"), 1)
