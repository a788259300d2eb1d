"""Running one job of `--on` on its node. An order, which is a file, says which parts it has."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nox_tiers.ci.cluster import agent, orders
from nox_tiers.ci.cluster.attempts import END_OF_CARRIED_ROWS
from nox_tiers.ci.cluster.snapshot import differing_files
from nox_tiers.cli.running.coverage import join_coverage
from nox_tiers.cli.running.folders import RunFolder
from nox_tiers.cli.running.publishing import print_sections
from nox_tiers.cli.running.resuming import carry_forward, check_carried_passes
from nox_tiers.cli.running.runner import describe, execute
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.inventory import find_machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Job, Request
from nox_tiers.plan.placing import place
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.specs import Project
from nox_tiers.results.journal import read_journal
from nox_tiers.results.result import Fault, Row
from nox_tiers.results.terminal.progress import Lines
from nox_tiers.results.verdict import exit_status, judge_events
from nox_tiers.storage import read_json
from nox_tiers.terminal_text import show
from nox_tiers.wording import listing

_ABANDONED_SECONDS = 2 * agent.SILENCE_SECONDS


def run_order(project: Project, request: Request, file: Path, folder: RunFolder) -> int:
    """Run the order in this file, and write only a journal and logs. Return the exit status."""
    remedy = "install the same release of nox-tiers here and on the cluster"
    order = read_json(file, orders.Order, newest=orders.FORMAT, remedy=remedy)
    shared = read_json(
        file.parents[1] / orders.SHARED, orders.SharedOrder, newest=orders.FORMAT, remedy=remedy
    )
    if differing := differing_files(project.root / shared.top, shared.files):
        raise UserError(
            f"the cluster's copy differs from the working tree in {listing(differing, most=3)}; "
            "if another job's tests write there, let git ignore what they write, and run again"
        )
    plan = _plan(project, request, order, shared)
    info = replace(
        describe(plan),
        code=shared.code,
        commit=shared.commit,
        data=shared.data,
        is_of_tier=shared.is_of_tier,
        is_piece_of_tier=shared.is_piece_of_tier,
    )
    show(f"{order.step}: on {os.uname().nodename}, which has {plan.describe_machine()}")
    carried: list[Row | Fault] = []
    if (journal := file.with_name(orders.EARLIER)).exists():
        earlier = judge_events(read_journal(journal))
        plan, carried = carry_forward(plan, info, earlier, "its last attempt")
    out = folder.claim()
    os.environ["COVERAGE_FILE"] = str(out / ".coverage")  # Other jobs share the checkout.
    first_events = [*carried, END_OF_CARRIED_ROWS]
    heartbeat = _Heartbeat(file.parents[1] / agent.HEARTBEAT)
    with execute(
        plan, info, out, Lines, first_events=first_events, cancelled=heartbeat.reason_to_stop
    ) as run:
        join_coverage(run, out, project.root)
        check_carried_passes(run)
        print_sections(run.report)
        return run.exit_status(exit_status(run.result()))


def _plan(
    project: Project, named: Request, order: orders.Order, shared: orders.SharedOrder
) -> Plan:
    request = replace(
        named,
        hardware=order.hardware,
        paths=shared.paths,
        pytest_args=shared.pytest_args,
        shard=order.shard,
        serial=shared.serial,
        no_venv=shared.no_venv,
        step=order.step,
        on=shared.cluster,
    )
    machine, jobs = find_machine(os.environ), _jobs_in(order, project, request)
    if shortfall := fit.shortfall(jobs[0].hardware, machine):
        remedy = f'correct Hardware("{order.hardware}"), or what its slurm= asks for'
        causes = filter(None, [shortfall, machine.unreadable, *machine.notes])
        raise MachineFault("; ".join([*causes, remedy]))
    return Plan(
        project,
        request,
        machine,
        place(jobs, machine, named=True),
        committed=shared.timings,
        seeds=shared.seeds,
        final_failures=frozenset(order.final_failures),
    )


def _jobs_in(order: orders.Order, project: Project, request: Request) -> list[Job]:
    """Return the jobs of the order, as sessions/ declares them on this machine."""
    assert request.tier
    missing, jobs = {(part.suite, part.index): part for part in order.parts}, []
    for job in jobs_of(project, project.tiers[request.tier], request.pytest_args):
        if job.hardware.name != order.hardware:
            continue
        parts = [
            replace(part, narrowing=ordered.narrowing, prerequisite=ordered.prerequisite)
            for part in job.parts
            if (ordered := missing.pop((job.suite.name, part.index), None))
        ]
        if parts:
            jobs.append(replace(job, parts=tuple(parts)))
    if missing:
        raise UserError(
            f"sessions/ declares other parts for {min(missing)[0]} on the cluster than on your "
            "machine; keep it from depending on the machine or its variables"
        )
    return jobs


class _Heartbeat:
    """Notices when the agent on the login host stops updating its heartbeat file.

    The nox that submitted this job is then gone, and nobody would read the results.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._text, self._changed_at = file, "", time.monotonic()

    def reason_to_stop(self, _has_failure: bool) -> str | None:
        """Return a reason to stop, if no one waits for this job any more."""
        with suppress(OSError):
            if (text := self._file.read_text()) != self._text:
                self._text, self._changed_at = text, time.monotonic()
        is_stale = time.monotonic() - self._changed_at > _ABANDONED_SECONDS
        if is_stale or not self._file.parent.exists():
            return "the nox that submitted this job is gone"
        return None
