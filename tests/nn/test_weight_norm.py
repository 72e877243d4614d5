import copy
import pickle
from operator import attrgetter

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from tests.nn.twins import assert_close, assert_same_call, normal, to_torch, twins

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
forms = pytest.mark.parametrize(
    "form", [attrgetter("utils.weight_norm"), attrgetter("utils.parametrizations.weight_norm")]
)


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for tensor, expected in zip(ours.state_dict().values(), theirs.state_dict().values()):
        assert_close(tensor, expected)


@forms
@pytest.mark.parametrize("dim", [0, 2, None, -1, -2])
def test_it_matches_pytorch(form, dim):
    ours, theirs = twins("Conv1d", 2, 3, 4, dtype=gt.f64)
    form(nn)(ours, dim=dim), form(torch.nn)(theirs, dim=dim)
    assert isinstance(ours, nn.Conv1d)
    assert_same_state(ours, theirs)
    state = {key: tensor + 0.5 for key, tensor in ours.state_dict().items()}
    ours.load_state_dict(state)
    theirs.load_state_dict({key: to_torch(tensor) for key, tensor in state.items()})
    assert_same_call(ours, theirs, normal(2, 2, 6))
    nn.utils.remove_weight_norm(ours)
    assert type(ours) is nn.Conv1d and list(ours.state_dict()) == ["bias", "weight"]
    assert_close(ours.weight, theirs.weight)


@forms
def test_several_weights_of_one_layer(device, form):
    ours, theirs = twins("RNNCell", 2, 3)
    for name in ("weight_hh", "bias_ih"):
        form(nn)(ours, name), form(torch.nn)(theirs, name)
    assert_same_state(ours, theirs)
    x = normal(2, 2).cast(gt.f32)
    assert_same_call(ours, theirs, x, normal(2, 3).cast(gt.f32))
    before = ours(x).numpy()
    np.testing.assert_allclose(nn.utils.remove_weight_norm(ours, "bias_ih")(x).numpy(), before)


def test_the_newer_form_loads_the_older_keys():
    older = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)))
    with nn.meta_parameters():
        newer = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    assert newer.load_state_dict(older.state_dict()) == ([], [])
    assert newer[0].weight.tolist() == older[0].weight.tolist()


@forms
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_separate(form, clone):
    layer = form(nn)(nn.Linear(2, 3, bias=False))
    other, weight = clone(layer), layer.weight.numpy()
    next(other.parameters()).detach().mul_scalar_(2.0)
    np.testing.assert_allclose(other.weight.numpy(), 2 * weight)
    np.testing.assert_allclose(layer.weight.numpy(), weight)


@forms
def test_a_compiled_function_follows_it(form):
    layer, x = nn.Linear(2, 3, bias=False), gt.randn((4, 2))
    fast = gt.compile(lambda x: layer(x))
    for change in (lambda layer: layer, form(nn), nn.utils.remove_weight_norm):
        change(layer)
        for _ in range(4):
            next(layer.parameters()).detach().add_scalar_(0.5)
            np.testing.assert_allclose(fast(x).numpy(), layer(x).numpy(), atol=1e-5)
        assert fast.explain(x).why_python is None


@forms
def test_mistakes_are_named(form):
    layer = form(nn)(nn.Linear(2, 3))
    for mistake, message in (
        (lambda: form(nn)(layer), "already has weight norm"),
        (lambda: form(nn)(layer, "scale"), "no parameter 'scale'"),
        (lambda: nn.utils.remove_weight_norm(layer, "bias"), "has no weight norm"),
        (lambda: setattr(layer, "weight", nn.Parameter(gt.ones((3, 2)))), "remove_weight_norm"),
        (lambda: nn.add_lora(nn.Sequential(layer)), "remove_weight_norm"),
    ):
        with pytest.raises(gt.Error, match=message):
            mistake()
    assert len(layer.state_dict()) == 3


@forms
def test_lora_refuses_to_write_to_a_computed_weight(form):
    model = nn.add_lora(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    state = nn.lora_state_dict(model)
    form(nn)(model[1].base_layer)
    with pytest.raises(gt.KindError, match=r"1\.base_layer has weight norm"):
        nn.merge_lora(model)
    assert all(isinstance(layer, nn.LoRALinear) for layer in model)
    form(nn)(model[0].lora_A)
    with pytest.raises(gt.KindError, match=r"0\.lora_A has weight norm"):
        nn.load_lora_state_dict(model, state)
