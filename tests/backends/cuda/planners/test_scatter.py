import numpy as np
import pytest

from gputensor.backends.cuda.planners import indexing, sort
from gputensor.backends.cuda.planners.indexing import ADD_BLOCK, CHUNK_LENGTH
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import (
    ALL_DTYPES,
    Kind,
    bf16,
    bool_,
    f16,
    f32,
    i8,
    i64,
    u8,
    u32,
)
from gputensor.core.errors import IndexRangeError
from gputensor.core.layout import Layout
from gputensor.core.primitives import Argsort, Cumsum, Gather, Scatter
from gputensor.core.tensor import alias, empty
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
from tests.backends.cuda.planners.harness import fetch, place, run, signature

ADD = Scatter("index_add", 1, accumulate=True)
MODES = pytest.mark.parametrize(
    ("accumulate", "unique"), [(False, False), (False, True), (True, False), (True, True)]
)


def check(device, rows, source, target, accumulate=True, unique=False, layouts=("contiguous",) * 2):
    inputs = [place(rows, device, layouts[1]), place(source, device, layouts[0])]
    source = fetch(inputs[1])
    wide = target.dtype if target.dtype.kind in "iub" else np.float64
    expected = target.astype(wide).reshape(-1, *source.shape[1:])
    if accumulate:
        np.add.at(expected, rows, source.astype(wide))
    else:
        for row, values in zip(rows, source):
            expected[row] = values
    primitive = Scatter("index_put", target.ndim - source.ndim + 1, accumulate, unique)
    (actual,) = run(primitive, inputs, [place(target, device, layouts[1])])
    assert_same(actual, expected.reshape(target.shape).astype(target.dtype))


def added(device, rows, source, target):
    return run(ADD, [place(rows, device), place(source, device)], [place(target, device)])[0]


def some_rows(count, row_count, unique=False):
    rng = np.random.default_rng(1)
    return rng.choice(row_count, count, replace=not unique) - row_count * rng.integers(0, 2, count)


@MODES
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(kernel_device, dtype, accumulate, unique):
    rows = some_rows(5 if unique else 20, 6, unique)
    source, target = sample((len(rows), 16), dtype), sample((6, 16), dtype, seed=2)
    check(kernel_device, rows, source, target, accumulate and dtype is not bool_, unique)


@pytest.mark.parametrize("dtype", [d for d in ALL_DTYPES if d.kind is Kind.INT], ids=str)
def test_rows_reach_the_limits_of_their_dtype(kernel_device, dtype):
    low, high = max(dtype._int_range.start, -70_000), min(dtype._int_range.stop, 70_000)
    rows = np.array([low, 0, 1, high - 1], dtype._numpy)
    check(kernel_device, rows, sample((4,), f32), np.zeros(70_000, np.float32))


@MODES
@pytest.mark.parametrize(
    "layouts",
    [*zip(WRITABLE, WRITABLE), ("broadcast", "contiguous"), ("contiguous", "transposed")],
    ids=str,
)
def test_any_strides(kernel_device, layouts, accumulate, unique):
    rows = some_rows(11 if unique else 20, 12, unique)
    source, target = sample((len(rows), 2, 4), f32), sample((3, 4, 2, 4), f32, seed=2)
    check(kernel_device, rows, source, target, accumulate, unique, layouts)


def test_the_elements_between_those_of_the_target_are_kept(kernel_device):
    rows, source, expected = some_rows(40, 2), sample((40, 8), f32), sample((4, 16), f32)
    whole = place(expected, kernel_device)
    target = alias(whole, Layout((2, 8), (32, 1), 4))
    dispatch(ADD, [place(rows, kernel_device), place(source, kernel_device)], [target])
    np.add.at(expected[::2, 4:12], rows, source)
    assert_same(fetch(whole), expected)


@pytest.mark.parametrize(
    "runs",
    [
        [1],
        [CHUNK_LENGTH - 1],
        [CHUNK_LENGTH],
        [CHUNK_LENGTH + 1],
        [CHUNK_LENGTH, 2 * CHUNK_LENGTH, 1, CHUNK_LENGTH - 1],
        [3, 2 * CHUNK_LENGTH - 3, 1, 300, 2, 127, 128, 129, 1],
        [sort.BLOCK + 1],
    ],
    ids=str,
)
def test_runs_that_start_and_end_anywhere_in_a_chunk(kernel_device, runs):
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(len(runs)), runs))
    check(kernel_device, rows, sample((len(rows), 3), i64), sample((10, 3), i64, seed=2))


@pytest.mark.parametrize("width", [ADD_BLOCK - 1, ADD_BLOCK + 1, indexing.BLOCK + 1])
@pytest.mark.parametrize("accumulate", [False, True])
def test_rows_wider_than_a_block(kernel_device, width, accumulate):
    source, target = sample((18, width), f32), sample((2, width), f32, seed=2)
    check(kernel_device, some_rows(18, 2), source, target, accumulate)


