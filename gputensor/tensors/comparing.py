"""Comparisons, which give Bool tensors. An int beyond the dtype's range compares exactly."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from gputensor.core.dtypes import Scalar
from gputensor.core.record import Record
from gputensor.ops.arithmetic import compare, number, same_shape
from gputensor.ops.expression import eq, ge, gt, le, lt, ne

if TYPE_CHECKING:
    from gputensor.tensors import BoolTensor

Number = TypeVar("Number", int, float)

_NUMERIC = (Record, int, float, list, tuple, range, numbers.Number)


def _is_numeric(value: object) -> bool:
    """`==` with anything else is Python's own False. With a list or an array that would mislead."""
    return isinstance(value, _NUMERIC) or hasattr(value, "__array__")


class Equality(Record):
    __slots__ = ()

    def eq(self, other: Self) -> BoolTensor:
        """x == other, for equal shapes."""
        return compare(eq, self, same_shape(eq, self, other))

    def eq_scalar(self, value: Scalar) -> BoolTensor:
        """x == a number."""
        return compare(eq, self, number(eq, value))

    def broadcast_eq(self, other: Self) -> BoolTensor:
        """x == other, broadcasting."""
        return compare(eq, self, other)

    def ne(self, other: Self) -> BoolTensor:
        """x != other, for equal shapes."""
        return compare(ne, self, same_shape(ne, self, other))

    def ne_scalar(self, value: Scalar) -> BoolTensor:
        """x != a number."""
        return compare(ne, self, number(ne, value))

    def broadcast_ne(self, other: Self) -> BoolTensor:
        """x != other, broadcasting."""
        return compare(ne, self, other)

    def __eq__(self, other: Self | Scalar) -> BoolTensor:  # type: ignore[override]
        if not _is_numeric(other):
            return NotImplemented
        return compare(eq, self, other)

    def __ne__(self, other: Self | Scalar) -> BoolTensor:  # type: ignore[override]
        if not _is_numeric(other):
            return NotImplemented
        return compare(ne, self, other)

    __hash__ = object.__hash__


class Ordering(Record, Generic[Number]):
    __slots__ = ()

    def lt(self, other: Self) -> BoolTensor:
        """x < other, for equal shapes."""
        return compare(lt, self, same_shape(lt, self, other))

    def lt_scalar(self, value: Number) -> BoolTensor:
        """x < a number."""
        return compare(lt, self, number(lt, value))

    def broadcast_lt(self, other: Self) -> BoolTensor:
        """x < other, broadcasting."""
        return compare(lt, self, other)

    def le(self, other: Self) -> BoolTensor:
        """x <= other, for equal shapes."""
        return compare(le, self, same_shape(le, self, other))

    def le_scalar(self, value: Number) -> BoolTensor:
        """x <= a number."""
        return compare(le, self, number(le, value))

    def broadcast_le(self, other: Self) -> BoolTensor:
        """x <= other, broadcasting."""
        return compare(le, self, other)

    def gt(self, other: Self) -> BoolTensor:
        """x > other, for equal shapes."""
        return compare(gt, self, same_shape(gt, self, other))

    def gt_scalar(self, value: Number) -> BoolTensor:
        """x > a number."""
        return compare(gt, self, number(gt, value))

    def broadcast_gt(self, other: Self) -> BoolTensor:
        """x > other, broadcasting."""
        return compare(gt, self, other)

    def ge(self, other: Self) -> BoolTensor:
        """x >= other, for equal shapes."""
        return compare(ge, self, same_shape(ge, self, other))

    def ge_scalar(self, value: Number) -> BoolTensor:
        """x >= a number."""
        return compare(ge, self, number(ge, value))

    def broadcast_ge(self, other: Self) -> BoolTensor:
        """x >= other, broadcasting."""
        return compare(ge, self, other)

    def __lt__(self, other: Self | Number) -> BoolTensor:
        return compare(lt, self, other)

    def __le__(self, other: Self | Number) -> BoolTensor:
        return compare(le, self, other)

    def __gt__(self, other: Self | Number) -> BoolTensor:
        return compare(gt, self, other)

    def __ge__(self, other: Self | Number) -> BoolTensor:
        return compare(ge, self, other)
