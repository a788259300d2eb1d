"""NVIDIA GPUs and MIG instances, read through NVML. CUDA is never started in this process.

A card's label is its place on the PCI bus, and `mask_for` makes CUDA count the same way. Labels are
UUIDs only where CUDA's numbering cannot be predicted, because vLLM accepts only integers in a mask.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from nox_tiers.host.accelerators.nvml import Nvml
from nox_tiers.host.accelerators.vendor import (
    BROKEN_DRIVER,
    CUDA_MASK,
    Naming,
    Profile,
    Unreadable,
    entries_of,
    shortfall_notes,
)
from nox_tiers.host.cpu import find_memory
from nox_tiers.host.machine import Device, MemoryUse
from nox_tiers.host.sysfs import text_of
from nox_tiers.units import show_size

_CUDA_ORDER = "CUDA_DEVICE_ORDER"
_NO_OTHER_FORM = r"(?!.*\b(?:pcie|nvl|cnx|\d+c)\b)"  # "80C" is a virtual GPU on a PCIe card

PROFILE = Profile(
    # Unlike AMD's, this has no `variants`: a last letter makes another product, so an L40S must not
    # count as an L40.
    Naming(
        ("nvidia", "cuda"),
        r"geforce|tesla|quadro|titan|[rg]tx\w*|(?:g[bh]|[abhlptv])\d+[a-z]?|[2-5]0[5-9]0",
        implied={
            rf"\bh(?:20|[128]00)\b{_NO_OTHER_FORM}": ("sxm5",),
            rf"\bb[123]00\b{_NO_OTHER_FORM}": ("sxm6",),
        },
    ),
    # CUDA_DEVICE_ORDER does not count as a mask, because many a conftest sets it just as we do.
    masks=(CUDA_MASK,),
    settings=(_CUDA_ORDER, "CUDA_MPS_PIPE_DIRECTORY"),
    driver_files=("/dev/nvidia-uvm",),  # NVML, which is safe to fork, does not open it
)

_BUS_ORDER = "PCI_BUS_ID"
_MPS_FOLDER = "/tmp/nvidia-mps"  # CUDA's default
_DEVICE_FILES = Path("/dev")
_UNIX_SOCKETS = Path("/proc/net/unix")
_NUMA_NODES = Path("/sys/devices/system/node")
_SUPERCHIP = re.compile(r"\bG[HB]\d{3}\b")  # Linux may manage such a card's memory itself
_INDEX = re.compile(r"\+?0*([0-9]+)")  # CUDA ignores what follows the digits: "1abc" is 1
_CUDA_START_SECONDS = 60


@dataclass(frozen=True)
class _Card:
    """One physical GPU, with the devices that it offers."""

    uuid: str
    name: str
    bus_address: tuple[int, ...]
    mig: bool
    devices: tuple[Device, ...]  # the card itself or its MIG instances, labelled by UUID
    old_mig_ids: Mapping[str, str]  # each instance's UUID, by "MIG-GPU-<uuid>/<gi>/<ci>"


def may_be_present() -> bool:
    """Return True, because only NVML can tell."""
    return True


def find_gpus(environ: Mapping[str, str]) -> tuple[list[Device], list[str]]:
    nvml = Nvml()
    try:
        _start(nvml)
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        has_no_library = isinstance(error, nvml.NVMLError_LibraryNotFound)
        has_no_driver = has_no_library or isinstance(error, nvml.NVMLError_DriverNotLoaded)
        if not has_no_driver or any(_DEVICE_FILES.glob("nvidia[0-9]*")):
            raise _unreadable(error) from None
        return [], [] if has_no_library else [f"the NVIDIA {BROKEN_DRIVER}: {error}"]
    cards: list[_Card] = []
    notes: list[str] = []
    for index in range(count):
        try:
            cards.append(_read_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index), notes))
        except nvml.NVMLError as error:
            notes.append(f"NVIDIA GPU {index} is left out: {error}")
    cards.sort(key=lambda card: card.bus_address)
    if not cards:
        if count:
            raise _unreadable("; ".join(notes))
        return [], []
    visible = _visible(cards, len(cards) == count, environ, notes)
    usable = _apply_compute_modes(nvml, visible, environ, notes)
    if visible and not usable:
        raise Unreadable("; ".join(notes))
    return _with_links(nvml, usable), notes


def _unreadable(cause: object) -> Unreadable:
    return Unreadable(f"this host has NVIDIA GPUs, but NVML cannot read them: {cause}")


def memory_in_use(gpus: Sequence[Device]) -> dict[str, MemoryUse]:
    nvml = Nvml()
    return {gpu.uuid: use for gpu in gpus if (use := _use_of(nvml, gpu))}


def mask_for(gpus: Sequence[Device]) -> dict[str, str]:
    mask = {CUDA_MASK: ",".join(gpu.label for gpu in gpus)}
    return mask | {_CUDA_ORDER: _BUS_ORDER} if gpus else mask


# Reading how much memory is in use.


def _use_of(nvml: Nvml, gpu: Device) -> MemoryUse | None:
    """Return how much of a GPU's memory is in use and by whom, or None if NVML cannot tell."""
    try:
        _start(nvml)
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        memory = _memory(nvml, handle)
    except nvml.NVMLError_GpuIsLost:
        return MemoryUse(gpu.memory, ("no process: the driver has lost it, and it needs a reset",))
    except nvml.NVMLError:
        return None
    cached = _page_cache(nvml, handle) if _SUPERCHIP.search(gpu.name) else 0
    used = max(0, memory[1] - cached) if memory and cached is not None else None
    if (processes := _processes_on(nvml, handle)) is None:
        return None if used is None else MemoryUse(used)
    holders = []
    for process in processes:
        size = f" ({show_size(process.usedGpuMemory)})" if process.usedGpuMemory else ""
        holders.append(f"pid {process.pid}{size}")
    if used is None or cached:
        used = max(used or 0, sum(process.usedGpuMemory or 0 for process in processes))
    return MemoryUse(used, tuple(holders))


