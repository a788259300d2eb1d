"""Says which devices and folders of its host a job's container gets, on any service."""

from __future__ import annotations

from collections.abc import Mapping

from nox_tiers.ci.host_folders import ENVIRONMENTS, LEASES, MODELS, ON_THE_HOST
from nox_tiers.errors import UserError
from nox_tiers.host.accelerators.names import vendor_of
from nox_tiers.host.accelerators.vendors import VENDORS
from nox_tiers.plan.steps import JobStep
from nox_tiers.project.specs import HardwareSpec

# These are options of `docker run`, without their dashes. A list repeats its option.
DockerOptions = Mapping[str, bool | str | list[str]]

_ASCEND_DRIVER = (
    "/usr/local/Ascend/driver",
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/etc/ascend_install.info",
)
# Docker has no way to name all of a host's NPUs or TPUs, other than a privileged container.
_DEVICES_BY_VENDOR: Mapping[str, DockerOptions] = {
    "nvidia": {"gpus": "all"},
    "amd": {"device": ["/dev/kfd", "/dev/dri"], "group-add": ["video"]},
    "intel": {"device": ["/dev/dri"], "volume": ["/dev/dri/by-path:/dev/dri/by-path"]},
    "ascend": {"privileged": True, "volume": [f"{path}:{path}:ro" for path in _ASCEND_DRIVER]},
    "tpu": {"privileged": True},
}
# Docker's own /dev/shm has 64 MB, which is too little for NCCL and for data loaders.
_SHARED_MEMORY: DockerOptions = {"ipc": "host"}


def docker_options(group: HardwareSpec) -> DockerOptions:
    """Return the options that give a container the host's devices and shared memory."""
    if not group.may_have_gpus:
        return _SHARED_MEMORY
    vendor = vendor_of(group.accelerator or "")
    if vendor not in _DEVICES_BY_VENDOR:
        raise UserError(
            f'Hardware("{group.name}").image: Docker must be told whose devices to pass on, and '
            f'accelerator="{group.accelerator or "auto"}" does not say; name one of '
            f"{', '.join(_DEVICES_BY_VENDOR)}, or set the container up yourself (see containers.md)"
        )
    # An agent may be limited to some of its host's devices, by a variable such as
    # CUDA_VISIBLE_DEVICES. The container gets those variables, so that it keeps to the limit.
    profile = VENDORS[vendor].PROFILE
    masks = [*profile.masks, *profile.outer_masks]
    return {**_DEVICES_BY_VENDOR[vendor], **_SHARED_MEMORY, "env": masks}


def volumes_for(step: JobStep, *, has_models: bool) -> list[str]:
    """Return the host's folders that this step's container needs, as Docker's HOST:CONTAINER."""
    is_needed = {
        LEASES: step.job.hardware.may_have_gpus,
        MODELS: has_models,
        ENVIRONMENTS: not all(job.environment.system for job in step.members),
    }
    return [f"{source}:{target}" for target, source in ON_THE_HOST.items() if is_needed[target]]
