"""The log that a worker and all its descendants append to. usage/traces.py reads it.

A test may mock or fake `os`, so all system calls here are bound at import, from `posix`.
"""

from __future__ import annotations

from posix import O_APPEND, O_CLOEXEC, O_CREAT, O_WRONLY, close, getpid, getppid, mkdir, write
from posix import open as open_file

VARIABLE = "NOX_TIERS_USAGE"  # This variable contains the log's path.
# This is the text of nox_tiers.pth, for wheels that are made from an installed copy.
STARTER = (
    f'import os; "{VARIABLE}" in os.environ and '
    '__import__("nox_tiers.usage.tracing.recorder").usage.tracing.recorder.start()\n'
)
# This file, beside the log, lists the names that the project may be installed under.
PACKAGES = "packages"
PIDS = ".pids"  # The file with this suffix has a line for each descendant.
SPOILT = ".spoilt"  # A folder with this suffix says that some entry was lost.

# An entry is a pid, one of these kinds, and further fields. Tabs separate them, and a NUL ends the
# entry. A process's first entry has its parent's pid, and the digests of its command line.
LEADS, STARTED, FORKED = "leads", "started", "forked"  # The process that leads is the worker.
DEFINED, USED = "d", "u"  # The first gives a thing a number, by which the second refers to it.
CUT = "cut"  # One stretch of the worker's work, such as a test, ends here.

# These are the kinds of thing that can be used. Each comes with a line number and a text, which is
# mostly a path.
CODE = "code"
INNER = "inner"  # A lambda or a comprehension ran.
READ = "read"  # A function was read, by something that compiles it.
BUSY = "busy"  # A function is called so often that its further callers are not logged.
SIGNED = "signed"  # A function's signature was inspected.
NAMED = "named"  # A module was imported. The text is its path, a line break and its name.
LIBRARY = "library"  # Code of this installed file ran. None of its functions is logged.
OPENED = "opened"  # A file was opened, or a folder was given to a program that may read all of it.
KEPT = "kept"  # A library opened a data file, and may keep what it read for later tests.
LISTED = "listed"
PROGRAM = "program"  # A program other than Python was started.
# A Python was started, and should now write here. The text is its digest, or ANY_PYTHON.
PYTHON = "python"
ANY_PYTHON = "any"  # A shell or a script may start any Python.
COPY = "copy"  # This process was copied, by a fork or by multiprocessing.
BLIND = "blind"  # Something may have gone unseen. The text says why.

Thing = tuple[str, int, str]


class LogWriter:
    """Writes one process's entries. A descendant writes each at once, since it may be killed."""

    def __init__(self, path: str, how: str, *digests: str) -> None:
        self.path, self._pid = path, getpid()
        self._numbers: dict[Thing, int] = {}
        self._entries: list[str] = []
        # A worker may buffer, since a test that ends its worker gets no record anyway.
        self._is_buffered = how == LEADS
        _append(path + PIDS, "" if how == LEADS else f"{self._pid}\n")
        self.add(how, getppid(), *digests)

    def use(self, thing: Thing, caller: Thing | None) -> None:
        self.add(USED, self._number(thing), self._number(caller) if caller else "")

    def _number(self, thing: Thing) -> int:
        if (number := self._numbers.get(thing)) is None:
            number = hash(thing)  # With a counter, two threads could take the same number.
            self.add(DEFINED, number, *thing)
            self._numbers[thing] = number
        return number

    def add(self, *fields: object) -> None:
        entry = "\t".join(map(str, (self._pid, *fields))) + "\0"
        if self._is_buffered:
            self._entries.append(entry)
        else:
            _append(self.path, entry)

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        _append(self.path, "".join(entries))


def _append(path: str, text: str) -> None:
    """Append to a file, and close it again.

    No file is kept open, since a daemon closes all descriptors and then reuses their numbers.
    """
    data = text.encode(errors="surrogatepass")
    try:
        file = open_file(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0o666)
        try:
            if write(file, data) < len(data):
                raise OSError
        finally:
            close(file)
    except OSError:
        _spoil(path)


def _spoil(path: str) -> None:
    """Mark the log as having a gap. The mark is a folder, since that needs no free descriptor."""
    try:
        mkdir(path + SPOILT)
    except OSError:
        pass
