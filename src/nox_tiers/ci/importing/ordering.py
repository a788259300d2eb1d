"""Joins all documents into one flat list of steps, in which every dependency is written out.

The generated pipeline puts its steps in another order. So each dependency that a wait, a block or a
group implied must become a depends_on. Of a group, only the heading is kept.

Each wait, block and group first gets a *join*: an added step that only waits for other steps. A
dependency on a small join is then replaced by those steps. A large join stays, since otherwise a
wait in the middle of 2,000 steps would become a million dependencies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from nox_tiers.ci.importing import vllm_dialect
from nox_tiers.ci.importing.documents import Entry, is_config
from nox_tiers.ci.importing.old_steps import OldStep, fields_of, not_carried, standard_step
from nox_tiers.ci.importing.triggers import either, run_all_sources
from nox_tiers.errors import UserError
from nox_tiers.project.python_source import Names
from nox_tiers.project.step_keys import named_by

_MOST_STEPS = 4000  # This is Buildkite's limit for one build.
_MOST_NAMED = 20  # A join that waits for more steps than this is large.
_DEFAULTS = ("image", "secrets", "priority")  # A pipeline sets these for all of its steps.
_OF_A_GROUP = ("group", "label", "if", "skip", "if_changed", "allow_dependency_failure")
_LENIENCY = ("continue_on_failure", "allow_dependency_failure")
_OF_A_WAIT = ("wait", "waiter", "type", "key", *_LENIENCY)


@dataclass
class Pipeline:
    """The old steps, in their order."""

    steps: list[OldStep] = field(default_factory=list)
    waits: int = 0
    notes: list[str] = field(default_factory=list)  # These are about no step in particular.
    run_all: list[str] = field(default_factory=list)  # A change to these runs every step.


def pipeline_of(documents: Sequence[Entry]) -> Pipeline:
    pipeline = Pipeline()
    configs = list(filter(is_config, documents))
    image = vllm_dialect.image_of(configs)
    keys: dict[str, OldStep] = {}
    for document in documents:
        if not is_config(document):
            reader = _Reader(pipeline)
            reader.read(document, image)
            keys = reader.keys | keys
        if sum(not step.is_join for step in pipeline.steps) > _MOST_STEPS:
            document.refuse(None, f"over {_MOST_STEPS:,} steps fit in no build; import fewer")
    if all(step.is_join for step in pipeline.steps):
        raise UserError("the pipeline has only waits and empty groups; name another file")
    pipeline.steps = _with_dependencies_written(pipeline.steps, keys)
    _refuse_cycle(pipeline.steps)
    pipeline.run_all = either([run_all_sources(config, pipeline.notes) for config in configs])
    return pipeline


class _Reader:
    """Adds the steps of one document to the pipeline.

    Not every step has a key yet, so for now a dependency may hold an OldStep in place of a key.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.keys: dict[str, OldStep] = {}  # The key of a wait or a group leads to its join.

    def read(self, document: Entry, image: str | None) -> None:
        if not document.get("steps"):
            self._note(document, None, "this has no steps, so nothing of it is imported")
            return
        if vllm_dialect.is_used_by(document):
            steps, known = vllm_dialect.steps_of(document, image), vllm_dialect.OF_A_FILE
            for step in steps:
                self._define(step.key, step)
        else:
            steps, known = self._flatten(document, []), ("steps", "env", "agents", *_DEFAULTS)
            for step in steps:
                _apply_defaults(document, step)
        for key, value in document.items():
            if key == "notify":
                why = "it belongs to a whole pipeline; add it to the one that uploads ours"
                self._note(document, key, not_carried(key, value, why))
            elif key not in known:
                note = f'"{key}" is not a key of a pipeline, so only its anchors were used'
                self._note(document, key, note)
        _look_up_keys(steps, self.keys)  # Another document may use the same keys.
        self._pipeline.steps += steps

    def _note(self, entry: Entry, key: str | None, note: str) -> None:
        self._pipeline.notes.append(f"{entry.place(key)}: {note}")

    def _define(self, key: str | None, step: OldStep) -> None:
        if key in self.keys:
            step.entry.refuse("key", f'an earlier step has the key "{key}" too; rename one')
        if key:
            self.keys[key] = step

    def _flatten(self, holder: Entry, inherited: list[Any]) -> list[OldStep]:
        """Return the steps of a document or group, each with the `inherited` dependencies too."""
        steps: list[OldStep] = []
        earlier: list[OldStep] = []  # These are all steps so far, or a step that stands for them.
        barrier: list[OldStep] = []  # A step that has no depends_on waits for this.
        for entry in holder.steps():
            fields, declared = fields_of(entry), entry.needs()
            needs = [*inherited, *(barrier if declared is None else declared)]
            if "wait" in entry or "waiter" in entry or entry.get("type") in ("wait", "waiter"):
                step = self._read_wait(entry, fields, earlier)
                barrier = [step]
                if _is_large(step) and not _is_lenient(step):
                    earlier = [step]
            elif "steps" in entry:
                in_group = self._flatten(entry, needs)
                self._dissolve_group(entry, fields, in_group)
                members = [member for member in in_group if not member.is_join]
                steps += in_group
                earlier += members
                step = _join(entry, members)
            else:
                step = standard_step(entry, fields)
                if step.is_block and declared is None:
                    # Such a block waits for all earlier steps, and so stands for them from now on.
                    needs, earlier = [*inherited, *earlier], []
                step.needs = needs if needs or declared is not None else None
                earlier.append(step)
            self._define(fields.get("key"), step)
            steps.append(step)
            if step.is_block:
                barrier = [_join(entry, earlier)]
                steps += barrier
        return steps

    def _read_wait(self, entry: Entry, fields: dict[str, Any], earlier: list[OldStep]) -> OldStep:
        """Return the join for a wait."""
        self._pipeline.waits += 1
        for key, value in fields.items():
            if key not in _OF_A_WAIT:
                why = "this wait became plain dependencies"
                self._note(entry, key, not_carried(key, value, why))
        join = _join(entry, earlier, entry.needs() or [])
        if any(map(entry.is_true, _LENIENCY)):
            join.fields["allow_dependency_failure"] = True
        return join

    def _dissolve_group(self, entry: Entry, fields: dict[str, Any], members: list[OldStep]) -> None:
        """Hand a group's heading and conditions down to its members."""
        for key, value in fields.items():
            if key in _OF_A_GROUP:
                for step in members:
                    _inherit(step, key, value)
            elif key not in ("steps", "key"):
                why = "a generated group has only a heading"
                self._note(entry, key, not_carried(key, value, why))


