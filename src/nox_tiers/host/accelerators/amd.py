"""AMD GPUs, read from the kernel's KFD topology, so that ROCm need not be installed."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nox_tiers.host.accelerators.vendor import (
    CUDA_MASK,
    Naming,
    Profile,
    Unreadable,
    entries_of,
    no_access,
    shortfall_notes,
)
from nox_tiers.host.machine import Device, MemoryUse
from nox_tiers.host.sysfs import text_of
from nox_tiers.units import count_of

ROCR_MASK = "ROCR_VISIBLE_DEVICES"  # we leave it as inherited; HIP's indices count within it

PROFILE = Profile(
    Naming(
        ("amd", "rocm"),
        r"radeon|instinct|mi\d+[a-z]*|gfx\w+",
        variants=(r"(?<=mi\d{3})[a-z]$",),  # an MI300X is an MI300
        implied={r"\bmi\d{3}x": ("oam",)},
    ),
    masks=("HIP_VISIBLE_DEVICES", CUDA_MASK),
    outer_masks=(ROCR_MASK,),
    settings=("GPU_DEVICE_ORDINAL",),
    driver_files=("/dev/kfd",),
)

_TOPOLOGY = "sys/devices/virtual/kfd/kfd/topology/nodes"
_NAME_LISTS = ("opt/amdgpu/share/libdrm/amdgpu.ids", "usr/share/libdrm/amdgpu.ids")
_VRAM_HEAPS = (1, 2)
# A uuid is this prefix and the GPU's render node. The GPU's own unique_id would not do: some GPUs
# have none, and partitions share one.
_UUID_PREFIX = "amd-"
_SPLIT_MODES = ("DPX", "TPX", "QPX", "CPX")
_PARTITION = " partition"  # the end of a partition's name
# Most Ryzen desktops have a small integrated GPU, on which nobody wants to run tests.
_INTEGRATED = re.compile(r"\bgfx(90[29c]|103[3567]|1103|115\d)\b")
# Product names by PCI device id, for containers whose libdrm is missing or older than the card.
_INSTINCT = {
    0x738C: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250X / MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    **dict.fromkeys((0x74A1, 0x74A9, 0x74B5, 0x74BD), "MI300X"),
    **dict.fromkeys((0x74A2, 0x74A8, 0x74B6), "MI308X"),
    **dict.fromkeys((0x74A5, 0x74B9), "MI325X"),
    **dict.fromkeys((0x75A0, 0x75B0), "MI350X"),
    **dict.fromkeys((0x75A3, 0x75B3), "MI355X"),
}


@dataclass(frozen=True)
class _Node:
    """One GPU, as the kernel's driver lists it."""

    render_node: str
    rocm_id: str  # the id that a mask may use for it, or "" if it has none
    name: str
    memory: int


def may_be_present() -> bool:
    """Return True, because under WSL ROCm finds GPUs that the topology does not show."""
    return True


def find_gpus(environ: Mapping[str, str], root: Path = Path("/")) -> tuple[list[Device], list[str]]:
    """Return the GPUs that both ROCR's and HIP's inherited masks show, and notes."""
    present = _read_topology(root)
    nodes = [node for node in present if _may_open(node, root)]
    if not nodes:
        _refuse_if_unreadable(present, root)
    notes = []
    if closed := len(present) - len(nodes):
        notes.append(
            f"{count_of(closed, 'AMD GPU')} left out: no access to /dev/kfd or the node in /dev/dri"
        )
    if nodes and ROCR_MASK in environ:
        nodes = _within_rocr_mask(nodes, environ[ROCR_MASK])
        notes += shortfall_notes(ROCR_MASK, environ[ROCR_MASK], len(nodes), "AMD")
    by_label = {str(index): node for index, node in enumerate(nodes)}
    if nodes and (variable := next((name for name in PROFILE.masks if name in environ), None)):
        by_label = _within_hip_mask(nodes, environ[variable])
        notes += shortfall_notes(variable, environ[variable], len(by_label), "AMD")
    return [
        Device(
            _UUID_PREFIX + node.render_node,
            label,
            node.name,
            "amd",
            node.memory,
            last_resort=bool(_INTEGRATED.search(node.name)),
        )
        for label, node in by_label.items()
    ], notes


def _refuse_if_unreadable(present: list[_Node], root: Path) -> None:
    """On a host where no AMD GPU can be used, raise `Unreadable` if /dev shows that it has some.

    The topology alone proves nothing, because a container without GPUs also sees the host's.
    """
    if not (root / "dev/kfd").exists():
        return
    if not any((root / _TOPOLOGY).glob("[0-9]*")):
        raise Unreadable(f"this host has /dev/kfd, but /{_TOPOLOGY} cannot be read")
    cards = [node for node in present if not _INTEGRATED.search(node.name)]
    if any((root / "dev/dri" / card.render_node).exists() for card in cards):
        raise no_access("AMD GPUs", "/dev/kfd or their files in /dev/dri")


def memory_in_use(gpus: Sequence[Device], root: Path = Path("/")) -> dict[str, MemoryUse]:
    """Return each GPU's use, by uuid.

    A partition is left out, because sysfs has only one figure for all the partitions of a card.
    """
    uses = {}
    for gpu in gpus:
        card = _card_folder(gpu.uuid.removeprefix(_UUID_PREFIX), root)
        used = text_of(card / "mem_info_vram_used")
        if used.isdecimal() and not gpu.name.endswith(_PARTITION):
            uses[gpu.uuid] = MemoryUse(int(used))
    return uses


