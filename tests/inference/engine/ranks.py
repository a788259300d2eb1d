"""Runs a module as several processes, one for each device."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from inference.engine.device import DEVICE


def port(offset=0):
    """One of the 16 ports that nox-tiers gives this worker, or under plain pytest any free one."""
    if "MASTER_PORT" in os.environ:
        return int(os.environ["MASTER_PORT"]) + offset
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launch(module, count, *args):
    """Yields the running ranks, and leaves none behind. Their output is the test's."""
    threads = int(os.environ.get("OMP_NUM_THREADS", count))
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port()),
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": str(max(1, threads // count)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", module, *map(str, args)]
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(count):
            env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=env)))
            cleanup.callback(ranks[-1].kill)
        yield ranks


def wait_until(done, ranks, seconds=240):
    """Fails as soon as one rank does: the others would wait for it in a collective."""
    deadline = time.monotonic() + seconds
    while not done():
        statuses = [rank.poll() for rank in ranks]
        if any(statuses):
            raise RuntimeError(f"a rank failed: the exit statuses are {statuses}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for the ranks after {seconds} s")
        time.sleep(0.05)


@contextmanager
def process_group():
    """Joins the other ranks, from inside a launched module."""
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()
