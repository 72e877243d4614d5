"""Checks that CuPy and Triton are installed, in versions that are known to work."""

import re
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gputensor.backends.cuda.discovery import DRIVER_RELEASES
from gputensor.backends.cuda.libcuda import Version
from gputensor.core.errors import DeviceError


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
