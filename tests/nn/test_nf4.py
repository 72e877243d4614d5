import copy
import pickle
from statistics import NormalDist

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.core.primitives import NF4_LEVELS
from gputensor.nn.nf4 import nf4_weights

TOLERANCES = {gt.f64: 1e-6, gt.f32: 1e-5, gt.f16: 2e-3, gt.bf16: 1e-2}


def values(x):
    return x.numpy().astype("f8")


def nearest_levels(weight):
    """In float64: each block of 64 over its largest magnitude, to the nearest level, and back."""
    levels, flat = np.array(NF4_LEVELS), weight.reshape(-1)
    blocks = np.pad(flat, (0, -flat.size % 64)).reshape(-1, 64)
    scales = np.abs(blocks).max(1, keepdims=True)
    codes = np.abs((blocks / np.where(scales, scales, 1))[..., None] - levels).argmin(-1)
    return (levels[codes] * scales).reshape(-1)[: flat.size].reshape(weight.shape)


def linear(inputs, outputs, dtype=gt.f32, bias=True):
    gt.manual_seed(0)
    return nn.Linear(inputs, outputs, bias, dtype=dtype)


def assert_close(x, expected):
    tolerance = TOLERANCES[x.dtype] * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(values(x), expected, rtol=0, atol=tolerance)


def test_the_levels_are_quantiles_of_the_normal_distribution():
    def quantiles(count):
        return [NormalDist().inv_cdf(p) for p in np.linspace(0.9677083, 0.5, count + 1)[:-1]]

    levels = np.sort([*quantiles(8), 0, *-np.array(quantiles(7))])
    np.testing.assert_allclose(NF4_LEVELS, levels / levels[-1], atol=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 1), (5, 37), (523, 64)])
def test_each_weight_becomes_its_nearest_level(device, dtype, shape):
    layer = linear(*shape[::-1], dtype)
    layer.weight.detach()[2:4] = 0
    expected = nearest_levels(values(layer.weight.cast(gt.f32))).astype("f4").astype(dtype._numpy)
    np.testing.assert_array_equal(nn.NF4Linear(layer).dequantize().numpy(), expected)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_spoils_its_block_and_no_other(device, bad):
    layer = linear(64, 3)
    layer.weight.detach()[1, 5] = bad
    finite = np.isfinite(nn.NF4Linear(layer).dequantize().numpy())
    assert finite.sum(1).tolist() == [64, 0, 64]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "bias"),
    [((1088,), True), ((3, 1, 64), False), ((2, 5, 64), True), ((2, 37), False), ((0, 64), True)],
)
def test_results_and_gradients(device, dtype, shape, bias):
    layer = nn.NF4Linear(linear(shape[-1], 7, dtype, bias))
    x = gt.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1]).requires_grad_()
    weight, out = values(layer.dequantize()), layer(x)
    assert_close(out, values(x) @ weight.T + (values(layer.bias) if bias else 0))
    grad = gt.randn(out.shape, dtype=dtype)
    grads = out.backward(grad)
    assert_close(grads[x], values(grad) @ weight)
    if bias:
        assert_close(grads[layer.bias], values(grad).reshape(-1, 7).sum(0))


def test_second_derivatives():
    layer, x = nn.NF4Linear(linear(5, 3, gt.f64)), gt.randn((2, 5), dtype=gt.f64)
    assert gt.gradcheck(gt.grad(lambda x: layer(x).tanh().sum()), x)


def network(dtype=gt.f32):
    gt.manual_seed(0)
    layers = {"up": nn.Linear(64, 128), "act": nn.Tanh(), "down": nn.Linear(128, 64, False)}
    return nn.Sequential(layers | {"lm_head": nn.Linear(64, 5)}).to(dtype)


