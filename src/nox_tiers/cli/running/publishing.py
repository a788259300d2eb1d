"""Showing a run's progress, and publishing its result: in files, on the screen and in history."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from nox_tiers.cli.running.folders import prune_run_folders, write_reports
from nox_tiers.errors import RETRY_ELSEWHERE, MachineFault, UserError
from nox_tiers.plan.job import Request
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.timings import learning
from nox_tiers.results.history import local
from nox_tiers.results.history.access import write_run
from nox_tiers.results.history.last_failed import remember_failed
from nox_tiers.results.page import rendering
from nox_tiers.results.result import Fault, Result
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.log import Log
from nox_tiers.results.terminal.progress import Board, Lines, WithoutRows
from nox_tiers.results.terminal.reporter import Reporter
from nox_tiers.results.verdict import exit_status
from nox_tiers.storage import PAGE
from nox_tiers.terminal_text import indented, is_terminal, one_line, show
from nox_tiers.usage.record import Usage
from nox_tiers.wording import shorten

_MOST_WARNINGS = 30
_BUSY_SECONDS = 2.0  # For about this long, a run needs every core to start its processes.


def prepare_page() -> Callable[[], None]:
    """Compile the page's templates in a thread while tests run, so that the run ends sooner.

    Call the returned function before writing a report: two threads must not import one package.
    """
    timer = threading.Timer(_BUSY_SECONDS, rendering.compile_templates)
    timer.daemon = True
    timer.start()

    def finish() -> None:
        timer.cancel()
        timer.join()

    return finish


def publish(
    result: Result,
    plan: Plan,
    out: Path,
    log: Log,
    *,
    report: Reporter | None = None,
    usage: Usage | None = None,
    of_jobs: Iterable[Result] | None = None,
) -> int:
    """Write and print a result, record it for later runs, and return the exit status.

    A run on this machine gives its `report`, and any `usage` that it recorded. A run on a cluster
    gives `of_jobs`, the results that were joined to make this one.
    """
    root, request, status = plan.project.root, plan.request, exit_status(result)
    try:
        write_reports(result, out, request.junit_copy)
    except (MachineFault, UserError) as fault:
        # If tests have failed, keep that exit status. Otherwise CI would retry a real failure just
        # because the report could not be written.
        retry = isinstance(fault, MachineFault)
        status = status or (RETRY_ELSEWHERE if retry else 1)
        result = replace(result, faults=(*result.faults, Fault(str(fault), retry=retry)))
        if result.status == "passed":
            result = replace(result, status="error", reason=str(fault))
    if report:
        print_sections(report)
    print_summary(result, out, log, debugged=request.debugging)
    log.point_at_failures(result, request.checkout or root)
    if not plan.replay:  # A reproduced run says nothing about how the tier usually goes.
        learning.learn(root, result)
        local.keep(root, result)
        if not (request.step or request.on or result.status == "interrupted"):
            write_run(plan.project, result, usage)
        for of_one_run in [result] if of_jobs is None else of_jobs:
            remember_failed(root, of_one_run, was_lf=bool(plan.last_failed))
    prune_run_folders(root)
    return status


def print_summary(result: Result, folder: Path | None, log: Log, *, debugged: bool = False) -> None:
    """Print the failures and the overview. In a CI service's log, each is an unfolded section."""
    if result.build:
        show(result.build.headline)
    for heading, text in summary.failures(result, folder, debugged=debugged):
        show("")
        log.section(heading)
        if text.strip():
            show(text.rstrip())
    log.summary()
    show(f"{summary.overview(result)}\n")
    if folder:
        place = folder / PAGE if (folder / PAGE).exists() else folder
        show(f"Results: {summary.shown_path(place)}")
    show("\n".join([*summary.last_errors(result, debugged=debugged), summary.last_line(result)]))


def view_for(request: Request) -> Callable[[Board], Lines]:
    if request.debugging:
        return WithoutRows
    if is_terminal():
        from nox_tiers.results.terminal.live import LiveView

        return LiveView
    return Lines


def print_sections(report: Reporter) -> None:
    """Print pytest's warnings, and the sections that its plugins added to the summary."""
    sections, warnings = list(report.sections), list(report.warnings)
    if warnings:
        lines = [shorten(warning.rstrip(), 1000) for warning in warnings[:_MOST_WARNINGS]]
        if len(warnings) > _MOST_WARNINGS:
            lines.append(f"and {len(warnings) - _MOST_WARNINGS:,} more, in the logs")
        sections.insert(0, ("Warnings", "\n".join(lines)))
    for title, text in sections:
        show(f"\n{one_line(title)}:\n{indented(text, '  ')}")
