"""Selection by usage, from the command line and through whole builds."""

import gzip
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.advising import edit, facts, write_timings
from support.fake_agent_build import Build
from support.fake_agent_tools import MERGE, PULL_REQUEST, call, load
from support.shared_runs import copy_of, once
from support.traps import chosen

from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.stored import read_usage, write_usage
from nox_tiers.usage.tracing import log
from nox_tiers.usage.tree import Tree

UPLOAD = "nox -s pipeline | buildkite-agent pipeline upload"
RECORD = ".nox-tiers/usage.json.gz"
ENGINE = "def add(): return 1\ndef cut(): return 1\ndef unused(): return 1\n"
FOUR = {"NOX_TIERS_DEVICES": "4xH100:80GiB"}
HOST_TEST = "import engine, os\ndef test_host(): assert engine.cut() and not os.getenv('SICK')"

ODD_TESTS = """
    import os, subprocess
    from unittest.mock import mock_open, patch
    def test_mocked():
        with patch("builtins.open", mock_open()) as opened, patch("os.stat") as stat:
            subprocess.run(["true", __file__])
        assert not opened.called and not stat.called
    def test_nowhere(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        tmp_path.rmdir()
        assert eval(compile("1", "relative.py", "eval"), {})
"""


def commit(project):
    project.git("add", "-A")
    project.git("commit", "-qm", "A change")


def write_engine(project):
    project.declare("""
        l2 = Tier("l2", select="usage", ignore=["*.md"])
        s = Suite("s", paths=["tests"], sources=["engine"], parallel=1)
    """)
    project.write(".gitignore", "__pycache__")
    project.write("engine/__init__.py", ENGINE)
    for name in ("add", "cut"):
        text = f"import engine\ndef test_{name}(): assert engine.{name}() == 1\n"
        project.write(f"tests/test_{name}.py", text)
    project.git("init", "-qb", "main")
    commit(project)


@pytest.fixture
def engine(project):
    write_engine(project)
    return project


def install_tinylib(project, version):
    packages = project.scratch / f"packages-{version}"
    (packages / f"tinylib-{version}.dist-info").mkdir(parents=True)
    project.env["PYTHONPATH"] = str(packages)


def record_engine(project):
    write_engine(project)
    install_tinylib(project, "1.0")
    project.write("tests/test_host.py", HOST_TEST)
    for name in ("engine/table.bin", "engine/gone.py", "README.md"):
        project.write(name, "1")
    (project.root / "engine/__init__.py").chmod(0o755)
    commit(project)
    return project.run("l2", "--select=usage", "--record-usage")


@pytest.fixture
def recorded(tmp_path_factory, tmp_path):
    """A copy of the engine, with test_host as a third test, whose usage has been recorded."""
    run, original = once(tmp_path_factory, "engine", record_engine)
    assert run.returncode == 0, run.output
    assert "3 selected: no usage is recorded yet" in run.output
    project = copy_of(original, tmp_path)
    install_tinylib(project, "1.0")
    yield project
    project.close()


def selected(project):
    """Return the names of the recorded tests that a change reaches, without collecting."""
    choice = chosen(project)
    assert not choice.everything
    return {test.split("::")[1] for test in choice.runs}


def break_add(project):
    edit(project, "engine/__init__.py", "def add(): return 1", "def add(): return 22")


def reasons(project):
    [job] = facts(project, "plan", "--tier=l2", "--select=usage")["jobs"]
    return {test.split("::")[1]: why for test, why in job["by_usage"]["reasons"].items()}


def test_a_record_of_other_packages_leaves_no_test_out(recorded):
    install_tinylib(recorded, "2.0")
    run = recorded.run("l2", "--select=usage")
    assert list(run.outcomes.values()) == ["passed"] * 3
    assert "the installed packages differ" in run.output


def test_a_change_runs_the_tests_that_it_reaches_and_those_that_are_new_or_failed(recorded):
    edit(recorded, "engine/__init__.py", "def add():", "# Why.\ndef add(  ):")
    run = recorded.run("l2", "--changed=main")
    assert (run.returncode, run.rows) == (0, [])
    assert "3 left out" in run.output

    recorded.git("checkout", ".")
    break_add(recorded)
    recorded.write("tests/test_new.py", "def test_new(): pass")
    run = recorded.run("l2", "--changed=main")
    assert (run.returncode, run.outcomes) == (1, {"test_add": "failed", "test_new": "passed"})
    for words in ("2 of 4 tests left out", "the record is", "add in engine/__init__.py changed"):
        assert words in run.output
    assert "1 selected: it has no record" in run.output
    assert "2 of 4 tests left out" in (run.out / "report.html").read_text()
    assert "test_cut" not in (run.out / "junit.xml").read_text()
    looked_up = recorded.tool("plan", "tests/test_cut.py::test_cut")
    assert "usage would leave it out now" in looked_up.stdout

    recorded.write("engine/__init__.py", ENGINE)
    assert chosen(recorded).runs == {"tests/test_add.py::test_add": "it failed last time"}


