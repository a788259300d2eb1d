"""Reading NOX_TIERS_DEVICES, with which a user declares GPUs in place of the detected ones."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from nox_tiers.errors import UserError
from nox_tiers.host.accelerators.names import vendor_of, words_of
from nox_tiers.host.accelerators.vendor import CUDA_MASK, entries_of, shortfall_notes
from nox_tiers.host.accelerators.vendors import VENDORS
from nox_tiers.host.machine import Device
from nox_tiers.units import parse_size

VARIABLE = "NOX_TIERS_DEVICES"
MOST_DEVICES = 1024

_SEPARATOR = re.compile(r",|\+(?!me\b)")  # the + in the MIG profile "1g.10gb+me" is no separator
# A count is written "8x", "8 * " or "8 ". The numbers in "7900 XTX" and "4090 D" are not counts.
_COUNT = re.compile(r"([-\d.]+)\s*[x*\u00d7](?!tx?\b)|(\d\d?)\s", re.IGNORECASE)
_TRAILING_COUNT = re.compile(r"(?:[\d\s]x|[*\u00d7])\s*\d+$", re.IGNORECASE)


def parse_declared(text: str, source: str = VARIABLE) -> tuple[Device, ...]:
    """Return the GPUs in a text such as ``8xH100:80GiB``. An error names `source` as its place."""
    if text.strip().lower() in ("", "cpu"):
        return ()
    try:
        kinds = [_parse_kind(part.strip()) for part in _SEPARATOR.split(text.rstrip(", "))]
        if sum(count for count, _ in kinds) > MOST_DEVICES:
            raise ValueError(f"that is more than {MOST_DEVICES} devices")
    except ValueError as cause:
        raise UserError(
            f"{source}={text!r}: {cause}. "
            'Valid values look like "8xH100:80GiB", "2xL4:24GB,1xA100:40GiB" or "cpu".'
        ) from None
    gpus = [gpu for count, gpu in kinds for _ in range(count)]
    return tuple(_labelled(gpu, str(index)) for index, gpu in enumerate(gpus))


def find_gpus(environ: Mapping[str, str]) -> tuple[list[Device], list[str]]:
    """Return the declared GPUs that the inherited mask shows, and notes for the user."""
    gpus = parse_declared(environ[VARIABLE])
    vendors = [VENDORS[gpu.vendor] for gpu in gpus if gpu.vendor in VENDORS]
    masks = (name for vendor in vendors for name in vendor.PROFILE.masks if name in environ)
    variable = next(masks, CUDA_MASK)
    if not gpus or variable not in environ:
        return list(gpus), []
    labels = _labels_in(environ[variable])
    by_label = {gpu.label: gpu for gpu in gpus}
    if all(label in by_label for label in labels):
        visible = [by_label[label] for label in labels]
    else:
        # The mask has other labels, such as "4,5" for two declared GPUs. So the user declared only
        # the devices that the mask shows, and they take their labels from it.
        visible = list(map(_labelled, gpus, labels))
    return visible, shortfall_notes(variable, environ[variable], len(visible), "declared")


def _parse_kind(text: str) -> tuple[int, Device]:
    """Return the count and the unlabelled device that a text such as ``2xL4:24GB`` gives."""
    name, _, size = (part.strip() for part in text.partition(":"))
    count = "1"
    if match := _COUNT.match(name):
        count, name = match[1] or match[2], name[match.end() :].strip()
    words = words_of(name)
    if not count.isdecimal() or not int(count):
        raise ValueError(f"the count in {text!r} is not a whole number above zero")
    if not words:
        raise ValueError(f"{text!r} names no accelerator")
    if "cpu" in words:
        raise ValueError('"cpu" must stand alone, since cores are always the real ones')
    if _TRAILING_COUNT.search(name):
        raise ValueError(f"the count in {text!r} must come before the name")
    if not size:
        raise ValueError(f"{text!r} lacks a colon and the memory of each device")
    return int(count), Device("", "", name, vendor_of(name), parse_size(size), "mig" in words)


def _labels_in(mask: str) -> list[str]:
    """Return a mask's entries, up to the first that is repeated or invalid, such as -1."""
    labels: list[str] = []
    for entry in entries_of(mask):
        match = re.fullmatch(r"0*([0-9]+|(?:GPU|MIG)-.+)", entry)
        if not match or match[1] in labels:
            break
        labels.append(match[1])
    return labels


def _labelled(gpu: Device, label: str) -> Device:
    return replace(gpu, uuid=f"declared-{label}", label=label)
