"""Keeps the diff of the committed timings small, by not rewriting values that barely moved."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from nox_tiers.plan.timings.format import DeviceUse, FileTimings, Timings

Number = TypeVar("Number", int, float)

# A difference is noise if it is within this share of the larger value, as between two runs of the
# same code, or if it is within the fixed amount for its unit.
_NOISE_SHARE = 0.3
_NOISE_SECONDS, _NOISE_CORES, _NOISE_BYTES = 0.25, 0.5, 256 << 20


def keep_what_is_close(old: Timings, new: Timings) -> None:
    """Give `new` the old values, wherever its own differ only by noise."""
    for hardware in old.hardware.keys() & new.hardware.keys():
        before, now = old.hardware[hardware], new.hardware[hardware]
        now.starts = _steady_times(before.starts, now.starts)
        now.imports = _steady_times(before.imports, now.imports)
        for name in before.files.keys() & now.files.keys():
            _keep_in_file(before.files[name], now.files[name])


def _keep_in_file(before: FileTimings, now: FileTimings) -> None:
    now.setup = _steady(before.setup, now.setup, _NOISE_SECONDS)
    # Each of thousands of short tests may change only by noise, while their sum really changes.
    total = sum(now.tests[name] for name in before.tests.keys() & now.tests.keys())
    kept = _steady_times(before.tests, now.tests)
    drift = sum(kept.values()) - sum(now.tests.values())
    if abs(drift) <= max(_NOISE_SHARE * total, 4 * _NOISE_SECONDS):
        now.tests = kept
    if before.cores is not None and now.cores is not None:
        now.cores = _steady(before.cores, now.cores, _NOISE_CORES)
    if before.ram is not None and now.ram is not None:
        now.ram = _steady(before.ram, now.ram, _NOISE_BYTES)
    for name in before.device_use.keys() & now.device_use.keys():
        now.device_use[name] = _steady_use(before.device_use[name], now.device_use[name])


def _steady_use(before: DeviceUse, now: DeviceUse) -> DeviceUse:
    """Return the old measurement if only its memory differs, and only by noise.

    Growth of more than 5% is never noise. A learned demand is only 20% above the measurement, and
    growth that went unrecorded would use up that margin.
    """
    is_close = (1 - _NOISE_SHARE) * before.memory <= now.memory <= 1.05 * before.memory
    return before if is_close and replace(now, memory=before.memory) == before else now


def _steady_times(before: dict[str, float], now: dict[str, float]) -> dict[str, float]:
    return {
        name: _steady(before.get(name, time), time, _NOISE_SECONDS) for name, time in now.items()
    }


def _steady(before: Number, now: Number, noise: float) -> Number:
    """Return the old value if the new one differs from it only by noise, and else the new one."""
    return before if abs(now - before) <= max(noise, _NOISE_SHARE * max(before, now)) else now
