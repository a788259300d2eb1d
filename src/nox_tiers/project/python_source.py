"""Generating the Python files that `nox-tiers init` writes, laid out as ruff would format them.

Text from the user's project appears only in string literals and comments, so it can never run.
"""

from __future__ import annotations

import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import NamedTuple

from nox_tiers.project import declarations
from nox_tiers.terminal_text import one_line

_WIDTH = 88
_INDENT = "    "
_LONGEST_NAME = 48


class GeneratedCall:
    """A call in the generated code. Keyword arguments that are empty or false are omitted."""

    def __init__(self, name: str, /, *arguments: object, **keywords: object) -> None:
        self.name, self.arguments = name, arguments
        self.keywords = {key: value for key, value in keywords.items() if value}


class Variable(NamedTuple):
    """A variable in the generated code. Unlike a string, it is written without quotes."""

    name: str


class Names:
    """Hands out unique names that are valid for a Nox session and for the key of a CI step."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def take(self, wish: str, otherwise: str) -> str:
        """Return an unused name that resembles `wish`, or `otherwise` if `wish` has no words."""
        wish = unicodedata.normalize("NFC", wish)  # An accent can be typed in two ways.
        # A Buildkite label may contain emoji such as :docker:, and %n for the number of a shard.
        words = re.findall(r"[a-z0-9]+", re.sub(r"(?<!\w):[\w+-]+:|%[nNt]", " ", wish).lower())
        stem = "-".join(words)[:_LONGEST_NAME].rstrip("-") or otherwise
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}-{number}"
        self._taken.add(name)
        return name


def identifier(name: str) -> str:
    """Return the Python variable for a name that `Names` handed out."""
    plain = name.replace("-", "_")
    return plain if plain.isidentifier() and not keyword.iskeyword(plain) else f"_{plain}"


def module(about: str, blocks: Sequence[str]) -> str:
    """Return a module made of the blocks, with an import of the declarations that they use.

    `about` becomes the docstring without being escaped, so it must not contain a user's text.
    """
    body = "\n".join(blocks)
    code = re.sub(r"""(?m)^#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", "", body)
    kinds = sorted(name for name, value in vars(declarations).items() if is_dataclass(value))
    used = ", ".join(kind for kind in kinds if f"{kind}(" in code)
    imports = f"from nox_tiers import {used}\n\n" if used else ""
    return f'"""{about}"""\n\n{imports}{body}'


def comment(text: str) -> str:
    plain = one_line(text, 5000)
    lines = textwrap.wrap(plain, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def assignment(name: str, value: object) -> str:
    return _lines(f"{identifier(name)} = ", value, "", "")


def _lines(lead: str, value: object, margin: str, end: str) -> str:
    """Format a value on one line if it fits, and otherwise with one line for each member."""
    line = f"{margin}{lead}{_flat(value)}{end}"
    if len(line) > _WIDTH and isinstance(value, str) and "\n" in value:
        value = GeneratedCall('"\\n".join', value.split("\n"))
    opening, members, closing = _structure(value)
    if len(line) <= _WIDTH or not members:
        return line + "\n"
    inner = "".join(_lines(key, member, margin + _INDENT, ",") for key, member in members)
    return f"{margin}{lead}{opening}\n{inner}{margin}{closing}{end}\n"


def _flat(value: object) -> str:
    opening, members, closing = _structure(value)
    return opening + ", ".join(key + _flat(member) for key, member in members) + closing


def _structure(value: object) -> tuple[str, list[tuple[str, object]], str]:
    """Split a value into its opening text, its members with their keys, and its closing text."""
    if isinstance(value, Variable):
        return value.name, [], ""
    if isinstance(value, GeneratedCall):
        named = [(f"{key}=", member) for key, member in value.keywords.items()]
        return f"{value.name}(", [*(("", member) for member in value.arguments), *named], ")"
    if isinstance(value, Mapping):
        return "{", [(f"{_flat(key)}: ", member) for key, member in value.items()], "}"
    if isinstance(value, list | tuple):
        return "[", [("", member) for member in value], "]"
    return _quoted(value) if isinstance(value, str) else repr(value), [], ""


def _quoted(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    escaped = (f"\\{quote}" if letter == quote else repr(letter)[1:-1] for letter in text)
    return quote + "".join(escaped) + quote
