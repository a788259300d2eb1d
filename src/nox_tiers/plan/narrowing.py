"""Drops the parts that paths, -k, -m or --lf rule out, before any process is started."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product, starmap

from nox_tiers.plan.job import Job, JobKey, Part, Request
from nox_tiers.plan.placing import with_prerequisites
from nox_tiers.plan.resolving import split_filters
from nox_tiers.project.expressions import evaluate
from nox_tiers.project.paths import Scope, may_overlap
from nox_tiers.project.specs import Project
from nox_tiers.secrets.hiding import selectable_path, stored_ids


def narrow(jobs: Iterable[Job], request: Request) -> list[Job]:
    """Return the jobs with only those parts that the request's paths, -k and -m may select."""
    narrowed = (_narrow_job(job, request, request.paths) for job in jobs)
    return [job for job in narrowed if job.parts]


def narrow_to_failed(
    jobs: Iterable[Job], request: Request, failed: Callable[[JobKey], Sequence[str]]
) -> tuple[list[Job], tuple[str, ...]]:
    """Return the jobs narrowed to what `failed` last time, and the paths and ids to be run."""
    kept: list[Job] = []
    all_ids: list[str] = []
    for job in jobs:
        # If a command's name contains a secret, its stored id has a digest in that place.
        stored_id = stored_ids(failed(job.key))
        command_ids = [job.label(part) for part in job.parts if part.command]
        commands = {stored_id(command): command for command in command_ids}
        paths = (commands.get(test) or selectable_path(test) for test in failed(job.key))
        ids = tuple(dict.fromkeys(filter(Scope(request.paths).has_test, paths)))
        if not ids:
            continue
        # The row of a whole part, or of the setup, stands for tests that were never collected.
        part_ids = [job.label(part) for part in job.parts if not part.command]
        runs_whole = not {job.setup_id, *part_ids}.isdisjoint(ids)
        narrowed = _narrow_job(job, request, request.paths if runs_whole else ids)
        if narrowed.parts:
            kept.append(narrowed)
            all_ids += ids
            if runs_whole and not request.paths:
                all_ids += part_ids
    return kept, tuple(dict.fromkeys(all_ids))


def with_what_comes_first(
    project: Project, jobs: Sequence[Job], narrowed: Sequence[Job]
) -> tuple[list[Job], list[str]]:
    """Put back the commands of the suites that the `narrowed` jobs must run after.

    Such a command may build what the narrowed jobs test. Those suites' pytest parts stay narrowed,
    and the second result has a line for each suite to say so.
    """
    kept = {job.key: job for job in narrowed}
    needed_by: dict[tuple[str, str], str] = {}
    for job in narrowed:
        for suite in with_prerequisites(project, [job.suite.name]) - {job.suite.name}:
            needed_by[job.tier.name, suite] = job.suite.name
    lines = []
    for job in jobs:
        if (later_suite := needed_by.get(job.key[:2])) is None:
            continue
        parts = {part.index: replace(part, prerequisite=True) for part in job.parts if part.command}
        if len(parts) < len(job.parts):
            lines.append(
                f"{job.key}: its tests that do not match are left out, although "
                f"{later_suite} runs after it"
            )
        if job.key in kept:
            parts |= {part.index: part for part in kept[job.key].parts}
        if parts:
            kept[job.key] = replace(job, parts=tuple(parts[index] for index in sorted(parts)))
    return list(kept.values()), lines


def _narrow_job(job: Job, request: Request, paths: tuple[str, ...]) -> Job:
    """Keep the wanted parts. An ordered suite also keeps the commands that come before them."""
    wanted = [part for part in job.parts if is_wanted(job, part, paths, request)]
    parts = []
    for part in job.parts:
        if part in wanted:
            parts.append(replace(part, narrowing=paths))
        elif part.command and job.suite.ordered and wanted and part.index < wanted[-1].index:
            parts.append(replace(part, prerequisite=True))
    return replace(job, parts=tuple(parts))


def is_wanted(job: Job, part: Part, paths: Sequence[str], request: Request) -> bool:
    """Return whether the paths and the request's -k and -m may select anything in the part."""
    if not part.command:
        test_paths = [path for path in paths if not path.startswith(f"{job.suite.name}::")]
        return not paths or any(starmap(may_overlap, product(test_paths, part.paths or ["."])))
    name = job.label(part)
    _, marks, keywords = split_filters(request.pytest_args)
    return (
        (not paths or name in paths)
        and all(evaluate(text, lambda _: False) for text in marks)  # A command has no marks.
        and all(evaluate(text, lambda word: word.lower() in name.lower()) for text in keywords)
    )


def may_be_true(expression: str, marks: Collection[str]) -> bool:
    """Return whether a -m expression may select a test of which only the marks' names are known."""
    return "=" in expression or evaluate(expression, marks.__contains__)
