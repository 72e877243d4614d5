"""Sums, means and maxima of embeddings, with PyTorch's arguments."""

import math
from typing import Any, Literal

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, Kind, i64
from gputensor.core.errors import ArgumentError, Error, IndexRangeError, ShapeError
from gputensor.nn import functional as F
from gputensor.nn import init
from gputensor.nn.module import Module
from gputensor.nn.parameter import unwritten
from gputensor.ops import checks
from gputensor.ops.indexing.gathering import as_padding_row, index_add
from gputensor.ops.indexing.joining import cat, positions
from gputensor.ops.pointwise.elementwise import apply, cast, filled, upcast
from gputensor.ops.pointwise.expression import Expr, checked, eq
from gputensor.tensors import FloatTensor, IntTensor

_OP = "EmbeddingBag"


class EmbeddingBag(Module):
    """Looks ids up, and gives the sum, mean or maximum of each bag of them. An empty bag gives 0.

    A bag is a row of a matrix of ids, or the ids of a vector from one of `offsets` to the next.
    With `include_last_offset`, the last offset ends a bag and begins none. Ids that equal
    `padding_idx` are left out. It holds every id's embedding at once.
    """

    weight: FloatTensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        checks.check_choice(_OP, "mode", mode, ("sum", "mean", "max"))
        self.weight = unwritten(_OP, (num_embeddings, embedding_dim), device, dtype)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = as_padding_row(_OP, padding_idx, num_embeddings)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(
        self,
        input: IntTensor,
        offsets: IntTensor | None = None,
        per_sample_weights: FloatTensor | None = None,
    ) -> FloatTensor:
        rows = upcast(F.embedding(input, self.weight))
        if input.rank != (2 if offsets is None else 1):
            raise ShapeError(
                f"{_OP}: needs a matrix of ids, or a vector with offsets, not shape {input.shape}"
            )
        if per_sample_weights is not None:
            if self.mode != "sum":
                raise ArgumentError(f"{_OP}: per_sample_weights needs mode='sum'")
            checks.check_parameter(_OP, self.weight, per_sample_weights, "a weight", input.shape)
            rows = rows * upcast(per_sample_weights)[..., None]
        kept = (input.cast(i64) != (-1 if self.padding_idx is None else self.padding_idx))[
            ..., None
        ]
        if self.mode == "max":
            if offsets is not None:
                raise ArgumentError(
                    f"{_OP}: mode='max' takes no offsets; pass a matrix, padded with padding_idx"
                )
            out = kept.any(1).pick(kept.pick(rows, -math.inf).max(1), 0.0)
        else:
            bags = None if offsets is None else self._bags(offsets, input)
            out = _sums(kept.pick(rows, 0.0), bags)
            if self.mode == "mean":
                out = out / _sums(cast(kept, rows.dtype), bags).clamp(min=1)
        result: FloatTensor = cast(out, self.weight.dtype)
        return result

    def _bags(self, offsets: IntTensor, ids: IntTensor) -> tuple[Any, int, int]:
        """Each id's bag, the number of bags, and how many of those are results."""
        checks.check_tensor(_OP, offsets, Kind.INT, "offsets")
        if offsets.rank != 1 or not len(offsets):
            raise ShapeError(f"{_OP}: offsets must be a vector of starts, not {offsets.shape}")
        starts: Any = offsets.cast(i64)
        before = cat([filled(starts, 0, (1,)), starts[:-1]])
        starts = apply(_ordered, starts, before, positions(starts.shape, starts), len(ids))
        begun = index_add(filled(starts, 0, (len(ids) + 1,)), starts, filled(starts, 1), 0)
        return begun.cumsum(0)[:-1] - 1, len(starts), len(starts) - self.include_last_offset

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}"


def _bad_offset(op: str, offset: int, count: int) -> Error:
    return IndexRangeError(
        f"{_OP}: offsets must begin at 0 and rise to at most {count}, but one is {offset}"
    )


def _ordered(start: Expr, before: Expr, place: Expr, count: Expr) -> Expr:
    bad = (start < before) | (start > count) | (eq(place, 0) & (start > 0))
    return checked(start, bad, _bad_offset, start, count)


def _sums(rows: FloatTensor, bags: tuple[Any, int, int] | None) -> FloatTensor:
    if bags is None:
        return rows.sum(1)
    owners, count, wanted = bags
    return index_add(filled(rows, 0, (count, rows.shape[1])), owners, rows, 0)[:wanted]
