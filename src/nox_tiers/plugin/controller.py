"""The controller: the pytest process that collects a part, and then receives all its reports.

It stays alive so that plugins which write one report for the whole part, as pytest-html does, hear
of every test, just as they would under xdist. It runs no test, unless one worker will do for the
whole part. It may then become that worker, as role_change.py explains.
"""

from __future__ import annotations

import os
import queue
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import pytest

from nox_tiers.host.processes.link import Link, Packet
from nox_tiers.plan.manifest import MOST_TESTS, Filter, KnownOutcome, Manifest, Test
from nox_tiers.plugin import (
    arguments,
    environ,
    handover,
    pytest_adapter,
    role_change,
    xdist_adapter,
)
from nox_tiers.plugin.describing import describe
from nox_tiers.plugin.narrowing import deselect_others
from nox_tiers.plugin.outputs import Outputs, wants_benchmarks
from nox_tiers.plugin.part_files import files_named_like_tests
from nox_tiers.plugin.probing import probe
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.plugin.session_verdict import who_may_fail_session
from nox_tiers.plugin.task_loop import TaskLoop
from nox_tiers.plugin.traits import TraitReader
from nox_tiers.project.fingerprint import imported_files, modules_beside
from nox_tiers.project.paths import covers, file_of
from nox_tiers.run.messages import (
    Attach,
    Collect,
    Collected,
    Configured,
    Finish,
    Halted,
    Seen,
    Work,
)

_OF_THE_JOB = ("NOX_TIERS_TIER", "NOX_TIERS_HARDWARE")


def report_outcome(
    session: pytest.Session, root: Path, verdict: KnownOutcome, item: pytest.Item | None
) -> bool:
    """Tell the plugins of an outcome that no worker's pytest reported, such as a crash.

    Return whether pytest has counted a failure for it. An isolated test has no `item`.
    """
    file = os.path.relpath(root / file_of(verdict.id), session.config.rootpath)
    nodeid = item.nodeid if item else file + verdict.id.removeprefix(file_of(verdict.id))
    location = item.location if item else (file, None, nodeid.rpartition("::")[2])
    hook = item.ihook if item else session.ihook
    skipped = verdict.outcome in ("skipped", "unavailable")
    when: Literal["setup", "call"] = "setup" if skipped or verdict.outcome == "error" else "call"
    text = verdict.message.encode(errors="backslashreplace").decode()
    if skipped:
        report = pytest.TestReport(nodeid, location, {}, "skipped", (file, 0, text), when)
    else:
        report = pytest.TestReport(nodeid, location, {}, "failed", text, when)
    hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    hook.pytest_runtest_logreport(report=report)
    # Some plugins write a test down only at its teardown.
    hook.pytest_runtest_logreport(
        report=pytest.TestReport(nodeid, location, {}, "passed", None, "teardown")
    )
    hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
    return not skipped


def _deselect(
    session: pytest.Session, items: dict[str, pytest.Item], identities: Iterable[str]
) -> None:
    deselect_others(session.config, session.items, set(map(items.get, identities)))
    session.testscollected = len(session.items)


def main(link: Link, _files: Sequence[int]) -> int:
    """Run a controller in this process, as nox's first message describes it."""
    packet = link.receive()
    if packet is None:
        return 1
    assert isinstance(packet.message, Collect)
    xdist_adapter.remember_path()
    controller = Controller(link, packet.message)
    controller.run_pytest()
    return controller.done()


