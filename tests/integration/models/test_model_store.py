"""Models from the hub, against a mock on loopback, with real processes and locks.

A downloader process is slow to start, so tests of what is asked and kept use `no_child` instead.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock
from support.mock_hub import FILES, MockHub
from support.model_processes import (
    Processes,
    as_user,
    await_activity,
    await_true,
    bound_by_permissions,
    has_ended,
    make_read_only,
    on_small_disk,
    outcome,
)

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.models import downloader, settings, store
from nox_tiers.models.hub import Hub
from nox_tiers.models.listing import guess_listing
from nox_tiers.models.locking import remove_abandoned_downloads
from nox_tiers.models.repo import Repo
from nox_tiers.models.specs import FetchProgress, ModelSpec

NAME = "org/tiny"
WEIGHTS = "model.safetensors"
UNPINNED = ModelSpec(NAME)
TOKEN = "a-secret-token"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        for name, value in hub.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("NOX_TIERS_HUB_TIMEOUT", raising=False)
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")  # a reconnection would count twice
        yield hub


@pytest.fixture(autouse=True)
def pinned(hub):
    return ModelSpec(NAME, revision=hub.add(NAME))


@pytest.fixture
def no_child(hub, tmp_path, monkeypatch):
    """Answer the requests to the hub in this process, with no pause before a retry."""

    def ask(self, request, *_):
        reply = downloader.Downloader(self._name, self._revision).answer(request)
        if isinstance(reply, Exception):
            raise reply
        return reply.value

    hub.point_library_here(tmp_path, monkeypatch)
    monkeypatch.setattr(Hub, "_ask", ask)
    monkeypatch.setattr(os, "umask", lambda mask: mask)
    clock = SimpleNamespace(sleep=lambda seconds: None, monotonic=time.monotonic)
    monkeypatch.setattr(downloader, "time", clock)


@pytest.fixture
def spec(pinned):
    return f"{NAME!r}, revision={pinned.revision!r}"


@pytest.fixture
def repo(hub):
    return settings.cache_root() / "models--org--tiny"


@pytest.fixture
def processes():
    with closing(Processes()) as processes:
        yield processes


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.env(tmp_path_factory.mktemp("warm")).items():
            patch.setenv(name, value)
        ensure(ModelSpec(NAME, revision=hub.add(NAME)))
        return settings.cache_root()


@pytest.fixture
def snapshot(warm_cache, repo, pinned):
    """The model's folder, in a cache that has all of it."""
    shutil.copytree(warm_cache, repo.parent, symlinks=True)
    return repo / "snapshots" / pinned.revision


def ensure(model):
    return store.ensure(model, lambda progress: None)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def library(code, **env):
    imports = "from huggingface_hub import scan_cache_dir, snapshot_download"
    command = [sys.executable, "-c", f"{imports}; {code}"]
    return subprocess.check_output(command, env=os.environ | env, text=True).strip()


def test_a_fetch_reports_bytes_and_leaves_a_cache_that_the_library_reads_by_name(pinned):
    assert store.cached(pinned) is None
    assert store.verify(pinned) == ["it is not in the cache"]
    assert not settings.cache_root().exists()

    seen = []
    folder = store.ensure(pinned, seen.append)

    total = sum(map(len, FILES.values()))
    assert seen[0] == FetchProgress("downloading", 0, total)
    assert seen[-1] == FetchProgress("downloading", total, total)
    assert contents(folder) == FILES
    assert store.verify(pinned) == []
    by_name = f"assert not scan_cache_dir().warnings; print(snapshot_download({NAME!r}))"
    assert library(by_name, HF_HUB_OFFLINE="1") == str(folder)


def test_a_warm_pinned_model_makes_no_request(hub, snapshot, pinned, spec, processes):
    assert processes.run(spec) == f"ready {snapshot}"
    assert store.cached(pinned) == snapshot
    assert hub.requests == []


@pytest.mark.usefixtures("no_child")
def test_a_cache_that_another_tool_filled_is_not_fetched_again(hub, pinned, repo):
    library(f"snapshot_download({NAME!r}, revision={pinned.revision!r})")
    hub.requests.clear()
    assert contents(ensure(pinned)) == FILES
    assert len(hub.requests) == (0 if (repo / "trees").exists() else 2)  # its files, and main


