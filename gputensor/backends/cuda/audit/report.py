"""What a launch's kernel compiles to on a given GPU: the facts that decide its speed."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

from gputensor.backends.cuda.audit.loops import CodeRegion, regions_of
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel, assemble
from gputensor.backends.cuda.gpus import KB, Gpu
from gputensor.backends.cuda.launch import VECTOR_BYTES, Launch
from gputensor.core.layout import ceil_div

# Asks NVIDIA's tools, which come with Triton, how many registers a kernel uses and spills.


@cache
def registers_and_spills(kernel: CompiledKernel) -> tuple[int, int]:
    """Per thread: its registers, and the bytes of spill stores."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    # The stack also holds local arrays. Only the assembler's log tells spills from those.
    log = "" if stack == "0" else assembler_log(kernel)
    return int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@cache
def assembler_log(kernel: CompiledKernel) -> str:
    """Triton keeps none, so this assembles the kernel again."""
    return assemble(kernel.ptxas, kernel.ptx, ["-v", *kernel.ptxas_flags])[1]


# The report on one launch.

_MATRIX_INSTRUCTIONS = {
    "tcgen05.mma": "tcgen05",
    "wgmma.mma_async": "wgmma",
    "mma.sync": "mma.sync",
}


class Audit(NamedTuple):
    kernel: str
    registers: int  # per thread
    spill_bytes: int
    shared_memory: int
    widest_load: int  # from global memory, in bytes per thread; 0 if there is none
    widest_store: int
    matrix_instruction: str | None  # "mma.sync", "wgmma" or "tcgen05"
    uses_cp_async: bool
    has_float_atomics: bool
    tma_loads: bool  # whole blocks, through tensor descriptors; they count as 16 bytes wide
    tma_stores: bool
    miscompiled: tuple[str, ...] = ()  # defects for which it had to be assembled again
    regions: tuple[CodeRegion, ...] = ()  # its inner loops and its epilogue, if they were asked for

    @property
    def loads_asynchronously(self) -> bool:
        return self.uses_cp_async or self.tma_loads


def audit(launch: Launch, gpu: Gpu, with_regions: bool = False) -> Audit:
    """Compile the launch and describe the result. Regions need the disassembler, which is slow.

    Raises DeviceError if the kernel is over the GPU's shared memory, if its parameter list is
    not what the launcher packs, or if every way to assemble it is miscompiled.
    """
    kernel = compile_launch(launch, gpu)
    ptx = re.sub(r"//.*|\.file.*", "", kernel.ptx)
    copies = re.findall(r"\bcp\.async\.c[ag]\.shared\.global\S* +\[.*?\], *\[.*?\], *(\w+)", ptx)
    targets = re.findall(r"\bcp\.(?:reduce\.)?async\.bulk\.tensor\.\dd\.(shared|global)", ptx)
    tma_loads, tma_stores = "shared" in targets, "global" in targets
    return Audit(
        kernel.name,
        *registers_and_spills(kernel),
        kernel.shared_memory,
        widest_load=max(_widest("ld", ptx), VECTOR_BYTES * tma_loads, *(int(n, 0) for n in copies)),
        widest_store=max(_widest("st", ptx), VECTOR_BYTES * tma_stores),
        matrix_instruction=next(
            (name for op, name in _MATRIX_INSTRUCTIONS.items() if op in ptx), None
        ),
        uses_cp_async=bool(copies),
        has_float_atomics=bool(re.search(r"\b(?:atom|red)\.\S*\.b?f(?:16|32|64)", ptx)),
        tma_loads=tma_loads,
        tma_stores=tma_stores,
        miscompiled=kernel.replaces,
        regions=tuple(regions_of(kernel, launch.warps)) if with_regions else (),
    )


def most_warps(gpu: Gpu) -> int:
    return {75: 32, 80: 64, 90: 64, 100: 64}.get(gpu.arch, 48)


def resident_warps(found: Audit, warps: int, gpu: Gpu) -> int:
    """How many warps of such programs fit a multiprocessor's registers and shared memory."""
    # Each quarter of a multiprocessor has 512 registers for a lane, and hands them out in eights.
    by_registers = 4 * (64 // ceil_div(found.registers, 8))
    reserved = KB if gpu.arch >= 80 else 0  # for each program
    by_memory = (gpu.shared_memory + reserved) // max(found.shared_memory + reserved, 1)
    most_programs = most_warps(gpu) // (3 if gpu.arch == 86 else 2)
    return warps * min(min(by_registers, most_warps(gpu)) // warps, by_memory, most_programs)


def serializes_products(launch: Launch, gpu: Gpu) -> bool:
    """Whether the assembler makes each `wgmma` wait for the last, which the PTX does not show."""
    kernel = compile_launch(launch, gpu)
    return "wgmma" in kernel.ptx and "are serialized" in assembler_log(kernel)


def _widest(instruction: str, ptx: str) -> int:
    pattern = rf"\b{instruction}\.(?:\w+\.)*?global\S*?(?:\.v(\d))?\.[busf](\d+)\s"
    found = re.findall(pattern, ptx)
    return max((int(lanes or 1) * int(bits) // 8 for lanes, bits in found), default=0)
