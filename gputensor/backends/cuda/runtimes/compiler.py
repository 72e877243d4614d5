"""Compiles a launch's kernel to a cubin. That needs no GPU, driver or C compiler."""

import os
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    DESCRIPTOR_BYTES,
    VECTOR_BYTES,
    Address,
    Argument,
    Const,
    Int,
    Launch,
    Pointer,
)
from gputensor.backends.cuda.runtimes.compile_notice import on_compiled
from gputensor.backends.cuda.runtimes.kernel_cache import CheckedCache
from gputensor.backends.cuda.runtimes.parameters import declared_sizes, packed_sizes
from gputensor.backends.cuda.runtimes.ptxas import Ptxas, choose_ptxas, using_ptxas
from gputensor.backends.cuda.runtimes.stores import check_declared_writes
from gputensor.backends.cuda.runtimes.triton_lock import TRITON_LOCK
from gputensor.core.dtypes import AnyDType, Kind, bool_
from gputensor.core.errors import DeviceError

WARP_SIZE = 32
_TENSOR_MEMORY_COLUMNS = 512
_MOST_THREADS = 8  # part of each compilation holds the GIL, so more would gain little

# An argument's index in the signature, then in each tuple around it.
Path = tuple[int, ...]


class Variant(NamedTuple):
    """All that the compiler learns from a launch. Launches of one variant share a cubin."""

    kernel: Any
    types: tuple[Any, ...]  # Triton's type names, nested as the arguments are
    hints: tuple[tuple[Path, int], ...]  # what each hinted value is a multiple of
    constants: tuple[tuple[Path, Hashable, str], ...]  # the repr tells 1 from 1.0 and True
    warps: int
    stages: int
    fma: bool


class CompiledKernel(NamedTuple):
    name: str
    cubin: bytes
    ptx: str
    threads: int
    shared_memory: int
    scratch_per_program: int
    ptxas: Ptxas
    triton_ir: str


_compiled: dict[tuple[Variant, int, Ptxas], CompiledKernel] = {}


def variant_of(launch: Launch) -> Variant:
    leaves = list(_leaves(launch.arguments, ()))
    return Variant(
        launch.kernel,
        tuple(map(_type_name, launch.arguments)),
        tuple((path, multiple) for path, leaf in leaves if (multiple := _multiple(leaf)) > 1),
        tuple((path, c.value, repr(c.value)) for path, c in leaves if isinstance(c, Const)),
        launch.warps,
        launch.stages,
        launch.fma,
    )


def compile_launch(launch: Launch, gpu: Gpu, driver_major: int | None = None) -> CompiledKernel:
    """The launch's kernel for `gpu`, loadable by a driver of that CUDA major version if given.

    Raises DeviceError if it does not fit the GPU, or takes other parameters than we would pack.
    """
    with TRITON_LOCK:
        ptxas = choose_ptxas(gpu.arch, driver_major)
        key = variant_of(launch), gpu.arch, ptxas
        if key not in _compiled:
            with _settings(ptxas, gpu.arch):
                _compiled[key] = _through_disk_cache(*key)
        kernel = _compiled[key]
    if kernel.shared_memory > gpu.shared_memory:
        raise DeviceError(
            f"{kernel.name} needs {kernel.shared_memory:,} bytes of shared memory, and {gpu.name} "
            f"has {gpu.shared_memory:,}; give it smaller blocks or fewer stages"
        )
    if kernel.scratch_per_program > launch.scratch_per_program:
        raise DeviceError(
            f"{kernel.name} needs {kernel.scratch_per_program} bytes of scratch for each program's "
            f"tensor descriptors, and its launch has {launch.scratch_per_program}"
        )
    declared, packed = _declared_sizes(kernel.ptx), packed_sizes(launch.arguments)
    if declared != packed:
        raise DeviceError(
            f"Triton {triton.__version__} gave {kernel.name} parameters of {declared} bytes, not "
            f"{packed}; `gputensor doctor` names the versions of Triton that work"
        )
    if launch.by_user:
        check_declared_writes(launch, kernel.triton_ir)
    return kernel


