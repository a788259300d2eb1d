"""Says which jobs a changed file belongs to, and which files no declaration settles.

A file is settled if a declaration says which suites need it: `sources`, a `!` in any `sources`, or
the tier's `ignore`. The Python files of tests are settled too, since their imports can be followed.
A change to any other file runs every mandatory suite.
"""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from nox_tiers.plan.changes import own_paths
from nox_tiers.plan.changes.changed_files import differences_since
from nox_tiers.plan.changes.decisions import Changes, first_match, matches
from nox_tiers.plan.changes.own_paths import OwnPaths, is_for_tests
from nox_tiers.plan.changes.redeclared import redeclared
from nox_tiers.plan.job import Job
from nox_tiers.plan.resolving import every_job_of, with_included
from nox_tiers.project.paths import PathIndex, Scope, fixed_part
from nox_tiers.project.specs import COMMITTED_TIMINGS, HardwareSpec, Project, TierSpec
from nox_tiers.usage.importers import Importers, Lead

_MOST_SHOWN = 12

HasMachines = Callable[[HardwareSpec], bool]


def changes_since(
    project: Project,
    bases: Sequence[str],
    tiers: Collection[str],
    root: Path | None = None,
    has_machines: HasMachines | None = None,
) -> Changes:
    """Return what git says has changed, and what that means for the jobs of these tiers.

    `root` is the project's folder in the checkout, if it runs from a copy in an image.
    """
    root = root or project.root
    changes = differences_since(root, bases)
    if changes.files is None:
        return changes
    by_suite = redeclared(project, root, changes.merge_base, changes.files.under("sessions"))
    ownership = Ownership(project, root, has_machines)
    files = ownership.with_links(changes.files.under("."))
    own, whole = {}, {}
    for tier in tiers:
        jobs = ownership.jobs_of(tier)
        for job, file, lead in ownership.own_changes(tier, jobs, files):
            own[job.key] = _in_words(file, lead)
        for job in jobs:
            if reason := by_suite.get(job.suite.name) or ownership.why_whole(job, files):
                whole[job.key] = reason
    unclaimed = {tier: ownership.unclaimed(tier, files) for tier in tiers}
    return replace(changes, files=files, own=own, whole=whole, unclaimed=unclaimed)


def ignore_for(tier: TierSpec, files: Sequence[str]) -> str:
    """Return the `ignore=` that would settle these files. For many, it names their top folders."""
    if len(files) > _MOST_SHOWN:
        files = list(dict.fromkeys("".join(file.partition("/")[:2]) for file in files))
    return f"ignore={json.dumps([*tier.ignore, *map(glob.escape, files)], ensure_ascii=False)}"


def _in_words(file: str, lead: Lead) -> str:
    if lead.doubt:
        return f"{lead.changed} changed, and the imports of {lead.doubt} cannot be worked out"
    if file != lead.changed:
        return f"{lead.changed} changed, which {file} imports or names"
    return f"{file} changed, which is among its tests' files or is named in its declaration"


