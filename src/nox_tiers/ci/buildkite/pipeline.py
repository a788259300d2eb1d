"""Translates a plan into a pipeline: raw steps, jobs, blocks, verdicts and later uploads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from nox_tiers.ci.buildkite import run_all, uploads
from nox_tiers.ci.buildkite.rendering import StepWriter, block_key, block_step, literal, with_plan
from nox_tiers.ci.buildkite.uploads import Heading
from nox_tiers.ci.handover import PipelineOptions
from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.ci.planning import declared_steps
from nox_tiers.ci.raw_steps import Step, in_upload_order, raw_steps
from nox_tiers.errors import UserError
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import HardwareSpec, Project, TierSpec
from nox_tiers.project.step_keys import dependencies_of, named_by
from nox_tiers.wording import check_name

_MOST_UNGROUPED_UPDATES = 3  # If there are more later verdicts, they are put in a group.
# Later verdicts run one at a time, or an older view of the build might be posted last.
_ONE_AT_A_TIME = {
    "concurrency": 1,
    "concurrency_method": "eager",
    "concurrency_group": "nox-tiers/verdict/$BUILDKITE_BUILD_ID",
}


def steps_to_upload(project: Project, plan: BuildPlan, options: PipelineOptions) -> list[Step]:
    if options.start_held and options.page == 1:
        plan = run_all.with_new_copies(plan)
    return _Upload(project, plan, options).steps()


def awaiting_label(project: Project, tier: TierSpec, options: PipelineOptions) -> list[Step]:
    """Return a block, and behind it a step that uploads the tier.

    The block keeps a pull request that has run no test pending, so that it does not turn green.
    """
    key = slug(tier.name, "label")
    block = {
        "block": literal(f'Run {tier.name}, or add the label "{tier.label}"'),
        "key": key,
        "blocked_state": "running",
    }
    arguments = ["--tier", tier.name]
    if options.changed is not None:
        arguments.append(f"--changed={options.changed}")
    write = _writer(project, options, plan=None)
    return [block, write.upload(f"{tier.name}: steps", f"{key}_upload", arguments, [key])]


def _writer(project: Project, options: PipelineOptions, plan: BuildPlan | None) -> StepWriter:
    # The last resort is the queue of the uploading step, whose agents can evidently run nox.
    here = HardwareSpec("here", queue=os.environ.get("BUILDKITE_AGENT_META_DATA_QUEUE"))
    helper = _helper_group(project, options.verdict_on, here)
    # The helper group cannot be used if it depends on a step that has not been uploaded yet, or on
    # one that may wait for a person.
    obstacles = set(map(named_by, dependencies_of(helper.step)))
    if plan:
        obstacles &= {step.key for step in plan.steps if step.is_barrier or not step.is_awaited}
    has_history = plan.snapshot is not None if plan else "NOX_TIERS_HISTORY" in os.environ
    return StepWriter(options, bool(project.models), has_history, here if obstacles else helper)


def _helper_group(project: Project, named: str | None, here: HardwareSpec) -> HardwareSpec:
    """Return the hardware group on which verdicts and later uploads should run."""
    if named:
        check_name("--verdict-on", named, project.hardware)
        return project.hardware[named]
    groups = [group for group in project.hardware.values() if group.queue]
    best_first = [
        *(group for group in groups if not group.may_have_gpus),
        *(group for group in groups if group.is_as_found and not group.nox),
        *(group for group in groups if group.queue == here.queue),
        *(group for group in groups if group.workdir or group.nox or group.image),
        here,
    ]
    return best_first[0]


class _Upload:
    """Writes the steps of one upload of a plan."""

    def __init__(self, project: Project, plan: BuildPlan, options: PipelineOptions) -> None:
        self._project, self._plan, self._options = project, plan, options
        self._declared = declared_steps(project, plan)
        self._write = _writer(project, options, plan)
        self._name, self._title = slug(*plan.tiers), " and ".join(plan.tiers)
        self._headings: dict[str, Heading] = {}
        for job in plan.jobs:
            if text := self._declared[job.name].job.suite.group:
                keys = job.key, block_key(job)
                self._headings |= dict.fromkeys(keys, Heading(text, job.is_held))

    def steps(self) -> list[Step]:
        steps = self._copies_of_held_jobs() if self._options.start_held else self._whole_build()
        uploads.check_limits(steps)
        return uploads.in_groups(self._page_of(steps), self._headings)

    def _job(self, job: PlannedJob) -> Step:
        return self._write.job(job, self._declared[job.name], self._plan)

    def _whole_build(self) -> list[Step]:
        plan = self._plan
        running, held = [], self._run_all_steps()
        for job in plan.jobs:
            if job.is_held:
                held += filter(None, [block_step(job), self._job(job)])
            else:
                running.append(self._job(job))
        updates = list(self._later_verdicts())
        if len(updates) > _MOST_UNGROUPED_UPDATES:
            heading = Heading(f"{self._title}: later verdicts", is_held=True)
            self._headings |= {step["key"]: heading for step in updates}
        steps = in_upload_order(raw_steps(self._project, plan.tiers), running, held)
        return [*steps, self._verdict(plan.verdict_key), *updates]

    def _copies_of_held_jobs(self) -> list[Step]:
        """Return copies of the held jobs that have not started, and a verdict that expects them."""
        copies = (job for job in self._plan.jobs if job.key != self._declared[job.name].key)
        verdict = self._verdict(f"{self._plan.verdict_key}_all") | _ONE_AT_A_TIME
        return [*map(self._job, copies), verdict]

    def _run_all_steps(self) -> list[Step]:
        """Return the block that runs all held jobs, and the step behind it that uploads them."""
        if not (jobs := run_all.jobs_to_offer(self._plan)):
            return []
        key = run_all.block_key(self._plan)
        label = literal(f"Run all {len(jobs)} held steps of {self._title}")
        upload = self._write.upload(
            f"{self._title}: held steps", run_all.upload_key(self._plan), ["--start-held"], [key]
        )
        return [{"block": label, "key": key, "depends_on": []}, with_plan(upload, self._plan)]

    def _verdict(self, key: str) -> Step:
        awaited = [step.key for step in self._plan.steps if step.is_awaited and not step.is_barrier]
        step = self._write.verdict(f"{self._title}: verdict", key, self._plan.tiers, awaited)
        return with_plan(step, self._plan)

    def _later_verdicts(self) -> Iterator[Step]:
        """Yield steps that judge the build again after steps which the first verdict left out.

        Steps that the same blocks release share one later verdict.
        """
        by_gates: dict[tuple[str, ...], list[str]] = {}
        for step in self._plan.steps:
            if step.is_awaited or step.is_barrier:
                continue
            own_gate = block_key(step) if isinstance(step, PlannedJob) else step.key
            by_gates.setdefault(step.gates or (own_gate,), []).append(step.key)
        for number, (gates, keys) in enumerate(by_gates.items(), 1):
            label, key = f"{self._title}: verdict after {keys[-1]}", f"{self._name}_update-{number}"
            awaited = [*gates, *keys, self._plan.verdict_key]
            yield self._write.verdict(label, key, self._plan.tiers, awaited) | _ONE_AT_A_TIME

    def _page_of(self, steps: Sequence[Step]) -> list[Step]:
        """Return the page that --page names. If more pages follow, it uploads the next one."""
        pages, number = uploads.in_pages(steps), self._options.page
        if not 1 <= number <= len(pages):
            raise UserError(f"--page {number} is out of range; this pipeline has {len(pages)}")
        if number == len(pages):
            return pages[-1]
        name, arguments = self._name, ["--page", str(number + 1)]
        if self._options.start_held:
            name, arguments = f"{name}_all", ["--start-held", *arguments]
        label, key = f"More steps ({number + 1} of {len(pages)})", f"{name}_page-{number + 1}"
        uploader = with_plan(self._write.upload(label, key, arguments, []), self._plan)
        # Buildkite inserts new steps right after their uploader. So that goes in front of any
        # block, which would otherwise hold the next page too.
        return in_upload_order(pages[number - 1], [uploader])
