"""How the plain ops run on all samples at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import Any

from gputensor.core.batched import Level, is_batched, levels_of, samples_of
from gputensor.core.dtypes import i64
from gputensor.core.errors import TransformError
from gputensor.core.grad_mode import unrecorded
from gputensor.core.graph import record_vjp, tracked
from gputensor.core.layout import Shape
from gputensor.core.tensor import TensorImpl, empty
from gputensor.ops.batching.interceptor import batches, refuse, rule_for
from gputensor.ops.batching.levels import make_room, per_sample_if_tracked, stacked
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_broadcasts_to
from gputensor.ops.collectives import AllGather, BroadcastFrom, Exchange, SumOverRanks
from gputensor.ops.generator import Draw
from gputensor.ops.host import Transfer
from gputensor.ops.indexing.gathering import BAD_ROW, Axis, Flip, Put, Take, checked_row
from gputensor.ops.indexing.joining import Cat, positions
from gputensor.ops.indexing.views import in_shape, permute, transpose
from gputensor.ops.indexing.writes import (
    Assign,
    Store,
    Update,
    assign,
    check_writable,
    store,
    write_is_recorded,
)
from gputensor.ops.launching import LaunchKernel
from gputensor.ops.linalg import Factor
from gputensor.ops.matmul import Product
from gputensor.ops.op import Detach, Op, View, as_tuple, tensors_in
from gputensor.ops.pointwise import expression
from gputensor.ops.pointwise.elementwise import (
    Generate,
    Pointwise,
    PointwiseMany,
    apply,
    copy,
    detach,
)
from gputensor.ops.pointwise.expression import Expr, Formula, Variable, eq, pick, position
from gputensor.ops.reductions import Argsort, Cumsum, Reduce
from gputensor.ops.tensor_lists import StoreEach

# These talk to other ranks, run a kernel that we cannot see into, or update an optimizer's state.
rule_for(Exchange, SumOverRanks, AllGather, BroadcastFrom, LaunchKernel, StoreEach)(refuse)
# These take no tensor of the user's. `Draws.standard` asks for all samples' numbers at once.
rule_for(Generate, Draw)(refuse)


@rule_for(View, Detach)
def _view(op: Op, level: Level, x: TensorImpl) -> Any:
    return op.apply(x)


def by_parts(op: Op, level: Level, *inputs: Any) -> Any:
    """The rule of an op whose `forward` and `vjp` only bind other ops."""
    return op.apply(*per_sample_if_tracked(inputs, levels_of(*inputs)))


def aligned(x: Any, level: Level, rank: int) -> Any:
    """x as it broadcasts against a stack of samples of this rank."""
    if not is_batched(x, level):
        return x
    return in_shape(stacked(x, level), (level.size, *(1,) * (rank - len(x.shape)), *x.shape))


def moved(x: R, source: int, place: int) -> R:
    order = [dim for dim in range(len(x.shape)) if dim != source]
    return x if source == place else permute(x, [*order[:place], source, *order[place:]])


def merged(x: R, level: Level, dim: int = 0) -> R:
    """The samples end to end along a dim."""
    shape = (*x.shape[:dim], level.size * x.shape[dim], *x.shape[dim + 1 :])
    return in_shape(moved(stacked(x, level), 0, dim), shape)


def parted(x: R, level: Level, shape: Shape, dim: int = 0) -> R:
    """The stack of samples of this shape, which lie end to end along a dim of x."""
    return moved(in_shape(x, (*shape[:dim], level.size, *shape[dim:])), dim, 0)


@batches(Pointwise, PointwiseMany)
def _elementwise(op: Any, level: Level, *inputs: Any) -> Any:
    shape = as_tuple(op.infer(*inputs))[0].shape
    return _on_aligned(op, level, shape, (), inputs)


def _on_aligned(
    op: Any, level: Level, shape: Shape, targets: Sequence[TensorImpl], arguments: Sequence[Any]
) -> Any:
    if formula := _given_position(op.formula, len(arguments)):
        like = tensors_in((*targets, *arguments))[0]
        op, arguments = replace(op, formula=formula), (*arguments, positions(shape, like))
    return bind(op, *[aligned(x, level, len(shape)) for x in (*targets, *arguments)])


@lru_cache(maxsize=4096)
def _given_position(formula: Formula, arity: int) -> Formula | None:
    """If the formula reads its `position`, one that takes that within a sample as an argument."""
    if position not in expression.in_order(_roots(formula(*map(Variable, range(arity))))):
        return None

    def rewritten(*arguments: Expr) -> Any:
        returned, new = formula(*arguments[:-1]), {position: arguments[-1]}
        for expr in expression.in_order(_roots(returned)):
            if isinstance(expr, expression.ScalarCall | expression.Checked):
                new[expr] = replace(expr, operands=tuple(new.get(x, x) for x in expr.operands))
        roots = tuple(new.get(root, root) for root in _roots(returned))
        return roots if isinstance(returned, tuple) else roots[0]

    rewritten.__name__ = formula.__name__
    return rewritten


def _roots(returned: Any) -> list[Expr]:
    return list(map(expression.as_expr, as_tuple(returned)))


@batches(Reduce, Flip)
def _over_dims(op: Any, level: Level, x: TensorImpl) -> Any:
    return bind(replace(op, dims=tuple(dim + 1 for dim in op.dims)), stacked(x, level))


@batches(Cumsum, Argsort, Cat)
def along_dim(op: Any, level: Level, *inputs: TensorImpl) -> Any:
    return bind(replace(op, dim=op.dim + 1), *[stacked(x, level) for x in inputs])


@batches(Factor)
def over_leading_dims(op: Op, level: Level, *inputs: TensorImpl) -> Any:
    return bind(op, *[stacked(x, level) for x in inputs])


@batches(Transfer)
def _transfer(op: Transfer, level: Level, x: TensorImpl, device: Any) -> Any:
    return bind(op, stacked(x, level), device)


@batches(Product)
def _product(op: Product, level: Level, a: TensorImpl, b: TensorImpl) -> Any:
    """A matrix that the samples share makes one tall product, and so does its gradient."""
    if len(b.shape) == 2 and not is_batched(b, level):
        rows = in_shape(stacked(a, level), (level.size * prod(a.shape[:-1]), a.shape[-1]))
        return in_shape(bind(op, rows, b), (level.size, *a.shape[:-1], b.shape[1]))
    if len(a.shape) == 2 and not is_batched(a, level):
        return transpose(_product(op, level, transpose(b), transpose(a)))
    rank = max(len(a.shape), len(b.shape))
    return bind(op, aligned(a, level, rank), aligned(b, level, rank))


@batches(Take)
def _take(op: Take, level: Level, x: TensorImpl, rows: TensorImpl) -> Any:
    axis, dim, shape = op.axis, op.axis.dim, op.infer(x, rows).shape
    if not is_batched(rows, level):
        return bind(replace(op, axis=axis._replace(dim=dim + 1)), stacked(x, level), rows)
    if not is_batched(x, level):
        out = bind(replace(op, axis=axis._replace(unique=False)), x, merged(rows, level))
        return parted(out, level, shape, dim)
    joint, numbers = _with_sample_as_index(axis, level, x, rows)
    out = bind(Take(joint), moved(stacked(x, level), 0, dim), numbers)
    if op.padding_row is not None and tracked(out):
        each = in_shape(merged(rows, level), (*numbers.shape, *(1,) * (len(shape) - dim - 1)))
        out = apply(pick, apply(eq, each, op.padding_row), detach(out), out)
    return parted(out, level, shape, dim)


def _with_sample_as_index(
    axis: Axis, level: Level, x: TensorImpl, rows: TensorImpl
) -> tuple[Axis, TensorImpl]:
    """For x's stack with the samples just before the axis: both as one axis, and its rows."""
    samples = positions((level.size, 1), rows)
    numbers = apply(
        _row_of_sample(axis.op), samples, stacked(rows, level), axis.size(x.shape), working=i64
    )
    return axis._replace(rank=axis.rank + 1), in_shape(numbers, (prod(numbers.shape),))


