"""Layer and RMS norm over several last dims, which are seen as one."""

from math import prod

import numpy as np

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.core.layout import Shape
from gputensor.core.record import Record
from gputensor.ops import views
from gputensor.ops.checks import R, ShapeLike, as_eps, as_shape, check_companion, check_tensor
from gputensor.ops.elementwise import filled
from gputensor.ops.layer_norm import layer_norm
from gputensor.ops.rms_norm import rms_norm


def layer_norm_over(
    x: R, sizes: ShapeLike, weight: Record | None, bias: Record | None, eps: float
) -> R:
    op = "layer_norm"
    shape = _normalized_shape(op, x, sizes)
    weight = _parameter(op, x, shape, weight, "the weight")
    bias = _parameter(op, x, shape, bias, "the bias")
    return views.in_shape(layer_norm(_as_rows(x, shape), weight, bias, as_eps(op, eps)), x.shape)


def rms_norm_over(x: R, sizes: ShapeLike, weight: Record | None, eps: float | None) -> R:
    op = "rms_norm"
    shape = _normalized_shape(op, x, sizes)
    weight = _parameter(op, x, shape, weight, "the weight")
    eps = float(np.finfo(x.dtype._compute._numpy).eps) if eps is None else as_eps(op, eps)
    if weight is None:
        weight = filled(x, 1, (prod(shape),))
    return views.in_shape(rms_norm(_as_rows(x, shape), weight, eps), x.shape)


def _normalized_shape(op: str, x: Record, sizes: ShapeLike) -> Shape:
    check_tensor(op, x, Kind.FLOAT)
    shape = as_shape(op, sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{op}: normalized_shape {shape} must be the last one or more sizes of the input's "
            f"shape {x.shape}"
        )
    return shape


def _parameter(op: str, x: Record, shape: Shape, value: Record | None, what: str) -> Record | None:
    if value is None:
        return None
    check_companion(op, x, value, what)
    if value.shape != shape:
        raise ShapeError(f"{op}: {what} has shape {value.shape}, not normalized_shape {shape}")
    return _as_rows(value, shape)


def _as_rows(x: R, normalized: Shape) -> R:
    return views.in_shape(x, (*x.shape[: -len(normalized)], prod(normalized)))
