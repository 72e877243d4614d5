import numpy as np
import pytest
import torch
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dtypes import bf16, f16, f32, f64
from gputensor.core.tensor import empty
from gputensor.nn.functional.norms import layer_norm, rms_norm
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, random_array, shrunk
from tests.compile_check import check_compiles, distinct_variants
from tests.ops.nn.against_torch import compare, leaf, planning, random_leaf, unwritten


def check(device, shape, dtype=f32, layout="contiguous", dims=1, dtypes=None, **options):
    x, sizes = random_leaf(shape, dtype, device, layout), shape[-dims:]
    weight, bias = (
        random_leaf(sizes, own, device, layout, seed) if own else None
        for seed, own in enumerate(dtypes or (dtype, dtype), 1)
    )
    out = compare(layer_norm, T.layer_norm, x, sizes, weight, bias, 0.1, **options)
    assert out.dtype is dtype


@pytest.mark.parametrize(
    ("dtype", "dtypes"),
    [
        (f32, (f32, None)),
        (f32, (None, f32)),
        (f32, (None, None)),
        (f64, (f64, f64)),
        (bf16, (bf16, bf16)),
        (f16, (f16, f16)),
        (bf16, (f32, f32)),
        (f16, (f16, f32)),
    ],
    ids=str,
)
def test_dtypes_and_optional_parameters(device, dtype, dtypes):
    check(device, (70, 48), dtype, dtypes=dtypes)


@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (1, 2)], ids=str)
def test_frozen_inputs(device, frozen):
    shapes = (70, 48), (48,), (48,)
    x, weight, bias = (
        random_leaf(shape, f32, device, seed=i).requires_grad_(i not in frozen)
        for i, shape in enumerate(shapes)
    )
    compare(layer_norm, T.layer_norm, x, (48,), weight, bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 2])
def test_layouts(device, layout, dims):
    check(device, (8, 3, 12), layout=layout, dims=dims)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((7,), "contiguous"),
        ((0, 7), "contiguous"),
        ((255, 8), "contiguous"),
        ((257, 8), "contiguous"),
        ((65, 9), "contiguous"),
        ((41, 1024), "contiguous"),
        ((130, 1025), "contiguous"),
        ((2, 8192), "contiguous"),
        ((9, 8193), "offset"),
        ((1, 32768), "contiguous"),
        ((2, 32769), "stepped"),  # split
        ((5, 32769), "contiguous"),  # rows enough not to split
        ((17, 512), "transposed"),
        ((17, 513), "transposed"),
        ((5, 2100), "transposed"),
    ],
    ids=str,
)
def test_sizes_about_the_blocks(device, shape, layout):
    check(shrunk(device), shape, layout=layout)


def test_many_rows_add_up_accurately():
    x, bias = gt.zeros((2**18, 2)), gt.zeros(2, requires_grad=True)
    grad = layer_norm(x, 2, bias=bias).backward(x + 0.1)[bias]
    assert grad.tolist() == pytest.approx([2**18 / 10] * 2, rel=1e-6)


def test_a_row_far_from_zero(device):
    out = layer_norm(gt.tensor([10000.0, 10001.0, 10002.0]), 3, eps=0)
    np.testing.assert_allclose(fetch(out), np.array([-1, 0, 1]) * 1.5**0.5, atol=1e-6)


@pytest.mark.parametrize(("columns", "second"), [(1000, False), (32769, False), (1000, True)])
def test_no_cancellation(device, columns, second):
    x = random_array((2, columns), f32) + np.float32(1e5)
    x[1, 0] = 0
    device = shrunk(device)
    weight = random_leaf((columns,), f32, device, seed=1)
    compare(layer_norm, T.layer_norm, leaf(x, device), (columns,), weight, second=second)


def test_constant_rows_give_the_bias_and_nan_stays_in_its_row(device):
    x = gt.tensor([[0.1] * 3, [1.0, np.nan, 2.0], [1.0, np.inf, 2.0]])
    out = fetch(layer_norm(x, 3, bias=gt.tensor([1.0, 2.0, 3.0])))
    np.testing.assert_array_equal(out, [[1, 2, 3]] + [[np.nan] * 3] * 2)


def test_eps_of_zero_leaves_the_weight_gradient_finite(device):
    x, weight = random_leaf((3, 5), f32, device), random_leaf((5,), f32, device, seed=1)
    compare(layer_norm, T.layer_norm, x, (5,), weight, eps=0.0)


@pytest.mark.parametrize("dtypes", [(f64, f64), (f64, None), (None, None)], ids=str)
def test_second_derivatives(device, dtypes):
    check(device, (4, 3, 2), f64, dims=2, dtypes=dtypes, second=True, tolerance=1e-12)


