"""Selecting elements by index or by mask. `x[key]` and `x[key] = value` follow NumPy's rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, Generic, NamedTuple, Self

import numpy as np

from gputensor.core import layout as layouts
from gputensor.core.device import Device
from gputensor.core.dtypes import Kind, Scalar, i64, u8
from gputensor.core.errors import (
    ArgumentError,
    IndexRangeError,
    IntRangeError,
    KindError,
    ShapeError,
    bad_index,
)
from gputensor.core.layout import MAX_RANK, Layout, Shape, check_limits, row_major
from gputensor.core.tensor import AnyKind, TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, flip, put, put_in_place, row_numbers, take
from gputensor.ops.indexing.writes import Update, assign, check_writable, write_is_recorded
from gputensor.ops.pointwise import arithmetic
from gputensor.ops.pointwise.elementwise import cast, detach, filled
from gputensor.ops.pointwise.expression import Expr, eq, pick
from gputensor.ops.precision import fitted
from gputensor.ops.reductions import true_positions
from gputensor.tensors.host_data import from_data
from gputensor.tensors.reading import Reading


class Stepping(NamedTuple):
    """A dim of the view: `size` entries of the tensor's `dim`, or of none, `step` apart."""

    dim: int | None
    size: int
    step: int = 1


class Pick(NamedTuple):
    """An Int tensor that indexes `dims` of the view, taken as one dim of this `size`."""

    indices: TensorImpl
    dims: range
    size: int


@dataclass
class Key:
    """A view, then tensors that pick from it, then a reversal of some of its dims."""

    starts: dict[int, int] = field(default_factory=dict)
    steppings: list[Stepping] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    reversed_dims: list[int] = field(default_factory=list)
    picked_dim: int = 0  # where the picks' dims go in the result
    unique: bool = True

    def view_of(self, layout: Layout) -> Layout:
        shape = tuple([stepping.size for stepping in self.steppings])
        strides = [0 if d is None else layout.strides[d] * step for d, _, step in self.steppings]
        skipped = sum([layout.strides[dim] * start for dim, start in self.starts.items()])
        return Layout(shape, tuple(strides), layout.offset + (0 if 0 in shape else skipped))


def as_indexer(op: str, x: TensorImpl, item: Any) -> Any:
    """None, ..., a slice, an int, or an Int or Bool tensor on x's device."""
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        try:
            unsigned = isinstance(item, np.ndarray) and item.dtype == np.uint64
            tensor = from_data(op, item, i64 if unsigned else None, x.device)
        except IntRangeError:
            raise IndexRangeError(f"{op}: an index is too large for any tensor") from None
        item = cast(tensor, i64) if 0 in tensor.shape and isinstance(item, Sequence) else tensor
    if not isinstance(item, TensorImpl) or item.dtype.kind is Kind.FLOAT:
        raise KindError(
            f"{op}: cannot index with {checks.describe(item)}; use ints, slices, None, ..., lists, "
            "Int tensors (cast_int() makes one) or masks"
        )
    if item.dtype is u8:
        raise KindError(
            f"{op}: PyTorch takes u8 values as a mask, and NumPy as indices; use cast_bool() for "
            "a mask or cast_int() for indices, or astype() on an array"
        )
    checks.check_same_device(op, x, item)
    return item


def is_mask(item: Any) -> bool:
    return isinstance(item, TensorImpl) and item.dtype.kind is Kind.BOOL


def _dims_used(item: Any) -> int:
    return 0 if item is None or item is ... else len(item.shape) if is_mask(item) else 1


def plain_view(layout: Layout, expression: Any) -> tuple[Layout, Layout] | None:
    """The view, and its region in the row-major whole, if only ints, slices, None and ... make it.

    Only Python's own ints pass, so the cache cannot take True or 1.0 for 1.
    """
    items = []
    for item in expression if type(expression) is tuple else (expression,):
        if type(item) is slice:
            item = item.start, item.stop, item.step  # a slice is not hashable before Python 3.12
            for bound in item:
                if bound is not None and type(bound) is not int:
                    return None
        elif not (type(item) is int or item is None or item is ...):
            return None
        items.append(item)
    return _plain_view(layout, *items)


@lru_cache(maxsize=4096)
def _plain_view(layout: Layout, *items: Any) -> tuple[Layout, Layout] | None:
    key = parse("index", layout.shape, [slice(*i) if type(i) is tuple else i for i in items])
    if key.reversed_dims:  # which takes a copy
        return None
    view, whole = key.view_of(layout), row_major(layout.shape)
    return view, view if layout == whole else key.view_of(whole)


