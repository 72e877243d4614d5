"""Finds the assemblers on this machine, chooses the one that makes the cubins, and runs it.

A driver loads cubins of its own CUDA major version or older, whatever their minor version. Triton
looks only at the GPU.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia import compiler as nvidia

from gputensor.core.errors import DeviceError

WGMMA_ARCH = 90
_WGMMA_FIXED_IN = (13, 3)
_USERS_CHOICE = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
_DEFAULT_TOOLKIT = "/usr/local/cuda"


class Ptxas(NamedTuple):
    path: str
    version: str  # of CUDA, such as "12.8"

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def miscompiles_wgmma(self) -> bool:
        return tuple(map(int, self.version.split("."))) < _WGMMA_FIXED_IN


def target_name(arch: int) -> str:
    return str(nvidia.sm_arch_from_capability(arch))


def choose_ptxas(arch: int, driver_major: int | None = None) -> Ptxas:
    return assemblers(arch, driver_major)[0]


@cache
def assemblers(arch: int, driver_major: int | None = None) -> tuple[Ptxas, ...]:
    """Those whose cubins a driver for that major version of CUDA loads, the best first.

    That is Triton's own choice, unless it miscompiles for this GPU and another does not.
    """
    knobs = triton.knobs.nvidia
    tools = [nvidia.get_ptxas(arch), knobs.ptxas, knobs.ptxas_blackwell]
    if arch == WGMMA_ARCH:
        tools += _installed_elsewhere()
    able = [Ptxas(tool.path, tool.version) for tool in tools if _knows(tool.path, arch)]
    if not able:
        raise DeviceError(
            f"Triton {triton.__version__} cannot compile for sm_{arch}; install a newer Triton, "
            "or set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a CUDA toolkit that knows this GPU"
        )
    loadable = [ptxas for ptxas in able if driver_major is None or ptxas.major <= driver_major]
    if not loadable:
        raise DeviceError(
            f"Triton {triton.__version__} compiles for sm_{arch} only with CUDA {able[0].version}, "
            f"and the driver runs only CUDA {driver_major}; install one for CUDA {able[0].major}, "
            f"or set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a CUDA {driver_major} toolkit"
        )
    if arch == WGMMA_ARCH and not any(map(os.environ.get, _USERS_CHOICE)):
        loadable.sort(key=lambda ptxas: ptxas.miscompiles_wgmma)
    return tuple(dict.fromkeys(loadable))


def assemble(ptxas: Ptxas, ptx: str, flags: Sequence[str]) -> tuple[bytes, str]:
    """The cubin and the log. Raises CalledProcessError if the assembler refuses."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, "utf-8")
        command = [ptxas.path, *flags, str(source), "-o", str(cubin)]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return cubin.read_bytes(), log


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


def _installed_elsewhere() -> Iterator[Ptxas]:
    """In NVIDIA's wheel of nvcc, and in CUDA toolkits."""
    wheels = getattr(find_spec("nvidia"), "submodule_search_locations", None) or ()
    toolkits = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _DEFAULT_TOOLKIT
    paths = [
        *(path for folder in wheels for path in sorted(Path(folder).glob("cu*/bin/ptxas"))),
        *(Path(folder, "bin/ptxas") for folder in toolkits if folder),
        shutil.which("ptxas"),
    ]
    for path in filter(None, paths):
        with suppress(OSError):  # it is not a program that runs here
            if tool := triton.knobs.NvidiaTool.from_path(os.path.realpath(path)):
                yield Ptxas(tool.path, tool.version)


@cache
def _knows(path: str, arch: int) -> bool:
    return f"'{target_name(arch)}'" in subprocess.check_output([path, "--help"], text=True)


# What the compiler makes of a launch's kernel.


class CompiledKernel(NamedTuple):
    name: str
    cubin: bytes
    ptx: str
    threads: int
    shared_memory: int
    scratch_per_program: int
    ptxas: Ptxas
    ptxas_flags: tuple[str, ...]
    triton_ir: str
    cache_entry: str  # its key in Triton's cache
    defects: tuple[str, ...] = ()  # of this cubin, which must then never be launched
    replaces: tuple[str, ...] = ()  # the defects of Triton's cubin, if this was made in its place
