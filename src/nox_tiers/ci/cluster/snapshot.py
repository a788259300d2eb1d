"""The working tree as a cluster gets it: every file that git does not ignore, as it is now."""

from __future__ import annotations

import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nox_tiers.ci.cluster import agent
from nox_tiers.ci.cluster.connection import ClusterRefused, Connection
from nox_tiers.errors import UserError
from nox_tiers.project.checkout import untracked_files
from nox_tiers.project.git import git, top_of
from nox_tiers.project.paths import PathIndex, file_of
from nox_tiers.results.conditions import digest_of
from nox_tiers.storage import is_our_junit
from nox_tiers.terminal_text import warn
from nox_tiers.units import GIB, count_of, show_size
from nox_tiers.wording import listing

_MOST_FILES, _MOST_BYTES = 200_000, 4 * GIB
_PIECE_BYTES = 1 << 20
_HANDOVER_SECONDS = 5  # The run before this one may still be waiting for Slurm to end its jobs.
# The agent of a resumed run keeps its copy until it notices that its nox is gone.
_RESUME_SECONDS = 2 * agent.SILENCE_SECONDS


class Copy(NamedTuple):
    """A run's claim on one of the copies of its checkout that a cluster has."""

    number: int  # Runs that go on at the same time get copies with different numbers.
    run: str  # This is the name by which the cluster knows the run.


class Sent(NamedTuple):
    """Where a snapshot is on its cluster, and what it took to bring it up to date."""

    copy: Copy
    folder: str
    files: int
    size: int
    is_as_left: bool  # It is exactly as the resumed run left it, with all that its jobs made.

    def __str__(self) -> str:
        if not self.files:
            return "its copy of the working tree is up to date"
        return f"sent {count_of(self.files, 'file')}, {show_size(self.size)}"


