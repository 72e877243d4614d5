"""Compiles a launch's kernel to a cubin. That needs no GPU, driver or C compiler."""

import logging
import os
import re
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gputensor.backends.cuda.compiling.kernel_cache import CheckedCache
from gputensor.backends.cuda.compiling.miscompiles import (
    checked,
    checked_together,
    is_at_risk,
    reassembled,
)
from gputensor.backends.cuda.compiling.ptxas import (
    CompiledKernel,
    Ptxas,
    assemblers,
    choose_ptxas,
    target_name,
    using_ptxas,
)
from gputensor.backends.cuda.compiling.user_code import check_declared_writes
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    DESCRIPTOR_BYTES,
    VECTOR_BYTES,
    Address,
    Argument,
    Const,
    Int,
    Launch,
    Parameter,
    Pointer,
    flattened,
)
from gputensor.core.dtypes import bool_, u8
from gputensor.core.errors import DeviceError

# Interpreting patches `triton.language` for the whole process, so nothing may compile meanwhile.
TRITON_LOCK = threading.RLock()
# A child could never take it from a thread that it lacks, nor undo that thread's patches.
os.register_at_fork(
    before=TRITON_LOCK.acquire,
    after_in_parent=TRITON_LOCK.release,
    after_in_child=TRITON_LOCK.release,
)


def on_compiled(*, cache_hit: bool, **_details: object) -> None:
    """Triton calls this after each kernel. It tells the user, once, why a first use is slow."""
    if not cache_hit:
        _announce()


@cache
def _announce() -> None:
    logging.getLogger("gputensor").warning(
        "gputensor: compiling GPU kernels as they are first used, which takes up to a few seconds "
        "each; they are cached on disk, in TRITON_CACHE_DIR or ~/.triton"
    )


# The parameters that a compiled kernel takes, as launched and as its PTX declares them.

# Triton appends two addresses, of its global and profile scratch. The second is always null here.
HIDDEN_ADDRESSES = 2
ADDRESS_BYTES = 8


def parameters_of(launch: Launch) -> list[Parameter]:
    """The arguments in order, then the hidden ones."""
    return [*flattened(launch.arguments), launch.scratch or Int(0), Int(0)]


def packed_sizes(arguments: Sequence[Argument]) -> list[int]:
    """The bytes of each parameter that the launcher packs."""
    return [*map(_size, flattened(arguments)), *[ADDRESS_BYTES] * HIDDEN_ADDRESSES]


@cache
def declared_sizes(ptx: str) -> list[int]:
    """The bytes of each parameter that the PTX's entry point reads."""
    [declarations] = re.findall(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)
    found = re.findall(r"\.param .*?\.[busf](\d+) .*?(?:\[(\d+)\])?,?$", declarations, re.MULTILINE)
    return [int(bits) // 8 * int(length or 1) for bits, length in found]


def _size(parameter: Parameter) -> int:
    if isinstance(parameter, Pointer | Address):
        return ADDRESS_BYTES
    if isinstance(parameter, Int):
        return 8 if parameter.wide else 4
    return parameter.dtype.size_in_bytes


# Compiling.

WARP_SIZE = 32
_TENSOR_MEMORY_COLUMNS = 512
_MOST_THREADS = 8  # part of each compilation holds the GIL, so more would gain little
_CHECKED_AT_ONCE = 5  # these share a start of the disassembler, while later ones compile
_REGISTER_ALLOCATION = "--regAllocOptLevel=2"  # Triton's way round a bug of ptxas 13, since 3.7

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

    Raises DeviceError if it does not fit the GPU, takes other parameters than we would pack, or
    cannot be assembled without a known defect.
    """
    with TRITON_LOCK:
        ptxas = choose_ptxas(gpu.arch, driver_major)
        key = variant_of(launch), gpu.arch, ptxas
        if key not in _compiled:
            with _settings(ptxas, gpu.arch):
                _compiled[key] = checked(_through_disk_cache(*key))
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
    declared, packed = declared_sizes(kernel.ptx), packed_sizes(launch.arguments)
    if declared != packed:
        raise DeviceError(
            f"Triton {triton.__version__} gave {kernel.name} parameters of {declared} bytes, not "
            f"{packed}; `gputensor doctor` names the versions of Triton that work"
        )
    if launch.by_user:
        check_declared_writes(launch, kernel.triton_ir)
    if kernel.defects:
        with TRITON_LOCK, _settings(ptxas, gpu.arch):
            return reassembled(kernel, assemblers(gpu.arch, driver_major))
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
                done: dict[Any, CompiledKernel] = {}
                for number, (key, job) in enumerate(jobs.items(), 1):
                    if job.exception() is None:
                        done[key] = job.result()
                    is_full = sum(map(is_at_risk, done.values())) == _CHECKED_AT_ONCE
                    if is_full or number == len(jobs):
                        with suppress(DeviceError):
                            _compiled.update(zip(done, checked_together(list(done.values()))))
                        done.clear()
            finally:
                pool.shutdown(cancel_futures=True)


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
    options: dict[str, object] = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": variant.fma,
        "enable_reflect_ftz": False,  # or libdevice would flush denormals to zero
    }
    flags = ["-lineinfo", f"--gpu-name={target_name(arch)}", *["--fmad=false"] * (not variant.fma)]
    if not triton.__version__.startswith("3.6."):
        flags.append(_REGISTER_ALLOCATION)
    elif ptxas.major >= 13:
        users = triton.knobs.nvidia.ptxas_options or ""
        options["ptx_options"] = f"{_REGISTER_ALLOCATION} {users}".strip()
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, WARP_SIZE), options=options)
    metadata = compiled.metadata
    if metadata.profile_scratch_size or metadata.global_scratch_align > DESCRIPTOR_BYTES:
        raise DeviceError(f"{metadata.name} needs a kind of scratch memory that launches lack")
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise DeviceError(f"{metadata.name} needs too much tensor memory; give it smaller blocks")
    return CompiledKernel(
        metadata.name,
        compiled.asm["cubin"],
        compiled.asm["ptx"],
        threads=WARP_SIZE * metadata.num_warps,
        shared_memory=metadata.shared,
        scratch_per_program=metadata.global_scratch_size,
        ptxas=ptxas,
        ptxas_flags=(*flags, *(metadata.ptx_options or "").split()),
        triton_ir=compiled.asm["ttir"],
        cache_entry=metadata.hash,
    )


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
        dtype = argument.operand.dtype
        return "*u1" if argument.as_i1 else "*" + (u8 if dtype is bool_ else dtype)._triton_name
    if isinstance(argument, Address):
        return "i64"
    if isinstance(argument, Int):
        return "i64" if argument.wide else "i32"
    return argument.dtype._triton_name


def _multiple(argument: Argument) -> int:
    if isinstance(argument, Pointer):
        return VECTOR_BYTES if argument.operand.aligned else 1
    return argument.multiple_of if isinstance(argument, Int) else 1
