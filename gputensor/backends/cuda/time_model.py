"""Estimates how long a launch takes. Planners choose by it, and dry runs add it up.

A launch takes a fixed time, and then as long as the slower of two things: its bytes, and the work
of the multiprocessors, which its planner states in clocks. docs/dry-runs.md says where the
constants come from, and `python -m benchmarks.time_model` checks them against measured times.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.backends.cuda.gpus import Gpu, speeds_of
from gputensor.backends.cuda.launch import Access, CallScalar, Launch, Operand, Pointer, flattened
from gputensor.core.dtypes import Scalar
from gputensor.core.layout import rounded_up, span
from gputensor.core.program import Apply, Convert, LoweredExpr
from gputensor.triton_kernels import attention, attention_backward, indexing

LAUNCH_SECONDS = 3e-6  # inside a CUDA graph: from one kernel's end to the next one's full flow

_BANDWIDTH_SHARE = 0.85  # of the peak: what cuBLAS reaches where a large weight is read once
_MULTIPROCESSOR_BYTES = 64  # the most that one can load in a clock

# What a multiprocessor starts in a clock: any instruction, and an exponential or a reciprocal.
_LANES, _SPECIAL_LANES = 128, 16
_ISSUE_SHARE = 0.75  # of the clocks, in which a scheduler has an instruction to start


class Instructions(NamedTuple):
    """For one element. The `special` ones among them go through the special function unit."""

    total: float = 0
    special: int = 0

    def clocks(self, elements: float) -> float:
        """On one multiprocessor."""
        return elements * max(self.total / (_LANES * _ISSUE_SHARE), self.special / _SPECIAL_LANES)


# Counted in the sm_90 code of a matmul's epilogue, in f32. Any other function takes one.
_INSTRUCTIONS = {
    "round_bf16": Instructions(1.5),
    "round_f16": Instructions(1.5),
    "sigmoid": Instructions(4, 2),
    "rsqrt": Instructions(4, 1),
    "exp": Instructions(8, 1),
    "tanh": Instructions(12, 2),
    "div": Instructions(14, 2),
    "normal_cdf": Instructions(14, 2),
    "kept": Instructions(16),
    "sqrt": Instructions(15, 1),
    "ln": Instructions(25),
    "expm1": Instructions(27, 2),
    "erf": Instructions(28, 1),
    "log1p": Instructions(36, 1),
    "softplus": Instructions(58, 2),
    "floor_div": Instructions(72, 2),
    "mod": Instructions(72, 2),
    "sin": Instructions(78, 1),
    "cos": Instructions(78, 1),
    "pow": Instructions(105, 3),
}


def instructions_of(program: LoweredExpr) -> Instructions:
    each = [
        _INSTRUCTIONS.get(step.function.name if isinstance(step, Apply) else "", Instructions(1))
        for step in program.steps
        if isinstance(step, Apply | Convert)
    ]
    return Instructions(sum(x.total for x in each), sum(x.special for x in each))


def bytes_per_clock(gpu: Gpu) -> float:
    """One multiprocessor's share of the memory's bandwidth."""
    speeds = speeds_of(gpu)
    return _BANDWIDTH_SHARE * speeds.peak_bandwidth / speeds.clock / gpu.multiprocessors


def launch_seconds(gpu: Gpu, programs: int, bytes_moved: float, clocks: float = 0) -> float:
    """`clocks` are those of the busiest multiprocessor, if memory never kept it waiting."""
    flow = min(bytes_per_clock(gpu) * gpu.multiprocessors, _MULTIPROCESSOR_BYTES * programs)
    return LAUNCH_SECONDS + max(clocks, bytes_moved / flow) / speeds_of(gpu).clock


# Counts a launch's bytes and the arithmetic of its matrix products, and estimates its time.

# For kernels that touch some rows of a table: that argument, and the one that holds those rows.
_TABLE_AND_ROWS = {
    indexing.gather_rows: ("x", "out"),
    indexing.put_rows: ("target", "source"),
    indexing.add_runs: ("target", "source"),
}

# For each score, how many products a kernel takes over the keys' width, and over the values'.
_ATTENTION_PRODUCTS = {
    attention.attention: (1, 1),
    attention_backward.attention_query_gradient: (2, 1),
    attention_backward.attention_key_gradients: (2, 2),
}


def bytes_moved(launch: Launch, addresses: Sequence[int]) -> int:
    """Each element that the launch reads counts once, and so does each that it writes.

    Rows that data picks are taken to be all different, so that count is an upper bound.
    """
    named = _by_name(launch)
    table, rows = map(named.get, _TABLE_AND_ROWS.get(launch.kernel, ("", "")))
    moved = {}
    for pointer in flattened((*launch.arguments, *launch.indirect)):
        if not isinstance(pointer, Pointer):
            continue
        operand, accesses = pointer.operand, pointer.access
        elements = pointer.touched or _distinct_elements(operand)
        if launch.by_user and Access.WRITE in accesses:  # it may read them too, and seldom does
            accesses = Access.WRITE
        if pointer is table and rows:
            elements = min(elements, prod(rows.operand.shape))
            if launch.kernel is indexing.put_rows and not named["ACCUMULATE"].value:
                accesses = Access.WRITE
        start = addresses[operand.slot] + operand.byte_offset
        for access in accesses:
            moved[start, _steps(operand), access] = elements * operand.dtype.size_in_bytes
    return sum(moved.values())


def flops(launch: Launch, scalars: Sequence[Scalar]) -> int:
    """Two for each multiply-add of a matrix product, attention's included. Nothing else counts."""
    named = _by_name(launch)
    if launch.kernel in _ATTENTION_PRODUCTS:
        return _attention_flops(launch.kernel, named, scalars)
    return 2 * launch.multiply_adds


