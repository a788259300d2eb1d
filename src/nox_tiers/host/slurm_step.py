"""Starting a program on another node of this Slurm job.

There, `python -m nox_tiers.host.slurm_step COUNT PROGRAM...` runs it with the variables that a test
would have, and with the first COUNT of the job's GPUs.
"""

from __future__ import annotations

import os
import sys

from nox_tiers.errors import MachineFault
from nox_tiers.host.accelerators.vendors import mask_for
from nox_tiers.host.inventory import find_machine
from nox_tiers.host.machine import Machine
from nox_tiers.host.slurm_job import tidy_variables

_ALL = "all"


def srun_on(host: str, gpus: int | None = None) -> list[str]:
    """Return the words that, put before a command, run it on the node `host`.

    The command sees the first `gpus` of the job's GPUs there, or all of them if `gpus` is None.
    """
    # Without --overlap, a step would wait until the job's other steps had ended.
    step = ["--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}"]
    srun = ["srun", *step, "--cpu-bind=none", "--export=ALL", "--quiet"]
    return [
        *srun,
        sys.executable,
        "-m",
        "nox_tiers.host.slurm_step",
        _ALL if gpus is None else str(gpus),
    ]


def mask_of_first(gpus: int, machine: Machine) -> dict[str, str]:
    if len(machine.gpus) < gpus:
        raise MachineFault(
            f"the test needs {gpus} GPUs on each node, but the job has {len(machine.gpus)} on "
            f"{os.uname().nodename}; ask Slurm for that many on every node, with --gres"
        )
    return mask_for(machine, machine.gpus[:gpus])


if __name__ == "__main__":
    count, *command = sys.argv[1:]
    tidy_variables(os.environ)
    try:
        if count != _ALL:
            os.environ.update(mask_of_first(int(count), find_machine(os.environ)))
        os.execvp(command[0], command)
    except (MachineFault, OSError) as error:
        sys.exit(f"nox-tiers: cannot start {command[0]}: {error}")
