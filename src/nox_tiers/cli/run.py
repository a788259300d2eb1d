"""The session of a tier, a suite or a hardware group. It selects, runs, judges and reports."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nox_tiers.ci.buildkite.fail_fast import FailFast
from nox_tiers.ci.image_copies import refuse_stale_copy
from nox_tiers.ci.services import find_service
from nox_tiers.cli.arguments import Call
from nox_tiers.cli.running import options
from nox_tiers.cli.running.coverage import join_coverage
from nox_tiers.cli.running.folders import RunFolder, state_folder
from nox_tiers.cli.running.preparing import empty_selections, is_narrowed, prepare
from nox_tiers.cli.running.publishing import prepare_page, publish, view_for
from nox_tiers.cli.running.repeating import PolluterSearch, Round, until_fail
from nox_tiers.cli.running.reproducing import prepare_replay, unreproduced
from nox_tiers.cli.running.resuming import carry_forward, check_carried_passes
from nox_tiers.cli.running.runner import Execution, describe, execute, execute_quietly
from nox_tiers.cli.running.swapping import compare_with_unswapped, swap_findings
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.plan.job import Request
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.checkout import Checkout
from nox_tiers.project.specs import Project
from nox_tiers.results.folders import read_folder
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.owners import with_owners
from nox_tiers.results.result import Fault, Note, Result, Row
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.log import Log
from nox_tiers.results.terminal.progress import Board, CiLines, Lines, WithoutRows
from nox_tiers.seeds import Seeds, first_seeds
from nox_tiers.terminal_text import is_in_ci, one_line, show
from nox_tiers.units import count_of, show_duration
from nox_tiers.usage.recording_runs import recording


def main(call: Call, named: Request) -> int:
    """Run a session, and return its exit status. `named` has the session's tier, suite or group."""
    gc.freeze()  # The imported modules stay to the end, so looking for garbage in them wastes time.
    folder = RunFolder(call.project.root, call.session, call.arguments)
    try:
        request, _ = options.parse(options.run_parser(call), call, named)
        return _run(call, request, folder)
    except (UserError, MachineFault) as refusal:
        if not call.install_only:
            folder.record_refusal(refusal)
        raise


def _run(call: Call, request: Request, folder: RunFolder) -> int:
    state_folder(call.project.root)
    if request.on:
        from nox_tiers.cli.running.on_cluster import run_on_cluster

        return 0 if call.install_only else run_on_cluster(call.project, request, folder)
    if request.order:
        from nox_tiers.cli.running.cluster_job import run_order

        return run_order(call.project, request, request.order, folder)
    if call.install_only:
        plan = prepare(call.project, request)
        needed = [job.environment for job in plan.available_jobs]
        execute_quietly(replace(plan, placements=(), installs=needed))
        return 0
    if request.collect_only:
        return _list_tests(_plan(call.project, request))
    return _run_here(call.project, request, folder)


def _run_here(project: Project, request: Request, folder: RunFolder) -> int:
    earlier = read_folder(folder.own_folder_in(request.resume)) if request.resume else None
    # Empty the folder early, so that no old result stays if this run is killed while it plans. But
    # --resume and --reproduce may still need what it contains.
    if not earlier and not request.reproduce:
        folder.claim()
    plan = _plan(project, request)
    refuse_stale_copy(project.root, request.checkout, plan.jobs)
    checkout = Checkout(project)
    plan = replace(plan, seeds=_seeds(plan, checkout, earlier))
    info = describe(plan, checkout)
    carried: list[Row | Fault] = []
    if earlier:
        change = checkout.change_since(earlier.runs)
        plan, carried = carry_forward(plan, info, earlier, str(request.resume), change)
    out = folder.claim()

    service = find_service(os.environ, in_a_step=bool(request.step))
    log = service.new_log() if service else Log()
    log.section(_heading(plan), folded=True)
    view = CiLines if service or is_in_ci() else view_for(request)
    if request.until_fail or request.find_polluter:
        return _repeat(plan, checkout, out, log, WithoutRows if request.find_polluter else view)

    fail_fast = None
    if request.fail_fast and request.tier and request.step:
        fail_fast = FailFast(request.tier, request.step)
    cancelled = fail_fast.reason_to_cancel if fail_fast else None
    with recording(plan) as recorder:
        plan = recorder.plan if recorder else plan
        first_events = [*carried, checkout.surroundings(at_start=True)]
        finish_preparing = prepare_page()
        with execute(plan, info, out, view, first_events=first_events, cancelled=cancelled) as run:
            finish_preparing()
            if fail_fast:
                fail_fast.tell(run.report.has_failure)
            join_coverage(run, out, project.root)
            usage = recorder.finish(run, info, out) if recorder and not run.signal else None
            result = _final_result(plan, run, checkout)
            return run.exit_status(publish(result, plan, out, log, report=run.report, usage=usage))


