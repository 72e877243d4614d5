"""Searches, statistics, products and special functions, which are composed from the table's ops."""

import math

import numpy as np
import pytest
import torch

import gputensor as gt

METHODS = """amax amin aminmax count_nonzero diff cumprod cummax cummin kthvalue median nansum
    nanmean nanmedian quantile nanquantile logcumsumexp unique unique_consecutive histc bincount
    mm bmm mv dot outer inner kron cross trace addmm addmv addr baddbmm addbmm det logdet inverse"""
FUNCTIONS = """searchsorted bucketize isin msort float_power var_mean std_mean norm dist trapezoid
    cumulative_trapezoid cov corrcoef tensordot cdist cholesky_solve cholesky_inverse
    matrix_power"""
COMPOSED = {*METHODS.split(), *(f"gt.{name}" for name in FUNCTIONS.split())}
SURVEYED = [
    *sorted({*METHODS.split(), *FUNCTIONS.split()} - {"det", "inverse", "matrix_power"}),
    *(f"linalg.{name}" for name in gt.linalg.__all__ if name not in ("LinAlgError", "matmul")),
    "linalg.pinv.hermitian",
    *(f"special.{name}" for name in ("entr", "ndtr", "ndtri", "xlog1py")),
]
NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("name", SURVEYED)
def test_pytorchs_samples_give_its_values_and_gradients(name):
    from benchmarks.op_survey import survey  # which takes seconds to import

    dtype = torch.float32 if name == "cov" else None  # its samples' weights are always f32
    assert survey(name, 12, dtype) == ("passes", "")


def assert_same(got, expected):
    got, expected = (x if isinstance(x, tuple) else (x,) for x in (got, expected))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == str(theirs.dtype).removeprefix("torch.") and ours.shape == theirs.shape
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)


AWKWARD = [[3, 1, 3, -INF, 0, 7, 2], [2, 2, NAN, 5, INF, NAN, 1], [-INF, -INF, 4, 1, 0, 6, 5]]
EITHER_LIBRARY = [
    "m.cummax(x, 1)",
    "m.cummin(x.T, 0)",
    "m.cumprod(x, -1)",
    "m.cumprod(ints, 0)",
    "m.logcumsumexp(x, 1)",
    "(m.median(x, 1).values, m.nanmedian(x, 1).values, m.median(x), m.median(ints))",
    "m.kthvalue(x[2], 4)",
    "(m.quantile(x, 0.6, 1), m.nanquantile(x, m.tensor([0.4, 0.6]), 1, interpolation='lower'))",
    "(m.nansum(x, 1), m.nanmean(x, 0), m.count_nonzero(x, 1))",
    "m.searchsorted(m.sort(x[0]).values, x, right=True)",
    "m.isin(x, x[0])",
    "m.unique(ints, return_inverse=True, return_counts=True)",
    "m.unique(ints.reshape(3, 2) % 2, dim=0, return_inverse=True, return_counts=True)",
    "m.unique_consecutive(ints > 2, return_counts=True)",
    "m.unique(ints[:0], return_inverse=True, return_counts=True)",
    "(m.bincount(ints), m.bincount(ints, x[0, :6], 9))",
    "(m.histc(x, 3, 1, 7), m.histc(x[:, 2:3][::2], 2))",
    "m.diff(ints > 2)",
    "m.linalg.vector_norm(x, -1, 1)",
    "m.addmv(x[1, :3], x[:, 6:], x[0, :1], beta=0)",
]


@pytest.mark.parametrize("code", EITHER_LIBRARY)
def test_ties_nan_and_infinities_are_as_in_pytorch(code, device):
    def run(m):
        x, ints = m.tensor(AWKWARD), m.tensor([5, 1, 3, 3, 0, 1])
        return eval(code, {"m": m, "x": x, "ints": ints})

    assert_same(run(gt), run(torch))


@pytest.mark.parametrize("size", [*range(10), 31, 32, 33])
def test_scans_and_searches_at_each_length(size):
    values = np.random.default_rng(size).integers(1, 4, size)
    np.testing.assert_array_equal(gt.tensor(values).cumprod(0).numpy(), values.cumprod())
    rows, wanted = np.sort(values), np.arange(5)
    for side in ("left", "right"):
        found = gt.searchsorted(gt.tensor(rows), gt.tensor(wanted), side=side)
        assert found.tolist() == np.searchsorted(rows, wanted, side).tolist()


FAR_APART = [
    [0, 1e30, 1e30, -1e30, 1e30],
    [1e-30, 1, 1e30, 1e30, 2],
    [1e-30, 1e-30, 1e30, 1e30, 3],
    [1e30, -1e30, 1e-30, 1e-30, 0],
    [INF, 1, 1e-30, -1e-30, 0],
    [1e-44, 3, 3e38, 1e6, NAN],
]


@pytest.mark.parametrize(
    "rows, dtype",
    [
        (FAR_APART, np.float32),
        ([[0, *[1e30] * 32], [INF, *[1e-30] * 32]], np.float32),
        ([[0, 1, 1e300, 1e300], [5e-324, 1, 1e308, 1e300], [1e300, 1, 1e-300, 1e-300]], np.float64),
    ],
)
def test_cumprod_is_in_range_wherever_the_running_product_is(rows, dtype, device):
    x = np.array(rows, dtype)
    with np.errstate(all="ignore"):
        expected = x.cumprod(1, np.float64).astype(dtype)
    got = gt.tensor(x).cumprod(1).numpy()
    np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("values", [*FAR_APART[:3], [2, 0, *[1e30] * 64]])
