"""Writes a job's log on GitHub, with folded groups and an annotation for each failure."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path

from nox_tiers.project.paths import file_of
from nox_tiers.results.junit import headline
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row
from nox_tiers.results.terminal.log import Log
from nox_tiers.terminal_text import one_line, printable, show
from nox_tiers.wording import shorten

_MOST_ANNOTATIONS = 10  # GitHub shows no more than this for one step.
_MESSAGE_CHARACTERS = 3000


class GitHubLog(Log):
    """Writes GitHub's log commands, and turns them off around all other output.

    Otherwise the runner would obey a line of a test's output that looks like a command.
    """

    def __init__(self) -> None:
        self._token = secrets.token_hex(16)
        self._in_group = self._commands_are_off = False

    def _send_commands(self, *commands: str) -> None:
        if self._commands_are_off:
            commands = (f"::{self._token}::", *commands)
        show("\n".join([*commands, f"::stop-commands::{self._token}"]))
        self._commands_are_off = True

    def section(self, title: str, *, folded: bool = False) -> None:
        commands = []
        if self._in_group:
            commands.append("::endgroup::")
        if folded:
            commands.append(f"::group::{_escape_text(title)}")
        if commands or not self._commands_are_off:
            self._send_commands(*commands)
        if not folded:
            show(title)
        self._in_group = folded

    def summary(self) -> None:
        self.section("")

    def point_at_failures(self, result: Result, root: Path) -> None:
        reruns = RerunCommands(result)
        rows = result.failed_rows[:_MOST_ANNOTATIONS]
        commands = [_annotation(row, root, reruns.command(row)) for row in rows]
        for fault in result.faults:
            commands.append(f"::error::{_escape_text(shorten(fault.message, _MESSAGE_CHARACTERS))}")
        if commands:
            self._send_commands(*commands[:_MOST_ANNOTATIONS])


def _annotation(row: Row, root: Path, rerun: str) -> str:
    """Return the command that shows a failure on its line of the test's file."""
    fields = {"title": one_line(f"{row.outcome}: {row.id}", 200)}
    if (file := root / file_of(row.id)).is_file():
        workspace = os.environ.get("GITHUB_WORKSPACE") or root
        place = os.path.relpath(file.resolve(), Path(workspace).resolve())
        fields = {"file": place, "line": str(_line_of(row, file)), **fields}
    message = shorten(row.message, _MESSAGE_CHARACTERS)
    text = f"{headline(row.message)}\n\n{message}\n\nrerun: {rerun}"
    properties = ",".join(f"{name}={_escape_property(value)}" for name, value in fields.items())
    return f"::error {properties}::{_escape_text(text)}"


def _line_of(row: Row, file: Path) -> int:
    """Return the line of the test's own file at which it failed, or else the line of its def.

    It is the deepest frame in that file, in pytest's traceback or in faulthandler's.
    """
    name = re.escape(file.name)
    traceback = re.split(r"^-+ Captured ", row.message, maxsplit=1, flags=re.MULTILINE)[0]
    if lines := re.findall(rf"^(?:\S.*/)?{name}:(\d+): ", traceback, re.MULTILINE):
        return int(lines[-1])
    if frame := re.search(rf'/{name}", line (\d+)', row.message):
        return int(frame[1])
    function = re.escape(row.id.partition("[")[0].rpartition("::")[2])
    text = file.read_text(errors="replace")
    definition = re.search(rf"\bdef {function}\b", text)
    return text.count("\n", 0, definition.start()) + 1 if definition else 1


def _escape_text(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_text(text).replace(":", "%3A").replace(",", "%2C")
