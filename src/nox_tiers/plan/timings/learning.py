"""Learns timings from the results of runs, and reads and writes the two files that keep them.

Every run updates the learned timings in .nox-tiers/. The committed timings in sessions/ change only
when someone asks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import median

from filelock import FileLock

from nox_tiers.errors import UserError
from nox_tiers.plan.timings.format import (
    ANY_HARDWARE,
    FileTimings,
    HardwareTimings,
    Timings,
    is_seconds,
)
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import COMMITTED_TIMINGS, STATE_FOLDER
from nox_tiers.results.result import Result, Span
from nox_tiers.storage import read_json, to_json, write_whole

LEARNED_TIMINGS = f"{STATE_FOLDER}/timings.json"
RECENT_WEIGHT = 0.6  # The latest run makes up this share of a learned time.
# The kernel counts CPU time in hundredths of a second. A shorter span counts as this long, so that
# a single hundredth does not look like a busy core.
_LEAST_SECONDS = 0.05


def read_committed(root: Path) -> Timings:
    remedy = "restore it, or delete it and run `nox -s timings -- --update`"
    return _read(root / COMMITTED_TIMINGS, remedy)


def read_learned(root: Path) -> Timings:
    return _read(root / LEARNED_TIMINGS, "the next run learns the timings again")


def or_empty(read: Callable[[Path], Timings], root: Path, tell: Callable[[str], None]) -> Timings:
    """Return what `read` does, or empty timings and a warning if the file is damaged."""
    try:
        return read(root)
    except UserError as error:
        tell(f"going on without these timings: {error}")
        return Timings()


def _read(path: Path, remedy: str) -> Timings:
    if not path.exists():
        return Timings()
    timings = read_json(path, Timings, newest=Timings().format, remedy=remedy)
    check(timings, path, remedy)
    return timings


def check(timings: Timings, path: Path | str, remedy: str) -> None:
    """Raise a UserError if the timings that were read from `path` have an impossible value."""
    for group in timings.hardware.values():
        times = [*group.starts.values(), *group.imports.values()]
        for file in group.files.values():
            times += [file.setup, file.cores or 0, *file.tests.values()]
            for test, use in file.device_use.items():
                if not (0 < use.devices <= use.of_devices and use.memory >= 0 < use.of_memory):
                    raise UserError(f"{path}: damaged (the device_use of {test}); {remedy}")
        if bad := [time for time in times if not is_seconds(time)]:
            raise UserError(f"{path}: damaged ({bad[0]} is not a number of seconds); {remedy}")


def write_committed(root: Path, timings: Timings) -> None:
    write_whole(root / COMMITTED_TIMINGS, to_json(timings, indent=1, sort_keys=True) + "\n")


def learn(root: Path, result: Result) -> None:
    """Add a run's times to the learned timings. Do nothing if their file cannot be written."""
    path = root / LEARNED_TIMINGS
    with suppress(OSError), FileLock(path.with_suffix(".lock"), timeout=2):
        try:
            timings = read_learned(root)
        except UserError:
            path.replace(path.with_suffix(".unreadable"))
            timings = Timings()
        for group in timings.hardware.values():
            # A name without a slash may not be a file, since commands are kept under their suites.
            deleted = [name for name in group.files if "/" in name and not (root / name).exists()]
            group.files = {name: group.files[name] for name in group.files.keys() - deleted}
        absorb_result(timings, result, weight=RECENT_WEIGHT)
        write_whole(path, to_json(timings))


def absorb_result(timings: Timings, result: Result, *, weight: float = 1.0) -> None:
    """Update `timings` with a result: forget the tests that are gone, and blend in the others."""
    forget_gone(timings, result)
    absorb(timings, timings_in(result), weight=weight)


def timings_in(result: Result) -> Timings:
    """Return a result's timings. Only a test that passed or xfailed is timed.

    A failure, a skip or a run with swapped models says nothing of how long a test takes.
    """
    timings = Timings()
    # These add up the seconds that each worker spent on fixtures. A key is the hardware group, then
    # the file (or, for session fixtures, the suite), and then the worker.
    file_fixtures: dict[tuple[str, str, str | None], float] = defaultdict(float)
    session_fixtures: dict[tuple[str, str, str | None], float] = defaultdict(float)
    swapped_runs = {run.info.id for run in result.runs if run.info.swaps}
    host_use = use_by_file(result)
    for row in result.tests:
        is_clean = row.outcome in ("passed", "xfailed", "skipped")
        has_news = is_clean or row.all_devices or row.device_use
        if not has_news or not row.attempts or row.run in swapped_runs:
            continue
        path, _, name = row.id.partition("::")
        files = timings.hardware.setdefault(row.hardware, HardwareTimings()).files
        file = files.setdefault(path, FileTimings())
        if row.all_devices:
            file.all_devices.append(name)
        if row.device_use:
            file.device_use[name] = row.device_use
        if not is_clean:
            continue
        file.tiers.setdefault(row.tier, []).append(name)
        if row.outcome == "skipped":
            file.skipped.append(name)
            continue
        file.tests[name] = round(
            max(0.0, row.seconds - row.fixture_seconds - row.session_seconds), 3
        )
        file.cores, file.ram = host_use.get((row.run, row.hardware, path), (None, None))
        _widen(file, len(row.devices), row.memory)
        file_fixtures[row.hardware, path, row.worker] += row.fixture_seconds
        file.setup = round(max(file.setup, file_fixtures[row.hardware, path, row.worker]), 3)
        session_fixtures[row.hardware, row.suite, row.worker] += row.session_seconds
    for (hardware, suite), imports in _import_seconds(result).items():
        if group := timings.hardware.get(hardware):
            starts = (
                time + session_fixtures[hardware, suite, name] for name, time in imports.items()
            )
            group.starts[suite] = round(median(starts), 3)
            group.imports[suite] = round(median(imports.values()), 3)
    for part in (part for run in result.runs for part in run.digests):
        if part.started_over:
            group = timings.hardware.setdefault(part.hardware, HardwareTimings())
            group.collected_alone.append(part.suite)
        if part.counted_devices and (group := timings.hardware.get(part.hardware)):
            group.counting_devices.append(part.suite)
    return timings


