"""Running products and extremes, composed from log₂(n) rounds of elementwise ops."""

from typing import Any

from gputensor.core.dtypes import f64
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import R, as_dims, as_int
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.indexing.joining import cat, positions, stack
from gputensor.ops.pointwise import functions, special
from gputensor.ops.pointwise.elementwise import apply, cast, copy, detach, filled
from gputensor.ops.pointwise.expression import Expr, Formula, eq, mul, pick
from gputensor.ops.reductions import cumsum

# `ldexp` applies a power of two in halves, which must be finite, or 0 times one would be NaN.
_MOST_EXPONENT = 2040.0
# Far beyond f32, yet gradients stay finite in f64, so that a zero still cancels them.
_MOST_NARROW_EXPONENT = 600.0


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


def _magnitude(x: Expr) -> Expr:
    size = special.log2(functions.abs_(x))
    return pick(functions.isfinite(size), size, 0)


def _scaled(x: Expr, before: Expr, after: Expr) -> Expr:
    return special.ldexp(x, before - after)


def _unscaled(x: Expr, exponent: Expr, most: Expr) -> Expr:
    return special.ldexp(x, functions.minimum(functions.maximum(exponent, -_MOST_EXPONENT), most))


def running_product(op: str, x: R, dim: int) -> R:
    """A scan multiplies runs of neighbours, which may overflow where no running product does.

    So each Float is scaled, exactly, by the power of two that keeps the running product near 1.
    """
    dims = as_dims(op, x, as_int(op, "dim", dim))
    if not (x.dtype._is_float and dims and x.shape[dims[0]] > 1):
        return scan(op, mul, x, dim)
    dim, wide = dims[0], cast(x, f64)
    after = apply(functions.round_, cumsum(apply(_magnitude, detach(wide)), dim))
    start = filled(views.narrow(after, dim, 0, 1), 0)
    before = cat([start, views.narrow(after, dim, 0, x.shape[dim] - 1)], dim)
    near_one = scan(op, mul, apply(_scaled, wide, before, after), dim)
    most = _MOST_EXPONENT if x.dtype is f64 else _MOST_NARROW_EXPONENT
    out: Any = apply(_unscaled, near_one, after, most, dtype=x.dtype)
    result: R = out
    return result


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
