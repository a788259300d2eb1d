"""Sends requests to the Hugging Face hub through a child process, and kills it if it stalls.

huggingface_hub is never called in our own process, which under plain pytest is the one that runs
the tests. Some of its calls have no timeout, and a thread that hangs in one cannot be stopped, so
it might go on writing after the model's lock is released. The library also reads its variables
only once, and our changes to its retries would reach the tests' own calls.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.models import settings
from nox_tiers.models.faults import TRY_LATER, redacted
from nox_tiers.models.listing import ListedFile
from nox_tiers.models.repo import Repo
from nox_tiers.models.specs import FetchProgress, OnProgress
from nox_tiers.nox_python import nox_python
from nox_tiers.units import show_duration

_TICK_SECONDS = 0.2
_START_SECONDS = 60  # the child may take this long to import, even if the stall limit is shorter
# At most this many received bytes count as progress for a request, on top of those allowed for its
# files. Otherwise an endless answer would never count as stalled.
_ANSWER_BYTES = 1 << 16


class GetCommit(NamedTuple):
    """Asks which commit a branch or tag points to."""

    revision: str
    retry: bool


class GetListing(NamedTuple):
    """Asks which files a commit has."""

    commit: str


class GetFiles(NamedTuple):
    """Asks for some files of a commit to be downloaded into the cache."""

    commit: str
    names: list[str]
    cache: Path
    umask: int


class Working(NamedTuple):
    """What the child says ten times a second, from when it reads a request until it answers."""

    received: int  # the bytes that have come from the network for this request
    is_pausing: bool  # whether it waits before another try, which is not a stall


class Answered(NamedTuple):
    """Carries the result of a request. A request that fails is answered with an exception."""

    value: Any


HubRequest = GetCommit | GetListing | GetFiles
HubReply = Working | Answered | MachineFault | UserError


class Hub:
    """Makes the requests for one model. The child process starts at the first request."""

    def __init__(self, name: str, revision: str, repo: Repo) -> None:
        self._name = name
        self._revision = revision
        self._repo = repo
        self._child: _Child | None = None

    def commit(self, revision: str, *, retry: bool) -> str:
        return str(self._ask(GetCommit(revision, retry)))

    def listing(self, commit: str) -> list[ListedFile]:
        return list(self._ask(GetListing(commit)))

    def download(self, commit: str, files: Sequence[ListedFile], progress: OnProgress) -> None:
        total = sum(file.size or 0 for file in files)
        done = 0

        def report_position(received: int) -> int:
            nonlocal done
            written = self._bytes_written(commit, files)
            done = min(total, max(done, written, received))
            progress(FetchProgress("downloading", done, total))
            # Received bytes show progress long before they reach the disk. Only so many of them
            # count, or else a transfer that keeps starting over would never be ended.
            return written + min(received, 4 * total + _ANSWER_BYTES)

        progress(FetchProgress("downloading", 0, total))
        umask = ~self._repo.mode() & 0o077 | 0o002
        request = GetFiles(commit, [file.name for file in files], self._repo.root, umask)
        self._ask(request, report_position)
        progress(FetchProgress("downloading", total, total))

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _ask(
        self,
        request: HubRequest,
        position_at: Callable[[int], int] = lambda received: min(received, _ANSWER_BYTES),
    ) -> Any:
        """Return the hub's answer, or raise a fault once the child has been killed.

        `position_at` turns the bytes received into a number that grows while there is progress.
        """
        try:
            self._child = self._child or _Child(self._name, self._revision)
            return self._child.answer(request, position_at)
        except BaseException:
            self.close()  # the child must stop writing before the caller releases the lock
            raise

    def _bytes_written(self, commit: str, files: Sequence[ListedFile]) -> int:
        written = 0
        for file in files:
            if (self._repo.snapshots / commit / file.name).exists():
                written += file.size or 0
        for unfinished in self._repo.blobs.glob("*.incomplete"):
            with suppress(FileNotFoundError):
                status = unfinished.stat()
                written += min(status.st_size, status.st_blocks * 512)  # the file may be sparse
        return written


class _Child:
    """A running `downloader` process, and the connection to it."""

    def __init__(self, name: str, revision: str) -> None:
        self._name, self._stall_limit = name, settings.stall_limit()
        self._scratch = TemporaryDirectory(prefix="nox-tiers-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "output")
        variables = {
            # The library reconnects five times, and must not give up before our own limit.
            "HF_HUB_DOWNLOAD_TIMEOUT": str(max(10, round(self._stall_limit / 6))),
            # Xet retries without telling us, and by default would pause for minutes.
            "HF_XET_CLIENT_RETRY_MAX_DURATION": "3s",
            # Xet needs a folder to write in, and a container's user may have no home.
            "HF_XET_CACHE": self._scratch.name,
            **os.environ,
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONSAFEPATH": "1",  # the project's own files must not shadow a library
        }
        self._connection, childs_end = Pipe()
        with childs_end, self._log.open("wb") as log:
            arguments = [str(childs_end.fileno()), name, revision]
            self._process = subprocess.Popen(
                [nox_python(), "-m", "nox_tiers.models.downloader", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[childs_end.fileno()],
                env=variables,
            )

    def answer(self, request: HubRequest, position_at: Callable[[int], int]) -> Any:
        """Return the answer to a request. Raise if the request fails, or stalls for too long."""
        seconds_left, furthest = max(self._stall_limit, _START_SECONDS), -1
        last_tick = time.monotonic()
        for reply in self._replies_to(request):
            # A long gap means that this process was suspended, which is not the hub's fault.
            seconds_left -= min(time.monotonic() - last_tick, 5 * _TICK_SECONDS)
            last_tick = time.monotonic()
            match reply:
                case Answered(value):
                    return value
                case MachineFault() | UserError():
                    raise reply
                case Working(received, is_pausing):
                    position = position_at(received)
                    if position > furthest or is_pausing:
                        seconds_left, furthest = self._stall_limit, max(furthest, position)
            if seconds_left < 0:
                break
        raise MachineFault(
            f"model {self._name}: the transfer from {redacted(settings.endpoint())} stalled, with "
            f"no progress for {show_duration(self._stall_limit)}. {TRY_LATER} "
            f"To wait longer, raise {settings.STALL_VARIABLE}."
        )

    def _replies_to(self, request: HubRequest) -> Iterator[HubReply | None]:
        """Send the request and yield each reply. Yield None for each tick without a reply."""
        try:
            self._connection.send(request)
            while True:
                yield self._connection.recv() if self._connection.poll(_TICK_SECONDS) else None
        except (EOFError, OSError):
            raise self._death_fault() from None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._scratch.cleanup()

    def _death_fault(self) -> MachineFault:
        ending = f"status {self._process.wait()}"
        if lines := self._log.read_text(errors="replace").strip().splitlines():
            ending += f", last saying {redacted(lines[-1])[:300]}"
        return MachineFault(
            f"model {self._name}: the downloader died ({ending}). Try again; if it repeats, check "
            "the free memory, and that huggingface_hub can be imported."
        )
