"""Adds up the gradients that reach one node, rounding only once."""

from functools import reduce

from gputensor.core.dtypes import AnyDType
from gputensor.core.grad_mode import mode
from gputensor.core.graph import Part, Patch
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


class Accumulator:
    __slots__ = ("first_patch", "parts", "patched", "shape", "terms", "working")

    def __init__(self, shape: Shape, dtype: AnyDType) -> None:
        self.shape, self.working = shape, dtype._compute
        self.terms: list[Record] = []
        self.parts: list[Record | None] | None = None  # for a node with several outputs
        self.first_patch: Patch | None = None
        self.patched: Record | None = None  # a buffer of our own, with the patches added in place

    def add(self, grad: Record | Patch | Part) -> None:
        if isinstance(grad, Part):
            self.parts = self.parts or [None] * grad.total
            self.parts[grad.number] = grad.values
        elif not isinstance(grad, Patch):
            self._add_term(grad if grad._layout.shape == self.shape else sum_to(grad, self.shape))
        elif self.first_patch is None or 0 in self.first_patch.region.shape:
            self.first_patch = grad
        elif mode.enabled:
            self._add_term(spread(grad.values, grad.region, self.shape))
        elif 0 not in grad.region.shape:
            # In place, or n slices of one tensor would cost n tensors of its whole size.
            if self.patched is None:
                self.patched = filled(grad.values, 0, self.shape, self.working)
            self._add_in_place(self.patched, grad)

    def total(self, dtype: AnyDType) -> Record:
        patch = self.first_patch
        if patch is not None and self.patched is not None:
            self._add_in_place(self.patched, patch)
            self.terms.append(self.patched)
        elif patch is not None and (0 not in patch.region.shape or not self.terms):
            self.terms.append(spread(patch.values, patch.region, self.shape))
        total: Record = cast(self.terms[0], dtype) if len(self.terms) == 1 else self._sum(dtype)
        return total

    def _add_term(self, grad: Record) -> None:
        if len(self.terms) == _MOST_TERMS:
            self.terms = [self._sum(self.working)]
        self.terms.append(grad)

    def _sum(self, dtype: AnyDType) -> Record:
        return apply(_add_gradients, *self.terms, working=self.working, dtype=dtype)

    @staticmethod
    def _add_in_place(buffer: Record, patch: Patch) -> None:
        region = alias(buffer, patch.region)
        store("backward", add, (region,), region, patch.values)
