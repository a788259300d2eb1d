"""Carrying the rows of an earlier run into a plan, and checking afterwards that this was sound."""

from __future__ import annotations

from dataclasses import replace

from nox_tiers.cli.running.runner import Execution
from nox_tiers.plan.run_plan import Plan
from nox_tiers.results.outcomes import PASSING
from nox_tiers.results.result import Fault, Result, Row, RunInfo
from nox_tiers.results.resuming import NOT_CARRIED, to_resume
from nox_tiers.results.verdict import judge_events
from nox_tiers.terminal_text import warn


def carry_forward(
    plan: Plan, info: RunInfo, earlier: Result, source: str, change: str | None = None
) -> tuple[Plan, list[Row | Fault]]:
    """Return the plan with the earlier run's rows, and the events that its journal starts with.

    `source` names the earlier run in messages. If `change` says how the checkout or the shell has
    changed since, no pass is carried forward.
    """
    events = to_resume(earlier, info, plan.project.root, source, change)
    rows = [event for event in events if isinstance(event, Row)]
    for row in rows:
        if choice := plan.choices.get(row.part_key):
            choice.runs.setdefault(row.id, "the run that is resumed selected it")
    for message in dict.fromkeys(row.message for row in rows if row.outcome == "not_run"):
        if message.startswith(NOT_CARRIED):
            warn(f"note: {message}")
    installed = {part.key: part.installed for run in earlier.runs for part in run.digests}
    # The plan needs the times at which the tests started, to know which ran before a failure.
    starts = {row.key: row.start for row in earlier.tests}
    carried = {row.key: replace(row, start=starts.get(row.key)) for row in rows}
    return replace(plan, carried=carried, carried_installed=installed), events


def check_carried_passes(execution: Execution) -> None:
    """Fail the run if it keeps a pass from before its Python or its packages changed.

    Such a change is noticed only when a part is collected, and all of that part's tests then run
    again. But this run may cover only some of the earlier run's parts. The others are never
    collected, so their old passes would stay unchecked.
    """
    if not any(part.has_other_conditions for part in execution.parts):
        return
    unchanged = {part.scoreboard.key for part in execution.parts if not part.has_other_conditions}
    rows = judge_events(execution.report.journal.events).tests
    if any(
        row.resumed and row.outcome in PASSING and row.part_key not in unchanged for row in rows
    ):
        remedy = "resume all of that run, or start anew"
        execution.report(Fault(f"{NOT_CARRIED} under other conditions; {remedy}"))
