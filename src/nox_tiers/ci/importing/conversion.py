"""Decides what each old step becomes: a suite on a hardware group, or a raw Step."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nox_tiers.ci.importing import shell
from nox_tiers.ci.importing.lines import Shell
from nox_tiers.ci.importing.machines import Group, guess_group
from nox_tiers.ci.importing.old_steps import PLACEHOLDER, OldStep
from nox_tiers.ci.importing.ordering import Pipeline
from nox_tiers.ci.importing.publishing import why_it_publishes
from nox_tiers.ci.importing.pytest_lines import CALLS_PYTEST
from nox_tiers.ci.importing.scripts import Script, translate
from nox_tiers.ci.importing.triggers import as_sources
from nox_tiers.project.checks import exists
from nox_tiers.project.paths import file_of
from nox_tiers.project.python_source import Names
from nox_tiers.project.specs import CI_RESULTS
from nox_tiers.project.step_keys import named_by
from nox_tiers.wording import listing

_SOUNDS_LIKE_A_CHECK = re.compile(
    r"(?<![a-z])(?:(?:unit|doc|c)?tests?|lint|checks?|smoke|e2e|examples?|bench(?:marks?)?|evals?"
    r"|mypy|ruff|flake8|pre-commit|tox)(?![a-z])"
)
# This finds the shard's variable where it has only one `$`, so that the upload would fill it in.
_SHARD_VARIABLE = re.compile(r"(?<![$\\])(?=\$\{?BUILDKITE_PARALLEL_JOB)")


@dataclass(eq=False)
class Converted:
    """An old step, with what it has become."""

    old: OldStep
    name: str = ""  # A mirror that runs the same lines shares the name of its original.
    script: Script | None = None  # None means that it stays a raw Step.
    reason: str = ""  # This says why it stays a raw Step.
    hardware: str = ""
    shards: int | None = None
    absent: list[str] = field(default_factory=list)  # This checkout lacks these paths of the step.

    @property
    def kind(self) -> str:
        if self.script is None:
            return "raw Step"
        return "suite" if self.script.pytest_lines else "Command"

    @property
    def reasons(self) -> list[str]:
        """The reasons why the step, or one of its pytest lines, did not become a Pytest part."""
        if self.script is None:
            return [self.reason]
        reasons = dict.fromkeys(line.reason for line in self.script.parts if line.reason)
        if self.kind == "Command":
            return list(reasons) or ["it has no pytest line"]
        return [f"a pytest line is a Command: {reason}" for reason in reasons]


@dataclass
class Imported:
    """All that an old pipeline has become."""

    pipeline: Pipeline
    steps: list[Converted]
    groups: dict[str, Group]

    def notes(self) -> dict[str, list[str]]:
        """Return each note that the user must check, with the groups and steps that it is about."""
        about: dict[str, dict[str, None]] = {}
        of_groups = [(name, group.notes) for name, group in self.groups.items()]
        of_steps = [(step.name, step.old.notes) for step in self.steps]
        for name, notes in (*of_groups, *of_steps):
            for note in notes:
                about.setdefault(note, {})[name] = None
        return {note: list(names) for note, names in about.items()}


def convert(pipeline: Pipeline, root: Path, taken: Collection[str]) -> Imported:
    """Convert every step of the pipeline. `taken` are names that the noxfile already uses."""
    for old in pipeline.steps:
        old.sources = as_sources(old.sources, root)
        if old.runs_only_with_all and not pipeline.run_all:
            old.notes.append(
                "it names no sources, so it now always runs; vLLM's generator held it unless a "
                "change matched the run_all_patterns of ci_config.yaml"
            )
    steps = {old: _convert(old, root) for old in pipeline.steps}
    names = Names(taken)
    groups = _assign_groups(list(steps.values()), names)
    for old, step in steps.items():
        if old.mirror_of and _can_share_suite(step, steps[old.mirror_of], groups):
            step.name = steps[old.mirror_of].name
        else:
            wish = shell.with_defaults(old.key or old.label)
            step.name = names.take(wish, "suite" if step.script else "step")
    pipeline.notes += _missing_keys(pipeline)
    return Imported(pipeline, list(steps.values()), groups)


def _convert(old: OldStep, root: Path) -> Converted:
    jobs = old.fields.get("parallelism")
    text = "\n".join(old.fields.get("commands", [])).strip()
    if jobs:
        text = _SHARD_VARIABLE.sub("$", text)
    if reason := old.raw_because or _why_raw(old, text):
        return Converted(old, reason=reason)
    env, filled_in = {}, []
    for name, value in old.fields.get("env", {}).items():
        if shell.upload_variable(value):
            filled_in.append(name)
        else:
            env[name] = shell.after_upload(value)
    start = Shell(root, old.workspace, old.cwd, env, is_parallel=bool(jobs))
    script = translate(start, shell.after_upload(text))
    launcher = script.launcher.script if script.launcher else ""
    if reason := why_it_publishes(text, f"{old.label} {old.key}", root, old.cwd, launcher):
        return Converted(old, reason=reason)
    notes = list(script.notes)
    if jobs and (jobs > 1 or "BUILDKITE_PARALLEL_JOB" in text):
        if not _is_split_by_pytest_shard(script, text, jobs):
            reason = "its parallel jobs are not all split by pytest's --shard-id and --num-shards"
            return Converted(old, reason=reason)
        if len(script.parts) > 1:
            notes.append("in a shard, its pytest lines run in any order, and all of them run")
    if absent := [path for path in _paths(script) if not _exists(root, path)]:
        notes.append(f"this checkout lacks {listing(absent, 4)}")
    if filled_in:
        notes.append(f"the upload fills in {listing(sorted(filled_in))}; set that for local runs")
    old.notes += notes
    return Converted(old, script=script, shards=jobs if jobs != 1 else None, absent=absent)


def _is_split_by_pytest_shard(script: Script, text: str, jobs: int) -> bool:
    """Return whether a step's parallel jobs differ only in which shard of its tests they run."""
    before_tests = [script.nox or "", *(line.written for line in script.setup)]
    return (
        all(line.pytest and line.pytest.is_sharded for line in script.parts)
        and not any("BUILDKITE_PARALLEL_JOB" in written for written in before_tests)
        and all(total == str(jobs) for total in re.findall(r"--num-shards[=\s\\]+(\d+)", text))
    )


