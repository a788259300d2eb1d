"""Decides whether a change gives a job a reason to run, and matches files against `sources`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nox_tiers.plan.job import Job, JobKey
from nox_tiers.project.paths import PathIndex, covers, fixed_part, folders_above


@dataclass(frozen=True)
class Changes:
    """What differs from the base branch. `changes_since` fills in the last three fields."""

    files: PathIndex | None = None  # This is None if git cannot tell, or was not asked.
    doubt: str = ""  # If git cannot tell what changed, this says why.
    everything: str = ""  # If every mandatory job must run whatever changed, this says why.
    merge_base: str = ""  # The changes are counted from this commit.
    # For each job whose tests' files changed, or import one that did, this has the reason to show.
    own: Mapping[JobKey, str] = field(default_factory=dict)
    # For each tier, this has the changed files that no declaration settles.
    unclaimed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For each job that selection by usage may not narrow, this has the reason to show.
    whole: Mapping[JobKey, str] = field(default_factory=dict)


class Decision(NamedTuple):
    """Whether a job runs, and why."""

    runs: bool
    reason: str


def decide_job(job: Job, changes: Changes) -> Decision:
    """Decide whether the changes run a job, without regard to the jobs that wait for it."""
    if job.optional:
        return _decide_optional(job, changes)
    if changes.everything or changes.files is None:
        return Decision(True, changes.everything or changes.doubt)
    if reason := changes.whole.get(job.key):
        return Decision(True, reason)
    if not job.sources:
        return Decision(True, "it names no sources, so it always runs")
    if file := first_match(job.sources, changes.files):
        return Decision(True, f"{file} changed, one of its sources")
    if reason := changes.own.get(job.key):
        return Decision(True, reason)
    if (unclaimed := changes.unclaimed.get(job.tier.name)) and job.tier.unclaimed == "run":
        return Decision(True, f"{unclaimed[0]} changed, which no suite claims")
    return Decision(False, "none of its sources changed")


def _decide_optional(job: Job, changes: Changes) -> Decision:
    if job.tier.on == "schedule":
        return Decision(True, "it is optional, and this tier is scheduled")
    if job.own_sources and changes.doubt:
        return Decision(True, changes.doubt)
    if changes.files and (file := first_match(job.own_sources, changes.files)):
        return Decision(True, f"{file} changed, one of this target's own sources")
    return Decision(False, "it is optional")


def first_match(sources: Sequence[str], files: PathIndex) -> str | None:
    return next(matches(sources, files), None)


def matches(sources: Sequence[str], files: PathIndex) -> Iterator[str]:
    """Yield the files that a list of `sources` names.

    A later entry overrides an earlier one, as in .gitignore. A list that has only exclusions, which
    begin with "!", names every other file.
    """
    if sources and all(source.startswith("!") for source in sources):
        sources = [".", *sources]
    exclusions = [(index, path[1:]) for index, path in enumerate(sources) if path.startswith("!")]
    for index, source in enumerate(sources):
        if source.startswith("!"):
            continue
        excluded = [path for position, path in exclusions if position > index]
        # git reports a change inside a submodule as a change to the submodule's folder.
        submodules = (folder for folder in folders_above(fixed_part(source)) if folder in files)
        for file in (*files.under(source), *submodules):
            if not any(covers(path, file) for path in excluded):
                yield file
