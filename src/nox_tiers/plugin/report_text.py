"""pytest's reports as text."""

from __future__ import annotations

import pytest


def text_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    text = report.longreprtext  # which strips the margin of the first line only
    return "    " * (text.startswith(("def ", "async def ", "@")) and "\n>" in text) + text


def output_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    return "".join(f"\n\n--- {title} ---\n{text.rstrip()}" for title, text in report.sections)
