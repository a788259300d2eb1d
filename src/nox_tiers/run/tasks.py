"""Lets work that spans many events be written from top to bottom.

A task is a generator. It yields a condition, and goes on once an event has made that true. All
conditions are checked after each event, except the routine ones (`_is_routine` in coordinator.py).
That would be slow where hundreds of tasks may wait, so those yield a `Flag`.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Condition = Callable[[], object]


class Flag:
    """Something that happens once. Tasks wait for it at no cost until `Tasks.set` is called."""


Steps = Generator[Condition | Flag, None, T]


class Tasks:
    """Keeps the waiting tasks, and resumes each when what it waits for has happened."""

    def __init__(self) -> None:
        self._waiting: dict[Steps[None], Condition] = {}
        self._waiting_for_flag: dict[Flag, list[Steps[None]]] = {}
        self._set_flags: set[Flag] = set()

    def start(self, task: Steps[None]) -> None:
        self._waiting[task] = lambda: True

    def set(self, flag: Flag) -> None:
        self._set_flags.add(flag)
        for task in self._waiting_for_flag.pop(flag, ()):
            self.start(task)

    def is_set(self, flag: Flag) -> bool:
        return flag in self._set_flags

    def advance(self) -> bool:
        """Resume every task that can go on, and return whether there was any."""
        has_moved = False
        for task in list(self._waiting):
            while task in self._waiting and self._waiting[task]():
                has_moved, awaited = True, next(task, None)
                if callable(awaited):
                    self._waiting[task] = awaited
                elif awaited in self._set_flags:
                    self.start(task)
                else:
                    del self._waiting[task]
                    if awaited:
                        self._waiting_for_flag.setdefault(awaited, []).append(task)
        return has_moved
