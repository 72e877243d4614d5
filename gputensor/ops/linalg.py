"""Matrix factorisations: one op over LAPACK's routines, and their gradients.

Only an op's first result has a gradient, so a routine's results are stacked in one tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gputensor.backends import lapack
from gputensor.core.device import StandIn
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import Kind
from gputensor.core.errors import DTypeError, ShapeError, TraceError
from gputensor.core.layout import TensorSpec, spec_of
from gputensor.core.primitives import Lapack, MatrixRoutine
from gputensor.core.tensor import TensorImpl
from gputensor.core.tracing import tracing
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import flip
from gputensor.ops.indexing.joining import band, cat, triangle
from gputensor.ops.indexing.views import transpose
from gputensor.ops.matmul import matmul
from gputensor.ops.op import Op
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, ScalarOp, add, mul, neg, pick, sub


def check_matrices(op: str, a: TensorImpl, square: bool = False) -> None:
    checks.check_tensor(op, a, Kind.FLOAT)
    if a.dtype._compute is not a.dtype:
        raise DTypeError(f"{op}: needs f32 or f64, not {a.dtype}; convert it with float()")
    if len(a.shape) < 2 or (square and a.shape[-1] != a.shape[-2]):
        wanted = "square matrices" if square else "matrices"
        raise ShapeError(f"{op}: needs {wanted} in the last two dims, not shape {a.shape}")


def factor(op: str, routine: MatrixRoutine, a: R, *others: TensorImpl) -> R:
    check_matrices(op, a, square=routine in ("solve", "cholesky", "det", "slogdet", "eigh"))
    out: R = bind(Factor(op, routine), a, *others)
    return out


class Factor(Op):
    """A routine of the `Lapack` primitive. Its inputs have the same batch dims."""

    name: str
    routine: MatrixRoutine

    def infer(self, a: TensorImpl, *others: TensorImpl) -> TensorSpec:
        *batch, m, n = a.shape
        shapes = {
            "det": (1, 1), "slogdet": (2, 1), "qr": (m + n, n), "complement": (m, m - n),
            "eigh": (1 + n, n), "svd": (m + 1 + n, n), "pinv": (n, m), "pinvh": (n, n),
            "cholesky": (n, n),
        }  # fmt: skip
        shape = others[0].shape if self.routine == "solve" else (*batch, *shapes[self.routine])
        return spec_of(shape, a.dtype)

    def primitive(self, a: TensorImpl, *others: TensorImpl) -> Lapack | None:
        return Lapack(self.name, self.routine) if a.device.type == "cpu" else None

    def forward(self, *inputs: TensorImpl) -> Any:
        """On a GPU the work is cuSOLVER's, which no planner launches."""
        if tracing.tracer is not None:
            raise TraceError(
                f"gt.compile: {self.name} calls cuSOLVER, which a CUDA graph cannot hold; "
                "call it outside the compiled function"
            )
        out = self.allocate(self.infer(*inputs), inputs)
        if out.is_meta or 0 in out.shape or isinstance(out.device, StandIn):
            return out
        if out.device.type == "emulated":  # the CPU stands in for the GPU, as it does for kernels
            arrays = [to_numpy(self.name, x) for x in inputs]
            with np.errstate(all="ignore"):
                return upload(lapack.run(np, self.name, self.routine, *arrays), out.device)
        from gputensor.backends.cuda.runtimes import cusolver  # which imports CuPy

        cusolver.run(Lapack(self.name, self.routine), inputs, out)
        return out

    def save(self, out: TensorImpl, a: TensorImpl, *others: TensorImpl) -> Sequence[Any]:
        return out, a

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], out: TensorImpl, a: TensorImpl
    ) -> Sequence[TensorImpl | None]:
        op = f"the gradient of {self.name}"
        if self.routine == "solve":
            by_b = factor(op, "solve", transpose(a), grad)
            return apply(neg, matmul(by_b, transpose(out))) if needed[0] else None, by_b
        return _GRADIENTS[self.routine](op, grad, out, a), *[None] * (len(needed) - 1)


def identity_like(a: R) -> R:
    size = a.shape[-1]
    eye: R = band((size, size), 0, 0, a.dtype, a.device, a.is_meta)
    return views.broadcast_as(eye, (*a.shape[:-2], size, size))


def inverse(op: str, a: R) -> R:
    check_matrices(op, a, square=True)
    return factor(op, "solve", a, identity_like(a))


