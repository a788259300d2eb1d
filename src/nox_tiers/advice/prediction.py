"""Predicts what a plan would run on a real or imagined machine, and how long that would take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nox_tiers.advice.survey import Survey, Surveyed
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import JobKey, Placement
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.scheduling.forecast import Booking, Forecast, Load, forecast
from nox_tiers.plan.selecting import Share, share_of
from nox_tiers.results.clocks import covered
from nox_tiers.results.junit import headline
from nox_tiers.results.outcomes import FAILING


class PartPrediction(NamedTuple):
    """What one part would run."""

    surveyed: Surveyed
    placement: Placement
    share: Share
    estimates: Estimates


class Prediction:
    """What a plan would run, ready to be simulated."""

    def __init__(self, plan: Plan, survey: Survey) -> None:
        self.plan, self._collecting = plan, survey.seconds
        self.parts: list[PartPrediction] = []
        placements = {placement.job.key: placement for placement in plan.placements}
        for surveyed in survey.parts:
            if placement := placements.get(surveyed.job.key):
                routing = survey.route(surveyed, lambda part: placements.get(part.job.key))
                share = share_of(plan, placement, surveyed.part, surveyed.selected, routing)
                estimates = plan.estimates(placement.job.hardware.name)
                self.parts.append(PartPrediction(surveyed, placement, share, estimates))

    def forecast(self, without: Collection[str] = (), *, thorough: bool = True) -> Forecast:
        """Simulate the run, without the tests that have these ids."""
        loads = []
        for part in self.parts:
            tests = [routed for routed in part.share.runnable if routed.test.id not in without]
            loads.append(Load(part.placement, part.surveyed.part, tests))
        plan = self.plan
        return forecast(
            plan.project,
            plan.machine,
            loads,
            plan.estimates,
            collecting=self._collecting,
            thorough=thorough,
        )


def facts_of(prediction: Prediction) -> dict[str, Any]:
    """Return what `plan --json` prints."""
    plan, simulated = prediction.plan, prediction.forecast()
    seconds = round(simulated.seconds, 2)
    tiers = {job.tier.name: job.tier.budget for job in plan.jobs}
    bookings: dict[JobKey, list[Booking]] = {}
    for booking in simulated.bookings:
        bookings.setdefault(booking.load.placement.job.key, []).append(booking)
    jobs = [_job_facts(part, bookings.get(part.surveyed.job.key, ())) for part in prediction.parts]
    return {
        "machine": plan.describe_machine(),
        "tiers": [
            {"name": name, "seconds": seconds, "budget_seconds": budget}
            for name, budget in tiers.items()
        ],
        "seconds": seconds,
        "guessed_tests": sum(job["guessed_tests"] for job in jobs),
        "held": plan.held,
        "jobs": jobs,
        "schedule": [
            {
                "file": booking.chunk.batch.name,
                "suite": booking.load.placement.job.suite.name,
                "hardware": booking.load.placement.job.hardware.name,
                "tests": booking.chunk.stop - booking.chunk.start,
                "devices": booking.devices,
                "memory": booking.chunk.batch.kind.memory,
                "start": round(booking.start, 2),
                "end": round(booking.end, 2),
                "guess": not booking.chunk.batch.measured,
                "learned": booking.chunk.batch.tests[0].claim.auto == "learned",
            }
            for booking in simulated.bookings
        ],
    }


def _job_facts(part: PartPrediction, bookings: Sequence[Booking]) -> dict[str, Any]:
    surveyed, share, estimates = part.surveyed, part.share, part.estimates
    ids = [routed.test.id for routed in share.runnable]
    removed = Counter(surveyed.removed.values())
    removed.update(f"belonging to {other.key}" for other in share.routing.passed_on.values())
    by_usage = share.by_usage
    left_out = by_usage.held if by_usage and not by_usage.is_shadow else ()
    removed["the other shards"] = len(share.routing.runnable) - len(ids) - len(left_out)
    errors, cannot_run = {}, Counter[str]()
    for known in share.known_outcomes:
        if known.outcome in FAILING:
            errors[known.id] = known.message
        else:
            cannot_run[f"{known.outcome}: {headline(known.message)}"] += 1
    setups = sum(map(estimates.setup, {routed.test.file for routed in share.runnable}))
    return {
        **surveyed.job.key._asdict(),
        "part": surveyed.part.index,
        "collected": len(surveyed.collected.tests),
        "tests": ids,
        "work_seconds": round(setups + sum(map(estimates.test, ids)), 2),
        # Waiting for other suites uses up none of a job's budget.
        "busy_seconds": round(covered((booking.start, booking.end) for booking in bookings), 2),
        "budget_seconds": surveyed.job.budget,
        "guessed_tests": sum(estimates.measured(test) is None for test in ids),
        "learned": {
            routed.test.id: {"devices": routed.claim.counted, "memory": routed.claim.memory}
            for routed in share.runnable
            if routed.claim.auto == "learned"
        },
        "unmeasured_tests": sum(
            bool(routed.claim.auto) and not routed.use and not routed.test.skipped
            for routed in share.runnable
        ),
        "by_usage": by_usage
        and {
            "is_shadow": by_usage.is_shadow,
            "held": by_usage.held,
            "held_seconds": by_usage.seconds,
            "reasons": share.reasons,
        },
        "removed": {why: count for why, count in removed.items() if count > 0},
        "cannot_run": dict(cannot_run),
        "errors": errors,
    }
