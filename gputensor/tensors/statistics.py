"""More reductions and scans, under PyTorch's names. Ranks come from sorting."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from gputensor.core.dtypes import AnyDType, DTypeLike, Kind, as_dtype, bool_, f64, i64
from gputensor.core.errors import ArgumentError, IndexRangeError, ShapeError
from gputensor.core.grad_mode import uncast
from gputensor.core.tensor import Ints, TensorImpl
from gputensor.ops import checks, reductions
from gputensor.ops.checks import Dims, R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.indexing.joining import cat
from gputensor.ops.pointwise import expression as ex
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise import special
from gputensor.ops.pointwise.elementwise import apply, cast, copy, detach, filled, upcast
from gputensor.ops.pointwise.expression import Expr, pick
from gputensor.ops.precision import widened
from gputensor.ops.reductions import reduce
from gputensor.ops.scans import running_extreme, running_product, scan
from gputensor.tensors.reducing import Ranked

T = TypeVar("T")


class Extremes(NamedTuple, Generic[T]):
    min: T
    max: T


def all_if_empty(dim: Dims) -> Dims:
    """To PyTorch's reductions an empty list of dims means all of them."""
    return None if isinstance(dim, tuple | list) and not dim else dim


def _in(dtype: DTypeLike | None, x: TensorImpl) -> Any:
    return x if dtype is None else cast(x, as_dtype(dtype))


def _zero_for_nan(x: Expr) -> Expr:
    return pick(fn.isnan(x), 0, x)


def _numbers_in(x: TensorImpl, dim: Dims, keepdim: bool) -> Any:
    """How many elements are not NaN."""
    return reduce("sum", apply(ex.eq, x, x), dim, keepdim)


def _as_rows(op: str, x: R, dim: int | None, keepdim: bool) -> tuple[R, tuple[int, ...]]:
    """x with what is reduced as its last dim, and the shape of the result."""
    dims = checks.as_dims(op, x, None if dim is None else checks.as_int(op, "dim", dim))
    if not all(x.shape[d] for d in dims):
        raise ShapeError(f"{op}: shape {x.shape} has no elements along dims {dims}")
    shapes = reductions.reduced_shapes(x.shape, dims)
    moved = views.permute(x, [d for d in range(len(x.shape)) if d not in dims] + list(dims))
    return views.reshape(moved, (*shapes[0], math.prod(x.shape[d] for d in dims))), shapes[keepdim]


def _of_rank(rows: R, ranks: TensorImpl, shape: tuple[int, ...]) -> Ranked[R, Any]:
    indices = gather(reductions.argsort(rows, -1, False), ranks, -1)
    return Ranked(views.reshape(gather(rows, indices, -1), shape), views.reshape(indices, shape))


def _ties(x: Expr, value: Expr) -> Expr:
    return pick(ex.eq(x, value) | (fn.isnan(x) & fn.isnan(value)), x, -math.inf)


def _median(op: str, x: R, dim: int | None, keepdim: bool) -> Any:
    if dim is None and keepdim:
        raise ArgumentError(f"{op}: keepdim needs a dim")
    if dim is None and 0 in x.shape and x.dtype._is_float:
        return reduce("mean", x)  # NaN
    rows, shape = _as_rows(op, x, dim, bool(keepdim))
    count = _numbers_in(rows, -1, True)  # NaN sorts last, so this is the first one's rank
    ranks = (count - 1).clamp(min=0) // 2
    if op == "median":
        ranks = (count < rows.shape[-1]).pick(count, ranks)
    found = _of_rank(rows, ranks, shape)
    if dim is not None:
        return found
    # Equal elements share the gradient, as they do in `max`.
    return (
        reduce("max", apply(_ties, x, detach(found.values))) if x._requires_grad else found.values
    )


def _bad_quantile(op: str, *_: int) -> ArgumentError:
    return ArgumentError(f"{op}: q must lie from 0 to 1")


def _quantile(q: Expr) -> Expr:
    bad = ~((q >= 0) & (q <= 1))
    return q * ex.checked(pick(bad, 0, 1), bad, _bad_quantile, 0, 0)


_ROUNDINGS = {"lower": fn.floor, "higher": fn.ceil, "nearest": fn.round_}


def _quantiles(op: str, x: R, q: Any, dim: int | None, keepdim: bool, interpolation: str) -> R:
    checks.check_choice(op, "interpolation", interpolation, ("linear", "midpoint", *_ROUNDINGS))
    rows, shape = _as_rows(op, x, dim, bool(keepdim))
    size, q = rows.shape[-1], checks.as_operand(op, x, q)
    exact: AnyDType = f64 if size > 2**24 else x.dtype._compute  # it must hold every rank
    if not isinstance(q, TensorImpl):
        if not 0 <= q <= 1:
            raise _bad_quantile(op)
        q = filled(x, q, (), exact)
    if len(q.shape) > 1:
        raise ShapeError(f"{op}: q must be a number or a vector, not of shape {q.shape}")
    count = _numbers_in(rows, -1, True)
    ranks = apply(_quantile, cast(q, exact)) * (count - 1).clamp(min=0).cast(exact)
    if op == "quantile":
        ranks = (count < size).pick(size - 1, ranks)
    ordered = reductions.sort(rows, -1, False)[0]

    def at(rounding: ex.Formula) -> Any:
        return gather(ordered, apply(rounding, detach(ranks), dtype=i64), -1)

    if interpolation in _ROUNDINGS:
        out = at(_ROUNDINGS[interpolation])
    else:
        weight = 0.5 if interpolation == "midpoint" else ranks.frac()
        out = apply(special.lerp, at(fn.floor), at(fn.ceil), weight)
    by_quantile = views.permute(out, [-1, *range(len(out.shape) - 1)])
    result: R = views.reshape(by_quantile, (*q.shape, *shape))
    return result


