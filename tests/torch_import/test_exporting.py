"""What an export would freeze or drop is refused."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gputensor as gt
from tests.torch_import.comparing import Of, assert_close, assert_same_call, check, ours


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    x.register_hook(lambda grad: -grad)
    return x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Reverse.apply, "Reverse"),
        (hooked, "a hook"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "Checkpoint"),
    ],
)
def test_a_custom_backward_is_not_dropped_in_silence(function, name):
    model = Of(lambda m, x: function(m.layer(x)) * 2, layer=nn.Linear(2, 2))
    x = torch.randn(2)
    expected = model(x)
    imported = gt.from_torch(model.requires_grad_(False), (x,))
    assert not any(p.requires_grad for p in (*model.parameters(), *imported.parameters()))
    result = imported.requires_grad_()(ours(x))
    assert_close(result, expected)
    with pytest.raises(gt.AutogradError, match=name):
        _ = result.sum().backward()


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_host_draws_are_refused_in_the_mode_that_makes_them(draw):
    model = Of(lambda m, x: x * draw() if m.training else x + 1)
    with pytest.raises(gt.ExportError, match="random numbers"):
        gt.from_torch(model, (torch.ones(2),))
    imported = check(model.eval(), torch.ones(2))
    with pytest.raises(gt.ExportError, match="train mode: it draws"):
        imported.train()(gt.ones(2))


def counting(m, x):
    m.state += 1
    return x * m.state


def carrying(m, x):
    m.state = x if m.state is None else m.state + x
    return m.state * 2


def in_a_tuple(m, x):
    m.state = (x if m.state is None else m.state[0] + x,)
    return m.state[0] * 2


def in_an_object(m, x):
    m.state.counts["calls"] += 1
    return x * m.state.counts["calls"]


def made_in_forward(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


def only_at_first(m, x):
    scale, m.state = 1 if m.state else 2, True
    return x * torch.tensor(scale)


def appending(m, x):
    m.state.append(1)
    return x * len(m.state)


@pytest.mark.parametrize(
    ("forward", "state"),
    [
        (counting, 0),
        (counting, torch.zeros(())),
        (appending, []),
        (in_a_tuple, None),
        (in_a_tuple, (torch.zeros(2),)),
        (in_an_object, SimpleNamespace(counts={"calls": 0})),
        (made_in_forward, None),
        (only_at_first, False),
        (lambda m, x: x * m.state.random(), np.random.default_rng(0)),
        (carrying, None),
        (carrying, torch.zeros(2)),
        (carrying, nn.Buffer(torch.zeros(()))),
    ],
)
def test_state_outside_buffers_is_refused(forward, state):
    model = Of(forward, state=state)
    with pytest.raises(gt.ExportError, match="buffer"):
        gt.from_torch(model, (torch.ones(2),))
    assert model.state is state and not hasattr(model, "calls")


def test_a_setting_that_the_first_call_works_out_is_no_state():
    def forward(m, x):
        m.width = m.width or x.shape[0]
        return x / m.width

    check(Of(forward, width=None), torch.ones(2))


def test_weights_that_only_share_memory_are_refused():
    model = Of(lambda m, x: m.layer(x) @ m.other, layer=nn.Linear(2, 2))
    for other in model.layer.weight.t(), nn.Parameter(model.layer.weight.t()):
        model.other = other
        with pytest.raises(gt.ExportError, match="memory"):
            gt.from_torch(model, (torch.ones(2),))


def test_a_mode_that_changes_the_weights_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += int(self.training) - int(mode)
            return super().train(mode)

    imported = gt.from_torch(Merging(2, 2), (torch.ones(2),))
    with pytest.raises(gt.ExportError, match="changes its weights"):
        imported.eval()(gt.ones(2))


def test_a_hook_on_a_parameter_is_not_dropped_in_silence():
    model = nn.Linear(2, 2)
    model.weight.register_hook(torch.neg)
    with pytest.raises(gt.AutogradError, match="a hook on weight"):
        _ = gt.from_torch(model, (torch.ones(2),))(gt.ones(2)).sum().backward()


def test_a_weight_that_is_recomputed_in_each_call_is_no_state():
    with pytest.warns(FutureWarning):
        check(nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2))), torch.randn(2, 3))


def test_a_branch_on_data_is_refused():
    with pytest.raises(gt.ExportError, match=r"torch\.export raised"):
        gt.from_torch(Of(lambda m, x: x if x.sum() > 0 else -x), (torch.ones(2),))


def test_layer_drop_trains_only_at_rate_zero():
    def forward(m, x):
        return x if m.training and torch.rand([]) < m.rate else x * 2

    check(Of(forward, rate=0.0), torch.ones(2))
    with pytest.raises(gt.ExportError):
        gt.from_torch(Of(forward, rate=0.1), (torch.ones(2),))


def test_one_tensor_may_be_the_example_of_two_inputs():
    model, x = Of(lambda m, a, b: a - 2 * b), torch.ones(2)
    assert_same_call(gt.from_torch(model, (x, x)), model, torch.randn(2), torch.randn(2))


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout().eval())
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with torch.no_grad():
        imported = gt.from_torch(model, (torch.randn(3, 2),))
    loss = imported(gt.randn((3, 2))).sqr().sum()
    gt.optim.SGD(imported.parameters(), 1.0).step(loss.backward())
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert all(x.equal(before[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ((gt.nn.ReLU(), ()), gt.KindError, "needs a torch.nn.Module"),
        ((nn.ReLU(), torch.ones(2)), gt.KindError, "must be a tuple"),
        ((nn.ReLU(), (np.ones(2),)), gt.KindError, "must be a torch tensor"),
        ((nn.ReLU(), ()), gt.KindError, "missing a required argument"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        gt.from_torch(*given)
