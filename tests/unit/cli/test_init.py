"""What `nox-tiers init` writes and refuses. The integration tests run what it wrote."""

import shutil
import sys

import pytest
from support.projects import Project

from nox_tiers.cli.init.command import main
from nox_tiers.host.environments.install_inputs import pip_arguments
from nox_tiers.project.loading import load_project
from nox_tiers.project.pytest_settings import read_section

MARKED = "import pytest\ndef test_plain(): pass\n@pytest.mark.{}\ndef test_marked(): pass\n"


@pytest.fixture
def bare(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # `main` sets this, so undo it.
    shutil.rmtree(project.root / "sessions")
    (project.root / "noxfile.py").unlink()
    return project


def test_its_examples_load_once_uncommented(bare):
    (bare.root / "pytest.ini").unlink()
    bare.write("pyproject.toml", "[project]\nname = 'it'\n")
    bare.write("tests/models/test_a.py", MARKED.format("core_model"))
    bare.write("tests/unit/test_b.py", MARKED.format("advanced_model"))
    assert main(["init"]) == 0
    file = bare.root / "sessions/tiers.py"
    blocks = [block.partition("#\n") for block in file.read_text().split("\n\n")]
    edited = "\n".join(f"{text}{code.replace('# ', '')}" for text, _, code in blocks)
    file.write_text(edited.replace('tests = Suite("tests", devices="auto")', ""))  # as it says
    loaded = load_project(bare.root)
    assert [tier.marks for tier in loaded.tiers.values()] == ["core_model", "advanced_model", None]
    assert list(loaded.suites) == ["models-2", "unit"]
    assert loaded.environments["default"].install == ("-e", ".")


def test_a_second_init_changes_nothing(bare, capsys):
    assert main(["init"]) == 0
    before = {file: file.read_bytes() for file in bare.root.rglob("*.py")}
    assert main(["init"]) == 2
    assert "nothing was written" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in bare.root.rglob("*.py")}


def test_broken_settings_are_named(bare, capsys):
    bare.write("pytest.toml", "[pytest\n")
    assert main(["init"]) == 2
    assert capsys.readouterr().err.startswith("nox-tiers: pytest.toml cannot be read")
    assert not (bare.root / "sessions").exists()


PROJECT = "[project]\nname = 'My-Lib'\n"
GROUPS = f"{PROJECT}[dependency-groups]\n"
EXTRAS = f"{PROJECT}[project.optional-dependencies]\n"
NEVER_RUN = "raise SystemExit('setup.py was run')\n"


def environment_for(bare, files):
    for name, text in files.items():  # Each is saved as an editor on Windows might.
        bare.write(name, "").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert main(["init"]) == 0
    return load_project(bare.root).environments.get("default")


@pytest.mark.parametrize(
    ("pyproject", "groups", "extras"),
    [
        (f"{GROUPS}dev = ['ruff']\ntests = ['pytest']\ndocs = []", ("tests",), ()),
        (f"{GROUPS}test = ['numpy']\ndev = ['pytest-cov']", ("test", "dev"), ()),
        (f"{GROUPS}lint = ['ruff']\nqa = ['pytest']", ("qa",), ()),
        (f"{EXTRAS}testing = ['pytest']\n[dependency-groups]\ndev = ['ruff']", (), ("testing",)),
        (f"{PROJECT}[tool.uv]\ndev-dependencies = ['pytest']", ("dev",), ()),
        (PROJECT, (), ()),
    ],
)
def test_a_lock_is_used_with_the_groups_and_extras_of_the_tests(bare, pyproject, groups, extras):
    found = environment_for(bare, {"pyproject.toml": pyproject, "uv.lock": "version = 1"})
    assert (found.lock, found.install) == ("uv.lock", ())
    assert (found.groups, found.extras) == (groups, extras)


@pytest.mark.parametrize(
    ("required", "pinned", "python"),
    [
        (">=3.10", "", None),
        (">=3.10", "# for uv\n3.12.1\n3.11", "3.12"),
        (">=3.10", "cpython@3.13", "3.13"),
        (">=3.10", "3.13t", "3.13t"),
        (">=3.10", "pypy3.11-7.3.19", "pypy3.11"),
        (">=3.10", "my-virtualenv", None),
        ("==3.20.4", "", "3.20"),
        (">=3.20.1", "", "3.20"),
        ("==3.21.*", "", "3.21"),
    ],
)
def test_the_python_is_the_one_that_the_project_asks_for(bare, required, pinned, python):
    pyproject = f"{PROJECT}requires-python = '{required}'"
    files = {"pyproject.toml": pyproject, ".python-version": pinned, "uv.lock": "version = 1"}
    assert environment_for(bare, files).python == python


