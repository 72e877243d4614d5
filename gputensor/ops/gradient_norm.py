"""The norm of many tensors taken as one vector, and scaling them all to bound it."""

from collections.abc import Sequence

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, f32, f64
from gputensor.core.fused.tensor_lists import GlobalNorm
from gputensor.core.graph import tracked
from gputensor.ops import functions
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply, contiguous
from gputensor.ops.expression import Expr
from gputensor.ops.fusion import has_fast_form
from gputensor.ops.joining import stack
from gputensor.ops.reductions import reduce
from gputensor.ops.tensor_lists import apply_each

_GLOBAL_NORM = GlobalNorm()


def global_norm(tensors: Sequence[R]) -> R:
    working: AnyDType = f64 if any(tensor._dtype is f64 for tensor in tensors) else f32
    norm: R = result_of("global_norm", (), working, *tensors)
    occupied = [tensor for tensor in tensors if 0 not in tensor._layout.shape]
    if occupied and has_fast_form(_GLOBAL_NORM, norm) and not tracked(*tensors):
        dispatch(_GLOBAL_NORM, [contiguous(tensor) for tensor in occupied], (norm,))
        return norm
    squares = [reduce("sum", apply(functions.sqr, x, working=working)) for x in tensors]
    return apply(functions.norm_sqrt, reduce("sum", stack(squares)))


def _clip_scale(norm: Expr, max_norm: Expr) -> Expr:
    return functions.clamp_max(max_norm / (norm + 1e-6), 1)


def _clip(x: Expr, scale: Expr) -> Expr:
    return x * scale


def clipped(tensors: Sequence[R], norm: R, max_norm: float) -> list[R]:
    scale = apply(_clip_scale, norm, max_norm)
    return apply_each(_clip, [(x,) for x in tensors], scale, dtypes=[x._dtype for x in tensors])
