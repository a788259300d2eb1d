"""Finding and ending this process's own descendants, however they detached themselves."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from nox_tiers.host.processes.orders import GRACE_SECONDS, Leftover
from nox_tiers.secrets.hiding import Secrets

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SETTLE_SECONDS = 0.2  # time for helpers that watch their parent to end by themselves
# This matches Python's resource tracker, its copies in libraries such as joblib, and torch's.
_TRACKER = re.compile(r" -c from [\w.]+\.resource_tracker import main\b|^\S*torch_shm_manager$")
# The writing end of `child_alarm`'s pipe is kept here so that a fork can close it. `signal` cannot
# be asked for it, because since Python 3.12 asyncio makes each fork forget it.
_alarm_writers: list[int] = []


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, so that none escapes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def new_group() -> int:
    """Create a process group and return its id.

    A group needs a leader, so this forks an idle process to be one. `hand_over_group` ends it.
    """
    if not (leader := os.fork()):
        die_with_parent()
        signal.pause()
        os._exit(0)
    os.setpgid(leader, leader)
    return leader


def hand_over_group(group: int, child: int) -> None:
    """Move `child` into a group from `new_group`, and end the group's idle leader."""
    with suppress(OSError):  # the child has already joined the group and called exec
        os.setpgid(child, group)
    os.kill(group, signal.SIGKILL)
    os.waitpid(group, 0)


def child_alarm() -> int:
    """Return a descriptor that becomes readable whenever a child of this process ends."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    _close_alarm_writer()
    _alarm_writers.append(writer)
    return reader


def _close_alarm_writer() -> None:
    while _alarm_writers:
        os.close(_alarm_writers.pop())


def stop_child_alarm(reader: int) -> None:
    """Undo `child_alarm`, as a fork must before it runs anything else."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    _close_alarm_writer()
    os.close(reader)


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return their exit statuses by pid."""
    ended = {}
    with suppress(ChildProcessError):
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            ended[waited[0]] = os.waitstatus_to_exitcode(waited[1])
    return ended


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """Return the live descendants of `pid`, or of this process."""
    try:
        return [
            process for process in psutil.Process(pid).children(recursive=True) if _is_live(process)
        ]
    except psutil.Error:
        return []


def _is_live(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended looks like a zombie while its others run on.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _command_line(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline() or [process.name()]
    except psutil.Error:
        return ["?"]


def _shown_command(process: psutil.Process) -> str:
    """Return a process's command line for a message, with secrets hidden.

    The arguments are searched for secrets too, because a test may have made up a key for its
    server.
    """
    words, secrets = _command_line(process), Secrets()
    secrets.learn_arguments(words)
    return secrets.hide(" ".join(words))[:200]


def is_tracker(process: psutil.Process) -> bool:
    """Return whether the process is a resource tracker.

    A tracker frees the shared memory of other processes once they are gone, and then exits.
    """
    return bool(_TRACKER.search(" ".join(_command_line(process))))


def is_python_helper(process: psutil.Process) -> bool:
    """Return whether Python itself started this process, so that it is no leak of a test's."""
    return is_tracker(process) or "multiprocessing.forkserver" in " ".join(_command_line(process))


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if number == signal.SIGABRT and sys.platform == "linux":
                process.rlimit(psutil.RLIMIT_CORE, (0, 0))  # a core file could fill the disk
            process.send_signal(number)


def end_all(find: Callable[[], list[psutil.Process]]) -> tuple[Leftover, ...]:
    """End every process that `find` returns: first with SIGTERM, and then with SIGKILL.

    Return the processes that had to be ended, apart from Python's own helpers.
    """
    if not (alive := wait_for_none(find, _SETTLE_SECONDS)):
        return ()
    leftovers = [
        Leftover(process.pid, _shown_command(process))
        for process in alive
        if not is_python_helper(process)
    ]

    def all_but_trackers() -> list[psutil.Process]:
        return [process for process in find() if not is_tracker(process)]

    signal_all(all_but_trackers(), signal.SIGTERM)
    _kill_after_grace(all_but_trackers)
    _kill_after_grace(find)  # trackers free shared memory only once the others are gone
    return tuple(leftovers)


def _kill_after_grace(find: Callable[[], list[psutil.Process]]) -> None:
    alive = wait_for_none(find, GRACE_SECONDS)
    while alive:
        signal_all(alive, signal.SIGKILL)
        alive = wait_for_none(find, 0.1)


def wait_for_none(find: Callable[[], list[psutil.Process]], seconds: float) -> list[psutil.Process]:
    """Wait up to `seconds` for `find` to return nothing, and return what it still finds."""
    deadline = time.monotonic() + seconds
    while (alive := find()) and time.monotonic() < deadline:
        time.sleep(0.03)
    return alive