def mask_for(gpus: Sequence[Device]) -> dict[str, str]:
    """Return HIP's and CUDA's masks with the same value, because Ray refuses two that differ."""
    return dict.fromkeys(PROFILE.masks, ",".join(gpu.label for gpu in gpus))


def pci_address_of(gpu: Device, root: Path = Path("/")) -> str:
    """Return the address that HIP gives a GPU. Its last digit numbers a card's partitions."""
    for facts in map(_properties, (root / _TOPOLOGY).glob("[0-9]*")):
        if gpu.uuid == f"{_UUID_PREFIX}renderD{facts.get('drm_render_minor')}":
            return f"{_card_address(facts)[:-1]}{facts.get('location_id', 0) & 7}"
    return gpu.uuid


def _within_rocr_mask(nodes: list[_Node], mask: str) -> list[_Node]:
    """Return the nodes that ROCR's mask shows. An invalid or repeated entry ends the list."""
    visible: list[_Node] = []
    for entry in entries_of(mask):
        node = _node_named(entry, nodes)
        if not node or node in visible:
            break
        visible.append(node)
    return visible


def _within_hip_mask(nodes: list[_Node], mask: str) -> dict[str, _Node]:
    """Return the nodes that HIP's mask shows, by their entry in it."""
    visible: dict[str, _Node] = {}
    for entry in mask.split(","):  # unlike ROCR, HIP allows no spaces and skips a repeat
        if not (node := _node_named(entry, nodes)):
            break
        if node not in visible.values():
            visible[entry] = node
    return visible


def _node_named(entry: str, nodes: list[_Node]) -> _Node | None:
    """Return the node that an index, or a unique prefix of an id, names in a mask."""
    is_id = len(entry) > len("GPU-")
    matches = [
        node
        for index, node in enumerate(nodes)
        if entry == str(index) or (is_id and node.rocm_id.lower().startswith(entry.lower()))
    ]
    return matches[0] if len(matches) == 1 else None


def _read_topology(root: Path) -> list[_Node]:
    folders = sorted((root / _TOPOLOGY).glob("[0-9]*"), key=lambda folder: int(folder.name))
    # A node with no SIMDs is a CPU, or a GPU that our cgroup may not read.
    gpus = {folder: facts for folder in folders if (facts := _properties(folder)).get("simd_count")}
    nodes_by_card = Counter(map(_card_address, gpus.values()))
    return [
        _read_node(folder, facts, nodes_by_card[_card_address(facts)], root)
        for folder, facts in gpus.items()
    ]


def _read_node(folder: Path, facts: Mapping[str, int], nodes_on_card: int, root: Path) -> _Node:
    render_node = f"renderD{facts.get('drm_render_minor')}"
    name = _product_name(facts.get("device_id", 0), _card_folder(render_node, root), root)
    if version := facts.get("gfx_target_version"):
        name += f" (gfx{version // 10000}{version // 100 % 100}{version % 100:x})"
    banks = map(_properties, folder.glob("mem_banks/*"))
    vram = [bank for bank in banks if bank.get("heap_type") in _VRAM_HEAPS]
    memory = sum(bank.get("size_in_bytes", 0) for bank in vram)

    # Find the card by its PCI address, because only its first partition has a render node that
    # leads to it.
    card = root / "sys/bus/pci/devices" / _card_address(facts)
    mode = text_of(card / "current_compute_partition")
    if mode in _SPLIT_MODES or (not mode and nodes_on_card > 1 and facts.get("num_xcc")):
        name = f"{name} {mode}".rstrip() + _PARTITION
        # Partitions that share the card's memory may each report all of it, so divide it.
        total = text_of(card / "mem_info_vram_total")
        if total.isdecimal() and int(total) >= memory:
            memory = min(memory or int(total), int(total) // nodes_on_card)
    rocm_id = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else ""
    return _Node(render_node, rocm_id, name, memory)


def _card_address(facts: Mapping[str, int]) -> str:
    """Return the PCI address of the card that a node belongs to.

    The low three bits of `location_id`, normally the PCI function, number the card's partitions.
    """
    bus, slot = divmod(facts.get("location_id", 0) >> 3, 32)
    return f"{facts.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0"


def _product_name(device_id: int, card: Path, root: Path) -> str:
    if device_id in _INSTINCT:
        return f"AMD Instinct {_INSTINCT[device_id]}"
    revision = text_of(card / "revision").removeprefix("0x")
    row = re.compile(rf"^{device_id:04x},\s*{revision},\s*(.+)$", re.IGNORECASE | re.MULTILINE)
    for name_list in _NAME_LISTS:
        if match := row.search(text_of(root / name_list)):
            return match[1]
    return text_of(card / "product_name") or "AMD GPU"


def _may_open(node: _Node, root: Path) -> bool:
    """Return whether this process may use a GPU.

    A container's sysfs shows all of the host's GPUs, but ROCm counts only those that it can open.
    """
    files = (root / "dev/kfd", root / "dev/dri" / node.render_node)
    return all(os.access(file, os.R_OK | os.W_OK) for file in files)


def _card_folder(render_node: str, root: Path) -> Path:
    return root / "sys/class/drm" / render_node / "device"


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", text_of(folder / "properties"), re.MULTILINE)
    return {name: int(number) for name, number in pairs}
