"""A plugin that collects a narrowed run as pytest would, but for two things.

pytest never ignores a path that is named, and to narrow a run must not add to it. And pytest gives
up when it cannot find a named id, which a worker with fewer devices may well lack. So hooks see the
narrowed arguments, while pytest walks the whole part and ignores the files that are not wanted.
Other tests in the wanted files are deselected before any hook sees them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Generator
from pathlib import Path

import pytest
from _pytest.config import ConftestImportFailure

from nox_tiers.plugin import arguments
from nox_tiers.plugin.ids import Ids
from nox_tiers.records.messages import PytestRun
from nox_tiers.records.paths import Scope, common_to, covers, file_of


class Narrowing:
    def __init__(self, run: PytestRun, ids: Ids) -> None:
        self._run, self._ids = run, ids
        self._paths: list[str] | None = None  # None: pytest's arguments say it all
        self._scope = Scope(())
        self._on_the_way: set[Path] = set()
        self._args: list[str] = []

    def selects(self, collector_id: str) -> bool:
        """Whether pytest would have come to this folder, file or class."""
        inside = (covers(collector_id, path) for path in self._paths or ())
        return self._scope.has_test(collector_id) or any(inside)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        """A named path's conftest may be one that this part ignores, since it cannot import it."""
        try:
            return (yield)
        except (ConftestImportFailure, pytest.skip.Exception) as error:
            conftest = getattr(error, "path", None)  # a skip does not say
            whole_part = [self._place(path) for path in self._run.paths] or [Path.cwd()]
            needed = conftest and any(each.is_relative_to(conftest.parent) for each in whole_part)
            if needed or not self._run.narrowing:
                raise
            # If the part does need it, the walk will come to it, and report it.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        run, config = self._run, session.config
        if run.narrowing or any("::" in path for path in run.paths):
            paths = whole_part = self._paths_of_part(config)
            if run.narrowing:
                paths = common_to(whole_part, arguments.narrowing_of(run))
            self._paths = paths
            # pytest cannot tell equal ids apart either, so `id#2` selects them all.
            self._scope = Scope([*paths, *(re.sub(r"#\d+$", "", path) for path in paths)])
            places = set(map(self._place, paths))
            self._on_the_way = {parent for place in places for parent in place.parents}
            self._args = config.option.file_or_dir = arguments.as_typed(run.root, paths)
            starts = [
                file_of(path) for path in whole_part if self._leads_to_tests(self._place(path))
            ]
            config.args = arguments.as_typed(run.root, starts)
        return (yield)

    def _place(self, path: str) -> Path:
        return Path(os.path.normpath(self._run.root / file_of(path)))

    def _paths_of_part(self, config: pytest.Config) -> list[str]:
        """What pytest would collect if the run were not narrowed."""
        run = self._run
        ours = set(arguments.as_typed(run.root, arguments.paths_of(run))).difference(run.args)
        typed = [each for each in config.option.file_or_dir if each not in ours]
        if not typed and not run.paths and config.rootpath == Path.cwd():
            typed = [each for each in config.getini("testpaths") if not config.option.pyargs]
        others = arguments.expanded(run.root, (arguments.from_noxfile(run.root, t) for t in typed))
        found = [path for path in others if self._place(path).exists()]
        declared = arguments.expanded(run.root, run.paths)
        return [*declared, *found] or [arguments.from_noxfile(run.root, ".")]

    def _leads_to_tests(self, place: Path) -> bool:
        name = os.path.relpath(place, self._run.root)
        return place in self._on_the_way or (bool(self._paths) and self._scope.has_file(name))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if self._paths is not None:  # by now pytest has read those that it is to walk
            collector.config.args = self._args

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return (self._paths is not None and not self._leads_to_tests(collection_path)) or None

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
            _deselect(config, items, set(filter(is_unwanted, items)))
        return (yield)


def _deselect(config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]) -> bool:
    if gone := [item for item in items if item in unwanted]:
        config.hook.pytest_deselected(items=gone)
        items[:] = [item for item in items if item not in unwanted]
    return bool(gone)


def leave_out(config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]) -> None:
    """Deselect what pytest selected, and another shard, size or suite runs."""
    if _deselect(config, items, unwanted):
        # -k has done its work, and no longer says what ran. syrupy would trust it, and delete.
        config.option.keyword = ""
