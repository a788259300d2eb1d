"""Starts the members of gangs on another node of the Slurm job, through an agent there."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nox_tiers.host.processes.orders import End, Exited
from nox_tiers.host.slurm_step import srun_on
from nox_tiers.run.commands import Send, Stop
from nox_tiers.run.events import Gone, Said
from nox_tiers.run.executors.gangs import Listener
from nox_tiers.run.executors.node_link import Hello, LaunchThere, NodeLink

_AGENT = "nox_tiers.run.executors.node_agent"
_START_SECONDS = 120  # A site's prolog, and imports from a shared disk, may take this long.
_TAIL_CHARACTERS = 20_000


class RemoteChild(NamedTuple):
    """A member on another node."""

    link: NodeLink
    name: str

    def send(self, message: object) -> None:
        self.link.send(Send(self.name, message))

    def end(self, order: End) -> None:
        self.link.send(Stop(self.name, order))


class Node:
    """Another node, and the `srun` that runs our agent on it.

    Only the agent's own messages count. `srun` may exit with 0, or not at all, if the node dies.
    """

    def __init__(self, host: str, hello: Hello) -> None:
        self._host, self._logs = host, hello.logs
        self._members: dict[str, tuple[Listener, Path]] = {}
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
        self._srun = subprocess.Popen(
            [*srun_on(host), sys.executable, "-m", _AGENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # nox passes Ctrl-C on by itself.
        )
        assert self._srun.stdin
        assert self._srun.stdout
        self.link = NodeLink(
            self._srun.stdout, self._srun.stdin, self._heard, self._lost, _START_SECONDS
        )
        self.link.send(hello)

    def launch(self, order: LaunchThere, listener: Listener) -> RemoteChild:
        self._members[order.launch.process] = listener, self._logs / order.launch.log
        self.link.send(order)
        if not self.link.is_open:
            self._lost()
        return RemoteChild(self.link, order.launch.process)

    def _heard(self, event: object) -> None:
        if isinstance(event, Said):
            self._members[event.process][0](event)
        elif isinstance(event, Gone):
            self._members.pop(event.process)[0](event)

    def _lost(self) -> None:
        """Report each member on the lost node as gone, with the end of its log as its output."""
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace")
        while self._members:
            name, (listener, log) = self._members.popitem()
            text = ""
            with suppress(OSError), log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - _TAIL_CHARACTERS))
                text = file.read().decode(errors="replace")
            listener(Gone(name, Exited(None, lost_host=self._host), f"{text}\n{errors}".strip()))

    def close(self) -> None:
        """Let the agent end by itself, which it does when its input closes."""
        was_open = self.link.is_open
        self.link.close()
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(2 if was_open else 0)
        self._srun.kill()
        self._srun.wait()
        self._errors.close()
