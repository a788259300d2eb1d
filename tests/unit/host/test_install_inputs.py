"""What an environment is built from: the files that pip is given, and what a build reads."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from nox_tiers.errors import UserError
from nox_tiers.host.environments import own_wheel
from nox_tiers.host.environments.freshness import packages_digest
from nox_tiers.host.environments.install_inputs import (
    arguments_with_copies,
    find_inputs,
    pip_arguments,
)
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.local_projects import ProjectBuilds
from nox_tiers.project.paths import covers
from nox_tiers.project.specs import EnvironmentSpec


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    monkeypatch.setenv("KIND", "pins")
    return Path.cwd()


def write(name, text="", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding=encoding)


def inputs_of(*install):
    return find_inputs(EnvironmentSpec("e", install=install), Path.cwd())


def digest_of(*install):
    return packages_digest(EnvironmentSpec("e"), Path.cwd(), inputs_of(*install), Python("any"))


@pytest.mark.parametrize(
    ("install", "text", "encoding"),
    [
        (["-r needs/all.txt"], "-r pins.txt", "utf-8"),
        (["-rneeds/all.txt"], "-cpins.txt # why", "utf-8-sig"),
        (["-Ur", "needs/all.txt"], "--constraint=pins.txt", "utf-16"),
        (["--requirement=needs/all.txt"], "a\r\n--requirem 'pins.txt'\r\n", "utf-32"),
        (["-c", "needs/all.txt"], "-r \\\n  pi\\\nns.txt", "utf-8"),
        (["-r", "needs/all.txt"], "# no continuation \\\n-r ${KIND}.txt", "utf-8"),
        (
            ["-r", "needs/all.txt"],
            "# coding: latin-1 é\n-r ../needs/pins.txt\n-r all.txt",
            "latin-1",
        ),
    ],
)
def test_requirements_files_are_followed_as_pip_does(root, install, text, encoding):
    write("needs/all.txt", text, encoding)
    write("needs/pins.txt", "a==1", encoding)
    assert list(inputs_of(*install).files) == [root / "needs/all.txt", root / "needs/pins.txt"]
    before = digest_of(*install)
    write("needs/pins.txt", "a==1  # as before", encoding)
    assert digest_of(*install) == before
    write("needs/pins.txt", "a==2", encoding)
    assert digest_of(*install) != before


def test_archives_and_variables_count_but_a_token_does_not(monkeypatch):
    install = ["-r", "needs.txt", "-f", "wheels", "dist/b.tar.gz[extra]"]
    write("needs.txt", "-i https://me:${TOKEN}@index.invalid\na==${VERSION}")
    monkeypatch.setenv("TOKEN", "old")
    monkeypatch.setenv("PIP_CONSTRAINT", "site.txt")
    seen = {digest_of(*install)}
    monkeypatch.setenv("TOKEN", "new")
    assert digest_of(*install) in seen
    monkeypatch.setenv("VERSION", "2")
    seen.add(digest_of(*install))
    for file in ("wheels/a-1-py3-none-any.whl", "dist/b.tar.gz", "site.txt"):
        for text in ("a", "bb"):
            write(file, text)
            seen.add(digest_of(*install))
    assert len(seen) == 8


def test_the_lists_that_a_local_project_seems_to_read_are_among_its_files(root):
    write("setup.py", "open('deps/base.in'); open('README.md')")
    write("deps/base.in", "-r more.in")
    others = ["requirements/common.txt", "deps/more.in"]
    for name in (*others, "README.md"):
        write(name)
    expected = {root / name for name in ("setup.py", "deps/base.in", *others)}
    assert inputs_of("-e .[test]").files.keys() == expected


@pytest.mark.parametrize(
    "deleted",
    [
        "setup.cfg",
        "deps/base.in",
        "requirements/a/b.txt",
        "dist/b.zip",
        "wheels/a.whl",
        "gone/setup.py",
    ],
)
def test_the_place_of_an_input_that_was_deleted_is_still_known(root, deleted):
    write("setup.py", "open('deps/base.in')")
    write("wheels/other.whl")
    inputs = inputs_of("-e .", "./gone", "dist/b.zip", "-f wheels", "--no-index")
    places = [str(path.relative_to(root)) for path in inputs.looked_for]
    assert any(covers(place, deleted) for place in places)
    assert not any(covers(place, "src/setup.py") for place in places)


def test_a_project_that_is_not_editable_is_given_to_pip_as_its_copy(root, tmp_path):
    for name in ("a", "b", "c", "d"):
        write(f"{name}/setup.py")
    write("needs/all.txt", "-r own.txt\n-c pins.txt\nprivate @ https://${KIND}@host.invalid/p.zip")
    write("needs/own.txt", f"./b[x] ; os_name == 'posix'\nc @ {root.as_uri()}#subdirectory=c\n-e d")
    write("needs/pins.txt")
    spec = EnvironmentSpec("e", install=("./a", "-r needs/all.txt"))
    projects = find_inputs(spec, root).projects
    assert projects == {root / "a": False, root / "b": False, root / "c": False, root / "d": True}

    copies = {path: Path("/copy", path.name) for path in projects}
    first, _, outer, *_ = arguments_with_copies(spec, root, copies, tmp_path)
    own, pins, private = Path(outer).read_text().splitlines()
    assert (first, pins) == ("/copy/a", f"--constraint {root}/needs/pins.txt")
    assert "${KIND}" in private
    assert [line.strip() for line in Path(own.split()[1]).read_text().splitlines()] == [
        "/copy/b[x] ; os_name == 'posix'",
        "c @ file:///copy/c#",
        "--editable d",
    ]

    _, outer, *_ = arguments_with_copies(spec, root, dict.fromkeys(projects), tmp_path)
    assert Path(Path(outer).read_text().split()[1]).read_text().strip() == ""


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *words], check=True, capture_output=True)


def build(project, script, *, editable):
    """What is recorded of a build that a shell script stands for."""
    with closing(ProjectBuilds(Path.cwd(), {project: editable})) as builds:
        builds.prepare()
        builds.watch()
        subprocess.run(["sh", "-ec", script], cwd=builds.copies.get(project, project), check=True)
        [reads] = builds.finish()
    return reads


@pytest.mark.parametrize("editable", [True, False])
def test_a_project_is_built_again_only_if_what_its_build_read_has_changed(
    root, monkeypatch, editable
):
    read = ["engine/setup.py", "engine/kernel.c", "VERSION"]
    for name in (*read, "engine/unread.py"):
        write(name, "USE_CUDA")
    git("init")
    reads = build(root / "engine", "cat setup.py kernel.c ../VERSION", editable=editable)
    write("engine/unread.py", "edited")
    monkeypatch.setenv("UNMENTIONED", "1")
    git("add", ".")
    git("commit", "-m", "Begin")
    assert reads.are_unchanged(root / "engine")

    for name in read:
        write(name, "edited")
        assert not reads.are_unchanged(root / "engine")
        write(name, "USE_CUDA")
    with monkeypatch.context() as patch:
        patch.setenv("USE_CUDA", "1")
        assert not reads.are_unchanged(root / "engine")
    write("engine/another.c")
    assert not reads.are_unchanged(root / "engine")

    reads = build(root / "engine", "git describe --always", editable=editable)
    assert reads.are_unchanged(root / "engine")
    git("tag", "v2")
    assert not reads.are_unchanged(root / "engine")


def test_an_edit_during_a_build_counts_as_a_change(root):
    write("setup.py", "old")
    assert not build(root, "cat setup.py; echo new > setup.py", editable=True).are_unchanged(root)


@pytest.mark.parametrize("in_git", [True, False])
def test_a_copy_has_nothing_that_an_earlier_build_left(root, in_git):
    for name in ("setup.py", "build/lib/engine/deleted.py", "engine.egg-info/SOURCES.txt"):
        write(name)
    Path("link.py").symlink_to("setup.py")
    if in_git:
        git("init")
    build(root, 'test "$(echo *)" = "link.py setup.py"; echo made > link.py', editable=False)
    assert Path("setup.py").read_text() == ""


def test_a_copy_has_a_committed_file_whatever_its_name(root):
    write("build/scripts/generate.sh")
    git("init")
    git("add", ".")
    assert "build/scripts/generate.sh" in build(root, "sh build/scripts/*.sh", editable=False).files


def test_an_editable_project_is_built_again_if_a_folder_that_its_build_made_is_gone(root):
    write("setup.py")
    reads = build(root, "mkdir -p build/cp3; touch build/cp3/kernel.so", editable=True)
    write(".gitignore", "build\n.gitignore")
    git("init")
    assert reads.are_unchanged(root)
    Path("build").rename(root.parent / "cleaned")
    assert not reads.are_unchanged(root)


def test_a_requirement_on_a_branch_follows_it_and_one_on_a_commit_does_not(root):
    git("init", "-b", "main")
    git("commit", "--allow-empty", "-m", "One")
    url, commit = f"git+{root.as_uri()}", Path(".git/refs/heads/main").read_text().strip()
    write("needs.txt", f"-e {url}@main#egg=a")
    following = [[f"{url}@main"], [f"a @ {url} ; os_name == 'posix'"], ["-r", "needs.txt"]]
    installs = [*following, [f"{url}@{commit}"], [f"{url}@{commit[:8]}"]]
    before = [digest_of(*install) for install in installs]
    assert [digest_of(*install) for install in installs] == before
    git("commit", "--allow-empty", "-m", "Two")
    moved = [one for one, old in zip(installs, before, strict=True) if digest_of(*one) != old]
    assert moved == following
    assert digest_of(f"{url}/gone@main") != digest_of(f"{url}/gone@main")


PYPROJECT = """
[project]
name = "My_App"
dependencies = ["base"]
optional-dependencies = {gpu = ["kernels"], all = ["my-app[gpu]", "more"]}
[dependency-groups]
lint = ["ruff"]
Unit_Tests = ["mock", {include-group = "lint"}]
"""
BUILT = PYPROJECT + "[build-system]"


@pytest.mark.parametrize(
    ("pyproject", "fields", "expected"),
    [
        (BUILT, {"groups": ["unit-tests"]}, "--editable . mock ruff"),
        ("\ufeff" + BUILT.replace("\n", "\r\n"), {"extras": ["all"]}, "--editable .[all]"),
        (BUILT, {"extras": ["gpu"], "install": ["."]}, ". .[gpu]"),
        (PYPROJECT, {"groups": ["lint"], "extras": ["all"]}, "base kernels more ruff"),
        ('[dependency-groups]\ntest = ["mock"]', {"groups": ["test"]}, "mock"),
    ],
)
def test_groups_and_extras_need_no_lock(root, monkeypatch, pyproject, fields, expected):
    monkeypatch.setattr(own_wheel, "requirements", list)
    write("pyproject.toml", pyproject)
    spec = EnvironmentSpec("e", **fields)
    assert " ".join(pip_arguments(spec, root)) == expected
    assert root / "pyproject.toml" in find_inputs(spec, root).files


@pytest.mark.parametrize(
    ("pyproject", "fields", "message"),
    [
        (BUILT, {"groups": ["lnt"]}, 'groups= names "lnt".*did you mean "lint"'),
        (BUILT, {"extras": ["gpus"]}, 'extras= names "gpus".*did you mean "gpu"'),
        ("", {"extras": ["test"]}, "it has none"),
        ("[project", {"groups": ["a"]}, "pyproject.toml cannot be read.*line 1|end of document"),
        ('[dependency-groups]\na = [{include-group = "a"}]', {"groups": ["a"]}, "Cyclic"),
    ],
)
def test_a_group_or_an_extra_that_is_not_there_is_refused(root, pyproject, fields, message):
    write("pyproject.toml", pyproject)
    with pytest.raises(UserError, match=message):
        find_inputs(EnvironmentSpec("e", **fields), root)


def test_a_lock_and_the_projects_in_it_are_inputs(root):
    sources = {"app": 'editable = "."', "lib": 'directory = "lib"', "six": 'registry = "x"'}
    packages = (f'[[package]]\nname = "{name}"\nsource = {{{sources[name]}}}' for name in sources)
    write("uv.lock", "\n".join(packages))
    inputs = find_inputs(EnvironmentSpec("e", lock="uv.lock"), root)
    assert inputs.projects == {root: True, root / "lib": False}
    assert {root / "uv.lock", root / "lib/pyproject.toml"} <= inputs.files.keys()
