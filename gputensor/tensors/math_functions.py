"""PyTorch's searches, statistics and products that are functions only."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from gputensor.core.dtypes import DTypeLike, Kind, f64, i32, i64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.grad_mode import uncast
from gputensor.ops import checks, linalg, reductions
from gputensor.ops.autocast import autocast
from gputensor.ops.checks import Dims
from gputensor.ops.matmul import einsum
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, filled, upcast
from gputensor.ops.precision import in_common_dtype, in_f32
from gputensor.tensors import products
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.searching import search
from gputensor.tensors.statistics import all_if_empty

N = TypeVar("N", FloatTensor, IntTensor)


def _beside(op: str, x: Tensor, other: Any) -> Any:
    """A tensor of x's dtype, from one or from a number."""
    checks.check_tensor(op, x)
    other = checks.as_operand(op, x, other)
    return other if isinstance(other, Tensor) else filled(x, other, ())


def searchsorted(
    sorted_sequence: N,
    input: N | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
    sorter: IntTensor | None = None,
) -> IntTensor:
    """Where each value would go in ascending rows: before its equals, or after them if `right`.

    One row serves all the values, or else each row has its own. `sorter` is the `argsort` of
    rows that are not in order.
    """
    op, rows = "searchsorted", sorted_sequence
    values = _beside(op, rows, input)
    if side is not None:
        checks.check_choice(op, "side", side, ("right",) if right else ("left", "right"))
    is_shared = len(rows.shape) == 1
    if not (is_shared or (rows.shape and rows.shape[:-1] == values.shape[:-1])):
        raise ShapeError(f"{op}: shapes {rows.shape} and {values.shape} may differ only in dim -1")
    if sorter is not None:
        checks.check_tensor(op, sorter, Kind.INT, "sorter")
        checks.check_same_shape(op, rows, sorter, "sorter is the argsort of the rows")
        rows = rows.gather(sorter, -1)
    found = search(rows, values.flatten() if is_shared else values, right or side == "right")
    out: IntTensor = found.reshape(values.shape).cast(i32 if out_int32 else i64)
    return out


