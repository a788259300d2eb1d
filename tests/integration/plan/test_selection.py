"""Which tests a session selects, and under whose settings."""

import pytest
from support.advising import facts
from support.shared_runs import once
from support.witness import Witness, assert_passed, assert_refused


@pytest.fixture
def witness(project):
    return Witness(project)


SETTINGS = """
    def level(name, letters):
        return dict(env={f"SEEN_{letter}": name for letter in letters})
    l2 = Tier("l2", marks="t or other", args=["--say=tier", "-k", "not tierword"],
              **level("tier", "ABCDE"))
    cpu = Hardware("cpu", marks="h", **level("hardware", "BCDE"))
    unit = Suite("unit", marks="s", args="--say=suite -k 'not suiteword'", **level("suite", "CDE"),
        hardware=[Target("cpu", args=["--say=target"], **level("target", "DE"))],
        parts=[Pytest(["tests"], marks="p", args=["--say=part"], **level("part", "E")),
               Pytest(["tests"], marks="p")])
"""
SAYING = """
    import pytest
    from witness import _witness, note
    def pytest_addoption(parser):
        parser.addoption("--say", action="append")
    @pytest.fixture(autouse=True)
    def saying(request, _witness):
        note(said=request.config.getoption("say"))
"""


def run_with_settings_at_every_level(project):
    witness = Witness(project)
    project.declare(SETTINGS)
    project.write("conftest.py", SAYING)
    marks = "thspc"
    lacking = {f"test_no_{mark}": ";".join(marks.replace(mark, "")) for mark in marks}
    named = {f"test_{word}word": ";".join(marks) for word in ("tier", "suite", "one", "two", "ok")}
    witness.write("tests/test_a.py", **lacking, **named)
    run = project.run("l2", "--say", "user", "-m", "c", "-k", "not oneword", "-knot twoword")
    assert_passed(run)
    return run, witness.take()


@pytest.fixture
def with_settings(tmp_path_factory):
    """A run of two parts that have settings at every level, and what its tests saw."""
    return once(tmp_path_factory, "settings", run_with_settings_at_every_level)[0]


def test_every_mark_expression_and_keyword_must_hold(with_settings):
    run, sightings = with_settings
    rows = [(row["id"], row["outcome"]) for row in run.rows]
    assert rows == [("tests/test_a.py::test_okword", "passed")] * 2
    assert [seen.name for seen in sightings] == ["test_okword"] * 2


def test_settings_merge_from_tier_to_part_and_parts_share_no_process(with_settings):
    run, sightings = with_settings
    assert sorted(row["part"] for row in run.rows) == [0, 1]
    first, second = sorted(sightings, key=lambda seen: seen.env["SEEN_E"])
    levels = [first.env[f"SEEN_{letter}"] for letter in "ABCDE"]
    assert levels == ["tier", "hardware", "suite", "target", "part"]
    assert first.notes["said"] == ["tier", "suite", "target", "part", "user"]
    assert second.notes["said"] == ["tier", "suite", "target", "user"]
    assert second.env["SEEN_E"] == "target"
    assert first.pid != second.pid
    assert (first.env["NOX_TIERS_TIER"], first.hardware) == ("l2", "cpu")


def test_an_included_suite_owns_its_tests_and_other_overlaps_run_twice(project, witness):
    project.declare("""
        l2 = Tier("l2")
        eagle = Suite("eagle", paths=["tests/test_a.py"], marks="head", env={"SEEN_BY": "eagle"})
        spec = Suite("spec", paths=["tests"], includes=["eagle"], env={"SEEN_BY": "spec"},
                     split=False)
        other = Suite("other", paths=["tests"], marks="ngram", env={"SEEN_BY": "other"})
    """)
    witness.write("tests/test_a.py", test_head="head", test_rest="", test_ngram="ngram")
    expected = [
        ("test_head", "eagle"),
        ("test_ngram", "other"),
        ("test_ngram", "spec"),
        ("test_rest", "spec"),
    ]
    run = project.run()
    assert_passed(run)
    assert sorted((row["id"].split("::")[-1], row["suite"]) for row in run.rows) == expected
    assert sorted((seen.name, seen.env["SEEN_BY"]) for seen in witness.take()) == expected