@pytest.mark.usefixtures("no_child")
def test_an_unpinned_model_asks_once_and_follows_the_hub(hub, snapshot, pinned, repo):
    assert ensure(UNPINNED) == snapshot
    assert len(hub.requests) == 1

    newer = hub.add(NAME, FILES | {"config.json": b"{}"})
    assert ensure(UNPINNED).name == newer
    assert hub.downloads == {(NAME, "config.json"): 1}

    assert ensure(pinned) == snapshot
    assert (repo / "refs/main").read_text() == newer


@pytest.mark.usefixtures("no_child")
def test_an_unpinned_model_falls_back_to_its_copy(hub, snapshot, monkeypatch):
    hub.fail(503)
    seen = []
    assert store.ensure(UNPINNED, seen.append) == snapshot
    assert f"main is taken to be commit {snapshot.name[:12]}" in seen[0].notice
    hub.close()
    assert ensure(UNPINNED) == snapshot
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert ensure(UNPINNED) == snapshot


@pytest.mark.usefixtures("no_child")
def test_tags_and_patterns(hub, repo, monkeypatch):
    commit = hub.add(NAME, FILES | {"onnx/a.bin": b"a", "empty": b""}, ref="v1")
    part = ModelSpec(NAME, revision="v1", files=("*.json", "onnx/"))
    whole = replace(part, files=())
    assert set(contents(ensure(part))) == {"config.json", "onnx/a.bin"}
    assert contents(repo / "refs") == {"v1": commit.encode()}
    assert store.cached(whole) is None
    assert len(contents(ensure(whole))) == 4
    assert set(hub.downloads.values()) == {1}
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with pytest.raises(UserError, match=r"matches no file .* has config\.json"):
            ensure(replace(part, files=("*.gguf",)))


def test_a_local_folder(tmp_path):
    assert ensure(ModelSpec("mine", path=tmp_path)) == tmp_path
    absent = ModelSpec("mine", path=tmp_path / "absent")
    assert store.cached(absent) is None
    with pytest.raises(UserError, match=r"no folder .* correct path="):
        ensure(absent)


# Faults of the hub


@pytest.mark.parametrize(
    ("model", "fault", "message"),
    [
        (UNPINNED, 401, r"HTTP 401.*HF_TOKEN"),
        (ModelSpec("org/typo"), None, r"HTTP 404.*Check the id"),
        (ModelSpec(NAME, revision="f" * 40), None, r"no revision 'f+'.*revision="),
        (ModelSpec("not a/valid/id"), None, r"Check the model's id"),
    ],
    ids=["401", "404", "revision", "id"],
)
@pytest.mark.usefixtures("no_child")
def test_a_refusal_is_the_users_to_fix(hub, model, fault, message):
    if fault:
        hub.fail(fault)
    with pytest.raises(UserError, match=message):
        ensure(model)
    assert len(hub.requests) <= 1


@pytest.mark.usefixtures("no_child")
def test_a_gated_model_needs_the_right_token(hub, pinned, monkeypatch):
    hub.add(NAME, token=TOKEN)
    with pytest.raises(UserError, match=r"gated.*Accept its terms.*HF_TOKEN"):
        ensure(pinned)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(ensure(pinned)) == FILES
    assert store.verify(pinned) == []


