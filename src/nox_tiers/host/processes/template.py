"""A template imports what its processes share, once, and then forks a keeper for each of them.

Run as ``python -m nox_tiers.host.processes.template LINK [WARMER [MODULE...]]``. WARMER names a
function that imports the modules, and returns a `Cold` if one has made forking unsafe.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import psutil

from nox_tiers.host.processes import family, keeper
from nox_tiers.host.processes.link import Link
from nox_tiers.host.processes.log_copy import LogCopy
from nox_tiers.host.processes.orders import Spawn
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.secrets.sharing import SharedSecrets


def main(arguments: Sequence[str]) -> object:
    """Do the imports, and then serve nox's orders.

    This returns only in a forked child, so that the child then exits as any Python program does.
    """
    link = Link(int(arguments[0]))
    family.die_with_parent()
    gc.disable()
    env = os.environ.copy()
    if arguments[1:] and (cold := pkgutil.resolve_name(arguments[1])(arguments[2:])):
        # The import cannot be undone, so start again without that module.
        link.send(cold)
        link.socket.set_inheritable(True)
        others = [module for module in arguments[2:] if module != cold.module]
        os.execve(
            sys.executable, [sys.executable, "-m", __spec__.name, *arguments[:2], *others], env
        )
    # Collecting garbage writes to every object, which would make each fork copy all this memory.
    gc.freeze()
    gc.enable()
    family.adopt_orphans()
    spawn, files = _serve(link)
    return _start_child(spawn, files)


def _serve(link: Link) -> tuple[Spawn, list[int]]:
    """Fork a keeper for each order. This returns only in a new keeper, with its order and files."""
    alarm = family.child_alarm()
    keepers: dict[int, list[int]] = {}  # the files that we keep open for each, by its pid
    while True:
        while packet := link.receive(wait=False):
            spawn, files = packet
            assert isinstance(spawn, Spawn)
            sys.stdout.flush()
            if not (pid := os.fork()):
                family.stop_child_alarm(alarm)
                link.close()
                _close([file for kept_open in keepers.values() for file in kept_open])
                return spawn, files
            # Keep copies of the lease and the link. If the keeper is killed, they then stay open
            # until we have ended its orphans. The link closes last, because that tells nox that
            # the lease is gone.
            keepers[pid] = [files[4], files[0]] if spawn.lease else [files[0]]
            _close([file for file in files if file not in keepers[pid]])
        if link.closed:
            os._exit(0)
        if alarm in select.select([alarm, link.socket.fileno()], [], [])[0]:
            os.read(alarm, 4096)
            for pid, status in family.reap().items():
                if (kept_open := keepers.pop(pid, None)) is not None:
                    if status:
                        family.end_all(lambda: _orphans(keepers))
                    _close(kept_open)


def _orphans(keepers: dict[int, list[int]]) -> list[psutil.Process]:
    """Return the descendants of this template whose keeper has died."""

    def is_kept(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return any(member.pid in keepers for member in (process, *process.parents()))
        return True

    return [process for process in family.descendants() if not is_kept(process)]


def _start_child(spawn: Spawn, files: list[int]) -> object:
    """Become a keeper, and fork the child. Only the child returns, with its entry's result."""
    keeper_link, child_link, output, secrets_file, *others = files
    shared = SharedSecrets(secrets_file, spawn.secrets or Secrets())
    lease = [others.pop(0)] if spawn.lease else []
    os.setsid()
    family.adopt_orphans()
    # The child gets a process group apart from the keeper's, so that a test which signals its own
    # group does not hit the keeper. The child leads neither that group nor a session, because a
    # test may call setsid() or setpgrp(), which fail in such a leader.
    group = family.new_group()
    alarm = family.child_alarm()
    if child := os.fork():
        family.hand_over_group(group, child)
        _close([child_link, *others])
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        keeper.keep(
            child, group, Link(keeper_link), alarm, spawn, LogCopy(output, spawn.log, shared)
        )
    family.stop_child_alarm(alarm)
    family.die_with_parent()
    os.setpgid(0, group)
    _close([keeper_link, *lease])
    if not spawn.terminal:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # A program that is interrupted before it has started must not show our own traceback.
    signal.signal(signal.SIGINT, signal.default_int_handler if spawn.entry else signal.SIG_DFL)
    os.environ.update(spawn.env)
    for name in spawn.unset:
        os.environ.pop(name, None)
    shared.share_whatever_is_set()
    try:
        os.chdir(spawn.cwd)
        if spawn.entry is None:
            _execute(spawn.argv)
    except OSError as error:
        sys.exit(f"cannot start {' '.join(spawn.argv[:1]) or 'pytest'} in {spawn.cwd}: {error}")
    faulthandler.enable(os.dup(2))
    return pkgutil.resolve_name(spawn.entry)(Link(child_link), others)


def _execute(argv: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; programs expect not to
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], list(argv))


def _close(files: Sequence[int]) -> None:
    for file in files:
        os.close(file)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))  # type: ignore[arg-type]