def test_a_group_runs_whole_unless_only_a_test_that_still_skips_is_selected(engine):
    group = """
        import pytest, unittest
        pytestmark = pytest.mark.xdist_group("NAME")
        class TestNAME(unittest.TestCase):
            @unittest.skipIf(1 == 1, "no card")
            def test_skips_NAME(self): pass
        @pytest.mark.skipif(2 == 3, reason="no card")
        def test_first_NAME(): pass
        def test_second_NAME(): pass
    """
    for name in "ABC":
        engine.write(f"tests/test_{name}.py", group.replace("NAME", name))
    engine.run("l2", "--record-usage")
    edit(engine, "tests/test_B.py", "1 == 1", "1 == 0")
    edit(engine, "tests/test_C.py", "2 == 3", "2 == 2")
    whole = {prefix + name for prefix in ("Test", "test_first_", "test_second_") for name in "BC"}
    assert reasons(engine).keys() == {"TestA", *whole}


def test_an_old_record_is_safe_and_a_partial_one_replaces_only_its_tests(recorded):
    edit(recorded, "engine/__init__.py", "def add(): return 1", "def add(): return unused()")
    commit(recorded)
    edit(recorded, "engine/__init__.py", "def unused(): return 1", "def unused(): return +1")
    assert selected(recorded) == {"test_add"}

    assert recorded.run("l2", "--changed=main", "--record-usage").outcomes == {"test_add": "passed"}
    assert (selected(recorded), len(chosen(recorded).left_out)) == (set(), 3)
    recorded.write("engine/__init__.py", "def add(): return unused()\ndef unused(): return 3")
    assert selected(recorded) == {"test_add", "test_cut", "test_host"}


def test_recording_again_keeps_only_the_outlines_that_todays_rules_made(recorded):
    edit(recorded, "sessions/ci.py", ', select="usage"', "")
    usage = read_usage(recorded.root / RECORD)
    marked = {
        key: replace(outline, digest="kept", rules=RULES if "engine/" in key else RULES - 1)
        for key, outline in usage.outlines.items()
    }
    write_usage(recorded.root / RECORD, replace(usage, outlines=marked))

    outlines = read_usage(recorded.run("l2", "--record-usage").out / "usage.json.gz").outlines
    kept = [key.partition("@")[0] for key, outline in outlines.items() if outline.digest == "kept"]
    assert (kept, len(outlines)) == (["engine/__init__.py"], 4)


def test_what_python_cannot_trace_falls_back_to_sources_and_says_why(recorded):
    for change, why in [
        ("echo 2 > README.md", None),
        ("echo 2 > engine/table.bin", "engine/table.bin changed, and no record names it"),
        ("touch engine/new.py", "engine/new.py is new since the record"),
        ("rm engine/gone.py", "engine/gone.py is gone since the record"),
        ("echo '(' >> engine/__init__.py", "engine/__init__.py cannot be read as Python"),
        ("chmod -x engine/__init__.py", "engine/__init__.py is no longer executable"),
    ]:
        subprocess.run(change, shell=True, cwd=recorded.root, check=True)
        assert list(chosen(recorded).runs.values()) == ([why] * 3 if why else [])
        recorded.git("checkout", ".")
        recorded.git("clean", "-f")


