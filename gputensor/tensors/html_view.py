"""A tensor in a notebook."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from gputensor.core.dtypes import Kind
from gputensor.core.record import Record, alias
from gputensor.markup.charts import heat_map, histogram
from gputensor.markup.elements import FAINT, card, code, folded, heading, table, tag
from gputensor.markup.units import distinct_texts, number_text, size_text
from gputensor.tensors.display import grad_state, has_values, show
from gputensor.tensors.statistics import block_extremes, statistics, without_repeats

_OPEN_UP_TO = 100  # elements


def tensor_html(tensor: Record) -> str | None:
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