@cache
def _row_of_sample(op: str) -> Formula:
    def formula(sample: Expr, index: Expr, size: Expr) -> Expr:
        reported = eq(index, BAD_ROW)
        row = checked_row(pick(reported, 0, index), size, lambda i: sample * size + i)
        return pick(reported, BAD_ROW, row)

    formula.__name__ = op
    return formula


# Writes. The graph follows them on one sample's layouts, and only the work is done on stacks.


def _prepare(op: str, x: TensorImpl, inputs: Sequence[Any], recorded: bool) -> list[Any]:
    """Makes x ready for each sample's values. Gives the inputs that its node must have."""
    check_writable(op, x)
    if recorded and samples_of(x._storage).is_borrowed:
        raise TransformError(
            f"{op}: the gradient could not follow a write to an argument of gt.vmap; write to a "
            "copy(), or under gt.no_grad()"
        )
    make_room(op, x, levels := levels_of(*inputs))
    return per_sample_if_tracked(inputs, levels) if recorded else list(inputs)


@rule_for(Store)
def _store(op: Store, level: Level, *inputs: Any) -> None:
    targets, arguments = inputs[: op.count], inputs[op.count :]
    if op.guarded:
        refuse(op)
    for x in tensors_in(arguments):
        check_broadcasts_to(op.name, x.shape, targets[0].shape)
    for x in targets:
        _prepare(op.name, x, inputs, recorded=False)
    unrecorded(_on_aligned, op, level, targets[0].shape, targets, arguments)


