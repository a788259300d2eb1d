"""Reading, writing and deleting the files of a history store, in a folder or in object storage.

The store has a top folder, called a shelf, for each kind of file. Each file is written once, under
a new name, so writers need no lock. A name is a path such as `2026-01-31/0945/...`, so that the
latest files can be found without listing the others.
"""

from __future__ import annotations

import gzip
import io
import re
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from nox_tiers.errors import UserError
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.storage import parse_json, to_json, write_whole

T = TypeVar("T")
Shelf = Literal["results", "summaries", "snapshots", "usage"]

FORMAT = 1
_DAY, _MINUTE, _FILE = r"\d{4}-\d\d-\d\d", r"\d{4}", r"\d{19}-[0-9a-f]{8}\.json\.gz"
_NAME = f"{_DAY}/{_MINUTE}/{_FILE}"
_MOST_BYTES = 256 << 20  # No more than this is read of one file, packed or unpacked.
# A file whose name lies more seconds than this in the future is ignored. Otherwise one writer with
# a wrong clock would supply the latest file for too long.
_CLOCK_SKEW = 600.0


class StoreFault(Exception):
    """The store is down, slow or unusable. The caller warns, and goes on without it."""


def name_at(moment: float, unique: str = "") -> str:
    """Return a name that sorts by time. Its last eight digits are `unique`, or else random."""
    minute = datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%d/%H%M")
    return f"{minute}/{int(moment * 1e9):019}-{unique or uuid.uuid4().hex[:8]}.json.gz"


def time_of(name: str) -> float:
    return int(name.rpartition("/")[2][:19]) / 1e9


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name))


def pack(record: object) -> bytes:
    return gzip.compress(to_json(record).encode(), 3)


def unpack(packed: bytes, place: str, kind: type[T]) -> T:
    """Return the record that `pack` made these bytes of. `place` is only for messages."""
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MOST_BYTES)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{place}: damaged ({error}); it may be deleted") from None
    return parse_json(data, place, kind, newest=FORMAT, remedy="it may be deleted")


