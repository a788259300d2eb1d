"""Lists the models that tests use, for the findings of `audit` and the swaps of `advise`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.findings import Finding
from nox_tiers.advice.model_ids import ModelIds
from nox_tiers.advice.survey import Surveyed
from nox_tiers.models.specs import ModelSpec
from nox_tiers.plan.estimates import Estimates
from nox_tiers.project.specs import Project, TierSpec
from nox_tiers.units import count_of, show_duration, show_size
from nox_tiers.wording import listing


class _Use(NamedTuple):
    """One test's use of one model."""

    model: str
    test: str
    how: Literal["by abilities", "by name", "hard-coded"]
    min_len: int = 0


def _uses_in(part: Surveyed, model_ids: ModelIds) -> Iterator[_Use]:
    """Yield each use of a model by a test that the part runs, from marks and from the code."""
    running = [routed for routed in part.routing.runnable if not routed.test.skipped]
    if command := part.part.command:
        for routed in running:
            yield from (_Use(model, routed.test.id, "hard-coded") for model in command.models)
        return
    for routed in running:
        for request, model in zip(routed.test.models, routed.models, strict=True):
            test, min_len = routed.test.id, request.min_len or 0
            yield _Use(model, test, "by name" if request.id else "by abilities", min_len)
    ids = {routed.test.id for routed in running}
    files = {routed.test.file for routed in running}
    cases = {
        test.id: " ".join([test.id, *part.collected.probed[test.id].parameters])
        for test in part.collected.tests
        if test.file in files
    }
    for test_id, mention in model_ids.of_tests(cases):
        if test_id in ids:
            yield _Use(mention.model, test_id, "hard-coded" if mention.hard_coded else "by name")


def audit_models(project: Project, parts: Sequence[Surveyed]) -> Iterator[Finding]:
    """Yield the findings about models.

    Declaring models is optional. Until a project declares one, or limits their size in a tier, the
    models that its tests load for themselves are its own business.
    """
    model_ids = ModelIds(project.root, project.models)
    # By model and then by tier, these are the tests and suites that use it.
    users: dict[str, dict[str, dict[str, None]]] = {}
    for part in parts:
        if not part.routing.runnable:
            continue
        suite = part.job.suite
        must_declare = project.models or part.job.tier.max_model_size
        uses = [
            (use.model, use.test)
            for use in _uses_in(part, model_ids)
            if must_declare or use.how != "hard-coded"
        ]
        uses += [(name, f"the suite {suite.name}") for name in suite.models]
        for name, user in uses:
            users.setdefault(name, {}).setdefault(part.job.tier.name, {})[user] = None
    for name, by_tier in users.items():
        if model := project.models.get(name):
            for tier, tests in by_tier.items():
                yield from _unfit_for_tier(model, project.tiers[tier], listing(tests, most=2))
        else:
            every = dict.fromkeys(test for tests in by_tier.values() for test in tests)
            problem = f"it is not declared, and is used by {listing(every, most=2)}"
            remedy = f'add Model("{name}"); if it is hard-coded, list it in the suite\'s models='
            yield Finding("model", name, problem, remedy)


def _unfit_for_tier(model: ModelSpec, tier: TierSpec, users: str) -> Iterator[Finding]:
    if model.size and tier.max_model_size and model.size > tier.max_model_size:
        problem = (
            f"its {show_size(model.size)} is over the max_model_size of {tier.name}, "
            f"{show_size(tier.max_model_size)}; used by {users}"
        )
        remedy = "use a smaller model, or move the tests to a later tier"
        yield Finding("model", model.id, problem, remedy)
    elif model.gated and tier.on != "schedule":
        problem = f"it is gated, so {tier.name} needs a token; used by {users}"
        remedy = "use an ungated model, or move the tests to a scheduled tier"
        yield Finding("model", model.id, problem, remedy)


@dataclass
class _Users:
    """The tests that use one model."""

    tier: str
    seconds: dict[str, float] = field(default_factory=dict)  # The keys are the tests.
    hard_coding: dict[str, None] = field(default_factory=dict)  # These tests hard-code its id.


def advise_swapping(
    project: Project, parts: Sequence[Surveyed], estimates: Callable[[str], Estimates], prefix: str
) -> Iterator[Advice]:
    """Yield each possible swap once, for the first tier that it helps.

    Scheduled tiers get no such advice, since they are where large models belong.
    """
    if not any(_smallest_like(name, 0, project.models) for name in project.models):
        return  # This saves reading every test file.
    model_ids = ModelIds(project.root, project.models)
    swaps: dict[tuple[str, str], _Users] = {}
    for part in parts:
        if part.job.tier.on == "schedule":
            continue
        tier, known = part.job.tier.name, estimates(part.job.hardware.name)
        for use in _uses_in(part, model_ids):
            if use.how == "by abilities":  # Such a test already gets the smallest model.
                continue
            if smaller := _smallest_like(use.model, use.min_len, project.models):
                users = swaps.setdefault((use.model, smaller), _Users(tier))
                if users.tier == tier:
                    users.seconds[use.test] = known.measured(use.test) or 0.0
                    if use.how == "hard-coded":
                        users.hard_coding[use.test] = None
    for (large, small), users in swaps.items():
        yield _swap(project.models[large], project.models[small], users, prefix)


def _smallest_like(name: str, min_len: int, models: Mapping[str, ModelSpec]) -> str | None:
    """Return the smallest model that can stand in for this one, if there is a smaller one."""
    model = models.get(name)
    if model is None or not model.size or not model.abilities:
        return None
    sizes = {
        other.id: other.size
        for other in models.values()
        if other.size and other.size < model.size and model.abilities <= other.abilities
        if other.gated <= model.gated and (other.max_len or 0) >= min_len
    }
    return min(sizes, key=sizes.__getitem__, default=None)


def _swap(large: ModelSpec, small: ModelSpec, users: _Users, prefix: str) -> Advice:
    assert large.size
    assert small.size
    seconds = sum(users.seconds.values())
    finding = [
        f"{large.id} ({show_size(large.size)}) is used by {count_of(len(users.seconds), 'test')} "
        f"in {users.tier} ({show_duration(seconds) if seconds else 'not timed yet'}): "
        f"{listing(users.seconds, most=3)}.",
        f"{small.id} ({show_size(small.size)}) has the same abilities. The saving is an upper "
        "bound: it assumes that a test's time is proportional to its model's size.",
    ]
    if large.max_len and small.max_len and small.max_len < large.max_len:
        finding.append(
            f"Its max_len is {small.max_len}, not {large.max_len}; give longer tests min_len=."
        )
    edit = []
    if users.hard_coding:
        edit.append(
            "Take model.path from the `model` fixture where the id is hard-coded: "
            f"{listing(users.hard_coding, most=5)}."
        )
    needs = ", ".join(f'"{ability}"' for ability in sorted(large.abilities))
    edit += [
        f"Try it: nox -s {prefix}{users.tier} -- --swap-model {large.id}={small.id}",
        f"Then ask for abilities in place of the name: @pytest.mark.model(needs={{{needs}}})",
    ]
    minutes = seconds * (1 - small.size / large.size) / 60
    tests = tuple(users.seconds)
    return Advice("swap", minutes, "test", "\n".join(finding), "\n".join(edit), tests)
