"""What controllers and workers share: how pytest is called, and how the process reports."""

from __future__ import annotations

import glob
import os
import sys
import traceback
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from os import fstat  # bound now, so that a test's mocks cannot reach it
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import _pytest.pathlib
import pytest

from nox_tiers.plugin import handover, warm_up
from nox_tiers.plugin.joint_coverage import leave_reports_to_the_run
from nox_tiers.plugin.strays import Strays
from nox_tiers.plugin.tree import Ids, Tree
from nox_tiers.processes.link import Link
from nox_tiers.records.messages import Capturing, Collecting, Done, PytestRun, Summary
from nox_tiers.records.paths import file_of, is_glob

T = TypeVar("T")

_NEEDED_PLUGINS = ("nox_tiers", "xdist", "rerunfailures")


class Role:
    """A plugin for one process of one part."""

    def __init__(self, link: Link, run: PytestRun) -> None:
        self.link, self.run = link, run
        self.ids = Ids(run.root)
        self.tree = Tree(self.ids, self.wants, self._importing)
        self.strays = Strays()
        self.maxfail = 0
        self._status = int(pytest.ExitCode.INTERNAL_ERROR)
        self._tests = 0
        self._pid = os.getpid()
        self._log = os.dup(1)
        self._sent_captures = False

    def wants(self, file: str) -> bool:
        raise NotImplementedError

    def send(self, message: object, files: tuple[int, ...] = ()) -> None:
        if os.getpid() != self._pid:  # a test forked, and the copy ran on into pytest
            os._exit(1)
        with suppress(ConnectionError):  # nox is gone, and the keeper is about to end us
            self.link.send(message, files)

    def _importing(self, file: str) -> AbstractContextManager[None]:
        self.share_captures()
        self.send(Collecting(file, self.log_size()))
        return self.strays.importing()

    def log_size(self) -> int:
        return fstat(self._log).st_size

    def share_captures(self) -> None:
        """Call it while pytest is capturing."""
        if not self._sent_captures and os.getpid() == self._pid:
            self._sent_captures = True
            log = os.fstat(self._log)
            files = tuple(fd for fd in (1, 2) if not os.path.samestat(os.fstat(fd), log))
            if files:
                self.send(Capturing(), files)

    def install(self) -> None:
        warm_up.after_fork()
        handover.waiting += [self, self.tree]

    def run_pytest(self) -> None:
        self.install()
        args = arguments_for(self.run)
        sys.argv = ["pytest", *args]
        with ExitStack() as clean_up:
            # Older pytest releases delete old temporary folders at exit, which gets little time.
            _pytest.pathlib.atexit = SimpleNamespace(register=clean_up.callback)  # type: ignore[attr-defined]
            self._status = int(pytest.main(args))

    def done(self) -> int:
        """All that is left is the interpreter's exit, so any other status than 0 is its fault."""
        self.send(Done(self._status, self._tests))
        return 0

    @pytest.hookimpl(specname="pytest_itemcollected")
    def pytest_count_item(self) -> None:
        self._tests += 1

    def configure_options(self, config: pytest.Config) -> None:
        """Runs before xdist reads its options."""

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
    def pytest_log_early_failure(self) -> Generator[None, object, object]:
        return (yield from self._logging_failure())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        option = config.option
        # A project's `-n auto` would start workers that are pinned to nothing.
        option.numprocesses, option.tx, option.dist, option.distload = None, [], "no", False
        self.maxfail, option.maxfail = option.maxfail or 0, 0  # counted over the whole run
        option.continue_on_collection_errors = True
        self.configure_options(config)
        self._status = int((yield from self._logging_failure()))
        return self._status

    @pytest.hookimpl(trylast=True, specname="pytest_sessionstart")
    def pytest_share_coverage(self, session: pytest.Session) -> None:
        if self.run.joint_coverage:
            leave_reports_to_the_run(session.config)

    def _logging_failure(self) -> Generator[None, T, T]:
        try:
            return (yield)
        except Exception:
            if "PYTEST_XDIST_TESTRUNUID" in os.environ:  # xdist would tell only its controller
                os.write(self._log, traceback.format_exc(-3).encode(errors="replace"))
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        sys.stdout.flush()
        start = self.log_size()
        yield
        sys.stdout.flush()
        warnings = {each.message for each in terminalreporter.stats.get("warnings", ())}
        self.send(Summary(start, self.log_size(), len(warnings)))


def arguments_for(run: PytestRun) -> list[str]:
    """Test ids are given as their files, since most files are not imported at first."""
    args = [*map(str, _places(run)), "-p", handover.__name__, f"--rootdir={run.root}"]
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        args += [f"-p{name}" for name in _NEEDED_PLUGINS]
    for option, expressions in (("-m", run.marks), ("-k", run.keywords)):
        if len(expressions) > 1:
            args += [option, " and ".join(f"({each})" for each in expressions)]
        elif expressions:
            args += [option, expressions[0]]
    return [*args, *run.args]


def _places(run: PytestRun) -> list[Path]:
    found = dict.fromkeys(place for path in run.paths for place in _expand(run.root, file_of(path)))
    # Older pytest releases drop the rest of a folder when one of its files is named too.
    return [place for place in found if not any(parent in found for parent in place.parents)]


def _expand(root: Path, path: str) -> Iterator[Path]:
    matches = []
    if is_glob(path) and not (root / path).exists():
        matches = sorted(glob.glob(path, root_dir=root, recursive=True))  # noqa: PTH207
    any_kind = not Path(path).suffix.strip(".*")
    for match in map(Path, matches):
        helper = "__pycache__" in match.parts or match.name in ("conftest.py", "__init__.py")
        if not helper and not (any_kind and match.suffix != ".py" and (root / match).is_file()):
            yield Path(os.path.normpath(root / match))
    if not matches:
        yield Path(os.path.normpath(root / path))
