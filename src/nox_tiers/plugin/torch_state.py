"""Asks torch about the state of its devices, if a test has imported and started it."""

from __future__ import annotations

import sys
from contextlib import suppress

from nox_tiers.run.messages import TorchMemory


def settle_torch_memory() -> tuple[TorchMemory, ...]:
    """Return the memory that torch has reserved on each device, and reset its cache and peaks.

    The next test is then measured as if it ran in a new process.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    with suppress(Exception):  # A test may have broken the context, or left a mock behind.
        if cuda and cuda.is_initialized():
            devices = range(cuda.device_count())
            peaks = [int(cuda.max_memory_reserved(device)) for device in devices]
            if any(peaks):  # Emptying an unused cache would create a context.
                cuda.empty_cache()
            for device in devices:
                cuda.reset_peak_memory_stats(device)
            reserved = [int(cuda.memory_reserved(device)) for device in devices]
            return tuple(map(TorchMemory, peaks, reserved))
    return ()


def cuda_is_broken() -> bool:
    """Return whether the CUDA context is unusable, as even a test that passes can leave it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda and cuda.is_initialized():
            cuda.current_stream().query()
    except Exception as error:
        return isinstance(error, RuntimeError)  # Any other error comes from a stub of torch.
    return False
