"""Reductions, running sums and sorting.

`dim` is an int, a sequence of ints, or None for every dim. Sums and products of Ints give i64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, Self, TypeVar

from gputensor.core.dtypes import DTypeLike
from gputensor.core.errors import ArgumentError, KindError
from gputensor.core.tensor import Ints, TensorImpl
from gputensor.ops import reductions
from gputensor.ops.checks import Dims, R, dtype_of_kind
from gputensor.ops.pointwise.elementwise import cast
from gputensor.ops.reductions import find_extreme, logsumexp, norm, reduce, variance

T = TypeVar("T")


class Ranked(NamedTuple, Generic[T, Ints]):
    """`values` in order, and the `indices` along the dim that they came from."""

    values: T
    indices: Ints


def _not_an_operand(op: str, dim: Dims) -> Dims:
    """In PyTorch `a.max(b)` is elementwise, so an Int tensor must not pass for a dim."""
    if isinstance(dim, TensorImpl):
        raise KindError(f"{op}: dim must be an int; to compare two tensors use gt.{op}imum(a, b)")
    return dim


def some_dims(op: str, x: TensorImpl, dim: Dims) -> Dims:
    """Given no dims NumPy reduces nothing and PyTorch everything, so neither is guessed."""
    if isinstance(dim, tuple | list | range) and not dim and x.shape:
        raise ArgumentError(
            f"{op}: an empty list of dims means none to NumPy and all to PyTorch; pass None for "
            "all, or use sum_dims, which reduces nothing then"
        )
    return dim


def in_dtype(op: str, x: R, dtype: DTypeLike | None) -> R:
    """For an op's `dtype` argument, which may not change the kind."""
    out: R = x if dtype is None else cast(x, dtype_of_kind(op, dtype, x._dtype.kind))
    return out


def _correction(op: str, correction: float, unbiased: bool | None) -> float:
    if unbiased is not None and correction:
        raise ArgumentError(f"{op}: takes either unbiased or correction")
    return correction if unbiased is None else int(unbiased)


