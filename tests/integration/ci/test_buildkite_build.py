"""Whole builds, played against a stand-in for Buildkite."""

import html
import re
import subprocess

import pytest
from support.fake_agent_build import Build
from support.fake_agent_tools import MERGE, PULL_REQUEST
from support.projects import NOXFILE

UPLOAD = "nox -s pipeline -- --upload {}"
GROUPS = """
        cpu = Hardware("cpu", queue="cpu")
        gpu = Hardware("gpu", accelerator="H100", devices=1, queue="gpu", capacity=2)
"""


def test_a_pull_request_from_its_label_to_its_verdict(project):
    project.declare(f"""{GROUPS}
        l2 = Tier("l2", on="pull_request", label="ready", budget="10m")
        lint = Suite("lint", parts=[Command("true", name="ruff")], hardware=["cpu"])
        engine = Suite("engine", paths=["tests"], hardware=["gpu"], shards=2, after=["lint"])
        scarce = Suite("scarce", parts=[Command("true", name="x")],
                       hardware=[Target("gpu", optional=True)])
    """)
    for name in "abc":
        project.write(f"tests/test_{name}.py", f"def test_{name}(): pass")
    # The first machine of each GPU job has lost its card, and one shard's agents keep vanishing.
    build = Build(project, {"gpu": ["cpu", "1xH100:80GiB"]}, **PULL_REQUEST)
    build.losses["l2_engine_gpu", 1] = 3
    build.start(UPLOAD.format(""))
    assert [job.key for job in build.jobs] == ["upload"]
    assert build.steps[1]["blocked_state"] == "running"

    build.unblock("l2_label")
    assert build.statuses("l2_engine_gpu", 0) == [75, 0], build.logs
    assert build.statuses("l2_engine_gpu", 1) == [-1, -1, -1]
    assert build.statuses("l2_verdict") == [1]
    style, body = build.annotation
    assert style == "error"
    assert "engine on gpu in l2 is missing shard 1" in body
    assert build.first_line.startswith("Retry: the step l2_engine_gpu (shard 2/2) left no result")

    build.retry("l2_engine_gpu", 1)
    build.retry("l2_verdict")
    assert build.statuses("l2_verdict") == [1, 0], build.logs
    result = build.result("l2_verdict")
    assert sorted(row["id"] for row in result["tests"]) == [
        "lint::ruff",
        *(f"tests/test_{name}.py::test_{name}" for name in "abc"),
    ]
    [tier] = result["tiers"]
    assert tier["budget_seconds"] == 600
    assert tier["waits"]["queue"] > 0
    assert tier["device_seconds"] > 0
    style, body = build.annotation
    assert style == "success"
    assert "scarce on gpu in l2: left behind its block step" in body

    assert not build.statuses("l2_scarce_gpu")
    assert build.unblock("run_l2_scarce_gpu").statuses("l2_scarce_gpu") == [75, 0]
    assert build.first_line == "Passed: 5 tests in 3 steps."


