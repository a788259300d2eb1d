"""Keeps count of the memory that is left on each device, and says where a worker fits."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.plan.scheduling.state import WorkerKind


class Space:
    """The host's devices, with some of this run's workers on them.

    Under devices="auto", tests whose memory has been measured share cards, and their workers are
    called packed. Such a worker still sees all the cards that its tests were given before. Its
    memory is counted only on the first few, but a test may begin to use any of them. So a device is
    used either by ordinary workers, or by the packed workers of one part, and never by both.
    """

    def __init__(self, capacity: Sequence[int], vacant: Sequence[int]) -> None:
        """`vacant` has the bytes that other runs leave free on each device."""
        self._capacity, self._vacant = capacity, vacant
        self.left = list(vacant)
        self._ordinary = [0] * len(capacity)  # This counts the ordinary workers on each device.
        # For each device, this lists the part of each packed worker that sees it.
        self._packed: dict[int, list[object]] = {}

    def copy(self) -> Space:
        other = Space(self._capacity, self._vacant)
        other.left, other._ordinary = self.left[:], self._ordinary[:]
        other._packed = {device: parts[:] for device, parts in self._packed.items()}
        return other

    def take(self, kind: WorkerKind, mask: Sequence[int]) -> None:
        for device in mask[: kind.devices]:
            self.left[device] -= kind.memory or self._capacity[device]
        for device in mask:
            if kind.unpacked:
                self._packed.setdefault(device, []).append(kind.owner)
            else:
                self._ordinary[device] += 1

    def give_back(self, kind: WorkerKind, mask: Sequence[int]) -> None:
        for device in mask[: kind.devices]:
            self.left[device] += kind.memory or self._capacity[device]
        for device in mask:
            if kind.unpacked:
                self._packed[device].pop()
            else:
                self._ordinary[device] -= 1

    def is_packed(self, device: int) -> bool:
        return bool(self._packed.get(device))

    def for_masks(self, kind: WorkerKind) -> list[int]:
        """Return the devices that a packed worker may see, or none if there are too few for one."""
        assert kind.unpacked
        devices = [
            device
            for device in kind.unpacked.pool
            if self._vacant[device] >= self._capacity[device]
            and not self._ordinary[device]
            and all(part is kind.owner for part in self._packed.get(device, ()))
        ]
        devices = linked(kind.unpacked, devices)
        return devices if len(devices) >= kind.width else []

    def fitting(self, kind: WorkerKind) -> list[int]:
        """Return the devices that have room for the memory of one more worker of this kind."""
        devices: Sequence[int] = kind.pool
        if kind.unpacked:
            devices = [device for device in self.for_masks(kind) if device in kind.pool]
        elif self._packed:
            devices = [device for device in devices if not self.is_packed(device)]
        left, capacity = self.left, self._capacity
        if kind.memory:
            need = kind.memory + kind.reserve
            return linked(kind, [device for device in devices if left[device] >= need])
        return linked(kind, [device for device in devices if left[device] >= capacity[device]])


def linked(kind: WorkerKind, devices: list[int]) -> list[int]:
    """Return those of the devices that are linked to enough of the others to serve one worker."""
    if not kind.cliques:
        return devices
    enough: set[int] = set()
    for clique in kind.cliques:
        members = [device for device in clique if device in devices]
        if len(members) >= kind.devices:
            enough.update(members)
    return [device for device in devices if device in enough]


def first_for(kind: WorkerKind, devices: list[int]) -> list[int]:
    """Return one worker's devices: the first usable one, and the next that are linked to it."""
    devices = linked(kind, devices)
    peers = next((clique for clique in kind.cliques if devices and devices[0] in clique), devices)
    return [device for device in devices if device in peers][: kind.devices]
