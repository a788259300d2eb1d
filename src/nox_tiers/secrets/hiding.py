"""Replacing secrets in what a run prints and stores. names.py decides which values are secrets."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from json import dumps, loads  # Importing the names keeps a test's mocks away from them.
from urllib.parse import quote

from nox_tiers.digests import digest
from nox_tiers.secrets import names as secret_names
from nox_tiers.secrets.names import SHORTEST, URL_LOGIN, is_phrase

HIDDEN = "[hidden]"

# pytest cuts long values short, so pieces of a secret are hidden too. These are their lengths.
# A piece this long gives too much away, so it is hidden wherever it appears. The code below calls
# it a telling piece.
_TELLING_PIECE = 10
_SHORTEST_PIECE = 4  # A start or an end this long is hidden if it touches pytest's "...".
# For speed, a text is first sampled in pieces of this length. It is searched for telling pieces
# only around a sample that is part of some secret.
_PROBE = 5

_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
# This matches the end of a text that may go on to become a URL with a login, or a hub token.
_UNFINISHED_URL_OR_TOKEN = re.compile(r"(:/?|://\S*|\bh(t{1,2}|ttps?|f)?|hf_\w*)\Z")
_ELLIPSIS = re.compile(r"\.\.\.+")
_NAME_OF_CODE = re.compile(r"(?<![\w/.-])[\w/.-]+\.py\b(?:::\w+)*")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_MARKER = re.compile(r"hidden-([0-9a-f]{16})")

Span = tuple[int, int]


class Secrets:
    """Hides the secret values that it has been given. More can be added at any time."""

    def __init__(self, environments: Iterable[Mapping[str, str]] = ()) -> None:
        self._values: set[str] = set()
        # This maps each spelling of a secret that is hidden in test ids to the secret's name. The
        # thread that writes to the screen reads it, so it is replaced and never changed in place.
        self._in_ids: Mapping[str, str] = {}
        # Secrets made of plain words are kept apart, since they are not hidden in file names.
        self._phrases, self._others = _Pieces(), _Pieces()
        for variables in environments:
            self.learn_variables(variables)

    def learn(self, secrets: Iterable[tuple[str, str]], *, in_ids: bool = True) -> bool:
        """Add secrets, given as names and values, and return whether any of them was new.

        Pass `in_ids=False` for a value that a running test has set, to leave it in test ids. The
        ids were made earlier, so an id that contains such a value got it from the test's own code,
        as with a parameter "fake-key".
        """
        is_any_new = False
        for name, value in secrets:
            if value in self._values and (value in self._in_ids or not in_ids):
                continue
            is_any_new = True
            self._values.add(value)
            lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST]
            spellings = {spelling for text in {value, *lines} for spelling in _spellings(text)}
            pieces = self._phrases if is_phrase(value) else self._others
            pieces.add(spellings)
            if in_ids:
                self._in_ids = {**dict.fromkeys(spellings, name), **self._in_ids}
        return is_any_new

    def learn_variables(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self.learn(secret_names.in_variable(name, value))

    def learn_arguments(self, words: Sequence[str]) -> None:
        self.learn(secret_names.in_arguments(words))

    def learn_cut_short(self, text: str) -> None:
        """If the text ends with the first part of a known secret, make that part a secret too."""
        for start in range(len(text) - _SHORTEST_PIECE):
            rest = text[start:]
            for value, name in self._in_ids.items():
                if value.startswith(rest) and not is_phrase(rest):
                    self.learn([(name, rest)])
                    return

    def hide(self, text: str) -> str:
        """Return a process's output with every secret, and every piece of one, replaced.

        Hub tokens and logins in URLs are replaced too, even if they are not known.
        """
        spans = [
            *self._others.find(text),
            *_outside_names_of_code(list(self._phrases.find(text)), text),
            *(match.span() for match in _HUB_TOKEN.finditer(text)),
            *(match.span("login") for match in URL_LOGIN.finditer(text)),
        ]
        return _replace(spans, text, HIDDEN)

    def hide_in_id(self, test_id: str) -> str:
        """Replace each secret in a test id with a digest of the id, so that it stays unique."""
        if not (spans := self._whole_values(test_id)):
            return test_id
        return _replace(spans, test_id, f"hidden-{_digest(test_id)}")

    def hide_whole_values(self, text: str) -> str:
        """Replace only whole secrets, and no pieces. If the text is JSON, it stays valid.

        This is for text that we wrote ourselves, whose test ids and commands must stay usable.
        """
        if not (spans := self._whole_values(text)):
            return text
        if _is_json(text):
            return _JSON_STRING.sub(self._hide_in_json_string, text)
        return _replace(spans, text, HIDDEN)

    def name_of_one_in(self, text: str) -> str | None:
        """Return the name of a secret that `hide_whole_values` would replace here, if any."""
        for value, name in self._in_ids.items():
            if _places_of([value], text):
                return name
        return "HF_TOKEN" if _HUB_TOKEN.search(text) else None

    def without_open_end(self, text: str) -> str:
        """Return the part of a growing output that is safe to hide and pass on now.

        Its last words are cut off if they may be the start of a secret whose rest is still to come.
        """
        if text.endswith("\n"):  # Each line of a secret is hidden by itself, so this is safe.
            return text
        start = min(self._phrases.open_end(text), self._others.open_end(text))
        if begun := _UNFINISHED_URL_OR_TOKEN.search(text, max(0, len(text) - 1000)):
            start = min(start, begun.start())
        if start == len(text):
            return text
        return text[: max(text.rfind(space, 0, start) for space in " \r\n") + 1]

    def _whole_values(self, text: str) -> list[Span]:
        # Unknown logins in URLs are left: they are far more often a test's example than a secret.
        tokens = [match.span() for match in _HUB_TOKEN.finditer(text)]
        return tokens + _places_of(self._in_ids, text)

    def _hide_in_json_string(self, literal: re.Match[str]) -> str:
        text = loads(literal[0])
        spans = self._whole_values(text)
        return dumps(_replace(spans, text, HIDDEN)) if spans else literal[0]


@cache
def known_secrets() -> Secrets:
    """Return this process's one collection of secrets, which starts with those in `os.environ`."""
    return Secrets([os.environ])


