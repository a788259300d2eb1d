"""Finding out which devices this machine has, and how much of their memory is in use."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nox_tiers.host import cpu, slurm_job
from nox_tiers.host.accelerators import declared
from nox_tiers.host.accelerators.vendor import Unreadable, Vendor
from nox_tiers.host.accelerators.vendors import VENDORS
from nox_tiers.host.machine import Device, Machine, MemoryUse

# A mask is a variable such as CUDA_VISIBLE_DEVICES. It names no device if its first entry is
# neither an index nor an id, as with "", "-1" or "NoDevFiles".
_NAMES_A_DEVICE = re.compile(r"\s*(?:\+?[0-9]|GPU-|MIG-)")


def find_machine(environ: Mapping[str, str]) -> Machine:
    """Return the devices that a process with these variables may use."""
    memory, present = cpu.find_memory(), _present_vendors()
    is_declared = bool(environ.get(declared.VARIABLE, "").strip())
    if is_declared:
        gpus, notes = declared.find_gpus(environ)
        unreadable = ""
    else:
        gpus, notes, unreadable = _detect_gpus(present, environ)
    absent = tuple(name for name in VENDORS if name not in present)
    cores = cpu.find_cores(memory)
    if notes and not gpus and slurm_job.has_no_gpu(environ):
        notes = [slurm_job.NO_GPU]
    hosts = slurm_job.hosts(environ)
    return Machine(tuple(gpus), cores, memory, is_declared, tuple(notes), unreadable, absent, hosts)


def memory_in_use(machine: Machine) -> dict[str, MemoryUse]:
    """Return the memory in use on each GPU, by uuid. This is quick enough to be polled.

    It leaves out the vendors that can be asked only by running a program.
    """
    quick = {name: vendor for name, vendor in VENDORS.items() if not vendor.PROFILE.is_slow_to_ask}
    return _ask_for_memory(quick, machine)


def memory_in_use_slowly(machine: Machine) -> dict[str, MemoryUse]:
    """Return the use of every GPU, by uuid. Running a vendor's tool for it may take seconds."""
    return _ask_for_memory(VENDORS, machine)


def hiding_variables() -> set[str]:
    """Return the names of the variables that hide this host's GPUs from a worker that has none."""
    return {name for vendor in _present_vendors().values() for name in vendor.mask_for([])}


def _present_vendors() -> dict[str, Vendor]:
    return {name: vendor for name, vendor in VENDORS.items() if vendor.may_be_present()}


def _ask_for_memory(vendors: Mapping[str, Vendor], machine: Machine) -> dict[str, MemoryUse]:
    uses: dict[str, MemoryUse] = {}
    for name, vendor in vendors.items():
        if not machine.declared and (gpus := [gpu for gpu in machine.gpus if gpu.vendor == name]):
            uses |= vendor.memory_in_use(gpus)
    return uses


def _detect_gpus(
    present: Mapping[str, Vendor], environ: Mapping[str, str]
) -> tuple[list[Device], list[str], str]:
    """Return the GPUs, notes for the user, and the value for `Machine.unreadable`.

    A host whose GPUs cannot be read must not pass for a CPU host, where its GPU tests would skip.
    Two signs show such a host, whatever the vendor: a vendor raises `Unreadable`, or a mask names
    devices although none was found. Neither counts for a vendor whose GPUs the user has hidden.
    """
    gpus: list[Device] = []
    notes: list[str] = []
    unreadable = ""
    for vendor in present.values():
        try:
            its_gpus, its_notes = vendor.find_gpus(environ)
        except Unreadable as cause:
            notes.append(str(cause))
            if not _is_hidden(vendor, environ):
                unreadable = unreadable or str(cause)
        else:
            gpus += its_gpus
            notes += its_notes
    if cards := [gpu for gpu in gpus if not gpu.last_resort]:
        for gpu in gpus:
            if gpu.last_resort:
                notes.append(f"{gpu.name} is left out, because this host has better cards")
        return cards, notes, ""
    if gpus and not unreadable:  # An integrated GPU does not stand in for unreadable cards.
        return gpus, notes, ""
    return [], notes, unreadable or _unmet_mask(environ)


def _unmet_mask(environ: Mapping[str, str]) -> str:
    """On a host where no GPU was found, return a complaint if an inherited mask names some."""
    for vendor in VENDORS.values():
        for variable, mask in _masks_obeyed(vendor, environ).items():
            if _NAMES_A_DEVICE.match(mask) and not _is_hidden(vendor, environ):
                return f"{variable}={mask!r} names GPUs, but no driver on this host shows them"
    return ""


def _masks_obeyed(vendor: Vendor, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the inherited masks that this vendor's runtime would apply."""
    inner = [name for name in vendor.PROFILE.masks if name in environ][:1]
    outer = [name for name in vendor.PROFILE.outer_masks if name in environ]
    return {name: environ[name] for name in inner + outer}


def _is_hidden(vendor: Vendor, environ: Mapping[str, str]) -> bool:
    """Return whether an inherited mask hides all of this vendor's GPUs."""
    for variable, mask in _masks_obeyed(vendor, environ).items():
        # Intel needs a special value to hide its GPUs, because its empty mask shows them all.
        if special := vendor.mask_for([]).get(variable):
            if mask == special:
                return True
        elif not _NAMES_A_DEVICE.match(mask):
            return True
    return False
