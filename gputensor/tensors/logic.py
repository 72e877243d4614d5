"""Comparisons, and the Bool tensors that they give.

An int beyond the dtype's range compares exactly.
"""

from __future__ import annotations

import numbers
from math import prod
from typing import Any, Generic, Self, TypeVar, overload

from gputensor.core.dtypes import DTypeLike, Kind, Scalar, i64
from gputensor.core.tensor import Bools, Floats, Ints, TensorImpl
from gputensor.ops.checks import Dims, dtype_of_kind
from gputensor.ops.pointwise import expression as ex
from gputensor.ops.pointwise.arithmetic import (
    compare,
    compute,
    compute_in_place,
    number,
    pick,
    same_shape,
)
from gputensor.ops.pointwise.elementwise import cast
from gputensor.ops.reductions import reduce, truth
from gputensor.tensors.reading import only_element
from gputensor.tensors.reducing import some_dims

Number = TypeVar("Number", int, float)

_NUMERIC = (TensorImpl, int, float, list, tuple, range, numbers.Number)


def _is_numeric(value: object) -> bool:
    """`==` with anything else is Python's own False. With a list or an array that would mislead."""
    return isinstance(value, _NUMERIC) or hasattr(value, "__array__")


class Equality(TensorImpl, Generic[Bools]):
    __slots__ = ()

    def _compare(self, test: ex.ScalarOp, other: object) -> Bools:
        out: Bools = compare(test, self, other)
        return out

    def eq(self, other: Self | Scalar) -> Bools:
        """x == other, for equal shapes or a number."""
        return self._compare(ex.eq, same_shape(ex.eq, self, other))

    def eq_scalar(self, value: Scalar) -> Bools:
        """x == a number."""
        return self._compare(ex.eq, number(ex.eq, value))

    def broadcast_eq(self, other: Self) -> Bools:
        """x == other, broadcasting."""
        return self._compare(ex.eq, other)

    def ne(self, other: Self | Scalar) -> Bools:
        """x != other, for equal shapes or a number."""
        return self._compare(ex.ne, same_shape(ex.ne, self, other))

    def ne_scalar(self, value: Scalar) -> Bools:
        """x != a number."""
        return self._compare(ex.ne, number(ex.ne, value))

    def broadcast_ne(self, other: Self) -> Bools:
        """x != other, broadcasting."""
        return self._compare(ex.ne, other)

    def __eq__(self, other: Self | Scalar) -> Bools:  # type: ignore[override]
        return self._compare(ex.eq, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Self | Scalar) -> Bools:  # type: ignore[override]
        return self._compare(ex.ne, other) if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__


class Ordering(Equality[Bools], Generic[Number, Bools]):
    __slots__ = ()

    def lt(self, other: Self | Number) -> Bools:
        """x < other, for equal shapes or a number."""
        return self._compare(ex.lt, same_shape(ex.lt, self, other))

    def lt_scalar(self, value: Number) -> Bools:
        """x < a number."""
        return self._compare(ex.lt, number(ex.lt, value))

    def broadcast_lt(self, other: Self) -> Bools:
        """x < other, broadcasting."""
        return self._compare(ex.lt, other)

    def le(self, other: Self | Number) -> Bools:
        """x <= other, for equal shapes or a number."""
        return self._compare(ex.le, same_shape(ex.le, self, other))

    def le_scalar(self, value: Number) -> Bools:
        """x <= a number."""
        return self._compare(ex.le, number(ex.le, value))

    def broadcast_le(self, other: Self) -> Bools:
        """x <= other, broadcasting."""
        return self._compare(ex.le, other)

    def gt(self, other: Self | Number) -> Bools:
        """x > other, for equal shapes or a number."""
        return self._compare(ex.gt, same_shape(ex.gt, self, other))

    def gt_scalar(self, value: Number) -> Bools:
        """x > a number."""
        return self._compare(ex.gt, number(ex.gt, value))

    def broadcast_gt(self, other: Self) -> Bools:
        """x > other, broadcasting."""
        return self._compare(ex.gt, other)

    def ge(self, other: Self | Number) -> Bools:
        """x >= other, for equal shapes or a number."""
        return self._compare(ex.ge, same_shape(ex.ge, self, other))

    def ge_scalar(self, value: Number) -> Bools:
        """x >= a number."""
        return self._compare(ex.ge, number(ex.ge, value))

    def broadcast_ge(self, other: Self) -> Bools:
        """x >= other, broadcasting."""
        return self._compare(ex.ge, other)

    def __lt__(self, other: Self | Number) -> Bools:
        return self._compare(ex.lt, other)

    def __le__(self, other: Self | Number) -> Bools:
        return self._compare(ex.le, other)

    def __gt__(self, other: Self | Number) -> Bools:
        return self._compare(ex.gt, other)

    def __ge__(self, other: Self | Number) -> Bools:
        return self._compare(ex.ge, other)


