"""Matrix products."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Literal

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Kind, f32
from gputensor.core.errors import DTypeError, KindError, ShapeError
from gputensor.core.graph import Rule, attach, tracked
from gputensor.core.layout import Layout, Shape, broadcast, common_shape
from gputensor.core.primitives import Matmul
from gputensor.core.record import alias
from gputensor.core.storage import Form, form_of
from gputensor.ops.checks import R, check_same_dtype, check_tensor, result_in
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
    left, right = a._layout.shape, b._layout.shape
    _check_operands(a._dtype, left, right)
    if len(right) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if len(right) == 2 and len(left) != 2:  # one tall product, and one sum in b's gradient
        rows = reshape(a, (prod(left[:-1]), left[-1]))
        return reshape(product(rows, b), (*left[:-1], right[1]))
    if len(left) == 1:
        return squeeze(product(unsqueeze(a, 0), b), -2)
    return product(a, b)


@lru_cache(maxsize=4096)
def _check_operands(dtype: AnyDType, left: Shape, right: Shape) -> None:
    if dtype.kind is Kind.BOOL:
        raise KindError("matmul: Bools do not multiply; convert them with cast_int()")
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


def product(a: R, b: R, wide: bool = False) -> R:
    """Of checked stacks of matrices. `wide` leaves the product of halves in f32."""
    dtype = a._dtype
    form, a_spread, b_spread, rule = _recipe(a._layout, b._layout, dtype, wide)
    out: R = result_in("matmul", form, (a, b))
    if a._layout.shape[-1] == 0:
        out = filled(out, 0)
    else:
        inputs = alias(a, a_spread) if a_spread else a, alias(b, b_spread) if b_spread else b
        dispatch(matmul_for(dtype), inputs, (out,))
    if tracked(a, b):
        saved = a if b._requires_grad else None, b if a._requires_grad else None
        attach("matmul", out, (a, b), rule, *saved)
    return out


@lru_cache(maxsize=4096)
def _recipe(
    a: Layout, b: Layout, dtype: AnyDType, wide: bool
) -> tuple[Form, Layout | None, Layout | None, Rule]:
    """The result's form, each input's layout over the whole batch if it lacks some, and a rule."""
    batch = common_shape(a.shape[:-2], b.shape[:-2]) or ()
    form = form_of((*batch, a.shape[-2], b.shape[-1]), dtype._compute if wide else dtype)
    a_spread, b_spread = (
        None if x.shape[:-2] == batch else broadcast(x, batch + x.shape[-2:]) for x in (a, b)
    )
    a_way, b_way = (_is_transposed(a), bool(a_spread)), (_is_transposed(b), bool(b_spread))

    def rule(grad: R, needed: Sequence[bool], a: R, b: R) -> tuple[R | None, R | None]:
        grad = cast(grad, dtype)
        return (
            _gradient(grad, transpose(b), *a_way) if needed[0] else None,
            _gradient(transpose(a), grad, *b_way) if needed[1] else None,
        )

    return form, a_spread, b_spread, rule


def _is_transposed(x: Layout) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] != 1


def _gradient(left: R, right: R, transposed: bool, summed: bool) -> R:
    """Laid out as its input is, so that the gradient of w in `x @ w.T` needs no copy."""
    if transposed:
        return transpose(product(transpose(right), transpose(left), wide=summed))
    return product(left, right, wide=summed)
