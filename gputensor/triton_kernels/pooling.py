"""Windows over the middle dims of (outer, height, width, inner).

A program writes a tile of the contiguous output: PIXELS of its first three dims by INNER of its
last. Each element gathers what it needs, in the gradient too, so there are no atomics. Windows that
overlap find their shared elements in the cache.

`x` is (pointer, height, width, four strides). `shape` is the output's (pixels, height, width,
inner). A slide is (taps, stride, padding, dilation). `choices` is contiguous. It and
`divisor` may be None.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import widen
from gputensor.triton_kernels.scalar_math import divide


@triton.jit
def window_fold(
    x: tl.tuple,
    choices: tl.tensor,
    out: tl.tensor,
    shape: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    divisor: tl.tensor,
    MAXIMUM: tl.constexpr,
    COMPUTE: tl.constexpr,
    PIXELS: tl.constexpr,
    INNER: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A maximum writes the choices. A sum reads them, and then takes only the chosen tap."""
    outer, row, column, inner, offsets, wanted = _locate(shape, PIXELS, INNER, INDEX)
    taps = down[0] * across[0]
    result = tl.full((PIXELS, INNER), float("-inf") if MAXIMUM else 0, COMPUTE)
    chosen = tl.zeros((PIXELS, INNER), tl.int32) + taps
    if choices is not None and not MAXIMUM:
        chosen = tl.load(choices + offsets, wanted, 0).to(tl.int32)
    for tap_down in range(down[0]):
        y = row * down[1] - down[2] + tap_down * down[3]
        for tap_across in range(across[0]):
            tap = tap_down * across[0] + tap_across
            at = column * across[1] - across[2] + tap_across * across[3]
            values, inside = _load(x, outer, y, at, inner, wanted)
            if MAXIMUM:
                beats = (result == result) & ~(values <= result)  # NaN beats all but an earlier one
                wins = inside & (beats | (chosen == taps))
                result, chosen = tl.where(wins, values, result), tl.where(wins, tap, chosen)
            elif choices is None:
                result += values
            else:
                result += tl.where(chosen == tap, values, 0)
    tl.store(out + offsets, _averaged(result, divisor), wanted)
    if choices is not None and MAXIMUM:
        tl.store(choices + offsets, chosen, wanted)


@triton.jit
def window_spread(
    x: tl.tuple,
    choices: tl.tensor,
    out: tl.tensor,
    shape: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    divisor: tl.tensor,
    COMPUTE: tl.constexpr,
    PIXELS: tl.constexpr,
    INNER: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each element goes back through the windows that reach it, from the last that begins by it."""
    outer, row, column, inner, offsets, wanted = _locate(shape, PIXELS, INNER, INDEX)
    result = tl.zeros((PIXELS, INNER), COMPUTE)
    for back_down in range(_most_windows(down)):
        y, tap_down, holds_row = _window(row, down, back_down)
        for back_across in range(_most_windows(across)):
            at, tap_across, holds_column = _window(column, across, back_across)
            values, inside = _load(x, outer, y, at, inner, wanted & holds_row & holds_column)
            if choices is not None:
                window = (outer * x[1] + y) * x[2] + at
                chosen = tl.load(choices + window * shape[3] + inner, inside, 0)
                values = tl.where(chosen == tap_down * across[0] + tap_across, values, 0)
            result += values
    tl.store(out + offsets, _averaged(result, divisor), wanted)


@triton.jit
def _locate(
    shape: tl.tuple, PIXELS: tl.constexpr, INNER: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """This tile's four coordinates, its offsets in the output, and which of its elements exist."""
    pixels, height, width, depth = shape
    program, inner_blocks = tl.program_id(0).to(INDEX), (depth - 1) // INNER + 1
    pixel = (program // inner_blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    inner = (program % inner_blocks * INNER + tl.arange(0, INNER))[None, :]
    line, wanted = pixel // width, (pixel < pixels) & (inner < depth)
    return line // height, line % height, pixel % width, inner, pixel * depth + inner, wanted


@triton.jit
def _load(
    x: tl.tuple,
    outer: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inner: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:
    pointer, height, width, outer_step, row_step, column_step, inner_step = x
    inside = wanted & ((row >= 0) & (row < height) & (column >= 0) & (column < width))
    starts = pointer + (outer * outer_step + row * row_step + column * column_step)
    return widen(tl.load(starts + inner * inner_step, inside, 0)), inside


@triton.jit
def _averaged(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    if divisor is not None:
        total = divide(total, divisor.to(total.dtype))
    return total


@triton.jit
def _most_windows(slide: tl.tuple) -> tl.tensor:
    return (slide[0] - 1) * slide[3] // slide[1] + 1


@triton.jit
def _window(place: tl.tensor, slide: tl.tuple, back: tl.tensor) -> tl.tuple:
    """A window, the tap of it that would lie at `place`, and whether it has such a tap."""
    taps, stride, padding, dilation = slide
    window = (place + padding) // stride - back
    distance = place + padding - window * stride
    tap = distance // dilation
    return window, tap, (tap * dilation == distance) & (tap < taps)
