"""A selection on a machine, real or imagined, as far as it can be known without running it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from nox_tiers.advice.survey import Survey, Surveyed
from nox_tiers.planning.estimates import Estimates, by_group
from nox_tiers.planning.forecast import Forecast, Load, forecast
from nox_tiers.planning.routing import claim_here
from nox_tiers.planning.shards import assign_shards
from nox_tiers.records.manifest import Verdict
from nox_tiers.runner.spares import SpareStarts
from nox_tiers.runner.supervisor import Plan


@dataclass
class Prospect:
    """One part."""

    surveyed: Surveyed
    load: Load
    verdicts: list[Verdict]
    in_other_shards: int


@dataclass
class Outlook:
    plan: Plan
    prospects: Sequence[Prospect]
    estimates: Callable[[str], Estimates]
    collecting: float

    def forecast(self, without: Collection[str] = (), *, thorough: bool = True) -> Forecast:
        loads = [
            each.load._replace(
                tests=[test for test in each.load.tests if test.test.id not in without]
            )
            for each in self.prospects
        ]
        plan = self.plan
        return forecast(
            plan.project,
            plan.machine,
            loads,
            self.estimates,
            collecting=self.collecting,
            thorough=thorough,
            starts=SpareStarts,
        )


def look_ahead(
    plan: Plan, found: Survey, estimates: Callable[[str], Estimates] | None = None
) -> Outlook:
    placements = {each.job.key: (turn, each) for turn, each in enumerate(plan.placements)}
    prospects, committed = [], by_group(plan.committed)
    for each in (each for each in found.parts if each.job.key in placements):
        turn, placement = placements[each.job.key]
        routing, shard = each.routing, plan.request.shard
        homes = {}
        if shard.total > 1:
            turn += 0 if each.job.suite.ordered else each.part.index
            homes = assign_shards(
                each.job,
                each.selected.tests,
                routing.demands,
                committed(each.job.hardware.name),
                shard.total,
                turn,
            )
        ours = [test for test in routing.admitted if homes.get(test.test.id, shard.id) == shard.id]
        tests, verdicts = [], list(routing.verdicts)
        for test in ours:
            claim = placement.unavailable or claim_here(routing.demands[test.test.id], placement)
            if isinstance(claim, str):
                verdicts.append(Verdict(test.test.id, "unavailable", claim))
            else:
                tests.append(test._replace(claim=claim))
        load = Load(placement, each.part, tests, each.selected.unobtrusive)
        prospects.append(Prospect(each, load, verdicts, len(routing.admitted) - len(ours)))
    known = estimates or by_group(plan.learned, plan.committed)
    # The first job that is collected can begin.
    return Outlook(plan, prospects, known, min(found.seconds.values(), default=0.0))