def parse(op: str, shape: Shape, items: Sequence[Any]) -> Key:
    unnamed = len(shape) - sum([_dims_used(item) for item in items])
    ellipses = sum([item is ... for item in items])
    if unnamed < 0:
        raise IndexRangeError(
            f"{op}: {len(shape) - unnamed} indices are too many for shape {shape}"
        )
    if ellipses > 1:
        raise IndexRangeError(f"{op}: an index can hold only one `...`")
    key, dim = Key(), 0
    # Beside a tensor an int picks too, as far as the place of the picked dims goes.
    picking: dict[int, int] = {}
    for place, item in enumerate(items if ellipses else (*items, ...)):
        if item is None:
            key.steppings.append(Stepping(None, 1))
        elif item is ...:
            key.steppings += [Stepping(d, shape[d]) for d in range(dim, dim + unnamed)]
            dim += unnamed
        elif isinstance(item, slice):
            _add_slice(op, key, item, dim, shape[dim])
        else:
            picking[place] = len(key.steppings)
            if isinstance(item, TensorImpl):
                _add_pick(op, key, item, dim, shape)
            elif -shape[dim] <= item < shape[dim]:
                key.starts[dim] = item % shape[dim]
            else:
                raise bad_index(op, item, shape[dim])
        dim += _dims_used(item)
    if len(key.steppings) > MAX_RANK:
        check_limits(tuple([stepping.size for stepping in key.steppings]))
    if key.picks and max(picking) - min(picking) + 1 == len(picking):
        key.picked_dim = picking[min(picking)]
    _refuse_if_ambiguous(op, key)
    return key


def _refuse_if_ambiguous(op: str, key: Key) -> None:
    """PyTorch applies ints first, so the picked dims may land elsewhere than in NumPy."""
    lists = [pick for pick in key.picks if pick.indices.shape]
    if not lists:
        return
    picked = {dim for pick in key.picks for dim in pick.dims}
    first, last = (
        len([dim for dim in range(pick.dims.start) if dim not in picked])
        for pick in (lists[0], lists[-1])
    )
    if key.picked_dim != (first if first == last else 0):
        raise IndexRangeError(
            f"{op}: with an int and a list apart, as in x[0, :, [1, 2]], NumPy puts the picked dim "
            "first and PyTorch leaves it in place; write x[0][:, [1, 2]] for PyTorch's result, or "
            "x[[0], :, [1, 2]] for NumPy's"
        )


def _add_slice(op: str, key: Key, item: slice, dim: int, size: int) -> None:
    parts = (item.start, item.stop, item.step)
    start, stop, step = (
        None if p is None else checks.as_int(op, "a slice's bound", p) for p in parts
    )
    if step == 0:
        raise ArgumentError(f"{op}: a slice's step cannot be 0")
    chosen = range(size)[start:stop:step]
    if chosen.step < 0:
        key.reversed_dims.append(len(key.steppings))
        chosen = chosen[::-1]
    key.starts[dim] = chosen.start
    key.steppings.append(Stepping(dim, len(chosen), chosen.step if len(chosen) > 1 else 1))


def _add_pick(op: str, key: Key, item: TensorImpl, dim: int, shape: Shape) -> None:
    covered = shape[dim : dim + _dims_used(item)]
    if is_mask(item):
        if item.shape != covered:
            raise MaskShapeError(
                f"{op}: a mask of shape {item.shape} does not match shape {shape} from dim {dim} on"
            )
        item = true_positions(op, item)
    else:
        key.unique = False
    first = len(key.steppings)
    key.steppings += [Stepping(d, size) for d, size in enumerate(covered, dim)] or [
        Stepping(None, 1)
    ]
    key.picks.append(Pick(item, range(first, len(key.steppings)), prod(covered)))


class MaskShapeError(ShapeError, IndexRangeError):
    """NumPy and PyTorch raise IndexError for this."""


class _Picking(NamedTuple):
    """A key's picks as one list of rows, in a view whose picked dims are moved together."""

    order: list[int]
    axis: Axis
    rows: TensorImpl
    shape: Shape  # of the result
    reversed_dims: list[int]  # of the result


def _picking(op: str, key: Key) -> _Picking:
    indices, sizes = [p.indices for p in key.picks], [p.size for p in key.picks]
    rows = indices[0] if len(indices) == 1 else row_numbers(op, indices, sizes)
    if 0 in rows.shape:  # a single index must be in range, as an int must, even if none is taken
        for index, size in zip(indices, sizes):
            if not index.shape:
                row_numbers(op, [index], [size])
    picked = [dim for p in key.picks for dim in p.dims]
    others = [dim for dim in range(len(key.steppings)) if dim not in picked]
    at = key.picked_dim
    order = others[:at] + picked + others[at:]
    axis = Axis(op, at, len(picked), key.unique)
    shape = axis.resized(tuple(key.steppings[dim].size for dim in order), *rows.shape)
    places = [others.index(dim) for dim in key.reversed_dims]
    reversed_dims = [place if place < at else place + len(rows.shape) for place in places]
    return _Picking(order, axis, views.flatten(rows), shape, reversed_dims)


def _items(op: str, x: TensorImpl, key: Any) -> list[Any]:
    return [as_indexer(op, x, item) for item in (key if isinstance(key, tuple) else (key,))]


def getitem(x: R, expression: Any) -> R:
    if plain := plain_view(x._layout, expression):
        return bind(views.Slice("index", *plain), x)
    key = parse("index", x.shape, _items("index", x, expression))
    out, reversed_dims = views.select("index", x, key.view_of), key.reversed_dims
    if key.picks:
        order, axis, rows, shape, reversed_dims = _picking("index", key)
        out = views.reshape(take(axis, views.permute(out, order), rows), shape)
    return flip(out, reversed_dims) if reversed_dims else out


