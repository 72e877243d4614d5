import numpy as np
import pytest
import torch

from gputensor.core.dtypes import bf16, f16, f32, f64
from gputensor.core.primitives import RmsNorm, RmsNormBackward
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
    assert_close,
    audits,
    fetch,
    place,
    plan_for,
    random_array,
    run,
    shrunk,
    signature,
    variants,
)


def check(device, shape, dtype, layout="contiguous", weight_dtype=None, eps=0.1):
    weight_dtype = weight_dtype or dtype
    x, grad = (place(random_array(shape, dtype, seed), device, layout) for seed in (0, 1))
    weight = place(random_array(shape[-1:], weight_dtype, 2), device, layout)
    (y,) = run(RmsNorm(), [x, weight], [(shape, dtype)], [eps])
    outputs = [(shape, dtype), (weight.shape, weight_dtype)]
    grad_x, grad_weight = run(RmsNormBackward(), [grad, x, weight], outputs, [eps])

    x, weight, grad = (
        torch.tensor(fetch(t).astype(np.float64), requires_grad=True) for t in (x, weight, grad)
    )
    expected = torch.rms_norm(x, shape[-1:], weight, eps)
    expected.backward(grad)
    assert_close(y, expected.detach().numpy(), dtype, scale=1e-2)
    assert_close(grad_x, x.grad.numpy(), dtype)
    assert_close(grad_weight, weight.grad.numpy(), weight_dtype, scale=x[..., 0].numel() ** 0.5)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(f32, f32), (f64, f64), (bf16, bf16), (f16, f16), (bf16, f32), (f16, f32)],
    ids=str,
)
def test_dtypes(kernel_device, dtype, weight_dtype):
    check(kernel_device, (70, 48), dtype, weight_dtype=weight_dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kernel_device, layout):
    check(kernel_device, (8, 3, 12), f32, layout)


@pytest.mark.parametrize(
    "shape",
    [(1,), (7,), (9, 1), (255, 8), (257, 8), (65, 9), (3, 32), (3, 33), (41, 1024), (20, 1025)],
    ids=str,
)
def test_sizes_about_the_blocks(kernel_device, shape):
    check(shrunk(kernel_device, multiprocessors=1), shape, f32)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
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
def test_wide_rows(kernel_device, shape, layout):
    check(shrunk(kernel_device), shape, f32, layout)


def test_eps_of_zero_leaves_the_weight_gradient_finite(kernel_device):
    check(kernel_device, (3, 5), f32, eps=0.0)


def test_halves_are_squared_in_f32(kernel_device):
    x, weight = (place(np.array(v, np.float16), kernel_device) for v in ([300, 400], [1, 1]))
    (y,) = run(RmsNorm(), [x, weight], [((2,), f16)], [1e-6])
    assert y.tolist() == np.array([0.8486, 1.1318], np.float16).tolist()


@pytest.mark.parametrize("columns", [5, 9000])
def test_no_rows_give_a_weight_gradient_of_zeros(kernel_device, columns):
    x, weight = (place(np.ones(s, np.float32), kernel_device) for s in ((0, columns), columns))
    outputs = [(x.shape, f32), (weight.shape, f32)]
    _, grad_weight = run(RmsNormBackward(), [x, x, weight], outputs, [1e-6])
    assert grad_weight.tolist() == [0] * columns


def forward(shape, dtype, layout="contiguous"):
    x, weight = signature(shape, dtype, layout), signature(shape[-1:], dtype)
    return RmsNorm(), x, weight, signature(shape, dtype)


def backward(shape, dtype, layout="contiguous"):
    _, x, weight, out = forward(shape, dtype, layout)
    return RmsNormBackward(), x, x, weight, out, weight


def test_rows_are_read_once_up_to_the_limits():
    for case, names in (
        (forward((4096, 32768), f32), ["rms_norm"]),
        (backward((4096, 8192), f32), ["rms_norm_backward", "reduce"]),
    ):
        assert [launch.kernel.__name__ for launch in plan_for("h100", *case).launches][:2] == names


def test_partial_sums_are_small_beside_the_rows():
    plan = plan_for("h100", *backward((16384, 768), bf16))
    assert 2 * sum(plan.scratch_bytes) < 0.05 * (3 * 16384 * 768 * 2)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("rows", [1, 2, 16, 100, 512, 2048, 4096, 2**22])
def test_64_mb_fill_the_gpu(rows, layout):
    for case in (forward, backward):
        plan = plan_for("h100", *case((rows, 2**24 // rows), f32, layout))
        main = [launch for launch in plan.launches if launch.kernel.__name__ != "reduce"]
        assert min(launch.programs for launch in main) >= plan.gpu.multiprocessors


@pytest.mark.parametrize("case", [forward, backward])
def test_a_new_batch_size_compiles_nothing(case):
    first, *others = (variants("h100", *case((n, 768), bf16)) for n in (2048, 2049, 3000, 16384))
    assert others == [first] * 3


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2**20, 64), bf16),
        ((16384, 768), bf16),
        ((16384, 768), f32),
        ((8192, 4096), bf16),
        ((4096, 8192), bf16),
        ((4096, 8192), f32),
        ((1024, 32768), bf16),
        ((1024, 65536), bf16),
        ((1, 2**24), f32),
    ],
    ids=str,
)
def test_compiled_code(gpu, shape, dtype):
    for case in (forward, backward):
        kernels = audits(gpu, *case(shape, dtype))
        assert not any(k.spill_bytes or k.has_float_atomics for k in kernels)
        main = [k for k in kernels if k.kernel != "reduce"]
        assert {k.widest_load for k in main} == {16}
        assert main[-1].widest_store == 16


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(("case", "columns"), [(forward, 32767), (backward, 8191)])
def test_compiled_code_for_the_widest_odd_rows(gpu, case, columns):
    # Each element has its own address and mask here. A few spills cost less than a second read.
    assert audits(gpu, *case((4096, columns), bf16))[0].spill_bytes <= 160