def _widen(file: FileTimings, devices: int, memory: int) -> None:
    """Raise the file's demand until it covers this one. A `memory` of 0 means whole devices."""
    if file.devices is None:
        file.devices, file.memory = devices, memory
    else:
        file.devices = max(file.devices, devices)
        file.memory = max(file.memory, memory) if file.memory and memory else 0


def _spans_of(result: Result) -> Iterator[tuple[str, Span]]:
    return ((run.info.id, span) for run in result.runs for span in run.spans)


def _import_seconds(result: Result) -> dict[tuple[str, str], dict[str | None, float]]:
    """Return how long each worker took to start, by hardware group and suite."""
    seconds: dict[tuple[str, str], dict[str | None, float]] = {}
    for _, span in _spans_of(result):
        if span.activity in ("spare", "start") and span.hardware and span.suite:
            by_worker = seconds.setdefault((span.hardware, span.suite), {})
            by_worker[span.worker] = by_worker.get(span.worker, 0.0) + span.end - span.start
    return seconds


def use_by_file(result: Result) -> dict[tuple[str, str | None, str], tuple[float, int]]:
    """Return the cores and the most RAM that each file needs, by run, hardware group and file.

    Time spent waiting for a core counts as use. Otherwise a crowded host would make its tests seem
    to need fewer cores, and the next run would crowd it more.
    """
    sums: dict[tuple[str, str | None, str], tuple[float, float, int]] = {}
    for run_id, span in _spans_of(result):
        if span.activity == "run" and (use := span.host_use):
            key = run_id, span.hardware, file_of(span.label)
            cpu, seconds, ram = sums.get(key, (0.0, 0.0, 0))
            cpu += use.cpu_seconds + use.crowded_seconds
            sums[key] = cpu, seconds + span.end - span.start, max(ram, use.ram)
    return {
        key: (round(cpu / max(_LEAST_SECONDS, seconds), 2), ram)
        for key, (cpu, seconds, ram) in sums.items()
    }


def absorb(old: Timings, new: Timings, *, weight: float = 1.0) -> None:
    """Blend the times of `new` into `old`. A `weight` of 1 replaces them, and 0.5 averages them."""
    for hardware, fresh in new.hardware.items():
        known = old.hardware.setdefault(hardware, HardwareTimings())
        _blend(known.starts, fresh.starts, weight)
        _blend(known.imports, fresh.imports, weight)
        known.collected_alone = sorted({*known.collected_alone, *fresh.collected_alone})
        known.counting_devices = sorted({*known.counting_devices, *fresh.counting_devices})
        for name, file in fresh.files.items():
            _absorb_file(known.files.setdefault(name, FileTimings(file.setup)), file, weight)


def _absorb_file(file: FileTimings, fresh: FileTimings, weight: float) -> None:
    # A run of only a few of a file's tests may not have needed its slowest fixture. Nor does it
    # show the devices, cores and RAM that the other tests take.
    ran_most_tests = 2 * len(fresh.tests) > len(file.tests)
    if ran_most_tests or fresh.setup > file.setup:
        file.setup = round(weight * fresh.setup + (1 - weight) * file.setup, 3)
    if fresh.cores is not None and (ran_most_tests or file.cores is None):
        file.cores, file.ram = fresh.cores, fresh.ram
    _blend(file.tests, fresh.tests, weight)
    file.device_use |= fresh.device_use
    file.skipped = sorted({*file.skipped, *fresh.skipped}.difference(file.tests))
    needing_all_devices = set(file.all_devices)
    if fresh.devices is not None:  # Times imported from other tools say nothing of devices.
        if ran_most_tests:
            file.devices = None
        _widen(file, fresh.devices, fresh.memory)
        needing_all_devices -= fresh.tests.keys()
    file.all_devices = sorted(needing_all_devices.union(fresh.all_devices))
    for tier, tests in fresh.tiers.items():
        file.tiers[tier] = sorted({*file.tiers.get(tier, ()), *tests})


def _blend(times: dict[str, float], fresh: dict[str, float], weight: float) -> None:
    for name, time in fresh.items():
        times[name] = round(weight * time + (1 - weight) * times.get(name, time), 3)


def forget_gone(timings: Timings, result: Result) -> None:
    """Forget renamed and deleted tests, once every tier that ran them has found them gone."""
    gone: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for run in result.runs:
        for part in run.digests:
            for test_id, hardware in product(part.gone, (part.hardware, ANY_HARDWARE)):
                path, _, name = test_id.partition("::")
                gone[hardware, path, part.tier].add(name)
    for (hardware, path, tier), names in gone.items():
        if file := timings.hardware.get(hardware, HardwareTimings()).files.get(path):
            if tier in file.tiers:
                file.tiers[tier] = [name for name in file.tiers[tier] if name not in names]
            names = names.difference(*file.tiers.values())
            file.skipped = [name for name in file.skipped if name not in names]
            file.all_devices = [name for name in file.all_devices if name not in names]
            for name in names:
                file.tests.pop(name, None)
                file.device_use.pop(name, None)