def _processes_on(nvml: Nvml, handle: object) -> list[Any] | None:
    for version in ("", "_v2"):  # an old driver lacks the binding's latest call
        with suppress(nvml.NVMLError):
            return list(getattr(nvml, f"nvmlDeviceGetComputeRunningProcesses{version}")(handle))
    return None


def _page_cache(nvml: Nvml, handle: object) -> int | None:
    """Return the bytes of files that Linux caches in a card's memory, or None if unknown.

    NVML counts those bytes as used, although Linux frees them on demand.
    """
    try:
        node = nvml.nvmlDeviceGetNumaNodeId(handle)
    except nvml.NVMLError_NotSupported:
        return 0  # the driver manages this memory itself
    except nvml.NVMLError:  # the driver or the binding is too old to tell
        return None
    meminfo = text_of(_NUMA_NODES / f"node{node}/meminfo")
    sizes = re.findall(r"(?:Active|Inactive)\(file\): +(\d+) kB", meminfo)
    return sum(map(int, sizes)) * 1024 if sizes else None


# Reading the cards from NVML.


def _start(nvml: Nvml) -> None:
    """Start NVML unless it is running. It is never shut down, because a start can take seconds."""
    try:
        nvml.nvmlDeviceGetCount()
    except nvml.NVMLError_Uninitialized:
        nvml.nvmlInit()


def _read_card(nvml: Nvml, handle: object, notes: list[str]) -> _Card:
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    address: tuple[int, ...] = ()
    with suppress(nvml.NVMLError):  # without an address, NVML's order is kept
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        address = (pci.domain, pci.bus, pci.device)
    mig = False
    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        mig = nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    if not mig:
        if not (memory := _memory(nvml, handle)):
            notes.append(f"{name} reports no memory of its own, so it is taken to share the RAM")
        whole = Device(uuid, uuid, name, "nvidia", memory[0] if memory else find_memory())
        return _Card(uuid, name, address, mig, (whole,), {})
    instances = dict(_read_instances(nvml, handle, uuid, name))
    if not instances:
        notes.append(f"{name} {uuid} is in MIG mode, and has no instance that we may use")
    old_ids = {old_id: instance.uuid for old_id, instance in instances.items()}
    return _Card(uuid, name, address, mig, tuple(instances.values()), old_ids)


