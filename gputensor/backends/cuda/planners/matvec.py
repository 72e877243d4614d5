"""Plans for products with one row or a few, as in decoding. Their weights' bytes set the time."""

from dataclasses import replace
from itertools import islice
from math import prod

from triton import next_power_of_2

from gputensor.backends.cuda.launch import Argument, CallScalar, Const, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type
from gputensor.backends.cuda.planners import tiling
from gputensor.backends.cuda.planners.elementwise import scalar_arguments
from gputensor.backends.cuda.planners.matmul_choice import sum_dtype
from gputensor.backends.cuda.planners.matmul_operands import (
    hints,
    is_transposed,
    matrix_argument,
    overhang,
    transposed,
)
from gputensor.backends.cuda.planners.reductions import Result, plan_finish, reduction_tile
from gputensor.core.dtypes import AnyDType, f32
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import MOST_ROWS, LayerNorm, Projections, RmsNorm
from gputensor.core.program import Load
from gputensor.triton_kernels import matmul as kernels
from gputensor.triton_kernels.projections import project
from gputensor.triton_kernels.rows import Tile

_SMALL_WEIGHT = 2**22  # elements: about what a GPU can have on the way at once
_PROJECTION_TILE_BYTES = 8 * 1024


def plan_matvec(plan: Plan, matrix: Operand, vector: Operand, out: Result) -> None:
    *batch_sizes, m, k = matrix.shape
    batches, compute, lengths = prod(batch_sizes), sum_dtype(matrix.dtype), hints(matrix)
    tile = _matvec_tile(matrix, compute)
    row_blocks = batches * ceil_div(m, tile.rows)
    splits, steps = tiling.split_rows(plan.gpu, tile, row_blocks, k)
    target = out.in_parts(plan, splits, compute)
    beyond = max(overhang(matrix, tile.rows, tile.columns), overhang(vector, tile.columns, 0))
    if target.program:
        beyond = max(beyond, target.overhang(ceil_div(tile.rows, out.width.value), 0))
    plan.launch(
        kernels.matvec,
        splits * row_blocks,
        warps=tile.warps,
        multiply_adds=batches * m * k,
        matrix=matrix_argument(matrix),
        vector=matrix_argument(vector),
        batch_sizes=tuple(batch_sizes),
        batches=batches,
        m=Int(m, lengths.rows),
        k=Int(k, max(lengths.columns, hints(vector).rows)),
        steps=steps,
        width=out.width if target.program else None,
        COMPUTE=triton_type(compute),
        INDEX=tiling.tile_index_type(beyond, matrix, vector, *target.tensors),
        **target.arguments(),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        AXIS=tile.axis,
    )
    if splits > 1:
        plan_finish(plan, target.parts(splits), out)


def _matvec_tile(matrix: Operand, compute: AnyDType) -> Tile:
    """A small weight's time is the memory's latency once for each step, so it takes only one."""
    m, k = matrix.shape[-2:]
    tile = reduction_tile(m, k, is_transposed(matrix), compute)
    elements, width = tile.rows * tile.columns, next_power_of_2(k)
    if tile.axis == 1 and tile.columns < width <= elements and prod(matrix.shape) <= _SMALL_WEIGHT:
        return replace(tile, rows=elements // width, columns=width)
    return tile


@plans(Projections)
def plan_projections(plan: Plan, primitive: Projections, x: Operand, *operands: Operand) -> None:
    norm, (rows, k) = primitive.norm, x.shape
    inputs = iter(operands)
    outputs = iter(operands[-sum(len(each.program.results) for _, each in primitive.parts) :])
    gain = next(inputs) if isinstance(norm, RmsNorm) or (norm and norm.weighted) else None
    bias = next(inputs) if isinstance(norm, LayerNorm) and norm.biased else None
    tile = _projection_tile(rows, k, x.dtype)
    parts: list[Argument] = []
    programs, columns, first_scalar = 0, 0, int(norm is not None)
    for products, each in primitive.parts:
        program = each.program
        weights = [transposed(weight) for weight in islice(inputs, products)]
        extras = list(islice(inputs, sum(isinstance(x, Load) for x in program.steps) - products))
        result = Result(list(islice(outputs, len(program.results))), extras, program)
        epilogue, n = result.arguments(first_scalar=first_scalar), weights[0].shape[0]
        matrices = tuple(_matrix(weight)[:2] for weight in weights)
        parts.append(
            (Int(programs), Int(n), matrices, epilogue["out"], Const(epilogue["EPILOGUE"]))
        )
        programs, columns = programs + ceil_div(n, tile.rows), columns + products * n
        first_scalar += len(scalar_arguments(program))
    beyond = 2 * (tile.columns + MOST_ROWS) * max(max(y.strides) for y in (x, *operands))
    plan.launch(
        project,
        programs,
        warps=tile.warps,
        stages=1,
        multiply_adds=rows * columns * k,
        x=_matrix(x),
        eps=CallScalar(0, f32) if norm else None,
        gain=gain and (reads(gain), tiling.hint_stride(gain.strides[0], 1)),
        bias=bias and (reads(bias), tiling.hint_stride(bias.strides[0], 1)),
        parts=tuple(parts),
        rows=rows,
        k=Int(k, tiling.vector_length(x.dtype, k, 1)),
        CENTERED=isinstance(norm, LayerNorm),
        PRECISION="tf32" if primitive.matmul.allow_tf32 else "ieee",
        ROWS=1 if rows == 1 else MOST_ROWS,
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        ONE_STEP=k <= tile.columns,
        INDEX=tiling.tile_index_type(beyond, x, *operands),
    )


def _projection_tile(rows: int, k: int, dtype: AnyDType) -> Tile:
    """Of a weight. For one row of a narrow model it holds whole columns, and takes one step."""
    elements = _PROJECTION_TILE_BYTES // dtype.size_in_bytes
    width = min(max(next_power_of_2(k), 256), 1024) if rows == 1 else elements // MOST_ROWS
    return Tile(elements // width, width, 1, 8 if rows == 1 else 4)


def _matrix(x: Operand) -> tuple[Argument, ...]:
    length = hints(x).columns
    return reads(x), Int(x.strides[0], length), tiling.hint_stride(x.strides[1], length)
