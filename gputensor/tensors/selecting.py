"""Selecting elements by index or by mask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Generic, Self

from gputensor.core.dtypes import Scalar
from gputensor.core.tensor import AnyKind, Bools, Ints
from gputensor.ops.checks import check_broadcasts_to, check_tensor
from gputensor.ops.indexing import gathering
from gputensor.ops.pointwise.arithmetic import compare, pick
from gputensor.ops.pointwise.expression import eq
from gputensor.tensors import indexing
from gputensor.tensors.reading import Reading


class Selecting(Reading[AnyKind], Generic[AnyKind, Ints, Bools]):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Self:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.set_(self, key, value)

    def __iter__(self) -> Iterator[Self]:
        return map(self.get, range(len(self)))

    def __contains__(self, value: Scalar) -> bool:
        out: bool = compare(eq, self, value).any_all()
        return out

    def get(self, index: int) -> Self:
        """`x[index]`."""
        return indexing.get(self, index)

    def indexes(self, indexers: Sequence[Any]) -> Self:
        """Index each dim on its own, from the first on.

        An int drops the dim and a slice keeps it. A 1-D mask as long as the dim filters it, and a
        1-D Int tensor or list picks from it.
        """
        return indexing.get_each(self, indexers)

    def i(self, *indexers: Any) -> Self:
        """`indexes`, with the indexers as separate arguments."""
        return indexing.get_each(self, indexers)

    def index_select(self, indices: Ints, dim: int) -> Self:
        """The entries along a dim that 1-D indices name."""
        return gathering.index_select(self, indices, dim)

    def gather(self, indices: Ints, dim: int) -> Self:
        """Elements by indices of the same rank: for dim 1, `out[i, j] = x[i, indices[i, j]]`."""
        return gathering.gather(self, indices, dim)

    def index_add(self, indices: Ints, src: Self, dim: int) -> Self:
        """A copy with src's entries added where `index_select` would read. Repeats add up."""
        return gathering.index_add(self, indices, src, dim)

    def scatter_add(self, indices: Ints, src: Self, dim: int) -> Self:
        """A copy with src's elements added where `gather` would read. Repeats add up."""
        return gathering.scatter_add(self, indices, src, dim)

    def masked_fill(self, mask: Bools, value: Scalar) -> Self:
        """A copy with `value` where the mask, which broadcasts to this shape, is true."""
        check_tensor("masked_fill", mask, what="the mask")
        check_broadcasts_to("masked_fill", mask.shape, self.shape)
        out: Self = pick("masked_fill", mask, value, self)
        return out
