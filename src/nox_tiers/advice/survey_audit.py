"""The findings that need the tests collected."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from nox_tiers.advice.code_reading import hard_coded
from nox_tiers.advice.findings import Finding
from nox_tiers.advice.path_audit import TestFiles, is_mandatory
from nox_tiers.advice.survey import Surveyed
from nox_tiers.advice.whereabouts import gather
from nox_tiers.planning import fit
from nox_tiers.records.job import Job
from nox_tiers.records.machine import Machine
from nox_tiers.records.paths import covers, file_of
from nox_tiers.records.project import AS_FOUND, Project
from nox_tiers.records.result import FAILING
from nox_tiers.records.units import count_of, show_size
from nox_tiers.records.wording import listing
from nox_tiers.reports.junit import headline

_ABOUT_HARDWARE = re.compile(
    r"cuda|gpu|device|rocm|hip|nccl|triton|accelerator|npu|xpu|tpu", re.IGNORECASE
)


def audit_survey(
    project: Project, parts: Sequence[Surveyed], files: TestFiles, machine: Machine
) -> Iterator[Finding]:
    yield from _unselected(parts, files)
    yield from _errors(parts)
    yield from _skipped_everywhere(project, parts, machine)
    yield from _optional_counts(parts)
    yield from _models(project, parts)


def _unselected(parts: Sequence[Surveyed], files: TestFiles) -> Iterator[Finding]:
    selected = {test.id for each in parts for test in each.selected.tests}
    selected |= {verdict.id for each in parts for verdict in each.selected.verdicts}
    found = gather(parts)
    for test in (test for test in found.values() if test.id not in selected):
        reasons = listing(dict.fromkeys(test.not_in.values()), most=4)
        yield Finding(
            "unselected",
            test.id,
            f"no job selects it: {reasons}",
            "give it a tier's mark, or add a tier that takes it",
        )
    seen = {file_of(test) for test in (*found, *selected)}
    broken = [v.id for each in parts for v in each.collected.verdicts]
    by_commands = {
        file
        for each in parts
        if each.part.command
        for file in files.of(replace(each.job, parts=(each.part,)))
    }
    for file in dict.fromkeys(file for each in parts for file in files.of(each.job)):
        if (
            file not in seen
            and file not in by_commands
            and not any(covers(name, file) for name in broken)
        ):
            problem = "it is under a suite's paths, but pytest collects no test from it"
            yield Finding(
                "unselected", file, problem, "look for --ignore, --deselect or collect_ignore"
            )


def _errors(parts: Sequence[Surveyed]) -> Iterator[Finding]:
    for each in parts:
        for verdict in (verdict for verdict in each.routing.verdicts if verdict.outcome in FAILING):
            if verdict.id in each.routing.misfits:
                problem, _, remedy = verdict.message.partition(". ")
                yield Finding("fits_nothing", verdict.id, problem, remedy)
            elif verdict.id in each.routing.modelless:
                problem, _, remedy = verdict.message.rpartition("\n")
                yield Finding("model", verdict.id, f"in {each.job.tier.name}, {problem}", remedy)
            else:
                yield Finding(
                    "broken",
                    verdict.id,
                    headline(verdict.message),
                    "mend it: it is an error in every run",
                )
    routings = [each.routing for each in parts]
    admitted = {test.test.id for routing in routings for test in routing.admitted}
    for verdict in (
        v for routing in routings for v in routing.verdicts if v.outcome == "unavailable"
    ):
        if verdict.id not in admitted and all(each.job.hardware is not AS_FOUND for each in parts):
            yield Finding(
                "fits_nothing",
                verdict.id,
                "it needs a GPU (cpu=False), and its suite has only CPU groups",
                "add a GPU group to the suite's hardware=",
            )


def _skipped_everywhere(
    project: Project, parts: Sequence[Surveyed], machine: Machine
) -> Iterator[Finding]:
    """A skip that may be for hardware which this machine lacks proves nothing."""

    @cache
    def mentions_hardware(file: str) -> bool:
        path = project.root / file
        return not path.is_file() or bool(_ABOUT_HARDWARE.search(path.read_text(errors="replace")))

    reasons: dict[str, str] = {}
    may_run: set[str] = set()
    for each in parts:
        unproven = fit.shortfall(each.job.hardware, machine) is not None
        for verdict in (
            verdict for verdict in each.selected.verdicts if verdict.outcome == "skipped"
        ):
            reasons[verdict.id] = verdict.message
            if unproven and (
                mentions_hardware(verdict.id) or _ABOUT_HARDWARE.search(verdict.message)
            ):
                may_run.add(verdict.id)
        for test in each.selected.tests:
            reasons.setdefault(test.file, "each of its tests has a skip mark that holds")
            if not test.skipped or (
                unproven
                and mentions_hardware(test.file)
                and not each.selected.probed[test.id].always_skipped
            ):
                may_run.add(test.file)
    for file, reason in reasons.items():
        if file not in may_run:
            yield Finding(
                "always_skipped",
                file,
                f"it skips in every job: {reason}",
                "supply what it lacks in some job, or delete it",
            )


def _optional_counts(parts: Sequence[Surveyed]) -> Iterator[Finding]:
    mandatory_kinds = {each.job.hardware.name for each in parts if is_mandatory(each.job)}
    covered: set[tuple[str | None, int]] = set()
    examples: dict[tuple[str | None, int], tuple[str, Job]] = {}
    for each in (each for each in parts if each.job.hardware.accelerator):
        for test in (
            test for test in each.routing.admitted if test.claim.devices and not test.test.skipped
        ):
            kind = (each.job.hardware.accelerator, test.claim.devices)
            examples.setdefault(kind, (test.test.id, each.job))
            if is_mandatory(each.job):
                covered |= {kind, (kind[0], 1)}  # whatever runs on several, runs on one
    for (accelerator, count), (test_id, job) in examples.items():
        # A group with no mandatory job at all is a finding of its own.
        if (accelerator, count) not in covered and job.hardware.name in mandatory_kinds:
            problem = (
                f"only optional or scheduled jobs run tests on {count_of(count, 'device')} of it, "
                f"such as {test_id}"
            )
            remedy = f"put one short devices({count}) test into a tier that runs before or on merge"
            yield Finding("optional_only", f"{count}x{accelerator}", problem, remedy)


def models_in(project: Project, each: Surveyed) -> Iterator[tuple[str, str, bool]]:
    """Each model that a part uses: its id, the test that uses it, and whether it is hard-coded."""
    ids: dict[str, list[str]] = {}
    for admitted in (admitted for admitted in each.routing.admitted if not admitted.test.skipped):
        ids.setdefault(admitted.test.file, []).append(admitted.test.id)
        yield from ((model, admitted.test.id, False) for model in admitted.models)
        listed = each.part.command.models if each.part.command else ()
        yield from ((model, admitted.test.id, True) for model in listed)
    every: dict[str, list[str]] = {}
    for test in each.collected.tests:
        every.setdefault(test.file, []).append(test.id)
    for file in () if each.part.command else ids:
        for found in hard_coded(project.root, file, project.models):
            yield from (
                (found.model, test, True) for test in found.concerns(ids[file], every[file])
            )


def _models(project: Project, parts: Sequence[Surveyed]) -> Iterator[Finding]:
    users: dict[tuple[str, str], dict[str, None]] = {}
    for each in parts:
        listed = [(model, each.job.suite.name, True) for model in each.job.suite.models]
        for model, user, _ in (
            *models_in(project, each),
            *(listed if each.routing.admitted else ()),
        ):
            users.setdefault((model, each.job.tier.name), {})[user] = None
    for (name, tier_name), tests in users.items():
        tier, model, used = (
            project.tiers[tier_name],
            project.models.get(name),
            f"used by {listing(tests, most=2)}",
        )
        if model is None:
            yield Finding(
                "model",
                name,
                f"it is not declared, and is {used}",
                f'add Model("{name}"), and list it in the suite\'s models=',
            )
        elif model.size and tier.max_model_size and model.size > tier.max_model_size:
            sizes = (
                f"{show_size(model.size)} is over the {show_size(tier.max_model_size)} of "
                f"{tier_name}"
            )
            yield Finding(
                "model",
                name,
                f"its {sizes}; {used}",
                "use a smaller model, or move the tests to a later tier",
            )
        elif model.gated and tier.on != "schedule":
            yield Finding(
                "model",
                name,
                f"it is gated, so {tier_name} needs a token; {used}",
                "use an ungated model",
            )
