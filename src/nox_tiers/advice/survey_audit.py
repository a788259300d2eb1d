"""The checks of a full `audit`, which need the tests to be collected."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePosixPath

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.advice.dead_quarantines import dead_quarantines
from nox_tiers.advice.findings import Finding
from nox_tiers.advice.lookup import lookups_by_test
from nox_tiers.advice.model_use import audit_models
from nox_tiers.advice.path_audit import is_mandatory
from nox_tiers.advice.survey import Surveyed
from nox_tiers.host.machine import Machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Job
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import Project
from nox_tiers.results.junit import headline
from nox_tiers.results.outcomes import FAILING
from nox_tiers.units import count_of
from nox_tiers.wording import listing

_ABOUT_HARDWARE = re.compile(
    r"cuda|gpu|(?<!mark\.)device|rocm|nccl|triton|accelerator|(?<![a-z])(?:hip|[nxt]pu)(?![a-z])",
    re.IGNORECASE,
)
_READS_FILTERS = re.compile(r"""markexpr|\.keyword\b|["'](?:-[mk]|keyword)["']""")


def audit_survey(
    project: Project, parts: Sequence[Surveyed], files: ProjectFiles, machine: Machine
) -> Iterator[Finding]:
    yield from _unselected(parts, files, machine)
    yield from _errors(parts)
    yield from _without_gpus(parts)
    yield from _skipped_everywhere(project, parts, machine)
    yield from _optional_counts(parts)
    yield from audit_models(project, parts)
    here = [name for name, group in project.hardware.items() if not fit.shortfall(group, machine)]
    yield from dead_quarantines(project, [(part.part, part.collected) for part in parts], here)


def _unselected(
    parts: Sequence[Surveyed], files: ProjectFiles, machine: Machine
) -> Iterator[Finding]:
    selected = {test.id for part in parts for test in part.selected.tests}
    selected.update(test for part in parts for test in _kept_in_real_runs(part, files, machine))
    deselected = {test for part in parts for test in part.collected.deselected}
    skipped_or_broken = {known.id for part in parts for known in part.collected.known_outcomes}
    run_by_commands = set(files.tests_of([part.part for part in parts if part.part.command]))
    lookups = lookups_by_test(parts)
    for test in lookups.values():
        is_accounted_for = test.id in selected or test.id in skipped_or_broken
        if not is_accounted_for and file_of(test.id) not in run_by_commands:
            reasons = listing(dict.fromkeys(test.not_in.values()), most=4)
            remedy = "give it a tier's mark, or add a tier that takes it"
            if test.id in deselected:
                remedy = "give some tier or suite the args= or env= that keep it, or delete it"
            yield Finding("unselected", test.id, f"no job selects it: {reasons}", remedy)
    seen = {*map(file_of, lookups), *skipped_or_broken, *run_by_commands}
    # If a whole collection failed, that failure is reported, and not each of its files.
    jobs = dict.fromkeys(part.job for part in parts if not _never_collected(part))
    for file in dict.fromkeys(file for job in jobs for file in files.tests_of(job.parts)):
        if file not in seen and skipped_or_broken.isdisjoint(map(str, PurePosixPath(file).parents)):
            problem = "it is under a suite's paths, but pytest collects no test from it"
            yield Finding("unselected", file, problem, "look for --ignore or collect_ignore")


def _kept_in_real_runs(part: Surveyed, files: ProjectFiles, machine: Machine) -> list[str]:
    """Return the tests that were deselected here, but that the job's real runs may keep.

    A conftest may go by hardware that this machine lacks, or by the filters that a survey omits.
    """
    signs = []
    if _lacks_hardware(part.job, machine):
        signs.append(_ABOUT_HARDWARE)
    if part.part.marks or part.part.keywords:
        signs.append(_READS_FILTERS)

    @cache
    def may_differ(file: str) -> bool:
        conftests = map(files.text, files.conftests_of(file))
        deselecting = [text for text in conftests if "pytest_collection_modifyitems" in text]
        return any(sign.search(text) for sign in signs for text in deselecting)

    return [test for test in part.collected.deselected if may_differ(file_of(test))]


def _lacks_hardware(job: Job, machine: Machine) -> bool:
    if job.hardware.is_as_found:
        return not machine.gpus
    return bool(fit.shortfall(job.hardware, machine))


def _never_collected(part: Surveyed) -> bool:
    return not part.collected.tests and any(
        known.outcome in FAILING for known in part.collected.known_outcomes
    )


def _errors(parts: Sequence[Surveyed]) -> Iterator[Finding]:
    for part in parts:
        for known in part.routing.known_outcomes:
            if known.outcome not in FAILING:
                continue
            if known.id in part.routing.misfits:
                problem, _, remedy = known.message.partition(". ")
                yield Finding("fits_nothing", known.id, problem, remedy)
            elif known.id in part.routing.modelless:
                problem, _, remedy = known.message.rpartition("\n")
                yield Finding("model", known.id, f"in {part.job.tier.name}, {problem}", remedy)
            else:
                remedy = "fix it: it is an error in every run"
                yield Finding("broken", known.id, headline(known.message), remedy)


def _without_gpus(parts: Sequence[Surveyed]) -> Iterator[Finding]:
    runnable = {routed.test.id for part in parts for routed in part.routing.runnable}
    for part in parts:
        if part.job.hardware.is_as_found:
            continue
        for known in part.routing.known_outcomes:
            if known.outcome == "unavailable" and known.id not in runnable:
                problem = "it needs a GPU (cpu=False), and only CPU groups select it"
                remedy = "add a GPU group to the suite's hardware="
                yield Finding("fits_nothing", known.id, problem, remedy)


def _skipped_everywhere(
    project: Project, parts: Sequence[Surveyed], machine: Machine
) -> Iterator[Finding]:
    """Yield a finding for each file that skips in every job.

    A skip does not count if it may be for hardware that the job has, but this machine lacks.
    """

    @cache
    def mentions_hardware(file: str) -> bool:
        path = project.root / file
        return not path.is_file() or bool(_ABOUT_HARDWARE.search(path.read_text(errors="replace")))

    reasons: dict[str, str] = {}
    may_run: set[str] = set()
    for part in parts:
        absent, probed = _lacks_hardware(part.job, machine), part.selected.probed
        for file, outcome, message in part.selected.known_outcomes:
            if outcome == "skipped":
                reasons[file] = message
                if absent and (mentions_hardware(file) or _ABOUT_HARDWARE.search(message)):
                    may_run.add(file)
        for test in part.selected.tests:
            reasons.setdefault(test.file, test.traits.skip or "each of its tests has a skip mark")
            is_in_doubt = absent and test.skipped and not probed[test.id].always_skipped
            if not test.skipped or (is_in_doubt and mentions_hardware(test.file)):
                may_run.add(test.file)
    for file, reason in reasons.items():
        if file not in may_run:
            remedy = "supply what it lacks in some job, or delete it"
            yield Finding("always_skipped", file, f"it skips in every job: {reason}", remedy)


def _optional_counts(parts: Sequence[Surveyed]) -> Iterator[Finding]:
    """Yield a finding for each number of GPUs, such as 2xH100, that no mandatory job tests."""
    mandatory_groups = {part.job.hardware.name for part in parts if is_mandatory(part.job)}
    covered: set[tuple[str, int]] = set()
    examples: dict[tuple[str, int], tuple[str, Job]] = {}
    for part in parts:
        accelerator = part.job.hardware.accelerator
        for routed in part.routing.runnable:
            count = routed.claim.devices
            if accelerator and count and not routed.test.skipped:
                examples.setdefault((accelerator, count), (routed.test.id, part.job))
                if is_mandatory(part.job):
                    # A test on several devices also shows that one device works.
                    covered |= {(accelerator, count), (accelerator, 1)}
    for (accelerator, count), (test_id, job) in examples.items():
        # A group with no mandatory job at all is a finding of its own.
        if (accelerator, count) not in covered and job.hardware.name in mandatory_groups:
            problem = (
                f"only optional or scheduled jobs run tests on {count_of(count, 'device')} of it, "
                f"such as {test_id}"
            )
            remedy = f"put one short devices({count}) test into a tier that runs before or on merge"
            yield Finding("optional_only", f"{count}x{accelerator}", problem, remedy)
