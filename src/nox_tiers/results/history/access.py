"""Opening a project's history store, and deciding which runs may write to it."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from nox_tiers.ci.services import find_service
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.fingerprint import has_edits
from nox_tiers.project.git import default_branch, git, top_of
from nox_tiers.project.specs import Project
from nox_tiers.results.history.format import Snapshot
from nox_tiers.results.history.store import HistoryStore
from nox_tiers.results.history.summaries import is_whole
from nox_tiers.results.result import Result
from nox_tiers.terminal_text import is_in_ci, warn
from nox_tiers.usage.record import Usage


def store_of(project: Project) -> HistoryStore | None:
    """Return the project's shared store, or None if it has none."""
    if store := HistoryStore.of(project, os.environ, warn):
        # nox shows every library's debug lines, and those of a cloud's client contain credentials.
        nox_logger = logging.getLogger("nox")
        nox_logger.setLevel(nox_logger.getEffectiveLevel())
        logging.getLogger().setLevel(logging.WARNING)
    return store


def read_snapshot(project: Project, name: str | None = None, *, needed: bool = False) -> Snapshot:
    """Return the snapshot with this name, or the latest one if the name is None.

    An empty name means that the build was planned without one. A snapshot that cannot be read is
    a fault of the machine if it is `needed`, and otherwise counts as empty.
    """
    if name == "":
        return Snapshot()
    store = store_of(project)
    if name is None:
        return store.latest_snapshot() if store else Snapshot()
    snapshot = store.snapshot_named(name) if store else None
    if needed and not snapshot:
        remedy = "try again" if store else "give this job NOX_TIERS_HISTORY"
        raise MachineFault(
            f"this build's shards are split by the history's snapshot {name}, which cannot be "
            f"read here; {remedy}, or start a new build"
        )
    return snapshot or Snapshot()


def write_run(project: Project, result: Result, usage: Usage | None) -> None:
    """Write a run's result to the shared store, if it ran on the default branch.

    The steps of a build do not call this. The build's verdict writes for them all.
    """
    if (store := store_of(project)) and _is_trusted(project.root):
        store.write_usage([usage] if usage else [])
        edited = has_edits(project.root)
        store.write_result(result, whole=is_whole(result), in_ci=is_in_ci(), edited=edited)


def _is_trusted(root: Path) -> bool:
    """Return whether this is the default branch, or a folder outside any git checkout."""
    if service := find_service(os.environ, in_a_step=False):
        try:
            return service.build_of(os.environ).is_trusted
        except UserError:
            return False
    if not top_of(root):
        return True
    # If git is not installed, the branch is unknown, and so is not trusted.
    return (git(root, "branch", "--show-current") or "").strip() == default_branch(root)
