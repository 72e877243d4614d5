"""Convolutions against PyTorch's in float64, from the same rounded values."""

from functools import partial

import numpy as np
import pytest
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dispatch import observing
from gputensor.core.layout import Layout, permute, row_major
from gputensor.core.primitives import Convolution, TransposedConvolution
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, shrunk
from tests.ops.nn.against_torch import assert_matches, compare, in_torch, random_leaf

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

NAMES = ("conv1d", "conv2d", "conv_transpose2d")
DTYPES = (gt.f32, gt.bf16, gt.f64, gt.f16)
# A group's channels in and out: depthwise, thin, odd, and whole vectors.
WIDTHS = ((1, 1), (1, 3), (2, 1), (3, 2), (3, 8), (5, 7), (8, 16), (16, 8), (1, 16))


def channels_last(shape):
    order = (0, *range(2, len(shape)), 1)
    return permute(row_major(tuple(shape[dim] for dim in order)), tuple(np.argsort(order).tolist()))


def leaf(shape, dtype, device, layout="contiguous", seed=0):
    layout = channels_last(shape) if layout == "channels last" else layout
    return random_leaf(shape, dtype, device, layout, seed)


def check(name, *tensors, second=False, **options):
    ours, theirs = (partial(getattr(module, name), **options) for module in (F, T))
    return compare(ours, theirs, *tensors, second=second)


