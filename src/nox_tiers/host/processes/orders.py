"""The orders that nox sends to templates and keepers, and their answers."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Literal, NamedTuple

from nox_tiers.secrets.hiding import Secrets

GRACE_SECONDS = 2.0  # between asking a process to end and killing it


class Spawn(NamedTuple):
    """Asks a template to start a child under a keeper.

    The message comes with these open files, in order: the keeper's link, the child's link, the
    child's output, the run's shared secrets, the lease if there is one, and any others for `entry`.
    """

    env: dict[str, str]  # only the variables that differ from the template's
    cwd: str
    entry: str | None = None  # "module:function", called with the link and the other files
    argv: tuple[str, ...] = ()  # the program to run if there is no `entry`
    unset: tuple[str, ...] = ()  # variables of the template that the child must not get
    lease: bool = False  # whether a lease is among the files
    terminal: bool = False  # whether the child uses nox's own input and output
    linger: bool = False  # whether its descendants may run on after it succeeds
    log: str = ""  # the file that the keeper copies the child's output to
    secrets: Secrets | None = None  # the secrets known so far, which are hidden in the log


class Cold(NamedTuple):
    """Says that a template cannot preload a module, so each worker must import it."""

    module: str
    reason: str


class KeeperStarted(NamedTuple):
    """A keeper's first message, with its own pid and its child's."""

    pid: int
    child: int


class ShareLease(NamedTuple):
    """Passes a keeper the locked file of one more lease.

    The keeper does nothing with it. Having the file open keeps the lease valid until it exits.
    """


class RenameLog(NamedTuple):
    """Tells a keeper to give its child's log another path."""

    log: str


class End(NamedTuple):
    """Tells a keeper to end its child, and how."""

    how: Literal["interrupt", "dump_stacks", "kill"]


class Leftover(NamedTuple):
    """A descendant that outlived the child."""

    pid: int
    command: str


class Exited(NamedTuple):
    """How a keeper's child ended."""

    status: int | None  # negative for a signal; None if its keeper was lost
    leftovers: tuple[Leftover, ...] = ()  # descendants that had to be ended
    stuck: bool = False  # whether some process has survived even SIGKILL
    where: str = ""  # in a gang, the member that ended in this way, such as "rank 1"
    lost_host: str = ""  # the other host that it was on, if that has stopped answering
    # Whether the gang was ended because that member failed or skipped, and the others hung on it.
    left_others_waiting: bool = False


def describe_exit(exited: Exited) -> str:
    """Say how a process ended, in words that can follow "the worker"."""
    if exited.lost_host:
        return f"lost the node {exited.lost_host}"
    if exited.left_others_waiting:
        return f"failed or skipped on {exited.where} alone, and was ended"
    if exited.where:
        return f"{describe_exit(exited._replace(where=''))} on {exited.where}"
    if exited.stuck:
        return "could not be killed"
    if exited.status is None:
        return "lost the process that watched over it"
    if exited.status >= 0:
        return f"exited with status {exited.status}"
    if exited.status == -signal.SIGKILL:
        return "was killed by SIGKILL, as when the host runs out of memory"
    number = -exited.status
    name = next((known.name for known in signal.Signals if known == number), number)
    return f"was killed by {name} ({signal.strsignal(number)})"


def shell(script: str, env: dict[str, str], cwd: Path) -> Spawn:
    """Return an order to run a bash script that stops at its first failing command."""
    return Spawn(env, str(cwd), argv=("bash", "-e", "-o", "pipefail", "-c", script))
