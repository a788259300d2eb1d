"""Turns pytest's reports into the text of a row's message."""

from __future__ import annotations

import traceback

import pytest

_LONGEST_CHAIN = 20  # A chain of exceptions may be a circle.


def text_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return the report's traceback, or its reason for skipping."""
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    text = report.longreprtext
    if text.startswith(("def ", "async def ", "@")) and "\n>" in text:
        return f"    {text}"  # pytest strips the margin from the first line of source only.
    return text


def output_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return the output that pytest captured, with a title above each section."""
    return "".join(f"\n\n--- {title} ---\n{text.rstrip()}" for title, text in report.sections)


def errors_of(call: pytest.CallInfo[None]) -> list[str]:
    """Return `Type: message` for the call's exception, and for each that led to it."""
    errors: list[str] = []
    error = call.excinfo.value if call.excinfo else None
    while error is not None and len(errors) < _LONGEST_CHAIN:
        errors += traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
    return errors
