"""When an environment is reused, updated, built afresh or removed. pip is played here."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nox_tiers.errors import UserError
from nox_tiers.host.environments import freshness, installer, own_wheel, pythons
from nox_tiers.host.environments.failures import failed_step
from nox_tiers.host.environments.freshness import has_a_moved_branch, has_an_unpinned_archive
from nox_tiers.host.environments.install_inputs import Inputs
from nox_tiers.host.environments.installed import Distribution
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.package_tools import Uv
from nox_tiers.host.environments.store import Store
from nox_tiers.host.environments.uv_lock import UvLock
from nox_tiers.project.specs import EnvironmentSpec

PROJECT = dict.fromkeys(["pins.txt", "engine/setup.py", "engine/build/lib/deleted.py"], "")
PROJECT |= {"engine/code": "one", "engine/needs": "a==1"}
COPIED = EnvironmentSpec("default", install=("./engine",), constraints="pins.txt")
EDITABLE = replace(COPIED, install=("-e", "./engine"))
PACKAGES = "lib/python3/site-packages"


class Agent:
    """A machine on which jobs make their environment ready."""

    def __init__(self, folder):
        self._folder, self._running = folder, []
        self.environment, self.origin = None, {"dir_info": {}}
        self.release, self.asked = None, []  # the index's latest version of "a", and each dry run
        self.seeded, self.fetched = [], []  # what virtualenv puts in, and what pip then does

    def job(self, files=(), spec=COPIED, checkout="project", *, stays=False, **options):
        """Write files, and return what the installer did and the code that is then installed."""
        self._root = self._folder / checkout
        for name, text in dict(files).items():
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            (self._root / name).write_text(text)
        said, store = [], Store(self._root, spec.name, has_scripts=options.pop("scripts", False))
        self._running.append(store)
        python = options.pop("python", Python(sys.executable))
        job = installer.Installer(
            spec, self._root, python, store, self._play, said.append, **options
        )
        try:
            self.environment = Path(asyncio.run(job.make_ready()).executable).parents[1]
        finally:
            if not stays:
                store.close()
        return [text.split()[0] for text in said], (self.environment / "code").read_text()

    async def _play(self, step):
        command, environment = step.argv, step.log.parent
        if "--dry-run" in command:
            self._dry_run(command, step.log)
            return
        if "install" in command and "--no-deps" not in command:
            for name in [*self.fetched, f"a-{self.release}"] if self.release else self.fetched:
                (environment / PACKAGES / f"{name}.dist-info").mkdir(parents=True, exist_ok=True)
                (environment / PACKAGES / f"{name}.dist-info/RECORD").write_text("from the index")
        if "virtualenv" in command:
            (environment / "bin").mkdir()
            (environment / "bin/python").touch()
            for name in self.seeded:
                (environment / PACKAGES / f"{name}.dist-info").mkdir(parents=True)
        if command[-1].endswith(".whl") or "nox-tiers==0" in command:
            (own := environment / PACKAGES / "nox_tiers-0.dist-info").mkdir(
                parents=True, exist_ok=True
            )
            (own / "direct_url.json").write_text('{"url": "file:///own.whl", "archive_info": {}}')
            (own / "RECORD").write_text("ours" if command[-1].endswith(".whl") else "released")
        if "uninstall" in command:
            shutil.rmtree(environment / PACKAGES / f"{command[-1]}-1.dist-info")
        places = (word.partition("[")[0] for word in command)
        for source in (self._root / place for place in places if place.endswith("/engine")):
            assert "--editable" in command or not (source / "build").exists()
            (environment / "code").write_text(code := (source / "code").read_text())
            if code == "broken":
                raise UserError("pip failed")
            if code == "compiled":
                (source / "kernel.abi3.so").write_text(str(environment))
            if code == "develop":  # An old pip leaves an editable project's metadata in its folder.
                continue
            info = environment / PACKAGES / "engine-1.dist-info"
            info.mkdir(parents=True, exist_ok=True)
            (info / "direct_url.json").write_text(json.dumps(self.origin))
            (info / "METADATA").write_text("Requires-Dist: " + (source / "needs").read_text())

    def _dry_run(self, command, log):
        self.asked.append(command)
        log.write_text("" if self.release else "Retrying after NewConnectionError")
        has_it = (Path(command[0]).parents[1] / PACKAGES / f"a-{self.release}.dist-info").exists()
        names = ["setuptools"] if has_it or not self.release else ["setuptools", "A"]
        [report] = (word.partition("=")[2] for word in command if word.startswith("--report="))
        Path(report).write_text(json.dumps({"install": [{"metadata": {"name": n}} for n in names]}))

    def end_jobs(self):
        for store in self._running:
            store.close()


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.setattr(own_wheel, "contents", dict)
    monkeypatch.setattr(pythons, "ask", lambda file: Python(file) if Path(file).exists() else None)
    for name in ("CI", "BUILDKITE", "NOX_TIERS_ENV_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    agent = Agent(tmp_path)
    yield agent
    agent.end_jobs()


@pytest.fixture
def in_ci(agent, monkeypatch):
    monkeypatch.setenv("CI", "true")


def test_only_what_has_changed_is_installed_again(agent, tmp_path):
    assert agent.job(PROJECT) == (["installing"], "one")
    assert agent.job() == ([], "one")
    assert agent.job({"engine/code": "two"}) == (["updating"], "two")
    needs_more = {"engine/code": "three", "engine/needs": "a==2"}
    assert agent.job(needs_more) == (["updating", "installing"], "three")
    assert agent.job({"pins.txt": "b==2"}) == (["installing"], "three")
    assert list(tmp_path.glob("project/.nox-tiers/envs/default/*-*")) == [agent.environment]


def test_a_build_without_dependencies_is_not_reused_by_a_run_that_wants_them(agent, monkeypatch):
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    agent.job(PROJECT)
    monkeypatch.delenv("PIP_NO_DEPS")
    assert agent.job()[0] == ["installing"]


def test_a_build_that_was_copied_with_its_checkout_is_not_used(agent, tmp_path):
    agent.job(PROJECT, EDITABLE)
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    assert agent.job({"engine/code": "two"}, EDITABLE, "copy") == (["installing"], "two")
    assert agent.job({}, EDITABLE) == ([], "one")


def test_a_second_checkout_installs_nothing_but_its_own_code(agent, in_ci, tmp_path):
    assert agent.job(PROJECT, checkout="a") == (["installing"], "one")
    assert agent.environment.is_relative_to(tmp_path / "cache")
    assert agent.job(PROJECT, checkout="b") == ([], "one")
    assert agent.job(PROJECT | {"engine/code": "two"}, checkout="c") == (["updating"], "two")
    assert agent.job({}, EDITABLE, "a") == (["installing"], "one")
    assert agent.job({}, EDITABLE, "b") == (["updating"], "one")


@pytest.mark.parametrize("spec", [COPIED, EDITABLE])
def test_a_job_never_changes_the_code_under_another(agent, in_ci, spec):
    agent.job(PROJECT, spec, "a", stays=True)
    first = agent.environment
    assert agent.job(PROJECT | {"engine/code": "two"}, spec, "b") == (["installing"], "two")
    assert (first / "code").read_text() == "one"
    agent.end_jobs()
    assert [agent.job({}, spec, checkout) for checkout in "ab"] == [([], "one"), ([], "two")]


def test_what_a_script_installs_reaches_no_other_job(agent, in_ci):
    agent.job(PROJECT, scripts=True, stays=True)
    first = agent.environment
    assert agent.job(stays=True)[0] == ["installing"]
    shutil.rmtree(agent.environment)
    agent.end_jobs()
    (added := first / PACKAGES / "extra-1.dist-info").mkdir()
    assert agent.job()[0] == ["updating"]
    assert not added.exists()
    (first / PACKAGES / "engine-1.dist-info").rename(first / PACKAGES / "engine-2.dist-info")
    assert agent.job()[0] == ["installing"]


def test_a_failed_build_or_update_is_never_used(agent):
    for _ in range(2):
        with pytest.raises(UserError):
            agent.job(PROJECT | {"engine/code": "broken"})
    assert agent.job(PROJECT) == (["installing"], "one")
    with pytest.raises(UserError):
        agent.job({"engine/code": "broken"})
    assert agent.job(PROJECT) == (["updating"], "one")
    assert list(agent.environment.parent.glob("*-*")) == [agent.environment]


def test_an_environment_with_another_python_is_neither_reused_nor_kept(agent):
    agent.job(PROJECT)
    with pytest.raises(UserError, match=r"to have cpython 3\.99\.0, but was made with another"):
        agent.job(python=Python("other", build="cpython 3.99.0 (main)"))
    assert agent.job()[0] == []
    (agent.environment / "bin/python").unlink()
    assert agent.job()[0] == ["installing"]


def test_reuse_venv_never_rebuilds_once_in_a_call_of_nox(agent, monkeypatch):
    agent.job(PROJECT)
    monkeypatch.setattr(installer, "_built_by_this_call", set())
    assert [agent.job(rebuilds=True)[0] for _ in range(2)] == [["installing"], []]
    assert list(agent.environment.parent.glob("*-*")) == [agent.environment]


def test_only_our_own_unused_builds_are_pruned(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("NOX_TIERS_ENV_DIR", str(tmp_path / "envs"))
    agent.job(PROJECT, replace(COPIED, name="renamed"))
    assert agent.environment.is_relative_to(tmp_path / "envs")
    (theirs := agent.environment.with_name("0123456789ab-012345")).mkdir()
    builds = [agent.environment]
    for number in range(6):
        agent.job({"pins.txt": f"b=={number}"}, stays=number == 0)
        builds.append(agent.environment)
    for age, build in enumerate(builds[:2]):
        os.utime(build / "in-use", (age, age))
    agent.job()
    assert [build.exists() for build in builds] == [False, True, False, True, True, True, True]
    assert theirs.exists()


def test_a_branch_that_only_a_package_requires_is_followed_too(agent, tmp_path):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, "commit", "-qm.", "--allow-empty"], cwd=lib, check=True)
        return (lib / ".git/refs/heads/main").read_text().strip()

    subprocess.run(["git", "init", "-qb", "main", lib := tmp_path / "lib"], check=True)
    source = {"vcs": "git", "requested_revision": "main", "commit_id": commit()}
    agent.origin = {"url": lib.as_uri(), "vcs_info": source}
    agent.job(PROJECT)
    assert agent.job()[0] == []
    source["commit_id"] = commit()
    assert agent.job()[0] == ["installing"]
    assert agent.job()[0] == []
    subprocess.run(["git", "branch", "--move", "renamed"], cwd=lib, check=True)
    assert agent.job()[0] == ["installing"]


@pytest.mark.parametrize(
    ("named", "locked", "is_asked"),
    [("main", "", False), ("v1", "", True), ("v1", "old", False), ("v1", "another", True)],
)
def test_git_is_asked_about_a_branch_unless_it_is_named_or_locked(
    tmp_path, monkeypatch, named, locked, is_asked
):
    monkeypatch.setattr(freshness, "git", lambda *_: "new refs/heads/main")
    url = "https://host.invalid/lib"
    inputs = Inputs(words=[f"a @ git+https://me:word@host.invalid/lib@{named}#subdirectory=a"])
    if locked:
        lock = f'[[package]]\nname = "b"\nsource = {{ git = "{url}?rev=main#{locked}" }}'
        (tmp_path / "uv.lock").write_text(lock)
        inputs.lock = UvLock(EnvironmentSpec("default", lock="uv.lock"), tmp_path)
    source = {"vcs": "git", "requested_revision": "main", "commit_id": "old"}
    package = Distribution("b", "1", tmp_path, {"url": url, "vcs_info": source})
    assert has_a_moved_branch([package], inputs, tmp_path) == is_asked


@pytest.mark.parametrize("pins", ["", "a<3", "b==1"])
def test_a_job_in_ci_never_runs_on_an_older_release_than_a_fresh_install_takes(agent, in_ci, pins):
    agent.release = "1"
    assert agent.job(PROJECT | {"pins.txt": pins})[0] == ["installing"]
    assert agent.job()[0] == []
    [asked] = agent.asked
    assert "engine==1" in asked
    assert not any(word.endswith("/engine") for word in asked)
    agent.release = "2"
    assert agent.job()[0][-1] == "installing"
    assert agent.job()[0] == []
    agent.release = None  # The index cannot be reached.
    assert agent.job()[0] == ["note:"]


def test_the_index_is_asked_only_in_ci_and_only_if_a_package_is_not_pinned(agent, monkeypatch):
    agent.release = "1"
    assert [agent.job(PROJECT)[0] for _ in range(2)] == [["installing"], []]
    monkeypatch.setenv("CI", "true")
    assert [agent.job({"pins.txt": "A==1"})[0] for _ in range(2)] == [["installing"], []]
    assert agent.asked == []


def builds_after(hours, agent, monkeypatch, **job):
    """Move the clock on, and return whether the next job builds a new environment."""
    later = time.time() + hours * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    return "installing" in agent.job(**job)[0]


@pytest.mark.parametrize(
    ("seeded", "fetched", "pins", "expires"),
    [
        ([], ["b-1"], "", True),
        ([], ["b-1"], "b==1", False),
        ([], ["wheel-1"], "", True),
        (["pip-1", "wheel-1"], [], "", False),
        (["pip-1", "wheel-1"], ["wheel-1"], "", True),
    ],
)
def test_in_ci_what_is_not_pinned_lasts_a_day_though_the_index_shows_nothing_new(
    agent, in_ci, monkeypatch, seeded, fetched, pins, expires
):
    agent.seeded, agent.fetched = seeded, fetched
    agent.job(PROJECT | {"pins.txt": pins})
    assert not builds_after(23, agent, monkeypatch, files={"engine/code": "only updated"})
    assert builds_after(2, agent, monkeypatch) == expires
    assert not builds_after(1, agent, monkeypatch)


@pytest.mark.parametrize(
    ("pins", "ci", "expires"),
    [
        ("engine @ https://host.invalid/main.zip", "true", True),
        ("engine==1", "true", True),
        ("other @ https://host.invalid/other.zip#sha256=ab", "true", True),
        ("engine @ https://me:word@host.invalid/main.zip#sha256=ab", "true", False),
        ("engine @ https://host.invalid/main.zip", "", False),
    ],
)
def test_in_ci_an_archive_on_the_web_lasts_a_day_unless_a_hash_pins_it(
    agent, monkeypatch, pins, ci, expires
):
    monkeypatch.setenv("CI", ci)
    agent.origin = {"url": "https://host.invalid/main.zip", "archive_info": {"hash": "sha256=ab"}}
    agent.job(PROJECT | {"pins.txt": pins})
    assert not builds_after(23, agent, monkeypatch)
    assert builds_after(2, agent, monkeypatch) == expires
    assert agent.asked == []


def test_a_lock_pins_the_archives_that_it_names(tmp_path):
    url = "https://host.invalid/main.zip"
    (tmp_path / "uv.lock").write_text(f'[[package]]\nname = "a"\nsource = {{ url = "{url}" }}')
    inputs = Inputs(lock=UvLock(EnvironmentSpec("default", lock="uv.lock"), tmp_path))
    for source, is_unpinned in ((url, False), ("https://host.invalid/other.zip", True)):
        package = Distribution("a", "1", tmp_path, {"url": source, "archive_info": {}})
        assert has_an_unpinned_archive([package], inputs) == is_unpinned


def test_uv_is_told_of_an_editable_project_in_a_file_so_that_it_builds_it(agent, monkeypatch):
    commands = []

    async def record(_, arguments, remedy):
        commands.append(arguments)
        if "--constraint" in str(arguments):
            raise UserError("stop here")

    async def create(tool, python):
        (tool._folder / "bin").mkdir()

    monkeypatch.setattr(UvLock, "check", lambda *_: None)
    monkeypatch.setattr(Uv, "create", create)
    monkeypatch.setattr(Uv, "_uv", record)
    spec = EnvironmentSpec("default", lock="uv.lock", install=("-r", "more.txt"))
    with pytest.raises(UserError, match="stop here"):
        agent.job(PROJECT | {"uv.lock": "", "more.txt": "-e ./engine"}, spec)
    assert f"--editable={agent._root / 'engine'}" in commands[-1]


def test_a_project_whose_requirements_cannot_be_read_is_never_merely_updated(agent):
    agent.job(PROJECT | {"engine/code": "develop"}, EDITABLE)
    assert agent.job({"engine/requirements.txt": "a==2"}, EDITABLE)[0] == ["installing"]


def test_a_requirement_cannot_replace_the_running_nox_tiers(agent):
    agent.job(PROJECT, replace(COPIED, install=("./engine", "nox-tiers==0")))
    assert (agent.environment / PACKAGES / "nox_tiers-0.dist-info/RECORD").read_text() == "ours"


def test_a_package_that_a_script_replaced_at_the_same_version_is_noticed(agent):
    agent.job(PROJECT, EDITABLE)
    (agent.environment / PACKAGES / "engine-1.dist-info/RECORD").write_text("a frozen copy")
    assert agent.job((), EDITABLE)[0] == ["installing"]


def test_an_extra_that_the_project_lacks_is_refused_since_pip_only_warns(agent):
    files = PROJECT | {"engine/needs": "a==1\nProvides-Extra: test"}
    assert agent.job(files, replace(COPIED, install=("-e", "./engine[test]")))[0] == ["installing"]
    with pytest.raises(UserError, match='install= names "tset"'):
        agent.job((), replace(COPIED, install=("-e", "./engine[tset]")))


def test_a_token_in_the_path_of_an_index_is_not_repeated():
    output = "Looking in indexes: https://index.invalid/Zk3dddddddd44449x/simple/\nERROR: no"
    message = str(failed_step("installing it failed", output, ""))
    assert "https://index.invalid/[hidden]/simple/" in message


def test_two_environments_cannot_run_on_one_compiled_module(agent):
    ready = {}
    for name in ("a", "b"):
        installer.refuse_shared_modules(ready)
        agent.job(PROJECT | {"engine/code": "compiled"}, replace(EDITABLE, name=name))
        ready[name] = Python(str(agent.environment / "bin/python"), virtual=True)
    with pytest.raises(UserError, match=r"kernel\.abi3\.so was compiled .* environment a,"):
        installer.refuse_shared_modules(ready)
