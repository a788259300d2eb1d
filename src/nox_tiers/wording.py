"""Helpers for messages: listing names, suggesting a spelling, and shortening a long failure."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from nox_tiers.errors import UserError

# In a traceback, pytest starts the line that raised with ">", and the lines of the error with "E".
_ERROR = re.compile(r"^(?:>.{0,200}\n(?: .{0,200}\n){0,3})?(?:E(?: .*)?$\n?)+", re.MULTILINE)
_FIRST_LINE_OF_ERROR = re.compile(r"^E +(\S.*)(?:\nE(?: .*)?$)*", re.MULTILINE)
CAPTURED = "\n\n--- Captured "  # In a failure's message, this ends the traceback.
SHOWN_BY_DEBUGGER = "The debugger has shown this failure."
_GAP_NOTICE = re.compile(r"\n\[(\d[\d,]{0,14}) characters left out\]\n")
_NOTICE_LENGTH = 40  # A notice of a gap takes at most this many characters.
_SHORTEST_USEFUL_ERROR = 150  # Fewer characters than this would say nothing about an error.


def listing(names: Iterable[str], most: int = 12) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    all_names = list(names)
    rest = f" and {len(all_names) - most:,} more" if len(all_names) > most else ""
    return ", ".join(all_names[:most]) + rest


def closest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str | None:
    """Return the known name that is most like `name`, or None if none is similar enough."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def suggest(name: str, known: Collection[str]) -> str:
    """Return the remedy for an unknown name: the likely spelling, or else the valid choices."""
    if close := closest(name, known):
        return f'did you mean "{close}"?'
    return f"the choices are {listing(known)}" if known else "none is declared in sessions/"


def check_name(option: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f'{option}: "{name}" is not declared; {suggest(name, known)}')


def raised_error(message: str) -> str | None:
    """Return the first line of the error with which pytest's traceback ends, if it has one.

    In a chain of exceptions, the last is the one that was raised.
    """
    errors = _FIRST_LINE_OF_ERROR.findall(message.partition(CAPTURED)[0])
    return str(errors[-1]) if errors else None


def shorten(text: str, most: int) -> str:
    """Cut a text down to `most` characters, keeping its start, its end and pytest's error lines.

    The error lines need this care because they may lie between a long source listing and a long
    captured output.
    """
    if len(text) <= most:
        return text
    errors = list(_error_spans(text, most // 2))
    taken_by_errors = sum(end - start + _NOTICE_LENGTH for start, end in errors)
    edge = (most - _NOTICE_LENGTH - taken_by_errors) // 2
    pieces, reached = [], 0
    for start, end in sorted([(0, edge), *errors, (len(text) - edge, len(text))]):
        if start > reached:
            pieces.append(_notice_for(text[reached:start]))
        pieces.append(text[max(start, reached) : end])
        reached = max(reached, end)
    return "".join(pieces)


def _error_spans(text: str, room: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each stretch of error lines to keep, within `room` characters."""
    spans = [match.span() for match in _ERROR.finditer(text)]
    # Some styles of traceback have no "E" lines, but all end with the exception that was raised.
    if (end := text.find(CAPTURED)) > 0:
        last_line = max(text.rfind("\n", 0, end) + 1, spans[-1][1] if spans else 0)
        if last_line < end:
            spans.append((last_line, end + len(CAPTURED)))
    # In a chain of exceptions, the first is the cause and the last is the one that was raised.
    spans = spans[:2] + spans[2:][-2:]
    share = room // (len(spans) or 1) - 2 * _NOTICE_LENGTH
    if share < _SHORTEST_USEFUL_ERROR:
        return
    for start, end in spans:
        if end - start <= share:
            yield start, end
        else:  # Keep the end too: an error that quotes a server's traceback has its cause there.
            yield start, start + share * 3 // 4
            yield end - share // 4, end


def _notice_for(gap: str) -> str:
    """Return the notice that replaces `gap`, or `gap` itself if it is shorter than a notice.

    A text may be shortened several times, so the count includes what earlier notices stood for.
    """
    if len(gap) < _NOTICE_LENGTH:
        return gap
    count = len(gap)
    for notice in _GAP_NOTICE.finditer(gap):
        count += int(notice[1].replace(",", "")) - len(notice[0])
    return f"\n[{count:,} characters left out]\n"
