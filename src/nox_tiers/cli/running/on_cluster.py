"""A run with --on: it plans here, has the cluster run the jobs, and reports here."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from nox_tiers.ci.cluster import orders
from nox_tiers.ci.cluster.attempts import Attempts, usable_events
from nox_tiers.ci.cluster.connection import Connection
from nox_tiers.ci.cluster.following import Follower
from nox_tiers.ci.cluster.jobs import ClusterJob, groups_on, plan_jobs, without_counterparts
from nox_tiers.ci.cluster.relay import Relay
from nox_tiers.ci.cluster.snapshot import Copy, Snapshot
from nox_tiers.ci.cluster.submissions import Submissions
from nox_tiers.cli.running.folders import RunFolder, prune_run_folders
from nox_tiers.cli.running.preparing import empty_selections, is_narrowed, wanted_of
from nox_tiers.cli.running.publishing import print_summary, view_for, write_reports
from nox_tiers.cli.running.runner import describe, secrets_of
from nox_tiers.errors import UserError
from nox_tiers.host.machine import Machine
from nox_tiers.plan.estimates import by_group
from nox_tiers.plan.job import Job, Placement, Request
from nox_tiers.plan.placing import select_jobs
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.steps import JobStep
from nox_tiers.plan.timings import learning
from nox_tiers.plan.timings.format import Timings
from nox_tiers.project.checkout import Checkout
from nox_tiers.project.git import place_in_checkout
from nox_tiers.project.specs import ClusterSpec, Project
from nox_tiers.results.conditions import digest_of, significant_arguments
from nox_tiers.results.history import local
from nox_tiers.results.history.access import read_snapshot
from nox_tiers.results.history.last_failed import remember_failed
from nox_tiers.results.joining import merge
from nox_tiers.results.journal import Journal
from nox_tiers.results.owners import with_owners
from nox_tiers.results.result import Ended, Fault, Result, Row, RunInfo
from nox_tiers.results.resuming import NOT_CARRIED
from nox_tiers.results.terminal.log import Log
from nox_tiers.results.terminal.progress import Board
from nox_tiers.results.verdict import exit_status, judge_events
from nox_tiers.run.executors.loop import SIGNALS
from nox_tiers.seeds import FIRST_SEEDS
from nox_tiers.storage import read_json, read_limited, to_json
from nox_tiers.terminal_text import show, warn
from nox_tiers.units import count_of


@dataclass(frozen=True)
class ClusterPlan:
    """What a call with --on has its cluster do."""

    cluster: ClusterSpec
    plan: Plan  # Its placements have no devices, and its timings are all in `committed`.
    jobs: Sequence[ClusterJob]

    @property
    def elsewhere(self) -> list[Job]:
        """The jobs whose hardware is not in the cluster."""
        return [placed.job for placed in self.plan.placements if placed.unavailable]

    @property
    def command(self) -> str:
        """A digest of what the call asks for, whichever way it is split into shards."""
        jobs = (placed.job for placed in self.plan.placements)
        parts = [
            (job.key, part.index, part.narrowing, part.marks, part.keywords)
            for job in jobs
            for part in job.parts
        ]
        arguments = map(secrets_of(self.plan).hide, self.plan.request.pytest_args)
        return digest_of([parts, significant_arguments(arguments)])


def plan_for_cluster(
    project: Project, request: Request, earlier: orders.Record | None = None
) -> ClusterPlan:
    assert request.on
    cluster = project.clusters[request.on]
    groups = groups_on(project, cluster)
    wanted = wanted_of(
        without_counterparts(select_jobs(project, request), groups), project, request
    )
    there = [job for job in wanted.jobs if job.hardware in groups]
    if wanted.jobs and not there:
        raise UserError(
            f"no selected suite runs on a group in {cluster.name}; leave out --on, or give "
            f'Hardware("{wanted.jobs[0].hardware.name}") cluster="{cluster.name}"'
        )
    timings = earlier.timings if earlier else _all_timings(project)
    estimates = by_group(timings)

    def shards(step: JobStep) -> int:
        if earlier:
            return earlier.shards.get(step.name, 1)
        return 1 if wanted.last_failed or is_narrowed(request) else step.shards(project, estimates)

    not_there = f"its hardware group is not in the cluster {cluster.name}"
    plan = Plan(
        project,
        request,
        Machine((), (), 0),
        [Placement(job, (), None if job in there else not_there) for job in wanted.jobs],
        committed=timings,
        seeds=earlier.seeds if earlier else FIRST_SEEDS,
        last_failed=wanted.last_failed,
        held=wanted.held,
        held_jobs=wanted.held_jobs,
    )
    return ClusterPlan(cluster, plan, plan_jobs(project, cluster, there, shards))


def _all_timings(project: Project) -> Timings:
    """Return the best timings that this machine has, as one value that all shards can split by."""
    timings = learning.or_empty(learning.read_committed, project.root, warn)
    learning.absorb(timings, read_snapshot(project).timings)
    learning.absorb(timings, learning.or_empty(learning.read_learned, project.root, warn))
    return timings


def run_on_cluster(project: Project, request: Request, folder: RunFolder) -> int:
    """Run the request's jobs on its cluster, and return the exit status."""
    earlier, journals = None, dict[str, bytes]()
    if request.resume:
        earlier, journals = _read_earlier(folder.own_folder_in(request.resume))
    else:
        folder.claim()  # No old result may stay if this run is killed while it plans.
    planned, snapshot = plan_for_cluster(project, request, earlier), Snapshot.of(project.root)
    if earlier:
        _refuse_other_run(earlier, planned, snapshot)
    snapshot.refuse_if_unsent(project.root, request.paths)
    checkout, cluster = Checkout(project), planned.cluster
    show(f"{count_of(len(planned.jobs), 'job')} for {cluster.name}")
    with closing(Connection(cluster)) as connection:
        sent = snapshot.send(connection, earlier.copy if earlier else None)
        show(f"{cluster.name}: {sent}")
        if journals and not sent.is_as_left:
            # The remaining jobs may need files that the passed ones made, such as compiled code.
            warn(f"note: {NOT_CARRIED}, since the cluster's copy has been used or changed since")
            journals = {}
        submissions = Submissions(connection, sent, place_in_checkout(project.root))
        submissions.write({orders.SHARED: to_json(_shared(planned, snapshot, checkout)).encode()})
        out = folder.claim()
        (out / "logs").mkdir(exist_ok=True)
        relay = Relay(out / "logs", view_for(request)(Board()))
        relay.keep(orders.RECORD, to_json(_record(planned, snapshot, sent.copy)).encode())
        for name, journal in journals.items():
            relay.keep(f"{name}+0.jsonl", journal)
        attempts = {
            job: Attempts(job.name, _info_of(job, planned, checkout), journals.get(job.name, b""))
            for job in planned.jobs
        }
        follower = Follower(cluster, attempts, submissions, relay, request.prefix)
        # Until result.json is written, this journal makes `report` find an unfinished run.
        with (
            Journal(out, secrets_of(planned.plan)) as own,
            _catching_signals(follower.stop) as caught,
        ):
            own.write(describe(planned.plan, checkout))
            with closing(relay.view):
                follower.run()
            connection.close()
            result = _joined(planned, checkout, follower, is_interrupted=bool(caught))
            _publish(result, planned, follower.results, out)
    return 128 + caught[0] if caught else exit_status(result)


