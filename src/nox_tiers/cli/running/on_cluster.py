"""A run with --on: it plans here, has the cluster run the jobs, and reports here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from nox_tiers.ci.cluster import orders
from nox_tiers.ci.cluster.attempts import Attempts, JobJournal, usable_journal
from nox_tiers.ci.cluster.connection import Connection
from nox_tiers.ci.cluster.following import Follower
from nox_tiers.ci.cluster.jobs import ClusterJob, groups_on, plan_jobs, without_counterparts
from nox_tiers.ci.cluster.relay import Relay
from nox_tiers.ci.cluster.snapshot import Copy, TreeSnapshot
from nox_tiers.ci.cluster.submissions import Submissions
from nox_tiers.cli.running.folders import RunFolder
from nox_tiers.cli.running.preparing import empty_selections, is_narrowed, keep_wanted
from nox_tiers.cli.running.publishing import publish, view_for
from nox_tiers.cli.running.runner import describe, restoring_signals, secrets_of
from nox_tiers.errors import UserError
from nox_tiers.host.machine import Machine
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
from nox_tiers.results.history.access import read_snapshot
from nox_tiers.results.joining import merge
from nox_tiers.results.journal import Journal
from nox_tiers.results.owners import with_owners
from nox_tiers.results.result import Ended, Fault, Result, Row, RunInfo
from nox_tiers.results.resuming import NOT_CARRIED
from nox_tiers.results.terminal.log import Log
from nox_tiers.results.terminal.progress import Board
from nox_tiers.results.verdict import judge_events
from nox_tiers.run.executors.loop import catch_signals
from nox_tiers.seeds import first_seeds
from nox_tiers.storage import read_json, read_limited, to_json
from nox_tiers.terminal_text import show, warn
from nox_tiers.units import count_of


@dataclass(frozen=True)
class ClusterPlan:
    """What a call with --on has its cluster do."""

    cluster: ClusterSpec
    plan: Plan  # Its placements have no devices, and `committed` has all of its timings.
    jobs: Sequence[ClusterJob]

    @property
    def elsewhere(self) -> list[Job]:
        """The jobs whose hardware is not in the cluster."""
        return [placed.job for placed in self.plan.placements if placed.unavailable]

    @property
    def command(self) -> str:
        """A digest of what the call asks for, whichever way it is split into shards."""
        parts = [
            (job.key, part.index, part.narrowing, part.marks, part.keywords)
            for job in self.plan.jobs
            for part in job.parts
        ]
        arguments = map(secrets_of(self.plan).hide, self.plan.request.pytest_args)
        return digest_of([parts, significant_arguments(arguments)])


def plan_for_cluster(
    project: Project, request: Request, earlier: orders.Record | None = None
) -> ClusterPlan:
    """Return the jobs to submit. With the record of an `earlier` run, split them as it did."""
    assert request.on
    cluster = project.clusters[request.on]
    groups = groups_on(project, cluster)
    not_there = f"its hardware group is not in the cluster {cluster.name}"
    placements = [
        Placement(job, (), None if job.hardware in groups else not_there)
        for job in without_counterparts(select_jobs(project, request), groups)
    ]
    plan, _ = keep_wanted(Plan(project, request, Machine((), (), 0), placements))
    there = plan.available_jobs
    if plan.jobs and not there:
        raise UserError(
            f"no selected suite runs on a group in {cluster.name}; leave out --on, or give "
            f'Hardware("{plan.jobs[0].hardware.name}") cluster="{cluster.name}"'
        )
    if earlier:
        plan = replace(plan, committed=earlier.timings, seeds=earlier.seeds)
    else:
        plan = replace(plan, committed=_all_timings(project), seeds=first_seeds())

    def shards(step: JobStep) -> int:
        if earlier:
            return earlier.shards.get(step.name, 1)
        if plan.last_failed or is_narrowed(request):
            return 1
        return step.shards(project, plan.estimates)

    return ClusterPlan(cluster, plan, plan_jobs(project, cluster, there, shards))


def _all_timings(project: Project) -> Timings:
    """Return the best timings that this machine has, as one value that all shards can split by."""
    timings = learning.or_empty(learning.read_committed, project.root, warn)
    learning.absorb(timings, read_snapshot(project).timings)
    learning.absorb(timings, learning.or_empty(learning.read_learned, project.root, warn))
    return timings


def run_on_cluster(project: Project, request: Request, folder: RunFolder) -> int:
    """Run the request's jobs on its cluster, and return the exit status."""
    earlier, journals = None, dict[str, JobJournal]()
    if request.resume:
        earlier, journals = _read_earlier(folder.own_folder_in(request.resume))
    else:
        folder.claim()  # Delete any old result now, in case this run is killed while it plans.
    planned, snapshot = plan_for_cluster(project, request, earlier), TreeSnapshot.of(project.root)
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
            relay.keep(f"{name}+0.jsonl", journal.data)
        attempts = {
            job: Attempts(job.name, _info_of(job, planned, checkout), journals.get(job.name))
            for job in planned.jobs
        }
        follower = Follower(cluster, attempts, submissions, relay, request.prefix)
        with (
            Journal(out, secrets_of(planned.plan)) as own_journal,
            restoring_signals(lambda: follower.signal),
        ):
            catch_signals(follower.on_signal)
            # Until result.json is written, this journal makes `report` find an unfinished run.
            own_journal.write(describe(planned.plan, checkout))
            with closing(relay.view):
                follower.run()
            connection.close()
            result = _joined(planned, checkout, follower)
            status = publish(result, planned.plan, out, Log(), of_jobs=follower.results.values())
    return 128 + follower.signal if follower.signal else status