@dataclass(frozen=True)
class TreeSnapshot:
    """The files to send, as they were when the run began."""

    top: Path
    files: Mapping[str, str]  # This has the digest of each file, by its path from `top`.

    @classmethod
    def of(cls, root: Path) -> TreeSnapshot:
        """Return the snapshot of the git checkout that has this folder."""
        top = top_of(root)
        if not top or git(root, "check-ignore", "--quiet", ".") is not None:
            raise UserError(
                f"--on sends the files that git does not ignore, but {root} is in no git checkout; "
                "run `git init`, and list in .gitignore what must stay here"
            )
        try:
            names = list(_files_in(top))
            _refuse_if_too_large({name: (top / name).lstat().st_size for name in names})
            digests = {name: agent.digest_of(top / name) for name in names}
        except OSError as error:
            raise UserError(f"{error.filename} cannot be sent: {error.strerror}") from None
        return cls(top, {name: digest for name, digest in digests.items() if digest})

    @property
    def digest(self) -> str:
        return digest_of(self.files)

    def refuse_if_unsent(self, root: Path, paths: Iterable[str]) -> None:
        """Refuse a path of the command line that is here, but that the cluster would not get."""
        sent = PathIndex(os.path.relpath(self.top / name, root.resolve()) for name in self.files)
        for file in map(file_of, paths):
            is_linked = (root / file).resolve() != Path(os.path.normpath(root.resolve() / file))
            if (root / file).exists() and not is_linked and not sent.under(file):
                raise UserError(
                    f"git ignores {file}, so --on would not send it; add it with `git add -f`"
                )

    def send(self, connection: Connection, resumed: Copy | None = None) -> Sent:
        """Make one of the cluster's trees equal to this one, if possible that of a resumed run."""
        copy, folder, last_run = self._take_copy(connection, resumed)
        outdated, others = connection.ask("compare", self.files)
        is_as_left = bool(resumed) and not outdated and (copy.number, last_run) == resumed
        if not is_as_left:
            # What git ignores may stay there, such as an environment or the output of a build.
            connection.ask("remove", [*outdated, *self._not_ignored(others)])
        batch: list[tuple[str, str, str]] = []
        size = size_sent = 0
        for name, data in self._pieces_of(outdated):
            batch.append((name, self.files[name], agent.pack(data)))
            size += len(data)
            if size - size_sent >= _PIECE_BYTES:
                connection.ask("append", batch)
                batch, size_sent = [], size
        connection.ask("append", batch)
        return Sent(copy, folder, len(outdated), size, is_as_left)

    def _take_copy(self, connection: Connection, resumed: Copy | None) -> tuple[Copy, str, str]:
        """Return a snapshot that no other run is using, its folder, and the run before ours."""
        cluster, key = connection.cluster, digest_of([socket.gethostname(), self.top])[:12]
        run = agent.RUN_PREFIX + uuid.uuid4().hex[:12]
        number = resumed.number if resumed else 0
        began, has_told = time.monotonic(), False
        while True:
            try:
                folder, last_run = connection.ask(
                    "open", cluster.folder, f"{key}-{number}", run, cluster.slurm is not None
                )
            except ClusterRefused as refusal:
                remedy = "give its Cluster a folder= in which you can write and lock files"
                raise UserError(f"{refusal}; {remedy}") from None
            if folder:
                return Copy(number, run), folder, last_run
            waited = time.monotonic() - began
            is_resumed_run = (number, last_run) == resumed
            if waited > (_RESUME_SECONDS if is_resumed_run else _HANDOVER_SECONDS):
                number += 1
                continue
            if waited > _HANDOVER_SECONDS and not has_told:
                has_told = True
                warn("waiting for the cluster to end the jobs of the run that is resumed")
            time.sleep(0.2)

    def _not_ignored(self, names: Sequence[str]) -> set[str]:
        """Return the names that git does not ignore. Each may belong to a submodule."""
        by_checkout: dict[Path, dict[str, str]] = {}
        for name in names:
            path = self.top / name
            top = top_of(path.parent) or self.top
            inner = str(path.relative_to(top)) + ("/" if name.endswith("/") else "")
            by_checkout.setdefault(top, {})[inner] = name
        rest = set(names)
        for top, by_inner in by_checkout.items():
            ignored = git(top, "check-ignore", "-z", "--stdin", stdin="\0".join(by_inner)) or ""
            rest -= {by_inner.get(inner) for inner in ignored.split("\0")}
        return rest

    def _pieces_of(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            if self.files[name].startswith("link:"):
                yield name, b""
                continue
            try:
                with (self.top / name).open("rb") as file:
                    yield name, file.read(_PIECE_BYTES)
                    while data := file.read(_PIECE_BYTES):
                        yield name, data
            except OSError as error:
                raise UserError(f"{name} cannot be sent: {error.strerror}") from None


def differing_files(top: Path, files: Mapping[str, str]) -> list[str]:
    """Return the files under `top` that do not have these digests."""
    return [name for name, digest in files.items() if agent.digest_of(top / name) != digest]


def _files_in(top: Path) -> Iterator[str]:
    if (tracked := git(top, "ls-files", "-z")) is None:
        raise UserError(f"git cannot list the files in {top}; make `git status` work there")
    untracked = (name for name in untracked_files(top) if not is_our_junit(top / name))
    for name in dict.fromkeys([*filter(None, tracked.split("\0")), *untracked]):
        path = top / name
        if path.parent.resolve() != path.parent:
            continue  # A link has replaced a folder above it, and only the link is sent.
        if path.is_symlink() or path.is_file():
            yield name
        elif (path / ".git").exists():  # It is a submodule, or a nested checkout.
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _files_in(path))


def _refuse_if_too_large(sizes: Mapping[str, int]) -> None:
    if len(sizes) > _MOST_FILES or sum(sizes.values()) > _MOST_BYTES:
        largest = listing(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise UserError(
            f"the working tree has {count_of(len(sizes), 'file')} and "
            f"{show_size(sum(sizes.values()))}, but --on sends at most {_MOST_FILES:,} and "
            f"{show_size(_MOST_BYTES)}; let git ignore data such as {largest}"
        )