def _read_earlier(folder: Path) -> tuple[orders.Record, dict[str, bytes]]:
    """Return the record of the run to resume, and the latest usable journal of each of its jobs."""
    if not (file := folder / "logs" / orders.RECORD).exists():
        raise UserError(f"{folder} has no run with --on; leave out --resume, or leave out --on")
    record = read_json(file, orders.Record, newest=orders.FORMAT, remedy="leave out --resume")
    journals = {}
    for path in sorted(file.parent.glob("*+[0-9].jsonl")):
        if usable_events(journal := read_limited(path)):
            journals[path.name.rpartition("+")[0]] = journal
    return record, journals


def _refuse_other_run(earlier: orders.Record, planned: ClusterPlan, snapshot: Snapshot) -> None:
    for has_changed, cause in (
        (earlier.cluster != planned.cluster.name, f"it ran on {earlier.cluster}"),
        (earlier.tree != snapshot.digest, "files in the working tree have changed"),
        (earlier.command != planned.command, "it had other jobs, paths or arguments"),
    ):
        if has_changed:
            raise UserError(
                f"the run in {planned.plan.request.resume} cannot be resumed, since {cause}; "
                "run it in the same way, or without --resume, or use --lf to try only the failures"
            )


def _record(planned: ClusterPlan, snapshot: Snapshot, copy: Copy) -> orders.Record:
    return orders.Record(
        orders.FORMAT,
        planned.cluster.name,
        snapshot.digest,
        planned.command,
        copy,
        planned.plan.seeds,
        planned.plan.committed,
        shards={job.step: job.shard.total for job in planned.jobs},
    )


