"""Plans for matrix products: by tiles, through pointers or descriptors, or by a vector."""

from math import prod
from typing import Any

from triton import next_power_of_2

from gputensor.backends.cuda.launch import Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.matmul_choice import (
    Epilogue,
    Problem,
    choose_config,
    slice_width,
    sum_dtype,
    tile_count,
)
from gputensor.backends.cuda.planners.matmul_configs import (
    Config,
    multiplies_from_shared,
    persistent_configs,
)
from gputensor.backends.cuda.planners.matmul_operands import (
    hints,
    is_describable,
    is_transposed,
    loads_wide,
    matrix_argument,
    overhang,
    padded,
    simplified,
    stack_argument,
    transposed,
    viewed,
)
from gputensor.backends.cuda.planners.reductions import plan_reduce, reduction_tile
from gputensor.backends.cuda.planners.results import Result, plan_finish, stacked
from gputensor.backends.cuda.planners.tiling import Tile, split_rows, tile_index_type
from gputensor.core.dtypes import AnyDType, bf16, f16, f32
from gputensor.core.fused.chains import MatmulThenMap, MatmulWithRowSums
from gputensor.core.layout import row_major
from gputensor.core.primitives import Matmul, Reduce
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import matmul as kernels
from gputensor.triton_kernels.matmul_persistent import matmul_persistent

# An operand is copied for the sake of wide loads if each of its elements is used so many times,
# in a product that takes much longer than a launch.
_PADDING_REUSE = 256
_PADDING_MULTIPLY_ADDS = 2**30

_SMALL_WEIGHT = 2**22  # elements: about what a GPU can have on the way at once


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
        _plan_tiles(plan, *simplified(a, b), Result([stacked(out)]), False, sums)
    else:
        plan_matmul(plan, primitive.matmul, a, b, out)
        plan_reduce(plan, Reduce("sum", (1,)), a, viewed(sums, (*sums.shape, 1), (1, 0)))


def _plan_product(plan: Plan, primitive: Matmul, a: Operand, b: Operand, out: Result) -> None:
    a, b = simplified(a, b)
    if b.shape[-1] == 1:
        _plan_matvec(plan, a, b, out)
    elif a.shape[-2] == 1:
        _plan_matvec(plan, transposed(b), transposed(a), out)
    else:
        _plan_tiles(plan, a, b, out, primitive.allow_tf32 and a.dtype is f32)


def _plan_tiles(
    plan: Plan, a: Operand, b: Operand, out: Result, tf32: bool, sums: Operand | None = None
) -> None:
    (*batch_sizes, m, k), n = a.shape, b.shape[-1]
    batches = prod(batch_sizes)
    a, b = _widened(plan, a, b, out)
    problem = Problem(
        *(a.dtype, batches, m, n, k, tf32),
        transposed=(is_transposed(a), is_transposed(b)),
        wide_loads=loads_wide(a) and loads_wide(b),
        wide_stores=out.vectorized,
        describable=_is_describable(plan, a, b, out),
        row_sums=sums is not None,
        epilogue=_epilogue(out),
    )
    config, splits = choice = choose_config(plan, problem)
    target = _target(plan, out, splits, problem.compute)
    shares = sums and (sums if splits == 1 else plan.scratch((splits, m), problem.compute))
    ones = ceil_div(n, config.n) * kernels.ONES.value if sums else 0  # columns that give the sums
    launch = _launch_persistent if config.resident else _launch_pointers
    launch(
        *(plan, problem, config, splits * tile_count(problem, config), a, b, target),
        warps=config.warps,
        stages=config.stages,
        multiply_adds=batches * m * (n + ones) * k,
        row_sums=writes(shares) if shares else None,
        batches=batches,
        steps=ceil_div(k, splits * config.k),
        SLICE=slice_width(plan.gpu, problem, choice),
        BLOCK_M=config.m,
        BLOCK_N=config.n,
        BLOCK_K=config.k,
    )
    if splits > 1:
        plan_finish(plan, _parts(target, splits), out, (shares, sums) if shares and sums else None)


def _launch_pointers(
    plan: Plan,
    problem: Problem,
    config: Config,
    tiles: int,
    a: Operand,
    b: Operand,
    out: Result,
    **shared: Any,
) -> None:
    m, n, k = problem.m, problem.n, problem.k
    a_hints, b_hints = hints(a), hints(b)
    extents, multiples = (*a.shape[-2:], *b.shape[-2:]), (*a_hints, *b_hints)
    exact = extents == (m, k, k, n)
    beyond = max(overhang(a, config.m, config.k), overhang(b, config.k, config.n))
    beyond = max(beyond, out.overhang(config.m, config.n))
    plan.launch(
        kernels.matmul,
        tiles,
        a=matrix_argument(a),
        b=matrix_argument(b),
        extents=None if exact else tuple(map(Int, extents, multiples)),
        batch_sizes=a.shape[:-2],
        m=Int(m, a_hints.rows if exact else 1),
        n=Int(n, max(b_hints.columns if exact else 1, out.width.multiple_of)),
        k=Int(k, max(a_hints.columns, b_hints.rows) if exact else 1),
        PRECISION="tf32" if problem.tf32 else "ieee",
        COMPUTE=triton_type(problem.compute),
        INDEX=tile_index_type(beyond, a, b, *out.tensors),
        **out.arguments(),
        **shared,
    )


