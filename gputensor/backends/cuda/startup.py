"""Starts the devices that run Triton kernels. CuPy and Triton load only once they are needed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from gputensor.backends.cuda.discovery import NoGpuError, find_driver
from gputensor.backends.cuda.gpus import KNOWN_GPUS, Gpu
from gputensor.backends.cuda.libcuda import DriverError, Libcuda
from gputensor.backends.cuda.packages import check_gpu_packages, check_triton
from gputensor.core.backend import Backend
from gputensor.core.device import Device
from gputensor.core.errors import DeviceError

if TYPE_CHECKING:
    from gputensor.backends.cuda.runtimes.dry import DryRuntime

OLDEST_ARCH = 75


def start_emulated(device: Device) -> Backend:
    with _starting(device):
        check_triton()
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.runtimes.emulated.runtime import EmulatedRuntime

    return CudaBackend(device, EmulatedRuntime(KNOWN_GPUS["h100"]))


def start_dry(device: Device, gpu: Gpu, compile_kernels: bool) -> DryRuntime:
    with _starting("a dry run"):
        check_triton()
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.runtimes.dry import DryRuntime

    runtime = DryRuntime(gpu, compile_kernels)
    device._started = CudaBackend(device, runtime, reads_faults=False)
    return runtime


def start_cuda(device: Device) -> Backend:
    index = device.index or 0
    with _starting(device):
        driver = find_driver()
        _open_gpu(driver, index)
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.runtimes.cupy_runtime import CupyRuntime

    return CudaBackend(device, CupyRuntime(driver, index))


@cache
def find_gpu() -> int | None:
    """The number of the first usable GPU. If there are GPUs and none is usable, warn once."""
    try:
        return first_usable_gpu()
    except NoGpuError:
        return None
    except DeviceError as error:
        warnings.warn(
            f"gputensor is using the CPU, not the GPU: {error}. "
            "GPUTENSOR_DEVICE=cpu chooses the CPU without this warning.",
            stacklevel=1,
        )
        return None


def first_usable_gpu() -> int:
    """Raises NoGpuError if there is no GPU, and otherwise what is wrong with the first."""
    driver = find_driver()
    problems: list[DeviceError] = []
    for index in range(driver.gpu_count):
        try:
            _open_gpu(driver, index)
        except DeviceError as error:
            problems.append(error)
        else:
            return index
    raise problems[0] if problems else NoGpuError("the NVIDIA driver shows no GPU")


def _open_gpu(driver: Libcuda, index: int) -> None:
    """Create the GPU's context, or raise a DeviceError that gives the cause and the fix."""
    if index >= driver.gpu_count:
        names = ", ".join(f"cuda:{number}" for number in range(driver.gpu_count))
        raise DeviceError(f"there is no such GPU; the visible ones are {names}")
    gpu = driver.describe(index)
    if gpu.arch < OLDEST_ARCH:
        raise DeviceError(
            f"{gpu.name} is sm_{gpu.arch}, and the kernels need sm_{OLDEST_ARCH} (a T4 or RTX 20) "
            "or later; use a newer GPU, or hide this one with CUDA_VISIBLE_DEVICES"
        )
    check_gpu_packages(driver.version)
    from gputensor.backends.cuda.runtimes.ptxas import choose_ptxas

    choose_ptxas(gpu.arch, driver.version.major)
    try:
        driver.primary_context(index)
    except DriverError as error:
        raise DeviceError(
            f"{gpu.name} did not open ({error}); `nvidia-smi` shows what is holding it"
        ) from None


@contextmanager
def _starting(device: Device | str) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise DeviceError(f"{device} is not usable: {error}") from error.__cause__
