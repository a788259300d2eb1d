"""Models as a run's tests get them: chosen, fetched once, built once."""

import json
from pathlib import Path

import pytest
from support.mock_hub import FILES
from support.projects import wait_until
from support.witness import Witness, assert_passed, assert_refused

NOTE = "note(id=model.id, path=str(model.path), files=sorted(os.listdir(model.path)))"
RECIPE = """
def build(folder):
    with open({log!r}, "a") as log:
        log.write("built\\n")
    (folder / "{file}").write_text(open("vocabulary").read())
made = Model("made", build=build)
"""


@pytest.fixture
def witness(project):
    return Witness(project)


def test_two_runs_at_once_fetch_each_file_once_and_build_once(project, witness, hub):
    project.devices("8xH100:80GiB")
    commit, log = hub.add("org/tiny"), project.scratch / "builds"
    declared = f'l2 = Tier("l2")\ntiny = Model("org/tiny", revision="{commit}")'
    project.declare(declared + RECIPE.format(log=str(log), file="first"))
    project.write("vocabulary", "old")
    witness.write("tests/test_a.py", test_fetched=("devices(1); model('org/tiny')", NOTE))
    witness.write("tests/test_b.py", test_built=("devices(1); model('made')", NOTE))
    witness.write("tests/test_c.py", test_needs_none=("devices(0)", "signal('began')"))
    hub.fail("stall", file="model.safetensors")
    runs = [project.start() for _ in range(2)]
    wait_until(lambda: len(list(witness.folder.glob("began.*"))) == 2)
    wait_until(lambda: all("org/tiny" in run.output for run in runs))
    hub.heal()
    for run in runs:
        assert_passed(run.wait())
    assert hub.downloads == {("org/tiny", file): 1 for file in FILES}
    assert log.read_text() == "built\n"
    notes = [seen.notes for seen in witness.take() if seen.name == "test_fetched"]
    snapshot = f"{project.env['HF_HUB_CACHE']}/models--org--tiny/snapshots/{commit}"
    assert notes == [{"id": "org/tiny", "path": snapshot, "files": sorted(FILES)}] * 2

    Path(snapshot, "config.json").write_text("edited")
    project.write("vocabulary", "new")
    run = project.run()
    assert_passed(run)
    assert f"{snapshot}/config.json is replaced" in run.output
    assert "made is built again, since vocabulary changed" in run.output
    assert Path(witness.take_by_name()["test_built"].notes["path"], "first").read_text() == "new"


def test_the_choice_heeds_tier_and_group_and_only_chosen_models_are_fetched(project, witness, hub):
    project.declare("""
        l2 = Tier("l2", max_model_size="2GiB")
        gpu = Hardware("gpu", accelerator="H100", devices=1, memory="17GiB")
        models = [
            Model("org/gated", size="1MB", abilities={"chat"}, max_len=9000, gated=True),
            Model("org/hungry", size="2MB", abilities={"chat"}, max_len=9000, memory="40GiB"),
            Model("org/short", size="3MB", abilities={"chat"}, max_len=100, files=["*.json"]),
            Model("org/long", size="1GB", abilities={"chat"}, max_len=9000),
            Model("org/huge", size="9GB", abilities={"chat", "tools"}, max_len=9000),
            Model("org/draft", size="1MB"),
        ]
    """)
    project.devices("1xH100:17GiB")
    for name in ("gated", "hungry", "short", "long", "huge", "draft"):
        hub.add(f"org/{name}")
    witness.write(
        "tests/test_a.py",
        test_chat=("model(needs={'chat'})", NOTE),
        test_long=("model(needs={'chat'}, min_len=8192); model('org/draft')", NOTE),
        test_tools=("model(needs={'tools'})", NOTE),
        test_deselected="model('org/gated')",
        test_skipped="skip; model('org/gated')",
    )
    run = project.run("l2", "-k", "not deselected")
    seen = witness.take_by_name()
    assert (seen["test_chat"].notes["id"], seen["test_chat"].notes["files"]) == (
        "org/short",
        ["config.json"],
    )
    assert seen["test_long"].notes["id"] == "org/long"
    assert {repo for repo, _ in hub.downloads} == {"org/short", "org/long", "org/draft"}
    assert run.outcomes["test_tools"] == "error"
    assert_refused(run, "org/huge", "max_model_size", "org/short", "lacks tools")


def test_an_undeclared_model_is_an_error_before_any_test_runs(project, witness, hub):
    project.declare('l2 = Tier("l2")\ntiny = Model("org/tiny")')
    witness.write("tests/test_a.py", test_a="", test_b="model('org/tinny')")
    run = project.run()
    assert_refused(run, "org/tinny", "did you mean", "org/tiny", "tests/test_a.py")
    assert witness.take() == []
    assert hub.requests == []


def test_a_suites_models_come_ahead_and_others_on_demand_outside_the_timeout(project, hub):
    project.declare("""
        l2 = Tier("l2", test_timeout="3s")
        models = [Model("org/listed"), Model("org/late", abilities={"tools"}, max_len=8192)]
        unit = Suite("unit", paths=["tests"], models=["org/listed"])
    """)
    hub.add("org/listed")
    hub.add("org/late")
    hub.fail("slow", repo="org/late", file="model.safetensors", seconds=4)
    project.write(
        "tests/test_a.py",
        """
        import os, pathlib, pytest
        from concurrent.futures import ThreadPoolExecutor
        @pytest.fixture(scope="session")
        def server(models):
            cache = pathlib.Path(os.environ["HF_HUB_CACHE"])
            assert list(cache.glob("models--org--listed/snapshots/*/model.safetensors"))
            with ThreadPoolExecutor() as pool:
                asked = [pool.submit(models.get, needs={"tools"}, min_len=8192) for _ in range(3)]
            return asked[0].result()
        def test_a(server):
            assert (server.id, server.max_len) == ("org/late", 8192)
            assert (server.path / "model.safetensors").exists()
        """,
    )
    run = project.run()
    assert_passed(run)
    assert run.result["tiers"][0]["waits"]["fetch"] >= 3
    assert run.row("test_a")["seconds"] >= 0  # The wait is taken off once, not for each thread.


def test_the_tool_lists_fetches_and_verifies(project, hub):
    hub.add("org/tiny")
    project.declare('l2 = Tier("l2")\ntiny = Model("org/tiny", size="28MB")')
    listed = project.tool("models")
    assert_passed(listed)
    assert "missing" in listed.stdout
    assert hub.requests == []
    [facts] = json.loads(project.tool("models", "--fetch", "--json").stdout)["models"]
    weights = project.root / facts["path"] / "model.safetensors"
    assert weights.read_bytes() == FILES["model.safetensors"]
    weights.chmod(0o644)
    weights.write_bytes(bytes(len(FILES["model.safetensors"])))
    assert_refused(project.tool("models", "--verify"), "model.safetensors")
    fixed = project.tool("models", "--verify", "--fetch")
    assert_passed(fixed)
    assert f"{weights} is replaced" in fixed.stderr
    assert weights.read_bytes() == FILES["model.safetensors"]
