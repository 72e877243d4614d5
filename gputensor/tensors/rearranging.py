"""Further views and rearranged copies, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from gputensor.core.errors import ShapeError
from gputensor.core.layout import Layout, Shape
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import Dims, R, ShapeLike, as_dim, as_int, as_ints, as_shape, as_size
from gputensor.ops.indexing import joining, views
from gputensor.ops.indexing.gathering import Axis, flip
from gputensor.ops.indexing.scattering import write_slices
from gputensor.ops.indexing.writes import assign
from gputensor.ops.op import View
from gputensor.ops.pointwise.elementwise import apply, copy, filled
from gputensor.ops.pointwise.expression import Expr
from gputensor.ops.pointwise.functions import mod, trunc_div
from gputensor.tensors.indexing import getitem
from gputensor.tensors.spelling import also_named


def _shape_of(op: str, other: TensorImpl) -> tuple[int, ...]:
    checks.check_tensor(op, other, what="the other operand")
    return other.shape


def _needs_rank(op: str, x: TensorImpl, least: int) -> None:
    if len(x.shape) < least:
        raise ShapeError(f"{op}: needs a tensor of rank {least} or more, not shape {x.shape}")


def _tiled(op: str, x: R, times: tuple[int, ...]) -> R:
    shape = (1,) * (len(times) - len(x.shape)) + x.shape
    # Dims of size 1 are left out, or twice the rank could pass the limit.
    pairs = [
        pair for n, size in zip(times, shape) for pair in ((1, n), (size, size)) if pair[1] != 1
    ]
    spread = views.reshape(x, [own for own, _ in pairs], op)
    repeated = copy(views.broadcast_as(spread, [wanted for _, wanted in pairs], op))
    return views.reshape(repeated, [n * size for n, size in zip(times, shape)], op)


def _in_window(number: Expr, size: Expr, step: Expr) -> Expr:
    return trunc_div(number, size) * step + mod(number, size)


class Windows(View):
    """Windows along a dim that overlap, so that an element's gradient is a sum over them."""

    name = "unfold"
    dim: int
    size: int
    step: int

    def over(self, layout: Layout) -> Layout:
        (shape, strides, offset), axis = layout, Axis(self.name, self.dim)
        count, stride = (shape[self.dim] - self.size) // self.step + 1, strides[self.dim]
        apart = axis.resized(strides, stride * (self.step if count > 1 else 1))
        return Layout((*axis.resized(shape, count), self.size), (*apart, stride), offset)

    def layout(self, x: TensorImpl) -> Layout:
        return self.over(x._layout)

    def save(self, out: TensorImpl, x: TensorImpl) -> tuple[Shape]:
        return (x.shape,)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], shape: Shape) -> tuple[TensorImpl]:
        dim, last = self.dim, len(shape)
        beside = views.permute(grad, [*range(dim + 1), last, *range(dim + 1, last)])
        flat = views.flatten(beside, dim, dim + 1)
        rows = apply(_in_window, joining.positions((flat.shape[dim],), grad), self.size, self.step)
        return (write_slices(self.name, filled(grad, 0, shape), rows, flat, dim, True),)


