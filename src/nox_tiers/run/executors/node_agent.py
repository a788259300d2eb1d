"""Runs on each further node of a Slurm job, and starts the members of gangs there.

A node that is cut off keeps running after Slurm has given it up. So the agent ends everything that
it started as soon as it no longer hears from nox.
"""

from __future__ import annotations

import asyncio
import os

from nox_tiers.errors import MachineFault
from nox_tiers.host.accelerators.vendors import MASK_VARIABLES
from nox_tiers.host.inventory import find_machine
from nox_tiers.host.processes.orders import GRACE_SECONDS, Exited
from nox_tiers.host.slurm_step import mask_of_first
from nox_tiers.run.commands import PartEnded, Send, Stop
from nox_tiers.run.events import Gone
from nox_tiers.run.executors.children import Children
from nox_tiers.run.executors.node_link import Hello, LaunchThere, NodeLink


class _Agent:
    _children: Children  # The first message sets this.

    def __init__(self) -> None:
        self._machine = find_machine(os.environ)
        self._is_lost = asyncio.Event()
        # No member may inherit the link as its own output.
        incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._link = NodeLink(incoming, outgoing, self._obey, self._is_lost.set)

    async def serve(self) -> None:
        # After an unexpected error, leave, so that nox does not wait for an answer.
        asyncio.get_running_loop().set_exception_handler(self._broke)
        await self._is_lost.wait()
        self._link.close()
        await self._children.close(2 * GRACE_SECONDS)

    def _broke(self, loop: asyncio.AbstractEventLoop, details: dict[str, object]) -> None:
        loop.default_exception_handler(details)
        self._is_lost.set()

    def _obey(self, order: object) -> None:
        match order:
            case Hello(root, logs, secrets):
                self._children = Children(root, logs, secrets, report=lambda _: None)
            case LaunchThere():
                self._launch(order)
            case Send(process, message):
                self._children.send(process, message)
            case Stop(process, how):
                self._children.stop(process, how)
            case PartEnded(part):
                self._children.part_ended(part)

    def _launch(self, order: LaunchThere) -> None:
        """Start a member with the first `order.gpus` of the GPUs that the job has on this node."""
        launch, python, gpus = order
        try:
            mask = mask_of_first(gpus, self._machine)
        except MachineFault as fault:
            self._link.send(Gone(launch.process, Exited(1), str(fault)))
            return
        env = {name: text for name, text in launch.spawn.env.items() if name not in MASK_VARIABLES}
        spawn = launch.spawn._replace(env=env | mask, terminal=False)
        self._children.launch(
            launch._replace(spawn=spawn, echo=False, script=""), python, self._link.send
        )


async def _main() -> None:
    await _Agent().serve()


if __name__ == "__main__":
    asyncio.run(_main())
    os._exit(0)  # The link's threads may still be waiting for input.