T = TypeVar("T", bound=TensorImpl)


class Logic(TensorImpl, Generic[Floats, Ints, Bools]):
    __slots__ = ()

    def and_(self, other: Self) -> Self:
        """x & other, for equal shapes. Not in place: the underscore avoids a keyword."""
        return compute(ex.and_, self, same_shape(ex.and_, self, other))

    def or_(self, other: Self) -> Self:
        """x | other, for equal shapes. Not in place: the underscore avoids a keyword."""
        return compute(ex.or_, self, same_shape(ex.or_, self, other))

    def xor(self, other: Self) -> Self:
        """x ^ other, for equal shapes."""
        return compute(ex.xor, self, same_shape(ex.xor, self, other))

    def not_(self) -> Self:
        """~x. Not in place: the underscore avoids a keyword."""
        return compute(ex.not_, self)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether every element over `dim` is true."""
        return truth("all", self, dim, keepdim)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether some element over `dim` is true."""
        return truth("any", self, dim, keepdim)

    def all_all(self) -> bool:
        """Whether every element is true, as a Python bool."""
        return bool(only_element("all_all", self.all()))

    def any_all(self) -> bool:
        """Whether some element is true, as a Python bool."""
        return bool(only_element("any_all", self.any()))

    def true_count(self) -> int:
        """The number of true elements."""
        return int(only_element("true_count", reduce("sum", self)))

    def false_count(self) -> int:
        """The number of false elements."""
        return prod(self.shape) - self.true_count()

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = i64) -> Ints:
        """The number of true elements over `dim`, in an Int dtype."""
        counts: Any = reduce("sum", self, some_dims("sum", self, dim), keepdim)
        out: Ints = cast(counts, dtype_of_kind("sum", dtype, Kind.INT))
        return out

    @overload
    def pick(self, on_true: T, on_false: T | Scalar) -> T: ...
    @overload
    def pick(self, on_true: Scalar, on_false: T) -> T: ...
    @overload
    def pick(self, on_true: bool, on_false: bool) -> Bools: ...
    @overload
    def pick(self, on_true: int, on_false: int) -> Ints: ...
    @overload
    def pick(self, on_true: float, on_false: float) -> Floats: ...
    def pick(self, on_true: Any, on_false: Any) -> Any:
        """`on_true` where this mask is true, else `on_false`. All three broadcast.

        Either may be a number. Only the chosen element gets a gradient.
        """
        return pick("pick", self, on_true, on_false)

    def pick_true(self, value: Scalar, on_false: T) -> T:
        """`pick`, with a number where the mask is true."""
        return self.pick(value, on_false)

    def pick_false(self, on_true: T, value: Scalar) -> T:
        """`pick`, with a number where the mask is false."""
        return self.pick(on_true, value)

    def __and__(self, other: Self | bool) -> Self:
        return compute(ex.and_, self, other)

    def __or__(self, other: Self | bool) -> Self:
        return compute(ex.or_, self, other)

    def __xor__(self, other: Self | bool) -> Self:
        return compute(ex.xor, self, other)

    __invert__ = not_
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __iand__(self, other: Self | bool) -> Self:
        return compute_in_place(ex.and_, self, other)

    def __ior__(self, other: Self | bool) -> Self:
        return compute_in_place(ex.or_, self, other)

    def __ixor__(self, other: Self | bool) -> Self:
        return compute_in_place(ex.xor, self, other)
