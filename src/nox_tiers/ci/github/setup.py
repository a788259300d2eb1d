"""Implements `nox-tiers init --github`: writes the workflow, and says what is left to do."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from nox_tiers.ci.github.matrix import HOSTED_RUNNER, STAGES
from nox_tiers.cli.init.requirements import find_requirements
from nox_tiers.errors import UserError
from nox_tiers.project.git import default_branch, place_in_checkout, top_of
from nox_tiers.project.specs import Project
from nox_tiers.wording import listing

WORKFLOW = ".github/workflows/nox-tiers.yml"


def workflow_file(root: Path) -> Path:
    """Return where the workflow goes. Raise an error if a file is there already."""
    if (file := (top_of(root) or root) / WORKFLOW).exists():
        raise UserError(f"{WORKFLOW} exists, so nothing was written; move it away to start again")
    return file


def write_workflow(project: Project, prefix: str) -> str:
    """Write the workflow, and return a text that tells the user what is left to do."""
    file = workflow_file(project.root)
    if not re.fullmatch(r"[\w.-]*", prefix):
        raise UserError(f'the prefix "{prefix}" cannot go into a workflow; use letters and _.-')
    requirement, is_known = _requirement(_extra_for(project))
    # If ours came from a local path, an index may have a stranger's package of this name.
    text = _workflow_for(
        project, prefix, [requirement] if is_known else ["--no-index", requirement]
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as opened:
        opened.write(text)
    left = [*_missing_settings(project), 'Make its "verdict" a required check.']
    if not is_known:
        left.insert(0, "Your nox-tiers came from a local path; edit the &install step to fetch it.")
    return "\n".join([f"Wrote {WORKFLOW}.", *(f"  {line}" for line in left)])


def _workflow_for(project: Project, prefix: str, own_install: Sequence[str]) -> str:
    """Return the workflow's text. `own_install` are the arguments with which pip installs us."""
    import jinja2

    # GitHub's own expressions use {{ }}, so the template has << >> in their place.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"quoted": _quoted, "pip": _pip}
    root, events = project.root, {tier.on for tier in project.tiers.values()}
    has_default = "default" in project.environments
    images = [group.image for group in project.hardware.values() if group.image]
    return environment.get_template("workflow.yml.jinja").render(
        # Only a build of the default branch writes the history. With no tier for merges, it runs
        # the tier of pull requests.
        on_merges="merge" in events or (project.history and "pull_request" in events),
        on_schedule="schedule" in events,
        branch=default_branch(root),
        folder=place_in_checkout(root) or ".",
        prefix=prefix,
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        own_install=own_install,
        project_install=() if has_default else find_requirements(root).pip_arguments,
        cloud=_extra_for(project),
        uses_ghcr=any(image.startswith("ghcr.io/") for image in images),
        stages=range(1, STAGES + 1),
    )


def _pip(arguments: Sequence[str]) -> str:
    return _quoted(f"python3 -m pip install -q {shlex.join(arguments)}")


def _quoted(text: str) -> str:
    """Quote text so that neither YAML nor GitHub's expressions change it."""
    return json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)


def _extra_for(project: Project) -> str:
    """Return the extra of nox-tiers that the project's history store needs, if any."""
    scheme = project.history.url.partition("://")[0].lower() if project.history else ""
    return {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}.get(scheme, "")


def _requirement(extra: str) -> tuple[str, bool]:
    """Return pip's requirement for this nox-tiers, and whether a runner is likely to find it."""
    name = f"nox-tiers[{extra}]" if extra else "nox-tiers"
    ours = metadata.distribution("nox-tiers")
    origin = json.loads(ours.read_text("direct_url.json") or "{}")
    if (vcs := origin.get("vcs_info")) and not origin["url"].startswith("file:"):
        url = re.sub(r"(?<=://)(?!git@)[^/@]*@", "", origin["url"])
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}", True
    return f"{name}=={ours.version}", not origin


def _missing_settings(project: Project) -> Iterator[str]:
    groups = project.hardware.values()
    if not groups:
        yield (
            f"Tests run on {HOSTED_RUNNER}, which has no GPU, until you declare a group such as "
            'Hardware("gpu", accelerator="nvidia", runs_on=["self-hosted", "gpu"]).'
        )
    elif nowhere := [group.name for group in groups if not group.has_runners]:
        yield f"Nothing runs on {listing(nowhere)} until it has runs_on=[...], its runners' labels."
    if extra := _extra_for(project):
        names = "NOX_TIERS_READER and NOX_TIERS_WRITER"
        if extra == "gcs":
            names = f"NOX_TIERS_PROVIDER, {names}"
        yield f"To reach the history store, set the repository's variables {names}; see github.md."
    if not any(tier.on == "pull_request" or tier.label for tier in project.tiers.values()):
        yield 'Give a tier on="pull_request".'
