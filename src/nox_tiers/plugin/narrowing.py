"""A plugin that narrows a part to the paths and ids of the command line, or of --lf.

Hooks see the narrowed arguments, but pytest does not collect from them, for two reasons. pytest
never ignores a path that is named, so narrowing could add tests that the suite leaves out. And it
gives up on an id that it cannot find, which a worker with fewer devices may well lack.

So pytest walks the whole part, and this plugin has it ignore the files that are not wanted. Other
tests in the wanted files are deselected before any hook sees them.

A glob narrows a part too. pytest is given all its matches, since only the plugins know which files
hold tests. This plugin keeps the data files among them from being errors.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Generator
from contextlib import suppress
from pathlib import Path

import pytest

from nox_tiers.plugin import arguments
from nox_tiers.plugin.ids import Ids
from nox_tiers.plugin.pytest_adapter import search_pypath
from nox_tiers.project.paths import Scope, common_to, covers, file_of
from nox_tiers.run.messages import PytestRun


class _NoTests(pytest.Collector):
    """Stands for a named file that no plugin collects, at which pytest would otherwise give up."""

    def collect(self) -> list[pytest.Item]:
        return []


def _may_find_tests(collector: pytest.Collector) -> bool:
    """Return whether to use this collector for a conftest or a data file that a glob matched.

    pytest itself takes any named .py file for a test module, and any named .txt or .rst file for
    doctests. It fails on one that is not UTF-8.
    """
    if type(collector).__module__ == "_pytest.doctest":
        return b">>>" in collector.path.read_bytes()
    return type(collector) is not pytest.Module


class Narrowing:
    """Keeps pytest's collection to the wanted paths and ids."""

    def __init__(self, run: PytestRun, ids: Ids) -> None:
        self._run, self._ids = run, ids
        self._paths: list[str] | None = None  # This stays None if there is nothing to narrow.
        self._scope = Scope(())
        self._on_the_way: set[Path] = set()
        self._args: list[str] = []  # Hooks see these arguments.
        self._starts: list[str] = []  # pytest collects from these.
        self._incidental = arguments.incidental_files(run.root, run.paths)

    def selects(self, collector_id: str) -> bool:
        """Return whether plain pytest, given the wanted paths, would reach this collector."""
        inside = (covers(collector_id, path) for path in self._paths or ())
        return self._scope.has_test(collector_id) or any(inside)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Load a named path's conftests first, as pytest does, since they may add options."""
        result = yield
        run, options = self._run, early_config.known_args_namespace
        given = options.file_or_dir
        named = common_to(
            arguments.expanded(run.root, run.paths) or ["."], arguments.narrowing_of(run)
        )
        if named:
            options.file_or_dir = arguments.as_typed(run.root, list(map(file_of, named)))
            # Ignore a conftest that fails to import here. Either the part excludes its folder, and
            # the error does not matter, or collection will meet the error again and report it.
            with suppress(Exception, SystemExit, pytest.skip.Exception):
                early_config.pytest_load_initial_conftests(early_config)
            options.file_or_dir = given
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        run = self._run
        if run.narrowing or any("::" in path for path in run.paths):
            whole_part = {self._path_of(config, argument): argument for argument in config.args}
            paths = list(whole_part)
            self._paths = common_to(paths, arguments.narrowing_of(run)) if run.narrowing else paths
            # pytest cannot tell equal ids apart either, so `id#2` selects them all.
            unnumbered = (re.sub(r"#\d+$", "", path) for path in self._paths)
            self._scope = Scope([*self._paths, *unnumbered])
            places = set(map(self._place, self._paths))
            self._on_the_way = {parent for place in places for parent in place.parents}
            wanted = (
                arg for path, arg in whole_part.items() if self._leads_to_tests(self._place(path))
            )
            self._starts = list(dict.fromkeys(map(file_of, wanted)))
            self._args = arguments.as_typed(run.root, self._paths)
            config.args = config.option.file_or_dir = self._args
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._paths is not None:
            session.config.args = self._starts
        return (yield)

    def _path_of(self, config: pytest.Config, arg: str) -> str:
        module = search_pypath(file_of(arg)) if config.option.pyargs else None
        typed = module + arg.removeprefix(file_of(arg)) if module else arg
        return arguments.from_noxfile(self._run.root, typed)

    def _place(self, path: str) -> Path:
        return Path(os.path.normpath(self._run.root / file_of(path)))

    def _leads_to_tests(self, place: Path) -> bool:
        """Return whether this file or folder is wanted, or contains something that is."""
        name = os.path.relpath(place, self._run.root)
        return place in self._on_the_way or (bool(self._paths) and self._scope.has_file(name))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if self._paths is not None:  # By now pytest has read the arguments that it collects from.
            collector.config.args = self._args

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return (self._paths is not None and not self._leads_to_tests(collection_path)) or None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        collectors = yield
        if file_path not in self._incidental or not parent.session.isinitpath(file_path):
            return collectors
        useful = list(filter(_may_find_tests, collectors))
        return useful or [_NoTests.from_parent(parent, name=file_path.name, path=file_path)]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        # Our reports and `advise` give ids that start at the noxfile, so --deselect takes both.
        given = {word.removeprefix("--deselect=") for word in self._run.args}
        prefixes = tuple(given.intersection(config.option.deselect or ()))

        def is_unwanted(item: pytest.Item) -> bool:
            name = self._ids.of(item)
            by_our_id = name != item.nodeid and name.startswith(prefixes)
            return by_our_id or not self._scope.has_test(name)

        if self._paths is not None or prefixes:
            _deselect(config, items, {item for item in items if is_unwanted(item)})
        return (yield)


def _deselect(config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]) -> bool:
    if gone := [item for item in items if item in unwanted]:
        config.hook.pytest_deselected(items=gone)
        items[:] = [item for item in items if item not in unwanted]
    return bool(gone)


# These are the items that plain pytest would run, before `deselect_others` removed some of them.
PLAIN_ORDER = pytest.StashKey[list[pytest.Item]]()


def deselect_others(
    config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]
) -> None:
    """Deselect the items that pytest selected, but that another shard, size or suite runs."""
    config.stash.setdefault(PLAIN_ORDER, list(items))
    if _deselect(config, items, unwanted):
        # -k no longer describes which tests ran. syrupy would trust it, and delete the snapshots of
        # the others as unused.
        config.option.keyword = ""
