"""Layer normalization, and the handling of several normalized dims that RMS norm shares."""

from collections.abc import Sequence
from math import prod

import numpy as np

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Kind, f64
from gputensor.core.errors import ShapeError
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.ops import functions, views
from gputensor.ops.checks import R, ShapeLike, as_scalar, as_shape, check_tensor, result_of
from gputensor.ops.elementwise import apply, filled, widened
from gputensor.ops.expression import Expr, mul, sub
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.losses import check_companion
from gputensor.ops.reductions import reduce
from gputensor.ops.rms_norm import rms_norm

_OP = "layer_norm"


def layer_norm(x: R, sizes: ShapeLike, weight: Record | None, bias: Record | None, eps: float) -> R:
    shape = _normalized_shape(_OP, x, sizes)
    weight = _parameter(_OP, x, shape, weight, "the weight")
    bias = _parameter(_OP, x, shape, bias, "the bias")
    return views.in_shape(_of_rows(_as_rows(x, shape), weight, bias, _as_eps(_OP, eps)), x.shape)


def rms_norm_over(x: R, sizes: ShapeLike, weight: Record | None, eps: float | None) -> R:
    op = "rms_norm"
    shape = _normalized_shape(op, x, sizes)
    weight = _parameter(op, x, shape, weight, "the weight")
    eps = float(np.finfo(x.dtype._compute._numpy).eps) if eps is None else _as_eps(op, eps)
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


def _as_eps(op: str, eps: float) -> float:
    eps = as_scalar(op, f64, eps)
    if not eps >= 0:
        raise ShapeError(f"{op}: eps must be at least 0, not {eps}")
    return eps


def _as_rows(x: R, normalized: Shape) -> R:
    return views.in_shape(x, (*x.shape[: -len(normalized)], prod(normalized)))


def _of_rows(x: R, weight: Record | None, bias: Record | None, eps: float) -> R:
    primitive = LayerNorm(weight is not None, bias is not None)
    out: R
    if not has_fast_form(primitive, x):
        affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
        out = apply(functions.affine, _normalized(x, eps)[0], *affine, dtype=x.dtype)  # type: ignore[assignment]
        return out
    inputs = [tensor for tensor in (x, weight, bias) if tensor is not None]
    out = result_of(_OP, x.shape, x.dtype, *inputs)
    dispatch(primitive, inputs, (out,), (eps,))
    if tracked(*inputs):
        dtypes = tuple(parameter.dtype for parameter in inputs[1:])
        attach(_OP, out, inputs, _rule, x, weight, dtypes, eps)
    return out


def _rule(
    grad: Record,
    needed: Sequence[bool],
    x: Record,
    weight: Record | None,
    parameter_dtypes: Sequence[AnyDType],
    eps: float,
) -> Sequence[Record | None]:
    weights = () if weight is None else (weight,)
    wants_weight, wants_bias = bool(weights) and needed[1], any(needed[1 + len(weights) :])
    primitive = LayerNormBackward(bool(weights), wants_weight, wants_bias)
    if not has_fast_gradient(primitive, x):
        return _decomposed_backward(widened(grad), x, weight, eps)
    inputs, columns = (grad, x, *weights), x.shape[-1]
    grad_x = result_of(_OP, x.shape, x.dtype, *inputs)
    sums = [
        result_of(_OP, (columns,), dtype, *inputs) if need else None
        for need, dtype in zip(needed[1:], parameter_dtypes)
    ]
    dispatch(primitive, inputs, [grad_x, *(out for out in sums if out is not None)], (eps,))
    return [grad_x, *sums]


def _row_mean(x: Record) -> Record:
    return reduce("mean", x, -1, keepdim=True)


def _inverse_deviation(variance: Expr, eps: Expr) -> Expr:
    return functions.rsqrt(variance + eps)


def _normalized(x: Record, eps: float) -> tuple[Record, Record]:
    """The rows with mean 0 and variance 1, and what each was scaled by."""
    wide = widened(x)
    # The second mean takes out the rounding of the first, which matters far from zero.
    near = apply(sub, wide, _row_mean(alias(wide)))
    centered = apply(sub, near, _row_mean(near))
    scale = apply(_inverse_deviation, _row_mean(apply(functions.sqr, centered)), eps)
    return apply(mul, centered, scale), scale


def _layer_norm_backward(
    weighted: Expr, mean: Expr, normed: Expr, along: Expr, scale: Expr
) -> Expr:
    return (weighted - mean - normed * along) * scale


def _decomposed_backward(
    grad: Record, x: Record, weight: Record | None, eps: float
) -> Sequence[Record]:
    """The parameters' gradients are left for the engine to sum, the bias's last if it is wanted."""
    normed, scale = _normalized(x, eps)
    weighted = grad if weight is None else apply(mul, grad, weight)
    along = _row_mean(apply(mul, weighted, normed))
    grad_x = apply(_layer_norm_backward, weighted, _row_mean(weighted), normed, along, scale)
    return (grad_x, grad) if weight is None else (grad_x, apply(mul, grad, normed), grad)
