"""Reads an index expression by NumPy's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gputensor.core.dtypes import Kind, i64, u8
from gputensor.core.errors import (
    ArgumentError,
    IndexRangeError,
    IntRangeError,
    KindError,
    ShapeError,
    bad_index,
)
from gputensor.core.layout import MAX_RANK, Layout, Shape, check_limits, row_major
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import as_int, check_same_device, describe
from gputensor.ops.pointwise.elementwise import cast
from gputensor.ops.reductions import true_positions
from gputensor.tensors.host_data import from_data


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
            f"{op}: cannot index with {describe(item)}; use ints, slices, None, ..., lists, "
            "Int tensors (cast_int() makes one) or masks"
        )
    if item.dtype is u8:
        raise KindError(
            f"{op}: PyTorch takes u8 values as a mask, and NumPy as indices; use cast_bool() for "
            "a mask or cast_int() for indices, or astype() on an array"
        )
    check_same_device(op, x, item)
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
    return key


def _add_slice(op: str, key: Key, item: slice, dim: int, size: int) -> None:
    parts = (item.start, item.stop, item.step)
    start, stop, step = (None if p is None else as_int(op, "a slice's bound", p) for p in parts)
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
