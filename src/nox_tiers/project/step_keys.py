"""Reading the keys of a Buildkite step that the user wrote, in `Step` or in `step=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_CONDITIONS = ("if", "if_changed", "branches", "skip")


def key_of(step: Mapping[str, Any]) -> str | None:
    """Return the step's key, which Buildkite accepts under three names."""
    return next((str(step[name]) for name in ("key", "id", "identifier") if step.get(name)), None)


def dependencies_of(step: Mapping[str, Any]) -> list[Any]:
    written = step.get("depends_on") or []
    return list(written) if isinstance(written, list) else [written]


def named_by(dependency: object) -> str:
    """Return the key that an entry of depends_on names. An entry is a key or a mapping."""
    return str(dependency.get("step") if isinstance(dependency, Mapping) else dependency)


def is_conditional(step: Mapping[str, Any]) -> bool:
    """Return whether the step has a condition by which Buildkite itself may skip it."""
    return any(step.get(name) for name in _CONDITIONS)


def excuses_of(step: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys by which a build may pass although the step has not."""
    return {name: step[name] for name in (*_CONDITIONS, "soft_fail") if step.get(name)}


def may_fail(step: Mapping[str, Any]) -> bool:
    """Return whether the step's soft_fail covers the exit status 1, which failing tests give."""
    soft = step.get("soft_fail")
    statuses = [rule.get("exit_status") for rule in soft] if isinstance(soft, list) else [soft]
    # `soft_fail: true` matches too, because True equals 1.
    return any(status in (1, "1", "*", "true") for status in statuses)
