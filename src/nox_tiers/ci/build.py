"""Says what kind of build this is, and so which tiers it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from nox_tiers.ci.plan import Kind
from nox_tiers.errors import UserError
from nox_tiers.plan.resolving import every_job_of, with_included
from nox_tiers.project.specs import Project, TierSpec

KIND_VARIABLE = "NOX_TIERS_BUILD"
_KINDS: tuple[Kind, ...] = ("pull_request", "merge", "schedule")
_RUN_LABEL = "run:"
_HOW_TESTS_RUN = ("env", "args", "max_model_size", "test_timeout", "reruns", "only_rerun")
# A build runs the tiers of the first of its events that any tier has as its `on=`.
_EVENTS: dict[Kind, tuple[str, ...]] = {
    "pull_request": ("pull_request",),
    "branch": ("pull_request",),
    "merge": ("merge", "pull_request"),
    "schedule": ("schedule", "merge", "pull_request"),
}


@dataclass(frozen=True)
class Build:
    """What a CI service says about the current build."""

    kind: Kind | None  # None means that this process is not in a build of that service.
    base: str = ""  # Changes are counted from this branch.
    labels: frozenset[str] = frozenset()  # The pull request's labels are in lower case.
    base_may_be_stale: bool = False  # That branch must be fetched, even if the checkout has it.
    is_trusted: bool = False  # Its code is on the default branch, so it may write the history.
    may_be_scheduled: bool = False  # It looks like a merge, but may be a schedule run by hand.
    id: str = ""
    # A person who starts the build by hand can ask for tiers, and for held jobs.
    tiers: tuple[str, ...] = ()
    held_jobs: tuple[str, ...] = ()

    @property
    def asked_for(self) -> list[str]:
        """The names whose held steps a person has asked for, by hand or with a label."""
        labels = sorted(label for label in self.labels if label.startswith(_RUN_LABEL))
        names = (*self.held_jobs, *(label.removeprefix(_RUN_LABEL) for label in labels))
        return [name.strip().lower() for name in names]


def with_stated_kind(build: Build, environ: Mapping[str, str]) -> Build:
    """Return the build with the kind that NOX_TIERS_BUILD states. That never makes it trusted."""
    written = environ.get(KIND_VARIABLE, "").strip()
    if not written:
        return build
    kind = written.lower().replace("-", "_")
    if kind not in _KINDS:
        raise UserError(f'{KIND_VARIABLE} is "{written}"; set it to one of {", ".join(_KINDS)}')
    is_trusted = build.is_trusted and kind != "pull_request"
    return replace(build, kind=kind, is_trusted=is_trusted, may_be_scheduled=False)


def tiers_for(project: Project, build: Build) -> tuple[list[str], list[TierSpec]]:
    """Return the tiers to run and, if there are none, the tiers that only lack their label."""
    if build.tiers:
        return list(dict.fromkeys(build.tiers)), []
    if build.kind is None:
        raise UserError(
            "this is not a CI build, so name the tier: --tier " + next(iter(project.tiers))
        )

    def tiers_on(event: str) -> list[TierSpec]:
        return [tier for tier in project.tiers.values() if tier.on == event]

    events = _EVENTS[build.kind]
    chosen = candidates = next(filter(None, map(tiers_on, events)), [])
    if build.kind == "pull_request":
        chosen = [
            tier
            for tier in project.tiers.values()
            if (tier.label.lower() in build.labels if tier.label else tier.on == "pull_request")
        ]
    elif build.may_be_scheduled:
        scheduled = tiers_on("schedule")
        # The build runs the tiers of both a merge and a schedule. With no merge tier, `chosen` has
        # the pull request's tier, which is left out if a scheduled tier runs the same tests. An
        # imported suite has its old step's key in both tiers, and Buildkite refuses a repeated key.
        chosen = [
            tier
            for tier in chosen
            if tier.on == "merge" or not any(_covers(project, wider, tier) for wider in scheduled)
        ]
        chosen += scheduled
    if not chosen and not candidates:
        raise UserError(f'no tier runs for this build; give one on="{events[0]}", or pass --tier')
    if not chosen:
        return [], candidates
    included = {name for tier in chosen for name in with_included(tier.name, project.tiers)[1:]}
    return [tier.name for tier in chosen if tier.name not in included], []


def _covers(project: Project, wider: TierSpec, tier: TierSpec) -> bool:
    """Return whether `wider` runs every test of `tier` in the same way, so one of them will do."""

    def jobs(of: TierSpec) -> set[tuple[str, str]]:
        return {(job.suite.name, job.hardware.name) for job in every_job_of(project, of)}

    selects_all = not wider.marks and not wider.includes
    is_alike = all(getattr(tier, name) == getattr(wider, name) for name in _HOW_TESTS_RUN)
    return selects_all and is_alike and jobs(wider) >= jobs(tier)
