"""Advice for a tier that is over budget: which cases to move to the next tier so that it fits."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.prediction import Prediction
from nox_tiers.advice.survey import Survey, machine_of
from nox_tiers.plan import fit
from nox_tiers.plan.placing import place
from nox_tiers.plan.resolving import with_included
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.steps import steps_of
from nox_tiers.project.specs import Project, TierSpec
from nox_tiers.results.result import Result
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

_AIM = 0.9  # The advice aims at this share of the budget, since times vary.
_MOST_FUNCTIONS = 3  # At most this many functions may lose their last case in the tier.
_STEPS = 256  # The cases that may move are divided into this many steps of about equal cost.


class Case(NamedTuple):
    """A test that might move to a later tier."""

    id: str
    cost: float  # This is in device-seconds.
    parameters: tuple[str, ...]

    @property
    def function(self) -> str:
        file, _, name = self.id.partition("::")
        return f"{file}::{name.partition('[')[0]}"


def advise_on_budget(
    plan: Plan, tier: TierSpec, survey: Survey, results: Sequence[Result]
) -> Iterator[Advice]:
    """Yield advice wherever the tier is over budget. `plan` runs the whole tier on this machine."""
    here = Prediction(plan, survey)
    # Each place has a prediction, and a factor that turns its forecasts into real seconds.
    places = {"on this machine": (here, _correction(here, tier, results))}
    for step in steps_of(plan.project, tier.name):
        if fit.shortfall(step.job.hardware, plan.machine):
            machine = machine_of(step.job.hardware, plan.machine)
            placements = place(step.members, machine, named=True)
            there = Prediction(replace(plan, machine=machine, placements=placements), survey)
            shards = step.shards(plan.project, plan.estimates)
            places[f"in the step {step.job.key}"] = there, 1 / shards
    moved: set[str] = set()
    for where, (prediction, scale) in places.items():
        if _is_timed(prediction) and (advice := _move(prediction, scale, where, tier, moved)):
            moved.update(advice.tests)
            yield advice


def _is_timed(prediction: Prediction) -> bool:
    """Return whether most tests have been timed. Guesses are no ground for moving tests."""
    timed = [
        part.estimates.measured(routed.test.id) is not None
        for part in prediction.parts
        for routed in part.share.runnable
    ]
    return 2 * sum(timed) > len(timed)


def _correction(prediction: Prediction, tier: TierSpec, results: Sequence[Result]) -> float:
    """Return the latest real time of just these tests on such a machine, over their forecast."""
    ids = {routed.test.id for part in prediction.parts for routed in part.share.runnable}
    for result in results:
        seconds = {timed.name: timed.seconds for timed in result.tiers}.get(tier.name)
        if not seconds or len(result.runs) != 1:
            continue
        info = result.runs[0].info
        if info.swaps or info.machine != prediction.plan.describe_machine():
            continue
        ran = {row.id for row in result.tests if row.attempts and not row.resumed}
        if ran == ids:
            return seconds / (prediction.forecast(thorough=False).seconds or seconds)
    return 1.0


def _move(
    prediction: Prediction, scale: float, where: str, tier: TierSpec, gone: Collection[str]
) -> Advice | None:
    """Return advice if the tier is over budget, even without the cases that are already `gone`."""

    def without(moved: Sequence[str]) -> float:
        return scale * prediction.forecast({*gone, *moved}, thorough=False).seconds

    if not tier.budget or (seconds := without([])) <= tier.budget:
        return None
    cases = {test: case for test, case in _cases(prediction).items() if test not in gone}
    order = moving_order(list(cases.values()))
    least = without(order)
    aim = _AIM * tier.budget if least <= _AIM * tier.budget else max(tier.budget, least)
    counts = counts_to_try([cases[test].cost for test in order])
    # This finds the first count that is enough, or else the last of all.
    enough = bisect_left(counts[:-1], True, key=lambda count: without(order[:count]) <= aim)
    moved = sorted(order[: counts[enough]])
    after = without(moved)
    finding = [
        f"{tier.name} takes {show_duration(seconds)} {where}, over its budget of "
        f"{show_duration(tier.budget)}."
    ]
    edit: list[str] = []
    if moved:
        finding.append(
            f"Without {count_of(len(moved), 'case')} it would take about {show_duration(after)}, "
            f"keeping every test function and {_values_kept(cases, moved)} parameter values."
        )
    if after > tier.budget:
        finding.append("Even one case of each function is too much.")
        left = [cases[test] for test in sorted(cases.keys() - moved)]
        left.sort(key=lambda case: -case.cost)
        if slow := _slow_cases_to_drop(left, lambda ids: without([*moved, *ids]), tier.budget):
            moved += slow
            after = without(moved)
            finding.append(
                f"Without all of {listing(cases[test].function for test in slow)} it would take "
                f"about {show_duration(after)}."
            )
        elif left:
            finding.append(f"The slowest: {listing(case.id for case in left[:_MOST_FUNCTIONS])}.")
        edit.append(
            'To keep every function, give its suites shards="auto", smaller models or more '
            "devices, or make the slowest tests faster."
        )
    if moved:
        edit[:0] = _edit(prediction.plan.project, tier, moved)
    minutes = (seconds - after) / 60
    return Advice("move", minutes, "wall-clock", "\n".join(finding), "\n".join(edit), tuple(moved))


def moving_order(cases: Sequence[Case]) -> list[str]:
    """Return the ids of the cases that may move, in the order in which they should.

    Cases that take the fewest parameter values out of the tier go first, and among those the
    costliest. The last case of each function stays.
    """
    left = Counter(case.function for case in cases)
    values = Counter((case.function, value) for case in cases for value in case.parameters)

    def loss(case: Case) -> int:
        return sum(values[case.function, value] == 1 for value in case.parameters)

    heap = [(loss(case), -case.cost, case) for case in cases]
    heapq.heapify(heap)
    order = []
    while heap:
        known, cost, case = heapq.heappop(heap)
        if loss(case) > known:  # Other cases have moved since, so it now loses more.
            heapq.heappush(heap, (loss(case), cost, case))
        elif left[case.function] > 1:
            left[case.function] -= 1
            values.subtract((case.function, value) for value in case.parameters)
            order.append(case.id)
    return order


def counts_to_try(costs: Sequence[float]) -> list[int]:
    """Return how many of the first cases it is worth trying to move, from none to all.

    Each try simulates the whole tier, so a larger tier must not get more of them.
    """
    totals = [0.0, *accumulate(costs)]
    steps = (bisect_left(totals, totals[-1] * step / _STEPS) for step in range(_STEPS))
    return sorted({*steps, len(costs)})


def _slow_cases_to_drop(
    cases: Sequence[Case], without: Callable[[Sequence[str]], float], budget: float
) -> list[str]:
    """Return the first few cases, if the tier fits without them and a test is left."""
    order = [case.id for case in cases[:-1]]
    for count in range(1, min(len(order), _MOST_FUNCTIONS) + 1):
        if without(order[:count]) <= budget:
            return order[:count]
    return []


def _cases(prediction: Prediction) -> dict[str, Case]:
    """Return the tests that may move, by id."""
    cases: dict[str, Case] = {}
    for part in prediction.parts:
        probed = part.surveyed.selected.probed
        for test, claim, *_ in part.share.runnable:
            if test.id in probed and not test.test_group and not test.skipped:
                share = claim.memory / part.placement.pool[0].memory if claim.shared else 1
                cost = part.estimates.test(test.id) * max(claim.devices, 1) * share
                cases[test.id] = Case(test.id, cost, probed[test.id].parameters)
    return cases


def _values_kept(cases: Mapping[str, Case], moved: Sequence[str]) -> str:
    def values(ids: set[str]) -> int:
        return len(
            {(cases[test].function, value) for test in ids for value in cases[test].parameters}
        )

    return f"{values(set(cases).difference(moved))} of {values(set(cases))}"


def _edit(project: Project, tier: TierSpec, moved: Sequence[str]) -> Iterator[str]:
    yield f'Add this to the args= of Tier("{tier.name}"):'
    yield from (f"    {f'--deselect={test}'!r}," for test in moved)
    names = list(project.tiers)
    included = with_included(tier.name, project.tiers)
    includers = [name for name in names if tier.name in with_included(name, project.tiers)[1:]]
    later = [name for name in names[names.index(tier.name) :] if name not in included]
    if includers:
        includer = project.tiers[includers[0]]
        yield f"{includer.name} includes {tier.name}, so it still runs them."
        if includer.marks and tier.marks:
            yield f"Or mark them `{includer.marks}` in place of `{tier.marks}`, with pytest.param."
    elif later:
        yield f'So that they still run, add "{tier.name}" to the includes= of Tier("{later[0]}").'
    else:
        yield f'So that they still run, add a tier: Tier("later", includes=["{tier.name}"])'
