"""Runs the tests that nox sends, in place of pytest's own loop.

run/pytest_worker.py is the other side, which sends the tests.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator
from typing import NoReturn

import pytest

from nox_tiers.errors import UserError
from nox_tiers.models.specs import LocalModel, ModelRequest
from nox_tiers.plugin import pytest_adapter, xdist_adapter
from nox_tiers.plugin.comparison import ManifestComparison
from nox_tiers.plugin.draws import DRAWS
from nox_tiers.plugin.entry import MODEL_SOURCE
from nox_tiers.plugin.failures import Failures
from nox_tiers.plugin.marks import model_requests
from nox_tiers.plugin.mask_guard import MaskGuard
from nox_tiers.plugin.outcomes import Outcomes
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.plugin.torch_state import settle_torch_memory
from nox_tiers.results.outcomes import FAILING
from nox_tiers.run import messages


class _Placeholder(pytest.Item):
    """A dummy `nextitem`, for when the next test is unknown or cannot run here.

    pytest keeps the fixtures of the dummy's parents, such as the session, and tears down the rest.
    """

    def runtest(self) -> NoReturn:
        raise NotImplementedError


class TaskLoop:
    """The plugin with which a worker runs its tests, as does a controller that becomes one."""

    # `run` sets these.
    _work: messages.Work
    _comparison: ManifestComparison

    def __init__(self, process: PytestProcess) -> None:
        self._process = process
        self.mask = MaskGuard()
        self._outcomes = Outcomes(
            on_rerun=lambda: process.send(messages.Started(process.log_size()))
        )
        self._reporting = xdist_adapter.Reporting()
        failures = Failures(process.log)
        # All of these must be registered before pytest starts.
        self.plugins = self, process.leaks, self.mask, self._reporting, self._outcomes, failures
        self._current: pytest.Item | None = None
        # If this is true, pytest writes only dots, so we log each test's id.
        self._quiet_log = False
        self._tasks: deque[messages.Task] = deque()
        # This test will probably come after `_tasks`, but nox may still give it to another worker.
        self._likely_next: messages.Task | None = None
        self._chunk_ends = self._kept_fixtures = False
        self._finish: messages.Finish | None = None
        self._models: dict[ModelRequest, LocalModel] = {}
        self._asked: dict[ModelRequest, None] = {}
        self._asking = threading.Lock()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self._process.share_captures()
        result = yield
        if self.mask.problem:
            pytest.fail(self.mask.problem, pytrace=False)
        return result

    def run(self, session: pytest.Session, work: messages.Work) -> messages.Finish:
        """Run tests until nox says to finish, and return that message."""
        process, collection, config = self._process, self._process.collection, session.config
        items = collection.by_identity(session.items)
        # This worker sees the same devices as the controller, whose selection therefore decides.
        # Run any test that nox sends, even one that a hook has deselected here.
        if not work.expected:
            items = collection.by_identity(collection.items) | items
        self._work, self._comparison = work, ManifestComparison(work, items, collection)
        is_captured = not pytest_adapter.shows_output(config)
        self._quiet_log = is_captured and not work.alone and config.option.verbose < 1
        config.stash[MODEL_SOURCE] = self._get_model
        process.leaks.accept_running()
        DRAWS.let_go(work.seed)
        process.send(messages.Ready())
        problem = self.mask.changed_by_imports()
        while self._wait_for_tasks():
            if problem:
                process.send(messages.Refused(problem))
                self._await_answer()
            elif self._tasks:
                self._run_next(session)
            if self._chunk_ends and not self._tasks and not self._finish:
                self._chunk_ends = False
                self._asked.clear()
                if self._kept_fixtures:  # They were kept for a test that another worker has taken.
                    self._tear_down(session, _Placeholder.from_parent(session, name="no test"))
                process.send(messages.ChunkDone(process.leaks.find()))
        process.send(messages.TornDown(pytest_adapter.tear_down(session, None)))
        config.pluginmanager.unregister(self._outcomes)  # No later report is of a test run here.
        assert self._finish
        return self._finish

    def _wait_for_tasks(self) -> bool:
        """Wait until there is something to do. Return False once the session is to end."""
        while self._take_order(wait=False):
            pass
        while not self._finish and not self._tasks and not self._chunk_ends:
            self._take_order(wait=True)
        return not self._finish

    def _take_order(self, *, wait: bool) -> object:
        """Handle the next message from nox, and return it. Return None if there is none."""
        packet = self._process.link.receive(wait=wait)
        order = messages.Finish(0) if self._process.link.closed else packet and packet.message
        if isinstance(order, messages.RunTasks):
            self._tasks += order.tasks
            self._likely_next, self._chunk_ends = order.following, order.last
        elif isinstance(order, messages.Finish):
            self._finish = order
        return packet and order

    def _run_next(self, session: pytest.Session) -> None:
        task = self._tasks.popleft()
        item = self._comparison.item_to_run(task)
        self._current = item or self._current
        following = self._following(session, task)
        self._process.send(messages.Started(self._process.log_size()))
        if item:
            finished = self._run(task, item, following)
        else:
            finished = self._comparison.without_running(task)
            # The previous test kept its fixtures up for this one.
            self._tear_down(session, following)
        finished = finished._replace(halt=str(session.shouldstop or session.shouldfail or ""))
        self._process.send(finished)
        if finished.awaits_answer:
            self._await_answer()

    def _tear_down(self, session: pytest.Session, following: pytest.Item) -> None:
        if error := pytest_adapter.tear_down(session, following):
            self._process.send(messages.TornDown(error, last=False))

    def _following(self, session: pytest.Session, task: messages.Task) -> pytest.Item:
        """Return the item to pass as `nextitem`, whose fixtures pytest will keep set up."""
        after = self._tasks[0] if self._tasks else self._likely_next
        self._kept_fixtures = after is not None
        if after and (item := self._comparison.item_to_run(after)):
            return item
        same_file = after and after.file == task.file
        parent = self._current.parent if self._current and same_file else None
        return _Placeholder.from_parent(parent or session, name="no test")

    def _run(
        self, task: messages.Task, item: pytest.Item, following: pytest.Item
    ) -> messages.Finished:
        if task.reruns_left is not None and hasattr(item.config.option, "reruns"):
            mark = item.get_closest_marker("flaky")
            settings = {**(mark.kwargs if mark else {}), "reruns": task.reruns_left}
            item.add_marker(pytest.mark.flaky(**settings), append=False)
        if task.models:
            self._models |= dict(zip(model_requests(item), task.models, strict=False))
        os.environ.update(task.env)
        self._reporting.announce(item)
        if self._quiet_log:
            os.write(self._process.log, f"\n{task.identity} ".encode(errors="replace"))
        may_be_dropped = task.is_reported or self._comparison.needs_confirming(task)
        self._reporting.buffer(may_be_dropped=may_be_dropped)
        counted = item.session.testsfailed
        self._outcomes.begin()
        if self._process.usage:
            self._process.usage.expect(task.identity)
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except BaseException:  # The session is ending, and xdist has more to send.
            self._reporting.release(counts=True)
            raise
        finished = self._comparison.judge(
            task,
            self._outcomes.finish()._replace(asked_for=tuple(self._asked)),
            skipped_in_part=self._outcomes.skipped_in_part(),
        )
        is_old_news = task.is_reported and finished.outcome not in FAILING
        self._reporting.release(counts=not finished.is_unconfirmed and not is_old_news)
        if auto := self._work.auto:
            finished = finished._replace(
                torch_memory=settle_torch_memory(), is_measured=auto == "measuring"
            )
        self._process.add_known_failures(
            min(self._outcomes.failed_reports(), item.session.testsfailed - counted)
        )
        # The model of a mark is for this test alone, so do not report it as asked for by later
        # tests.
        if task.models:
            for marked in model_requests(item):
                self._asked.pop(marked, None)
        return finished

    def _await_answer(self) -> None:
        while not self._finish and not isinstance(self._take_order(wait=True), messages.Proceed):
            pass

    def _get_model(self, request: ModelRequest) -> LocalModel:
        """Ask nox for a model, and wait until it is ready."""
        with self._asking, self._outcomes.paused():
            self._asked[request] = None
            if request not in self._models:
                self._process.send(messages.ModelWanted(request))
                while not isinstance(reply := self._take_order(wait=True), messages.ModelReply):
                    if self._process.link.closed:
                        raise UserError("the run has ended")
                if reply.model is None:
                    raise UserError(reply.problem)
                self._models[request] = reply.model
            return self._models[request]

    @pytest.hookimpl(wrapper=True)
    def pytest_keyboard_interrupt(
        self, excinfo: pytest.ExceptionInfo[BaseException]
    ) -> Generator[None]:
        # pytest will make no report of what the test printed, so it goes to the log.
        printed = pytest_adapter.printed_by(self._current)
        os.write(self._process.log, f"\n{printed}{excinfo.exconly()}\n".encode(errors="replace"))
        # Tear the fixtures down at once. The keeper soon kills an interrupted worker, and pytest
        # would spend that time formatting a traceback.
        if self._current and excinfo.type is KeyboardInterrupt:
            error = pytest_adapter.tear_down(self._current.session, None)
            os.write(self._process.log, error.encode(errors="replace"))
        return (yield)
