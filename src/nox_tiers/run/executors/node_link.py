"""The link between nox and its agent on another node, through the input and output of `srun`."""

from __future__ import annotations

import asyncio
import base64
import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from nox_tiers.host.environments.interpreter import Python
from nox_tiers.run.commands import Launch
from nox_tiers.secrets.hiding import Secrets

SILENCE_SECONDS = 10  # Either side gives the other up after hearing nothing for this long.
_MARK = b"nox-tiers:"  # A site's scripts may print lines too, so ours start with this.


class Hello(NamedTuple):
    """The first message to an agent."""

    root: Path
    logs: Path
    secrets: Secrets


class LaunchThere(NamedTuple):
    """Tells an agent to start a member. An agent also obeys `Send`, `Stop` and `PartEnded`."""

    launch: Launch
    python: Python
    gpus: int


class Heartbeat(NamedTuple):
    """Both sides send this every second."""


class NodeLink:
    """Sends each message as one line, since `srun` passes on only whole lines.

    `deliver` is called in the event loop with each message, and `on_loss` once, when the other side
    has closed the link or fallen silent.
    """

    def __init__(
        self,
        incoming: IO[bytes],
        outgoing: IO[bytes],
        deliver: Callable[[object], None],
        on_loss: Callable[[], None],
        first_patience: int = SILENCE_SECONDS,
    ) -> None:
        self._loop, self._deliver, self._on_loss = asyncio.get_running_loop(), deliver, on_loss
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._seconds_left, self.is_open = first_patience, True
        threading.Thread(target=self._read, args=[incoming], daemon=True).start()
        threading.Thread(target=self._write, args=[outgoing], daemon=True).start()
        self._loop.call_later(1, self._beat)

    def send(self, message: object) -> None:
        self._lines.put(_MARK + base64.b64encode(pickle.dumps(message)) + b"\n")

    def close(self) -> None:
        self.is_open = False
        self._lines.put(b"")

    def _beat(self) -> None:
        """Send a heartbeat, and give the other side up if it has been silent for too long.

        Silence is counted in calls of this method, and not by the clock. So if this process is
        itself suspended, the other side is not blamed.
        """
        self._seconds_left -= 1
        if self._seconds_left <= 0:
            self._lose()
        elif self.is_open:
            self.send(Heartbeat())
            self._loop.call_later(1, self._beat)

    def _received(self, line: bytes) -> None:
        self._seconds_left = SILENCE_SECONDS
        message = pickle.loads(base64.b64decode(line))
        if self.is_open and not isinstance(message, Heartbeat):
            self._deliver(message)

    def _lose(self) -> None:
        if self.is_open:
            self.close()
            self._on_loss()

    def _read(self, incoming: IO[bytes]) -> None:
        with suppress(RuntimeError), incoming:  # The event loop may have closed.
            for line in incoming:
                if line.startswith(_MARK) and line.endswith(b"\n"):
                    self._loop.call_soon_threadsafe(self._received, line.removeprefix(_MARK))
            self._loop.call_soon_threadsafe(self._lose)

    def _write(self, outgoing: IO[bytes]) -> None:
        with suppress(OSError), outgoing:  # The reader notices if the other side is gone.
            while line := self._lines.get():
                outgoing.write(line)
                outgoing.flush()
