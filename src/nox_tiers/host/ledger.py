"""The ledger, through which all runs and users of a host share its devices and ports.

The ledger is a folder with one file for each lease. An entry is valid for as long as some process
has its file locked, so a run that is killed leaves no lease behind. One further lock guards every
change to the folder.
"""

from __future__ import annotations

import errno
import getpass
import json
import os
import socket
import stat
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from nox_tiers.errors import MachineFault
from nox_tiers.host.machine import PORTS_EACH
from nox_tiers.host.processes import presence
from nox_tiers.project.paths import slug

_PORTS = range(20_000, 29_488, PORTS_EACH)  # below torch's 29500 and the ephemeral range
_DEFAULT_FOLDER = "/tmp/nox-tiers-leases"  # not TMPDIR, which differs between users
_MOST_BOOKINGS = 256
LOCK_SECONDS = 60.0  # the ledger is locked for milliseconds, unless a run is suspended


class LedgerBusy(MachineFault):
    """Another process has locked the ledger."""


@dataclass(frozen=True)
class LedgerEntry:
    """A lease on devices, or a run's place in the queue of runs that wait for devices.

    Only a place in the queue has a `turn`, and the lowest turn is served first.
    """

    run: str
    holder: str  # who has it, from `describe_holder`
    since: float  # Unix time
    memory: dict[str, int] = field(default_factory=dict)  # the bytes claimed, by device uuid
    exclusive: bool = False
    port: int | None = None
    turn: int | None = None
    format: int = 1

    def covers(self, device_uuid: str) -> bool:
        """Return whether the entry is for this device. An exclusive entry is for every device."""
        return self.exclusive or device_uuid in self.memory


@dataclass(frozen=True)
class OwnLease:
    """An entry that this process added, with the open file whose lock keeps it valid."""

    entry: LedgerEntry
    path: Path
    descriptor: int

    def release(self, *, vacant: bool = True) -> None:
        """Close this process's copy of the lock.

        With `vacant`, which says that no process uses the devices any more, the entry is deleted
        too. Otherwise it stays valid until every keeper that shares the lock has ended.
        """
        if vacant:
            with suppress(OSError):
                self.path.unlink()
        os.close(self.descriptor)


def describe_holder(what: str) -> str:
    """Return `what` with the user, pid and folder, which other runs show while they wait."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    return f"{what} ({user}, pid {os.getpid()}, in {Path.cwd()})"


class Ledger:
    """Reads and adds the entries in the host's folder of leases."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        chosen = environ.get("NOX_TIERS_LOCK_DIR", "").strip()
        self.folder = Path(chosen or _DEFAULT_FOLDER).expanduser().absolute()
        with suppress(OSError):
            # In a sticky folder such as /tmp, users cannot delete each other's files, so use a
            # subfolder.
            if self.folder.stat().st_mode & stat.S_ISVTX:
                self.folder /= "leases"
        self._lock = FileLock(self.folder / "ledger.lock", mode=0o666)
        self._known: dict[str, LedgerEntry] = {}  # a cache by file name; an entry never changes

    @contextmanager
    def locked(self, seconds: float = LOCK_SECONDS) -> Iterator[dict[str, LedgerEntry]]:
        """Lock the ledger for the block, and yield its valid entries by file name.

        Entries may be added only inside such a block.
        """
        try:
            if not self.folder.is_dir():
                self.folder.mkdir(parents=True, exist_ok=True)
                with suppress(PermissionError):
                    self.folder.chmod(0o777)  # not sticky, so that any user can delete dead entries
            with self._lock.acquire(timeout=seconds, poll_interval=0.002):
                yield self._read()
        except Timeout:
            raise LedgerBusy(
                f"{self._lock.lock_file} has been locked for {LOCK_SECONDS:.0f} s; resume or end "
                "the suspended run that locked it"
            ) from None
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> MachineFault:
        """Return the error to raise when the ledger's folder cannot be read or written."""
        return MachineFault(
            f"cannot keep device leases in {self.folder}: {error}; make it writable for all "
            "users, or set NOX_TIERS_LOCK_DIR to a folder that is"
        )

    def _read(self) -> dict[str, LedgerEntry]:
        """Return the valid entries, and delete the files of those that nobody has locked."""
        live = {}
        for path in self.folder.glob("[0-9a-f]" * 32 + ".lease"):
            if path.is_symlink():
                continue
            if presence.is_locked(path):
                with suppress(FileNotFoundError):  # the lease was released a moment ago
                    live[path.name] = self._known.get(path.name) or _parse(path)
            else:
                with suppress(OSError):
                    path.unlink()
        self._known = dict(live)
        return live

    def add(self, entry: LedgerEntry) -> OwnLease:
        path = self.folder / f"{uuid.uuid4().hex}.lease"
        with path.open("x") as file:
            os.fchmod(file.fileno(), 0o644)
            json.dump(asdict(entry), file)
        self._known[path.name] = entry
        return OwnLease(entry, path, presence.lock(path))

    def book_start(self, devices: Iterable[str], gap: float) -> float:
        """Book a time to start tests on these devices, and return the seconds until then.

        This implements `Hardware(start_gap=)`: starts on one device are `gap` seconds apart, across
        all runs. The time of the next free start is kept as the modification time of one file for
        each device.
        """
        files = [self.folder / f"{slug(device)}.next-start" for device in devices]
        now = time.time()
        # Ignore a booking that is far ahead: it was made before the clock was set back.
        booked = (file.stat().st_mtime for file in files if file.exists())
        turn = max([now, *(start for start in booked if start < now + _MOST_BOOKINGS * gap)])
        for file in files:
            file.unlink(missing_ok=True)  # make a new file, as only its owner may set its time
            file.touch(exist_ok=False)
            os.utime(file, (turn + gap, turn + gap))
        return turn - now

    def with_ports(self, entry: LedgerEntry) -> LedgerEntry:
        """Return the entry with a block of ports that no lease has and nothing listens on."""
        taken = {other.port for other in self._known.values()}
        # Start at a random block. That avoids ports that were just closed, and those of runs that
        # use another ledger.
        first = uuid.uuid4().int % len(_PORTS)
        for port in (*_PORTS[first:], *_PORTS[:first]):
            if port not in taken and all(map(_is_free, range(port, port + PORTS_EACH))):
                return replace(entry, port=port)
        raise MachineFault(f"no {PORTS_EACH} ports in a row are free from {_PORTS[0]} up")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno != errno.EADDRINUSE
    return True


def _parse(path: Path) -> LedgerEntry:
    """Return a file's entry. A damaged one blocks every device, since it may be for any."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), LedgerEntry)
    except (ValueError, msgspec.ValidationError):
        holder = f"a run whose lease is damaged ({path}), which may be using any device"
        return LedgerEntry(run="", holder=holder, since=path.stat().st_mtime, exclusive=True)
