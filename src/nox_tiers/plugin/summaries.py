"""A plugin that finds what other plugins say as a session ends, so that nox can show it."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable
from contextlib import suppress
from os import fstat, pread  # These are bound now, so that a test's mocks cannot replace them.
from typing import Any

import pytest

from nox_tiers.run.messages import MOST_TEXT, PluginSummary


class Summaries:
    """Notes which sections of the log other plugins write at the end of the session.

    pytest's own failures and totals lie between those sections. They are not shown, since nox
    prints its own.
    """

    def __init__(self, log: int) -> None:
        self._log = log
        self._sections: list[tuple[int, int]] = []
        self._finished_at: int | None = None
        self._terminal: Any = None

    def _position(self) -> int:
        with suppress(OSError, ValueError):  # A test may have closed stdout.
            sys.stdout.flush()
        return fstat(self._log).st_size

    def _text_of(self, sections: Iterable[tuple[int, int]]) -> str:
        with suppress(OSError):  # Under --pdb the log is the terminal, which cannot be read back.
            read = (pread(self._log, min(end - start, MOST_TEXT), start) for start, end in sections)
            return b"".join(read).decode(errors="replace").strip("\n")
        return ""

    def _section(self) -> Generator[None]:
        start = self._position()
        try:
            return (yield)
        finally:
            self._sections.append((start, self._position()))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        return (yield from self._section())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        self._terminal = terminalreporter
        return (yield from self._section())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None]:
        self._finished_at = self._position()
        return (yield)

    def summary(self, *, has_controller: bool) -> PluginSummary:
        """Return the text and the warnings that nox is to show for this process.

        A worker's terminal summary covers only a few tests, so it is dropped if a controller has a
        full one. What the worker prints after that is kept, since it may say that an upload failed.
        """
        last = () if self._finished_at is None else ((self._finished_at, self._position()),)
        if has_controller or self._terminal is None:
            return PluginSummary(self._text_of(last), (), shows_warnings=False)
        warnings = dict.fromkeys(
            warning.message for warning in self._terminal.stats.get("warnings", ())
        )
        text = self._text_of([*self._sections, *last])
        return PluginSummary(text, tuple(warnings), self._terminal.hasopt("w"))
