"""Ops that every rank takes part in.

Their gradients are those of the sum of all ranks' losses, so backward is collective too.
"""

from math import prod
from typing import Any

from gputensor.core.collectives import Collective, Pattern
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import IndexRangeError, KindError, MetaTensorError, ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape
from gputensor.core.ranks import Ranks, current_ranks
from gputensor.core.record import Record, alias, empty
from gputensor.ops.checks import R, as_int, check_choice, check_tensor
from gputensor.ops.elementwise import apply, cast, contiguous, copy, filled
from gputensor.ops.expression import div
from gputensor.ops.reductions import reduce
from gputensor.ops.views import reshape, unsqueeze


def exchange(
    ranks: Ranks, pattern: Pattern, purpose: str, x: Record, out: Record, root: int = 0
) -> None:
    """One collective on contiguous tensors, among more than one rank and unseen by the graph."""
    op = purpose.partition(" ")[0]
    if x.is_meta:
        raise MetaTensorError(f"{op}: a meta tensor has no values to send")
    purpose += f" ({x.dtype} {x.shape} on {x.device.type})"
    if 0 in x.shape:  # nothing to carry, but the ranks must still find that they agree on that
        x = filled(x, 0, (ranks.size,))
        out = empty((ranks.size**2,), x.dtype, x.device)
    carrier = ranks.carrier(op, x.device)
    out._storage._version += 1
    dispatch(Collective(pattern, x.dtype, prod(x.shape), purpose, carrier, root), (x,), (out,))


def _exchanged(pattern: Pattern, purpose: str, x: R, shape: Shape, root: int = 0) -> R:
    ranks = current_ranks(pattern)
    if ranks.size == 1:
        return copy(alias(x))  # type: ignore[no-any-return]
    out: R = empty(shape, x.dtype, x.device)
    exchange(ranks, pattern, purpose, contiguous(alias(x)), out, root)
    return out


def _summed(pattern: Pattern, x: Record, how: str, shape: Shape) -> Any:
    """Halves are added in f32 and rounded once, and Ints and Bools in i64."""
    is_float = x.dtype.kind is Kind.FLOAT
    if how == "mean" and not is_float:
        raise KindError(f"{pattern}: 'mean' needs a Float tensor, not {x.dtype}; use cast_float()")
    wide = cast(alias(x), x.dtype._compute if is_float else i64)
    total = _exchanged(pattern, f"{pattern} {how!r}", wide, shape)
    if how == "mean":
        return apply(div, total, current_ranks(pattern).size, dtype=x.dtype)
    return cast(total, x.dtype) if is_float else total


def all_reduce(x: Record, how: str) -> Any:
    check_tensor("all_reduce", x)
    check_choice("all_reduce", "op", how, ("sum", "mean", "max", "min"))
    if how in ("max", "min"):  # neither MPI's nor NCCL's own promise to pass on NaN
        each = all_gather(unsqueeze(x, 0), f"all_reduce {how!r}")
        return reduce("max" if how == "max" else "min", each, 0)
    out = _summed("all_reduce", x, how, x.shape)
    if tracked(x):
        attach("all_reduce", out, (x,), lambda grad, _: (all_reduce(grad, how),))
    return out


def all_gather(x: R, purpose: str = "all_gather") -> R:
    check_tensor("all_gather", x)
    x = x if x.shape else reshape(x, (1,))
    shape = (current_ranks("all_gather").size * x.shape[0], *x.shape[1:])
    out = _exchanged("all_gather", purpose, x, shape)
    if tracked(x):
        attach("all_gather", out, (x,), lambda grad, _: (reduce_scatter(grad, "sum"),))
    return out


def reduce_scatter(x: Record, how: str) -> Any:
    op = "reduce_scatter"
    check_tensor(op, x)
    check_choice(op, "op", how, ("sum", "mean"))
    size = current_ranks(op).size
    if not x.shape or x.shape[0] % size:
        raise ShapeError(f"{op}: needs a dim 0 that the {size} ranks divide, not shape {x.shape}")
    out = _summed("reduce_scatter", x, how, (x.shape[0] // size, *x.shape[1:]))

    def rule(grad: Record, _: object) -> tuple[Record]:
        return (all_gather(apply(div, grad, size) if how == "mean" else grad),)

    if tracked(x):
        attach(op, out, (x,), rule)
    return out


def broadcast(x: R, root: int) -> R:
    op = "broadcast"
    check_tensor(op, x)
    ranks, root = current_ranks(op), as_int(op, "root", root)
    if not 0 <= root < ranks.size:
        raise IndexRangeError(f"{op}: root must be a rank from 0 to {ranks.size - 1}, not {root}")
    out = _exchanged("broadcast", f"{op} from rank {root}", x, x.shape, root)

    def rule(grad: Record, _: object) -> tuple[Record]:
        total = all_reduce(grad, "sum")
        return (total if ranks.rank == root else filled(total, 0),)

    if tracked(x):
        attach(op, out, (x,), rule)
    return out
