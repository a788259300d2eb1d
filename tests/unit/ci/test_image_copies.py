"""Comparing an image's copy of the project with the checkout."""

import os
import shutil

import pytest
from support.fake_agent_tools import call, load
from support.projects import Project

from nox_tiers.ci.host_folders import hand_back
from nox_tiers.ci.image_copies import refuse_stale_copy
from nox_tiers.errors import MachineFault
from nox_tiers.plan.resolving import jobs_of


@pytest.fixture
def checkout(tmp_path):
    """A project whose image is in `scratch`. That lacks tools/, and has files of its own."""
    project = Project(tmp_path)
    project.declare('l2 = Tier("l2")\nsuite = Suite("s", paths=["tests"])')
    for name in ("tests/test_a.py", "tests/data.json", "engine/a.py", "engine/b.py", "tools/x.py"):
        project.write(name, "1")
    for name in ("helpers/util.py", "engine/config.json", "data/cases.txt"):
        project.write(name, "1")
    project.git("init", "-q")
    project.git("add", "-A")
    project.git("commit", "-qm", "First")
    left_out = shutil.ignore_patterns(".git", "tools")
    image = shutil.copytree(project.root, project.scratch / "image", ignore=left_out)
    (image / "engine/_version.py").touch()
    (image / "engine/_C.abi3.so").touch()
    (image / "weights").mkdir()
    (image / "weights/model.bin").touch()
    return project


def compare(checkout):
    project = load(checkout.scratch / "image")
    refuse_stale_copy(project.root, checkout.root, jobs_of(project, project.tiers["l2"]))


@pytest.mark.parametrize(
    "file", ["engine/a.py", "tests/data.json", "pytest.ini", "conftest.py", "tests/new/b_test.py"]
)
def test_a_changed_or_new_file_that_the_tests_rest_on_is_found(checkout, file):
    compare(checkout)
    checkout.write(file, "2")
    with pytest.raises(MachineFault, match=f"differs in {file};"):
        compare(checkout)


def test_a_helper_that_the_image_lacks_is_found_where_only_testpaths_names_the_tests(checkout):
    checkout.declare('l2 = Tier("l2")\nsuite = Suite("s")')
    checkout.write("pytest.ini", "[pytest]\ntestpaths = tests")
    ignored = shutil.ignore_patterns(".git")
    shutil.copytree(checkout.root, checkout.scratch / "image", ignore=ignored, dirs_exist_ok=True)
    compare(checkout)
    checkout.write("tests/helper.py", "")
    with pytest.raises(MachineFault, match=r"differs in tests/helper\.py;"):
        compare(checkout)


DELETED = ["engine/b.py", "helpers/util.py", "engine/config.json", "data/cases.txt"]


@pytest.mark.parametrize("file", DELETED)
def test_a_deleted_file_is_found(checkout, file):
    checkout.git("rm", "-q", file)
    checkout.git("commit", "-qm", "Second")
    with pytest.raises(MachineFault, match=f"differs in {file};"):
        compare(checkout)


@pytest.mark.parametrize("file", DELETED)
def test_without_the_history_only_ignored_files_and_build_output_are_the_images_own(checkout, file):
    checkout.git("rm", "-q", file)
    checkout.write("engine/.gitignore", "_version.py")
    checkout.write(".gitignore", "weights/")
    checkout.git("add", "-A")
    checkout.git("commit", "-qm", "Second")
    checkout.git("clone", "-q", "--depth=1", checkout.root.as_uri(), checkout.scratch / "shallow")
    checkout.root = checkout.scratch / "shallow"
    for _ in ("with git", "without"):
        with pytest.raises(MachineFault, match=f"differs in {file};"):
            compare(checkout)
        shutil.rmtree(checkout.root / ".git", ignore_errors=True)


@pytest.mark.parametrize("tool", ["pipeline", "report"])
def test_old_declarations_neither_plan_nor_judge_a_build(checkout, tool):
    checkout.write("sessions/new.py", "")
    place, checkout.root = checkout.root, checkout.scratch / "image"
    with pytest.raises(MachineFault, match=r"sessions/new\.py"):
        call(checkout, tool, "--tier", "l2", "--checkout", place)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_what_root_wrote_becomes_the_checkout_s_owner_s_and_nothing_else_does(checkout):
    log, old = checkout.write("results/step/logs/gw0.log", ""), checkout.write("old", "")
    os.utime(old, (0, 0))
    (checkout.root / "link").symlink_to(outside := checkout.scratch / "image/pytest.ini")
    os.chown(checkout.root, 4321, 4321)
    hand_back(checkout.root / "engine")
    assert {path.stat().st_uid for path in (log, *log.parents[:3])} == {4321}
    assert {path.stat().st_uid for path in (old, outside, checkout.root.parent)} == {0}