class Counting(TensorImpl, Generic[Ints]):
    """For every kind."""

    __slots__ = ()

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """`max`, for which an empty list of dims means all."""
        return reduce("max", self, all_if_empty(dim), keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """`min`, for which an empty list of dims means all."""
        return reduce("min", self, all_if_empty(dim), keepdim)

    def aminmax(self, *, dim: int | None = None, keepdim: bool = False) -> Extremes[Self]:
        """`amin` and `amax`."""
        return Extremes(self.amin(dim, keepdim), self.amax(dim, keepdim))

    def count_nonzero(self, dim: Dims = None) -> Ints:
        """The number of elements over `dim` that are not 0."""
        out: Ints = reduce("sum", cast(self, bool_), all_if_empty(dim))
        return out

    def diff(
        self, n: int = 1, dim: int = -1, prepend: Self | None = None, append: Self | None = None
    ) -> Self:
        """x[i + 1] - x[i] along a dim, n times over. For Bools, whether they differ."""
        n, dim = checks.as_count("diff", "n", n), checks.as_dim("diff", self, dim)
        if not n:
            return copy(self)
        parts = [part for part in (prepend, self, append) if part is not None]
        x = cat(parts, dim, "diff") if parts[1:] else self
        for length in range(x.shape[dim])[::-1][:n]:
            ends = views.narrow(x, dim, 1, length), views.narrow(x, dim, 0, length)
            x = apply(ex.xor if x.dtype is bool_ else ex.sub, *ends)
        return copy(x) if x is self else x


class Ranking(TensorImpl, Generic[Ints]):
    """For Floats and Ints."""

    __slots__ = ()

    def cumprod(self, dim: int, *, dtype: DTypeLike | None = None) -> Self:
        """Running products along a dim. Ints give i64."""
        x = widened(self) if dtype is None else _in(dtype, self)
        wide = x if x.dtype._is_float else cast(x, i64)
        target = x.dtype if x.dtype._is_float or dtype is not None else i64
        out: Self = cast(running_product("cumprod", wide, dim), target)
        return out

    def cummax(self, dim: int) -> Ranked[Self, Ints]:
        """The greatest value so far along a dim, and where it was last seen. NaN wins."""
        return Ranked(*running_extreme("cummax", fn.maximum, self, dim))

    def cummin(self, dim: int) -> Ranked[Self, Ints]:
        """The least value so far along a dim, and where it was last seen. NaN wins."""
        return Ranked(*running_extreme("cummin", fn.minimum, self, dim))

    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> Ranked[Self, Ints]:
        """The k-th least value along a dim, counting from 1, and its index."""
        rows, shape = _as_rows("kthvalue", self, dim, bool(keepdim))
        if not 1 <= checks.as_int("kthvalue", "k", k) <= rows.shape[-1]:
            raise IndexRangeError(f"kthvalue: k must be from 1 to {rows.shape[-1]}, not {k}")
        return _of_rank(rows, filled(rows, int(k) - 1, (*rows.shape[:-1], 1), i64), shape)

    @overload
    def median(self) -> Self: ...
    @overload
    def median(self, dim: int, keepdim: bool = False) -> Ranked[Self, Ints]: ...
    def median(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The middle value, or the lower of two; with a dim, its indices too. NaN wins."""
        return _median("median", self, dim, keepdim)


class Statistics(TensorImpl, Generic[Ints]):
    """For Floats."""

    __slots__ = ()

    @uncast
    def nansum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Self:
        """`sum`, leaving out NaN."""
        out: Self = reduce(
            "sum", _in(dtype, apply(_zero_for_nan, self)), all_if_empty(dim), keepdim
        )
        return _in(dtype, out)  # type: ignore[no-any-return]

    def nanmean(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Self:
        """`mean`, leaving out NaN."""
        x, dim = _in(dtype, self), all_if_empty(dim)
        checks.dtype_of_kind("nanmean", x.dtype, Kind.FLOAT)
        total = reduce("sum", apply(_zero_for_nan, x), dim, keepdim, wide=True)
        out: Self = apply(ex.div, total, _numbers_in(x, dim, keepdim), dtype=x.dtype)
        return out

    @overload
    def nanmedian(self) -> Self: ...
    @overload
    def nanmedian(self, dim: int, keepdim: bool = False) -> Ranked[Self, Ints]: ...
    def nanmedian(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """`median`, leaving out NaN."""
        return _median("nanmedian", self, dim, keepdim)

    def quantile(
        self,
        q: Self | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Self:
        """The value a fraction q of the way through the sorted elements. A vector q adds dim 0.

        Between two it takes the "linear", "midpoint", "lower", "higher" or "nearest". NaN wins.
        """
        return _quantiles("quantile", self, q, dim, keepdim, interpolation)

    def nanquantile(
        self,
        q: Self | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Self:
        """`quantile`, leaving out NaN."""
        return _quantiles("nanquantile", self, q, dim, keepdim, interpolation)

    def logcumsumexp(self, dim: int) -> Self:
        """The running `logsumexp` along a dim."""
        out: Self = cast(scan("logcumsumexp", special.logaddexp, upcast(self), dim), self.dtype)
        return out
