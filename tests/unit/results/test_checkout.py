"""Which changes to a checkout or a shell keep --resume from carrying a pass forward."""

import os
import time

import pytest
from support.fake_agent_tools import load
from support.projects import NOXFILE, Project

from nox_tiers.project import checkout
from nox_tiers.project.checkout import Checkout
from nox_tiers.results.result import Run, RunInfo


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    made.declare('l2, history = Tier("l2"), History("store")')
    made.write(".gitignore", "ignored/")
    commit(made)
    for name in ("written.txt", "ignored/golden.json", "dist/table.py", "../elsewhere/golden.json"):
        made.write(name, "1")
    (made.root / "link").symlink_to(tmp_path / "elsewhere")
    (made.root / "circle").symlink_to(made.root)
    (made.root / "dead_end").symlink_to("dead_end")
    return made


def commit(project, folder=".", path="."):
    for words in (["init"], ["add", path], ["commit", "-m", "A change"]):
        project.git("-C", folder, *words)


def ended_run(project, meanwhile=lambda: None):
    at_start = Checkout(load(project.root))
    meanwhile()
    # The file system's clock is coarse, so the run is said to have ended a little earlier.
    info = RunInfo("run", time.time() - 60, "", (), (), data=dict(at_start.data))
    return Run(info, 0, False, written=at_start.written(), surroundings=at_start.surroundings())


def change_since(project, run):
    return Checkout(load(project.root)).change_since([run])


@pytest.mark.parametrize(
    "name",
    ["written.txt", "ignored/golden.json", "dist/table.py", "link/golden.json", "a_new_file"],
)
def test_any_file_counts_even_if_it_is_ignored_or_behind_a_link(project, name):
    run = ended_run(project)
    assert change_since(project, run) is None
    project.write(name, "22")
    assert "files in the checkout have changed" in change_since(project, run)


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("written.txt", "22", True),
        ("written.txt", "1", False),
        ("a_new_file", "22", False),
        ("ignored/golden.json", "22", False),
    ],
)
def test_an_untracked_file_counts_if_it_was_edited_during_the_run(project, name, text, counts):
    change = change_since(project, ended_run(project, lambda: project.write(name, text)))
    assert f"changed during that run: {name}" in change if counts else change is None


def test_an_untracked_file_counts_if_it_was_deleted_during_the_run(project):
    run = ended_run(project, (project.root / "written.txt").unlink)
    assert "changed during that run: written.txt" in change_since(project, run)


def test_a_deleted_file_counts(project):
    run = ended_run(project)
    (project.root / "ignored/golden.json").unlink()
    assert "have changed" in change_since(project, run)


def test_a_link_that_leads_to_another_folder_counts(project):
    (link := project.root / "a_link").symlink_to("ignored")
    run = ended_run(project)
    link.unlink()
    link.symlink_to("dist")
    assert "have changed" in change_since(project, run)


def test_caches_environments_git_and_our_own_files_do_not_count(project):
    run = ended_run(project)
    project.git("tag", "later")
    project.write("out/events.jsonl", "")
    project.write("copy.xml", '<?xml version="1.0"?>\n<testsuites name="nox-tiers">')
    for name in ("env/pyvenv.cfg", ".cache/CACHEDIR.TAG", "dist/__pycache__/a.pyc", "out/notes"):
        project.write(name, "1")
    for name in (".nox-tiers/timings.json", "sessions/timings.json", "store/results/a.json.gz"):
        project.write(name, "1")
    assert change_since(project, run) is None


def test_any_variable_counts_unless_it_changes_by_itself(project, monkeypatch):
    monkeypatch.setenv("BACKEND", "a-good-one")
    run = ended_run(project)
    assert "a-good-one" not in repr(run)
    for name in ("OLDPWD", "SHLVL", "TMUX_PANE", "BUILDKITE_JOB_ID", "GITHUB_RUN_ATTEMPT"):
        monkeypatch.setenv(name, os.environ.get(name, "") + "1")
    assert change_since(project, run) is None
    monkeypatch.setenv("BACKEND", "bad")
    assert "variables differ" in change_since(project, run)


def test_what_is_not_known_counts_as_changed(project, monkeypatch):
    assert "did not record" in change_since(project, Run(RunInfo("run", 0, "", (), ()), 0, True))
    monkeypatch.setattr(checkout, "_MOST_FILES", 2)
    assert "too many files" in change_since(project, ended_run(project))


@pytest.mark.parametrize("kept_in", ["git", "a repository of its own", "a submodule"])
def test_code_above_the_noxfile_counts_as_code(tmp_path, kept_in):
    project = Project(tmp_path)
    library = project.write("src/lib.py", "TOTAL = 4")
    project.write("ci/noxfile.py", NOXFILE)
    project.write("ci/sessions/ci.py", 'from nox_tiers import *\nl2 = Tier("l2")')
    if kept_in != "git":
        commit(project, folder="src")
    commit(project, path="ci" if kept_in == "a repository of its own" else ".")
    before = Checkout(load(project.root / "ci")).code
    library.write_text("TOTAL = -1")
    assert Checkout(load(project.root / "ci")).code != before
