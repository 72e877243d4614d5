"""Distinct values, counts, and searches of sorted rows."""

from __future__ import annotations

import math
from typing import Any, Self

from gputensor.core.dtypes import bool_, f32, f64, i64, u8
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks, reductions
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather, index_add, index_select
from gputensor.ops.indexing.joining import cat, positions
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, cast, detach, filled
from gputensor.ops.pointwise.expression import Expr, checked, eq, pick
from gputensor.ops.reductions import reduce


def _before(entry: Expr, value: Expr) -> Expr:
    return (entry < value) | (fn.isnan(value) & ~fn.isnan(entry))


def _not_after(entry: Expr, value: Expr) -> Expr:
    return (entry <= value) | fn.isnan(value)


def _advance(passed: Expr, place: Expr, step: Expr) -> Expr:
    return pick(passed, place + step, place)


def search(rows: TensorImpl, values: TensorImpl, right: bool) -> Any:
    """How many of each sorted row come before each value: a binary search of all at once."""
    rows, values = detach(rows), detach(values)
    place, left = filled(values, 0, dtype=i64), rows.shape[-1]
    while left:  # the answer is from `place` to `place + left`
        step = (left + 1) // 2
        entry = gather(views.narrow(rows, -1, step - 1, rows.shape[-1] - step + 1), place, -1)
        place = apply(_advance, apply(_not_after if right else _before, entry, values), place, step)
        left -= step
    return place


def _runs(op: str, x: TensorImpl, dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    """Each run of equal entries once; then, if asked, each entry's run and each run's length."""
    whole = views.flatten(detach(x)) if dim is None else detach(x)
    along = 0 if dim is None else checks.as_dim(op, x, dim)
    others = [other for other in range(len(whole.shape)) if other != along]
    keys = views.flatten(views.unsqueeze(views.permute(whole, [along, *others]), -1), 1)
    keys = cast(keys, u8) if x.dtype is bool_ else keys
    size = keys.shape[0]
    order: Any = positions((size,), x)
    if sort:  # a stable sort by each column, from the last, orders whole rows
        for column in reversed(range(keys.shape[1])):
            key = index_select(views.flatten(views.narrow(keys, 1, column, 1)), order, 0)
            order = order[reductions.argsort(key, 0, False)]
    rows: Any = index_select(keys, order, 0)
    is_first: Any = cat([filled(x, True, (min(size, 1),), bool_), (rows[1:] != rows[:-1]).any(1)])
    starts: Any = reductions.true_positions(op, is_first)
    results = [index_select(whole, order[starts], along)]
    if inverse:
        runs = index_add(filled(order, 0), order, is_first.cast(i64).cumsum(0) - 1, 0)
        results.append(views.reshape(runs, x.shape) if dim is None else runs)
    if counts:
        results.append(starts.diff(append=filled(starts, size, (1,))))
    return tuple(results) if results[1:] else results[0]


def _negative_value(op: str, value: int, _: int) -> ArgumentError:
    return ArgumentError(f"{op}: cannot count the negative value {value}")


def _bincount(x: Expr) -> Expr:
    return checked(x, x < 0, _negative_value, x, 0)


def _unbounded(op: str, *_: int) -> ArgumentError:
    return ArgumentError(f"{op}: the range is not finite; give a finite min and max")


def _histc(x: Expr, low: Expr, high: Expr, bins: Expr) -> Expr:
    """Each element's bin, or `bins` for one that is left out."""
    margin = pick(eq(low, high), 1, 0)
    start, width = low - margin, (high + margin) - (low - margin)
    number = fn.clamp(fn.floor((x - start) * bins / width), 0 * bins, bins - 1)
    inside = (x >= start) & (x <= high + margin)
    return checked(pick(inside, number, bins), ~fn.isfinite(width), _unbounded, 0, 0)


def _tally(bins: TensorImpl, weights: R, length: int) -> R:
    return index_add(filled(weights, 0, (length,)), bins, weights, 0)


class Distinct(TensorImpl):
    """These wait for the device, to learn how long the result is."""

    __slots__ = ()

    def unique(
        self,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> Any:
        """The distinct elements, or slices along a dim, always ascending. Each NaN is distinct.

        With either flag it gives a tuple, which adds each one's place in the result, or how often
        each occurs.
        """
        return _runs("unique", self, dim, True, return_inverse, return_counts)

    def unique_consecutive(
        self, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Any:
        """`unique` that drops only what equals its neighbour, and keeps the order."""
        return _runs("unique_consecutive", self, dim, False, return_inverse, return_counts)


class Histograms(TensorImpl):
    __slots__ = ()

    def histc(self, bins: int = 100, min: float = 0, max: float = 0) -> Self:
        """Counts in equal bins from min to max, or over x's own range if those are equal."""
        bins = checks.as_size("histc", "bins", bins, 1)
        low: Any = checks.as_scalar("histc", f64, min)
        high: Any = checks.as_scalar("histc", f64, max)
        if not -math.inf < low <= high < math.inf:
            raise ArgumentError(f"histc: min and max must be finite and in order: {min}, {max}")
        flat = views.flatten(detach(self))
        if low == high and flat.shape[0]:
            low, high = reduce("min", flat), reduce("max", flat)
        working = self._dtype._compute if self._dtype._is_float else f64
        chosen = apply(_histc, flat, low, high, float(bins), working=working, dtype=i64)
        counts = _tally(chosen, views.broadcast_as(filled(chosen, 1, ()), flat.shape), bins + 1)
        return apply(fn.copy, views.narrow(counts, 0, 0, bins), dtype=self._dtype)


class Bincount(TensorImpl):
    __slots__ = ()

    def bincount(self, weights: TensorImpl | None = None, minlength: int = 0) -> Any:
        """How often each of 0, 1, 2... occurs, or its total weight. It waits for the device."""
        length = checks.as_size("bincount", "minlength", minlength)
        if len(self.shape) != 1:
            raise ShapeError(f"bincount: needs a vector, not shape {self.shape}; use flatten()")
        if weights is None:
            weights = views.broadcast_as(filled(self, 1, (), i64), self.shape)
        else:
            checks.check_tensor("bincount", weights, what="weights")
            checks.check_same_shape("bincount", self, weights, "give a weight for each element")
            is_f32 = weights.dtype is f32
            weights = weights if is_f32 else cast(weights, f64)  # as in PyTorch
        if self.shape[0]:
            greatest: Any = reduce("max", apply(_bincount, self))
            length = max(length, greatest.item() + 1)
        return _tally(self, weights, length)
