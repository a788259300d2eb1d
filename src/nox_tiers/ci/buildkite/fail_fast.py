"""Implements --fail-fast: a failed test in one step stops the tier's other steps.

The steps tell each other through the build's meta-data. Buildkite's own way to cancel a build is
not used, since it would also react to a machine's fault, and would cancel the verdict too.
"""

from __future__ import annotations

from itertools import count

from nox_tiers.ci.buildkite import agent
from nox_tiers.project.paths import slug

_ASK_EVERY = 10  # Only one call of reason_to_cancel in this many asks the agent.


class FailFast:
    """Tells the other steps about a failure in this one, and checks for theirs."""

    def __init__(self, tier: str, step: str) -> None:
        self._key, self._step = f"nox-tiers-failed-{slug(tier)}", step
        self._calls = count()
        self._told = False
        # Someone wants a retried job to run to its end, whatever has failed before.
        self._listens = not agent.is_retry()

    def tell(self, has_failure: bool) -> None:
        """Tell the other steps, once, if this step has a failure."""
        if has_failure and not self._told:
            agent.remember(self._key, self._step)
            self._told = True

    def reason_to_cancel(self, has_failure: bool) -> str | None:
        """Return why this step should stop, or None if it should go on."""
        self.tell(has_failure)
        if self._told or not self._listens or next(self._calls) % _ASK_EVERY:
            return None
        step = agent.recall(self._key)
        self._listens = not step
        return step and f"it was cancelled, since the step {step} had a failure"
