"""The worst that each production kernel may compile to, on sm_80 and sm_90 with any Triton."""

import re
from typing import NamedTuple

import triton

from gputensor.backends.cuda.audit import Audit
from gputensor.backends.cuda.gpus import Gpu

_MATRIX_INSTRUCTIONS = {80: "mma.sync", 90: "wgmma"}

_ON_3_9 = triton.__version__.startswith("3.9")

# Bytes a thread. Under Triton 3.9, ptxas spills these to stop at 48 registers.
_SQUEEZED = "cross_entropy_kernel", "linear_cross_entropy_kernel", "sgd_each_kernel"
_SPILL_BUDGETS = dict.fromkeys(_SQUEEZED, 8 if _ON_3_9 else 0)


class Target(NamedTuple):
    resident_warps: int  # which bounds the registers and the shared memory
    load: int = 16  # bytes a thread, if the kernel loads at all
    store: int = 16
    tensor_cores: bool = False


# For launches that fill the GPU. The first pattern that matches a kernel's whole name counts.
_TARGETS = {
    r"attention\w*|convolve|correlate|matmul(_persistent)?": Target(8, tensor_cores=True),
    r"(layer|rms)_norm_backward|add_runs": Target(16),
    r"layer_norm|rms_norm|softmax(_backward)?": Target(32),
    r"cross_entropy_backward": Target(24),
    r"gather_rows|rope|scan_segments|window_\w+": Target(32),
    # These leave a few numbers for each row that they read.
    r"cross_entropy": Target(16 if _ON_3_9 else 32, store=4),  # there GPT-2's takes 89 registers
    r"sum_squares": Target(32, store=4),
    r"softmax\w*_wide|arg_reduce|moments|centered_sums": Target(24, store=4),
    r"matvec|finish_splits": Target(32, store=2),
    r"reduce": Target(16, load=4, store=2),  # some partial sums have an odd width
    # These bring tensors of odd widths into line.
    r"pad_rows|copy_kernel": Target(48, load=2),
    r"\w+_each_kernel": Target(16),
    r"\w+_kernel": Target(32),
}


def misses(found: Audit, programs: int, resident_warps: int, gpu: Gpu) -> list[str]:
    """What is worse than its target. A small launch need only be free of spills and atomics."""
    if gpu.arch not in _MATRIX_INSTRUCTIONS:
        return []
    budget = _SPILL_BUDGETS.get(found.kernel, 0)
    met = {
        f"spills more than {budget} bytes": found.spill_bytes <= budget,
        "has float atomics": not found.has_float_atomics,
    }
    if programs >= 0.9 * gpu.multiprocessors:
        target = next((t for name, t in _TARGETS.items() if re.fullmatch(name, found.kernel)), None)
        met |= _meets(found, resident_warps, target, gpu) if target else {"has no target": False}
    return [miss for miss, is_met in met.items() if not is_met]


def _meets(found: Audit, resident_warps: int, target: Target, gpu: Gpu) -> dict[str, bool]:
    warps, load, store, tensor_cores = target
    wanted = _MATRIX_INSTRUCTIONS[gpu.arch] if tensor_cores else None
    return {
        f"fewer than {warps} resident warps": resident_warps >= warps,
        f"loads narrower than {load} bytes": not 0 < found.widest_load < load,
        f"stores narrower than {store} bytes": found.widest_store >= store,
        f"no {wanted}": wanted in (None, found.matrix_instruction),
        "no asynchronous loads": found.loads_asynchronously or not tensor_cores,
    }
