"""Infers how long a build's jobs waited: in the queue, and for raw steps such as an image build.

No service says when a raw step ended. It had ended when the first job that waits for it began, so
that time is used. All times come from the clocks of the jobs' own machines.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nox_tiers.ci.plan import BuildPlan
from nox_tiers.results.result import Run, TierTime


class BuildClock:
    """Estimates when each step of a build was free to start, and when it ended."""

    def __init__(self, plan: BuildPlan, runs: Mapping[str, Sequence[Run]]) -> None:
        """`runs` has an entry for the key of every job, even of one that did not run."""
        self._plan, self._runs = plan, runs
        self._after = {step.key: step.after for step in plan.steps}
        began = {key: min(run.info.began for run in runs[key]) for key in runs if runs[key]}
        self._start = plan.planned_at or min(began.values(), default=0.0)
        self._ended: dict[str, float] = {}
        self._raw_seconds: dict[str, float] = {}
        for key in sorted(began, key=began.__getitem__):
            self._ended[key] = max(run.info.began + run.seconds for run in runs[key])
            self._time_chain(self._untimed_raw_steps_before(key), began[key])

    def _untimed_raw_steps_before(self, job: str) -> set[str]:
        chain: set[str] = set()
        pending = list(self._after[job])
        while pending:
            key = pending.pop()
            is_raw = key in self._after and key not in self._runs
            if is_raw and key not in self._ended and key not in chain:
                chain.add(key)
                pending += self._after[key]
        return chain

    def _time_chain(self, chain: set[str], ended: float) -> None:
        """Give each step the time of the whole chain, since their own times are not known."""
        first_steps = [key for key in chain if chain.isdisjoint(self._after[key])]
        seconds = ended - min(map(self._ready_at, first_steps), default=ended)
        self._ended |= dict.fromkeys(chain, ended)
        if seconds > 0:
            self._raw_seconds |= dict.fromkeys(chain, round(seconds, 3))

    def _ready_at(self, key: str) -> float:
        return max([self._start, *(self._ended.get(other, 0.0) for other in self._after[key])])

    def seconds_of(self, key: str) -> float | None:
        """Return the most that a raw step can have taken, or None if no job waited for it."""
        return self._raw_seconds.get(key)

    def with_queue(self, tier: TierTime) -> TierTime:
        """Return the tier with its queue time, which includes the checkout and the agent's hooks.

        That is the longest that one of its jobs took to reach nox after it was free to start.
        """
        waits = []
        for job in self._plan.jobs:
            if job.job.tier == tier.name and job.is_awaited:  # A held job waited for a person.
                waits += [run.info.began - self._ready_at(job.key) for run in self._runs[job.key]]
        if not waits:
            return tier
        return replace(tier, waits={"queue": round(max(0.0, *waits), 3), **tier.waits})
