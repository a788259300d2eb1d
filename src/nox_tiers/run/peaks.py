"""Works out the most memory that each of a worker's tests takes on each of its devices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from nox_tiers.run.messages import TorchMemory

# Peaks are rounded up to this many bytes. Anything less is noise, and far less than a GPU context.
_STEP = 16 << 20
# A GPU context and its loaded kernels may keep this share of the first device between tests.
_CONTEXT_SHARE = 1 / 16


class Peaks:
    """Collects the driver's samples of a worker's memory, from one test's end to the next."""

    def __init__(self) -> None:
        self._most: Sequence[int] | None = None
        self._last: Sequence[int] | None = None
        self._after_imports: Sequence[int] = ()
        self._has_gap = False

    def sample(self, used: Sequence[int] | None) -> None:
        """Take the bytes in use on each device, or None if other workers' memory is mixed in."""
        self._last, self._has_gap = used, self._has_gap or used is None
        if used:
            self._most = list(map(max, used, self._most or used))

    def imports_ended(self) -> None:
        self._after_imports = self._last or ()

    def count_last_sample(self) -> None:
        """Count the memory now in use for this test, which may free it before the next sample."""
        self._most = self._most or self._last

    def take(self, torch: Sequence[TorchMemory]) -> list[int] | None:
        """Return the peaks of the test that has just ended, if known, and start afresh.

        The driver's samples are combined with torch's own account. torch sees spikes between two
        samples, but not its GPU context or child processes.
        """
        most = None if self._has_gap else self._most or self._last
        last = self._last
        self._most, self._has_gap = None, False
        if not most or not last:
            return None
        peaks = list(most)
        for index, memory in enumerate(torch[: len(peaks)]):
            unknown_to_torch = max(0, last[index] - memory.now)
            peaks[index] = max(peaks[index], memory.peak + unknown_to_torch)
        return [_rounded(peak) for peak in peaks]

    def has_left_memory(self, capacity: int) -> bool:
        """Return whether memory that tests left in use would spoil the next test's measurement."""
        pairs = zip_longest(self._last or (), self._after_imports, fillvalue=0)
        first, *others = [now - before for now, before in pairs] or [0]
        return first > _CONTEXT_SHARE * capacity or any(growth >= _STEP for growth in others)


def _rounded(peak: int) -> int:
    if peak < _STEP:
        return 0
    return (peak + _STEP - 1) // _STEP * _STEP
