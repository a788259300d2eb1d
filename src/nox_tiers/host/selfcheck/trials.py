"""The checks of `devices --check`.

A trial is an async generator that makes one or more checks in order. It yields a line of detail
for each check that passes, and raises `Failed` or `NotTried` at the first that does not.

The trials use a run's own templates, keepers, masks and ledger, but not its scheduler. A run waits
for devices and gives up on a bad host; a check must never wait, and must report each fault.
"""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.accelerators.drivers import DRIVERS
from nox_tiers.host.accelerators.vendor import BROKEN_DRIVER
from nox_tiers.host.accelerators.vendors import mask_for
from nox_tiers.host.environments.interpreter import recipe_for
from nox_tiers.host.inventory import find_machine, memory_in_use
from nox_tiers.host.ledger import LOCK_SECONDS, Ledger, LedgerEntry, OwnLease, describe_holder
from nox_tiers.host.machine import Device, Machine, MemoryUse
from nox_tiers.host.processes.launcher import Template
from nox_tiers.host.processes.orders import Spawn
from nox_tiers.host.selfcheck.worker import ENTRY, Failed, NotTried, TrialTask, TrialWorker
from nox_tiers.host.slack import idle_allowance_of, release_timeout
from nox_tiers.run.executors.background import in_thread
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.units import show_duration, show_size
from nox_tiers.wording import listing

LEASE = "a killed worker frees its lease"
DRIVER = "a forked worker starts the driver"
MASK = "the mask reaches what was leased"
SEEN = "memory that is taken is seen"
RELEASED = "memory is released"
OF_EACH_GPU = (DRIVER, MASK, SEEN, RELEASED)  # each needs the one before it to have passed
DETECTION, LEASING = "devices are detected", "free devices are leased"  # shown only if they fail

_ANSWER_SECONDS = 60.0  # a driver that was idle can take many seconds for each card
_TAKEN_BYTES = 512 << 20
_POLL_SECONDS = 0.1

T = TypeVar("T")
Outcome = Literal["passed", "failed", "not tried"]
Trial = AsyncIterator[str]


@dataclass(frozen=True)
class Check:
    """One line of the report."""

    name: str
    devices: tuple[str, ...]  # the labels of the devices that it tried
    outcome: Outcome
    detail: str


async def try_host() -> tuple[Machine, list[Check]]:
    """Detect the devices, make every check, and return both."""
    release_seconds = release_timeout(os.environ)
    try:  # Detection may itself wait a minute for CUDA, and then gives a better message than ours.
        machine = await _ask_driver(lambda: find_machine(os.environ), 2 * _ANSWER_SECONDS)
    except Failed as failure:
        return Machine((), (), 0), [Check(DETECTION, (), "failed", str(failure))]
    faults = [machine.unreadable, *(note for note in machine.notes if BROKEN_DRIVER in note)]
    checks = [Check(DETECTION, (), "failed", fault) for fault in faults if fault]
    with ExitStack() as cleanup:
        trials = _Trials(machine, release_seconds, cleanup)
        checks += await _judge([LEASE], [], trials.killed_worker())
        return machine, checks + await trials.on_gpus()


async def _ask_driver(question: Callable[[], T], seconds: float) -> T:
    """Call a driver from the nox process, and fail the check if the call hangs or raises."""
    try:
        return await asyncio.wait_for(in_thread(question), seconds)
    except asyncio.TimeoutError:
        raise Failed(f"the driver did not answer in {show_duration(seconds)}") from None
    except UserError:
        raise
    except Exception as error:
        raise Failed(f"asking the driver raised {type(error).__name__}: {error}") from None


async def _judge(names: Sequence[str], gpus: Sequence[Device], trial: Trial) -> list[Check]:
    """Run a trial that makes the checks with these names, and return how each of them ended."""
    labels = tuple(gpu.label for gpu in gpus)
    checks: list[Check] = []
    reason = "an earlier check failed"
    try:
        async for detail in trial:
            checks.append(Check(names[len(checks)], labels, "passed", detail))
    except NotTried as error:
        reason = str(error)
    except (Failed, MachineFault) as failure:
        checks.append(Check(names[len(checks)], labels, "failed", str(failure)))
    return checks + [Check(name, labels, "not tried", reason) for name in names[len(checks) :]]


def _no_gpu_tried(reason: str) -> list[Check]:
    return [Check(name, (), "not tried", reason) for name in OF_EACH_GPU]


