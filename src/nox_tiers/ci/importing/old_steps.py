"""Reads one step of the old pipeline into Buildkite's own keys, whatever its dialect."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from nox_tiers.ci.importing.documents import Entry, template_error
from nox_tiers.ci.importing.machines import Group

PLACEHOLDER = re.compile(r"\{\{-?\s*(?!matrix|end\b|else\b)[A-Za-z_][\w.]*\s*(?:\||-?\}\})")
_ALWAYS_RUN = re.compile(r"image-build|(?:ensure-ci|refresh-rocm)-base-amd$")
_SYNONYMS = {"label": ("name",), "key": ("id", "identifier"), "commands": ("command",)}
# These are the keys that Buildkite's schema accepts for each kind of step.
_OF_ANY_STEP = "label|key|type|if|branches|allow_dependency_failure"
_OF_A_GATE = "block|input|blocked_state|fields|prompt|submit|allowed_teams"
_OF_A_TRIGGER = "trigger|async|build|if_changed|skip|soft_fail"
_OF_A_COMMAND = (
    "commands?|script|env|agents|plugins|retry|soft_fail|skip|if_changed|priority|parallelism"
    "|timeout_in_minutes|concurrency(?:_group|_method)?|artifact_paths|notify|image|matrix"
    "|cancel_on_build_failing|secrets|cache|checkout|signature"
)


@dataclass(eq=False)
class OldStep:
    """A step of the pipeline that is imported."""

    entry: Entry
    fields: dict[str, Any]
    needs: list[Any] | None = None  # This is its depends_on, if one was given or is implied.
    notes: list[str] = field(default_factory=list)  # The user must check these.
    group_label: str = ""
    raw_because: str | None = None  # If this is set, the step must stay raw, for this reason.
    sources: list[str] = field(default_factory=list)
    is_join: bool = False  # The importer added it, to stand for the steps in its `needs`.
    # Only vLLM's dialect sets the following fields.
    hardware: Group | None = None
    cwd: str = "."
    workspace: str | None = None  # Its image has the checkout in this folder.
    optional: bool = False
    mirror_of: OldStep | None = None
    container: list[Any] | None = None  # vLLM's generator gave it these plugins.

    @property
    def key(self) -> str | None:
        return self.fields.get("key")

    @property
    def label(self) -> str:
        names = (self.fields.get(key) for key in ("label", "block", "input", "trigger", "key"))
        commands = self.fields.get("commands", [])
        return next(
            (name for name in (*names, *commands) if name and isinstance(name, str)), "step"
        )

    @property
    def always_runs(self) -> bool:
        """Whether vLLM's generator runs the step whatever has changed, as it does image builds."""
        return bool(_ALWAYS_RUN.match(self.key or ""))

    @property
    def runs_only_with_all(self) -> bool:
        """Whether vLLM's generator ran the step only if a change matched run_all_patterns."""
        return bool(self.workspace) and not (self.sources or self.optional or self.always_runs)

    @property
    def is_gate(self) -> bool:
        return self.is_block or "input" in self.fields or self.fields.get("type") == "input"

    @property
    def is_block(self) -> bool:
        return "block" in self.fields or self.fields.get("type") in ("block", "manual")


def standard_step(entry: Entry, fields: dict[str, Any]) -> OldStep:
    """Return a step of a plain pipeline. A key that Buildkite lacks becomes a note."""
    step = OldStep(entry, fields)
    of_kind = _OF_A_TRIGGER if "trigger" in fields else _OF_A_COMMAND
    if step.is_gate:
        of_kind = _OF_A_GATE
    for key in [key for key in fields if not re.fullmatch(f"{_OF_ANY_STEP}|{of_kind}", key)]:
        value = fields.pop(key)
        if key == "source_file_dependencies" and not step.is_gate:
            step.sources = entry.texts(key)
        else:
            step.notes.append(not_carried(key, value, "Buildkite has no such key for this step"))
    return step


def not_carried(key: str, value: object, why: str) -> str:
    return f"{key}: {json.dumps(value, ensure_ascii=False)} is not carried over: {why}"


def fields_of(entry: Entry) -> dict[str, Any]:
    """Return a step's keys except depends_on, with synonyms and forms of values made uniform."""
    fields: dict[str, Any] = {}
    for key, value in entry.items():
        name = next((name for name, others in _SYNONYMS.items() if key in others), key)
        if name == "commands" and isinstance(value, dict):  # A whole step is nested in it.
            name = key
        elif name == "commands":
            value = entry.texts(key)
        elif name in ("label", "key"):
            value = " ".join(entry.texts(key)) or None
        elif name in ("env", "agents"):
            value = entry.pairs(key) or None
        elif name in ("parallelism", "timeout_in_minutes") and "$" not in str(value):
            value = entry.number(key) or None
        elif name in ("soft_fail", "allow_dependency_failure") and isinstance(value, str):
            value = entry.is_true(key)
        if name in fields:
            entry.refuse(key, f'"{key}" repeats "{name}" under another name; keep one of them')
        if name in ("label", "key", "agents") and PLACEHOLDER.search(str(value)):
            raise template_error(entry.place(key))
        if name in ("block", "input"):
            value = value or name
        if value is not None and name != "depends_on":
            fields[name] = value
    return fields