def _spans_one_dim(indexer: Any) -> bool:
    if not isinstance(indexer, TensorImpl):
        return indexer is not None and indexer is not ...
    return len(indexer.shape) == 1 or not (indexer.shape or is_mask(indexer))


def get_each(x: R, indexers: Sequence[Any]) -> R:
    if not isinstance(indexers, Sequence):
        raise KindError(f"indexes: needs a list of indexers, not {checks.describe(indexers)}")
    if len(indexers) > len(x.shape):
        raise IndexRangeError(f"indexes: {len(indexers)} indexers are too many for shape {x.shape}")
    items = [as_indexer("indexes", x, item) for item in indexers]
    for item in items:
        if not _spans_one_dim(item):
            raise ShapeError(
                "indexes: each indexer must be an int, a slice, or a 1-D mask or list of indices; "
                "use x[...] for the rest"
            )
    out = getitem(x, tuple(slice(None) if isinstance(item, TensorImpl) else item for item in items))
    kept = [item for item in items if not isinstance(item, int)]
    for dim, item in reversed(list(enumerate(kept))):
        if isinstance(item, TensorImpl):
            out = getitem(out, (slice(None),) * dim + (item,))
    return out


def _masked_write(x: Expr, mask: Expr, value: Expr) -> Expr:
    return pick(mask, value, x)


def setitem(x: TensorImpl, expression: Any, value: Any, accumulate: bool = False) -> None:
    op = "setitem"
    check_writable(op, x)  # even one row of a broadcast view is every other row too
    items, value = _items(op, x, expression), _as_value(op, x, value)
    if accumulate and is_mask(x):
        raise KindError("index_put: Bools do not add; convert them with cast_int()")
    if len(items) == 1 and is_mask(items[0]) and not (accumulate or checks.has_dims(value)):
        mask = items[0]
        if mask.shape == x.shape[: len(mask.shape)]:  # no count is needed, so nothing waits
            mask = views.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))
            bind(Update(op, _masked_write), x, mask, value)
            return
    key = parse(op, x.shape, items)
    region = key.view_of(x._layout)
    if not key.picks:
        assign(op, x, _fitted(op, value, region.shape, key.reversed_dims), region)
        return
    order, axis, rows, shape, reversed_dims = _picking(op, key)
    value = _fitted(op, value, shape, reversed_dims)
    source = views.broadcast_as(
        value if isinstance(value, TensorImpl) else filled(x, value, ()), shape
    )
    region = layouts.permute(region, order)
    source = views.reshape(source, axis.resized(region.shape, *rows.shape))
    recorded = write_is_recorded(op, x, (x, source))
    target = views.permute(views.select(op, x if recorded else detach(x), key.view_of), order)
    if recorded:
        assign(op, x, put(axis, target, rows, source, accumulate), region)
    else:
        put_in_place(axis, target, rows, source, accumulate)


def _as_value(op: str, x: TensorImpl, value: Any) -> Any:
    if isinstance(value, TensorImpl) or checks.python_number(value) is not None:
        return checks.as_operand(op, x, fitted(value, x))
    if hasattr(value, "dtype"):  # an array keeps its dtype, as a tensor does
        return checks.as_operand(op, x, from_data(op, value, None, x.device))
    written = from_data(op, value, None, Device("cpu"))
    if written.dtype.kind is x.dtype.kind or x.dtype.kind is Kind.FLOAT or 0 in written.shape:
        return from_data(op, value, x.dtype, x.device)
    return checks.as_operand(op, x, written)


def _fitted(op: str, value: Any, shape: Shape, reversed_dims: Sequence[int]) -> Any:
    """The value as it is to be written to a place of this shape, which is walked forwards."""
    if not isinstance(value, TensorImpl):
        return value
    extra = len(value.shape) - len(shape)
    if extra > 0 and set(value.shape[:extra]) == {1}:
        value, extra = views.reshape(value, value.shape[extra:]), 0
    checks.check_broadcasts_to(op, value.shape, shape)
    dims = [dim + extra for dim in reversed_dims if dim + extra >= 0]
    return flip(value, dims) if dims else value


class Selecting(Reading[AnyKind], Generic[AnyKind]):
    __slots__ = ()

    __getitem__, __setitem__ = getitem, setitem

    def __iter__(self) -> Iterator[Self]:
        return map(self.get, range(len(self)))

    def __contains__(self, value: Scalar) -> bool:
        out: bool = arithmetic.compare(eq, self, value).any_all()
        return out

    def get(self, index: int) -> Self:
        """`x[index]`."""
        return getitem(self, index)

    def indexes(self, indexers: Sequence[Any]) -> Self:
        """Index each dim on its own, from the first on.

        An int drops the dim and a slice keeps it. A 1-D mask as long as the dim filters it, and a
        1-D Int tensor or list picks from it.
        """
        return get_each(self, indexers)

    def i(self, *indexers: Any) -> Self:
        """`indexes`, with the indexers as separate arguments."""
        return get_each(self, indexers)
