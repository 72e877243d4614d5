"""Plans for reductions, which also add up the partial sums of other kernels."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import triton.language as tl

from gputensor.backends.cuda.codegen import TileForm, tile_function
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.elementwise import scalar_arguments
from gputensor.backends.cuda.planners.tiling import (
    Tile,
    hint_sizes,
    hint_strides,
    memory_order,
    overhang,
    spacing,
    split_rows,
    tile_index_type,
    vector_length,
)
from gputensor.core.dtypes import AnyDType, Kind, i32, i64
from gputensor.core.fused.chains import MapThenReduce
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.primitives import Reduce
from gputensor.core.program import Program
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import reductions as kernels

_TILE_ELEMENTS = 2048
_SMALL_ELEMENTS = 2**21

# (the longest row that it is for, a tile's width), where rows run along memory.
_WIDTHS_ALONG = ((4, 4), (16, 16), (128, 64), (1024, 256), (inf, 2048))
# (the most rows that it is for, a tile's width), where columns do.
_WIDTHS_ACROSS = ((8, 256), (32, 64), (64, 32), (inf, 16))


@plans(Reduce)
def plan_reduce(plan: Plan, primitive: Reduce, x: Operand, out: Operand) -> None:
    reduction, dims = primitive.reduction, primitive.dims
    if reduction in ("argmax", "argmin"):
        _plan_arg_reduce(plan, reduction.removeprefix("arg"), dims, x, out)
    else:
        _plan_reduction(plan, primitive, [x], out, None)


@plans(MapThenReduce)
def plan_map_then_reduce(plan: Plan, primitive: MapThenReduce, *operands: Operand) -> None:
    _plan_reduction(plan, primitive.reduce, operands[:-1], operands[-1], primitive.map.program)


def _plan_reduction(
    plan: Plan, reduce: Reduce, inputs: Sequence[Operand], out: Operand, program: Program | None
) -> None:
    is_mean = reduce.reduction == "mean"
    divisor = prod(inputs[0].shape[dim] for dim in reduce.dims) if is_mean else 1
    fold = "sum" if is_mean else reduce.reduction
    _plan_fold(plan, fold, reduce.dims, inputs, out, divisor, program)


def plan_sum_of_parts(plan: Plan, parts: Operand, out: Operand) -> None:
    """Add up `parts` (count, *out.shape) into the contiguous `out`, rounding once."""
    _plan_fold(plan, "sum", (0,), [parts], _with_leading_dim(out))


def reduction_tile(rows: int, columns: int, across: bool, compute: AnyDType) -> Tile:
    """The tile for reducing each row, where memory runs `across` the rows or along them."""
    # A small tensor, such as partial sums, is in cache: few steps matter more than long runs.
    few_steps = columns <= 16 or (columns <= 1024 and rows * columns <= _SMALL_ELEMENTS)
    if across and not few_steps:
        width = next(width for most, width in _WIDTHS_ACROSS if rows <= most)
    else:
        width = next(width for longest, width in _WIDTHS_ALONG if columns <= longest)
    return Tile(_TILE_ELEMENTS // width, width, 0 if across else 1, max(compute.size_in_bytes, 4))


class Pass:
    """One launch's walk, in its largest input's memory order. It leaves `splits` values a result.

    The inputs have one shape, and the values that are folded have `dtype`.
    """

    def __init__(
        self,
        gpu: Gpu,
        dims: Shape,
        inputs: Sequence[Operand],
        out: Operand,
        dtype: AnyDType,
        fold: str,
    ) -> None:
        x, compute = max(inputs, key=_stored_bytes), _compute_dtype(dtype, fold)
        kept = [dim for dim in range(len(x.shape)) if dim not in dims]
        shape_and_strides = x.shape, x.strides, *(each.strides for each in inputs)
        kept_sizes, (kept_strides, *all_kept, out_strides) = memory_order(
            *(tuple(values[dim] for dim in kept) for values in (*shape_and_strides, out.strides))
        )
        sizes, strides, *rest = (tuple(values[dim] for dim in dims) for values in shape_and_strides)
        # Dims merge less where an element's number must be recovered from its place in the walk.
        numbering = row_major(sizes).strides if fold.startswith("arg") else strides
        sizes, (strides, *all_reduced, self.number_strides) = memory_order(
            sizes, strides, *rest, numbering
        )
        walks = list(zip(all_kept, all_reduced))
        self.varies = tuple((any(down), any(along)) for down, along in walks)

        rows, columns = prod(kept_sizes), prod(sizes)
        across = spacing(kept_strides[-1]) < spacing(strides[-1])
        tile = reduction_tile(rows, columns, across, compute)
        row_blocks = ceil_div(rows, tile.rows)
        self.splits, steps = split_rows(gpu, tile, row_blocks, columns)
        self.programs = row_blocks * self.splits
        beyond = max(
            overhang(tile.rows, kept_sizes, down) + overhang(tile.columns, sizes, along)
            for down, along in walks
        )
        self.index = tile_index_type(beyond, *inputs)

        extent = (kept_sizes if across else sizes)[-1]
        lengths = [
            vector_length(each.dtype, extent, *down, *along)
            for each, (down, along) in zip(inputs, walks)
        ]
        self.tensors = [
            (reads(each), hint_strides(down, length), hint_strides(along, length))
            for each, (down, along), length in zip(inputs, walks, lengths)
        ]
        row_hint, column_hint = (max(lengths), 1) if across else (1, max(lengths))
        dense_out = row_hint > 1 and out_strides[-1] == 1
        self.out_strides = hint_strides(out_strides, row_hint) if dense_out else out_strides
        fold = fold.removeprefix("arg")
        self.arguments: dict[str, Any] = {
            "shape": (
                hint_sizes(kept_sizes, row_hint),
                Int(rows, row_hint),
                hint_sizes(sizes, column_hint),
                Int(columns, column_hint),
            ),
            "steps": steps,
            "warps": tile.warps,
            "FOLD": fold,
            "IDENTITY": _identity(fold, dtype),
            "COMPUTE": triton_type(compute),
            **tile.constants,
        }


def _plan_fold(
    plan: Plan,
    fold: str,
    dims: Shape,
    inputs: Sequence[Operand],
    out: Operand,
    divisor: int = 1,
    program: Program | None = None,
) -> None:
    """Fold the one input, or what `program` makes of the inputs."""
    dtype = program.dtype_of(program.results[0]) if program else inputs[0].dtype
    compute = _compute_dtype(dtype, fold)
    walk = Pass(plan.gpu, dims, inputs, out, dtype, fold)
    last = walk.splits == 1
    target = out if last else plan.scratch((walk.splits, *out.shape), compute)
    plan.launch(
        kernels.reduce,
        walk.programs,
        x=(*walk.tensors, *scalar_arguments(program).values()) if program else walk.tensors[0],
        out=(writes(target), walk.out_strides),
        divisor=divisor if last else 1,
        MAP=tile_function(TileForm(program, walk.varies, False)) if program else None,
        INDEX=walk.index,
        **walk.arguments,
    )
    if not last:
        _plan_fold(plan, fold, (0,), [target], _with_leading_dim(out), divisor)


def _plan_arg_reduce(
    plan: Plan,
    fold: str,
    dims: Shape,
    x: Operand,
    out: Operand,
    x_numbers: Operand | None = None,
) -> None:
    compute = _compute_dtype(x.dtype, fold)
    walk = Pass(plan.gpu, dims, [x], out, x.dtype, f"arg{fold}")
    numbers, extremes = out, None
    if walk.splits > 1:
        numbers = plan.scratch((walk.splits, *out.shape), i64)
        extremes = plan.scratch(numbers.shape, compute)
    plan.launch(
        kernels.arg_reduce,
        walk.programs,
        x=walk.tensors[0],
        x_numbers=reads(x_numbers) if x_numbers else None,
        number_strides=walk.number_strides,
        out=(writes(numbers), walk.out_strides),
        extremes=writes(extremes) if extremes else None,
        INDEX=tl.int64 if x_numbers else walk.index,  # x may be small, and its numbers large
        **walk.arguments,
    )
    if extremes:
        _plan_arg_reduce(plan, fold, (0,), extremes, _with_leading_dim(out), numbers)


def _stored_bytes(x: Operand) -> int:
    return prod(size for size, stride in zip(x.shape, x.strides) if stride) * x.dtype.size_in_bytes


def _with_leading_dim(contiguous: Operand) -> Operand:
    shape, strides, offset = contiguous.layout
    return contiguous.viewed(Layout((1, *shape), (0, *strides), offset))


def _compute_dtype(dtype: AnyDType, fold: str) -> AnyDType:
    if dtype.kind is Kind.FLOAT:
        return dtype._compute
    if fold in ("sum", "prod"):
        return i64
    return dtype if dtype.size_in_bytes >= 4 else i32


def _identity(fold: str, dtype: AnyDType) -> float:
    if fold in ("sum", "prod"):
        return int(fold == "prod")
    if dtype.kind is Kind.FLOAT:
        return -inf if fold == "max" else inf
    values = range(2) if dtype.kind is Kind.BOOL else dtype._int_range
    return values[0] if fold == "max" else values[-1]
