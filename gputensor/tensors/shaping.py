"""Changing a tensor's shape. Whatever is called a view shares its storage and costs no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from gputensor.core.dtypes import Scalar
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import Dims, ShapeLike, as_ints
from gputensor.ops.indexing import joining, views
from gputensor.ops.indexing.gathering import flip
from gputensor.ops.indexing.joining import triangle
from gputensor.ops.indexing.scattering import repeat_each
from gputensor.tensors.spelling import also_named


def _one_or_many(op: str, first: Any, rest: tuple[Any, ...]) -> tuple[int, ...]:
    """Ints given as one sequence, or as separate arguments."""
    return as_ints(op, "each of the sizes or dims", (first, *rest) if rest else first)


class Shaping(TensorImpl):
    __slots__ = ()

    @property
    def T(self) -> Self:
        """A view with the dims in reverse order."""
        return views.permute(self, range(len(self.shape))[::-1], "transpose")

    @property
    def mT(self) -> Self:
        """A view with the last two dims swapped."""
        return views.transpose(self)

    def reshape(self, shape: ShapeLike, *sizes: int) -> Self:
        """In another shape, of which one size may be -1: a view if strides allow, else a copy."""
        return views.reshape(self, (shape, *sizes) if sizes else shape)  # type: ignore[arg-type]

    def view(self, shape: ShapeLike | None = None, *sizes: int) -> Self:
        """`reshape` that raises ShapeError where that would copy. With no shape, the same one."""
        wanted = self.shape if shape is None else _one_or_many("view", shape, sizes)
        return views.reshape(self, wanted, "view", may_copy=False)

    def transpose(self, a: int, b: int) -> Self:
        """A view with two dims swapped."""
        return views.transpose(self, a, b)

    def transpose_last(self) -> Self:
        """`mT`."""
        return views.transpose(self)

    def permute(self, dims: int | Sequence[int], *more: int) -> Self:
        """A view whose dim i is this tensor's dim `dims[i]`."""
        return views.permute(self, _one_or_many("permute", dims, more))

    def transpose_view(self, perm: Sequence[int]) -> Self:
        """`permute`."""
        return self.permute(perm)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` entries along a dim. A range that does not fit raises."""
        return views.narrow(self, dim, start, length)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> Self:
        """A view of `start:end:step` along a dim. A range that does not fit raises."""
        return views.slice_("slice", self, dim, start, end, step)

    def slice_view(self, axis: int, start: int, end: int) -> Self:
        """`slice` with a step of 1."""
        return views.slice_("slice_view", self, axis, start, end)

    def broadcast_as(self, shape: ShapeLike) -> Self:
        """A view repeated out to a shape. It cannot be written to."""
        return views.broadcast_as(self, shape)

    def expand(self, shape: ShapeLike, *sizes: int) -> Self:
        """`broadcast_as`, where -1 keeps a size."""
        return views.expand(self, _one_or_many("expand", shape, sizes))

    def squeeze(self, dim: Dims = None) -> Self:
        """A view without this dim, whose size must be 1; or without all dims of size 1."""
        return views.squeeze(self, dim)

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new dim of size 1."""
        return views.unsqueeze(self, dim)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """`reshape` that merges dims `start_dim` through `end_dim`."""
        return views.flatten(self, start_dim, end_dim)

    def flatten_from(self, dim: int) -> Self:
        """`flatten` from this dim through the last."""
        return views.flatten(self, dim, -1)

    def flatten_to(self, dim: int) -> Self:
        """`flatten` from the first dim through this one."""
        return views.flatten(self, 0, dim)

    def flatten_all(self) -> Self:
        """`flatten` to one dim."""
        return views.flatten(self)

    def split(
        self, sizes: int | Sequence[int] | None = None, /, dim: int | None = None
    ) -> tuple[Self, ...]:
        """Views along a dim.

        `split(dim)` gives one for each index, keeping the dim at size 1. `split(sizes, dim)` gives
        pieces of the listed sizes, or of one size and a shorter last.
        """
        if isinstance(sizes, Sequence) or (sizes is not None and dim is not None):
            return views.split(self, sizes, dim or 0)
        along = dim if sizes is None else sizes
        if along is None:
            raise KindError("split: needs a dim, or sizes and a dim")
        return views.slices("split", self, along)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """One view for each index of a dim, without that dim."""
        return tuple(views.squeeze(piece, dim) for piece in views.slices("unbind", self, dim))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Views of ceil(size / chunks) entries along a dim, so perhaps fewer than `chunks`."""
        return views.chunk(self, chunks, dim)

    def repeat_dim(self, dim: int, times: int) -> Self:
        """A copy tiled along a dim: [1, 2] gives [1, 2, 1, 2]."""
        return joining.repeat("repeat_dim", self, dim, times, interleave=False)

    @also_named(repeats="times")
    def repeat_interleave(
        self, times: int | TensorImpl, dim: int | None = None, *, output_size: int | None = None
    ) -> Self:
        """A copy with each entry along a dim, or each element, repeated: [1, 2] gives [1, 1, 2, 2].

        With a tensor of counts it waits for the device, unless `output_size` gives their sum.
        """
        x, dim = (views.flatten(self), 0) if dim is None else (self, dim)
        if isinstance(times, TensorImpl):
            return repeat_each(x, times, dim, output_size)
        out = joining.repeat("repeat_interleave", x, dim, times, interleave=True)
        if output_size not in (None, size := out.shape[dim]):
            raise ShapeError(f"repeat_interleave: output_size must be {size}, not {output_size}")
        return out

    @also_named(dims="dim")
    def flip(self, dim: int | Sequence[int], *more: int) -> Self:
        """A copy reversed along one dim or several."""
        return flip(self, _one_or_many("flip", dim, more))

    def pad(self, widths: int | Sequence[int] | Sequence[Sequence[int]], value: Scalar = 0) -> Self:
        """A copy with a border: a (before, after) pair for each dim, or one width for all."""
        return joining.pad(self, widths, value)

    @also_named(diagonal="k")
    def tril(self, k: int = 0) -> Self:
        """A copy with zeros above diagonal k of the last two dims."""
        return triangle("tril", self, k)

    @also_named(diagonal="k")
    def triu(self, k: int = 0) -> Self:
        """A copy with zeros below diagonal k of the last two dims."""
        return triangle("triu", self, k)