def _why_raw(old: OldStep, text: str) -> str | None:
    """Return why a step with these commands must stay a raw Step, or None."""
    fields = old.fields
    if kind := next((key for key in ("block", "input", "trigger") if key in fields), None):
        return f"it is a Buildkite {kind} step"
    if not text:
        return "it has no commands of its own"
    if key := next((key for key in ("matrix", "signature", "skip") if fields.get(key)), None):
        return f'it has "{key}", which only Buildkite acts on'
    if variable := shell.upload_variable(f"{text}\n{fields.get('parallelism')}"):
        return f"the upload fills in {variable}, from variables that the tests' machine may lack"
    if isinstance(fields.get("parallelism"), str):
        return "its parallelism is not a number"
    if placeholder := PLACEHOLDER.search(text):
        return f"{placeholder[0]} looks like part of a template"
    sounds_like_a_check = _SOUNDS_LIKE_A_CHECK.search(f"{old.label} {text}".lower())
    if CALLS_PYTEST.search(text) or sounds_like_a_check or old.workspace:
        return None
    return "nothing in it looks like a test"


def _paths(script: Script) -> list[str]:
    folders = [script.cwd, *(line.cwd for line in script.parts)]
    tests = [file_of(path) for line in script.parts if line.pytest for path in line.pytest.paths]
    return list(dict.fromkeys([*folders, *tests]))


