"""Matching paths against test ids, and making file names from any names."""

import re

import pytest

from nox_tiers.project.paths import Scope, covers, matches_python_files, may_overlap, slug

TEST = "tests/spec/test_a.py::TestX::test_p[a/b::c]"


@pytest.mark.parametrize(
    "path",
    [
        ".",
        "tests",
        "tests/spec/test_a.py",
        "tests/*",
        "tests/**.py",
        "**.py",
        "*",
        "t*/spec",
        "tests/**/test_?.py",
        "**/spec/**/test_[a-c].py",
        "tests/spec/test_[!b].py",
        "tests/spec/test_a.py::TestX",
        "tests/spec/*.py::TestX::test_p",
        TEST,
    ],
)
def test_a_path_that_names_a_test(path):
    assert covers(path, TEST)
    assert may_overlap(path, TEST)
    assert Scope(("other", path)).has_test(TEST)


@pytest.mark.parametrize(
    "path",
    [
        "test",
        "tests/spe",
        "spec",
        "tests/*.py",
        "tests/spec/test_[!a].py",
        "tests/spec/test_[z-a].py",
        "tests/spec/test_a.py::Test",
        "tests/spec/test_a.py::TestX::test_p[a]",
    ],
)
def test_a_path_that_only_resembles_it(path):
    assert not covers(path, TEST)
    assert not Scope((path,)).has_test(TEST)


def test_brackets_in_a_real_name_match_themselves():
    assert covers("tests/[old]", "tests/[old]/test_a.py::test_a")


def test_no_path_selects_everything():
    assert Scope(()).has_test(TEST)


def test_slugs_are_safe_file_names_that_never_collide():
    names = [("a b",), ("a-b",), ("A-b",), ("a/b",), ("a_b",), ("a", "b"), ("..",), ("模型",)]
    names += [("x" * 300,), ("x" * 301,)]
    slugs = {slug(*parts) for parts in names}
    assert len(slugs) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,100}", name) for name in slugs)


@pytest.mark.parametrize("root", ["", "/repo/"])
@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("a_*.py", True),
        ("checks/*.py", True),
        ("deep/*.py", True),
        ("eep/*.py", False),
        ("d*", False),
    ],
)
def test_python_files_are_matched_as_pytest_matches_them(root, pattern, matches):
    assert matches_python_files(f"{root}checks/deep/a_b.py", [pattern]) == matches
