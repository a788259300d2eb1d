"""A worker's plugin that turns the reports of one test into its outcome and its times."""

from __future__ import annotations

import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from socket import AF_UNIX, SocketType
from socketserver import TCPServer

import pytest

from nox_tiers.host.processes import family
from nox_tiers.plugin.report_text import errors_of, output_of, text_of
from nox_tiers.plugin.torch_state import cuda_is_broken
from nox_tiers.results.outcomes import FAILING, Outcome
from nox_tiers.run.messages import MOST_TEXT, Finished, Trouble
from nox_tiers.run.neighbours import ADDRESS_IN_USE, SHORT_OF_MEMORY, fatal_errors, own_words
from nox_tiers.wording import shorten

_POISONED = (  # After one of these errors, the process cannot use its GPU any more.
    r"(?:CUDA|HIP) error: (?!out of memory)|illegal memory access|device-side assert"
    r"|CUBLAS_STATUS_EXECUTION_FAILED|unhandled cuda error"
)

# This clock is in a form that freezegun, time-machine and mocks do not replace.
_monotonic = partial(time.clock_gettime, time.CLOCK_MONOTONIC)


class Outcomes:
    """Gathers the reports and the times of the test that is running."""

    def __init__(self, on_rerun: Callable[[], None]) -> None:
        self._on_rerun = on_rerun
        self._paused = 0.0
        self._in_fixture = False
        self._has_finished_a_test = False
        # These fixtures outlive a test, are set up now, and have a teardown that might fail.
        self._to_tear_down: set[pytest.FixtureDef[object]] = set()
        self.begin()

    def _now(self) -> float:
        return _monotonic() - self._paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the test's clock, as while a model is downloaded."""
        began = _monotonic()
        try:
            yield
        finally:
            self._paused += _monotonic() - began

    def begin(self) -> None:
        """Forget the previous test, and start the clock for the next."""
        self._began = self._now()
        self._ended: float | None = None
        self._attempts = 0
        self._earlier: list[str] = []  # These say why the attempts before the last one failed.
        self._fixture_seconds = 0.0  # This is spent on class and module fixtures.
        self._session_seconds = 0.0  # This is spent on package and session fixtures.
        self._reports: list[pytest.TestReport] = []
        # These are the exceptions that the attempt raised, and those that led to them.
        self._errors: list[str] = []
        self._failed_with: list[str] = []  # These are the ones that failed it.
        # This pairs each report that had an exception with the text that `own_words` found in it.
        self._causes: list[tuple[pytest.TestReport, str]] = []
        self._ended_shared_fixture = False  # Earlier tests may have used a fixture that has ended.
        # This worker may itself have held an address that was in use.
        self._may_own_address = False

    def stop_clock(self) -> None:
        self._ended = self._now()

    def pytest_runtest_logstart(self) -> None:
        self._attempts += 1
        self._ended = None
        self._earlier += [
            text_of(report) for report in self._reports if report.longrepr and not report.skipped
        ]
        self._reports, self._errors, self._failed_with, self._causes = [], [], [], []
        if self._attempts > 1:
            self._on_rerun()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # The reason for a skip may name an error that never happened here, so leave that out.
        is_skip = call.excinfo is not None and call.excinfo.errisinstance(pytest.skip.Exception)
        self._errors += errors_of(call)[1 if is_skip else 0 :]
        if call.excinfo and hasattr(item, "execution_count") and self._is_poisoned():
            # Make pytest-rerunfailures believe that no rerun is left, since any further attempt
            # needs a new process.
            item.execution_count = sys.maxsize
        report = yield
        if call.excinfo:  # For a unittest.TestCase, this has only just been set.
            self._causes.append((report, words := own_words(call.excinfo.value)))
            # Look now, since the teardown may close the socket that was in the way.
            if ADDRESS_IN_USE.search(words + report.capstdout + report.capstderr):
                self._may_own_address |= _binds_unix_socket(call.excinfo) or _listens_on_a_port()
        if report.failed:
            self._failed_with += errors_of(call)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        if fixturedef.scope != "function" and _may_have_teardown(fixturedef):
            self._to_tear_down.add(fixturedef)
        if fixturedef.scope == "function" or self._in_fixture:
            return (yield)
        began, self._in_fixture = self._now(), True
        try:
            return (yield)
        finally:
            self._in_fixture = False
            if fixturedef.scope in ("session", "package"):
                self._session_seconds += self._now() - began
            else:
                self._fixture_seconds += self._now() - began

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        self._to_tear_down.discard(fixturedef)
        if fixturedef.scope != "function" and self._has_finished_a_test:
            self._ended_shared_fixture = True

    def finish(self) -> Finished:
        """Return the message that tells nox how the test ended."""
        self._has_finished_a_test = True
        seconds = (self._ended or self._now()) - self._began
        outcome, message = self._outcome()
        attempts = max(1, self._attempts)
        properties = getattr(self._reports[-1], "user_properties", ()) if self._reports else ()
        trouble = self._trouble(failed=outcome in ("failed", "error"))
        return Finished(
            "flaky" if outcome == "passed" and attempts > 1 else outcome,
            shorten(message, MOST_TEXT),
            attempts,
            seconds,
            fixture_seconds=self._fixture_seconds,
            session_seconds=self._session_seconds,
            error=shorten("".join(self._failed_with), MOST_TEXT),
            trouble=trouble,
            awaits_teardown=bool(self._to_tear_down),
            spoils_worker=trouble in ("out_of_memory", "needs_new_process"),
            properties=tuple((str(name), str(value)) for name, value in properties),
        )

    def failure_so_far(self) -> str:
        """Return why the running test has failed, or "" if it has not."""
        outcome, message = self._outcome()
        return shorten(message, MOST_TEXT) if outcome in FAILING else ""

    def has_reached_teardown(self) -> bool:
        return any(report.when != "setup" or not report.passed for report in self._reports)

    def failed_reports(self) -> int:
        return sum(report.failed for report in self._reports)

    def skipped_in_part(self) -> bool:
        """Return whether anything skipped, as a subtest or a teardown may in a test that passed."""
        return any(report.skipped for report in self._reports)

    def _outcome(self) -> tuple[Outcome, str]:
        if failures := [report for report in self._reports if report.failed]:
            message = "\n\n".join(map(_failure_text, failures)) + output_of(self._reports[-1])
            only_in_fixtures = all(report.when in ("setup", "teardown") for report in failures)
            return "error" if only_in_fixtures else "failed", message
        for report in self._reports:
            if _is_subtest(report):
                continue
            if report.skipped and hasattr(report, "wasxfail"):
                return "xfailed", str(report.wasxfail)
            if report.skipped:
                return "skipped", text_of(report)
            if report.passed and report.when == "call":
                return "passed", "\n\n".join(self._earlier)
        return "not_run", "pytest reported no result for the test's body, as with --setup-only"

    def _trouble(self, *, failed: bool) -> Trouble | None:
        """Return the reason, if there is one, for which nox might try this test again."""
        if failed and self._failed_of(SHORT_OF_MEMORY):
            return "out_of_memory"
        if self._is_poisoned():
            return "needs_new_process"
        if failed and self._failed_of(ADDRESS_IN_USE) and not self._may_own_address:
            return "address_in_use"
        return None

    def _failed_of(self, cause: re.Pattern[str]) -> bool:
        """Return whether this cause explains the test's failure, and that of each subtest."""
        failures = [(report.when, words) for report, words in self._causes if report.failed]
        # A fixture may have failed for what earlier tests did, and they would not be tried again.
        in_teardown = (words for when, words in failures if when == "teardown")
        if self._ended_shared_fixture and not all(map(cause.search, in_teardown)):
            return False
        # If a server that the test started has died, the cause is only in the captured output.
        last = self._reports[-1]
        if cause.search(fatal_errors(f"{last.capstdout}\n{last.capstderr}")):
            return True
        # A teardown often fails only because the test did, so it counts only if nothing else does.
        before_teardown = [(when, words) for when, words in failures if when != "teardown"]
        deciding = before_teardown or failures
        return bool(deciding) and all(cause.search(words) for _, words in deciding)

    def _is_poisoned(self) -> bool:
        return any(re.search(_POISONED, error) for error in self._errors) or cuda_is_broken()


