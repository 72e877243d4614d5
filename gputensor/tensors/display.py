"""Tensors as text, and as HTML for a notebook."""

from collections.abc import Iterator
from math import frexp, inf, ldexp, prod, sqrt
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from gputensor.core.batched import is_batched
from gputensor.core.device import StandIn
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import Array, Kind, bf16, f64, i64, u8
from gputensor.core.layout import ceil_div
from gputensor.core.tensor import TensorImpl, alias
from gputensor.markup.charts import heat_map, histogram
from gputensor.markup.elements import FAINT, card, code, folded, heading, table, tag
from gputensor.markup.units import distinct_texts, number_text, size_text
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.gathering import Axis, take
from gputensor.ops.indexing.joining import cat

_SHOWN_WHOLE = 1000
_SHOWN_AT_MOST = 20_000
_EDGE = 3
_OPENING = "tensor("


def show(x: TensorImpl) -> str:
    count = prod(x.shape)
    abridged = count > _SHOWN_WHOLE
    details = [f"dtype={x.dtype}", f"device={x.device}"]
    if x.is_meta or is_batched(x) or abridged or not count:
        details.insert(0, f"shape={x.shape}")
    return f"{_OPENING}{_values(x, abridged)}, {', '.join(details + grad_state(x))})"


def has_values(x: TensorImpl) -> bool:
    return not x.is_meta and not isinstance(x.device, StandIn)


def grad_state(x: TensorImpl) -> list[str]:
    if x._node is not None:
        return [f"op={x._node.name}"]
    return ["requires_grad=True"] if x._requires_grad else []


def _values(x: TensorImpl, abridged: bool) -> str:
    if x.is_meta:
        return "meta"
    if is_batched(x):
        return "batched by vmap"
    # One element more than is shown along a dim makes NumPy print its "..." there.
    shown_shape = [min(size, 2 * _EDGE + 1) for size in x.shape]
    if prod(shown_shape) > _SHOWN_AT_MOST:
        return "..."
    array = _edges(x).reshape(shown_shape) if abridged else to_numpy("repr", x)
    return np.array2string(
        array.astype(np.float32) if x.dtype is bf16 else array,
        precision=4,
        separator=", ",
        prefix=_OPENING,
        threshold=0 if abridged else _SHOWN_WHOLE,
        edgeitems=_EDGE,
    )


def _edges(x: TensorImpl) -> Array:
    rows = np.zeros(1, np.int64)
    for size in x.shape:
        kept = np.r_[: _EDGE + 1, size - _EDGE : size] if size > 2 * _EDGE else np.arange(size)
        rows = np.add.outer(rows * size, kept).reshape(-1)
    return to_numpy("repr", take(Axis("repr", 0, len(x.shape)), alias(x), upload(rows, x.device)))


_OPEN_UP_TO = 100  # elements


def tensor_html(tensor: TensorImpl) -> str | None:
    """None leaves a tensor to its text, where there is nothing to sum up."""
    x: Any = alias(tensor)
    if is_batched(x) or not has_values(x) or x.numel() < 2:
        return None
    size = size_text(x.numel() * x.dtype.size_in_bytes)
    details = [str(x.shape), str(x.dtype), str(x.device), size, *grad_state(tensor)]
    values = folded("values", code(show(tensor)), opened=x.numel() <= _OPEN_UP_TO)
    figures, charts = _of_mask(x) if x.dtype.kind is Kind.BOOL else _of_numbers(x)
    row = "display:flex;flex-wrap:wrap;gap:8px 24px;margin:6px 0"
    return card(
        heading(type(tensor).__name__, " · ".join(details)),
        table(list(figures), [list(figures.values())], text_columns=0),
        tag("div", *charts, *_first_matrix(x), style=row),
        values,
    )


def _of_mask(x: Any) -> tuple[dict[str, str], list[Element]]:
    distinct = without_repeats(x)
    trues = distinct.true_count() * (x.numel() // distinct.numel())
    return {"true": number_text(trues), "false": number_text(x.numel() - trues)}, []


def _of_numbers(x: Any) -> tuple[dict[str, str], list[Element]]:
    nans, infinities, spread = statistics(x)
    counts = {"NaN": number_text(nans), "inf": number_text(infinities)}
    bad = counts if x.dtype.kind is Kind.FLOAT else {}
    if spread is None:
        return bad, []
    low, high, mean, std, bins = spread
    least, most = distinct_texts([low, high])
    figures = {"min": least, "max": most, "mean": number_text(mean), "std": number_text(std)}
    return figures | bad, [histogram(bins, low, high)] if bins[1:] else []


def _first_matrix(x: Any) -> Iterator[Element]:
    long_dims = [dim for dim, size in enumerate(x.shape) if size > 1][-2:]
    if len(long_dims) < 2:
        return
    matrix = x[tuple(slice(None) if dim in long_dims else 0 for dim in range(x.ndim))]
    extremes = block_extremes(matrix)
    notes = []
    if matrix.numel() < x.numel():
        notes.append(f"[{', '.join(':' if dim in long_dims else '0' for dim in range(x.ndim))}]")
    if extremes.size < matrix.numel():
        notes.append("each block's largest magnitude")
    caption = tag("div", ", ".join(notes), style=f"font-size:11px;{FAINT}")
    yield tag("div", heat_map(extremes), caption)


# The figures are reduced on the device, piece by piece, so that looking at a tensor takes little
# memory, whatever its size.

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
