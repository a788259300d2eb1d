"""Reads vLLM's test_areas files, whose keys mean what that project's pipeline generator does."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from nox_tiers.ci.importing import machines
from nox_tiers.ci.importing.documents import Entry
from nox_tiers.ci.importing.old_steps import OldStep, fields_of, not_carried
from nox_tiers.ci.importing.shell import within_checkout
from nox_tiers.host.accelerators.names import vendor_of

OF_A_FILE: tuple[str, ...] = ("group", "depends_on", "steps")
_WORKSPACE = "/vllm-workspace"
_AMD_IMAGE, _AMD_MINUTES = "image-build-amd", 180

_STANDARD = {"label", "key", "commands", "env", "retry", "soft_fail", "parallelism"}
_STANDARD |= {"timeout_in_minutes", "concurrency", "concurrency_group"}
_OF_VLLM = {"device", "gpu", "num_devices", "num_gpus", "num_nodes", "no_gpu", "agent_tags"}
_OF_VLLM |= {"working_dir", "source_file_dependencies", "optional", "mirror"}
_NOT_MIRRORED = {"key", "label", "depends_on", "timeout_in_minutes", "retry", "agent_tags"}
_REMEDIES = {
    "automatic_shard": 'once timings are recorded, use shards="auto" in place of ordered=True',
    "dind": "it chooses the container, which belongs in the Hardware's step=",
    "no_plugin": "it chooses the container, which belongs in the Hardware's step=",
    "mount_buildkite_agent": "it is a setting of the docker plugin, in the Hardware's step=",
}
# These devices have a queue with another name than their own.
_QUEUES = {
    "a100": "a100_queue",
    "h100": "mithril-h100-pool",
    "h200": "H200",
    "b200": "B200",
    "gh200": "gh200_queue",
    "cpu": "cpu_queue_premerge_us_east_1",
    "cpu-small": "small_cpu_queue_premerge",
    "cpu-medium": "medium_cpu_queue_premerge",
    "zen5": "amd-zen5-cpu",
    "ascend_npu": "ascend",
}
_ON_KUBERNETES = ("a100_queue", "mithril-h100-pool", "b200-k8s")
_TO_CONFIRM = (
    "vLLM's generator chose the queue and the container; confirm queue=, and that step= has the "
    "docker or kubernetes plugin, with your image and volumes"
)


def is_used_by(document: Entry) -> bool:
    """Return whether a document is in vLLM's dialect. Plain pipelines borrow some of its keys."""
    keys = {key for entry in document.steps() for key in entry}
    if keys & {"agents", "steps", "wait"}:
        return False
    if "group" in document:
        return True
    if keys & {"plugins", "block", "input", "trigger"} or document.keys() & {"agents", "env"}:
        return False
    return bool(keys & _OF_VLLM)


def image_of(configs: Sequence[Entry]) -> str | None:
    """Return the image of a pull request's build, as the generator's settings name it."""
    for config in configs:
        registries = config.texts("registries")
        if registries and (repositories := config.pairs("repositories")):
            return f"{registries[0]}/{repositories.get('premerge')}:$BUILDKITE_COMMIT"
    return None


def steps_of(document: Entry, image: str | None) -> list[OldStep]:
    steps = [step for entry in document.steps() for step in _with_mirrors(document, entry)]
    for step in steps:
        step.container = _container(step, image) if image else None
    return steps


