"""The data from which timeline.js draws each run.

A run has lanes: one for each device, and one for each kind of work on the host. A track is one
worker's life, and is drawn in the lane of each device that the worker had.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nox_tiers.results.clocks import covered
from nox_tiers.results.page.critical_path import CriticalPath
from nox_tiers.results.page.naming import run_name
from nox_tiers.results.page.rendering import visible
from nox_tiers.results.page.stacking import Block, stack
from nox_tiers.results.result import Activity, EarlierAttempt, Result, Run, Span
from nox_tiers.results.workers import WorkByWorker, WorkerRows
from nox_tiers.terminal_text import one_line
from nox_tiers.units import show_duration, show_size

Data = dict[str, object]

_THINNEST = 0.04  # A track gets at least this share of its lane, so that it can be seen.
_HOST_LANES: dict[Activity, str] = {
    "install": "installs",
    "setup": "setup",
    "fetch": "downloads",
    "lease": "waiting",
    "collect": "collection",
    "spare": "spares",
}


class _Track(NamedTuple):
    """One worker's life, or one span that belongs to no worker."""

    spans: list[Span]
    tests: list[int]  # These are indexes of rows in the result.
    attempts: list[tuple[int, EarlierAttempt]]
    memory: int | None  # Its claim on each device. 0 means all of it, and None means unknown.

    @property
    def interval(self) -> tuple[float, float]:
        return self.spans[0].start, max(span.end for span in self.spans)


def timeline_data(result: Result, paths: Sequence[CriticalPath], work: WorkByWorker) -> list[Data]:
    """Return the runs, the longest first. Each is drawn from its own start, as its clock counts."""
    critical = {id(span) for path in paths for span in path.spans}
    first_began = min((run.info.began for run in result.runs), default=0.0)
    data: list[Data] = []
    for run in sorted((run for run in result.runs if run.spans), key=lambda run: -run.seconds):
        tracks = list(_tracks(result, run, work))
        facts = [show_duration(run.seconds), run.info.machine]
        if (later := run.info.began - first_began) >= 1:
            facts.append(f"began {show_duration(later)} after the first")
        data.append(
            {
                "name": visible(run_name(run.info)),
                "facts": visible(" · ".join(facts)),
                "seconds": max(run.seconds, *(span.end for span in run.spans)),
                "tracks": [_track_data(track, critical) for track in tracks],
                "lanes": list(_lanes(run, tracks)),
            }
        )
    return data


def _tracks(result: Result, run: Run, work_by_worker: WorkByWorker) -> Iterator[_Track]:
    """Yield a run's tracks in order of their starts."""
    grouped: dict[tuple[object, tuple[str, ...]], list[Span]] = {}
    for index, span in enumerate(sorted(run.spans, key=lambda span: span.start)):
        # In a stored result, a worker may have started on no device. That start is its own track.
        grouped.setdefault((span.worker or index, span.devices), []).append(span)
    for (_, devices), spans in grouped.items():
        work = work_by_worker.get((run.info.id, spans[0].worker), WorkerRows())
        tests = work.tests if work.tests and result.tests[work.tests[0]].devices == devices else []
        attempts = [(index, old) for index, old in work.attempts if old.devices == devices]
        claims = {result.tests[index].memory for index in tests}
        claims = claims or {attempt.memory for _, attempt in attempts}
        yield _Track(spans, tests, attempts, 0 if 0 in claims else max(claims, default=None))


def _track_data(track: _Track, critical: set[int]) -> Data:
    first = track.spans[0]
    facts = [first.suite, first.worker, f"claims {show_size(track.memory)}" if track.memory else ""]
    return {
        "facts": visible(" · ".join(filter(None, facts))),
        "tests": track.tests,
        "attempts": [[index, old.start, old.seconds, old.outcome] for index, old in track.attempts],
        "spans": [
            [
                span.activity,
                span.start,
                span.end,
                visible(one_line(span.label)),
                id(span) in critical,
            ]
            for span in track.spans
        ],
    }


def _lanes(run: Run, tracks: Sequence[_Track]) -> Iterator[Data]:
    info = run.info
    host: dict[str, dict[int, _Track]] = {name: {} for name in _HOST_LANES.values()}
    devices: dict[str, dict[int, _Track]] = {device: {} for device in info.devices}
    for index, track in enumerate(tracks):
        first = track.spans[0]
        for device in first.devices:
            devices.setdefault(device, {})[index] = track
        if not first.devices:
            host.setdefault(_HOST_LANES.get(first.activity, "no device"), {})[index] = track
    yield from (_lane(name, members) for name, members in host.items() if members)
    memory = dict(zip(info.devices, info.device_memory, strict=False))
    gpus = set(info.devices[: info.gpus])
    for device, members in devices.items():
        if members or device in gpus:  # An unused GPU is worth showing, and an unused core is not.
            busy = covered(track.interval for track in members.values())
            idle = max(0.0, 1 - busy / run.seconds) if run.seconds else 0.0
            name = f"GPU {device}" if device in gpus and device.isdigit() else device
            yield _lane(name, members, memory.get(device, 0)) | {"idle": f"{idle:.0%} idle"}


def _lane(name: str, members: dict[int, _Track], memory: int = 0) -> Data:
    # A worker that ended before its first test has no row to give its claim, so we guess that.
    guess = min((track.memory for track in members.values() if track.memory), default=0)
    blocks = []
    for track in members.values():
        claim = guess if track.memory is None else track.memory
        share = max(_THINNEST, claim / memory) if claim and memory else 1.0
        blocks.append(Block(*track.interval, share))
    boxes = [
        [index, round(place.top, 4), round(place.height, 4)]
        for index, place in zip(members, stack(blocks), strict=True)
    ]
    return {"name": visible(name), "boxes": boxes}
