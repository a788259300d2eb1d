"""A project that was written for a release, and all that the release stored for it, keep working.

Each folder in tests/data/released contains what that release itself wrote. Add one; never edit one.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from support.fake_agent_tools import call
from support.probing import assert_green

import nox_tiers

RELEASES = sorted((Path(__file__).parents[2] / "data" / "released").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def old(project, release):
    shutil.copytree(release / "project", project.root, dirs_exist_ok=True)
    shutil.copytree(release / "state", project.root / ".nox-tiers")
    project.devices("2xH100:80GiB")
    return project


def outcomes(rows):
    return {(row["id"], row["hardware"]): row["outcome"] for row in rows}


def as_documented(step):
    """Without how a step is told of the plan, and the reasons for which it is retried."""
    return {name: value for name, value in step.items() if name not in ("command", "env", "retry")}


@each_release
def test_it_runs_as_it_did(old, release):
    then = json.loads((release / "run" / "result.json").read_text())
    run = old.run("gpu-l2")
    assert (run.returncode, outcomes(run.rows)) == (1, outcomes(then["tests"]))
    assert run.result.keys() >= then.keys()
    assert run.rows[0].keys() >= then["tests"][0].keys()
    steps = json.loads(old.tool("gpu-pipeline", "--tier", "l3", "--json").stdout)["steps"]
    released = json.loads((release / "pipeline.json").read_text())["steps"]
    raw, *jobs, verdict = map(as_documented, steps[: len(released)])
    verdict["depends_on"].remove(raw.pop("key"))  # the verdict covers raw steps, by their keys
    assert [raw, *jobs, verdict] == list(map(as_documented, released))


@each_release
def test_its_failures_are_rerun_and_its_run_is_reported_and_resumed(old, release):
    old.env["MENDED"] = "yes"
    again = old.run("gpu-l2", "--lf")
    assert again.outcomes == dict.fromkeys(["ports", "test_mended", "test_crashes"], "passed")
    assert "2 tests did not pass" in call(old, "report", release / "run").stdout
    resumed = old.run("gpu-l2", "--resume", release / "run")
    assert_green(resumed)
    # That release did not record what its tests ran with, so its passes prove nothing now.
    assert not any(row["resumed"] for row in resumed.rows)
    assert [resumed.outcomes[name] for name in ("test_wide", "test_mended")] == ["passed", "flaky"]


@each_release
def test_every_name_field_and_option_is_still_there(old, release):
    names = json.loads((release / "names.json").read_text())
    assert set(names["exports"]) <= set(nox_tiers.__all__)
    for name, fields in names["fields"].items():
        now = [field.name for field in dataclasses.fields(getattr(nox_tiers, name))]
        assert (now[0], set(fields) - set(now)) == (fields[0], set())
    helps = old.nox("-s", *(f"gpu-{name}" for name in names["options"]), "--", "--help").stdout
    for options, text in zip(names["options"].values(), helps.split("usage:")[1:], strict=True):
        assert set(options) <= set(text.replace(",", " ").split())
