"""Class indices as the classification losses take them: checked, counted and picked by."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gputensor.core.dtypes import bool_, i64
from gputensor.core.errors import IndexRangeError
from gputensor.core.record import Record
from gputensor.ops import views
from gputensor.ops.checks import R, as_int, as_scalar, result_of
from gputensor.ops.elementwise import apply
from gputensor.ops.expression import Expr, checked, eq, ne, pick
from gputensor.ops.reductions import reduce
from gputensor.ops.take_put import Axis, take
from gputensor.ops.writes import store


class Labels(NamedTuple):
    """`indices` is i64, and -1 wherever `counted` is false."""

    indices: Record
    counted: Record


def _bad_label(op: str, index: int, classes: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: target index {index} is out of range for {classes} classes; "
        f"use 0 to {classes - 1}, or ignore_index for a place that has no target"
    )


@cache
def _checking(op: str) -> Callable[..., tuple[Expr, Expr]]:
    def formula(target: Expr, classes: Expr, ignore_index: Expr) -> tuple[Expr, Expr]:
        given, inside = ne(target, ignore_index), (target >= 0) & (target < classes)
        index = pick(given & inside, target, -1)
        return checked(index, given & ~inside, _bad_label, target, classes), given & inside

    formula.__name__ = op
    return formula


def labels_of(op: str, target: Record, classes: int, ignore_index: int) -> Labels:
    """Until its error is raised, a target out of range stands as an ignored one."""
    ignore_index = int(as_scalar(op, i64, as_int(op, "ignore_index", ignore_index)))
    labels = Labels(*(result_of(op, target.shape, dtype, target) for dtype in (i64, bool_)))
    store(op, _checking(op), labels, target, classes, ignore_index)
    return labels


def label_weights(op: str, labels: Labels, weight: Record) -> Record:
    """Each label's class weight, and 0 for an ignored one."""
    taken = take(Axis(op, 0), weight, views.flatten(labels.indices))
    taken = views.reshape(taken, labels.indices.shape)
    return apply(pick, labels.counted, taken, 0, dtype=weight.dtype._compute)


def _mean_loss(total: Expr, count: Expr) -> Expr:
    """NaN if nothing counts, but with a gradient of 0."""
    none = eq(count, 0)
    return pick(none, math.nan, total / pick(none, 1, count))


def mean_over(op: str, total: R, labels: Labels, weight: Record | None = None) -> R:
    """The total over the number, or the weight, of the labels that count."""
    count = reduce("sum", labels.counted if weight is None else label_weights(op, labels, weight))
    mean: R = apply(_mean_loss, total, count)  # type: ignore[assignment]
    return mean
