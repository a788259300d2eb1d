"""Printing text safely to a terminal or a CI log.

Every tool prints through `show` and `warn`, which hide the known secrets.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from nox_tiers.secrets.hiding import known_secrets

_ESCAPES = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text without colours, and with other control characters spelled out as escapes."""
    plain = _ESCAPES.sub("", text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str, most: int = 300) -> str:
    """Return the text on one printable line, without its middle if it is longer than `most`."""
    if len(text) > most:  # Hide secrets first, because one that is cut in two cannot be found.
        text = known_secrets().hide_whole_values(text)
    if len(text) > most:
        text = f"{text[: most // 2]}...{text[-most // 2 :]}"
    return printable(text).replace("\n", "\\n")


def indented(text: str, margin: str = "    ") -> str:
    """Return printable text with a margin before each line.

    The margin also stops Buildkite from taking the `--- ` line of a diff for a heading.
    """
    return "\n".join((margin + line).rstrip() for line in printable(text).split("\n"))


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> str:
    """Lay rows out in columns. `right` lists the columns that are aligned to the right.

    Cells never wrap, so that names can be copied and searched for.
    """
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def show(text: str, end: str = "\n") -> None:
    """Print to standard output. A closed pipe is ignored, because it must not end the run."""
    text = known_secrets().hide_whole_values(text)
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(OSError):
        sys.stdout.write((text + end).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def warn(text: str) -> None:
    print(printable(known_secrets().hide_whole_values(text)), file=sys.stderr)


def is_in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false") or "BUILDKITE" in os.environ


def is_terminal() -> bool:
    """Return whether a person is watching a terminal that can be redrawn.

    A terminal in CI does not count, because the service would store every redraw in its log.
    """
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not is_in_ci()
