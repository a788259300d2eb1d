"""--resume, --lf, shards and `report` never turn red into green, nor lose a time."""

import json

from support.fake_agent_tools import call
from support.probing import assert_green, assert_red, note, notes, write
from support.projects import NOXFILE, Finished
from support.refusals import refusal_of


def test_without_git_resume_sees_a_new_package_and_a_change_to_a_module_beside_the_project(project):
    packages = project.scratch / "packages"
    (packages / "tinylib-1.0.dist-info").mkdir(parents=True)
    project.env["PYTHONPATH"] = str(packages)
    library = project.write("src/lib.py", "TOTAL = 4")
    project.write("ci/noxfile.py", NOXFILE)
    project.write("ci/sessions/ci.py", 'from nox_tiers import *\nl2 = Tier("l2")')
    project.write(
        "ci/tests/test_a.py",
        f"""
        import os, sys
        sys.path.append("../src")
        import lib
        def test_a(): assert os.listdir({str(packages)!r}) == ["tinylib-1.0.dist-info"]
        """,
    )
    first = project.run(nox_args=["-f", "ci/noxfile.py"])
    assert_green(first)

    (packages / "tinylib-1.0.dist-info").rename(packages / "tinylib-2.0.dist-info")
    second = project.run("l2", "--resume", first.out, nox_args=["-f", "ci/noxfile.py"])
    assert second.outcomes == {"test_a": "failed"}
    assert "the installed packages differ" in second.output

    library.write_text("TOTAL = -1")
    assert "the code has changed" in refusal_of(project, "--resume", first.out, folder="ci")


def test_a_polluted_test_stays_failed_and_one_that_x_kept_from_running_is_missed(project):
    project.write(
        "tests/test_a.py",
        """
        state = []
        def test_a(): state.append(1)
        def test_b(): assert not state
        def test_c(): pass
        """,
    )
    first = project.run("l2", "-x")
    assert project.run("l2", "--resume", first.out).outcomes["test_b"] == "failed"
    alone = project.run("l2", "--lf")
    assert_green(alone)
    assert alone.outcomes == {"test_b": "passed"}
    report = call(project, "report", first.out, alone.out)
    assert report.returncode == 1
    assert "FAILED (1 passed, 1 failed, 1 not_run)" in report.stdout
    assert "later run that was narrowed" in report.stdout

    other_arguments = ("--resume", first.out, "--out", first.out, "-W", "error")
    assert "-W error" in refusal_of(project, *other_arguments)
    assert (first.out / "result.json").exists()


def test_each_tier_keeps_its_own_last_failures_even_with_a_secret_in_an_id(project):
    project.declare('tiers = [Tier("l2", marks="two"), Tier("l3", marks="three")]')
    project.env["API_TOKEN"] = "s3cr3t-value"
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.mark.two
        def test_two(): assert notes("fixed")
        @pytest.mark.three
        @pytest.mark.parametrize("token", [os.environ["API_TOKEN"]])
        def test_three(token): assert notes("fixed")
        @pytest.mark.three
        def test_fine(): pass
        """,
    )

    def run_both_tiers(*options):
        done = project.nox(
            "-s", "l2", "l3", "--", "--out", out := project.scratch / "out", *options
        )
        return [Finished(done.returncode, done.stdout, done.stderr, f) for f in (out, out / "l3")]

    for run in run_both_tiers():
        assert_red(run)
    note(project, "fixed")
    l2, l3 = run_both_tiers("--lf")
    assert l2.outcomes == {"test_two": "passed"}
    [(name, outcome)] = l3.outcomes.items()
    assert (name.startswith("test_three[hidden-"), outcome) == (True, "passed")
    stored = (project.root / ".nox-tiers/last-failed.json").read_text()
    assert "test_" not in stored


def test_a_skip_keeps_a_time_and_a_new_name_drops_the_old(project):
    timing_files = (".nox-tiers/timings.json", "sessions/timings.json")
    known = {"tests/test_a.py": {"tests": {"test_slow": 5, "test_old": 1, "test_other": 1}}}
    for file in timing_files:
        project.write(file, json.dumps({"format": 1, "hardware": {"local": {"files": known}}}))
    tests = "def test_slow(): pytest.skip()\ndef test_new(): pass\ndef test_other(): pass"
    write(project, "tests/test_a.py", tests)
    project.run("l2", "-k", "not other")
    call(project, "timings", "--update")
    for file in timing_files:
        text = (project.root / file).read_text()
        times = json.loads(text)["hardware"]["local"]["files"]["tests/test_a.py"]["tests"]
        assert times.keys() == {"test_slow", "test_new", "test_other"}
        assert (times["test_slow"], "test_old" in text) == (5, False)


def test_narrowing_runs_the_commands_that_come_first_and_names_the_tests_that_it_leaves_out(
    project,
):
    project.declare("""
        l2 = Tier("l2")
        lint = Suite("lint", parts=[Command("exit 1", name="style")])
        smoke = Suite("smoke", paths=["smoke"])
        engine = Suite("engine", paths=["tests"], after=["lint", "smoke"])
    """)
    write(project, "smoke/test_s.py", "def test_s(): pass")
    write(project, "tests/test_a.py", 'def test_a(): note("ran")')
    run = project.run("l2", "tests/test_a.py")
    assert (run.returncode, run.outcomes["style"], notes(project, "ran")) == (1, "failed", [])
    assert "smoke on local: its tests that do not match are left out" in run.stdout
