"""The Slurm job that this process may be in: its variables, its cards and its other nodes."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping

from nox_tiers.errors import MachineFault
from nox_tiers.host.accelerators import amd, intel, nvidia
from nox_tiers.host.accelerators.vendor import CUDA_MASK, Unreadable, output_of
from nox_tiers.host.accelerators.vendors import MASKS

NO_GPU = (
    "Slurm gave this job no GPU, so the node's cards are hidden; ask for some with --gres, or if "
    f"Slurm does not manage them, list the job's own in {CUDA_MASK}"
)

_THIS_NODE = "SLURMD_NODENAME"  # The shell of `salloc` lacks this, since it is on no node.
_SIGNS_OF_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
# Libraries such as Lightning and JAX would conclude from these that Slurm launched their ranks.
_RANK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
    *("SLURM_GTIDS", "SLURM_STEP_NUM_TASKS", "PMI_", "PMIX_"),
)


def has_no_gpu(environ: Mapping[str, str]) -> bool:
    """Return whether this process is in a job to which Slurm has given no GPU."""
    return _THIS_NODE in environ and not any(name in environ for name in _SIGNS_OF_GPUS)


def tidy_variables(environ: MutableMapping[str, str]) -> None:
    """Remove the variables of Slurm's that would mislead tests, and hide other jobs' cards."""
    if _THIS_NODE not in environ:
        return
    for name in [name for name in environ if name.startswith(_RANK_VARIABLES)]:
        del environ[name]
    if has_no_gpu(environ) and not any(name in environ for name in MASKS):
        # Without cgroups, such a job can open every card of its node.
        for vendor in (nvidia, amd, intel):
            if vendor.may_be_present():
                environ.update(vendor.mask_for([]))
        return
    # Slurm writes the same list of GPUs into the masks of all vendors, so keep only CUDA's copy.
    # AMD's runtime obeys both its own mask and CUDA's: with "2,3" in each, it would look for cards
    # 2 and 3 among the two that the first mask leaves, and find none.
    copies = [amd.ROCR_MASK, "GPU_DEVICE_ORDINAL"]
    if not intel.may_be_present():
        copies += intel.PROFILE.masks
    for name in copies:
        if name in environ and environ[name] == environ.get(CUDA_MASK):
            del environ[name]


def hosts(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the job's nodes with this one first, or nothing unless it has several."""
    if _THIS_NODE not in environ or environ.get("SLURM_JOB_NUM_NODES", "1") == "1":
        return ()
    try:
        names = output_of(["scontrol", "show", "hostnames"], environ).split()
    except Unreadable as cause:
        raise MachineFault(
            f"this job's other nodes cannot be listed, since {cause}; put Slurm's commands on "
            "the job's PATH"
        ) from None
    return tuple(dict.fromkeys([environ[_THIS_NODE], *names]))
