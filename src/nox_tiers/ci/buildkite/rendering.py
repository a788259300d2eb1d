"""Writes single steps in Buildkite's format.

Our own text is escaped, so that the upload does not expand it. The user's mappings are not.
"""

from __future__ import annotations

import copy
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nox_tiers.ci.buildkite.containers import containers_of, put_in_image
from nox_tiers.ci.handover import PipelineOptions
from nox_tiers.ci.host_folders import CHECKOUT
from nox_tiers.ci.images import volumes_for
from nox_tiers.ci.launching import timeout_minutes, with_exec
from nox_tiers.ci.plan import VARIABLE, BuildPlan, PlannedJob, encode
from nox_tiers.ci.raw_steps import Step
from nox_tiers.errors import RETRY_ELSEWHERE
from nox_tiers.plan.resolving import merge_steps
from nox_tiers.plan.steps import JobStep
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import CI_RESULTS, HardwareSpec
from nox_tiers.project.step_keys import dependencies_of, named_by

_SHARD, _ATTEMPT = "BUILDKITE_PARALLEL_JOB", "BUILDKITE_RETRY_COUNT"
_RETRY_RULES = [
    {"exit_status": RETRY_ELSEWHERE, "limit": 2},
    # A lost agent and a timeout both give -1, but a timeout has a signal_reason.
    {"exit_status": -1, "signal_reason": "none", "limit": 2},
    {"signal_reason": "agent_stop", "limit": 2},
    {"signal_reason": "process_run_error", "limit": 2},  # A container that did not start has this.
    {"signal_reason": "stack_error", "limit": 2},  # A pod that was evicted has this.
]
_RETRY = {"automatic": _RETRY_RULES}
# A helper step takes only these keys from its group's step=. They describe the machine, while the
# group's conditions and dependencies are meant for its tests.
_MACHINE_KEYS = ("agents", "env", "image", "plugins", "secrets")


def literal(text: str) -> str:
    """Escape text for the upload, which expands `$NAME` and reads `\\$` as an escape."""
    return text.replace("\\$", "\\ $").replace("$", "$$")


def _shell_word(text: str) -> str:
    """Quote text so that it passes through both the upload and the shell unchanged."""
    return shlex.quote(text).replace("\\", "\\''").replace("$", "$$")


@dataclass(frozen=True)
class StepWriter:
    """Writes the steps that call nox, with the settings that all steps of an upload share."""

    options: PipelineOptions
    has_models: bool
    has_history: bool
    helper: HardwareSpec  # Steps that need no device, such as the verdict, run on this group.

    def job(self, planned: PlannedJob, declared: JobStep, plan: BuildPlan) -> Step:
        """Return the step that runs a job."""
        group, shards = declared.job.hardware, planned.shards or 1
        is_copy = planned.key != declared.key  # run_all.py makes copies of held jobs.
        out = f"{CI_RESULTS}/{planned.key if is_copy else declared.name}"
        ours: Step = {"label": literal(planned.label), "key": declared.name, "command": ""}
        if shards > 1:
            ours["label"] += " %N/%t"
            ours["parallelism"] = shards
        ours["agents"] = {"queue": literal(group.queue or "")}
        if group.capacity:
            ours["concurrency"], ours["concurrency_method"] = group.capacity, "eager"
            ours["concurrency_group"] = f"nox-tiers/{slug(group.queue or '')}"
        if minutes := timeout_minutes(declared):
            ours["timeout_in_minutes"] = minutes
        ours["artifact_paths"] = [f"{literal(self.options.folder)}{out}/**/*"]
        ours["retry"] = _RETRY
        step = _with_users_keys(ours, declared.job.step)
        put_in_image(step, group, runs_tests=True)
        if is_copy:
            step = {name: value for name, value in step.items() if name not in ("id", "identifier")}
            step["key"] = planned.key
        if (after := _dependencies(planned, declared)) or is_copy:
            step["depends_on"] = after
        if not step["command"]:
            call = _job_arguments(planned, plan)
            if self.options.fail_fast and not step.get("soft_fail"):
                call.append("--fail-fast")
            step["command"] = self._command(step, group, call, out) + _attempt_and_shard(shards)
        for container in containers_of(step):
            container.pass_variables([_SHARD, _ATTEMPT] if shards > 1 else [_ATTEMPT])
            if self.options.fail_fast:
                container.pass_agent()
            container.mount(volumes_for(declared, has_models=self.has_models))
        return step

    def verdict(self, label: str, key: str, tiers: Sequence[str], after: Sequence[str]) -> Step:
        """Return a step that judges the build once the steps in `after` have ended, in any way."""
        out = f"{CI_RESULTS}-merged/{key}"
        call = ["report", "--buildkite", *(word for tier in tiers for word in ("--tier", tier))]
        return self._helper_step(label, key, call, after, out) | {
            "allow_dependency_failure": True,
            "artifact_paths": [f"{literal(self.options.folder)}{out}/*"],
            "retry": _RETRY,
        }

    def upload(self, label: str, key: str, arguments: Sequence[str], after: Sequence[str]) -> Step:
        """Return a step that uploads further steps, and writes them as this upload does."""
        call = ["pipeline", "--upload", *arguments]
        if self.options.nox != "nox":
            call += ["--nox", self.options.nox]
        if self.options.fail_fast:
            call.append("--fail-fast")
        if self.options.verdict_on:
            call += ["--verdict-on", self.options.verdict_on]
        step = self._helper_step(label, key, call, after)
        for container in containers_of(step):
            # The job's variables say what kind of build this is, and the upload expands them.
            container.pass_all_variables()
        return step

    def _helper_step(
        self, label: str, key: str, call: Sequence[str], after: Sequence[str], out: str = ""
    ) -> Step:
        """Return a step that runs one of our tools. It needs the agent, and no device."""
        group = self.helper
        ours: Step = {"label": literal(label), "key": key, "command": ""}
        if group.queue:
            ours["agents"] = {"queue": literal(group.queue)}
        machine = {name: value for name, value in group.step.items() if name in _MACHINE_KEYS}
        step = copy.deepcopy(merge_steps(ours, machine))
        # The group's own dependencies are such things as the build of its image.
        step["depends_on"] = _joined(dependencies_of(group.step), after)
        put_in_image(step, group, runs_tests=False)
        step["command"] = self._command(step, group, call, out)
        for container in containers_of(step):
            container.pass_agent()
            container.pass_variables([_ATTEMPT])
        return step

    def _command(self, step: Step, group: HardwareSpec, call: Sequence[str], out: str) -> str:
        """Return the line that runs a session, and adjust the step's containers to match.

        `call` is the session and its arguments. `out` is a folder within the checkout. It ends the
        line, so that a caller can append subfolders.
        """
        options, containers = self.options, list(containers_of(step))
        nox = group.nox or options.nox
        line = literal(with_exec(nox) if containers else nox)
        if group.workdir:
            line = f"cd {_shell_word(group.workdir)} && {line}"
        elif options.folder:
            line += f" -f {_shell_word(options.folder + 'noxfile.py')}"
        checkout = ""  # It stays empty if nox runs in the checkout itself.
        starts_in_checkout = all(container.starts_in_checkout for container in containers)
        if containers and (group.workdir or not starts_in_checkout):
            checkout = f"{CHECKOUT}/"
            for container in containers:
                container.keep_checkout_aside()
        elif group.workdir:
            line, checkout = f"checkout=$$PWD && {line}", '"$$checkout"/'
        if self.has_history:
            for container in containers:
                container.pass_variables(["NOX_TIERS_HISTORY"])
        words = [line, *map(_shell_word, ["-s", options.prefix + call[0], "--", *call[1:]])]
        if checkout:
            if options.folder:
                checkout += _shell_word(options.folder)
            words += ["--checkout", checkout]
        if out:
            words += ["--out", checkout + out]
        return " ".join(words)


