"""Asks pytest's own parser which words of a command line are paths, and not options' values.

Run as ``python -m nox_tiers.plugin.positionals``. It reads the part's arguments and the words as
JSON, and prints the positions of the paths.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Generator

import pytest


class _Word(str):
    """A word of the command line, which is its own object even if another word is equal to it.

    argparse returns the very objects that it was given, so `id()` shows which word became a path.
    """


class _Asker:
    """A plugin that answers as soon as every option is known, and exits."""

    def __init__(self, words: list[str]) -> None:
        self._words = list(map(_Word, words))
        self._answer = os.dup(1)  # pytest is about to capture the real stdout.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, parser: pytest.Parser) -> Generator[None]:
        self._answer_if_all_are_known(parser)  # This first try may save importing slow conftests.
        yield
        self._answer_if_all_are_known(parser)
        os._exit(1)

    def _answer_if_all_are_known(self, parser: pytest.Parser) -> None:
        options, rest = parser.parse_known_and_unknown_args(self._words)
        if not any(word.startswith("-") for word in rest):
            paths = set(map(id, [*options.file_or_dir, *rest]))
            positions = [index for index, word in enumerate(self._words) if id(word) in paths]
            os.write(self._answer, f"\n{positions}".encode())
            os._exit(0)


if __name__ == "__main__":
    arguments, words = json.load(sys.stdin)
    pytest.main(arguments, plugins=[_Asker(words)])
    sys.exit(1)