def solve(op: str, a: R, b: R) -> R:
    """For matrices b. The batch dims broadcast."""
    check_matrices(op, a, square=True)
    checks.check_same_dtype(op, a, b)
    if len(b.shape) < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{op}: matrices of shape {a.shape} cannot be solved for shape {b.shape}")
    batch = checks.broadcast_shapes(op, a.shape[:-2], b.shape[:-2])
    if batch and len(a.shape) == 2:  # one factorisation serves every column
        columns = transpose(b)
        flat = views.flatten(columns, 0, -2)
        solved = transpose(factor(op, "solve", a, transpose(flat)))
        return transpose(views.reshape(solved, columns.shape))
    return factor(op, "solve", *(views.broadcast_as(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def solve_triangle(op: str, a: R, b: R, upper: bool) -> R:
    """LU leaves an upper triangle as it is, so solving with one is back substitution."""
    if upper or len(b.shape) < 2:
        return solve(op, a, b)
    return flip(solve(op, flip(a, (-2, -1)), flip(b, -2)), -2)


def rows(packed: R, *counts: int) -> tuple[R, ...]:
    return tuple(views.split(packed, counts, -2))


def _chain(first: R, *others: R) -> R:
    for other in others:
        first = matmul(first, other)
    return first


def _mirrored(x: R) -> R:
    """The symmetric matrices with x's lower triangle."""
    return apply(add, triangle("tril", x, 0), transpose(triangle("tril", x, -1)))


def _antisymmetric(x: R) -> R:
    return apply(sub, x, transpose(x))


# 0 / 0 is 0, in its derivatives too: equal eigenvalues do no harm unless the loss tells their
# vectors apart, and then the gradient is not finite.
_ratio: ScalarOp = ScalarOp(
    "ratio",
    lambda x, gap: x / np.where((x == 0) & (gap == 0), np.ones_like(gap), gap),
    "scalar_math.divide({0}, tl.where(({0} == 0) & ({1} == 0), 1.0, {1}))",
    derivative=lambda g, y, x, gap: (_ratio(g, gap), -_ratio(g * y, gap)),
)


def _eigh_core(eye: Expr, by_value: Expr, turn: Expr, column: Expr, row: Expr) -> Expr:
    return pick(eye > 0, by_value, _ratio(0.5 * turn, column - row + eye))


def _svd_core(eye: Expr, by_value: Expr, left: Expr, right: Expr, column: Expr, row: Expr) -> Expr:
    apart = _ratio(left + right, column - row + eye) + _ratio(left - right, column + row + eye)
    return pick(eye > 0, by_value, 0.5 * apart)


def _cholesky_gradient(op: str, grad: R, lower: R, a: R) -> R:
    upper = transpose(lower)
    middle = apply(mul, _mirrored(matmul(upper, grad)), 0.5)
    return solve(op, upper, transpose(solve(op, upper, middle)))


def _det_gradient(op: str, grad: R, det: R, a: R) -> R:
    return apply(mul, apply(mul, grad, det), inverse(op, transpose(a)))


def _slogdet_gradient(op: str, grad: R, out: R, a: R) -> R:
    return apply(mul, rows(grad, 1, 1)[1], inverse(op, transpose(a)))


def _qr_gradient(op: str, grad: R, out: R, a: R) -> R:
    (q, r), (by_q, by_r) = rows(out, *a.shape[-2:]), rows(grad, *a.shape[-2:])
    middle = _mirrored(apply(sub, matmul(r, transpose(by_r)), matmul(transpose(by_q), q)))
    return transpose(solve(op, r, transpose(apply(add, by_q, matmul(q, middle)))))


def _complement_gradient(op: str, grad: R, out: R, a: R) -> R:
    """Any basis would do, so this follows the one that turns least."""
    return apply(neg, matmul(out, matmul(transpose(grad), a)))


def _eigh_gradient(op: str, grad: R, out: R, a: R) -> R:
    (w, v), (by_w, by_v) = rows(out, 1, a.shape[-1]), rows(grad, 1, a.shape[-1])
    turn = _antisymmetric(matmul(transpose(v), by_v))
    return _chain(v, apply(_eigh_core, identity_like(a), by_w, turn, w, transpose(w)), transpose(v))


def _svd_gradient(op: str, grad: R, out: R, a: R) -> R:
    m, n = a.shape[-2:]
    (u, s, vh), (by_u, by_s, by_vh) = rows(out, m, 1, n), rows(grad, m, 1, n)
    along_u = matmul(transpose(u), by_u)
    turns = _antisymmetric(along_u), _antisymmetric(matmul(vh, transpose(by_vh)))
    left = matmul(u, apply(_svd_core, identity_like(a), by_s, *turns, s, transpose(s)))
    if m > n:
        left = apply(add, left, apply(_ratio, apply(sub, by_u, matmul(u, along_u)), s))
    return matmul(left, vh)


def _pinv_gradient(op: str, grad: R, p: R, a: R) -> R:
    """Golub and Pereyra's, which holds while the rank stays the same. No product is (m, m)."""
    if a.shape[-2] < a.shape[-1]:
        return transpose(_pinv_gradient(op, transpose(grad), transpose(p), transpose(a)))
    pt, gt = transpose(p), transpose(grad)
    tall, wide = matmul(gt, matmul(p, pt)), matmul(pt, matmul(p, gt))
    total = apply(sub, apply(add, tall, wide), matmul(pt, matmul(grad, pt)))
    return apply(sub, total, apply(add, matmul(a, matmul(p, tall)), matmul(wide, matmul(p, a))))


_GRADIENTS: dict[str, Callable[..., TensorImpl]] = {
    "cholesky": _cholesky_gradient,
    "det": _det_gradient,
    "slogdet": _slogdet_gradient,
    "qr": _qr_gradient,
    "complement": _complement_gradient,
    "eigh": _eigh_gradient,
    "svd": _svd_gradient,
    "pinv": _pinv_gradient,
    "pinvh": _pinv_gradient,
}


def det(op: str, a: R) -> R:
    return views.reshape(factor(op, "det", a), a.shape[:-2])


def slogdet(op: str, a: R) -> tuple[R, R]:
    sign, size = (views.reshape(x, a.shape[:-2]) for x in rows(factor(op, "slogdet", a), 1, 1))
    return sign, size


def completed(op: str, columns: R) -> R:
    """Orthonormal columns, followed by as many more as make the matrices square."""
    if columns.shape[-1] == columns.shape[-2]:
        return columns
    return cat([columns, factor(op, "complement", columns)], -1)