def _read_instances(
    nvml: Nvml, card: object, card_uuid: str, card_name: str
) -> Iterator[tuple[str, Device]]:
    """Yield (the id that older drivers gave it, the device) for each MIG instance of a card."""
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
        except (nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            continue  # the slot is empty, or belongs to another container
        if memory := _memory(nvml, handle):
            uuid = nvml.nvmlDeviceGetUUID(handle)
            profile = nvml.nvmlDeviceGetName(handle).partition("MIG")[2]
            ids = nvml.nvmlDeviceGetGpuInstanceId, nvml.nvmlDeviceGetComputeInstanceId
            yield (
                "/".join([f"MIG-{card_uuid}", *(str(get_id(handle)) for get_id in ids)]),
                Device(uuid, uuid, f"{card_name} MIG{profile}", "nvidia", memory[0], mig=True),
            )


def _memory(nvml: Nvml, handle: object) -> tuple[int, int] | None:
    """Return the total and the used bytes, or None for a GPU that shares the host's RAM."""
    # Prefer version 2 of the call, because version 1 counts the driver's own reserve as used. An
    # old binding has only version 1.
    with suppress(nvml.NVMLError, AttributeError):
        info = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        return (info.total - info.reserved, info.used) if info.total else None
    with suppress(nvml.NVMLError_NotSupported):
        info = nvml.nvmlDeviceGetMemoryInfo(handle)
        return (info.total, info.used) if info.total else None
    return None


def _apply_compute_modes(
    nvml: Nvml, gpus: list[Device], environ: Mapping[str, str], notes: list[str]
) -> list[Device]:
    """Drop the cards whose compute mode is prohibited, and mark exclusive ones as not shareable.

    Call this after labelling the cards, because CUDA counts a prohibited card too.
    """
    modes = {gpu: _compute_mode(nvml, gpu) for gpu in gpus}
    prohibited = [gpu for gpu in gpus if modes[gpu] == nvml.NVML_COMPUTEMODE_PROHIBITED]
    exclusive = [gpu for gpu in gpus if modes[gpu] == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS]
    if gpus and (control := _mps_socket(environ)):
        notes.append(
            f"MPS is set up in {control.parent}: a test that crashes or is killed may "
            "fail others on its card. If its daemon has only some cards, list their UUIDs in "
            + CUDA_MASK
        )
        # A live MPS daemon lets workers share an exclusive card, because its server is then the
        # card's only process. A dead daemon leaves its socket's file behind, so look for a
        # listener.
        if any(line.endswith(f" {control}") for line in text_of(_UNIX_SOCKETS).splitlines()):
            exclusive = []
    if prohibited:
        notes.append(_mode_note(prohibited, "is left out: its compute mode is prohibited"))
    if exclusive:
        notes.append(_mode_note(exclusive, "is not shared: its compute mode is exclusive"))
    return [replace(gpu, shareable=gpu not in exclusive) for gpu in gpus if gpu not in prohibited]


def _mode_note(gpus: list[Device], effect: str) -> str:
    labels = ",".join(gpu.label for gpu in gpus)
    return f"NVIDIA GPU {labels} {effect}; `nvidia-smi -c DEFAULT` changes that"


def _compute_mode(nvml: Nvml, gpu: Device) -> int | None:
    with suppress(nvml.NVMLError):  # a MIG instance has none
        return int(nvml.nvmlDeviceGetComputeMode(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)))
    return None


def _mps_socket(environ: Mapping[str, str]) -> Path | None:
    """Return the socket through which CUDA would join an MPS daemon, if there is one."""
    control = Path(environ.get("CUDA_MPS_PIPE_DIRECTORY", _MPS_FOLDER), "control")
    return control if os.access(control, os.F_OK) else None


def _with_links(nvml: Nvml, gpus: list[Device]) -> list[Device]:
    """Return the GPUs with `linked` filled in from their NVLink connections."""
    pairs = list(combinations([gpu.uuid for gpu in gpus if not gpu.mig], 2))
    joined = [pair for pair in pairs if _has_nvlink(nvml, pair)]
    if joined == pairs:  # all are joined, as by a switch, so any choice is as good
        return gpus
    links = sorted([*joined, *((other, one) for one, other in joined)])
    return [
        replace(gpu, linked=tuple(other for one, other in links if one == gpu.uuid)) for gpu in gpus
    ]


def _has_nvlink(nvml: Nvml, uuids: tuple[str, str]) -> bool:
    with suppress(nvml.NVMLError):
        one, other = map(nvml.nvmlDeviceGetHandleByUUID, uuids)
        status = nvml.nvmlDeviceGetP2PStatus(one, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)
    return False


# Working out which of the cards CUDA would show under the inherited mask.


