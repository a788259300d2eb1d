"""`plan` says what would run, where and for how long, and runs nothing."""

import pytest
from support.advising import facts, users_files, write_timings


@pytest.fixture
def engine(project):
    project.declare(
        """
        l2 = Tier("l2", marks="core", budget="3m")
        l3 = Tier("l3", marks="advanced", includes=["l2"])
        h100 = Hardware("h100", accelerator="H100", devices=2, memory="80GiB")
        engine = Suite("engine", paths=["tests"], devices=1, budget="150s")
        """
    )
    head = "import pytest\npytestmark = pytest.mark.core\n"
    for name in "abcd":
        project.write(f"tests/test_{name}.py", head + "def test_it(): open('ran', 'w')")
    project.write(
        "tests/test_rest.py",
        """
        import pytest
        @pytest.mark.advanced
        def test_later(): pass
        @pytest.mark.core
        def test_new(): pass
        def test_never(): pass
        """,
    )
    write_timings(project, "h100", {f"tests/test_{name}.py::test_it": 100 for name in "abcd"})
    return project


def test_what_if_with_filters_and_guesses(engine):
    before = users_files(engine)
    plan = facts(engine, "plan", "--devices", "4xH100:80GiB", "-k", "not new")
    [job] = plan["jobs"]
    assert job["removed"] == {'the marks of l2, "core"': 2, '-k "not new"': 1}
    assert (len(job["tests"]), job["work_seconds"], plan["guessed_tests"]) == (4, 400, 0)
    assert sorted(slot["devices"] for slot in plan["schedule"]) == [["0"], ["1"], ["2"], ["3"]]
    assert 100 < job["busy_seconds"] <= plan["seconds"] < 200
    assert users_files(engine) == before


def test_a_group_that_is_not_here_is_planned_on_its_own_machine(engine):
    said = engine.tool("plan", "--hardware", "h100").stdout
    assert "test_rest.py  guess" in said
    assert "engine on h100: 5 of 7 tests, 8m20s of work" in said
    assert "of its 2m30s, OVER BUDGET" in said
    assert "of its budget of 3m; OVER BUDGET, see `nox -s advise`" in said
    assert "guesses for 1 test " in said


def test_what_cannot_run_here_is_explained(engine):
    assert "5 unavailable: needs H100" in engine.tool("plan").stdout


def test_which_jobs_run_a_test_or_why_none_does(engine):
    engine.write("other/test_orphan.py", "def test_a(): pass")
    paths = ["tests/test_rest.py", "tests/test_a.py::test_typo", "other/test_orphan.py"]
    engine.write("tests/test_broken.py", "raise RuntimeError('no')")
    paths += ["tests/test_broken.py::test_a", "tests/test_[c].py"]
    found = {each["id"].split("::")[-1]: each for each in facts(engine, "plan", *paths)["tests"]}
    assert found["test_new"]["runs_in"] == ["l2: engine on h100", "l3: engine on h100"]
    assert found["test_later"]["not_in"] == {
        "l2: engine on h100": 'removed by the marks of l2, "core"'
    }
    assert (found["test_never"]["runs_in"], len(found["test_never"]["not_in"])) == ([], 2)
    assert found["test_typo"]["problem"] == "pytest collects no such test there"
    assert found["other/test_orphan.py"]["problem"] == "it is in no suite's paths"
    assert "RuntimeError" in found["tests/test_broken.py"]["not_in"]["l2: engine on h100"]
    assert found["test_it"]["id"] == "tests/test_c.py::test_it"
    assert len(found) == 7


def test_with_no_group_an_unmarked_test_takes_all_of_the_imagined_machine(project):
    del project.env["NOX_TIERS_DEVICES"]
    project.write("tests/test_a.py", "def test_a(): pass")
    [slot] = facts(project, "plan", "--devices", "2xH100:80GiB")["schedule"]
    assert (slot["devices"], slot["guess"]) == (["0", "1"], True)


@pytest.mark.parametrize("tool", ["plan", "audit", "advise"])
def test_help(project, tool):
    done = project.tool(tool, "--help")
    assert done.returncode == 0
    assert "--json" in done.stdout
