"""Checks of arguments, with errors that name the op and the fix."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, TypeGuard, TypeVar

import numpy as np

from gputensor.core import layout
from gputensor.core.dtypes import AnyDType, Kind, Scalar, as_dtype, bool_, f32, f64, i64
from gputensor.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    IndexRangeError,
    IntRangeError,
    KindError,
    ShapeError,
)
from gputensor.core.grad_mode import mode
from gputensor.core.tensor import Storage, TensorImpl, new_tensor

R = TypeVar("R", bound=TensorImpl)
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Dims: TypeAlias = int | Sequence[int] | None

ALL_DIMS = [tuple(range(rank)) for rank in range(layout.MAX_RANK + 1)]


def kind_name(kind: Kind) -> str:
    return kind.name.title()


def describe(value: object) -> str:
    if isinstance(value, TensorImpl):
        return f"a tensor of {kind_name(value.dtype.kind)} ({value.dtype}, shape {value.shape})"
    if value is None or isinstance(value, int | float):
        return f"the {type(value).__name__} {value}" if value is not None else "None"
    kind = type(value)
    if kind.__name__ == "Tensor":  # PyTorch's or a symbolic one, which must not read as ours
        return f"a value of type {kind.__module__.removesuffix('.tensor')}.Tensor"
    return f"a value of type {kind.__name__}"


def first_few(items: Sequence[object], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def is_float_tensor(value: object) -> TypeGuard[TensorImpl]:
    return isinstance(value, TensorImpl) and value._dtype._is_float


def has_dims(value: object) -> bool:
    """Whether this is a tensor or an array of rank 1 or more."""
    shape = getattr(value, "shape", ())
    return isinstance(shape, tuple) and len(shape) > 0


def as_int(op: str, what: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or has_dims(value):
        raise KindError(f"{op}: {what} must be an int, not {describe(value)}")
    return operator.index(value)


def as_ints(op: str, what: str, values: Any, most: int = layout.MAX_RANK) -> tuple[int, ...]:
    """One int or a sequence of them. A range or an array may have `most`."""
    if type(values) is int:
        return (values,)
    if isinstance(values, (tuple, list, range)) or has_dims(values):
        if not isinstance(values, (tuple, list)):
            check_length(op, values, most)
        return tuple([value if type(value) is int else as_int(op, what, value) for value in values])
    return (as_int(op, what, values),)


def check_length(op: str, values: Any, most: int = layout.MAX_PIECES) -> None:
    """A range or a broadcast array may stand for more numbers than memory could hold."""
    if values[most:] if isinstance(values, range) else len(values) > most:
        raise ShapeError(f"{op}: this is beyond the limit of {most:,} pieces, sizes or dims")


def as_count(op: str, what: str, value: Any, least: int = 0) -> int:
    count = as_int(op, what, value)
    if count < least:
        raise ArgumentError(f"{op}: {what} must be at least {least}, not {count}")
    return count


def as_size(op: str, what: str, value: Any, least: int = 0) -> int:
    """A count of elements along a dim, which makes a bad one a fault of shape."""
    size = as_int(op, what, value)
    if size < least:
        raise ShapeError(f"{op}: {what} must be at least {least}, not {size}")
    return size


def as_eps(op: str, eps: object) -> float:
    eps = as_scalar(op, f64, eps)
    if not eps >= 0:
        raise ArgumentError(f"{op}: eps must be at least 0, not {eps}")
    return eps


def as_shape(op: str, shape: Any) -> layout.Shape:
    sizes = as_ints(op, "a size", shape)
    if sizes and min(sizes) < 0:
        raise ShapeError(f"{op}: shape {sizes} has a negative size")
    layout.check_limits(sizes)
    return sizes


def as_dim(op: str, x: TensorImpl, dim: Any, rank: int | None = None) -> int:
    """A dim counted from the front, among x's own or `rank` of them."""
    rank = len(x._layout.shape) if rank is None else rank
    number = dim if type(dim) is int else as_int(op, "dim", dim)
    if not -rank <= number < rank:
        choices = f"use {-rank} to {rank - 1}" if rank else "it has no dims"
        raise IndexRangeError(f"{op}: dim {dim} is out of range for shape {x.shape}; {choices}")
    return number % rank


