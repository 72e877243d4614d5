"""Running products and extremes, composed from log₂(n) rounds of elementwise ops."""

from typing import Any

from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import R, as_dims, as_int
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.indexing.joining import cat, positions, stack
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, detach
from gputensor.ops.pointwise.expression import Expr, Formula, eq, pick


def scan(op: str, combine: Formula, x: R, dim: int) -> R:
    """The running `combine` along a dim. Each round halves the length, so the work is linear."""
    dims = as_dims(op, x, as_int(op, "dim", dim))
    if not dims or x.shape[dims[0]] < 2:
        return copy(x)
    dim, size = dims[0], x.shape[dims[0]]

    def part(whole: R, start: int, end: int, step: int = 1) -> R:
        return views.slice_(op, whole, dim, start, end, step)

    odd = scan(op, combine, apply(combine, part(x, 0, size - 1, 2), part(x, 1, size, 2)), dim)
    later = apply(combine, part(odd, 0, (size - 1) // 2), part(x, 2, size, 2))
    even, pairs = cat([part(x, 0, 1), later], dim), size // 2
    out = views.flatten(stack([part(even, 0, pairs), odd], dim + 1), dim, dim + 1)
    return cat([out, part(even, pairs, pairs + 1)], dim) if size % 2 else out


def _reaches(x: Expr, best: Expr) -> Expr:
    return eq(x, best) | functions.isnan(x)


def running_extreme(op: str, extreme: Formula, x: R, dim: int) -> tuple[R, Any]:
    """The values, and the last place so far at which each was seen."""
    best = scan(op, extreme, detach(x), dim)
    if not x.shape:
        return copy(x), positions((), x)
    along = tuple(size if d == dim % len(x.shape) else 1 for d, size in enumerate(x.shape))
    reached: TensorImpl = apply(_reaches, detach(x), best)
    indices = scan(op, functions.maximum, apply(pick, reached, positions(along, x), 0), dim)
    return gather(x, indices, dim), indices