def _plan(project: Project, request: Request) -> Plan:
    if request.reproduce:
        return prepare_replay(project, request, request.reproduce)
    return prepare(project, request)


def _seeds(plan: Plan, checkout: Checkout, earlier: Result | None) -> Seeds:
    """Choose the run's seeds. A run that reproduces or resumes another takes that run's.

    Shards must collect the same tests, so their seeds come from a value that all of them know.
    """
    request = plan.request
    if plan.replay:
        return plan.seeds
    if earlier and earlier.runs:
        return earlier.runs[0].info.seeds
    if request.build_seed or request.shard.total > 1:
        return Seeds.made_from((request.build_seed or checkout.code).encode())
    return first_seeds()


def _repeat(
    plan: Plan, checkout: Checkout, out: Path, log: Log, view: Callable[[Board], Lines]
) -> int:
    """Run the plan several times, for --until-fail or --find-polluter."""

    def run_once(plan: Plan, folder: Path) -> Round:
        with execute(plan, describe(plan, checkout), folder, view) as run:
            join_coverage(run, folder, plan.project.root)
            result = _final_result(plan, run, checkout)

        def publish_in(kept_in: Path) -> int:
            return run.exit_status(publish(result, plan, kept_in, log, report=run.report))

        return Round(result, publish_in)

    if plan.request.until_fail:
        return until_fail(plan, plan.request.until_fail, out, run_once)
    return PolluterSearch(plan, out, run_once).search()


def _heading(plan: Plan) -> str:
    if not plan.jobs:
        return "No suite is affected."
    tiers = {job.tier.name: job.tier for job in plan.jobs}
    names = " and ".join(
        name + (f" (budget {show_duration(tier.budget)})" if tier.budget else "")
        for name, tier in tiers.items()
    )
    shard = plan.request.shard
    which = f", shard {shard.id} (of {shard.total}, counted from 0)" if shard.total > 1 else ""
    return one_line(
        f"{names}: {count_of(len(plan.jobs), 'job')}{which}, on {plan.describe_machine()}"
    )


def _final_result(plan: Plan, execution: Execution, checkout: Checkout) -> Result:
    """Report the faults that can be seen only once all parts have ended, and judge the run."""
    report, swaps = execution.report, plan.request.swaps
    if all(part.scoreboard.is_clean for part in execution.parts):
        parts = execution.parts
        keys = ((test, *part.scoreboard.key) for part in parts for test in part.share.in_all_shards)
        for problem in empty_selections(plan, keys):
            report(Fault(problem))
    if plan.replay:
        for problem in unreproduced(plan.replay, report.rows):
            report(Fault(problem))
    if swaps and not execution.signal and not plan.replay:
        for finding in swap_findings(plan.project, swaps, list(report.rows.values())):
            report(finding)
    check_carried_passes(execution)
    for note in _dead_quarantines(plan, execution):
        report(Note(note))
    report.journal.write(checkout.surroundings())
    result = with_owners(execution.result(checkout.written()), plan.project, plan.request.checkout)
    return compare_with_unswapped(result, plan.project.root) if swaps else result


def _dead_quarantines(plan: Plan, execution: Execution) -> Iterator[str]:
    """Yield a note for each quarantine that matches no test. A narrowed run cannot tell."""
    request = plan.request
    wants_only_some = is_narrowed(request) or request.suites or request.shard.total > 1
    if not plan.project.quarantines or wants_only_some or plan.last_failed or plan.replay:
        return
    from nox_tiers.advice.dead_quarantines import dead_quarantines

    parts = [part for part in execution.parts if not part.placement.unavailable]
    collected = [(part.part, found) for part in parts if (found := part.collection.manifest)]
    groups = {part.job.hardware.name for part in parts}
    for finding in dead_quarantines(plan.project, collected, groups):
        yield f"{finding.subject}: {finding.problem}; {finding.remedy}"


def _list_tests(plan: Plan) -> int:
    """Print the tests that would run, for --collect-only, and return the exit status."""
    execution = execute_quietly(plan)
    secrets = execution.report.secrets
    for part in execution.parts:
        lines = [f"# {one_line(str(part.job.key))}, in {one_line(part.job.tier.name)}"]
        for runnable in part.share.runnable:
            lines.append(one_line(secrets.hide_in_id(runnable.test.id), 10_000))
        for test, outcome, message in part.share.known_outcomes:
            shown = one_line(secrets.hide_in_id(test), 10_000)
            lines.append(f"{shown}  ({outcome}: {one_line(secrets.hide(message), 100)})")
        show("\n".join(lines))
    result = execution.result()
    for heading, text in summary.failures(result):
        show(f"\n{heading}\n{text}".rstrip())
    count = sum(len(part.share.runnable) for part in execution.parts)
    show(f"\n{count_of(count, 'test')} would run here")
    is_broken = result.faults or any(row.outcome in FAILING for row in result.tests)
    is_empty = not any(part.share.in_all_shards for part in execution.parts)
    return 1 if is_broken or is_empty else 0
