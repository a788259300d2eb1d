"""Calls the `buildkite-agent` program."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from nox_tiers.ci.handover import State
from nox_tiers.errors import MachineFault, UserError

PATIENCE_SECONDS = 90  # The agent itself retries for about a minute.

_BY_OUTCOME: dict[str, State] = {
    "passed": "passed",
    "hard_failed": "failed",
    "errored": "aborted",
    "soft_failed": "excused",
}
_BY_STATE: dict[str, State] = {
    "ignored": "skipped",
    "waiting_for_dependencies": "waiting",
    "ready": "running",
    "running": "running",
    "failing": "running",
    "canceled": "aborted",
}
# The agent has one exit status for all errors, so only its words show that the service was down.
_OUTAGE = re.compile(
    r"\b(?:429|5\d\d) [A-Z]|dial tcp|i/o timeout|deadline exceeded|connection reset|Client\.Timeout"
    r"|TLS handshake timeout|: (?:unexpected )?EOF$"
)
_NO_SUCH_STEP = re.compile(r"(?:^|: )404\b|\bno step found|\bstep\b[^:]* not found", re.IGNORECASE)


def is_retry() -> bool:
    """Return whether the current job is being tried again."""
    return os.environ.get("BUILDKITE_RETRY_COUNT", "0") not in ("", "0")


def _call(*args: str, text: str = "", seconds: float = 600) -> subprocess.CompletedProcess[str]:
    """Run the agent. Raise a MachineFault if it cannot be run, or cannot reach Buildkite."""
    try:
        done = subprocess.run(
            ["buildkite-agent", *args],
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineFault(
            f"buildkite-agent {args[0]} failed: {error}; in a container, mount the agent's binary"
        ) from None
    if done.returncode and _OUTAGE.search(_last_error(done)):
        raise MachineFault(f"buildkite-agent could not reach Buildkite:\n{done.stderr[-2000:]}")
    return done


def _last_error(done: subprocess.CompletedProcess[str]) -> str:
    """Return the line with which the agent gave up. Earlier lines are about earlier tries."""
    return done.stderr.strip().rpartition("\n")[2]


def upload(pipeline: str) -> None:
    if (done := _call("pipeline", "upload", text=pipeline)).returncode:
        raise UserError(f"buildkite-agent did not upload the pipeline:\n{done.stderr[-2000:]}")


def download(pattern: str, folder: Path) -> None:
    """Download the matching artifacts of every attempt, so that a retry hides no failure.

    It is not an error here if nothing matches.
    """
    done = _call("artifact", "download", pattern, f"{folder}/", "--include-retried-jobs")
    if done.returncode and "no artifacts found" not in (done.stderr + done.stdout).lower():
        raise MachineFault(f"buildkite-agent could not download {pattern}:\n{done.stderr[-2000:]}")


def annotate(body: str, style: str, context: str) -> None:
    if (done := _call("annotate", "--style", style, "--context", context, text=body)).returncode:
        raise MachineFault(f"buildkite-agent could not annotate the build:\n{done.stderr[-2000:]}")


def remove_annotation(context: str) -> None:
    """Remove an annotation if it exists. A failure is ignored."""
    with suppress(MachineFault):
        _call("annotation", "remove", "--context", context, seconds=60)


def state_of(step: str) -> State:
    """Return the state of the step with this key. It is "unknown" if Buildkite does not say.

    Any error but "not found" raises a MachineFault, since a step that has failed could otherwise
    be taken for one that is held or skipped.
    """

    def get(attribute: str) -> str:
        done = _call("step", "get", attribute, "--step", step, seconds=PATIENCE_SECONDS)
        if not done.returncode:
            return done.stdout.strip()
        if _NO_SUCH_STEP.search(_last_error(done)):
            return ""
        raise MachineFault(f"buildkite-agent could not get the step {step}:\n{done.stderr[-2000:]}")

    if (state := get("state")) != "finished":
        return _BY_STATE.get(state, "unknown")
    outcome = get("outcome")
    return _BY_OUTCOME.get(outcome, "skipped") if outcome else "unknown"


def remember(key: str, value: str, *, seconds: float = 5) -> None:
    """Store a value in the build's meta-data. If that fails, the step that needs it reports it."""
    with suppress(MachineFault):
        _call("meta-data", "set", key, value, seconds=seconds)


def recall(key: str, *, build: str = "", seconds: float = 5) -> str | None:
    """Return a value from the meta-data of this build, or of the build with the id `build`."""
    of_build = ["--build", build] if build else []
    with suppress(MachineFault):
        done = _call("meta-data", "get", key, "--default", "", *of_build, seconds=seconds)
        return (done.stdout.strip() or None) if not done.returncode else None
    return None
