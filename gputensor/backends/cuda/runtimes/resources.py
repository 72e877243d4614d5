"""Asks NVIDIA's tools, which come with Triton, how many registers a kernel uses and spills."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import triton

from gputensor.backends.cuda.runtimes.compiler import CompiledKernel
from gputensor.backends.cuda.runtimes.ptxas import target_name


@cache
def registers_and_spills(kernel: CompiledKernel, arch: int) -> tuple[int, int]:
    """Per thread: its registers, and the bytes of spill stores."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.cubin)
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    # The stack also holds local arrays. Only the assembler's log tells spills from those.
    log = "" if stack == "0" else assembler_log(kernel, arch)
    return int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@cache
def assembler_log(kernel: CompiledKernel, arch: int) -> str:
    """Triton keeps none, so this assembles the kernel again."""
    flags = ["-v", "-lineinfo", f"--gpu-name={target_name(arch)}"]
    if not triton.__version__.startswith("3.6."):
        flags.append("--regAllocOptLevel=2")  # as Triton passes it
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernel.ptx")
        ptx.write_text(kernel.ptx)
        return _output(kernel.ptxas.path, *flags, ptx, "-o", Path(folder, "kernel.cubin"))


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
