"""Linear algebra, as in `torch.linalg`. Matrices are the last two dims, and the rest a batch."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import ArgumentError, LinAlgError, ShapeError
from gputensor.ops import checks, linalg, reductions
from gputensor.ops.autocast import autocast
from gputensor.ops.checks import Dims
from gputensor.ops.indexing.joining import cat
from gputensor.ops.pointwise.elementwise import filled
from gputensor.ops.precision import lowered
from gputensor.tensors import products
from gputensor.tensors.function_forms import matmul
from gputensor.tensors.kinds import FloatTensor, IntTensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

Order = float | Literal["fro", "nuc"]
Tolerance = float | FloatTensor | None


class QR(NamedTuple):
    Q: FloatTensor
    R: FloatTensor


class Eigh(NamedTuple):
    eigenvalues: FloatTensor
    eigenvectors: FloatTensor


class SVD(NamedTuple):
    U: FloatTensor
    S: FloatTensor
    Vh: FloatTensor


class Slogdet(NamedTuple):
    sign: FloatTensor
    logabsdet: FloatTensor


def solve(A: FloatTensor, B: FloatTensor, *, left: bool = True) -> FloatTensor:
    """The X for which A @ X = B, or X @ A = B unless `left`. B may be a vector for each matrix."""
    linalg.check_matrices("solve", A, square=True)
    checks.check_same_dtype("solve", A, B)
    if not left:
        return linalg.solve("solve", A.mT, B.mT).mT
    if len(B.shape) == 1 or B.shape == A.shape[:-1]:
        return linalg.solve("solve", A, B.unsqueeze(-1)).squeeze(-1)
    return linalg.solve("solve", A, B)


def solve_triangular(
    A: FloatTensor, B: FloatTensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> FloatTensor:
    """`solve` that reads one triangle of A, with ones for its diagonal if `unitriangular`."""
    op = "solve_triangular"
    linalg.check_matrices(op, A, square=True)
    linalg.check_matrices(op, B)
    A = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    A = A + linalg.identity_like(A) if unitriangular else A
    if left:
        return linalg.solve_triangle(op, A, B, upper)
    return linalg.solve_triangle(op, A.mT, B.mT, not upper).mT


def inv(A: FloatTensor) -> FloatTensor:
    """The inverse. To multiply by it, `solve` is quicker and more accurate."""
    return linalg.inverse("inv", A)


def det(A: FloatTensor) -> FloatTensor:
    """The determinant. Its gradient needs A to be invertible."""
    return linalg.det("det", A)


def slogdet(A: FloatTensor) -> Slogdet:
    """The determinant's sign, and the logarithm of its size."""
    return Slogdet(*linalg.slogdet("slogdet", A))


def cholesky(A: FloatTensor, *, upper: bool = False) -> FloatTensor:
    """The lower triangle L for which L @ L.mT = A, or its transpose if `upper`."""
    linalg.check_matrices("cholesky", A, square=True)
    return cholesky(A.mT).mT if upper else linalg.factor("cholesky", "cholesky", A)


@autocast(enabled=False)
def qr(A: FloatTensor, mode: Literal["reduced", "complete", "r"] = "reduced") -> QR:
    """Orthonormal columns Q and an upper triangle R. Q is square if complete, and empty for "r"."""
    linalg.check_matrices("qr", A)
    checks.check_choice("qr", "mode", mode, ("reduced", "complete", "r"))
    *batch, m, n = A.shape
    k = min(m, n)
    Q, R = linalg.rows(linalg.factor("qr", "qr", A[..., :k]), m, k)
    if n > m:
        R = cat([R, Q.mT @ A[..., k:]], -1)
    elif mode == "complete":
        Q, R = linalg.completed("qr", Q), cat([R, filled(R, 0, (*batch, m - k, n))], -2)
    return QR(filled(Q, 0, (0,)) if mode == "r" else Q.copy(), R.copy())


def eigh(A: FloatTensor, UPLO: Literal["L", "U"] = "L") -> Eigh:
    """The ascending eigenvalues of symmetric matrices, and their eigenvectors as columns."""
    linalg.check_matrices("eigh", A, square=True)
    checks.check_choice("eigh", "UPLO", UPLO, ("L", "U"))
    packed = linalg.factor("eigh", "eigh", A if UPLO == "L" else A.mT)
    return Eigh(packed[..., 0, :].copy(), packed[..., 1:, :].copy())


def eigvalsh(A: FloatTensor, UPLO: Literal["L", "U"] = "L") -> FloatTensor:
    """The eigenvalues of `eigh`."""
    return eigh(A, UPLO).eigenvalues