def random_case(name, seed, device, dtype=None):
    rng = np.random.default_rng([seed, NAMES.index(name)])
    dims, dtype = 1 if name == "conv1d" else 2, dtype or DTYPES[seed % len(DTYPES)]

    def ints(low, high):
        return tuple(rng.integers(low, high, dims, endpoint=True).tolist())

    def tensor(shape):
        layouts = (*LAYOUTS, *["channels last"] * 3 * (len(shape) > 2))
        return leaf(shape, dtype, device, layouts[rng.integers(len(layouts))], rng.integers(99))

    groups, (ins, outs) = int(rng.choice([1, 1, 2, 3])), WIDTHS[seed % len(WIDTHS)]
    kernel, stride, dilation, padding = ints(1, 4), ints(1, 3), ints(1, 3), ints(0, 3)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    reach = (np.array(kernel) - 1) * dilation + 1
    if name == "conv_transpose2d":
        least = np.maximum(-((reach - 1 - 2 * np.array(padding)) // stride) + 1, 1)
        options["output_padding"] = ints(0, np.array(stride) - 1)
        weight = tensor((groups * ins, outs, *kernel))
    else:
        least = np.maximum(reach - 2 * np.array(padding), 1)
        weight = tensor((groups * outs, ins, *kernel))
    x = tensor((int(rng.integers(1, 4)), groups * ins, *ints(least, least + 6)))
    bias = [tensor((groups * outs,))] if rng.integers(2) else []
    return (x, weight, *bias), options


def seeds(device, request, on_cpu, on_kernels):
    return range(on_cpu if device.type == "cpu" or request.config.option.full else on_kernels)


@pytest.mark.parametrize("name", NAMES)
def test_random_cases(device, request, name):
    for seed in seeds(device, request, 200, 12):
        tensors, options = random_case(name, seed, device)
        try:
            check(name, *tensors, **options)
        except Exception as error:
            error.add_note(f"seed {seed}: {[x._layout for x in tensors]}, {options}")
            raise


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives(device, request, name):
    for seed in seeds(device, request, 18, 1):
        tensors, options = random_case(name, 5 + seed, device, gt.f64)
        check(name, *tensors, second=True, **options)


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "options"),
    [
        (3, 16, 7, {"stride": 2, "padding": 3}),
        (16, 32, 1, {"stride": 2}),
        (72, 72, 3, {"stride": 2, "padding": 1, "groups": 72}),
        (8, 8, (4, 3), {"padding": "same", "dilation": (1, 2)}),
        (8, 8, 2, {"padding": "valid", "stride": (4, 6), "dilation": (2, 4)}),
    ],
    ids=["stem", "shortcut", "depthwise", "same", "stride and dilation share a factor"],
)
def test_layers(device, channels, filters, kernel, options):
    device = shrunk(device)
    shape = (filters, channels // options.get("groups", 1), *np.broadcast_to(kernel, 2).tolist())
    x = leaf((1, channels, 11, 12), gt.bf16, device, "channels last")
    check("conv2d", x, leaf(shape, gt.bf16, device, seed=1), **options)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("width", [3, 5], ids=["thin", "padded"])
def test_each_group_has_its_own_part_of_a_strided_bias(device, name, width):
    x = leaf((1, 3 * width, 3, 4), gt.f32, device)
    weight = leaf((3 * width, width, 2, 1), gt.f32, device, seed=1)
    check(name, x, weight, leaf((3 * width,), gt.f32, device, "stepped", seed=2), groups=3)


@pytest.mark.parametrize("name", NAMES)
def test_a_lone_sample(device, name):
    sizes = (5,) if name == "conv1d" else (5, 4)
    x, weight = (
        leaf((2, *sizes), gt.f32, device),
        leaf((2, 2, 3, 2)[: rank_of(name)], gt.f32, device),
    )
    check(name, x, weight, leaf((2,), gt.f32, device), stride=2)


def rank_of(name):
    return 3 if name == "conv1d" else 4


def test_output_padding_may_pass_the_stride_if_not_the_dilation(device):
    x, weight = leaf((1, 2, 3, 3), gt.f32, device), leaf((2, 2, 2, 2), gt.f32, device)
    options = {"stride": (1, 2), "dilation": 4, "output_padding": 3}
    expected = T.conv_transpose2d(in_torch(x), in_torch(weight), **options)
    assert_matches(F.conv_transpose2d(x, weight, **options), expected, 1e-5)


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("far", [2**14, 2**26, 2**31 - 1])
def test_huge_steps_neither_wrap_nor_take_memory(device, channels, far):
    x, weight = (leaf((n, channels, 3, 3), gt.f32, device, seed=n) for n in (1, 4))
    values, factors = fetch(x)[0], fetch(weight)

    # Of the 3 x 3 windows, only the middle one meets the image.
    out = F.conv2d(x, weight, stride=far, padding=far)
    grads, expected = out.backward(), np.zeros((1, 4, 3, 3))
    expected[0, :, 1, 1] = (values * factors).sum((1, 2, 3))
    np.testing.assert_allclose(fetch(out), expected, atol=1e-5)
    np.testing.assert_allclose(fetch(grads[x])[0], factors.sum(0), atol=1e-5)
    np.testing.assert_allclose(fetch(grads[weight]), [values] * 4, atol=1e-5)

    # Of the 3 x 3 taps, only the middle one does.
    out = F.conv2d(x, weight, dilation=far, padding=far)
    grads, middle, expected = out.backward(), factors[:, :, 1, 1], np.zeros(weight.shape)
    expected[:, :, 1, 1] = values.sum((1, 2))
    np.testing.assert_allclose(fetch(out)[0], np.tensordot(middle, values, 1), atol=1e-5)
    np.testing.assert_allclose(fetch(grads[x])[0].T, [[middle.sum(0)] * 3] * 3, atol=1e-5)
    np.testing.assert_allclose(fetch(grads[weight]), expected, atol=1e-5)


def test_phases_that_meet_no_tap_do_not_wrap(device):
    """Only the middle tap meets the image, whose pixels 0 and 100 give the result."""
    x, weight = gt.ones((1, 1, 101), requires_grad=True), gt.tensor([[[2.0, 3.0, 4.0]]])
    out = F.conv1d(x, weight, stride=100, dilation=50_000_001, padding=50_000_001)
    assert out.tolist() == [[[3, 3]]]
    assert out.backward()[x].tolist() == [[[3, *[0] * 99, 3]]]


def test_a_changed_input_is_refused_in_backward():
    x, weight = gt.ones((1, 1, 3)), gt.ones((1, 1, 2), requires_grad=True)
    out = F.conv1d(x, weight)
    x.add_scalar_(1)
    with pytest.raises(gt.Error, match="conv1d"):
        out.backward()


def test_images_far_apart(device):
    far = Layout((2, 3, 2, 2), (2**24 + 2**20, 1, 6, 3), 0)
    check("conv2d", leaf(far.shape, gt.f16, device, far), leaf((8, 3, 1, 1), gt.f16, device))


@pytest.mark.parametrize("groups", [1, 8])
def test_a_nan_reaches_only_the_windows_that_hold_it(device, groups):
    values = np.ones((2, 8, 5, 5), np.float32)
    values[1, 0, 0, 0] = np.nan
    weight = gt.ones((8, 8 // groups, 3, 3))
    for name in NAMES[1:]:
        options = {"stride": 2, "padding": 1, "groups": groups}
        x = gt.tensor(values)
        expected = getattr(T, name)(in_torch(x), in_torch(weight), **options)
        assert_matches(getattr(F, name)(x, weight, **options), expected, 0)


def test_halves_are_summed_in_f32(device):
    x, weight = gt.ones((1, 8, 1000), dtype=gt.bf16), gt.ones((8, 8, 125), dtype=gt.bf16)
    assert F.conv1d(x, weight, stride=875).tolist() == [[[1000, 1000]] * 8]
    tap = gt.ones((8, 8, 1), dtype=gt.bf16, requires_grad=True)
    assert F.conv1d(x, tap).backward()[tap].tolist() == [[[1000]] * 8] * 8


def test_f32_keeps_every_bit(device):
    x = gt.full((1, 16, 2, 2), 1 + 2**-12)
    identity = gt.tensor(np.eye(16, dtype=np.float32)).reshape(16, 16, 1, 1)
    assert F.conv2d(x, identity)[0, 3, 1, 1].item() == 1.000244140625


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [((0, 2, 4, 4), (3, 2, 3, 3)), ((2, 0, 4, 4), (3, 0, 3, 3)), ((2, 2, 4, 4), (0, 2, 3, 3))],
)
def test_empty_sums_are_zero(device, x_shape, weight_shape):
    x, weight = (gt.ones(shape, requires_grad=True) for shape in (x_shape, weight_shape))
    bias = gt.full(weight_shape[:1], 7.0, requires_grad=True)
    out = F.conv2d(x, weight, bias)
    grads = out.backward()
    np.testing.assert_array_equal(fetch(out), np.full((x_shape[0], weight_shape[0], 2, 2), 7))
    np.testing.assert_array_equal(fetch(grads[x]), np.zeros(x_shape))
    np.testing.assert_array_equal(fetch(grads[weight]), np.zeros(weight_shape))
    np.testing.assert_array_equal(fetch(grads[bias]), np.full(weight_shape[:1], 4 * x_shape[0]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("channels", [1, 4])
def test_the_result_and_the_inputs_gradient_keep_the_inputs_order(name, batch, channels):
    rank, cpu = rank_of(name), gt.Device("cpu")
    weight = leaf((channels, channels, 3, 3)[:rank], gt.f32, cpu, "channels last")
    for layout in "contiguous", "channels last":
        x = leaf((batch, channels, 5, 6)[:rank], gt.f32, cpu, layout)
        out, made = getattr(F, name)(x, weight), {}
        with observing(
            lambda primitive, _, outs, __, made=made: made.setdefault(type(primitive), outs[0])
        ):
            grads = out.backward()
        order = range(rank) if layout == "contiguous" else (0, *range(2, rank), 1)
        assert out.permute(*order).is_contiguous()
        gradient = made[Convolution if name == "conv_transpose2d" else TransposedConvolution]
        assert gradient.reshape(x.shape).permute(*order).is_contiguous()
        assert grads[weight].is_contiguous()


def step(x, weight, bias):
    middle = F.conv2d(x, weight, bias, stride=2, padding=1).relu()
    loss = F.conv_transpose2d(middle, weight, stride=2).sqr().mean_all()
    grads = loss.backward()
    return loss.detach(), grads[x], grads[weight], grads[bias]


def test_compiled(device):
    compiled = gt.compile(step)
    for seed in range(2):
        shapes = (2, 4, 6, 6), (8, 4, 3, 3), (8,)
        tensors = [leaf(shape, gt.f32, device, seed=seed) for shape in shapes]
        tensors[0] = leaf(shapes[0], gt.f32, device, "channels last", seed)
        for ours, eager in zip(compiled(*tensors), step(*tensors), strict=True):
            assert_matches(ours, in_torch(eager), 1e-6)


def test_meta_tensors():
    shapes = (2, 4, 6, 6), (8, 4, 3, 3), (8,)
    with observing(lambda primitive, *_: pytest.fail(f"{primitive} ran")):
        results = step(*(gt.phantom(shape).requires_grad_() for shape in shapes))
    assert [(x.is_meta, x.shape) for x in results] == [(True, shape) for shape in ((), *shapes)]


@pytest.mark.parametrize(
    ("name", "x_shape", "weight_shape", "options", "message"),
    [
        ("conv2d", (4, 5), (2, 4, 3, 3), {}, r"needs an input \(\[batch,\] in, height, width\)"),
        ("conv1d", (1, 4, 5), (2, 4, 0), {}, "with taps"),
        ("conv2d", (1, 3, 5, 5), (2, 4, 3, 3), {}, "takes 4 channels, but .* has 3"),
        ("conv2d", (1, 4, 5, 5), (3, 2, 3, 3), {"groups": 2}, "groups=2 must divide"),
        ("conv2d", (1, 4, 5, 2), (2, 4, 3, 3), {}, r"spans \(3, 3\), more than .* \(5, 2\)"),
        ("conv2d", (1, 4, 5, 5), (2, 4, 3, 3), {"stride": 0}, "stride must be one int or two"),
        ("conv2d", (1, 4, 5, 5), (2, 4, 3, 3), {"dilation": (1, 1, 1)}, "dilation must be"),
        ("conv1d", (1, 4, 5), (2, 4, 3), {"padding": -1}, "padding must be one int, from 0"),
        ("conv1d", (1, 4, 5), (2, 4, 3), {"bias": gt.phantom((3,))}, r"must have shape \(2,\)"),
        ("conv_transpose2d", (1, 2, 5, 5), (2, 4, 3, 3), {"output_padding": 1}, "less than"),
        ("conv_transpose2d", (1, 2, 1, 1), (2, 4, 3, 3), {"padding": 2}, "leaves nothing"),
        ("conv_transpose2d", (1, 2, 0, 1), (2, 4, 3, 3), {}, "no pixels"),
        ("conv2d", (1, 4, 0, 5), (2, 4, 1, 1), {"padding": 1}, "no pixels"),
    ],
)
def test_bad_shapes(name, x_shape, weight_shape, options, message):
    with pytest.raises(gt.ShapeError, match=f"^{name}: .*{message}"):
        getattr(F, name)(gt.phantom(x_shape), gt.phantom(weight_shape), **options)


@pytest.mark.parametrize(
    ("padding", "message"), [("full", "'same' or 'valid'"), ("same", "needs stride 1")]
)
def test_bad_padding_modes(padding, message):
    with pytest.raises(gt.ArgumentError, match=f"^conv1d: .*{message}"):
        F.conv1d(gt.phantom((1, 4, 5)), gt.phantom((2, 4, 3)), padding=padding, stride=2)


def test_bad_dtypes():
    x = gt.ones((1, 1, 3))
    with pytest.raises(gt.KindError, match="conv1d"):
        F.conv1d(x.cast(gt.i32), x.cast(gt.i32))
    for others in [x.cast(gt.bf16)], [x, gt.ones(1, dtype=gt.bf16)]:
        with pytest.raises(gt.DTypeError, match="conv1d"):
            F.conv1d(x, *others)
