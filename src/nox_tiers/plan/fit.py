"""Matches this machine's devices to hardware groups and demands, and describes all three."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement

from nox_tiers.host.accelerators.names import NAMING, vendor_of, words_of
from nox_tiers.host.machine import Device, Machine
from nox_tiers.plan.manifest import Demand
from nox_tiers.project.specs import HardwareSpec
from nox_tiers.units import GIB, count_of, show_size

NOMINAL_SHARE = 0.9  # A card sold as "80GiB" has a little less, but at least this share.
# This matches the details in a card's name, such as its memory and form factor. People write them
# in any order, or leave them out.
_DETAIL = re.compile(
    r"\b\d+g\.\d+gb\b|\b(?P<size>\d{1,4}) ?g(?:i?b)?\b|sxm\d?|pcie|nvl\b|hbm\d?e?"
    r"|\b(?:oam|mig|[cdqt]px|gfx\w+)\b"
)


def fits(demand: Demand, memories: Sequence[float]) -> bool:
    """Return whether devices with these amounts of memory can meet the demand."""
    return sum(memory >= (demand.memory or 0) for memory in memories) >= demand.devices


def fits_group(demand: Demand, group: HardwareSpec) -> bool:
    memory = group.memory if group.accelerator and group.memory else float("inf")
    return fits(demand, [memory] * (group.devices or demand.devices))


def is_named(device: Device, accelerator: str) -> bool:
    """Return whether the device is of that model, and has each detail that `accelerator` gives."""
    return _is_named(device.name, device.vendor, 0 if device.mig else device.memory, accelerator)


@cache
def _is_named(name: str, vendor: str, memory: int, accelerator: str) -> bool:
    naming = NAMING.get(vendor)
    wanted, words = words_of(accelerator), words_of(name)
    if len(wanted) == 1 and (wanted[0] == vendor or (naming and wanted[0] in naming.own_names)):
        return True
    if any(words[start : start + len(wanted)] == wanted for start in range(len(words))):
        return True
    if not naming:
        return False
    wanted, wanted_details = _model_and_details(accelerator, naming.own_names)
    words, details = _model_and_details(name, naming.own_names)
    for sign, implied in naming.implied.items():
        if re.search(sign, name.lower()):
            details.update(implied)
    details.update([detail.rstrip("0123456789") for detail in details])  # An SXM4 is also an SXM.
    # Spaces do not count, but a word is never cut short, so an L40S is no L4.
    bounds = combinations_with_replacement(range(len(words) + 1), 2)
    spellings = {"".join(words[start:end]) for start, end in bounds}
    spellings |= {re.sub(variant, "", text) for text in spellings for variant in naming.variants}
    return "".join(wanted) in spellings and all(
        detail in details or _is_size_of(memory, detail) for detail in wanted_details
    )


def _model_and_details(name: str, vendors_names: Sequence[str]) -> tuple[list[str], set[str]]:
    """Split a card's name into the words of its model and the set of its details."""
    text = re.sub(rf"_|\((?:r|tm)\)|\b(?:{'|'.join(vendors_names)})", " ", name.lower())
    details = {
        f"{match['size']}gb" if match["size"] else match[0] for match in _DETAIL.finditer(text)
    }
    return words_of(_DETAIL.sub(" ", text)), details


def _is_size_of(memory: int, detail: str) -> bool:
    """Return whether a detail such as "141gb" is this card's size. Its name may not say."""
    size = detail.removesuffix("gb")
    return size.isdecimal() and NOMINAL_SHARE * int(size) <= memory / GIB <= int(size) + 1


def matching(group: HardwareSpec, machine: Machine) -> tuple[Device, ...]:
    """Return this machine's devices that have the group's accelerator and memory."""
    if group.is_as_found:
        return _largest_kind(machine.gpus) or machine.cores
    if group.accelerator is None:
        return machine.cores
    return _with_memory(group, [gpu for gpu in machine.gpus if is_named(gpu, group.accelerator)])


def closest_devices(group: HardwareSpec, machine: Machine) -> tuple[int, tuple[Device, ...]]:
    """Return how unlike the group this machine is, and the devices that would stand in for it.

    The distance is 0 for the same accelerator, 1 for the same vendor, and 2 for a group that names
    no accelerator.
    """
    if group.accelerator is None:
        return 2, matching(group, machine)
    if named := [gpu for gpu in machine.gpus if is_named(gpu, group.accelerator)]:
        return 0, _with_memory(group, named) or tuple(named)
    vendor = vendor_of(group.accelerator)
    same_vendor = [gpu for gpu in machine.gpus if gpu.vendor == vendor != "other"]
    return 1, _largest_kind(_with_memory(group, same_vendor) or same_vendor)


def _with_memory(group: HardwareSpec, gpus: Sequence[Device]) -> tuple[Device, ...]:
    return tuple(gpu for gpu in gpus if gpu.memory >= NOMINAL_SHARE * (group.memory or 0))


def _largest_kind(gpus: Sequence[Device]) -> tuple[Device, ...]:
    """Return the cards of one model: the one whose cards have most memory between them.

    That leaves out a small card that only drives a display.
    """
    memory: Counter[str] = Counter()
    for gpu in gpus:
        memory[gpu.name] += gpu.memory
    return tuple(gpu for gpu in gpus if gpu.name == memory.most_common(1)[0][0])


def usable_for(devices: int, pool: Sequence[Device]) -> list[Device]:
    """Return the devices that a test which needs this many may be given.

    A process can use only one MIG slice, so slices serve only the tests that need one device.
    """
    return [device for device in pool if devices == 1 or not device.mig]


def most_for_one_test(group: HardwareSpec, pool: Sequence[Device]) -> tuple[Device, ...]:
    """Return the most devices of the pool that one test of this group can be given."""
    whole = usable_for(2, pool) or pool[:1]
    return tuple(whole[: group.devices])


def shortfall(group: HardwareSpec, machine: Machine) -> str | None:
    """Return why this machine lacks the group's hardware, or None if it has it."""
    if group.accelerator is None:
        return None
    devices = group.devices or 1
    if len(usable_for(devices, matching(group, machine))) >= devices:
        return None
    return f"{group.name} is {describe_group(group)}, and this machine has {describe(machine.gpus)}"


def describe_group(group: HardwareSpec) -> str:
    memory = f" ({show_size(group.memory)})" if group.memory else ""
    if group.is_as_found:
        return "the machine as found"
    if group.accelerator is None:
        return "CPU" + (f", {count_of(group.devices, 'core')}" if group.devices else "") + memory
    return f"{group.devices or 'any number'} x {group.accelerator}{memory}"


def describe(devices: Sequence[Device]) -> str:
    if devices and devices[0].vendor == "cpu":
        return count_of(len(devices), "CPU core")
    kinds = Counter(f"{device.name} ({show_size(device.memory)})" for device in devices)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def describe_demand(demand: Demand) -> str:
    memory = f" with {show_size(demand.memory)}" if demand.memory else ""
    return count_of(demand.devices, "device") + memory
