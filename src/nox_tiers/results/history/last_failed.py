"""Keeping the list of failed tests that --lf runs again.

pytest's own list will not do, because it knows only one job, and no commands or crashes.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from nox_tiers.errors import UserError
from nox_tiers.plan.job import JobKey
from nox_tiers.project.paths import Scope
from nox_tiers.project.specs import STATE_FOLDER
from nox_tiers.results.agreement import arguments_of
from nox_tiers.results.outcomes import DID_NOT_RUN, FAILING, NOT_STARTED, Outcome
from nox_tiers.results.result import Result, Run
from nox_tiers.secrets.hiding import selectable_path, stored_ids
from nox_tiers.storage import read_json, to_json, write_whole

_FILE = f"{STATE_FOLDER}/last-failed.json"


@dataclass
class LastFailed:
    """The format of last-failed.json."""

    format: int = 1
    # An earlier release listed the failures by suite alone.
    failed: dict[str, list[str]] = field(default_factory=dict)
    # The failures are now listed by tier, then by suite, and then by hardware group.
    jobs: dict[str, dict[str, dict[str, list[str]]]] = field(default_factory=dict)

    def of(self, job: JobKey) -> list[str]:
        of_job = self.jobs.get(job.tier, {}).get(job.suite, {}).get(job.hardware, ())
        return [*self.failed.get(job.suite, ()), *of_job]


def read_failed(root: Path) -> LastFailed:
    if not (root / _FILE).exists():
        return LastFailed()
    return read_json(root / _FILE, LastFailed, newest=1, remedy="delete it, or leave out --lf")


def remember_failed(root: Path, result: Result, *, was_lf: bool) -> None:
    """Update the list with a run's result.

    A failure is forgotten only when its own job has run the test again, or found that it is gone.
    """
    with suppress(OSError), FileLock((root / _FILE).with_suffix(".lock"), timeout=2):
        try:
            stored = read_failed(root)
        except UserError:
            stored = LastFailed()
        before = to_json(stored)
        _update(stored, result, was_lf)
        if to_json(stored) != before:
            write_whole(root / _FILE, to_json(stored))


def _update(stored: LastFailed, result: Result, was_lf: bool) -> None:
    [run] = result.runs
    outcomes: dict[tuple[str, ...], dict[str, Outcome]] = {}
    for row in result.tests:
        outcomes.setdefault(row.job_key, {})[row.id] = row.outcome
    faulty_parts = {fault.part for fault in result.faults}
    searched = Scope(map(selectable_path, run.info.paths))
    # These outcomes keep a test on the list. A skip does so only under --lf.
    undecided = DID_NOT_RUN if was_lf else NOT_STARTED
    for job in run.info.jobs:
        key = JobKey(*job.key)
        rows, listed = outcomes.get(key, {}), stored.of(key)
        spelling = stored_ids([*rows, *listed])
        ran_again = {spelling(test): outcome not in undecided for test, outcome in rows.items()}
        collected = {part.part for part in run.digests if part.key[:3] == key} >= job.parts.keys()
        saw_every_test = collected and not _may_hide_tests(run, was_lf)
        remaining = set()
        for test in listed:
            is_gone_if_absent = saw_every_test and searched.has_test(selectable_path(test))
            if not ran_again.get(spelling(test), is_gone_if_absent):
                remaining.add(test)
        of_suite = stored.failed.pop(job.suite, [])
        if still_of_suite := [test for test in of_suite if test in remaining]:
            stored.failed[job.suite] = still_of_suite
        failed = remaining.difference(of_suite)
        failed.update(test for test, outcome in rows.items() if outcome in FAILING)
        failed.update(label for index, label in job.parts.items() if (*key, index) in faulty_parts)
        by_hardware = stored.jobs.setdefault(job.tier, {}).setdefault(job.suite, {})
        by_hardware[job.hardware] = sorted(failed)


def _may_hide_tests(run: Run, was_lf: bool) -> bool:
    """Return whether a test may still exist, although this run has no row for it."""
    arguments = arguments_of(run.info)
    return (
        bool(run.info.filters)
        or run.info.num_shards > 1
        or (bool(arguments) and not was_lf)
        or any(part.held for part in run.digests)
        or any(word.startswith(("--ignore", "--deselect")) for word in arguments)
    )
