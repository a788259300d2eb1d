"""Advice that lets tests share a card: to use devices="auto", or to add or correct `memory=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from nox_tiers.advice.advice import LEAST_SECONDS, Advice
from nox_tiers.advice.survey import Surveyed
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.learned_demands import (
    DOUBTED_RUNS,
    Setting,
    demand_for,
    setting_in,
    use_of,
    with_margin,
)
from nox_tiers.plan.manifest import Demand, Test
from nox_tiers.plan.timings.format import DeviceUse
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import Project
from nox_tiers.results.history.local import rows_that_ran
from nox_tiers.results.outcomes import PASSING
from nox_tiers.results.result import Result, Row, RunInfo
from nox_tiers.units import GIB, count_of, show_duration, show_size
from nox_tiers.wording import listing

_WASTEFUL = 1.5  # A claim of this many times what is enough is worth lowering.


def _rows_on_gpus(results: Sequence[Result]) -> Iterator[tuple[Row, RunInfo, int]]:
    """Yield each row that ran on a GPU, with its run and the memory of its first device."""
    for row, info in rows_that_ran(results):
        if row.devices and row.devices[0] in info.devices[: info.gpus]:
            yield row, info, info.device_memory[info.devices.index(row.devices[0])]


def advise_learning(
    project: Project,
    parts: Sequence[Surveyed],
    results: Sequence[Result],
    estimates: Callable[[str], Estimates],
) -> Iterator[Advice]:
    """Yield advice for each suite on each hardware group. `results` must have the latest first."""
    latest: dict[tuple[str, str], tuple[Row, int]] = {}  # The keys are a test and a group.
    for row, _, memory in _rows_on_gpus(results):
        latest.setdefault((row.id, row.hardware), (row, memory))
    # The unmarked tests of a suite on a group are taken together, whatever their tier.
    unmarked: dict[tuple[str, str], tuple[Surveyed, dict[str, Test]]] = {}
    for part in parts:
        if part.part.command:
            continue
        _, tests = unmarked.setdefault(part.job.key[1:], (part, {}))
        for test in part.selected.tests:
            if test.id in part.routing.demands and not test.demand and not test.skipped:
                tests[test.id] = test
    for part, tests in unmarked.values():
        known = estimates(part.job.hardware.name)
        if part.job.suite.learns_devices:
            setting = setting_in(project, part.job, part.part, 1, None)
            yield from _advise_splitting_files(list(tests.values()), part, known, setting)
        else:
            yield from _advise_turning_on(list(tests.values()), part, known, latest)


def _advise_turning_on(
    tests: Sequence[Test],
    part: Surveyed,
    known: Estimates,
    latest: Mapping[tuple[str, str], tuple[Row, int]],
) -> Iterator[Advice]:
    """Yield advice to give the suite devices="auto", if its tests could then run side by side."""
    suite, group = part.job.suite, part.job.hardware
    ran = [latest[test.id, group.name] for test in tests if (test.id, group.name) in latest]
    runs_on_gpus = bool(ran if group.is_as_found else group.accelerator)
    if suite.parallel == 1 or suite.devices is not None or len(tests) < 2 or not runs_on_gpus:
        return
    devices = max([group.devices or 1, *(len(row.devices) for row, _ in ran)])
    seconds = sum(known.measured(test.id) or 0.0 for test in tests)
    freed = [_seconds_freed(row, memory) for row, memory in ran if row.peak_memory and group.share]
    # Where no peak was measured, packing is worth a try if the tests outlast a few workers' starts.
    might_pack = devices > 1 or (group.share and not freed)
    if any(freed) or (might_pack and seconds > max(LEAST_SECONDS, 4 * known.start(suite.name))):
        yield Advice(
            "auto",
            sum(freed) / 60,
            "device",
            f"{count_of(len(tests), 'test')} of the suite {suite.name} have no devices mark, so "
            f"each takes all of {group.name}: {show_duration(seconds)}, one after another.",
            f'Give the suite {suite.name} devices="auto". One run on real devices then measures '
            "them, and later runs pack them.",
            tuple(test.id for test in tests),
        )


def _seconds_freed(row: Row, memory: int) -> float:
    """Return the test's time, weighted by the share of one card that others could have used.

    Only one card counts, as how many a test touches is known only once "auto" has measured it.
    """
    if not row.peak_memory or 2 * row.peak_memory > memory:
        return 0.0
    return row.seconds * (1 - with_margin(row.peak_memory) / memory)


def _advise_splitting_files(
    tests: Sequence[Test], part: Surveyed, known: Estimates, setting: Setting
) -> Iterator[Advice]:
    """Yield advice for each file in which some tests need whole cards and others only a share."""
    group = part.job.hardware
    files: dict[str, dict[Test, DeviceUse | None]] = {}
    for test in tests:
        if not known.only_skips(test.id) and part.job.suite.isolate != "test":
            files.setdefault(test.file, {})[test] = use_of(test, known, setting)
    for file, uses in files.items():
        needs = {test: demand_for(use, group.reserve) for test, use in uses.items() if use}
        small = {test for test, need in needs.items() if need.devices == 1 and need.memory}
        large = [test for test in uses if test not in small]
        if not small or not large:
            continue
        widest = max(needs.get(test, Demand(group.devices or 1)).devices for test in large)
        seconds = sum(known.test(test.id) for test in small)
        reasons = (f"{test.id.partition('::')[2]} ({_why_large(uses[test])})" for test in large)
        yield Advice(
            "auto",
            widest * seconds / 60,
            "device",
            f"{file} has {count_of(len(small), 'test')} that could share a card, but the file "
            f"runs on whole cards because of: {listing(reasons, most=5)}.",
            "Move those to a file of their own, or mark them with what they need.",
            tuple(test.id for test in large),
        )


def _why_large(use: DeviceUse | None) -> str:
    if use and use.is_valid_for:
        return f"ran out of memory on a shared card, within the last {DOUBTED_RUNS} runs"
    if not use or use.memory == use.of_memory:
        return "not yet measured in a passing run"
    return f"{show_size(use.memory)} on {count_of(use.devices, 'device')}"


class _Measured(NamedTuple):
    """A test's measured use of memory."""

    peak: int
    seconds: float
    device_memory: int
    code: str


