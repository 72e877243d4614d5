"""Finds the NVIDIA driver, and tells a machine with no GPU from one whose GPU is out of reach."""

import os
from functools import cache
from pathlib import Path

from gputensor.backends.cuda.libcuda import FORK_ADVICE, DriverError, Libcuda
from gputensor.core.errors import DeviceError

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
