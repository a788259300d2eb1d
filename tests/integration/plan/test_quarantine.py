"""A quarantined test runs, but cannot fail the run until its date."""

from support.probing import assert_green, assert_red, notes, write


def test_it_runs_and_stops_nothing_however_it_ends(project):
    project.declare(
        """
        l2 = Tier("l2")
        all = Suite("all", paths=["tests"])
        later = Suite("later", parts=[Command("true", name="later")], after=["all"])
        known = Quarantine("tests/test_a.py::test_known*", reason="bad kernel", until="2999-01-01")
        """
    )
    write(
        project,
        "tests/test_a.py",
        """
        def test_known_failure(): note("ran"); assert False
        def test_known_crash(): note("ran"); segfault()
        def test_known_error(missing): pass
        def test_other(): pass
        """,
    )
    run = project.run("l2", "-x")
    assert [row["outcome"] for row in run.rows] == ["quarantined"] * 3 + ["passed"] * 2
    assert len(notes(project, "ran")) == 2
    assert "bad kernel" in run.row("test_known_crash")["message"]
    assert_green(run)


def test_it_covers_only_its_own_tests_hardware_and_days(project):
    project.declare(
        """
        l2 = Tier("l2")
        groups = [Hardware("cpu"), Hardware("h100", accelerator="H100")]
        all = Suite("all", paths=["tests"], hardware=["cpu", "h100"])
        known = [
            Quarantine("tests/test_a.py::test_sizes[ab]", reason="r", until="2999-01-01"),
            Quarantine("tests/test_a.py::test_old", reason="r", until="2020-01-01"),
            Quarantine("tests/test_a.py::test_gpu", "r", "2999-01-01", hardware=["h100"]),
            Quarantine("tests/test_a.py::test_name", reason="r", until="2999-01-01"),
        ]
        """
    )
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.mark.parametrize("size", ["ab", "a"])
        def test_sizes(size): assert False
        def test_sizesa(): assert False
        def test_old(): assert False
        def test_gpu(): assert False
        def test_name(): assert False
        def test_name_that_is_longer(): assert False
        """,
    )
    run = project.run()
    excused = [name for name, outcome in run.outcomes.items() if outcome != "failed"]
    assert excused == ["test_sizes[ab]", "test_name"]
    assert "2020-01-01" in run.output
    assert_red(run)
