"""Turning a request into a plan: which jobs run, on which devices, and with which timings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nox_tiers.errors import UserError
from nox_tiers.host.environments.pythons import why_missing
from nox_tiers.host.inventory import find_machine
from nox_tiers.host.machine import Machine
from nox_tiers.plan.changes.changed_files import USUAL_BASES
from nox_tiers.plan.changes.decisions import Changes
from nox_tiers.plan.changes.ownership import changes_since, ignore_for
from nox_tiers.plan.job import Job, Placement, Request
from nox_tiers.plan.narrowing import narrow, narrow_to_failed, with_what_comes_first
from nox_tiers.plan.placing import place, select_jobs
from nox_tiers.plan.resolving import split_filters
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.steps import decide_jobs
from nox_tiers.plan.timings import learning
from nox_tiers.project.paths import covers, file_of
from nox_tiers.project.specs import Project
from nox_tiers.results.history.access import read_snapshot
from nox_tiers.results.history.last_failed import read_failed
from nox_tiers.results.result import RowKey
from nox_tiers.terminal_text import is_in_ci, one_line, table, warn
from nox_tiers.usage.selecting import Selector
from nox_tiers.wording import listing


def prepare(project: Project, request: Request, machine: Machine | None = None) -> Plan:
    """Return the plan for a run on this machine, or on an imagined one."""
    machine = machine or find_machine(os.environ)
    for note in machine.notes:
        warn(f"note: {note}")
    placements = place(select_jobs(project, request), machine, named=request.hardware is not None)
    if not (is_in_ci() or request.step or project.needs_every_python):
        placements = [_unless_python_is_missing(placed, project, request) for placed in placements]
    plan, changes = keep_wanted(Plan(project, request, machine, placements))
    jobs, root = plan.jobs, project.root
    # A shard must fail if it cannot read the timings. Without them it would split the tests
    # differently from the other shards, and some tests would run in none.
    is_shard = request.shard.total > 1
    snapshot = read_snapshot(project, request.snapshot, needed=is_shard)
    if is_shard:
        committed = learning.read_committed(root)
    else:
        committed = learning.or_empty(learning.read_committed, root, warn)
    selector = Selector(project, request, snapshot.usage, changes)
    return replace(
        plan,
        learned=learning.or_empty(learning.read_learned, root, warn),
        from_store=snapshot.timings,
        committed=committed,
        choices=selector.choices(jobs),
        outlines=selector.usage.outlines if any(map(plan.records, jobs)) else {},
    )


def keep_wanted(plan: Plan) -> tuple[Plan, Changes | None]:
    """Narrow a plan by paths, -k, -m, --lf and --changed. Also return what --changed has found."""
    project, request = plan.project, plan.request
    all_jobs = plan.jobs
    jobs, last_failed = _narrowed(all_jobs, project, request)
    not_run: list[str] = []
    if last_failed or is_narrowed(request):
        jobs, not_run = with_what_comes_first(project, all_jobs, jobs)
    changes, held = None, {}
    if (base := request.changed) is not None:
        bases = [base, f"origin/{base}"] if base else USUAL_BASES
        changes = changes_since(project, bases, dict.fromkeys(job.tier.name for job in jobs))
        held = _unaffected(jobs, project, changes)
    plan = replace(
        with_jobs(plan, (job for job in jobs if job not in held)),
        last_failed=last_failed,
        held=(*(f"{job.key}: {reason}" for job, reason in held.items()), *not_run),
        held_jobs=tuple(job.key for job in held),
    )
    return plan, changes


def _unless_python_is_missing(placed: Placement, project: Project, request: Request) -> Placement:
    """Make a job unavailable if this machine lacks its Python. In CI, its install fails instead."""
    environment = placed.job.environment
    is_built = not (environment.system or request.no_venv)
    if placed.unavailable or not (why := why_missing(environment, project.root, is_built=is_built)):
        return placed
    return Placement(placed.job, (), f"{why} ({project.place_of('Environment', environment.name)})")


def is_narrowed(request: Request) -> bool:
    """Return whether the command line has a path, a test id, -k or -m."""
    _, marks, keywords = split_filters(request.pytest_args)
    return bool(request.paths or marks or keywords)


def empty_selections(plan: Plan, selected: Iterable[RowKey]) -> Iterator[str]:
    """Yield a message for each test id or filter on the command line that selected no test.

    The verdict fails a run with no test at all, but a prerequisite that passed would hide that.
    """
    request = plan.request
    if not (request.last_failed or is_narrowed(request)):
        return
    prerequisites = {
        (*job.key, part.index) for job in plan.jobs for part in job.parts if part.prerequisite
    }
    ids = [key[0] for key in selected if key[1:] not in prerequisites]
    yield from _mistyped_ids(request, ids)
    if plan.last_failed and not ids and request.shard.total == 1:
        yield "nothing was selected: what failed last time is no longer there; leave out --lf"
    elif prerequisites and not ids:
        yield "nothing was selected; check the paths, and any -k or -m"


def _mistyped_ids(request: Request, selected: Sequence[str]) -> Iterator[str]:
    """Yield a message for each id that selects no test, even if the ids beside it pass."""
    if request.last_failed or not (named := [path for path in request.paths if "::" in path]):
        return
    by_file: dict[str, list[str]] = {}
    for test in selected:
        by_file.setdefault(file_of(test), []).append(test)
    for path in named:
        files = (file for file in by_file if covers(file_of(path), file))
        tests = (test for file in files for test in by_file[file])
        if not any(covers(path, test) or covers(test, path) for test in tests):
            yield f"{path} selects no test in this run; check the id, and the tier's marks"


def with_jobs(plan: Plan, jobs: Iterable[Job]) -> Plan:
    """Return the plan with only these jobs, each in place of the one that has its key."""
    by_key = {job.key: job for job in jobs}
    kept = (placed for placed in plan.placements if placed.job.key in by_key)
    return replace(plan, placements=[replace(old, job=by_key[old.job.key]) for old in kept])


def _unaffected(jobs: Sequence[Job], project: Project, changes: Changes) -> dict[Job, str]:
    """Print the decision for each job, and return the jobs that are held, with their reasons."""
    decisions = decide_jobs(project, jobs, changes).items()
    warn(
        table([["runs" if runs else "waits", str(job.key), why] for job, (runs, why) in decisions])
    )
    name_unclaimed(project, changes)
    return {job: decision.reason for job, decision in decisions if not decision.runs}


def name_unclaimed(project: Project, changes: Changes) -> None:
    """Warn about the changed files that belong to no suite."""
    for name, files in changes.unclaimed.items():
        if files and not changes.everything:
            tier = project.tiers[name]
            runs = tier.unclaimed == "run"
            effect = "every mandatory suite runs" if runs else "no suite runs because of that"
            warn(
                f"warning: no suite claims {listing(map(one_line, files))}, so {effect}; "
                "list such paths in the sources= of each suite that needs them, or if no test "
                f'does, give Tier("{name}") {one_line(ignore_for(tier, files))}'
            )


def _narrowed(
    jobs: Sequence[Job], project: Project, request: Request
) -> tuple[list[Job], tuple[str, ...]]:
    """Return the jobs narrowed by the command line, and the tests that --lf selected."""
    if request.last_failed:
        narrowed, failed = narrow_to_failed(jobs, request, read_failed(project.root).of)
        if narrowed:
            return narrowed, failed
        warn("--lf: none of the selected tests failed last time, so all of them will run")
    if narrowed := narrow(jobs, request):
        return narrowed, ()
    raise UserError(
        f"nothing was selected: {' '.join(request.paths or request.pytest_args)} matches no suite "
        "of this run; check the paths, or name another tier"
    )
