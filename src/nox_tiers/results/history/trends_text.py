"""Putting trends into words, for the terminal and for history.html."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone
from statistics import median

from nox_tiers.results.history.trend_format import (
    Cost,
    Failing,
    Flaky,
    Jump,
    Polluted,
    TierTrend,
    Trends,
)
from nox_tiers.results.terminal.summary import show_figure
from nox_tiers.terminal_text import one_line, table
from nox_tiers.units import count_of, show_duration
from nox_tiers.usage.savings import watch_lines
from nox_tiers.wording import listing

COST_HEADINGS = ("machine-hours", "device-hours", "cost")
_LATEST, _MOST_LISTED = 5, 50


def day_of(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%d")


def heading(trends: Trends) -> str:
    if trends.since is None:
        return "No run is stored yet"
    return f"{count_of(trends.runs, 'run')} since {day_of(trends.since)}"


def tier_line(trend: TierTrend) -> str:
    points, last = trend.points, trend.points[-1]
    line = f"the last run took {show_duration(last.seconds)}"
    if budget := last.budget_seconds:
        line += f", {last.seconds / budget:.0%} of its budget of {show_duration(budget)}"
    usual = median(point.seconds for point in points[-_LATEST:])
    line += f"; recent runs took about {show_duration(usual)}"
    line += f", and the first {show_duration(points[0].seconds)}"
    if any(point.budget_seconds for point in points):
        over = sum(point.seconds > (point.budget_seconds or float("inf")) for point in points)
        line += f"; over budget in {over:,} of {count_of(len(points), 'whole run')}"
    return line


def jump_line(jump: Jump) -> str:
    before, after = show_duration(jump.seconds_before), show_duration(jump.seconds_after)
    line = f"jumped from {before} to {after} on {day_of(jump.time)}"
    if jump.commit:
        line += f" at commit {jump.commit}"
        if jump.previous_commit:
            line += f", the first run after {jump.previous_commit}"
    if jump.suite:
        line += f"; {jump.suite} grew most"
    return line


def flaky_line(flaky: Flaky) -> str:
    seconds = flaky.minutes * 60
    cost = "less than a second" if seconds < 1 else show_duration(seconds)
    times = count_of(flaky.failures, "time")
    line = f"failed {times} on code where it also passed, which cost {cost} of machine time"
    return _with_owners(line, flaky.owners)


def failing_line(failing: Failing) -> str:
    where = f"{failing.tier} at commit {failing.commit}" if failing.commit else failing.tier
    if not failing.last_passed:
        return f"fails in {where}, and no pass of it is stored"
    return f"fails in {where}, and last passed at commit {failing.last_passed}"


def polluted_line(polluted: Polluted) -> str:
    times, suspects = count_of(polluted.failures, "time"), listing(polluted.suspects, most=3)
    line = f"failed {times}, only where its worker had first run {suspects}"
    return _with_owners(line, polluted.owners)


def _with_owners(line: str, owners: Sequence[str]) -> str:
    return f"{line}; owners: {' '.join(owners)}" if owners else line


def cost_cells(cost: Cost) -> list[str]:
    money = "" if cost.money is None else show_figure(cost.money, decimals=2)
    hours = [show_figure(time, decimals=2) for time in (cost.machine_hours, cost.device_hours)]
    return [*hours, money]


def cost_unit(costs: Sequence[Cost]) -> str:
    """Say what unit the costs are in. A declaration gives only a number, and no currency."""
    if all(cost.money is None for cost in costs):
        return "To see costs, give Hardware(cost=) the price of a machine-hour."
    return "Costs are in the currency of Hardware(cost=), which is the price of a machine-hour."


def as_text(trends: Trends) -> str:
    blocks = [[heading(trends)]]
    for trend in trends.tiers:
        jumps = [f"  {one_line(jump_line(jump))}" for jump in trend.jumps]
        blocks.append([f"{one_line(trend.name)}: {tier_line(trend)}", *jumps])
    if trends.failing:
        tests = [_entry(test.id, failing_line(test)) for test in trends.failing]
        blocks.append([f"Failing tests: {len(tests)}", *tests[:_MOST_LISTED]])
    if trends.selection:
        lines = [f"  {one_line(line)}" for line in watch_lines(trends.selection)]
        blocks.append(["Selection by usage:", *lines])
    if trends.polluted:
        tests = [_entry(test.id, polluted_line(test), test.search) for test in trends.polluted]
        blocks.append([f"Polluted tests: {len(tests)}", *tests[:_MOST_LISTED]])
    if trends.runs:
        tests = [_entry(test.id, flaky_line(test), test.quarantine) for test in trends.flaky]
        blocks.append([f"Flaky tests: {len(tests) or 'none'}", *tests[:_MOST_LISTED]])
        blocks.append([_cost_table("suite", trends.by_suite)])
        blocks.append([_cost_table("queue", trends.by_queue), cost_unit(trends.by_queue)])
    return "\n\n".join("\n".join(block) for block in blocks)


def _entry(test: str, finding: str, *to_copy: str) -> str:
    return "\n    ".join([f"  {one_line(test)}", one_line(finding), *to_copy])


def _cost_table(kind: str, costs: Sequence[Cost]) -> str:
    rows = [[kind, *COST_HEADINGS], *([cost.name, *cost_cells(cost)] for cost in costs)]
    return table(rows, right=(1, 2, 3))
