"""Works out the members of a gang, and the variables that tell each of them its place."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nox_tiers.host.machine import PORTS_EACH, Device, Machine
from nox_tiers.plan.job import Part, Placement
from nox_tiers.run import variables
from nox_tiers.run.commands import Launch, Layout
from nox_tiers.seeds import HASH_SEED

_WAIT_FOR_EVER = ("sleep", str(2**31 - 1))


class Member(NamedTuple):
    """One process of a gang."""

    label: str  # Messages call it by this, as in "rank 1".
    launch: Launch
    host: str = ""  # This is empty for nox's own host.
    # If true, it only sleeps. It is there so that we notice if its node is lost.
    only_watches: bool = False


def layout_of(
    machine: Machine, placement: Placement, part: Part, devices: Sequence[Device]
) -> Layout | None:
    """Return where a part's members run, or None if the part is no gang.

    `devices` are the worker's devices on this host. If this host stands in for several nodes, they
    are divided evenly among those.
    """
    if not part.is_distributed:
        return None
    nodes_here = placement.nodes_here(part.nodes)
    each = len(devices) // nodes_here
    shares = (devices[node * each : (node + 1) * each] for node in range(nodes_here))
    masks = tuple(variables.seeing(machine, share) for share in shares)
    hosts = placement.hosts[: part.nodes] if nodes_here < part.nodes else ()
    gpus = sum(device.vendor != "cpu" for device in devices[:each])
    return Layout(part.ranks, masks, hosts, gpus)


def members_of(
    launch: Launch, free_port: Callable[[], int], srun_on: Callable[[str, int], Sequence[str]]
) -> list[Member]:
    """Return the members that run in place of this launch."""
    layout = launch.layout
    assert layout
    if layout.ranks:
        # Tests may serve on the worker's first ports, so the ranks meet on its last.
        leased = launch.spawn.env.get("NOX_TIERS_PORT")
        port = int(leased) + PORTS_EACH - 1 if leased else free_port()
        return [_rank(launch, layout, rank, port) for rank in range(layout.nodes * layout.ranks)]
    if launch.spawn.argv:
        return [_node(launch, layout, node) for node in range(layout.nodes)]
    # A plain pytest runs on the first node, and its tests start what they need on the others.
    prefixes = {
        f"NOX_TIERS_ON_NODE_{node}": shlex.join(_prefix_for(layout, node, srun_on))
        for node in range(layout.nodes)
    }
    first = _node(launch, layout, 0)
    waiting = launch._replace(
        spawn=launch.spawn._replace(entry=None, argv=_WAIT_FOR_EVER, terminal=False), preload=None
    )
    others = (_node(waiting, layout, node) for node in range(1, len(layout.hosts)))
    return [
        first._replace(launch=_with_variables(first.launch, prefixes)),
        *(other._replace(only_watches=True) for other in others),
    ]


def _prefix_for(
    layout: Layout, node: int, srun_on: Callable[[str, int], Sequence[str]]
) -> list[str]:
    """Return the words that, put before a command, run it on this node with the node's devices."""
    if layout.hosts and node:
        return [*srun_on(layout.hosts[node], layout.gpus), "env", f"NODE_RANK={node}"]
    return ["env", f"NODE_RANK={node}", *map("=".join, layout.masks[node].items())]


def _node(launch: Launch, layout: Layout, node: int) -> Member:
    label = f"node {node} ({layout.hosts[node]})" if layout.hosts else f"node {node}"
    return _member(launch, layout, node, label, f"node{node}", is_first=node == 0)


def _rank(launch: Launch, layout: Layout, rank: int, port: int) -> Member:
    assert layout.ranks
    node, local_rank = divmod(rank, layout.ranks)
    label = f"rank {rank} ({layout.hosts[node]})" if layout.hosts else f"rank {rank}"
    member = _member(launch, layout, node, label, f"rank{rank}", is_first=rank == 0)
    world_size = layout.nodes * layout.ranks
    of_torchrun = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": layout.ranks,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": layout.nodes,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # torchrun's agent is not running, so rank 0 must host torch's TCPStore.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    # Each rank has a template of its own, so even what is preloaded sees these.
    from_start = {**member.launch.env, **{name: str(value) for name, value in of_torchrun.items()}}
    if HASH_SEED in launch.spawn.unset:
        # nox-tiers chose this hash seed, and the user did not. Under torchrun each rank would have
        # its own, and so order its sets differently. Keep that difference.
        from_start[HASH_SEED] = str((int(from_start[HASH_SEED]) + rank) % 2**32)
    later = {"MASTER_PORT": str(port)}
    if rank:
        later["COVERAGE_FILE"] = f"{launch.spawn.env['COVERAGE_FILE']}-rank{rank}"
    part = launch.part and f"{launch.part} rank{rank}"
    own = _with_variables(member.launch, later)._replace(env=from_start, part=part)
    return member._replace(launch=own)


def _member(
    launch: Launch, layout: Layout, node: int, label: str, suffix: str, *, is_first: bool
) -> Member:
    """Return a member with the variables of its node. The first one writes the gang's own log."""
    host = layout.hosts[node] if layout.hosts and node else ""
    env = {
        "NNODES": str(layout.nodes),
        "NODE_RANK": str(node),
        "MASTER_ADDR": layout.hosts[0] if layout.hosts else "127.0.0.1",
        "NOX_TIERS_NODES": ",".join(layout.hosts or ["localhost"] * layout.nodes),
        **variables.threads_for_one_of(len(layout.masks) * (layout.ranks or 1), launch.spawn.env),
        **({} if host else layout.masks[node]),  # Another host sets its own mask.
    }
    log = launch.log if is_first else f"{launch.log.removesuffix('.log')}-{suffix}.log"
    own = launch._replace(process=f"{launch.process}-{suffix}", log=log, layout=None)
    return Member(label, _with_variables(own, env), host)


def _with_variables(launch: Launch, env: dict[str, str]) -> Launch:
    return launch._replace(spawn=launch.spawn._replace(env=launch.spawn.env | env))
