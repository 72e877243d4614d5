import copy

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.nn import lora


def network():
    gt.manual_seed(0)
    block = nn.Sequential({"up": nn.Linear(4, 6), "act": nn.Tanh(), "setup": nn.Linear(6, 4)})
    model = nn.Sequential({"embed": nn.Embedding(5, 4), "block": block, "head": nn.Linear(4, 5)})
    model.head.weight = model.embed.weight
    return model


def adapters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_a_head():
    gt.manual_seed(0)
    return nn.Sequential({"up": nn.Linear(4, 6), "lm_head": nn.Linear(6, 5)})


def trained(model):
    for weight in adapters(model):
        nn.init.normal_(weight)
    return model


def test_adapters_start_as_no_change_and_alone_get_gradients():
    model, ids = network(), gt.tensor([0, 3])
    before = model(ids).tolist()
    out = nn.add_lora(model, ["up"], rank=2)(ids)
    assert out.tolist() == before
    grads = out.sum().backward()
    names = [name for name, parameter in model.named_parameters() if parameter in grads]
    assert names == ["block.up.lora_A.weight", "block.up.lora_B.weight"]
    assert [*names, "block.up.alpha"] == list(nn.lora_state_dict(model))


def test_the_formula_and_the_merge(device):
    model = nn.Sequential(nn.Linear(4, 6))
    layer = model[0]
    trained(nn.add_lora(model, rank=2, alpha=6))
    a, b = (weight.numpy().astype("f8") for weight in adapters(model))
    x = gt.randn((3, 4))
    expected = x.numpy() @ (layer.weight.numpy() + 3 * b @ a).T + layer.bias.numpy()
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-4)
    assert nn.merge_lora(model)[0] is layer
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-4)


def exact_update(layer):
    a, b = (part.weight.numpy().astype("f8") for part in (layer.lora_A, layer.lora_B))
    return b @ a * layer.alpha / layer.rank


@pytest.mark.parametrize("dtype", [gt.bf16, gt.f16])
@pytest.mark.parametrize("size", [1, 1e-3, 1e-6])
def test_a_merge_of_halves_takes_a_neighbour_of_the_exact_sum(device, dtype, size):
    model = nn.Sequential(nn.Linear(32, 16, dtype=dtype))
    powers = 2.0 ** np.arange(-30, 2)
    model[0].weight.detach()[:3] = gt.tensor(np.stack([powers, -powers, 0 * powers]), dtype=dtype)
    trained(nn.add_lora(model, rank=3, alpha=size))
    exact = model[0].base_layer.weight.numpy().astype("f8") + exact_update(model[0])
    merged = nn.merge_lora(model)[0].weight.numpy()
    every = np.arange(0x7C00, dtype="u2").view(merged.dtype).astype("f8")
    every = np.concatenate([-every[:0:-1], every])
    slack = 1e-6 * size  # the sum is made in f32
    below = every[np.searchsorted(every, exact - slack, "right") - 1]
    above = every[np.searchsorted(every, exact + slack)]
    assert ((below <= merged.astype("f8")) & (merged.astype("f8") <= above)).all()


@pytest.mark.parametrize("quantized", [False, True])
def test_a_bf16_merge_keeps_an_update_that_is_under_half_a_gap(quantized, monkeypatch):
    monkeypatch.setattr(lora, "_MERGED_AT_ONCE", 512 * 100)
    gt.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512, False, dtype=gt.bf16))
    nn.init.uniform_(model[0].weight, 1, 2)
    before = (nn.quantize_nf4(model)[0].dequantize() if quantized else model[0].weight).numpy()
    update = exact_update(trained(nn.add_lora(model, rank=4, alpha=8e-4))[0])
    assert np.abs(update).max() < 2**-8
    saved = lora.merged_state(model)["0.weight"]
    assert nn.merge_lora(model)[0].weight.to_bytes() == saved.to_bytes()
    kept = saved.numpy().astype("f8") - before.astype("f8")
    assert np.sum(kept * update) / np.sum(update**2) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("quantized", "rows"), [(False, 64), (True, 64), (True, 4)])
def test_a_bf16_layer_keeps_an_update_that_is_under_half_a_gap(device, quantized, rows):
    gt.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256, dtype=gt.bf16))
    nn.init.uniform_(model[0].bias, 8, 12)
    layer = (nn.quantize_nf4(model) if quantized else model)[0]
    x = gt.randn((rows, 64), dtype=gt.bf16)
    update = x.numpy().astype("f8") @ exact_update(trained(nn.add_lora(model, alpha=2e-3))[0]).T
    assert np.abs(update).max() < 2**-4
    kept = model(x).numpy().astype("f8") - layer(x).numpy().astype("f8")
    assert np.sum(kept * update) / np.sum(update**2) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("shape", [(3,), (2, 2, 3), (0, 3)])
def test_gradients_of_every_part(device, shape):
    gt.manual_seed(0)
    layer = trained(nn.LoRALinear(nn.Linear(3, 4, dtype=gt.f64), rank=2, alpha=3))
    x = gt.randn(shape, dtype=gt.f64, requires_grad=True)
    weight, bias, a, b = layer.parameters()
    grad = gt.randn((*shape[:-1], 4), dtype=gt.f64)
    ours, plain = layer(x).backward(grad), (x @ (weight + 1.5 * b @ a).T + bias).backward(grad)
    for each in x, weight, bias, a, b:
        np.testing.assert_allclose(ours[each].numpy(), plain[each].numpy())


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layer, x = trained(nn.LoRALinear(Doubled(3, 4), rank=2)), gt.randn((2, 5, 3))
    expected = layer.base_layer(x).numpy() + x.numpy() @ exact_update(layer).T
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-4)