def as_dims(op: str, x: TensorImpl, dims: Dims) -> tuple[int, ...]:
    """Distinct ascending dims; None is all. Dims 0 and -1 of a rank-0 tensor are none."""
    rank = len(x._layout.shape)
    if dims is None:
        return ALL_DIMS[rank]
    if rank and type(dims) is int:
        return (as_dim(op, x, dims, rank),)
    chosen = sorted([as_dim(op, x, dim, rank or 1) for dim in as_ints(op, "dim", dims)])
    if len(set(chosen)) != len(chosen):
        raise ShapeError(f"{op}: dims {dims} name a dim of shape {x.shape} twice")
    return tuple(chosen) if rank else ()


def check_choice(op: str, what: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"{op}: {what} must be one of {listed}, not {value!r}")


def check_tensor(op: str, value: object, kind: Kind | None = None, what: str = "the input") -> None:
    if not isinstance(value, TensorImpl):
        raise KindError(
            f"{op}: {what} must be a tensor, not {describe(value)}; make one with gt.tensor(...)"
        )
    if kind is not None and value._dtype.kind is not kind:
        raise KindError(
            f"{op}: {what} must be {kind_name(kind)}, not {describe(value)}; "
            f"convert it with cast_{kind}()"
        )


def check_same_dtype(op: str, a: TensorImpl, b: object) -> None:
    if isinstance(b, TensorImpl) and a._dtype is b._dtype:
        return
    check_tensor(op, b, what="the other operand")
    assert isinstance(b, TensorImpl)
    kinds = {a.dtype.kind, b.dtype.kind}
    if len(kinds) == 1:
        wider = max(a.dtype, b.dtype, key=lambda dtype: dtype.size_in_bytes)
        raise DTypeError(
            f"{op}: dtypes {a.dtype} and {b.dtype} differ, and tensors never promote silently; "
            f"convert one with cast({wider!r})"
        )
    target = max(a.dtype, b.dtype, key=lambda dtype: -list(Kind).index(dtype.kind))
    fix = f"convert one with cast_{target.kind}({target!r})"
    if Kind.BOOL in kinds:
        fix = f"choose values with mask.pick(x, 0), or {fix}"
    raise KindError(f"{op}: {describe(a)} and {describe(b)} are of different kinds; {fix}")


def is_castable(value: object) -> bool:
    """Whether autocast may change its dtype: f32 and the halves, and never f64."""
    return isinstance(value, TensorImpl) and value._dtype._compute is f32


def check_same_or_autocast(op: str, a: TensorImpl, b: object) -> None:
    """For a function that names itself in the error. Its ops check again, after any casts."""
    if mode.autocast is None or not (is_castable(a) and is_castable(b)):
        check_same_dtype(op, a, b)


def check_same_shape(op: str, a: TensorImpl, b: TensorImpl, fix: str) -> None:
    if a._layout.shape != b._layout.shape:
        raise ShapeError(f"{op}: shapes {a.shape} and {b.shape} must be equal; {fix}")


def check_same_device(op: str, a: TensorImpl, b: TensorImpl) -> None:
    if a._storage.device is not b._storage.device:
        raise DeviceError(
            f"{op}: one tensor is on {a.device} and another on {b.device}, and tensors never "
            f"move silently; move one with to_device({str(a.device)!r})"
        )


def check_companion(op: str, x: TensorImpl, other: TensorImpl, what: str) -> None:
    """A Float on x's device, with x's dtype or the one that x is computed in."""
    check_tensor(op, other, Kind.FLOAT, what)
    if other.dtype is not x.dtype._compute:
        check_same_dtype(op, x, other)
    check_same_device(op, x, other)


def check_parameter(
    op: str, x: TensorImpl, other: TensorImpl | None, what: str, shape: layout.Shape
) -> None:
    """None, or a companion of x with this shape."""
    if other is not None:
        check_companion(op, x, other, what)
        if other.shape != shape:
            raise ShapeError(
                f"{op}: {what} has shape {other.shape}, but an input of shape {x.shape} needs "
                f"{shape}"
            )