def test_a_group_is_installed_beside_the_checkout(bare):
    found = environment_for(bare, {"pyproject.toml": f"{GROUPS}test = ['six']\n[build-system]"})
    assert pip_arguments(found, bare.root)[:3] == ["--editable", ".", "six"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", f"{EXTRAS}tests = []\ndev = []"),
        ("setup.cfg", "[metadata]\nname = my_lib\n[options.extras_require]\ntests =\n  numpy"),
        ("setup.py", NEVER_RUN + "setup(extras_require={'tests': [], 'docs': []})"),
        ("setup.py", NEVER_RUN + "setuptools.setup(extras_require=dict(tests=TESTS))"),
        (
            "setup.py",
            NEVER_RUN + "e = {}\ne['tests'] = []\ndict(test=1)\nsetup(extras_require=e)",
        ),
        ("setup.py", NEVER_RUN + "def f(): return {'tests': []}\nsetup(**{'extras_require': f()})"),
    ],
)
def test_an_extra_is_found_wherever_it_is_declared(bare, file, text):
    found = environment_for(bare, {file: text, "requirements.txt": "my-lib"})
    assert found.install == ("-e", ".[tests]")


@pytest.mark.parametrize(
    "line", ["my_lib[x]>=1", "My.Lib", "-e git+https://x.invalid/my-lib.git@v1"]
)
def test_no_file_is_suggested_that_would_install_a_release_of_the_project(bare, line):
    files = {"requirements.txt": line, "requirements-dev.txt": "my-lib-plugin"}
    found = environment_for(bare, files | {"setup.py": "setup(name='my-lib')"})
    assert found.install == ("-e", ".", "-r", "requirements-dev.txt")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"dev-requirements.txt": "six"}, ["dev-requirements.txt"]),
        ({"requirements.txt": "pytest", "requirements-ci.txt": "pytest"}, ["requirements.txt"]),
        (
            {"requirements.txt": "six", "tests/requirements.txt": "mock"},
            ["requirements.txt", "tests/requirements.txt"],
        ),
        (
            {"requirements/dev.txt": "pytest", "requirements/test.txt": "pytest"},
            ["requirements/test.txt"],
        ),
    ],
)
def test_only_the_requirements_files_of_the_tests_are_installed(bare, files, chosen):
    found = environment_for(bare, files | {"requirements-docs.txt": "sphinx  # not pytest"})
    assert found.install == tuple(word for file in chosen for word in ("-r", file))


def test_a_project_with_no_list_for_its_tests_only_gets_a_suggestion(bare):
    files = {"requirements.txt": "torch", "requirements-rocm.txt": "torch", "setup.py": ""}
    assert environment_for(bare, files) is None
    text = (bare.root / "sessions/tiers.py").read_text()
    assert 'install=["-e", ".", "-r", "requirements.txt"]' in text


@pytest.mark.parametrize("table", ["group.dev.dependencies", "dev-dependencies"])
def test_of_a_group_of_poetry_only_packages_from_the_index_are_named(bare, table):
    listed = "pytest-mock = '^3'\nours = {path = '../ours'}\n"
    docs = "[tool.poetry.group.docs.dependencies]\nsphinx = '*'"
    text = f"[tool.poetry]\nname = 'my-lib'\n[tool.poetry.{table}]\n{listed}{docs}"
    assert environment_for(bare, {"pyproject.toml": text}).install == ("-e", ".", "pytest-mock")


@pytest.mark.parametrize(("member", "lock"), [("project", "../uv.lock"), ("other", None)])
def test_a_member_of_a_workspace_uses_the_workspace_s_lock(bare, member, lock):
    folder = bare.root.name if member == "project" else member
    bare.write("../pyproject.toml", f"[tool.uv.workspace]\nmembers = ['{folder}']")
    bare.write("../uv.lock", f"[[package]]\nname = 'a'\nsource = {{ editable = '{folder}' }}")
    found = environment_for(bare, {"pyproject.toml": f"{GROUPS}test = ['pytest']"})
    assert (found.lock, found.groups) == (lock, ("test",))


@pytest.mark.parametrize(
    ("code", "settings", "added"),
    [
        ("my_lib/__init__.py", "", {"packages": {"find": {"include": ["my_lib", "my_lib.*"]}}}),
        ("my_lib.py", "", {"py-modules": ["my_lib"]}),
        ("src/my_lib/__init__.py", "", None),
        ("my_lib/__init__.py", "[build-system]\nbuild-backend = 'hatchling.build'", None),
        ("my_lib/__init__.py", "[tool.setuptools]\npackages = ['my_lib']", None),
    ],
)
def test_setuptools_does_not_take_sessions_for_the_project_s_code(bare, code, settings, added):
    bare.write(code, "")
    bare.write("tests/__init__.py", "")
    file = bare.write("pyproject.toml", PROJECT + settings)
    assert main(["init"]) == 0
    assert file.read_text().startswith(PROJECT + settings)
    if added:
        assert read_section(file, "tool.setuptools") == added
    else:
        assert file.read_text() == PROJECT + settings


@pytest.mark.parametrize(("code", "is_named"), [("my_lib/__init__.py", True), ("my_lib.py", False)])
def test_another_folder_is_never_taken_for_the_project_s_code(bare, capsys, code, is_named):
    for name in (code, "utils/__init__.py", "uv.lock"):
        bare.write(name, "")
    file = bare.write("pyproject.toml", PROJECT + "[tool.uv]\npackage = true\n")
    assert main(["init"]) == 0
    assert "utils" not in file.read_text()
    assert ('include = ["my_lib", "my_lib.*"]' in file.read_text()) is is_named
    assert "setuptools would take sessions/" in capsys.readouterr().out
