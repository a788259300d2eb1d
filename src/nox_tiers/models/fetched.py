"""Keeps a hub model in the cache. It decides when to ask the hub, and which files to fetch."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.models import settings
from nox_tiers.models.faults import GET_ACCESS, MAKE_ROOM, TRY_LATER
from nox_tiers.models.hub import Hub
from nox_tiers.models.listing import (
    ListedFile,
    guess_listing,
    is_pattern,
    load_listing,
    matching,
    problem_with,
    problems_in,
    save_listing,
)
from nox_tiers.models.locking import locked, remove_abandoned_downloads
from nox_tiers.models.repo import Repo, is_commit
from nox_tiers.models.specs import FetchProgress, ModelSpec, OnProgress
from nox_tiers.units import show_size
from nox_tiers.wording import listing


class HubModel:
    """Checks, completes and repairs the cached copy of one model from the hub."""

    def __init__(self, model: ModelSpec) -> None:
        self._name = model.id
        self._patterns = model.files
        self._revision = model.revision or "main"
        self._pinned = is_commit(self._revision)
        self._repo = Repo(model.id)

    def ensure(self, progress: OnProgress) -> Path:
        if switch := settings.offline_switch():
            return self._repo.snapshots / self._commit_offline(switch)
        with closing(Hub(self._name, self._revision, self._repo)) as hub:
            return self._repo.snapshots / self._commit_online(hub, progress)

    def cached(self) -> Path | None:
        commit = self._usable_commit()
        return self._repo.snapshots / commit if commit else None

    def verify(self) -> list[str]:
        if commit := self._local_commit():
            return self._problems(commit, hashes=True)
        return [self._repo.ref_problem(self._revision) or "it is not in the cache"]

    def repair(self, progress: OnProgress) -> None:
        if commit := self._local_commit():
            with locked(self._name, self._repo):
                self._clear_damaged(commit, self._expected(commit), progress, hashes=True)

    # These methods look only at the cache.

    def _local_commit(self) -> str | None:
        commit = self._revision if self._pinned else self._repo.commit_of(self._revision)
        return commit if commit and (self._repo.snapshots / commit).is_dir() else None

    def _usable_commit(self) -> str | None:
        commit = self._local_commit()
        return commit if commit and not self._problems(commit) else None

    def _expected(self, commit: str) -> list[ListedFile]:
        listed = load_listing(self._repo, commit) or guess_listing(self._repo.snapshots / commit)
        return matching(listed, self._patterns)

    def _problems(self, commit: str, *, hashes: bool = False) -> list[str]:
        files = self._expected(commit)
        if load_listing(self._repo, commit) is None:
            # Another tool may have fetched no more than a config.json. Without the hub's listing,
            # only a declaration that names every file can show that none is missing.
            if not self._patterns or any(map(is_pattern, self._patterns)):
                return ["it has no list of the model's files, so some may be missing"]
            present = {file.name for file in files}
            files += [
                ListedFile(name, None, None) for name in self._patterns if name not in present
            ]
        if not files:
            return [f"no cached file matches files={list(self._patterns or '*')}"]
        return problems_in(self._repo.snapshots / commit, files, hashes=hashes)

    def _commit_offline(self, switch: str) -> str:
        if commit := self._usable_commit():
            return commit
        remedy = (
            f"Run again once with {switch} unset, or set HF_HOME to a cache that has all of it."
        )
        damage = self._repo.ref_problem(self._revision)
        if commit := self._local_commit():
            damage = listing(self._problems(commit), most=3)
            if listed := load_listing(self._repo, commit):
                self._wanted(listed)  # this raises if the patterns are at fault, and not the cache
            else:
                remedy += " If your tests need only this copy, name each of its files in files=."
        state = f"revision {self._revision} is not in the cache {self._repo.root}"
        if damage:
            state = f"the copy in {self._repo.folder} is damaged or incomplete ({damage})"
        raise UserError(
            f"model {self._name} is not cached: {state}, and {switch} forbids fetching it. {remedy}"
        )

    # These methods may ask the hub.

    def _commit_online(self, hub: Hub, progress: OnProgress) -> str:
        cached = self._usable_commit()
        commit = self._revision
        try:
            if not self._pinned:
                commit = hub.commit(self._revision, retry=not cached)
        except MachineFault:
            if not cached:
                raise
            notice = (
                f"model {self._name}: the hub cannot be reached, so {self._revision} is taken to "
                f"be commit {cached[:12]}, as it was when last fetched"
            )
            progress(FetchProgress("using the cache", notice=notice))
            return cached
        if not self._is_listed_and_whole(commit):
            try:
                self._complete(hub, commit, progress)
            except MachineFault:
                if self._problems(commit):  # a copy that lacks only its listing is usable
                    raise
        if not self._pinned:
            self._write_ref(self._revision, commit)
        return commit

    def _is_listed_and_whole(self, commit: str) -> bool:
        return load_listing(self._repo, commit) is not None and not self._problems(commit)

    def _complete(self, hub: Hub, commit: str, progress: OnProgress) -> None:
        if not self._repo.is_writable():
            self._check_read_only(commit, hub.listing(commit))
            return
        with locked(self._name, self._repo, progress):
            if not self._is_listed_and_whole(commit):
                self._fetch(hub, commit, progress)
                if self._revision != "main":
                    self._write_ref_if_main(hub, commit)

    def _check_read_only(self, commit: str, listed: Sequence[ListedFile]) -> None:
        if problems := problems_in(self._repo.snapshots / commit, self._wanted(listed)):
            remedy = GET_ACCESS
            if (older := self._usable_commit()) and not self._pinned:
                remedy += f' To go on with the commit that it has, declare revision="{older}".'
            raise MachineFault(
                f"model {self._name}: the cache {self._repo.root} is read-only, and does not have "
                f"the whole of commit {commit[:12]} ({listing(problems, most=3)}). {remedy}"
            )

    def _fetch(self, hub: Hub, commit: str, progress: OnProgress) -> None:
        repo, snapshot = self._repo, self._repo.snapshots / commit
        listed = hub.listing(commit)
        files = self._wanted(listed)
        for folder in {repo.blobs, *((snapshot / file.name).parent for file in files)}:
            repo.make_folder(folder)
        remove_abandoned_downloads(repo, files)
        # The listing is saved first, so that an interrupted download is known to be incomplete.
        save_listing(repo, commit, listed)
        self._clear_damaged(commit, files, progress, hashes=False)
        if missing := [file for file in files if not (snapshot / file.name).exists()]:
            self._check_space(missing)
            try:
                hub.download(commit, missing, progress)
            finally:
                remove_abandoned_downloads(repo, files)
        if problems := problems_in(snapshot, files):
            raise MachineFault(
                f"model {self._name}: the files that the hub sent do not match its own listing "
                f"({listing(problems, most=3)}). {TRY_LATER}"
            )

    def _wanted(self, listed: Sequence[ListedFile]) -> list[ListedFile]:
        if files := matching(listed, self._patterns):
            return files
        names = listing([file.name for file in listed], most=12) or "nothing"
        raise UserError(
            f"model {self._name}: files={list(self._patterns or '*')} matches no file of revision "
            f"{self._revision}, which has {names}. Correct files= or revision=."
        )

    def _check_space(self, missing: Sequence[ListedFile]) -> None:
        sizes = {file.digest or file.name: file.size or 0 for file in missing}
        needed = sum(size for blob, size in sizes.items() if not (self._repo.blobs / blob).exists())
        disk = shutil.disk_usage(self._repo.blobs)
        if disk.total and needed > disk.free:  # some network mounts report no size at all
            raise MachineFault(
                f"model {self._name}: it needs {show_size(needed)}, but the disk that contains "
                f"{self._repo.root} has {show_size(disk.free)} free. {MAKE_ROOM}"
            )

    def _clear_damaged(
        self,
        commit: str,
        files: Sequence[ListedFile],
        progress: OnProgress,
        *,
        hashes: bool,
    ) -> None:
        """Move each damaged file out of the way, so that it is downloaded again.

        huggingface_hub trusts any blob that exists, so the blob must go as well as the link to it.
        """
        for file in files:
            link = self._repo.snapshots / commit / file.name
            blobs = [self._repo.blobs / file.digest] if file.digest else []
            # The blob is checked first: once it has gone, a link to it needs no second hashing.
            for path in (*blobs, link):
                if not (problem := problem_with(path, file, hashes=hashes)):
                    if path.resolve() == link.resolve():
                        break
                elif path.exists():
                    whereabouts = self._take_away(path, is_blob=path != link)
                    notice = f"model {self._name}: {problem}, so {link} is replaced. {whereabouts}"
                    progress(FetchProgress("replacing a file", notice=notice))
                else:
                    path.unlink(missing_ok=True)  # it may be a dangling link

    def _take_away(self, path: Path, *, is_blob: bool) -> str:
        """Move or unlink a damaged file, and return a sentence that says where its content is."""
        content = path.resolve()
        if path.is_symlink():
            path.unlink()
            # With Xet, a blob is a link into a store that all models share. Any other link may
            # lead to a good file of another revision, or to one of the user's.
            if not (is_blob and content.is_relative_to((self._repo.root / "blobs").resolve())):
                return f"It was a link to {content}, which is left as it is."
        kept = self._repo.set_aside(content)
        return f"The old file is now in {kept}, for you to keep or delete."

    def _write_ref_if_main(self, hub: Hub, commit: str) -> None:
        """Record the commit as `main`, if the hub says that it is.

        A test that loads the model by its name alone can then find it offline.
        """
        with suppress(MachineFault, UserError):
            if hub.commit("main", retry=False) == commit:
                self._write_ref("main", commit)

    def _write_ref(self, name: str, commit: str) -> None:
        """Record which commit a branch or tag points to.

        Every user of the cache trusts this, so pass only what the hub has just said.
        """
        if self._repo.commit_of(name) != commit:
            with suppress(OSError):  # the snapshot is usable even if the cache is read-only
                self._repo.write(self._repo.ref(name), commit)