def _shared(planned: ClusterPlan, snapshot: Snapshot, checkout: Checkout) -> orders.Shared:
    plan, request = planned.plan, planned.plan.request
    return orders.Shared(
        orders.FORMAT,
        planned.cluster.name,
        os.path.relpath(snapshot.top, plan.project.root.resolve()),
        dict(snapshot.files),
        checkout.code,
        checkout.commit,
        dict(checkout.data),
        paths=plan.last_failed or request.paths,
        pytest_args=request.pytest_args,
        serial=request.serial,
        no_venv=request.no_venv,
        is_of_tier=request.is_of_tier,
        is_piece_of_tier=request.is_piece_of_tier,
        seeds=plan.seeds,
        timings=plan.committed,
    )


def _info_of(job: ClusterJob, planned: ClusterPlan, checkout: Checkout) -> RunInfo:
    """Return the start of the journal that stands for a job which never wrote one."""
    request = replace(planned.plan.request, step=job.step, shard=job.shard)
    placements = [Placement(member, ()) for member in job.members]
    plan = replace(planned.plan, request=request, placements=placements, held=(), held_jobs=())
    return replace(describe(plan, checkout), addopts="")


@contextmanager
def _catching_signals(stop: Callable[[str], None]) -> Iterator[list[int]]:
    """Call `stop` for each signal within the block, and yield the list of their numbers."""
    caught: list[int] = []

    def on_signal(number: int, _: object) -> None:
        caught.append(number)
        stop(f"the run was interrupted by {signal.Signals(number).name}")

    usual = {number: signal.getsignal(number) for number in SIGNALS}
    for number, handler in usual.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # That would be nohup.
            signal.signal(number, on_signal)
    try:
        yield caught
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _joined(
    planned: ClusterPlan, checkout: Checkout, follower: Follower, *, is_interrupted: bool
) -> Result:
    """Return one verdict on the jobs' results, and on what was held or is unavailable."""
    plan, results = planned.plan, [follower.results[job] for job in planned.jobs]
    unavailable = [placed for placed in plan.placements if placed.unavailable]
    if unavailable or plan.held or is_interrupted:
        info = describe(replace(plan, placements=unavailable), checkout)
        rows = [
            Row(
                label, *job.key, index, "unavailable", message=placed.unavailable or "", run=info.id
            )
            for job, placed in zip(info.jobs, unavailable, strict=True)
            for index, label in job.parts.items()
        ]
        results.append(judge_events([info, *rows, Ended(0.0, is_interrupted)]))
    hide = secrets_of(plan).hide
    faults = [replace(fault, message=hide(fault.message)) for fault in follower.faults]
    if not faults and all(result.status == "passed" for result in follower.results.values()):
        faults += map(Fault, _empty_selections(plan, results))
    absent = {job.suite.name for job in planned.elsewhere} | {job.suite for job in plan.held_jobs}
    return with_owners(merge(results, faults, held_suites=absent), plan.project, None)


def _empty_selections(plan: Plan, results: Sequence[Result]) -> Iterator[str]:
    jobs = (placed.job for placed in plan.placements)
    prerequisites = {
        (*job.key, part.index) for job in jobs for part in job.parts if part.prerequisite
    }
    rows = (row for result in results for row in result.tests)
    ids = [row.id for row in rows if row.key[1:] not in prerequisites]
    # The rows' ids have their secrets hidden, so the paths need the same spelling.
    paths = tuple(map(secrets_of(plan).hide_in_id, plan.request.paths))
    plan = replace(plan, request=replace(plan.request, paths=paths))
    return empty_selections(plan, ids, ran_prerequisites=bool(prerequisites))


def _publish(
    result: Result, planned: ClusterPlan, by_job: Mapping[ClusterJob, Result], out: Path
) -> None:
    plan, root = planned.plan, planned.plan.project.root
    write_reports(result, out, plan.request.junit_copy)
    print_summary(result, out, Log())
    learning.learn(root, result)
    local.keep(root, result)
    for of_job in by_job.values():
        remember_failed(root, of_job, was_lf=bool(plan.last_failed))
    prune_run_folders(root)
