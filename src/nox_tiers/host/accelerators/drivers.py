"""The few calls to CUDA's driver and HIP's runtime that we need, made through ctypes.

Only a child process may create a driver, because a process that has started one cannot fork safely.
`devices --check` does so in its workers. `nvidia.py` runs this file as a script, which prints the
UUIDs that CUDA sees; so its own imports must be from the standard library.
"""

from __future__ import annotations

import ctypes
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nox_tiers.host.machine import Device

_NO_DEVICE = 100  # under an empty mask, both libraries return this status, which is no fault


class DriverError(Exception):
    """A call to a driver failed."""


class NoLibrary(DriverError):
    """A vendor's library is missing. The host is not at fault, as tests may bring their own."""


class Driver(Protocol):
    """A vendor's driver. Creating one loads its library."""

    KERNEL_MODULE: str  # the report shows this module's version

    @staticmethod
    def identity_of(gpu: Device) -> str:
        """Return the id that `visible` would give for this GPU, without loading the driver."""

    def version(self) -> str: ...

    def visible(self) -> list[str]:
        """Start the driver, and return the id of each device that it shows.

        This creates no context, because a wrong mask may lead to another run's card.
        """

    def take(self, size: int) -> None:
        """Allocate `size` bytes on the first visible device, until this process ends."""


class Cuda:
    """NVIDIA's driver API, in which a device is known by its UUID."""

    KERNEL_MODULE = "nvidia"

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError(
                f"{error}; a container needs `compute` in NVIDIA_DRIVER_CAPABILITIES"
            ) from None

    @staticmethod
    def identity_of(gpu: Device) -> str:
        return gpu.uuid.partition("-")[2]  # drop the leading "GPU-" or "MIG-"

    def version(self) -> str:
        self._call("cuDriverGetVersion", byref(number := c_int()))
        return f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"

    def visible(self) -> list[str]:
        if self._call("cuInit", c_uint(0), allowed=_NO_DEVICE):
            return []
        self._call("cuDeviceGetCount", byref(count := c_int()))
        return [self._uuid(ordinal) for ordinal in range(count.value)]

    def take(self, size: int) -> None:
        self._call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), self._device(0))
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", byref(address := c_ulonglong()), c_size_t(size))
        # Write to the memory, because the driver may not commit it until it is used.
        self._call("cuMemsetD8_v2", address, c_ubyte(1), c_size_t(size))
        self._call("cuCtxSynchronize")

    def _device(self, ordinal: int) -> c_int:
        self._call("cuDeviceGet", byref(device := c_int()), c_int(ordinal))
        return device

    def _uuid(self, ordinal: int) -> str:
        knows_mig = hasattr(self._library, "cuDeviceGetUuid_v2")
        function = "cuDeviceGetUuid_v2" if knows_mig else "cuDeviceGetUuid"
        self._call(function, raw := ctypes.create_string_buffer(16), self._device(ordinal))
        return str(uuid.UUID(bytes=raw.raw))

    def _call(self, function: str, *arguments: object, allowed: int = 0) -> int:
        status: int = getattr(self._library, function)(*arguments)
        if status not in (0, allowed):
            self._library.cuGetErrorName(c_int(status), byref(name := c_char_p()))
            raise DriverError(f"{function} gave {(name.value or b'error').decode()} ({status})")
        return status


class Hip:
    """AMD's runtime, in which a device is known by its PCI address, as partitions share a UUID."""

    KERNEL_MODULE = "amdgpu"

    def __init__(self) -> None:
        names = [f"libamdhip64.so{version}" for version in ("", ".7", ".6", ".5")]
        for name in (*names, f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib/{names[0]}"):
            with suppress(OSError):
                self._library = ctypes.CDLL(name)
                return
        raise NoLibrary(f"{names[0]} cannot be loaded; add its folder to LD_LIBRARY_PATH")

    @staticmethod
    def identity_of(gpu: Device) -> str:
        from nox_tiers.host.accelerators.amd import pci_address_of

        return pci_address_of(gpu)

    def version(self) -> str:
        self._call("hipRuntimeGetVersion", byref(number := c_int()))
        return f"HIP {number.value // 10_000_000}.{number.value // 100_000 % 100}"

    def visible(self) -> list[str]:
        if self._call("hipGetDeviceCount", byref(count := c_int()), allowed=_NO_DEVICE):
            return []
        return [self._address(ordinal) for ordinal in range(count.value)]

    def take(self, size: int) -> None:
        self._call("hipSetDevice", c_int(0))
        self._call("hipMalloc", byref(address := c_void_p()), c_size_t(size))
        self._call("hipMemset", address, c_int(1), c_size_t(size))
        self._call("hipDeviceSynchronize")

    def _address(self, ordinal: int) -> str:
        text = ctypes.create_string_buffer(32)
        self._call("hipDeviceGetPCIBusId", text, c_int(len(text)), c_int(ordinal))
        return text.value.decode()

    def _call(self, function: str, *arguments: object, allowed: int = 0) -> int:
        status: int = getattr(self._library, function)(*arguments)
        if status not in (0, allowed):
            self._library.hipGetErrorName.restype = c_char_p
            name = self._library.hipGetErrorName(c_int(status))
            raise DriverError(f"{function} gave {name.decode()} ({status})")
        return status


DRIVERS: Mapping[str, type[Driver]] = {"nvidia": Cuda, "amd": Hip}  # by Device.vendor

if __name__ == "__main__":
    print(*Cuda().visible())