QUICK_TESTS = """
    import os, pytest
    QUICK = "QUICK" in os.environ
    @pytest.mark.parametrize("x", ["a"] if QUICK else ["a", "b"])
    def test_more(x): assert x == "a"
    @pytest.mark.skipif(QUICK, reason="quick")
    def test_skips(): assert False
    @pytest.mark.parametrize("size", [1 if QUICK else 2], ids=["size"])
    def test_same_id(size): assert size == 1
"""


def test_a_suite_runs_all_that_the_setup_of_an_included_one_leaves_out(project):
    project.declare("""
        l2 = Tier("l2")
        full = Suite("full", paths=["tests"], includes=["smoke"])
        smoke = Suite("smoke", paths=["tests"], setup="export QUICK=1", exclusive="run")
    """)
    project.write("tests/test_a.py", QUICK_TESTS)
    skip = "import os, pytest\nif {}: pytest.skip(allow_module_level=True)\ndef test_b(): assert 0"
    project.write("tests/test_b.py", skip.format("'QUICK' in os.environ"))
    project.write("tests/test_c.py", skip.format(True))
    rows = project.run().rows
    of_full = {row["id"]: row["outcome"] for row in rows if row["suite"] == "full"}
    names = ["test_more[b]", "test_skips", "test_same_id[size]"]
    ids = [*(f"tests/test_a.py::{name}" for name in names), "tests/test_b.py::test_b"]
    assert of_full == dict.fromkeys(ids, "failed")
    planned = {job["suite"]: job["tests"] for job in facts(project, "plan")["jobs"]}
    assert planned["full"] == ids


SKIPS_AS_IT_RUNS = """
    import os, pytest
    import engine
    def test_plain(): pass
    def test_skips():
        if "QUICK" in os.environ: pytest.skip("quick")
        assert engine.answer() == 1
    def test_xfails():
        if "QUICK" in os.environ: pytest.xfail("quick")
    @pytest.mark.xfail(strict=True)
    def test_expected(): assert False
"""


def test_a_suite_runs_what_an_included_one_skips_as_it_runs(project):
    project.declare("""
        l2 = Tier("l2")
        full = Suite("full", paths=["tests"], includes=["smoke"], sources=["engine.py"])
        smoke = Suite("smoke", paths=["tests/test_a.py"], env={"QUICK": "1"}, sources=["engine.py"])
    """)
    project.write("tests/test_a.py", SKIPS_AS_IT_RUNS)
    project.write("tests/test_b.py", "def test_own(): pass")
    project.write("engine.py", "def answer(): return 1")
    project.write(".gitignore", "__pycache__")
    project.devices("1xH100:80GiB")

    def of_full(*arguments):
        run = project.run("l2", *arguments)
        rows = (row for row in run.rows if row["suite"] == "full")
        return run, {row["id"].partition("::")[2]: row["outcome"] for row in rows}

    passes = dict.fromkeys(["test_own", "test_skips", "test_xfails"], "passed")
    first, outcomes = of_full("--record-usage")
    assert (first.returncode, outcomes) == (0, passes)
    assert of_full("--reproduce", first.out)[1] == passes
    project.write("engine.py", "def answer(): return 2")
    assert of_full("--select=usage")[1] == {"test_skips": "failed"}
    red, outcomes = of_full("--serial")
    assert outcomes == passes | {"test_skips": "failed"}
    assert of_full("--resume", red.out)[1] == outcomes


def test_paths_are_folders_files_globs_or_ids_and_arguments_narrow_them(project, witness):
    project.declare("""
        l2 = Tier("l2")
        unit = Suite("unit", paths=["./tests/deep/", "tests/**/test_g*.py", "tests/deep/test_d.py",
                                    "tests/test_ids.py::test_p[a b]", "tests/test_ids.py::test_q"],
                     parallel=1)
    """)
    witness.write("tests/deep/test_d.py", test_d="")
    witness.write("tests/deeper/test_e.py", test_e="")
    witness.write("tests/x/y/test_glob.py", test_g="", test_h="")
    project.write(
        "tests/test_ids.py",
        """
        import pytest
        @pytest.mark.parametrize("x", ["a b", "c"])
        def test_p(x): pass
        def test_q(): pass
        def test_qq(): pass
        """,
    )
    assert_passed(project.run())
    assert witness.take_names() == ["test_d", "test_g", "test_h", "test_p[a b]", "test_q"]
    absolute = project.root / "tests/test_ids.py"
    assert_passed(project.run("l2", "tests/x/y/test_glob.py::test_h", absolute, "tests/deeper"))
    assert witness.take_names() == ["test_h", "test_p[a b]", "test_q"]


