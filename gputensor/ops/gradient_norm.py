"""The norm of many tensors taken as one vector, and scaling them all to bound it."""

from collections.abc import Sequence

from gputensor.core.dtypes import AnyDType, f32, f64
from gputensor.ops import functions
from gputensor.ops.checks import R
from gputensor.ops.elementwise import apply
from gputensor.ops.expression import Expr, mul
from gputensor.ops.joining import stack
from gputensor.ops.reductions import reduce


def global_norm(tensors: Sequence[R]) -> R:
    working: AnyDType = f64 if any(tensor.dtype is f64 for tensor in tensors) else f32
    squares = [reduce("sum", apply(functions.sqr, x, working=working)) for x in tensors]
    return apply(functions.norm_sqrt, reduce("sum", stack(squares)))


def _clip_scale(norm: Expr, max_norm: Expr) -> Expr:
    return functions.clamp_max(max_norm / (norm + 1e-6), 1)


def clipped(tensors: Sequence[R], norm: R, max_norm: float) -> list[R]:
    scale = apply(_clip_scale, norm, max_norm)
    return [apply(mul, tensor, scale) for tensor in tensors]