class Controller(PytestProcess):
    """The plugin that turns a pytest session into a controller."""

    def __init__(self, link: Link, order: Collect) -> None:
        super().__init__(link, order.run, order.only_files, order.crashed)
        self._order, self._began = order, perf_counter()
        # A process that only collects an isolated file uses nothing that the file's worker does
        # not, so its log gets another name and is never read.
        self.record_usage("collector" if order.only_files else "controller")
        self._hosts = self._benchmarks = False
        self._env = environ.snapshot()
        self._warnings: set[object] = set()
        self._loop, self._role = TaskLoop(self), role_change.RoleWatch()
        # nox's messages and the workers' events both come here, once there is a worker.
        self._inbox: queue.SimpleQueue[Packet | xdist_adapter.NodeEvent] = queue.SimpleQueue()
        self._nodes: xdist_adapter.Nodes | None = None

    def install(self) -> None:
        super().install()
        handover.add(*self._loop.plugins)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        options = early_config.known_args_namespace  # pytest-cov picks its role from these.
        self._benchmarks = self._order.may_benchmark and wants_benchmarks(options)
        self._hosts = bool(self._order.workers) and not self._benchmarks
        options.dist = "load"
        if not self._hosts:
            options.cov_source = []
        self.outputs = Outputs(
            self.run, self.run.name, "reports" if self._hosts else "only collects"
        )
        early_config.pluginmanager.register(self.outputs)
        return (yield)

    def configure_options(self, config: pytest.Config) -> None:
        option = config.option
        if option.collectonly:
            raise pytest.UsageError("--collect-only would run no test; give it after nox's --")
        if self._hosts and not config.pluginmanager.has_plugin("xdist"):
            raise pytest.UsageError(
                "nox-tiers needs pytest-xdist; remove -p no:xdist, or use --serial"
            )
        if option.basetemp:
            option.basetemp = arguments.folder_of_part(option.basetemp, self.run)
        if self._hosts:
            option.dist = "load"
            pytest_adapter.shorten_default_basetemp()
            self._until_collected.enter_context(self._role.watching(config))
        else:
            option.basetemp = None
            option.usepdb = option.trace = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        # Plugins conclude from this option that workers run the tests, and so they upload and
        # delete nothing here. If it were set any earlier, xdist would start workers of its own.
        session.config.option.numprocesses = max(1, self._order.workers)
        result = yield
        # xdist also starts its workers at this point.
        if self._hosts and self._order.waits_for_workers:
            self._take_early_workers(session.config)
        return result

    def _take_early_workers(self, config: pytest.Config) -> None:
        self.send(Configured(environ.set_since(self._env), pytest_adapter.shows_output(config)))
        while (packet := self.link.receive()) and isinstance(packet.message, Attach):
            self._nodes_of(config).attach(packet.message.worker, packet.files)

    def _nodes_of(self, config: pytest.Config) -> xdist_adapter.Nodes:
        if self._nodes is None:
            self._nodes = xdist_adapter.Nodes(config, self._order.workers, self._inbox.put)
        return self._nodes

    def pytest_itemcollected(self) -> None:
        if len(self.collection.items) > MOST_TESTS:
            raise pytest.UsageError(f"this suite has more than {MOST_TESTS:,} tests; split it")

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if when != "runtest":
            self._warnings.add((str(warning_message.message), when, nodeid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = self.collection.by_identity(session.items)
        # This evaluates skip conditions, so what it reads must still be watched.
        tests = describe(items, self.ids, self.run, TraitReader(self.collection.items))
        self.end_collection()
        manifest = self._manifest(session, items, tests)
        seen = self._seen(session.config)
        self.leaks.end_those_of_imports()
        has_new_hooks = self._nodes is not None and self._nodes.has_new_hooks()
        self.send(Collected(manifest, self._hosts, seen, has_new_hooks))
        if not self._hosts:
            return True
        order = None if self._nodes is not None else self.link.receive()
        if self.link.closed:  # nox is gone.
            return True
        if order and isinstance(order.message, Work):
            finish = self._become_worker(session, order.message, items)
        else:
            # Under `isolate`, each worker collects one file. Show the plugins all of the part's
            # files, so that they do not mistake one file's tests for the whole suite.
            if manifest.files:
                files = arguments.as_typed(self.run.root, manifest.files)
                session.config.option.file_or_dir = files
            finish = self._host_workers(session, order)
            _deselect(session, items, finish.deselected)
        by_id = dict(self.ids.numbered(items.values())) if finish.unreported else {}
        for verdict in finish.unreported:
            if verdict.id not in self.collection.problems:
                failed = report_outcome(session, self.run.root, verdict, by_id.get(verdict.id))
                self.add_known_failures(failed)
        return self.end_session(session, finish.failures, reports=True)

    def _seen(self, config: pytest.Config) -> Seen | None:
        """Return what collection has seen, or None if this process cannot become a worker."""
        if not self._hosts or self._order.only_files is not None:
            return None
        # As a worker, this process would have the `worker_id` "master". That id would not be unique
        # if other parts run too, and a project that gives `-n` expects real xdist workers.
        if self.run.several or self.asks_for_xdist:
            return None
        if self._role.was_asked or self._loop.mask.changed_by_imports():
            return None
        return role_change.seen_by(self, config)

    def _become_worker(
        self, session: pytest.Session, work: Work, items: dict[str, pytest.Item]
    ) -> Finish:
        """Run the tests here, as plain pytest would, with the variables of their lease."""
        session.config.option.dist, session.config.option.numprocesses = "no", None
        set_by_project = environ.set_since(self._env)
        os.environ.update(work.env)
        os.environ.update(set_by_project)
        self._loop.mask.expect(work.env)
        config = session.config
        if pytest_adapter.shows_output(config) and not role_change.session_hooks(config):
            pytest_adapter.silence_terminal(config)  # nox shows the log, and lists the failures.
        _deselect(session, items, work.deselected)
        return self._loop.run(session, work)

    def _manifest(
        self, session: pytest.Session, items: dict[str, pytest.Item], tests: tuple[Test, ...]
    ) -> Manifest:
        order, imported = self._order, self.collection.import_env
        only_lists_files = order.only_files == frozenset()
        files = [file for file in self.collection.passed_over if file not in order.crashed]
        benchmarks = ("benchmark" in getattr(item, "fixturenames", ()) for item in items.values())
        return Manifest(
            tests=tests,
            known_outcomes=tuple(self._known_outcomes()),
            deselected=self._deselected(items),
            outside={} if self.run.in_checkout else modules_beside(self.run.root),
            modules=imported_files(self.run.root),
            reads=self.variables_read.among(_OF_THE_JOB),
            files=tuple(files) if only_lists_files else (),
            env={
                name: value
                for name, value in environ.set_since(self._env).items()
                if value != imported.get(name)
            },
            probed={}
            if order.probes is None
            else probe(dict(self.ids.numbered(items.values())), order.probes),
            import_seconds=self.collection.import_seconds,
            start_seconds=perf_counter() - self._began,
            maxfail=self.maxfail,
            verbosity=session.config.getoption("verbose", 0),
            uncaptured=pytest_adapter.shows_output(session.config),
            objection=self.objection(session),
            may_fail_session=who_may_fail_session(session.config) if order.is_resumed else "",
            emptied_from_outside=not items and self._is_emptied_from_outside(),
            test_files=() if items else files_named_like_tests(session.config, self.run),
            one_process=self._benchmarks
            and (only_lists_files or session.config.option.benchmark_only or any(benchmarks)),
        )

    def _is_emptied_from_outside(self) -> bool:
        """Return whether the tier or the command line deselected a test that the suite selects."""
        run, items = self.run, dict(self.ids.numbered(self.collection.items))
        filters = [Filter("-m", expression) for expression in run.marks]
        filters += [Filter("-k", expression) for expression in run.keywords]
        outer = set(filters).difference(run.own_filters)
        return any(
            test.fails.isdisjoint(run.own_filters) and (run.has_outer_args or test.fails & outer)
            for test in probe(items, filters).values()
        )

    def _deselected(self, selected: dict[str, pytest.Item]) -> tuple[str, ...]:
        kept = set(selected.values())
        return tuple(self.ids.of(item) for item in self.collection.items if item not in kept)

    def _known_outcomes(self) -> Iterator[KnownOutcome]:
        """Yield the outcomes that collection settles, as for a file that cannot be imported."""
        collection = self.collection
        yield from self.import_outcomes()
        named_tests = [path for path in self.run.paths if "::" in path]
        if not named_tests:
            return
        seen: dict[str, list[str]] = {}
        for item in collection.items:
            seen.setdefault(self.ids.file_of(item), []).append(self.ids.of(item))
        for path in named_tests:
            file = file_of(path)
            imported = self.narrowing.selects(file) and file not in collection.passed_over
            broken = any(covers(name, path) for name in collection.problems)
            tests = (test for name, ids in seen.items() if covers(file, name) for test in ids)
            if imported and not broken and not any(covers(path, test) for test in tests):
                yield KnownOutcome(
                    path, "error", f"{file} has no such test; correct the suite's paths"
                )

    def _host_workers(self, session: pytest.Session, first: Packet | None) -> Finish:
        """Pass the workers' reports to the plugins until nox says to finish and all have left."""
        inbox = self._inbox
        if first:
            inbox.put(first)
        for plugin in self._loop.plugins:
            session.config.pluginmanager.unregister(plugin)

        def listen() -> None:
            while packet := self.link.receive():
                inbox.put(packet)

        nodes = self._nodes_of(session.config)
        threading.Thread(target=listen, daemon=True).start()
        finish, halted = None, False
        while finish is None or nodes:
            event = inbox.get()
            if not isinstance(event, Packet):
                if self._is_news(*event):
                    nodes.handle(event)
            elif isinstance(event.message, Attach):
                nodes.attach(event.message.worker, event.files)
            elif isinstance(event.message, Finish):
                finish = event.message
            if not halted and (halted := bool(session.shouldfail or session.shouldstop)):
                self.send(Halted(self.objection(session)))
        # Plugins conclude that data is missing if fewer workers finished than `numprocesses` says.
        # So make it the number that finished, plus one if a worker died or some tests did not run.
        missing = nodes.lost or not finish.complete
        session.config.option.numprocesses = max(1, nodes.finished + missing)
        return finish

    def _is_news(self, name: str, fields: dict[str, Any]) -> bool:
        """Return whether to pass a worker's event on to the plugins. Count any failure.

        Each worker repeats the warnings that the controller gave as it collected. Those are
        dropped.
        """
        if name == "testreport":
            self.add_known_failures(fields["rep"].failed and not hasattr(fields["rep"], "wasxfail"))
        elif name == "warning_recorded" and fields["when"] != "runtest":
            warning = str(fields["warning_message"].message), fields["when"], fields["nodeid"]
            return warning not in self._warnings
        return True
