"""Splitting a run over machines, and the timings that the split rests on."""

import json

import pytest
from support.fake_agent_tools import call
from support.witness import Witness, assert_passed, assert_refused

from nox_tiers.errors import UserError


@pytest.fixture
def witness(project):
    return Witness(project)


def shard(project, index, total):
    return project.run("l2", "--shard-id", index, "--num-shards", total)


def test_a_split_by_hash_is_that_of_pytest_shard(project, witness):
    project.declare('l2 = Tier("l2")\nunit = Suite("unit", paths=["tests"], shard_by="hash")')
    witness.write("tests/test_a.py", **{f"test_{n}": "" for n in range(24)})
    assert_passed(project.python("-m", "pytest", "--shard-id=1", "--num-shards=3"))
    theirs = witness.take_names()
    assert_passed(shard(project, 1, 3))
    assert witness.take_names() == theirs


def test_shards_may_be_empty_and_their_report_needs_them_all(project, witness):
    project.declare("""
        l2 = Tier("l2")
        unit = Suite("unit", parts=[Pytest(["tests"]), Command("echo ran >> log", name="once")])
    """)
    witness.write("tests/test_a.py", test_a="xdist_group('g')")
    witness.write("tests/test_b.py", test_b="xdist_group('g')")
    runs = [shard(project, index, 3) for index in range(3)]
    for run in runs:
        assert_passed(run)
    assert len({seen.pid for seen in witness.take_by_name().values()}) == 1
    assert (project.root / "log").read_text() == "ran\n"
    merged = project.scratch / "merged"
    assert_passed(call(project, "report", *(run.out for run in runs), "--out", merged))
    result = json.loads((merged / "result.json").read_text())
    assert [row["outcome"] for row in result["tests"]] == ["passed"] * 3
    assert result["tiers"][0]["seconds"] == max(run.result["tiers"][0]["seconds"] for run in runs)
    partial = [run.out for run in sorted(runs, key=lambda run: len(run.rows))[:-1]]
    assert_refused(call(project, "report", *partial, "--out", project.scratch / "partial"), "shard")


def test_timings_are_learned_shown_and_committed_only_on_request(project, witness):
    witness.write("tests/test_a.py", test_slow=("", "time.sleep(0.3)"))
    with pytest.raises(UserError, match="run a tier"):
        call(project, "timings", "--update")
    run = project.run()
    assert "tests/test_a.py" in call(project, "timings").stdout
    committed = project.root / "sessions/timings.json"
    assert not committed.exists()
    shown = json.loads(call(project, "timings", "--json").stdout)
    assert shown["hardware"]["local"]["files"]["tests/test_a.py"]["tests"]["test_slow"] >= 0.29
    (project.root / ".nox-tiers/timings.json").unlink()
    assert_passed(call(project, "timings", "--update", run.out))
    assert json.loads(committed.read_text()) == shown
