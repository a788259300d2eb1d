"""A rank's plugin that tells nox at once how an import or the body of a test has ended.

After a failure or a skip, the other ranks may wait for this one for ever. So may its own teardown,
if that has a barrier, and pytest's usual report would then never come.
"""

from __future__ import annotations

from collections.abc import Callable, Generator

import pytest

from nox_tiers.plugin.ids import Ids
from nox_tiers.plugin.report_text import errors_of, output_of, text_of
from nox_tiers.results.outcomes import Outcome
from nox_tiers.run.messages import MOST_TEXT, EarlyOutcome
from nox_tiers.wording import shorten


class EarlyOutcomes:
    def __init__(self, send: Callable[[object], None], ids: Ids) -> None:
        self._send, self._ids = send, ids

    def _tell(self, outcome: Outcome, message: str = "", file: str = "", error: str = "") -> None:
        self._send(
            EarlyOutcome(outcome, shorten(message, MOST_TEXT), file, shorten(error, MOST_TEXT))
        )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed and isinstance(collector, pytest.File | pytest.Directory):
            outcome: Outcome = "error" if report.failed else "skipped"
            self._tell(outcome, text_of(report), self._ids.of(collector))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            outcome: Outcome = "failed" if report.when == "call" else "error"
            self._tell(outcome, text_of(report) + output_of(report), error="".join(errors_of(call)))
        elif report.skipped:
            self._tell("xfailed" if hasattr(report, "wasxfail") else "skipped", text_of(report))
        elif report.when == "call":
            self._tell("passed")
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_keyboard_interrupt(
        self, excinfo: pytest.ExceptionInfo[BaseException]
    ) -> Generator[None]:
        self._tell("crashed", f"It left pytest early: {excinfo.exconly()}")
        return (yield)
