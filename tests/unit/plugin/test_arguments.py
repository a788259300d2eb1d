"""pytest's command line for a part, and which words of a user's are paths."""

import json
import subprocess
import sys

import pytest

from nox_tiers.plugin.arguments import (
    arguments_for,
    as_typed,
    expanded,
    from_noxfile,
    incidental_files,
)
from nox_tiers.run.messages import PytestRun


@pytest.mark.parametrize(
    ("paths", "typed"),
    [
        (["pkg/tests/test_a.py::test_a"], ["tests/test_a.py::test_a"]),
        (["pkg/tests", "pkg/tests/test_a.py"], ["tests"]),
        (["pkg/test_a.py", "pkg/test_a.py::test_a"], ["test_a.py"]),
        (["pkg/-odd.py", "pkg/@odd.py"], ["./-odd.py", "./@odd.py"]),
    ],
)
def test_paths_are_typed_from_the_suite_s_folder(tmp_path, monkeypatch, paths, typed):
    (tmp_path / "pkg").mkdir()
    monkeypatch.chdir(tmp_path / "pkg")
    assert as_typed(tmp_path, paths) == typed
    assert from_noxfile(tmp_path, typed[0]) == paths[0]


def arguments_of(root, *, args=(), paths=(), marks=()):
    return arguments_for(PytestRun(root, args, paths, (), marks, (), "part", 1, root))


def test_an_empty_expression_reaches_pytest_unless_it_would_replace_the_parts_own(tmp_path):
    assert arguments_of(tmp_path, args=("-m=", "-k="))[2:] == ["-m=", "-k="]
    assert arguments_of(tmp_path, args=("-m=", "-k="), marks=("a",))[2:] == ["-m", "a", "-k="]


def test_a_glob_matches_all_that_can_be_given_to_pytest(tmp_path):
    files = ["__init__.py", "conftest.py", "data.json", "test_a.py", "test_doc.txt"]
    for name in (*files, "data[1].json"):
        (tmp_path / name).touch()
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "broken").symlink_to("gone")
    assert expanded(tmp_path, ["*", "test_a.py", "gone/*.py"]) == [*files, "gone/*.py"]
    incidental = {file.name for file in incidental_files(tmp_path, ["*"])}
    assert incidental == {"conftest.py", "data.json", "test_doc.txt"}
    assert incidental_files(tmp_path, ["*.txt", "data.json"]) == set()


def test_a_glob_without_a_usable_match_does_not_stand_for_all_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests/__pycache__").mkdir(parents=True)
    assert arguments_of(tmp_path, paths=("tests/*",))[0] == "tests/*"


def test_a_word_after_an_option_is_a_path_unless_it_is_the_value(tmp_path):
    options = 'parser.addoption("--runslow", action="store_true"); parser.addoption("--data")'
    (tmp_path / "conftest.py").write_text(f"def pytest_addoption(parser): {options}")
    words = ["--disable-warnings", "a", "--runslow", "a", "--data", "a", "a", "--ignore", "a"]
    answer = subprocess.check_output(
        [sys.executable, "-m", "nox_tiers.plugin.positionals"],
        input=json.dumps([[], words]),
        cwd=tmp_path,
        text=True,
    )
    assert json.loads(answer.splitlines()[-1]) == [1, 3, 6]
