"""pytest's own options, its plugins, and pytest without nox."""

import pytest
from support.fake_agent_tools import call
from support.projects import wait_until
from support.witness import Witness, assert_passed, assert_refused

FAILS = ("", "assert os.path.exists('fixed')")


@pytest.fixture
def witness(project):
    return Witness(project)


@pytest.mark.parametrize("mode", [[], ["--serial"]], ids=["workers", "serial"])
def test_exitfirst_stops_every_job_and_accounts_for_the_rest(project, witness, mode):
    project.devices("1xH100:80GiB")
    project.declare("""
        l2 = Tier("l2")
        suites = [Suite(name, paths=[f"tests/test_{name}.py"]) for name in "ab"]
    """)
    for name in "ab":
        witness.write(f"tests/test_{name}.py", test_1=FAILS, test_2=FAILS, test_3=FAILS)
    run = project.run("l2", *mode, "-x")
    assert run.returncode not in (0, 75)
    assert run.result["status"] == "failed"
    assert sorted(row["outcome"] for row in run.rows) == ["failed"] + ["not_run"] * 5
    assert len(witness.take()) == 1


def test_last_failed_remembers_failures_across_jobs_and_narrower_runs(project, witness):
    project.declare("""
        l2 = Tier("l2")
        suites = [Suite(name, paths=[f"tests/test_{name}.py"]) for name in "abc"]
    """)
    witness.write("tests/test_a.py", test_a="", test_bad_a=FAILS)
    witness.write("tests/test_b.py", test_b="", test_bad_b=FAILS)
    witness.write("tests/test_c.py", test_c="")
    project.run()
    assert_passed(project.run("c"))
    witness.take()
    project.write("fixed", "")
    assert_passed(project.run("l2", "--lf"))
    assert witness.take_names() == ["test_bad_a", "test_bad_b"]


def test_with_one_worker_uncaptured_output_shows_as_it_comes(project, witness):
    body = "print('first', 'words'); wait_for(lambda: os.path.exists('go'))"
    witness.write("tests/test_a.py", test_a=("", body))
    running = project.start("l2", "-s")
    wait_until(lambda: "first words" in running.output or running.process.poll() is not None)
    project.write("go", "")
    run = running.wait()
    assert_passed(run)
    assert run.output.count("first words") == 1


def test_serial_runs_all_widths_in_one_process_under_one_lease(project, witness):
    project.devices("4xH100:80GiB")
    witness.write("tests/test_a.py", test_one="devices(1)", test_two="devices(2)")
    witness.write("tests/test_b.py", test_small="devices(1, memory='2GiB')")
    assert_passed(project.run("l2", "--serial"))
    seen = witness.take()
    assert [each.name for each in seen] == ["test_one", "test_two", "test_small"]
    assert len({each.pid for each in seen}) == 1
    assert all(len(each.devices) >= 2 for each in seen)
    assert int(seen[-1].env["NOX_TIERS_MEMORY_BYTES"]) == 2 << 30


def test_collect_only_lists_the_selection_and_fetches_and_runs_nothing(project, witness):
    project.declare('l2 = Tier("l2", marks="core")\nfar = Model("org/unreachable")')
    witness.write("tests/test_a.py", test_in="core; model('org/unreachable')", test_out="")
    run = project.run("l2", "--collect-only", "-q")
    assert_passed(run)
    assert "tests/test_a.py::test_in" in run.stdout
    assert "test_out" not in run.output
    assert witness.take() == []
    project.write("tests/test_b.py", "import absent_module")
    broken = project.run("l2", "--collect-only")
    assert broken.returncode not in (0, 75)
    assert "absent_module" in broken.output


def write_library(project, witness):
    """Its tests cover 7 of 8 lines: 6 in test_a.py, on two workers, and 5 in test_b.py."""
    project.devices("2xH100:80GiB")
    project.write("lib/code.py", "".join(f"def {name}():\n    return 1\n" for name in "abcd"))
    using = "from lib import code; code.{}()".format
    witness.write(
        "tests/test_a.py", test_a=("devices(1)", using("a")), test_b=("devices(2)", using("b"))
    )
    witness.write("tests/test_b.py", test_c=("devices(1)", using("c")))


@pytest.mark.parametrize(("floor", "passes"), [(85, True), (95, False)])
def test_coverage_and_its_floor_span_workers_that_never_overlap(project, witness, floor, passes):
    write_library(project, witness)
    run = project.run("l2", "--cov=lib", f"--cov-fail-under={floor}")
    assert set(run.outcomes.values()) == {"passed"}
    assert "88%" in run.stdout, run.output
    assert (run.returncode == 0, run.result["status"] == "passed") == (passes, passes), run.output
    assert run.returncode != 75


@pytest.mark.parametrize(("floor", "passes"), [(85, True), (95, False)])
def test_the_floor_of_shards_is_judged_once_by_report(project, witness, floor, passes):
    write_library(project, witness)
    options = ["--cov=lib", f"--cov-fail-under={floor}", "--num-shards=2"]
    shards = [project.run("l2", *options, f"--shard-id={shard}") for shard in range(2)]
    for run in shards:
        assert_passed(run)
        assert "the coverage floor is not judged here" in run.output
    report = call(project, "report", *(run.out for run in shards))
    assert (report.returncode == 0, "is 87.50%" in report.output) == (passes, not passes)


