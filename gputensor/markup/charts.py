"""Small SVG charts, which need no script."""

import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import cycle
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from gputensor.markup.elements import FAINT, tag
from gputensor.markup.units import distinct_texts, number_text

BLUE, ORANGE, MAGENTA = "#3b8fd9", "#e8832a", "#e0309a"
_LINE_COLOURS = (BLUE, ORANGE, "#2ea06b", "#a071d6", "#c9a227")
_SHADES = 12
_MOST_INTERVALS = 6  # between an axis's ticks, within the data
_MOST_DOTS = 40  # a line with more points is drawn without them
_GRID = "rgba(128,128,128,.25)"

Values = NDArray[Any]


def histogram(counts: Sequence[int], low: float, high: float) -> Element:
    width, height = 256, 96
    pitch, bars = width / len(counts), []
    for index, count in enumerate(counts):
        if count:  # a lone outlier still gets a bar that can be seen
            top = min(height * (1 - count / max(counts)), height - 1.5)
            place = {"x": f"{index * pitch:.1f}", "y": f"{top:.1f}"}
            size = {"width": f"{pitch - 1:.1f}", "height": f"{height - top:.1f}"}
            bars.append(tag("rect", tag("title", f"{count:,}"), fill=BLUE, **place, **size))
    least, most = distinct_texts([low, high])
    ends = _label(least, 0, height + 14, "start"), _label(most, width, height + 14, "end")
    return _picture("histogram", width, height + 18, *bars, *ends)


def heat_map(values: Values) -> Element:
    """Orange is positive, blue negative, and magenta is NaN or infinite."""
    finite = np.isfinite(values)
    known = np.where(finite, values, 0)
    shades = np.rint(known / (np.abs(known).max() or 1) * _SHADES)

    def cells(chosen: Values, colour: str, opacity: float) -> Element:
        strokes = "".join(f"M{x} {y}.5h1" for y, x in np.argwhere(chosen))
        return tag("path", d=strokes, stroke=colour, stroke_opacity=f"{opacity:.2f}")

    layers = [
        cells(shades == shade, ORANGE if shade > 0 else BLUE, abs(shade) / _SHADES)
        for shade in np.unique(shades[shades != 0])
    ]
    rows, columns = values.shape
    side = min(256 // columns, 96 // rows, 24)
    ground = tag("rect", width=columns, height=rows, fill="rgba(128,128,128,.1)")
    grid = tag("g", ground, *layers, cells(~finite, MAGENTA, 1), transform=f"scale({side})")
    return _picture("heat map", columns * side, rows * side, grid)


def line_chart(series: Mapping[str, tuple[Values, Values]]) -> Element:
    """Each series has ascending x and its y. A y that is not finite is a mark along the top."""
    top, width, height = 10, 480, 180
    xs, ys = (np.concatenate(axis) for axis in zip(*series.values()))
    ys = ys[np.isfinite(ys)]
    first, last = int(xs.min()), int(xs.max())
    least, most = (float(ys.min()), float(ys.max())) if ys.size else (0.0, 1.0)
    ticks = [tick for tick in map(float, _round_ticks(least, most)) if math.isfinite(tick)]
    low, high = min(least, ticks[0]), max(most, ticks[-1])
    texts = distinct_texts(ticks)
    left = max(68, 12 + 7 * max(map(len, texts)))

    def column_of(x: Any) -> Any:
        return left + np.rint((x - first) / (last - first or 1) * width).astype(int)

    def level_of(y: Any) -> Any:
        # In halves, as the range of a run that diverges can overflow.
        return top + height * (1 - (y / 2 - low / 2) / (high / 2 - low / 2 or 1))

    parts = []
    for tick, text in zip(ticks, texts):
        level = round(level_of(tick), 1)
        parts.append(tag("path", d=f"M{left} {level}h{width}", stroke=_GRID))
        parts.append(_label(text, left - 8, level + 4, "end"))
    for step in (int(x) for x in _round_ticks(first, last) if x == int(x) and first <= x <= last):
        text = number_text(step if abs(step) < 10**8 else float(step))
        parts.append(tag("path", d=f"M{column_of(step)} {top + height}v4", stroke=_GRID))
        parts.append(_label(text, column_of(step), top + height + 18, "middle"))
    legend = []
    for (name, (x, y)), colour in zip(series.items(), cycle(_LINE_COLOURS)):
        columns, finite = column_of(x), np.isfinite(y)
        levels = level_of(y[finite])
        line = {"fill": "none", "stroke_linejoin": "round", "stroke_linecap": "round"}
        if points := "L".join(_outline(columns[finite], levels)):
            parts.append(tag("path", d=f"M{points}h0", stroke=colour, stroke_width=2, **line))
        if len(levels) <= _MOST_DOTS:
            radius = 5 if len(levels) == 1 else 3
            for column, level in zip(columns[finite], levels):
                parts.append(tag("circle", cx=column, cy=f"{level:.1f}", r=radius, fill=colour))
        if marks := "".join(f"M{column} 0v8" for column in np.unique(columns[~finite])):
            parts.append(tag("path", d=marks, stroke=MAGENTA, stroke_width=2))
        dot, text = tag("span", "● ", style=f"color:{colour}"), f"{name} {number_text(y[-1])}"
        legend.append(tag("span", dot, text, style="margin-right:16px"))
    chart = _picture("line chart", left + width + 32, top + height + 22, *parts)
    return tag("div", tag("div", *legend), chart)


def _round_ticks(low: float, high: float) -> list[Decimal]:
    """Multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`."""
    start, end = Decimal(str(low)), Decimal(str(high))
    alone = Decimal(1) if isinstance(low, int) or not low else abs(start)
    span = end - start or alone
    least = span / _MOST_INTERVALS
    steps = (Decimal(digit).scaleb(least.adjusted()) for digit in (1, 2, 5, 10))
    step = next(step for step in steps if step >= least)
    return [n * step for n in range(math.floor(start / step), math.ceil(end / step) + 1)]


def _outline(columns: Values, levels: Values) -> Iterator[str]:
    """Each pixel column's extremes, so that a long run stays small and keeps its spikes."""
    unique, starts = np.unique(columns, return_index=True)
    for column, held in zip(unique, np.split(levels, starts[1:])):
        for index in sorted({held.argmin(), held.argmax()}):
            yield f"{column} {held[index]:.1f}"


def _label(text: str, x: float, y: float, anchor: str) -> Element:
    style = f"font-size:11px;{FAINT}"
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill="currentColor", style=style)


def _picture(name: str, width: int, height: int, *parts: Element) -> Element:
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return tag("svg", *parts, role="img", aria_label=name, style="display:block", **size)