def seconds(launch: Launch, gpu: Gpu, bytes_moved: int) -> float:
    return launch_seconds(gpu, launch.programs * prod(launch.grid_yz), bytes_moved, launch.clocks)


def _attention_flops(kernel: Any, named: dict[str, Any], scalars: Sequence[Scalar]) -> int:
    batches, heads, _, queries, keys = (size.value for size in named["sizes"])
    form, offset = named["FORM"].value, named["offset"]
    window, scores = named["window"].value, 0
    # Whole tiles are skipped. Documents, padding and an offset on the device may hide nothing.
    for first in range(0, queries, form.queries):
        rows = min(form.queries, queries - first)
        position, positions = (0, 1) if form.packed else (first, rows)
        start, stop = 0, keys
        if form.causal and isinstance(offset, CallScalar):
            position += int(scalars[offset.index])
            stop = rounded_up(position + positions, form.keys)
            if window is not None:
                start = max(position - window + 1, 0) // form.keys * form.keys
        elif window is not None:  # it may start at the last key of a tile
            stop = rounded_up(form.keys - 1 + window + positions - 1, form.keys)
        scores += rows * max(min(stop, keys) - start, 0)
    widths = (named[name][0].operand.shape[3] for name in ("q", "v"))
    per_score = sum(count * width for count, width in zip(_ATTENTION_PRODUCTS[kernel], widths))
    return int(2 * batches * heads * scores * per_score)


def _by_name(launch: Launch) -> dict[str, Any]:
    return dict(zip(launch.kernel.arg_names, launch.arguments))


def _steps(operand: Operand) -> tuple[tuple[int, int], ...]:
    """The stride and size of each dim that leads to other elements, whatever the dims' order."""
    dims = zip(operand.strides, operand.shape)
    return tuple(sorted((stride, size) for stride, size in dims if stride and size != 1))


def _distinct_elements(operand: Operand) -> int:
    return min(prod(size for _, size in _steps(operand)), span(operand.layout))
