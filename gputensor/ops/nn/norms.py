"""Layer and RMS norm, and the decomposition that batch and group norm share with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType, Kind
from gputensor.core.errors import ShapeError
from gputensor.core.layout import Shape, TensorSpec, spec_of
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, ShapeLike, as_eps, as_shape, check_parameter, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, detach, filled, upcast
from gputensor.ops.pointwise.expression import Expr, mul, sub
from gputensor.ops.reductions import reduce


def layer_norm_over(
    x: R, sizes: ShapeLike, weight: TensorImpl | None, bias: TensorImpl | None, eps: float
) -> R:
    op = "layer_norm"
    out: R = bind(LayerNorm(), *_as_rows(op, x, sizes, weight, bias), as_eps(op, eps))
    return views.in_shape(out, x.shape)


def rms_norm_over(x: R, sizes: ShapeLike, weight: TensorImpl | None, eps: float | None) -> R:
    rows, factors = _as_rows("rms_norm", x, sizes, weight)
    eps = float(np.finfo(x.dtype._compute._numpy).eps) if eps is None else eps
    out: R = rms_norm(rows, filled(x, 1, rows.shape[-1:]) if weight is None else factors, eps)
    return views.in_shape(out, x.shape)


def _as_rows(op: str, x: TensorImpl, sizes: ShapeLike, *parameters: Any) -> Sequence[Any]:
    """x and its parameters, with the normalized dims made one."""
    check_tensor(op, x, Kind.FLOAT)
    shape = as_shape(op, sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{op}: normalized_shape {shape} must be the last one or more sizes of the input's "
            f"shape {x.shape}"
        )
    if len(shape) == 1:
        return x, *parameters
    _check_parameters(op, x, shape, *parameters)  # `infer` will see them only flattened
    return [t if t is None else views.flatten(t, -len(shape)) for t in (x, *parameters)]


def _check_parameters(op: str, x: TensorImpl, shape: Shape, *parameters: Any) -> None:
    for what, value in zip(("the weight", "the bias"), parameters):
        check_parameter(op, x, value, what, shape)


class LayerNorm(Op):
    name = "layer_norm"

    def infer(self, x: TensorImpl, weight: Any, bias: Any, eps: float) -> TensorSpec:
        _check_parameters(self.name, x, x.shape[-1:], weight, bias)
        return spec_of(x.shape, x.dtype)

    def primitive(self, x: TensorImpl, weight: Any, bias: Any, eps: float) -> prims.Primitive:
        return prims.LayerNorm(weight is not None, bias is not None)

    def decompose(self, x: TensorImpl, weight: Any, bias: Any, eps: float) -> TensorImpl:
        affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
        return apply(functions.affine, normalized(x, (-1,), eps)[0], *affine, dtype=x.dtype)

    def save(
        self, out: TensorImpl, x: TensorImpl, weight: Any, bias: Any, eps: float
    ) -> Sequence[Any]:
        return x, weight, eps, None if bias is None else bias.dtype

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *saved: Any) -> Any:
        *inputs, bias_dtype = saved
        return bind(LayerNormBackward(needed[1], bias_dtype if needed[2] else None), grad, *inputs)


class LayerNormBackward(Op):
    name = "layer_norm"
    wants_weight: bool
    bias_dtype: AnyDType | None  # if its gradient is wanted

    def infer(
        self, grad: TensorImpl, x: TensorImpl, weight: Any, eps: float
    ) -> tuple[TensorSpec | None, ...]:
        dtypes = weight.dtype if self.wants_weight else None, self.bias_dtype
        sums = [None if dtype is None else spec_of(x.shape[-1:], dtype) for dtype in dtypes]
        return spec_of(x.shape, x.dtype), *sums

    def primitive(
        self, grad: TensorImpl, x: TensorImpl, weight: Any, eps: float
    ) -> prims.Primitive:
        wants_bias = self.bias_dtype is not None
        return prims.LayerNormBackward(weight is not None, self.wants_weight, wants_bias)

    def decompose(
        self, grad: TensorImpl, x: TensorImpl, weight: Any, eps: float
    ) -> Sequence[TensorImpl]:
        return gradients(grad, x, (-1,), 1.0 if weight is None else weight, eps)


def rms_norm(x: R, weight: TensorImpl, eps: float) -> R:
    out: R = bind(RmsNorm(), x, weight, as_eps("rms_norm", eps))
    return out


class RmsNorm(Op):
    name = "rms_norm"

    def infer(self, x: TensorImpl, weight: TensorImpl, eps: float) -> TensorSpec:
        check_tensor(self.name, weight, Kind.FLOAT, "the weight")
        if not x.shape:
            raise ShapeError("rms_norm: the input has rank 0, so it has no last dim to normalize")
        check_parameter(self.name, x, weight, "the weight", x.shape[-1:])
        return spec_of(x.shape, x.dtype)

    def primitive(self, *_: Any) -> prims.Primitive:
        return prims.RmsNorm()

    def decompose(self, x: TensorImpl, weight: TensorImpl, eps: float) -> TensorImpl:
        wide = upcast(x)
        return apply(_scaled, wide, _inverse_rms(wide, eps), weight, dtype=x.dtype)

    def save(self, out: TensorImpl, *inputs: Any) -> Sequence[Any]:
        return inputs

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *inputs: Any) -> Any:
        return bind(RmsNormBackward(), grad, *inputs)


class RmsNormBackward(Op):
    name = "rms_norm"

    def infer(
        self, grad: TensorImpl, x: TensorImpl, weight: TensorImpl, eps: float
    ) -> tuple[TensorSpec, TensorSpec]:
        return spec_of(x.shape, x.dtype), spec_of(weight.shape, weight.dtype)

    def primitive(self, *_: Any) -> prims.Primitive:
        return prims.RmsNormBackward()

    def decompose(
        self, grad: TensorImpl, x: TensorImpl, weight: TensorImpl, eps: float
    ) -> Sequence[TensorImpl]:
        grad, x = upcast(grad), upcast(x)
        scale = _inverse_rms(x, eps)
        normed, weighted = apply(mul, x, scale), apply(mul, grad, weight)
        along = reduce("mean", apply(mul, weighted, normed), -1, keepdim=True)
        return apply(_norm_backward, weighted, 0.0, normed, along, scale), apply(mul, grad, normed)


def _inverse_rms(x: TensorImpl, eps: float) -> TensorImpl:
    return apply(inverse_root, reduce("mean", apply(functions.sqr, x), -1, keepdim=True), eps)


def _scaled(x: Expr, scale: Expr, weight: Expr) -> Expr:
    return x * scale * weight


class Statistics(NamedTuple):
    """The mean is `center + residual`, which keeps its accuracy far from zero."""

    center: TensorImpl
    residual: TensorImpl
    variance: TensorImpl


def centered(x: TensorImpl, dims: Shape) -> tuple[TensorImpl, Statistics]:
    """x less its mean over `dims`, in the dtype that it is computed in."""
    wide = upcast(x)
    center = _mean(detach(wide), dims)
    near = apply(sub, wide, center)
    residual = _mean(near, dims)
    deviations = apply(sub, near, residual)
    return deviations, Statistics(center, residual, _mean(apply(functions.sqr, deviations), dims))


def normalized(x: TensorImpl, dims: Shape, eps: float) -> tuple[TensorImpl, TensorImpl]:
    """x with mean 0 and variance 1, and what it was scaled by."""
    deviations, statistics = centered(x, dims)
    scale = apply(inverse_root, statistics.variance, eps)
    return apply(mul, deviations, scale), scale


def gradients(
    grad: TensorImpl, x: TensorImpl, dims: Shape, weight: TensorImpl | float, eps: float
) -> tuple[Any, TensorImpl, TensorImpl]:
    """Those of x, the weight and the bias. The last two are yet to be summed."""
    grad, (normed, scale) = upcast(grad), normalized(x, dims, eps)
    weighted = apply(mul, grad, weight)
    along = _mean(apply(mul, weighted, normed), dims)
    grad_x = apply(_norm_backward, weighted, _mean(weighted, dims), normed, along, scale)
    return grad_x, apply(mul, grad, normed), grad


def inverse_root(square: Expr, eps: Expr) -> Expr:
    return functions.rsqrt(square + eps)


def _norm_backward(weighted: Expr, mean: Expr, normed: Expr, along: Expr, scale: Expr) -> Expr:
    return (weighted - mean - normed * along) * scale


def _mean(x: TensorImpl, dims: Shape) -> TensorImpl:
    return reduce("mean", x, dims, keepdim=True)
