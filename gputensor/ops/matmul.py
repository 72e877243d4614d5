"""Matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Literal

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Kind, f32
from gputensor.core.errors import DTypeError, KindError, ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import broadcast, common_shape
from gputensor.core.primitives import Matmul
from gputensor.core.record import Record, alias
from gputensor.ops.checks import R, check_same_dtype, check_tensor, result_of
from gputensor.ops.elementwise import cast, filled
from gputensor.ops.views import reshape, squeeze, transpose, unsqueeze

_EXACT, _TF32 = Matmul(allow_tf32=False), Matmul(allow_tf32=True)
_for_f32 = _EXACT


def set_matmul_precision(precision: Literal["f32", "tf32"]) -> None:
    """Let a GPU multiply f32 matrices on tensor cores, with 10-bit mantissas, or forbid it.

    The default is `"f32"`. The CPU always uses f32.
    """
    global _for_f32
    if precision not in ("f32", "tf32"):
        raise DTypeError(f"set_matmul_precision: use 'f32' or 'tf32', not {precision!r}")
    _for_f32 = _TF32 if precision == "tf32" else _EXACT


def tf32_allowed() -> bool:
    return _for_f32.allow_tf32


def matmul_for(dtype: AnyDType) -> Matmul:
    return _for_f32 if dtype is f32 else _EXACT


def matmul(a: R, b: R) -> R:
    check_tensor("matmul", a)
    check_same_dtype("matmul", a, b)
    if a.dtype.kind is Kind.BOOL:
        raise KindError("matmul: Bools do not multiply; convert them with cast_int()")
    left, right = a.shape, b.shape
    if not left or not right:
        raise ShapeError(f"matmul: shapes {left} and {right} need a dim each; for scalars use *")
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ShapeError(
            f"matmul: shapes {left} and {right} do not meet: "
            f"the first has {left[-1]} columns and the second {inner} rows"
        )
    if common_shape(left[:-2], right[:-2]) is None:
        raise ShapeError(f"matmul: the batch dims of shapes {left} and {right} do not broadcast")
    if len(right) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if len(right) == 2 and len(left) != 2:  # one tall product, and one sum in b's gradient
        rows = reshape(a, (prod(left[:-1]), inner))
        return reshape(product(rows, b), (*left[:-1], right[1]))
    if len(left) == 1:
        return squeeze(product(unsqueeze(a, 0), b), -2)
    return product(a, b)


def product(a: R, b: R, wide: bool = False) -> R:
    """Of checked stacks of matrices. `wide` leaves the product of halves in f32."""
    (*a_batch, m, k), (*b_batch, _, n) = a.shape, b.shape
    batch = common_shape(tuple(a_batch), tuple(b_batch)) or ()
    dtype = a.dtype
    out: R = result_of("matmul", (*batch, m, n), dtype._compute if wide else dtype, a, b)
    if k == 0:
        out = filled(out, 0)
    else:
        inputs = [
            x if x.shape[:-2] == batch else alias(x, broadcast(x._layout, batch + x.shape[-2:]))
            for x in (a, b)
        ]
        dispatch(matmul_for(dtype), inputs, (out,))
    if tracked(a, b):
        a_form, b_form = ((_is_transposed(x), x.shape[:-2] != batch) for x in (a, b))

        def rule(grad: R, needed: Sequence[bool], a: R, b: R) -> tuple[R | None, R | None]:
            grad = cast(grad, dtype)
            return (
                _gradient(grad, transpose(b), *a_form) if needed[0] else None,
                _gradient(transpose(a), grad, *b_form) if needed[1] else None,
            )

        saved = a if b._requires_grad else None, b if a._requires_grad else None
        attach("matmul", out, (a, b), rule, *saved)
    return out


def _is_transposed(x: Record) -> bool:
    return x._layout.strides[-2] == 1 and x._layout.strides[-1] != 1


def _gradient(left: R, right: R, transposed: bool, summed: bool) -> R:
    """Laid out as its input is, so that the gradient of w in `x @ w.T` needs no copy."""
    if transposed:
        return transpose(product(transpose(right), transpose(left), wide=summed))
    return product(left, right, wide=summed)