class StoreFiles:
    """The files of one store. A remote store can hang, so call its methods through `within`."""

    def __init__(self, url: str, root: Path) -> None:
        self._url = url if "://" in url else str(root / Path(url).expanduser())

    def __str__(self) -> str:
        return Secrets([{"URL": self._url}]).hide(self._url)

    def within(self, seconds: float, work: Callable[[], T]) -> T:
        """Return what `work` returns. Raise StoreFault if it fails or takes too long."""
        return self.all_within(seconds, [work])[0]

    def all_within(self, seconds: float, works: Sequence[Callable[[], T]]) -> list[T]:
        """Call all the functions at once, under one time limit, and return their answers.

        Each gets a daemon thread, because Python would wait at exit for a pool that has hung.
        """

        def run(work: Callable[[], T], answer: Future[T]) -> None:
            try:
                answer.set_result(work())
            except Exception as error:  # Each of fsspec's back ends raises its own kinds.
                answer.set_exception(error)

        answers = [Future[T]() for _ in works]
        for pair in zip(works, answers, strict=True):
            threading.Thread(target=run, args=pair, daemon=True).start()
        if wait(answers, seconds).not_done:
            raise StoreFault(f"the history at {self} gave no answer in {seconds:g} s")
        error = next(filter(None, (answer.exception() for answer in answers)), None)
        if isinstance(error, ImportError):
            raise StoreFault(
                f"the history at {self} needs nox-tiers[s3] or nox-tiers[gcs]: {error}"
            )
        if error:
            cause = Secrets([{"URL": self._url}]).hide(str(error) or type(error).__name__)
            raise StoreFault(f"the history at {self} cannot be used: {cause}")
        return [answer.result() for answer in answers]

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        """The fsspec file system, and the store's path in it."""
        from fsspec.core import url_to_fs

        system, top = url_to_fs(self._url)
        system.dircache.use_listings_cache = False  # sftp would refuse this as an argument.
        return system, top.rstrip("/")

    def latest_first(self, shelf: Shelf, since: float = 0.0) -> Iterator[str]:
        """Yield the names on a shelf, the latest first. A folder is listed only when reached."""
        first, last = name_at(since), name_at(time.time() + _CLOCK_SKEW)

        def inside(folder: str, patterns: tuple[str, ...]) -> Iterator[str]:
            for path in (folder + name for name in self._listed(shelf, folder, patterns[0])):
                if first[: len(path)] <= path <= last[: len(path)]:
                    yield from inside(f"{path}/", patterns[1:]) if patterns[1:] else [path]

        return inside("", (_DAY, _MINUTE, _FILE))

    def many_latest_first(self, shelf: Shelf) -> Iterator[str]:
        """Yield the names on a shelf, the latest first. Listing by days suits a long read."""
        system, top = self._opened
        for day in self._listed(shelf, "", _DAY):
            paths = system.find(f"{top}/{shelf}/{day}")
            matches = (re.search(f"/({_NAME})$", path) for path in paths)
            yield from sorted((match[1] for match in matches if match), reverse=True)

    def _listed(self, shelf: Shelf, folder: str, pattern: str) -> list[str]:
        system, top = self._opened
        try:
            paths = system.ls(f"{top}/{shelf}/{folder}", detail=False)
        except FileNotFoundError:
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted((name for name in names if re.fullmatch(pattern, name)), reverse=True)

    def read(self, shelf: Shelf, name: str, kind: type[T]) -> T:
        """Return a file's record. Raise UserError if the file is gone, damaged or too new."""
        return unpack(self.read_packed(shelf, name), f"{shelf}/{name}", kind)

    def read_packed(self, shelf: Shelf, name: str) -> bytes:
        system, top = self._opened
        place = f"{shelf}/{name}"
        if not is_valid_name(name):
            raise UserError(f"{place} is not a valid name for a stored file")
        try:
            # `open` asks for the size first. Google's storage refuses a range that passes the end.
            with system.open(f"{top}/{place}", "rb") as file:
                return bytes(file.read(_MOST_BYTES))
        except FileNotFoundError:
            raise UserError(f"{place} is gone") from None
        except IsADirectoryError as error:
            raise UserError(f"{place}: damaged ({error}); it may be deleted") from None

    def write(self, shelf: Shelf, name: str, value: object) -> None:
        self.write_packed(shelf, name, pack(value))

    def write_packed(self, shelf: Shelf, name: str, packed: bytes) -> None:
        system, top = self._opened
        path = f"{top}/{shelf}/{name}"
        if "file" in system.protocol:  # In object storage, a write is already atomic.
            write_whole(Path(path), packed)
        else:
            system.pipe_file(path, packed)

    def forget_before(self, moment: float, shelves: Iterable[Shelf] = get_args(Shelf)) -> None:
        """Delete our files of the days before this moment. Other people's files there stay."""
        first_kept = name_at(max(0, moment)).partition("/")[0]
        for shelf in shelves:
            for day in self._listed(shelf, "", _DAY):
                if day < first_kept:
                    with suppress(FileNotFoundError):  # Another writer is deleting them too.
                        self._forget_day(shelf, day)

    def _forget_day(self, shelf: Shelf, day: str) -> None:
        system, top = self._opened
        folder = f"{top}/{shelf}/{day}"
        name = re.compile(rf"/{shelf}/{_NAME}((\.[0-9a-f]{{8}})?\.part)?$")
        if not (ours := [path for path in system.find(folder) if name.search(path)]):
            return
        system.rm(ours)
        if "file" in system.protocol:  # Object storage has no folders to remove.
            for emptied in (*{path.rpartition("/")[0] for path in ours}, folder):
                with suppress(OSError):  # The folder contains something else.
                    system.rmdir(emptied)
