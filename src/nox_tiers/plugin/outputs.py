"""A plugin that keeps a run's pytest processes from writing over each other's report files.

The first process to ask for a file gets it, so a run with one part behaves as plain pytest does.
Each other process writes a piece beside it, and nox joins the pieces when the run ends.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import pytest

from nox_tiers.digests import digest
from nox_tiers.results.plugin_reports import PIECES, Format, ReportPiece, beside, stamp_of
from nox_tiers.run.messages import PytestRun

Duty = Literal["reports", "runs tests", "only collects"]

# These are the formats of the known report files, by the name under which pytest keeps the option.
_FORMATS: dict[str, Format] = {
    "xmlpath": "junit",
    "log_file": "lines",
    "report_log": "lines",  # pytest-reportlog
    "htmlpath": "page",  # pytest-html
    "json_report_file": "json",  # pytest-json-report
    "benchmark_json": "json",  # pytest-benchmark
    "jsonpath": "json",  # Buildkite's collector
}
_BENCHMARK_WISHES = ("json", "save", "autosave", "compare", "histogram", "only", "enable")
_LOCK_SECONDS = 30


def wants_benchmarks(options: argparse.Namespace) -> bool:
    """Return whether the options ask for pytest-benchmark's results, which xdist would prevent."""

    def given(name: str) -> bool:
        return bool(getattr(options, f"benchmark_{name}", None))

    off = given("skip") or (given("disable") and not given("enable"))
    return not off and any(map(given, _BENCHMARK_WISHES))


class Outputs:
    """Redirects the options that name report files, according to this process's duty.

    Register it after installed plugins and before conftests, which may set these options.
    """

    def __init__(self, run: PytestRun, name: str, duty: Duty) -> None:
        self._run, self._name, self._duty = run, name, duty
        self.has_report_file = False  # A plugin of this process is to write a report of the tests.

    def pytest_configure(self, config: pytest.Config) -> None:
        options = config.option
        if config.pluginmanager.has_plugin("logging") and not options.log_file:
            options.log_file = config.getini("log_file") or None
        for option, form in _FORMATS.items():
            path = getattr(options, option, None)
            if not path or not isinstance(path, str | Path):
                continue
            self.has_report_file |= option != "log_file"
            # Each worker writes the log file. All other reports are written by the process that
            # hears of every test.
            if self._duty == "reports" or (option == "log_file" and self._duty == "runs tests"):
                setattr(options, option, type(path)(self._file_to_write(path, form)))
            elif self._duty == "only collects" or option == "jsonpath":
                # Buildkite's collector would write its file in each worker too.
                setattr(options, option, os.devnull if option == "log_file" else None)
        if getattr(options, "clean_alluredir", False):
            options.clean_alluredir = False
            if self._duty == "reports" and options.allure_report_dir:
                self._empty_once(_absolute(options.allure_report_dir))

    def _file_to_write(self, given: str | Path, form: Format) -> str | Path:
        """Return the given file if this process is the first to ask, or else a piece beside it."""
        target = _absolute(given)
        if target.exists() and not target.is_file():  # It may be /dev/stdout, for example.
            return given
        first = self._claim(target)
        file = target if first else beside(target, self._name)
        self._record_piece(ReportPiece(form, str(target), str(file), self._name, stamp_of(file)))
        return given if first else file

    def _claim(self, target: Path) -> bool:
        """Claim the path for this process, and return False if another has claimed it before."""
        link = self._run.shared / digest(str(target))
        with suppress(FileExistsError):
            link.symlink_to(self._name)
        return str(link.readlink()) == self._name

    def _record_piece(self, piece: ReportPiece) -> None:
        with (self._run.shared / PIECES).open("a") as file:
            file.write(json.dumps(piece) + "\n")

    def _empty_once(self, folder: Path) -> None:
        with self._locked("emptying"):
            if self._claim(folder):
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError):  # This includes a timeout, if another part's plugin hangs.
                stack.enter_context(FileLock(self._run.shared / f"{name}.lock", _LOCK_SECONDS))
            yield

    @contextmanager
    def keeping_unknown_files(self, config: pytest.Config) -> Iterator[None]:
        """Copy each report that an unknown plugin writes, before another part replaces it.

        A file counts as such a report if one of pytest's options names it, and it changes during
        the block, which lasts while the session ends.
        """
        given = [value for name, value in vars(config.option).items() if name not in _FORMATS]
        files = {_absolute(path) for path in given if path and isinstance(path, str | Path)}
        with self._locked("reporting"):
            before = {file: stamp_of(file) for file in files}
            yield
            for file in (file for file in files if stamp_of(file) not in (None, before[file])):
                copy = shutil.copyfile(file, self._run.shared / uuid.uuid4().hex)
                self._record_piece(ReportPiece("unknown", str(file), str(copy), self._name, None))


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(path))))  # noqa: PTH100, PTH111
