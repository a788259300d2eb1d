"""The keeper, which is the parent of one child and cleans up after it.

A keeper shares the child's lease, copies its output to the log, and ends every process that the
child leaves behind. It has its own process session, so it outlives a killed nox just long enough to
do that.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from nox_tiers.host.processes import family
from nox_tiers.host.processes.link import Link
from nox_tiers.host.processes.log_copy import LogCopy
from nox_tiers.host.processes.orders import (
    GRACE_SECONDS,
    End,
    Exited,
    KeeperStarted,
    RenameLog,
    Spawn,
)

_COPY_SECONDS = 0.05  # how often to look for more output
_DUMP_SECONDS = 1.0  # how long processes get to print their stacks


def keep(child: int, group: int, link: Link, alarm: int, spawn: Spawn, log: LogCopy) -> NoReturn:
    """Watch over the child until it and all its descendants have ended, and then exit.

    The lease is one of this process's open files, so it lasts until that exit.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a test may signal its parent
    _tell(link, KeeperStarted(os.getpid(), child))
    status = _watch(child, link, alarm, log)
    if spawn.linger and status == 0:
        log.copy_some()
        _tell(link, Exited(status))
        while not select.select([link.socket], [], [], _copy_output(log))[0]:
            pass  # The child's descendants may run on until nox sends an order or goes away.
    if sys.platform != "linux":  # only Linux hands orphans to us, so kill their group
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    leftovers = family.end_all(family.descendants) if _has_children() else ()
    family.reap()
    log.copy_the_rest()
    _tell(link, Exited(status, leftovers))
    os._exit(0)


def _copy_output(log: LogCopy) -> float:
    """Copy some output to the log, and return how long to wait before copying more."""
    return 0 if log.copy_some() else _COPY_SECONDS


def _watch(child: int, link: Link, alarm: int, log: LogCopy) -> int:
    """Copy the child's output and obey nox's orders until it ends. Return its exit status."""
    kill_at = None
    while child not in (ended := family.reap()):
        wait = _copy_output(log)
        ready, _, _ = select.select(
            [alarm] if link.closed else [alarm, link.socket.fileno()], [], [], wait
        )
        if alarm in ready:
            os.read(alarm, 4096)
        packet = link.receive(wait=False)
        order = packet.message if packet else None
        if link.closed and kill_at is None:  # nox has died
            order = End("interrupt")
        if isinstance(order, RenameLog):
            log.rename(order.log)
        # A second SIGINT would cut short the teardown that the first has begun.
        if isinstance(order, End) and (kill_at is None or order.how != "interrupt"):
            kill_at = min(_begin_ending(child, order), kill_at or float("inf"))
        if kill_at is not None and time.monotonic() >= kill_at:
            os.kill(child, signal.SIGKILL)
    return ended[child]


def _begin_ending(child: int, order: End) -> float:
    """Signal the child as the order says, and return the time at which to kill it."""
    if order.how == "interrupt":
        os.kill(child, signal.SIGINT)
        return time.monotonic() + GRACE_SECONDS
    if order.how == "dump_stacks":  # Python's faulthandler answers even from inside C code
        everyone = [process for process in family.descendants() if not family.is_tracker(process)]
        for process in sorted(everyone, key=lambda process: process.pid != child):
            family.signal_all([process], signal.SIGSTOP)  # so that none reacts to another's death
        for process in everyone:
            family.signal_all([process], signal.SIGABRT)
            family.signal_all([process], signal.SIGCONT)
            time.sleep(min(0.05, _DUMP_SECONDS / len(everyone)))  # so that the dumps do not mix
        return time.monotonic() + _DUMP_SECONDS
    return time.monotonic()


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _tell(link: Link, message: KeeperStarted | Exited) -> None:
    with suppress(OSError):
        link.send(message)
