import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.nn.twins import assert_same, ints, placed, seeded_cases, twins

nan, inf = float("nan"), float("inf")


def random_images(rng, sizes, dtype, layout):
    """Few distinct values, so that maxima tie. One in five has no batch dim."""
    lead = (*ints(rng, 1, 3, 1), int(rng.choice([1, 3, 8, 20, 70])))[int(rng.random() < 0.2) :]
    return placed(rng.integers(-9, 9, (*lead, *sizes)) / 4, dtype, layout)


@pytest.mark.parametrize("name", ["MaxPool1d", "MaxPool2d", "AvgPool1d", "AvgPool2d"])
def test_windows_match_pytorch(device, name):
    dims = int(name[-2])
    for rng, dtype, layout, grad_layout in seeded_cases(device, 100, 10):
        kernel, dilation = np.array(ints(rng, 1, 4, dims)), (1,) * dims
        options = {"ceil_mode": bool(rng.integers(2))}
        if name.startswith("Max"):
            options["dilation"] = dilation = ints(rng, 1, 2, dims)
        else:
            options["count_include_pad"] = bool(rng.integers(2))
        if name == "AvgPool2d" and rng.integers(4) == 0:
            options["divisor_override"] = 3
        stride = ints(rng, 1, 4, dims) if rng.integers(4) else None
        window = tuple(kernel.tolist()), stride, ints(rng, 0, kernel // 2, dims)
        x = random_images(rng, ints(rng, (kernel - 1) * dilation + 1, 9, dims), dtype, layout)
        assert_same(*twins(name, *window, **options), x, grad_layout)


@pytest.mark.parametrize("dims", [1, 2])
def test_adaptive_averages_match_pytorch(device, dims):
    for rng, dtype, layout, grad_layout in seeded_cases(device, 60, 4):
        wanted = [*ints(rng, 1, 5, dims)]
        sizes = np.multiply(wanted, 2) if rng.integers(2) else ints(rng, 1, 9, dims)
        if dims == 2 and rng.integers(4) == 0:
            wanted[0] = None
        x = random_images(rng, sizes, dtype, layout)
        assert_same(*twins(f"AdaptiveAvgPool{dims}d", wanted), x, grad_layout)


def test_upsampling_matches_pytorch(device):
    for rng, dtype, layout, grad_layout in seeded_cases(device, 120, 5):
        dims = int(rng.choice([1, 2, 2, 3]))
        factors = tuple(rng.choice([0.5, 0.7, 1, 1.5, 1.9, 2, 2, 2.6, 3], dims).tolist())
        options = {"size": ints(rng, 1, 12, dims)} if rng.integers(2) else {"scale_factor": factors}
        x = placed(rng.normal(size=(2, 3, *ints(rng, 2, 6, dims))), dtype, layout)
        assert_same(*twins("Upsample", **options), x, grad_layout)


def test_a_maximum_takes_nan_and_never_the_padding(device):
    x = gt.tensor([[-inf, -inf, 1, nan, nan, inf, -3]], requires_grad=True)
    out = F.max_pool1d(x, 3, 2, 1)
    np.testing.assert_array_equal(out.numpy(), [[-inf, nan, nan, inf]])
    assert out.backward(gt.tensor([[1, 2, 4, inf]]))[x].tolist() == [[1, 0, 0, 6, 0, inf, 0]]


def test_a_window_may_have_more_taps_than_a_byte_counts(device):
    x = placed(np.arange(300.0).reshape(1, 1, 15, 20))
    assert_same(*twins("MaxPool2d", (15, 20)), x)


def test_a_stride_may_pass_far_beyond_the_image(device):
    assert_same(*twins("MaxPool2d", 2, 2**28, 1), placed(np.arange(24.0).reshape(1, 2, 3, 4)))


def test_a_half_precision_average_is_rounded_once(device):
    x = gt.full((1, 1, 8, 8), 60000.0, dtype=gt.f16)
    assert F.avg_pool2d(x, 8).item() == F.adaptive_avg_pool2d(x, 1).item() == 60000
    assert F.adaptive_avg_pool2d(x, 3).numpy().min() == 60000


RESIZERS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.avg_pool2d(x, 2, 1, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 3),
    "repeated": lambda x: F.interpolate(x, scale_factor=2),
    "nearest": lambda x: F.interpolate(x, 7),
}


@pytest.mark.parametrize("resize", RESIZERS.values(), ids=RESIZERS)
def test_second_derivatives(resize):
    x = placed(np.random.default_rng(0).normal(size=(1, 2, 4, 5)), gt.f64)
    assert gt.gradcheck(gt.grad(lambda x: (resize(x) ** 3).sum()), x)


@pytest.mark.parametrize("resize", RESIZERS.values(), ids=RESIZERS)
def test_an_empty_batch_and_a_meta_input_give_shapes(device, resize):
    shape = resize(gt.zeros((1, 2, 4, 5), device="cpu")).shape[1:]
    x = gt.zeros((0, 2, 4, 5), requires_grad=True)
    assert resize(x).shape == (0, *shape) and resize(x).sum().backward()[x].shape == x.shape
    assert resize(gt.phantom((1, 2, 4, 5), device="cuda:99")).shape == (1, *shape)  # never started


@pytest.mark.parametrize(
    ("name", "args"),
    [("MaxPool2d", (3, 2, 1)), ("AvgPool2d", (2,)), ("AdaptiveAvgPool2d", ((1, 1),))],
)
def test_modules_print_as_pytorchs_do(name, args):
    assert repr(getattr(nn, name)(*args)) == repr(getattr(torch.nn, name)(*args))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.max_pool2d(x, 5), gt.ShapeError, "spans 5 does not fit a size of 4"),
        (lambda x: F.max_pool2d(x, 2, padding=2), gt.ShapeError, "more than half"),
        (lambda x: F.max_pool2d(x, (2, 2, 2)), gt.ShapeError, "kernel_size must be one number"),
        (lambda x: F.avg_pool2d(x, 2, 0), gt.ShapeError, "avg_pool2d: stride"),
        (lambda x: F.max_pool2d(x, 2**40, 1, 2**39), gt.ShapeError, "at most 268435456 elements"),
        (lambda x: F.avg_pool1d(x, 2), gt.ShapeError, r"\[batch,\] channels, length"),
        (lambda x: F.max_pool2d(x.cast(gt.i32), 2), gt.KindError, "max_pool2d"),
        (lambda x: F.adaptive_avg_pool2d(x, 0), gt.ShapeError, "output_size"),
        (lambda x: F.interpolate(x), gt.ArgumentError, "either size or scale_factor"),
        (lambda x: F.interpolate(x, scale_factor=0.1), gt.ShapeError, "gives no sizes"),
        (lambda x: nn.Upsample(8, mode="smooth"), gt.Error, "nearest"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(gt.zeros((1, 2, 4, 4)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("factor", [1.001, 2.01, 2.3])
@pytest.mark.parametrize("sizes", [(9, 20), (64, 64), (65, 64), (110,), (3, 4, 5)], ids=str)
def test_a_fractional_scale_takes_pytorchs_rows(device, sizes, factor, dtype):
    x = np.arange(np.prod(sizes), dtype=dtype).reshape(1, 1, *sizes)
    expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=factor)
    assert F.interpolate(gt.tensor(x), scale_factor=factor).tolist() == expected.tolist()
