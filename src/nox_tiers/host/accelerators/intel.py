"""Intel's discrete GPUs, read from `xpu-smi discovery`.

A label is Level Zero's index. Level Zero numbers the tiles of the cards that can be opened, in PCI
order, and puts an integrated GPU last. We never use an integrated GPU, because most laptops have
one.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nox_tiers.host.accelerators.vendor import (
    Naming,
    Profile,
    Unreadable,
    ascending_mask,
    entries_of,
    no_access,
    output_of,
    shortfall_notes,
    whole_host,
)
from nox_tiers.host.machine import Device, MemoryUse
from nox_tiers.host.sysfs import text_of
from nox_tiers.units import count_of

_MASK = "ZE_AFFINITY_MASK"
_NO_DEVICE = "9999"  # an empty mask shows every device, but an index past the last shows none
_SELECTOR = "ONEAPI_DEVICE_SELECTOR"  # it picks among the devices that the mask shows
_INTEL = "0x8086"
_INTEGRATED = "0000:00:02."  # an integrated GPU's PCI address always begins like this

PROFILE = Profile(
    Naming(("intel", "xpu"), r"arc|flex"),
    masks=(_MASK,),
    settings=("ZE_FLAT_DEVICE_HIERARCHY", _SELECTOR),
    is_slow_to_ask=True,
)


class _Card(NamedTuple):
    address: str
    name: str
    memory: int
    tiles: int
    free: int | None


def may_be_present(root: Path = Path("/")) -> bool:
    return bool(_render_nodes(root))


def find_gpus(environ: Mapping[str, str], root: Path = Path("/")) -> tuple[list[Device], list[str]]:
    nodes = _render_nodes(root)
    usable = [address for address, node in nodes.items() if os.access(node, os.R_OK | os.W_OK)]
    notes = []
    if closed := sum(_is_discrete(address) and address not in usable for address in nodes):
        notes.append(f"{count_of(closed, 'Intel GPU')} left out: no access to the node in /dev/dri")
    if environ.get(_MASK) == _NO_DEVICE:
        return [], shortfall_notes(_MASK, _NO_DEVICE, 0, "Intel")
    if not any(map(_is_discrete, usable)):
        if closed:
            raise no_access("Intel GPUs", "their files in /dev/dri")
        return [], notes
    try:
        gpus = _devices_in_order(usable, environ)
    except Unreadable as cause:
        remedy = "fix that, or declare them, as in NOX_TIERS_DEVICES='2xArc B580:12GiB'"
        gpus, fallback_notes = whole_host("intel", "Intel GPU", f"{cause}; {remedy}")
        return gpus, notes + fallback_notes
    if (mask := environ.get(_MASK, "")) not in ("", "default"):
        # Level Zero skips an invalid entry, and ignores the order of the entries.
        wanted = {entry.lstrip("0") or entry[:1] for entry in entries_of(mask)}
        gpus = [gpu for gpu in gpus if gpu.label in wanted]
        notes += shortfall_notes(_MASK, mask, len(gpus), "Intel")
    return gpus, notes


def memory_in_use(gpus: Sequence[Device]) -> dict[str, MemoryUse]:
    """Return each GPU's use, by uuid.

    A card with several tiles is left out, because the tool does not say which tile is in use.
    """
    try:
        cards = _read_cards(os.environ)
    except Unreadable:
        return {}
    uses = {
        _uuid(card, 0): MemoryUse(max(0, card.memory - card.free))
        for card in cards
        if card.tiles == 1 and card.free is not None
    }
    return {gpu.uuid: uses[gpu.uuid] for gpu in gpus if gpu.uuid in uses}


def mask_for(gpus: Sequence[Device]) -> dict[str, str]:
    return ascending_mask(_MASK, gpus) if gpus else {_MASK: _NO_DEVICE}


def _render_nodes(root: Path) -> dict[str, Path]:
    """Return the files in /dev/dri that belong to Intel GPUs, by PCI address.

    This starts from /dev, because a container's sysfs also shows the GPUs that it was not given.
    """
    nodes = {}
    for node in (root / "dev/dri").glob("renderD*"):
        device = root / "sys/class/drm" / node.name / "device"
        if text_of(device / "vendor") == _INTEL:
            nodes[device.resolve().name] = node
    return nodes


def _is_discrete(address: str) -> bool:
    return not address.startswith(_INTEGRATED)


def _uuid(card: _Card, tile: int) -> str:
    return f"intel-{card.address}-{tile}"


def _devices_in_order(usable: list[str], environ: Mapping[str, str]) -> list[Device]:
    """Return the discrete GPUs at the `usable` addresses, numbered as Level Zero numbers them."""
    by_card = environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    if re.search(r"\d", environ.get(_SELECTOR, "")):
        raise Unreadable(f"{_SELECTOR} picks devices by number; use {_MASK} for that")
    if by_card and "." in environ.get(_MASK, ""):
        raise Unreadable(f"{_MASK} names parts of cards, which needs ZE_FLAT_DEVICE_HIERARCHY=FLAT")
    cards = [card for card in _read_cards(environ) if card.address in usable]
    described = {card.address for card in cards if card.memory}
    if missing := set(filter(_is_discrete, usable)) - described:
        raise Unreadable(f"`xpu-smi discovery` does not describe the card at {min(missing)}")
    cards.sort(key=lambda card: card.address)
    if environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "0") == "0":  # An integrated GPU comes last.
        cards.sort(key=lambda card: not _is_discrete(card.address))
    parts = [(card, tile) for card in cards for tile in range(1 if by_card else card.tiles)]
    return [
        Device(
            _uuid(card, tile),
            str(index),
            card.name,
            "intel",
            card.memory if by_card else card.memory // card.tiles,
        )
        for index, (card, tile) in enumerate(parts)
        if _is_discrete(card.address)
    ]


def _read_cards(environ: Mapping[str, str]) -> list[_Card]:
    from concurrent.futures import ThreadPoolExecutor

    unmasked = {name: value for name, value in environ.items() if name != _MASK}

    def discover(*options: str) -> Any:
        return json.loads(output_of(("xpu-smi", "discovery", *options, "-j"), unmasked))

    def read(listed: Any) -> _Card:
        facts = discover("-d", str(listed["device_id"]))
        return _Card(
            listed["pci_bdf_address"].lower(),
            str(listed["device_name"]),
            _number(facts.get("memory_physical_size_byte")) or 0,
            _number(facts["number_of_tiles"]) or 1,
            _number(facts.get("memory_free_size_byte")),
        )

    try:
        with ThreadPoolExecutor() as pool:  # each call is slow, because it starts the driver
            return list(pool.map(read, discover()["device_list"] or ()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Unreadable("`xpu-smi discovery -j` answers in a form that is not known") from None


def _number(value: object) -> int | None:
    """Return a number from the tool's JSON. Version 1 of the tool prints numbers as strings."""
    return int(str(value)) if str(value).isdecimal() else None
