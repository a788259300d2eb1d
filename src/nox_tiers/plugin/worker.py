"""A worker: pinned to its devices, it runs the chunks that the nox process hands it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from nox_tiers.plugin import handover, xdist_adapter
from nox_tiers.plugin.describing import by_id, is_skipped, may_fail
from nox_tiers.plugin.entry import MODEL_SOURCE
from nox_tiers.plugin.footprint import excuses_itself, is_unobtrusive
from nox_tiers.plugin.marks import model_requests
from nox_tiers.plugin.mask_guard import MaskGuard
from nox_tiers.plugin.outcomes import Outcomes
from nox_tiers.plugin.role import Role
from nox_tiers.plugin.tree import text_of
from nox_tiers.processes.link import Link
from nox_tiers.records import messages as m
from nox_tiers.records.errors import UserError
from nox_tiers.records.model import LocalModel, ModelRequest
from nox_tiers.records.outcomes import FAILING
from nox_tiers.records.paths import covers

_MARK_IT = "Mark the test with the devices that it needs, as in @pytest.mark.devices(2)."


def main(link: Link, pipes: Sequence[int]) -> int:
    packet = link.receive()
    if packet is None:
        return 1
    assert isinstance(packet.message, m.Work)
    worker = Worker(link, packet.message)
    if packet.message.alone:
        worker.run_pytest()
    else:
        worker.install()
        xdist_adapter.serve(packet.message.name, pipes)
    return worker.done()


class _EndOfChunk(pytest.Item):
    """Named as the next test, it takes down module fixtures and leaves the session's up."""

    def runtest(self) -> NoReturn:
        raise NotImplementedError


