"""Advice from declarations and timings: suites to join, and models to swap."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.survey import Surveyed
from nox_tiers.advice.survey_audit import models_in
from nox_tiers.buildkite.steps import JobStep, steps_of
from nox_tiers.planning.estimates import Estimates
from nox_tiers.planning.selection import with_prerequisites
from nox_tiers.planning.shards import weight_of
from nox_tiers.records.job import JobKey
from nox_tiers.records.model import ModelSpec
from nox_tiers.records.project import Project
from nox_tiers.records.units import count_of, show_duration, show_size


def _job_seconds(
    parts: Sequence[Surveyed], estimates: Callable[[str], Estimates]
) -> dict[JobKey, float]:
    """On one of the job's own machines. A job whose times are guesses is left out."""
    seconds: dict[JobKey, float] = {}
    guessed = set()
    for each in parts:
        group, known = each.job.hardware, estimates(each.job.hardware.name)
        tests = [admitted.test for admitted in each.routing.admitted]
        work = sum(known.test(t.id) * weight_of(each.routing.demands[t.id], group) for t in tests)
        work += sum(map(known.setup, {test.file for test in tests}))
        longest = max((known.test(test.id) for test in tests), default=0.0)
        seconds[each.job.key] = seconds.get(each.job.key, 0.0) + max(
            longest, work / (group.devices or 1)
        )
        if tests and not known.are_measured([test.id for test in tests]):
            guessed.add(each.job.key)
    return {key: time for key, time in seconds.items() if key not in guessed}


def advise_including(
    project: Project, parts: Sequence[Surveyed], estimates: Callable[[str], Estimates]
) -> Iterator[Advice]:
    seconds = _job_seconds(parts, estimates)
    moved: set[str] = set()
    hosts: set[str] = set()
    for tier in dict.fromkeys(each.job.tier.name for each in parts):
        steps = steps_of(project, tier, estimates)
        loads = {
            step: sum(seconds[job.key] for job in step.members) / step.shards
            for step in steps
            if all(job.key in seconds for job in step.members)
        }
        for step in sorted(loads, key=loads.__getitem__):
            suite, group = step.job.suite.name, step.job.hardware
            if not group.startup or loads[step] >= group.startup or suite in moved | hosts:
                continue
            if host := _best_host(project, step, loads, moved):
                moved.add(suite)
                hosts.add(host.job.suite.name)
                loads[host] += loads[step]
                yield Advice(
                    "include",
                    group.startup / 60,
                    "machine",
                    f"In {tier}, {suite} has {show_duration(loads[step])} of tests on "
                    f"{group.name}, whose machines take "
                    f"{show_duration(group.startup)} to start. With it, {host.job.suite.name} "
                    f"would take {show_duration(loads[host])}.",
                    f'Add "{suite}" to the includes= of Suite("{host.job.suite.name}").',
                )


def _best_host(
    project: Project, guest: JobStep, loads: Mapping[JobStep, float], moved: set[str]
) -> JobStep | None:
    """One with room in its budget, and of those the closest in subject."""

    def suits(step: JobStep) -> bool:
        job, names = step.job, (step.job.suite.name, guest.job.suite.name)
        ordered = names[0] in with_prerequisites(project, names[1:]) or names[
            1
        ] in with_prerequisites(project, names[:1])
        alike = job.hardware is guest.job.hardware and job.optional == guest.job.optional
        room = loads[step] + loads[guest] <= (job.budget or job.tier.budget or float("inf"))
        return alike and room and not ordered and names[0] not in moved

    def closeness(step: JobStep) -> tuple[int, float]:
        ours, theirs = (
            [*s.job.suite.sources, *(p for part in s.job.parts for p in part.paths)]
            for s in (guest, step)
        )
        shared = (len(set(Path(a).parents) & set(Path(b).parents)) for a in ours for b in theirs)
        return max(shared, default=0), -loads[step]

    return max(filter(suits, loads), key=closeness, default=None)


def advise_swapping(
    project: Project, parts: Sequence[Surveyed], estimates: Callable[[str], Estimates], session: str
) -> Iterator[Advice]:
    """Each model once, in the first tier that uses it. Scheduled tiers are for the large ones."""
    uses: dict[str, tuple[str, dict[str, float], set[str]]] = {}
    for each in (each for each in parts if each.job.tier.on != "schedule"):
        known = estimates(each.job.hardware.name)
        for name, test, is_fixed in models_in(project, each):
            tier, times, fixed = uses.setdefault(name, (each.job.tier.name, {}, set()))
            if tier == each.job.tier.name:
                times[test] = known.measured(test) or 0.0
                fixed.update([test] * is_fixed)
    for name, (tier, times, fixed) in uses.items():
        model = project.models.get(name)
        if model is None or not model.size or not (smaller := _smaller(model, project.models)):
            continue
        sizes = (
            f"{name} ({show_size(model.size)}), and {smaller.id} ({show_size(smaller.size or 0)})"
        )
        abilities = sorted(model.abilities)
        edit = [
            "Ask for abilities in place of the name: "
            f"@pytest.mark.model(needs={{{', '.join(map(repr, abilities))}}})"
        ]
        if len(fixed) < len(times):
            edit.append(f"Try it first: nox -s {session}{tier} -- --swap-model {name}={smaller.id}")
        if fixed:
            edit.append(
                f"{count_of(len(fixed), 'test')} hard-code the id, and must take model.path from "
                "the fixture first."
            )
        yield Advice(
            "swap",
            sum(times.values()) * (1 - (smaller.size or 0) / model.size) / 60,
            "test",
            f"{count_of(len(times), 'test')} in {tier} ({show_duration(sum(times.values()))}) use "
            f"{sizes} has the same abilities. "
            "The saving is at most this, if their time goes with the model's size.",
            "\n".join(edit),
            tuple(times),
        )


def _smaller(model: ModelSpec, models: Mapping[str, ModelSpec]) -> ModelSpec | None:
    candidates = [
        other
        for other in models.values()
        if model.abilities and model.abilities <= other.abilities
        if other.size and other.size < (model.size or 0) and other.gated <= model.gated
    ]
    return min(candidates, key=lambda other: other.size or 0, default=None)
