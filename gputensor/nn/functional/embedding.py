"""Embedding look-up."""

from gputensor.ops.indexing import gathering as ops
from gputensor.tensors import FloatTensor, IntTensor


def embedding(input: IntTensor, weight: FloatTensor, padding_idx: int | None = None) -> FloatTensor:
    """The row of `weight` (count, width) for each id in `input` (...), as (..., width).

    Ids have any Int dtype. One outside 0 to count - 1, a negative one included, is an
    `IndexRangeError`, which on a GPU comes at the next read. Row `padding_idx` is looked up like
    any other, but its gradient is zero. The gradients of a repeated id are added in a fixed order.
    """
    return ops.embedding(input, weight, padding_idx)