class Worker(Role):
    def __init__(self, link: Link, work: m.Work) -> None:
        super().__init__(link, work.run)
        self._work = work
        self._mask = MaskGuard()
        self._outcomes = Outcomes(on_rerun=lambda: self.send(m.Started(self.log_size())))
        self._reporting = xdist_adapter.Reporting()
        self._collected: list[pytest.Item] = []
        self._items: dict[str, pytest.Item] = {}
        self._current = ""
        self._quiet_log = False  # pytest would write only dots to it
        self._tasks: deque[m.Task] = deque()
        self._chunk_ends = False
        self._finish: m.Finish | None = None
        self._models: dict[ModelRequest, LocalModel] = {}
        self._asked: dict[ModelRequest, None] = {}
        self._asking = threading.Lock()

    def install(self) -> None:
        super().install()
        handover.waiting += [self._outcomes, self.strays, self._mask, self._reporting]

    def wants(self, file: str) -> bool:
        work = self._work
        return file in work.files and not (work.spare and excuses_itself(work.run.root / file))

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        # pytest-cov would begin by erasing what earlier workers have saved.
        early_config.known_args_namespace.cov_append = True
        return (yield)

    def configure_options(self, config: pytest.Config) -> None:
        config.stash[MODEL_SOURCE] = self._get_model
        if not self._work.alone:  # the controller's log has it, and it is slow to make
            config.option.no_header = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        shown = config.getoption("capture") in ("no", "tee-sys")
        self._quiet_log = not shown and not self._work.alone and config.option.verbose < 1
        if shown and not self._work.alone and config.pluginmanager.has_plugin("terminalreporter"):
            config.get_terminal_writer()._file = Path(os.devnull).open("w")  # noqa: SIM115

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self.share_captures()
        result = yield
        if self._mask.problem:
            pytest.fail(self._mask.problem, pytrace=False)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._index(session.items)
        self.strays.own_the_rest()
        self.send(m.Ready(is_unobtrusive(session.config, self.strays)))
        end = _EndOfChunk.from_parent(session, name="end of chunk")
        while self._wait_for_tasks():
            if self._tasks:
                self._run_next(session, end)
            if self._chunk_ends and not self._tasks and not self._finish:
                self._chunk_ends = False
                self._asked.clear()
                self.send(m.ChunkDone(self.strays.find()))
        self.send(m.TornDown(_tear_down(session, None)))
        assert self._finish
        session.testsfailed = self._finish.failures
        session.testscollected = max(1, session.testscollected)
        return True

    def _wait_for_tasks(self) -> bool:
        """A test starts only once the next is known, since that decides which fixtures stay."""
        while self._take_order(wait=False):
            pass
        while not self._finish and len(self._tasks) < 2 and not self._chunk_ends:
            self._take_order(wait=True)
        return not self._finish

    def _take_order(self, *, wait: bool) -> object:
        packet = self.link.receive(wait=wait)
        order = m.Finish(0) if self.link.closed else packet and packet.message
        if isinstance(order, m.RunTasks):
            self._tasks += order.tasks
            self._chunk_ends = order.last
        elif isinstance(order, m.Finish):
            self._finish = order
        return packet and order

    def _index(self, kept: Sequence[pytest.Item]) -> None:
        """The manifest has chosen; what a hook deselects in this process does not count."""
        self._items |= by_id(dict.fromkeys([*self._collected, *kept]), self.ids)
        self._collected = []

    def _item(self, session: pytest.Session, task: m.Task) -> pytest.Item | None:
        if task.file in self.tree.put_off:
            items = self.tree.collect(session, task.file)
            config = session.config
            config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
            session.items += items
            session.testscollected += len(items)
            self._index(items)
        return self._items.get(task.id)

    def _run_next(self, session: pytest.Session, end: pytest.Item) -> None:
        task = self._tasks.popleft()
        item = self._item(session, task)
        following = self._item(session, self._tasks[0]) if self._tasks else None
        if problem := self._mask.changed_by_imports(self.tree.import_env, first=not self._current):
            self.send(m.Refused(problem))
            self._await_word()
            return
        self._current = task.id
        self.send(m.Started(self.log_size()))
        if item is None or (task.must_not_skip and is_skipped(item)):
            # The test before kept its fixtures up for this one.
            problem = f"{self._why_not(task, item)}\n{_tear_down(session, following or end)}"
            finished = m.Finished(task.id, "error", problem.strip(), missing=item is None)
        else:
            finished = self._run(task, item, following or end)
        finished = finished._replace(halt=str(session.shouldstop or session.shouldfail or ""))
        self.send(finished)
        if finished.outcome in FAILING or finished.trouble or finished.halt:
            self._await_word()

    def _run(self, task: m.Task, item: pytest.Item, following: pytest.Item) -> m.Finished:
        if task.reruns_left is not None and hasattr(item.config.option, "reruns"):
            mark = item.get_closest_marker("flaky")
            settings = {**(mark.kwargs if mark else {}), "reruns": task.reruns_left}
            item.add_marker(pytest.mark.flaky(**settings), append=False)
        if task.models:
            self._models |= dict(zip(model_requests(item), task.models, strict=False))
        os.environ.update(task.env)
        self._reporting.announce(item)
        if self._quiet_log:
            os.write(self._log, f"\n{task.id} ".encode(errors="replace"))
        marked_before = self._work.spare and (is_skipped(item) or may_fail(item))
        self._outcomes.begin()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        finished = self._outcomes.finish(task.id)._replace(asked_for=tuple(self._asked))
        if marked_before and finished.outcome in ("skipped", "xfailed"):
            finished = finished._replace(by_mark=True)
        for marked in model_requests(item) if task.models else ():
            self._asked.pop(marked, None)  # this test's own, and not its file's
        return finished

    def _await_word(self) -> None:
        while not self._finish and not isinstance(self._take_order(wait=True), m.Proceed):
            pass

    def _why_not(self, task: m.Task, item: pytest.Item | None) -> str:
        if item:
            return f"its skip condition is true only with the devices that it was given. {_MARK_IT}"
        for name, report in self.tree.problems.items():
            if covers(name, task.id):
                did = "skipped itself" if report.skipped else "failed"
                return f"{name} {did} only in its worker: {text_of(report)}\n{_MARK_IT}"
        return (
            f"its worker, which sees only its own devices, collected no such test. {_MARK_IT} "
            "Or else keep its id free of values that differ between processes."
        )

    def _get_model(self, request: ModelRequest) -> LocalModel:
        with self._asking, self._outcomes.paused():
            self._asked[request] = None
            if request not in self._models:
                self.send(m.ModelWanted(request))
                while not isinstance(reply := self._take_order(wait=True), m.ModelReply):
                    if self.link.closed:
                        raise UserError("the run has ended")
                if reply.model is None:
                    raise UserError(reply.problem)
                self._models[request] = reply.model
            return self._models[request]

    @pytest.hookimpl(wrapper=True)
    def pytest_keyboard_interrupt(
        self, excinfo: pytest.ExceptionInfo[BaseException]
    ) -> Generator[None]:
        # No report will be made of what the test printed.
        sections = getattr(self._items.get(self._current), "_report_sections", ())
        printed = "".join(text for _, _, text in sections)
        os.write(self._log, f"\n{printed}{excinfo.exconly()}\n".encode(errors="replace"))
        return (yield)


def _tear_down(session: pytest.Session, keep_for: pytest.Item | None) -> str:
    """Take down the fixtures that `keep_for` does not need. Returns any error."""
    try:
        session._setupstate.teardown_exact(keep_for)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            raise
        return str(pytest.ExceptionInfo.from_current().getrepr(style="short", tbfilter=True))
    return ""
