"""The text that a run prints at its end: failures, times against budgets, and what did not run.

The report page and a build's annotation use the same phrases.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from nox_tiers.project.paths import slug
from nox_tiers.project.specs import ALL_TESTS, AS_FOUND
from nox_tiers.results import comparing
from nox_tiers.results.junit import headline
from nox_tiers.results.outcomes import Outcome
from nox_tiers.results.rerun import RerunCommands, for_whole_suite, met_breakpoint, named_suite
from nox_tiers.results.result import BuildEnd, Result, Row, SuiteTime, TierTime
from nox_tiers.results.terminal.failure_text import LONGEST_MESSAGE, error_line, with_error_last
from nox_tiers.results.verdict import is_over, over_budget
from nox_tiers.results.workers import after_others
from nox_tiers.storage import log_of_job
from nox_tiers.terminal_text import indented, one_line, printable, table
from nox_tiers.units import count_of, show_duration
from nox_tiers.usage.savings import savings_block
from nox_tiers.wording import SHOWN_BY_DEBUGGER, listing, shorten

# This many failures are shown in full, and this many are listed at all. result.json has every one.
_IN_FULL, _LISTED = 20, 200
_LAST_ERRORS = 10  # This many errors are repeated above the verdict, which must fit on one screen.
_WAITS = {
    "install": "installing",
    "setup": "in setup",
    "fetch": "waiting for models",
    "lease": "waiting for devices",
    "queue": "in the queue",
}


def failures(
    result: Result, folder: Path | None = None, *, debugged: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield a heading and a text for each failed test, and for each fault.

    `debugged` says that the user has just watched the run under --pdb.
    """
    rows = result.failed_rows
    reruns = RerunCommands(result)
    shown: set[str] = set()
    on_cluster = any(run.info.cluster for run in result.runs)
    may_be_polluted = after_others(result) if rows else ()
    for row in rows[:_LISTED]:
        in_full = row.message not in shown and len(shown) < _IN_FULL
        if debugged and SHOWN_BY_DEBUGGER in row.message:
            in_full, lines = False, [SHOWN_BY_DEBUGGER]
        elif in_full:
            shown.add(row.message)
            lines = [with_error_last(row) + "\n"]
        elif row.message in shown:
            lines = [f"{error_line(row)} (as above)"]
        else:
            lines = [error_line(row)]
        if met_breakpoint(row):
            lines.append(reruns.how_to_get_a_prompt(row))
        else:
            lines.append(f"rerun: {reruns.command(row)}")
            if elsewhere := reruns.on_cluster(row):
                lines.append(f"without such a machine: {elsewhere}")
            if row.neighbours:
                lines.append(
                    f"other tests ran beside it; to run without them: {reruns.serially(row)}"
                )
            if folder and row.key in may_be_polluted and not on_cluster:
                lines.append(f"if that passes: {reruns.find_polluter(row, shown_path(folder))}")
        if folder and (log := _log_of(row, folder)):
            is_whole = in_full and len(row.message) <= LONGEST_MESSAGE
            lines.append(f"{'log' if is_whole else 'the whole output'}: {shown_path(log)}")
        if folder and (pattern := _logs_of_gang(row, folder)):
            lines.append(f"the logs of its other ranks or nodes: {shown_path(pattern)}")
        if row.owners:
            lines.append(f"owners: {' '.join(row.owners)}")
        heading = f"{row.outcome.upper()} {one_line(row.id)}"
        if named_suite(row):
            heading += f" ({one_line(row.suite)} on {one_line(row.hardware)})"
        yield heading, indented("\n".join(lines))
    if len(rows) > _LISTED:
        yield f"and {len(rows) - _LISTED:,} more failures, in result.json", ""
    for fault in result.faults:
        first, _, rest = fault.message.partition("\n")
        yield f"ERROR {printable(first)}", indented(shorten(rest, LONGEST_MESSAGE))


def _log_of(row: Row, folder: Path) -> Path | None:
    """Return the log of the row's worker, or else that of its setup or its collection."""
    part = slug(*row.job_key, str(row.part))
    if row.worker:
        names = [row.worker]
    elif row.id == f"{row.suite}::setup":
        names = [f"{slug(*row.job_key)}-setup"]
    else:
        names = [f"{part}-collect-{slug(row.id)}", f"{part}-collect", part]
    names = [*(log_of_job(row.run, name) for name in names), *names]
    logs = (folder / "logs" / f"{name}.log" for name in names)
    return next((log for log in logs if log.exists() and log.stat().st_size), None)


def _logs_of_gang(row: Row, folder: Path) -> Path | None:
    """Return a pattern for the logs of the further members of the row's worker, if it had any."""
    if not row.worker:
        return None
    for name in (log_of_job(row.run, row.worker), row.worker):
        if any((folder / "logs" / f"{name}-{kind}1.log").exists() for kind in ("rank", "node")):
            return folder / "logs" / f"{name}-*.log"
    return None


