import numpy as np
import pytest

from gputensor.backends.cuda.planners.sort import BLOCK
from gputensor.core.dtypes import ALL_DTYPES, Kind, bf16, f32, f64, i32, i64
from gputensor.core.primitives import Argsort
from tests.backends.cuda.planners.exact import (
    PRODUCTION_GPUS,
    assert_same,
    audits,
    fills_the_gpu,
    launches,
    sample,
    variants,
)
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, place, run, signature

BOTH_WAYS = pytest.mark.parametrize("descending", [False, True])


def check(device, values, dim=0, descending=False, layout="contiguous"):
    x = place(values, device, layout)
    values = fetch(x).astype(np.float64 if x.dtype.kind is Kind.FLOAT else np.int64)
    ranks = np.unique(values, return_inverse=True)[1].reshape(x.shape)
    expected = np.argsort(-ranks if descending else ranks, dim, kind="stable")
    assert_same(*run(Argsort(dim, descending), [x], [(x.shape, i64)]), expected)


def extremes(dtype):
    if dtype.kind is Kind.INT:
        limits = dtype._int_range
        return np.array([limits[0], limits[1], 0, 1, limits[-2], limits[-1]], dtype._numpy)
    if dtype.kind is Kind.BOOL:
        return np.array([True, False])
    sizes = np.array([0, 0, 1, np.inf, np.nan], dtype._numpy)
    sizes.view(f"u{dtype.size_in_bytes}")[1] = 1  # the least denormal
    return np.concatenate([sizes, -sizes])


@BOTH_WAYS
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_with_its_extremes(kernel_device, dtype, descending):
    x = np.concatenate([extremes(dtype), sample((9,), dtype), extremes(dtype)[::-1]])
    check(kernel_device, x, 0, descending)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", range(3))
def test_any_strides_and_dim(kernel_device, layout, dim):
    check(kernel_device, sample((3, 7, 4), f32), dim, layout=layout)


@pytest.mark.parametrize("shape", [(3, 1), (BLOCK // 4 + 1, 3), (3, BLOCK // 2), (2, BLOCK - 1)])
def test_lines_that_fit_a_block(kernel_device, shape):
    check(kernel_device, sample(shape, f32), 1)


@pytest.mark.parametrize("length", [BLOCK, BLOCK + 1, 2 * BLOCK, 4 * BLOCK + 3])
def test_lines_that_are_merged(kernel_device, length):
    check(kernel_device, sample((length,), i32))


@BOTH_WAYS
@pytest.mark.parametrize("dtype", [f32, f64, i64], ids=str)
def test_merging_keeps_ties_and_extremes_in_order(kernel_device, dtype, descending):
    x = np.random.default_rng(0).choice(extremes(dtype), 2 * BLOCK + 100)
    check(kernel_device, x, 0, descending)


@BOTH_WAYS
def test_merging_runs_that_do_not_interleave(kernel_device, descending):
    check(kernel_device, np.arange(3 * BLOCK + 1, dtype=np.float32), 0, descending)


def test_merging_along_an_outer_dim(kernel_device):
    check(kernel_device, sample((2, BLOCK + 5, 2), f32), 1, layout="transposed")


def tensors(dtype, *shape):
    return signature(shape, dtype), signature(shape, i64)


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
@pytest.mark.parametrize("dtype", [f32, bf16, f64, i64], ids=str)
@pytest.mark.parametrize("length", [64, 50257])
def test_production_sorts_compile_cleanly(gpu, dtype, length):
    assert audits(gpu, Argsort(1, True), *tensors(dtype, 8, length))


@pytest.mark.parametrize(("shape", "dim"), [((2**24,), 0), ((2**22, 4), 1), ((4096, 4096), 0)])
def test_64_mb_fill_the_gpu(shape, dim):
    assert all(map(fills_the_gpu, launches(Argsort(dim, False), *tensors(f32, *shape))))


def test_short_lines_share_programs():
    (launch,) = launches(Argsort(1, False), *tensors(f32, BLOCK, 4))
    assert launch.programs == 4


@pytest.mark.parametrize(("shape", "known"), [((1, 3), (64, 2048)), ((7, 9001), (64, 2**16))])
def test_a_new_size_or_direction_compiles_nothing(shape, known):
    new = variants(Argsort(1, True), *tensors(f32, *shape))
    assert new == variants(Argsort(1, False), *tensors(f32, *known))
