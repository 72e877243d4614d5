"""Pooling, one tap of all the windows at a time, over as many images as fit the cache."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.dtypes import Array
from gputensor.core.primitives import Slide, WindowMax, Windows, WindowSpread, WindowSum

_BLOCK = 2**18

# A tap's number, the windows in which it lies inside the image, and where it lies for each.
Tap: TypeAlias = tuple[int, tuple[slice, ...], tuple[slice, ...]]


def _along(slide: Slide, size: int, windows: int) -> Iterator[tuple[int, slice, slice]]:
    lowest = (slide.padding - (windows - 1) * slide.stride) // slide.dilation
    for tap in range(max(lowest, 0), min(slide.taps, size + slide.padding)):
        shift = tap * slide.dilation - slide.padding
        first = max(-(shift // slide.stride), 0)
        last = min((size - 1 - shift) // slide.stride, windows - 1)
        if first <= last:
            start, end = (window * slide.stride + shift for window in (first, last))
            yield tap, slice(first, last + 1), slice(start, end + 1, slide.stride)


def _taps(windows: Windows, images: Array, pooled: Array) -> list[Tap]:
    pairs = product(
        *map(_along, (windows.down, windows.across), images.shape[1:], pooled.shape[1:])
    )
    return [
        (i * windows.across.taps + j, (slice(None), rows, columns), (slice(None), ys, xs))
        for (i, rows, ys), (j, columns, xs) in pairs
    ]


def _in_blocks(work: Callable[..., None], *arrays: Array) -> None:
    length = max(_BLOCK // max(array[0].size for array in arrays), 1)
    starts = range(0, len(arrays[0]), length)
    in_parallel(lambda start: work(*(array[start : start + length] for array in arrays)), starts)


def _where_chosen(values: Array, choices: Array, tap: int) -> Array:
    """Multiplying the bits is several times faster than np.where, and gives 0 for inf too."""
    bits: Array = values.view(f"i{values.itemsize}") * (choices == tap)
    return bits.view(values.dtype)


@computes(WindowMax)
def window_max(primitive: WindowMax, x: Array, *outputs: Array) -> None:
    taps, count = _taps(primitive, x, outputs[0]), primitive.down.taps * primitive.across.taps

    def work(x: Array, out: Array, choices: Any = None) -> None:
        x = widen(x)
        best = np.full(out.shape, -np.inf, x.dtype)
        for _, windows, places in taps:
            np.maximum(best[windows], x[places], out=best[windows])
        out[...] = best
        if choices is None:
            return
        has_nan, ranks = np.isnan(best.max()), np.zeros_like(choices)  # earlier taps rank higher
        for tap, windows, places in taps:
            hits = x[places] == best[windows]
            if has_nan:
                hits |= np.isnan(x[places])
            np.maximum(ranks[windows], hits * ranks.dtype.type(count - tap), out=ranks[windows])
        np.subtract(count, ranks, out=choices)

    _in_blocks(work, x, *outputs)


@computes(WindowSum)
@computes(WindowSpread)
def add_taps(primitive: WindowSum | WindowSpread, x: Array, *rest: Array) -> None:
    """From the image to its windows or, for a `WindowSpread`, back."""
    spreads, divisor = isinstance(primitive, WindowSpread), primitive.divisor
    taps = _taps(primitive, rest[-1], x) if spreads else _taps(primitive, x, rest[-1])

    def work(x: Array, out: Array, choices: Any = None) -> None:
        x = widen(x)
        total = np.zeros(out.shape, x.dtype)
        for tap, windows, places in taps:
            source, target = (windows, places) if spreads else (places, windows)
            values = x[source]
            chosen = values if choices is None else _where_chosen(values, choices[windows], tap)
            total[target] += chosen
        out[...] = total if divisor == 1 else total / divisor

    _in_blocks(work, x, *rest[::-1])
