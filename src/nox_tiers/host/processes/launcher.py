"""Starting templates and their children from the nox process, and talking to them."""

from __future__ import annotations

import asyncio
import fcntl
import os
import socket
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from nox_tiers.host.processes import starting
from nox_tiers.host.processes.link import (
    BULK_SECONDS,
    STREAM_SECONDS,
    Link,
    Packet,
    encode,
    link_pair,
)
from nox_tiers.host.processes.log_copy import LogCopy
from nox_tiers.host.processes.orders import (
    Cold,
    End,
    Exited,
    KeeperStarted,
    RenameLog,
    ShareLease,
    Spawn,
)
from nox_tiers.host.processes.stacks import tidy
from nox_tiers.secrets import sharing

_UNKILLABLE_SECONDS = 15.0  # how long to wait for a process that was told to end
# After that order, how long to wait for a keeper that the template has not forked yet.
_FORK_SECONDS = 1.0
_TAIL_BYTES = 60_000
_PROMPT_READS = 4  # how many reads after sending a message are never put off


class _AsyncLink:
    """A link that never blocks the event loop.

    It calls `deliver` with each packet, and with None when the other end has closed.
    """

    def __init__(self, descriptor: int, deliver: Callable[[Packet | None], None]) -> None:
        self._link = Link(descriptor)
        self._link.socket.setblocking(False)
        self._deliver = deliver
        self._outbox: deque[tuple[memoryview, list[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        self.open = True
        self._read_at = 0.0
        self._reads_since_sending = 0
        self._listen()

    def _listen(self) -> None:
        if self.open:
            self._loop.add_reader(self._link.socket.fileno(), self._readable)

    def _readable(self) -> None:
        before, self._read_at = self._read_at, self._loop.time()
        streaming = self.drain() > 2 or self._read_at - before < STREAM_SECONDS
        self._reads_since_sending += 1
        # Just after we have spoken, the other end is likely to wait for a further answer.
        if streaming and self.open and self._reads_since_sending > _PROMPT_READS:
            self._loop.remove_reader(self._link.socket.fileno())
            self._loop.call_later(BULK_SECONDS, self._listen)

    def drain(self) -> int:
        """Deliver every message that has arrived, and return how many there were."""
        count = 0
        while self.open and (packet := self._link.receive(wait=False)):
            self._deliver(packet)
            count += 1
        if self.open and self._link.closed:
            self.close()
            self._deliver(None)
        return count

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        """Queue a message. The caller gives up `files`, which are closed once they are sent."""
        self._reads_since_sending = 0
        self._outbox.append((memoryview(encode(message, files)), list(files)))
        if not self.open:
            self._drop_outbox()
        elif len(self._outbox) == 1:
            self._flush()

    def _flush(self) -> None:
        sock = self._link.socket
        try:
            while self._outbox:
                data, files = self._outbox[0]
                sent = socket.send_fds(sock, [data], files) if files else sock.send(data)
                self._outbox.popleft()
                for file in files:
                    os.close(file)
                if sent < len(data):
                    self._outbox.appendleft((data[sent:], []))
        except BlockingIOError:
            self._loop.add_writer(sock.fileno(), self._flush)
            return
        except OSError:  # the other end is gone, which its keeper will report
            self._drop_outbox()
        self._loop.remove_writer(sock.fileno())

    def _drop_outbox(self) -> None:
        while self._outbox:
            for file in self._outbox.popleft()[1]:
                os.close(file)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._link.socket.fileno())
            self._loop.remove_writer(self._link.socket.fileno())
            self._link.close()
            self._drop_outbox()


class Child:
    """The nox process's handle on a child and its keeper.

    `listener` is called with each of the child's messages, and finally with `Exited`.
    """

    def __init__(
        self,
        keeper: int,
        link: int,
        output: int,
        template_output: IO[bytes],
        listener: Callable[[object], None],
        *,
        lingers: bool,
    ) -> None:
        self._output, self._template_output, self._listener = output, template_output, listener
        self._loop = asyncio.get_running_loop()
        self._has_exited = self._has_keeper = False
        self._captures: list[int] = []  # the files in which pytest captures a test's output
        self._output_start = 0
        self._link_to_child = _AsyncLink(link, self._from_child)
        self._keeper = _AsyncLink(keeper, self._from_keeper)
        self._reported_exit: Exited | None = None
        self.kept: KeeperStarted | None = None
        self._lingers = lingers  # whether its descendants may outlive it
        self.released = self._loop.create_future()  # done once it and its descendants are gone
        self.send = self._link_to_child.send

    def _from_child(self, packet: Packet | None) -> None:
        if packet and packet.files:
            self._captures += packet.files
        elif packet:
            self._listener(packet.message)

    def _from_keeper(self, packet: Packet | None) -> None:
        self._has_keeper = True
        if packet is None:  # the keeper has exited, so its leases are free
            self._release(self._reported_exit or Exited(None))
        elif isinstance(packet.message, KeeperStarted):
            self.kept = packet.message
        elif isinstance(packet.message, Exited):
            self._reported_exit = packet.message
            if self._lingers:
                self._finish(packet.message)

    def _release(self, exited: Exited) -> None:
        """Note that the child and its descendants are gone, or that we have stopped waiting."""
        if not self.released.done():
            self.released.set_result(None)
            self._finish(exited)

    def _finish(self, exited: Exited) -> None:
        """Tell the listener, once, that the child has exited."""
        if not self._has_exited:
            self._has_exited = True
            self._link_to_child.drain()  # deliver the child's last messages before its exit
            self._link_to_child.close()
            self._listener(exited)
            for file in (self._output, *self._captures):
                os.close(file)

    def hold(self, lease: int) -> None:
        """Give the keeper a copy of this lease's lock, so that the lease outlasts a killed nox."""
        self._keeper.send(ShareLease(), [os.dup(lease)])

    def rename_log(self, log: Path) -> None:
        self._keeper.send(RenameLog(str(log)))

    def end(self, order: End) -> None:
        """Tell the keeper to end the child. `released` is done in the end even if that fails."""
        if self._keeper.open:
            self._keeper.send(order)
            self._loop.call_later(_FORK_SECONDS, self._give_up_if_no_keeper)
            self._loop.call_later(_UNKILLABLE_SECONDS, self._release, Exited(None, stuck=True))

    def _give_up_if_no_keeper(self) -> None:
        """Stop waiting for a child whose template is still importing and has not forked it.

        If the keeper starts later, it finds its link closed and ends the child at once.
        """
        self._keeper.drain()
        if not self._has_keeper:
            self._keeper.close()
            self._release(Exited(None))

    def mark_output(self, log_size: int) -> None:
        """Make `last_output` leave out everything before this position in the output."""
        self._output_start = log_size

    def save_captures(self, log: Path, shared: sharing.SharedSecrets) -> None:
        """Append to the log what pytest was still capturing, which a crash would otherwise lose."""
        for file in self._captures:
            LogCopy(file, str(log), shared).copy_the_rest()

    def last_output(self, exited: Exited) -> str:
        """Return what pytest was capturing, followed by the end of the child's output.

        Call this from `listener` when it gets `Exited`, because the files are closed after that.
        """
        texts = [_tail(file, 0) for file in self._captures]
        texts.append(_tail(self._output, self._output_start))
        if exited.status is None:
            texts.append(_tail(self._template_output.fileno(), 0))
        return "\n".join(tidy(text) for text in texts if text)


def _tail(file: int, start: int) -> str:
    start = max(start, os.fstat(file).st_size - _TAIL_BYTES)
    text = os.pread(file, _TAIL_BYTES, start).decode(errors="replace")
    return text.strip()


class Template:
    """The nox process's handle on a template, which starts when needed and again if it dies."""

    def __init__(self, recipe: starting.Recipe, on_cold: Callable[[str], None]) -> None:
        self._recipe, self._on_cold = recipe, on_cold
        self._running: tuple[starting.StartedTemplate, _AsyncLink] | None = None

    def _start(self) -> tuple[starting.StartedTemplate, _AsyncLink]:
        if self._running is None or not self._running[1].open:
            self.close()
            started = starting.start(self._recipe)
            self._running = started, _AsyncLink(started.link, self._from_template)
        return self._running

    def _from_template(self, packet: Packet | None) -> None:
        if packet and isinstance(packet.message, Cold):
            self._on_cold(packet.message.reason)

    def spawn(
        self,
        spawn: Spawn,
        listener: Callable[[object], None],
        *,
        lease: int | None = None,
        files: Sequence[int] = (),
        secrets_file: int | None = None,
    ) -> Child:
        """Start a child under a keeper, which gets a copy of the lock on `lease`.

        The caller gives up `files`, which are passed on to the child.
        """
        started, template_link = self._start()
        # The output may contain secrets, so its file has no name that an upload could find.
        with tempfile.TemporaryFile("a+b", dir=Path(spawn.log).parent) as nameless:
            fcntl.fcntl(nameless, fcntl.F_SETFL, os.O_APPEND)
            our_output = os.dup(nameless.fileno())
            their_output = os.dup(1 if spawn.terminal else nameless.fileno())
        (keeper, their_keeper), (link, their_link) = link_pair(), link_pair()
        child = Child(keeper, link, our_output, started.output, listener, lingers=spawn.linger)
        leases = [] if lease is None else [os.dup(lease)]
        secrets = sharing.new_file() if secrets_file is None else os.dup(secrets_file)
        given = [their_keeper, their_link, their_output, secrets, *leases, *files]
        template_link.send(spawn._replace(lease=bool(leases)), given)
        return child

    def close(self) -> None:
        if self._running:
            started, template_link = self._running
            template_link.close()
            starting.stop(started)
        self._running = None
