"""Finding out which files of a folder are opened while a build runs, by any program.

Linux's inotify does not say who opened a file, so files that unrelated processes open meanwhile
count too. That can cause a needless build, but never hides a change.
"""

from __future__ import annotations

import ctypes
import os
import select
import struct
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from nox_tiers.digests import file_digest
from nox_tiers.project.specs import STATE_FOLDER

OPENED, READ = 0x20, 0x10  # inotify's IN_OPEN and IN_CLOSE_NOWRITE
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, the kind, a cookie, and the length of the name
_TOOL_FOLDERS = {".git", ".nox", STATE_FOLDER, ".pytest_cache", ".mypy_cache", ".ruff_cache"}
_MOST_TO_HASH = 256 << 20


@contextmanager
def watching(top: Path, kind: int, besides: Collection[Path] = ()) -> Iterator[set[Path]]:
    """Yield a set that, once the block has ended, contains the files opened under `top`.

    `kind` is OPENED to count every open, or READ to count only files opened for reading alone. The
    folders in `besides` are left out. Where inotify is missing or has lost events, the set contains
    every file. A .pyc file in __pycache__ counts as its source file.
    """
    opened: set[Path] = set()
    watch = _Watch(kind)
    try:
        for folder, files in _walk(top, besides):
            watch.add(folder)
            # Every link counts as opened, because inotify reports only its target, which may be
            # anywhere.
            opened.update(folder / name for name in files if (folder / name).is_symlink())
        yield opened
    finally:
        watch.close()
    opened.update(watch.opened if watch.is_complete else files_under(top, besides))
    compiled = {file for file in opened if file.parent.name == "__pycache__"}
    opened -= compiled
    opened.update(file.parents[1] / f"{file.name.partition('.')[0]}.py" for file in compiled)


def files_under(top: Path, besides: Collection[Path] = ()) -> Iterator[Path]:
    """Yield the files under `top`, even if git ignores them, except in tools' folders and venvs."""
    for folder, files in _walk(top, besides):
        if folder.name != "__pycache__":
            yield from (folder / name for name in files)


def content_of(file: Path) -> str:
    """Return a text that changes whenever the file does.

    It is a digest of the content or, for a huge file, its size and modification time.
    """
    try:
        if not file.is_file():
            return "other" if file.exists() else "missing"
        if (status := file.stat()).st_size > _MOST_TO_HASH:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return file_digest(file)
    except OSError:
        return "unreadable"


def _walk(top: Path, besides: Collection[Path]) -> Iterator[tuple[Path, list[str]]]:
    for parent, folders, files in os.walk(top):
        folder = Path(parent)
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        if folder != top and (is_environment or folder in besides):
            folders.clear()
        else:
            folders[:] = [
                name
                for name in folders
                if name not in _TOOL_FOLDERS and not name.endswith(".egg-info")
            ]
            yield folder, files


class _Watch:
    """Collects inotify's events in a thread, because the kernel's queue for them can overflow."""

    def __init__(self, kind: int) -> None:
        self.opened: set[Path] = set()
        self._kind = kind
        self._folders: dict[int, Path] = {}
        self._library = ctypes.CDLL(None)
        self._queue = -1
        if sys.platform == "linux":
            self._queue = self._library.inotify_init1(os.O_CLOEXEC)
        self.is_complete = self._queue >= 0
        self._is_closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        if self.is_complete:
            self._reader.start()

    def add(self, folder: Path) -> None:
        if self.is_complete:
            number = self._library.inotify_add_watch(self._queue, os.fsencode(folder), self._kind)
            self._folders[number] = folder
            if number < 0:
                self.is_complete = False

    def close(self) -> None:
        if self._queue >= 0:
            self._is_closing = True
            self._reader.join()
            os.close(self._queue)

    def _read(self) -> None:
        while not self._is_closing:
            self._take_events(wait=0.02)
        self._take_events(wait=0)

    def _take_events(self, wait: float) -> None:
        queue = select.poll()
        queue.register(self._queue, select.POLLIN)
        if not queue.poll(wait * 1000):
            return
        events, offset = os.read(self._queue, 8 << 20), 0  # this is room for a full queue
        while offset < len(events):
            watch, kind, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            if kind & _OVERFLOW:
                self.is_complete = False
            elif name and not kind & _IS_FOLDER and watch in self._folders:
                self.opened.add(self._folders[watch] / name)