def test_usage_narrows_only_what_no_declaration_and_no_library_may_need(engine):
    engine.declare("""
        l2 = Tier("l2", select="usage", sources=["Dockerfile"])
        cpu = Hardware("cpu", runs_on="ubuntu-latest")
        s = Suite("s", paths=["tests"], sources=["engine"], parallel=1, owners=["@a"])
    """)
    engine.write(".gitignore", "__pycache__\nsite-packages")
    engine.write("pytest.ini", "[pytest]\npythonpath = . site-packages")
    engine.write("site-packages/lib.py", "def f():\n    from engine import N\n    return N")
    engine.write("engine/__init__.py", ENGINE + "N = 1\n")
    opened = ("Dockerfile", "versions.env", "pytest.ini")
    for name in opened[:2]:
        engine.write(name, "")
    engine.write(
        "tests/test_lint.py",
        f"""
        def test_lint():
            for name in {opened}: open(name).close()
        def test_library():
            import lib
            assert lib.f() == 1
        """,
    )
    commit(engine)
    assert engine.run("l2", "--record-usage").returncode == 0
    break_add(engine)
    assert list(chosen(engine).runs) == ["tests/test_add.py::test_add"]
    for file, text in [
        *((name, (engine.root / name).read_text() + "\n# new") for name in opened),
        ("engine/__init__.py", ENGINE + "N = 2"),
        ("engine/__init__.py", ENGINE),
    ]:
        engine.git("checkout", ".")
        engine.write(file, text)
        assert len(chosen(engine).runs) == 4, file

    engine.git("checkout", ".")
    edit(engine, "sessions/ci.py", '"@a"', '"@b"')
    assert len(engine.run("l2", "--changed=main").rows) == 4
    printed = call(engine, "pipeline", "--github", "--tier=l2", "--changed=main").stdout
    assert [each["select"] for each in json.loads(printed)["include"]] == [""]


def test_a_shadow_runs_all_and_names_what_it_would_have_missed(recorded):
    edit(recorded, "sessions/ci.py", '"usage"', '"shadow"')
    commit(recorded)
    break_add(recorded)
    run = recorded.run("l2", "--changed=main", env={"SICK": "1"})
    assert run.outcomes == {"test_add": "failed", "test_cut": "passed", "test_host": "failed"}
    assert "it would have left out 2 of 3 tests" in run.output
    assert run.result["savings"]["missed"] == ["tests/test_host.py::test_host"]
    history = json.loads(call(recorded, "report", "--history", "--json").stdout)
    assert history["selection"]["missed"][0].startswith("tests/test_host.py::test_host")


