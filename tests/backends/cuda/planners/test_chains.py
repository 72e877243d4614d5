"""Elementwise programs joined to matrix products and reductions, and row sums in a product."""

import numpy as np
import pytest

from gputensor.backends.cuda.planners import matmul_choice
from gputensor.core.dtypes import bf16, bool_, f16, f32, f64, i8, i64
from gputensor.core.layout import Layout, broadcast
from gputensor.core.primitives import (
    Matmul,
    MatmulThenPointwise,
    MatmulWithRowSums,
    PointwiseThenReduce,
    Reduce,
)
from gputensor.core.tensor import alias
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.expression import lower
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
    argument,
    assert_close,
    audits,
    emulated_gpu,
    fetch,
    place,
    plan_for,
    random_array,
    run,
    shrunk,
    signature,
)
from tests.compile_check import collecting_launches

MATMUL = Matmul(False)


def affine_and_gelu(product, bias, by_row, gain, residual, shift):
    affine = (product + bias) * by_row * gain + residual - shift
    return affine, functions.gelu(affine), affine > 0


def added(product, total):
    return product + total


def product_and_extra(product, extra):
    return extra, product


def gelu_in_f64(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def epilogue(formula, dtype, extras, outputs):
    lowered = lower(formula, (dtype._compute, *extras), None, outputs)
    return MatmulThenPointwise(MATMUL, lowered.primitive)


def drawn(shape, dtype, device, layout="contiguous", seed=0, repeated_to=None):
    """A tensor, and its values in f64."""
    tensor = place(random_array(shape, dtype, seed), device, layout)
    if repeated_to:
        tensor = alias(tensor, broadcast(tensor._layout, repeated_to))
    return tensor, fetch(tensor).astype(np.float64)


def kernel_names(primitive, *tensors):
    signatures = [signature(x.shape, x.dtype, x._layout) for x in tensors]
    return [launch.kernel.__name__ for launch in plan_for("h100", primitive, *signatures).launches]


def check_epilogue(device, a_shape, n, dtype, layout="contiguous"):
    *batch, m, k = a_shape
    shape = (int(np.prod(batch)) * m, n)
    a, a64 = drawn(a_shape, dtype, device)
    b, b64 = drawn((*batch, k, n), dtype, device, seed=1)
    bias, bias64 = drawn((n,), dtype, device, seed=2, repeated_to=shape)
    by_row, by_row64 = drawn((shape[0], 1), dtype, device, seed=3, repeated_to=shape)
    gain, gain64 = drawn((), dtype, device, seed=4, repeated_to=shape)
    residual, residual64 = drawn(shape, dtype, device, layout, seed=5)
    first, _ = drawn(shape, dtype, device, "contiguous" if layout == "broadcast" else layout)
    primitive = epilogue(affine_and_gelu, dtype, (dtype,) * 4 + (None,), (dtype, dtype, bool_))
    inputs = a, b, bias, by_row, gain, residual

    affine, gelu, positive = run(primitive, inputs, [first, (shape, dtype), (shape, bool_)], [0.25])

    expected = ((a64 @ b64).reshape(shape) + bias64) * by_row64 * gain64 + residual64 - 0.25
    scale = np.sqrt(k) if dtype.size_in_bytes > 2 else 0.01
    assert_close(affine, expected, dtype, scale)
    assert_close(gelu, gelu_in_f64(expected), dtype, scale)
    assert (positive == (expected > 0))[abs(expected) > 1e-3].all()
    return kernel_names(primitive, *inputs, first, first, alias(first))


@pytest.mark.parametrize("dtype", [bf16, f16, f32, f64], ids=str)
@pytest.mark.parametrize(
    ("a_shape", "n", "kernels"),
    [
        ((70, 24), 40, ["matmul"]),
        ((2, 3, 5, 9), 7, ["matmul"]),
        ((1, 40), 24, ["matvec"]),
        ((3, 1, 40), 24, ["matvec"]),
        ((2, 19, 40), 1, ["matvec"]),
        ((1, 1), 1, ["matvec"]),
    ],
)
def test_an_epilogue_sees_the_product_and_every_kind_of_extra(device, a_shape, n, kernels, dtype):
    assert check_epilogue(device, a_shape, n, dtype) == kernels


@pytest.mark.parametrize(
    ("a_shape", "n", "first"),
    [((2, 5, 2100), 24, "matmul"), ((3, 9000), 5, "matmul"), ((1, 40000), 3, "matvec")],
)
def test_with_k_split_the_epilogue_runs_where_the_sums_finish(device, a_shape, n, first):
    assert check_epilogue(device, a_shape, n, bf16) == [first, "finish_splits"]


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(("a_shape", "n"), [((20, 16), 24), ((6, 2100), 8), ((1, 16), 24)])
def test_extras_and_outputs_may_have_any_strides(device, a_shape, n, layout):
    check_epilogue(device, a_shape, n, f32, layout)


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_the_largest_tile_goes_through_its_epilogue_in_slices(kernel_device, monkeypatch, gpu):
    monkeypatch.setattr(matmul_choice, "ranked", lambda _gpu, _problem, choices: choices)
    device = shrunk(kernel_device, gpu, 1)
    with collecting_launches(device._backend.runtime.gpu) as launches:
        check_epilogue(device, (120, 256), 240, bf16)
    if kernel_device == "emulated":
        assert [argument(launches[0], name).value for name in ("BLOCK_N", "SLICE")] == [256, 32]


@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(70, 16, 40), (5, 2100, 8), (1, 16, 40), (300, 8, 300)])
def test_an_output_may_be_an_extra(device, m, k, n, dtype):
    (a, a64), (b, b64) = drawn((m, k), dtype, device), drawn((k, n), dtype, device, seed=1)
    total, total64 = drawn((m, n), f32, device, seed=2)
    (got,) = run(epilogue(added, dtype, (f32,), (f32,)), (a, b, total), [total])
    assert_close(got, a64 @ b64 + total64, f32, np.sqrt(k))

    swapping = epilogue(product_and_extra, dtype, (f32,), (f32, f32))
    old, new = run(swapping, (a, b, total), [((m, n), f32), total])
    np.testing.assert_array_equal(old, got)
    assert_close(new, a64 @ b64, f32, np.sqrt(k))


