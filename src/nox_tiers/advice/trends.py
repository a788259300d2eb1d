"""Advice from earlier runs: memory marks, flaky tests, and tests that became slower."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil
from statistics import median

from nox_tiers.advice.advice import Advice
from nox_tiers.records.paths import file_of
from nox_tiers.records.result import FAILING, PASSING, Result, Row, RunInfo
from nox_tiers.records.units import GIB, count_of, show_duration, show_size

_HEADROOM, _CONTEXT = 1.2, 0.5 * GIB
_SLOWER, _NOTICEABLE_SECONDS = 1.5, 0.5


def _rows(results: Sequence[Result]) -> Iterator[tuple[Row, RunInfo]]:
    """Those that really ran as they are, in the order of `results`."""
    for result in results:
        runs = {run.info.id: run.info for run in result.runs}
        for row in result.tests:
            if row.attempts and not row.resumed and not row.swapped and row.run in runs:
                yield row, runs[row.run]


def advise_memory(results: Sequence[Result]) -> tuple[list[Advice], int]:
    """From the latest first. Also returns how many GPU tests were never measured."""
    latest: dict[str, Row] = {}
    peaks: dict[str, int] = {}
    capacity: dict[str, int] = {}
    for row, info in _rows(results):
        if row.outcome in PASSING and row.devices and row.devices[0] in info.devices[: info.gpus]:
            latest.setdefault(row.id, row)
            capacity.setdefault(row.id, info.device_memory[info.devices.index(row.devices[0])])
            if row.peak_memory is not None:
                peaks.setdefault(row.id, row.peak_memory)
    alike: dict[tuple[str, int, int], list[Row]] = {}
    for row in latest.values():
        alike.setdefault((file_of(row.id), len(row.devices), row.memory), []).append(row)
    advice = []
    for (file, devices, claim), rows in alike.items():
        if any(row.id not in peaks for row in rows):
            continue
        peak, whole = max(peaks[row.id] for row in rows), capacity[rows[0].id]
        enough = ceil((peak * _HEADROOM + _CONTEXT) / GIB) * GIB
        if 0 < claim < peak or enough <= (claim / 1.5 if claim else whole / 2):
            has = f"claims {show_size(claim)}" if claim else "takes whole devices"
            share = max(0.0, ((claim or whole) - enough) / whole)
            memory = f', memory="{enough // GIB}GiB"' if enough < whole else ""
            advice.append(
                Advice(
                    "memory",
                    sum(row.seconds for row in rows) * devices * share / 60,
                    "device",
                    f"{file} {has}, and its measured peak is {show_size(peak)}.",
                    f"Mark {count_of(len(rows), 'test')} there with "
                    f"pytest.mark.devices({devices}{memory})",
                    tuple(row.id for row in rows),
                )
            )
    return advice, len(latest.keys() - peaks.keys())


def advise_on_history(results: Sequence[Result]) -> Iterator[Advice]:
    """`results` are the latest first."""
    runs: dict[tuple[str, str, str], list[tuple[Row, RunInfo]]] = {}
    for row, info in _rows(results):
        runs.setdefault((row.id, row.suite, row.hardware), []).append((row, info))
    for (test, _, hardware), seen in runs.items():
        yield from _flaky(test, seen)
        times = [
            r.seconds - r.fixture_seconds - r.session_seconds
            for r, _ in seen
            if r.outcome == "passed"
        ]
        if len(times) > 1 and seen[0][0].outcome == "passed":
            usual = median(times[1:])
            if times[0] > max(_SLOWER * usual, usual + _NOTICEABLE_SECONDS):
                finding = (
                    f"{test} took {show_duration(times[0])} on {hardware}, and "
                    f"{show_duration(usual)} in {count_of(len(times) - 1, 'earlier run')}."
                )
                edit = (
                    "Look at what changed since the run before; or, if it is meant, run `nox -s "
                    "timings -- --update`."
                )
                yield Advice("slower", (times[0] - usual) / 60, "test", finding, edit, (test,))


def _flaky(test: str, seen: Sequence[tuple[Row, RunInfo]]) -> Iterator[Advice]:
    """A failure counts only if the same code, in the same tier, also passed."""
    passed = {(info.code, row.tier) for row, info in seen if row.outcome in PASSING}
    flakes = [
        r
        for r, info in seen
        if r.outcome == "flaky" or (r.outcome in FAILING and (info.code, r.tier) in passed)
    ]
    if flakes:
        finding = (
            f"{test} failed, and passed with the same code, in {len(flakes)} of "
            f"{count_of(len(seen), 'run')}."
        )
        edit = f'Mend it. Until then: Quarantine({test!r}, reason="flaky", until="YYYY-MM-DD")'
        yield Advice(
            "flaky",
            sum(row.seconds for row in flakes) / len(seen) / 60,
            "test",
            finding,
            edit,
            (test,),
        )