def _exists(root: Path, path: str) -> bool:
    try:
        return exists(root, path)
    except OSError:  # The name is too long, or a folder cannot be read.
        return False


def _group_of(step: Converted) -> Group:
    """Return the step's hardware group, with its container and its way to start nox."""
    old = step.old
    group = old.hardware or guess_group(old.fields)
    notes = list(group.notes)
    if old.container:
        group = replace(group, container=json.dumps(old.container), workdir=old.workspace)
        notes.append(f"the image needs nox-tiers, and noxfile.py and sessions/ in {old.workspace}")
    if step.script and (launcher := step.script.launcher):
        group = replace(group, nox=step.script.nox)
        if launcher.script:
            notes.append(
                f"nox= starts nox through {launcher.script}. Its image needs nox-tiers and "
                "sessions/, and the verdict needs the results: unless it mounts the checkout, have "
                f"it mount ./{CI_RESULTS} at {launcher.workspace or '.'}/{CI_RESULTS}"
            )
        else:
            notes.append(
                "nox= starts nox as the steps started pytest; install nox-tiers in that environment"
            )
    return replace(group, notes=tuple(notes))


def _assign_groups(steps: Sequence[Converted], names: Names) -> dict[str, Group]:
    """Give each suite its hardware group, and return the distinct groups by their names."""
    of_step = {step: _group_of(step) for step in steps if step.script}
    named: dict[Group, str] = {}
    groups: dict[str, Group] = {}
    # Groups with no launcher come first: they get the plain names, and one may run the verdict.
    for step, group in sorted(of_step.items(), key=lambda pair: bool(pair[1].nox)):
        if group not in named:
            wish = group.name or _name_by_queue(group, of_step.values())
            named[group] = names.take(wish, "hardware")
        step.hardware = named[group]
        earlier_notes = groups.get(step.hardware, group).notes
        notes = tuple(dict.fromkeys([*earlier_notes, *group.notes]))
        groups[step.hardware] = replace(group, notes=notes)
    has_cpu_group = any(not group.nox and not group.has_gpus for group in named)
    if has_cpu_group or not any(group.nox for group in named):
        return groups
    # The verdict gets a group of its own. On a group with a launcher, it would repeat the installs,
    # or run in a container that has no buildkite-agent.
    queues = [guess_group(step.old.fields) for step in steps if "agents" in step.old.fields]
    queue = min([*queues, *named], key=lambda group: group.has_gpus).queue
    note = "the verdict runs here, so these agents need nox-tiers themselves"
    return {names.take("verdict", "hardware"): Group(queue, notes=(note,)), **groups}


def _name_by_queue(group: Group, groups: Collection[Group]) -> str:
    """Return the queue's name, with the group's size if the queue has groups of several sizes."""
    name = shell.with_defaults(group.queue)
    sizes = {(other.accelerator, other.devices) for other in groups if other.queue == group.queue}
    if len(sizes) > 1 and group.devices:
        return f"{name}-x{group.devices}"
    return f"{name}-cpu" if len(sizes) > 1 and not group.accelerator else name


def _can_share_suite(mirror: Converted, original: Converted, groups: Mapping[str, Group]) -> bool:
    """Return whether a mirror can be a second Target of its original's suite.

    Two groups with the same accelerator would share the tests out, but a mirror must repeat them.
    """
    if not mirror.script or mirror.script != original.script or mirror.shards != original.shards:
        return False
    return groups[mirror.hardware].accelerator != groups[original.hardware].accelerator


def _missing_keys(pipeline: Pipeline) -> Iterator[str]:
    needed = dict.fromkeys(named_by(need) for step in pipeline.steps for need in step.needs or [])
    keys = {step.key for step in pipeline.steps}
    if missing := [key for key in needed if key not in keys]:
        yield (
            f"steps depend on {listing(missing)}, but no imported step has that key. Buildkite "
            "would fail the build, so import its file too, add a Step, or upload it separately"
        )
