"""For a tier over budget: the cases to move to the next tier so that it fits."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.outlook import Outlook
from nox_tiers.planning.jobs import with_included
from nox_tiers.records.project import Project, TierSpec
from nox_tiers.records.units import count_of, show_duration

_AIM = 0.9  # of the budget, since times vary


class Case(NamedTuple):
    id: str
    cost: float
    parameters: tuple[str, ...]

    @property
    def function(self) -> str:
        return self.id.partition("[")[0]


def moving_order(cases: Sequence[Case]) -> list[str]:
    """The dearest first, among those that lose the fewest values. Each function keeps a case."""
    left = Counter(case.function for case in cases)
    values = Counter((case.function, value) for case in cases for value in case.parameters)

    def loss(case: Case) -> int:
        return sum(values[case.function, value] == 1 for value in case.parameters)

    heap = [(loss(case), -case.cost, case) for case in cases]
    heapq.heapify(heap)
    order = []
    while heap:
        known, cost, case = heapq.heappop(heap)
        if loss(case) > known:  # it can only have grown
            heapq.heappush(heap, (loss(case), cost, case))
        elif left[case.function] > 1:
            left[case.function] -= 1
            values.subtract((case.function, value) for value in case.parameters)
            order.append(case.id)
    return order


def advise_moving(outlook: Outlook, tier: TierSpec, measured: float | None) -> Iterator[Advice]:
    """`measured` is the tier's last wall-clock, against which the forecast is scaled."""
    expected = outlook.forecast(thorough=False).seconds
    seconds = measured or expected
    if not tier.budget or seconds <= tier.budget or not expected:
        return
    cases = _cases(outlook)
    order = moving_order(list(cases.values()))

    def without(moved: Sequence[str]) -> float:
        return outlook.forecast(set(moved), thorough=False).seconds * seconds / expected

    aim = _AIM * tier.budget if without(order) <= _AIM * tier.budget else tier.budget
    count = bisect_left(range(len(order)), True, key=lambda at: without(order[:at]) <= aim)
    moved = sorted(order[:count])
    after = without(moved)
    finding = (
        f"{tier.name} takes {show_duration(seconds)}, over its budget of "
        f"{show_duration(tier.budget)}. "
    )
    if moved:
        finding += (
            f"Without {count_of(len(moved), 'case')} it would take about {show_duration(after)}, "
        )
        finding += f"keeping every test function and {_values_kept(cases, moved)} parameter values."
    edit = _edit(outlook.plan.project, tier, moved) if moved else ""
    if after > tier.budget:
        finding += " One case of each function is already too much."
        edit += '\nAlso give its suites shards="auto", smaller models, or more devices.'
    yield Advice("move", (seconds - after) / 60, "wall-clock", finding, edit.strip(), tuple(moved))


def _cases(outlook: Outlook) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for prospect in outlook.prospects:
        estimates = outlook.estimates(prospect.surveyed.job.hardware.name)
        probed = prospect.surveyed.selected.probed
        for test, claim, _ in prospect.load.tests:
            if test.id in probed and not test.bond and not test.skipped:
                share = claim.memory / prospect.load.placement.pool[0].memory if claim.shared else 1
                cost = estimates.test(test.id) * max(claim.devices, 1) * share
                cases[test.id] = Case(test.id, cost, probed[test.id].parameters)
    return cases


def _values_kept(cases: Mapping[str, Case], moved: Sequence[str]) -> str:
    def values(ids: set[str]) -> int:
        return len(
            {(cases[each].function, value) for each in ids for value in cases[each].parameters}
        )

    return f"{values(set(cases).difference(moved))} of {values(set(cases))}"


def _edit(project: Project, tier: TierSpec, moved: Sequence[str]) -> str:
    later = [
        each
        for each in project.tiers.values()
        if tier.name in with_included(each.name, project.tiers)[1:]
    ]
    lines = [
        f'Add this to the args= of Tier("{tier.name}"):',
        *(f"    {f'--deselect={each}'!r}," for each in moved),
    ]
    if not later:
        lines.append(
            f'And give them a tier that still runs them: Tier("later", includes=["{tier.name}"])'
        )
    else:
        lines.append(f"{later[0].name} includes {tier.name}, so it still runs them.")
        if later[0].marks and tier.marks:
            lines.append(
                f"Or mark those cases `{later[0].marks}` in place of `{tier.marks}`, with "
                "pytest.param."
            )
    return "\n".join(lines)
