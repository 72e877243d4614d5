import numpy as np
import pytest

from gputensor.backends.cuda.planners.indexing import BLOCK
from gputensor.core.dtypes import ALL_DTYPES, Kind, bf16, f32, i8, i64, u8, u32
from gputensor.core.errors import IndexRangeError
from gputensor.core.layout import Layout
from gputensor.core.primitives import Gather
from gputensor.core.tensor import alias
from tests.backends.cuda.planners.exact import (
    PRODUCTION_GPUS,
    WRITABLE,
    assert_same,
    audits,
    fills_the_gpu,
    launches,
    sample,
    variants,
)
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, place, run, signature

LOOKUP = Gather("embedding", 1)


def check(device, x, rows, lead_rank=1, layout="contiguous", out_layout="contiguous"):
    x, rows = place(x, device, layout), place(rows, device, layout)
    expected = fetch(x).reshape(-1, *x.shape[lead_rank:])[fetch(rows)]
    out = place(np.ones_like(expected), device, out_layout)
    assert_same(*run(Gather("index", lead_rank), [x, rows], [out]), expected)


def some_rows(count, row_count):
    return np.random.default_rng(1).integers(-row_count, row_count, count)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("rest", [(), (3,), (32,)], ids=str)
def test_every_dtype(kernel_device, dtype, rest):
    check(kernel_device, sample((9, *rest), dtype), some_rows(20, 9))


@pytest.mark.parametrize("dtype", [d for d in ALL_DTYPES if d.kind is Kind.INT], ids=str)
def test_rows_reach_the_limits_of_their_dtype(kernel_device, dtype):
    low, high = max(dtype._int_range.start, -70_000), min(dtype._int_range.stop, 70_000)
    rows = np.array([low, 0, 1, high - 1], dtype._numpy)
    check(kernel_device, np.arange(70_000, dtype=np.float32), rows)


@pytest.mark.parametrize("out_layout", WRITABLE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(kernel_device, layout, out_layout):
    check(kernel_device, sample((3, 5, 2, 8), f32), some_rows(11, 15), 2, layout, out_layout)


@pytest.mark.parametrize("width", [3, 8])
def test_selecting_along_a_middle_dim(kernel_device, width):
    values, rows = sample((6, 4, width), f32), some_rows(5, 6)
    x = place(values, kernel_device, Layout(values.shape, (width, 6 * width, 1), 0))
    out_layout = Layout((5, 4, width), (width, 5 * width, 1), 0)
    out = place(np.ones(out_layout.shape, np.float32), kernel_device, out_layout)
    assert_same(*run(LOOKUP, [x, place(rows, kernel_device)], [out]), values[rows])


@pytest.mark.parametrize("lead", [(), (1,), (1, 1)], ids=str)
def test_a_table_of_one_row(kernel_device, lead):
    check(kernel_device, sample((*lead, 8), f32), some_rows(3, 1), len(lead))


@pytest.mark.parametrize("size", [1, BLOCK - 1, BLOCK, BLOCK + 1])
def test_sizes_around_a_block(kernel_device, size):
    check(kernel_device, sample((50,), f32), some_rows(size, 50))
    check(kernel_device, sample((3, 4 * size), f32), some_rows(1, 3))


def test_row_numbers_beyond_32_bits(kernel_device):
    x = alias(place(np.arange(7, dtype=np.float32), kernel_device), Layout((2**31, 7), (0, 1), 0))
    rows = np.array([2**32 + 1, 7 * 2**31 - 1, -(2**33)])
    (out,) = run(Gather("index", 2), [x, place(rows, kernel_device)], [((3,), f32)])
    assert_same(out, (rows % 7).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(i64, 3), (i64, -4), (i64, 2**32), (i64, -(2**63)), (u32, 2**32 - 1), (u8, 255), (i8, -128)],
    ids=str,
)
def test_a_bad_row_gives_zeros_and_is_reported(kernel_device, dtype, bad):
    x, rows = sample((3, 4), f32), place(np.array([2, bad, 0], dtype._numpy), kernel_device)
    out = place(np.ones_like(x), kernel_device)
    with pytest.raises(IndexRangeError, match=f"embedding: index {bad} .* size 3"):
        run(LOOKUP, [place(x, kernel_device), rows], [out])
    assert_same(fetch(out), np.stack([x[2], np.zeros_like(x[0]), x[0]]))
    check(kernel_device, x, some_rows(4, 3))


def lookup(count, dtype=bf16, row_count=50257):
    return (
        signature((row_count, 768), dtype),
        signature((count,), i64),
        signature((count, 768), dtype),
    )


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
@pytest.mark.parametrize("tensors", [lookup(16384), lookup(16384, f32), lookup(7, bf16, 2**23)])
def test_a_lookup_moves_16_bytes_at_a_time(gpu, tensors):
    (found,) = audits(gpu, LOOKUP, *tensors)
    assert (found.widest_load, found.widest_store) == (16, 16)


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
def test_single_elements_compile_cleanly(gpu):
    assert audits(gpu, LOOKUP, signature((999,), f32), signature((77,), i64), signature((77,), f32))


@pytest.mark.parametrize(("count", "width"), [(1, 2**24), (2**24, 1), (2**12, 2**12)])
def test_64_mb_fill_the_gpu(count, width):
    tensors = signature((9, width), f32), signature((count,), i64), signature((count, width), f32)
    assert all(map(fills_the_gpu, launches(LOOKUP, *tensors)))


@pytest.mark.parametrize("count", [1, 7, 64])
def test_a_new_batch_size_compiles_nothing(count):
    assert variants(LOOKUP, *lookup(count)) == variants(LOOKUP, *lookup(16384))
