"""One call, run on our `nn` and on PyTorch's, gives the same values and gradients."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.compile_check import check_compiles, collecting_launches
from tests.nn.twins import LAYOUTS, assert_close, assert_same, placed, to_torch, twins

RNG = np.random.default_rng(0)
CASES = {}


def normal(*shape):
    return RNG.normal(size=shape)


def case(name, *args, **options):
    CASES[f"{name}-{len(CASES)}"] = name, args, options


def each(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


SIGNAL, IMAGE, VOLUME = normal(2, 4, 9), normal(2, 4, 6, 7), normal(2, 2, 5, 4, 6)
BY_DIMS = {1: SIGNAL, 2: IMAGE, 3: VOLUME}
KINKS = np.array([-30, -6, -3, -1, -0.5, -0.2, 0, 0.2, 0.5, 1, 2, 3, 6, 30.0])
A, B, C, SIGNS = normal(5, 4), normal(5, 4), normal(5, 4), np.array([1, -1, -1, 1, -1])

for name in ("relu6", "selu", "celu", "hardtanh", "hardsigmoid", "hardswish", "mish", "rrelu"):
    case(name, KINKS)
for name in ("hardshrink", "softshrink", "tanhshrink", "softsign", "glu"):
    case(name, KINKS)
case("celu", KINKS, 0.5)
case("threshold", KINKS, 0.5, -7.0)
case("prelu", IMAGE, normal(4))
case("prelu", KINKS, normal(1))
case("softmin", A, 0)

for mode in ("constant", "reflect", "replicate", "circular"):
    case("pad", SIGNAL, (3, 8), mode)
    case("pad", IMAGE, (-2, 3, 1, -1), mode)
    case("pad", VOLUME[0], (1, 2, 3, 0, 0, 4), mode)
case("pad", np.arange(6).reshape(2, 3), (1, 0, 0, 2), value=-100.0)
case("pad", A > 0, (1, 1), value=1)
case("pad", A, (0, 1), value=-np.inf)

for p in (2, 1, 3, np.inf, -1.5):
    case("normalize", SIGNAL, p)
    case("pairwise_distance", A, B[0], p)
case("normalize", np.zeros((2, 3)))
case("cosine_similarity", A[:, None], B[None], -1)
case("cosine_similarity", A, B[:, :1])
case("pdist", A[:1])
case("scaled_dot_product_attention", SIGNAL, normal(2, 3, 9), normal(2, 3, 5), normal(2, 4, 3))
case("pdist", A)
case("bilinear", SIGNAL, normal(2, 4, 3), normal(5, 9, 3), normal(5))

for options in each(reduction=("mean", "none")):
    case("margin_ranking_loss", A[:, 0], B[:, 0], SIGNS, 0.3, **options)
    case("hinge_embedding_loss", A[:, 0], SIGNS, **options)
    case("soft_margin_loss", A, np.sign(B).astype(int), **options)
    case("cosine_embedding_loss", A, B, SIGNS, -0.2, **options)
    case("triplet_margin_loss", A, B, C, 0.7, 3, swap=True, **options)
    case("triplet_margin_with_distance_loss", A, B, C, **options)
    case("multi_margin_loss", A, np.array([0, 3, 1, 1, 2]), 2, 0.8, **options)
    case("multilabel_margin_loss", A[:2], np.array([[3, 0, -1, 1], [1, 1, 2, -1]]), **options)
    case("multilabel_soft_margin_loss", A, (B > 0) * 1.0, **options)
    case("poisson_nll_loss", A, np.abs(B) + 0.5, full=True, **options)
    case("poisson_nll_loss", np.abs(A), np.abs(B), False, **options)
    case("gaussian_nll_loss", A, B, np.abs(C[:, 0]), True, 0.5, **options)
    frames = torch.tensor(normal(6, 3, 4)).log_softmax(-1).numpy()
    labels = np.array([[1, 1, 2], [3, 2, 0], [2, 2, 2]])
    case("ctc_loss", frames, labels, (6, 4, 3), (3, 2, 0), **options)
    lengths = np.array([6, 5, 2]), np.array([3, 2, 2])
    case(
        "ctc_loss",
        frames,
        np.array([1, 1, 2, 0, 2, 1, 1]),
        *lengths,
        3,
        zero_infinity=True,
        **options,
    )

case("conv3d", VOLUME, normal(4, 1, 2, 3, 2), normal(4), (2, 1, 3), (2, 1, 0), (2, 1, 1), 2)
case("conv3d", VOLUME[0], normal(3, 2, 2, 2, 3), padding="same")
case("conv3d", VOLUME, normal(3, 2, 2, 2, 3), stride=(2, 2, 3))
case("conv_transpose1d", SIGNAL, normal(4, 3, 4), normal(6), 3, 2, 1, 2, 2)
case("conv_transpose3d", VOLUME, normal(2, 3, 3, 2, 2), normal(6), 2, (1, 0, 1), 1, 2, (2, 1, 1))
case("conv_transpose3d", VOLUME[0], normal(2, 1, 1, 2, 2), None, 3, 0, 2)

for dims, x in BY_DIMS.items():
    case(f"max_pool{dims}d", x.round(), 3, 2, 1, ceil_mode=True, return_indices=True)
    case(f"max_pool{dims}d", x[0], 2, 1, 1, 2, return_indices=True)
    case(f"avg_pool{dims}d", x, 3, 2, 1, True, False)
    case(f"avg_pool{dims}d", x[0], 3, 2, 1, True)
    case(f"lp_pool{dims}d", x, 2, 3, 2, True)
    case(f"adaptive_avg_pool{dims}d", x[0], 3)
    case(f"adaptive_max_pool{dims}d", x.round(), (4, None, 7)[:dims], True)
    maxima, places = getattr(torch.nn.functional, f"max_pool{dims}d")(
        torch.tensor(x), 2, 1, return_indices=True
    )
    case(f"max_unpool{dims}d", maxima.numpy(), places.numpy(), 2, 1)
    case("instance_norm", x, weight=normal(x.shape[1]), bias=normal(x.shape[1]))
    case("local_response_norm", x, dims + 1, 0.5)
    for mode in ("nearest-exact", "area"):
        case("interpolate", x, 5, mode=mode)
        case("interpolate", x, scale_factor=1.7, mode=mode)
case("avg_pool3d", VOLUME, 2, (), divisor_override=-3)

for mode, x in (("linear", SIGNAL), ("bilinear", IMAGE), ("bicubic", IMAGE), ("trilinear", VOLUME)):
    for options in each(align_corners=(False, True), antialias=(False, True)[: 1 + (x is IMAGE)]):
        for size in (1, 3, 6):
            case("interpolate", x, size, mode=mode, **options)
        for factor in (0.6, 1.7):
            case("interpolate", x, None, factor, mode, **options)
    case("interpolate", x, None, 1.7, mode, recompute_scale_factor=True)

for options in each(
    mode=("bilinear", "nearest", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
    align_corners=(False, True),
):
    case("grid_sample", IMAGE, 1.5 * normal(2, 3, 5, 2), **options)
    if options["mode"] != "bicubic":
        case("grid_sample", VOLUME[..., :1], normal(2, 2, 3, 2, 3), **options)
for aligned in (False, True):
    case("affine_grid", normal(2, 2, 3), (2, 1, 4, 5), aligned)
    case("affine_grid", normal(2, 3, 4), (2, 1, 2, 3, 4), aligned)

case("unfold", IMAGE, (2, 3), (2, 1), (1, 2), (1, 2))
case("unfold", IMAGE[0], 3)
case("fold", normal(2, 8, 12), (4, 5), 2)
case("fold", normal(8, 6), (4, 5), 2, 2, 1, 2)
case("pixel_shuffle", IMAGE, 2)
case("pixel_unshuffle", VOLUME, 2)
case("channel_shuffle", IMAGE, 2)


def converted(value, convert):
    return convert(value) if isinstance(value, np.ndarray) else value


def compare(key, dtype, layout="contiguous"):
    name, args, options = CASES[key]
    pairs = []

    def ours(array):
        is_float = array.dtype.kind == "f"
        order = layout if array.ndim > 2 else "contiguous"
        x = placed(array, dtype, order).requires_grad_() if is_float else gt.tensor(array)
        pairs.append((x, to_torch(x).requires_grad_(is_float)))
        return x

    def call(function, convert):
        given = [converted(value, convert) for value in args]
        out = function(*given, **{k: converted(v, convert) for k, v in options.items()})
        return out if isinstance(out, tuple) else (out,)

    outs = call(getattr(F, name), ours)
    theirs = iter([their for _, their in pairs])
    expected = call(getattr(torch.nn.functional, name), lambda _: next(theirs))
    # PyTorch takes some scales and constants in f32, even for f64.
    precision = gt.f32 if dtype is gt.f64 else dtype
    for out, wanted in zip(outs, expected, strict=True):
        assert_close(out, wanted, precision)
    if expected[0].requires_grad:
        grad = gt.tensor(np.random.default_rng(1).normal(size=outs[0].shape)).cast(outs[0].dtype)
        grads = outs[0].backward(grad)
        expected[0].backward(to_torch(grad))
        for x, their in pairs:
            if their.grad is not None:
                assert_close(grads[x], their.grad, precision)
    return outs[0]


@pytest.mark.parametrize("key", CASES)
def test_values_and_gradients(key):
    compare(key, gt.f64, LAYOUTS[int(key.rpartition("-")[2]) % 4])


LAST_OF_EACH = {name: key for key, (name, _, _) in CASES.items()}
SAMPLE = ("pad", "conv3d", "conv_transpose3d", "max_pool3d", "interpolate", "grid_sample", "fold")


@pytest.mark.parametrize("name", SAMPLE)
def test_half_precision_on_each_device(device, name):
    assert compare(LAST_OF_EACH[name], gt.f16).dtype is gt.f16


def call_of(name):
    """A function of tensors, and those of the op's last case."""
    _, args, options = CASES[LAST_OF_EACH[name]]
    arrays = [value for value in (*args, *options.values()) if isinstance(value, np.ndarray)]

    def run(*tensors):
        rest = iter(tensors)
        given = [converted(value, lambda _: next(rest)) for value in args]
        named = {key: converted(value, lambda _: next(rest)) for key, value in options.items()}
        out = getattr(F, name)(*given, **named)
        return out[0] if isinstance(out, tuple) else out

    floats = [array.dtype.kind == "f" for array in arrays]
    return run, [placed(a) if is_float else gt.tensor(a) for a, is_float in zip(arrays, floats)]