def svd(A: FloatTensor, full_matrices: bool = True) -> SVD:
    """U, the descending singular values S, and Vh. U and Vh are square if `full_matrices`."""
    linalg.check_matrices("svd", A)
    m, n = A.shape[-2:]
    if m < n:
        V, S, Uh = svd(A.mT, full_matrices)
        return SVD(Uh.mT, S, V.mT)
    U, S, Vh = (x.copy() for x in linalg.rows(linalg.factor("svd", "svd", A), m, 1, n))
    return SVD(linalg.completed("svd", U) if full_matrices else U, S.squeeze(-2), Vh)


def svdvals(A: FloatTensor) -> FloatTensor:
    """The singular values, descending."""
    return svd(A, full_matrices=False).S


def _tolerances(
    op: str, A: FloatTensor, atol: Tolerance, rtol: Tolerance, hermitian: bool
) -> list[FloatTensor]:
    """Each matrix's atol and rtol, of shape (1, 1)."""
    linalg.check_matrices(op, A, square=hermitian)

    def as_tensor(x: float | FloatTensor) -> FloatTensor:
        if isinstance(x, FloatTensor):
            return x.cast_float(A.dtype)
        return filled(A, checks.as_scalar(op, A.dtype, x), ())

    atol = as_tensor(0 if atol is None else atol)
    default = float(np.finfo(A.dtype._numpy).eps) * max(A.shape[-2:])
    rtol = (atol > 0).pick(0, as_tensor(default)) if rtol is None else as_tensor(rtol)
    return [x.detach().broadcast_as(A.shape[:-2])[..., None, None] for x in (atol, rtol)]


def pinv(
    A: FloatTensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> FloatTensor:
    """The pseudoinverse, without the singular values that `matrix_rank` would not count."""
    if rcond is not None and rtol is not None:
        raise ArgumentError("pinv: rcond is another name for rtol; give one of them")
    tolerances = _tolerances("pinv", A, atol, rtol if rcond is None else rcond, hermitian)
    return linalg.factor("pinv", "pinvh" if hermitian else "pinv", A, *tolerances)


def matrix_rank(
    A: FloatTensor, *, atol: Tolerance = None, rtol: Tolerance = None, hermitian: bool = False
) -> IntTensor:
    """How many singular values exceed both atol, and rtol times the greatest.

    With neither given, rtol is the dtype's epsilon times the longer side.
    """
    atol, rtol = _tolerances("matrix_rank", A, atol, rtol, hermitian)
    A = A.tril() + A.tril(-1).mT if hermitian else A
    S = svdvals(A.detach()).unsqueeze(-2)
    return ((atol < S) & (rtol * S[..., :1] < S)).cast_int().sum((-2, -1))


def matrix_power(A: FloatTensor, n: int) -> FloatTensor:
    """A multiplied by itself n times. A negative n takes the inverse."""
    return products.matrix_power(A, n)


def multi_dot(tensors: Sequence[FloatTensor]) -> FloatTensor:
    """The product of a chain of matrices, in the cheapest order. Its ends may be vectors."""
    if len(tensors) < 2:
        raise ArgumentError("multi_dot: needs at least two tensors")
    for place, x in enumerate(tensors):
        checks.check_tensor("multi_dot", x, what="each item")
        if len(x.shape) not in ((1, 2) if place in (0, len(tensors) - 1) else (2,)):
            raise ShapeError(f"multi_dot: tensor {place} has shape {x.shape}, and is no matrix")
    ends = math.prod(tensors[0].shape[:-1]), math.prod(tensors[-1].shape[1:])
    sizes = [ends[0], *(x.shape[0] for x in tensors[1:]), ends[1]]
    best = {(i, i + 1): (0, 0) for i in range(len(tensors))}  # a run's cost, and where to cut it
    for length in range(2, len(sizes)):
        for i, j in zip(range(len(sizes)), range(length, len(sizes))):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )

    def product(i: int, j: int) -> FloatTensor:
        cut = best[i, j][1]
        return product(i, cut) @ product(cut, j) if cut else tensors[i]

    return product(0, len(tensors))


def _floats(op: str, x: FloatTensor, dtype: DTypeLike | None) -> FloatTensor:
    checks.check_tensor(op, x, Kind.FLOAT)
    return x if dtype is None else x.cast_float(dtype)


