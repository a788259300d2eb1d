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
_STOPPED_AT = re.compile(r"^frame = <frame at \w+, file '(.+)', line (\d+)", re.MULTILINE)
# These find the errors in tracebacks that Python wrote, as for a group or under --tb=native.
_ERRORS_IN_GROUP = re.compile(r"^ *\| ([\w.]+(?:: .*)?)$", re.MULTILINE)
_NATIVE_ERROR = re.compile(r"^Traceback \(most recent call last\):\n(?: .*\n)+(.+)", re.MULTILINE)
_NO_PROMPT = "It reached a breakpoint(), where it had no terminal to give you a prompt."


def with_error_last(row: Row) -> str:
    """Return the row's message, shortened, and with any captured output above the traceback."""
    traceback, mark, output = shorten(row.message, LONGEST_MESSAGE).partition(CAPTURED)
    if met_breakpoint(row):
        # If a function ends with the breakpoint, only the debugger's own frames say where it is.
        stop = _STOPPED_AT.search(traceback)
        place = f"{stop[1]}:{stop[2]}" if stop else _FRAMES_OF_DEBUGGER.sub("", traceback)
        traceback = f"{place}\n{_NO_PROMPT}"
    return f"{mark.lstrip()}{output}\n\n--- Error ---\n{traceback}" if mark else traceback


def error_line(row: Row) -> str:
    """Return the error that ended the test, on one line."""
    if met_breakpoint(row):
        return _NO_PROMPT
    message = row.message.partition(CAPTURED)[0].strip()
    first, _, rest = message.partition("\n")
    if row.outcome in CUT_SHORT:
        return first
    if error := _error_in_traceback(message):
        # The text of some errors, such as numpy's, begins on the next line.
        following = re.match(r"(?:\nE *)*\nE +(\S.*)", message.rpartition(error)[2])
        if following and error.rstrip().endswith(":"):
            return f"{error.rstrip()} {following[1]}"
        return error
    # A script has failed. Its message gives the exit status, then the command, then its output.
    last = (_ERRORS_OF_TOOLS.findall(rest) or [rest.rpartition("\n")[2]])[-1].strip()
    return f"{first.rstrip('.:')}: {last}" if last and not last.startswith("$ ") else first


def _error_in_traceback(message: str) -> str | None:
    if error := raised_error(message):
        return error
    if "+ Exception Group Traceback" in message:
        return "; ".join(_ERRORS_IN_GROUP.findall(message)[:3])
    errors = _NATIVE_ERROR.findall(message) if _NATIVE_ERROR.match(message) else []
    return str(errors[-1]) if errors else None
