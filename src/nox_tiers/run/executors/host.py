"""Deals with the host for a run: takes its leases, queues it, and reads device memory."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from nox_tiers.errors import MachineFault
from nox_tiers.host.inventory import memory_in_use
from nox_tiers.host.ledger import LOCK_SECONDS, Ledger, LedgerBusy, LedgerEntry, OwnLease
from nox_tiers.host.machine import Machine, MemoryUse
from nox_tiers.host.slack import idle_allowance_of
from nox_tiers.plan.scheduling.state import Others
from nox_tiers.run.commands import AwaitGap, Lease, QueueFor, Release
from nox_tiers.run.events import Event, GapOver, HostFailed, HostSeen, Leased, MemorySeen, OtherRun
from nox_tiers.run.executors.background import in_thread
from nox_tiers.units import GIB, show_size
from nox_tiers.wording import listing

# A controller has no lease, but may have taken this much GPU memory as it collected.
_CONTEXT_BYTES = 0.6 * GIB
_RETRY_SECONDS = 0.003  # The ledger's lock is tried this often, and never waited for.
# The driver is asked while the ledger is locked, so give up on it before other runs give up on the
# lock.
_DRIVER_SECONDS = LOCK_SECONDS / 2
# When a test ends, memory is not sampled again if the last sample is younger than this.
_SAMPLE_SECONDS = 0.05
_MEASURING_SECONDS = 0.02  # Memory is sampled this often while `devices="auto"` measures a test.


class Host:
    """Keeps this run's entries in the ledger, and compares the ledger with what the driver sees."""

    def __init__(
        self,
        machine: Machine,
        run: LedgerEntry,
        share_lease: Callable[[str, int], None],
        post: Callable[[Event], None],
    ) -> None:
        """`run` is a ledger entry with no devices. All entries of this run are made from it."""
        self._machine, self._run, self._share_lease, self._post = machine, run, share_lease, post
        self._index_of = {device.uuid: index for index, device in enumerate(machine.devices)}
        self._ledger = Ledger(os.environ)
        self._leases: dict[str, OwnLease] = {}  # The keys are the workers' names.
        self._ticket: OwnLease | None = None  # This is the run's place in the queue for devices.
        self._entries: dict[str, LedgerEntry] = {}
        self._use: dict[int, MemoryUse] = {}
        self._sampled_at = 0.0
        # The bytes that were in use on each device when it last had no lease.
        self._baseline: dict[int, int] = {}

    async def look(self, controllers: int) -> None:
        """Lock the ledger, read it and the driver, and post `HostSeen`.

        The coordinator answers while the ledger is still locked, so its leases are safe to take.
        """
        for _ in range(int(LOCK_SECONDS / _RETRY_SECONDS)):
            try:
                with self._ledger.locked(0) as self._entries:
                    lost = self._restore_deleted()
                    ours = {lease.path.name for lease in self._leases.values()}
                    seen = self._seen(await self._ask_driver(), ours, controllers)
                    self._post_memory()
                    self._post(seen._replace(lost_from=str(self._ledger.folder) if lost else ""))
                return
            except MachineFault as fault:
                failure = fault
            if not isinstance(failure, LedgerBusy):
                break
            await asyncio.sleep(_RETRY_SECONDS)
        self._post(HostFailed(str(failure)))

    def sample_is_due(self, process: str) -> bool:
        """Return whether to sample memory as this worker's test ends.

        A sample delays the worker's result, so it is taken only if no other shares its devices.
        """
        if not self._use or time.monotonic() - self._sampled_at < _SAMPLE_SECONDS:
            return False
        devices = self._leases[process].entry.memory if process in self._leases else {}
        tenants = self._tenants()
        return bool(devices) and all(tenants[self._index_of[device]] == 1 for device in devices)

    async def sample(self) -> None:
        await self._ask_driver()
        self._post_memory()

    async def keep_sampling(self, process: str) -> None:
        """Sample memory while this worker has its lease. A slow driver is asked less often."""
        with suppress(MachineFault):  # The next look at the host reports it.
            while self._use and process in self._leases:
                began = time.monotonic()
                await self.sample()
                await asyncio.sleep(max(_MEASURING_SECONDS, 2 * (time.monotonic() - began)))

    async def _ask_driver(self) -> Mapping[int, MemoryUse]:
        if self._machine.gpus and not self._machine.declared:
            asked_at = time.monotonic()
            try:
                asked = in_thread(lambda: memory_in_use(self._machine))
                answer = await asyncio.wait_for(asked, _DRIVER_SECONDS)
            except asyncio.TimeoutError:
                raise MachineFault(
                    "the GPU driver does not answer; reset the device or the host"
                ) from None
            # Drop this answer if a later question has already been answered. Otherwise one test's
            # memory could be charged to the next.
            if asked_at >= self._sampled_at:
                self._use = {self._index_of[uuid]: use for uuid, use in answer.items()}
                self._sampled_at = asked_at
        return self._use

    def _tenants(self) -> Counter[int | None]:
        """Return the number of leases on each device."""
        leases = (entry for entry in self._entries.values() if entry.turn is None)
        return Counter(self._index_of.get(uuid) for lease in leases for uuid in lease.memory)

    def _post_memory(self) -> None:
        tenants = self._tenants()
        alone = [index for index in self._use.keys() & self._baseline.keys() if tenants[index] == 1]
        for index in alone:  # An earlier worker's memory may have been freed late.
            self._baseline[index] = min(self._baseline[index], self._use[index].used)
        if self._use:
            self._post(
                MemorySeen(
                    {index: self._use[index].used - self._baseline[index] for index in alone}
                )
            )

    def _restore_deleted(self) -> bool:
        """Write again any of our leases that was deleted, and return whether there was one.

        A cleaner of temporary files takes no notice of locks.
        """
        lost = False
        for process, old in self._leases.items():
            if old.path.name not in self._entries:
                lost, self._leases[process] = True, self._add(process, old.entry)
                old.release()
        if self._ticket and self._ticket.path.name not in self._entries:
            self.queue_for(QueueFor(None))
        return lost

    def _seen(self, use: Mapping[int, MemoryUse], ours: set[str], controllers: int) -> HostSeen:
        """Return the `HostSeen` for the ledger's entries and the driver's figures.

        It says what other runs have leased, what the runs ahead of us in the queue wait for, and
        which devices are used by programs that have no lease.
        """
        turn = self._ticket.entry.turn if self._ticket else None
        leased, wanted, claimed = Counter[int](), Counter[int](), Counter[int]()
        runs = []
        for name, entry in self._entries.items():
            memory = {
                self._index_of[uuid]: size
                for uuid, size in entry.memory.items()
                if uuid in self._index_of
            }
            if entry.turn is None:
                claimed.update(memory)
            ahead = entry.turn is None or turn is None or entry.turn < turn
            if ahead and name not in ours:
                (leased if entry.turn is None else wanted).update(memory)
                runs.append(OtherRun(entry.holder, frozenset(memory), entry.exclusive))
        unexplained = self._unexplained(use, claimed, controllers)
        leased.update(unexplained)
        blocked = {}
        for index, size in unexplained.items():
            if not claimed[index]:  # A run that has a lease there may yet free the memory.
                device = f"device {self._machine.devices[index].label}"
                users = listing(use[index].holders) or "a process that this machine does not show"
                blocked[index] = f"{device} has {show_size(size)} in use by {users}"
        others = Others(leased, wanted, bool(runs), any(run.exclusive for run in runs))
        return HostSeen(others, runs, blocked)

    def _unexplained(
        self, use: Mapping[int, MemoryUse], claimed: Counter[int], controllers: int
    ) -> dict[int, int]:
        """Return the memory in use on each device that no lease accounts for.

        The ledger alone is not enough: memory is freed late, and other programs take no leases.
        """
        unexplained = {}
        for index, memory in use.items():
            self._baseline[index] = self._baseline.get(index, 0) if claimed[index] else memory.used
            size = max(memory.used - claimed[index], min(self._baseline[index], memory.used))
            if (
                size
                > idle_allowance_of(self._machine.devices[index]) + _CONTEXT_BYTES * controllers
            ):
                unexplained[index] = size
        return unexplained

    def _entry(
        self, memory: Mapping[int, int], exclusive: bool, turn: int | None = None
    ) -> LedgerEntry:
        by_uuid = {self._machine.devices[index].uuid: size for index, size in memory.items()}
        return replace(self._run, since=time.time(), memory=by_uuid, exclusive=exclusive, turn=turn)

    def _add(self, process: str, entry: LedgerEntry) -> OwnLease:
        lease = self._ledger.add(entry)
        self._entries[lease.path.name] = entry
        self._share_lease(process, lease.descriptor)
        return lease

    def carry_out(self, command: Lease | QueueFor | AwaitGap) -> None:
        try:
            if isinstance(command, Lease):
                self._lease(command)
            elif isinstance(command, QueueFor):
                self.queue_for(command)
            else:
                uuids = (self._machine.devices[index].uuid for index in command.devices)
                seconds = self._ledger.book_start(uuids, command.seconds)
                asyncio.get_running_loop().call_later(seconds, self._post, GapOver(command.process))
        except MachineFault as fault:
            self._post(HostFailed(str(fault)))
        except OSError as error:
            self._post(HostFailed(str(self._ledger.unusable(error))))

    def _lease(self, command: Lease) -> None:
        entry = self._ledger.with_ports(self._entry(command.memory, command.exclusive))
        self._leases[command.process] = self._add(command.process, entry)
        self._post(Leased(command.process, entry.port))

    def descriptors_of(self, process: str) -> list[int]:
        return [self._leases[process].descriptor] if process in self._leases else []

    def release(self, command: Release) -> None:
        if lease := self._leases.pop(command.process, None):
            lease.release(vacant=command.vacant)

    def queue_for(self, command: QueueFor) -> None:
        """Write, change or remove this run's entry in the queue for devices."""
        old, new = self._ticket, None
        if command.memory is not None:
            last = max((entry.turn or 0 for entry in self._entries.values()), default=0)
            turn = old.entry.turn if old and not command.served else last + 1
            entry = self._entry(command.memory, command.exclusive, turn)
            if old and replace(old.entry, since=entry.since) == entry:
                return
            new = self._ledger.add(entry)
        self._ticket = new
        if old:
            old.release()

    def close(self) -> None:
        with suppress(OSError):
            self.queue_for(QueueFor(None))
        for process in list(self._leases):
            self.release(Release(process, vacant=False))