def last_errors(result: Result, *, debugged: bool = False) -> list[str]:
    """Return a line for each of the first failures, to be printed just above the verdict."""
    rows = result.failed_rows
    if debugged:
        rows = [row for row in rows if SHOWN_BY_DEBUGGER not in row.message]
    lines = []
    for row in rows[:_LAST_ERRORS]:
        name = one_line(row.id, 150)
        namesakes = [other for other in result.tests if other.id == row.id]
        if any((other.suite, other.hardware) != (row.suite, row.hardware) for other in namesakes):
            name += one_line(f" ({row.suite} on {row.hardware})")
        lines.append(f"{row.outcome}: {name} - {one_line(error_line(row), 200)}")
    if len(rows) > _LAST_ERRORS:
        lines.append(f"and {len(rows) - _LAST_ERRORS:,} more")
    return lines


def overview(result: Result) -> str:
    """Return everything that comes between the failures and the last line."""
    blocks = [_listed(title, lines) for title, lines in remarks(result)]
    blocks += [_swap_table(result), _comparison(result)]
    if result.build:
        steps = _listed("Steps", list(lines_of_steps(result.build)))
        blocks += [steps, clock_table(result), time_and_cost(result.build)]
    else:
        blocks.append(clock_table(result))
    return "\n\n".join(filter(None, blocks))


def remarks(result: Result) -> list[tuple[str, Sequence[str]]]:
    """Return a title and some lines for each kind of thing that is neither a pass nor a failure."""
    flaky = _excused_lines(result.tests, "flaky")
    if first := next((row for row in result.tests if row.outcome == "flaky"), None):
        flaky.append(f"to see one fail: {RerunCommands(result).until_fail(first)}")
    lists: list[tuple[str, Sequence[str]]] = [
        ("Unavailable here", _unavailable_lines(result)),
        ("Not run", _reason_lines(result.tests, "not_run")),
        ("Flaky", flaky),
        ("Quarantined", _excused_lines(result.tests, "quarantined")),
        ("Held", _at_most(_LISTED, result.held)),
        savings_block(result.savings),
        ("Notes", _at_most(_LISTED, result.notes)),
    ]
    return [(title, lines) for title, lines in lists if lines]