def _why_taken(entries: Iterable[LedgerEntry], device_uuid: str = "") -> str:
    """Say which run has leased, or is waiting for, this device or the whole host."""
    for entry in sorted(entries, key=lambda entry: entry.turn or 0):
        if entry.covers(device_uuid):
            what = "the whole host is " if entry.exclusive else ""
            return f"{what}{'leased' if entry.turn is None else 'awaited'} by {entry.holder}"
    return ""


def _why_busy(gpu: Device, use: MemoryUse | None) -> str:
    """Say which process uses this device although no run has leased it."""
    if not use or not (use.holders or use.used > idle_allowance_of(gpu)):
        return ""
    users = listing(use.holders) or "a process that this machine does not show"
    return f"busy: {show_size(use.used)} is in use by {users}"


class _Trials:
    """The trials, with the template and the leases that they share until `cleanup` ends."""

    def __init__(self, machine: Machine, release_seconds: float, cleanup: ExitStack) -> None:
        self._machine, self._release_seconds, self._cleanup = machine, release_seconds, cleanup
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nox-tiers-check-"))
        log = f"{scratch}/workers.log"
        self._spawn = Spawn({}, scratch, ENTRY, log=log, secrets=Secrets([os.environ]))
        recipe = recipe_for(sys.executable, {}, Path.cwd(), ())
        self._template = cleanup.enter_context(closing(Template(recipe, lambda _: None)))
        self._ledger, self._run = Ledger(os.environ), uuid.uuid4().hex
        self._leases: dict[Device, OwnLease] = {}
        self._why_not_free: dict[Device, str] = {}

    def _add_lease(self, memory: dict[str, int]) -> OwnLease:
        holder = describe_holder("devices --check")
        return self._ledger.add(LedgerEntry(self._run, holder, time.time(), memory))

    def _is_valid(self, lease: OwnLease) -> bool:
        with self._ledger.locked() as entries:
            return lease.path.name in entries

    @asynccontextmanager
    async def _worker(
        self, gpus: Sequence[Device], leases: Sequence[OwnLease], task: TrialTask
    ) -> AsyncIterator[TrialWorker]:
        """Start a worker that sees only `gpus`, and kill it when the block ends."""
        spawn = self._spawn._replace(env=mask_for(self._machine, gpus))
        worker = TrialWorker(self._template, spawn, leases, task)
        try:
            await worker.next_report(_ANSWER_SECONDS)
            yield worker
        finally:
            await worker.kill()

    async def killed_worker(self) -> Trial:
        """Check that a lease survives the death of nox, and ends when its worker is killed."""
        with self._ledger.locked() as entries:
            if reason := _why_taken(entries.values()):
                raise NotTried(reason)
            lease = self._add_lease({})
        with ExitStack() as own_lock:
            own_lock.callback(lease.release, vacant=False)
            async with self._worker([], [lease], TrialTask()):
                own_lock.close()  # as if nox had been killed
                if not self._is_valid(lease):
                    raise Failed(
                        f"the lease ended while its worker lived; if {lease.path.parent} is on a "
                        "network, set NOX_TIERS_LOCK_DIR to a local folder"
                    )
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self._is_valid(lease):  # The template closes its copy a moment after the worker ends.
            if time.monotonic() > deadline:
                waited = show_duration(_ANSWER_SECONDS)
                raise Failed(f"{lease.path} is still locked {waited} after SIGKILL")
            await asyncio.sleep(_POLL_SECONDS)
        yield f"the lease in {lease.path.parent} lasted until its worker was killed"

    async def on_gpus(self) -> list[Check]:
        """Try each free GPU alone, all of a vendor's together, and a mask that shows none."""
        if self._machine.declared:
            return _no_gpu_tried("the devices are declared by NOX_TIERS_DEVICES")
        if not self._machine.gpus:
            return _no_gpu_tried("no GPU was found")
        try:
            await self._lease_free_gpus()
        except (Failed, MachineFault) as failure:
            unleased = _no_gpu_tried("no device could be leased")
            return [Check(LEASING, (), "failed", str(failure)), *unleased]
        masks = []
        for vendor in dict.fromkeys(gpu.vendor for gpu in self._leases):
            masks.append(_judge([MASK], [], self._mask([], vendor)))
            cards = [gpu for gpu in self._leases if gpu.vendor == vendor and not gpu.mig]
            if len(cards) > 1:
                masks.append(_judge([MASK], cards, self._mask(cards, vendor)))
        # These workers finish first, so that their memory is not counted in the other trials.
        of_masks = await asyncio.gather(*masks)
        of_gpus = await asyncio.gather(
            *(_judge(OF_EACH_GPU, [gpu], self._one_gpu(gpu)) for gpu in self._machine.gpus)
        )
        return [check for checks in (*of_gpus, *of_masks) for check in checks]

    async def _lease_free_gpus(self) -> None:
        with self._ledger.locked() as entries:
            # Other runs wait for the ledger meanwhile, so give up well before they would.
            uses = await _ask_driver(lambda: memory_in_use(self._machine), LOCK_SECONDS / 2)
            for gpu in self._machine.gpus:
                use = uses.get(gpu.uuid)
                reason = _why_taken(entries.values(), gpu.uuid) or _why_busy(gpu, use)
                if gpu.vendor not in DRIVERS:
                    self._why_not_free[gpu] = "the check cannot call this vendor's driver"
                elif reason:
                    self._why_not_free[gpu] = reason
                else:
                    self._leases[gpu] = lease = self._add_lease({gpu.uuid: gpu.memory})
                    # With vacant=False, a worker that cannot be killed keeps its device leased.
                    self._cleanup.callback(lease.release, vacant=False)

    async def _mask(self, gpus: Sequence[Device], vendor: str) -> Trial:
        async with self._worker(
            gpus, [self._leases[gpu] for gpu in gpus], TrialTask(vendor)
        ) as worker:
            _, visible = await worker.next_report(_ANSWER_SECONDS)
        yield self._compare_visible(gpus, vendor, visible)

    async def _one_gpu(self, gpu: Device) -> Trial:
        if gpu in self._why_not_free:
            raise NotTried(self._why_not_free[gpu])
        before = await self._bytes_in_use(gpu)
        size = 0 if before is None else min(_TAKEN_BYTES, gpu.memory // 4)
        task = TrialTask(gpu.vendor, size, [DRIVERS[gpu.vendor].identity_of(gpu)])
        async with self._worker([gpu], [self._leases[gpu]], task) as worker:
            version, visible = await worker.next_report(_ANSWER_SECONDS)
            yield version
            yield self._compare_visible([gpu], gpu.vendor, visible)
            if before is None:
                raise NotTried("the driver does not tell how much of this device is in use")
            await worker.next_report(_ANSWER_SECONDS)
            enough = size * 0.75  # Other users, such as a desktop, may free a little meanwhile.
            gain, _ = await self._wait_for_gain(gpu, before, lambda gain: gain > enough)
            detail = (
                f"{show_size(size)} and a context were taken, and the use rose by {show_size(gain)}"
            )
            if gain <= enough:
                raise Failed(detail)
            yield detail
        if worker.is_stuck:
            raise Failed("the worker survives SIGKILL; reset the device or the host")
        gain, seconds = await self._wait_for_gain(gpu, before, lambda gain: gain < size / 2)
        if gain >= size / 2:
            raise Failed(
                f"{show_size(gain)} is still in use {show_duration(self._release_seconds)} after "
                "SIGKILL; if it is only late, raise NOX_TIERS_RELEASE_TIMEOUT"
            )
        yield f"{show_duration(seconds)} after SIGKILL"

    def _compare_visible(self, gpus: Sequence[Device], vendor: str, visible: list[str]) -> str:
        """Describe the devices that a worker saw, and fail unless they are exactly `gpus`."""
        identity_of = DRIVERS[vendor].identity_of
        known = [gpu for gpu in self._machine.gpus if gpu.vendor == vendor]
        labels = {identity_of(gpu): f"device {gpu.label}" for gpu in known}
        mask = " ".join(f"{name}={value}" for name, value in mask_for(self._machine, gpus).items())
        shown = listing(labels.get(identity, identity) for identity in visible) or "no device"
        if visible != [identity_of(gpu) for gpu in gpus]:
            meant = listing(f"device {gpu.label}" for gpu in gpus) or "none"
            raise Failed(f"{mask} shows {shown}, and should show {meant}")
        return f"{mask} shows {shown}"

    async def _bytes_in_use(self, gpu: Device) -> int | None:
        uses = await _ask_driver(lambda: memory_in_use(self._machine), _ANSWER_SECONDS)
        return uses[gpu.uuid].used if gpu.uuid in uses else None

    async def _wait_for_gain(
        self, gpu: Device, before: int, is_expected: Callable[[int], bool]
    ) -> tuple[int, float]:
        """Wait until the bytes in use beyond `before` are as expected, or the time is up.

        Return those bytes, and the seconds that were waited.
        """
        began = time.monotonic()
        while (used := await self._bytes_in_use(gpu)) is not None:
            gain, seconds = max(0, used - before), time.monotonic() - began
            if is_expected(gain) or seconds > self._release_seconds:
                return gain, seconds
            await asyncio.sleep(_POLL_SECONDS)
        raise Failed("the driver no longer tells how much of this device is in use")
