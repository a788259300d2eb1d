"""The checks of `audit --quick`, which need only paths and declarations, and import no test."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.advice.findings import Finding
from nox_tiers.plan import fit
from nox_tiers.plan.changes.changed_files import files_of
from nox_tiers.plan.changes.ownership import Ownership
from nox_tiers.plan.job import Job
from nox_tiers.plan.resolving import suites_of
from nox_tiers.project import checks
from nox_tiers.project.paths import PathIndex
from nox_tiers.project.specs import Project
from nox_tiers.units import count_of
from nox_tiers.wording import listing


def audit_paths(project: Project, jobs: Sequence[Job], files: ProjectFiles) -> Iterator[Finding]:
    covered = {file for job in jobs for file in files.tests_of(job.parts)}
    for file in files.tests.under("."):
        if file not in covered and not files.is_helper(file):
            remedy = "add it to a suite's paths="
            yield Finding("unselected", file, "it is in no job's paths", remedy)
    yield from _optional_groups(project, jobs)
    yield from _dead_sources(project)
    yield from _missing_sources(project, jobs, files)
    for quarantine in project.quarantines:
        if quarantine.until < date.today():
            problem = f"its quarantine ended on {quarantine.until} ({quarantine.reason})"
            remedy = "remove the Quarantine, or give it a later date"
            yield Finding("quarantine", quarantine.test, problem, remedy)


def unclaimed_files(project: Project) -> dict[str, list[str]]:
    """Return, for each tier that selects by changed files, the files that no suite claims.

    Those are the tiers of pull requests and any with unclaimed="warn", or else every tier.
    """
    tiers = [tier.name for tier in project.tiers.values() if tier.on == "pull_request"]
    tiers += [tier.name for tier in project.tiers.values() if tier.unclaimed == "warn"]
    claims, files = Ownership(project), PathIndex(files_of(project.root))
    return {tier: claims.unclaimed(tier, files) for tier in dict.fromkeys(tiers or project.tiers)}


def audit_unclaimed(project: Project, unclaimed: Mapping[str, Sequence[str]]) -> Iterator[Finding]:
    """Yield a finding for each unclaimed file whose change would run no test in some tier."""
    tier_of = {
        file: tier
        for tier, files in unclaimed.items()
        if project.tiers[tier].unclaimed == "warn"
        for file in files
    }
    for file, tier in tier_of.items():
        problem = f"no suite claims it, so its change runs nothing in {tier}"
        remedy = "add it to a suite's sources=, or to the tier's ignore= if no test needs it"
        yield Finding("unclaimed", file, problem, remedy)


def is_mandatory(job: Job) -> bool:
    return not job.optional and job.tier.on != "schedule"


def _optional_groups(project: Project, jobs: Sequence[Job]) -> Iterator[Finding]:
    for name, group in project.hardware.items():
        there = [job for job in jobs if job.hardware.name == name]
        if there and group.accelerator and not any(map(is_mandatory, there)):
            suites = listing(dict.fromkeys(f"{job.suite.name} in {job.tier.name}" for job in there))
            problem = (
                f"nothing mandatory runs on {fit.describe_group(group)}, only "
                f"{count_of(len(there), 'optional or scheduled job')}: {suites}"
            )
            unscheduled = (tier.name for tier in project.tiers.values() if tier.on != "schedule")
            tier = next(unscheduled, "...")
            remedy = (
                "add a short smoke suite to a tier that runs before or on merge: "
                f'Suite("{name}-smoke", paths=[...], tiers=["{tier}"], hardware=["{name}"])'
            )
            yield Finding("optional_only", name, problem, remedy)


def _dead_sources(project: Project) -> Iterator[Finding]:
    owners = [(tier.name, tier.sources) for tier in project.tiers.values()]
    for suite in suites_of(project).values():
        owners.append((suite.name, suite.sources))
        owners += [(suite.name, target.sources) for target in suite.hardware]
    for owner, sources in owners:
        for path in (source.removeprefix("!") for source in sources):
            if not checks.exists(project.root, path):
                problem = f"it is in the sources= of {owner}, but matches no file"
                yield Finding("sources", path, problem, checks.nearest(project.root, path))


def _missing_sources(
    project: Project, jobs: Sequence[Job], files: ProjectFiles
) -> Iterator[Finding]:
    """Yield a finding for each module that a suite's tests import, but its sources lack."""
    claims = Ownership(project)
    # Jobs of one suite that have the same sources give the same findings, so the first will do.
    alike = {(job.suite.name, job.own_sources): job for job in reversed(jobs) if not job.optional}
    for job in alike.values():
        if not job.sources:
            continue
        tests = files.tests_of(job.parts)
        modules = {module: test for test in tests for module in files.imported_by(test)}
        left_out = claims.left_out(job, PathIndex(modules))
        for module, test in sorted(modules.items()):
            if module in left_out:
                problem = f"{test} imports it, but it is not in the sources= of {job.suite.name}"
                remedy = f'add "{module}" to the sources= of that suite'
                yield Finding("sources", module, problem, remedy)
