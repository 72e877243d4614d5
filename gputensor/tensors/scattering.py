"""Reading and writing by tensors of indices, and by masks. A name that ends in `_` writes in place.

Where an index repeats the last write wins, on every device. Methods with `indices` take the dim
last, or first as in PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Literal, Self, overload

from gputensor.core import dtypes
from gputensor.core.dtypes import Kind, Scalar
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.layout import common_shape
from gputensor.core.tensor import Bools, Ints, TensorImpl
from gputensor.ops import checks
from gputensor.ops.checks import R
from gputensor.ops.indexing import gathering, views
from gputensor.ops.indexing.scattering import masked_scatter, scatter, scatter_reduce, write_slices
from gputensor.ops.indexing.writes import assign
from gputensor.ops.pointwise import arithmetic, expression
from gputensor.ops.pointwise.elementwise import cast, copy_for
from gputensor.ops.precision import fitted, in_widest
from gputensor.ops.reductions import nonzero
from gputensor.tensors.indexing import getitem, setitem
from gputensor.tensors.spelling import dim_first_too


def _scaled(src: R, alpha: Any) -> R:
    checks.check_tensor("index_add", src, what="src")
    return src if alpha == 1 else arithmetic.compute(expression.mul, src, alpha)


def _scatter(
    op: str, x: R, dim: int, index: TensorImpl, src: Any, value: Any, reduce: str | None
) -> R:
    if (src is None) == (value is None):
        raise KindError(f"{op}: needs either a tensor, src, or a number, value")
    source, in_place = value if src is None else src, op.endswith("_")
    if reduce is not None:
        checks.check_choice(op, "reduce", reduce, ("add", "multiply"))
    if reduce == "multiply":
        return scatter_reduce(op, x, index, source, dim, "prod", True, in_place)
    return scatter(op, x, index, source, dim, reduce == "add", in_place)


def _masked_fill(op: str, x: R, mask: TensorImpl, value: Any) -> R:
    checks.check_tensor(op, mask, what="the mask")
    checks.check_broadcasts_to(op, mask.shape, x.shape)
    if x.dtype.kind is Kind.BOOL and type(value) is int and value in (0, 1):
        value = bool(value)
    out: R = arithmetic.pick(op, mask, fitted(value, x), x)
    return out


def _copy_with(x: R, key: tuple[Any, ...], values: Any, accumulate: bool = False) -> R:
    out = copy_for(x, *[item for item in (*key, values) if isinstance(item, TensorImpl)])
    setitem(out, key, values, accumulate)
    return out


class Scattering(TensorImpl, Generic[Ints, Bools]):
    __slots__ = ()

    @overload
    def index_select(self, indices: Ints, dim: int) -> Self: ...
    @overload
    def index_select(self, dim: int, index: Ints) -> Self: ...
    @dim_first_too
    def index_select(self, indices: Ints, dim: int) -> Self:
        """The entries along a dim that 1-D indices name."""
        return gathering.index_select(self, indices, dim)

    @overload
    def gather(self, indices: Ints, dim: int) -> Self: ...
    @overload
    def gather(self, dim: int, index: Ints) -> Self: ...
    @dim_first_too
    def gather(self, indices: Ints, dim: int) -> Self:
        """Elements by indices of the same rank: for dim 1, `out[i, j] = x[i, indices[i, j]]`."""
        return gathering.gather(self, indices, dim)

    def take(self, index: Ints) -> Self:
        """Elements by their row-major numbers, in the shape of `index`."""
        checks.check_tensor("take", index, Kind.INT, "index")
        taken = gathering.take(gathering.Axis("take", 0), views.flatten(self), views.flatten(index))
        return views.reshape(taken, index.shape)

    def take_along_dim(self, indices: Ints, dim: int | None = None) -> Self:
        """`gather`, broadcasting the other dims. With no dim, both tensors are flattened."""
        op = "take_along_dim"
        checks.check_tensor(op, indices, Kind.INT, "indices")
        if dim is None:
            return self.take(views.flatten(indices))
        axis = gathering.Axis(op, gathering.checked_dim(op, self, indices, dim, len(self.shape)))
        rest = common_shape(axis.resized(self.shape, 1), axis.resized(indices.shape, 1))
        if rest is None:
            raise ShapeError(
                f"{op}: shapes {self.shape} and {indices.shape} must broadcast, but for dim {dim}"
            )
        x = views.broadcast_as(self, axis.resized(rest, self.shape[dim]))
        wide = views.broadcast_as(indices, axis.resized(rest, indices.shape[dim]))
        return gathering.gather(x, wide, dim)

    @overload
    def index_add(self, indices: Ints, src: Self, dim: int, *, alpha: float = 1) -> Self: ...
    @overload
    def index_add(self, dim: int, index: Ints, source: Self, *, alpha: float = 1) -> Self: ...
    @dim_first_too
    def index_add(self, indices: Ints, src: Self, dim: int, *, alpha: float = 1) -> Self:
        """A copy with alpha · src added where `index_select` would read. Repeats add up."""
        return write_slices("index_add", self, indices, _scaled(src, alpha), dim, True)

    def index_add_(self, dim: int, index: Ints, source: Self, *, alpha: float = 1) -> Self:
        """`index_add` in place."""
        return write_slices("index_add_", self, index, _scaled(source, alpha), dim, True, True)

    def index_copy(self, dim: int, index: Ints, source: Self) -> Self:
        """A copy with `source` written where `index_select` would read."""
        return write_slices("index_copy", self, index, source, dim, False)

    def index_copy_(self, dim: int, index: Ints, source: Self) -> Self:
        """`index_copy` in place."""
        return write_slices("index_copy_", self, index, source, dim, False, True)

    def index_fill(self, dim: int, index: Ints, value: Self | Scalar) -> Self:
        """A copy with one value written where `index_select` would read."""
        return write_slices("index_fill", self, index, value, dim, False)

    def index_fill_(self, dim: int, index: Ints, value: Self | Scalar) -> Self:
        """`index_fill` in place."""
        return write_slices("index_fill_", self, index, value, dim, False, True)

    def index_put(
        self, indices: Sequence[Ints | Bools], values: Self, accumulate: bool = False
    ) -> Self:
        """A copy after `x[indices] = values`. With `accumulate` the values add up instead."""
        x, values = in_widest(self, values)
        out: Self = _copy_with(x, _as_key("index_put", indices), values, accumulate)
        return out

    def index_put_(
        self, indices: Sequence[Ints | Bools], values: Self, accumulate: bool = False
    ) -> Self:
        """`index_put` in place."""
        setitem(self, _as_key("index_put_", indices), values, accumulate)
        return self

    def index_reduce(
        self, dim: int, index: Ints, source: Self, reduce: str, *, include_self: bool = True
    ) -> Self:
        """`scatter_reduce` of whole entries along a dim, by 1-D indices."""
        op = "index_reduce"
        checks.check_tensor(op, index, Kind.INT, "index")
        checks.check_same_dtype(op, self, source)
        x, rows, values = views.with_dims(self), views.with_dims(index), views.with_dims(source)
        axis = gathering.Axis(op, gathering.checked_dim(op, x, rows, dim, 1))
        if values.shape != (shape := axis.resized(x.shape, *rows.shape)):
            raise ShapeError(f"{op}: source must have shape {shape}, not {source.shape}")
        rows = views.reshape(rows, axis.resized((1,) * len(shape), *rows.shape))
        wide = views.broadcast_as(rows, shape)
        return scatter_reduce(op, self, wide, values, dim, reduce, include_self)

    @overload
    def scatter_add(self, indices: Ints, src: Self, dim: int) -> Self: ...
    @overload
    def scatter_add(self, dim: int, index: Ints, src: Self) -> Self: ...
    @dim_first_too
    def scatter_add(self, indices: Ints, src: Self, dim: int) -> Self:
        """A copy with src's elements added where `gather` would read. Repeats add up."""
        x, src = in_widest(self, src)
        out: Self = scatter("scatter_add", x, indices, src, dim, True)
        return out

    def scatter_add_(self, dim: int, index: Ints, src: Self) -> Self:
        """`scatter_add` in place."""
        return scatter("scatter_add_", self, index, src, dim, True, True)

    def scatter(
        self,
        dim: int,
        index: Ints,
        src: Self | Scalar | None = None,
        *,
        value: Scalar | None = None,
        reduce: str | None = None,
    ) -> Self:
        """A copy with src's elements, or one number, written where `gather` would read."""
        return _scatter("scatter", self, dim, index, src, value, reduce)

    def scatter_(
        self,
        dim: int,
        index: Ints,
        src: Self | Scalar | None = None,
        *,
        value: Scalar | None = None,
        reduce: str | None = None,
    ) -> Self:
        """`scatter` in place."""
        return _scatter("scatter_", self, dim, index, src, value, reduce)

    def scatter_reduce(
        self, dim: int, index: Ints, src: Self, reduce: str, *, include_self: bool = True
    ) -> Self:
        """`scatter` that takes the "sum", "prod", "mean", "amax" or "amin" at each place.

        Without `include_self`, a place that is written forgets its old value.
        """
        return scatter_reduce("scatter_reduce", self, index, src, dim, reduce, include_self)

    def scatter_reduce_(
        self, dim: int, index: Ints, src: Self, reduce: str, *, include_self: bool = True
    ) -> Self:
        """`scatter_reduce` in place."""
        return scatter_reduce("scatter_reduce_", self, index, src, dim, reduce, include_self, True)

    def select_scatter(self, src: Self, dim: int, index: int) -> Self:
        """A copy with src where `select` would read."""
        before = (slice(None),) * checks.as_dim("select_scatter", self, dim)
        return _copy_with(self, (*before, checks.as_int("select_scatter", "index", index)), src)

    def slice_scatter(
        self,
        src: Self,
        dim: int = 0,
        start: int | None = None,
        end: int | None = None,
        step: int = 1,
    ) -> Self:
        """A copy with src at `start:end:step` along a dim."""
        before = (slice(None),) * checks.as_dim("slice_scatter", self, dim)
        return _copy_with(self, (*before, slice(start, end, step)), src)

    def diagonal_scatter(self, src: Self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A copy with src where `diagonal` would read."""
        op = "diagonal_scatter"
        checks.check_same_dtype(op, self, src)
        out = copy_for(self, src)
        return assign(op, out, src, views.diagonal_of(op, out, offset, dim1, dim2)(out._layout))

    def masked_fill(self, mask: Bools, value: Self | Scalar) -> Self:
        """A copy with `value` where the mask, which broadcasts to this shape, is true."""
        return _masked_fill("masked_fill", self, mask, value)

    def masked_fill_(self, mask: Bools, value: Self | Scalar) -> Self:
        """`masked_fill` in place."""
        return assign("masked_fill_", self, _masked_fill("masked_fill_", self, mask, value))

    def masked_scatter(self, mask: Bools, source: Self) -> Self:
        """A copy with the elements of `source`, in row-major order, where the mask is true."""
        return masked_scatter("masked_scatter", self, mask, source)

    def masked_scatter_(self, mask: Bools, source: Self) -> Self:
        """`masked_scatter` in place."""
        op = "masked_scatter_"
        return assign(op, self, masked_scatter(op, self, mask, source))

    def masked_select(self, mask: Bools) -> Self:
        """The elements where the mask is true, broadcasting. It waits for the device."""
        checks.check_tensor("masked_select", mask, Kind.BOOL, "the mask")
        shape = checks.broadcast_shapes("masked_select", self.shape, mask.shape)
        return getitem(views.broadcast_as(self, shape), views.broadcast_as(mask, shape))

    def where(self, condition: Bools, other: Self | Scalar) -> Self:
        """x where the mask is true, else `other`."""
        out: Self = arithmetic.pick("where", condition, self, other)
        return out

    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Ints: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Ints, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Any:
        """The i64 coordinates of the elements that are not 0, one a row. It waits for the device.

        `as_tuple` gives one tensor for each dim, as indexing takes them.
        """
        mask = cast(self, dtypes.bool_)
        return nonzero(views.with_dims(mask)).unbind(1) if as_tuple else nonzero(mask)

    def argwhere(self) -> Ints:
        """`nonzero`."""
        return self.nonzero()


def _as_key(op: str, indices: object) -> tuple[TensorImpl, ...]:
    if not isinstance(indices, Sequence) or not indices:
        raise KindError(f"{op}: needs a tuple of index tensors, not {checks.describe(indices)}")
    for index in indices:
        checks.check_tensor(op, index, what="each index")
    return tuple(indices)
