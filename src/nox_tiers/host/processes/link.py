"""Sending messages and open files over a private socket pair between two of our processes."""

from __future__ import annotations

import builtins
import copyreg
import os
import socket
import struct
from array import array
from collections import deque
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PosixPath
from pickle import Pickler, loads  # imported by name, so that a test's mocks cannot reach them
from socket import SocketType, send_fds
from typing import NamedTuple

# pickle imports a message's module through its caller's `__import__`, which tests often mock.
globals()["__builtins__"] = dict(vars(builtins))

# Waking up for each message of a very short test costs as much as the test. So when messages come
# less than STREAM_SECONDS apart, the reader lets them pile up for BULK_SECONDS.
STREAM_SECONDS, BULK_SECONDS = 0.002, 0.02

_HEADER = struct.Struct("!IB")
_PROTOCOL = 4  # fixed, because the two ends may run different Pythons
_MOST_FILES = 64


class Packet(NamedTuple):
    """A message, with the open files that came with it."""

    message: object
    files: list[int]


def encode(message: object, files: Sequence[int]) -> bytes:
    """Return the bytes to send: the message's length, the number of its files, and its pickle."""
    pickler = Pickler(pickled := BytesIO(), _PROTOCOL)
    # Python 3.13 would name a private module of pathlib, which other versions do not have.
    pickler.dispatch_table = {**copyreg.dispatch_table, PosixPath: lambda at: (_path, (str(at),))}
    pickler.dump(message)
    body = pickled.getvalue()
    return _HEADER.pack(len(body), len(files)) + body


def _path(text: str) -> Path:
    return Path(text)


class Link:
    """One end of a socket pair. Its methods block unless they are told not to."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        self.closed = False  # whether either end has closed the link
        self._bytes = bytearray()
        self._files: deque[int] = deque()
        self._packets: deque[Packet] = deque()

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        data = encode(message, files)
        sent = send_fds(self.socket, [data], files) if files else 0
        if sent < len(data):
            SocketType.sendall(self.socket, data[sent:])  # a test may have mocked the subclass

    def receive(self, *, wait: bool = True) -> Packet | None:
        """Return the next packet, or None if the other end has closed.

        Without `wait`, also return None if nothing has arrived yet.
        """
        while not self._packets and not self.closed:
            try:
                data, files = self._read(0 if wait else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            except ConnectionError:
                data, files = b"", []
            self.closed = not data
            self._unpack(data, files)
        return self._packets.popleft() if self._packets else None

    def _read(self, flags: int) -> tuple[bytes, list[int]]:
        """Do what `socket.recv_fds` does, which ignores its flags and is open to a test's mocks."""
        files = array("i")
        room = socket.CMSG_LEN(_MOST_FILES * files.itemsize)
        data, attached, _, _ = SocketType.recvmsg(self.socket, 1 << 16, room, flags)
        for _, _, descriptors in attached:
            files.frombytes(descriptors)
        return data, list(files)

    def _unpack(self, data: bytes, files: Sequence[int]) -> None:
        """Add what was received to the buffer, and queue each packet that is now complete."""
        for file in files:
            os.set_inheritable(file, False)
        self._bytes += data
        self._files += files
        while len(self._bytes) >= _HEADER.size:
            size, count = _HEADER.unpack_from(self._bytes)
            if len(self._bytes) < (end := _HEADER.size + size):
                return
            message = loads(self._bytes[_HEADER.size : end])
            del self._bytes[:end]
            self._packets.append(Packet(message, [self._files.popleft() for _ in range(count)]))

    def close(self) -> None:
        self.socket.close()
        for packet in self._packets:
            self._files += packet.files
        for file in self._files:
            os.close(file)
        self._files.clear()
        self._packets.clear()
        self.closed = True


def link_pair() -> tuple[int, int]:
    """Return the descriptors of the two ends of a new link."""
    one, other = socket.socketpair()
    return one.detach(), other.detach()
