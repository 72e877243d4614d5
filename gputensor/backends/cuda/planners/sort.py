"""Plans for running sums and sorting, which both work on lines."""

from math import prod
from typing import Any

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import (
    Plan,
    hinted,
    plans,
    reads,
    stride_argument,
    triton_type,
    writes,
)
from gputensor.backends.cuda.planners.tiling import merge_dims
from gputensor.core.dtypes import i32, i64
from gputensor.core.layout import Shape, ceil_div, permute
from gputensor.core.primitives import Argsort, Cumsum
from gputensor.triton_kernels.sort import merge_runs, scan_segments, sort_blocks, sum_segments

# Cumsum, and the description of lines that it shares with Argsort.

TILE = 2048
TILE_STEPS = (4, 32, 256, 2048)
PROGRAMS_PER_MULTIPROCESSOR = 4
MIN_SEGMENT_TILES = 8


def lines_along(dim: int, *operands: Operand) -> tuple[Shape, tuple[Shape, ...]]:
    """The merged sizes of the other dims, and each operand's strides in them."""
    parts = operands[0].shape, *(operand.strides for operand in operands)
    return merge_dims(*(part[:dim] + part[dim + 1 :] for part in parts))


def _tile_steps(length: int, inner: int) -> int:
    """The longest tile that lines half fill, and that is wide enough for coalesced access."""
    longest = min(2 * length, TILE // min(inner, 64))
    return max((steps for steps in TILE_STEPS if steps <= longest), default=TILE_STEPS[0])


@plans(Cumsum)
def plan_cumsum(plan: Plan, primitive: Cumsum, x: Operand, out: Operand) -> None:
    dim = primitive.dim
    length, inner = x.shape[dim], prod(x.shape[dim + 1 :])
    sizes, (x_strides, out_strides) = lines_along(dim, x, out)
    line_count = prod(sizes)
    along = inner == 1 or x.strides[dim] == 1
    if 0 < x_strides[-1] < x.strides[dim]:  # x lies across its lines, whatever `out` does
        inner = max(inner, sizes[-1])
    steps = _tile_steps(length, inner)
    groups, tiles = ceil_div(line_count, TILE // steps), ceil_div(length, steps)
    wanted_segments = max(PROGRAMS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors // groups, 1)
    segment_tiles = max(ceil_div(tiles, wanted_segments), MIN_SEGMENT_TILES)
    segments = ceil_div(tiles, segment_tiles)
    totals = plan.scratch((segments - 1, line_count) if segments > 1 else (1,), out.dtype._compute)
    # 64 bytes of sums to a thread: more would spill, and each extra warp adds to the scan's cost.
    warps = TILE * totals.dtype.size_in_bytes // (64 * 32)
    # Only a size that lies along memory is hinted, so that the others may change freely.
    shared = {
        "x": reads(x),
        "length": hinted(length) if along else length,
        "segment_tiles": segment_tiles,
        "x_stride": stride_argument(x.strides[dim]),
        "line_count": line_count if inner == 1 else hinted(line_count),
        "line_sizes": (sizes[0], *map(hinted, sizes[1:])),
        "x_strides": tuple(map(stride_argument, x_strides)),
        "STEPS": steps,
        "LINES": TILE // steps,
        "SUM": triton_type(totals.dtype),
    }
    plan.launch(sum_segments, groups * (segments - 1), warps=warps, totals=writes(totals), **shared)
    plan.launch(
        scan_segments,
        groups * segments,
        warps=warps,
        totals=reads(totals),
        out=writes(out),
        out_stride=stride_argument(out.strides[dim]),
        out_strides=tuple(map(stride_argument, out_strides)),
        **shared,
    )


# Argsort: sort blocks, then merge runs back and forth between two scratch buffers.

BLOCK_BITS = 11
BLOCK = 1 << BLOCK_BITS
WARPS = 16
PROBES = 32


@plans(Argsort)
def plan_argsort(plan: Plan, primitive: Argsort, x: Operand, out: Operand) -> None:
    plan_sort(plan, x, primitive.dim, out, descending=primitive.descending)


def plan_sort(
    plan: Plan,
    x: Operand,
    dim: int,
    order: Operand,
    *,
    keys: Operand | None = None,
    descending: bool = False,
) -> None:
    """Put the indices that sort x in `order`.

    For an ascending sort of i32 or i64, `keys` may take the sorted values. It has `order`'s layout.
    """
    dims = [*range(dim), *range(dim + 1, len(x.shape)), dim]
    x, order = x.viewed(permute(x.layout, dims)), order.viewed(permute(order.layout, dims))
    length, line_count = x.shape[-1], prod(x.shape[:-1])
    length_bits = (length - 1).bit_length()
    run_bits = min(length_bits, BLOCK_BITS)
    passes = length_bits - run_bits
    key_dtype = i64 if x.dtype.size_in_bytes == 8 else i32
    buffers = [
        (plan.scratch(x.shape, key_dtype), plan.scratch(x.shape, i32 if length < 2**31 else i64))
        for _ in range(min(passes, 2))
    ]

    def results(stage: int) -> dict[str, Any]:
        to_keys, to_order = (keys, order) if stage == passes else buffers[stage % 2]
        sizes, (_, strides) = lines_along(len(dims) - 1, x, to_order)
        return {
            "keys": to_keys and writes(to_keys),
            "order": writes(to_order),
            "length": length,
            "order_stride": to_order.strides[-1],
            "line_count": line_count,
            "line_sizes": sizes,
            "order_strides": strides,
        }

    _, (x_strides, _) = lines_along(len(dims) - 1, x, buffers[0][1] if passes else order)
    plan.launch(
        sort_blocks,
        ceil_div(line_count, BLOCK >> run_bits) * ceil_div(length, BLOCK),
        warps=WARPS,
        x=reads(x),
        run_bits=run_bits,
        descending=int(descending),
        x_stride=x.strides[-1],
        x_strides=x_strides,
        BLOCK=BLOCK,
        KEY=triton_type(key_dtype),
        **results(0),
    )
    for stage in range(passes):
        run_keys, run_order = buffers[stage % 2]
        plan.launch(
            merge_runs,
            line_count * ceil_div(length, BLOCK),
            warps=WARPS,
            run_keys=reads(run_keys),
            run_order=reads(run_order),
            run_length=BLOCK << stage,
            BLOCK=BLOCK,
            PROBES=PROBES,
            **results(stage + 1),
        )
