"""Runs the tests that nox sends, in place of pytest's own loop.

run/pytest_worker.py is the other side, which sends the tests.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from posix import write  # This is bound now, so that a test's mocks cannot replace it.
from typing import Any, NoReturn

import pytest

from nox_tiers.errors import UserError
from nox_tiers.models.specs import LocalModel, ModelRequest
from nox_tiers.plugin import pytest_adapter, xdist_adapter
from nox_tiers.plugin.comparison import ManifestComparison
from nox_tiers.plugin.draws import DRAWS
from nox_tiers.plugin.entry import MODEL_SOURCE
from nox_tiers.plugin.failures import Failures
from nox_tiers.plugin.inbox import Inbox
from nox_tiers.plugin.marks import model_requests
from nox_tiers.plugin.mask_guard import MaskGuard
from nox_tiers.plugin.narrowing import PLAIN_ORDER
from nox_tiers.plugin.outcomes import Outcomes
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.plugin.torch_state import settle_torch_memory
from nox_tiers.results.outcomes import FAILING
from nox_tiers.run import messages


class _Placeholder(pytest.Item):
    """A dummy `nextitem`, for when the next test is unknown or cannot run here.

    pytest keeps the fixtures of the dummy's parents, such as the session, and tears down the rest.
    """

    module = cls = None  # Hooks compare these to tell whether a file or a class has ended.

    def runtest(self) -> NoReturn:
        raise NotImplementedError


def _placeholder_in(parent: pytest.Collector) -> pytest.Item:
    return _Placeholder.from_parent(parent, name="no test")


def _common_parent(item: pytest.Item, other: pytest.Item | None) -> pytest.Collector:
    """Return the innermost class, file or folder that contains both tests, or else the session."""
    of_other = other.listchain() if other else ()
    parents = (node for node in item.iter_parents() if isinstance(node, pytest.Collector))
    return next((parent for parent in parents if parent in of_other), item.session)


def _may_be_excused(task: messages.Task, item: pytest.Item) -> bool:
    """Return whether something that concerns only this test may keep its failure from counting."""
    is_flaky = any(mark.kwargs.get("reruns") != 0 for mark in item.iter_markers("flaky"))
    return task.is_quarantined or is_flaky or item.get_closest_marker("xfail") is not None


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
        self._inbox = Inbox(process, waiting=self._outcomes.paused)
        # The leaked processes are stored here just before the session fixtures are torn down.
        self._leaks: tuple[int, ...] | None = None
        self._next_in_plain_pytest: dict[pytest.Item, pytest.Item] = {}
        self._models: dict[ModelRequest, LocalModel] = {}
        self._asked: dict[ModelRequest, None] = {}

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
        self._next_in_plain_pytest = dict(pairwise(config.stash.get(PLAIN_ORDER, session.items)))
        # A worker with the controller's devices is given no tests to compare with its own. It runs
        # any test that nox sends, even one that a hook has deselected only in this process.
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
        while task := self._inbox.take_task():
            if problem:
                process.send(messages.Refused(problem))
                self._inbox.await_proceed()
            else:
                self._run_task(session, task)
        # Fixtures are left only if the last test did not tear them down, as after a late `Finish`.
        process.send(messages.TornDown(pytest_adapter.tear_down(session, None)))
        config.pluginmanager.unregister(self._outcomes)  # No later report is of a test run here.
        assert self._inbox.finish
        return self._inbox.finish

    def _run_task(self, session: pytest.Session, task: messages.Task) -> None:
        process, inbox = self._process, self._inbox
        item = self._comparison.item_to_run(task)
        self._current = item or self._current
        process.send(messages.Started(process.log_size()))
        if item:
            finished = self._run(task, item)
            inbox.settle_next_task()  # A plugin may have run the test without pytest's teardown.
        else:
            finished = self._comparison.without_running(task)
            inbox.settle_next_task()
            self._tear_down_after(session, task)  # The previous test kept fixtures up for this one.
        finished = finished._replace(halt=str(session.shouldstop or session.shouldfail or ""))
        process.send(finished)
        if finished.awaits_answer:
            inbox.await_proceed()
        if item and _may_be_excused(task, item) and not inbox.finish:
            self._tear_down_after(session, task)
        if inbox.is_at_end_of_chunk:
            self._end_chunk(session, task)

    def _tear_down_after(self, session: pytest.Session, task: messages.Task) -> None:
        """Tear down any fixtures that are still up, and that the next test does not need."""
        keep_for = self._next_item(session, task) or _placeholder_in(session)
        if error := pytest_adapter.tear_down(session, keep_for):
            self._process.send(messages.TornDown(error, last=False))

    def _end_chunk(self, session: pytest.Session, last: messages.Task) -> None:
        following, leaks = self._inbox.next_task, tuple[int, ...]()
        # A plugin that bypasses pytest's teardown hook, as pytest-forked does, has kept fixtures up
        # for the test that we guessed, which may have gone to another worker.
        if following:
            self._tear_down_after(session, last)
        # While a file's fixtures are kept for more of its tests, their processes are no leaks.
        if not following or following.file != last.file:
            self._asked.clear()
            leaks = self._process.leaks.find() if self._leaks is None else self._leaks
        self._process.send(messages.ChunkDone(leaks))

    def _next_item(self, session: pytest.Session, task: messages.Task) -> pytest.Item | None:
        """Return the test that this worker runs next, or a placeholder. None is for no test."""
        after, item = self._inbox.next_task, self._current
        if self._inbox.is_at_last_test:
            return None
        if after and (next_item := self._comparison.item_to_run(after)):
            return next_item
        stays_in_file = item and after and after.file == task.file
        return _placeholder_in(_common_parent(item, item) if item and stays_in_file else session)

    def _nextitem_for(self, task: messages.Task, item: pytest.Item) -> pytest.Item | None:
        """Return the item to pass as `nextitem`, whose fixtures pytest will keep set up.

        pytest blames a fixture's teardown on the test that it follows, so an xfail mark, a rerun or
        a quarantine would excuse its failure. Such a test therefore keeps the session fixtures, and
        all that it would keep under plain pytest. `_run_task` tears those down afterwards.
        """
        following = self._next_item(item.session, task)
        if _may_be_excused(task, item):
            kept = _common_parent(item, self._next_in_plain_pytest.get(item))
            if following is None or kept not in following.listchain():
                return _placeholder_in(kept)
        return following

    @contextmanager
    def _settling_next_item(
        self, task: messages.Task, item: pytest.Item, guess: pytest.Item | None
    ) -> Iterator[None]:
        """As the test's teardown begins, ask nox what follows it, and correct pytest's `nextitem`.

        pytest wants that argument before the test starts. But a test may take minutes, and a worker
        that took its next test so early would keep that from another worker that falls idle.
        """

        def before(hook: str, _: object, arguments: Any) -> None:
            is_teardown = hook == "pytest_runtest_teardown" and arguments["item"] is item
            if not is_teardown or arguments["nextitem"] is not guess or self._process.is_fork:
                return
            self._inbox.settle_next_task()
            arguments["nextitem"] = self._nextitem_for(task, item)
            if arguments["nextitem"] is None:
                pytest_adapter.before_session_teardown(item.session, self._session_ends)

        undo = item.config.pluginmanager.add_hookcall_monitoring(before, lambda *_: None)
        try:
            yield
        finally:
            undo()

    def _session_ends(self) -> None:
        """Keep the teardown of the session fixtures out of the last test's time and its leaks."""
        self._outcomes.stop_clock()
        item = self._current
        assert item
        # A pytest-timeout mark covers the session fixtures only if it would under plain pytest.
        if item.get_closest_marker("timeout") and item is not item.session.items[-1]:
            getattr(item.config.hook, "pytest_timeout_cancel_timer", lambda item: None)(item=item)
        self._leaks = self._process.leaks.find()
        self._process.send(messages.SessionEnds(self._outcomes.failure_so_far()))

    def _run(self, task: messages.Task, item: pytest.Item) -> messages.Finished:
        if task.reruns_left is not None and hasattr(item.config.option, "reruns"):
            mark = item.get_closest_marker("flaky")
            settings = {**(mark.kwargs if mark else {}), "reruns": task.reruns_left}
            item.add_marker(pytest.mark.flaky(**settings), append=False)
        if task.models:
            self._models |= dict(zip(model_requests(item), task.models, strict=False))
        os.environ.update(task.env)
        self._reporting.announce(item)
        if self._quiet_log:
            write(self._process.log, f"\n{task.identity} ".encode(errors="replace"))
        may_be_dropped = task.is_reported or self._comparison.needs_confirming(task)
        self._reporting.buffer(may_be_dropped=may_be_dropped)
        counted, listed = item.session.testsfailed, len(item.session.items)
        self._outcomes.begin()
        if self._process.usage:
            self._process.usage.expect(task.identity)
        guess = self._nextitem_for(task, item)
        try:
            has_next = self._inbox.has_tasks
            with nullcontext() if has_next else self._settling_next_item(task, item, guess):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=guess)
        except BaseException:  # The session is ending, and xdist has more to send.
            self._reporting.release(counts=True)
            raise
        if len(item.session.items) > listed:
            item.session.shouldfail = (
                f"tests were added to session.items while {task.identity} ran, and nox-tiers runs "
                "only collected tests; add them during collection, or use a Command for this suite"
            )
        finished = self._comparison.judge(
            task,
            self._outcomes.finish()._replace(asked_for=tuple(self._asked)),
            skipped_in_part=self._outcomes.skipped_in_part(),
        )
        # Plugins hear of a test that runs a second time only if it now fails.
        is_repeated_pass = task.is_reported and finished.outcome not in FAILING
        self._reporting.release(counts=not finished.is_unconfirmed and not is_repeated_pass)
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

    def _get_model(self, request: ModelRequest) -> LocalModel:
        """Ask nox for a model, and wait until it is ready."""
        self._asked[request] = None
        if request not in self._models:
            reply = self._inbox.ask_for_model(request)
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
        write(self._process.log, f"\n{printed}{excinfo.exconly()}\n".encode(errors="replace"))
        # Tear the fixtures down at once. The keeper soon kills an interrupted worker, and pytest
        # would spend that time formatting a traceback.
        if self._current and excinfo.type is KeyboardInterrupt:
            error = pytest_adapter.tear_down(self._current.session, None)
            write(self._process.log, error.encode(errors="replace"))
            # If the signal may have cut a teardown short, do not say that all went well.
            if error or not self._outcomes.has_reached_teardown():
                self._process.send(messages.TornDown(error, last=False))
        return (yield)
