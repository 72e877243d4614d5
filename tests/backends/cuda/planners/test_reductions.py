import numpy as np
import pytest
import triton.language as tl

from gputensor.core.dtypes import ALL_DTYPES, Kind, bf16, f16, f32, f64, i8, i16, i32, i64, u32
from gputensor.core.layout import Layout
from gputensor.core.primitives import Reduce
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
    argument,
    assert_close,
    audits,
    far_apart,
    fetch,
    place,
    plan_for,
    random_array,
    run,
    shrunk,
    signature,
    variants,
)

REDUCTIONS = ("sum", "mean", "prod", "max", "min", "argmax", "argmin")


def result_of(reduction, shape, dtype, dims):
    counts = reduction in ("sum", "prod") and dtype.kind is not Kind.FLOAT
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    return kept, i64 if counts or reduction.startswith("arg") else dtype


def reduced(reduction, x, dims, out_dtype=None):
    shape, dtype = result_of(reduction, x.shape, x.dtype, dims)
    return run(Reduce(reduction, dims), [x], [(shape, out_dtype or dtype)])[0]


def check(reduction, x, dims):
    shape, dtype = result_of(reduction, x.shape, x.dtype, dims)
    values = fetch(x).astype(np.float64 if x.dtype.kind is Kind.FLOAT else np.int64)
    rows = np.moveaxis(values, dims, range(-len(dims), 0)).reshape(*shape, -1)
    expected, actual = getattr(np, reduction)(rows, axis=-1), reduced(reduction, x, dims)
    if dtype.kind is Kind.FLOAT and reduction in ("sum", "mean", "prod"):
        scale = rows.shape[-1] ** {"sum": 0.5, "mean": -0.5, "prod": 0}[reduction]
        assert_close(actual, expected, dtype, scale)
    else:
        np.testing.assert_array_equal(actual.astype(expected.dtype), expected, strict=True)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_dtypes(kernel_device, dtype):
    x = place(random_array((3, 7), dtype), kernel_device)
    for reduction in REDUCTIONS:
        if reduction != "mean" or dtype.kind is Kind.FLOAT:
            check(reduction, x, (1,))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_dims_and_layouts(kernel_device, dims, layout):
    x = place(random_array((4, 5, 8), f32).round(), kernel_device, layout)  # with many ties
    check("sum", x, dims)
    check("argmax", x, dims)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_rank_0(kernel_device, reduction):
    check(reduction, place(np.float32(2.5), kernel_device), ())


@pytest.mark.parametrize(
    "shape",
    [(513, 4), (129, 5), (127, 16), (33, 17), (31, 129), (9, 1024), (2, 1025), (8, 2049)],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_sizes_about_the_blocks(kernel_device, shape, layout):
    x = place(random_array(shape, f32), shrunk(kernel_device), layout)
    check("mean", x, (1,))
    check("argmin", x, (1,))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "dims"), [((2, 17000), (1,)), ((1030, 40), (0,)), ((70, 3, 250), (0, 2))], ids=str
)
def test_split_rows(kernel_device, reduction, shape, dims):
    values = 1 + random_array(shape, f64).round() / 1024
    assert len(plan_for("h100", *case(reduction, shape, f64, dims)).launches) == 2
    check(reduction, place(values, kernel_device), dims)


@pytest.mark.parametrize("dtype", [i8, u32, i64], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "max", "argmin"])
def test_split_rows_of_ints(kernel_device, reduction, dtype):
    check(reduction, place(random_array((130, 131), dtype), kernel_device, "transposed"), (0, 1))


