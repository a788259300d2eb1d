"""Each project has one problem. A tool names it, and following the advice removes it."""

import re

from support.advising import edit, facts, users_files, write_timings

MODELS = """
l2 = Tier("l2", on="pull_request")
large = Model("org/large", path="weights", size="16GB", abilities={"generate"}, max_len=8192)
tiny = Model("org/tiny", path="weights", size="16MB", abilities={"generate"}, max_len=512)
"""


def test_a_large_model_gives_way_to_a_tiny_one(project):
    project.declare(MODELS)
    project.write("weights/config.json", "{}")
    project.write(
        "tests/test_chat.py",
        """
        import pytest
        @pytest.mark.model("org/large")
        def test_greeting(model): pass
        @pytest.mark.model(needs={"generate"}, min_len=4096)
        def test_long(model): pass
        """,
    )
    write_timings(project, "local", {"tests/test_chat.py::test_greeting": 300})
    [advice] = facts(project, "advise")["advice"]
    assert (advice["kind"], advice["tests"]) == ("swap", ["tests/test_chat.py::test_greeting"])
    assert 4.9 < advice["minutes"] < 5
    assert "nox -s l2 -- --swap-model org/large=org/tiny" in advice["edit"]

    mark = re.search(r"@pytest.*", advice["edit"])[0]
    edit(project, "tests/test_chat.py", '@pytest.mark.model("org/large")', mark)
    assert facts(project, "advise")["advice"] == []


def test_a_swap_that_breaks_one_test_and_misses_another_is_repaired(project):
    project.declare(MODELS)
    project.write("weights/config.json", "{}")
    project.write(
        "tests/test_chat.py",
        """
        import pytest
        @pytest.mark.model("org/large")
        def test_long(model): assert model.max_len > 4000
        def test_fixed(): str(object=dict(model="org/large"))
        """,
    )
    assert project.run().returncode == 0
    swapped = project.run("l2", "--swap-model", "org/large=org/tiny")
    assert re.search(r"test_long +passed +\S+ +failed", swapped.stdout), swapped.output
    missed, broken = swapped.result["notes"]
    assert re.search("cannot reach 1 test.*::test_fixed$", missed)
    assert re.search(r"max_len of 512, not 8192 \(min_len=\).*::test_long$", broken)
    assert "::test_fixed" in swapped.stdout

    project.write(
        "tests/test_chat.py",
        """
        import pytest
        @pytest.mark.model(needs={"generate"}, min_len=4096)
        def test_long(model): assert model.max_len > 4000
        @pytest.mark.model(needs={"generate"})
        def test_fixed(model): assert model.id == "org/tiny"
        """,
    )
    assert project.run().returncode == 0


def test_a_small_step_joins_its_neighbour(project):
    project.declare(
        """
        l2 = Tier("l2", on="pull_request", budget="10m")
        h100 = Hardware("h100", accelerator="H100", memory="80GiB", queue="q", startup="4m")
        spec = ["tests/spec"]  # Suites with the same paths share a collection, which saves time.
        eagle = Suite("eagle", paths=spec, args=["-k", "eagle"])
        ngram = Suite("ngram", paths=spec, args=["-k", "ngram"])
        full = Suite("full", paths=spec, args=["-k", "full"])
        image = Suite("image", paths=spec, args=["-k", "image"], step={"image": "other"})
        far = Suite("far", paths=["tests/test_far.py"])
        """
    )
    seconds = {"spec/test_eagle": 20, "spec/test_ngram": 400, "spec/test_full": 590}
    seconds |= {"spec/test_image": 300, "test_far": 250}
    for name in seconds:
        project.write(f"tests/{name}.py", "def test_a(): pass")
    write_timings(project, "h100", {f"tests/{n}.py::test_a": s for n, s in seconds.items()})
    said = project.tool("advise").stdout
    assert "1. include: saves 4.00 machine minutes a run" in said
    assert "eagle has 20s of tests on h100, whose machines take 4m to start" in said
    assert 'Add "eagle" to the includes= of Suite("ngram").' in said

    edit(project, "sessions/ci.py", 'Suite("ngram",', 'Suite("ngram", includes=["eagle"],')
    assert facts(project, "advise")["advice"] == []


def test_a_slow_file_is_split_between_two_tiers_from_a_machine_with_no_gpu(project):
    project.declare(
        """
        l2 = Tier("l2", marks="core", budget="10m", args=[])
        l3 = Tier("l3", marks="advanced", includes=["l2"], budget="1h")
        h100 = Hardware("h100", accelerator="H100", memory="80GiB", queue="q")
        """
    )
    project.write(
        "tests/test_slow.py",
        """
        import pytest
        pytestmark = pytest.mark.core
        @pytest.mark.parametrize("size", [1, 2, 3])
        @pytest.mark.parametrize("dtype", ["a", "b", "c"])
        def test_grid(size, dtype): pass
        def test_alone(): pass
        """,
    )
    seconds = {f"tests/test_slow.py::test_grid[{d}-{s}]": 100 for d in "abc" for s in "123"}
    write_timings(project, "h100", seconds | {"tests/test_slow.py::test_alone": 120})
    advice, packing = facts(project, "advise")["advice"]
    assert (advice["kind"], len(advice["tests"])) == ("move", 5)
    assert (packing["kind"], len(packing["tests"])) == ("auto", 10)
    assert 'devices="auto"' in packing["edit"]
    assert re.search(r"l2 takes 17m\S* in the step tests on h100, .* 10m", advice["finding"])
    assert "6 of 6 parameter values" in advice["finding"]

    lines = "".join(re.findall(r"'--deselect.*", advice["edit"]))
    edit(project, "sessions/ci.py", "args=[]", f"args=[{lines}]")
    assert [each["kind"] for each in facts(project, "advise")["advice"]] == ["auto"]
    [moved] = facts(project, "plan", advice["tests"][0])["tests"]
    assert moved["runs_in"] == ["l3: tests on h100"]
    assert moved["not_in"] == {"l2: tests on h100": "removed by --deselect"}
    project.devices("1xH100:80GiB")
    ran = {row["id"] for row in project.run().rows}
    assert ran & set(seconds) == set(seconds) - set(advice["tests"])


def test_uncovered_hardware_gets_a_smoke_test_and_the_project_is_then_healthy(project):
    project.declare(
        """
        l2 = Tier("l2", on="pull_request", budget="10m")
        nightly = Tier("nightly", on="schedule")
        l4 = Hardware("l4", accelerator="L4", memory="24GiB", queue="l4")
        b200 = Hardware("b200", accelerator="B200", devices=2, memory="180GiB", queue="b200")
        core = Suite("core", paths=["tests"], hardware=["l4", Target("b200", optional=True)])
        """
    )
    project.write("tests/test_a.py", "def test_a(): pass")
    write_timings(project, "l4", {"tests/test_a.py::test_a": 30})
    [finding] = facts(project, "audit", "--quick", status=1)["findings"]
    assert (finding["kind"], finding["subject"]) == ("optional_only", "b200")
    assert "2 optional or scheduled jobs" in finding["problem"]

    suite = re.search(r"Suite\(.*", finding["remedy"])[0].replace("...", '"tests/test_a.py"')
    project.write("sessions/smoke.py", f"from nox_tiers import Suite\nsmoke = {suite}")
    before = users_files(project)
    audit = project.tool("audit")
    assert (audit.returncode, audit.stdout) == (0, "0 findings\n")
    assert project.tool("advise").stdout == "Nothing to advise.\n"
    assert users_files(project) == before
