"""A worker: a pytest session, limited to its devices, that runs the tests that nox sends it."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from nox_tiers.host.processes.link import Link
from nox_tiers.plugin import environ, handover, pytest_adapter, xdist_adapter
from nox_tiers.plugin.arguments import folder_of_part
from nox_tiers.plugin.collection import nothing_in
from nox_tiers.plugin.comparison import differences
from nox_tiers.plugin.narrowing import deselect_others
from nox_tiers.plugin.outputs import Outputs
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.plugin.task_loop import TaskLoop
from nox_tiers.plugin.traits import TraitReader
from nox_tiers.run import messages


def main(link: Link, pipes: Sequence[int]) -> int:
    """Run a worker in this process, as nox's first message describes it."""
    packet = link.receive()
    if packet is None:
        return 1
    assert isinstance(packet.message, messages.Work)
    worker = Worker(link, packet.message)
    if packet.message.alone:
        worker.run_pytest()
    else:
        worker.install()
        xdist_adapter.serve(packet.message.name, pipes)
    return worker.done(has_controller=not packet.message.alone)


class Worker(PytestProcess):
    """The plugin that turns a pytest session into a worker."""

    def __init__(self, link: Link, work: messages.Work) -> None:
        super().__init__(link, work.run, work.only_files, work.crashed)
        self._work, self._env = work, environ.snapshot()
        self.record_usage("worker")
        self._loop = TaskLoop(self)

    def install(self) -> None:
        super().install()
        handover.add(*self._loop.plugins)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        # pytest-cov would begin by erasing what earlier workers have saved.
        early_config.known_args_namespace.cov_append = True
        name = f"{self.run.name}-{self._work.name}"
        self.outputs = Outputs(self.run, name, "reports" if self._work.alone else "runs tests")
        early_config.pluginmanager.register(self.outputs)
        return (yield)

    def configure_options(self, config: pytest.Config) -> None:
        if config.option.basetemp and self._work.alone:
            config.option.basetemp = folder_of_part(config.option.basetemp, self.run)
        elif config.option.basetemp:
            # xdist's name, popen-gw0, is long, and a socket's path has only 108 bytes.
            number = self._work.name.removeprefix("gw")
            config.option.basetemp = str(Path(config.option.basetemp).with_name(number))
        if not self._work.alone:  # The controller's log has the header, which is slow to make.
            config.option.no_header = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        shown = pytest_adapter.shows_output(config)
        if shown and not self._work.alone and config.pluginmanager.has_plugin("terminalreporter"):
            pytest_adapter.silence_terminal(config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Hide from plugins a collector that fails or skips only in this worker.

        Fewer devices may be the cause, so it is not yet an error of the run.
        """
        report = yield
        if report.passed or (name := self.ids.of(collector)) in self._work.known_problems:
            return report
        self.collection.add_problem(name, report)
        return nothing_in(collector)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        result = yield
        if self._work.is_early:
            self._wait_for_the_rest(config, items)
        work = self._work
        if work.deselected or work.alone:
            selected = self.collection.by_identity(items)
            unwanted = set(work.deselected)
            # There is no controller to tell the plugins which tests will not run here, so also
            # deselect those that differ from the manifest.
            if work.alone:
                unwanted.update(differences(work, selected, self.collection))
            deselect_others(config, items, set(map(selected.get, unwanted)))
        return result

    def _wait_for_the_rest(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Say what this early worker has found, and get the orders that depend on the manifest."""
        traits_of, selected = TraitReader(self.collection.items), self.collection.by_identity(items)
        to_run = frozenset(name for name, item in selected.items() if traits_of(item).skip is None)
        failed = tuple(known for known in self.import_outcomes() if known.outcome != "skipped")
        self.send(messages.Found(to_run, frozenset(environ.set_since(self._env)), failed))
        if not (packet := self.link.receive()):
            pytest.exit("the run has ended")
        assert isinstance(packet.message, messages.Work)
        self._work = packet.message
        for name, report in list(self.collection.problems.items()):
            # This problem was hidden from the plugins in case only this worker had it. The
            # controller has it too, so report it now.
            if name in self._work.known_problems:
                config.hook.pytest_collectreport(report=report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.end_collection()
        finish = self._loop.run(session, self._work)
        return self.end_session(session, finish.failures, reports=self._work.alone)
