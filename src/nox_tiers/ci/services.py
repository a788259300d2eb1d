"""Defines what nox-tiers needs from a CI service, and lists the services."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from nox_tiers.ci.build import Build
from nox_tiers.ci.buildkite import service as buildkite
from nox_tiers.ci.github import service as github
from nox_tiers.ci.handover import Gathered, PipelineOptions
from nox_tiers.ci.plan import BuildPlan
from nox_tiers.project.specs import HardwareSpec, Project, TierSpec
from nox_tiers.results.terminal.log import Log

if TYPE_CHECKING:
    from markupsafe import Markup


class Service(Protocol):
    """A CI service. Each is a module that defines these names, and is listed in SERVICES."""

    MACHINES_FIELD: str  # This field of Hardware names the service's machines.
    HOW_HELD: str  # The verdict says this of a held step, with its suite in place of {suite}.

    # `pipeline` calls these.

    def build_of(self, environ: Mapping[str, str]) -> Build:
        """Return what the service's variables say about the current build."""

    def own_view_of(self, project: Project) -> Project:
        """Return the project without the declarations that are meant for another service."""

    def has_machines(self, group: HardwareSpec) -> bool: ...

    def submit(self, project: Project, plan: BuildPlan, options: PipelineOptions) -> None:
        """Translate the plan into the service's format, and print or upload it."""

    def await_label(self, project: Project, tier: TierSpec, options: PipelineOptions) -> None:
        """Keep a pull request from turning green while it lacks the label of its tier."""

    # A job that runs tests calls these.

    def is_running(self, environ: Mapping[str, str]) -> bool:
        """Return whether this process is in a job of the service."""

    def new_log(self) -> Log: ...

    # The verdict calls these.

    def gather(self, tiers: Sequence[str], folders: Sequence[Path], place: str) -> Gathered:
        """Fetch the plan and the jobs' results. `place` is the noxfile's folder in the checkout."""

    def publish(self, html: Markup, style: str, plan: BuildPlan) -> None:
        """Show the verdict on the build's page. `style` is "success", "warning" or "error"."""

    def publish_breakdown(self, html: Markup) -> None:
        """Show on the build's page why there is no plan, or no verdict."""


SERVICES: dict[str, Service] = {"buildkite": buildkite, "github": github}
DEFAULT_SERVICE = "buildkite"


def find_service(environ: Mapping[str, str], *, in_a_step: bool) -> Service | None:
    """Return the service whose job this process is in, or None.

    `in_a_step` says that `pipeline` wrote this command. If no service's variables are set then, the
    service is Buildkite, whose containers hide them.
    """
    running = (service for service in SERVICES.values() if service.is_running(environ))
    return next(running, buildkite if in_a_step else None)
