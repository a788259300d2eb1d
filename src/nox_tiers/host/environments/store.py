"""Where environments are kept, which of them are in use, and which may be deleted.

A build is the folder `NAME/KEY-RANDOM`, where the key is a digest of its packages. Only whoever has
locked `NAME/KEY.lock` may choose, change or delete a build with that key.
"""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nox_tiers.host.processes import presence
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import STATE_FOLDER
from nox_tiers.terminal_text import is_in_ci

STAMP = "nox-tiers-stamp"  # This file is written last, so a half-built environment has none.
_IN_USE = "in-use"  # Each run locks this file, and sets its time.
_NOT_SHARED = "not-shared"  # A run whose scripts may install packages locks this one too.
_OUR_FOLDER = re.compile(r"[0-9a-f]{12}-[0-9a-f]{6}")
_MOST_IDLE_SECONDS = 14 * 86400
# Several branches and projects take turns on an agent, so the builds of this many keys are kept.
_SHARED_KEYS = 4


def _shared_folder(root: Path) -> Path | None:
    """Return the folder for environments that outlive the checkout, if there is to be one."""
    if given := os.environ.get("NOX_TIERS_ENV_DIR"):
        # Jobs of several users may be given one folder. None may run or delete another's files.
        own = root / os.path.expanduser(given) / f"user-{os.getuid()}"  # noqa: PTH111
        return Path(os.path.normpath(own))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if is_in_ci() and cache.is_absolute():
        with suppress(OSError):  # A container's user may have no home.
            (folder := cache / "nox-tiers" / "envs").mkdir(parents=True, exist_ok=True)
            return folder if os.access(folder, os.W_OK) else None
    return None


@asynccontextmanager
async def turn_at(file: Path, must_wait: Callable[[], None]) -> AsyncIterator[None]:
    """Lock a file without blocking the event loop. Call `must_wait` once if another has it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock, has_waited = FileLock(file), False
    while True:
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            if not has_waited:
                must_wait()
            has_waited = True
            await asyncio.sleep(0.2)
    try:
        yield
    finally:
        lock.release()


class Store:
    """The builds of the environments that have one name, as one run sees them."""

    def __init__(self, root: Path, name: str, *, has_scripts: bool = False) -> None:
        """`has_scripts` says that the run has a `setup` or a command, which might call pip."""
        shared = _shared_folder(root)
        self.is_shared = shared is not None
        self.home = (shared or root / STATE_FOLDER / "envs") / slug(name)
        self._wants_own = has_scripts and self.is_shared
        self.locks: list[int] = []

    def lock_file(self, key: str) -> Path:
        return self.home / f"{key}.lock"

    def builds(self, key: str) -> list[Path]:
        """Return the finished builds with this key that this run may use, the latest used first."""
        return [
            folder
            for folder in _builds_in(self.home)
            if folder.name.startswith(key) and (folder / STAMP).exists()
            if not presence.is_locked(folder / (_IN_USE if self._wants_own else _NOT_SHARED))
        ]

    def new_build(self, key: str) -> Path:
        (folder := self.home / f"{key}-{uuid.uuid4().hex[:6]}").mkdir()
        self.use(folder)
        return folder

    def is_in_use(self, folder: Path) -> bool:
        return presence.is_locked(folder / _IN_USE)

    def use(self, folder: Path) -> None:
        """Keep other runs from changing or deleting a build, until `close` or the next `use`."""
        self.close()
        for name in (_IN_USE, _NOT_SHARED) if self._wants_own else (_IN_USE,):
            (folder / name).touch()
            self.locks.append(presence.lock(folder / name))

    def close(self) -> None:
        while self.locks:
            os.close(self.locks.pop())

    def remove_unfinished(self) -> None:
        for folder in _builds_in(self.home):
            _remove_if_unused(folder, even_if_finished=False)

    def prune(self) -> None:
        """Remove the builds, of any name, that are unfinished, long unused or superseded."""
        with suppress(OSError):
            for builds in map(_builds_in, self.home.parent.iterdir()):
                keys = (folder.name[:12] for folder in builds if (folder / STAMP).exists())
                kept = list(dict.fromkeys(keys))[: _SHARED_KEYS if self.is_shared else 1]
                for folder in builds:
                    is_old = time.time() - _last_use(folder) > _MOST_IDLE_SECONDS
                    is_superseded = folder.name[:12] not in kept
                    _remove_if_unused(folder, even_if_finished=is_old or is_superseded)


def _builds_in(home: Path) -> list[Path]:
    """Return the folders that we wrote, the latest used first."""
    try:
        named = [folder for folder in home.iterdir() if _OUR_FOLDER.fullmatch(folder.name)]
    except OSError:
        return []
    ours = [folder for folder in named if _last_use(folder) and not folder.is_symlink()]
    return sorted(ours, key=_last_use, reverse=True)


def _last_use(folder: Path) -> float:
    try:
        return (folder / _IN_USE).stat().st_mtime or 1.0
    except OSError:
        return 0.0


def _remove_if_unused(folder: Path, *, even_if_finished: bool) -> None:
    def is_wanted() -> bool:
        return not even_if_finished and (folder / STAMP).exists()

    if is_wanted():
        return
    # The folder may be another user's, or another run may have the lock. Timeout is an OSError.
    with suppress(OSError), FileLock(folder.with_name(f"{folder.name[:12]}.lock"), timeout=0):
        if not is_wanted() and not presence.is_locked(folder / _IN_USE):
            (folder / STAMP).unlink(missing_ok=True)
            # The packages go first. If that is interrupted, the file in-use still marks the
            # folder as ours, so a later run finishes the job.
            shutil.rmtree(folder / "lib", ignore_errors=True)
            shutil.rmtree(folder)