def test_a_recorded_backward_with_only_a_bias():
    x, bias = (random_leaf(shape, f64, gt.Device("cpu")) for shape in ((4, 6), (6,)))
    grads = layer_norm(x, 6, bias=bias).backward(create_graph=True)
    assert grads[bias].tolist() == [4] * 6


def test_the_decomposition():
    with decomposed():
        check(gt.Device("cpu"), (4, 6), f64, second=True, tolerance=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(device, weighted):
    x = random_leaf((4, 3, 2), f32, device)
    weight = random_leaf((3, 2), f32, device, seed=1) if weighted else None
    compare(rms_norm, T.rms_norm, x, (3, 2), weight, 0.1)


@pytest.mark.parametrize("dtype", [f64, f32, bf16], ids=str)
def test_the_default_eps_of_rms_norm(dtype):
    expected = T.rms_norm(torch.full((2,), 2.0**-26, dtype=getattr(torch, dtype._long_name)), (2,))
    actual = rms_norm(gt.tensor([2.0**-26] * 2, dtype=dtype), 2)
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-6)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_meta_tensors(norm):
    x, weight = (empty(s, bf16, gt.Device("cpu"), True).requires_grad_() for s in ((2, 3), (3,)))
    out = norm(x, 3, weight)
    assert (out.is_meta, out.shape, out.backward()[weight].shape) == (True, (2, 3), (3,))


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: {"normalized_shape": 2}, gt.ShapeError, r"\(2,\) must be the last"),
        (lambda: {"normalized_shape": ()}, gt.ShapeError, "one or more"),
        (lambda: {"weight": gt.ones((1, 3))}, gt.ShapeError, r"weight has shape \(1, 3\)"),
        (lambda: {"weight": gt.ones(3, dtype=f64)}, gt.DTypeError, "f32 and f64"),
        (lambda: {"eps": -1.0}, gt.ArgumentError, "eps"),
    ],
)
def test_errors(norm, arguments, error, message):
    with pytest.raises(error, match=f"{norm.__name__}: .*{message}"):
        norm(gt.ones((2, 3)), **{"normalized_shape": 3} | arguments())


def launches_of(gpu, shape, dtype):
    with planning(gpu) as launches:
        x, weight, bias = (unwritten(s, dtype, True) for s in (shape, shape[-1:], shape[-1:]))
        layer_norm(x, shape[-1], weight, bias).backward(unwritten(shape, dtype))
    return [launch for launch in launches if launch.kernel.__name__.startswith("layer_norm")]


def test_rows_are_read_once_up_to_the_limits():
    assert len(launches_of("h100", (4096, 8192), f32)) == 2
    assert launches_of("h100", (4096, 32768), f32)[0].kernel.__name__ == "layer_norm"


@pytest.mark.parametrize("rows", [1, 100, 4096, 2**21])
def test_64_mb_fill_the_gpu(rows):
    assert min(launch.programs for launch in launches_of("h100", (rows, 2**24 // rows), f32)) >= 132


def test_a_new_batch_size_compiles_nothing():
    launches = [each for n in (2048, 3001, 16384) for each in launches_of("h100", (n, 768), bf16)]
    assert len(distinct_variants(launches)) == 2


@pytest.mark.parametrize(
    ("gpu", "shape", "dtype"),
    [
        ("h100", (16384, 768), bf16),
        ("a100", (16384, 768), bf16),
        ("h100", (16384, 768), f32),
        ("h100", (4096, 8192), bf16),
        ("h100", (1024, 65536), bf16),
    ],
    ids=str,
)
def test_compiled_code(gpu, shape, dtype):
    for _, found in check_compiles(launches_of(gpu, shape, dtype), gpu):
        assert (found.spill_bytes, found.widest_load) == (0, 16)
        assert found.widest_store == 16 or found.kernel.endswith("sums")


def test_compiled_code_for_the_widest_odd_rows():
    # Each element has its own address and mask here. A few spills cost less than a second read.
    for _, found in check_compiles(launches_of("h100", (4096, 8191), bf16), "h100"):
        assert found.spill_bytes <= 256


def test_compiled_code_for_channels_first():
    with planning("h100") as launches:
        layer_norm(unwritten((16, 768, 64), f32, True).transpose(1, 2), 768).backward()
    chosen = [launch for launch in launches if launch.kernel.__name__.startswith("layer_norm")]
    assert not any(found.spill_bytes for _, found in check_compiles(chosen, "h100"))
