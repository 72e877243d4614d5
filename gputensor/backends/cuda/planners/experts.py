"""Plans for a mixture of experts: its sort, its products over groups, and its activation.

A plan cannot know the sizes of the groups. Its grid holds for any sizes, while its blocks, its
counts and its time are those of rows that are spread over all the groups.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cuda.launch import Argument, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, size_class, triton_type, writes
from gputensor.backends.cuda.planners.matmul_choice import (
    Choice,
    MatmulConfig,
    MatmulProblem,
    configs,
    launch_clocks,
    tile_count,
)
from gputensor.backends.cuda.planners.matmul_operands import (
    hints,
    is_transposed,
    loads_wide,
    matrix_argument,
    overhang,
    viewed,
)
from gputensor.backends.cuda.planners.tiling import hint_stride, tile_index_type, vector_length
from gputensor.backends.cuda.time_model import launch_seconds
from gputensor.core import primitives as prims
from gputensor.core.layout import ceil_div
from gputensor.triton_kernels import experts, ragged_matmul

_SORT_BLOCK, _SORT_WARPS = 4096, 16
_SORT_STEP_CLOCKS = 3000  # an estimate: two waits for the L2 cache, and a scan
_CONFIGS_TO_TIME = 6
_FORWARD_TILE, _BACKWARD_TILE = (8, 256), (4, 256)


@plans(prims.SortByExpert)
def plan_sort_by_expert(
    plan: Plan, primitive: prims.SortByExpert, ids: Operand, order: Operand, ends: Operand
) -> None:
    (count,), (programs,) = ids.shape, ends.shape
    waves = ceil_div(programs, plan.gpu.multiprocessors)
    plan.launch(
        experts.sort_by_expert,
        programs,
        warps=_SORT_WARPS,
        clocks=waves * ceil_div(count, _SORT_BLOCK) * _SORT_STEP_CLOCKS,
        ids=_vector(ids),
        order=writes(order),
        ends=writes(ends),
        fault=plan.fault_site(prims.bad_expert, primitive.op),
        count=count,
        BLOCK=_SORT_BLOCK,
        INDEX=tile_index_type(_SORT_BLOCK * ids.strides[0], ids, order),
    )


@plans(prims.RaggedMatmul)
def plan_ragged_matmul(
    plan: Plan,
    primitive: prims.RaggedMatmul,
    a: Operand,
    b: Operand,
    ends: Operand,
    *rest: Operand,
) -> None:
    a, b, order, out = _plain(a), _plain(b), rest[0], rest[-1]
    (m, n), (groups, k, _) = out.shape, b.shape
    used = min(groups, m)
    problem = _problem(primitive.matmul, a, b, out, not is_transposed(a))

    def as_tiled(config: MatmulConfig) -> MatmulProblem:
        """On average, half of each group's last tile is empty."""
        return problem._replace(m=max(m + (used - 1) * config.m // 2, used * config.m))

    weights = used * k * n
    _spread_evenly(plan, ends, m)
    if primitive.routing != "none":
        plan.typical_inputs[order.slot] = lambda: np.random.default_rng(0).permutation(m)
    name = f"ragged matmul {primitive.routing} of {size_class(groups)} groups"
    config, clocks = _choose(plan, name, problem, as_tiled, prod(a.shape) + weights + m * n)
    most_row_tiles = (m + min(groups + 1, m) * (config.m - 1)) // config.m
    beyond = max(
        overhang(a, config.m, config.k), overhang(b, config.k, config.n), overhang(out, config.m, 0)
    )
    plan.launch(
        ragged_matmul.ragged_matmul,
        most_row_tiles * ceil_div(n, config.n),
        clocks=clocks,
        a=matrix_argument(a),
        b=_touching(b, weights),
        a_rows=(reads(order), primitive.share) if primitive.routing == "gather" else None,
        out_rows=reads(order) if primitive.routing == "scatter" else None,
        m=m,
        k=Int(k, max(hints(a).columns, hints(b).rows)),
        INDEX=tile_index_type(beyond, a, _one_matrix(b), out),
        **_arguments(plan, primitive.op, problem, config, ends, out),
    )


@plans(prims.RaggedInnerMatmul)
def plan_ragged_inner_matmul(
    plan: Plan,
    primitive: prims.RaggedInnerMatmul,
    a: Operand,
    b: Operand,
    ends: Operand,
    out: Operand,
) -> None:
    a, b, (groups, m, n), k = _plain(a), _plain(b), out.shape, a.shape[1]
    problem = _problem(primitive.matmul, a, b, out, is_transposed(a) and not is_transposed(b))

    def as_tiled(config: MatmulConfig) -> MatmulProblem:
        return problem._replace(batches=groups, k=ceil_div(k, groups))

    _spread_evenly(plan, ends, k)
    name = f"ragged inner matmul of {size_class(groups)} groups"
    config, clocks = _choose(plan, name, problem, as_tiled, (m + n) * k + groups * m * n)
    beyond = max(
        overhang(a, config.m, config.k), overhang(b, config.k, config.n), overhang(out, config.m, 0)
    )
    plan.launch(
        ragged_matmul.ragged_inner_matmul,
        groups * tile_count(problem, config),
        clocks=clocks,
        a=matrix_argument(a),
        b=matrix_argument(b),
        m=Int(m, hints(a).rows),
        k=k,
        INDEX=tile_index_type(beyond, a, b, _one_matrix(out)),
        **_arguments(plan, primitive.op, problem, config, ends, out),
    )


def _problem(
    matmul: prims.Matmul, a: Operand, b: Operand, out: Operand, cut_across_memory: bool
) -> MatmulProblem:
    """A group may start anywhere, so loads are narrow if memory runs along the dim that is cut."""
    m, n = out.shape[-2:]
    return MatmulProblem(
        *(a.dtype, 1, m, n, a.shape[1], matmul.allow_tf32),
        transposed=(is_transposed(a), is_transposed(b)),
        wide_loads=cut_across_memory and loads_wide(a) and loads_wide(b),
        wide_stores=out.aligned and vector_length(out.dtype, n, 1) > 1,
    )


def _spread_evenly(plan: Plan, ends: Operand, rows: int) -> None:
    (groups,) = ends.shape
    plan.typical_inputs[ends.slot] = lambda: np.arange(1, groups + 1) * rows // groups


def _choose(
    plan: Plan,
    name: str,
    problem: MatmulProblem,
    as_tiled: Callable[[MatmulConfig], MatmulProblem],
    elements: int,
) -> tuple[MatmulConfig, float]:
    """The quickest blocks and their clocks. `as_tiled` gives a dense product with as much work."""
    gpu, nbytes = plan.gpu, elements * problem.dtype.size_in_bytes
    table = configs(gpu, problem.dtype, problem.tf32, problem.wide_loads, problem.wide_stores)
    clocks = {config: launch_clocks(gpu, [as_tiled(config)], Choice(config, 1)) for config in table}

    def rank(config: MatmulConfig) -> tuple[float, float]:
        programs = tile_count(as_tiled(config), config)
        return launch_seconds(gpu, programs, nbytes, clocks[config]), clocks[config]

    m, n, k = map(size_class, (problem.m, problem.n, problem.k))
    likely = sorted(table, key=rank)[:_CONFIGS_TO_TIME]
    best = plan.choose(f"{name} {problem._replace(m=m, n=n, k=k)}", likely)
    return best, clocks[best]


def _arguments(
    plan: Plan,
    op: str,
    problem: MatmulProblem,
    config: MatmulConfig,
    ends: Operand,
    out: Operand,
) -> dict[str, Any]:
    """What the two products' launches have in common."""
    return {
        "warps": config.warps,
        "stages": config.stages,
        "multiply_adds": problem.m * problem.n * problem.k,
        "ends": _vector(ends),
        "out": writes(out),
        "fault": plan.fault_site(prims.bad_end, op),
        "groups": ends.shape[0],
        "n": _width(out),
        "PRECISION": "tf32" if problem.tf32 else "ieee",
        "COMPUTE": triton_type(problem.compute),
        "BLOCK_M": config.m,
        "BLOCK_N": config.n,
        "BLOCK_K": config.k,
    }


def _plain(x: Operand) -> Operand:
    """With stride 0 at dims of size 1."""
    return viewed(x, x.shape, x.strides)


def _one_matrix(stack: Operand) -> Operand:
    """The kernels find a group's matrix in i64, so only offsets within it need to fit INDEX."""
    return viewed(stack, stack.shape[1:], stack.strides[1:])


def _touching(stack: Operand, elements: int) -> Argument:
    argument = matrix_argument(stack)
    assert isinstance(argument, tuple)
    return replace(reads(stack), touched=elements), *argument[1:]


def _vector(x: Operand) -> Argument:
    return reads(x), hint_stride(x.strides[0], 1)


def _width(x: Operand) -> Int:
    return Int(x.shape[-1], vector_length(x.dtype, x.shape[-1], 1))


@plans(prims.WeightedSwiGLU)
def plan_weighted_swiglu(
    plan: Plan,
    primitive: prims.WeightedSwiGLU,
    x: Operand,
    weights: Operand,
    order: Operand,
    out: Operand,
) -> None:
    plan.launch(
        experts.weighted_swiglu,
        prod(map(ceil_div, out.shape, _FORWARD_TILE)),
        out=writes(out),
        **_activation_arguments(x, weights, order, out, _FORWARD_TILE),
    )


@plans(prims.WeightedSwiGLUBackward)
def plan_weighted_swiglu_backward(
    plan: Plan,
    primitive: prims.WeightedSwiGLUBackward,
    grad: Operand,
    x: Operand,
    weights: Operand,
    order: Operand,
    grad_x: Operand,
    grad_weights: Operand,
) -> None:
    plan.launch(
        experts.weighted_swiglu_backward,
        ceil_div(x.shape[0], _BACKWARD_TILE[0]),
        grad=reads(grad),
        grad_x=writes(grad_x),
        grad_weights=writes(grad_weights),
        COMPUTE=triton_type(x.dtype._compute),
        **_activation_arguments(x, weights, order, grad, _BACKWARD_TILE),
    )


def _activation_arguments(
    x: Operand, weights: Operand, order: Operand, half: Operand, tile: tuple[int, int]
) -> dict[str, Any]:
    return {
        "x": reads(x),
        "weights": _vector(weights),
        "order": reads(order),
        "m": x.shape[0],
        "n": _width(half),
        "SHAPE": tile,
        "INDEX": tile_index_type(overhang(x, *tile), x),
    }