def broadcast_shapes(op: str, a: layout.Shape, b: layout.Shape) -> layout.Shape:
    shape = layout.common_shape(a, b)
    if shape is None:
        raise ShapeError(
            f"{op}: shapes {a} and {b} do not broadcast; "
            "counted from the last dim, sizes must be equal or 1"
        )
    return shape


def check_broadcasts_to(op: str, shape: layout.Shape, target: layout.Shape) -> None:
    if shape != target and layout.common_shape(shape, target) != target:
        raise ShapeError(
            f"{op}: shape {shape} does not broadcast to {target}; "
            "counted from the last dim, its sizes must be the same or 1"
        )


def python_number(value: object) -> Scalar | None:
    """The Python number that a Python or NumPy scalar stands for."""
    if type(value) in (float, int, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, np.generic):
        if value.dtype.kind in "biuf" or value.dtype.name == "bfloat16":
            out: Scalar | None = value.item()
            return out
        return None
    return value if isinstance(value, int | float) else None


def dtype_of_numbers(*values: object) -> AnyDType:
    """The default dtype of the widest kind among some numbers."""
    numbers = [python_number(value) for value in values]
    if all(isinstance(number, bool) for number in numbers):
        return bool_
    return i64 if all(isinstance(number, int) for number in numbers) else f32


def as_scalar(op: str, dtype: AnyDType, value: object, in_range: bool = True) -> Scalar:
    """A number that may stand beside a tensor of this dtype."""
    number = python_number(value)
    if number is None:
        is_tensor = isinstance(value, TensorImpl)
        fix = "" if is_tensor else "; make arrays into tensors with gt.tensor(...)"
        raise KindError(f"{op}: needs a number here, not {describe(value)}{fix}")
    if dtype._is_float:
        try:
            return float(number)
        except OverflowError:
            raise IntRangeError(f"{op}: the int is too large for any Float dtype") from None
    if dtype.kind is Kind.BOOL:
        if not isinstance(number, bool):
            raise KindError(
                f"{op}: a Bool tensor takes True or False, not {describe(number)}; "
                "use ~mask to invert it, or cast_int() for numbers"
            )
        return number
    if isinstance(number, float):
        raise KindError(
            f"{op}: an Int tensor ({dtype}) cannot take {describe(number)}; "
            "use an int, or convert the tensor with cast_float()"
        )
    if in_range and int(number) not in dtype._int_range:
        raise out_of_range(op, number, dtype)
    return int(number)


def out_of_range(op: str, number: object, dtype: AnyDType) -> IntRangeError:
    limits = dtype._int_range
    return IntRangeError(
        f"{op}: {number} does not fit {dtype}, which holds {limits[0]} to {limits[-1]}; "
        "cast to a wider dtype first"
    )


def as_operand(op: str, x: TensorImpl, other: Any) -> Any:
    """A tensor of x's dtype, or a number that suits it."""
    if isinstance(other, TensorImpl):
        if other._dtype is not x._dtype:
            check_same_dtype(op, x, other)
        return other
    return as_scalar(op, x._dtype, other)


def dtype_of_kind(op: str, dtype: object, kind: Kind) -> AnyDType:
    chosen = as_dtype(dtype)
    if chosen.kind is not kind:
        raise KindError(f"{op}: needs a dtype of kind {kind_name(kind)}, not {chosen}")
    return chosen


def result_of(
    op: str, shape: layout.Shape, dtype: AnyDType, first: TensorImpl, *others: TensorImpl
) -> Any:
    """An unwritten result on its inputs' one device. It is meta if any of them is."""
    return result_in(op, layout.spec_of(shape, dtype), (first, *others))


def result_in(op: str, form: layout.TensorSpec, inputs: Sequence[TensorImpl]) -> Any:
    """`result_of` for an op that has worked out its result's form before."""
    device, meta = inputs[0]._storage.device, False
    for tensor in inputs:
        storage = tensor._storage
        if storage.device is not device:
            check_same_device(op, inputs[0], tensor)
        if storage._array is None:
            meta = True
    storage = Storage(device, form.nbytes, meta, layout.spec_of(form.shape, form.dtype))
    return new_tensor(storage, form.layout, form.dtype)
