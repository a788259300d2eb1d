"""The child process that `hub.Hub` starts. It is the only module that imports huggingface_hub.

It answers one request at a time, and reports the bytes that it receives while it works.
"""

from __future__ import annotations

import os
import re
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, get_token, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import get_session  # type: ignore[attr-defined]

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.processes.family import die_with_parent
from nox_tiers.models import settings
from nox_tiers.models.faults import HubBusy, causes, hub_fault, is_disk_full, redacted
from nox_tiers.models.hub import (
    Answered,
    GetCommit,
    GetFiles,
    GetListing,
    HubRequest,
    Working,
)
from nox_tiers.models.listing import ListedFile, listed_file
from nox_tiers.models.repo import is_commit

T = TypeVar("T")

_RETRY_PAUSES = (0.5, 1.0, 2.0)  # seconds before each retry
# No retry starts later than this after the first failure, not counting waits that the hub asks for.
_RETRY_SECONDS = 6
# This matches `RateLimit: "api";r=0;t=55`, which says that no requests remain, and that there are
# more in 55 s. Old releases of huggingface_hub have no parser for that header.
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
_FILES_AT_ONCE = 8
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


class Downloader:
    """Carries out the requests for one model, and retries after a temporary failure."""

    def __init__(self, name: str, revision: str) -> None:
        self._name = name
        self._revision = revision
        self._pausing_until = 0.0

    @property
    def is_pausing(self) -> bool:
        """Whether some request is waiting for its next try."""
        return time.monotonic() < self._pausing_until

    def answer(self, request: HubRequest) -> Answered | MachineFault | UserError:
        """Return the result, or else a fault whose message is safe to show."""
        try:
            return Answered(self._carry_out(request))
        except Exception as error:
            fault = hub_fault(self._name, self._revision, error)
            return type(fault)(redacted(_without_token(str(fault))))

    def _carry_out(self, request: HubRequest) -> object:
        match request:
            case GetCommit(revision, retry):
                pauses = _RETRY_PAUSES if retry else ()
                return self._retrying(partial(self._commit, revision), pauses)
            case GetListing(commit):
                return self._retrying(partial(self._listing, commit))
            case GetFiles():
                self._download(request)
                return None

    def _commit(self, revision: str) -> str:
        commit = HfApi().model_info(self._name, revision=revision).sha or ""
        if not is_commit(commit):
            raise ValueError("the hub's answer names no commit")
        return commit

    def _listing(self, commit: str) -> list[ListedFile]:
        return [
            listed_file(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in HfApi().list_repo_tree(self._name, revision=commit, recursive=True)
            if isinstance(entry, RepoFile)
        ]

    def _download(self, request: GetFiles) -> None:
        os.umask(request.umask)
        get = partial(hf_hub_download, self._name, revision=request.commit, cache_dir=request.cache)
        # The pool is never shut down: the first failure is reported at once, and the parent then
        # kills this process.
        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        downloads = [pool.submit(self._retrying, partial(get, name)) for name in request.names]
        for download in as_completed(downloads):
            download.result()

    def _retrying(self, call: Callable[[], T], pauses: tuple[float, ...] = _RETRY_PAUSES) -> T:
        give_up_at = None
        pauses_left = list(pauses)
        seconds_left = settings.stall_limit()  # all waits that the hub asks for must fit in this
        while True:
            _take_over_retries()
            try:
                return call()
            except Exception as error:
                if not pauses_left or not self._is_worth_retrying(error):
                    raise
                requested_wait = sum(
                    cause.retry_after for cause in causes(error) if isinstance(cause, HubBusy)
                )
                pause = max(pauses_left.pop(0), requested_wait)
                seconds_left -= requested_wait
                give_up_at = (give_up_at or time.monotonic() + _RETRY_SECONDS) + requested_wait
                if seconds_left < 0 or time.monotonic() + pause > give_up_at:
                    raise
            self._pausing_until = max(self._pausing_until, time.monotonic() + pause)
            time.sleep(pause)

    def _is_worth_retrying(self, error: Exception) -> bool:
        timed_out = any("Timeout" in type(cause).__name__ for cause in causes(error))
        is_temporary = isinstance(hub_fault(self._name, self._revision, error), MachineFault)
        return is_temporary and not timed_out and not is_disk_full(error)


def _take_over_retries() -> None:
    """Make a busy hub's answer (408, 429 or 5xx) raise `HubBusy`, so that we decide the retries.

    huggingface_hub would otherwise wait for as long as any Retry-After header says.
    """
    session: Any = get_session()  # this is httpx since huggingface_hub 1.0, and requests before
    hooks = (session.event_hooks if hasattr(session, "event_hooks") else session.hooks)["response"]
    if _raise_if_busy not in hooks:
        hooks.append(_raise_if_busy)


def _raise_if_busy(response: Any, **_: object) -> None:
    if response.status_code in (408, 429) or response.status_code >= 500:
        retry_after = response.headers.get("Retry-After", "")
        waits = [int(retry_after[:9]) if retry_after.isdecimal() else 0]
        if response.status_code == 429:
            resets = _SPENT_QUOTA.findall(response.headers.get("RateLimit", ""))
            waits += [int(seconds) + 1 for seconds in resets]  # the hub may have rounded down
        raise HubBusy(response.status_code, max(waits))


def _without_token(message: str) -> str:
    try:
        token = get_token()
    except OSError:
        token = None
    # A placeholder such as "x" is no secret, and replacing it would garble the message.
    return message.replace(token, "***") if token and len(token) > 7 else message


def _received_by_socket() -> dict[int, int]:
    """Return the bytes that each open TCP socket of this process has received, by its inode.

    huggingface_hub writes nothing to disk until it has 10 MiB of a file, and Xet buffers far more.
    So the size of a file cannot tell a slow transfer from a stalled one, but this count can.
    """
    counts = {}
    if sys.platform == "linux":
        for entry in Path("/proc/self/fd").glob("*"):
            with suppress(OSError, struct.error):  # it has just closed, or is not TCP
                status = entry.stat()
                if stat.S_ISSOCK(status.st_mode):
                    with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                        info = copy.getsockopt(
                            socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size
                        )
                    (counts[status.st_ino],) = _BYTES_RECEIVED.unpack(info)
    return counts


def _serve(parent: Connection, downloader: Downloader) -> None:
    """Answer each request in a thread, and meanwhile tell the parent how it is going."""
    pool = ThreadPoolExecutor(1)
    while True:
        request = parent.recv()
        received = _received_by_socket()
        before = sum(received.values())
        answer = pool.submit(downloader.answer, request)
        while not answer.done():
            received |= _received_by_socket()  # a socket that has closed keeps its last count
            parent.send(Working(sum(received.values()) - before, downloader.is_pausing))
            wait([answer], timeout=0.1)
        parent.send(answer.result())


def main(descriptor: int, name: str, revision: str) -> None:
    # The parent has the model's lock, so this process must write nothing once the parent is gone.
    # Where the system has no signal for that, the next message to the parent fails.
    die_with_parent()
    with suppress(EOFError, OSError):
        _serve(Connection(descriptor), Downloader(name, revision))
    os._exit(0)  # a normal exit would wait for the threads that still download


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
