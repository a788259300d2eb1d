"""One real run records a project full of traps. Each change is then made alone."""

import re

import pytest
from support.shared_runs import copy_of, once
from support.traps import TRAPS, chosen

from nox_tiers.usage.selecting import LOCAL_USAGE
from nox_tiers.usage.stored import read_usage

WITH_GAPS = {"bare_child", "bare_spawn", "siteless_child", "silent_beside_heard", "unheard"}
# Many changes select these: they have gaps, start programs, read docstrings or `__subclasses__`,
# run code that nobody can read, or have test methods of one name.
WARY = [
    *WITH_GAPS,
    "launcher",
    "late_rank",
    "late_fork",
    "cached_program",
    "child",
    "child_name",
    "killed",
    "server",
    "cached_child",
    "written_script",
    "grandchild",
    "compiled",
    "catted",
    "grepped",
    "docstring",
    "subclasses",
    "unskipped",
    "not_xfailed",
    "overriding_test",
]


def trap_of(test):
    return re.search(r"test_(\w+)\.py", test)[1]


def write(project, traps, *, changed):
    for trap in traps:
        for path, text in trap.files(changed=changed).items():
            project.write(path, text)


def record(project):
    project.declare("""
        l2 = Tier("l2", select="usage")
        s = Suite("s", paths=["tests"], sources=["eng", "sizes"], parallel=1, split=False)
    """)
    project.write("eng/__init__.py", "")
    project.write("pytest.ini", "[pytest]\npythonpath = . .site-packages")
    write(project, TRAPS, changed=False)
    # With a commit, git knows the digests of the files, and each choice need not read them all.
    project.write(".gitignore", "__pycache__\n.site-packages\n.pytest_cache")
    project.git("init", "-q")
    project.git("add", "-A")
    project.git("commit", "-qm", "Traps")
    run = project.run("l2", "--record-usage")
    assert run.returncode == 0, run.output
    return {row["id"] for row in run.rows}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    ids, original = once(tmp_path_factory, "traps", record)
    project = copy_of(original, tmp_path_factory.mktemp("traps"))
    project.git("status")  # This refreshes the index, which does not know the copies.
    return project, ids, read_usage(project.root / LOCAL_USAGE)


@pytest.fixture
def recorded(recording, monkeypatch):
    """The recorded project, which a test may change, its tests' ids, and its record."""
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    yield recording
    recording[0].git("checkout", ".")


def test_with_no_change_every_test_is_left_out(recorded):
    project, ids, _ = recorded
    choice = chosen(project)
    assert (choice.runs, choice.left_out) == ({}, ids)


@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.name)
def test_a_change_selects_the_tests_that_it_breaks_and_spares_the_others(recorded, trap):
    project, ids, usage = recorded
    write(project, [trap], changed=True)
    runs = chosen(project, usage).runs
    of_trap = {test for test in ids if test.startswith(f"{trap.test_file}::")}
    needed = ids if trap.reaches_all else {test for test in of_trap if "test_hit" in test}
    assert needed
    needed = needed | {test for test in of_trap if test.endswith("::test_user")}
    assert needed - runs.keys() == set()
    allowed = needed | {test for test in ids - of_trap if trap_of(test) in WARY}
    if not trap.spares:
        allowed |= of_trap
    assert {test: why for test, why in runs.items() if test not in allowed} == {}
    for name, words in trap.reasons.items():
        assert runs[f"{trap.test_file}::{name}"].endswith(words)


def test_comments_and_formatting_select_only_readers_and_tests_with_gaps(recorded):
    project, _, usage = recorded
    for file in project.root.glob("eng/*.py"):
        text = re.sub(r"(?m)^(def f\(\)): ", r"\n\n\1:  # why\n    ", file.read_text())
        file.write_text("# A comment.\r\n" + text.replace("X = 1", "X=(1)"))
    runs = chosen(project, usage).runs
    runs = {test: why for test, why in runs.items() if " reads eng" not in why}
    # No record has the old text of a module that nobody was seen to load.
    gaps = "eng/plugin_b.py changed, and its record has gaps"
    assert [why for why in runs.values() if gaps not in why] == []
    assert set(map(trap_of, runs)) == WITH_GAPS


def test_plain_pytest_confirms_that_each_change_is_a_trap(recording, tmp_path):
    original, ids, _ = recording
    project = copy_of(original, tmp_path)
    write(project, TRAPS, changed=True)
    said = project.python("-B", "-m", "pytest", "-q", "-rfE", "--tb=no", "--assert=plain").stdout
    project.close()
    broken = set(re.findall(r"(?m)^(?:FAILED|ERROR) (\S+)", said))
    assert broken == {test for test in ids if "test_hit" in test}
