"""Guesses what hardware a queue has. A pipeline seldom says, so a guess has notes to check."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nox_tiers.ci.importing import shell
from nox_tiers.host.accelerators.names import words_of

AS_FOUND = "auto"  # As an accelerator, this means whatever the machine has.

_NVIDIA_CARD = re.compile(r"[tl]4|l[24]0s?|a10g?|[av]100|a[34]0|g?[hb][123]00|h20")
_AMD = re.compile(r"rocm|mi\d{2,3}[a-z]?|instinct|radeon")
_NVIDIA = re.compile(r"\d*gpus?\d*|cuda\d*|nvidia|rtx\d*|mig|dgx")
_VENDORS = {"tpu": "tpu", "xpu": "intel", "npu": "ascend", "ascend": "ascend"}
# nox-tiers knows no such devices, and "intel" alone may mean a CPU.
_UNMANAGED = {"hpu", "gaudi", "neuron", "intel"}
_INSTANCE_SIZE = re.compile(r"\d*xlarge")  # In g5.4xlarge, the 4 is not a number of GPUs.
_COUNT = re.compile(
    r"(?:gpus?[-_]?|mi\d{3}x?_|[-_\d]x)([1-8]|16)(?![a-z\d])|(?<![a-z\d])([1-8]|16)(?:x|[-_]?gpu)"
)
_LIMIT = re.compile(r'"(nvidia|amd)\.com/gpu": "?([1-9]\d?)\b')
_DOCKER_GPUS = re.compile(r'"gpus": "?(?:([1-9]\d?)\b|[a-z\\])|"runtime": "nvidia"')


@dataclass(frozen=True)
class Group:
    """A hardware group, as far as a step reveals it."""

    queue: str
    accelerator: str | None = None
    devices: int | None = None  # None means all that its machines have.
    memory: str | None = None
    nox: str | None = None
    container: str = ""  # This is the list of its plugins, as JSON.
    workdir: str | None = None
    name: str = field(default="", compare=False)  # It is named after its queue by default.
    notes: tuple[str, ...] = field(default=(), compare=False)  # The user must check these.

    @property
    def has_gpus(self) -> bool:
        return self.accelerator not in (None, AS_FOUND)


def accelerator_in(name: str) -> str | None:
    """Return the card or vendor that a name mentions, unless it says "no" or "without" first."""
    affirmed = re.sub(r"(?<![a-z])(?:no[nt]?|without)[ _-][a-z]+", "", name.lower())
    words = words_of(re.sub(r"(?<=\d)x(?=[a-z]*\d)", " ", affirmed))  # This splits 8xh100.
    if vendor := next((_VENDORS[word] for word in words if word in _VENDORS), None):
        return vendor
    if _UNMANAGED.intersection(words):
        return None
    if card := next(filter(_NVIDIA_CARD.fullmatch, words), None):
        return card.upper()
    # Queues say mi300 where the driver says MI300X, so only the vendor's name is sure to match.
    if any(map(_AMD.fullmatch, words)) or {"amd", "gpu"} <= set(words):
        return "amd"
    return "nvidia" if any(map(_NVIDIA.fullmatch, words)) else None


def count_in(name: str) -> int | None:
    """Return the number of GPUs that a name states, as in 8xh100 or gpu_4."""
    match = _COUNT.search(_INSTANCE_SIZE.sub(" ", name.lower()))
    return int(match[1] or match[2]) if match else None


def without_a_sign_of_gpus(queue: str, name: str, *notes: str) -> Group:
    """Return the group for a queue that names no GPU.

    A CPU group hides all cards from its tests, so only a queue whose `name` says "cpu" becomes one.
    """
    if "cpu" in words_of(name):
        return Group(queue, notes=notes)
    unknown = (
        'nothing says whether this queue has GPUs, so accelerator="auto" uses whatever a machine '
        'has; name the card, or "cpu"'
    )
    return Group(queue, AS_FOUND, notes=(*notes, unknown))


def guess_group(fields: Mapping[str, Any]) -> Group:
    """Return the hardware group that a step's agent tags and plugins suggest."""
    agents = fields.get("agents", {})
    queue = agents.get("queue", "").strip()
    agents = {name: shell.with_defaults(value) for name, value in agents.items()}
    notes = []
    if not queue:
        notes.append('the steps name no queue; correct "default" if yours has another name')
    denials = ("false", "0", "none")
    tags = " ".join(f"{name}-{value}" for name, value in agents.items() if value not in denials)
    plugins = json.dumps(fields.get("plugins"))
    accelerator, devices = accelerator_in(tags), count_in(tags)
    if limit := _LIMIT.search(plugins):
        accelerator = accelerator if accelerator not in (None, "nvidia") else limit[1]
        devices = int(limit[2])
    elif gpus := _DOCKER_GPUS.search(plugins):
        accelerator, devices = accelerator or "nvidia", int(gpus[1] or 0) or devices
    if not accelerator:
        return without_a_sign_of_gpus(queue or "default", agents.get("queue", ""), *notes)
    if accelerator == "nvidia" and not limit:
        notes.append("the card is unknown, so any of NVIDIA's will do; name it, and its memory=")
    if accelerator == "tpu":  # All TPUs of a host count as one device.
        devices = 1
    if not devices:
        notes.append("the number of GPUs is unknown, so a test sees all; write it in devices=")
    return Group(queue or "default", accelerator, devices, notes=tuple(notes))
