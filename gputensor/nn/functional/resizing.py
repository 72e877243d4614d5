"""Resampling images: to other sizes, or at the points of a grid."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import Any

from gputensor.core.dtypes import Kind, f32, f64, i64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import check_limits
from gputensor.nn.functional.windows import Sizes, as_sizes, counting, for_each_dim
from gputensor.ops.checks import as_scalar, as_shape, check_choice, check_companion, check_tensor
from gputensor.ops.indexing.views import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.nn import pooling as ops
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, upcast
from gputensor.ops.pointwise.expression import Expr, eq, pick
from gputensor.ops.precision import in_f32, widened
from gputensor.tensors import FloatTensor

# The modes that blend neighbours, and how many spatial dims each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def interpolate(
    input: FloatTensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> FloatTensor:
    """Resize (batch, channels, *spatial) to `size`, or to floor(its sizes * `scale_factor`).

    Args:
        mode: "nearest" takes element floor(i / scale) for result i along each dim. As in PyTorch,
            a small image's size that is just kept or doubled has the scale 1 or 2. "nearest-exact"
            takes floor((i + 0.5) / scale), and "area" is adaptive average pooling. "linear",
            "bilinear", "trilinear" and "bicubic" blend neighbours.
        align_corners: the centers of the corner pixels stay in place, not their outer edges.
        recompute_scale_factor: the scale is the ratio of the sizes, after they are rounded.
        antialias: "bilinear" and "bicubic" widen their filter when they shrink, as Pillow does.
    """
    op, input = "interpolate", input if mode == "area" else widened(input)
    check_tensor(op, input, Kind.FLOAT)
    check_resizing(op, size, scale_factor, mode, align_corners, recompute_scale_factor)
    before = input.shape[2:]
    if not before or 0 in before or len(before) != _BLENDING.get(mode, len(before)):
        count = f"{_BLENDING[mode]} spatial dims and " if mode in _BLENDING else ""
        raise ShapeError(
            f"{op}: mode {mode!r} needs shape (batch, channels, *spatial) with {count}no empty "
            f"spatial dim, not {input.shape}"
        )
    if antialias and _BLENDING.get(mode) != 2:
        raise ArgumentError(f"{op}: antialias needs mode 'bilinear' or 'bicubic', not {mode!r}")
    factors = None
    if size is not None:
        sizes = as_sizes(op, "size", size, len(before))
    else:
        given = for_each_dim(op, "scale_factor", scale_factor, len(before))
        factors = [as_scalar(op, f64, factor) for factor in given]
        if not all(1 <= old * factor < math.inf for old, factor in zip(before, factors)):
            raise ShapeError(
                f"{op}: scale_factor {scale_factor} gives no sizes for shape {input.shape}"
            )
        sizes = tuple(math.floor(old * factor) for old, factor in zip(before, factors))
        factors = None if recompute_scale_factor else factors
    if mode == "nearest":
        return ops.nearest(input, sizes, factors)
    if mode == "area":
        return ops.adaptive_average(input, sizes)
    check_limits((*input.shape[:2], *sizes))
    steps = [1 / f for f in factors] if factors else [old / new for old, new in zip(before, sizes)]
    if align_corners:
        steps = [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in zip(before, sizes)]
    inner = is_channels_last(input)
    x = upcast(channels_to_end(input) if inner else input)
    for dim, (wanted, step) in reversed([*enumerate(zip(sizes, steps), 1 if inner else 2)]):
        if mode == "nearest-exact":
            numbers: Any = counting((wanted,), x)
            sources = apply(_nearest_exact, numbers, step, x.shape[dim] - 1, working=f32, dtype=i64)
            x = x.index_select(sources, dim)
        elif wanted != x.shape[dim] or (mode == "bicubic" and step != 1 and not antialias):
            start = 0.0 if align_corners and not antialias else 0.5
            x = _blended(x, dim, wanted, step, start, mode == "bicubic", antialias)
    x = x.copy() if x._storage is input._storage else x.cast_float(input.dtype)
    return channels_to_front(x) if inner else x


def check_resizing(
    op: str, size: object, scale_factor: object, mode: str, align_corners: object, recompute: object
) -> None:
    check_choice(op, "mode", mode, ("nearest", "nearest-exact", "area", *_BLENDING))
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{op}: needs either size or scale_factor, and not both")
    if align_corners is not None and mode not in _BLENDING:
        raise ArgumentError(f"{op}: mode {mode!r} blends nothing, so it takes no align_corners")
    if recompute and size is not None:
        raise ArgumentError(f"{op}: recompute_scale_factor needs a scale_factor, not a size")


def upsample_nearest(
    input: FloatTensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
) -> FloatTensor:
    """`interpolate` in mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(
    input: FloatTensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
) -> FloatTensor:
    """`interpolate` in mode "bilinear", with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def _nearest_exact(number: Expr, step: Expr, last: Expr) -> Expr:
    return fn.minimum(fn.floor((number + 0.5) * step), last)


def _triangle(offset: Expr) -> Expr:
    return fn.relu(1 - fn.abs_(offset))


def _cubic(offset: Expr, a: Expr) -> Expr:
    """Keys' filter, whose slope at a distance of 1 is `a`."""
    d = fn.abs_(offset)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return pick(d >= 2, 0, pick(d > 1, far, near))


