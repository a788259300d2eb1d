"""`nox-tiers init` on a project that has only its tests."""

import shutil

import pytest
from support.fake_agent_tools import init

MARKED = "import pytest\ndef test_plain(): pass\n@pytest.mark.{}\ndef test_marked(): pass\n"


@pytest.fixture
def bare(project):
    shutil.rmtree(project.root / "sessions")
    (project.root / "noxfile.py").unlink()
    return project


def test_it_runs_at_once_and_leaves_slow_tests_to_the_night(bare):
    bare.write("pytest.ini", "[pytest]\ntestpaths = checks\naddopts = -m 'not manual'\n")
    bare.write("checks/unit/test_a.py", MARKED.format("slow"))
    bare.write("checks/by_hand/test_b.py", MARKED.format("manual").replace("plain", "other"))
    done = bare.python("-m", "nox_tiers", "init")
    assert done.stdout.endswith("Next:\n  nox -s l2\n"), done.output
    assert bare.run().outcomes == {"test_plain": "passed", "test_other": "passed"}


@pytest.mark.parametrize(
    ("addopts", "marks"),
    [("-m a -m '' -q", "not slow"), ("-m '' -m a -qm b -q", "(b) and not slow")],
)
def test_only_the_last_expression_in_addopts_counts(bare, addopts, marks):
    bare.write("pytest.ini", f"[pytest]\naddopts = {addopts}\n")
    bare.write("tests/test_a.py", MARKED.format("slow"))
    assert f'match -m "{marks}"' in init(bare).stdout


def test_a_noxfile_is_only_added_to(bare):
    theirs = "import nox\n\n@nox.session(python=False, name='report')\ndef mine(session): pass"
    noxfile = bare.write("noxfile.py", theirs)
    assert "nox -s tiers-l2" in init(bare).stdout
    assert noxfile.read_text().startswith(theirs)
    listed = bare.nox("-l").stdout
    assert "* report" in listed
    assert "- tiers-l2" in listed