def test_a_merge_of_no_update_changes_no_bit():
    model = network().to(gt.bf16)
    before = model.block.up.weight.to_bytes()
    assert nn.merge_lora(nn.add_lora(model)).block.up.weight.to_bytes() == before


def test_merging_for_a_save_holds_one_layer_more_on_the_device(kernel_device):
    peaks = []
    for count in 1, 3:
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))
        nn.add_lora(nn.quantize_nf4(model), rank=1)
        kernel_device._memory.peak = held = gt.memory_stats().allocated_bytes
        state = lora.merged_state(model)
        peaks.append(gt.memory_stats().peak_bytes - held)
        assert state.keys() == {f"{n}.{part}" for n in range(count) for part in ("weight", "bias")}
        del state
    assert peaks[0] == peaks[1] > 0


def test_alpha_travels_in_the_file(tmp_path):
    model, ids = trained(nn.add_lora(network(), rank=2, alpha=32)), gt.tensor([1, 2])
    gt.save(tmp_path / "a.safetensors", nn.lora_state_dict(model))
    other, state = nn.add_lora(network(), rank=2), gt.load(tmp_path / "a.safetensors")
    run = gt.compile(other)
    assert [run(ids).tolist() for _ in range(3)][-1] != model(ids).tolist()
    nn.load_lora_state_dict(other, state)
    np.testing.assert_allclose(run(ids).numpy(), model(ids).numpy(), rtol=1e-5)
    with pytest.raises(gt.FormatError, match=r"up\.alpha must be one finite number"):
        nn.load_lora_state_dict(other, state | {"block.up.alpha": gt.tensor(float("nan"))})


def test_the_head_is_adapted_only_by_name():
    assert type(nn.add_lora(with_a_head()).lm_head) is nn.Linear
    assert type(nn.add_lora(with_a_head(), "lm_head").lm_head) is nn.LoRALinear


def test_the_first_releases_files_load_though_they_have_a_head_and_no_alpha():
    model, x = trained(nn.add_lora(with_a_head(), ["up", "lm_head"], alpha=3)), gt.randn((2, 4))
    released = {name: x for name, x in model.state_dict().items() if "lora_" in name}
    other = nn.add_lora(with_a_head(), alpha=3)
    nn.load_lora_state_dict(other, released)
    assert other(x).tolist() == model(x).tolist()


def test_an_adapter_is_saved_and_loaded_alone():
    model, ids = trained(nn.add_lora(network(), rank=2)), gt.tensor([1, 2])
    state = copy.deepcopy(nn.lora_state_dict(model))
    assert len(state) == 6 and type(model.head) is nn.Linear
    other = nn.add_lora(network(), rank=2)
    nn.load_lora_state_dict(other, state)
    assert other(ids).tolist() == model(ids).tolist()
    with pytest.raises(gt.ShapeError, match="lora_A"):
        nn.load_lora_state_dict(nn.add_lora(network(), rank=3), state)
    with pytest.raises(gt.FormatError, match=r"unexpected keys block\.setup"):
        nn.load_lora_state_dict(nn.add_lora(network(), "up", rank=2), state)


def test_dropout_follows_the_models_mode():
    model, ids = trained(nn.add_lora(network().eval(), dropout=0.5)), gt.tensor([1, 2])
    assert model(ids).tolist() == model(ids).tolist() != model.train()(ids).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["up", "down"]}, "'down'; there are: up, setup, head"),
        ({"targets": ["head"]}, "head is tied"),
        ({"targets": []}, "no Linear"),
        ({"rank": 0}, "rank"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = network()
    with pytest.raises(gt.Error, match=message):
        nn.add_lora(model, **options)
    assert repr(model) == repr(network()) and all(p.requires_grad for p in model.parameters())


def test_calls_in_the_wrong_order_are_refused():
    with pytest.raises(gt.KindError, match="no adapters"):
        nn.merge_lora(network())
    with pytest.raises(gt.KindError, match="already"):
        nn.add_lora(nn.add_lora(network()))


def test_an_alpha_that_is_no_number_leaves_the_model_as_it_was():
    model = network()
    with pytest.raises(gt.KindError, match="alpha"):
        nn.add_lora(model, alpha="16")
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_disable_adapter_gives_the_base_until_its_block_ends():
    model, ids = network(), gt.tensor([0, 3])
    base = model(ids).tolist()
    tuned = trained(nn.add_lora(model))(ids).tolist()
    with pytest.raises(ZeroDivisionError), nn.disable_adapter(model):
        with nn.disable_adapter(model):
            assert model(ids).tolist() == base
        assert model(ids).tolist() == base
        raise ZeroDivisionError
    assert model(ids).tolist() == tuned != base


def test_disable_adapter_around_and_inside_a_compiled_function():
    model, ids = network(), gt.tensor([0, 3])
    base = model(ids).detach().numpy()
    tuned = trained(nn.add_lora(model))(ids).detach().numpy()

    @gt.compile
    def both(ids):
        with nn.disable_adapter(model):
            reference = model(ids)
        return gt.stack([reference, model(ids)]).detach()

    for _ in range(4):
        np.testing.assert_allclose(both(ids).numpy(), [base, tuned], atol=1e-4)
    assert both.explain(ids).why_python is None
    with nn.disable_adapter(model):
        np.testing.assert_allclose(both(ids).numpy(), [base, base], atol=1e-4)
    np.testing.assert_allclose(both(ids).numpy(), [base, tuned], atol=1e-4)


def test_disable_adapter_refuses_a_model_whose_base_it_cannot_give():
    with pytest.raises(gt.KindError, match="no adapters"):
        nn.disable_adapter(network())
    model = nn.add_lora(network())
    model.embed.requires_grad_()
    with pytest.raises(gt.KindError, match=r"embed\.weight is trained too"):
        nn.disable_adapter(model)
