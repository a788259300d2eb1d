"""Splits a part's tests over shards. Every machine must compute the same split."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Job
from nox_tiers.plan.learned_demands import Setting, learned_demands
from nox_tiers.plan.manifest import Demand, Test
from nox_tiers.project.specs import HardwareSpec, SuiteSpec

_WEIGHT_WITHOUT_DEVICES = 0.25
# Files are cut only if the slowest shard then takes less than this fraction of its time.
_WORTH_A_CUT = 0.98


class Piece(NamedTuple):
    """Tests that go to one shard together. Their cost is their seconds times their weights."""

    cost: float
    ids: list[str]


class Weighted(NamedTuple):
    """A test, with the number of devices that it keeps busy, which may be a fraction."""

    test: Test
    weight: float


class _File(NamedTuple):
    """One file's tests, as the smallest pieces into which the file may be cut."""

    atoms: list[Piece]  # Each is one test, or one test group.
    setup: float  # Every shard that gets a piece of the file pays this for its fixtures.
    measured: bool


def assign_shards(
    job: Job,
    tests: Sequence[Test],
    demands: Mapping[str, Demand],
    estimates: Estimates,
    total: int,
    offset: int,
    setting: Setting,
) -> dict[str, int]:
    """Return the shard of each test that is in `demands`.

    Shard numbers are rotated by `offset`. Parts have different offsets, so that the largest piece
    of every part does not go to the same shard.
    """
    tests = [test for test in tests if test.id in demands]
    if job.suite.ordered:
        return {test.id: offset % total for test in tests}
    if job.suite.shard_by == "hash":
        return {test.id: test.hashed_shard % total for test in tests}
    if job.suite.learns_devices and job.hardware.accelerator:
        demands = {**demands, **learned_demands(tests, job, estimates, setting)}
    weighted = [Weighted(test, weight_of(demands[test.id], job.hardware)) for test in tests]
    shard_of: dict[str, int] = {}
    for number, shard in enumerate(split_by_time(weighted, job.suite, estimates, total)):
        shard_of |= dict.fromkeys(shard.ids, (number + offset) % total)
    return shard_of


def weight_of(demand: Demand, group: HardwareSpec) -> float:
    """Return how many devices' worth a demand takes.

    This goes by the group's declared memory, since the shards' real machines may differ.
    """
    if not demand.devices:
        return _WEIGHT_WITHOUT_DEVICES
    if group.accelerator and group.share and group.memory and demand.memory:
        return demand.devices * (demand.memory / group.memory)
    return float(demand.devices)


def split_by_time(
    tests: Sequence[Weighted], suite: SuiteSpec, estimates: Estimates, total: int
) -> list[Piece]:
    """Return each shard's cost and test ids. The order of `tests` makes no difference."""
    files = _group_by_file(tests, estimates)
    best = _deal([_piece_of(file) for file in files], total)
    if not suite.split:
        return best
    mean = sum(shard.cost for shard in best) / total
    # Try ever smaller pieces. Each piece of a cut file sets up the file's fixtures again, which the
    # mean does not count. So the second try lets a piece cost the mean plus its fixtures.
    for size, setups in ((mean, 0), (mean, 1), (mean / 2, 0), (mean / 4, 0)):
        goal = _WORTH_A_CUT * max(best).cost
        if goal <= mean:  # Not even a perfect split would gain enough.
            break
        pieces = [piece for file in files for piece in _cut(file, size + setups * file.setup)]
        shards = _deal(pieces, total)
        if max(shards).cost < goal:
            best = shards
    return best


def _group_by_file(tests: Sequence[Weighted], estimates: Estimates) -> list[_File]:
    file_of_group: dict[str, str] = {}  # A test group that spans files counts as part of the first.
    by_file: dict[str, dict[str, list[Weighted]]] = {}
    for weighted in sorted(tests, key=lambda weighted: weighted.test.id):
        test, file = weighted.test, weighted.test.file
        if test.test_group:
            file = file_of_group.setdefault(test.test_group, file)
        by_file.setdefault(file, {}).setdefault(test.test_group or test.id, []).append(weighted)
    files = []
    for file, groups in by_file.items():
        atoms, widest = [], 0.0
        for members in groups.values():
            cost = sum(estimates.test(test.id) * weight for test, weight in members)
            atoms.append(Piece(cost, [test.id for test, _ in members]))
            widest = max(widest, *(weight for _, weight in members))
        ids = [test_id for atom in atoms for test_id in atom.ids]
        files.append(_File(atoms, estimates.setup(file) * widest, estimates.are_measured(ids)))
    return files


def _piece_of(file: _File, start: int = 0, stop: int | None = None) -> Piece:
    atoms = file.atoms[start:stop]
    ids = [test_id for atom in atoms for test_id in atom.ids]
    return Piece(file.setup + sum(atom.cost for atom in atoms), ids)


def _cut(file: _File, most: float) -> list[Piece]:
    """Cut a file into even pieces, each costing roughly `most` or less.

    A file with no timings stays whole.
    """
    elapsed = [0.0, *accumulate(atom.cost for atom in file.atoms)]
    if not file.measured or not most > file.setup or file.setup + elapsed[-1] <= most:
        return [_piece_of(file)]
    # A piece's tests should take at least as long as the fixtures that it has to set up again.
    count = min(len(file.atoms), ceil(elapsed[-1] / max(most - file.setup, file.setup) - 1e-9))
    cuts = {0, len(file.atoms)}
    for step in range(1, count):  # Cut between the two tests that are nearest to each even share.
        ideal = elapsed[-1] * step / count
        after = bisect_left(elapsed, ideal)
        cuts.add(min(max(after - 1, 0), after, key=lambda cut: abs(elapsed[cut] - ideal)))
    return [_piece_of(file, start, stop) for start, stop in pairwise(sorted(cuts))]


def _deal(pieces: Sequence[Piece], total: int) -> list[Piece]:
    """Deal the pieces out, the largest first, each to the shard that has the least so far."""
    # This is a heap of each shard's cost, its count of pieces, and its number.
    loads = [(0.0, 0, shard) for shard in range(total)]
    ids: list[list[str]] = [[] for _ in range(total)]
    for piece in sorted(pieces, key=lambda piece: (-piece.cost, piece.ids[0])):
        load, count, shard = loads[0]
        heapq.heapreplace(loads, (load + piece.cost, count + 1, shard))
        ids[shard] += piece.ids
    costs = {shard: load for load, _, shard in loads}
    return [Piece(costs[shard], ids[shard]) for shard in range(total)]
