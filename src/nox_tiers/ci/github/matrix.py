"""Translates a plan into the matrices of the workflow that `nox-tiers init --github` writes.

The entries of one matrix cannot wait for each other. So jobs that `after` joins go into stages,
each of which waits for the one before. All other jobs go into `tests`, which waits for nothing.

Workflows that users have committed read the names in an entry, so never change or remove one.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from string import Template

from nox_tiers.ci.handover import PipelineOptions
from nox_tiers.ci.images import docker_options, volumes_for
from nox_tiers.ci.launching import timeout_minutes, with_exec
from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.ci.planning import declared_steps
from nox_tiers.errors import UserError
from nox_tiers.plan.steps import JobStep
from nox_tiers.project.git import top_of
from nox_tiers.project.specs import HardwareSpec, Project

HOSTED_RUNNER = "ubuntu-latest"
STAGES = 3  # The workflow that `init` writes has this many stages.
_JOBS_A_MATRIX = 256
_USUAL_MINUTES = 360  # This is GitHub's own default.
# setup-python can fetch a Python that is named like this. A path must exist on the runner.
_PYTHON_VERSION = re.compile(r"(?:c?python)?((?:pypy)?\d+(?:\.\d+)*t?|[<>]=?[\d.,<>= ]+)")

Entry = dict[str, object]


def stages_of(plan: BuildPlan) -> dict[str, int]:
    """Return the stage of each running job by its key. Stage 0 is the matrix `tests`."""
    running = [job for job in plan.jobs if not job.is_held]
    awaited = {key for job in running for key in job.after}
    stages: dict[str, int] = {}
    for job in running:
        if job.after or job.key in awaited:
            stages[job.key] = 1 + max((stages[key] for key in job.after), default=0)
        else:
            stages[job.key] = 0
    return stages


def matrices(project: Project, plan: BuildPlan, options: PipelineOptions) -> dict[str, list[Entry]]:
    """Return the entries for each job of the workflow. A job with no entries is omitted."""
    declared, stages = declared_steps(project, plan), stages_of(plan)
    by_name: dict[str, list[Entry]] = {}
    for job in plan.jobs:
        if job.is_held:
            continue
        stage = stages[job.key]
        name = f"stage-{stage}" if stage else "tests"
        step = declared[job.name]
        machine = _machine(step, has_models=bool(project.models))
        entries = (entry | machine for entry in _entries(job, step, name, plan, options))
        by_name.setdefault(name, []).extend(entries)
        if stage > options.stages:
            raise UserError(
                f"{job.job} is number {stage} in a chain of after=, and the workflow "
                f"has {options.stages} stages; shorten the chain, or copy the last stage and its "
                f"output, add it to the verdict's needs, and give pipeline --stages {stage}"
            )
    for name, matrix in by_name.items():
        if len(matrix) > _JOBS_A_MATRIX:
            raise UserError(
                f'the matrix "{name}" would have {len(matrix):,} jobs, and GitHub takes '
                f"{_JOBS_A_MATRIX}; join suites with includes=, use fewer shards=, or give each "
                "tier a workflow of its own, with pipeline --tier"
            )
        if images := [str(entry["image"]) for entry in matrix if entry["image"]]:
            _require_container(project.root, name, images[0])
    return by_name


def _require_container(root: Path, matrix: str, image: str) -> None:
    """Raise an error if a workflow of this checkout would run that matrix outside its images."""
    import yaml

    top = Path(os.environ.get("GITHUB_WORKSPACE") or top_of(root) or root)
    for file in sorted(top.glob(".github/workflows/*.y*ml")):
        if not file.is_file() or b"matrix.nox" not in (text := file.read_bytes()):
            continue
        try:
            jobs = dict(yaml.safe_load(text)["jobs"])
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"the jobs of {file.name} cannot be read: {error}; fix it") from None
        for name, job in jobs.items():
            runs_it = "matrix.nox" in str(job) and re.search(rf"outputs\.{matrix}\b", str(job))
            if runs_it and "matrix.image" not in str(job.get("container")):
                raise UserError(
                    f'the job "{name}" in {file.relative_to(top)} would run its tests outside '
                    f"{image}, since its container is not the matrix's image; move that file "
                    "away, run `nox-tiers init --github`, and carry over any edits of your own"
                )


def _entries(
    planned: PlannedJob, step: JobStep, stage: str, plan: BuildPlan, options: PipelineOptions
) -> Iterator[Entry]:
    """Yield one entry for each shard of a job."""
    job, group, shards = step.job, step.job.hardware, planned.shards or 1
    nox = group.nox or options.nox
    command = with_exec(nox)
    if folder := group.workdir or options.folder:
        command = f"cd {shlex.quote(folder)} && {command}"
    heading = f"{job.suite.group} / " if job.suite.group else ""
    for shard in range(shards):
        yield {
            "name": heading + planned.label + (f" {shard + 1}/{shards}" if shards > 1 else ""),
            "stage": stage,
            "minutes": timeout_minutes(step) or _USUAL_MINUTES,
            "has-nox": bool(group.workdir or nox != "nox"),
            "nox": command,
            "folder": options.folder,
            "session": options.prefix + job.tier.name,
            "suite": job.suite.name,
            "hardware": group.name,
            "step": step.name,
            "snapshot": plan.snapshot or "",
            "seed": plan.seed,
            "select": "usage" if planned.selects else "",
            "shard": shard,
            "shards": shards,
        }


def _machine(step: JobStep, *, has_models: bool) -> Entry:
    """Return the part of an entry that says where a job runs, and what is put there first."""
    group, environments = step.job.hardware, [job.environment for job in step.members]
    pythons = (_PYTHON_VERSION.fullmatch(spec.python or "") for spec in environments)
    versions = sorted({match[1].replace(",", " ") for match in pythons if match})
    return {
        "runs-on": _runs_on(group),
        "image": _image(group),
        "options": " ".join(_container_options(step, has_models)) if group.image else "",
        "pythons": "" if group.image else "\n".join(versions),
        "needs-uv": any(spec.lock for spec in environments),
        "needs-project": any(spec.system for spec in environments),
    }


def _runs_on(group: HardwareSpec) -> object:
    if not group.runner_group:
        return list(group.runs_on or [HOSTED_RUNNER])
    if not group.runs_on:
        return {"group": group.runner_group}
    return {"group": group.runner_group, "labels": list(group.runs_on)}


def _image(group: HardwareSpec) -> str:
    """Return the group's image with its $VARIABLES filled in, as Buildkite's upload does too."""
    image = Template(group.image or "").safe_substitute(os.environ)
    if "$" in image:
        raise UserError(
            f'Hardware("{group.name}").image: "{group.image}" has a variable that is not set in '
            "the job `plan`; use one that is, such as $GITHUB_SHA"
        )
    return image


def _container_options(step: JobStep, has_models: bool) -> Iterator[str]:
    for option, value in docker_options(step.job.hardware).items():
        if value is True:
            yield f"--{option}"
        elif isinstance(value, list):
            yield from (f"--{option} {item}" for item in value)
        else:
            yield f"--{option} {value}"
    yield from (f"--volume {volume}" for volume in volumes_for(step, has_models=has_models))
