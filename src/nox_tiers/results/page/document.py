"""Gathering everything that the template of report.html shows."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nox_tiers.results import comparing
from nox_tiers.results.outcomes import MEANINGS
from nox_tiers.results.page.critical_path import critical_paths, path_table
from nox_tiers.results.page.naming import LogNames, shard_name
from nox_tiers.results.page.rendering import LISTED, render
from nox_tiers.results.page.table_data import table_data
from nox_tiers.results.page.timeline_data import timeline_data
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row, SuiteTime, TierTime
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.failure_text import error_line
from nox_tiers.results.verdict import is_over, over_budget
from nox_tiers.results.workers import after_others, work_by_worker
from nox_tiers.terminal_text import one_line
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

_LINES_IN_SIGHT = 12  # A failure's box shows this many lines of output before it scrolls.
# The colour and the sign of each status. Any other status gets a red cross.
_EMBLEMS = {"passed": ("good", "✓"), "over_budget": ("bad", "!"), "interrupted": ("warn", "!")}


class _Clock(NamedTuple):
    """A line of the table of budgets."""

    name: str
    hardware: str  # This is empty for a tier.
    cells: list[str]  # The wall-clock, the budget, and how much of the budget was used.
    counts: str
    within: float  # The share of the bar's width that is within the budget.
    over: float  # The share that is over it.


class _Failure(NamedTuple):
    row: Row
    headline: str
    facts: list[str]
    is_long: bool  # The box scrolls, so the error may be out of sight.
    rerun: str
    polluter_search: str  # This is empty if the test was the first in its worker.


def report_html(result: Result) -> str:
    paths, work = critical_paths(result), work_by_worker(result)
    tally = Counter(row.outcome for row in result.tests)
    failed = result.failed_rows
    tiers = listing(tier.name for tier in result.tiers)
    return render(
        "report.html",
        result=result,
        title=f"{tiers} {result.status.replace('_', ' ')}".strip(),
        emblem=_EMBLEMS.get(result.status, ("bad", "✕")),
        reason=_reason(result),
        facts=_facts(result),
        tally={outcome: tally[outcome] for outcome in MEANINGS if tally[outcome]},
        budgets=list(_budgets(result)),
        failures=list(_failures(result, failed[:LISTED])) if failed else [],
        failure_count=len(failed),
        comparison_heading=result.comparison and comparing.heading(result.comparison),
        changes=list(comparing.lists(result.comparison)) if result.comparison else [],
        paths=[path_table(result, path, work) for path in paths],
        remarks=summary.remarks(result),
        # The tests whose outcome the swap has changed come first.
        swaps=sorted(result.swaps, key=lambda swap: swap.outcome_before in (None, swap.outcome)),
        data={"tests": table_data(result), "runs": timeline_data(result, paths, work)},
    )


def _reason(result: Result) -> str:
    if result.build:
        return result.build.headline
    over = listing(over_budget(result))
    return result.reason or (f"but over budget: {over}" if over else "")


def _facts(result: Result) -> list[str]:
    """Return the phrases under the verdict, which say what ran, where and when."""
    facts = [count_of(len(result.tests), "test")]
    infos = [run.info for run in result.runs]
    if len(infos) > 1:
        facts.append(f"merged from {len(infos):,} runs")
    elif infos:
        [info] = infos
        facts += [shard_name(info), info.machine, listing([*info.paths, *info.filters])]
    if infos:
        began = time.gmtime(min(info.began for info in infos))
        facts.append(time.strftime("%Y-%m-%d %H:%M UTC", began))
    return list(filter(None, facts))


def _budgets(result: Result) -> Iterator[tuple[list[_Clock], str]]:
    """Yield, for each tier, its own line followed by those of its jobs, and its footnote."""
    for tier, tier_counts, jobs in summary.clocks_with_counts(result):
        scale = max(tier.seconds, tier.budget_seconds or 0)
        clocks = [_clock(tier, "", tier_counts, scale)]
        clocks += [_clock(suite, suite.hardware, counts, scale) for suite, counts in jobs]
        yield clocks, summary.beside_the_clock(tier)


def _clock(time: TierTime | SuiteTime, hardware: str, counts: str, tier_scale: float) -> _Clock:
    """Return one line. A job without a budget of its own is drawn on its tier's scale."""
    budget = time.budget_seconds
    scale = (tier_scale if budget is None else max(budget, time.seconds)) or 1
    over = time.seconds - (budget or 0) if is_over(time) else 0
    cells = summary.against_budget(time)
    return _Clock(time.name, hardware, cells, counts, (time.seconds - over) / scale, over / scale)


def _failures(result: Result, rows: Sequence[Row]) -> Iterator[_Failure]:
    reruns, logs, may_be_polluted = RerunCommands(result), LogNames(result), after_others(result)
    for row in rows:
        facts = [f"{row.suite} on {row.hardware}", show_duration(row.seconds)]
        if row.attempts > 1:
            facts.append(count_of(row.attempts, "attempt"))
        if row.devices:
            facts.append(f"devices {', '.join(row.devices)}")
        lines = max(row.message.count("\n") + 1, len(row.message) / 80)
        search = reruns.find_polluter(row, "DIR") if row.key in may_be_polluted else ""
        yield _Failure(
            row,
            one_line(error_line(row), 500),
            [*facts, *logs.of(row)],
            lines > _LINES_IN_SIGHT,
            reruns.command(row),
            search,
        )
