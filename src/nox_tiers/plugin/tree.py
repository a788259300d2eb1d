"""Walking a part's folders as pytest does, but importing each test file only when it is wanted."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from pathlib import Path

import pytest

_SEED = 0


class Ids:
    """Ids start at the noxfile. pytest's own do too, except for files outside that folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._outside: dict[Path, str | None] = {}

    def of(self, node: pytest.Item | pytest.Collector) -> str:
        if node.path not in self._outside:
            inside = node.path.is_relative_to(self._root)
            self._outside[node.path] = None if inside else os.path.relpath(node.path, self._root)
        if (file := self._outside[node.path]) is None:
            return node.nodeid
        _, separator, names = node.nodeid.partition("::")
        return file + separator + names

    def file_of(self, item: pytest.Item) -> str:
        file = next((node for node in item.listchain() if isinstance(node, pytest.File)), item)
        return self.of(file).partition("::")[0]


class Tree:
    """A plugin. `wanted` says which files to import during pytest's own collection."""

    def __init__(
        self,
        ids: Ids,
        wanted: Callable[[str], bool],
        importing: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._ids, self._wanted, self._importing = ids, wanted, importing
        self._folders: dict[pytest.Collector, pytest.CollectReport] = {}
        self._on_the_way: set[Path] = set()  # folders that are walked only to reach others
        self._forced: str | None = None
        self.put_off: dict[str, dict[type, pytest.Collector]] = {}
        self.problems: dict[str, pytest.CollectReport] = {}
        self.exited: set[str] = set()  # problems that meant to end the process
        self.import_env: dict[str, str] = {}  # what test modules set as they were imported

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        # A folder that is collected twice loses its conftest's fixtures in some pytest releases.
        if collector in self._folders:
            return self._folders[collector]
        if isinstance(collector, pytest.Directory) and not any(
            map(collector.session.isinitpath, (collector.path, *collector.path.parents))
        ):
            self._on_the_way.add(collector.path)
        if isinstance(collector, pytest.File) and not self._imports(
            file := self._ids.of(collector)
        ):
            self.put_off.setdefault(file, {})[type(collector)] = collector
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """pytest never asks about a named path. It would make a node of each of its neighbours."""
        return collection_path.parent in self._on_the_way or None

    def _imports(self, file: str) -> bool:
        return file == self._forced or self._wanted(file)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_make_collect_report")
    def pytest_watch_collection(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        name = self._ids.of(collector)
        if isinstance(collector, pytest.File) and self._imports(name):
            env = os.environ.copy()
            with self._importing(name):
                report = yield from _seeded()
            self.import_env |= {k: v for k, v in os.environ.items() if env.get(k) != v}
        elif isinstance(collector, pytest.Class):
            report = yield from _seeded()
        else:
            report = yield
        if isinstance(collector, pytest.Directory):
            self._folders[collector] = report
        if not report.passed:
            self.problems[name] = report
            error = getattr(getattr(report, "call", None), "excinfo", None)
            if error and error.errisinstance((pytest.exit.Exception, KeyboardInterrupt)):
                self.exited.add(name)
        return report

    def collect(self, session: pytest.Session, file: str) -> list[pytest.Item]:
        """Import a file that was put off."""
        self._forced = file
        items = [i for node in self.put_off.pop(file, {}).values() for i in session.genitems(node)]
        self._forced = None
        return items


def _seeded() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Random parameters must come out the same in every worker and shard."""
    state = random.getstate()
    random.seed(_SEED)
    for module, function in (("numpy.random", "seed"), ("torch", "manual_seed")):
        if seed := getattr(sys.modules.get(module), function, None):
            seed(_SEED)
    try:
        return (yield)
    finally:
        random.setstate(state)


def text_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    text = report.longreprtext  # which strips the margin of the first line only
    return "    " * (text.startswith(("def ", "async def ", "@")) and "\n>" in text) + text


def output_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    return "".join(f"\n\n--- {title} ---\n{text.rstrip()}" for title, text in report.sections)
