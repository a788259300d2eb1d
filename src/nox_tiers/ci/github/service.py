"""Implements `Service` for GitHub Actions. ci/services.py says what each name is for."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nox_tiers.ci.build import Build
from nox_tiers.ci.github.log import GitHubLog
from nox_tiers.ci.github.matrix import matrices, stages_of
from nox_tiers.ci.handover import Gathered, PipelineOptions, gather_from
from nox_tiers.ci.plan import VARIABLE, BuildPlan, decode, encode, refuse_secrets
from nox_tiers.ci.raw_steps import without_raw
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.specs import AS_FOUND, CI_RESULTS, HardwareSpec, Project, TierSpec
from nox_tiers.results.terminal.log import Log
from nox_tiers.terminal_text import show

MACHINES_FIELD = "runs_on"
HOW_HELD = 'not started; the label "run:{suite}" starts it'
_OUTPUT_CHARACTERS = 500_000  # A job's outputs may be 1 MB in all, counted in UTF-16.


def build_of(environ: Mapping[str, str]) -> Build:
    if not (name := environ.get("GITHUB_EVENT_NAME")):
        return Build(None)
    if name == "pull_request_target":
        raise UserError(
            "pull_request_target tests the base branch, or else gives a fork your secrets; "
            "start this workflow on pull_request"
        )
    event = _event(environ)
    default = event.get("repository", {}).get("default_branch", "")
    build = Build(None, default, id=environ.get("GITHUB_RUN_ID", ""))
    if name == "schedule":
        return replace(build, kind="schedule", is_trusted=True)
    if "pull_request" in event or name == "pull_request":
        labels = event.get("pull_request", {}).get("labels", ())
        names = frozenset(label["name"].lower() for label in labels)
        base = environ.get("GITHUB_BASE_REF") or default
        return replace(build, kind="pull_request", base=base, labels=names)
    inputs = event.get("inputs") or {}
    build = replace(build, tiers=_names(inputs.get("tier")), held_jobs=_names(inputs.get("run")))
    ref = environ.get("GITHUB_REF", "")
    is_merged = name == "merge_group" or ref in (f"refs/heads/{default}", "")
    if default and ref.startswith("refs/heads/") and not is_merged:
        return replace(build, kind="branch")
    return replace(build, kind="merge", is_trusted=ref == f"refs/heads/{default}")


def _names(text: str | None) -> tuple[str, ...]:
    """Return the names in an input of the workflow, where commas separate them."""
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())


def _event(environ: Mapping[str, str]) -> Any:
    path = environ.get("GITHUB_EVENT_PATH", "")
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f'cannot read the event in GITHUB_EVENT_PATH, "{path}": {error}; in a container, mount '
            "that file"
        ) from None


def own_view_of(project: Project) -> Project:
    return without_raw(project)


def has_machines(group: HardwareSpec) -> bool:
    return group.has_runners or group is AS_FOUND


def submit(project: Project, plan: BuildPlan, options: PipelineOptions) -> None:
    if options.fail_fast or options.verdict_on or options.upload:
        raise UserError(
            "--upload, --fail-fast and --verdict-on are for Buildkite; in the workflow, set a "
            "matrix's fail-fast, or the verdict's runs-on"
        )
    by_name = matrices(project, plan, options)
    lines = "".join(
        f"{name}={json.dumps({'include': entries}, separators=(',', ':'))}\n"
        for name, entries in by_name.items()
    )
    refuse_secrets(lines)
    lines += f"expected={encode(plan)}\n"
    if len(lines) > _OUTPUT_CHARACTERS:
        raise UserError("these jobs are over GitHub's 1 MB of outputs; join suites with includes=")
    _append("GITHUB_OUTPUT", lines)
    all_entries = [entry for entries in by_name.values() for entry in entries]
    show(json.dumps({"include": all_entries}, indent=1))


def await_label(project: Project, tier: TierSpec, options: PipelineOptions) -> None:
    """Fail the check, since on GitHub it cannot stay pending, and it must not pass untested."""
    raise UserError(f'no test has run; add the label "{tier.label}" to the pull request')


def _append(variable: str, text: str) -> None:
    """Append text to the file that one of GitHub's variables names, if that is set."""
    if path := os.environ.get(variable):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise MachineFault(f"cannot write to {variable}, {path}: {error.strerror}") from None


def is_running(environ: Mapping[str, str]) -> bool:
    return environ.get("GITHUB_ACTIONS") == "true"


def new_log() -> Log:
    return GitHubLog()


def gather(tiers: Sequence[str], folders: Sequence[Path], place: str) -> Gathered:
    if not (packed := os.environ.get(VARIABLE)):
        raise UserError(
            "the job `plan` handed over no plan, so this build is not green; see that job's log. "
            "If it passed, GitHub has dropped its output because that contains the text of a secret"
        )
    plan = _with_order_of_stages(decode(packed))
    endings = set(os.environ.get("NOX_TIERS_JOB_RESULTS", "").split()) - {"success", "skipped"}
    doubts = [f"a job ended as {ending}, though no test failed; see its log" for ending in endings]
    return replace(gather_from(folders or [Path(CI_RESULTS)], plan), doubts=sorted(doubts))


def _with_order_of_stages(plan: BuildPlan) -> BuildPlan:
    """Return the plan in which, as on GitHub, a job waits for every job of the stage before."""
    stages = stages_of(plan)
    before = {
        stage + 1: tuple(key for key in stages if stages[key] == stage)
        for stage in set(stages.values()) - {0}
    }
    jobs = (replace(job, after=before.get(stages.get(job.key, 0), ())) for job in plan.jobs)
    return replace(plan, jobs=tuple(jobs))


def publish(html: str, style: str, plan: BuildPlan) -> None:
    _append("GITHUB_STEP_SUMMARY", html)


def publish_breakdown(html: str) -> None:
    _append("GITHUB_STEP_SUMMARY", html)
