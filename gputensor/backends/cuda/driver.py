"""Finds NVIDIA's driver, and asks its library directly: finding GPUs must work without CuPy."""

import ctypes
import os
from ctypes import byref
from functools import cache
from pathlib import Path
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

    def free_bytes(self) -> int:
        """The memory that no process has taken, on the GPU whose context is current."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def primary_context(self, index: int) -> int:
        """The GPU's context that CuPy and PyTorch use too. It is never released."""
        device = self._ask("cuDeviceGet", index)
        return self._ask("cuDevicePrimaryCtxRetain", device, answer=ctypes.c_void_p)

    def launch(self, config: ctypes.Structure, function: int, parameters: int) -> int:
        """`cuLaunchKernelEx`, which CuPy lacks. The result is its status."""
        handles = map(ctypes.c_void_p, (function, parameters, None))
        return int(self._library.cuLaunchKernelEx(byref(config), *handles))

    def _ask(self, function: str, *arguments: int, answer: Any = ctypes.c_int) -> int:
        result = answer()
        self._call(function, byref(result), *arguments)
        return int(result.value)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise DriverError(name.value.decode() if name.value else f"CUDA error {status}")


# Telling a machine with no GPU from one whose GPU is out of reach.

# The first driver release for each major version of CUDA that CuPy and Triton are built for.
DRIVER_RELEASES = {12: 525, 13: 580}

_ROOT = Path("/")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"  # NVIDIA also makes audio controllers and bridges
_HIDING_VALUES = ("", "-1", "NoDevFiles")  # Slurm gives the last to a job without GPUs

_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": FORK_ADVICE,
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_NOT_READY": "run `sudo systemctl start nvidia-fabricmanager`",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "its library and kernel module differ, so reboot",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "take CUDA's compat folder out of LD_LIBRARY_PATH",
}


class NoGpuError(DeviceError):
    """There is no GPU, or the user has hidden them all: nothing is broken."""


def find_driver() -> Libcuda:
    """The driver, if it is new enough and shows a GPU. A DeviceError gives the cause and fix."""
    driver = _start_driver()
    if driver.forked:
        raise DeviceError(FORK_ADVICE)
    if driver.version.major < min(DRIVER_RELEASES):
        raise DeviceError(f"the NVIDIA driver runs only CUDA {driver.version}; {_install_driver()}")
    return driver


@cache
def _start_driver() -> Libcuda:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in _HIDING_VALUES:
        raise NoGpuError(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU")
    try:
        return Libcuda()
    except (OSError, DriverError) as error:
        if not _has_gpu_hardware():
            raise NoGpuError("this machine has no NVIDIA GPU") from None
        raise DeviceError(_explain(error, visible)) from None


def _explain(error: OSError | DriverError, visible: str | None) -> str:
    if not (_ROOT / "proc/driver/nvidia").exists() and not _has_device_files():
        return f"the GPU has no NVIDIA driver loaded; {_install_driver()}"
    if _in_container() and not _has_device_files():
        return "this container was given no GPU; start it with `docker run --gpus all`"
    if isinstance(error, OSError):
        if _in_container():
            fix = "start it with `docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=all`"
            return f"this container lacks the driver's library ({error}); {fix}"
        return f"the driver's library is missing ({error}); {_install_driver()}"
    if visible and str(error) in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} is wrong; `nvidia-smi -L` lists what it may name"
    advice = _ADVICE.get(str(error), "see what `nvidia-smi` says, and reboot if it fails too")
    return f"the NVIDIA driver did not start ({error}); {advice}"


def _install_driver() -> str:
    release = min(DRIVER_RELEASES.values())
    return f"install driver {release} or later (on Ubuntu, `sudo ubuntu-drivers install`)"


def _has_gpu_hardware() -> bool:
    return _has_device_files() or any(map(_is_gpu, _ROOT.glob("sys/bus/pci/devices/*")))


def _is_gpu(pci_device: Path) -> bool:
    try:
        vendor, kind = (pci_device / "vendor").read_text(), (pci_device / "class").read_text()
    except OSError:  # a sandbox may list devices that it does not let us read
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS)


def _has_device_files() -> bool:
    return any(_ROOT.glob("dev/nvidia[0-9]*"))


def _in_container() -> bool:
    marked = (_ROOT / ".dockerenv").exists() or (_ROOT / "run/.containerenv").exists()
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ
