"""RMS normalization over the last dim."""

from collections.abc import Sequence

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import f64
from gputensor.core.errors import ShapeError
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward
from gputensor.core.graph import attach, tracked
from gputensor.core.record import Record
from gputensor.ops import functions
from gputensor.ops.checks import R, as_scalar, check_companion, result_of
from gputensor.ops.elementwise import apply, widened
from gputensor.ops.expression import Expr, mul
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.plain_norms import inverse_root
from gputensor.ops.reductions import reduce


def rms_norm(x: R, weight: Record, eps: float) -> R:
    check_companion("rms_norm", x, weight, "the weight")
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ShapeError(
            f"rms_norm: the weight has shape {weight.shape}, and must match the last dim of "
            f"{x.shape}"
        )
    eps = as_scalar("rms_norm", f64, eps)
    out: R
    if not has_fast_form(RmsNorm(), x):
        wide = widened(x)
        out = apply(_scaled, wide, _inverse_rms(wide, eps), weight, dtype=x.dtype)  # type: ignore[assignment]
        return out
    out = result_of("rms_norm", x.shape, x.dtype, x, weight)
    dispatch(RmsNorm(), (x, weight), (out,), (eps,))
    if tracked(x, weight):
        attach("rms_norm", out, (x, weight), _rule, x, weight, eps)
    return out


def _rule(
    grad: Record, needed: Sequence[bool], x: Record, weight: Record, eps: float
) -> Sequence[Record]:
    if has_fast_gradient(RmsNormBackward(), x):
        grads = [result_of("rms_norm", t.shape, t.dtype, grad, t) for t in (x, weight)]
        dispatch(RmsNormBackward(), (grad, x, weight), grads, (eps,))
        return grads
    grad, x = widened(grad), widened(x)
    scale = _inverse_rms(x, eps)
    normed, weighted = apply(mul, x, scale), apply(mul, grad, weight)
    along = reduce("mean", apply(mul, weighted, normed), -1, keepdim=True)
    return apply(_rms_norm_backward, weighted, normed, along, scale), apply(mul, grad, normed)


def _inverse_rms(x: Record, eps: float) -> Record:
    return apply(inverse_root, reduce("mean", apply(functions.sqr, x), -1, keepdim=True), eps)


def _scaled(x: Expr, scale: Expr, weight: Expr) -> Expr:
    return x * scale * weight


def _rms_norm_backward(weighted: Expr, normed: Expr, along: Expr, scale: Expr) -> Expr:
    return (weighted - normed * along) * scale
