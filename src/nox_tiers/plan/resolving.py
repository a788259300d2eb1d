"""Turns the declarations of a tier into jobs, by merging the settings of every level."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.manifest import Demand, Manifest, Reruns, Test
from nox_tiers.project.specs import (
    ALL_TESTS,
    AS_FOUND,
    NOX_PYTHON,
    CommandSpec,
    PartSpec,
    Project,
    PytestSpec,
    SuiteSpec,
    TargetSpec,
    TierSpec,
)

_FILTER = re.compile(
    r"-(?P<switches>[xsvql]*)(?P<option>[km])(?P<attached>=?(?P<value>.*))", re.DOTALL
)
EMPTY_FILTERS = ("-m=", "-k=")


def with_included(name: str, declared: Mapping[str, TierSpec | SuiteSpec]) -> list[str]:
    """Return a tier's or suite's name, then the names of all that it includes, at any depth."""
    names = [name]
    for member in names:
        names += [other for other in declared[member].includes if other not in names]
    return names


def suites_of(project: Project) -> Mapping[str, SuiteSpec]:
    """Return the project's suites. A project that declares none has one, with all its tests."""
    return project.suites or {ALL_TESTS.name: ALL_TESTS}


def jobs_of(project: Project, tier: TierSpec, pytest_args: Sequence[str] = ()) -> list[Job]:
    """Return the tier's jobs that have something to run."""
    return [job for job in every_job_of(project, tier, pytest_args) if job.parts]


def every_job_of(project: Project, tier: TierSpec, pytest_args: Sequence[str] = ()) -> list[Job]:
    """Return all the tier's jobs, even the empty ones of suites that only include other suites."""
    tier_names = with_included(tier.name, project.tiers)
    return [
        _make_job(project, tier, suite, target, pytest_args)
        for suite in suites_of(project).values()
        for target in _targets_in(project, suite, tier_names)
    ]


def _targets_in(project: Project, suite: SuiteSpec, tier_names: Sequence[str]) -> list[TargetSpec]:
    """Return one target for each hardware group on which the suite runs in these tiers.

    Where a group has several targets, the settings of the one in the earliest tier win.
    """
    everywhere = [TargetSpec((name,)) for name in project.hardware or [AS_FOUND.name]]
    by_group: dict[str, list[TargetSpec]] = {}
    for tier in tier_names:
        for target in suite.hardware or everywhere:
            if tier in (target.tiers or suite.tiers or tier_names):
                on_group = by_group.setdefault(project.group_of(target).name, [])
                if target not in on_group:
                    on_group.append(target)
    return [_merge_targets(suite, on_group) for on_group in by_group.values()]


def _merge_targets(suite: SuiteSpec, targets: Sequence[TargetSpec]) -> TargetSpec:
    """Return the first target, widened to run the parts and paths of all the targets."""
    first, *others = targets
    if not others:
        return first
    parts = list(first.parts or suite.parts)
    for target in others:
        for part in target.parts or suite.parts:
            if part in parts:
                continue
            twin = next((known for known in parts if _differ_in_paths_only(known, part)), None)
            if isinstance(twin, PytestSpec) and isinstance(part, PytestSpec):
                paths = tuple(dict.fromkeys(twin.paths + part.paths))
                parts[parts.index(twin)] = replace(twin, paths=paths)
            else:
                parts.append(part)
    return replace(first, parts=tuple(parts), optional=all(target.optional for target in targets))


def _differ_in_paths_only(one: PartSpec, other: PartSpec) -> bool:
    if isinstance(one, CommandSpec) or isinstance(other, CommandSpec):
        return False
    return bool(one.paths and other.paths) and replace(one, paths=other.paths) == other


