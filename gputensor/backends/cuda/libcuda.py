"""NVIDIA's driver library, asked directly: finding GPUs must work without CuPy."""

import ctypes
import os
from ctypes import byref
from typing import Any, NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.core.errors import DeviceError

# From cuda.h.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97

FORK_ADVICE = (
    "CUDA cannot be used in a process that was forked after it started; start workers with "
    'multiprocessing.get_context("spawn"), or keep them to device="cpu"'
)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class DriverError(DeviceError):
    """A driver call failed. The message is the name of its status."""


class Libcuda:
    """A started driver. Raises OSError if there is none, and DriverError if it cannot start."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        major, rest = divmod(self._ask("cuDriverGetVersion"), 1000)
        self.version = Version(major, rest // 10)  # of the newest CUDA that it runs
        self.gpu_count = self._ask("cuDeviceGetCount")
        self.forked = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

    def describe(self, index: int) -> Gpu:
        device, name = self._ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), device)

        def attribute(number: int) -> int:
            return self._ask("cuDeviceGetAttribute", number, device)

        return Gpu(
            name.value.decode(),
            10 * attribute(_COMPUTE_CAPABILITY_MAJOR) + attribute(_COMPUTE_CAPABILITY_MINOR),
            attribute(_MULTIPROCESSOR_COUNT),
            attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        )

    def memory_bytes(self, index: int) -> int:
        device = self._ask("cuDeviceGet", index)
        return self._ask("cuDeviceTotalMem_v2", device, answer=ctypes.c_size_t)

    def primary_context(self, index: int) -> int:
        """The GPU's context that CuPy and PyTorch use too. It is never released."""
        device = self._ask("cuDeviceGet", index)
        return self._ask("cuDevicePrimaryCtxRetain", device, answer=ctypes.c_void_p)

    def _ask(self, function: str, *arguments: int, answer: Any = ctypes.c_int) -> int:
        result = answer()
        self._call(function, byref(result), *arguments)
        return int(result.value)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise DriverError(name.value.decode() if name.value else f"CUDA error {status}")