def _weighted(value: Expr, weight: Expr) -> Expr:
    return pick(eq(weight, 0), 0, value * weight)  # an infinity stays within the filter's reach


def _blended(
    x: FloatTensor, dim: int, count: int, step: float, start: float, cubic: bool, antialias: bool
) -> FloatTensor:
    """Result i along `dim` filters the elements around (i + start) * step - start."""
    size, ones = x.shape[dim], (1,) * (x.rank - dim - 1)
    stretch = max(step, 1.0) if antialias else 1.0
    reach = stretch * (2 if cubic else 1)
    taps = math.ceil(2 * reach)
    centers = (counting((count, *ones), x).cast_float(x.dtype) + start) * step - start
    places = (centers - reach).floor() + (counting((taps, 1, *ones), x) + 1).cast_float(x.dtype)
    offsets = (places - centers) / stretch
    slope = -0.5 if antialias else -0.75
    weights = apply(_cubic, offsets, slope) if cubic else apply(_triangle, offsets)
    if antialias:  # what lies outside is left out, and not taken from the edge
        weights = ((places >= 0) & (places < size)).pick(weights, 0.0)
        weights = weights / weights.sum(0)
    near = x.index_select(places.cast_int().clamp(0, size - 1).flatten(), dim)
    near = near.reshape((*x.shape[:dim], taps, count, *x.shape[dim + 1 :]))
    return apply(_weighted, near, weights).sum(dim)


def _reflected(x: Expr, low: Expr, span: Expr) -> Expr:
    along = fn.mod(fn.abs_(x - low), 2 * span)
    return low + pick(along < span, along, 2 * span - along)


def _bounded(x: FloatTensor, size: int, padding_mode: str, aligned: bool) -> FloatTensor:
    if padding_mode == "reflection" and size > 1:
        x = apply(_reflected, x, *((0.0, size - 1.0) if aligned else (-0.5, float(size))))
    return x if padding_mode == "zeros" else x.clamp(0, size - 1)


def _whole_weight(x: Expr) -> Expr:
    return pick(fn.isnan(x), x, 1)


def _grid_taps(
    unit: FloatTensor, size: int, mode: str, padding_mode: str, aligned: bool
) -> list[tuple[FloatTensor, FloatTensor]]:
    """The places along one dim that coordinates from -1 to 1 read, each with its weight."""
    x = (unit + 1) / 2 * (size - 1) if aligned else ((unit + 1) * size - 1) / 2
    if mode == "bicubic":
        places = [x.detach().floor() + tap for tap in (-1, 0, 1, 2)]
        return [
            (_bounded(at, size, padding_mode, aligned), apply(_cubic, x - at, -0.75))
            for at in places
        ]
    x = _bounded(x, size, padding_mode, aligned)
    if mode == "nearest":
        return [(x.detach().round(), apply(_whole_weight, x))]
    low = x.detach().floor()
    return [(low, low + 1 - x), (low + 1, x - low)]