def _make_job(
    project: Project,
    tier: TierSpec,
    suite: SuiteSpec,
    target: TargetSpec,
    pytest_args: Sequence[str],
) -> Job:
    hardware = project.group_of(target)
    env = {**tier.env, **hardware.env, **suite.env, **target.env}
    cwd = suite.cwd or "."
    tier_names = with_included(tier.name, project.tiers)

    def pytest_part(index: int, spec: PytestSpec) -> Part:
        own_args = [*suite.args, *target.args, *spec.args]
        args, given_marks, keywords = split_filters([*tier.args, *own_args, *pytest_args])
        outer_marks = filter(None, (tier_marks(project, tier.name), hardware.marks))
        own_marks = list(filter(None, (suite.marks, spec.marks)))
        return Part(
            index,
            env | dict(spec.env),
            cwd,
            paths=spec.paths,
            marks=(*outer_marks, *own_marks, *given_marks),
            keywords=keywords,
            args=args,
            own_args=(*(f"-m={expression}" for expression in own_marks), *own_args),
            cwd_on_path=spec.cwd_on_path,
            ranks=spec.ranks,
            nodes=spec.nodes,
        )

    parts = []
    for index, spec in enumerate(target.parts or suite.parts):
        if isinstance(spec, PytestSpec):
            parts.append(pytest_part(index, spec))
        elif not spec.tiers or set(spec.tiers).intersection(tier_names):
            parts.append(Part(index, env | dict(spec.env), spec.cwd or cwd, spec, nodes=spec.nodes))
    environment = suite.environment or hardware.environment or "default"
    return Job(
        tier,
        suite,
        hardware,
        environment=project.environments.get(environment, NOX_PYTHON),
        parts=tuple(parts),
        env=env,
        optional=target.optional,
        own_sources=target.sources,
        budget=target.budget or suite.budget,
        timeout=target.timeout or suite.timeout,
        shards=target.shards or suite.shards,
        step=merge_steps(hardware.step, suite.step, target.step),
    )


def tier_marks(project: Project, tier: str) -> str | None:
    """Return the -m expression for a tier and those that it includes, or None for all tests."""
    expressions = [project.tiers[name].marks for name in with_included(tier, project.tiers)]
    if None in expressions:
        return None
    if len(expressions) == 1:
        return expressions[0]
    return " or ".join(f"({expression})" for expression in expressions)


def split_filters(args: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Split pytest arguments into the other arguments, the -m expressions and the -k expressions.

    We apply every expression, whereas pytest itself would keep only the last -m and the last -k.

    An empty expression selects every test, so it is no filter. It does replace the one in addopts,
    and so it stays among the other arguments, spelled as in `EMPTY_FILTERS`.
    """
    others: list[str] = []
    expressions: dict[str, list[str]] = {"m": [], "k": []}
    words = iter(args)
    for word in words:
        match = _FILTER.fullmatch(word)
        value = None
        if match:
            value = match["value"] if match["attached"] else next(words, None)
        if match is None or value is None:
            others.append(word)
            continue
        if match["switches"]:
            others.append(f"-{match['switches']}")
        if value.strip():
            expressions[match["option"]].append(value)
        else:
            others.append(f"-{match['option']}=")
    return tuple(others), tuple(expressions["m"]), tuple(expressions["k"])


def has_own_coverage(part: Part) -> bool:
    """Return whether the `args` of the suite, the target or the part ask for coverage."""
    return any(word.partition("=")[0] in ("--cov", "--cov-fail-under") for word in part.own_args)


def merge_steps(*steps: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `step=` mappings at every depth. Any other value, even a list, replaces the earlier."""
    merged: dict[str, Any] = {}
    for step in steps:
        for key, value in step.items():
            are_mappings = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_steps(merged[key], value) if are_mappings else value
    return merged


def command_manifest(
    job: Job, part: Part, pytest_args: Sequence[str], addopts: Sequence[str] = ()
) -> Manifest:
    """Return a manifest in which a shell command is the only test.

    The only pytest options that apply to a command are -x, --maxfail, -q and -v.
    """
    assert part.command
    demand = None if part.command.devices is None else Demand(part.command.devices)
    shard = sum(job.label(part).encode(errors="replace"))
    reruns = Reruns(job.tier.reruns, job.tier.only_rerun)
    test = Test(job.label(part), job.suite.name, demand, reruns=reruns, hashed_shard=shard)
    options = _options_for_commands([*addopts, *job.tier.args, *job.suite.args, *pytest_args])
    return Manifest((test,), maxfail=options.maxfail, verbosity=options.verbose - options.quiet)


def _options_for_commands(args: Sequence[str]) -> argparse.Namespace:
    """Read -x, --maxfail, -q and -v as pytest would, and pass over all other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--maxfail", type=int, default=0)
    parser.add_argument("-x", "--exitfirst", dest="maxfail", action="store_const", const=1)
    parser.add_argument("-q", "--quiet", action="count", default=0)
    parser.add_argument("-v", "--verbose", action="count", default=0)
    parser.add_argument("--verbosity", dest="verbose", type=int)
    # pytest's other short options may share a word with those, as in -qra.
    parser.add_argument("-s", "-l", action="store_true")
    parser.add_argument("-c", "-k", "-m", "-n", "-o", "-p", "-r", "-W")
    try:
        return parser.parse_known_args(args)[0]
    except argparse.ArgumentError:
        return parser.parse_args([])
