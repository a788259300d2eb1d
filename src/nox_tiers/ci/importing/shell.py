"""Parses just enough shell syntax to cut a script into commands that can run separately.

Any other syntax raises Entangled, and the script then stays whole.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Within a word, this matches a quoted piece or an escaped character.
_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_TOKEN = re.compile(
    r"(?P<blank>(?:[ \t\r]|\\\n)+|#[^\n]*)"
    r"|(?P<operator>&&|\|[|&]?|;;?|<<|&>>?|[<>]&|>>|[<>&()\n])"
    rf"""|(?P<word>(?:{_PIECE}|[^ \t\r\n|&;<>()'"\\])+)|(?P<stray>.)""",
    re.DOTALL,
)
# Buildkite's upload turns `$$` and `\$` into `$`, and fills in the variables that group 1 matches.
_AT_UPLOAD = re.compile(r"\\\\|\$\$|\\\$|(\$\{[^}\n]*\}?|\$[A-Za-z_]\w*)")
# These expansions run other commands, or may depend on what earlier lines did.
_BEYOND_A_LINE = re.compile(r"`|\$[(?!$]|\$_\b|\$\{(?!\w+(?::?-[\w./-]*)?\})")
_JOINS = ("&&", "||", "|", "|&")
_LONGEST_SCRIPT = 1 << 17
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)


class Entangled(Exception):
    """The script's lines may depend on sharing one shell. The message says how."""


class Word(NamedTuple):
    """One shell word."""

    written: str

    @property
    def text(self) -> str:
        return re.sub(_PIECE, _unquoted, self.written, flags=re.DOTALL)

    @property
    def _bare(self) -> str:
        """The word with each quoted piece replaced by an underscore."""
        return re.sub(_PIECE, "_", self.written, flags=re.DOTALL)

    @property
    def is_literal(self) -> bool:
        """Whether a program receives exactly `text`, unless the word is a glob."""
        has_tilde_or_braces = re.search(r"(?:^|[=:])~|\{.*(?:,|\.\.).*\}", self._bare)
        return not has_tilde_or_braces and "$" not in _expandable(self.written)

    @property
    def is_glob(self) -> bool:
        place = self._bare.partition("::")[0]
        return not place.startswith("-") and any(sign in place for sign in "*?[")


class ShellStatement(NamedTuple):
    """One shell command, or several that pipes or || join."""

    written: str
    commands: Sequence[Sequence[Word]]
    is_simple: bool  # It is one command, with no redirection.
    has_pipe: bool
    follows_and: bool  # && joins it to the statement before.


def after_upload(text: str) -> str:
    """Return the text as the agent's upload leaves it, if it has no `upload_variable`."""
    return _AT_UPLOAD.sub(lambda match: "$" if match[0] in ("$$", "\\$") else match[0], text)


def upload_variable(text: str) -> str | None:
    """Return the first variable in the text that the agent's upload would fill in."""
    return next((match[1] for match in _AT_UPLOAD.finditer(text) if match[1]), None)


def with_defaults(text: str) -> str:
    """Return the text with `${NAME:-default}` replaced by its default, and `$NAME` by NAME."""

    def filled(match: re.Match[str]) -> str:
        if not match[1]:
            return after_upload(match[0])
        return re.sub(r"^\w+:?-", "", match[1].strip("${}"))

    return _AT_UPLOAD.sub(filled, text)


def within_checkout(path: str, workspace: str | None) -> str:
    """Return a path in a container relative to the checkout, if it lies within `workspace`."""
    if workspace and f"{path}/".startswith(f"{workspace}/"):
        return path.removeprefix(workspace).lstrip("/") or "."
    return path


def script_text(root: Path, name: str) -> str:
    """Return a shell script of the checkout with continued lines joined, or else an empty text."""
    file = root / name
    try:
        if name.startswith(("/", "..")) or not file.is_file():
            return ""
        with file.open(encoding="utf-8", errors="replace") as stream:
            text = stream.read(_LONGEST_SCRIPT)
    except OSError:
        return ""
    is_shell = name.endswith(".sh") or re.match(r"#!.*\b(?:ba)?sh\b", text)
    return text.replace("\\\n", " ") if is_shell else ""


def words_in(command: str) -> list[Word]:
    return [Word(token[0]) for token in _TOKEN.finditer(command) if token["word"]]


def spaced(words: Sequence[Word]) -> str:
    """Join words for a pattern to match, so that a space always marks the end of a word."""
    return " ".join(re.sub(r"\s", "_", word.text) for word in words)


def statements(script: str) -> Iterator[ShellStatement]:
    line: list[re.Match[str]] = []
    for token in _TOKEN.finditer(script + "\n\n"):
        _refuse_entangling(token)
        if token[0] == "\n" and line and line[-1][0] in _JOINS:
            continue
        if token[0] in ("\n", ";"):
            yield from _split(line)
            line = []
        elif token.lastgroup != "blank":
            line.append(token)
    if line:
        raise Entangled(f"it ends in {line[-1][0]}")


def _refuse_entangling(token: re.Match[str]) -> None:
    if token.lastgroup == "stray":
        raise Entangled("a quote is left open")
    if token[0] == "&":
        raise Entangled("it starts a process in the background")
    if token[0] in ("(", ")", "<<", ";;"):
        raise Entangled(f"it uses the shell's {token[0]}")
    if token.lastgroup == "word" and (match := _BEYOND_A_LINE.search(_expandable(token[0]))):
        raise Entangled(f"it uses the shell's {match[0]}")


def _split(line: Sequence[re.Match[str]]) -> Iterator[ShellStatement]:
    """Split a line at each &&, since a failure ends the step anyway. A line with || stays whole."""
    has_fallback = any(token[0] == "||" for token in line)
    for index, tokens in enumerate(filter(None, _cut(line, () if has_fallback else ("&&",)))):
        words = []
        for command in _cut(tokens, _JOINS):
            words.append([Word(token[0]) for token in command if token["word"]])
        yield ShellStatement(
            tokens[0].string[tokens[0].start() : tokens[-1].end()],
            words,
            is_simple=all(token["word"] for token in tokens),
            has_pipe=any(token[0] in ("|", "|&") for token in tokens),
            follows_and=index > 0,
        )


def _cut(tokens: Sequence[re.Match[str]], operators: Sequence[str]) -> list[list[re.Match[str]]]:
    pieces: list[list[re.Match[str]]] = [[]]
    for token in tokens:
        if token[0] in operators:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def _unquoted(piece: re.Match[str]) -> str:
    if piece[0][0] == "\\":
        return piece[0][1].strip("\n")
    inner = piece[0][1:-1]
    return inner if piece[0][0] == "'" else re.sub(r'\\(?:([$`"\\])|\n)', r"\1", inner)


def _expandable(word: str) -> str:
    """Return the parts of a word in which the shell expands variables."""

    def kept(piece: re.Match[str]) -> str:
        return re.sub(r"(?s)\\.", "", piece[0]) if piece[0][0] == '"' else ""

    return re.sub(_PIECE, kept, word, flags=re.DOTALL)