@pytest.mark.parametrize("accumulate", [False, True])
def test_many_single_elements_into_few_bins(kernel_device, accumulate):
    count = CHUNK_LENGTH * ADD_BLOCK + 1
    source, target = sample((count,), f32), sample((10,), f32, seed=2)
    check(kernel_device, some_rows(count, 10), source, target, accumulate)


@pytest.mark.parametrize(("dtype", "start"), [(bf16, 256), (f16, 2048)], ids=str)
def test_halves_are_rounded_once(kernel_device, dtype, start):
    # In this dtype `start + 1` rounds to `start`.
    for first, count in [(start, 4), (start, 200), (1, start + 1)]:
        ones, target = np.ones(count, dtype._numpy), np.full(1, first, dtype._numpy)
        (total,) = added(kernel_device, np.zeros(count, np.int64), ones, target)
        assert float(total) == first + count


def test_special_values_stay_in_their_rows(kernel_device):
    rows = np.repeat([0, 1, 2, 3], [1, 20, 50, 1])
    source = np.array([np.nan, np.inf, -0.0, 1], np.float32)[rows]
    target = added(kernel_device, rows, source, np.full(5, -0.0, np.float32))
    assert str(target.tolist()) == "[nan, inf, -0.0, 1.0, -0.0]"


@MODES
@pytest.mark.parametrize(("dtype", "bad"), [(i64, 99), (i8, -100), (u32, 2**32 - 1), (u8, 255)])
def test_a_bad_row_leaves_the_target_as_it_was(kernel_device, dtype, bad, accumulate, unique):
    rows = place(np.array([*range(20), bad], dtype._numpy), kernel_device)
    source = place(np.ones(21, np.float32), kernel_device)
    target = place(np.zeros(99, np.float32), kernel_device)
    with pytest.raises(IndexRangeError, match=f"index_put: index {bad} .* size 99"):
        run(Scatter("index_put", 1, accumulate, unique), [rows, source], [target])
    assert not fetch(target).any()


def test_offsets_beyond_32_bits(kernel_device, request):
    if kernel_device == "emulated" and not request.config.getoption("--full"):
        pytest.skip("takes 2 GB of host memory")
    stride = 2**30 + 16
    whole = empty((2 * stride + 16,), i8, kernel_device)
    table = alias(whole, Layout((3, 16), (stride, 1), 0))
    expected, source, rows = sample((3, 16), i8), sample((40, 16), i8, seed=2), some_rows(40, 3)
    fill = [place(np.arange(3), kernel_device), place(expected, kernel_device)]
    dispatch(Scatter("index_put", 1, accumulate=False), fill, [table])
    dispatch(ADD, [place(rows, kernel_device), place(source, kernel_device)], [table])
    np.add.at(expected, rows, source)
    for row in range(3):
        assert_same(fetch(alias(whole, Layout((16,), (1,), row * stride))), expected[row])
    assert_same(*run(Gather("index", 1), [table, fill[0]], [((3, 16), i8)]), expected)
    for dim in (0, 1):
        out = [((3, 16), i64)]
        assert_same(*run(Cumsum(dim), [table], out), expected.cumsum(dim, np.int64))
        assert_same(*run(Argsort(dim, False), [table], out), expected.argsort(dim, "stable"))


def embedding(count, dtype=bf16, row_count=50257):
    return (
        signature((count,), i64),
        signature((count, 768), dtype),
        signature((row_count, 768), dtype),
    )


@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
@pytest.mark.parametrize(
    ("primitive", "tensors"),
    [
        (ADD, embedding(16384)),
        (ADD, embedding(16384, f32)),
        (ADD, embedding(64, bf16, 2**23)),
        (Scatter("index_put", 1, accumulate=False), embedding(64)),
        (Scatter("index_add", 1, accumulate=True, unique=True), embedding(64)),
    ],
)
def test_wide_rows_move_16_bytes_at_a_time(gpu, primitive, tensors):
    writers = [a for a in audits(gpu, primitive, *tensors) if a.kernel in ("add_runs", "put_rows")]
    assert {(found.widest_load, found.widest_store) for found in writers} == {(16, 16)}


@pytest.mark.parametrize(("count", "width"), [(1, 2**24), (2**24, 1), (2**12, 2**12)])
def test_64_mb_fill_the_gpu(count, width):
    tensors = signature((count,), i64), signature((count, width), f32), signature((10, width), f32)
    sums = [each for each in launches(ADD, *tensors) if each.kernel.__name__ == "add_runs"]
    assert fills_the_gpu(sums[0])


def test_unique_rows_are_not_sorted():
    planned = launches(Scatter("index_add", 1, True, unique=True), *embedding(16384))
    assert [launch.kernel.__name__ for launch in planned] == ["find_places", "put_rows"]


@pytest.mark.parametrize("count", [1, 7, 64, 5001])
def test_a_new_batch_size_compiles_nothing(count):
    assert variants(ADD, *embedding(count)) <= variants(ADD, *embedding(16384))