class Ownership:
    """Says which jobs any set of changed files belongs to. It reads the checkout only as needed."""

    def __init__(
        self, project: Project, root: Path | None = None, has_machines: HasMachines | None = None
    ) -> None:
        """In a build, `has_machines` says which groups run. Other groups' suites settle no file."""
        self._has_machines = has_machines or (lambda _: True)
        self._project, self._root = project, root or project.root
        self._paths = OwnPaths(self._root)
        self.jobs_of = cache(lambda tier: every_job_of(project, project.tiers[tier]))

    def with_links(self, files: Collection[str]) -> PathIndex:
        """Return the changed files, and every other name that a symbolic link gives to one."""
        index = PathIndex(files)
        if not files:
            return index
        aliases = []
        for link, target in self._links.items():
            aliases += [link + file.removeprefix(target) for file in index.under(target)]
        return PathIndex([*files, *aliases])

    def why_whole(self, job: Job, files: PathIndex) -> str:
        """Return why these changed files may affect every test of the job, or "" if they do not."""
        for tier in with_included(job.tier.name, self._project.tiers):
            if file := first_match(self._project.tiers[tier].sources, files):
                return f"{file} changed, a source of all of {tier}"
        if file := first_match(self._paths.environment_inputs(job.environment), files):
            return f"{file} changed, which its environment is built from"
        for file in self._paths.configuration(job):
            if file in files:
                return f"{file} changed, which all its tests are run with"
        return ""

    def why_not_by_usage(self, job: Job, changed: Sequence[str]) -> str:
        """Return why these files run all the job's tests whatever a record of usage says, or ""."""
        files = self.with_links(changed)
        if reason := self.why_whole(job, files):
            return reason
        # The record shows which tests opened a file, but not whether something was built from it.
        # So data that no suite claims runs every test, unless it lies among the tests.
        if unclaimed := self._running_everything(job.tier, files):
            mandatory = (other for other in self.jobs_of(job.tier.name) if not other.optional)
            tests = [path for other in mandatory for path in self._paths.tests(other)]
            test_data = set(filter(is_for_tests, matches(tests, files)))
            for file in unclaimed:
                if not file.endswith(".py") and file not in test_data:
                    return f"{file} changed, which no suite claims"
        return ""

    def first_affecting(self, job: Job, changed: Sequence[str]) -> str:
        """Return the first of these files that would run the job under select="paths", or ""."""
        files = PathIndex(changed)
        if job.sources:
            running = [*matches(job.sources, files), *self._running_everything(job.tier, files)]
        else:
            running = sorted(set(changed).difference(matches(job.tier.ignore, files)))
        if running:
            return running[0]
        own_changes = self.own_changes(job.tier.name, [job], files)
        return next((lead.changed for _, _, lead in own_changes), "")

    def _running_everything(self, tier: TierSpec, files: PathIndex) -> list[str]:
        return self.unclaimed(tier.name, files) if tier.unclaimed == "run" else []

    def own_changes(
        self, tier: str, jobs: Sequence[Job], files: PathIndex
    ) -> Iterator[tuple[Job, str, Lead]]:
        """Yield each job whose own files have changed, or import a file that has.

        With the job come the first such file of its own, and the change that this leads to.
        Imports are followed only to tests' files, sessions/ and ignored modules. For the code
        under test, `sources` decide which jobs run.
        """
        followed = {file for file in files.under(".") if self._is_among_tests(file)}
        followed.update(self._declaring_files.intersection(files.under("sessions")))
        # `ignore` says that no test needs a file, but a test that imports it shows otherwise.
        ignored = matches(self._project.tiers[tier].ignore, files)
        followed.update(file for file in ignored if file.endswith(".py"))
        leads = self._importers.leading_to(sorted(followed)) if followed else {}
        importing = PathIndex(leads)
        for job in jobs:
            paths = self._paths.code(job)
            if file := first_match(paths, files):
                yield job, file, Lead(file)
            elif file := first_match(paths, importing):
                yield job, file, leads[file]

    def unclaimed(self, tier: str, files: PathIndex) -> list[str]:
        """Return those of the files that no declaration settles for this tier."""
        jobs = [job for job in self.jobs_of(tier) if not job.optional]
        if not any(job.sources for job in jobs):
            return []  # Every job runs in any case.
        jobs = [job for job in jobs if self._has_machines(job.hardware)]
        declared = {job.sources for job in jobs if job.parts or job.suite.includes}
        declared.update(self._tier_sources(tier), [self._project.tiers[tier].ignore])
        settled = {file for paths in declared for file in matches(paths, files)}
        settled.update(matches(self._exclusions, files))
        # Of the files in a suite's paths, only test code is settled. Nothing shows which other
        # suites need the data there, or any of the project's own code that lies beside the tests.
        tests = {path for job in jobs for path in self._paths.tests(job)}
        settings = own_paths.settings_for(tests)  # `why_whole` runs the jobs that use these.
        for file in matches([*tests, *own_paths.conftests_for(tests)], files):
            if is_for_tests(file) and (file.endswith(".py") or file in settings):
                settled.add(file)
        # What a change to a declaration affects is worked out by comparing the two versions.
        settled.update(self._declaring_files, [COMMITTED_TIMINGS], own_paths.SETTINGS)
        return [file for file in files.under(".") if file not in settled]

    def left_out(self, job: Job, modules: PathIndex) -> set[str]:
        """Return those of the modules, which the job's tests import, that its `sources` lack."""
        declared = [job.sources, self._paths.code(job), job.tier.ignore]
        declared += self._tier_sources(job.tier.name)
        covered = {file for paths in declared for file in matches(paths, modules)}
        covered |= self._declaring_files
        lacking = set(modules.under(".")) - covered
        return {file for file in lacking if not self._is_among_tests(file)}

    def _is_among_tests(self, file: str) -> bool:
        """Return whether a file is named like test code, or lies in the paths of any suite."""
        return is_for_tests(file) or bool(self._all_tests and self._all_tests.has_file(file))

    def _tier_sources(self, tier: str) -> list[tuple[str, ...]]:
        tiers = self._project.tiers
        return [tiers[name].sources for name in with_included(tier, tiers)]

    @cached_property
    def _all_jobs(self) -> list[Job]:
        return [job for tier in self._project.tiers for job in self.jobs_of(tier)]

    @cached_property
    def _all_tests(self) -> Scope | None:
        paths = {path for job in self._all_jobs for path in self._paths.tests(job)}
        return Scope(paths) if paths else None

    @cached_property
    def _all_sources(self) -> set[str]:
        paths = {path for tier in self._project.tiers.values() for path in tier.sources}
        for suite in self._project.suites.values():
            paths.update(suite.sources, *(target.sources for target in suite.hardware))
        return paths

    @cached_property
    def _exclusions(self) -> list[str]:
        return [path[1:] for path in self._all_sources if path.startswith("!")]

    @cached_property
    def _declaring_files(self) -> set[str]:
        root = self._project.root
        files = (os.path.relpath(origin.file, root) for origin in self._project.origins.values())
        return {file for file in files if file.startswith("sessions/")}

    @cached_property
    def _links(self) -> dict[str, str]:
        """The target of each symbolic link in the checkout."""
        root = self._root.resolve()
        links = (file for file in self._paths.files.under(".") if (root / file).is_symlink())
        return {link: os.path.relpath(os.path.realpath(root / link), root) for link in links}

    @cached_property
    def _importers(self) -> Importers:
        scripts = {path for job in self._all_jobs for path in own_paths.named_by_scripts(job)}
        files = [
            file
            for file in self._paths.files.under(".")
            if file.endswith(".py") or file in scripts or self._is_among_tests(file)
        ]
        # Code under test that imports a computed name is assumed to import its own modules. Any
        # other file that does so may import anything, including the helpers of tests.
        under_test = {_top_folder(fixed_part(path)) for path in self._all_sources}
        return Importers(
            self._root,
            files,
            lambda file: self._is_among_tests(file) or _top_folder(file) not in under_test,
        )


def _top_folder(path: str) -> str:
    return path.partition("/")[0]