def test_compiled_and_recomputed_lora_steps_equal_those_over_the_expanded_weights(device):
    quantized, plain = nn.quantize_nf4(network()), network()
    assert type(quantized.lm_head) is nn.Linear
    for name in "up", "down":
        plain.get_submodule(name).weight.detach().copy_(quantized.get_submodule(name).dequantize())
    x, losses = gt.randn((6, 64)), []
    for model in quantized, plain:
        gt.manual_seed(0)
        optimizer = gt.optim.SGD(nn.add_lora(model, rank=2).parameters(), 0.2)

        def step(model=model, optimizer=optimizer):
            loss = gt.checkpoint(model, x).sqr().sum()
            optimizer.step(loss.backward())
            return loss

        run = gt.compile(step) if model is quantized else step
        losses.append([run().item() for _ in range(3)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][2] < 0.95 * losses[0][0]
    before = values(quantized(x))
    assert_close(nn.merge_lora(quantized)(x), before)
    assert type(quantized.up) is nn.Linear


def test_casts_moves_and_copies_change_no_weight(device, tmp_path):
    model = nn.quantize_nf4(network())
    expected = model.up.dequantize().to_bytes()
    assert model.to(gt.bf16).up(gt.ones(64, dtype=gt.bf16)).dtype is gt.bf16
    model.to("cpu", gt.f16).to(device, gt.f32)
    gt.save(tmp_path / "a.safetensors", model.state_dict())
    with nn.meta_parameters():
        loaded = nn.quantize_nf4(network())
    loaded.load_state_dict(gt.load(tmp_path / "a.safetensors"))
    for each in model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert each.up.dequantize().to_bytes() == expected


def test_a_meta_model_is_filled_one_weight_at_a_time(device):
    plain, x = network(), gt.randn((5, 64))
    with nn.meta_parameters():
        model = nn.quantize_nf4(network())
    assert model(x).is_meta
    loaders = {name: parameter.detach().copy_ for name, parameter in model.named_parameters()}
    loaders |= {name: weight.load_weight for name, weight in nf4_weights(model).items()}
    assert loaders.keys() == plain.state_dict().keys()
    for name, weight in plain.state_dict().items():
        loaders[name](weight.T.copy().T)
    assert model(x).tolist() == nn.quantize_nf4(plain)(x).tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_no_expanded_weight_outlasts_its_product(compiled):
    with gt.dry_run("rtx4090") as report:
        model = nn.Sequential(*(nn.Linear(4096, 4096, False, dtype=gt.bf16) for _ in range(6)))
        nn.add_lora(nn.quantize_nf4(model))
        held, expanded = gt.memory_stats().allocated_bytes, 2 * 4096**2
        assert held == pytest.approx(6 * 4096**2 * 4.5 / 8, rel=0.02)

        def step(x, y):  # twice through the model, as in DPO
            loss = (model(x) - model(y)).sum()
            return loss.detach(), loss.backward()[model[0].lora_A.weight]

        step = gt.compile(step) if compiled else step
        batches = [gt.zeros((32, 4096), dtype=gt.bf16) for _ in range(2)]
        report.reset()
        step(*batches)
    assert report.kernels["dequantize_nf4"] == 2 * (6 + 5)
    assert expanded < report.peak_bytes - held < 1.5 * expanded


def test_one_row_is_multiplied_by_the_4_bits_themselves():
    with gt.dry_run("h100") as report:
        layer, x = nn.NF4Linear(linear(4096, 4096, gt.bf16)), gt.zeros(4096, dtype=gt.bf16)
        report.reset()
        layer(x)
    assert report.kernels == {"matvec_nf4": 1}
    assert report.bytes_moved == pytest.approx(4096**2 * 4.5 / 8, rel=0.01)


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_what_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), Doubled(4, 4))
    with pytest.raises(gt.KindError, match="1 is a Doubled"):
        nn.quantize_nf4(model)
    assert type(model[0]) is nn.Linear
    with pytest.raises(gt.KindError, match="before add_lora"):
        nn.quantize_nf4(nn.add_lora(network()))
    layer = nn.NF4Linear(linear(64, 2))
    with pytest.raises(gt.ShapeError, match=r"\(\.\.\., 64\)"):
        layer(gt.zeros((2, 32)))
    with pytest.raises(gt.DTypeError):
        layer(gt.zeros(64, dtype=gt.bf16))
    with pytest.raises(gt.ShapeError, match=r"needs shape \(2, 64\)"):
        layer.load_weight(gt.zeros((64, 2)))
    layer.codes = layer.codes[:1]
    with pytest.raises(gt.ShapeError, match=r"shape \(2, 8\)"):
        layer(gt.zeros(64))
