"""Comparisons, which give Bool tensors. An int beyond the dtype's range compares exactly."""

from __future__ import annotations

import numbers
from typing import Generic, Self, TypeVar

from gputensor.core.dtypes import Scalar
from gputensor.core.tensor import Bools, TensorImpl
from gputensor.ops.pointwise.arithmetic import compare, number, same_shape
from gputensor.ops.pointwise.expression import eq, ge, gt, le, lt, ne

Number = TypeVar("Number", int, float)

_NUMERIC = (TensorImpl, int, float, list, tuple, range, numbers.Number)


def _is_numeric(value: object) -> bool:
    """`==` with anything else is Python's own False. With a list or an array that would mislead."""
    return isinstance(value, _NUMERIC) or hasattr(value, "__array__")


class Equality(TensorImpl, Generic[Bools]):
    __slots__ = ()

    def eq(self, other: Self) -> Bools:
        """x == other, for equal shapes."""
        out: Bools = compare(eq, self, same_shape(eq, self, other))
        return out

    def eq_scalar(self, value: Scalar) -> Bools:
        """x == a number."""
        out: Bools = compare(eq, self, number(eq, value))
        return out

    def broadcast_eq(self, other: Self) -> Bools:
        """x == other, broadcasting."""
        out: Bools = compare(eq, self, other)
        return out

    def ne(self, other: Self) -> Bools:
        """x != other, for equal shapes."""
        out: Bools = compare(ne, self, same_shape(ne, self, other))
        return out

    def ne_scalar(self, value: Scalar) -> Bools:
        """x != a number."""
        out: Bools = compare(ne, self, number(ne, value))
        return out

    def broadcast_ne(self, other: Self) -> Bools:
        """x != other, broadcasting."""
        out: Bools = compare(ne, self, other)
        return out

    def __eq__(self, other: Self | Scalar) -> Bools:  # type: ignore[override]
        if not _is_numeric(other):
            return NotImplemented
        out: Bools = compare(eq, self, other)
        return out

    def __ne__(self, other: Self | Scalar) -> Bools:  # type: ignore[override]
        if not _is_numeric(other):
            return NotImplemented
        out: Bools = compare(ne, self, other)
        return out

    __hash__ = object.__hash__


class Ordering(TensorImpl, Generic[Number, Bools]):
    __slots__ = ()

    def lt(self, other: Self) -> Bools:
        """x < other, for equal shapes."""
        out: Bools = compare(lt, self, same_shape(lt, self, other))
        return out

    def lt_scalar(self, value: Number) -> Bools:
        """x < a number."""
        out: Bools = compare(lt, self, number(lt, value))
        return out

    def broadcast_lt(self, other: Self) -> Bools:
        """x < other, broadcasting."""
        out: Bools = compare(lt, self, other)
        return out

    def le(self, other: Self) -> Bools:
        """x <= other, for equal shapes."""
        out: Bools = compare(le, self, same_shape(le, self, other))
        return out

    def le_scalar(self, value: Number) -> Bools:
        """x <= a number."""
        out: Bools = compare(le, self, number(le, value))
        return out

    def broadcast_le(self, other: Self) -> Bools:
        """x <= other, broadcasting."""
        out: Bools = compare(le, self, other)
        return out

    def gt(self, other: Self) -> Bools:
        """x > other, for equal shapes."""
        out: Bools = compare(gt, self, same_shape(gt, self, other))
        return out

    def gt_scalar(self, value: Number) -> Bools:
        """x > a number."""
        out: Bools = compare(gt, self, number(gt, value))
        return out

    def broadcast_gt(self, other: Self) -> Bools:
        """x > other, broadcasting."""
        out: Bools = compare(gt, self, other)
        return out

    def ge(self, other: Self) -> Bools:
        """x >= other, for equal shapes."""
        out: Bools = compare(ge, self, same_shape(ge, self, other))
        return out

    def ge_scalar(self, value: Number) -> Bools:
        """x >= a number."""
        out: Bools = compare(ge, self, number(ge, value))
        return out

    def broadcast_ge(self, other: Self) -> Bools:
        """x >= other, broadcasting."""
        out: Bools = compare(ge, self, other)
        return out

    def __lt__(self, other: Self | Number) -> Bools:
        out: Bools = compare(lt, self, other)
        return out

    def __le__(self, other: Self | Number) -> Bools:
        out: Bools = compare(le, self, other)
        return out

    def __gt__(self, other: Self | Number) -> Bools:
        out: Bools = compare(gt, self, other)
        return out

    def __ge__(self, other: Self | Number) -> Bools:
        out: Bools = compare(ge, self, other)
        return out