def test_a_failure_stops_the_tier_and_a_machine_fault_does_not(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge", reruns=1)
        faulty = Suite("faulty", parts=[Command("true", name="x")], hardware=["gpu"])
        broken = Suite("broken", paths=["tests"], hardware=["cpu"])
        later = Suite("later", parts=[Command("true", name="x")], hardware=["cpu"])
        dependent = Suite("dependent", parts=[Command("true")], hardware=["cpu"], after=["broken"])
    """)
    project.write(
        "tests/test_a.py",
        """
        from pathlib import Path

        def test_flaky():
            first = not Path("tried").exists()
            Path("tried").touch()
            assert not first

        def test_wrong():
            assert "<b>" == "$HOME"
        """,
    )
    build = Build(project, **MERGE).start(UPLOAD.format("--fail-fast"))
    assert build.statuses("l3_faulty_gpu") == [75, 75, 75]
    assert build.statuses("l3_broken_cpu") == [1], build.logs
    assert re.search(r"^\+\+\+ .*test_wrong", build.log("l3_broken_cpu"), re.MULTILINE)
    assert build.statuses("l3_later_cpu") == [1]
    assert "the step l3_broken_cpu had a failure" in build.log("l3_later_cpu")
    assert not build.statuses("l3_dependent_cpu")
    assert build.statuses("l3_verdict") == [1]
    result = build.result("l3_verdict")
    assert result["status"] == "failed"
    outcomes = {row["id"].split("::")[1]: row["outcome"] for row in result["tests"]}
    assert outcomes == {"test_flaky": "flaky", "test_wrong": "failed", "x": "not_run"}
    _, body = build.annotation
    assert "<b>" not in body
    for words in ("Flaky: 1", "nox -s l3 --", "l3_faulty_gpu could not start", "H100"):
        assert words in body


def test_any_name_and_value_reaches_its_job_from_a_noxfile_in_a_subfolder(project):
    name = 'it\'s "$HOME" \\$x \\\\ ${y?}\n`z` é'
    project.declare(f"""
        name = {name!r}
        tier = Tier("tier " + name, on="merge", env={{"VALUE": name}})
        group = Hardware("group " + name, queue="cpu")
        suite = Suite(name, paths=["tests"], args=["-o", "junit_suite_name=" + name])
    """)
    project.write(
        "tests/test_a.py",
        f"""
        import os

        def test_a(pytestconfig):
            assert os.environ["VALUE"] == pytestconfig.getini("junit_suite_name") == {name!r}
        """,
    )
    checkout = project.scratch / "checkout"
    checkout.mkdir()
    project.root = project.root.rename(checkout / "my $app")
    subprocess.run(["git", "init", "-q"], cwd=checkout, check=True)
    build = Build(project, checkout=checkout, real_tools=True, **MERGE)
    build.start("nox -f 'my $app/noxfile.py' -s pipeline | buildkite-agent pipeline upload")
    assert [job.status for job in build.jobs] == [0, 0, 0], build.logs
    [row] = build.result(build.jobs[-1].key)["tests"]
    assert (row["tier"], row["suite"], row["hardware"]) == (f"tier {name}", name, f"group {name}")
    assert "$HOME" in html.unescape(build.annotation[1])


def test_one_click_starts_the_held_steps_that_nobody_has_started(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge")
        def held(name, run, **more):
            return Suite(name, parts=[Command(run, name="x")], group="Scarce",
                         hardware=[Target("cpu", optional=True)], **more)
        suites = [held("early", "true"), held("first", "true", step={{"key": "mine"}}),
                  held("second", "false", after=["first", "early"], step={{"depends_on": "mine"}})]
    """)
    build = Build(project, **MERGE).start(UPLOAD.format(""))
    assert build.statuses("l3_verdict") == [0], build.logs
    build.unblock("run_l3_early_cpu").unblock("run-all_l3")
    assert [(job.key, job.status) for job in build.jobs[2:]] == [
        ("l3_early_cpu", 0),
        ("l3_update-1", 0),
        ("run-all_l3_upload", 0),
        ("l3_first_cpu_all", 0),
        ("l3_second_cpu_all", 1),
        ("l3_verdict_all", 1),
    ], build.logs
    result = build.result("l3_verdict_all")
    assert ([row["outcome"] for row in result["tests"]], result["held"]) == (
        ["passed", "passed", "failed"],
        [],
    )
    assert build.annotation[0] == "error"


def test_a_verdict_after_one_held_step_still_sees_the_copies_of_all(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge")
        held = [Suite(name, parts=[Command("true")], hardware=[Target("cpu", optional=True)])
                for name in "ab"]
    """)
    build = Build(project, **MERGE)
    build.losses = {("l3_a_cpu_all", 0): 3, ("l3_b_cpu_all", 0): 3}
    build.start(UPLOAD.format("")).unblock("run-all_l3").unblock("run_l3_b_cpu")
    assert build.ran[-1] == "l3_update-2", build.logs
    assert build.annotation[0] == "error"
    assert build.first_line.startswith("Retry: the step l3_a_cpu_all left no result")


def test_steps_that_a_raw_step_uploaded_are_not_said_to_have_passed(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge")
        more = Step({{"key": "more", "command": "sh more.sh"}})
        held = Suite("a", parts=[Command("true")], hardware=[Target("cpu", optional=True)])
    """)
    project.write("more.yml", "steps: [{key: uploaded, command: exit 1}]")
    project.write("more.sh", "buildkite-agent pipeline upload more.yml")
    build = Build(project, real_tools=True, **MERGE).start(UPLOAD.format(""))
    assert (build.is_green, build.statuses("uploaded")) == (False, [1]), build.logs
    style, body = build.annotation
    assert (style, "passed" in body.lower()) == ("warning", False)
    assert "cannot judge the steps that more uploaded" in build.first_line


