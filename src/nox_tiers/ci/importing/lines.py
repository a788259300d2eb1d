"""Follows a step's commands as the shell would, to find each line's folder and variables.

It also looks inside wrappers such as `timeout`, `uv run` and `bash -c` for calls of pytest.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nox_tiers.ci.importing import pytest_lines, shell, wrappers
from nox_tiers.ci.importing.pytest_lines import CALLS_PYTEST, NotAPart, PytestLine
from nox_tiers.ci.importing.shell import ASSIGNMENT, Entangled, ShellStatement, Word
from nox_tiers.ci.importing.wrappers import InlineScript, Launcher

_BUILTINS = re.compile(
    r"if|then|else|elif|fi|for|while|until|do|done|case|esac|select|function|[{}!.]|\[\[|cd|export"
    r"|set|unset|source|eval|exec|exit|return|trap|alias|pushd|popd|ulimit|umask|shopt|declare"
    r"|typeset|readonly|local|let|read|mapfile|readarray|wait|conda activate|module|builtin"
)
_KNOWN_SETTING = re.compile(r"-[euxv]*o?|pipefail|errexit")
_PREPARES = re.compile(
    r"(?:\w+=\S* |sudo )*(?:(?:(?:uv |\S*python[\d.]* -m |\S*/)?pip[\d.]*|apt(?:-get)?|yum|dnf|npm"
    r"|conda|mamba|poetry|pipenv|pdm|pixi|uv python)(?: -\S+)* (?:install|uninstall|update)"
    r"|(?:uv|pipenv|pdm) sync|(?:uv|python[\d.]* -m) venv|echo|mkdir|chmod|nvidia-smi|rocm-smi)\b"
)
# A Command runs with pipefail, but Buildkite's shell does not.
_LENIENT_PIPES = "set +o pipefail\n"


class Limit(NamedTuple):
    """One use of the `timeout` program, which may cover several lines."""

    statement: int  # This is the index of the step's statement that calls `timeout`.
    seconds: float


@dataclass
class Line:
    """One command of a step, with its folder and variables."""

    written: str
    env: dict[str, str]
    cwd: str
    pytest: PytestLine | None = None
    reason: str | None = None  # This says why it is a Command although it calls pytest.
    limit: Limit | None = None
    launcher: Launcher | None = None
    is_inner: bool = False  # The line was inside the quotes of `bash -c`.
    statement: int = 0  # This is the index of the step's statement that contains the line.
    outer_cwd: str = "."  # That statement ran in this folder.

    @property
    def command(self) -> str:
        return self.written.removeprefix(_LENIENT_PIPES)

    @property
    def prepares(self) -> bool:
        """Whether the line only installs or prints something, and so can go into `setup`."""
        return bool(_PREPARES.match(" ".join(self.command.split())))


@dataclass
class Shell:
    """The state of a shell, as `export`, `cd`, `set` and wrappers pass it on to later lines."""

    root: Path
    workspace: str | None
    cwd: str
    env: dict[str, str]
    is_parallel: bool = False  # The step has `parallelism`.
    pipefail: bool = False
    errexit: bool = True
    launcher: Launcher | None = None
    limit: Limit | None = None
    is_inner: bool = False  # This is the shell of a `bash -c`.
    keeps_wrappers: str | None = None  # If set, wrappers are not opened, for this reason.
    statement: int = 0

    def lines(self, text: str) -> list[Line]:
        """Return a Line for each program that the text runs."""
        lines: list[Line] = []
        chain: list[Line] = []  # These are the programs since the last newline or semicolon.
        for index, statement in enumerate(shell.statements(text)):
            if not statement.follows_and:
                if not self.errexit:
                    _allow_failure(chain)
                chain = []
            if not self.is_inner:
                self.statement = index
            if not (statement.is_simple and self._follow(statement.commands[0])):
                for line in self._lines_of(statement):
                    lines.append(replace(line, outer_cwd=self.cwd))
                    chain.append(lines[-1])
        if not lines:
            raise Entangled("it runs no program")
        return lines

    def line(self, written: str, *, has_pipe: bool) -> Line:
        """Return a Line with the shell's current state."""
        if has_pipe and not self.pipefail:
            written = _LENIENT_PIPES + written
        line = Line(written, dict(self.env), self.cwd, limit=self.limit, launcher=self.launcher)
        return replace(line, is_inner=self.is_inner, statement=self.statement)

    def _follow(self, words: Sequence[Word]) -> bool:
        """Apply a command that only changes the shell's state. Return False for any other."""
        name, *rest = (word.text for word in words)
        if not rest or not all(word.is_literal for word in words):
            return False
        if name == "export" and all(re.match(r"[A-Za-z_]\w*=", word) for word in rest):
            self.env = self.env | dict(word.split("=", 1) for word in rest)
        elif name == "cd" and len(rest) == 1 and re.fullmatch(r"[\w./][\w./ +-]*", rest[0]):
            folder = posixpath.normpath(posixpath.join(self.cwd, rest[0]))
            self.cwd = shell.within_checkout(folder, self.workspace)
        elif name == "set" and all(map(_KNOWN_SETTING.fullmatch, rest)):
            self.pipefail |= "pipefail" in rest
            self.errexit |= any(re.match(r"-\w*e|errexit", word) for word in rest)
        elif wrappers.activates(words):
            if self.is_inner or self.launcher or self.keeps_wrappers:
                return False
            self.launcher = Launcher()
        else:
            return False
        return True

    def _lines_of(self, statement: ShellStatement) -> list[Line]:
        for words in statement.commands:
            _refuse_builtins(words)
        line = self.line(statement.written, has_pipe=statement.has_pipe)
        if not CALLS_PYTEST.search(statement.written) or line.prepares:
            return [line]
        try:
            if not statement.is_simple:
                raise NotAPart("it has a pipe, || or redirection")
            return replace(self)._with_pytest(statement)  # Its wrappers must change only a copy.
        except NotAPart as why:
            return [replace(line, reason=str(why))]

    def _with_pytest(self, statement: ShellStatement) -> list[Line]:
        """Return the lines of a statement that mentions pytest, or raise NotAPart."""
        words = self._enter_wrappers(statement.commands[0])
        if script := wrappers.inline_script(words):
            if not words[-1].is_literal:
                raise NotAPart("only the shell knows what a variable within its quotes is")
            return self._of_inline_script(script)
        call = pytest_lines.pytest_call(words, is_parallel=self.is_parallel)
        if call.python:
            self.launcher = replace(self.launcher or Launcher(), python=shlex.quote(call.python))
        if self.keeps_wrappers and self.launcher:
            raise NotAPart(self.keeps_wrappers)
        if masks := list(pytest_lines.masks(self.env)):
            raise NotAPart(f"it sets {masks[0]}, which nox-tiers sets for its own workers")
        pytest_lines.sort_arguments(call, self.root, self.cwd, self.workspace)
        if self.launcher and self.launcher.script and call.has_outside_path:
            raise NotAPart("its tests are in the container, and not in this checkout")
        return [replace(self.line(statement.written, has_pipe=False), pytest=call)]

    def _enter_wrappers(self, words: Sequence[Word]) -> Sequence[Word]:
        """Apply what stands before a command's real program to this shell, and return the rest."""
        assignments = []
        while len(words) > 1:
            length = 1
            if ASSIGNMENT.match(words[0].written) and "+=" not in words[0].written:
                name, _, value = words[0].text.partition("=")
                self.env = self.env | {name: value}
                assignments.append(words[0].written)
            elif timeout := wrappers.time_limit(words):
                seconds, length = timeout
                if seconds:  # `timeout 0` sets no limit.
                    if self.limit:
                        raise NotAPart("it has one time limit within another")
                    self.limit = Limit(self.statement, seconds)
            elif found := wrappers.launcher_of(words, self.root, self.cwd):
                if self.launcher:
                    raise NotAPart("it has one launcher within another")
                launcher, length = found
                # Variables such as UV_PYTHON are meant for the launcher itself.
                self.launcher = replace(launcher, words=" ".join([*assignments, launcher.words]))
                if launcher.script:  # The script decides which variables get into its container.
                    self.env, self.workspace = {}, launcher.workspace
            elif words[0].text != "env":
                break
            pytest_lines.refuse_variables(words[:length])
            words = words[length:]
        return words

    def _of_inline_script(self, script: InlineScript) -> list[Line]:
        if self.keeps_wrappers:
            raise NotAPart(self.keeps_wrappers)
        self.errexit, self.pipefail, self.is_inner = script.errexit, script.pipefail, True
        try:
            lines = self.lines(script.text)
        except Entangled as why:
            raise NotAPart(f"within its quotes, {why}") from None
        for line in lines:
            if line.reason:
                raise NotAPart(line.reason)
        return lines


def _allow_failure(chain: Sequence[Line]) -> None:
    """Make an install ignore its failure, as a shell without -e did. Refuse any other line."""
    if len(chain) == 1 and chain[0].prepares:
        if not chain[0].command.startswith("echo"):
            chain[0].written += " || true"
    elif chain:
        raise Entangled(f"a failure of `{chain[-1].command}` is ignored, for lack of `set -e`")


def _refuse_builtins(words: Sequence[Word]) -> None:
    """Raise Entangled for a keyword or builtin, since later lines may depend on its effect."""
    program = [word.written for word in words if not ASSIGNMENT.match(word.written)]
    if not program:
        raise Entangled("it sets a variable of the shell")
    start = " ".join(program[:2])
    if _BUILTINS.fullmatch(program[0]) or _BUILTINS.fullmatch(start) or wrappers.activates(words):
        raise Entangled(f"it uses `{start}`")
