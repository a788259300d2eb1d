"""Reads the Buildkite steps that the user wrote, and works out what each step waits for.

Those steps are called raw steps. Other services ignore them, and `step=` mappings too.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from nox_tiers.ci.plan import PlannedStep
from nox_tiers.errors import UserError
from nox_tiers.plan.resolving import with_included
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import Project
from nox_tiers.project.step_keys import dependencies_of, is_conditional, key_of, named_by

Step = dict[str, Any]

_KINDS = ("wait", "waiter", "block", "input", "trigger", "command", "commands", "script")
_SYNONYMS = {"waiter": "wait", "manual": "block"}
# This finds the agent's `pipeline upload`, also as a list of words, and our `pipeline -- --upload`.
_UPLOAD = re.compile(r"""pipeline[\s\\"',]+(?:upload|--\s.*--upload)\b""")
_INTERPRETER = re.compile(r"(?:.*/)?(?:sh|bash|python[\d.]*)")
# These words may stand before the file that is run: keywords, wrappers, options and variables.
_BEFORE_A_SCRIPT = re.compile(
    r"source|[.{!]|if|then|else|do|exec|env|sudo|time|timeout|[\d.]+[smh]?|-.*|pipefail|\w+=.*"
)
_SCRIPT_BYTES = 1 << 20  # A larger file is not taken for a script.


def without_raw(project: Project) -> Project:
    """Return the project without its raw steps and its `step=` mappings."""
    suites = {}
    for name, suite in project.suites.items():
        targets = tuple(replace(target, step={}) for target in suite.hardware)
        suites[name] = replace(suite, step={}, hardware=targets)
    groups = {name: replace(group, step={}) for name, group in project.hardware.items()}
    return replace(project, suites=suites, hardware=groups, steps=())


def raw_steps(project: Project, tiers: Sequence[str]) -> list[Step]:
    """Return copies of the raw steps of these tiers.

    A step that has no key is given one, so that the verdict can ask the agent about it.
    """
    covered = {name for tier in tiers for name in with_included(tier, project.tiers)}
    wanted = (spec for spec in project.steps if not spec.tiers or covered.intersection(spec.tiers))
    steps = [copy.deepcopy(dict(spec.step)) for spec in wanted]
    for number, step in enumerate(settings_of_each(steps), 1):
        if not key_of(step):
            label = str(step.get("label") or step.get("name") or _kind_of(step))
            words = re.findall(r"[a-z0-9]+", re.sub(r":[\w+-]+:", " ", label.lower()))
            step["key"] = f"{'-'.join(words)[:30] or 'step'}_{number}_{slug(*tiers)[-60:]}"
    return steps


def settings_of_each(steps: list[Any]) -> Iterator[Step]:
    """Yield the settings of each step, in groups too. A bare "wait" is replaced by a mapping."""
    for index, step in enumerate(steps):
        if isinstance(step, str):
            step = steps[index] = {step: None if step.startswith("wait") else step}
        if not isinstance(step, dict) or not isinstance(step.get("steps") or [], list):
            raise UserError(f"a raw group has {step!r} among its steps; give a list of mappings")
        yield _settings_of(step)
        yield from settings_of_each(step.get("steps") or [])


def _settings_of(step: Step) -> Step:
    """Return a step's settings, which Buildkite also accepts nested under the step's kind."""
    return next((step[kind] for kind in _KINDS if isinstance(step.get(kind), dict)), step)


def _kind_of(step: Mapping[str, Any]) -> str:
    kind = str(next((kind for kind in _KINDS if kind in step), step.get("type", "command")))
    return _SYNONYMS.get(kind, kind)


def in_upload_order(
    steps: Sequence[Step], running: Sequence[Step], held: Sequence[Step] = ()
) -> list[Step]:
    """Return `steps` with `running` in front of their first block, and `held` at the end.

    A block stops every later step that names no dependency, so the place of a step matters. The
    planner and the upload both call this, so they agree on what each step waits for.
    """
    blocks = (index for index, step in enumerate(steps) if _kind_of(step) == "block")
    first_block = next(blocks, len(steps))
    return [*steps[:first_block], *running, *steps[first_block:], *held]