def _listed(title: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{title}:", *(indented(line, "  ") for line in lines)]) if lines else ""


def _at_most(count: int, lines: Sequence[str]) -> list[str]:
    if len(lines) <= count:
        return list(lines)
    return [*lines[:count], f"and {len(lines) - count:,} more"]


def _comparison(result: Result) -> str:
    if not result.comparison:
        return ""
    lines = [one_line(comparing.heading(result.comparison))]
    for title, tests in comparing.lists(result.comparison):
        lines.append(f"  {title}: {len(tests):,}")
        lines += [f"    {one_line(test)}" for test in _at_most(_IN_FULL, tests)]
    return "\n".join(lines)


def _swap_table(result: Result) -> str:
    rows = [["with the swapped model", "before", "", "now", ""]]
    for swap in result.swaps[:_LISTED]:
        before = "" if swap.seconds_before is None else show_duration(swap.seconds_before)
        now = [swap.outcome, show_duration(swap.seconds)]
        rows.append([swap.id, swap.outcome_before or "no earlier run", before, *now])
    return table(rows, right=(2, 4)) if result.swaps else ""


def _reason_lines(rows: Iterable[Row], outcome: Outcome) -> list[str]:
    """Return a line for each suite and each reason that its tests have for this outcome."""
    groups: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.outcome == outcome:
            groups.setdefault((row.suite, row.message.partition("\n")[0]), []).append(row.id)
    lines = []
    for (suite, reason), ids in groups.items():
        which = one_line(ids[0]) if len(ids) == 1 else count_of(len(ids), "test")
        lines.append(f"{one_line(suite)}, {which}: {reason}")
    return _at_most(_LISTED, lines)


def _unavailable_lines(result: Result) -> list[str]:
    """Return why tests could not run here, and how to run their suites on a cluster."""
    lines, reruns = _reason_lines(result.tests, "unavailable"), RerunCommands(result)
    by_suite: dict[str, Row] = {}
    for row in result.tests:
        if row.outcome == "unavailable":
            by_suite.setdefault(row.suite, row)
    for suite, row in by_suite.items():
        if command := reruns.on_cluster(for_whole_suite(row)):
            lines.append(f"to run {one_line(suite)}: {command}")
    return lines


def _excused_lines(rows: Iterable[Row], outcome: Outcome) -> list[str]:
    """Return a line for each flaky test with its error, or each quarantined one with the reason."""
    lines = []
    for row in (row for row in rows if row.outcome == outcome):
        why = row.message.partition("\n")[0] if outcome == "quarantined" else headline(row.message)
        lines.append(f"{one_line(row.id)} ({count_of(row.attempts, 'attempt')}): {one_line(why)}")
    return _at_most(_LISTED, lines)


def counts(rows: Iterable[Row]) -> str:
    tally = Counter(row.outcome for row in rows)
    phrases = (f"{tally[outcome]:,} {outcome}" for outcome in get_args(Outcome) if tally[outcome])
    return listing(phrases) or "no tests"


def show_figure(number: float, *, decimals: int) -> str:
    """Write a number with this many decimals, or with more if it needs them for two digits."""
    if 0 < number < 1:
        decimals = max(decimals, 1 - math.floor(math.log10(number)))
    return f"{number:,.{decimals}f}"


def against_budget(time: TierTime | SuiteTime) -> list[str]:
    """Return three cells of a table: the wall-clock, the budget, and how much of it was used."""
    if time.budget_seconds is None:
        return [show_duration(time.seconds), "", ""]
    over = f"OVER by {show_duration(time.seconds - time.budget_seconds)}"
    used = over if is_over(time) else f"{time.seconds / time.budget_seconds:.0%}"
    return [show_duration(time.seconds), show_duration(time.budget_seconds), used]


def beside_the_clock(tier: TierTime) -> str:
    """Describe the waits that a tier's wall-clock does not count, and how long it used its GPUs."""
    facts = []
    if tier.waits:
        waits = (
            f"{show_duration(time)} {_WAITS.get(why, why)}" for why, time in tier.waits.items()
        )
        facts.append(f"not counted: {listing(waits)}")
    if tier.device_seconds:
        facts.append(f"used {show_figure(tier.device_seconds / 60, decimals=1)} device-minutes")
    return "; ".join(facts)


def clocks_with_counts(
    result: Result,
) -> Iterator[tuple[TierTime, str, list[tuple[SuiteTime, str]]]]:
    """Yield each tier, the counts of its outcomes in words, and the same for each of its jobs."""
    by_job: dict[tuple[str, str, str], list[Row]] = {}
    for row in result.tests:
        by_job.setdefault(row.job_key, []).append(row)
    for tier in result.tiers:
        jobs = [
            (suite, counts(by_job.get((suite.tier, suite.name, suite.hardware), ())))
            for suite in result.suites
            if suite.tier == tier.name
        ]
        yield tier, counts(row for row in result.tests if row.tier == tier.name), jobs


def clock_table(result: Result) -> str:
    lines, footnotes = [["", "hardware", "wall-clock", "budget", "used", "tests"]], []
    for tier, tier_counts, jobs in clocks_with_counts(result):
        lines.append([tier.name, "", *against_budget(tier), tier_counts])
        for suite, tally in jobs:
            if (suite.name, suite.hardware) != (ALL_TESTS.name, AS_FOUND.name):
                lines.append([f"  {suite.name}", suite.hardware, *against_budget(suite), tally])
        if footnote := beside_the_clock(tier):
            footnotes.append(f"{one_line(tier.name)}: {footnote}")
    return "\n".join([table(lines, right=(2, 3, 4)), *footnotes]) if result.tiers else ""


def time_and_cost(build: BuildEnd) -> str:
    facts = []
    if build.seconds is not None:
        facts.append(f"took {show_duration(build.seconds)} from its plan to this verdict")
    if build.machine_seconds:
        facts.append(f"used {show_duration(build.machine_seconds)} of machine time")
    if build.cost is not None:
        facts.append(f"cost {build.cost:,.2f} at the prices in sessions/")
    if len(facts) > 1:
        facts[-1] = f"and {facts[-1]}"
    return f"The build {', '.join(facts)}." if facts else ""


def lines_of_steps(build: BuildEnd) -> Iterator[str]:
    """Yield a line for each step that went wrong, and each raw step that jobs waited for."""
    chains: dict[float, list[str]] = {}  # The raw steps of one chain all have its whole time.
    for end in build.steps:
        if end.detail:
            excuse = ", which its soft_fail allows" if end.ending == "excused" else ""
            yield f"{end.key} {end.detail}{excuse}"
        elif end.seconds is not None:
            chains.setdefault(end.seconds, []).append(end.key)
    for seconds, keys in chains.items():
        steps = keys[0] if len(keys) == 1 else f"{', '.join(keys[:-1])} and {keys[-1]} together"
        yield f"{steps} took up to {show_duration(seconds)}, which tests had to wait for"


def last_line(result: Result) -> str:
    tally = counts(result.tests)
    if (savings := result.savings) and savings.held and not savings.is_shadow:
        tally += f", {savings.held:,} left out"
    line = f"{result.status.upper()} ({tally})"
    if result.reason:
        return f"{line}: {printable(result.reason)}"
    if over := over_budget(result):
        return f"{line}, but over budget: {one_line(listing(over))}"
    return line


def shown_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
