"""Argsort: sort blocks, then merge runs back and forth between two scratch buffers."""

from math import prod
from typing import Any

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.scan import lines_along
from gputensor.core.dtypes import i32, i64
from gputensor.core.layout import permute
from gputensor.core.primitives import Argsort
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels.sort import merge_runs, sort_blocks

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
