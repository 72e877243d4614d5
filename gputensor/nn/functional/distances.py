"""Lengths of vectors, and distances and angles between them."""

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.nn.functional.windows import counting
from gputensor.ops.checks import Dims, as_dim, broadcast_shapes, check_same_dtype, check_tensor
from gputensor.ops.pointwise.elementwise import upcast
from gputensor.ops.precision import in_f32
from gputensor.tensors import FloatTensor


def _length(x: FloatTensor, p: float, dim: Dims, keepdim: bool = False) -> FloatTensor:
    if p > 0:
        return x.norm(p, dim, keepdim)
    if p == 0:
        return x.abs().sign().sum(dim, keepdim)
    return 1 / (1 / x).norm(-p, dim, keepdim)


@in_f32
def normalize(input: FloatTensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> FloatTensor:
    """x / max(‖x‖ₚ, eps), with the norm along `dim`."""
    check_tensor("normalize", input, Kind.FLOAT)
    wide = upcast(input)
    return (wide / _length(wide, p, dim, True).clamp(eps)).cast_float(input.dtype)


@in_f32
def cosine_similarity(
    x1: FloatTensor, x2: FloatTensor, dim: int = 1, eps: float = 1e-8
) -> FloatTensor:
    """The dot product along `dim` of the two, broadcast and then each `normalize`d."""
    op = "cosine_similarity"
    check_tensor(op, x1, Kind.FLOAT)
    check_same_dtype(op, x1, x2)
    shape = broadcast_shapes(op, x1.shape, x2.shape)
    dim = as_dim(op, x1, dim, len(shape) or 1)

    def unit(x: FloatTensor) -> FloatTensor:
        # Only `dim` is broadcast first, so that all pairs of two sets take each length once.
        own = (*[1] * (len(shape) - x.rank), *x.shape)
        wide = upcast(x).broadcast_as((*own[:dim], *shape[dim : dim + 1], *own[dim + 1 :]))
        return normalize(wide, 2, dim, eps)

    return (unit(x1) * unit(x2)).sum(dim).cast_float(x1.dtype)


@in_f32
def pairwise_distance(
    x1: FloatTensor, x2: FloatTensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> FloatTensor:
    """‖x1 - x2 + eps‖ₚ along the last dim."""
    check_tensor("pairwise_distance", x1, Kind.FLOAT)
    check_same_dtype("pairwise_distance", x1, x2)
    return _length(upcast(x1) - upcast(x2) + eps, p, -1, keepdim).cast_float(x1.dtype)


@in_f32
def pdist(input: FloatTensor, p: float = 2.0) -> FloatTensor:
    """The distances between the rows i < j of a matrix, ordered by i and then by j."""
    check_tensor("pdist", input, Kind.FLOAT)
    if input.rank != 2:
        raise ShapeError(f"pdist: needs a matrix, not shape {input.shape}")
    rows = input.shape[0]
    pairs, first = counting((rows * (rows - 1) // 2,), input), counting((rows,), input)
    starts = first * (2 * rows - first - 1) // 2
    # A mark where each row's pairs begin, summed, numbers the rows without asking the host.
    begins = starts[1 : max(rows - 1, 1)]
    i = pairs.zeros_like().index_add(begins, begins.ones_like(), 0).cumsum(0)
    j = pairs - starts.index_select(i, 0) + i + 1
    return pairwise_distance(input.index_select(i, 0), input.index_select(j, 0), p, 0.0)