def graph_of(steps: Sequence[Step], verdict_key: str, checkout: Path) -> dict[str, PlannedStep]:
    """Return each step by its key, with all that it waits for."""
    graph = {step.key: step for step in _linked(steps, checkout)}
    blocks = {key for key, step in graph.items() if step.is_held}
    gates = ancestors_among(graph, {verdict_key, *blocks})
    return {
        key: replace(
            step, gates=tuple(sorted(gates[key])), is_held=step.is_held or bool(gates[key] & blocks)
        )
        for key, step in graph.items()
    }


def _linked(
    steps: Sequence[Step],
    checkout: Path,
    inherited: Sequence[str] = (),
    in_conditional_group: bool = False,
) -> Iterator[PlannedStep]:
    """Yield the steps with the dependencies that they name, and those that their places imply.

    `inherited` are the dependencies of the group that they are in.
    """
    last_barrier: list[str] = []
    since_barrier: list[str] = []
    for step in steps:
        settings = _settings_of(step)
        kind = "group" if step.get("steps") else _kind_of(step)
        key = key_of(settings) or ""
        named = [named_by(dependency) for dependency in dependencies_of(settings)]
        is_explicit = "depends_on" in settings
        if kind == "wait" or (kind == "block" and not is_explicit):
            after = [*inherited, *last_barrier, *since_barrier, *named]
        elif is_explicit or kind == "input":
            after = [*inherited, *named]
        else:
            after = [*inherited, *last_barrier]
        # The upload fills in a "$" in a key, so the verdict cannot ask about such a step.
        conditional = in_conditional_group or is_conditional(settings) or "$" in key
        if kind == "group":
            yield from _linked(step["steps"], checkout, after, conditional)
            after = [key_of(_settings_of(member)) or "" for member in step["steps"]]
        yield PlannedStep(
            key=key,
            after=tuple(after),
            is_held=kind in ("block", "input"),
            may_be_skipped=conditional,
            is_barrier=kind in ("block", "input", "wait", "group"),
            uploads_steps=_uploads_steps(settings, checkout),
        )
        if kind in ("wait", "block"):
            last_barrier, since_barrier = [key], []
        elif kind != "input":
            since_barrier.append(key)


def _uploads_steps(step: Step, checkout: Path) -> bool:
    """Return whether the step's command, or a file that the command runs, uploads a pipeline."""
    written = step.get("command") or step.get("commands") or step.get("script") or ""
    command = "\n".join(map(str, written)) if isinstance(written, list) else str(written)
    texts = [command]
    for word in set(_programs_of(command)):
        with suppress(OSError):
            file = checkout / word
            if not word.startswith("/") and file.is_file() and file.stat().st_size < _SCRIPT_BYTES:
                texts.append(_without_comment_lines(file.read_text(errors="replace")))
    return any(map(_UPLOAD.search, texts))


def _programs_of(script: str) -> Iterator[str]:
    """Yield the first word of each command, and each word that a shell or Python is to run."""
    lines = _without_comment_lines(script).replace("\\\n", " ")
    for command in re.split(r"[\n;&|()`]", lines):
        expects_program = True
        for word in re.sub(r"[\"']", "", command).split():
            if _INTERPRETER.fullmatch(word):
                expects_program = True
            elif expects_program and not _BEFORE_A_SCRIPT.fullmatch(word):
                yield word
                expects_program = False


def _without_comment_lines(script: str) -> str:
    return "\n".join(line for line in script.splitlines() if not line.lstrip().startswith("#"))


def ancestors_among(
    graph: Mapping[str, PlannedStep], marked: set[str]
) -> dict[str, frozenset[str]]:
    """Return, for each step, which of the marked keys it waits for, however indirectly."""
    dependencies = {key: step.after for key, step in graph.items()}
    ancestors: dict[str, frozenset[str]] = {}
    try:
        for key in TopologicalSorter(dependencies).static_order():
            after = dependencies.get(key, ())
            indirect = (ancestors[dependency] for dependency in after)
            ancestors[key] = frozenset(marked.intersection(after)).union(*indirect)
    except CycleError as error:
        raise UserError(
            f"these steps would wait for each other: {' -> '.join(reversed(error.args[1]))}; "
            "remove one depends_on, or move a wait"
        ) from None
    return ancestors
