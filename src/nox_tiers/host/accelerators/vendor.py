"""The interface of a vendor's module, and helpers that several vendors share."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from nox_tiers.host.cpu import find_memory
from nox_tiers.host.machine import Device, MemoryUse
from nox_tiers.units import count_of

BROKEN_DRIVER = "driver is installed but does not work"  # `devices --check` fails on such a note
CUDA_MASK = "CUDA_VISIBLE_DEVICES"  # AMD's runtime reads it too, and declared devices get it
WHOLE_HOST = "all"  # the label of the one device that `whole_host` makes
_TOOL_SECONDS = 30


class Naming(NamedTuple):
    """How to recognise the names of a vendor's devices. Everything here is in lower case."""

    own_names: tuple[str, ...]  # words that mean any device of this vendor, such as "amd"
    words: str  # a pattern for other words that only this vendor's devices have, such as "radeon"
    # Patterns for an ending that may be left off, so that an MI300X also counts as an MI300.
    variants: tuple[str, ...] = ()
    # Details that the driver's name for a device omits. Each key is a pattern for such names, and
    # its value lists the details: an "H100 80GB HBM3" is also an SXM5.
    implied: Mapping[str, tuple[str, ...]] = {}


class Profile(NamedTuple):
    """The facts about a vendor that are the same on every host."""

    naming: Naming
    # The variables that `mask_for` sets. The runtime obeys only the first of them that is set.
    masks: tuple[str, ...] = ()
    # Masks that the runtime applies before those in `masks`. Workers inherit them unchanged.
    outer_masks: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # other variables that choose devices, for `devices --check`
    driver_files: tuple[str, ...] = ()  # files that a process opens when it starts the driver
    is_slow_to_ask: bool = False  # whether `memory_in_use` has to start a process


class Vendor(Protocol):
    """The names that each vendor's module defines."""

    PROFILE: Profile

    def may_be_present(self) -> bool:
        """Return False if the host surely has none of its devices. Every run asks, so be quick."""

    def find_gpus(self, environ: Mapping[str, str]) -> tuple[list[Device], list[str]]:
        """Return the GPUs that the inherited masks show, and notes for the user on any others.

        Raise `Unreadable` if the host has GPUs of this vendor, but none can be read or used.
        """

    def memory_in_use(self, gpus: Sequence[Device]) -> dict[str, MemoryUse]:
        """Return each GPU's present use, by uuid. A GPU whose use is unknown is left out."""

    def mask_for(self, gpus: Sequence[Device]) -> dict[str, str]:
        """Return variables that hide all of this vendor's devices but `gpus`. Do no I/O."""


class Unreadable(Exception):
    """The host has devices that cannot be read. The message says why."""


def no_access(devices: str, files: str) -> Unreadable:
    return Unreadable(
        f"this host has {devices}, but this user may not open {files}; "
        "join the group that owns those files"
    )


def entries_of(mask: str) -> list[str]:
    """Split a mask such as "0, 2," into its entries."""
    return [entry.strip() for entry in mask.rstrip(", ").split(",")] if mask.strip() else []


def ascending_mask(variable: str, gpus: Sequence[Device]) -> dict[str, str]:
    """Return a mask that lists `gpus` in numeric order. The whole host needs no mask."""
    labels = sorted((gpu.label for gpu in gpus), key=lambda label: (len(label), label))
    return {} if WHOLE_HOST in labels else {variable: ",".join(labels)}


def shortfall_notes(variable: str, mask: str, selected: int, kind: str) -> list[str]:
    """Return a note if a mask lists more GPUs than it selects.

    The runtimes drop a bad entry silently, so the user would not otherwise know.
    """
    if not selected:
        return [f"{variable}={mask!r} hides every {kind} GPU"]
    if selected < (listed := len(entries_of(mask))):
        return [f"{variable}={mask!r} selects {count_of(selected, kind + ' GPU')}, not {listed}"]
    return []


def whole_host(vendor: str, name: str, cause: str) -> tuple[list[Device], list[str]]:
    """Return one device that stands for all of a vendor's, and a note that gives the cause.

    Their memory is not known, so the device is given the size of the RAM.
    """
    uuid, memory = f"{vendor}-{WHOLE_HOST}", find_memory()
    device = Device(uuid, WHOLE_HOST, name, vendor, memory, shareable=False, last_resort=True)
    return [device], [f"every {name} here counts as one device, for one worker at a time: {cause}"]


def output_of(command: Sequence[str], environ: Mapping[str, str], *folders: str) -> str:
    """Run a vendor's tool and return its output, or raise `Unreadable`.

    The tool is looked for on the PATH, and then in `folders`.
    """
    path = ":".join(filter(None, (environ.get("PATH"), *folders)))
    if not (program := shutil.which(command[0], path=path)):
        raise Unreadable(f"{command[0]} is not on the PATH")
    shown = f"`{' '.join(command)}`"
    try:
        process = subprocess.run(
            [program, *command[1:]],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TOOL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unreadable(f"{shown} did not answer in {_TOOL_SECONDS} s") from None
    except OSError as error:
        raise Unreadable(f"{shown} did not start ({error.strerror})") from None
    if process.returncode:
        reason = (process.stderr.strip() or process.stdout.strip()).partition("\n")[0][:200]
        raise Unreadable(f"{shown} failed ({reason or f'status {process.returncode}'})")
    return process.stdout
