"""What is going on right now, for the live view."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from nox_tiers.records.outcomes import Outcome


class Stopwatch:
    """Runs while at least one holder has it started."""

    def __init__(self) -> None:
        self._holders = 0
        self._since = self._before = 0.0

    def start(self) -> None:
        if not self._holders:
            self._since = time.monotonic()
        self._holders += 1

    def stop(self) -> None:
        self._before, self._since = self.seconds, time.monotonic()
        self._holders -= 1

    @property
    def seconds(self) -> float:
        return self._before + (time.monotonic() - self._since if self._holders else 0.0)


class Doing(NamedTuple):
    what: str
    devices: tuple[str, ...]
    since: float  # by time.monotonic


@dataclass
class Board:
    devices: tuple[str, ...] = ()
    budgets: dict[str, float | None] = field(default_factory=dict)  # by tier
    clocks: dict[object, Stopwatch] = field(default_factory=dict)  # by tier, and by job
    workers: dict[str, Doing] = field(default_factory=dict)
    waits: dict[str, str] = field(default_factory=dict)  # downloads, installs, other runs
    selected: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)

    def clock(self, owner: object) -> Stopwatch:
        return self.clocks.setdefault(owner, Stopwatch())
