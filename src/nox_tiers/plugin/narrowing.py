"""A plugin that keeps a narrowed run within its part, and its ids from stopping pytest.

pytest gives up when an id among its arguments is not found, and a worker with fewer devices may
well lack one. So pytest collects the files, and the other tests in them are deselected before any
hook sees them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Generator
from pathlib import Path

import pytest

from nox_tiers.plugin import arguments
from nox_tiers.plugin.collection import nothing_in
from nox_tiers.plugin.ids import Ids
from nox_tiers.records.messages import PytestRun
from nox_tiers.records.paths import Scope, common_to, covers, file_of


class Narrowing:
    def __init__(self, run: PytestRun, ids: Ids) -> None:
        self._run, self._ids = run, ids
        self._paths: list[str] | None = None  # None: pytest's arguments say it all
        self._scope = Scope(())
        self._named_by_part: set[Path] = set()
        self._args: list[str] = []

    def selects(self, collector_id: str) -> bool:
        """Whether pytest would have come to this folder, file or class."""
        inside = (covers(collector_id, path) for path in self._paths or ())
        return self._scope.has_test(collector_id) or any(inside)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        run, config = self._run, session.config
        self._args = config.args
        if run.narrowing or any("::" in path for path in run.paths):
            paths = whole_part = self._paths_of_part(config)
            if run.narrowing:
                paths = common_to(whole_part, arguments.narrowing_of(run))
            self._paths = paths
            self._named_by_part = {
                Path(os.path.normpath(run.root / file_of(path))) for path in whole_part
            }
            # pytest cannot tell equal ids apart either, so `id#2` selects them all.
            self._scope = Scope([*paths, *(re.sub(r"#\d+$", "", path) for path in paths)])
            self._args = config.option.file_or_dir = arguments.as_typed(run.root, paths)
            config.args = arguments.as_typed(run.root, list(map(file_of, paths)))
        return (yield)

    def _paths_of_part(self, config: pytest.Config) -> list[str]:
        """What pytest would collect if the run were not narrowed."""
        run = self._run
        ours = set(arguments.as_typed(run.root, arguments.paths_of(run))).difference(run.args)
        typed = [each for each in config.option.file_or_dir if each not in ours]
        if not typed and not run.paths and config.rootpath == Path.cwd():
            typed = [each for each in config.getini("testpaths") if not config.option.pyargs]
        others = arguments.expanded(run.root, (arguments.from_noxfile(run.root, t) for t in typed))
        found = [path for path in others if (run.root / file_of(path)).exists()]
        declared = arguments.expanded(run.root, run.paths)
        return [*declared, *found] or [arguments.from_noxfile(run.root, ".")]

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if self._run.narrowing and isinstance(collector, pytest.File) and self._ignored(collector):
            return nothing_in(collector)
        return None

    def _ignored(self, file: pytest.File) -> bool:
        """pytest never ignores a path that is named, but to narrow a run must not add to it."""
        session = file.session
        for path in (file.path, *file.path.parents):
            if path in self._named_by_part:
                break
            if session.isinitpath(path, with_parents=True):
                hook = session.gethookproxy(path.parent).pytest_ignore_collect
                if hook(collection_path=path, config=file.config):
                    return True
        return False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        config.args = self._args
        # Our reports and `advise` give ids that start at the noxfile, so --deselect takes both.
        given = {word.removeprefix("--deselect=") for word in self._run.args}
        prefixes = tuple(given.intersection(config.option.deselect or ()))
        if self._paths is not None or prefixes:
            ours = ((item, self._ids.of(item)) for item in items)
            deselect(
                config,
                items,
                {
                    item
                    for item, name in ours
                    if not self._scope.has_test(name)
                    or (name != item.nodeid and name.startswith(prefixes))
                },
            )
        return (yield)


def deselect(config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]) -> bool:
    if gone := [item for item in items if item in unwanted]:
        config.hook.pytest_deselected(items=gone)
        items[:] = [item for item in items if item not in unwanted]
    return bool(gone)


def leave_out(config: pytest.Config, items: list[pytest.Item], unwanted: Container[object]) -> None:
    """Deselect what pytest selected, and another shard, size or suite runs."""
    if deselect(config, items, unwanted):
        # -k has done its work, and no longer says what ran. syrupy would trust it, and delete.
        config.option.keyword = ""
