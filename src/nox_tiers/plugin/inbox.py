"""Keeps what nox has told a worker: which tests to run, what follows them, and when to finish."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from nox_tiers.errors import UserError
from nox_tiers.models.specs import ModelRequest
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.run import messages


class Inbox:
    """Reads nox's messages whenever the worker has to wait for one of them."""

    def __init__(
        self, process: PytestProcess, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`waiting` is entered, by one thread at a time, while a question awaits its answer."""
        self._process, self._waiting = process, waiting
        self._tasks: deque[messages.Task] = deque()
        self._last_order = messages.RunTasks((), None)
        self._orders_seen = 0
        self.finish: messages.Finish | None = None
        self._asking = threading.Lock()  # A test's threads may ask for models.

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    @property
    def next_task(self) -> messages.Task | None:
        """The test that comes next. Until `settle_next_task` has been called, it may be a guess."""
        return self._tasks[0] if self._tasks else self._last_order.following

    @property
    def is_at_last_test(self) -> bool:
        """Whether it is sure that this worker starts no further test."""
        return bool(self.finish) or (self._last_order.is_sure and not self.next_task)

    @property
    def is_at_end_of_chunk(self) -> bool:
        return self._last_order.ends_chunk and not self._tasks and not self.finish

    def take_task(self) -> messages.Task | None:
        """Wait for the next test, and return it. Return None once the session is to end."""
        self._read_what_has_come()
        while not self.finish and not self._tasks:
            self._read(wait=True)
        return None if self.finish else self._tasks.popleft()

    def settle_next_task(self) -> None:
        """Make sure of what follows the running test. If nox has not said so yet, ask it."""
        with self._asking, self._waiting():
            self._read_what_has_come()
            if not self._is_next_task_sure:
                self._process.send(messages.WhatNext(self._orders_seen))
            while not self._is_next_task_sure:
                self._read(wait=True)

    @property
    def _is_next_task_sure(self) -> bool:
        return bool(self._tasks or self._last_order.is_sure or self.finish)

    def await_proceed(self) -> None:
        while not self.finish and not isinstance(self._read(wait=True), messages.Proceed):
            pass

    def ask_for_model(self, request: ModelRequest) -> messages.ModelReply:
        with self._asking, self._waiting():
            self._process.send(messages.ModelWanted(request))
            while not isinstance(reply := self._read(wait=True), messages.ModelReply):
                if self._process.link.closed:
                    raise UserError("the run has ended")
            return reply

    def _read_what_has_come(self) -> None:
        while self._read(wait=False):
            pass

    def _read(self, *, wait: bool) -> object:
        """Take note of the next message from nox, and return it. Return None if there is none."""
        packet = self._process.link.receive(wait=wait)
        order = messages.Finish(0) if self._process.link.closed else packet and packet.message
        if isinstance(order, messages.RunTasks):
            self._tasks += order.tasks
            self._last_order = order
            self._orders_seen += 1
        elif isinstance(order, messages.Finish):
            self.finish = order
        return packet and order