@pytest.mark.parametrize(
    ("dtype", "sums_dtype"), [(bf16, bf16), (f16, f32), (f32, f32), (f64, f64)], ids=str
)
@pytest.mark.parametrize("layout", ["transposed", "stepped"])
@pytest.mark.parametrize(("m", "k", "n"), [(72, 40, 136), (24, 2100, 16), (1, 50, 8), (9, 50, 1)])
def test_row_sums(device, m, k, n, layout, dtype, sums_dtype):
    (a, a64), (b, b64) = drawn((m, k), dtype, device, layout), drawn((k, n), dtype, device, seed=1)
    product, sums = run(MatmulWithRowSums(MATMUL), (a, b), [((m, n), dtype), ((m,), sums_dtype)])
    assert_close(product, a64 @ b64, dtype, np.sqrt(k))
    assert_close(sums, a64.sum(1), sums_dtype, np.sqrt(k))


def test_row_sums_without_asynchronous_tensor_cores():
    device = emulated_gpu("a100")
    (a, a64), (b, _) = drawn((24, 300), bf16, device, "transposed"), drawn((300, 16), bf16, device)
    _, sums = run(MatmulWithRowSums(MATMUL), (a, b), [((24, 16), bf16), ((24,), f32)])
    assert_close(sums, a64.sum(1), f32, 17)


def test_an_infinity_reaches_only_its_own_rows_sum(device):
    values = np.ones((24, 40), bf16._numpy)
    values[3, 7], values[5, 0] = np.inf, np.nan
    inputs = place(values, device), place(np.zeros((40, 16), bf16._numpy), device)
    _, sums = run(MatmulWithRowSums(MATMUL), inputs, [((24, 16), bf16), ((24,), f32)])
    np.testing.assert_array_equal(sums, values.astype(np.float32).sum(1))


def scaled_exp(x, y, z, scale):
    """It is not 0 where its inputs are, so a lane past the end would show in any reduction."""
    return functions.exp(x * scale) * 0.5 + y * z + 1


def reduction_of(formula, dtypes, reduction, dims):
    return PointwiseThenReduce(
        lower(formula, dtypes, None, None).primitive, Reduce(reduction, dims)
    )


