"""Cumsum, and the description of lines that it shares with Argsort."""

from math import prod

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
from gputensor.core.layout import Shape, coalesce
from gputensor.core.primitives import Cumsum
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels.scan import scan_segments, sum_segments

TILE = 2048
TILE_STEPS = (4, 32, 256, 2048)
PROGRAMS_PER_MULTIPROCESSOR = 4
MIN_SEGMENT_TILES = 8


def lines_along(dim: int, *operands: Operand) -> tuple[Shape, tuple[Shape, ...]]:
    """The merged sizes of the other dims, and each operand's strides in them."""
    parts = operands[0].shape, *(operand.strides for operand in operands)
    sizes, strides = coalesce(*(part[:dim] + part[dim + 1 :] for part in parts))
    return sizes, ((0,),) * len(operands) if sizes == (1,) else strides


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
