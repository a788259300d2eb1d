"""Builds models from recipes, and keeps them in the hub's cache as if they had been fetched.

Each build leaves a snapshot, which is named after its content, and a record of what it read. A
snapshot is used again only while one of its records is valid.
"""

from __future__ import annotations

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from nox_tiers.digests import digest, file_digest
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.processes.opened_files import READ, watching
from nox_tiers.host.processes.orders import Exited, describe_exit
from nox_tiers.models import settings
from nox_tiers.models.build_record import (
    FORMAT,
    BuildRecord,
    Present,
    build_variables,
)
from nox_tiers.models.build_watch import Observed
from nox_tiers.models.builder import Answer
from nox_tiers.models.faults import GET_ACCESS
from nox_tiers.models.hub import Hub
from nox_tiers.models.listing import (
    ListedFile,
    files_under,
    forget_listing,
    load_listing,
    problem_with,
    save_listing,
)
from nox_tiers.models.locking import locked
from nox_tiers.models.repo import Repo, is_commit, set_mode
from nox_tiers.models.specs import FetchProgress, ModelSpec, OnProgress
from nox_tiers.storage import to_json

_KEPT_SECONDS = 7 * 24 * 3600  # a build is kept for this long after its last use
_ALWAYS_HASHED = 1 << 20  # files up to this size are hashed each time that a build is used
_DRAFT_PREFIX = "nox-tiers-"


