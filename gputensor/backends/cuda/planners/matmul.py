"""Plans for matrix products: the kernel, its blocks, and how far to split K."""

from math import prod
from typing import NamedTuple

from gputensor.backends.cuda.launch import Argument, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.matmul_configs import (
    choose_config,
    configs,
    multiplies_from_shared,
)
from gputensor.backends.cuda.planners.reductions import plan_reduce, reduction_tile
from gputensor.backends.cuda.planners.results import Result, plan_finish, stacked
from gputensor.backends.cuda.planners.tiling import (
    ceil_div,
    hint_stride,
    merge_dims,
    spacing,
    split_rows,
    tile_index_type,
    vector_length,
)
from gputensor.core.dtypes import AnyDType, Kind, f32, i64
from gputensor.core.fused.chains import MatmulThenMap, MatmulWithRowSums
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.primitives import Matmul, Reduce
from gputensor.triton_kernels import matmul as kernels

_SHORT_EPILOGUE_STEPS = 24


@plans(Matmul)
def plan_matmul(plan: Plan, primitive: Matmul, a: Operand, b: Operand, out: Operand) -> None:
    _plan_product(plan, primitive, a, b, Result([stacked(out)]))


@plans(MatmulThenMap)
def plan_matmul_then_map(
    plan: Plan, primitive: MatmulThenMap, a: Operand, b: Operand, *others: Operand
) -> None:
    program = primitive.map.program
    extra_count = len(others) - len(program.results)
    result = Result(others[extra_count:], others[:extra_count], program)
    _plan_product(plan, primitive.matmul, a, b, result)


@plans(MatmulWithRowSums)
def plan_matmul_with_row_sums(
    plan: Plan, primitive: MatmulWithRowSums, a: Operand, b: Operand, out: Operand, sums: Operand
) -> None:
    # Only halves pass through tensor cores unrounded. With `mma.sync`, a second product in the
    # loop makes Triton lay out the first one's warps badly, and spill.
    if a.dtype.size_in_bytes == 2 and multiplies_from_shared(plan.gpu) and 1 not in out.shape:
        _plan_tiles(plan, *_simplified(a, b), Result([stacked(out)]), False, sums)
    else:
        plan_matmul(plan, primitive.matmul, a, b, out)
        plan_reduce(plan, Reduce("sum", (1,)), a, _viewed(sums, (*sums.shape, 1), (1, 0)))


def _plan_product(plan: Plan, primitive: Matmul, a: Operand, b: Operand, out: Result) -> None:
    a, b = _simplified(a, b)
    if b.shape[-1] == 1:
        _plan_matvec(plan, a, b, out)
    elif a.shape[-2] == 1:
        _plan_matvec(plan, _transposed(b), _transposed(a), out)
    else:
        _plan_tiles(plan, a, b, out, primitive.allow_tf32 and a.dtype is f32)


def _plan_tiles(
    plan: Plan, a: Operand, b: Operand, out: Result, tf32: bool, sums: Operand | None = None
) -> None:
    *batch_sizes, m, k = a.shape
    n, batches = b.shape[-1], prod(batch_sizes)
    a_hints, b_hints = _hints(a), _hints(b)
    compute = _compute_dtype(a.dtype)
    wide_loads = a.aligned and b.aligned and min(max(a_hints), max(b_hints)) > 1
    table = configs(plan.gpu, a.dtype, tf32, wide_loads, out.vectorized)
    config, splits = choose_config(plan.gpu, table, compute.size_in_bytes, batches, m, n, k)
    target = _target(plan, out, splits, compute)
    shares = sums and (sums if splits == 1 else plan.scratch((splits, m), compute))
    beyond = max(_overhang(a, config.m, config.k), _overhang(b, config.k, config.n))
    beyond = max(beyond, target.overhang(config.m, config.n))
    ones = ceil_div(n, config.n) * kernels.ONES.value if sums else 0  # columns that give the sums
    plan.launch(
        kernels.matmul,
        splits * batches * ceil_div(m, config.m) * ceil_div(n, config.n),
        warps=config.warps,
        stages=config.stages,
        multiply_adds=batches * m * (n + ones) * k,
        a=_matrix(a),
        b=_matrix(b),
        row_sums=writes(shares) if shares else None,
        batch_sizes=tuple(batch_sizes),
        batches=batches,
        m=Int(m, a_hints.rows),
        n=Int(n, max(b_hints.columns, out.width.multiple_of)),
        k=Int(k, max(a_hints.columns, b_hints.rows)),
        steps=ceil_div(k, splits * config.k),
        SLICE=_sums_at_once(target) * 32 * config.warps // config.m,
        PRECISION="tf32" if tf32 else "ieee",
        COMPUTE=triton_type(compute),
        BLOCK_M=config.m,
        BLOCK_N=config.n,
        BLOCK_K=config.k,
        INDEX=tile_index_type(beyond, a, b, *target.tensors),
        **target.arguments(),
    )
    if splits > 1:
        plan_finish(plan, _parts(target, splits), out, (shares, sums) if shares and sums else None)