def vector_norm(
    x: FloatTensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> FloatTensor:
    """(Σ |x|^ord)^(1/ord) over `dim`. Order 0 counts the nonzero, and ±inf takes an extreme."""
    return _floats("vector_norm", x, dtype).norm(ord, dim, keepdim)


def matrix_norm(
    A: FloatTensor,
    ord: Order = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> FloatTensor:
    """The "fro" or "nuc" norm, or the one that the vector norm ±1, ±2 or ±inf induces."""
    op = "matrix_norm"
    A = _floats(op, A, dtype)
    if len(checks.as_dims(op, A, dim)) != 2:
        raise ShapeError(f"{op}: needs two dims of shape {A.shape}, not {dim}")
    if ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ArgumentError(f"{op}: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    if ord == "fro":
        return A.norm(2, dim, keepdim)
    pair = [checks.as_dim(op, A, d) for d in dim]
    moved = A.permute([d for d in range(A.ndim) if d not in pair] + pair)
    if ord == "nuc":
        out = svdvals(moved).sum(-1)
    else:
        sizes = svdvals(moved) if abs(ord) == 2 else moved.abs().sum(-2 if abs(ord) == 1 else -1)
        out = sizes.sum(-1) if ord > 0 and not sizes.shape[-1] else _extreme(sizes, ord)
    return out.reshape(reductions.reduced_shapes(A.shape, tuple(pair))[bool(keepdim)])


def _extreme(sizes: FloatTensor, ord: float) -> FloatTensor:
    return sizes.max(-1) if ord > 0 else sizes.min(-1)


def norm(
    A: FloatTensor,
    ord: Order | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> FloatTensor:
    """`matrix_norm` over two dims, and `vector_norm` over one. By default, √Σ x² over any."""
    checks.check_tensor("norm", A)
    if ord is None:
        return vector_norm(A, 2, dim, keepdim, dtype=dtype)
    dims = tuple(range(A.ndim)) if dim is None else checks.as_ints("norm", "dim", dim)
    if len(dims) == 1 and not isinstance(ord, str):
        return vector_norm(A, ord, dims, keepdim, dtype=dtype)
    return matrix_norm(A, ord, dims, keepdim, dtype=dtype)


def cond(A: FloatTensor, p: Order | None = None) -> FloatTensor:
    """The condition number in a `matrix_norm`, by default the 2-norm."""
    if p is None or p in (2, -2):
        S = svdvals(A)
        if not S.shape[-1]:
            return S.sum(-1)
        return S[..., -1] / S[..., 0] if p == -2 else S[..., 0] / S[..., -1]
    return matrix_norm(A, p) * matrix_norm(linalg.inverse("cond", A), p)


def cross(input: FloatTensor, other: FloatTensor, *, dim: int = -1) -> FloatTensor:
    """The cross products of the 3-vectors along a dim."""
    checks.check_tensor("cross", input)
    return input.cross(other, dim)


def vecdot(x: FloatTensor, y: FloatTensor, *, dim: int = -1) -> FloatTensor:
    """The dot products of the vectors along a dim."""
    x, y = lowered(x), lowered(y)
    checks.check_tensor("vecdot", x)
    checks.check_same_dtype("vecdot", x, y)
    wide: Any = x.dtype._compute
    return (x.cast(wide) * y.cast(wide)).sum(dim).cast(x.dtype)  # type: ignore[no-any-return]


def diagonal(A: FloatTensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> FloatTensor:
    """`A.diagonal`, of the last two dims by default."""
    checks.check_tensor("diagonal", A)
    return A.diagonal(offset, dim1, dim2)


def vander(x: FloatTensor, *, N: int | None = None) -> FloatTensor:
    """Powers 0 to N - 1 of each element, in a new last dim. N is by default x's last size."""
    checks.check_tensor("vander", x)
    x = x if x.shape else x.unsqueeze(0)
    count = checks.as_size("vander", "N", x.shape[-1] if N is None else N, 1)
    powers = x.unsqueeze(-1).broadcast_as((*x.shape, count - 1)).cumprod(-1)
    return cat([filled(powers, 1, (*x.shape, 1)), powers], -1)


def tensorinv(A: FloatTensor, ind: int = 2) -> FloatTensor:
    """The inverse of A as a matrix whose rows are its first `ind` dims."""
    checks.check_tensor("tensorinv", A)
    ind = checks.as_count("tensorinv", "ind", ind, 1)
    first, last = A.shape[:ind], A.shape[ind:]
    matrix = A.reshape(math.prod(first), math.prod(last))
    return linalg.inverse("tensorinv", matrix).reshape(last + first)


def tensorsolve(A: FloatTensor, B: FloatTensor, dims: Sequence[int] | None = None) -> FloatTensor:
    """The X for which tensordot(A, X, X.ndim) = B, once A's `dims` are moved to its end."""
    checks.check_tensor("tensorsolve", A)
    checks.check_same_dtype("tensorsolve", A, B)
    moved = [checks.as_dim("tensorsolve", A, d) for d in dims or ()]
    A = A.permute([d for d in range(A.ndim) if d not in moved] + moved)
    first, last = A.shape[: B.ndim], A.shape[B.ndim :]
    matrix = A.reshape(math.prod(first), math.prod(last))
    return linalg.solve("tensorsolve", matrix, B.reshape(B.numel(), 1)).reshape(last)
