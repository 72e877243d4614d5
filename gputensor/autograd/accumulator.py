"""Adds up the gradients that reach one node, rounding only once."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, TypeAlias

from gputensor.core import layout as layouts
from gputensor.core.batched import levels_of
from gputensor.core.dtypes import AnyDType
from gputensor.core.grad_mode import mode
from gputensor.core.graph import OutputGrad, RowsGrad, SliceGrad
from gputensor.core.tensor import Node, TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import result_of
from gputensor.ops.indexing.writes import embed_in_zeros, store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import Pointwise, cast, filled
from gputensor.ops.pointwise.expression import Expr, add
from gputensor.ops.reductions import sum_to


def joined_slices(slices: Sequence[SliceGrad], shape: layouts.Shape) -> TensorImpl | None:
    """The whole gradient by plain copies, if the slices cut one dim into pieces. None is empty."""
    if len({piece.values.dtype for piece in slices}) != 1:
        return None
    if levels_of(*[piece.values for piece in slices]):  # vmap would copy the unwritten whole
        return None
    slices = sorted(slices, key=lambda piece: piece.region.offset)
    for dim in range(len(shape)):
        if pieces := _pieces_along(dim, slices, shape):
            whole = _laid_out_like(pieces, shape)
            start = 0
            for piece in pieces:
                part = alias(whole, layouts.narrow(whole._layout, dim, start, piece.shape[dim]))
                store("backward", functions.copy, (part,), piece)
                start += piece.shape[dim]
            return whole
    return None


def _pieces_along(
    dim: int, slices: Sequence[SliceGrad], shape: layouts.Shape
) -> list[TensorImpl] | None:
    """The slices' values in the whole's rank, if they follow one another along all of `dim`."""
    pieces, start = [], 0
    for values, region in slices:
        length = region.shape[dim] if len(region.shape) == len(shape) else 1
        expected = layouts.narrow(layouts.row_major(shape), dim, start, length)
        if _elements(region) != _elements(expected):
            return None
        if (layout := layouts.reshape(values._layout, expected.shape)) is None:
            return None
        pieces.append(alias(values, layout))
        start += length
    return pieces if start == shape[dim] else None


def _elements(layout: layouts.Layout) -> object:
    return layouts.coalesce(layout.shape, layout.strides), layout.offset


def _laid_out_like(pieces: Sequence[TensorImpl], shape: layouts.Shape) -> TensorImpl:
    """With the pieces' order of dims: attention's then reach their projection with no transpose."""
    first = pieces[0]
    strides, dims = first._layout.strides, range(len(shape))
    # A dim of size 1, or a broadcast one, says nothing of order, and keeps its place.
    ordered = [d for d in dims if first.shape[d] > 1 and strides[d]]
    outermost = iter(sorted(ordered, key=lambda d: -strides[d]))
    order = [next(outermost) if d in ordered else d for d in dims]
    dense: TensorImpl = result_of("backward", shape, first.dtype, *pieces)
    return alias(dense, layouts.dense_in_order(shape, order))


# One launch adds this many, as for the query, key and value of an attention layer.
_MOST_TERMS = 3


def _add_gradients(*terms: Expr) -> Expr:
    return reduce(add, terms)


def _elements_held(piece: SliceGrad) -> int:
    """Its values may be a small view of a large tensor."""
    values = piece.values
    return 0 if 0 in piece.region.shape else values._storage.nbytes // values.dtype.size_in_bytes


class Accumulator:
    __slots__ = ("buffer", "held", "parts", "scattered", "shape", "slices", "terms", "working")

    def __init__(self, shape: layouts.Shape, dtype: AnyDType) -> None:
        self.shape, self.working = shape, dtype._compute
        self.terms: list[TensorImpl] = []
        self.parts: list[TensorImpl | None] | None = None  # for a node with several outputs
        self.slices: list[SliceGrad] = []  # held back while they may yet tile the whole
        self.held = 0  # the elements that they keep in memory
        self.buffer: TensorImpl | None = None  # a buffer of our own, with the slices added in place
        self.scattered: RowsGrad | None = None  # held back, to be added to the other terms' sum

    def add(self, grad: TensorImpl | SliceGrad | RowsGrad | OutputGrad) -> None:
        if isinstance(grad, TensorImpl):
            self._add_term(grad if grad._layout.shape == self.shape else sum_to(grad, self.shape))
        elif isinstance(grad, OutputGrad):
            self.parts = self.parts or [None] * grad.total
            self.parts[grad.number] = grad.values
        elif isinstance(grad, RowsGrad):
            self._densify_scattered()
            self.scattered = grad
        elif not self.held:
            self.slices, self.held = [grad], _elements_held(grad)
        elif mode.enabled:
            self._add_term(embed_in_zeros(grad.values, grad.region, self.shape))
        elif 0 not in grad.region.shape:
            self.slices.append(grad)
            self.held += _elements_held(grad)
            if self.held > prod(self.shape):
                self._add_slices()

    def total(self, dtype: AnyDType) -> TensorImpl:
        slices = self.slices
        if self.buffer is None and len(slices) == 1:
            if self.held or not self.terms:
                self.terms.append(embed_in_zeros(slices[0].values, slices[0].region, self.shape))
        elif (
            self.buffer is None
            and slices
            and (whole := joined_slices(slices, self.shape)) is not None
        ):
            self.terms.append(whole)
        elif self.held or self.buffer is not None:
            self.terms.append(self._add_slices())
        scattered = self.scattered
        has_values = self.terms and not any(term.is_meta for term in self.terms)
        if scattered and has_values and scattered.values.dtype is dtype:
            scattered.add_to(whole := self._sum(dtype))
            return whole
        self._densify_scattered()
        return cast(self.terms[0], dtype) if len(self.terms) == 1 else self._sum(dtype)

    def _add_term(self, grad: TensorImpl) -> None:
        if len(self.terms) == _MOST_TERMS:
            self.terms = [self._sum(self.working)]
        self.terms.append(grad)

    def _densify_scattered(self) -> None:
        """As a term of its own. Added in place one after another, halves would round each time."""
        if self.scattered:
            self.scattered.add_to(whole := filled(self.scattered.values, 0, self.shape))
            self._add_term(whole)
            self.scattered = None

    def _sum(self, dtype: AnyDType) -> TensorImpl:
        out: TensorImpl = bind(Pointwise(_add_gradients, self.working, dtype), *self.terms)
        return out

    def _add_slices(self) -> TensorImpl:
        """In place, or n slices of one tensor would cost n tensors of its whole size."""
        if self.buffer is None:
            self.buffer = filled(self.slices[0].values, 0, self.shape, self.working)
        for values, region in self.slices:
            if 0 not in region.shape:
                part = alias(self.buffer, region)
                store("backward", add, (part,), part, values)
        self.slices, self.held = [], 0
        return self.buffer


# Most nodes get one gradient of their own shape, which needs no Accumulator.
Sums: TypeAlias = dict[Node, TensorImpl | Accumulator]


def add_gradient(
    sums: Sums, node: Node, grad: TensorImpl | SliceGrad | RowsGrad | OutputGrad
) -> None:
    known = sums.get(node)
    if known is None and isinstance(grad, TensorImpl) and grad._layout.shape == node.shape:
        sums[node] = grad
        return
    if not isinstance(known, Accumulator):
        first, known = known, Accumulator(node.shape, node.dtype)
        sums[node] = known
        if first is not None:
            known.terms.append(first)
    known.add(grad)


def take_total(sums: Sums, node: Node, dtype: AnyDType) -> Any:
    """The node's gradient, or for a node with several outputs a list of theirs."""
    known = sums.pop(node)
    if isinstance(known, Accumulator):
        return known.parts or known.total(dtype)
    return known if known._dtype is dtype else cast(known, dtype)