def _launch_persistent(
    plan: Plan,
    problem: Problem,
    config: Config,
    tiles: int,
    a: Operand,
    b: Operand,
    out: Result,
    **shared: Any,
) -> None:
    arguments = out.arguments()
    operands = arguments["out"] if out.program else ()
    plan.launch(
        matmul_persistent,
        min(tiles, config.resident * plan.gpu.multiprocessors),
        descriptors=2 + len(out.outputs),
        a=stack_argument(reads(a)),
        b=stack_argument(reads(b)),
        extras=operands[: len(out.extras)],
        outputs=tuple(stack_argument(writes(_unstacked(x, problem.m))) for x in out.outputs),
        scalars=operands[len(out.tensors) :],
        tile_count=tiles,
        m=problem.m,
        n=out.width,
        k=problem.k,
        EPILOGUE=arguments["EPILOGUE"],
        A_TRANSPOSED=problem.transposed[0],
        B_TRANSPOSED=problem.transposed[1],
        INDEX=tile_index_type(out.overhang(config.m, config.n), *out.tensors),
        **shared,
    )


def _widened(plan: Plan, a: Operand, b: Operand, out: Result) -> tuple[Operand, Operand]:
    """Large halves of odd sizes as padded copies: narrow loads cost several times the product."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype not in (bf16, f16) or plan.gpu.arch < 80 or _is_describable(plan, a, b, out):
        return a, b
    pays = (loads_wide(a) or n >= _PADDING_REUSE) and (loads_wide(b) or m >= _PADDING_REUSE)
    if not pays or prod(a.shape[:-2]) * m * n * k < _PADDING_MULTIPLY_ADDS:
        return a, b
    return a if loads_wide(a) else padded(plan, a), b if loads_wide(b) else padded(plan, b)


def _is_describable(plan: Plan, a: Operand, b: Operand, out: Result) -> bool:
    """The TMA stores whole 16 bytes even at the end of a row, so the outputs must be vectorized."""
    if not (persistent_configs(plan.gpu, a.dtype) and out.vectorized):
        return False
    m = out.outputs[0].shape[0] // prod(a.shape[:-2])
    outputs = [_unstacked(x, m) for x in out.outputs]
    floats = all(x.dtype in (bf16, f16, f32) for x in outputs)
    return floats and all(map(is_describable, (a, b, *outputs)))


def _unstacked(x: Operand, m: int) -> Operand:
    """As matrices of m rows, so that a tile is clipped at the end of its own."""
    return viewed(x, (x.shape[0] // m, m, x.shape[1]), (m * x.strides[0], *x.strides))


def _epilogue(out: Result) -> Epilogue:
    return Epilogue(
        steps=len(out.program.steps) if out.program else 0,
        stored=sum(dtype.size_in_bytes for dtype in {x.dtype for x in out.outputs}),
        loaded=sum(x.dtype.size_in_bytes for x in out.extras if all(x.strides)),
        has_extras=bool(out.extras),
    )


def _plan_matvec(plan: Plan, matrix: Operand, vector: Operand, out: Result) -> None:
    *batch_sizes, m, k = matrix.shape
    batches, compute, lengths = prod(batch_sizes), sum_dtype(matrix.dtype), hints(matrix)
    tile = _matvec_tile(matrix, compute)
    row_blocks = batches * ceil_div(m, tile.rows)
    splits, steps = split_rows(plan.gpu, tile, row_blocks, k)
    target = _target(plan, out, splits, compute)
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
        INDEX=tile_index_type(beyond, matrix, vector, *target.tensors),
        **target.arguments(),
        **tile.constants,
    )
    if splits > 1:
        plan_finish(plan, _parts(target, splits), out)


def _matvec_tile(matrix: Operand, compute: AnyDType) -> Tile:
    """A small weight's time is the memory's latency once for each step, so it takes only one."""
    m, k = matrix.shape[-2:]
    tile = reduction_tile(m, k, is_transposed(matrix), compute)
    elements, width = tile.rows * tile.columns, next_power_of_2(k)
    if tile.axis == 1 and tile.columns < width <= elements and prod(matrix.shape) <= _SMALL_WEIGHT:
        return tile._replace(rows=elements // width, columns=width)
    return tile


def _target(plan: Plan, out: Result, splits: int, compute: AnyDType) -> Result:
    rows, n = out.outputs[0].shape
    return out if splits == 1 else Result([plan.scratch((splits * rows, n), compute)])


def _parts(target: Result, splits: int) -> Operand:
    (parts,) = target.outputs
    return parts.viewed(row_major((splits, target.elements // splits)))
