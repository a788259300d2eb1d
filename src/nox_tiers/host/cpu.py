"""The cores and RAM that this process may use, within its affinity and its cgroups."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path, PurePosixPath

from nox_tiers.host.machine import Device
from nox_tiers.host.sysfs import text_of


def find_memory(root: Path = Path("/")) -> int:
    """Return the bytes of RAM that the host has, or a cgroup's limit if that is less."""
    import psutil  # `nox -l` imports this module, and psutil is slow to import

    limits = [psutil.virtual_memory().total]
    for cgroup in _cgroups("memory", root):
        texts = [text_of(cgroup / "memory.max"), text_of(cgroup / "memory.limit_in_bytes")]
        # With cgroups version 1, this also gives the limits of parents that a container cannot see.
        texts += re.findall(r"hierarchical_memory_limit (\d+)", text_of(cgroup / "memory.stat"))
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes of RAM that can still be allocated. Cached files count as free."""
    import psutil

    room = [psutil.virtual_memory().available]
    for cgroup in _cgroups("memory", root):
        limit = text_of(cgroup / "memory.max") or text_of(cgroup / "memory.limit_in_bytes")
        used = re.search(
            r"^(?:anon|total_rss) (\d+)", text_of(cgroup / "memory.stat"), re.MULTILINE
        )
        if limit.isdecimal() and used:
            room.append(int(limit) - int(used[1]))
    return min(room)


def find_cores(memory: int, root: Path = Path("/")) -> tuple[Device, ...]:
    """Return one device for each usable core, each with an equal share of `memory`."""
    cores, scope = _affinity(), ""
    for cgroup in _cgroups("cpu", root):
        quota = _quota(cgroup)
        if quota and quota < len(cores):
            # A quota gives time on any core, so two containers that both lease "core 0" do not
            # compete for it. Each core's uuid therefore includes the cgroup, to keep their leases
            # apart. It uses the cgroup's inode, since each container sees its own cgroup's path as
            # "/".
            cores, scope = cores[:quota], f"-cgroup-{cgroup.stat().st_ino}"
    share = memory // len(cores)
    return tuple(Device(f"cpu-{core}{scope}", f"cpu{core}", "CPU", "cpu", share) for core in cores)


def _affinity() -> list[int]:
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _quota(cgroup: Path) -> int | None:
    """Return a cgroup's CPU quota in whole cores, at least one, or None if it has no quota."""
    text = text_of(cgroup / "cpu.max") or " ".join(
        text_of(cgroup / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match = re.fullmatch(r"(\d+) ([1-9]\d*)", text)  # no limit reads as "max" or -1
    return max(1, int(match[1]) // int(match[2])) if match else None


@cache
def _cgroups(controller: str, root: Path) -> list[Path]:
    """Return the folders of this process's cgroup and of those above it, outermost first."""
    memberships = re.findall(r"^\d+:(.*?):(.*)$", text_of(root / "proc/self/cgroup"), re.MULTILINE)
    paths = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$",
        text_of(root / "proc/self/mountinfo"),
        re.MULTILINE,
    )
    folders = []
    for top, mount_point, version, options in mounts:
        if version == "cgroup" and controller not in options.split(","):
            continue
        folders.append(root / mount_point)
        path = paths.get(controller if version == "cgroup" else "")
        if path and path.is_relative_to(top) and ".." not in path.parts:
            for part in path.relative_to(top).parts:
                folders.append(folders[-1] / part)
    return folders