@pytest.mark.parametrize("reduction", ["max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("columns", [4, 17000])
def test_nan_and_infinities(kernel_device, reduction, columns):
    x = np.zeros((5, columns), np.float32)
    x[0, :2] = np.nan, np.inf
    x[1, [0, 1, -2, -1]] = np.inf, -np.inf, np.nan, np.nan
    x[2], x[3], x[4] = -np.inf, np.inf, np.nan
    check(reduction, place(x, kernel_device), (1,))


@pytest.mark.parametrize("dtype", [i8, i16, u32, i64], ids=str)
@pytest.mark.parametrize("columns", [3, 48])
def test_rows_of_the_extreme_int(kernel_device, dtype, columns):
    ends = dtype._int_range[0], dtype._int_range[-1]
    x = place(np.array([[end] * columns for end in ends], dtype._numpy), kernel_device)
    for reduction in ("max", "min", "argmax", "argmin"):
        check(reduction, x, (1,))


def test_rows_far_apart(kernel_device):
    x = place(random_array((2, 3), i8), kernel_device, far_apart(3))
    check("sum", x, (1,))
    check("argmax", x, (1,))


def test_halves_are_summed_in_f32(kernel_device):
    def ones(count, dtype):
        return place(np.ones(count, dtype._numpy), kernel_device)

    assert reduced("sum", ones(1000, bf16), (0,)) == 1000
    assert reduced("sum", ones(1001, bf16), (0,), f32) == 1001
    assert reduced("mean", ones(70000, f16), (0,)) == 1


def test_a_million_rows_sum_accurately(kernel_device):
    x = place(np.full((10**6, 2), 0.1, np.float32), shrunk(kernel_device, multiprocessors=1))
    np.testing.assert_allclose(reduced("sum", x, (0,)), 1e5, rtol=1e-5)


def case(reduction, shape, dtype, dims, layout="contiguous"):
    out = signature(*result_of(reduction, shape, dtype, dims))
    return Reduce(reduction, dims), signature(shape, dtype, layout), out


@pytest.mark.parametrize("columns", [2, 1024, 2**17])
def test_no_running_sum_is_long_enough_to_drift(columns):
    for launch in plan_for("h100", *case("sum", (10**6, columns), f32, (0,))).launches:
        terms = np.full(argument(launch, "steps").value, 0.1, np.float32)
        assert terms.cumsum()[-1] == pytest.approx(0.1 * len(terms), rel=2e-6)


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 16, 100, 4096, 2**17, 2**22])
def test_64_mb_fill_the_gpu(rows, dims):
    plan = plan_for("h100", *case("sum", (rows, 2**23 // rows), f64, dims))
    assert plan.launches[0].programs >= plan.gpu.multiprocessors
    assert sum(plan.scratch_bytes) <= 2**26 // 50


def test_offsets_past_2_to_the_31_are_64_bit():
    shape = (32769, 8)
    plan = plan_for("h100", *case("argmax", shape, bf16, (0,), Layout(shape, (65536, 1), 0)))
    assert {argument(launch, "TILE").value.index for launch in plan.launches} == {tl.int64}


def test_a_new_batch_size_compiles_nothing():
    first, *others = (
        variants("h100", *case("sum", (batch, 768), bf16, (1,))) for batch in (1, 3, 16, 1000)
    )
    assert others == [first] * 3


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(
    ("reduction", "shape", "dtype", "dims"),
    [
        ("sum", (2**24,), f32, (0,)),
        ("sum", (2**22, 4), f32, (1,)),
        ("sum", (2**20, 16), bf16, (1,)),
        ("max", (2**18, 64), bf16, (1,)),
        ("mean", (16384, 768), bf16, (1,)),
        ("sum", (16384, 768), bf16, (0,)),
        ("sum", (2**20, 8), bf16, (0,)),
        ("sum", (2**20, 32), f64, (0,)),
        ("sum", (4, 2**22), f32, (0,)),
        ("mean", (256, 64, 56, 56), bf16, (0, 2, 3)),
        ("sum", (64, 1000, 256), bf16, (1,)),
        ("prod", (4096, 4096), i32, (1,)),
        ("min", (4096, 16384), i8, (1,)),
        ("argmax", (512, 50304), bf16, (1,)),
        ("argmin", (4096, 4096), f32, (0,)),
    ],
    ids=str,
)
def test_compiled_code(gpu, reduction, shape, dtype, dims):
    kernels = audits(gpu, *case(reduction, shape, dtype, dims))
    assert kernels[0].widest_load == 16
    assert not any(k.spill_bytes or k.has_float_atomics for k in kernels)
