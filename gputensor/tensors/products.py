"""PyTorch's named products, all of which are `@` or `*`, and methods of square matrices."""

from __future__ import annotations

from typing import Self

from gputensor.core.dtypes import Scalar
from gputensor.core.errors import ShapeError
from gputensor.core.grad_mode import uncast
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks, linalg
from gputensor.ops.autocast import autocast
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.joining import cat
from gputensor.ops.matmul import einsum, matmul
from gputensor.ops.pointwise.elementwise import apply, copy
from gputensor.ops.pointwise.expression import Expr, eq, mul, pick
from gputensor.ops.precision import in_common_dtype, lowered
from gputensor.ops.reductions import reduce


def _check_ranks(op: str, a: TensorImpl, b: TensorImpl, ranks: tuple[int, int]) -> None:
    checks.check_tensor(op, a)
    checks.check_same_or_autocast(op, a, b)
    if (len(a.shape), len(b.shape)) != ranks or (ranks[0] == 3 and a.shape[0] != b.shape[0]):
        batch = " and one batch size" if ranks[0] == 3 else ""
        raise ShapeError(
            f"{op}: needs ranks {ranks[0]} and {ranks[1]}{batch}, not shapes {a.shape} and "
            f"{b.shape}; `@` and `*` broadcast"
        )


def _product(op: str, a: R, b: R, ranks: tuple[int, int]) -> R:
    _check_ranks(op, a, b, ranks)
    return matmul(a, b)


def _outer(op: str, a: R, b: R) -> R:
    _check_ranks(op, a, b, (1, 1))
    return apply(mul, views.unsqueeze(a, 1), b)


def _scaled_sum(x: Expr, product: Expr, beta: Expr, alpha: Expr) -> Expr:
    return pick(eq(beta, 0), 0, x) * beta + product * alpha


def _added(op: str, x: R, product: R, beta: Scalar, alpha: Scalar) -> R:
    x, product = lowered(x), lowered(product)
    checks.check_same_dtype(op, x, product)
    checks.check_broadcasts_to(op, x.shape, product.shape)
    return apply(
        _scaled_sum, x, product, *(checks.as_scalar(op, x.dtype, n) for n in (beta, alpha))
    )


def _determinant(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    return a * d - b * c


def _signed_log(sign: Expr, size: Expr) -> Expr:
    return size + pick(sign < 0, float("nan"), 0)


@autocast(enabled=False)
def matrix_power(a: R, n: int) -> R:
    op = "matrix_power"
    checks.check_tensor(op, a)
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{op}: needs square matrices in the last two dims, not shape {a.shape}")
    n = checks.as_int(op, "n", n)
    if n == 0:
        return copy(linalg.identity_like(a))
    out = base = linalg.inverse(op, a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        out = matmul(out, out)
        out = matmul(out, base) if bit == "1" else out
    return copy(out) if out is a else out


class Products(TensorImpl):
    """In `addmm` and its kin x broadcasts to the product, and is not read if beta is 0."""

    __slots__ = ()

    def mm(self, mat2: Self) -> Self:
        """`@` of two matrices."""
        return _product("mm", self, mat2, (2, 2))

    def bmm(self, mat2: Self) -> Self:
        """`@` of two batches of matrices."""
        return _product("bmm", self, mat2, (3, 3))

    def mv(self, vec: Self) -> Self:
        """`@` of a matrix and a vector."""
        return _product("mv", self, vec, (2, 1))

    @in_common_dtype
    def dot(self, other: Self) -> Self:
        """`@` of two vectors."""
        return _product("dot", self, other, (1, 1))

    @in_common_dtype
    def outer(self, vec2: Self) -> Self:
        """The matrix of x[i] · vec2[j]."""
        return _outer("outer", self, vec2)

    @in_common_dtype
    def inner(self, other: Self) -> Self:
        """The dot product of each of x's last-dim vectors with each of other's."""
        checks.check_same_dtype("inner", self, other)
        if not self.shape or not other.shape:
            return apply(mul, self, other)
        rows = views.flatten(views.unsqueeze(other, 0), 0, -2)
        shape = self.shape[:-1] + other.shape[:-1]
        return views.reshape(matmul(self, views.transpose(rows)), shape)

    @in_common_dtype
    def kron(self, other: Self) -> Self:
        """The Kronecker product: a copy of other for each element of x, scaled by it."""
        checks.check_same_dtype("kron", self, other)
        rank = max(len(self.shape), len(other.shape))
        outer, inner = ((1,) * (rank - len(x.shape)) + x.shape for x in (self, other))
        a = views.reshape(self, [n for size in outer for n in (size, 1)])
        b = views.reshape(other, [n for size in inner for n in (1, size)])
        return views.reshape(apply(mul, a, b), [m * n for m, n in zip(outer, inner)])

    @in_common_dtype
    def cross(self, other: Self, dim: int | None = None) -> Self:
        """The cross products of the 3-vectors along a dim: by default the first of size 3."""
        checks.check_same_dtype("cross", self, other)
        if dim is None:
            dim = self.shape.index(3) if 3 in self.shape else -1
        dim = checks.as_dim("cross", self, dim)
        if len(self.shape) != len(other.shape) or (self.shape[dim], other.shape[dim]) != (3, 3):
            raise ShapeError(
                f"cross: shapes {self.shape} and {other.shape} need one rank, and 3 in dim {dim}"
            )
        a, b = (views.slices("cross", x, dim) for x in (self, other))
        pairs = (1, 2), (2, 0), (0, 1)
        return cat([apply(_determinant, a[i], a[j], b[i], b[j]) for i, j in pairs], dim)

    @uncast
    def trace(self) -> Self:
        """The sum of a matrix's diagonal. Ints give i64."""
        if len(self.shape) != 2:
            raise ShapeError(f"trace: needs a matrix, not shape {self.shape}; use diagonal()")
        side = min(self.shape)
        square = views.narrow(views.narrow(self, 0, 0, side), 1, 0, side)
        return reduce("sum", einsum("ii->i", [square]))

    def addmm(self, mat1: Self, mat2: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · x + alpha · mat1.mm(mat2)."""
        return _added("addmm", self, _product("addmm", mat1, mat2, (2, 2)), beta, alpha)

    def addmv(self, mat: Self, vec: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · x + alpha · mat.mv(vec)."""
        return _added("addmv", self, _product("addmv", mat, vec, (2, 1)), beta, alpha)

    def addr(self, vec1: Self, vec2: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · x + alpha · vec1.outer(vec2)."""
        return _added("addr", self, _outer("addr", vec1, vec2), beta, alpha)

    def baddbmm(self, batch1: Self, batch2: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · x + alpha · batch1.bmm(batch2)."""
        return _added("baddbmm", self, _product("baddbmm", batch1, batch2, (3, 3)), beta, alpha)

    def addbmm(self, batch1: Self, batch2: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · x + alpha · batch1.bmm(batch2).sum(0)."""
        _check_ranks("addbmm", batch1, batch2, (3, 3))
        rows = views.flatten(views.transpose(batch1, 0, 1), 1)
        return _added("addbmm", self, matmul(rows, views.flatten(batch2, 0, 1)), beta, alpha)


class SquareMatrices(TensorImpl):
    __slots__ = ()

    def inverse(self) -> Self:
        """`gt.linalg.inv`."""
        return linalg.inverse("inverse", self)

    def det(self) -> Self:
        """`gt.linalg.det`."""
        return linalg.det("det", self)

    def logdet(self) -> Self:
        """ln `det`, without overflow. It is NaN where that is negative."""
        return apply(_signed_log, *linalg.slogdet("logdet", self))