def _container(step: OldStep, image: str) -> list[Any] | None:
    """Return the plugins that the generator gave a step, without its site's own volumes."""
    group = step.hardware
    assert group
    is_nvidia = vendor_of(group.accelerator or "") == "nvidia"
    runs_on_host = step.raw_because or step.entry.is_true("no_plugin")
    if runs_on_host or (group.accelerator and not is_nvidia):
        return None
    if group.queue in _ON_KUBERNETES:
        container = {"image": image, "resources": {"limits": {"nvidia.com/gpu": group.devices}}}
        return [{"kubernetes": {"podSpec": {"containers": [container]}}}]
    docker = {"image": image, "propagate-environment": True, "environment": ["HF_TOKEN"]}
    if group.memory:  # The step gets a slice of a card, which the agent's variables name.
        docker["environment"] = ["HF_TOKEN", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"]
    elif is_nvidia:
        docker["gpus"] = "all"
    return [{"docker#v5.2.0": docker | {"volumes": ["/dev/shm:/dev/shm"]}}]


def _with_mirrors(document: Entry, entry: Entry) -> Iterator[OldStep]:
    step = _step(document, entry)
    yield step
    mirrors = entry.get("mirror") or {}
    if not isinstance(mirrors, dict):
        entry.refuse("mirror", "mirror must be a mapping; write amd: with its device: below it")
    for name, mirror in mirrors.items():
        if name == "amd" and isinstance(mirror, Entry) and mirror.get("device"):
            yield _amd_mirror(document, step, mirror)
        else:
            step.notes.append(not_carried(f"mirror.{name}", mirror, "it names no AMD device"))


def _step(document: Entry, entry: Entry) -> OldStep:
    step = OldStep(entry, {}, entry.needs() or document.needs())
    for key, value in fields_of(entry).items():
        if key in _STANDARD:
            step.fields[key] = value
        elif key not in _OF_VLLM:
            why = _REMEDIES.get(key, "the importer does not know this key")
            step.notes.append(not_carried(key, value, why))
    step.group_label = " ".join(document.texts("group"))
    step.hardware = _group(entry)
    step.fields["agents"] = entry.pairs("agent_tags") | {"queue": step.hardware.queue}
    step.sources = entry.texts("source_file_dependencies")
    step.optional = entry.is_true("optional")
    # The generator runs a step in tests/, unless its file has a group that depends on nothing.
    in_tests = document.get("depends_on") or "group" not in document
    folder = "".join(entry.texts("working_dir")) or ("tests" if in_tests else ".")
    step.workspace = _WORKSPACE
    step.cwd = within_checkout(posixpath.normpath(folder), _WORKSPACE)
    if step.label.startswith(":docker:"):
        step.cwd, step.raw_because = ".", "it builds an image"
        step.fields["agents"] = {"queue": _QUEUES["cpu"]}
        step.notes.append("the generator chose its queue and filled in its variables; confirm them")
    elif (nodes := entry.number("num_nodes") or 1) > 1:
        # Such a step runs on the host, in the checkout, and its own commands start the nodes.
        step.cwd, step.raw_because = ".", f"it spans {nodes} hosts"
        step.notes.append(f"it has num_nodes: {nodes}; confirm that its commands start them all")
    if step.hardware.accelerator == "amd":
        others = [need for need in step.needs or [] if need not in ("image-build", _AMD_IMAGE)]
        step.needs = [_AMD_IMAGE, *others]
        step.fields.setdefault("timeout_in_minutes", _AMD_MINUTES)
    return step


def _amd_mirror(document: Entry, original: OldStep, mirror: Entry) -> OldStep:
    entry = Entry(mirror.file, mirror.line)
    entry.lines = mirror.lines
    inherited = (_STANDARD | _OF_VLLM | {"command"}) - _NOT_MIRRORED
    entry.update({key: value for key, value in original.entry.items() if key in inherited})
    if "commands" in mirror:
        entry.pop("command", None)
    entry.update({"label": f"AMD: {original.label}", "depends_on": [_AMD_IMAGE], **mirror})
    entry["env"] = original.entry.pairs("env") | mirror.pairs("env")
    if original.key:
        entry.setdefault("key", f"amd-{original.key}")
    step = _step(document, entry)
    if "commands" not in mirror and step.cwd != original.cwd:
        why = "the generator reads it only beside a mirror's own commands"
        step.notes.append(not_carried("working_dir", mirror["working_dir"], why))
    cwd = step.cwd if "commands" in mirror else original.cwd
    sources = list(dict.fromkeys([*original.sources, *step.sources]))
    return replace(step, cwd=cwd, sources=sources, mirror_of=original)


def _group(entry: Entry) -> machines.Group:
    device = "".join(entry.texts("device") or entry.texts("gpu")).strip().lower() or "l4"
    count = entry.number("num_devices") or entry.number("num_gpus")
    accelerator = machines.accelerator_in(device)
    if accelerator == "amd":
        queue, count = f"amd_{device}", machines.count_in(device) or count
    elif device == "l4":
        queue = "gpu_4_queue" if count in (2, 4) else "gpu_1_queue"
    else:
        is_nvidia = accelerator and vendor_of(accelerator) == "nvidia"
        queue = _QUEUES.get(device, device if is_nvidia else device.replace("_", "-"))
    if entry.is_true("no_gpu"):
        return machines.Group(queue, name=f"{device}-no-gpu", notes=(_TO_CONFIRM,))
    if not accelerator:
        group = machines.without_a_sign_of_gpus(queue, f"{device} {queue}", _TO_CONFIRM)
        return replace(group, name=device)
    memory = f"{size[1]}GB" if (size := re.search(r"_([1-9]\d*)gb", device)) else None
    name = f"{device}-x{count}" if (count or 1) > 1 and accelerator != "amd" else device
    return machines.Group(queue, accelerator, count or 1, memory, name=name, notes=(_TO_CONFIRM,))
