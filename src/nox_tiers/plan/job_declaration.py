"""Describes what sessions/ declares for a job, so that two declarations can be compared.

`whole_declaration_of` shows whether an edit changes anything about a job. `declaration_of` shows
whether a test still does what it did in an earlier run, so it leaves out the fields listed here.
"""

from __future__ import annotations

from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.resolving import split_filters
from nox_tiers.project.specs import Project
from nox_tiers.results.conditions import digest_of, significant_arguments
from nox_tiers.secrets.hiding import Secrets

# Tiers, groups and suites may each set these fields. They are left out of each one's own
# description, since `declaration_of` takes those that matter from the merged job and part.
_MERGED = {"env", "args", "step", "environment", "name", "marks"}
# These fields choose which tests run, when and for how long, but not what a test does. Any field
# that is not named here counts, so a new one is safe by default.
_IGNORED_OF_TIER = {
    *("includes", "on", "label", "budget", "over_budget", "test_timeout", "reruns", "only_rerun"),
    *("sources", "ignore", "unclaimed", "select", "record_usage"),
}
_IGNORED_OF_GROUP = {"capacity", "startup", "cost", "start_gap", "cluster"}
_IGNORED_OF_SUITE = {
    *("parts", "includes", "hardware", "tiers", "sources", "budget", "timeout"),
    *("shards", "shard_by", "group", "owners"),
}
_IGNORED_OF_STEP = {"label", "priority", "retry", "soft_fail", "timeout_in_minutes"}


def whole_declaration_of(project: Project, job: Job) -> str:
    """Return a text that changes with any declared field of the job, or of any model.

    It may contain secrets, so it is only for comparing within one process.
    """
    return repr((job, _models_of(project)))


def declaration_of(project: Project, job: Job, part: Part) -> str:
    """Return a digest of the declared fields that can change what a test of this part does.

    The digest is the same on every machine, and does not depend on the value of any secret.
    """
    secrets = Secrets([part.env])
    secrets.learn_arguments(part.args)
    hide = secrets.hide_whole_values
    args = significant_arguments(split_filters([*job.tier.args, *part.own_args])[0])
    return digest_of(
        [
            _fields(job.tier, _IGNORED_OF_TIER),
            _fields(job.hardware, _IGNORED_OF_GROUP),
            _fields(job.suite, _IGNORED_OF_SUITE),
            _fields(job.environment, {"preload"}),
            ascii({key: value for key, value in job.step.items() if key not in _IGNORED_OF_STEP}),
            {name: _without_root(project, hide(value)) for name, value in part.env.items()},
            [_without_root(project, hide(word)) for word in args],
            (part.cwd, part.cwd_on_path, part.ranks, part.nodes),
            part.command and _fields(part.command, {"tiers", "timeout"}),
            _models_of(project),
        ]
    )


def _fields(spec: object, ignored: set[str]) -> dict[str, object]:
    return {name: value for name, value in vars(spec).items() if name not in ignored | _MERGED}


def _models_of(project: Project) -> list[dict[str, object]]:
    """Return each model's fields. A recipe is code, so only whether there is one counts here."""
    return [
        vars(model)
        | {
            "abilities": sorted(model.abilities),
            "path": _without_root(project, str(model.path)),
            "build": model.build is not None,
            "build_timeout": None,
        }
        for model in project.models.values()
    ]


def _without_root(project: Project, text: str) -> str:
    """Replace the project's folder with ".", since each machine has it in another place."""
    return text.replace(str(project.root), ".")