def _job_arguments(job: PlannedJob, plan: BuildPlan) -> list[str]:
    """Return the session that runs a job, and the arguments that give it its part of the plan."""
    tier, suite, hardware = job.job
    call = [tier, "--suite", suite, "--hardware", hardware, "--step", job.name]
    call += ["--build-seed", str(plan.seed)]
    if job.selects:
        call += ["--select", "usage"]
    if plan.snapshot is not None:
        call.append(f"--snapshot={plan.snapshot}")
    return call


def _attempt_and_shard(shards: int) -> str:
    """Return the end of a job's command, which continues the folder of its --out.

    Each attempt has its own folder, since the verdict downloads them all. The variables default to
    0, so that the line also works when it is pasted into a terminal.
    """
    attempt, shard = (f"$${{{name}:-0}}" for name in (_ATTEMPT, _SHARD))
    if shards == 1:
        return f"/attempt-{attempt}"
    return f"/shard-{shard}/attempt-{attempt} --shard-id {shard} --num-shards {shards}"


def _dependencies(planned: PlannedJob, declared: JobStep) -> list[Any]:
    """Return a job's depends_on: the user's entries, the jobs before it, and its block."""
    # The copy of a held job waits for other copies, so some of the user's entries may not apply.
    entries = [entry for entry in declared.own_dependencies if named_by(entry) in planned.after]
    # A job that declares no dependency gets none from the plan. Those come from a raw `wait` in
    # front of it, which Buildkite applies by itself.
    if declared.own_dependencies or declared.after:
        entries = _joined(entries, planned.after)
    return [*entries, block_key(planned)] if block_step(planned) else entries


def _joined(entries: Sequence[Any], keys: Sequence[str]) -> list[Any]:
    """Return the user's entries of depends_on, followed by those keys that they do not name."""
    named = set(map(named_by, entries))
    return [*entries, *(key for key in dict.fromkeys(keys) if key not in named)]


def _with_users_keys(ours: Step, theirs: Mapping[str, Any]) -> Step:
    """Merge the user's step= over our keys. Our artifacts stay, since the verdict needs them."""
    merged = copy.deepcopy(merge_steps(ours, theirs))
    for name, synonyms in (("key", ("id", "identifier")), ("label", ("name",))):
        if name not in theirs and any(synonym in theirs for synonym in synonyms):
            del merged[name]
    if paths := theirs.get("artifact_paths"):
        paths = [paths] if isinstance(paths, str) else paths
        merged["artifact_paths"] = [*paths, *ours["artifact_paths"]]
    return merged


def block_key(job: PlannedJob) -> str:
    return f"run_{job.name}"


def block_step(job: PlannedJob) -> Step | None:
    """Return the block in front of a held job, or None if it runs or waits for the user's block."""
    if not job.is_held or job.gates:
        return None
    return {
        "block": f"Run {literal(job.label)}",
        "key": block_key(job),
        "prompt": literal(f"It waits because {job.reason}."),
        "depends_on": [],
    }


def with_plan(step: Step, plan: BuildPlan) -> Step:
    """Return the step with the plan in its variables, where the plan cannot get lost."""
    step["env"] = {**step.get("env", {}), VARIABLE: encode(plan)}
    for container in containers_of(step):
        container.pass_variables([VARIABLE])
    return step