def _visible(
    cards: list[_Card], all_read: bool, environ: Mapping[str, str], notes: list[str]
) -> list[Device]:
    """Return the devices that the inherited mask shows, in its order, with their final labels.

    `all_read` is False if NVML failed on some card, which makes the others' indices uncertain.
    """
    gpus = [gpu for card in cards for gpu in card.devices]
    # MIG makes indices uncertain, unless a container was given just one instance, which is 0.
    has_sure_indices = all_read and (
        len(cards) == len(gpus) == 1 or not any(card.mig for card in cards)
    )
    mask = environ.get(CUDA_MASK)
    entries = entries_of(mask or "")
    by_uuid = (mask or "").lstrip().startswith(("GPU-", "MIG-"))
    # Under MPS (NVIDIA's Multi-Process Service), an index counts only the cards that the MPS daemon
    # has. So if the inherited mask lists UUIDs, workers must get UUIDs too.
    if has_sure_indices and not (by_uuid and len(gpus) > 1 and _mps_socket(environ)):
        gpus = [replace(gpu, label=str(index)) for index, gpu in enumerate(gpus)]
    elif not by_uuid and not all(gpu.mig for gpu in gpus):
        notes.append(
            f"workers get UUIDs in {CUDA_MASK}, because CUDA's numbering cannot be predicted "
            "while a card is in MIG mode or cannot be read"
        )
    if mask is None:
        return gpus

    if by_uuid:
        same_kind = entries[0][: len("GPU-")]
        uuids = _uuids_in(entries, lambda entry: _uuid_named(entry, same_kind, cards))
        notes += shortfall_notes(CUDA_MASK, mask, len(uuids), "NVIDIA")
    else:
        by_index = {
            str(index): card.devices[0].uuid for index, card in enumerate(cards) if card.devices
        }
        uuids = _uuids_in(entries, lambda entry: by_index.get(_index_in(entry)))
        # CUDA's order does not matter if there is one card, or if the mask names them all.
        names_all = has_sure_indices and len(uuids) == len(cards)
        any_order_will_do = all_read and (len(cards) == 1 or names_all)
        # CUDA's default order, fastest first, leaves cards of one kind in bus order.
        in_our_order = environ.get(_CUDA_ORDER) == _BUS_ORDER
        in_bus_order = in_our_order or len({card.name for card in cards}) == 1
        is_certain = any_order_will_do or (has_sure_indices and in_bus_order)
        if _index_in(mask.strip()) and not is_certain:
            gpus = _as_cuda_sees(gpus, environ, notes)
            uuids = [gpu.uuid for gpu in gpus]
        else:
            notes += shortfall_notes(CUDA_MASK, mask, len(uuids), "NVIDIA")
        if len(uuids) == len(entries) == 1 and (in_our_order or any_order_will_do):
            # A single inherited index names the same device in a worker, so pass it on as it is.
            gpus = [replace(gpu, label=_index_in(entries[0])) for gpu in gpus]
    return [gpu for uuid in uuids for gpu in gpus if gpu.uuid == uuid]


def _uuids_in(entries: list[str], uuid_of: Callable[[str], str | None]) -> list[str]:
    """Return the UUIDs that a mask's entries name, by CUDA's rules.

    An invalid entry ends the list, and a repeated entry hides every device.
    """
    uuids: list[str] = []
    for entry in entries:
        if not (uuid := uuid_of(entry)):
            break
        if uuid in uuids:
            return []
        uuids.append(uuid)
    return uuids


def _index_in(entry: str) -> str:
    return match[1] if (match := _INDEX.match(entry)) else ""


def _uuid_named(entry: str, kind: str, cards: list[_Card]) -> str | None:
    """Return the device that a UUID, or any unique prefix of one, names in a mask.

    The UUID of a card in MIG mode names its first instance. An entry is invalid unless it is of the
    same `kind`, "GPU-" or "MIG-", as the mask's first.
    """
    matches = {gpu.uuid for card in cards for gpu in card.devices if gpu.uuid.startswith(entry)}
    for card in cards:
        if card.devices and card.uuid.startswith(entry):
            matches.add(card.devices[0].uuid)
        if entry in card.old_mig_ids:
            matches.add(card.old_mig_ids[entry])
    return matches.pop() if len(matches) == 1 and entry.startswith(kind) else None


def _as_cuda_sees(gpus: list[Device], environ: Mapping[str, str], notes: list[str]) -> list[Device]:
    """Ask CUDA, in a child process, which cards the integers in the inherited mask mean."""
    inherited = f"{CUDA_MASK}={environ[CUDA_MASK]!r} counts in an order that only CUDA knows"
    try:
        uuids = subprocess.run(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("drivers.py"))],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CUDA_START_SECONDS,
            check=True,
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        raise Unreadable(
            f"{inherited}, and CUDA did not answer, so no NVIDIA GPU is used; "
            "list UUIDs from `nvidia-smi -L` in it instead"
        ) from None
    visible = [gpu for uuid in uuids for gpu in gpus if gpu.uuid.endswith(uuid)]
    labels = ",".join(gpu.label for gpu in visible) or "no GPU"
    notes.append(f"{inherited}; CUDA was asked, and in nvidia-smi's numbering that is {labels}")
    return visible
