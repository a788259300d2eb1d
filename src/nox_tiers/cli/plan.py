"""Show what would run where, and for how long, without running it. With only a test id or a path,
show which jobs run it, or why none does."""

from __future__ import annotations

import os
from dataclasses import replace

from nox_tiers.advice.lookup import look_up
from nox_tiers.advice.plan_text import plan_lines
from nox_tiers.advice.prediction import Prediction, facts_of
from nox_tiers.advice.survey import machine_of, survey
from nox_tiers.cli.arguments import Call
from nox_tiers.cli.running import options
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.cli.running.on_cluster import plan_for_cluster
from nox_tiers.cli.running.preparing import prepare
from nox_tiers.host.accelerators.declared import parse_declared
from nox_tiers.host.inventory import find_machine
from nox_tiers.host.machine import Machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Request
from nox_tiers.plan.selecting import Router
from nox_tiers.storage import to_json
from nox_tiers.terminal_text import one_line, show, table

_MOST_LINES = 60


def main(call: Call) -> int:
    parser = options.selection_parser(call, __doc__)
    parser.add_argument(
        "--devices", metavar="DEVICES", help="plan for other devices, such as 8xH100:80GiB"
    )
    parser.add_json()
    request, given = options.parse(parser, call, Request())
    if request.on:
        return _show_cluster_jobs(call, request, as_json=given.json)
    here = machine = find_machine(os.environ)
    state_folder(call.project.root)
    if request.paths and not (request.tier or request.suites or request.hardware or given.devices):
        return _show_lookup(call, here, request, as_json=given.json)
    group = call.project.hardware.get(request.hardware or "")
    if given.devices:
        gpus = parse_declared(given.devices, "--devices")
        machine = replace(here, gpus=gpus, declared=True, notes=())
    elif group and fit.shortfall(group, here):
        machine = machine_of(group, here)
    plan = prepare(call.project, request, machine)
    # Collection must not be pointed at imagined GPUs on a machine whose devices are real.
    collecting_on = machine if here.declared else here
    surveyed = survey(
        call.project, collecting_on, request, plan.jobs, imagined=machine, router=Router.of(plan)
    )
    facts = facts_of(Prediction(plan, surveyed))
    show(to_json(facts, indent=1) if given.json else "\n".join(plan_lines(facts, call.prefix)))
    return int(any(job["errors"] for job in facts["jobs"]))


def _show_cluster_jobs(call: Call, request: Request, *, as_json: bool) -> int:
    """Show the jobs that a run with --on would submit. The cluster is not contacted."""
    planned = plan_for_cluster(call.project, request)
    jobs = [
        {
            "name": job.name,
            "suites": [member.suite.name for member in job.members],
            "hardware": job.group.name,
            "after": job.after,
            "slurm": job.options,
        }
        for job in planned.jobs
    ]
    unavailable = [str(job.key) for job in planned.elsewhere]
    if as_json:
        facts = {"jobs": jobs, "unavailable": unavailable, "held": planned.plan.held}
        show(to_json(facts, indent=1))
        return 0
    rows = [[job.name, ", ".join(job.after), " ".join(job.options)] for job in planned.jobs]
    show(table([["job", "after", "options for sbatch"], *rows]))
    for line in unavailable:
        show(f"not in {request.on}: {one_line(line)}")
    for line in planned.plan.held:
        show(f"held: {one_line(line)}")
    return 0


def _show_lookup(call: Call, machine: Machine, request: Request, *, as_json: bool) -> int:
    lookups = look_up(call.project, machine, request)
    if as_json:
        show(to_json({"tests": lookups}, indent=1))
        return 0
    for test in lookups[:_MOST_LINES]:
        show(one_line(test.id) + ("" if test.runs_in else ": no job runs it"))
        rows = [["  runs in", job, test.by_usage.get(job, "")] for job in test.runs_in]
        rows += [["  not in", job, why] for job, why in test.not_in.items()]
        show(table(rows) if rows else f"  {test.problem}")
    if len(lookups) > _MOST_LINES:
        show(f"and {len(lookups) - _MOST_LINES:,} more; see --json")
    return 0
