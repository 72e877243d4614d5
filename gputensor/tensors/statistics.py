"""What a tensor's view shows, reduced on its device.

The work goes piece by piece, so that looking at a tensor takes little memory, whatever its size.
"""

from collections.abc import Iterator
from math import frexp, inf, ldexp, sqrt
from typing import Any, NamedTuple

import numpy as np

from gputensor.core.dtypes import Array, Kind, f64, i64, u8
from gputensor.core.layout import ceil_div
from gputensor.core.transfer import upload
from gputensor.ops.indexing.joining import cat

_PIECE_ELEMENTS = 2**21
_BINS = 32
_MAP_SHAPE = (32, 64)


class Spread(NamedTuple):
    """Of the finite elements. `bins` counts those in equal steps from `low` to `high`."""

    low: float
    high: float
    mean: float
    std: float
    bins: list[int]


class Statistics(NamedTuple):
    nans: int
    infinities: int
    spread: Spread | None  # None if no element is finite


def without_repeats(x: Any) -> Any:
    """A broadcast view may stand for more elements than could ever be read."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def statistics(x: Any) -> Statistics:
    """`x` is a Float or Int constant with elements."""
    distinct = without_repeats(x)
    repeats = x.numel() // distinct.numel()
    nans, infinities, spread = _statistics(distinct)
    spread = spread and spread._replace(bins=[count * repeats for count in spread.bins])
    return Statistics(nans * repeats, infinities * repeats, spread)


def _statistics(x: Any) -> Statistics:
    if x.dtype.kind is Kind.INT:
        return Statistics(0, 0, _spread(x, x.min().item(), x.max().item(), x.numel()))
    found = []
    for piece in _pieces(x):
        finite = piece.isfinite()
        counts = piece.isnan().cast(f64).sum(), piece.isinf().cast(f64).sum()
        ends = finite.pick_false(piece, inf).min(), finite.pick_false(piece, -inf).max()
        found.append(cat([each.cast(f64).reshape(1, 1) for each in (*counts, *ends)], 1))
    nans, infinities, lows, highs = cat(found, 0).unbind(1)
    bad = int(nans.sum()), int(infinities.sum())
    count = x.numel() - sum(bad)
    ends = lows.min().item(), highs.max().item()
    return Statistics(*bad, _spread(x, ends[0], ends[1], count) if count else None)


def _spread(x: Any, low: float, high: float, count: int) -> Spread:
    if low == high:
        return Spread(low, high, float(low), 0.0, [count])
    # An f64 cannot tell large Ints apart, so those that lie close together are counted from `low`.
    origin = low if x.dtype is i64 and high - low < 2**53 else 0
    steps = high - low + 1
    bin_count = int(steps) if x.dtype.kind is Kind.INT and steps <= _BINS else _BINS
    # Dividing by a power of two is exact, and keeps the squares of an f64 in range.
    unit = ldexp(1.0, frexp(max(origin - low, high - origin))[1] - 1)
    start = (low - origin) / unit
    width = (high - origin) / unit - start
    total: Any = 0.0
    squares: Any = 0.0
    bins: Any = upload(np.zeros(bin_count, np.int64), x.device)
    for piece in _pieces(x):
        values = (piece - origin if origin else piece).cast(f64).flatten() / unit
        finite = values.isfinite()
        above = finite.pick_false(values - start, 0.0)
        total += finite.pick_false(values, 0.0).sum()
        squares += above.sqr().sum()
        index = (above * (bin_count / width)).cast(i64).clamp(max=bin_count - 1)
        bins = bins.index_add(index, finite.cast(i64), 0)
    mean = total.item() / count
    variance = max(squares.item() / count - (mean - start) ** 2, 0.0)
    return Spread(low, high, origin + mean * unit, sqrt(variance) * unit, bins.tolist())


def _pieces(x: Any) -> Iterator[Any]:
    if x.numel() <= _PIECE_ELEMENTS:
        yield x
        return
    longest = x.shape.index(max(x.shape))
    for half in x.chunk(2, longest):
        yield from _pieces(half)


def block_extremes(matrix: Any) -> Array:
    """A small matrix, with the value farthest from zero in each block of this one, or its NaN."""
    shape = [ceil_div(size, _block_size(size, dim)) for dim, size in enumerate(matrix.shape)]
    matrix, found = without_repeats(matrix), []
    if matrix.dtype.kind is Kind.BOOL:
        matrix = matrix.cast(u8)
    for reduce in ("min", "max"):
        blocks = matrix
        for dim in sorted((0, 1), key=matrix.dim, reverse=True):  # the longer first leaves less
            blocks = _in_blocks(blocks, dim, reduce)
        found.append(blocks.cast(f64))
    lows, highs = found
    return np.broadcast_to((-lows > highs).pick(lows, highs).numpy(), shape)


def _block_size(size: int, dim: int) -> int:
    return ceil_div(size, _MAP_SHAPE[dim])


def _in_blocks(matrix: Any, dim: int, reduce: str) -> Any:
    size = matrix.dim(dim)
    step = _block_size(size, dim)
    count, rest = divmod(size, step)
    split = (*matrix.shape[:dim], count, step, *matrix.shape[dim + 1 :])
    parts = [getattr(matrix.narrow(dim, 0, size - rest).view(split), reduce)(dim + 1)]
    if rest:
        parts.append(getattr(matrix.narrow(dim, size - rest, rest), reduce)(dim, keepdim=True))
    return cat(parts, dim)