class Rearranging(TensorImpl):
    __slots__ = ()

    def t(self) -> Self:
        """`T`, for a tensor of rank 2 at most."""
        if len(self.shape) > 2:
            raise ShapeError(f"t: needs a matrix, not shape {self.shape}; use mT or transpose")
        return views.permute(self, range(len(self.shape))[::-1], "transpose")

    def swapaxes(self, axis0: int, axis1: int) -> Self:
        """`transpose`."""
        return views.transpose(self, axis0, axis1)

    def swapdims(self, dim0: int, dim1: int) -> Self:
        """`transpose`."""
        return views.transpose(self, dim0, dim1)

    def movedim(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Self:
        """A view with one dim or several in new places. The others keep their order."""
        op, rank = "movedim", len(self.shape)
        old, new = (
            [as_dim(op, self, dim, rank or 1) for dim in as_ints(op, "a dim", dims)]
            for dims in (source, destination)
        )
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            raise ShapeError(f"{op}: {source} and {destination} must name as many distinct dims")
        moved, others = dict(zip(new, old)), (dim for dim in range(rank) if dim not in old)
        return views.permute(self, [moved[i] if i in moved else next(others) for i in range(rank)])

    def moveaxis(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Self:
        """`movedim`."""
        return self.movedim(source, destination)

    def view_as(self, other: TensorImpl) -> Self:
        """`view` in another tensor's shape."""
        return views.reshape(self, _shape_of("view_as", other), "view_as", may_copy=False)

    def reshape_as(self, other: TensorImpl) -> Self:
        """`reshape` to another tensor's shape."""
        return views.reshape(self, _shape_of("reshape_as", other), "reshape_as")

    def expand_as(self, other: TensorImpl) -> Self:
        """`broadcast_as` another tensor's shape."""
        return views.broadcast_as(self, _shape_of("expand_as", other), "expand_as")

    def broadcast_to(self, size: ShapeLike) -> Self:
        """`expand`."""
        return views.expand(self, size)

    def ravel(self) -> Self:
        """`flatten` to one dim."""
        return views.flatten(self)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """A view with one dim as several, of which one size may be -1."""
        dim = as_dim("unflatten", self, dim)
        inner = views.fitted_shape("unflatten", self.shape[dim : dim + 1], sizes)
        return views.reshape(self, Axis("", dim).resized(self.shape, *inner), "unflatten")

    def select(self, dim: int, index: int) -> Self:
        """The view at one index of a dim, without that dim."""
        before = (slice(None),) * as_dim("select", self, dim)
        return getitem(self, (*before, as_int("select", "index", index)))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A view of a diagonal of two dims, which it replaces with one at the end."""
        choose = views.diagonal_of("diagonal", self, offset, dim1, dim2)
        return views.select("diagonal", self, choose)

    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Self:
        """Square matrices of zeros, with the last dim on a diagonal."""
        op = "diag_embed"
        _needs_rank(op, self, 1)
        *shape, size = self.shape
        dims = [as_dim(op, self, dim, len(shape) + 2) for dim in (dim1, dim2)]
        for dim in sorted(dims):
            shape.insert(dim, size + abs(as_int(op, "offset", offset)))
        out = filled(self, 0, as_shape(op, shape))
        return assign(op, out, self, views.diagonal_of(op, out, offset, *dims)(out._layout))

    def diagflat(self, offset: int = 0) -> Self:
        """`diag_embed` of all the elements."""
        return views.flatten(self).diag_embed(offset)

    def diag(self, diagonal: int = 0) -> Self:
        """A matrix with this vector on a diagonal, or a copy of this matrix's diagonal."""
        if len(self.shape) not in (1, 2):
            raise ShapeError(f"diag: needs a vector or a matrix, not shape {self.shape}")
        return self.diag_embed(diagonal) if len(self.shape) == 1 else copy(self.diagonal(diagonal))

    def unfold(self, dimension: int, size: int, step: int) -> Self:
        """A view of windows along a dim, in a new last dim. If they overlap, a write raises."""
        op, x = "unfold", views.with_dims(self)
        dim, size = as_dim(op, x, dimension), as_size(op, "size", size)
        step = checks.as_count(op, "step", step, 1)
        if size > x.shape[dim]:
            raise ShapeError(f"{op}: dim {dim} of shape {self.shape} is shorter than {size}")
        if not self.shape:
            return views.narrow(x, 0, 0, size)
        windows = Windows(dim, size, step)
        if step < size <= x.shape[dim] - step:
            return bind(windows, x)
        return views.select(op, x, windows.over)

    @also_named(indices="indices_or_sections", sections="indices_or_sections")
    def tensor_split(self, indices_or_sections: Any, dim: int = 0) -> tuple[Self, ...]:
        """Views between the listed indices, or this many of nearly equal size, along a dim."""
        op, cuts = "tensor_split", indices_or_sections
        dim = as_dim(op, self, dim)
        if isinstance(cuts, Sequence) or checks.has_dims(cuts):
            checks.check_length(op, cuts)
            bounds = [0, *(cuts if isinstance(cuts, Sequence) else cuts.tolist()), None]
        else:
            checks.check_length(op, range(count := checks.as_count(op, "sections", cuts, 1)))
            size, longer = divmod(self.shape[dim], count)
            bounds = [i * size + min(i, longer) for i in range(count + 1)]
        before = (slice(None),) * dim
        return tuple(getitem(self, (*before, slice(*pair))) for pair in pairwise(bounds))

    def _split_evenly(self, op: str, cuts: Any, dim: int, least: int) -> tuple[Self, ...]:
        _needs_rank(op, self, least)
        if isinstance(cuts, int) and cuts > 0 and self.shape[dim] % cuts:
            raise ShapeError(
                f"{op}: {cuts} does not divide dim {dim} of shape {self.shape}; use tensor_split"
            )
        return self.tensor_split(cuts, dim)

    def vsplit(self, indices_or_sections: int | Sequence[int]) -> tuple[Self, ...]:
        """`tensor_split` along dim 0. A number of pieces must divide it."""
        return self._split_evenly("vsplit", indices_or_sections, 0, 2)

    def hsplit(self, indices_or_sections: int | Sequence[int]) -> tuple[Self, ...]:
        """`tensor_split` along dim 1, or a vector's only one. A number of pieces must divide it."""
        return self._split_evenly("hsplit", indices_or_sections, int(len(self.shape) > 1), 1)

    def dsplit(self, indices_or_sections: int | Sequence[int]) -> tuple[Self, ...]:
        """`tensor_split` along dim 2. A number of pieces must divide it."""
        return self._split_evenly("dsplit", indices_or_sections, 2, 3)

    def split_with_sizes(self, split_sizes: Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of the listed sizes along a dim."""
        return views.split(self, split_sizes, dim)

    def repeat(self, repeats: ShapeLike, *more: int) -> Self:
        """A copy tiled so many times along each dim. Further counts add dims in front."""
        times = as_shape("repeat", (repeats, *more) if more else repeats)
        if len(times) < len(self.shape):
            raise ShapeError(
                f"repeat: shape {self.shape} needs a count for each dim, not {times}; for fewer "
                "use tile, and for NumPy's repeat use repeat_interleave"
            )
        return _tiled("repeat", self, times)

    def tile(self, dims: ShapeLike, *more: int) -> Self:
        """`repeat`, where the first dims need no count."""
        times = as_shape("tile", (dims, *more) if more else dims)
        return _tiled("tile", self, (1,) * (len(self.shape) - len(times)) + times)

    def roll(self, shifts: int | Sequence[int], dims: Dims = None) -> Self:
        """A copy shifted along dims, with what leaves one end entering the other; or as if flat."""
        steps = as_ints("roll", "a shift", shifts)
        along = () if dims is None else as_ints("roll", "a dim", dims)
        if not steps or len(steps) != (len(along) or 1):
            raise ShapeError(f"roll: needs one shift for each dim, not {shifts} for {dims}")
        x = self if along else views.flatten(self)
        for shift, dim in zip(steps, along or (0,)):
            size = x.shape[as_dim("roll", x, dim)]
            shift %= size or 1
            x = joining.cat(views.split(x, [size - shift, shift], dim)[::-1], dim, "roll")
        return views.in_shape(x, self.shape)

    def fliplr(self) -> Self:
        """`flip` of dim 1."""
        return flip(self, as_dim("fliplr", self, 1))

    def flipud(self) -> Self:
        """`flip` of dim 0."""
        return flip(self, as_dim("flipud", self, 0))

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """A copy turned k quarters, from the first of two dims toward the second."""
        if len(checks.as_dims("rot90", self, dims)) != 2:
            raise ShapeError(f"rot90: needs two dims of shape {self.shape}, not {dims}")
        (a, b), k = dims, as_int("rot90", "k", k) % 4
        flipped = flip(self, [(), (b,), (a, b), (a,)][k])
        return views.transpose(flipped, a, b) if k % 2 else flipped

    def tril_(self, diagonal: int = 0) -> Self:
        """`tril` in place."""
        return assign("tril_", self, joining.triangle("tril_", self, diagonal))

    def triu_(self, diagonal: int = 0) -> Self:
        """`triu` in place."""
        return assign("triu_", self, joining.triangle("triu_", self, diagonal))

    def fill_diagonal_(self, fill_value: float) -> Self:
        """Write one number on the main diagonal of a matrix."""
        op = "fill_diagonal_"
        if len(self.shape) != 2:
            raise ShapeError(f"{op}: needs a matrix, not shape {self.shape}; use diagonal().fill_")
        region = views.diagonal_of(op, self, 0, 0, 1)(self._layout)
        return assign(op, self, checks.as_operand(op, self, fill_value), region)