def test_recording_outlasts_a_damaged_or_newer_record_mocks_and_a_deleted_folder(engine):
    engine.write("tests/test_odd.py", ODD_TESTS)
    engine.write(RECORD, "").write_bytes(newer := gzip.compress(b'{"format": 99}'))
    run = engine.run("l2", "--select=usage", "--record-usage")
    assert (run.returncode, list(run.outcomes.values())) == (0, ["passed"] * 4)
    assert f"4 selected: {RECORD} cannot be read" in run.output
    assert [each.read_bytes() for each in engine.root.glob(".nox-tiers/*.unreadable")] == [newer]
    whole = (engine.root / RECORD).read_bytes()
    (engine.root / RECORD).write_bytes(whole[: len(whole) // 2])
    assert chosen(engine).everything == f"{RECORD} cannot be read"


def test_recording_works_beside_coverage_a_preload_and_a_server_from_setup(engine):
    engine.declare("""
        l2 = Tier("l2", select="usage")
        warm = Environment("warm", system=True, preload=["engine"])
        s = Suite("s", paths=["tests"], sources=["engine"], environment="warm", parallel=1,
                  env={"PYTHONPATH": "."}, args=["--cov=engine"],
                  setup=["$PYTHON -c 'import engine; engine.served()'"])
    """)
    engine.env["PYTHON"] = sys.executable
    more = "def served(): return 1\ndef early(): return 1\nEARLY = early()\n"
    engine.write("engine/__init__.py", ENGINE + more)
    run = engine.run("l2", "--record-usage")
    assert (run.returncode, selected(engine)) == (0, set()), run.output
    assert len(chosen(engine).left_out) == 2
    assert re.search(r"engine/__init__.py +6 +4 ", run.stdout)  # the two that the tests call
    both = {"test_add", "test_cut"}
    for name, expected in {"add": {"test_add"}, "served": both, "early": both}.items():
        changed = (ENGINE + more).replace(f"{name}(): return 1", f"{name}(): return 2")
        engine.write("engine/__init__.py", changed)
        assert selected(engine) == expected


def test_a_step_takes_a_machine_for_what_only_collection_can_tell(engine):
    engine.declare("""
        l2 = Tier("l2", select="usage")
        cpu = Hardware("cpu", runs_on="ubuntu-latest")
        s = Suite("s", paths=["tests"], sources=["engine"], environment="e", parallel=1,
                  args=["-opython_files=test_*.py check_*.py"])
        e = Environment("e", install=["-r", "needs.txt"])
    """)
    engine.write("needs.txt", "")
    engine.write("tests/check_b.py", "def test_b(): open('needs.txt').close()\n")
    engine.write("engine/__init__.py", ENGINE + "from .more import *\n")
    more = "__all__ = ['old']\nN = 1\ndef old(): pass\ndef other(x=N): return x\n"
    engine.write("engine/more.py", more)
    commit(engine)
    assert engine.run("l2", "--record-usage", nox_args=["--no-venv"]).returncode == 0
    for file, old, new, runs in [
        ("engine/more.py", "return x", "return -x", False),
        ("engine/more.py", "N = 1", "M = 1", True),
        ("engine/more.py", "def old(): pass", "", True),
        ("engine/more.py", "return x", "return await x", True),
        ("tests/check_b.py", "\n", "\ndef test_new(): pass", True),
    ]:
        edit(engine, file, old, new)
        printed = call(engine, "pipeline", "--github", "--tier=l2", "--changed=main").stdout
        assert len(json.loads(printed)["include"]) == runs, new
        engine.git("checkout", ".")
    engine.write("needs.txt", "torch")
    assert len(chosen(engine).runs) == 3


def test_the_starter_of_a_made_wheel_is_that_of_a_built_one():
    assert Path(log.__file__).with_name("nox_tiers.pth").read_text() == log.STARTER


def test_a_merge_records_and_a_pull_request_takes_only_the_machines_that_it_needs(engine):
    engine.declare(f"""
        l2 = Tier("l2", on="pull_request", select="usage", budget="100s")
        l3 = Tier("l3", on="merge", includes=["l2"], record_usage=True)
        cpu = Hardware("cpu", queue="cpu", runs_on="ubuntu-latest", devices=1)
        a = Suite("a", paths=["tests/test_add.py"], sources=["engine"], shards="auto", parallel=1)
        c = Suite("c", paths=["tests/test_cut.py"], sources=["engine"])
        history = History({str(engine.scratch / "store")!r})
    """)
    with (engine.root / "tests/test_add.py").open("a") as file:
        file.write("def test_b(): pass\ndef test_c(): pass\n")
    tests = [f"tests/test_add.py::test_{name}" for name in ("add", "b", "c")]
    write_timings(engine, "cpu", dict.fromkeys(tests, 60))
    commit(engine)
    assert facts_of_github(engine) == [("l2_a_cpu", 3, "usage")] * 3 + [("l2_c_cpu", 1, "usage")]
    merge = Build(engine, **MERGE).start(UPLOAD)
    assert merge.statuses("l3_verdict") == [0], merge.logs

    engine.git("switch", "-qc", "topic")
    break_add(engine)
    commit(engine)
    assert facts_of_github(engine) == [("l2_a_cpu", 1, "usage")]
    request = Build(engine, **PULL_REQUEST).start(UPLOAD)
    ran = [(job.key, job.status) for job in request.jobs]
    assert ran == [("upload", 0), ("l2_a_cpu", 1), ("l2_verdict", 1)], request.logs
    result = request.result("l2_verdict")
    assert ([row["id"] for row in result["tests"]], result["faults"]) == (tests[:1], [])
    assert result["comparison"]["vanished"] == []
    for words in ("3 of 4 tests left out", "nothing that its tests used has changed"):
        assert words in request.annotation[1] + request.log("upload")


def test_sizes_take_a_machine_when_a_test_may_have_moved_between_them(engine):
    engine.declare("""
        l2 = Tier("l2", on="pull_request", select="usage", marks="not slow")
        l3 = Tier("l3", on="merge", includes=["l2"], record_usage=True, marks="big")
        one = Hardware("one", accelerator="H100", queue="one", runs_on="one")
        four = Hardware("four", accelerator="H100", devices=4, queue="four", runs_on="four")
        s = Suite("s", paths=["tests"], sources=["engine"], hardware=[one, four], devices=1,
                  parallel=1)
    """)
    engine.write("engine/cases.json", "[1]")
    engine.write(
        "tests/test_wide.py",
        """
        import engine, json, pytest
        @pytest.mark.devices(engine.cut())
        def test_moves(): pass
        @pytest.mark.parametrize("n", json.load(open("engine/cases.json")))
        def test_case(n): pass
        @pytest.mark.slow
        def test_slow(): pass
    """,
    )
    commit(engine)
    merge = engine.run("l3", env=FOUR)
    assert merge.returncode == 0, merge.output

    for file, old, new, groups in [
        ("engine/__init__.py", "def add(): return 1", "def add(): return 2", {"one"}),
        ("engine/__init__.py", "def cut(): return 1", "def cut(): return 2", {"one", "four"}),
        ("engine/cases.json", "[1]", "[1, 2]", {"one", "four"}),
        ("sessions/ci.py", '"not slow"', '"not slower"', {"one", "four"}),
        ("sessions/ci.py", "[one, four]", "[four]", {"four"}),
    ]:
        edit(engine, file, old, new)
        printed = call(engine, "pipeline", "--github", "--tier=l2", "--changed=main").stdout
        assert {each["hardware"] for each in json.loads(printed)["include"]} == groups, new
        engine.git("checkout", ".")

    engine.git("switch", "-qc", "topic")
    edit(engine, "engine/__init__.py", "def add", "# Why.\ndef add")
    commit(engine)
    request = Build(engine, **PULL_REQUEST).start(UPLOAD)
    assert [(job.key, job.status) for job in request.jobs] == [("upload", 0), ("l2_verdict", 0)]
    for words in ("4 of 4 tests left out", "the record is"):
        assert words in request.annotation[1]

    # A size that takes a machine for a doubt may find that all tests are another's.
    alone = engine.run("l2", "--hardware=four", "--select=usage", env=FOUR)
    assert call(engine, "report", alone.out, "--tier=l2", "--held=l2_s_one").returncode == 0


def test_resuming_runs_what_failed_and_counts_each_test_once(recorded):
    failed = recorded.run(env={"SICK": "1"})
    recorded.run("l2", "--lf")
    assert selected(recorded) == set()
    resumed = recorded.run("l2", "--select=usage", "--resume", failed.out)
    assert resumed.outcomes == {"test_add": "passed", "test_cut": "passed", "test_host": "flaky"}
    assert "PASSED (2 passed, 1 flaky)" in resumed.output


def facts_of_github(project):
    """Return GitHub's matrix: on a branch for its changes, and on main for a change to `add`."""
    is_main = project.git("branch", "--show-current").strip() == "main"
    if is_main:
        break_add(project)
    printed = call(project, "pipeline", "--github", "--tier=l2", "--changed=main").stdout
    project.git("checkout", ".")
    return [(e["step"], e["shards"], e["select"]) for e in json.loads(printed)["include"]]


def test_shards_agree_on_what_is_left_out_and_a_lost_one_is_red(recorded):
    def shard(number):
        return recorded.run("l2", "--select=usage", f"--shard-id={number}", "--num-shards=2")

    edit(recorded, "engine/__init__.py", "def cut(): return 1", "def cut(): return +1")
    first, second = shard(0), shard(1)
    assert (len(first.rows), len(second.rows)) == (1, 1)
    report = call(recorded, "report", "--json", first.out, second.out)
    joined = json.loads(report.stdout)
    assert (report.returncode, len(joined["tests"]), joined["savings"]["held"]) == (0, 2, 1)
    assert call(recorded, "report", first.out).returncode == 1

    # A shard that goes by another record has left out tests that nobody ran.
    usage = read_usage(recorded.root / RECORD)
    of_today = dict.fromkeys(usage.trees, Tree(load(recorded.root), None).files)
    write_usage(recorded.root / RECORD, replace(usage, trees=of_today))
    other = shard(1)
    assert other.rows == []
    assert call(recorded, "report", first.out, other.out).returncode == 1


def test_a_file_that_a_library_keeps_counts_for_the_later_tests(project):
    project.declare("""
        l2 = Tier("l2", select="usage")
        s = Suite("s", paths=["tests"], sources=["data"], parallel=1)
    """)
    project.write(
        "tests/test_a.py",
        """
        import os, pathlib, jinja2
        TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(os.getcwd()))
        def path(name): return "/".join(["atad"[::-1], name[::-1]])
        def test_before(): assert pathlib.Path(path("nialp")).read_text() == "one"
        def test_reads(): assert TEMPLATES.get_template(path("tahc")).render()
        def test_cached(): assert TEMPLATES.get_template(path("tahc")).render() == "one"
        """,
    )
    project.write(".gitignore", "__pycache__")
    for name in ("plain", "chat"):
        project.write(f"data/{name}", "one")
    project.git("init", "-qb", "main")
    commit(project)
    assert project.run("l2", "--record-usage").returncode == 0

    def runs_after_edit(name):
        project.git("checkout", ".")
        project.write(f"data/{name}", "two")
        return {test.partition("::")[2] for test in chosen(project).runs}

    assert runs_after_edit("chat") == {"test_reads", "test_cached"}
    assert runs_after_edit("plain") == {"test_before"}
