"""Runs `devices` on one machine of each hardware group of a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from nox_tiers.ci.cluster.connection import Connection
from nox_tiers.ci.cluster.jobs import groups_on, sbatch_options
from nox_tiers.ci.cluster.snapshot import TreeSnapshot
from nox_tiers.ci.cluster.submissions import Submissions
from nox_tiers.errors import UserError
from nox_tiers.project.git import place_in_checkout
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import ClusterSpec, Project
from nox_tiers.terminal_text import indented, show, warn


def ask_each_group(project: Project, cluster: ClusterSpec, arguments: Sequence[str]) -> int:
    """Call nox with these arguments on each group, and print its output. Return the exit status."""
    groups, snapshot = groups_on(project, cluster), TreeSnapshot.of(project.root)
    if cluster.slurm is None:  # All its groups are then the same host.
        groups = groups[:1]
    has_failed = False
    with closing(Connection(cluster)) as connection:
        sent = snapshot.send(connection)
        submissions = Submissions(connection, sent, place_in_checkout(project.root))
        for group in groups:
            submissions.submit(slug(group.name), arguments, sbatch_options(cluster, group))
        while submissions.under_way:
            for job in submissions.poll(warn):
                has_failed |= job.status != 0
                output = job.output.strip() or f"It left no output, and ended as {job.state}."
                show(f"{job.name}, on {cluster.name}:\n{indented(output, '  ')}\n")
            if problem := submissions.why_hopeless():
                raise UserError(problem)
    return int(has_failed)
