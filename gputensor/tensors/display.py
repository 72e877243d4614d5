"""Tensors as text, and as HTML for a notebook."""

from collections.abc import Iterator
from math import prod
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from gputensor.core.device import StandIn
from gputensor.core.dtypes import Array, Kind, bf16
from gputensor.core.tensor import TensorImpl, alias
from gputensor.core.transfer import upload
from gputensor.markup.charts import heat_map, histogram
from gputensor.markup.elements import FAINT, card, code, folded, heading, table, tag
from gputensor.markup.units import distinct_texts, number_text, size_text
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.take_put import Axis, take
from gputensor.tensors.statistics import block_extremes, statistics, without_repeats

_SHOWN_WHOLE = 1000
_SHOWN_AT_MOST = 20_000
_EDGE = 3
_OPENING = "tensor("


def show(x: TensorImpl) -> str:
    count = prod(x.shape)
    abridged = count > _SHOWN_WHOLE
    details = [f"dtype={x.dtype}", f"device={x.device}"]
    if x.is_meta or abridged or not count:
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
    x = alias(tensor)
    if not has_values(x) or x.numel() < 2:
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
