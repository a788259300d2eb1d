"""The pieces of a report that a pytest plugin writes, such as pytest-html's page.

Several processes of one run would all write the same file. So each writes its own piece, and
joining_plugin_reports.py joins them when the run ends.
"""

from __future__ import annotations

import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

PIECES = "pieces.jsonl"  # This lists the pieces, in the folder that a run's processes share.

Format = Literal["lines", "json", "junit", "page", "unknown"]


class ReportPiece(NamedTuple):
    """One process's share of a plugin's report file."""

    format: Format
    target: str  # The file that the user asked for.
    file: str  # The file that this process writes. The first process gets the target itself.
    writer: str
    before: str | None  # The file's stamp beforehand, so that an earlier run's file is not used.


def beside(target: Path, writer: str) -> Path:
    """Return a name for a piece. It keeps the suffix, by which plugins choose their format."""
    return target.with_name(f"{target.stem}-{writer}{target.suffix}")


def stamp_of(file: Path) -> str | None:
    """Return a text that changes whenever the file is written, or None if there is no file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := file.stat()).st_mode):
            return f"{status.st_mtime_ns} {status.st_size}"
    return None
