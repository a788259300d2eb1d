"""The code that controllers and workers share: calling pytest, and reporting to nox."""

from __future__ import annotations

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from posix import fstat, getpid  # These are bound now, so that a test's mocks cannot replace them.
from typing import TypeVar

import pytest

from nox_tiers.host.processes.link import Link
from nox_tiers.plan.manifest import KnownOutcome
from nox_tiers.plugin import environ, handover, pytest_adapter, warm_up
from nox_tiers.plugin.arguments import arguments_for
from nox_tiers.plugin.cache_secrets import CacheWithoutSecrets
from nox_tiers.plugin.collection import Collection
from nox_tiers.plugin.coverage_wishes import leave_coverage_to_nox
from nox_tiers.plugin.early_outcomes import EarlyOutcomes
from nox_tiers.plugin.ids import Ids
from nox_tiers.plugin.leaks import Leaks
from nox_tiers.plugin.narrowing import Narrowing
from nox_tiers.plugin.outputs import Outputs
from nox_tiers.plugin.report_text import output_of, text_of
from nox_tiers.plugin.summaries import Summaries
from nox_tiers.plugin.usage import UsageCuts
from nox_tiers.results.outcomes import Outcome
from nox_tiers.run.messages import Capturing, Collecting, Done, PytestRun, SessionOver
from nox_tiers.usage.tracing import recorder

T = TypeVar("T")

# This number is unusual, so that we can tell whether the project has since set its own.
_GC_THRESHOLD = 200_003


