import numpy as np
import pytest

from gputensor.backends.cuda.planners.sort import MIN_SEGMENT_TILES, TILE, TILE_STEPS
from gputensor.core.dtypes import ALL_DTYPES, Kind, as_dtype, bf16, bool_, f16, f32, f64, i64
from gputensor.core.primitives import Cumsum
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

SEGMENT = MIN_SEGMENT_TILES * TILE


def check(device, values, dim, layout="contiguous"):
    x = place(values, device, layout)
    if x.dtype.kind is Kind.FLOAT:
        expected = np.cumsum(fetch(x).astype(np.float64), dim).astype(values.dtype)
    else:
        expected = np.cumsum(fetch(x), dim, np.int64)
    assert_same(*run(Cumsum(dim), [x], [(x.shape, as_dtype(expected.dtype))]), expected)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_every_dtype(kernel_device, dtype, dim):
    check(kernel_device, sample((300, 48), dtype), dim)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", range(4))
def test_any_strides_and_dim(kernel_device, layout, dim):
    check(kernel_device, sample((3, 5, 2, 16), f32), dim, layout)


@pytest.mark.parametrize("steps", TILE_STEPS)
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_sizes_around_a_tile(kernel_device, steps, extra):
    x = sample((TILE // steps + extra or 1, steps + extra), f32)
    check(kernel_device, x, 1)
    check(kernel_device, x.T.copy(), 0)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1,), 0),
        ((SEGMENT,), 0),
        ((SEGMENT + 1,), 0),
        ((2, 2 * SEGMENT + 5), 1),
        ((5000, 3), 0),
        ((2, 600, 48), 1),
        ((33 * 32 * MIN_SEGMENT_TILES + 1, 16), 0),  # more totals than a tile has steps
    ],
    ids=str,
)
def test_lines_cut_into_segments(kernel_device, shape, dim):
    check(kernel_device, sample(shape, i64), dim)


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
def test_halves_are_summed_in_f32(kernel_device, dtype):
    check(kernel_device, np.ones(2 * SEGMENT + 9, dtype._numpy), 0)


def test_f64_keeps_its_precision(kernel_device):
    check(kernel_device, np.full(SEGMENT + 9, 1 + 2.0**-30), 0)


def test_special_values_reach_only_what_follows(kernel_device):
    x = np.ones((2, SEGMENT + 9), np.float32)
    x[0, 100], x[1, 5000] = np.inf, np.nan
    check(kernel_device, x, 1)


def tensors(dtype, *shape):
    return signature(shape, dtype), signature(shape, dtype if dtype.kind is Kind.FLOAT else i64)


LARGE = [((2**24,), 0), ((2**20, 16), 1), ((2**16, 256), 1), ((4096, 4096), 0), ((64, 64, 4096), 1)]


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
@pytest.mark.parametrize(("shape", "dim"), LARGE, ids=str)
@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_aligned_data_moves_16_bytes_at_a_time(gpu, dtype, shape, dim):
    found = audits(gpu, Cumsum(dim), *tensors(dtype, *shape))
    assert {each.widest_load for each in found} == {found[-1].widest_store} == {16}


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
@pytest.mark.parametrize("dtype", [bool_, f64], ids=str)
def test_wide_sums_compile_cleanly(gpu, dtype):
    assert audits(gpu, Cumsum(1), *tensors(dtype, 8, 4096))[-1].widest_store == 16


@pytest.mark.parametrize(("shape", "dim"), [*LARGE, ((2**23, 2), 0), ((2, 2**23), 0)], ids=str)
def test_64_mb_fill_the_gpu(shape, dim):
    assert all(map(fills_the_gpu, launches(Cumsum(dim), *tensors(f32, *shape))))


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_a_new_batch_size_compiles_nothing(batch):
    small, large = (variants(Cumsum(1), *tensors(f32, size, 1024)) for size in (batch, 4096))
    assert small == large
