"""A part's pytest controller: it collects once, then hosts the plugins that see all reports."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from nox_tiers.plugin import xdist_adapter
from nox_tiers.plugin.describing import by_id, describe
from nox_tiers.plugin.footprint import is_unobtrusive
from nox_tiers.plugin.probing import probe
from nox_tiers.plugin.role import Role
from nox_tiers.plugin.tree import output_of, text_of
from nox_tiers.processes.link import Link, Packet
from nox_tiers.records.manifest import MOST_TESTS, Manifest, Verdict
from nox_tiers.records.messages import Attach, Collect, Collected, Collecting, Finish
from nox_tiers.records.outcomes import Outcome
from nox_tiers.records.paths import Scope, covers, file_of


def main(link: Link, _files: Sequence[int]) -> int:
    packet = link.receive()
    if packet is None:
        return 1
    assert isinstance(packet.message, Collect)
    xdist_adapter.remember_path()
    controller = Controller(link, packet.message)
    controller.run_pytest()
    return controller.done()


class Controller(Role):
    def __init__(self, link: Link, order: Collect) -> None:
        super().__init__(link, order.run)
        self._order = order
        self._narrowing = Scope(order.run.narrowing)
        self._named_tests = [path for path in order.run.paths if "::" in path]
        self._scope = Scope(order.run.paths if self._named_tests else ())
        self._seen: list[pytest.Item] = []
        self._env = os.environ.copy()

    def wants(self, file: str) -> bool:
        order = self._order
        return not order.list_files and order.only_file in (None, file) and self._selects(file)

    def _selects(self, file: str) -> bool:
        return self._narrowing.has_file(file) and file not in self._order.crashed_files

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        options = early_config.known_args_namespace  # pytest-cov picks its role from these
        options.dist = "load"
        if not self._order.workers:
            options.cov_source = []
        return (yield)

    def configure_options(self, config: pytest.Config) -> None:
        option = config.option
        if option.collectonly:
            raise pytest.UsageError("--collect-only would run no test; give it after nox's --")
        if self._order.workers and not config.pluginmanager.has_plugin("xdist"):
            raise pytest.UsageError(
                "nox-tiers needs pytest-xdist; remove -p no:xdist, or use --serial"
            )
        if option.basetemp:  # pytest empties it, and other parts are running
            Path(option.basetemp).mkdir(parents=True, exist_ok=True)
            option.basetemp = str(Path(option.basetemp, self.run.name))
        if self._order.workers:
            option.dist = "load"
        else:
            option.xmlpath = option.basetemp = None
            option.usepdb = option.trace = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._seen.append(item)
        if len(self._seen) > MOST_TESTS:
            raise pytest.UsageError(f"more than {MOST_TESTS:,} tests; split this suite")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.send(Collecting(None, self.log_size()))
        unobtrusive = is_unobtrusive(session.config, self.strays)
        self.strays.end_those_of_imports()
        self.send(Collected(replace(self._manifest(session), unobtrusive=unobtrusive)))
        failures = self._host_workers(session) if self._order.workers else 0
        # The exit status is then pytest's own word on all else, such as a coverage floor.
        session.testsfailed, session.testscollected = failures, max(1, session.testscollected)
        return True

    def _manifest(self, session: pytest.Session) -> Manifest:
        items = {
            key: item
            for key, item in by_id(session.items, self.ids).items()
            if self._scope.has_test(key) and self._narrowing.has_test(key)
        }
        imported = self.tree.import_env
        return Manifest(
            tests=describe(items, self.ids, self.run.shards),
            verdicts=tuple(self._verdicts()),
            files=tuple(filter(self._selects, self.tree.put_off)) if self._order.list_files else (),
            env={
                k: v for k, v in os.environ.items() if v not in (self._env.get(k), imported.get(k))
            },
            probed={} if self._order.probes is None else probe(items, self._order.probes),
            maxfail=self.maxfail,
            uncaptured=session.config.getoption("capture") in ("no", "tee-sys"),
        )

    def _verdicts(self) -> Iterator[Verdict]:
        narrowing = self.run.narrowing
        for name, report in self.tree.problems.items():
            if self._narrowing.has_file(file_of(name)) or any(covers(name, p) for p in narrowing):
                if report.skipped:
                    yield Verdict(name, "skipped", text_of(report))
                else:
                    outcome: Outcome = "crashed" if name in self.tree.exited else "error"
                    yield Verdict(name, outcome, text_of(report) + output_of(report))
        seen: dict[str, list[str]] = {}
        for item in self._seen if self._named_tests else ():
            seen.setdefault(self.ids.file_of(item), []).append(self.ids.of(item))
        for path in self._named_tests:
            file = file_of(path)
            broken = any(covers(name, path) for name in self.tree.problems)
            tests = (test for name, ids in seen.items() if covers(file, name) for test in ids)
            if self.wants(file) and not broken and not any(covers(path, test) for test in tests):
                yield Verdict(path, "error", f"{file} has no such test; correct the suite's paths")

    def _host_workers(self, session: pytest.Session) -> int:
        inbox: queue.SimpleQueue[Packet | xdist_adapter.NodeEvent] = queue.SimpleQueue()

        def listen() -> None:
            while packet := self.link.receive():
                inbox.put(packet)

        threading.Thread(target=listen, daemon=True).start()
        nodes = xdist_adapter.Nodes(session.config, self._order.workers, inbox.put)
        finish = None
        while finish is None or nodes:
            event = inbox.get()
            if not isinstance(event, Packet):
                nodes.handle(event)
            elif isinstance(event.message, Attach):
                nodes.attach(event.message.worker, event.files)
            elif isinstance(event.message, Finish):
                finish = event.message
        return finish.failures
