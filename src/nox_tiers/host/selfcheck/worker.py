"""The check's worker. It is forked from a template under a keeper, exactly as a test's worker is.

It gets one task, reports each step of that task, and then waits to be killed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from nox_tiers.host.accelerators.drivers import DRIVERS, DriverError, NoLibrary
from nox_tiers.host.ledger import OwnLease
from nox_tiers.host.processes.launcher import Template
from nox_tiers.host.processes.link import Link
from nox_tiers.host.processes.orders import End, Exited, Spawn, describe_exit
from nox_tiers.units import show_duration

ENTRY = f"{__name__}:main"


class Failed(Exception):
    """A check has failed. The message says why."""


class NotTried(Exception):
    """A check cannot be made on this host now. The message says why."""


class TrialTask(NamedTuple):
    """What a worker does after it has said that it started."""

    vendor: str | None = None  # start this driver, and report its version and visible devices
    size: int = 0  # then take this many bytes, and report that
    expected: Sequence[str] = ()  # but take them only if these are the visible devices


def main(link: Link, files: Sequence[int]) -> None:
    """Carry out the task, in the worker's process."""
    packet = link.receive()
    assert packet
    task = packet.message
    assert isinstance(task, TrialTask)
    link.send("started")
    try:
        if task.vendor:
            driver = DRIVERS[task.vendor]()
            visible = driver.visible()
            link.send((driver.version(), visible))
            if task.size and visible == task.expected:
                driver.take(task.size)
                link.send("taken")
    except DriverError as error:
        link.send(error)
    link.receive()


class TrialWorker:
    """The nox process's handle on one worker, whose keeper shares `leases`."""

    def __init__(
        self, template: Template, spawn: Spawn, leases: Sequence[OwnLease], task: TrialTask
    ) -> None:
        self._reports: asyncio.Queue[object] = asyncio.Queue()
        self.is_stuck = False  # whether it has survived SIGKILL
        first_lease = leases[0].descriptor if leases else None
        self._child = template.spawn(spawn, self._receive, lease=first_lease)
        for lease in leases[1:]:
            self._child.hold(lease.descriptor)
        self._child.send(task)

    def _receive(self, message: object) -> None:
        if isinstance(message, Exited):
            self.is_stuck = message.stuck
            lines = self._child.last_output(message).splitlines()
            fatal = [line for line in lines if line.startswith("Fatal Python error")]
            last_line = f": {(fatal or lines)[-1].strip()}" if lines else ""
            message = Failed(f"the worker {describe_exit(message)}{last_line}")
        self._reports.put_nowait(message)

    async def next_report(self, seconds: float) -> Any:
        """Return the report of the worker's next step, or raise the reason that there is none."""
        try:
            report = await asyncio.wait_for(self._reports.get(), seconds)
        except asyncio.TimeoutError:
            raise Failed(f"the worker did not answer in {show_duration(seconds)}") from None
        if isinstance(report, NoLibrary):
            raise NotTried(str(report))
        if isinstance(report, DriverError | Failed):
            raise Failed(str(report))
        return report

    async def kill(self) -> None:
        """Kill the worker, and wait until it is gone or the launcher has given up on it."""
        self._child.end(End("kill"))
        await asyncio.shield(self._child.released)
