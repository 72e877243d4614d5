"""Looking up rows of a table by id."""

from collections.abc import Sequence

from gputensor.core import layout as layouts
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import IndexRangeError, ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import check_limits
from gputensor.core.record import Record, alias
from gputensor.ops import views
from gputensor.ops.checks import R, as_int, check_same_device, check_tensor
from gputensor.ops.elementwise import apply, filled
from gputensor.ops.expression import Expr, checked, pick
from gputensor.ops.take_put import BAD_ROW, Axis, put, take
from gputensor.ops.writes import assign

_OP = "embedding"
_ROWS = Axis(_OP, 0)


def embedding(ids: Record, weight: R, padding_idx: int | None) -> R:
    check_tensor(_OP, ids, Kind.INT, "the input (the ids, which come before the weight)")
    check_tensor(_OP, weight, Kind.FLOAT, "the weight")
    check_same_device(_OP, weight, ids)
    if len(weight.shape) != 2:
        raise ShapeError(f"{_OP}: the weight must have shape (ids, width), not {weight.shape}")
    count, width = weight.shape
    if padding_idx is not None and not -count <= as_int(_OP, "padding_idx", padding_idx) < count:
        raise IndexRangeError(f"{_OP}: padding_idx {padding_idx} is out of range for {count} rows")
    check_limits(shape := (*ids.shape, width))
    rows = views.flatten(apply(_embedding, ids, count, working=i64))
    if padding_idx is None:
        taken = take(_ROWS, weight, rows)
    else:
        taken = _take_with_padding(weight, rows, int(padding_idx) % count)
    return views.reshape(taken, shape)


def _bad_id(op: str, index: int, count: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: index {index} is out of range for a table of {count} rows; "
        "ids count from 0, and do not wrap"
    )


def _embedding(index: Expr, count: Expr) -> Expr:
    bad = (index < 0) | (index >= count)
    return checked(pick(bad, BAD_ROW, index), bad, _bad_id, index, count)


def _take_with_padding(weight: R, rows: Record, padding_row: int) -> R:
    out: R = take(_ROWS, alias(weight), rows)
    if tracked(weight):
        shape = weight.shape

        def rule(grad: Record, needed: Sequence[bool], rows: Record) -> tuple[Record]:
            zeros = views.broadcast_as(filled(grad, 0, ()), shape)
            table = put(_ROWS, zeros, rows, grad, accumulate=True)
            return (assign(_OP, table, 0, layouts.narrow(table._layout, 0, padding_row, 1)),)

        attach(_OP, out, (weight,), rule, rows)
    return out
