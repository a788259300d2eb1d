"""Handles the host's folders that are mounted in a job's container.

The containers of one host share their device leases, models and environments through such folders.
The checkout is mounted too, and must not be left with files that only root can delete.
"""

from __future__ import annotations

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from nox_tiers.project.git import top_of

CHECKOUT, LEASES, MODELS = "/nox-tiers/checkout", "/nox-tiers/leases", "/nox-tiers/models"
ENVIRONMENTS = "/nox-tiers/environments"
ON_THE_HOST = {
    LEASES: "/tmp/nox-tiers-leases",
    MODELS: "/var/tmp/nox-tiers-models",
    ENVIRONMENTS: "/var/tmp/nox-tiers-environments",
}
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")
_CLOCK_SLACK_SECONDS = 2.0  # The time at which a process started is known only roughly.


def use_host_folders() -> None:
    """Use each folder that is mounted, unless the container has its own for that purpose."""
    if Path(ENVIRONMENTS).is_dir() and not os.environ.get("NOX_TIERS_ENV_DIR"):
        _use(ENVIRONMENTS, "NOX_TIERS_ENV_DIR")
    has_own_leases = os.environ.get("NOX_TIERS_LOCK_DIR") or os.path.ismount(ON_THE_HOST[LEASES])
    if Path(LEASES).is_dir() and not has_own_leases:
        with suppress(OSError):
            if not Path(LEASES).stat().st_mode & 0o002:
                Path(LEASES).chmod(0o777)  # Docker creates a missing folder for root alone.
        _use(LEASES, "NOX_TIERS_LOCK_DIR")
    home = os.path.expanduser("~")  # noqa: PTH111 - pathlib raises an error if there is no home.
    has_usual_cache = os.access(f"{home}/.cache/huggingface/hub", os.F_OK)
    has_own_models = has_usual_cache or any(map(os.environ.get, _CACHE_VARIABLES))
    if Path(MODELS).is_dir() and not has_own_models:
        _use(MODELS, "HF_HUB_CACHE")
        if not os.access(home, os.W_OK):
            # Xet downloads for the hub's client, and fails if it cannot write its own cache.
            os.environ.setdefault("HF_XET_CACHE", f"{tempfile.gettempdir()}/xet-{os.getuid()}")


def _use(folder: str, variable: str) -> None:
    if os.access(folder, os.W_OK):
        os.environ[variable] = folder
    else:
        print(
            f"warning: this container shares no {Path(folder).name} with others, since it may not "
            f"write to {folder}; on the host, run: install -d -m 777 {ON_THE_HOST[folder]}",
            file=sys.stderr,
        )


def hand_back(folder: Path) -> None:
    """Give the checkout's owner all files that root has written there since this process began.

    An agent cannot clean its checkout of files that belong to a container's root.
    """
    with suppress(OSError):
        top = top_of(folder) or folder
        owner = top.stat()
        if os.geteuid() != 0 or owner.st_uid == 0:
            return
        import psutil

        began = psutil.Process().create_time() - _CLOCK_SLACK_SECONDS
        for parent, folders, files in os.walk(top):
            for path in (Path(parent, name) for name in (*folders, *files)):
                with suppress(OSError):
                    status = path.lstat()
                    if status.st_uid == 0 and status.st_mtime >= began:
                        os.lchown(path, owner.st_uid, owner.st_gid)