def _tap(inside: Expr, value: Expr, weight: Expr, total: Expr) -> Expr:
    return total + pick(inside, value, 0) * weight


@in_f32
def grid_sample(
    input: FloatTensor,
    grid: FloatTensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> FloatTensor:
    """(batch, channels, [depth,] height, width), read at the points (batch, *sizes, 2 or 3).

    A point is (x, y[, z]), where x runs along the width from -1 to 1. The result is
    (batch, channels, *sizes). `mode` is "bilinear", "nearest" or, for images, "bicubic". Outside
    lie "zeros", the "border" or a "reflection". `align_corners` is as in `interpolate`.
    """
    op = "grid_sample"
    check_tensor(op, input, Kind.FLOAT)
    check_companion(op, input, grid, "the grid")
    sizes = input.shape[2:]
    check_choice(op, "mode", mode, ("bilinear", "nearest", "bicubic")[: 2 + (len(sizes) == 2)])
    check_choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    fits = grid.rank == input.rank in (4, 5) and grid.shape[-1] == len(sizes)
    if not fits or grid.shape[0] != input.shape[0] or 0 in sizes:
        raise ShapeError(
            f"{op}: needs an input (batch, channels, height, width) with pixels and a grid "
            f"(batch, rows, columns, 2), or both with a depth, not {input.shape} and {grid.shape}"
        )
    (batch, channels), points = input.shape[:2], grid.shape[:-1]
    pixels = channels_to_end(upcast(input)).reshape((batch * math.prod(sizes), channels))
    units = upcast(grid).reshape((batch, math.prod(points[1:]), len(sizes))).unbind(-1)[::-1]
    options = mode, padding_mode, bool(align_corners)
    total: Any = 0.0
    for taps in product(*(_grid_taps(unit, size, *options) for unit, size in zip(units, sizes))):
        rows, within = counting((batch, 1), input), []
        for (place, _), size in zip(taps, sizes):
            rows = rows * size + place.cast_int().clamp(0, size - 1)
            within.append((place >= 0) & (place < size))
        inside: Any = reduce(and_, within).flatten()[:, None]
        weight = reduce(mul, [weight for _, weight in taps]).flatten()[:, None]
        total = apply(_tap, inside, pixels.index_select(rows.flatten(), 0), weight, total)
    out: FloatTensor = channels_to_front(total.reshape((*points, channels)))
    return out.cast_float(input.dtype).contiguous()


def affine_grid(
    theta: FloatTensor, size: Sequence[int], align_corners: bool | None = None
) -> FloatTensor:
    """The grid for `grid_sample` that maps each point (x, y[, z], 1) of a result by `theta`.

    `theta` is (batch, 2, 3) or (batch, 3, 4), and `size` is the shape of that result.
    """
    check_tensor("affine_grid", theta, Kind.FLOAT)
    shape = as_shape("affine_grid", size)
    dims = len(shape) - 2
    if dims not in (2, 3) or theta.shape != (shape[0], dims, dims + 1):
        raise ShapeError(
            "affine_grid: needs theta (batch, 2, 3) for a size (batch, channels, height, width), "
            f"or (batch, 3, 4) for one with a depth, not {theta.shape} and {shape}"
        )
    *columns, out = upcast(theta).reshape((shape[0], *[1] * dims, dims, dims + 1)).unbind(-1)
    for back, (column, count) in enumerate(zip(columns, shape[::-1]), 1):
        doubled = (2 * counting((count, *[1] * back), theta) + 1 - count).cast_float(out.dtype)
        out = out + column * (doubled / max(count - bool(align_corners), 1))
    return out.cast_float(theta.dtype)
