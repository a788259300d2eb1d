"""Telling every process of a run about the secrets that one of them sets.

The processes share one temporary file with no name. Before a process sets a secret variable, it
appends a line to that file. So a process that reads some output and then catches up with the file
knows every secret that the output can contain, even if its writer has crashed since.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import wraps
from json import dumps, loads  # Importing the names keeps a test's mocks away from them.
from os import fsdecode, fstat, pread, write
from os.path import samestat
from typing import Any

from nox_tiers.secrets.hiding import Secrets
from nox_tiers.secrets.names import in_variable

_SET_FOR_EACH_TEST = ("PYTEST_CURRENT_TEST", b"PYTEST_CURRENT_TEST")

# In a worker or a controller, this list has one item: the process's Secrets, for the plugin to use.
# In any other process, such as a plain pytest, it is empty.
in_this_child: list[Secrets] = []


def new_file() -> int:
    """Create the shared file, and return its descriptor."""
    with tempfile.TemporaryFile() as nameless:
        fcntl.fcntl(nameless, fcntl.F_SETFL, os.O_APPEND)
        return os.dup(nameless.fileno())


class SharedSecrets:
    """Keeps one process's secrets in step with the shared file."""

    def __init__(self, file: int, secrets: Secrets) -> None:
        self.file, self.secrets = file, secrets
        self._identity = fstat(file)
        self._bytes_read = 0
        self._tests_have_begun = False

    def catch_up(self) -> None:
        """Add the secrets that other processes have written to the file since the last call."""
        if (size := fstat(self.file).st_size) <= self._bytes_read:
            return
        unread = pread(self.file, size - self._bytes_read, self._bytes_read)
        *lines, _unfinished = unread.split(b"\n")
        for line in lines:
            self._bytes_read += len(line) + 1
            with suppress(ValueError):  # A full disk may have cut the line short.
                secrets, in_ids = loads(line)
                self.secrets.learn(secrets, in_ids=in_ids)

    def share(self, variables: Mapping[str, str]) -> None:
        """Add the secrets among these variables, and write any new ones to the file."""
        secrets = [pair for name, value in variables.items() for pair in in_variable(name, value)]
        in_ids = not self._tests_have_begun
        if self.secrets.learn(secrets, in_ids=in_ids):
            with suppress(OSError):
                # A test may have closed the file, and its number may now be another file's.
                if samestat(fstat(self.file), self._identity):
                    write(self.file, dumps([secrets, in_ids]).encode() + b"\n")

    def share_whatever_is_set(self) -> None:
        """Share every secret that this process or a fork of it sets from now on.

        Every change to `os.environ` goes through `os.putenv`. An audit hook would see those calls
        too, but it would also run, in the middle of tests, for each `id()` and `open()`.
        """
        putenv = os.putenv

        @wraps(putenv)
        def share_and_set(name: Any, value: Any, /) -> None:
            if name in _SET_FOR_EACH_TEST:
                self._tests_have_begun = True
            else:
                self.share({fsdecode(name): fsdecode(value)})
            putenv(name, value)

        self.share(os.environ)  # A preloaded module may already have set some.
        os.putenv = share_and_set
        in_this_child.append(self.secrets)
