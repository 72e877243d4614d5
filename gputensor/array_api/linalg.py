"""The standard's linear algebra extension: `gt.linalg`, with the standard's keywords."""

from typing import Any

from gputensor import linalg
from gputensor.array_api import functions
from gputensor.array_api.promotion import promoted
from gputensor.core.dtypes import AnyDType
from gputensor.ops.checks import Dims
from gputensor.ops.linalg import solve as solve_matrices

cholesky, det, diagonal, eigh = linalg.cholesky, linalg.det, linalg.diagonal, linalg.eigh
eigvalsh, inv, pinv, qr = linalg.eigvalsh, linalg.inv, linalg.pinv, linalg.qr
matrix_power, matrix_rank = linalg.matrix_power, linalg.matrix_rank
slogdet, svd, svdvals = linalg.slogdet, linalg.svd, linalg.svdvals
matmul, matrix_transpose = functions.matmul, functions.matrix_transpose
tensordot, vecdot = functions.tensordot, functions.vecdot


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = functions.broadcast_arrays(*promoted(x1, x2))
    return a.cross(b, axis)


def outer(x1: Any, x2: Any, /) -> Any:
    a, b = promoted(x1, x2)
    return a.outer(b)


def solve(x1: Any, x2: Any, /) -> Any:
    """Only a tensor of rank 1 is taken for a vector."""
    a, b = promoted(x1, x2)
    return linalg.solve(a, b) if b.ndim == 1 else solve_matrices("solve", a, b)


def trace(x: Any, /, *, offset: int = 0, dtype: AnyDType | None = None) -> Any:
    return functions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: linalg.Order = "fro") -> Any:
    return linalg.matrix_norm(x, ord, keepdim=keepdims)


def vector_norm(x: Any, /, *, axis: Dims = None, keepdims: bool = False, ord: float = 2) -> Any:
    x, axis, keepdims = functions.with_axis(x, axis, keepdims)
    return linalg.vector_norm(x, ord, axis, keepdims)
