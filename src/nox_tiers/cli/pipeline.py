"""Plan a build, and upload or print its Buildkite pipeline, or its GitHub Actions matrix."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nox_tiers.ci.build import KIND_VARIABLE, Build, tiers_for, with_stated_kind
from nox_tiers.ci.github.matrix import STAGES
from nox_tiers.ci.handover import PipelineOptions
from nox_tiers.ci.image_copies import refuse_stale_copy
from nox_tiers.ci.plan import VARIABLE, BuildPlan, decode
from nox_tiers.ci.planning import Planner, sizes_without_machines, steps_of_tiers
from nox_tiers.ci.raw_steps import raw_steps
from nox_tiers.ci.services import DEFAULT_SERVICE, SERVICES, Service
from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.preparing import name_unclaimed
from nox_tiers.errors import UserError
from nox_tiers.plan.changes.changed_files import USUAL_BASES, commit_of
from nox_tiers.plan.changes.decisions import Changes
from nox_tiers.plan.changes.ownership import changes_since
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Request
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.steps import JobStep
from nox_tiers.plan.timings import learning
from nox_tiers.project.git import git, place_in_checkout, top_of
from nox_tiers.project.specs import Project
from nox_tiers.results.history.access import read_snapshot, store_of
from nox_tiers.secrets.hiding import known_secrets
from nox_tiers.terminal_text import one_line, table, warn
from nox_tiers.usage.selecting import Selector
from nox_tiers.wording import check_name

# The merge base may have no build, since builds can be skipped or batched. So the plan also lists
# the commits before it, up to this number.
_MOST_BASE_COMMITS = 20


def main(call: Call) -> int:
    options = _parser(call).parse_args(call.arguments, PipelineOptions(prefix=call.prefix))
    refuse_stale_copy(call.project.root, options.checkout)
    known_secrets().learn_variables(os.environ)
    service = SERVICES[options.service]
    project = service.own_view_of(call.project)
    options.folder = place_in_checkout(options.checkout or project.root)
    if options.is_later_upload:
        service.submit(project, _plan_of_earlier_upload(), options)
        return 0
    build = with_stated_kind(service.build_of(os.environ), os.environ)
    build = replace(build, tiers=tuple(options.tier or build.tiers))
    tiers, unlabelled = tiers_for(project, build)
    if unlabelled:
        warn(f'{unlabelled[0].name} waits for the label "{unlabelled[0].label}"')
        service.await_label(project, unlabelled[0], options)
    else:
        service.submit(project, _make_plan(project, tiers, build, options), options)
    return 0


def _parser(call: Call) -> Parser:
    parser = Parser(call, __doc__)
    add = parser.add_argument
    parser.set_defaults(service=DEFAULT_SERVICE)
    for name in SERVICES:
        about = f"write the build for {name}"
        if name == DEFAULT_SERVICE:
            about += ", which is the default"
        add(f"--{name}", dest="service", action="store_const", const=name, help=about)
    add("--tier", metavar="NAME", action="append", help="default: the tier for this kind of build")
    add("--changed", metavar="BASE", nargs="?", const="", help="default: a pull request's base")
    add("--nox", metavar="COMMAND", default="nox", help="how the machines call nox")
    add("--upload", action="store_true", help="hand the pipeline to buildkite-agent")
    add("--fail-fast", action="store_true", help="let a failed test stop the tier's other steps")
    add("--verdict-on", metavar="HARDWARE", help="default: the first CPU group with a queue")
    add("--stages", metavar="N", type=int, default=STAGES, help="how many GitHub's workflow has")
    add("--page", type=int, default=1, help="for generated steps: upload this page of the plan")
    add("--start-held", action="store_true", help="for generated steps: start all held steps")
    parser.add_checkout()
    parser.add_json()
    return parser


def _plan_of_earlier_upload() -> BuildPlan:
    if not (packed := os.environ.get(VARIABLE)):
        raise UserError(
            f"--page and --start-held are for the steps that `pipeline` writes; pass {VARIABLE} "
            "into their container"
        )
    return decode(packed)


def _make_plan(
    project: Project, tiers: Sequence[str], build: Build, options: PipelineOptions
) -> BuildPlan:
    service, checkout = SERVICES[options.service], options.checkout or project.root
    steps = _steps_with_machines(project, tiers, service)
    changes = _changes(project, tiers, build, options)
    has_history, snapshot = store_of(project) is not None, read_snapshot(project)
    outline = BuildPlan(
        tuple(tiers),
        jobs=(),
        kind=None if build.may_be_scheduled else build.kind,
        is_of_default_branch=build.is_trusted,
        planned_at=time.time() if service.is_running(os.environ) else None,
        seed=zlib.crc32(f"{build.id} {commit_of(checkout, ['HEAD'])}".encode()),
        snapshot=snapshot.name if has_history else None,
        writes_history=has_history and build.is_trusted,
        base_commits=_with_ancestors(changes.merge_base, checkout) if has_history else (),
        notes=_notes(project, tiers, steps, build, service),
    )
    committed = cache(lambda: learning.read_committed(project.root))
    estimates = cache(lambda group: Estimates(snapshot.timings, committed(), hardware=group))
    request = Request(checkout=options.checkout, snapshot=snapshot.name, step="pipeline")
    by_usage = Selector(project, request, snapshot.usage).of_step
    top = top_of(checkout) or checkout
    planner = Planner(project, top, changes, estimates, by_usage, build.asked_for)
    plan = planner.fill_in(outline, steps)
    _explain(plan)
    name_unclaimed(project, changes)
    return plan


def _steps_with_machines(project: Project, tiers: Sequence[str], service: Service) -> list[JobStep]:
    for tier in tiers:
        check_name("--tier", tier, project.tiers)
    steps = steps_of_tiers(project, tiers, service.has_machines)
    for tier in tiers:
        if not any(step.job.tier.name == tier for step in steps) and not raw_steps(project, [tier]):
            raise UserError(
                f"{tier} has no job on a queue or runner; give a Hardware "
                f'{service.MACHINES_FIELD}="...", and a suite that group'
            )
    for job in sizes_without_machines(project, tiers, service.has_machines):
        if not job.optional and not job.hardware.is_in_ci:  # Or another service runs it.
            raise UserError(
                f"{job.suite.name} leaves some of its tests to its size {job.hardware.name}, which "
                f"has no {service.MACHINES_FIELD}, so no step of {job.tier.name} would run them; "
                "give that group one, take it out of the suite's hardware=, or make it "
                f'Target("{job.hardware.name}", optional=True)'
            )
    return steps


def _with_ancestors(commit: str, checkout: Path) -> tuple[str, ...]:
    """Return the short names of a commit and of the commits before it, newest first."""
    most = f"--max-count={_MOST_BASE_COMMITS}"
    listed = git(checkout, "rev-list", "--first-parent", most, commit, "--") if commit else None
    return tuple(name[:12] for name in (listed or "").split())


def _changes(
    project: Project, tiers: Sequence[str], build: Build, options: PipelineOptions
) -> Changes:
    """Return what has changed, by --changed or else by the rule for this kind of build."""
    service, checkout = SERVICES[options.service], options.checkout or project.root

    def since(bases: Sequence[str]) -> Changes:
        return changes_since(project, bases, tiers, checkout, service.has_machines)

    if (given := options.changed) is not None:
        return since([given, f"origin/{given}"] if given else USUAL_BASES)
    if build.kind == "schedule" or all(project.tiers[tier].on == "schedule" for tier in tiers):
        return Changes(everything="a scheduled build runs everything")
    if build.kind is None:
        return Changes(everything="nothing says what changed; see --changed")
    if build.kind == "merge":
        # Builds can be skipped or batched, so every mandatory suite runs. The last commit's changes
        # only decide which optional targets run too.
        last = since(["HEAD^"])
        return replace(last, everything="a merge runs all that is mandatory")
    bases = [f"origin/{build.base}", build.base] if build.base else list(USUAL_BASES)
    if build.base and (build.base_may_be_stale or not commit_of(checkout, bases)):
        refs = f"+refs/heads/{build.base}:refs/remotes/origin/{build.base}"
        git(checkout, "fetch", "--quiet", "--no-tags", "origin", refs)
    changes = since(bases)
    if changes.files is not None and not changes.files:
        return Changes(doubt="git cannot tell what changed: this commit is already in its base")
    return changes


def _notes(
    project: Project, tiers: Sequence[str], steps: Sequence[JobStep], build: Build, service: Service
) -> tuple[str, ...]:
    """Return the warnings that both the pipeline's log and the verdict show."""
    placed = {member.suite.name for step in steps for member in step.members}
    suites = (job.suite.name for tier in tiers for job in jobs_of(project, project.tiers[tier]))
    notes = [
        f"no step runs {name}, since none of its groups has a {service.MACHINES_FIELD}"
        for name in dict.fromkeys(suites)
        if name not in placed
    ]
    for job in sizes_without_machines(project, tiers, service.has_machines):
        notes.append(
            f"no step runs the tests that {job.suite.name} leaves to {job.hardware.name}, since "
            f"that group has no {service.MACHINES_FIELD}"
        )
    for name in sorted(set(build.asked_for).difference(*(step.names for step in steps))):
        notes.append(f'someone asked to run "{one_line(name)}", but no step has that name')
    is_scheduled = any(project.tiers[tier].on == "schedule" for tier in tiers)
    if build.may_be_scheduled and is_scheduled and not build.tiers:
        notes.append(
            "a person started this build, and nothing says whether it is a merge's or a "
            f"schedule's, so it runs the tests of both; set {KIND_VARIABLE} to merge or schedule"
        )
    return tuple(dict.fromkeys(notes))


def _explain(plan: BuildPlan) -> None:
    """Print whether each job runs, and why."""
    rows = [
        ["waits" if job.is_held else "runs", f"{job.job.tier}: {job.job}", job.reason]
        for job in plan.jobs
    ]
    warn(table(rows) if rows else "only raw steps")
    for note in plan.notes:
        warn(f"warning: {note}")
