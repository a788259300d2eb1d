"""The one list of vendors, and the masks that confine a process to some of their devices.

A mask is an environment variable, such as CUDA_VISIBLE_DEVICES, that lists the devices which a
process can see. Nothing here does I/O. `nox -l` imports this module, so a vendor's module must
import its driver's binding only inside the function that calls it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nox_tiers.host.accelerators import amd, ascend, intel, nvidia, tpu
from nox_tiers.host.accelerators.vendor import CUDA_MASK, Vendor
from nox_tiers.host.machine import Device, Machine

# The keys are the values of Device.vendor. Where two vendors set one variable, the earlier wins.
VENDORS: Mapping[str, Vendor] = {
    "nvidia": nvidia,
    "amd": amd,
    "intel": intel,
    "ascend": ascend,
    "tpu": tpu,
}
_PROFILES = [vendor.PROFILE for vendor in VENDORS.values()]

# The masks that nox-tiers sets for a worker.
MASK_VARIABLES = tuple(dict.fromkeys(name for profile in _PROFILES for name in profile.masks))
# Every mask, including those that a worker only inherits. A project may not set any of them.
MASKS = (*MASK_VARIABLES, *(name for profile in _PROFILES for name in profile.outer_masks))
# A process that has one of these files open has started a driver, and cannot safely fork.
DRIVER_FILES = frozenset(file for profile in _PROFILES for file in profile.driver_files)
# These are the masks of the vendors that have no `driver_files`. We cannot tell whether a process
# has started their drivers, so we must assume that it has read these masks.
MASKS_READ_UNSEEN = frozenset(
    name for profile in _PROFILES if not profile.driver_files for name in profile.masks
)


def mask_for(machine: Machine, gpus: Sequence[Device]) -> dict[str, str]:
    """Return the variables that confine a process to `gpus`. With none, it sees no GPU."""
    if gpus and machine.declared:
        return _declared_mask(gpus)
    if gpus:
        to_mask = {gpu.vendor for gpu in machine.gpus}
    else:  # Even devices that were not detected, or not declared, must be hidden.
        to_mask = VENDORS.keys() - machine.absent_vendors
    mask: dict[str, str] = {}
    for name, vendor in VENDORS.items():
        if name in to_mask:
            mask = vendor.mask_for([gpu for gpu in gpus if gpu.vendor == name]) | mask
    return mask


def _declared_mask(gpus: Sequence[Device]) -> dict[str, str]:
    """Return the masks for devices that NOX_TIERS_DEVICES declares.

    CUDA_DEVICE_ORDER is left out, because a declaration does not say how its devices are counted.
    """
    mask = {CUDA_MASK: ",".join(gpu.label for gpu in gpus)}
    for name, vendor in VENDORS.items():
        if any(gpu.vendor == name for gpu in gpus):
            mask |= vendor.mask_for(gpus)
    return {name: value for name, value in mask.items() if name in MASK_VARIABLES}
