"""What test files say, read without importing them."""

import textwrap
from types import SimpleNamespace

import pytest

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.advice.model_ids import ModelIds


def users(root, code, names):
    (root / "test_a.py").write_text(textwrap.dedent(code))
    cases = {f"test_a.py::{name}": name for name in names}
    found = ModelIds(root, ["org/big", "org/big-chat"]).of_tests(cases)
    return {(test.partition("::")[2], each.model, each.hard_coded) for test, each in found}


@pytest.mark.parametrize(
    ("code", "model"),
    [
        ("def test_a(): run('org/big')", "org/big"),
        ("def test_a(): LLM('org/new')", "org/new"),
        ("NAME = 'org/new'\ndef test_a(): Auto.from_pretrained(NAME)", "org/new"),
        ("def load(): return LLM('org/new')\ndef test_a(): load()", "org/new"),
        ("def llm(): return LLM('org/new')\ndef test_a(llm): pass", "org/new"),
        ("def f(): LLM('org/new')\n@mark.usefixtures('f')\ndef test_a(): pass", "org/new"),
        ("if x:\n  MODEL = 'org/new'\ndef test_a(): run(MODEL)", "org/new"),
        ("N = 'org/big'\n@pytest.mark.model(N)\ndef test_a(model): pass", None),
        ("def test_a(model): assert model.id == 'org/big'", None),
        ("def test_a(): download('a/b.json', kind='application/json')", None),
        ("def test_a(): run('some/folder')", None),
        ("N = 'org/big'\ndef test_a(model): assert model.id == N", None),
        ("def test_a(): assert LLM('org/new').ask() == 1", "org/new"),
        ("def test_a(: broken", None),
    ],
)
def test_an_id_concerns_only_the_tests_that_lead_to_it(tmp_path, code, model):
    found = users(tmp_path, code + "\ndef test_b(): pass", ["test_a", "test_b"])
    assert found == ({("test_a", model, True)} if model else set())


def test_parameters_classes_and_conftests(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def server(models): return models.get('org/big')\ndef unused(): LLM('org/other')"
    )
    code = """
        MODELS = ["org/big", "org/big-chat"]
        @pytest.mark.parametrize("name", MODELS)
        def test_p(name): pass
        def test_s(server): pass
        class TestBase:
            def test_m(self): LLM("org/new")
        class TestChild(TestBase): pass
    """
    names = ["test_p[org/big]", "test_p[org/big-chat]", "test_s", "TestChild::test_m"]
    assert users(tmp_path, code, names) == {
        ("test_p[org/big]", "org/big", True),
        ("test_p[org/big-chat]", "org/big-chat", True),
        ("test_s", "org/big", False),
        ("TestChild::test_m", "org/new", True),
    }


def test_an_id_that_no_test_leads_to_concerns_them_all(tmp_path):
    found = users(tmp_path, "MODEL = 'org/new'\ndef test_a(): pass", ["test_a"])
    assert found == {("test_a", "org/new", True)}


def test_only_the_projects_own_imports_count(tmp_path):
    own = ["src/pkg/a.py", "src/pkg/__init__.py", "tests/helper.py"]
    for name in own:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    code = "import os\nfrom pkg import a, thing\nfrom . import helper"
    (tmp_path / "tests/test_a.py").write_text(code)
    assert ProjectFiles(tmp_path).imported_by("tests/test_a.py") == own


@pytest.mark.parametrize(
    ("statement", "loaded", "others"),
    [
        ("import a", "a/__init__.py", "a.py"),
        ("from utils import x", "t/u/utils.py", "utils/x.py"),
        ("import utils", "t/utils.py", "t/conftest.py src/utils.py"),
        ("import utils", "src/utils.py", "t/u/__init__.py t/u/utils.py"),
        ("import logging", None, "t/u/__init__.py t/u/logging.py"),
        ("import yaml", None, "vendored/yaml/__init__.py"),
        ("from eng.a import *", "python/eng/a.py", "python/pyproject.toml python/eng/__init__.py"),
        ("import eng", "libs/e/src/eng/__init__.py", "libs/e/setup.py"),
        ("from .. import a", "t/a.py", "t/u/t/__init__.py"),
    ],
)
def test_an_import_means_the_file_that_python_would_load(tmp_path, statement, loaded, others):
    for name in filter(None, [loaded, *others.split(), "t/u/test_a.py"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "t/u/test_a.py").write_text(statement)
    assert ProjectFiles(tmp_path).imported_by("t/u/test_a.py") == ([loaded] if loaded else [])


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("test_*.py", ["checks/test_a.py"]), ("checks/*.py", ["checks/b.py", "checks/test_a.py"])],
)
def test_test_files_are_those_that_pytest_would_collect(tmp_path, pattern, found):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npython_files = {pattern}")
    for name in ("checks/test_a.py", "checks/b.py", "test_data/c.py", "e/site-packages/test_d.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("def test_it(): pass")
    assert ProjectFiles(tmp_path).tests.under(".") == found


@pytest.mark.parametrize(
    ("place", "found"),
    [("sub", ["sub/a/check_a.py"]), (".", ["sub/a/check_a.py", "sub/b/check_b.py"])],
)
def test_a_part_with_a_cwd_goes_by_the_nearest_settings(tmp_path, place, found):
    for name in ("sub/a/check_a.py", "sub/b/check_b.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("def test_it(): pass")
    for folder in (".", place):
        settings = "[pytest]\npython_files = check_*.py\ntestpaths = a"
        (tmp_path / folder / "pytest.ini").write_text(settings)
    part = SimpleNamespace(command=None, paths=(), cwd="sub")
    assert ProjectFiles(tmp_path).tests_of([part]) == found


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"#\r", b"# coding: latin-1\n#\xe9\r\n"])
def test_a_test_file_is_found_however_it_was_saved(tmp_path, start):
    (tmp_path / "test_a.py").write_bytes(start + b"def test_it(): pass")
    assert ProjectFiles(tmp_path).tests.under(".") == ["test_a.py"]
