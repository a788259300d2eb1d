"""Recognises the programs that start another one: `timeout`, `bash -c` and launchers."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nox_tiers.ci.importing.shell import Word, script_text, spaced

# A runner's `run` command starts any program in an environment. Each pattern matches the runner's
# options that take no value.
_RUNNERS = {
    "uv": r"--(?:no-(?!(?:extra|group|\S+-package)$)\S+|all-\S+|frozen|locked|dev|only-dev|active"
    r"|isolated|exact|offline|quiet|verbose|refresh|reinstall|upgrade|native-tls)|-[qvnU]+",
    "poetry": r"-[qvn]+|--no-\S+",
    "pipenv": r"-[qv]+",
    "pdm": r"-[qvs]+|--site-packages",
    "pixi": r"-[qv]+|--(?:frozen|locked)",
    "conda": r"-[vs]+|--(?:no-capture-output|live-stream)",
    "mamba": r"-[vs]+|--(?:no-capture-output|live-stream)",
    "micromamba": r"-[qv]+",
}
_CHANGES_FOLDER = re.compile(r"(?:--directory|--cwd|-C)(?:=.*)?")
_TIMEOUT = re.compile(
    r"timeout (?:(?:-[ks] ?\S+|--(?:kill-after|signal)[= ]\S+|-v|--verbose|--foreground"
    r"|--preserve-status) )*(\d{1,6}(?:\.\d+)?)([smhd]?) "
)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SHELL = re.compile(
    r"(?:/usr)?(?:/bin/)?(?:ba)?sh ((?:-[euxvc]*o (?:pipefail|errexit) |-[euxvc]+ )+)"
)
# A project's own run-in-docker script is recognised by its text, and not by its name.
_RUNS_ITS_ARGUMENTS = re.compile(
    r"(?m)^[ \t]*(?:exec +|sudo +)*(?:docker|podman)(?:[ -]compose\b[^\n]*?)? +(?:run|exec) "
    r'[^\n]* "\$(?:@|\{@\})"[ \t]*(?:#[^\n]*)?$'
)
_TAKES_SOME_ITSELF = re.compile(r"(?m)^[^#\n]*\b(?:shift|getopts|set --)(?!\w)")
_ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])(?:/[\w.+-]+){2,}")


@dataclass(frozen=True)
class Launcher:
    """What gives pytest its Python. A hardware group's `nox=` starts nox in the same way."""

    words: str = ""  # This is empty for an activated environment or a named interpreter.
    python: str = "python"
    script: str = ""  # This is the project's own script, if one starts a container.
    workspace: str | None = None  # The container has the checkout in this folder.


class InlineScript(NamedTuple):
    """The argument of `bash -c`, and the options of that shell."""

    text: str
    errexit: bool
    pipefail: bool


def time_limit(words: Sequence[Word]) -> tuple[float, int] | None:
    """If a command starts with `timeout`, return its seconds and how many words it takes up."""
    if match := _TIMEOUT.match(spaced(words)):
        return float(match[1]) * _SECONDS[match[2]], match[0].count(" ")
    return None


def launcher_of(words: Sequence[Word], root: Path, cwd: str) -> tuple[Launcher, int] | None:
    """If a command starts with a launcher, return that and how many words it takes up."""
    if length := _runner_length(words):
        return Launcher(_as_written(words[:length])), length
    length = 2 if words[0].text in ("bash", "sh") else 1
    script = words[length - 1].text
    if cwd != "." or (length == 1 and "/" not in script):
        return None
    text = script_text(root, script)
    if not _RUNS_ITS_ARGUMENTS.search(text) or _TAKES_SOME_ITSELF.search(text):
        return None
    workspace = _workspace_in(words[length:], root)
    return Launcher(_as_written(words[:length]), "python3", script, workspace), length


def _as_written(words: Sequence[Word]) -> str:
    return " ".join(word.written for word in words)


def _workspace_in(words: Sequence[Word], root: Path) -> str | None:
    """Return the folder in which the container seems to have the checkout.

    That is /app if the words name /app/tests/unit and the checkout has tests/unit.
    """
    candidates: list[tuple[int, str]] = []
    for path in _ABSOLUTE_PATH.findall(" ".join(word.text for word in words)):
        parts = path.split("/")
        for cut in range(2, len(parts)):
            if os.path.lexists(root.joinpath(*parts[cut:])):
                candidates.append((len(parts) - cut, "/".join(parts[:cut])))
    return max(candidates)[1] if candidates else None


def _runner_length(words: Sequence[Word]) -> int:
    """Return how many words a runner such as `uv run --frozen` takes up, or 0 if there is none."""
    if words[0].text not in _RUNNERS or words[1].text != "run":
        return 0
    length = 2
    while length < len(words) and (option := words[length].text).startswith("-"):
        if _CHANGES_FOLDER.fullmatch(option) or option in ("-m", "--module"):
            return 0
        length += 1 if re.fullmatch(f"{_RUNNERS[words[0].text]}|--|.*=.*", option) else 2
    return length if length < len(words) else 0


def has_own_runner(written: str) -> bool:
    return bool(re.match(rf"(?:\w+=\S* +)*(?:{'|'.join(_RUNNERS)}) +run\b", written))


def activates(words: Sequence[Word]) -> bool:
    """Return whether a command activates a virtual or conda environment."""
    pattern = r"(?:source|\.) \S*/activate|(?:conda|mamba|micromamba|source) activate \S+"
    return bool(re.fullmatch(pattern, spaced(words)))


def inline_script(words: Sequence[Word]) -> InlineScript | None:
    """Return the script of `bash -c`, or None for any other command.

    A login shell gives None too, since its profile may change anything.
    """
    match = _SHELL.match(spaced(words))
    if not match or match[0].count(" ") != len(words) - 1:
        return None
    letters = "".join(word for word in match[1].split() if word.startswith("-"))
    if "c" not in letters:
        return None
    errexit = "e" in letters or "errexit" in match[1]
    return InlineScript(words[-1].text, errexit, "pipefail" in match[1])