def compile_ahead(launches: Sequence[Launch], gpu: Gpu, driver_major: int | None = None) -> None:
    """Compile on several threads. What fails is left for `compile_launch` to retry and explain."""
    with TRITON_LOCK:
        ptxas = choose_ptxas(gpu.arch, driver_major)
        keys = dict.fromkeys((variant_of(launch), gpu.arch, ptxas) for launch in launches)
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        with _settings(ptxas, gpu.arch):
            try:
                jobs = {key: pool.submit(_compile, *key) for key in keys if key not in _compiled}
                for key, job in jobs.items():
                    if job.exception() is None:
                        _compiled[key] = job.result()
            finally:
                pool.shutdown(cancel_futures=True)


_declared_sizes = cache(declared_sizes)


@contextmanager
def _settings(ptxas: Ptxas, arch: int) -> Iterator[None]:
    """Triton's knobs belong to the process, so only the holder of TRITON_LOCK may turn them."""
    with using_ptxas(ptxas, arch), triton.knobs.compilation.scope(), triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache
        triton.knobs.compilation.store_binary_only = False  # the PTX is checked at each load
        triton.knobs.compilation.listener = triton.knobs.compilation.listener or on_compiled
        yield


def _compile(variant: Variant, arch: int, ptxas: Ptxas) -> CompiledKernel:
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        {path: value for path, value, _ in variant.constants},
        {path: [["tt.divisibility", multiple]] for path, multiple in variant.hints},
    )
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": variant.fma,
        "enable_reflect_ftz": False,  # or libdevice would flush denormals to zero
    }
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, WARP_SIZE), options=options)
    metadata = compiled.metadata
    if metadata.profile_scratch_size or metadata.global_scratch_align > DESCRIPTOR_BYTES:
        raise DeviceError(f"{metadata.name} needs a kind of scratch memory that launches lack")
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise DeviceError(f"{metadata.name} needs too much tensor memory; give it smaller blocks")
    threads = WARP_SIZE * metadata.num_warps
    cubin, ptx = compiled.asm["cubin"], compiled.asm["ptx"]
    memory = metadata.shared, metadata.global_scratch_size
    return CompiledKernel(metadata.name, cubin, ptx, threads, *memory, ptxas, compiled.asm["ttir"])


def _through_disk_cache(variant: Variant, arch: int, ptxas: Ptxas) -> CompiledKernel:
    try:
        return _compile(variant, arch, ptxas)
    except OSError:  # the cache is read-only or full, and Triton cannot compile without one
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return _compile(variant, arch, ptxas)


def _leaves(arguments: Sequence[Argument], path: Path) -> Iterator[tuple[Path, Argument]]:
    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from _leaves(argument, (*path, index))
        else:
            yield (*path, index), argument


def _type_name(argument: Argument) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_type_name, argument))
    if isinstance(argument, Const):
        return "constexpr"
    if isinstance(argument, Pointer):
        return "*u1" if argument.as_i1 else "*" + _element_name(argument.operand.dtype)
    if isinstance(argument, Address):
        return "i64"
    if isinstance(argument, Int):
        return "i64" if argument.wide else "i32"
    return "u1" if argument.dtype is bool_ else _element_name(argument.dtype)


def _element_name(dtype: AnyDType) -> str:
    if dtype is bool_:
        return "u8"
    is_ieee = dtype.kind is Kind.FLOAT and dtype.name.startswith("f")
    return f"fp{dtype.name[1:]}" if is_ieee else dtype.name


def _multiple(argument: Argument) -> int:
    if isinstance(argument, Pointer):
        return VECTOR_BYTES if argument.operand.aligned else 1
    return argument.multiple_of if isinstance(argument, Int) else 1