def _plan_matvec(plan: Plan, matrix: Operand, vector: Operand, out: Result) -> None:
    *batch_sizes, m, k = matrix.shape
    batches, compute, hints = prod(batch_sizes), _compute_dtype(matrix.dtype), _hints(matrix)
    across = spacing(matrix.strides[-2]) < spacing(matrix.strides[-1])
    tile = reduction_tile(m, k, across, compute)
    row_blocks = batches * ceil_div(m, tile.rows)
    splits, steps = split_rows(plan.gpu, tile, row_blocks, k)
    target = _target(plan, out, splits, compute)
    beyond = max(_overhang(matrix, tile.rows, tile.columns), _overhang(vector, tile.columns, 0))
    if target.program:
        beyond = max(beyond, target.overhang(ceil_div(tile.rows, out.width.value), 0))
    plan.launch(
        kernels.matvec,
        splits * row_blocks,
        warps=tile.warps,
        multiply_adds=batches * m * k,
        matrix=_matrix(matrix),
        vector=_matrix(vector),
        batch_sizes=tuple(batch_sizes),
        batches=batches,
        m=Int(m, hints.rows),
        k=Int(k, max(hints.columns, _hints(vector).rows)),
        steps=steps,
        width=out.width if target.program else None,
        COMPUTE=triton_type(compute),
        INDEX=tile_index_type(beyond, matrix, vector, *target.tensors),
        **target.arguments(),
        **tile.constants,
    )
    if splits > 1:
        plan_finish(plan, _parts(target, splits), out)


def _simplified(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """The operands with the fewest batch dims, at least one, and stride 0 at dims of size 1."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    # Merging m with the batch dims folds into it those that b is broadcast over: one tall product
    # wastes fewer rows of its tiles than many short ones.
    sizes, (a_strides, b_strides) = merge_dims(a.shape[:-1], a.strides[:-1], (*b.strides[:-2], 0))
    if m > 1 or b_strides[-1] == 0:
        m, row_stride = sizes[-1], a_strides[-1]
        sizes, (a_strides, b_strides) = merge_dims(sizes[:-1], a_strides[:-1], b_strides[:-1])
    else:
        row_stride = 0
    return (
        _viewed(a, (*sizes, m, k), (*a_strides, row_stride, a.strides[-1])),
        _viewed(b, (*sizes, k, n), (*b_strides, *b.strides[-2:])),
    )


def _viewed(x: Operand, shape: Shape, strides: Shape) -> Operand:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides))
    return x.viewed(Layout(shape, strides, x.layout.offset))


def _transposed(x: Operand) -> Operand:
    shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (x.shape, x.strides))
    return _viewed(x, shape, strides)


class _Hints(NamedTuple):
    """The elements in one load down a matrix's rows, and along its columns. One of them is 1."""

    rows: int
    columns: int


def _hints(x: Operand) -> _Hints:
    rows, columns = (
        vector_length(x.dtype, x.shape[dim], *x.strides) if x.strides[dim] == 1 else 1
        for dim in (-2, -1)
    )
    return _Hints(rows, columns)


def _matrix(x: Operand) -> Argument:
    length = max(_hints(x))
    *batch_strides, row_stride, column_stride = x.strides
    batch = tuple(Int(stride, length) for stride in batch_strides)
    return reads(x), batch, hint_stride(row_stride, length), hint_stride(column_stride, length)


def _overhang(x: Operand, block_rows: int, block_columns: int) -> int:
    return block_rows * x.strides[-2] + block_columns * x.strides[-1]


def _sums_at_once(out: Result) -> int:
    """How many a thread can take through the epilogue without spilling registers."""
    return 16 if out.program and len(out.program.steps) > _SHORT_EPILOGUE_STEPS else 32


def _target(plan: Plan, out: Result, splits: int, compute: AnyDType) -> Result:
    rows, n = out.outputs[0].shape
    return out if splits == 1 else Result([plan.scratch((splits * rows, n), compute)])


def _parts(target: Result, splits: int) -> Operand:
    (parts,) = target.outputs
    return parts.viewed(row_major((splits, target.elements // splits)))


def _compute_dtype(dtype: AnyDType) -> AnyDType:
    return dtype._compute if dtype.kind is Kind.FLOAT else i64
