"""Finds steps that act outside their machine. `nox -s l2` on a laptop must never push or deploy.

Such a step stays raw. So does a doubtful one, since a raw step works on Buildkite just as before.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nox_tiers.ci.importing import shell
from nox_tiers.ci.importing.pytest_lines import CALLS_PYTEST

_VERB = r"(?:deploy|publish|push|release|upload|promote)"
_START, _END = r"""(?<![^\s"'/])""", r"(?![\w/=.-])"
_SENDS = re.compile(
    rf"{_START}(?:(?:git|docker|podman|docker-compose)\b.*? (?:--)?push|twine|gh (?:release|pr|api)"
    r"|[\w-]+ (?:publish|(?:gh-)?deploy|upload(?:-[\w-]+)?)(?<!artifact upload)"
    r"|(?:aws|gcloud|gsutil|az)\b.*? (?:cp|mv|r?sync)|(?:kubectl|terraform) apply|scp|codecov"
    r"|coveralls|curl\b(?!.*(?:localhost|127\.0\.0\.1|0\.0\.0\.0))"
    rf".*? (?:(?:-X|--request)[ =]?(?:POST|PUT)|-T|--upload-file)){_END}"
)
_NEEDS_AN_AGENT = re.compile(
    r"(?:docker(?:-compose)?|podman|buildkite-agent|kubectl|helm|terraform|aws|gcloud|gsutil|az"
    r"|ssh|srun|sbatch)"
)
_SAYS_SO = re.compile(rf"(?<![a-z]){_VERB}(?:s|es|ing|ment)?(?![a-z])")
_BEFORE_A_PROGRAM = re.compile(
    r"|make|just|run|bash|sh|python[\d.]*|-[a-z]*[cems]|\w+=.*|[\d.]+[smh]?|sudo|env|exec|time"
    r"|if|then|else|do|!|source|\."
)
# These commands only print or install the programs that they name.
_ONLY_TALKS = re.compile(r"(?:echo|printf|which)\b|.*?\b(?:pip[\d.]*|apt(?:-get)?) .*install ")


def why_it_publishes(text: str, label: str, root: Path, cwd: str, launcher: str) -> str | None:
    """Return why a step seems to publish something, or None.

    The script that is its `launcher` is not read, since a local run never calls it.
    """
    folders = {".", cwd}  # A script that it calls may be in any of these.
    for command in _commands(text):
        words = command.replace("'", " ").replace('"', " ").split()
        if sending := _SENDS.search(command):
            return f"it runs {sending[0]}, which belongs on the CI's agents only"
        if words[:1] == ["cd"]:
            # The `cd` may start from any folder seen so far. Only nine are tried, since otherwise
            # each `cd` would double their number.
            folders |= {posixpath.join(folder, *words[1:2]) for folder in sorted(folders)[:9]}
            continue
        for before, word in zip(["", *words], words, strict=False):
            name = posixpath.basename(word)
            is_program = "=" not in word and _BEFORE_A_PROGRAM.fullmatch(before)
            if _NEEDS_AN_AGENT.fullmatch(name) or (is_program and _SAYS_SO.search(name.lower())):
                return f"it runs {word}, which belongs on the CI's agents only"
            if is_program and word != launcher and (sent := _in_script(root, folders, word)):
                return f"its {word} runs {sent}, which belongs on the CI's agents only"
    if not CALLS_PYTEST.search(text) and (verb := _SAYS_SO.search(label.lower())):
        return f'its name says "{verb[0]}"'
    return None


def _commands(text: str) -> Iterator[str]:
    """Yield the commands in a script. It is cut within quotes too, so that no wrapper hides one."""
    plain = re.sub(r"(?m)^[ \t]*#.*", "", text).replace("\\\n", " ")
    for piece in re.split(r"[\n;&|(`]", plain):
        command = " ".join(piece.split())
        if call := CALLS_PYTEST.search(command):  # The arguments of pytest only name tests.
            command = command[: call.start()]
        if not _ONLY_TALKS.match(command):
            yield command


def _in_script(root: Path, folders: Collection[str], name: str) -> str | None:
    """Return a publishing command in the script of this name, in any of these folders."""
    for folder in sorted(folders):
        text = shell.script_text(root, posixpath.join(folder, name))
        if sending := next(filter(None, map(_SENDS.search, _commands(text))), None):
            return sending[0]
    return None
