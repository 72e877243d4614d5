import copy

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn


def network():
    gt.manual_seed(0)
    block = nn.Sequential({"up": nn.Linear(4, 6), "act": nn.Tanh(), "setup": nn.Linear(6, 4)})
    model = nn.Sequential({"embed": nn.Embedding(5, 4), "block": block, "head": nn.Linear(4, 5)})
    model.head.weight = model.embed.weight
    return model


def trained(model):
    for weight in nn.lora_state_dict(model).values():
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
    assert names == list(nn.lora_state_dict(model))


def test_the_formula_and_the_merge(device):
    model = nn.Sequential(nn.Linear(4, 6))
    layer = model[0]
    trained(nn.add_lora(model, rank=2, alpha=6))
    a, b = (weight.numpy().astype("f8") for weight in nn.lora_state_dict(model).values())
    x = gt.randn((3, 4))
    expected = x.numpy() @ (layer.weight.numpy() + 3 * b @ a).T + layer.bias.numpy()
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-4)
    assert nn.merge_lora(model)[0] is layer
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-4)


def test_a_bf16_merge_rounds_once():
    model = trained(nn.add_lora(network().to(gt.bf16), "block.up", rank=3, alpha=1))
    a, b = (weight.numpy().astype("f8") for weight in nn.lora_state_dict(model).values())
    exact = model.block.up.base_layer.weight.numpy().astype("f8") + b @ a / 3
    merged = nn.merge_lora(model).block.up.weight
    assert merged.tolist() == gt.tensor(exact, dtype=gt.bf16).tolist()


def test_an_adapter_is_saved_and_loaded_alone():
    model, ids = trained(nn.add_lora(network(), rank=2)), gt.tensor([1, 2])
    state = copy.deepcopy(nn.lora_state_dict(model))
    assert len(state) == 4 and type(model.head) is nn.Linear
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
