"""PyTorch's spellings of views, rearranged copies, writes by index, and arithmetic."""

from dataclasses import replace

import numpy as np

import gputensor as gt
from tests.ops.table import elementwise, reductions, shapes
from tests.ops.table.op import (
    BOOLS,
    MASK,
    NUMBER,
    NUMBERS,
    Indices,
    X,
    always,
    calling,
    op,
    op_with,
    same,
)

ROWS = [*elementwise.OPS, *reductions.OPS, *shapes.OPS]


def first(name):
    return next(row for row in ROWS if row.name == name)


def forms():
    yield first("recip").form("reciprocal")
    yield first("flatten_all").form("ravel")
    yield first("broadcast_as").form("broadcast_to")
    yield first("detach").form("data", lambda x: x.data)
    yield first("__floordiv__").form("floor_divide")
    yield op("bool", same, dtypes=BOOLS, views=True, note="own dtype")
    yield op("sum", np.count_nonzero, dtypes=BOOLS, gives=always(gt.i64), note="of a mask")
    yield op("square", lambda x: x * x, dtypes=NUMBERS, ulps=1)
    for name in ("clip", "clip_"):
        row = first(name.replace("clip", "clamp"))
        yield row.form(name)
    for name, reference in (("clamp_min", np.maximum), ("clamp_max", np.minimum)):
        row = op(name, reference, (X, NUMBER), NUMBERS, signed_zero=False)
        yield from (row, row.form_in_place())


def views():
    swap = op_with("swapaxes", (-1, 0), lambda x: x.swapaxes(-1, 0), min_rank=1)
    yield from (swap, swap.form("swapdims", calling("swapdims", -1, 0)))
    move = op_with("movedim", (0, -1), lambda x: np.moveaxis(x, 0, -1), min_rank=1)
    yield from (move, move.form("moveaxis", calling("moveaxis", 0, -1)))
    yield op_with("unflatten", (0, (1, -1)), lambda x: x[None], min_rank=1)
    yield op_with("select", (0, -1), lambda x: x[-1, ...], min_rank=1)
    yield op_with("diagonal", (1, -1, 0), lambda x: x.diagonal(1, -1, 0), min_rank=2)
    yield op_with("tensor_split", (3,), lambda x: tuple(np.array_split(x, 3)), min_rank=1)


def copies():
    yield op_with("tile", (2,), lambda x: np.tile(x, 2))
    tiled = lambda x: np.tile(x, (2, *[1] * x.ndim))  # noqa: E731
    yield op("repeat", tiled, call=lambda x: x.repeat(2, *[1] * x.ndim))
    yield op_with("roll", (2, -1), lambda x: np.roll(x, 2, -1), min_rank=1)
    yield op("rot90", lambda x: np.rot90(x).copy(), min_rank=2)


def written(x, index, source):
    out = x.copy()
    for place in np.ndindex(index.shape):
        out[(*place[:-1], int(index[place]))] = source[place]
    return out


def with_rows(x, index, source):
    out = x.copy()
    for row, values in zip(index, source):
        out[int(row)] = values
    return out


def filled_in_order(x, mask, source):
    out, mask = x.copy(), np.asarray(mask, bool)
    out[mask] = source.reshape(-1)[: mask.sum()]
    return out


def writes():
    rows = [
        op("scatter", written, (X, Indices(same, -1), X), min_rank=1),
        op(
            "index_copy",
            with_rows,
            (X, Indices(lambda shape: shape[:1], 0), X),
            min_rank=1,
        ),
    ]
    for row, dim in zip(rows, (-1, 0)):
        for name in (row.name, f"{row.name}_"):
            call = lambda x, *more, name=name, dim=dim: getattr(x, name)(dim, *more)  # noqa: E731
            yield replace(row, name=name, call=call, in_place=name != row.name)
    masked = op("masked_scatter", filled_in_order, (X, MASK, X))
    yield from (masked, masked.form_in_place())
    yield first("masked_fill").form_in_place()


OPS = [*forms(), *(replace(row, views=True) for row in views()), *copies(), *writes()]
