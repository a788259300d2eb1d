"""Judging a coverage floor, which --cov-fail-under sets.

A floor is judged once, on the data of all the parts that have the same floor, sources and
configuration. If some data is missing, it is not judged, and a note says why.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from nox_tiers.results.conditions import digest_of
from nox_tiers.results.outcomes import CUT_SHORT, NOT_STARTED
from nox_tiers.results.result import Covered, Fault, Note, Row, Run
from nox_tiers.wording import listing

_NOT_JUDGED = "the coverage floor is not judged"
FLOOR_WAITS = f"{_NOT_JUDGED} here, but by `report`, on the data of all shards and jobs"
_WITHOUT_DATA = NOT_STARTED | CUT_SHORT


def scope_of(owner: str, conditions: object) -> str:
    """Return the key under which data is judged together.

    `owner` names the part that has this floor to itself. It is empty if any job may share it.
    """
    return f"{owner}#{digest_of(conditions)}"


def _is_shared(scope: str) -> bool:
    return not scope.partition("#")[0]


def judge_floors(run: Run, rows: Sequence[Row]) -> Iterator[Fault | Note]:
    """Judge the floors of one run as it ends, unless other runs have some of the data."""
    for covered in run.coverage:
        if _needs_other_runs(run, covered):
            yield Note(FLOOR_WAITS)
        else:
            yield from _judge([(run, covered)], rows)


def judge_joined_floors(
    runs: Sequence[Run], rows: Sequence[Row], held_suites: Collection[str]
) -> Iterator[Fault | Note]:
    """Judge the floors that the runs could not judge by themselves."""
    by_scope: dict[tuple[str, str], list[tuple[Run, Covered]]] = {}
    for run in runs:
        for covered in run.coverage:
            tier = covered.parts[0][0]
            by_scope.setdefault((tier, covered.scope), []).append((run, covered))
    for (_, scope), shares in by_scope.items():
        if not any(_needs_other_runs(*share) for share in shares):
            continue
        suites = {part[1] for _, covered in shares for part in covered.parts}
        # A part's own floor needs only its own suite. A floor for all jobs needs every suite.
        missing_suites = held_suites if _is_shared(scope) else suites.intersection(held_suites)
        if missing_suites:
            yield Note(f"{_NOT_JUDGED}, since some steps did not run")
        else:
            yield from _judge(shares, rows)


def _needs_other_runs(run: Run, covered: Covered) -> bool:
    has_other_sizes = any(part.elsewhere for part in run.digests if part.key in covered.parts)
    has_other_steps = bool(run.info.step) and _is_shared(covered.scope)
    return run.info.num_shards > 1 or has_other_sizes or has_other_steps


def _judge(shares: Sequence[tuple[Run, Covered]], rows: Sequence[Row]) -> Iterator[Fault | Note]:
    first = shares[0][1]
    if reason := _why_incomplete(shares, rows):
        yield Note(f"{_NOT_JUDGED}, since {reason}")
        return
    percent = _percent([covered for _, covered in shares])
    # This rounds as coverage.py does, which never rounds 99.99 up to meet a floor of 100.
    rounded = percent if first.floor == 100 else round(percent, first.precision)
    if rounded < first.floor:
        suites = dict.fromkeys(part[1] for _, covered in shares for part in covered.parts)
        where = listing(suites, most=3)
        message = (
            f"the coverage from {where} is {percent:.2f}%, under its floor of {first.floor:g}%"
        )
        yield Fault(f"{message}; add tests, or lower --cov-fail-under", part=first.parts[0])


def _why_incomplete(shares: Sequence[tuple[Run, Covered]], rows: Sequence[Row]) -> str | None:
    parts = {part for _, covered in shares for part in covered.parts}
    for run, covered in shares:
        left_tests_out = any(part.held for part in run.digests if part.key in parts)
        if left_tests_out or (run.info.held and _is_shared(covered.scope)):
            return "selection left tests out"
    measured = {run.info.id for run, _ in shares}
    for row in (row for row in rows if row.part_key in parts):
        outcomes = {row.outcome, *(attempt.outcome for attempt in row.earlier)}
        ran_elsewhere = row.resumed or (row.attempts and row.run not in measured)
        if ran_elsewhere or outcomes & _WITHOUT_DATA:
            return f"there is no data for {row.id}"
    return None


def _percent(shares: Sequence[Covered]) -> float:
    """Return the coverage of the runs together. A line is missing only if all missed it."""
    totals: dict[str, int] = {}
    missing: dict[str, set[str]] = {}
    for covered in shares:
        for file, total in covered.totals.items():
            missed_here = set(covered.missing.get(file, ()))
            totals[file] = total
            missing[file] = missing.get(file, missed_here) & missed_here
    total = sum(totals.values())
    if not total:
        return 100.0 if totals else 0.0
    return 100 * (total - sum(map(len, missing.values()))) / total