def test_no_message_shows_a_secret(hub, pinned, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("://", f"://me:{TOKEN}@"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fail(403)
    with pytest.raises(UserError, match="HTTP 403") as caught:
        ensure(pinned)
    assert TOKEN not in str(caught.value)


def test_passing_faults_are_retried_whatever_a_library_prints(hub, pinned, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, threading, time\n"
        "def chatter():\n"
        "    while not time.sleep(0.002): os.write(1, b'out'); os.write(2, b'err')\n"
        "threading.Thread(target=chatter, daemon=True).start()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hub.fail(502, times=1)
    hub.fail(429, file="config.json", times=1, retry_after=1)
    hub.fail("cut", file=WEIGHTS, times=1)
    assert contents(ensure(pinned)) == FILES
    assert set(hub.downloads.values()) == {2}


@pytest.mark.parametrize("file", [None, WEIGHTS])
@pytest.mark.usefixtures("no_child")
def test_a_long_retry_after_is_not_waited_for(hub, pinned, file):
    hub.fail(429, file=file, retry_after=3600)
    with pytest.raises(MachineFault, match=r"HTTP 429, retry after 1h.*Try again later"):
        ensure(pinned)
    assert hub.downloads[NAME, WEIGHTS] <= 1


@pytest.mark.usefixtures("no_child")
def test_lasting_faults_end_as_faults_of_the_machine(hub, pinned, repo, tmp_path, monkeypatch):
    hub.fail(500, file=WEIGHTS)
    with pytest.raises(MachineFault, match=r"HTTP 500.*Try again later"):
        ensure(pinned)
    assert not list(repo.rglob("*.incomplete"))
    with MockHub() as gone:
        gone.point_library_here(tmp_path, monkeypatch)
    with pytest.raises(MachineFault, match=r"Check the network.*Try again later"):
        ensure(UNPINNED)


def test_a_transfer_that_is_always_cut_ends(hub, pinned, repo, monkeypatch):
    hub.fail("cut", file=WEIGHTS)
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", "1500ms")
    with pytest.raises(MachineFault, match="Try again later"):
        ensure(pinned)
    assert not list(repo.rglob("*.incomplete"))


@pytest.mark.parametrize("file", [None, WEIGHTS])
def test_a_stall_ends_and_leaves_nothing_running_or_locked(hub, pinned, repo, monkeypatch, file):
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", "500ms")
    hub.fail("stall", file=file)
    before = psutil.Process().children()
    with pytest.raises(MachineFault, match=r"stalled.*NOX_TIERS_HUB_TIMEOUT"):
        ensure(pinned)
    assert psutil.Process().children() == before
    assert not list(repo.rglob("*.incomplete"))
    with FileLock(Repo(NAME).locks / "nox-tiers.lock", timeout=0):
        pass

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert store.cached(pinned) is None


def test_a_slow_transfer_is_no_stall_for_its_owner_or_a_waiter(hub, spec, processes, monkeypatch):
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", "2s")
    hub.fail("slow", file=WEIGHTS, seconds=3.5)
    for process in [processes.start(spec), processes.start(spec)]:
        assert outcome(process).startswith("ready")
    assert hub.downloads[NAME, WEIGHTS] == 1


@pytest.mark.parametrize("value", ["90", "soon", "0s"])
def test_a_bad_stall_limit(pinned, monkeypatch, value):
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", value)
    with pytest.raises(UserError, match=r"NOX_TIERS_HUB_TIMEOUT.*90s"):
        ensure(pinned)


@pytest.mark.usefixtures("no_child")
def test_a_listing_cannot_name_a_file_outside_the_cache(hub):
    commit = hub.add(NAME, {"../../../../kept": b"x"})
    with pytest.raises(UserError, match="outside"):
        ensure(ModelSpec(NAME, revision=commit))


# Several processes


def test_four_processes_fetch_each_file_once(hub, spec, processes):
    hub.fail("stall", file=WEIGHTS)
    first = processes.start(spec)
    assert hub.faulted.wait(60)
    others = [processes.start(spec) for _ in range(3)]
    for process in others:
        await_activity(process, "waiting for another process")
    hub.heal()
    assert len({outcome(process) for process in [first, *others]}) == 1
    assert hub.downloads == {(NAME, name): 1 for name in FILES}


def test_a_waiter_takes_over_from_a_killed_holder(hub, pinned, spec, repo, processes):
    hub.fail("stall", file=WEIGHTS, times=1)
    holder = processes.start(spec)
    assert hub.faulted.wait(60)
    (child,) = psutil.Process(holder.pid).children()
    waiter = processes.start(spec)
    await_activity(waiter, "waiting")
    assert list(repo.rglob("*.incomplete"))

    holder.kill()

    await_true(lambda: has_ended(child))
    assert outcome(waiter).startswith("ready")
    assert store.verify(pinned) == []
    assert not list(repo.rglob("*.incomplete"))


def test_a_stopped_holder_and_a_killed_downloader(hub, pinned, spec, processes, monkeypatch):
    hub.fail("stall", file=WEIGHTS)
    holder = processes.start(spec)
    assert hub.faulted.wait(60)
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", "500ms")
    with pytest.raises(MachineFault, match=r"no sign of life.*Resume or end it"):
        ensure(pinned)

    psutil.Process(holder.pid).children()[0].kill()
    holder.send_signal(signal.SIGCONT)
    assert "MachineFault model org/tiny: the downloader died (status -9" in outcome(holder)


def test_only_abandoned_partial_copies_of_the_wanted_files_are_deleted(snapshot, repo):
    busy, stale = ((snapshot / name).resolve().name for name in FILES)
    for blob in (busy, stale, "other"):
        (repo / "blobs" / f"{blob}.1.incomplete").touch()
    with FileLock(repo.parent / ".locks" / repo.name / f"{busy}.lock"):
        remove_abandoned_downloads(Repo(NAME), guess_listing(snapshot))
    assert {path.name.split(".")[0] for path in repo.rglob("*.incomplete")} == {busy, "other"}


def test_one_user_finishes_what_another_began(hub, spec, repo, processes):
    settings.cache_root().mkdir(parents=True)
    settings.cache_root().chmod(0o1777)
    hub.fail("stall", file=WEIGHTS, times=1)
    first = processes.start(spec, prefix=as_user(60001))
    assert hub.faulted.wait(60)
    await_true(lambda: any(repo.glob("snapshots/*/config.json")))
    (child,) = psutil.Process(first.pid).children()
    first.kill()
    await_true(lambda: has_ended(child))

    assert processes.run(spec, prefix=as_user(60002)).startswith("ready")
    assert hub.downloads[NAME, "config.json"] == 1
    assert not list(repo.rglob("*.incomplete"))


# Faults of the disk


@pytest.mark.usefixtures("no_child")
def test_a_model_that_cannot_fit_is_not_started(hub, pinned):
    hub.claimed_sizes[WEIGHTS] = 1 << 60
    with pytest.raises(MachineFault, match=r"it needs .* free.*HF_HOME"):
        ensure(pinned)
    assert not hub.downloads


def test_a_disk_that_fills_during_the_transfer(hub, spec, processes):
    hub.claimed_sizes[WEIGHTS] = 1
    said = processes.run(spec, prefix=on_small_disk(settings.cache_root(), "100k"))
    assert said.startswith("MachineFault")
    assert "is full" in said
    assert hub.downloads[NAME, WEIGHTS] == 1


def test_a_read_only_cache_serves_what_it_has(hub, snapshot, spec, processes):
    make_read_only(settings.cache_root())
    prefix = bound_by_permissions()
    newer = hub.add(NAME, {"config.json": b"{}"})
    assert processes.run(spec, prefix=prefix) == f"ready {snapshot}"
    assert hub.requests == []

    said = processes.run(repr(NAME), prefix=prefix)
    assert said.startswith("MachineFault")
    assert f"is read-only, and does not have the whole of commit {newer[:12]}" in said
    assert f'revision="{snapshot.name}"' in said


def test_a_read_only_copy_with_no_listing_is_checked_against_the_hub(
    snapshot, repo, spec, processes
):
    shutil.rmtree(repo / "nox-tiers")
    (snapshot / WEIGHTS).unlink()
    make_read_only(settings.cache_root())
    assert f"{WEIGHTS} is missing" in processes.run(spec, prefix=bound_by_permissions())


# Damaged caches


@pytest.mark.parametrize(
    ("damage", "cause", "downloads"),
    [
        (lambda folder: os.truncate(folder / WEIGHTS, 9), f"{WEIGHTS} is cut short", 1),
        (lambda folder: (folder / WEIGHTS).resolve().unlink(), f"{WEIGHTS} is missing", 1),
        (lambda folder: os.truncate(folder.parents[1] / "refs/main", 0), "refs/main is empty", 0),
    ],
    ids=["cut", "dangling", "ref"],
)
@pytest.mark.usefixtures("no_child")
def test_damage_is_explained_offline_and_repaired_online(
    hub, snapshot, monkeypatch, damage, cause, downloads
):
    damage(snapshot)
    assert store.cached(UNPINNED) is None
    assert cause in store.verify(UNPINNED)[0]
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(UserError, match=f"{cause}.*with HF_HUB_OFFLINE unset"):
            ensure(UNPINNED)
    assert hub.requests == []

    assert contents(ensure(UNPINNED)) == FILES
    assert store.verify(UNPINNED) == []
    assert hub.downloads.total() == downloads


@pytest.mark.usefixtures("no_child")
def test_a_pinned_commit_is_never_offered_as_main(hub, pinned, repo, monkeypatch):
    hub.add(NAME, FILES | {"config.json": b"{}"})
    snapshot = ensure(pinned)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert ensure(pinned) == snapshot
    assert not (repo / "refs/main").exists()
    with pytest.raises(UserError, match="revision main is not in the cache"):
        ensure(UNPINNED)


def test_offline_and_not_cached(pinned, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with pytest.raises(UserError, match=r"is not in the cache.*HF_HUB_OFFLINE unset"):
        ensure(pinned)


@pytest.mark.usefixtures("no_child")
def test_only_hashes_find_changed_bytes_and_repair_drops_just_those(hub, snapshot, pinned, repo):
    # As with Xet, the blob is itself a link, into a store that all models share.
    blob, shared = (snapshot / WEIGHTS).resolve(), repo.parent / "blobs/ab/shared"
    shared.parent.mkdir(parents=True)
    shared.write_bytes(bytes(len(FILES[WEIGHTS])))
    blob.unlink()
    blob.symlink_to(shared)
    assert store.cached(pinned) == snapshot
    assert store.verify(pinned) == [f"{WEIGHTS} does not match its hash"]

    store.repair(pinned, lambda progress: None)

    assert not shared.exists()
    assert contents(ensure(pinned)) == FILES
    assert hub.downloads == {(NAME, WEIGHTS): 1}


@pytest.mark.parametrize("how", ["in place", "as a plain file", "as a link to another model"])
def test_a_file_that_somebody_changed_is_named_and_kept(snapshot, pinned, repo, how):
    config, edited = snapshot / "config.json", FILES["config.json"].upper()
    if how != "in place":
        config.unlink()
    if how == "as a link to another model":
        config.symlink_to(repo.parent / "another")
    config.write_bytes(edited)
    assert store.cached(pinned) is None

    seen = []
    store.repair(pinned, seen.append)

    [progress] = seen
    assert f"config.json does not match its hash, so {config} is replaced" in progress.notice
    assert not os.path.lexists(config)
    kept = re.search(r"(?:now in|link to) (\S+),", progress.notice)[1]
    assert Path(kept).read_bytes() == edited


def test_a_copy_with_no_listing_serves_only_if_its_files_are_named_and_whole(
    snapshot, pinned, repo, monkeypatch
):
    (repo / "nox-tiers" / f"{pinned.revision}.json").write_text('[["half')
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for files in [(), ("*.json",), (*FILES, "tokenizer.json")]:
        model = replace(pinned, files=files)
        assert store.cached(model) is None
        assert "missing" in store.verify(model)[0]
        with pytest.raises(UserError, match=r"not cached.*name each of its files"):
            ensure(model)
    pinned = replace(pinned, files=tuple(FILES))
    assert ensure(pinned) == snapshot

    os.truncate(snapshot / WEIGHTS, 9)
    with pytest.raises(UserError, match="does not match its hash"):
        ensure(pinned)

    header = json.dumps({"weight": {"data_offsets": [0, 1 << 30]}}).encode()
    (snapshot / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(snapshot / WEIGHTS, 1 << 29)  # too large to hash on every run
    with pytest.raises(UserError, match="is cut short"):
        ensure(pinned)


@pytest.mark.parametrize(
    ("variables", "root"),
    [
        ({}, "/home/me/.cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "/xdg"}, "/xdg/huggingface/hub"),
        ({"XDG_CACHE_HOME": "/xdg", "HF_HOME": "~/hf"}, "/home/me/hf/hub"),
        ({"HF_HOME": "/hf", "HUGGINGFACE_HUB_CACHE": "/old"}, "/old"),
        ({"HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_CACHE": "$HOME/new"}, "/home/me/new"),
    ],
)
def test_the_cache_is_where_the_library_has_it(monkeypatch, variables, root):
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home/me", **variables}.items():
        monkeypatch.setenv(name, value)
    assert str(settings.cache_root()) == root