class _Pieces:
    """Finds pieces of some values in a text, in a time that is linear in the text.

    Each piece is looked up in a set, so it hardly matters how many values there are, how long they
    are, or how much they resemble the text.
    """

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = list(values)
        # The sets are filled on first use, because a process that hides nothing never needs them.
        self._values_in_sets = 0
        self._short: set[str] = set()  # These values are shorter than a telling piece.
        self._telling: set[str] = set()
        self._probes: set[str] = set()
        self._heads: set[str] = set()
        self._tails: set[str] = set()

    def __reduce__(self) -> tuple[type[_Pieces], tuple[list[str]]]:
        """Pickle only the values. The process that receives them fills its own sets."""
        return _Pieces, (self._values,)

    def add(self, values: Iterable[str]) -> None:
        self._values += values

    def _fill_sets(self) -> None:
        for value in self._values[self._values_in_sets :]:
            if len(value) < _TELLING_PIECE:
                self._short.add(value)
            self._telling.update(_every_piece(value, _TELLING_PIECE))
            self._probes.update(_every_piece(value, _PROBE))
            for size in range(1, _TELLING_PIECE):
                self._heads.add(value[:size])
                self._tails.add(value[-size:])
        self._values_in_sets = len(self._values)

    def find(self, text: str) -> Iterator[Span]:
        if self._values:
            self._fill_sets()
            for value in self._short:
                yield from _occurrences(value, text)
            yield from self._telling_pieces(text)
            yield from self._beside_ellipses(text)

    def _telling_pieces(self, text: str) -> Iterator[Span]:
        # With probes this far apart, every telling piece in the text contains a whole probe.
        step = _TELLING_PIECE - _PROBE + 1
        probes, telling = self._probes, self._telling
        for probe in range(0, len(text), step):
            if text[probe : probe + _PROBE] not in probes:
                continue
            near = range(max(0, probe - step + 1), probe + 1)
            starts = [start for start in near if text[start : start + _TELLING_PIECE] in telling]
            if starts:
                yield starts[0], starts[-1] + _TELLING_PIECE

    def _beside_ellipses(self, text: str) -> Iterator[Span]:
        for dots in _ELLIPSIS.finditer(text):
            start, end = dots.span()
            for size in range(_SHORTEST_PIECE, _TELLING_PIECE):
                if size <= start and text[start - size : start] in self._heads:
                    yield start - size, start
                if end + size <= len(text) and text[end : end + size] in self._tails:
                    yield end, end + size

    def open_end(self, text: str) -> int:
        """Return the position from which the text may be an unfinished value, or else its end."""
        self._fill_sets()
        start = len(text)
        for size in range(1, min(len(text) + 1, _TELLING_PIECE)):
            if text[-size:] in self._heads:
                start = len(text) - size
        position = len(text) - _TELLING_PIECE
        while position >= 0 and text[position : position + _TELLING_PIECE] in self._telling:
            start = position
            position -= 1
        return start


