"""A plugin that watches pytest collect: what it imports, what it finds, and what fails."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from pathlib import Path
from time import perf_counter

import pytest

from nox_tiers.plugin import environ
from nox_tiers.plugin.draws import DRAWS
from nox_tiers.plugin.ids import Ids


class Collection:
    """Records what pytest collects, and keeps it from importing the files that it must skip.

    pytest imports every file of the part, with two exceptions: under `isolate` it imports only
    `only_files`, and it never imports the `crashed` files, which ended an earlier process.
    """

    def __init__(
        self,
        ids: Ids,
        seed: int,
        only_files: frozenset[str] | None,
        crashed: frozenset[str],
        importing: Callable[[pytest.Collector], AbstractContextManager[None]],
    ) -> None:
        self._ids, self._only_files, self._crashed = ids, only_files, crashed
        self._seed, self._importing = seed, importing
        self._folders: dict[pytest.Collector, pytest.CollectReport] = {}
        # pytest walks these folders only to reach a named path.
        self._on_the_way: set[Path] = set()
        self._collectors: dict[str, pytest.Collector] = {}  # The keys are pytest's own ids.
        self.items: list[pytest.Item] = []  # This includes the deselected items.
        self.passed_over: dict[str, None] = {}  # These files and folders were not imported.
        # These are the reports of the collectors that failed or skipped themselves.
        self.problems: dict[str, pytest.CollectReport] = {}
        # These collectors called pytest.exit or were interrupted as they were imported.
        self.exited: set[str] = set()
        # This counts the failed collect reports, which pytest also counts in session.testsfailed.
        self.failures = 0
        # Test modules set these variables as they were imported.
        self.import_env: dict[str, str] = {}
        self.import_seconds: dict[str, float] = {}

    def by_identity(self, selected: list[pytest.Item]) -> dict[str, pytest.Item]:
        """Return the selected items in their order, each under its identity.

        An identity is the name by which all processes know a test. It is the test's id, with a
        number added if several items share that id. They are numbered in the order of collection,
        deselected items included, so that the numbers do not depend on the selection.
        """
        # A hook may add items, or list one twice.
        unseen = set(self.items)
        added = []
        for item in selected:
            if item in unseen:
                unseen.remove(item)
            else:
                added.append(item)
        names: dict[pytest.Item, list[str]] = {}
        for name, item in self._ids.numbered([*dict.fromkeys(self.items), *added]):
            names.setdefault(item, []).append(name)
        return {names[item].pop(0): item for item in selected}

    def add_problem(self, name: str, report: pytest.CollectReport) -> None:
        """Record a collector that failed or skipped itself. A failure outranks a skip."""
        if name not in self.problems or report.failed:
            self.problems[name] = report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items.append(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        session = collector.session
        # A folder that is collected twice loses its conftest's fixtures in some pytest releases.
        if collector in self._folders:
            return self._folders[collector]
        if isinstance(collector, pytest.Directory) and not any(
            map(session.isinitpath, (collector.path, *collector.path.parents))
        ):
            self._on_the_way.add(collector.path)
        if isinstance(collector, pytest.File | pytest.Directory) and not self._wants(collector):
            self.passed_over[self._ids.of(collector)] = None
            return nothing_in(collector)
        return None

    def _wants(self, collector: pytest.File | pytest.Directory) -> bool:
        name = self._ids.of(collector)
        isolated = self._only_files is not None and isinstance(collector, pytest.File)
        return name not in self._crashed and (not isolated or name in (self._only_files or ()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """In a folder that pytest only passes through to reach a named path, ignore all else.

        pytest would make a node for each file there, only to discard it. It never ignores the named
        path itself.
        """
        return collection_path.parent in self._on_the_way or None

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_make_collect_report")
    def pytest_watch_imports(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Seed and time each file's import, and note the variables that it sets."""
        self._collectors[collector.nodeid] = collector
        if isinstance(collector, pytest.File | pytest.Class):
            DRAWS.reseed(self._seed, self._ids.of(collector))
        if isinstance(collector, pytest.File) and self._wants(collector):
            env, began = environ.snapshot(), perf_counter()
            with self._importing(collector):
                report = yield
            file = self._ids.of(collector)
            self.import_seconds[file] = self.import_seconds.get(file, 0) + perf_counter() - began
            self.import_env |= environ.set_since(env)
        elif isinstance(collector, pytest.Directory) and collector not in self._folders:
            with self._importing(collector):
                report = self._folders[collector] = yield
        else:
            report = yield
        error = getattr(getattr(report, "call", None), "excinfo", None)
        if error and error.errisinstance((pytest.exit.Exception, KeyboardInterrupt)):
            self.exited.add(self._ids.of(collector))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> Generator[None]:
        """Record each problem here, since only now has every plugin had its chance to change it."""
        self.failures += report.failed
        result = yield
        if not report.passed:
            collector = self._collectors.get(report.nodeid)
            self.add_problem(self._ids.of(collector) if collector else report.nodeid, report)
        return result


def nothing_in(collector: pytest.Collector) -> pytest.CollectReport:
    """Return a report which says that the collector has no tests."""
    return pytest.CollectReport(collector.nodeid, "passed", None, [])
