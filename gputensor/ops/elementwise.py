"""Applies a formula to tensors and scalars, and records its gradient."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, DType, Kind, Scalar
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape, is_contiguous
from gputensor.core.record import Record, empty
from gputensor.ops import functions
from gputensor.ops.checks import R, broadcast_shapes, result_of
from gputensor.ops.expression import Formula, gradient_of, name_of
from gputensor.ops.lowering import lower

T = TypeVar("T", bound=Record)


def separate(
    arguments: Sequence[Any],
) -> tuple[list[Record], list[Scalar], tuple[AnyDType | None, ...]]:
    """The tensors, the scalars, and the signature that `lower` takes."""
    tensors, scalars = [], []
    signature: list[AnyDType | None] = []
    for argument in arguments:
        if isinstance(argument, Record):
            tensors.append(argument)
            signature.append(argument._dtype)
        else:
            scalars.append(argument)
            signature.append(None)
    return tensors, scalars, tuple(signature)


def apply(
    formula: Formula,
    *arguments: R | Scalar,
    working: AnyDType | None = None,
    dtype: AnyDType | None = None,
) -> R:
    """The formula of each element, broadcasting. At least one argument is a tensor.

    Dtypes are not checked here: tensors are converted to the `working` dtype, as in `lower`.
    """
    tensors, scalars, signature = separate(arguments)
    primitive, working, (dtype,) = lower(formula, signature, working, dtype and (dtype,))
    name = primitive.program.name
    shape = tensors[0]._layout.shape
    for tensor in tensors:
        if tensor._layout.shape != shape:
            shape = broadcast_shapes(name, shape, tensor._layout.shape)
    out: R = result_of(name, shape, dtype, *tensors)
    dispatch(primitive, tensors, (out,), scalars)
    if dtype.kind is Kind.FLOAT and tracked(*tensors):
        _record(formula, arguments, tensors, working, out)
    return out


def kept_for_gradient(formula: Formula, arguments: Sequence[Any]) -> frozenset[int]:
    """Which of (grad, result, *arguments) the gradients of these arguments use."""
    wanted = tuple([isinstance(value, Record) and value._requires_grad for value in arguments])
    return _used(formula, wanted)


@lru_cache(maxsize=4096)
def _used(formula: Formula, wanted: tuple[bool, ...]) -> frozenset[int]:
    gradients = [gradient_of(formula, len(wanted), i) for i, want in enumerate(wanted) if want]
    return frozenset(index for gradient in gradients for index in gradient.used)


def _record(
    formula: Formula,
    arguments: Sequence[Any],
    tensors: Sequence[Record],
    working: AnyDType,
    out: Record,
) -> None:
    used = kept_for_gradient(formula, arguments)
    saved = [value if index in used else None for index, value in enumerate((out, *arguments), 1)]
    # A broadcast input's gradient is yet to be summed, so it stays unrounded until then.
    targets = [
        (place, value._dtype if value._layout.shape == out._layout.shape else value._dtype._compute)
        for place, value in enumerate(arguments)
        if isinstance(value, Record)
    ]
    attach(name_of(formula), out, tensors, partial(_rule, formula, working, targets), *saved)


def _rule(
    formula: Formula,
    working: AnyDType,
    targets: Sequence[tuple[int, AnyDType]],
    grad: Record,
    needed: Sequence[bool],
    *saved: Any,
) -> list[Record | None]:
    values = (grad, *saved)
    grads: list[Record | None] = []
    for (place, dtype), need in zip(targets, needed):
        if not need:
            grads.append(None)
            continue
        backward, used = gradient_of(formula, len(saved) - 1, place)
        if backward is None:
            grads.append(grad)
        else:
            grads.append(apply(backward, *[values[i] for i in used], working=working, dtype=dtype))
    return grads


def generate(
    formula: Formula,
    shape: Shape,
    dtype: DType[T],
    device: Device,
    *scalars: Scalar,
    working: AnyDType | None = None,
    meta: bool = False,
) -> T:
    """A constant from a formula of scalars and `position`."""
    out: T = empty(shape, dtype, device, meta)
    lowered = lower(formula, (None,) * len(scalars), working or dtype, (dtype,))
    dispatch(lowered.primitive, (), (out,), scalars)
    return out


def filled(like: R, value: Scalar, shape: Shape | None = None, dtype: AnyDType | None = None) -> R:
    """A constant on the device of `like`, and with its shape and dtype unless they are given."""
    shape = like.shape if shape is None else shape
    out: R = generate(
        functions.copy, shape, dtype or like.dtype, like.device, value, meta=like.is_meta
    )
    return out


def copy(x: R) -> R:
    return apply(functions.copy, x)


def copy_for(x: R, *sources: Record) -> R:
    """A copy to write the sources into: meta if any of them is."""
    if not any(source.is_meta for source in sources):
        return copy(x)
    out: R = empty(x.shape, x.dtype, x.device, meta=True)
    if tracked(x):
        attach("copy", out, (x,), lambda grad, _: (grad,))
    return out


def contiguous(x: R) -> R:
    return x if is_contiguous(x._layout) else copy(x)


def cast(x: Record, dtype: DType[T]) -> T:
    out: Any = x if x._dtype is dtype else apply(functions.copy, x, dtype=dtype)
    return out  # type: ignore[no-any-return]


def widened(x: R) -> R:
    """In the dtype that it is computed in, for ops that must round only once."""
    out: R = cast(x, x._dtype._compute)
    return out