def stored_ids(stored: Iterable[str]) -> Callable[[str], str]:
    """Return a function that gives a test's id as it is spelled in `stored`.

    The two differ only if the id contains a secret, which a stored id has replaced with a digest.
    """
    hidden = {marker[1]: test_id for test_id in stored if (marker := _MARKER.search(test_id))}

    def spelling(test_id: str) -> str:
        marker = _MARKER.search(test_id)
        return hidden.get(marker[1] if marker else _digest(test_id), test_id)

    return spelling if hidden else str


def selectable_path(test_id: str) -> str:
    """Return the narrowest path that selects a test, even if part of its id is hidden."""
    if not (marker := _MARKER.search(test_id)):
        return test_id
    whole = re.match(r"(.*?::[^[]*)\[|(.*)::|(.*)/", test_id[: marker.start()], re.DOTALL)
    return "".join(whole.groups("")) if whole else "."


def _digest(test_id: str) -> str:
    return digest(test_id)[:16]


def _spellings(value: str) -> set[str]:
    """Return the forms in which Python, JSON, a URL or the name of a tmp_path shows a value."""
    escaped = {repr(value)[1:-1], ascii(value)[1:-1], dumps(value)[1:-1]}
    twice = {repr(text)[1:-1] for text in escaped}  # A nested exception escapes its text again.
    in_tmp_path = re.sub(r"\W", "_", repr(value)[1:-1])
    return {value, *escaped, *twice, in_tmp_path, quote(value, safe="", errors="surrogateescape")}


def _every_piece(value: str, size: int) -> Iterator[str]:
    return (value[start : start + size] for start in range(len(value) - size + 1))


def _occurrences(value: str, text: str) -> Iterator[Span]:
    end = 0
    while (start := text.find(value, end)) >= 0:
        end = start + len(value)
        yield start, end


def _places_of(values: Iterable[str], text: str) -> list[Span]:
    phrases: list[Span] = []
    others: list[Span] = []
    for value in values:
        if value in text:
            spans = phrases if is_phrase(value) else others
            spans += _occurrences(value, text)
    return others + _outside_names_of_code(phrases, text)


def _outside_names_of_code(spans: list[Span], text: str) -> list[Span]:
    """Return the spans that are not inside the name of a Python file or of one of its tests.

    With HF_TOKEN=test_token, the name tests/test_tokenizer.py gives nothing away, and should stay.
    """
    if not spans:
        return spans
    names = [match.span() for match in _NAME_OF_CODE.finditer(text)]

    def is_in_a_name(start: int, end: int) -> bool:
        begun = bisect_right(names, (start, len(text)))
        return begun > 0 and end <= names[begun - 1][1]

    return [span for span in spans if not is_in_a_name(*span)]


def _replace(spans: list[Span], text: str, marker: str) -> str:
    """Replace each span with the marker. Spans that touch or overlap share one marker."""
    kept: list[str] = []
    reached = 0
    for start, end in sorted(spans):
        if start > reached or not kept:
            kept += [text[reached:start], marker]
        reached = max(reached, end)
    return "".join([*kept, text[reached:]])


def _is_json(text: str) -> bool:
    try:
        return isinstance(loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