@rule_for(Assign)
def _assign(op: Assign, level: Level, x: TensorImpl, value: Any) -> Any:
    recorded = write_is_recorded(op.name, x, (value,))
    _prepare(op.name, x, (), recorded)
    make_room(op.name, x, levels_of(value))
    return op.apply(x, *per_sample_if_tracked((value,), levels_of(x)))


@rule_for(Update)
def _update(op: Update, level: Level, *inputs: Any) -> Any:
    x, pure = inputs[0], op.functional(*inputs)
    op.apply(*[_without_values(y) if isinstance(y, TensorImpl) else y for y in inputs])  # checks
    if not write_is_recorded(op.name, x, inputs):
        store(op.name, op.formula, (x,), *inputs)
        return x
    # The gradient may need old values, which the write will replace.
    kept = [
        copy(y) if isinstance(y, TensorImpl) and y._storage is x._storage else y for y in inputs
    ]
    return assign(op.name, x, bind(pure, *kept))


def _without_values(x: TensorImpl) -> Any:
    return empty(x.shape, x.dtype, x.device, meta=True)


@rule_for(Put)
def _put(op: Put, level: Level, x: TensorImpl, rows: TensorImpl, source: TensorImpl) -> Any:
    recorded = op.recorded and tracked(x, source)
    inputs = _prepare(op.name, x, (x, rows, source), recorded)
    unrecorded(_put_stacks, op, level, x, rows, source)
    if recorded:
        record_vjp(op.name, x, inputs, op.vjp, rows)
    return x


def _put_stacks(op: Put, level: Level, x: TensorImpl, rows: TensorImpl, source: TensorImpl) -> None:
    dim, stack = op.axis.dim, stacked(x, level)
    if is_batched(rows, level):
        axis, rows = _with_sample_as_index(op.axis, level, x, rows)
        stack, source = moved(stack, 0, dim), merged(source, level, dim)
    else:
        axis, source = op.axis._replace(dim=dim + 1), stacked(source, level)
    bind(Put(axis, op.accumulate, False), stack, rows, source)
