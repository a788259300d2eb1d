"""Implements `Service` for Buildkite. ci/services.py says what each name is for."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from nox_tiers.ci.build import Build
from nox_tiers.ci.buildkite import agent, run_all
from nox_tiers.ci.buildkite.agent import PATIENCE_SECONDS, recall, remember
from nox_tiers.ci.handover import Gathered, PipelineOptions, State, gather_from
from nox_tiers.ci.plan import VARIABLE, BuildPlan, decode, encode, refuse_secrets
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import CI_RESULTS, HardwareSpec, Project, TierSpec
from nox_tiers.results.terminal.log import Log
from nox_tiers.storage import JOURNAL, RESULT, to_json
from nox_tiers.terminal_text import show
from nox_tiers.usage.record import USAGE_FILE

MACHINES_FIELD = "queue"
HOW_HELD = "left behind its block step"

_KIND = "nox-tiers-kind"  # A rebuild reads its original's kind under this key of the meta-data.
_BREAKDOWN = "nox-tiers-breakdown"  # This names the annotation that says why a tool failed.
_ASKED_AT_ONCE = 8


def build_of(environ: Mapping[str, str]) -> Build:
    def variable(name: str) -> str:
        return environ.get(f"BUILDKITE_{name}", "").strip()

    default, branch = variable("PIPELINE_DEFAULT_BRANCH"), variable("BRANCH")
    # An agent fetches only what it builds, so a checkout that it keeps has a stale base.
    build = Build(None, default, base_may_be_stale=is_running(environ), id=variable("BUILD_ID"))
    is_trusted = branch == default or not default
    if variable("SOURCE") == "schedule":
        return replace(build, kind="schedule", is_trusted=is_trusted)
    if variable("PULL_REQUEST") not in ("", "false"):
        labels = (label.strip().lower() for label in variable("PULL_REQUEST_LABELS").split(","))
        base = variable("PULL_REQUEST_BASE_BRANCH") or default
        return replace(build, kind="pull_request", base=base, labels=frozenset(labels))
    if not any(map(variable, ("BRANCH", "SOURCE", "PULL_REQUEST"))):
        return build
    if variable("TAG") or branch.startswith("gh-readonly-queue/"):
        return replace(build, kind="merge")
    # "Rebuild" and a schedule's "Run now" both say only that a person started the build.
    original = variable("REBUILT_FROM_BUILD_ID")
    original_kind = recall(_KIND, build=original, seconds=PATIENCE_SECONDS) if original else None
    if original_kind == "schedule":
        return replace(build, kind="schedule", is_trusted=is_trusted)
    if default and branch not in ("", default):
        return replace(build, kind="branch")
    is_unknown = bool(original or variable("SOURCE") == "ui") and not original_kind
    return replace(build, kind="merge", is_trusted=is_trusted, may_be_scheduled=is_unknown)


def own_view_of(project: Project) -> Project:
    return project


def has_machines(group: HardwareSpec) -> bool:
    return bool(group.queue)


def submit(project: Project, plan: BuildPlan, options: PipelineOptions) -> None:
    from nox_tiers.ci.buildkite.pipeline import steps_to_upload  # Test jobs skip importing YAML.

    _send(steps_to_upload(project, plan, options), options)
    if plan.kind and is_running(os.environ) and not options.is_later_upload:
        remember(_KIND, plan.kind)


def await_label(project: Project, tier: TierSpec, options: PipelineOptions) -> None:
    from nox_tiers.ci.buildkite.pipeline import awaiting_label

    _send(awaiting_label(project, tier, options), options)


def _send(steps: Sequence[dict[str, Any]], options: PipelineOptions) -> None:
    from nox_tiers.ci.buildkite.uploads import to_yaml

    refuse_secrets(to_json(steps))
    text = to_json({"steps": steps}, indent=1) + "\n" if options.json else to_yaml(steps)
    if options.upload:
        agent.upload(text)
    else:
        show(text, end="")
    _forget_breakdown()


def _forget_breakdown() -> None:
    """Remove what an earlier attempt of this step said about its own failure."""
    if is_running(os.environ) and agent.is_retry():
        agent.remove_annotation(_BREAKDOWN)


def is_running(environ: Mapping[str, str]) -> bool:
    return "BUILDKITE_JOB_ID" in environ


class _Log(Log):
    """Writes Buildkite's log headers. A section lasts until the next one begins."""

    def section(self, title: str, *, folded: bool = False) -> None:
        show(f"{'---' if folded else '+++'} {title}")

    def summary(self) -> None:
        self.section("Summary")


def new_log() -> Log:
    return _Log()


def gather(tiers: Sequence[str], folders: Sequence[Path], place: str) -> Gathered:
    plan = run_all.with_uploaded_copies(_plan_of_build(tiers))
    # The states are read before the results. A job that ends in between then counts as running,
    # and not as lost.
    states = _states_of(plan)
    names = [RESULT, JOURNAL]  # A job that was killed has left only its journal.
    if plan.writes_history:
        names.append(USAGE_FILE)
    with tempfile.TemporaryDirectory(prefix="nox-tiers-") as scratch:
        for name in names:
            agent.download(f"{place}{CI_RESULTS}/**/{name}", Path(scratch))
        return replace(gather_from([Path(scratch)], plan), states=states)


def _plan_of_build(tiers: Sequence[str]) -> BuildPlan:
    """Return the plan. The first verdict has it in a variable, and stores it for later verdicts."""
    if packed := os.environ.get(VARIABLE):
        plan = decode(packed)
        if not all(step.is_awaited for step in plan.steps):
            for_later = encode(replace(plan, writes_history=False))
            remember(slug("nox-tiers-plan", *plan.tiers), for_later, seconds=PATIENCE_SECONDS)
        return plan
    if tiers and (packed := recall(slug("nox-tiers-plan", *tiers), seconds=PATIENCE_SECONDS)):
        return decode(packed)
    raise UserError(
        "this step has no plan to judge the build by. If the build's first verdict has failed, "
        f"retry that first. Otherwise use the step that `pipeline` writes, and pass its {VARIABLE} "
        "into any container"
    )


def _states_of(plan: BuildPlan) -> dict[str, State]:
    keys = [step.key for step in plan.steps if not step.is_barrier]
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        states = dict(zip(keys, pool.map(agent.state_of, keys), strict=True))
    for step in plan.raw:  # Unlike a job, a raw step leaves no results to be judged by.
        if states.get(step.key) == "unknown" and step.is_awaited and not step.may_be_skipped:
            raise MachineFault(f"buildkite-agent cannot tell how the step {step.key} ended")
    return states


def publish(html: str, style: str, plan: BuildPlan) -> None:
    agent.annotate(html, style, slug("nox-tiers", *plan.tiers))
    _forget_breakdown()


def publish_breakdown(html: str) -> None:
    agent.annotate(html, "error", _BREAKDOWN)
