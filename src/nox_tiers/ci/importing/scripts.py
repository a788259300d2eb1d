"""Splits a step's commands into a suite's setup and parts, or keeps them whole if it must."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nox_tiers.ci.importing import pytest_lines, shell, wrappers
from nox_tiers.ci.importing.lines import Line, Shell
from nox_tiers.ci.importing.pytest_lines import NotAPart
from nox_tiers.ci.importing.shell import Entangled
from nox_tiers.ci.importing.wrappers import Launcher

_STARTS_A_SERVICE = re.compile(r"(?<!\w)(?:start|daemon(?:ize)?|nohup|setsid)(?![a-z])")


@dataclass
class Script:
    """The commands of one step."""

    setup: list[Line] = field(default_factory=list)
    parts: list[Line] = field(default_factory=list)
    cwd: str = "."
    seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    launcher: Launcher | None = None
    nox: str | None = None  # This shell line starts nox under the launcher.

    @property
    def lines(self) -> list[Line]:
        return [*self.setup, *self.parts]

    @property
    def pytest_lines(self) -> list[Line]:
        return [line for line in self.parts if line.pytest]

    @property
    def env(self) -> dict[str, str]:
        """The variables that all of its lines share."""
        first, *others = [line.env for line in self.lines]
        return dict(item for item in first.items() if all(item in env.items() for env in others))


def translate(start: Shell, text: str) -> Script:
    """Return a step's commands, taken apart as far as that changes nothing.

    The first try also opens wrappers such as `uv run`. The second leaves those as they are. If that
    fails too, all commands become one part.
    """
    try:
        script = _taken_apart(replace(start), text)
    except (NotAPart, Entangled) as why:
        try:
            script = _taken_apart(replace(start, keeps_wrappers=str(why)), text)
        except Entangled as tie:
            whole = start.line(text, has_pipe=bool(re.search(r"(?<!\|)\|(?!\|)", text)))
            whole.reason = f"its lines stay in one shell, since {tie}"
            script = Script(parts=[whole], cwd=start.cwd)
    for line in script.lines:
        if masks := pytest_lines.masks(line.env):  # `env=` refuses these, so the line exports them.
            line.written = f"{exports(masks)}\n{line.written}"
            line.env = {name: value for name, value in line.env.items() if name not in masks}
    return script


def _taken_apart(start: Shell, text: str) -> Script:
    lines = start.lines(text)
    first = _first_part(lines, is_parallel=start.is_parallel)
    tests = [line for line in lines if line.pytest] or lines[first:]
    script = Script(lines[:first], lines[first:], tests[0].cwd)
    for line in script.pytest_lines:
        if line.cwd != script.cwd:  # A suite has only one `cwd`.
            _make_command(line, "it runs in another folder than the first pytest line")
    _settle_limit(script)
    if any(line.launcher for line in lines):
        _settle_launcher(script, text)
    script.notes += [note for line in script.parts if line.pytest for note in line.pytest.notes]
    return script


def _first_part(lines: list[Line], *, is_parallel: bool) -> int:
    """Return the index of the first line that is not setup.

    A service must be started in the setup: that stays alive for the tests, but a Command does not.
    """

    def is_service(line: Line) -> bool:
        return not (line.pytest or line.reason) and bool(_STARTS_A_SERVICE.search(line.written))

    def is_setup(line: Line) -> bool:
        # Each parallel job ran every line before pytest, and only `setup` runs in every shard.
        is_test = line.pytest or line.reason
        return not is_test and (is_parallel or line.prepares or is_service(line))

    first = next((index for index, line in enumerate(lines) if not is_setup(line)), len(lines) - 1)
    if service := next(filter(is_service, lines[first:-1]), None):
        raise Entangled(f"`{service.written}` may start a service for the next ones")
    return first


def _make_command(line: Line, reason: str) -> None:
    """Turn a pytest line back into a Command. Its text still has any `timeout` in it."""
    if line.is_inner or line.launcher:
        raise NotAPart(reason)
    line.pytest, line.reason, line.limit = None, reason, None


def _settle_limit(script: Script) -> None:
    """Give the suite the sum of its lines' time limits, provided that every part has one."""
    limits = {line.limit for line in script.parts}
    if None in limits:
        for line in script.lines:
            if line.limit:
                _make_command(line, "it has a time limit that the other lines do not share")
        return
    script.seconds = sum(limit.seconds for limit in limits if limit)
    if len(limits) > 1:
        script.notes.append("timeout= now covers the whole suite, and not each pytest line")
    if any(line.limit for line in script.setup):
        script.notes.append("timeout= does not count the time of setup=, as the old limit did")


def _settle_launcher(script: Script, text: str) -> None:
    """Work out the `nox=` line: nox takes pytest's place, after the same installs and launcher."""
    launcher = next((line.launcher for line in script.pytest_lines if line.launcher), None)
    if not launcher:
        raise NotAPart("none of its lines is a plain pytest run")
    # These lines must run before nox starts. That includes any install into an activated
    # environment, since it may be what installs nox.
    outside = [line for line in script.setup if not launcher.words or line.launcher != launcher]
    inside = script.lines[len(outside) :]
    first = inside[0]
    come_first = script.setup[: len(outside)] == outside
    if not come_first or not all(_may_join(line, launcher) for line in inside):
        raise NotAPart("its lines do not all run in one environment")
    statements = list(shell.statements(text))
    before = statements[: first.statement]
    are_simple = all(statement.is_simple for statement in before)
    if not are_simple or not all(line.prepares for line in outside):
        raise NotAPart("more than plain installs come before its launcher")
    # A launcher may depend on its folder and variables, and nox= can set those only once.
    between = set(range(first.statement, inside[-1].statement))
    between -= {line.statement for line in inside}
    if launcher != Launcher() and between:
        raise NotAPart("the folder or the variables change between its launchers")
    if any(wrappers.activates(later.commands[0]) for later in statements[first.statement :]):
        raise NotAPart("its lines do not all run in one environment")
    if first.outer_cwd.startswith(("/", "..")) or script.cwd.startswith(("/", "..")):
        raise NotAPart("it runs outside the checkout")
    nox = f"{launcher.words} {launcher.python} -m nox".lstrip()
    if (top := launcher.workspace or posixpath.relpath(".", first.outer_cwd)) != ".":
        nox += f" -f {shlex.quote(f'{top}/noxfile.py')}"
    script.setup, script.launcher = script.setup[len(outside) :], launcher
    script.nox = " && ".join([*(statement.written for statement in before), nox])


def _may_join(line: Line, launcher: Launcher) -> bool:
    """Return whether a line does the same as before when it runs under this launcher."""
    if line.launcher or line.pytest or launcher.script:
        return line.launcher == launcher
    # A runner such as `uv run` changes PATH, which would affect a line that ran outside it.
    is_unaffected = wrappers.has_own_runner(line.command) or line.command.startswith("echo ")
    return is_unaffected or not launcher.words


def exports(env: Mapping[str, str]) -> str:
    return "export " + " ".join(shlex.quote(f"{name}={value}") for name, value in env.items())
