"""Arranging a failure's message for a screen, where the last lines are the ones that are seen."""

from __future__ import annotations

import re

from nox_tiers.results.outcomes import CUT_SHORT
from nox_tiers.results.rerun import met_breakpoint
from nox_tiers.results.result import Row
from nox_tiers.wording import CAPTURED, raised_error, shorten

LONGEST_MESSAGE = 8000
_ERRORS_OF_TOOLS = re.compile(r"^(?:ERROR|error): .*", re.MULTILINE)  # pip and uv write these.
_FRAMES_OF_DEBUGGER = re.compile(r"\n[_ ]{10,}\n.*?\bbdb\.py:\d+: .*", re.DOTALL)
_NO_PROMPT = "It reached a breakpoint(), where it had no terminal to give you a prompt."


def with_error_last(row: Row) -> str:
    """Return the row's message, shortened, and with any captured output above the traceback."""
    traceback, mark, output = shorten(row.message, LONGEST_MESSAGE).partition(CAPTURED)
    if met_breakpoint(row):
        traceback = f"{_FRAMES_OF_DEBUGGER.sub('', traceback)}\n{_NO_PROMPT}"
    return f"{mark.lstrip()}{output}\n\n--- Error ---\n{traceback}" if mark else traceback


def error_line(row: Row) -> str:
    """Return the error that ended the test, on one line."""
    if met_breakpoint(row):
        return _NO_PROMPT
    message = row.message.partition(CAPTURED)[0].strip()
    first, _, rest = message.partition("\n")
    if row.outcome in CUT_SHORT:
        return first
    if error := raised_error(message):
        return error
    # A script has failed. Its message gives the exit status, then the command, then its output.
    last = (_ERRORS_OF_TOOLS.findall(rest) or [rest.rpartition("\n")[2]])[-1].strip()
    return f"{first.rstrip('.:')}: {last}" if last and not last.startswith("$ ") else first