def _join(entry: Entry, steps: Sequence[OldStep], more_needs: Sequence[Any] = ()) -> OldStep:
    """Return a step that only waits for `steps`, so that later steps need not name them all."""
    fields: dict[str, Any] = {"label": f"wait for {len(steps):,} steps", "commands": ["true"]}
    if agents := next(filter(None, (step.fields.get("agents") for step in steps)), None):
        fields["agents"] = agents
    reason = "it stands for the many steps that later ones wait for"
    return OldStep(entry, fields, [*steps, *more_needs], raw_because=reason, is_join=True)


def _is_large(join: OldStep) -> bool:
    return len(join.needs or []) > _MOST_NAMED


def _is_lenient(join: OldStep) -> bool:
    """Return whether the steps after a join run even if one before it has failed."""
    return bool(join.fields.get("allow_dependency_failure"))


def _look_up_keys(steps: Sequence[OldStep], keys: Mapping[str, OldStep]) -> None:
    """Make each dependency that names one of these keys hold the step itself."""
    for step in steps:
        needs = step.needs or []
        for index, need in enumerate(needs):
            other = _step_in(need)
            if not isinstance(other, OldStep) and str(other) in keys:
                needs[index] = _pointed_at(need, keys[str(other)])


def _with_dependencies_written(steps: list[OldStep], keys: Mapping[str, OldStep]) -> list[OldStep]:
    """Return the steps, with unique keys in their dependencies, and without needless joins."""
    _look_up_keys(steps, keys)
    needs = (_step_in(need) for step in steps for need in step.needs or [])
    awaited = {other for other in needs if isinstance(other, OldStep)}
    steps = [step for step in steps if not step.is_join or (_is_large(step) and step in awaited)]
    names = Names(keys)
    for step in steps:
        if step.key and keys[step.key] is not step:
            old, step.fields["key"] = step.key, names.take(step.key, "step")
            step.notes.append(f'another file has the key "{old}" too, so this is "{step.key}"')
    # The steps will be reordered, and one with no depends_on would wait for any block in front of
    # it. So if there is a block, every step gets a depends_on, even an empty one.
    has_block = any(step.is_block or step.optional for step in steps)
    for step in steps:
        if step.needs is not None or has_block:
            step.needs = _as_keys(step.needs or [], names)
    return steps


def _as_keys(needs: Sequence[Any], names: Names) -> list[Any]:
    """Return dependencies as Buildkite takes them. A step that has no key gets one."""
    written: dict[str, Any] = {}
    pending, opened = list(needs), set()
    for need in pending:  # The list grows while it is read.
        other = _step_in(need)
        if not isinstance(other, OldStep):
            written.setdefault(str(other), need)
        elif not other.is_join or _is_large(other):
            key = other.fields["key"] = other.key or names.take(other.label, "step")
            written.setdefault(key, _pointed_at(need, key))
        elif other not in opened:
            opened.add(other)
            settings = {"step": other, "allow_failure": True} if _is_lenient(other) else need
            for inner in other.needs or []:
                pending.append(inner if isinstance(inner, dict) else _pointed_at(settings, inner))
    return list(written.values())


def _step_in(need: Any) -> Any:
    return need["step"] if isinstance(need, dict) else need


def _pointed_at(need: Any, other: object) -> Any:
    """Return a dependency with the same settings as `need`, on another step."""
    return {**need, "step": other} if isinstance(need, dict) else other


def _inherit(step: OldStep, key: str, value: Any) -> None:
    if key in ("group", "label"):
        step.group_label = str(value)
    elif step.is_gate and key in ("skip", "if_changed"):
        step.notes.append(not_carried(f"its group's {key}", value, "a block cannot have it"))
    elif key == "if" and key in step.fields:
        step.fields[key] = f"({value}) && ({step.fields[key]})"
    elif step.fields.setdefault(key, value) != value:
        step.notes.append(not_carried(f"its group's {key}", value, "the step sets that key itself"))


def _apply_defaults(document: Entry, step: OldStep) -> None:
    if "commands" in step.fields or "plugins" in step.fields:
        for key in ("env", "agents"):
            if merged := document.pairs(key) | step.fields.get(key, {}):
                step.fields[key] = merged
        for key in (key for key in _DEFAULTS if key in document):
            value = step.fields.setdefault(key, document[key])
            if value is not document[key] and key == "secrets":
                step.notes.append(not_carried("the pipeline's secrets", document[key], "add them"))


def _refuse_cycle(steps: Sequence[OldStep]) -> None:
    keyed = {step.key: step for step in steps if step.key}
    try:
        graph = {key: list(map(named_by, step.needs or [])) for key, step in keyed.items()}
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        problem = f"these steps wait for each other: {' -> '.join(cycle)}; remove one link"
        keyed[cycle[0]].entry.refuse("depends_on", problem)