def check_reduction(device, shape, dims, reduction, dtype, layout="contiguous"):
    x, x64 = drawn(shape, dtype, device, layout)
    y, y64 = drawn(shape[-1:], dtype, device, seed=1, repeated_to=shape)
    z, z64 = drawn((*shape[:-1], 1), dtype, device, seed=2, repeated_to=shape)
    expected = getattr(np, reduction)(np.exp(x64 / 2) / 2 + y64 * z64 + 1, dims, keepdims=True)
    primitive = reduction_of(scaled_exp, (dtype, dtype, dtype, None), reduction, dims)
    (got,) = run(primitive, (x, y, z), [(expected.shape, dtype)], [0.5])
    assert_close(got, expected, dtype, abs(expected).max())


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dims", [(), (0,), (2,), (0, 2), (0, 1, 2)])
def test_a_map_is_reduced_over_any_dims(device, dims, reduction):
    check_reduction(device, (5, 3, 37), dims, reduction, f32)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("dtype", [bf16, f64], ids=str)
def test_a_reduced_maps_inputs_may_have_any_strides(device, dtype, layout):
    check_reduction(device, (4, 6, 16), (0, 1), "sum", dtype, layout)


@pytest.mark.parametrize(
    ("shape", "dims", "reduction", "layout"),
    [
        ((70001,), (0,), "mean", "contiguous"),
        ((2, 40000), (1,), "min", "contiguous"),
        ((700, 100), (0,), "sum", "contiguous"),
        ((3, 250, 100), (0, 2), "max", "transposed"),
        ((3, 250, 100), (1,), "sum", "stepped"),
    ],
)
def test_a_reduced_map_spans_blocks_and_splits(device, shape, dims, reduction, layout):
    check_reduction(device, shape, dims, reduction, f32, layout)


def greater(x, y):
    return x > y


@pytest.mark.parametrize("length", [100, 270001])
def test_reduced_ints_bools_and_nans(device, length):
    x, y = (random_array((length,), i8, seed) for seed in (0, 1))
    inputs = place(x, device), place(y, device)
    for formula, values, dtype in ((added, x + y, i8), (greater, x > y, bool_)):
        for reduction, out in (("sum", i64), ("min", dtype)):
            (got,) = run(reduction_of(formula, (i8, i8), reduction, (0,)), inputs, [((1,), out)])
            assert got[0] == getattr(values, reduction)()
    floats = np.ones(length, np.float32)
    floats[length // 3] = np.nan
    primitive = reduction_of(added, (f32, f32), "max", (0,))
    assert np.isnan(run(primitive, [place(floats, device)] * 2, [((1,), f32)])).all()


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_a_reduced_map_loads_16_bytes_at_a_time(gpu, dims):
    shape = (8192, 4096)
    whole, out = signature(shape, bf16), [1 if dim in dims else shape[dim] for dim in (0, 1)]
    bias = signature(shape, bf16, Layout(shape, (0, 1), 0))
    primitive = reduction_of(scaled_exp, (bf16, bf16, bf16, None), "sum", dims)
    found = audits(gpu, primitive, whole, bias, whole, signature(tuple(out), f32))[0]
    assert (found.widest_load, found.spill_bytes) == (16, 0)


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "layout"),
    [
        (1, 768, 3072, bf16, "contiguous"),
        (64, 16384, 64, bf16, "contiguous"),
        (1000, 100, 999, bf16, "transposed"),
        (2048, 512, 2048, f32, "contiguous"),
    ],
)
def test_epilogues_compile_in_every_kernel(m, k, n, dtype, layout):
    primitive = epilogue(affine_and_gelu, dtype, (dtype,) * 4 + (None,), (dtype, dtype, bool_))
    repeated = [signature((m, n), dtype, Layout((m, n), s, 0)) for s in ((0, 1), (1, 0), (0, 0))]
    factors = signature((m, k), dtype), signature((k, n), dtype)
    whole = [signature((m, n), each, layout) for each in (dtype, dtype, dtype, bool_)]
    for found in audits("h100", primitive, *factors, *repeated, *whole):
        # Seven operands of single-element accesses need more addresses than there are registers.
        assert found.spill_bytes <= (64 if layout == "transposed" else 0), found
