"""The checkout's own history store, which has its latest runs wherever --out put their folders.

Nobody else reads it, so its results keep their messages and arguments. Every run writes to it, so
it is handled as a plain folder, without the slow import of fsspec.
"""

from __future__ import annotations

import glob
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nox_tiers.errors import UserError
from nox_tiers.project.specs import STATE_FOLDER
from nox_tiers.results.folders import read_folder
from nox_tiers.results.history.files import FORMAT, is_valid_name, name_at, pack, unpack
from nox_tiers.results.history.format import Stored
from nox_tiers.results.history.summaries import is_whole, summary_of
from nox_tiers.results.result import Result, Row, RunInfo
from nox_tiers.storage import read_limited, write_whole

_RESULTS, _SUMMARIES = f"{STATE_FOLDER}/store/results", f"{STATE_FOLDER}/store/summaries"
_RELEASED_FOLDER = f"{STATE_FOLDER}/history"  # An earlier release kept each result.json here.
_KEPT = 30


def keep(root: Path, result: Result) -> None:
    """Add a run's result, and delete the oldest. A checkout that is read-only keeps nothing."""
    with suppress(OSError):
        _migrate(root)
        _write(root, name_at(time.time()), result)
    for shelf in (_RESULTS, _SUMMARIES):
        for file in _files_latest_first(root / shelf)[_KEPT:]:
            # Another run may have deleted the file, and a folder that is not empty stays.
            with suppress(OSError):
                file.unlink()
                file.parent.rmdir()
                file.parent.parent.rmdir()


def latest_first(root: Path) -> Iterator[Result]:
    """Yield the results that this checkout has kept, the latest first."""
    with suppress(OSError):
        _migrate(root)
    for file in _files_latest_first(root / _RESULTS):
        with suppress(UserError):  # It was just deleted, or is from a later release.
            yield unpack(read_limited(file), str(file), Stored).result
    for file in reversed(_released_files(root)):  # These could not be moved into the store.
        with suppress(UserError):
            yield read_folder(file)


def _files_latest_first(shelf: Path) -> list[Path]:
    # Unlike Path.glob, this does not raise if another run removes a folder meanwhile.
    names = glob.glob("*/*/*", root_dir=shelf)  # noqa: PTH207
    return [shelf / name for name in sorted(names, reverse=True) if is_valid_name(name)]


def _write(root: Path, name: str, result: Result) -> None:
    # The code may have had uncommitted edits, so the result is never a base for comparisons.
    stored = Stored(FORMAT, result, is_whole=False, teaches=True, in_ci=False)
    write_whole(root / _RESULTS / name, pack(stored))
    if result.runs:
        summary = summary_of(result, whole=is_whole(result), in_ci=False)
        write_whole(root / _SUMMARIES / name, pack(summary))


def _released_files(root: Path) -> list[Path]:
    """Return an earlier release's results, the oldest first. Each name is a time in nanoseconds."""
    return sorted((root / _RELEASED_FOLDER).glob("[0-9]" * 20 + ".json"))


def _migrate(root: Path) -> None:
    """Move an earlier release's results into the store. A file that cannot be read stays."""
    for file in _released_files(root):
        with suppress(UserError):
            # The name depends only on the file, so two processes that both move it agree.
            _write(root, name_at(int(file.stem) / 1e9, unique="0" * 8), read_folder(file))
            file.unlink(missing_ok=True)
    with suppress(OSError):  # The folder is gone, or contains other files.
        (root / _RELEASED_FOLDER).rmdir()


def rows_that_ran(results: Iterable[Result]) -> Iterator[tuple[Row, RunInfo]]:
    """Yield each row that really ran, with its run. Runs with swapped models are left out."""
    for result in results:
        runs = {run.info.id: run.info for run in result.runs if not run.info.swaps}
        for row in result.tests:
            if row.attempts and not row.resumed and row.run in runs:
                yield row, runs[row.run]
