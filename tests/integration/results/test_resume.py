"""--resume runs only the files that have not passed, and never drops a failure."""

from support.probing import assert_green, assert_red, note, notes, write
from support.projects import wait_until
from support.refusals import refusal_of

TESTS = """
    @pytest.fixture(autouse=True)
    def counted(request): note("ran", request.node.name)
    def test_passes(): pass
    def test_fails(): assert notes("fixed")
    def test_crashes(): notes("fixed") or os._exit(0)
"""
READS_A_GOLDEN_FILE = """
    def test_golden():
        note("golden")
        open("own.log", "a").write("x")
        assert open("golden.json").read() == "1"
"""
SHARE_A_PROCESS = """
    pytestmark = pytest.mark.xdist_group("state")
    state = []
    def test_fills(): state.append(1)
    def test_reads(): assert state and notes("fixed")
"""


def test_only_files_with_a_failure_run_again_until_the_checkout_changes(project):
    write(project, "tests/test_a.py", TESTS)
    # In a suite of its own, it never runs before a failure in the same worker.
    project.declare('l2, suites = Tier("l2"), [Suite(n, paths=[n]) for n in ("tests", "golden")]')
    write(project, "golden/test_b.py", READS_A_GOLDEN_FILE)
    write(project, "tests/test_c.py", SHARE_A_PROCESS)
    project.write(".gitignore", "golden.json")
    project.write("golden.json", "1")
    engine = project.write("engine/kernel.py", "BLOCK = 1")
    project.git("init")
    project.git("add", ".")
    project.git("commit", "-m", "First")
    first = project.run()
    assert_red(first)
    note(project, "fixed")

    # A narrowed run replaces no failure.
    second = project.run("l2", "--resume", first.out, "-k", "fails")
    assert (second.outcomes["test_fails"], second.outcomes["test_crashes"]) == ("failed", "crashed")
    assert_red(second)

    third = project.run("l2", "--resume", second.out, "--out", second.out)
    assert third.returncode == 0, third.output
    third.out = second.out
    assert third.outcomes == {
        "test_passes": "passed",
        "test_fails": "flaky",
        "test_crashes": "flaky",
        "test_golden": "passed",
        "test_fills": "passed",
        "test_reads": "flaky",
    }
    assert "assert notes" in third.row("test_fails")["message"]
    assert notes(project, "ran")[4:] == ["test_passes", "test_fails", "test_crashes"]
    assert (third.row("test_golden")["resumed"], len(notes(project, "golden"))) == (True, 1)

    project.write("golden.json", "2")
    fourth = project.run("l2", "--resume", third.out)
    assert (fourth.returncode, fourth.outcomes["test_golden"]) == (1, "failed")
    assert "have changed since that run ended: golden.json" in fourth.output

    engine.write_text("BLOCK = 2")
    commit = project.git("rev-parse", "--short=12", "HEAD").strip()
    refusal = refusal_of(project, "--resume", first.out)
    assert ("the code has changed" in refusal, commit in refusal) == (True, True)
    assert len(notes(project, "golden")) == 2


def test_a_fault_outside_any_test_is_not_forgotten(project):
    write(
        project,
        "conftest.py",
        """
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"): session.exitstatus = 1
        """,
    )
    write(project, "tests/test_a.py", "def test_a(): pass")
    first = project.run()
    assert_red(first)
    assert_red(project.run("l2", "--resume", first.out))


def test_a_pass_with_a_swapped_model_is_no_pass_with_the_declared_one(project):
    for name in ("real", "stand_in"):
        project.write(f"{name}/config.json", "{}")
    project.declare(
        """
        l2 = Tier("l2")
        models = [Model("org/real", path="real"), Model("org/stand-in", path="stand_in")]
        """
    )
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.mark.model("org/real")
        def test_a(model): assert model.id == "org/stand-in"
        """,
    )
    first = project.run("l2", "--swap-model", "org/real=org/stand-in")
    assert_green(first)
    assert "swap" in refusal_of(project, "--resume", first.out)


def test_a_run_that_was_killed_is_resumed(project):
    project.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests"], ordered=True)')
    write(project, "tests/test_a.py", 'def test_a(): note("a")')
    write(project, "tests/test_b.py", 'def test_b(): notes("go") or time.sleep(100)')
    killed = project.start(cold=True)
    wait_until(lambda: "test_a.py::test_a" in killed.output)
    killed.process.kill()
    killed.wait()
    note(project, "go")
    resumed = project.run("l2", "--resume", killed.out)
    assert_green(resumed)
    assert len(notes(project, "a")) == 1, resumed.output