class BuiltModel:
    """Finds or makes a build of one model, for one checkout and environment."""

    def __init__(self, model: ModelSpec, root: Path, environment: str) -> None:
        self._name, self._root, self._environment = model.id, root, environment
        self._recipe = digest((model.id, model.revision))
        self._repo = Repo("nox-tiers-built/" + re.sub(r"\W+", "-", model.id, flags=re.ASCII)[:96])
        self._builds = self._repo.folder / "builds"
        self._drafts = self._repo.folder / "drafts"

    def ensure(self, progress: OnProgress) -> Path:
        snapshot, reason = self._find()
        if snapshot:
            return snapshot
        if not self._repo.is_writable():
            since = f", since {reason}" if reason else ""
            raise MachineFault(
                f"model {self._name}: it has to be built{since}, but the cache {self._repo.root} "
                f"is read-only. {GET_ACCESS}"
            )
        with locked(self._name, self._repo, progress):
            snapshot, reason = self._find()
            if snapshot:
                return snapshot
            if reason:
                notice = f"model {self._name} is built again, since {reason}"
                progress(FetchProgress("building", notice=notice))
            progress(FetchProgress("building"))
            self._remove_unused()
            return self._build(progress)

    # `cached`, `verify` and `repair` may be called from outside the build's environment. So they
    # judge a build by the files that it read, and ignore packages and variables.

    def cached(self) -> Path | None:
        for name in self._likely_snapshots():
            if not self._problems(name, hashes=False):
                return self._repo.snapshots / name
        return None

    def verify(self) -> list[str]:
        if not (snapshots := self._likely_snapshots()):
            return ["it has not been built from this recipe and these files"]
        return [problem for name in snapshots for problem in self._problems(name, hashes=True)]

    def repair(self, progress: OnProgress) -> None:
        if snapshots := self._likely_snapshots():
            with locked(self._name, self._repo):
                for name in snapshots:
                    self._set_aside_if_changed(name, progress)

    def _likely_snapshots(self) -> list[str]:
        """Return the snapshots that were built from today's recipe and files."""
        present = Present(self._root)
        names = (
            record.snapshot
            for _, record in self._records()
            if (record.environment, record.recipe) == (self._environment, self._recipe)
            and not present.changed_path(record)
            and (self._repo.snapshots / record.snapshot).exists()
        )
        return list(dict.fromkeys(names))

    # These methods find an existing build.

    def _records(self) -> Iterator[tuple[Path, BuildRecord]]:
        """Yield each readable record with its file, the most recently used first."""
        for file in sorted(self._builds.glob("*.json"), key=_last_use, reverse=True):
            try:
                record = msgspec.convert(json.loads(file.read_bytes()), BuildRecord)
            except (OSError, ValueError, msgspec.ValidationError):
                continue
            if record.format == FORMAT and is_commit(record.snapshot):
                yield file, record

    def _find(self) -> tuple[Path | None, str]:
        """Return a usable snapshot, or else None and the reason why the latest build is stale."""
        present = Present(self._root)
        reasons = []
        for file, record in self._records():
            if record.environment != self._environment:
                continue
            if reason := self._difference(record, present):
                reasons.append(reason)
                continue
            with suppress(OSError):  # the cache may be read-only
                file.touch()
            return self._repo.snapshots / record.snapshot, ""
        return None, reasons[0] if reasons else ""

    def _difference(self, record: BuildRecord, present: Present) -> str | None:
        if record.recipe != self._recipe:
            return "its recipe or its revision changed"
        if difference := present.difference(record):
            return difference
        if problems := self._problems(record.snapshot, hashes=False):
            return f"in {self._repo.snapshots / record.snapshot}, {problems[0]}"
        for model, branch, commit in record.branches:
            if _has_moved(model, branch, commit):
                return f"{branch} of {model} has moved"
        return None

    def _problems(self, snapshot: str, *, hashes: bool) -> list[str]:
        if not (files := load_listing(self._repo, snapshot)):
            return ["the list of its files is missing"]
        folder = self._repo.snapshots / snapshot
        problems = []
        for file in files:
            is_small = (file.size or 0) <= _ALWAYS_HASHED
            if problem := problem_with(folder / file.name, file, hashes=hashes or is_small):
                problems.append(problem)
        added = files_under(folder).keys() - {file.name for file in files}
        return [*problems, *(f"{name} was added" for name in sorted(added))]

    # These methods make a new build.

    def _build(self, progress: OnProgress) -> Path:
        for left_by_a_killed_build in self._drafts.glob(f"{_DRAFT_PREFIX}*"):
            shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
        for folder in (self._repo.snapshots, self._drafts):
            self._repo.make_folder(folder)
        # Each draft has a new name, since a killed build's children may still be writing.
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=self._drafts))
        try:
            record = self._watch_builder(draft)
            record.snapshot = self._publish(draft, progress)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        text = to_json(record)
        file = self._builds / f"{digest(text)[:40]}.json"
        self._repo.write(file, text)
        set_mode(file, self._repo.mode() & 0o666)  # so that each user can mark it as used
        return self._repo.snapshots / record.snapshot

    def _watch_builder(self, draft: Path) -> BuildRecord:
        """Run the recipe, and return the record of what it read."""
        present = Present(self._root)
        python, began = present.python(), time.time_ns()
        with watching(present.top, READ, besides=[present.cache]) as opened:
            observed = self._run_builder(draft)
        record = observed.record
        record.environment, record.recipe, record.python = self._environment, self._recipe, python
        record.values = present.values(record)
        # Add what compiled code and child processes read, which the builder may have missed.
        known = {name for use, name, _ in record.paths if use == "content"}
        written = set(map(Path, observed.written))
        for file in sorted(opened):
            name = present.name_of(file)
            is_import = file.suffix == ".py" and not observed.started_a_process
            if name in known or is_import or not written.isdisjoint([file, *file.parents]):
                continue
            state = present.state("content", name)
            if file.exists() and file.stat().st_ctime_ns >= began:
                state = "changed during the build"
            record.paths.append(("content", name, state))
        return record

    def _run_builder(self, draft: Path) -> Observed:
        with tempfile.NamedTemporaryFile(prefix="nox-tiers-") as answer_file:
            arguments = [self._name, str(draft), answer_file.name, *sys.path]
            status = subprocess.call(
                [sys.executable, "-m", "nox_tiers.models.builder", *arguments],
                cwd=self._root,
                env=build_variables(),
                stdin=subprocess.DEVNULL,
            )
            text = answer_file.read()
        if status or not text:
            ending = f"model {self._name}: its recipe {describe_exit(Exited(status))}"
            if status in (-signal.SIGKILL, -signal.SIGTERM):
                raise MachineFault(f"{ending}; try again")
            raise UserError(f"{ending}. Make the function given as build= return.")
        answer = msgspec.convert(json.loads(text), Answer)
        if answer.observed is None:
            raise MachineFault(answer.problem) if answer.retry else UserError(answer.problem)
        return answer.observed

    def _publish(self, draft: Path, progress: OnProgress) -> str:
        """Turn the draft into a snapshot, and return the snapshot's name."""
        paths = files_under(draft)
        if not paths:
            raise UserError(
                f"model {self._name}: its recipe wrote no file. The function given as build= "
                "must write the model into the folder that it is given."
            )
        files = [
            ListedFile(name, path.stat().st_size, file_digest(path)) for name, path in paths.items()
        ]
        name = digest(files)[:40]
        snapshot = self._repo.snapshots / name
        save_listing(self._repo, name, files)
        self._set_aside_if_changed(name, progress)
        if snapshot.exists():
            return name
        mode = self._repo.mode()
        # mkdtemp and safetensors both create files that other users cannot read.
        for path in (draft, *draft.rglob("*")):
            if not path.is_symlink():
                set_mode(path, mode if path.is_dir() else mode & (0o664 | path.stat().st_mode))
        draft.rename(snapshot)
        if problems := self._problems(name, hashes=False):
            snapshot.rename(draft)
            raise UserError(
                f"model {self._name}: once its folder is moved, {problems[0]}. Make the function "
                "given as build= use relative links, and close its files before it returns."
            )
        return name

    def _set_aside_if_changed(self, name: str, progress: OnProgress) -> None:
        snapshot = self._repo.snapshots / name
        if snapshot.exists() and (problems := self._problems(name, hashes=True)):
            kept = self._repo.set_aside(snapshot)
            notice = (
                f"model {self._name}: {', '.join(problems)}, so {snapshot} is replaced. The old "
                f"folder is now in {kept}, for you to keep or delete."
            )
            progress(FetchProgress("replacing a build", notice=notice))

    def _remove_unused(self) -> None:
        """Delete the builds that nobody has used lately, except any that somebody has edited."""
        records = dict(self._records())
        unused = {file for file in records if time.time() - _last_use(file) > _KEPT_SECONDS}
        needed = {record.snapshot for file, record in records.items() if file not in unused}
        for file in unused:
            name = records[file].snapshot
            with suppress(OSError):  # the files may belong to another user
                file.unlink()
                if name not in needed and not self._problems(name, hashes=True):
                    shutil.rmtree(self._repo.snapshots / name)
                    forget_listing(self._repo, name)


def _last_use(record: Path) -> float:
    try:
        return record.stat().st_mtime
    except OSError:
        return 0.0


def _has_moved(model: str, branch: str, commit: str) -> bool:
    """Return whether the hub now names another commit for the branch.

    If the hub cannot be asked the answer is False, as the recipe would get the cached commit too.
    """
    if settings.offline_switch():
        return False
    try:
        with closing(Hub(model, branch, Repo(model))) as hub:
            return hub.commit(branch, retry=False) != commit
    except MachineFault:
        return False
    except UserError:
        return True
