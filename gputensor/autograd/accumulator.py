"""Adds up the gradients that reach one node, rounding only once."""

from functools import reduce
from math import prod
from typing import Any, TypeAlias

from gputensor.autograd.slices import joined_slices
from gputensor.core.dtypes import AnyDType
from gputensor.core.grad_mode import mode
from gputensor.core.graph import Node, Part, Patch
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.ops.elementwise import apply, cast, filled
from gputensor.ops.expression import Expr, add
from gputensor.ops.reductions import sum_to
from gputensor.ops.writes import spread, store

# One launch adds this many, as for the query, key and value of an attention layer.
_MOST_TERMS = 3


def _add_gradients(*terms: Expr) -> Expr:
    return reduce(add, terms)


def _elements_held(patch: Patch) -> int:
    """Its values may be a small view of a large tensor."""
    values = patch.values
    return 0 if 0 in patch.region.shape else values._storage.nbytes // values.dtype.size_in_bytes


class Accumulator:
    __slots__ = ("held", "parts", "patched", "patches", "shape", "terms", "working")

    def __init__(self, shape: Shape, dtype: AnyDType) -> None:
        self.shape, self.working = shape, dtype._compute
        self.terms: list[Record] = []
        self.parts: list[Record | None] | None = None  # for a node with several outputs
        self.patches: list[Patch] = []  # held back while they may yet tile the whole
        self.held = 0  # the elements that they keep in memory
        self.patched: Record | None = None  # a buffer of our own, with the patches added in place

    def add(self, grad: Record | Patch | Part) -> None:
        if isinstance(grad, Record):
            self._add_term(grad if grad._layout.shape == self.shape else sum_to(grad, self.shape))
        elif isinstance(grad, Part):
            self.parts = self.parts or [None] * grad.total
            self.parts[grad.number] = grad.values
        elif not self.held:
            self.patches, self.held = [grad], _elements_held(grad)
        elif mode.enabled:
            self._add_term(spread(grad.values, grad.region, self.shape))
        elif 0 not in grad.region.shape:
            self.patches.append(grad)
            self.held += _elements_held(grad)
            if self.held > prod(self.shape):
                self._add_patches()

    def total(self, dtype: AnyDType) -> Record:
        patches = self.patches
        if self.patched is None and len(patches) == 1:
            if self.held or not self.terms:
                self.terms.append(spread(patches[0].values, patches[0].region, self.shape))
        elif (
            self.patched is None
            and patches
            and (whole := joined_slices(patches, self.shape)) is not None
        ):
            self.terms.append(whole)
        elif self.held or self.patched is not None:
            self.terms.append(self._add_patches())
        total: Record = cast(self.terms[0], dtype) if len(self.terms) == 1 else self._sum(dtype)
        return total

    def _add_term(self, grad: Record) -> None:
        if len(self.terms) == _MOST_TERMS:
            self.terms = [self._sum(self.working)]
        self.terms.append(grad)

    def _sum(self, dtype: AnyDType) -> Record:
        return apply(_add_gradients, *self.terms, working=self.working, dtype=dtype)

    def _add_patches(self) -> Record:
        """In place, or n slices of one tensor would cost n tensors of its whole size."""
        if self.patched is None:
            self.patched = filled(self.patches[0].values, 0, self.shape, self.working)
        for values, region in self.patches:
            if 0 not in region.shape:
                part = alias(self.patched, region)
                store("backward", add, (part,), part, values)
        self.patches, self.held = [], 0
        return self.patched


# Most nodes get one gradient of their own shape, which needs no Accumulator.
Sums: TypeAlias = dict[Node, Record | Accumulator]


def add_gradient(sums: Sums, node: Node, grad: Record | Patch | Part) -> None:
    known = sums.get(node)
    if known is None and isinstance(grad, Record) and grad._layout.shape == node.shape:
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
