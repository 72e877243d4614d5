"""Starts the devices that run Triton kernels. CuPy and Triton load only once they are needed."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gputensor.backends.cuda.driver import (
    DRIVER_RELEASES,
    DriverError,
    Libcuda,
    NoGpuError,
    Version,
    find_driver,
)
from gputensor.backends.cuda.gpus import KNOWN_GPUS, Gpu
from gputensor.core.backend import Backend
from gputensor.core.device import Device
from gputensor.core.errors import DeviceError
from gputensor.core.tensor import Storage, TensorImpl

# Checks that CuPy and Triton are installed, in versions that are known to work.


class Requirement(NamedTuple):
    title: str
    module: str
    package: str
    oldest: Version
    too_new: Version

    def __str__(self) -> str:
        return f'"{self.package}>={self.oldest},<{self.too_new}"'


# CuPy for CUDA 12 runs on the drivers for CUDA 13 too.
CUPY = Requirement("CuPy", "cupy", "cupy-cuda12x", Version(14, 2), Version(14, 4))
TRITON = Requirement("Triton", "triton", "triton", Version(3, 6), Version(3, 10))

_CUPY_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def check_triton() -> None:
    """Raise a DeviceError, with the command that mends it, unless Triton is usable."""
    _check_installed(TRITON)
    triton = _import_supported(TRITON, f"run `pip install {TRITON}`")
    if triton.knobs.runtime.interpret:
        raise DeviceError(
            "TRITON_INTERPRET keeps Triton from compiling; unset it, and use the device "
            '"emulated" to interpret kernels'
        )


def check_gpu_packages(driver: Version) -> None:
    """As check_triton, for both packages, on a driver for that version of CUDA."""
    _check_installed(CUPY, TRITON)
    packages = cupy_packages()
    removal = f"pip uninstall -y {' '.join(packages)} && " if packages else ""
    fix = f"run `{removal}pip install {CUPY}`"
    if len(packages) > 1:
        raise DeviceError(f"{' and '.join(packages)} have overwritten each other's files; {fix}")
    built_for = _import_supported(CUPY, fix).cuda.driver.get_build_version() // 1000
    if built_for not in DRIVER_RELEASES:
        raise DeviceError(f"this CuPy is not built for CUDA 12 or 13; {fix}")
    if built_for > driver.major:
        raise DeviceError(
            f"CuPy is built for CUDA {built_for}, and the driver runs only CUDA {driver}; "
            f"install driver {DRIVER_RELEASES[built_for]} or later, or {fix}"
        )
    check_triton()


def cupy_packages() -> dict[str, str]:
    """The name and version of each package that has installed the `cupy` that would be imported."""
    spec = find_spec("cupy")
    if spec is None or spec.origin is None:
        return {}
    folder = [str(Path(spec.origin).parents[1])]
    return {
        name: distribution.version
        for name in _CUPY_PACKAGES
        for distribution in metadata.distributions(name=name, path=folder)
    }


def is_installed(requirement: Requirement) -> bool:
    spec = find_spec(requirement.module)
    return spec is not None and spec.origin is not None  # an empty folder of that name has none


def _check_installed(*requirements: Requirement) -> None:
    if missing := [each for each in requirements if not is_installed(each)]:
        titles = " and ".join(each.title for each in missing)
        verb = "is" if len(missing) == 1 else "are"
        command = f"pip install {' '.join(map(str, missing))}"
        raise DeviceError(f"{titles} {verb} not installed; run `{command}`")


def _import_supported(requirement: Requirement, fix: str) -> Any:
    try:
        module = import_module(requirement.module)
        version = module.__version__
    except Exception as error:  # a broken install can raise anything
        cause = " ".join(str(error.__cause__ or error).split())
        raise DeviceError(f"{requirement.title} cannot be imported ({cause}); {fix}") from error
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not requirement.oldest <= release < requirement.too_new:
        raise DeviceError(f"{requirement.title} {version} is not supported; {fix}")
    return module


# Starting each device.

if TYPE_CHECKING:
    from gputensor.backends.cuda.runtimes.dry import DryRuntime

OLDEST_ARCH = 75


def start_emulated(device: Device) -> Backend[Storage, TensorImpl]:
    with _starting(device):
        check_triton()
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.emulator.runtime import EmulatedRuntime

    return CudaBackend(device, EmulatedRuntime(KNOWN_GPUS["h100"]))


def start_dry(device: Device, gpu: Gpu, compile_kernels: bool) -> DryRuntime:
    with _starting("a dry run"):
        check_triton()
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.runtimes.dry import DryRuntime

    runtime = DryRuntime(gpu, compile_kernels)
    device._started = CudaBackend(device, runtime, reads_faults=False)
    return runtime


def start_cuda(device: Device) -> Backend[Storage, TensorImpl]:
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
    from gputensor.backends.cuda.compiling.ptxas import choose_ptxas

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
