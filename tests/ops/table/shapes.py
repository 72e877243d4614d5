"""Views, copies in another shape, and selection by index."""

import copy
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

import gputensor as gt
from tests.ops.table.op import (
    NUMBER,
    NUMBERS,
    Given,
    Indices,
    Values,
    X,
    op,
    op_with,
    same,
)


def from_shape(function):
    return Given(lambda shape, _: function(shape))


def spread(name):
    """Calls a method with its last operand's items as separate arguments."""
    return lambda x, items: getattr(x, name)(*items)


def along(x, dim, key):
    return x[(*[slice(None)] * (dim % x.ndim), key, ...)]


def merged(x, first, last):
    shape = x.shape or (1,)
    first, end = first % len(shape), last % len(shape) + 1
    return x.reshape(*shape[:first], prod(shape[first:end]), *shape[end:])


def pieces(x, size, dim):
    return tuple(along(x, dim, slice(i, i + size)) for i in range(0, x.shape[dim] or 1, size))


def each(x, dim, keep=False):
    return tuple(along(x, dim, slice(i, i + 1) if keep else i) for i in range(x.shape[dim]))


def views():
    backwards = from_shape(lambda shape: shape[::-1])
    reshape = op("reshape", np.reshape, (X, backwards))
    yield reshape
    yield reshape.form("reshape", spread("reshape"), note="sizes", min_rank=1)
    yield op_with("reshape", (1, -1), lambda x: x.reshape(1, x.size))
    view = op("view", lambda x, shape: x.reshape(shape, copy=False), (X, backwards))
    yield replace(view, may_refuse=True, note="shape")
    yield op("view", same)
    yield op("__copy__", same, call=copy.copy)
    yield op("detach", same, differentiable=False)
    yield op("contiguous", lambda x: x if x.flags.c_contiguous else x.copy())

    yield op("T", np.transpose, call=lambda x: x.T)
    yield op("mT", np.matrix_transpose, call=lambda x: x.mT, min_rank=2)
    yield op("transpose_last", np.matrix_transpose, min_rank=2)
    yield op_with("transpose", (-1, 0), lambda x: x.swapaxes(-1, 0), min_rank=1)
    rotated = from_shape(lambda shape: tuple(range(-1, len(shape) - 1)))
    permute = op("permute", np.transpose, (X, rotated))
    yield from (permute, permute.form("transpose_view"))
    yield permute.form("permute", spread("permute"), note="dims", min_rank=1)

    width = from_shape(lambda shape: shape[-1])
    yield op(
        "narrow",
        lambda x, n: x[..., n // 3 : n // 3 + n // 2],
        (X, width),
        call=lambda x, n: x.narrow(-1, n // 3, n // 2),
        min_rank=1,
    )
    yield op(
        "slice",
        lambda x, n: x[..., n // 4 : n : 2],
        (X, width),
        call=lambda x, n: x.slice(-1, n // 4, n, 2),
        min_rank=1,
    )
    yield op_with("slice_view", (0, 0, -1), lambda x: x[:-1], min_rank=1)
    yield op_with("get", (-1,), lambda x: x[-1, ...], min_rank=1)
    every_other = slice(None, None, 2)
    yield op_with(
        "__getitem__", ((None, ..., every_other),), lambda x: x[None, ..., ::2], min_rank=1
    )
    yield op_with("i", (0, every_other), lambda x: x[0, ::2], min_rank=2)
    yield op_with("indexes", ([0, every_other],), lambda x: x[0, ::2], min_rank=2)

    with_one = Values(lambda shape: (*shape[:1], 1, *shape[1:]))
    wider = from_shape(lambda shape: (2, *shape[:1], 3, *shape[1:]))
    yield op("broadcast_as", np.broadcast_to, (with_one, wider))
    yield op("expand", np.broadcast_to, (with_one, wider), call=spread("expand"))
    kept = op_with("expand", (2, -1), lambda x: np.broadcast_to(x, (2, x.size)))
    yield replace(kept, operands=(Values(lambda shape: (prod(shape),)),))
    yield op("squeeze", np.squeeze, (with_one,))
    yield op_with("squeeze", (1,), lambda x: x.squeeze(1), (with_one,), min_rank=1)
    for dim in (0, -1):
        yield op_with("unsqueeze", (dim,), lambda x, dim=dim: np.expand_dims(x, dim))

    yield op("flatten", lambda x: merged(x, 0, -1))
    yield op("flatten_all", lambda x: merged(x, 0, -1))
    yield op_with("flatten", (0, 1), lambda x: merged(x, 0, 1), min_rank=2)
    yield op_with("flatten_from", (-2,), lambda x: merged(x, -2, -1), min_rank=2)
    yield op_with("flatten_to", (-2,), lambda x: merged(x, 0, -2), min_rank=2)

    yield op_with("split", (0,), lambda x: each(x, 0, keep=True), min_rank=1)
    yield op_with("split", (2, 0), lambda x: pieces(x, 2, 0), min_rank=1)
    uneven = from_shape(lambda shape: [shape[-1] // 3, 0, shape[-1] - shape[-1] // 3])
    yield op_with(
        "split",
        (-1,),
        lambda x, sizes: tuple(np.split(x, np.cumsum(sizes[:-1]), -1)),
        (X, uneven),
        min_rank=1,
    )
    yield op_with(
        "chunk",
        (3, -1),
        lambda x: pieces(x, -(-x.shape[-1] // 3), -1) if x.shape[-1] else (x, x, x),
        min_rank=1,
    )
    yield op("unbind", lambda x: each(x, 0), min_rank=1)
    yield op("__iter__", lambda x: each(x, 0), call=tuple, min_rank=1)


def joining(name, dim):
    return lambda *tensors: getattr(gt, name)(tensors, dim)


def copies():
    plain = op("copy", same)
    yield from (plain, plain.form("clone"))
    yield plain.form("__deepcopy__", copy.deepcopy, differentiable=False)
    yield op_with("repeat_dim", (0, 3), lambda x: np.concatenate([x] * 3), min_rank=1)
    yield op_with("repeat_interleave", (2, -1), lambda x: x.repeat(2, -1), min_rank=1)
    yield op_with("flip", (-1,), lambda x: x[..., ::-1], min_rank=1)
    yield op_with("flip", ((0, 1),), lambda x: x[::-1, ::-1], min_rank=2, is_form=True)

    def padded(x, widths, value):
        return np.pad(x, widths, constant_values=value) if x.ndim else x

    widths = from_shape(lambda shape: [(dim, 2 - dim) for dim in range(len(shape))])
    yield op("pad", padded, (X, widths, NUMBER))
    yield op_with("pad", (1,), lambda x: padded(x, 1, 0), is_form=True)
    for name in ("tril", "triu"):
        yield op(name, getattr(np, name), min_rank=2)
        for k in (-1, 2):
            yield op_with(name, (k,), partial(getattr(np, name), k=k), min_rank=2, is_form=True)

    longer = Values(lambda shape: (*shape[:-1], 2))
    for dim, operands in ((0, (X, X)), (-1, (X, longer, X))):
        details = {"note": str(dim), "is_form": dim != 0}
        yield op(
            "gt.cat",
            lambda *arrays, dim=dim: np.concatenate(arrays, dim),
            operands,
            call=joining("cat", dim),
            min_rank=1,
            **details,
        )
        yield op(
            "gt.stack",
            lambda *arrays, dim=dim: np.stack(arrays, dim),
            (X, X),
            call=joining("stack", dim),
            **details,
        )


def resized(dim, shrink_others=False):
    """The shape with five entries along a dim, unless that is empty and so has no index."""

    def shape_of(shape):
        sizes = [(size + 1) // 2 if shrink_others else size for size in shape]
        sizes[dim] = 5 if shape[dim] else 0
        return tuple(sizes)

    return shape_of


def coordinates(indices, dim):
    grid = list(np.indices(indices.shape))
    grid[dim] = indices.astype(np.int64)
    return tuple(grid)


def added_at(x, key, source):
    total = x.copy()
    np.add.at(total, key, source)
    return total


def by_index(dim):
    def selecting(indices):
        return (indices.astype(np.int64),) if dim == 0 else (..., indices.astype(np.int64))

    details = {"min_rank": 1, "is_form": dim != 0}
    sums = {"ulps": 4, "floor": 3, "accumulates": True, "signed_zero": False, **details}
    flat = Indices(lambda shape: (resized(dim)(shape)[dim],), dim)
    yield op_with("index_select", (dim,), lambda x, i: x[selecting(i)], (X, flat), **details)
    yield op_with(
        "index_add",
        (dim,),
        lambda x, i, source: added_at(x, selecting(i), source),
        (X, flat, Values(resized(dim))),
        NUMBERS,
        **sums,
    )
    shape = resized(dim, shrink_others=dim != 0)
    full = Indices(shape, dim)
    yield op_with("gather", (dim,), lambda x, i: x[coordinates(i, dim)], (X, full), **details)
    yield op_with(
        "scatter_add",
        (dim,),
        lambda x, i, source: added_at(x, coordinates(i, dim), source),
        (X, full, Values(shape)),
        NUMBERS,
        **sums,
    )


def subscripts():
    def written(x, rows, source):
        x = x.copy()
        for index, value in zip(rows, source):
            x[index] = value
        return x

    def write(x, rows, source):
        x[rows] = source
        return x

    rows = Indices(lambda shape: (5,), 0)
    yield op("__getitem__", lambda x, i: x[i.astype(np.int64)], (X, rows), note="rows", min_rank=1)
    operands = X, rows, Values(resized(0))
    yield op("__setitem__", written, operands, call=write, in_place=True, min_rank=1)


OPS = [
    *(replace(view, views=True) for view in views()),
    *copies(),
    *by_index(0),
    *by_index(-1),
    *subscripts(),
]
