"""Finds the quarantines that match no test, for `audit` and for a whole run.

A run collects only its own tier, so a quarantine that matches nothing in it may be for another.
One is reported only if every file that it could name has been imported.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.advice.findings import Finding
from nox_tiers.plan.job import Part
from nox_tiers.plan.manifest import Manifest
from nox_tiers.plan.quarantines import matches
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import Project
from nox_tiers.wording import closest


def dead_quarantines(
    project: Project, collected: Sequence[tuple[Part, Manifest]], groups_here: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each one. This machine belongs to the hardware groups `groups_here`."""
    ids, imported = _commands_of(project), set[str]()
    for part, manifest in collected:
        ids.update(test.id for test in manifest.tests)
        ids.update(known.id for known in manifest.known_outcomes)
        ids.update(manifest.deselected)
        # Where a path names single tests, the other tests of its file are unknown.
        read_in_part = {file_of(path) for path in part.paths if "::" in path}
        imported.update(set(manifest.imported) - read_in_part)
    test_files = cache(lambda: ProjectFiles(project.root).tests.under("."))
    for quarantine in project.quarantines:
        text = quarantine.test
        if not set(quarantine.hardware or project.hardware).issubset(groups_here):
            text = text.partition("[")[0]  # The test may have other parameters on other hardware.
        if matches(quarantine.test, ids) or matches(text, ids):
            continue
        if _files_that_it_may_name(project, text, test_files()) <= imported:
            near = _likely_meant(quarantine.test, ids)
            remedy = f'did you mean "{near}"?' if near else "correct it in sessions/, or remove it"
            yield Finding("quarantine", quarantine.test, "its Quarantine matches no test", remedy)


def _likely_meant(typed: str, ids: Collection[str]) -> str | None:
    """Return the test of the same file whose name is most like this one, if any is similar."""
    file, _, name = typed.partition("::")
    names = sorted(test.partition("::")[2] for test in ids if file_of(test) == file)
    near = closest(name, names, cutoff=0.7)
    return near and f"{file}::{near}"


def _commands_of(project: Project) -> set[str]:
    jobs = (job for tier in project.tiers.values() for job in jobs_of(project, tier))
    return {job.label(part) for job in jobs for part in job.parts if part.command}


def _files_that_it_may_name(project: Project, text: str, test_files: Sequence[str]) -> set[str]:
    """Return the files in which a test could match."""
    place, *after_wildcard = re.split(r"[*?]", file_of(text))
    if (project.root / place).is_file() and not after_wildcard:
        return {place}
    start = place if after_wildcard else place.rstrip("/") + "/"
    files = {file for file in test_files if file.startswith(start)}
    if not files and not after_wildcard and (project.root / place).is_dir():
        return {place}  # A plugin may collect other kinds of file there.
    return files
