"""--swap-model reaches whatever comes through a fixture, and names the rest."""

import pytest
from support.probing import assert_green, assert_red


@pytest.fixture
def swap(project):
    project.declare(
        """
        l2 = Tier("l2")
        main = Suite("main", paths=["tests"])
        hidden = Suite("hidden", paths=["hidden"], models=["org/large"])
        models = [Model("org/large", path="weights"), Model("org/tiny", path="weights")]
        """
    )
    project.write("weights/config.json", "{}")
    project.write("hidden/test_hidden.py", "def test_by_helper(): pass")
    project.write(
        "tests/test_a.py",
        """
        import pytest
        LARGE = "org/large"
        @pytest.fixture(scope="module")
        def server(models): return models.get(LARGE)
        def test_first(server): assert server.id == "org/tiny"
        def test_second(server): assert server.id == "org/tiny"
        @pytest.mark.model(LARGE)
        def test_marked(model): assert model.id == "org/tiny"
        def test_fixed(): str(LARGE)
        def test_plain(): pass
        """,
    )
    return lambda *args: project.run("l2", *args, "--swap-model", "org/large=org/tiny")


def test_marks_and_shared_fixtures_are_reached_and_the_rest_is_listed(project, swap):
    run = swap()
    assert_green(run)
    before = {each["id"].split("::")[1]: each["outcome_before"] for each in run.result["swaps"]}
    assert before == {"test_first": None, "test_second": None, "test_marked": None}
    assert [note.rpartition(": ")[2] for note in run.result["notes"]] == [
        "tests/test_a.py::test_fixed",
        "hidden/test_hidden.py::test_by_helper",
    ]
    assert "no earlier run" in run.stdout
    assert "Swapped models" in (run.out / "report.html").read_text()


def test_a_swap_that_reaches_nothing_is_an_error(swap):
    run = swap("tests/test_a.py::test_fixed")
    assert_red(run)
    assert "reached no test" in run.output