def test_a_test_id_that_matches_nothing_is_not_green(project, witness):
    witness.write("tests/test_a.py", test_a="", test_b="")
    run = project.run("l2", "tests/test_a.py::test_a", "tests/test_a.py::test_gone")
    assert_refused(run, "test_gone")
    project.declare("""
        l2 = Tier("l2")
        unit = Suite("unit", paths=["tests/test_a.py::test_a", "tests/test_a.py::test_gone"])
    """)
    assert_refused(project.run(), "test_gone")


def test_a_command_is_one_test_and_a_suite_may_have_its_own_folder(project, witness):
    project.devices("4xH100:80GiB")
    project.declare("""
        l2, l3 = Tier("l2"), Tier("l3")
        demo = Suite("demo", cwd="examples", env={"WHO": "suite"}, parts=[
            Pytest(["tests"]),
            Command('echo "$WHO $NOX_TIERS_TIER $CUDA_VISIBLE_DEVICES" > said', name="chat",
                    devices=2),
            Command("false | true\\ntouch went_on", name="pipe"),
            Command("touch later", name="later", tiers=["l3"]),
        ])
    """)
    examples = project.write("examples/keep", "").parent
    witness.write("tests/test_a.py", test_a="")
    run = project.run()
    assert run.outcomes == {"test_a": "passed", "chat": "passed", "pipe": "failed"}
    assert run.row("test_a")["id"] == "tests/test_a.py::test_a"
    assert [seen.cwd for seen in witness.take()] == [str(examples)]
    assert sorted(path.name for path in examples.iterdir()) == ["keep", "said"]
    who, tier, mask = (examples / "said").read_text().split()
    assert (who, tier, len(mask.split(","))) == ("suite", "l2", 2)
    assert run.row("chat")["devices"] == mask.split(",")


@pytest.mark.parametrize("arguments", [["-k", "nothing"], ["-k", "skipped or gpu"]], ids=str)
def test_a_run_in_which_nothing_ran_is_not_green(project, witness, arguments):
    witness.write(
        "tests/test_a.py", test_a="", test_skipped="skip", test_gpu="devices(1,cpu=False)"
    )
    run = project.run("l2", *arguments)
    assert_refused(run)
    assert run.result["status"] != "passed"


def test_a_module_that_skips_itself_or_cannot_import_is_a_row(project, witness):
    witness.write("tests/test_a.py", test_a="")
    project.write("tests/test_skips.py", "import pytest\npytest.importorskip('absent_module')")
    project.write("tests/test_broken.py", "import absent_module")
    run = project.run()
    assert run.returncode not in (0, 75)
    assert run.outcomes == {
        "test_a": "passed",
        "tests/test_skips.py": "skipped",
        "tests/test_broken.py": "error",
    }
    assert "absent_module" in run.output


def test_an_empty_part_is_excused_only_by_what_took_one_of_its_files_away(project):
    project.declare("""
        l2 = Tier("l2", args=["--ignore=docs", "--ignore=tests/a/test_slow.py"])
        excused = Suite("excused", paths=["tests/a"], args=["-k", "slow"])
        renamed = Suite("renamed", cwd="tests/b", args=["-k", "gone"])
        fine = Suite("fine", parts=[Command("true", name="fine")])
    """)
    for name in ("a/test_a", "a/test_slow", "b/unit/test_b"):
        project.write(f"tests/{name}.py", "def test_it(): pass")
    run = project.run("l2", "tests/a", "tests/b/unit", "fine::fine")
    assert_refused(run, "check the suite's marks and args")
    assert [fault["part"][1] for fault in run.result["faults"]] == ["renamed"]


def test_a_failure_is_resumed_after_the_file_that_caused_it(project, witness):
    project.declare('l2 = Tier("l2")\nunit = Suite("unit", parallel=1, split=False)')
    witness.write("tests/test_a.py", test_sets=("", "os.environ['POLLUTED'] = '1'"))
    witness.write("tests/test_b.py", test_breaks=("", "assert 'POLLUTED' not in os.environ"))
    witness.write("tests/test_c.py", test_later="")
    first = project.run()
    witness.take()
    assert_refused(second := project.run("l2", "--resume", first.out))
    assert second.outcomes["test_breaks"] == "failed"
    assert [seen.name for seen in witness.take()] == ["test_sets", "test_breaks"]
