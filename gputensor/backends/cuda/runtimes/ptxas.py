"""Chooses which of Triton's two assemblers makes the cubins.

A driver loads cubins of its own CUDA major version or older, but Triton looks only at the GPU.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import triton
from triton.backends.nvidia import compiler as nvidia

from gputensor.core.errors import DeviceError


class Ptxas(NamedTuple):
    path: str
    version: str  # of CUDA, such as "12.8"

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])


def target_name(arch: int) -> str:
    return str(nvidia.sm_arch_from_capability(arch))


@cache
def choose_ptxas(arch: int, driver_major: int | None = None) -> Ptxas:
    """Triton's own choice if a driver for that major version of CUDA allows, else the other."""
    knobs = triton.knobs.nvidia
    tools = (nvidia.get_ptxas(arch), knobs.ptxas, knobs.ptxas_blackwell)
    able = [Ptxas(tool.path, tool.version) for tool in tools if _knows(tool.path, arch)]
    if not able:
        raise DeviceError(
            f"Triton {triton.__version__} cannot compile for sm_{arch}; install a newer Triton, "
            "or set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a CUDA toolkit that knows this GPU"
        )
    for ptxas in able:
        if driver_major is None or ptxas.major <= driver_major:
            return ptxas
    raise DeviceError(
        f"Triton {triton.__version__} compiles for sm_{arch} only with CUDA {able[0].version}, and "
        f"the driver runs only CUDA {driver_major}; install one for CUDA {able[0].major}, or "
        f"set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a CUDA {driver_major} toolkit"
    )


@contextmanager
def using_ptxas(ptxas: Ptxas, arch: int) -> Iterator[None]:
    """Make Triton assemble with `ptxas`, and leave it as it was for its other users."""
    if ptxas.path == nvidia.get_ptxas(arch).path:
        yield
        return
    knobs = triton.knobs.nvidia
    try:
        with knobs.scope():
            knobs.ptxas = knobs.ptxas_blackwell = ptxas.path
            _forget_version()
            yield
    finally:
        _forget_version()


def _forget_version() -> None:
    # Triton memoizes these by architecture alone, and the first is part of its cache key.
    nvidia.get_ptxas_version.cache_clear()
    nvidia.get_features.cache_clear()


@cache
def _knows(path: str, arch: int) -> bool:
    return f"'{target_name(arch)}'" in subprocess.check_output([path, "--help"], text=True)