def test_an_outage_does_not_pass_a_failed_step_off_as_skipped(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge")
        deploy = Step({{"command": "false", "branches": "main"}})
        held = Suite("a", parts=[Command("true")], hardware=[Target("cpu", optional=True)])
    """)
    build = Build(project, **MERGE).start(UPLOAD.format(""))
    assert build.statuses("l3_verdict") == [1]
    build.outage("step get")
    assert build.retry("l3_verdict").statuses("l3_verdict") == [1, 75]


def test_a_script_is_shown_as_it_prints_and_its_text_stays_text(project):
    project.declare("""
        l3 = Tier("l3", on="merge")
        cpu = Hardware("cpu", queue="cpu")
        talk = Suite("talk", setup=["echo setting up"], parts=[Command("python talk.py", name="x")])
    """)
    project.write(
        "talk.py",
        """
        import os, signal
        print("--- a/file", os.environ["MY_TOKEN"])
        print("waiting...", end="")
        signal.pause()
        """,
    )
    project.env["MY_TOKEN"] = "not-a-real-token"
    build = Build(project, **MERGE)
    build.cancels["l3_talk_cpu"] = lambda log: "  talk::x | waiting..." in log
    log = build.start(UPLOAD.format("")).log("l3_talk_cpu")
    assert "  talk::setup | setting up\n" in log
    assert "  talk::x | --- a/file " in log
    assert "not-a-real-token" not in log
    assert build.statuses("l3_verdict") == [1]


@pytest.mark.parametrize(
    ("file", "text", "command"),
    [
        ("sessions/ci.py", "l3 = Teir('l3')", "nox -s pipeline | buildkite-agent pipeline upload"),
        ("sessions/ci.py", "l3 = Teir('l3')", UPLOAD.format("")),
        ("noxfile.py", NOXFILE + "1 / 0", "nox -s pipeline | buildkite-agent pipeline upload"),
        ("x", "", "nox -s pipeline -- --tier nonesuch | buildkite-agent pipeline upload"),
    ],
)
def test_a_pipeline_that_cannot_be_written_is_red_even_through_a_pipe(project, file, text, command):
    project.write(file, text)
    build = Build(project, **MERGE).start(command)
    assert not build.is_green, build.logs
    assert build.first_line.startswith(
        "Fix: the pipeline could not be written, so no test has run."
    )


def test_raw_steps_count_and_a_fault_of_the_agent_leaves_nothing_green(project):
    project.declare(f"""{GROUPS}
        l3 = Tier("l3", on="merge")
        raw = [Step({{"key": "image", "command": "test $$BUILDKITE_RETRY_COUNT = 1"}}),
               Step({{"command": "false", "soft_fail": True}}),
               Step({{"command": "false", "if": "false"}})]
        a = Suite("a", parts=[Command("true")], hardware=["cpu"], step={{"depends_on": "image"}})
        late = Suite("late", parts=[Command("false", name="x")],
                     hardware=[Target("cpu", optional=True)])
    """)
    build = Build(project, **MERGE)
    build.outage("pipeline upload")
    assert build.start(UPLOAD.format("")).statuses("upload") == [75]
    assert build.first_line.startswith("Retry: the pipeline could not be written")
    build.outage("pipeline upload", is_over=True)
    build.retry("upload")
    assert build.first_line.startswith("Fix or retry: the step image failed. So l3_a_cpu never")

    build.retry("image")
    for command in ("step get", "artifact download"):
        build.outage(command)
        assert build.retry("l3_verdict").statuses("l3_verdict")[-1] == 75
        build.outage(command, is_over=True)
    assert build.retry("l3_verdict").is_green, build.logs
    assert build.annotation[0] == "success"

    assert not build.unblock("run_l3_late_cpu").is_green
    assert build.first_line == "Fix the default branch: late::x fails in the step l3_late_cpu."