def test_cumprods_gradient_is_in_range_too(values):
    theirs = torch.tensor(values).double().requires_grad_()
    theirs.cumprod(0).sum().backward()
    got = gt.grad(lambda x: x.cumprod(0).sum())(gt.tensor(values))
    np.testing.assert_allclose(got.numpy(), theirs.grad.float().numpy(), rtol=1e-6)


def test_what_has_a_fixed_shape_compiles(device):
    def f(x):
        found = gt.searchsorted(x.sort().values, x) + gt.isin(x, x[0]).cast_int()
        scans = x.cumprod(1) + x.cummax(1).values + found.cast_float()
        return scans + x.quantile(0.5) + x.median() + x.histc(5)

    compiled = gt.compile(f)
    for seed in range(3):
        x = gt.randn((2, 5), generator=gt.Generator(seed))
        np.testing.assert_allclose(compiled(x).numpy(), f(x).numpy(), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "name, points",
    [
        ("erfinv", [1e-300, -1e-17, 1e-9, 0.499, 0.5, 1 - 2**-53, -1, 2]),
        ("erfc", [-30, 1e-20, 5, 26]),
        ("ndtri", [1e-300, 1e-9, 0.5, 1 - 2**-53, 0, 1]),
        ("gammaln", [1e-300, -2.5, 0, -3, 0.5, 1e300]),
        ("digamma", [1e-300, 0.0, -0.0, -3, -2.25, -1e6 - 0.25, 0.5, 9, 1e300]),
        ("logit", [1e-300, 0.3, 1 - 2**-53, 0, 1]),
    ],
)
def test_special_functions_are_accurate_in_f64_at_their_edges(name, points, device):
    got = getattr(gt.special, name)(gt.tensor(points, dtype=gt.f64))
    expected = getattr(torch.special, name)(torch.tensor(points, dtype=torch.float64))
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-14)


def test_values_that_plainer_formulas_lose(device):
    def f64(value):
        return gt.tensor(value, dtype=gt.f64)

    assert gt.special.ndtr(f64(-20)).item() == pytest.approx(2.7536241186062337e-89, 1e-12, 0)
    assert f64(0.5 + 2**-50).logit().item() == pytest.approx(2**-48, 1e-14, 0)
    assert gt.grad(gt.sinc)(f64(1e-9)).item() == pytest.approx(-(math.pi**2) / 3e9, 1e-14, 0)
    assert gt.tensor(2.0**-100).ldexp(gt.tensor(200)).item() == 2.0**100
    assert gt.tensor([INF], dtype=gt.f16).nan_to_num().item() == 65504
    assert gt.grad(lambda x: x.cumprod(0))(f64([2, 0, 3])).tolist() == [1, 8, 0]


@pytest.mark.parametrize(
    "code, error, words",
    [
        ("x.quantile(1.5)", gt.ArgumentError, "q must lie from 0 to 1"),
        ("x.quantile(x[0] + 1).tolist()", gt.ArgumentError, "q must lie from 0 to 1"),
        ("gt.tensor([1, -1]).bincount()", gt.ArgumentError, "bincount: .* negative value -1"),
        ("(x / 0).histc().tolist()", gt.ArgumentError, "histc: the range is not finite"),
        ("x.kthvalue(4)", gt.IndexRangeError, "k must be from 1 to 3"),
        ("x.mm(x[0])", gt.ShapeError, "mm: needs ranks 2 and 2"),
        ("gt.searchsorted(x, x[0])", gt.ShapeError, "may differ only in dim -1"),
        ("gt.isin(x, x.cast_int())", gt.KindError, "isin: .* different kinds"),
    ],
)
def test_misuse(code, error, words, device):
    with pytest.raises(error, match=words):
        eval(code, {"gt": gt, "x": gt.ones((2, 3))})


@pytest.mark.parametrize(
    "code",
    [
        "x.cumprod(1) + x.cummax(0).values + x.logcumsumexp(1)",
        "x.median() + x.median(1).values + x.kthvalue(2).values + x.nanquantile(0.3, 0)",
        "x * gt.searchsorted(x[0].sort().values, x).double() + x.histc(3) + x.nanmean()",
        "x.kron(x).trace() + x.cross(x.T).addmm(x, x) + gt.cdist(x, x.T + 1) + gt.corrcoef(x)",
        "gt.trapezoid(x, x[0]) + gt.linalg.norm(x, -1, 0) + gt.linalg.pinv(x, rtol=0.01)",
    ],
)
def test_vmap_matches_a_loop_and_forward_mode_matches_reverse(code):
    def f(x):
        return eval(code, {"gt": gt, "x": x})

    xs = gt.randn((2, 3, 3), dtype=gt.f64, generator=gt.Generator(0))
    for g in (f, gt.grad(f)):
        np.testing.assert_allclose(gt.vmap(g)(xs).numpy(), [g(x).numpy() for x in xs], atol=1e-9)
    np.testing.assert_allclose(gt.jacfwd(f)(xs[0]).numpy(), gt.jacrev(f)(xs[0]).numpy(), atol=1e-9)
