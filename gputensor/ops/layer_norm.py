"""Layer normalization over the last dim."""

from collections.abc import Sequence

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward
from gputensor.core.graph import attach, tracked
from gputensor.core.record import Record
from gputensor.ops import functions, plain_norms
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply
from gputensor.ops.fusion import has_fast_form, has_fast_gradient

_OP = "layer_norm"


def layer_norm(x: R, weight: Record | None, bias: Record | None, eps: float) -> R:
    """Of checked arguments."""
    primitive = LayerNorm(weight is not None, bias is not None)
    out: R
    if not has_fast_form(primitive, x):
        affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
        normed, _ = plain_norms.normalized(x, (-1,), eps)
        out = apply(functions.affine, normed, *affine, dtype=x.dtype)  # type: ignore[assignment]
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
        grads = plain_norms.gradients(grad, x, (-1,), 1.0 if weight is None else weight, eps)
        return grads if weights else grads[::2]
    inputs, columns = (grad, x, *weights), x.shape[-1]
    grad_x = result_of(_OP, x.shape, x.dtype, *inputs)
    sums = [
        result_of(_OP, (columns,), dtype, *inputs) if need else None
        for need, dtype in zip(needed[1:], parameter_dtypes)
    ]
    dispatch(primitive, inputs, [grad_x, *(out for out in sums if out is not None)], (eps,))
    return [grad_x, *sums]
