"""Works out how many cores and how much RAM one worker takes, from readings of its processes."""

from __future__ import annotations

from typing import NamedTuple

from nox_tiers.host.processes.resources import Resources
from nox_tiers.results.result import HostUse

_LEAST_SECONDS = 0.1  # The kernel counts in hundredths of a second, so less time says nothing.
_RECENT_SECONDS = 2.0  # The use of cores is averaged over about this long.


class _Reading(NamedTuple):
    """What a worker had used in all, at one moment."""

    age: float = 0.0  # This is the number of seconds since the worker was launched.
    usage: Resources = Resources()


class Gauge:
    """Tracks one worker's use of CPU and RAM.

    The scheduler reads its recent use, and the timeline stores its total for each span.
    """

    def __init__(self) -> None:
        self._last = self._span_began = _Reading()
        self._seconds_tested = 0.0
        self._most_ram = 0
        self._cores = 0.0

    @property
    def cores_wanted(self) -> float | None:
        """The cores that its tests have lately used or waited for, or None until that is known.

        Waiting counts, since a worker gets less as others crowd the cores, and the scheduler would
        take that for room to start more.
        """
        return self._cores if self._seconds_tested >= _LEAST_SECONDS else None

    @property
    def ram(self) -> int:
        return self._last.usage.ram

    def read(self, usage: Resources, age: float, *, testing: bool) -> None:
        """Take a new reading. Time spent on imports does not count towards `cores_wanted`."""
        before, self._last = self._last, _Reading(age, usage)
        self._most_ram = max(self._most_ram, usage.ram)
        seconds, cpu, waited = self._since(before)
        if testing and seconds > 0:
            self._seconds_tested += seconds
            window = max(seconds, min(self._seconds_tested, _RECENT_SECONDS))
            self._cores += (cpu + waited - self._cores * seconds) / window

    def end_span(self) -> HostUse | None:
        """Return what the worker has used since the last call, if there is a newer reading."""
        began, self._span_began = self._span_began, self._last
        ram, self._most_ram = self._most_ram, 0
        seconds, cpu, waited = self._since(began)
        return HostUse(round(cpu, 3), round(waited, 3), ram) if seconds else None

    def _since(self, before: _Reading) -> tuple[float, float, float]:
        """Return the seconds that have passed, been spent on a core, and been spent waiting."""
        now, then = self._last.usage, before.usage
        # The total can fall, because a process that is orphaned takes its CPU time with it.
        cpu = max(0.0, now.cpu_seconds - then.cpu_seconds)
        return self._last.age - before.age, cpu, now.waited - then.waited