@pytest.mark.parametrize(
    ("setting", "mode"),
    [("", []), ("", ["--serial"]), ("isolate='test'", [])],
    ids=["workers", "serial", "isolated"],
)
def test_coverage_of_all_jobs_ends_in_the_usual_file(project, witness, setting, mode):
    write_library(project, witness)
    project.declare(f"""
        l2 = Tier("l2")
        suites = [Suite(name, paths=["tests/test_" + name + ".py"], {setting}) for name in "ab"]
    """)
    assert_passed(project.run("l2", *mode, "--cov=lib"))
    assert project.python("-m", "coverage", "report", "--format=total").stdout == "88\n"


def test_each_ini_file_keeps_its_own_floor(project):
    project.declare("""
        l2 = Tier("l2")
        suites = [Suite(name, cwd=name, paths=[name]) for name in "ab"]
    """)
    for name, options in (("a", "--cov-fail-under=10 --cov-branch"), ("b", "--cov-fail-under=100")):
        project.write(f"{name}/pytest.ini", f"[pytest]\naddopts = --cov=. {options}")
        project.write(f"{name}/test_{name}.py", f"def unused():\n    pass\ndef test_{name}(): pass")
    run = project.run("l2")
    [fault] = run.result["faults"]
    assert "from b is 66.67%, under its floor of 100%" in fault["message"]


def test_a_glob_and_an_empty_filter_select_all_that_pytest_would(project):
    project.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests/*"])')
    project.write("pytest.ini", '[pytest]\naddopts = -k "not doc"')
    project.write("tests/test_doc.txt", ">>> 1\n2")
    project.write("tests/__init__.py", "def test_in_package(): pass")
    project.write("tests/data.json", "{}")
    (project.root / "tests/data.txt").write_bytes(b"\xff")
    run = project.run("l2", "-k", "")
    assert run.outcomes == {"test_in_package": "passed", "test_doc.txt": "failed"}


def test_subtests_doctests_and_a_projects_own_model_parameter_work(project):
    project.write(
        "tests/test_a.py",
        """
        '>>> 6 * 7\\n42'
        import unittest, pytest
        @pytest.mark.parametrize("model", ["org/x"])
        def test_own(model):
            assert model == "org/x"
        @pytest.mark.xfail(strict=True)
        def test_mended(): pass
        class Case(unittest.TestCase):
            def test_sub(self):
                for n in (1, 0):
                    with self.subTest(n=n):
                        self.assertEqual(n, 0)
        """,
    )
    assert project.run("l2", "tests", "--doctest-modules").outcomes == {
        "test_a": "passed",
        "test_own[org/x]": "passed",
        "test_mended": "failed",
        "Case::test_sub": "failed",
    }


def test_a_projects_own_options_neither_clash_nor_undo_the_pins(project, witness):
    project.devices("2xH100:80GiB")
    project.write("pytest.ini", "[pytest]\npythonpath = .\naddopts = -n auto --strict-markers\n")
    project.write(
        "conftest.py",
        """
        from witness import _witness
        def pytest_addoption(parser):
            for name in ("tier", "suite", "hardware", "model", "devices", "out", "serial"):
                parser.addoption(f"--{name}")
        """,
    )
    project.write(
        "tests/test_a.py",
        """
        import pytest
        @pytest.mark.devices(1)
        def test_a(request):
            assert request.config.getoption("tier") == "theirs"
        """,
    )
    assert_passed(project.run("l2", "--", "--tier", "theirs"))
    assert [len(seen.devices) for seen in witness.take()] == [1]


def test_plain_pytest_knows_the_marks_and_fixtures(project):
    project.write("weights/config.json", "{}")
    project.declare("""
        l2 = Tier("l2")
        local = Model("local", path="weights", abilities={"chat"}, max_len=64)
    """)
    project.write(
        "tests/test_a.py",
        """
        import pytest
        @pytest.mark.devices(2, memory="6GiB")
        @pytest.mark.model(needs={"chat"})
        def test_a(model, models, request):
            assert (model.id, model.max_len) == ("local", 64)
            assert (model.path / "config.json").exists()
            assert models.get("local").path == model.path
            assert request.config.pluginmanager.has_plugin("nox_tiers")
        """,
    )
    run = project.python("-m", "pytest", "--strict-markers", "-Werror", "tests/test_a.py")
    assert_passed(run)
    assert "1 passed" in run.stdout


def test_plain_pytest_ignores_broken_declarations_until_a_model_is_wanted(project, witness):
    project.declare('l2 = Tier("l2", budget=10)')
    witness.write("tests/test_a.py", test_a="devices(1)", test_b=("model('a/b')", "model.path"))
    assert_refused(project.python("-m", "pytest"), "1 passed", "sessions/ci.py:2")
