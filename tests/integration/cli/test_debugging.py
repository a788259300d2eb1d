"""--reproduce, --find-polluter and --until-fail."""

import json
import shlex

from support.refusals import refusal_of

from nox_tiers.cli import report
from nox_tiers.cli.arguments import Call
from nox_tiers.project.loading import load_project

VICTIM = "tests/test_z.py::test_victim"


def call_of(project, session, *arguments):
    return Call(load_project(project.root), session, tuple(map(str, arguments)))


def polluted(project):
    project.declare('l2 = Tier("l2", args=["-x"])\nall = Suite("all", paths="tests", parallel=1)')
    project.write("state.py", "dirty = False")
    project.write(
        "tests/test_z.py",
        """
        import pytest, state
        @pytest.mark.parametrize("name", ["a b", "c"])
        def test_earlier(name): state.dirty |= name == "a b"
        def test_victim(): assert not state.dirty
        def test_later(): pass
        """,
    )


def test_the_offered_search_ends_in_a_pytest_line_that_fails(project):
    polluted(project)
    first = project.run()
    offer = first.stdout.partition("if that passes: ")[2].splitlines()[0]
    search = project.nox(*shlex.split(offer)[1:])
    assert search.returncode == 1
    line = shlex.split(search.stdout.splitlines()[-1])
    assert line[-2:] == ["tests/test_z.py::test_earlier[a b]", VICTIM], search.output
    assert "1 failed, 1 passed" in project.python(*line[1:]).stdout

    for args, words in [
        (["--reproduce", "nowhere"], "give the folder that a run left"),
        ([VICTIM + "s", "--reproduce", first.out], f'did you mean "{VICTIM}"?'),
        (["--reproduce", first.out, "--out", first.out], "would overwrite"),
    ]:
        assert words in refusal_of(project, *args)

    # A job that was killed in the test has no row for it.
    journal = (first.out / "events.jsonl").read_text()
    (killed := project.scratch / "killed").mkdir()
    (killed / "events.jsonl").write_text(journal[: journal.index(f'{{"Row": {{"id": "{VICTIM}')])
    assert project.run("l2", "--reproduce", killed).outcomes["test_victim"] == "failed"

    skip = project.write(
        "tests/conftest.py", "import pytest\ndef pytest_runtest_call(): pytest.skip()"
    )
    skipped = project.run("l2", VICTIM, "--reproduce", first.out, "--find-polluter")
    assert skipped.returncode == 1
    assert f"only skips here: {VICTIM}" in skipped.stdout
    assert f"{VICTIM} skipped after 2 tests" in skipped.stdout
    skip.unlink()

    # Without its polluter the test passes, but that reproduces nothing.
    file = project.root / "tests/test_z.py"
    file.write_text(file.read_text().replace('"a b", ', ""))
    stale = project.run("l2", VICTIM, "--reproduce", first.out)
    assert stale.returncode == 1
    assert "that run had other code" in stale.stderr
    assert stale.outcomes == {
        "test_earlier[a b]": "not_run",
        "test_earlier[c]": "passed",
        "test_victim": "passed",
    }


def test_workers_order_and_demands_are_as_recorded_and_nothing_is_learned(project, capsys):
    project.devices("2xH100:80GiB")
    for name in "ab":
        project.write(
            f"tests/test_{name}.py",
            f"""
            import pytest
            pytestmark = pytest.mark.devices(1)
            def test_{name}1(): pass
            def test_{name}2(): pass
            """,
        )
    first = project.run()
    wanted = [("test_b2", "gw7"), ("test_a1", "gw7"), ("test_b1", "gw7"), ("test_a2", "gw8")]
    for start, (name, worker) in enumerate(wanted):
        devices, memory = (["0"], 2**30) if worker == "gw7" else (["0", "1"], 0)
        first.row(name).update(start=start, worker=worker, devices=devices, memory=memory)
    downloaded = project.scratch / "downloads" / "job"
    downloaded.mkdir(parents=True)
    (downloaded / "result.json").write_text(json.dumps(first.result))
    timings = (project.root / ".nox-tiers/timings.json").read_text()

    again = project.run("l2", "--reproduce", downloaded.parent)
    assert again.returncode == 0, again.output
    workers = {}
    for row in sorted(again.rows, key=lambda row: row["start"]):
        ran = row["id"].partition("::")[2], len(row["devices"]), row["memory"]
        workers.setdefault(row["worker"], []).append(ran)
    assert sorted(workers.values()) == [
        [("test_a2", 2, 0)],
        [(name, 1, 2**30) for name, _ in wanted[:3]],
    ]
    assert (project.root / ".nox-tiers/timings.json").read_text() == timings
    assert report.main(call_of(project, "report", again.out, "--tier", "l2")) == 1
    assert "is missing" in capsys.readouterr().out

    # What failed there and cannot be run again must not leave a green run.
    first.row("test_b1").update(outcome="crashed", worker=None)
    (downloaded / "result.json").write_text(json.dumps(first.result))
    partial = project.run("l2", "--reproduce", downloaded)
    assert partial.returncode == 1
    assert "1 failure of that run cannot be reproduced" in partial.result["reason"]

    project.devices("1xH100:80GiB")
    assert "use a machine like that run's" in refusal_of(project, "--reproduce", downloaded)


def test_until_fail_stops_at_a_failure_that_a_rerun_hides(project):
    project.declare('l2 = Tier("l2", reruns=1)')
    project.write(
        "tests/test_a.py",
        """
        def test_second_time():
            with open("count", "a") as count:
                count.write("x")
                assert count.tell() != 2
        """,
    )
    run = project.run("l2", "--until-fail", "5")
    assert run.returncode == 1
    assert "Stopped in run 2 of 5" in run.stdout
    assert "::test_second_time --until-fail 20" in run.stdout
    assert run.outcomes == {"test_second_time": "flaky"}
    assert (project.root / "count").read_text() == "xxx"
