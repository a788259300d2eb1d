"""Merge the folders of runs, jobs and shards into one verdict, or show trends with --history."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.ci.annotation import annotation, style_of
from nox_tiers.ci.comparing import compare_with_history
from nox_tiers.ci.handover import Gathered
from nox_tiers.ci.headline import headline
from nox_tiers.ci.image_copies import refuse_stale_copy
from nox_tiers.ci.plan import BuildPlan
from nox_tiers.ci.planning import plan_of_folders
from nox_tiers.ci.services import SERVICES, Service
from nox_tiers.ci.verdict import absent_jobs, judge_build
from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.folders import latest_folders, state_folder, write_reports
from nox_tiers.cli.running.publishing import print_summary
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.git import place_in_checkout
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import Project
from nox_tiers.results.comparing import compare
from nox_tiers.results.folders import find_folders, read_folder
from nox_tiers.results.history.access import store_of
from nox_tiers.results.history.store import HistoryStore
from nox_tiers.results.history.summaries import is_whole
from nox_tiers.results.history.trends import trends_of_all_runs
from nox_tiers.results.history.trends_text import as_text
from nox_tiers.results.joining import merge
from nox_tiers.results.owners import with_owners
from nox_tiers.results.page.history import history_html
from nox_tiers.results.result import Result, RunInfo
from nox_tiers.results.terminal.log import Log
from nox_tiers.results.terminal.summary import shown_path
from nox_tiers.results.verdict import exit_status
from nox_tiers.storage import HISTORY_PAGE, refuse_to_replace_others, to_json, write_whole
from nox_tiers.terminal_text import show, warn
from nox_tiers.wording import check_name, listing


def _show_trends(project: Project, out: Path | None, *, as_json: bool) -> None:
    trends = trends_of_all_runs(project)
    folder = out.absolute() if out else state_folder(project.root)
    refuse_to_replace_others(folder, [HISTORY_PAGE])
    try:
        write_whole(folder / HISTORY_PAGE, history_html(trends))
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; give another --out") from None
    page = f"\n\nWith charts: {shown_path(folder / HISTORY_PAGE)}"
    show(to_json(trends, indent=1) if as_json else as_text(trends) + page)


def main(call: Call) -> int:
    parser = _parser(call)
    options, project = parser.parse_intermixed_args(call.arguments), call.project
    if options.held and not options.tier:
        parser.error("--held needs --tier")
    refuse_stale_copy(project.root, options.checkout)
    if options.history:
        others = {"DIR": options.folders, "--against": options.against, "--tier": options.tier}
        others[f"--{options.service}"] = options.service
        if clashes := [name for name, value in others.items() if value]:
            parser.error(f"--history does not go with {clashes[0]}; leave one out")
        _show_trends(project, options.out, as_json=options.json)
        return 0
    if options.service:
        return _verdict_of_build(project, SERVICES[options.service], options)
    result, shown = _of_folders(project, options)
    return _finish(_with_details(project, result, options), options, shown, Log())


def _verdict_of_build(project: Project, service: Service, options: argparse.Namespace) -> int:
    """Judge the CI build that this step is part of, and post the verdict."""
    checkout = options.checkout or project.root
    gathered = service.gather(options.tier, options.folders, place_in_checkout(checkout))
    result, plan = judge_build(gathered, service.HOW_HELD), gathered.plan
    if store := store_of(project):
        comparison = compare_with_history(store, project, plan, result, checkout)
        if plan.writes_history:
            _write_history(store, result, gathered)
        result = replace(result, comparison=comparison)
    result = _with_details(project, result, options)
    assert result.build
    result = replace(result, build=replace(result.build, headline=headline(result, plan)))
    status = _finish(result, options, None, service.new_log())
    try:
        service.publish(annotation(result, plan), style_of(result, plan), plan)
    except MachineFault as fault:
        warn(f"warning: {fault}")
    return status


def _parser(call: Call) -> Parser:
    parser = Parser(call, __doc__)
    add = parser.add_argument
    add(
        "folders",
        nargs="*",
        metavar="DIR",
        type=Path,
        help="run folders, or folders of them; default: the latest local run",
    )
    add("--out", metavar="DIR", type=Path, help="write the merged reports here")
    add("--tier", metavar="NAME", action="append", default=[], help="expect every job of this tier")
    add("--held", metavar="A,B", default="", help="with --tier: steps that need not have run")
    add("--against", metavar="DIR", type=Path, help="say what differs from this earlier run")
    add("--history", action="store_true", help="show trends, flaky tests and cost instead")
    for name in SERVICES:
        about = "judge the current build on this service, and post the verdict"
        add(f"--{name}", dest="service", action="store_const", const=name, help=about)
    parser.add_checkout()
    parser.add_json()
    return parser


def _with_details(project: Project, result: Result, options: argparse.Namespace) -> Result:
    """Return the result with the owners of its failures, and the comparison of --against."""
    if options.against:
        base = merge(list(map(read_folder, find_folders([options.against]))))
        comparison = compare(result, base, str(options.against), options.checkout or project.root)
        result = replace(result, comparison=comparison)
    return with_owners(result, project, options.checkout)


def _write_history(store: HistoryStore, result: Result, gathered: Gathered) -> None:
    latest = {run.info.id for run in result.runs}
    attempts = [attempt for attempt in gathered.results if attempt.runs]
    replaced = [attempt for attempt in attempts if attempt.runs[0].info.id not in latest]
    # The tests count as a whole run even if a raw step, such as a deployment, has failed.
    raw = {step.key for step in gathered.plan.raw}
    faults = tuple(fault for fault in result.faults if fault.step not in raw)
    of_tests = replace(result, faults=faults)
    store.write_usage(gathered.usage)
    store.write_result(
        result, whole=is_whole(of_tests, is_build=True), in_ci=True, replaced=replaced
    )


def _finish(result: Result, options: argparse.Namespace, folder: Path | None, log: Log) -> int:
    """Write and show the result, and return the exit status."""
    if options.out:
        write_reports(result, options.out.absolute())
    if options.json:
        show(to_json(result, indent=1))
    else:
        shown = options.out or folder
        print_summary(result, shown and shown.absolute(), log)
    # A verdict never exits with the status that asks for a retry: it would find the same results.
    return min(exit_status(result), 1) if options.service or options.tier else exit_status(result)


def _of_folders(project: Project, options: argparse.Namespace) -> tuple[Result, Path | None]:
    """Return the joined result of the given run folders, and the folder if there is only one."""
    given = options.folders or latest_folders(project.root)
    if not given:
        raise UserError("there is no run yet; run a tier first, or give a run's folder")
    folders = find_folders(given, besides=options.out) if options.folders else given
    results = list(map(read_folder, folders))
    only_folder = folders[0] if len(folders) == 1 else None
    for tier in options.tier:
        check_name("--tier", tier, project.tiers)
    runs_info = (run.info for result in results for run in result.runs)
    whole_runs = [info for info in runs_info if info.has_whole_jobs]
    plan = _expected_of(project, whole_runs, options)
    # A single run that is shown again keeps its own verdict. But runs that are pieces of a tier
    # are taken to stand for all of it, so the other pieces are expected too.
    are_pieces = bool(whole_runs) and all(info.is_piece_of_tier for info in whole_runs)
    absent = absent_jobs(plan, results)
    if options.tier or (are_pieces and [only_folder] != given):
        result = replace(judge_build(Gathered(plan, results)), build=None)
        note = "run what is missing, or give --tier and name its steps in --held"
    elif len(results) > 1:
        result, note = merge(results), f"these runs leave out {listing(absent)}; see --tier"
    else:
        return merge(results), only_folder
    if absent:
        result = replace(result, notes=(*result.notes, note))
    return result, only_folder


def _expected_of(
    project: Project, whole_runs: Sequence[RunInfo], options: argparse.Namespace
) -> BuildPlan:
    """Return the plan of the tiers that --tier names, or else of the tiers of these runs."""
    ran = dict.fromkeys(tier.name for info in whole_runs for tier in info.tiers)
    tiers = options.tier or [name for name in ran if name in project.tiers]
    # A job that --changed held for older code may be affected by now.
    newest = max(whole_runs, key=lambda info: info.began, default=None)
    current = [info for info in whole_runs if newest and info.code == newest.code]
    held = {slug(*job) for info in current for job in info.held_jobs}
    held.update(options.held.split(","))
    return plan_of_folders(project, tiers, held, with_optional=bool(options.tier))
