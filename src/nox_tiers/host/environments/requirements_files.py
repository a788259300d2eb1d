"""Reads pip's arguments and requirements files as pip does, which offers no public way to ask."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterator, Sequence

LIST_OPTIONS = ("--requirement", "--constraint", "--build-constraint")  # Each names such a file.
_PATH_OPTIONS = (*LIST_OPTIONS, "--editable", "--find-links", "--group")
_SHORT_OPTIONS = {"r": "--requirement", "c": "--constraint", "e": "--editable", "f": "--find-links"}
# The longer marks come first, since UTF-32's begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODING = re.compile(rb"\A(?:.*\n)??#.*?coding[:=]\s*([-\w.]+)")
_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")


def lines_of(data: bytes) -> list[str]:
    """Return a requirements file's lines, with continued lines joined and comments left out."""
    lines, unfinished = [], ""
    for line in _decoded(data).splitlines():
        if line.lstrip().startswith("#"):
            line = ""  # a comment also ends a continued line
        if line.endswith("\\"):
            unfinished += line.strip("\\")
        else:
            lines.append(unfinished + line)
            unfinished = ""
    bare = (_COMMENT.sub("", line).strip() for line in (*lines, unfinished))
    return [line for line in bare if line]


def _decoded(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    declared = _CODING.match(data)
    try:
        return data.decode(declared[1].decode() if declared else "utf-8")
    except (LookupError, UnicodeError):
        return os.fsdecode(data)


def words_of(line: str) -> list[str]:
    """Split a line into pip's arguments, with ${VARIABLES} filled in.

    A requirement is one argument, whatever spaces it contains. Options are split as a shell would.
    """
    line = _VARIABLE.sub(lambda variable: os.environ.get(variable[1]) or variable[0], line)
    requirement, *options = re.split(r"(?:^| )(?=-)", line, maxsplit=1)
    words = [requirement.strip()] if requirement else []
    try:
        return words + shlex.split("".join(options))
    except ValueError:  # a quote is not closed, which pip will report
        return words + options


def line_of(words: list[str]) -> str:
    """Join arguments into a line again. This is the reverse of `words_of`."""
    if not words or words[0].startswith("-"):
        return shlex.join(words)
    return f"{words[0]} {shlex.join(words[1:])}"


def options_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (long option, value) for each option that takes a path, and ("", word) otherwise."""
    remaining = iter(words)
    for word in remaining:
        option = value = ""
        if short := re.fullmatch(r"(-[UIqv]*)([rcef])(.*)", word):
            option, value = _SHORT_OPTIONS[short[2]], short[3]
            if short[1] != "-":
                yield "", short[1]
        elif len(start := word.partition("=")[0]) > 3:  # pip accepts a prefix of a name
            option = next((name for name in _PATH_OPTIONS if name.startswith(start)), "")
            value = word.partition("=")[2]
        if option:
            yield option, value or next(remaining, "")
        else:
            yield "", word