def bucketize(
    input: N | float, boundaries: N, *, out_int32: bool = False, right: bool = False
) -> IntTensor:
    """`searchsorted(boundaries, input)`, for a vector of boundaries."""
    checks.check_tensor("bucketize", boundaries, what="boundaries")
    if len(boundaries.shape) != 1:
        raise ShapeError(f"bucketize: boundaries must be a vector, not of shape {boundaries.shape}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(
    elements: N | float,
    test_elements: N | float,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> BoolTensor:
    """Where an element is among the test elements. It is right whether or not they are unique."""
    first: Any = elements if isinstance(elements, Tensor) else test_elements
    x, tests = (_beside("isin", first, each).detach() for each in (elements, test_elements))
    tests = tests.flatten().sort().values
    if tests.shape[0]:
        found = tests[search(tests[:-1], x.flatten(), right=False)].reshape(x.shape) == x
    else:
        found = x.zeros_like().cast_bool()
    out: BoolTensor = ~found if invert else found
    return out


def msort(input: N) -> N:
    """The values of `sort` along dim 0."""
    checks.check_tensor("msort", input)
    return input.sort(0).values


def float_power(input: Tensor | float, exponent: Tensor | float) -> FloatTensor:
    """`pow` in f64."""
    a, b = (x.cast(f64) if isinstance(x, Tensor) else x for x in (input, exponent))
    checks.check_tensor("float_power", a if isinstance(a, Tensor) else b)
    out: FloatTensor = a**b
    return out


def _with_mean(
    op: str, x: FloatTensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: Any
) -> tuple[FloatTensor, FloatTensor]:
    checks.check_tensor(f"{op}_mean", x, Kind.FLOAT)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise ArgumentError(f"{op}_mean: give correction or unbiased, not both")
    dim = all_if_empty(dim)
    return reductions.variance(op, x, dim, keepdim, correction), x.mean(dim, keepdim)


def var_mean(
    input: FloatTensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[FloatTensor, FloatTensor]:
    """The variance, which by default divides by n - 1, and the mean."""
    return _with_mean("var", input, dim, unbiased, keepdim, correction)


def std_mean(
    input: FloatTensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[FloatTensor, FloatTensor]:
    """`var_mean`, with the square root of the variance."""
    return _with_mean("std", input, dim, unbiased, keepdim, correction)


def norm(
    input: FloatTensor,
    p: float | Literal["fro"] | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> FloatTensor:
    """`x.norm`, after a cast to `dtype` if that is given."""
    checks.check_tensor("norm", input, Kind.FLOAT)
    if dtype is None:
        return reductions.norm(input, p, all_if_empty(dim), keepdim)
    return uncast(reductions.norm)(input.cast_float(dtype), p, all_if_empty(dim), keepdim)


def dist(input: FloatTensor, other: FloatTensor, p: float = 2) -> FloatTensor:
    """The p-norm of the difference."""
    checks.check_tensor("dist", input, Kind.FLOAT)
    return (input - other).norm(p)


def _areas(op: str, y: FloatTensor, x: FloatTensor | None, dx: float | None, dim: int) -> Any:
    checks.check_tensor(op, y, Kind.FLOAT, "y")
    back = checks.as_dim(op, y, dim) - len(y.shape)
    widths: Any = 1 if dx is None else dx
    if x is not None:
        checks.check_same_dtype(op, y, x)
        if dx is not None:
            raise ArgumentError(f"{op}: give x or dx, not both")
        if len(x.shape) == 1:
            x = x.reshape((*x.shape, *[1] * (-back - 1)))
        x = x.reshape((*[1] * (len(y.shape) - len(x.shape)), *x.shape))
        if x.shape[back] != y.shape[back]:
            raise ShapeError(f"{op}: x of shape {x.shape} does not fit y's {y.shape} in dim {dim}")
        widths = upcast(x).diff(dim=back)
    wide, count = upcast(y), max(y.shape[back] - 1, 0)
    ends = (wide.narrow(back, start, count) for start in (0, y.shape[back] - count))
    return (next(ends) + next(ends)) * (widths * 0.5), back


@in_f32
def trapezoid(
    y: FloatTensor, x: FloatTensor | None = None, *, dx: float | None = None, dim: int = -1
) -> FloatTensor:
    """The integral along a dim by the trapezoid rule, at the points x or in steps of dx."""
    areas, dim = _areas("trapezoid", y, x, dx, dim)
    out: FloatTensor = areas.sum(dim).cast(y.dtype)
    return out


@in_f32
def cumulative_trapezoid(
    y: FloatTensor, x: FloatTensor | None = None, *, dx: float | None = None, dim: int = -1
) -> FloatTensor:
    """The running `trapezoid`, which is one shorter than y."""
    areas, dim = _areas("cumulative_trapezoid", y, x, dx, dim)
    out: FloatTensor = areas.cumsum(dim).cast(y.dtype)
    return out


@autocast(enabled=False)
def cov(
    input: FloatTensor,
    *,
    correction: int = 1,
    fweights: IntTensor | None = None,
    aweights: FloatTensor | None = None,
) -> FloatTensor:
    """The covariances of the rows. Each column occurs `fweights` times, and weighs `aweights`.

    A negative weight makes the result NaN.
    """
    checks.check_tensor("cov", input, Kind.FLOAT)
    if len(input.shape) > 2:
        raise ShapeError(f"cov: needs a row for each variable, not shape {input.shape}")
    if aweights is not None:
        checks.check_same_dtype("cov", input, aweights)
    x = upcast(input if len(input.shape) == 2 else input.reshape(1, input.numel()))
    weights = scale = filled(x, 1, x.shape[1:])
    for name, given, kind in (("fweights", fweights, Kind.INT), ("aweights", aweights, Kind.FLOAT)):
        if given is not None:
            checks.check_tensor("cov", given, kind, name)
            if len(given.shape) > 1 or given.numel() != x.shape[1]:
                raise ShapeError(f"cov: {name} must have shape {x.shape[1:]}, not {given.shape}")
            weights = weights * (given.cast(x.dtype) >= 0).pick(given.cast(x.dtype), math.nan)
    scale = scale if aweights is None else aweights.cast(x.dtype)
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    count = total - correction * (weights * scale).sum() / total
    out: FloatTensor = ((centred * weights) @ centred.T / count.clamp(min=0)).cast(input.dtype)
    return out.squeeze()


@uncast
def corrcoef(input: FloatTensor) -> FloatTensor:
    """The correlations of the rows."""
    checks.check_tensor("corrcoef", input, Kind.FLOAT)
    c = cov(upcast(input))
    if c.shape:
        spread = einsum("ii->i", [c]).sqrt()
        c = c / spread.unsqueeze(1) / spread
    out: FloatTensor = (c.clamp(-1, 1) if c.shape else c / c).cast(input.dtype)
    return out


@in_common_dtype
def tensordot(a: N, b: N, dims: int | Sequence[Sequence[int]] = 2) -> N:
    """Sums of products over a's last and b's first `dims`, or over two lists of dims."""
    op = "tensordot"
    checks.check_tensor(op, a)
    checks.check_same_dtype(op, a, b)
    if not isinstance(dims, Sequence):
        count = checks.as_count(op, "dims", dims)
        dims = range(-count, 0), range(count)
    if len(dims) != 2:
        raise ArgumentError(f"{op}: dims must be a count, or a list of dims for each tensor")
    of_a, of_b = (
        [checks.as_dim(op, x, d) for d in checks.as_ints(op, "dim", each)]
        for x, each in zip((a, b), dims)
    )
    pairs = [(a.shape[i], b.shape[j]) for i, j in zip(of_a, of_b)]
    if len(of_a) != len(of_b) or any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ShapeError(f"{op}: dims {of_a} of shape {a.shape} do not meet {of_b} of {b.shape}")
    inner = [n if m == 1 else m for m, n in pairs]

    def as_rows(x: N, summed: list[int]) -> tuple[N, list[int]]:
        kept = [d for d in range(len(x.shape)) if d not in summed]
        shape = [x.shape[d] for d in kept]
        x = x.permute(kept + summed).broadcast_as(shape + inner)
        return x.reshape(math.prod(shape), math.prod(inner)), shape

    (left, first), (right, last) = as_rows(a, of_a), as_rows(b, of_b)
    return (left @ right.T).reshape(first + last)


_CDIST_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
_FEW_ROWS = 25  # as in PyTorch


@in_f32
def cdist(
    x1: FloatTensor, x2: FloatTensor, p: float = 2.0, compute_mode: str = _CDIST_MODES[0]
) -> FloatTensor:
    """The p-norm distance from each row of x1 to each row of x2.

    For p = 2 and more than 25 rows it uses a matrix product, which is less accurate between close
    rows. Otherwise, unless compiled, it holds every difference in memory.
    """
    checks.check_tensor("cdist", x1, Kind.FLOAT)
    checks.check_same_dtype("cdist", x1, x2)
    checks.check_choice("cdist", "compute_mode", compute_mode, _CDIST_MODES)
    if min(len(x1.shape), len(x2.shape)) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"cdist: needs rows of one width, not shapes {x1.shape} and {x2.shape}")
    if not p >= 0:
        raise ArgumentError(f"cdist: p must be at least 0, not {p}")
    a, b = upcast(x1), upcast(x2)
    by_product = (max(a.shape[-2], b.shape[-2]) > _FEW_ROWS, True, False)
    out: FloatTensor
    if p == 2 and by_product[_CDIST_MODES.index(compute_mode)]:
        squares = a.sqr().sum(-1, True) + b.sqr().sum(-1, True).mT - 2 * (a @ b.mT)
        out = apply(functions.norm_sqrt, squares.relu())
    else:
        out = (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p if a.shape[-1] else 1, -1)
    return out.cast(x1.dtype)  # type: ignore[no-any-return]


def matrix_power(input: N, n: int) -> N:
    """`gt.linalg.matrix_power`."""
    return products.matrix_power(input, n)


def cholesky_solve(input: FloatTensor, input2: FloatTensor, upper: bool = False) -> FloatTensor:
    """The X for which A @ X = input, where `input2` is `gt.linalg.cholesky(A, upper=upper)`."""
    op = "cholesky_solve"
    linalg.check_matrices(op, input2, square=True)
    linalg.check_matrices(op, input)
    given = input2.mT if upper else input2
    lower = given - given.detach().triu(1)  # as in PyTorch, the other triangle has a gradient too
    return linalg.solve(op, lower.mT, linalg.solve_triangle(op, lower, input, upper=False))


def cholesky_inverse(input: FloatTensor, upper: bool = False) -> FloatTensor:
    """The inverse of the matrix whose Cholesky factor this is."""
    linalg.check_matrices("cholesky_inverse", input, square=True)
    return cholesky_solve(linalg.identity_like(input), input, upper)