def _read_earlier(folder: Path) -> tuple[orders.Record, dict[str, JobJournal]]:
    """Return the record of the run to resume, and the latest usable journal of each of its jobs."""
    if not (file := folder / "logs" / orders.RECORD).exists():
        raise UserError(f"{folder} has no run with --on; leave out --resume, or leave out --on")
    record = read_json(file, orders.Record, newest=orders.FORMAT, remedy="leave out --resume")
    journals = {}
    for path in sorted(file.parent.glob("*+[0-9].jsonl")):
        if journal := usable_journal(read_limited(path), path):
            journals[path.name.rpartition("+")[0]] = journal
    return record, journals


def _refuse_other_run(earlier: orders.Record, planned: ClusterPlan, snapshot: TreeSnapshot) -> None:
    """Refuse to resume a run that had another cluster, working tree or command line."""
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


def _record(planned: ClusterPlan, snapshot: TreeSnapshot, copy: Copy) -> orders.Record:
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


def _shared(planned: ClusterPlan, snapshot: TreeSnapshot, checkout: Checkout) -> orders.SharedOrder:
    plan, request = planned.plan, planned.plan.request
    return orders.SharedOrder(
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
    """Describe what a job is to do, so that it has rows even if it never writes a journal."""
    request = replace(planned.plan.request, step=job.step, shard=job.shard)
    placements = [Placement(member, ()) for member in job.members]
    plan = replace(planned.plan, request=request, placements=placements, held=(), held_jobs=())
    return replace(describe(plan, checkout), addopts="")


def _joined(planned: ClusterPlan, checkout: Checkout, follower: Follower) -> Result:
    """Return one verdict on the jobs' results, and on what was held or is unavailable."""
    plan, results = planned.plan, [follower.results[job] for job in planned.jobs]
    is_interrupted = follower.signal is not None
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
    secrets = secrets_of(plan)
    faults = [replace(fault, message=secrets.hide(fault.message)) for fault in follower.faults]
    if not faults and all(result.status == "passed" for result in follower.results.values()):
        # The rows' ids have their secrets hidden, so the paths need the same spelling.
        request = replace(plan.request, paths=tuple(map(secrets.hide_in_id, plan.request.paths)))
        keys = (row.key for result in results for row in result.tests)
        faults += map(Fault, empty_selections(replace(plan, request=request), keys))
    absent = {job.suite.name for job in planned.elsewhere} | {job.suite for job in plan.held_jobs}
    return with_owners(merge(results, faults, held_suites=absent), plan.project, None)