def advise_memory(
    results: Sequence[Result], demands: Mapping[tuple[str, str], Demand]
) -> tuple[list[Advice], list[str]]:
    """Return the advice, and the ids of the GPU tests whose memory was never measured.

    `results` must have the latest first. `demands` has today's demand for each test and group.
    """
    ran: dict[str, Demand] = {}
    measured: dict[str, _Measured] = {}
    for row, info, memory in _rows_on_gpus(results):
        demand = demands.get((row.id, row.hardware))
        if demand is None or row.outcome not in PASSING:
            continue
        ran.setdefault(row.id, demand)
        if row.peak_memory:  # A peak of zero may mean that the test ran between two samples.
            latest = measured.setdefault(row.id, _Measured(0, row.seconds, memory, info.code))
            if latest.code == info.code:
                measured[row.id] = latest._replace(peak=max(latest.peak, row.peak_memory))
    # Tests of one file that have the same demand get the same new one,
    # so that they can still share a worker.
    alike: dict[tuple[str, Demand], dict[str, _Measured]] = {}
    for test, measurement in measured.items():
        alike.setdefault((file_of(test), ran[test]), {})[test] = measurement
    advice: list[Advice] = []
    for (file, demand), tests in alike.items():
        advice += _advise_one_mark(file, demand, tests)
    return advice, [test for test in ran if test not in measured]


def _advise_one_mark(file: str, demand: Demand, tests: Mapping[str, _Measured]) -> Iterator[Advice]:
    peak = max(test.peak for test in tests.values())
    whole = max(test.device_memory for test in tests.values())
    enough = ceil(with_margin(peak) / GIB) * GIB
    claim = demand.memory
    too_little = claim is not None and claim < peak
    too_much = enough <= (claim / _WASTEFUL if claim else whole / 2)
    if not (too_little or too_much):
        return
    has = f"claims {show_size(claim)} a device" if claim else "takes whole devices"
    risk = " Tests beside it may run out of memory." if too_little else ""
    arguments = [str(demand.devices)]
    if enough < whole:
        arguments.append(f'memory="{enough // GIB}GiB"')
    if not demand.cpu:
        arguments.append("cpu=False")
    freed = max(0.0, ((claim or whole) - enough) / whole)
    names = (test.partition("::")[2] for test in tests)
    yield Advice(
        "memory",
        sum(test.seconds for test in tests.values()) * demand.devices * freed / 60,
        "device",
        f"{file} {has}, and its measured peak is {show_size(peak)}.{risk}",
        f"Mark {count_of(len(tests), 'test')} there with "
        f"@pytest.mark.devices({', '.join(arguments)}): {listing(names, most=5)}",
        tuple(tests),
    )
