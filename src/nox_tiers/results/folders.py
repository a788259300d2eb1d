"""Run folders: reading one, and merging those that jobs and shards left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.records.errors import UserError
from nox_tiers.records.job import JobKey
from nox_tiers.records.outcomes import FAILING
from nox_tiers.records.result import FORMAT, Fault, PartKey, Result, Row, RowKey, Run
from nox_tiers.records.wording import listing
from nox_tiers.results.journal import JOURNAL, read_journal
from nox_tiers.results.storage import read_json
from nox_tiers.results.verdict import judge, judge_events

RESULT = "result.json"


def read_folder(folder: Path) -> Result:
    if folder.is_file() or (folder / RESULT).is_file():
        file = folder if folder.is_file() else folder / RESULT
        return read_json(file, Result, newest=FORMAT, remedy="run this job again")
    if (folder / JOURNAL).is_file():
        return judge_events(read_journal(folder / JOURNAL))
    raise UserError(f"{folder} holds no {RESULT} or {JOURNAL}; give the folder that a run left")


def find_folders(places: Iterable[Path], besides: Path | None = None) -> list[Path]:
    """Each place is a run's folder, or holds some. `besides` holds an earlier merge of them."""
    found = []
    for place in places:
        if place.is_file() or any((place / name).is_file() for name in (RESULT, JOURNAL)):
            found.append(place)
        else:
            inside = {file.parent for name in (RESULT, JOURNAL) for file in place.rglob(name)}
            inside = {each for each in inside if not besides or each.resolve() != besides.resolve()}
            found += sorted(inside) or [place]
    return found


def latest_attempts(results: Sequence[Result]) -> list[Result]:
    """A job that was run again counts once, as it ended last."""

    def began(result: Result) -> float:
        return max((run.info.began for run in result.runs), default=0)

    latest: dict[object, Result] = {}
    for result in sorted(results, key=began):
        latest[frozenset(map(_work_of, result.runs)) or id(result)] = result
    return list(latest.values())


def merge(
    results: Sequence[Result], faults: Sequence[Fault] = (), *, may_be_empty: bool = False
) -> Result:
    kept = latest_attempts(results)
    runs = list({run.info.id: run for result in kept for run in result.runs}.values())
    rows: dict[RowKey, Row] = {}
    for row in (row for result in kept for row in result.tests):
        # Different runs that share a test are no attempts of each other, so a failure stands.
        if row.key not in rows or rows[row.key].outcome not in FAILING | {"not_run"}:
            rows[row.key] = row
    all_faults = [*faults, *_shard_faults(runs), *(f for each in kept for f in each.faults)]
    if any(not result.runs and result.status != "passed" for result in kept):
        all_faults.append(Fault("a result that did not pass has no record of its run"))
    notes = [note for each in kept for note in each.notes]
    held = tuple(dict.fromkeys(line for each in kept for line in each.held))
    all_held = bool(held) and not any(run.info.jobs for run in runs)
    merged = judge(runs, [*rows.values()], all_faults, notes, may_be_empty=may_be_empty or all_held)
    return replace(merged, held=held, swaps=tuple(swap for each in kept for swap in each.swaps))


def _work_of(run: Run) -> object:
    info = run.info
    jobs = frozenset((job.tier, job.suite, job.hardware) for job in info.jobs)
    return jobs, info.shard_id, info.num_shards, info.paths, info.filters


def _shard_faults(runs: Sequence[Run]) -> Iterator[Fault]:
    seen: dict[tuple[JobKey, int], set[int]] = {}
    digests: dict[tuple[PartKey, int], set[str]] = {}
    for run in (run for run in runs if run.info.num_shards > 1):
        total = run.info.num_shards
        for job in run.info.jobs:
            key = JobKey(job.tier, job.suite, job.hardware)
            seen.setdefault((key, total), set()).add(run.info.shard_id)
        for each in (each for each in run.digests if each.digest):
            part = (each.tier, each.suite, each.hardware, each.part)
            digests.setdefault((part, total), set()).add(each.digest)
    for (key, total), ids in seen.items():
        if missing := sorted(set(range(total)) - ids):
            names = listing(f"shard {number}" for number in missing)
            yield Fault(f"{key} in {key.tier} is missing {names} (--shard-id, of {total} shards)")
    for (part, _), different in digests.items():
        if len(different) > 1:
            yield Fault(
                f"the shards of {JobKey(*part[:3])} collected different tests, or split them "
                "differently, so some may be lost; run all shards on the same code and kind of "
                "machine, and keep test ids free of random or host-dependent values"
            )
