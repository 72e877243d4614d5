"""Attention that never holds all the scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from gputensor.core.primitives import Primitive

T = TypeVar("T")


@dataclass(frozen=True)
class AttentionForm:
    """Which of the optional inputs (mask, offset, ticket) there are, and how to compute."""

    masked: bool
    offset_on_device: bool
    drops: bool
    causal: bool
    allow_tf32: bool

    def optional(self, operands: Sequence[T]) -> tuple[list[T | None], Sequence[T]]:
        """Split the three optional inputs, each perhaps None, off the front of some operands."""
        rest = iter(operands)
        present = self.masked, self.offset_on_device, self.drops
        return [next(rest) if given else None for given in present], tuple(rest)


@dataclass(frozen=True)
class Attention(Primitive):
    """q, k, v, *optional; the scalars scale, offset, threshold and gain -> out, statistics.

    - q (batch, heads, queries, d), k (batch, groups, keys, d) and v (batch, groups, keys, e) give
      out (batch, heads, queries, e), of any strides. Each run of heads / groups heads is a group.
    - The scale is positive. The mask (batch, heads, queries, keys) is Bool, true where a key is
      seen, or is added to the scaled scores. A query that sees no key gives 0.
    - If causal, query i sees keys up to i + offset, and keys that no query sees are not read. A
      rank-0 Int offset of any value replaces the scalar one, which is from -queries to keys.
    - Weights are dropped as by `Dropout` on (batch, heads, queries, keys rounded up to 16).
    - statistics (2, batch, heads, queries), in the dtype of computation, is whatever the backend
      needs to compute the weights again.
    """

    form: AttentionForm


@dataclass(frozen=True)
class AttentionBackward(Primitive):
    """q, k, v, *optional, out, statistics, grad; the same scalars -> the gradients of q, k and v.

    They may have any strides.
    """

    form: AttentionForm
