"""Checking that several runs had the same conditions, so that their rows may be joined."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePosixPath

from nox_tiers.results.conditions import (
    Aspect,
    Conditions,
    Installed,
    in_words,
    significant_arguments,
)
from nox_tiers.results.result import PartKey, Run, RunInfo
from nox_tiers.wording import listing

# These aspects differ from job to job, so they are compared only between runs of the same part.
_OF_A_PART: tuple[Aspect, ...] = ("arguments", "declaration", "python", "packages")
# A run learns these aspects only when it collects a part.
INSTALLED: tuple[Aspect, ...] = ("python", "packages")


def arguments_of(run: RunInfo) -> tuple[str, ...]:
    """Return the arguments that can change an outcome. Paths, -k and -m only narrow a run."""
    return tuple(significant_arguments([*run.addopts.split(), *run.pytest_args], run.swaps))


def conditions_by_part(runs: Sequence[Run]) -> list[dict[PartKey, Conditions]]:
    """Return the conditions of each part, for each run.

    A file that any of the runs wrote is not counted, so a test's output cannot make an earlier
    failure look outdated. `disagreements` is stricter.
    """
    written = {entry for run in runs for entry in run.written}
    by_run = []
    for run in runs:
        shared = _of_whole_run(run.info, written)
        installed = {part.key: part.installed for part in run.digests}
        by_part = {}
        for job in run.info.jobs:
            for index in job.parts:
                key, declaration = (*job.key, index), job.declarations.get(index, "")
                found = installed.get(key) or Installed()
                by_part[key] = replace(
                    shared, declaration=declaration, python=found.python, packages=found.packages
                )
        by_run.append(by_part)
    return by_run


def _created_by(run: Run) -> set[str]:
    """Return what the run wrote that did not exist when it began.

    An entry that ends in "/" stands for a folder with too many files to list them one by one.
    """
    at_start = run.info.data or {}
    folders = {f"{folder}/" for entry in at_start for folder in PurePosixPath(entry).parents}
    return set(run.written).difference(at_start, folders)


def _of_whole_run(info: RunInfo, outputs: Collection[str]) -> Conditions:
    folders = tuple(entry for entry in outputs if entry.endswith("/"))
    data = info.data and {
        entry: digest
        for entry, digest in info.data.items()
        if entry not in outputs and not entry.startswith(folders)
    }
    return Conditions(info.code, data, arguments_of(info))


def disagreements(runs: Sequence[Run]) -> Iterator[str]:
    """Yield a phrase for each difference between the runs that keeps their rows from joining."""
    # Each step of a build may have its own image, with its own generated files. So other code
    # counts as a difference between steps only if the commit differs too.
    steps = [run.info for run in runs if run.info.step and run.info.commit]
    if len({info.commit for info in steps}) > 1 and len({info.code for info in steps}) > 1:
        yield _describe_other_code(steps)
    # Files that a run created are its output, and are not compared. A file that existed before and
    # changed during the run is compared, since someone may have edited it after a test had read it.
    created = {entry for run in runs for entry in _created_by(run)}
    local_runs: list[tuple[RunInfo, Conditions]] = []
    by_job: dict[Hashable, list[tuple[RunInfo, Conditions]]] = {}
    by_part: dict[PartKey, list[tuple[RunInfo, Conditions]]] = {}
    for run, of_parts in zip(runs, conditions_by_part(runs), strict=True):
        of_run = run.info, _of_whole_run(run.info, created)
        if not run.info.step:
            local_runs.append(of_run)
        for job in run.info.jobs:
            by_job.setdefault(job.key, []).append(of_run)
        for part in run.digests:
            if part.key in of_parts:
                by_part.setdefault(part.key, []).append((run.info, of_parts[part.key]))
    yield from _differences(local_runs, ignoring=_OF_A_PART)
    for must_agree in (*by_job.values(), *by_part.values()):
        yield from _differences(must_agree)


def _differences(
    runs: Sequence[tuple[RunInfo, Conditions]], ignoring: tuple[Aspect, ...] = ()
) -> Iterator[str]:
    for (one, first), (other, second) in pairwise(runs):
        if first.code != second.code:
            yield _describe_other_code([one, other])
        elif words := in_words(first, second, (*ignoring, *ignored_between(one, other))):
            yield words


def ignored_between(one: RunInfo, other: RunInfo) -> tuple[Aspect, ...]:
    """Return the aspects that are not compared between these two runs.

    A job of a build has a clean checkout. An untracked file there, such as a credentials file,
    belongs to its machine and not to the project.
    """
    return ("data",) if one.step and other.step else ()


def neighbouring_modules(runs: Iterable[Run]) -> list[dict[str, str]]:
    """Return the digests of the modules that each part imported from beside the project."""
    return [part.outside for run in runs for part in run.digests]


def changed_files(digests: Iterable[Mapping[str, str]]) -> Iterator[str]:
    """Yield a phrase for each file that has different digests in these mappings."""
    first: dict[str, str] = {}
    for by_file in digests:
        for file, digest in by_file.items():
            if first.setdefault(file, digest) != digest:
                yield f"the code has changed, in {file}"


def _describe_other_code(runs: Sequence[RunInfo]) -> str:
    commits = list(dict.fromkeys(run.commit for run in runs if run.commit))
    if len(commits) > 1:
        return f"the code has changed between the commits {listing(commits)}"
    if commits:
        return f"the code has changed, though the commit is still {commits[0]}"
    return "the code has changed"