def _may_have_teardown(fixturedef: pytest.FixtureDef[object]) -> bool:
    function = fixturedef.func
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return True
    # With `request`, it can add a finalizer. pytest's own, such as tmp_path_factory, do not.
    return "request" in fixturedef.argnames and not str(function.__module__).startswith("_pytest.")


def _is_subtest(report: pytest.TestReport) -> bool:
    """Return whether pytest, or the plugin pytest-subtests, made this report for a subtest."""
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def _failure_text(report: pytest.TestReport) -> str:
    return f"{report.head_line}\n{text_of(report)}" if _is_subtest(report) else text_of(report)


def _binds_unix_socket(error: pytest.ExceptionInfo[BaseException]) -> bool:
    """Return whether the function that raised the error was working with a Unix socket.

    Such an address is in use for as long as its file exists, and an earlier test may have left it.
    """
    for value in error.traceback[-1].locals.values():
        held = value.socket if isinstance(value, TCPServer) else value
        if isinstance(held, SocketType) and held.family == AF_UNIX:
            return True
    return False


def _listens_on_a_port() -> bool:
    """Return whether this worker or one of its descendants listens on any port.

    If so, an "address already in use" may come from an earlier test of this same worker. Plain
    pytest would fail in the same way, so the test gets no further attempt.
    """
    try:
        # Our parent is the keeper, which adopts orphans.
        for process in family.descendants(os.getppid()):
            # psutil 5 has only `connections`.
            sockets = getattr(process, "net_connections", None) or process.connections
            if any(socket.laddr and not socket.raddr for socket in sockets("inet")):
                return True
    except Exception:  # A test's mocks may still be in force, and psutil may then raise anything.
        return True
    return False