class Reducing(TensorImpl, Generic[Ints]):
    __slots__ = ()

    def sum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Self:
        """The sum over `dim`: an int, several, or None for all. Ints give i64."""
        if dtype is None:
            is_plain = dim is None or type(dim) is int  # a call costs a twentieth of a small sum
            return reduce("sum", self, dim if is_plain else some_dims("sum", self, dim), keepdim)
        return in_dtype("sum", in_dtype("sum", self, dtype).sum(dim, keepdim), dtype)

    def sum_keepdim(self, dim: Dims) -> Self:
        """`sum`, leaving each reduced dim at size 1."""
        return self.sum(dim, keepdim=True)

    def sum_all(self) -> Self:
        """`sum` of all elements, at rank 0."""
        return self.sum()

    def prod(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Self:
        """The product over `dim`. Ints give i64."""
        if dtype is None:
            return reduce("prod", self, dim, keepdim)
        return in_dtype("prod", in_dtype("prod", self, dtype).prod(dim, keepdim), dtype)

    def prod_keepdim(self, dim: Dims) -> Self:
        """`prod`, leaving each reduced dim at size 1."""
        return self.prod(dim, keepdim=True)

    def prod_all(self) -> Self:
        """`prod` of all elements, at rank 0."""
        return self.prod()

    def max(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The greatest value over `dim`. NaN wins, and ties share the gradient."""
        return reduce("max", self, _not_an_operand("max", dim), keepdim)

    def max_keepdim(self, dim: Dims) -> Self:
        """`max`, leaving each reduced dim at size 1."""
        return self.max(dim, keepdim=True)

    def max_all(self) -> Self:
        """`max` of all elements, at rank 0."""
        return self.max()

    def min(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The least value over `dim`. NaN wins, and ties share the gradient."""
        return reduce("min", self, _not_an_operand("min", dim), keepdim)

    def min_keepdim(self, dim: Dims) -> Self:
        """`min`, leaving each reduced dim at size 1."""
        return self.min(dim, keepdim=True)

    def min_all(self) -> Self:
        """`min` of all elements, at rank 0."""
        return self.min()

    def sum_dims(self, dims: Sequence[int], keepdim: bool = False) -> Self:
        """The sum over these dims. An empty list reduces nothing."""
        return reduce("sum", self, dims, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Ints:
        """The i64 index of the first NaN, else of the first greatest value; flat with no dim."""
        out: Ints = find_extreme("argmax", self, dim, keepdim)
        return out

    def argmax_keepdim(self, dim: int) -> Ints:
        """`argmax`, leaving the dim at size 1."""
        return self.argmax(dim, keepdim=True)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Ints:
        """The i64 index of the first NaN, else of the first least value; flat with no dim."""
        out: Ints = find_extreme("argmin", self, dim, keepdim)
        return out

    def argmin_keepdim(self, dim: int) -> Ints:
        """`argmin`, leaving the dim at size 1."""
        return self.argmin(dim, keepdim=True)

    def cumsum(self, dim: int, *, dtype: DTypeLike | None = None) -> Self:
        """Running sums along a dim. Ints give i64."""
        return in_dtype("cumsum", reductions.cumsum(in_dtype("cumsum", self, dtype), dim), dtype)

    def sort(
        self, dim: int = -1, descending: bool = False, *, stable: bool = True
    ) -> Ranked[Self, Ints]:
        """The sorted values and their indices. It is always stable, and NaN is the greatest."""
        return Ranked(*reductions.sort(self, dim, descending))

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ints:
        """The indices of `sort`."""
        out: Ints = reductions.argsort(self, dim, descending)
        return out

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Ranked[Self, Ints]:
        """The first k values and indices of `sort`, from the greatest unless `largest` is off."""
        if not self.shape and k == 1:
            return self.sort(dim)
        return Ranked(*reductions.topk(self, k, dim, largest))


class FloatReducing(Reducing[Ints]):
    __slots__ = ()

    def mean(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Self:
        """The mean over `dim`. That of no elements is NaN."""
        if dtype is None:
            return reduce("mean", self, some_dims("mean", self, dim), keepdim)
        return in_dtype("mean", in_dtype("mean", self, dtype).mean(dim, keepdim), dtype)

    def mean_keepdim(self, dim: Dims) -> Self:
        """`mean`, leaving each reduced dim at size 1."""
        return self.mean(dim, keepdim=True)

    def mean_all(self) -> Self:
        """`mean` of all elements, at rank 0."""
        return self.mean()

    def var(
        self,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        correction: float = 0,
        unbiased: bool | None = None,
    ) -> Self:
        """Σ (x - mean)² / (n - correction) over `dim`."""
        dim = some_dims("var", self, dim)
        return variance("var", self, dim, keepdim, _correction("var", correction, unbiased))

    def var_keepdim(self, dim: Dims, *, correction: float = 0) -> Self:
        """`var`, leaving each reduced dim at size 1."""
        return self.var(dim, keepdim=True, correction=correction)

    def var_all(self, *, correction: float = 0) -> Self:
        """`var` of all elements, at rank 0."""
        return self.var(correction=correction)

    def var_unbiased(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Σ (x - mean)² / (n - 1) over `dim`."""
        return self.var(dim, keepdim, correction=1)

    def var_unbiased_keepdim(self, dim: Dims) -> Self:
        """`var_unbiased`, leaving each reduced dim at size 1."""
        return self.var_unbiased(dim, keepdim=True)

    def var_unbiased_all(self) -> Self:
        """`var_unbiased` of all elements, at rank 0."""
        return self.var_unbiased()

    def std(
        self,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        correction: float = 0,
        unbiased: bool | None = None,
    ) -> Self:
        """The square root of `var`."""
        dim = some_dims("std", self, dim)
        return variance("std", self, dim, keepdim, _correction("std", correction, unbiased))

    def std_keepdim(self, dim: Dims, *, correction: float = 0) -> Self:
        """`std`, leaving each reduced dim at size 1."""
        return self.std(dim, keepdim=True, correction=correction)

    def std_all(self, *, correction: float = 0) -> Self:
        """`std` of all elements, at rank 0."""
        return self.std(correction=correction)

    def logsumexp(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """ln Σ eˣ over `dim`, without overflow."""
        return logsumexp(self, dim, keepdim)

    def logsumexp_keepdim(self, dim: Dims) -> Self:
        """`logsumexp`, leaving each reduced dim at size 1."""
        return self.logsumexp(dim, keepdim=True)

    def logsumexp_all(self) -> Self:
        """`logsumexp` of all elements, at rank 0."""
        return self.logsumexp()

    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        """(Σ |x|ᵖ)^(1/p) over `dim`, where p = 0 counts the nonzero and ±inf takes an extreme."""
        return norm(self, p, some_dims("norm", self, dim), keepdim)