@pytest.mark.parametrize("name", LAST_OF_EACH)
def test_compiled_calls_agree(name):
    run, tensors = call_of(name)
    np.testing.assert_allclose(gt.compile(run)(*tensors).numpy(), run(*tensors).numpy(), 1e-5, 1e-5)


@pytest.mark.parametrize("name", LAST_OF_EACH)
def test_no_value_is_read_on_the_host(name):
    run, tensors = call_of(name)
    phantoms = [gt.phantom(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
    assert run(*phantoms).shape == run(*tensors).shape


def test_the_formulas_of_resampling_compile_for_a_gpu():
    x = placed(IMAGE).requires_grad_()
    with collecting_launches("h100") as launches:
        F.interpolate(F.pad(x, (1, 1), "reflect"), (6, 4), mode="bicubic").backward()
    assert check_compiles(launches, "h100")


def test_antialiasing_to_one_column_is_as_to_one_row():
    """PyTorch's CPU kernel repeats the first row there, so its transpose is the reference."""
    options = {"mode": "bilinear", "antialias": True}
    expected = torch.nn.functional.interpolate(torch.tensor(IMAGE).mT, (1, 3), **options).mT
    assert_close(F.interpolate(placed(IMAGE), (3, 1), **options), expected)


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d", "conv_transpose1d"])
def test_products_follow_autocast(name):
    run, tensors = call_of(name)
    with gt.autocast(gt.bf16):
        out = run(*tensors)
    assert out.dtype is gt.bf16
    assert_close(out, to_torch(run(*tensors)))


def test_bilinear_stays_in_f32_under_autocast():
    run, tensors = call_of("bilinear")
    with gt.autocast(gt.bf16):
        out = run(*tensors)
    assert out.dtype is gt.f32 and out.tolist() == run(*tensors).tolist()


def test_conv3d_holds_no_unfolded_input():
    with gt.dry_run("h100") as run:
        x = gt.empty((2, 32, 32, 64, 64), dtype=gt.bf16)
        F.conv3d(x, gt.empty((32, 32, 3, 3, 3), dtype=gt.bf16), padding=1)
    assert run.peak_bytes < 8 * 2 * 2 * 32 * 32 * 64 * 64  # unfolded, it is 27 inputs


def test_layers_and_functions_pickled_without_the_newer_settings_run():
    x = placed(IMAGE)
    for layer in (nn.ReLU(), nn.ELU(), nn.MaxPool2d(2), nn.Upsample(3)):
        expected = layer(x).tolist()
        for name in ("inplace", "return_indices", "align_corners", "recompute_scale_factor"):
            vars(layer).pop(name, None)
        assert pickle.loads(pickle.dumps(layer))(x).tolist() == expected


LAYERS = [
    *[(name, (), {}, IMAGE) for name in ("ReLU6", "SELU", "CELU", "Mish", "Hardtanh", "Hardswish")],
    *[(name, (), {}, IMAGE) for name in ("Hardsigmoid", "Hardshrink", "Softshrink", "Softsign")],
    *[(name, (), {}, IMAGE) for name in ("LogSigmoid", "Tanhshrink", "Softmax2d")],
    *[
        (f"{stem}{dims}d", args, {}, x)
        for dims, x in BY_DIMS.items()
        for stem, args in [
            *[(f"{mode}Pad", (2,)) for mode in ("Zero", "Reflection", "Replication", "Circular")],
            ("ConstantPad", (1, 0.5)),
            *[
                (stem, (2,))
                for stem in ("MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
            ],
            ("LPPool", (2, 2)),
            ("BatchNorm", (x.shape[1],)),
            ("InstanceNorm", (x.shape[1], 1e-5, 0.3, True, True)),
            ("Conv", (x.shape[1], 2, 2, 1, "same", 1, 1, True, "reflect")),
            ("Conv", (x.shape[1], 2, 3, 2, 2, 1, 2, True, "circular")),
            ("ConvTranspose", (x.shape[1], 2, 3, 2, 1, 1)),
        ]
    ],
    ("InstanceNorm2d", (4,), {}, IMAGE[0]),
    ("GroupNorm", (2, 4), {"bias": False}, IMAGE),
    ("LocalResponseNorm", (3,), {}, IMAGE),
    ("Threshold", (0.1, 2.0), {}, IMAGE),
    ("GLU", (1,), {}, IMAGE),
    ("PReLU", (4,), {}, IMAGE),
    ("Softmin", (1,), {}, IMAGE),
    ("PixelShuffle", (2,), {}, IMAGE),
    ("PixelUnshuffle", (2,), {}, VOLUME),
    ("ChannelShuffle", (2,), {}, IMAGE),
    ("Unfold", (2, 1, 1, 2), {}, IMAGE),
    ("Fold", (4, 2), {}, SIGNAL),
    ("Upsample", (None, 2, "bicubic", True), {}, IMAGE),
    ("UpsamplingBilinear2d", (5,), {}, IMAGE),
    ("UpsamplingNearest2d", (5,), {}, IMAGE),
]


@pytest.mark.parametrize(("name", "args", "options", "x"), LAYERS, ids=[row[0] for row in LAYERS])
def test_layers_in_training_and_then_in_eval(name, args, options, x):
    ours, theirs = twins(name, *args, **options)
    assert_same(ours, theirs, placed(x))
    assert_same(ours.eval(), theirs.eval(), placed(x))


def test_a_transposed_convolution_takes_its_output_size():
    ours, theirs = twins("ConvTranspose2d", 4, 2, 3, 2)
    x = placed(IMAGE)
    assert_close(ours(x, (14, 15)), theirs(to_torch(x), (14, 15)))
    with pytest.raises(gt.ShapeError, match=r"must be \(13, 15\)"):
        ours(x, (15, 15))


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "ELU", "SiLU", "ReLU6", "Hardswish", "Mish"])
def test_inplace_writes_the_input_and_keeps_the_gradient(name):
    ours, theirs = twins(name, inplace=True)
    x = placed(KINKS).requires_grad_()
    their_x, hidden = to_torch(x).requires_grad_(), x * 1
    assert ours(hidden) is hidden
    expected = theirs(their_x * 1)
    expected.sum().backward()
    assert_close(hidden, expected)
    assert_close(hidden.sum().backward()[x], their_x.grad)


@pytest.mark.parametrize(
    ("dims", "shape", "channels"),
    [(1, (20, 30, 4), 600), (1, (600, 4), 600), (2, (20, 30, 2, 2), 600), (3, (600, 2, 1, 2), 600)],
)
def test_channel_dropout_drops_whole_channels(dims, shape, channels):
    gt.manual_seed(0)
    layer, x = getattr(nn, f"Dropout{dims}d")(0.75), gt.ones(shape)
    rows = layer(x).numpy().reshape(channels, -1)
    assert {tuple(row) for row in rows} == {(0,) * 4, (4,) * 4}
    assert rows.mean() == pytest.approx(1, abs=0.2) and layer.eval()(x) is x


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    gt.manual_seed(0)
    out = nn.AlphaDropout(0.3)(gt.randn((40000,))).numpy()
    assert (out.mean(), out.var()) == pytest.approx((0, 1), abs=0.03)
    assert (out == np.median(np.sort(out)[4000:12000])).mean() == pytest.approx(0.3, abs=0.02)


def test_gumbel_softmax_draws_by_the_probabilities():
    gt.manual_seed(0)
    logits = gt.tensor([0.1, 0.2, 0.7]).log().requires_grad_()
    draws = F.gumbel_softmax(logits.broadcast_as((8000, 3)), hard=True)
    assert set(draws.numpy().ravel()) == {0, 1}
    np.testing.assert_allclose(draws.numpy().mean(0), [0.1, 0.2, 0.7], atol=0.02)
    assert (draws[:, 0].sum().backward()[logits].numpy() > 0).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.pad(x, (1, 2, 3)), "last dim first"),
        (lambda x: F.pad(x, (4, 0), "reflect"), "too short"),
        (lambda x: F.pad(x, (-3, -2)), "crops more"),
        (lambda x: F.pad(x, (1, 1), "reflect", 2.0), "takes no value"),
        (lambda x: F.pad(x.cast_int(), (1, 1), value=0.5), "Int tensor"),
        (lambda x: F.interpolate(x, 2, mode="linear"), "1 spatial dims"),
        (lambda x: F.interpolate(x, 2, align_corners=True), "no align_corners"),
        (lambda x: F.interpolate(x, 2, antialias=True), "antialias needs"),
        (lambda x: F.grid_sample(x, x), "a grid"),
        (lambda x: F.fold(x[0], 5, 2), r"channels \* 4, 16"),
        (lambda x: F.pixel_shuffle(x, 2), r"channels \* 4"),
        (lambda x: F.glu(x, 0), "even size"),
        (lambda x: F.prelu(x, gt.ones((4,))), "each channel"),
        (lambda x: F.conv3d(x, gt.ones((1, 2, 1, 1, 1))), "takes 2 channels"),
        (lambda x: F.ctc_loss(x[0], gt.ones((4, 1), dtype=gt.i64), [3] * 4, [1] * 4), "0 to 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(gt.Error, match=message):
        call(gt.zeros((1, 2, 4, 4)))
