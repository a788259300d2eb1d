"""Huawei's Ascend NPUs, read from the table that `npu-smi info` prints.

A chip's label is its place among the chips that this container has. The ids in the table cannot be
used in a mask: they are the host's, and may have gaps.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nox_tiers.host.accelerators.vendor import (
    Naming,
    Profile,
    Unreadable,
    ascending_mask,
    no_access,
    output_of,
    shortfall_notes,
    whole_host,
)
from nox_tiers.host.machine import Device, MemoryUse
from nox_tiers.units import GIB, count_of, show_size

_MASK = "ASCEND_RT_VISIBLE_DEVICES"

PROFILE = Profile(
    Naming(
        ("ascend", "huawei", "npu"),
        r"ascend\d\w*|[39]10[abcp]\w*",
        # A 910B3 is a 910B, and also a 910.
        variants=(r"(?<=\d{3}[a-z])\d\w*$", r"(?<=\d{3})[a-z]\w*$"),
    ),
    masks=(_MASK,),
    is_slow_to_ask=True,
)

_TOOL_FOLDERS = ("/usr/local/sbin", "/usr/local/Ascend/driver/tools")
# The table counts the driver's own memory as used, which is up to 3.4 GiB of an idle chip.
_DRIVERS_SHARE = 4 * GIB
_MIB = 1 << 20
# The table has two lines for each chip. The last "used / total" on them is the chip's HBM if it has
# any, and otherwise its other memory.
_CHIP = (
    r"^\| *(?P<card>\d+) +(?:Ascend)?(?P<model>\w[^|\n]*?) *\|.*\n"
    r"\| *(?P<chip>\d+)[ \d]*\| *(?P<bus>[\da-fA-F:.]{7,}|NA) *\|"
    r".*?(?P<used>\d+) */ *(?P<total>[1-9]\d*) *\| *$"
)
_PROCESS = r"^\| *(\d+) +(\d+) *\| *(\d+) *\|[^|\n]*\| *(\d+) *\|"


class _Chip(NamedTuple):
    uuid: str
    name: str
    memory: int
    use: MemoryUse


def may_be_present(root: Path = Path("/")) -> bool:
    return (root / "dev/davinci_manager").exists()


def find_gpus(environ: Mapping[str, str], root: Path = Path("/")) -> tuple[list[Device], list[str]]:
    if not (files := list((root / "dev").glob("davinci[0-9]*"))):
        return [], []
    if not all(os.access(file, os.R_OK | os.W_OK) for file in files):
        raise no_access("Ascend NPUs", "/dev/davinci*")
    indices, notes = _within_mask(environ.get(_MASK), len(files))
    if not indices:
        return [], notes
    try:
        chips = _read_chips(environ)
        if len(chips) != len(files):
            listed = count_of(len(chips), "chip")
            raise Unreadable(f"`npu-smi info` shows {listed}, and /dev has {len(files)}")
    except Unreadable as cause:
        remedy = "fix that, or declare them, as in NOX_TIERS_DEVICES='8xAscend 910B:64GiB'"
        return whole_host("ascend", "Ascend NPU", f"{cause}; {remedy}")
    return [
        Device(chips[index].uuid, str(index), chips[index].name, "ascend", chips[index].memory)
        for index in indices
    ], notes


def memory_in_use(gpus: Sequence[Device]) -> dict[str, MemoryUse]:
    try:
        chips = _read_chips(os.environ)
    except Unreadable:
        return {}
    return {chip.uuid: chip.use for chip in chips if any(gpu.uuid == chip.uuid for gpu in gpus)}


def mask_for(gpus: Sequence[Device]) -> dict[str, str]:
    """Return the mask in ascending order, because any other order hides every chip."""
    return ascending_mask(_MASK, gpus)


def _within_mask(mask: str | None, count: int) -> tuple[list[int], list[str]]:
    """Return the indices that an inherited mask shows, and notes.

    An invalid entry ends the list, and a list that does not ascend hides every chip.
    """
    if mask is None:
        return list(range(count)), []
    indices: list[int] = []
    for entry in mask.split(",")[:count]:
        if not re.fullmatch(r"[0-9]{1,9}", entry) or int(entry) >= count:
            break
        indices.append(int(entry))
    if indices != sorted(set(indices)):
        indices = []
    remedy = f"; it takes ascending numbers below {count}, with no spaces" if mask else ""
    return indices, [note + remedy for note in shortfall_notes(_MASK, mask, len(indices), "Ascend")]


def _read_chips(environ: Mapping[str, str]) -> list[_Chip]:
    unmasked = {name: value for name, value in environ.items() if name != _MASK}
    table = output_of(("npu-smi", "info"), unmasked, *_TOOL_FOLDERS)
    processes = re.findall(_PROCESS, table, re.MULTILINE)
    chips = []
    for row in re.finditer(_CHIP, table, re.MULTILINE):
        by_pid = {
            pid: int(size) * _MIB
            for card, chip, pid, size in processes
            if (card, chip) == (row["card"], row["chip"])
        }
        used = max(sum(by_pid.values()), int(row["used"]) * _MIB - _DRIVERS_SHARE)
        holders = tuple(f"pid {pid} ({show_size(size)})" for pid, size in by_pid.items())
        # Two chips may share an address, and a board that is on no bus has none.
        uuid = f"ascend-{row['card'] if row['bus'] == 'NA' else row['bus'].lower()}-{row['chip']}"
        memory = int(row["total"]) * _MIB
        chips.append(_Chip(uuid, f"Ascend {row['model']}", memory, MemoryUse(used, holders)))
    return chips
