import numpy as np
import pytest
import torch

from gputensor.core.dtypes import bf16, f16, f32, f64
from gputensor.core.primitives import Softmax, SoftmaxBackward
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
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

both_forms = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log"])


def reference(x, log):
    x = torch.from_numpy(x.astype(np.float64))
    return (x.log_softmax(-1) if log else x.softmax(-1)).numpy()


def check(device, shape, dtype, log, layout="contiguous", out_layout="contiguous"):
    def blank():
        return place(np.zeros(shape, dtype._numpy), device, out_layout)

    x = place((3 * random_array(shape, f64)).astype(dtype._numpy), device, layout)
    (y,) = run(Softmax(log), [x], [blank()])
    assert_close(y, reference(fetch(x), log), dtype, scale=1 if log else 1e-4)

    grad, y = place(random_array(shape, dtype, seed=1), device, layout), place(y, device)
    (grad_x,) = run(SoftmaxBackward(log), [grad, y], [blank()])
    grads, ys = (torch.from_numpy(fetch(t).astype(np.float64)) for t in (grad, y))
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    expected = backward(grads, ys, -1, torch.float64).numpy()
    assert_close(grad_x, expected, dtype, scale=max(np.abs(expected).max(), 1e-2))


@both_forms
@pytest.mark.parametrize("dtype", [f32, f64, bf16, f16], ids=str)
def test_dtypes(kernel_device, dtype, log):
    check(kernel_device, (5, 48), dtype, log)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("out_layout", ["contiguous", "transposed", "stepped"])
def test_layouts(kernel_device, layout, out_layout):
    check(kernel_device, (8, 3, 12), f32, False, layout, out_layout)


@pytest.mark.parametrize(
    "shape",
    [(1,), (7,), (9, 1), (513, 4), (257, 8), (129, 9), (3, 32), (3, 33), (3, 1024), (3, 1025)],
    ids=str,
)
def test_sizes_about_the_blocks(kernel_device, shape):
    check(kernel_device, shape, f32, False)


@both_forms
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 16384), "contiguous"),
        ((2, 16385), "offset"),
        ((1, 32768), "contiguous"),
        ((2, 32769), "stepped"),  # split
        ((5, 32769), "contiguous"),  # rows enough not to split
        ((1, 36865), "contiguous"),  # split, with an end that wraps round
        ((17, 512), "transposed"),
        ((17, 513), "transposed"),
        ((5, 2100), "transposed"),
    ],
    ids=str,
)
def test_wide_rows(kernel_device, shape, layout, log):
    check(shrunk(kernel_device), shape, f32, log, layout)


@both_forms
@pytest.mark.parametrize(
    ("columns", "multiprocessors"), [(3, 1), (4097, 1), (33000, 1), (33000, 8)]
)
def test_infinities_and_nan(kernel_device, columns, multiprocessors, log):
    x = np.zeros((7, columns), np.float32)
    x[0, :-1] = x[1, 1:] = x[2] = x[3, 1:] = -np.inf
    x[3, 0] = x[4, -1] = np.nan
    x[5, 1] = np.inf
    x[6] = 3e38
    device = shrunk(kernel_device, multiprocessors=multiprocessors)
    (y,) = run(Softmax(log), [place(x, device)], [(x.shape, f32)])
    assert y[0, -1] == y[1, 0] == (0 if log else 1)
    assert np.isnan(y[2:6]).all()
    assert_close(y[[0, 1, 6]], reference(x[[0, 1, 6]], log), f32, scale=0)


@pytest.mark.parametrize("columns", [8 * 4096 + 3, 9 * 4096 - 3])
def test_odd_rows_start_at_every_alignment(kernel_device, columns):
    check(shrunk(kernel_device), (8, columns), f16, True)


def test_rows_far_apart(kernel_device):
    check(kernel_device, (2, 3), f16, False, far_apart(3))


def tensors(count, shape, dtype, layout="contiguous"):
    return [signature(shape, dtype, layout)] * count


def test_rows_are_read_once_up_to_the_limits():
    for primitive, count, columns in (
        (Softmax(False), 2, 2**15),
        (SoftmaxBackward(True), 3, 2**14),
    ):
        (launch,) = plan_for("h100", primitive, *tensors(count, (9, columns), f32)).launches
        assert "wide" not in launch.kernel.__name__


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("rows", [1, 2, 16, 100, 512, 4096, 2**22])
def test_64_mb_fill_the_gpu(rows, layout):
    shape = (rows, 2**24 // rows)
    for primitive, count in ((Softmax(False), 2), (SoftmaxBackward(False), 3)):
        plan = plan_for("h100", primitive, *tensors(count, shape, f32, layout))
        assert all(launch.programs >= plan.gpu.multiprocessors for launch in plan.launches)


@pytest.mark.parametrize("columns", [5, 768])
def test_a_new_batch_size_compiles_nothing(columns):
    first, *others = (
        variants("h100", Softmax(False), *tensors(2, (batch, columns), bf16))
        for batch in (1, 3, 16, 1000)
    )
    assert others == [first] * 3


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((2**20, 8), bf16, "contiguous"),
        ((16384, 1024), bf16, "contiguous"),
        ((4096, 16384), f32, "contiguous"),
        ((1024, 32768), bf16, "contiguous"),
        ((1024, 32768), f32, "contiguous"),
        ((4096, 50304), bf16, "contiguous"),
        ((1, 2**24), f32, "contiguous"),
        ((65536, 256), bf16, "transposed"),
        ((4096, 4096), bf16, "transposed"),
    ],
    ids=str,
)
def test_compiled_code(gpu, shape, dtype, layout):
    for primitive, count in ((Softmax(False), 2), (SoftmaxBackward(False), 3)):
        kernels = audits(gpu, primitive, *tensors(count, shape, dtype, layout))
        assert {(k.widest_load, k.spill_bytes) for k in kernels} == {(16, 0)}
        assert kernels[-1].widest_store == 16