class PytestProcess:
    """The base of the plugins that make a pytest process a controller or a worker of one part."""

    outputs: Outputs

    def __init__(
        self,
        link: Link,
        run: PytestRun,
        only_files: frozenset[str] | None,
        crashed: frozenset[str],
    ) -> None:
        self.link, self.run = link, run
        self.ids = Ids(run.root)
        self.narrowing = Narrowing(run, self.ids)
        self.collection = Collection(self.ids, run.seed, only_files, crashed, self._importing)
        self.leaks = Leaks()
        self.maxfail = 0
        self.asks_for_xdist = False  # The arguments have an option such as `-n 2`.
        self._known_failures = 0  # nox knows of this many of the failures in session.testsfailed.
        self._status = int(pytest.ExitCode.INTERNAL_ERROR)
        self._session: pytest.Session | None = None
        self._pid = getpid()
        self.log = os.dup(1)
        self._summaries = Summaries(self.log)
        self.variables_read = environ.Reads()
        self._sent_captures = False
        self._until_collected, self._until_done = ExitStack(), ExitStack()
        self.usage: UsageCuts | None = None

    def record_usage(self, role: str) -> None:
        """Start a log of what this process uses, if the run records usage."""
        if self.run.usage_logs and (started := recorder.start()):
            name = f"{self.run.name}.{role}.{os.urandom(8).hex()}.log"
            self.usage = UsageCuts(started, self.run.usage_logs / name)
            handover.add(self.usage)

    @property
    def is_fork(self) -> bool:
        return getpid() != self._pid

    def send(self, message: object, files: tuple[int, ...] = ()) -> None:
        # A test has called os.fork(), and the child has returned into pytest instead of exiting.
        if self.is_fork:
            os._exit(1)
        with suppress(ConnectionError):  # If nox is gone, the keeper is about to end this process.
            self.link.send(message, files)

    def _importing(self, collector: pytest.Collector) -> AbstractContextManager[None]:
        """Tell nox which file is being imported, so that it can blame a crash or a hang on it."""
        self.send(Collecting(self.ids.of(collector), self.log_size()))
        if not isinstance(collector, pytest.File):
            return nullcontext()
        self.share_captures()
        return self.leaks.importing()

    def log_size(self) -> int:
        return fstat(self.log).st_size

    def share_captures(self) -> None:
        """Send pytest's capture files to nox, so that a crash cannot lose the last output.

        Call this while pytest is capturing.
        """
        if not self._sent_captures and not self.is_fork:
            self._sent_captures = True
            log = os.fstat(self.log)
            files = tuple(fd for fd in (1, 2) if not os.path.samestat(os.fstat(fd), log))
            if files:
                self.send(Capturing(), files)

    def install(self) -> None:
        """Prepare this freshly forked process, so that the next pytest session has our plugins."""
        warm_up.after_fork()
        sys.argv = ["pytest", *arguments_for(self.run)]
        self._until_collected.enter_context(environ.watching(self.send, self.variables_read))
        self._until_collected.enter_context(_collecting_garbage_rarely())
        handover.add(self, self.narrowing, self.collection, self._summaries, CacheWithoutSecrets())
        if self.run.has_ranks:
            handover.add(EarlyOutcomes(self.send, self.ids))

    def run_pytest(self) -> None:
        self.install()
        with self._until_done as clean_up:
            pytest_adapter.clean_up_through(clean_up.callback)
            self._status = int(pytest.main(sys.argv[1:]))

    def done(self, *, has_controller: bool = False) -> int:
        """Send pytest's status to nox, and return 0 as the status of this process.

        Any other exit status then shows that the interpreter failed as it exited.
        """
        self.send(self._summaries.summary(has_controller=has_controller))
        self.send(Done(self._status, len(self.collection.items)))
        return 0

    def configure_options(self, config: pytest.Config) -> None:
        """Adjust pytest's options for this process's role, before xdist reads them."""

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
    def pytest_log_early_failure(self) -> Generator[None, object, object]:
        return (yield from self._logging_failure())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        option = config.option
        self.asks_for_xdist = any(getattr(option, name, None) for name in ("numprocesses", "tx"))
        # A project's `-n auto` would start workers that have no devices leased to them.
        option.numprocesses, option.tx, option.dist, option.distload = None, [], "no", False
        self.maxfail, option.maxfail = option.maxfail or 0, 0  # nox counts over the whole run.
        option.continue_on_collection_errors = True
        self.configure_options(config)
        self._status = int((yield from self._logging_failure()))
        return self._status

    @pytest.hookimpl(trylast=True, specname="pytest_sessionstart")
    def pytest_share_coverage(self, session: pytest.Session) -> None:
        leave_coverage_to_nox(session.config, reports_too=self.run.joint_coverage)

    @pytest.hookimpl(specname="pytest_collectstart")
    def pytest_check_preload(self, collector: pytest.Collector) -> None:
        """Check the preloaded modules' warnings, now that the project's filters are in force."""
        if collector is collector.session and (stale := warm_up.forbidden_warning()):
            self.send(stale)

    @pytest.hookimpl(specname="pytest_collectreport")
    def pytest_end_of_import(self, report: pytest.CollectReport) -> None:
        if "::" not in report.nodeid:  # After this, no file is blamed for what a later hook does.
            self.send(Collecting(None, self.log_size()))

    @pytest.hookimpl(specname="pytest_sessionstart")
    def pytest_remember_session(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_unconfigure")
    def pytest_send_status(self) -> Generator[None, object, object]:
        """Send the status early, since a conftest's own hook may end the process with os._exit."""
        if self._session:
            self.send(SessionOver(int(self._session.exitstatus)))
        return (yield)

    @pytest.hookimpl(wrapper=True, specname="pytest_unconfigure")
    def pytest_excuse_benchmark_warning(self) -> Generator[None, object, object]:
        """Keep `-W error` from failing the run for pytest-benchmark's warning about xdist.

        Plain pytest would not have used xdist, and so would not have given that warning.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("default", "Benchmarks are automatically disabled.* xdist")
            return (yield)

    def end_collection(self) -> None:
        self._until_collected.close()
        self.add_known_failures(self.collection.failures)

    def import_outcomes(self) -> Iterator[KnownOutcome]:
        """Yield an outcome for each file that failed or skipped itself as it was imported."""
        for name, report in self.collection.problems.items():
            if not self.narrowing.selects(name):
                continue
            if report.skipped:
                yield KnownOutcome(name, "skipped", text_of(report))
            else:
                outcome: Outcome = "crashed" if name in self.collection.exited else "error"
                yield KnownOutcome(name, outcome, text_of(report) + output_of(report))

    def add_known_failures(self, count: int) -> None:
        self._known_failures += count

    def objection(self, session: pytest.Session) -> str:
        """Return why a plugin fails the session, apart from failed tests, or "" if none does."""
        if halt := session.shouldfail or session.shouldstop:
            return str(halt)
        if session.testsfailed > self._known_failures:
            return "a plugin counted a failure in session.testsfailed"
        return ""

    def end_session(self, session: pytest.Session, failures: int, *, reports: bool) -> bool:
        """End the test loop as pytest's own loop does, so that pytest decides the exit status.

        nox's count of `failures` replaces the attempts that failed here, since a retry or a
        quarantine may have excused those. Any failure that a plugin has added still counts.
        """
        session.testsfailed = max(0, session.testsfailed - self._known_failures) + failures
        session.testscollected = max(1, session.testscollected)  # An empty shard is no fault.
        if reports and self.run.several:
            self._until_done.enter_context(self.outputs.keeping_unknown_files(session.config))
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return True

    def _logging_failure(self) -> Generator[None, T, T]:
        try:
            return (yield)
        except Exception:
            # An xdist worker sends such an error only to its controller, so write it to the log
            # too.
            if "PYTEST_XDIST_TESTRUNUID" in os.environ:
                os.write(self.log, traceback.format_exc(-3).encode(errors="replace"))
            raise


@contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """Collect garbage less often, since the objects of imports and collection all stay alive."""
    usual = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD, *usual[1:])
    yield
    if gc.get_threshold()[0] == _GC_THRESHOLD:  # Otherwise the project has set its own.
        gc.set_threshold(*usual)
