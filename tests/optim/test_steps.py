import numpy as np
import pytest

import gputensor as gt
from gputensor import optim
from tests.backends.cuda.planners.harness import fetch, place
from tests.optim.helpers import bits, gradients, parameters, tensor


def test_a_repeated_parameter_is_stepped_once():
    p = tensor([1.0]).requires_grad_()
    optim.SGD([p, p], 0.25).step(p.sum().backward())
    assert p.item() == 0.75


def test_assigning_lr(device):
    a, b = (tensor(1.0).requires_grad_() for _ in range(2))
    opt = optim.SGD([{"params": a}, {"params": b, "lr": 0.2}], 0.1)
    for lr in (0.1, 0.0, 0.01, 0.001):
        opt.lr = lr
        opt.step((a + b).backward())
    assert (a.item(), b.item(), opt.lr) == pytest.approx((0.889, 0.778, 0.001))
    opt.param_groups[1]["lr"] = 0.5
    opt.step((a + b).backward())
    assert (a.item(), b.item()) == pytest.approx((0.888, 0.278))


def test_what_cannot_be_assigned():
    a, b = parameters([(), ()])
    opt = optim.SGD([{"params": a}, {"params": b, "lr": 0.2}], 0)
    with pytest.raises(gt.ArgumentError, match="no proportion"):
        opt.lr = 1
    with pytest.raises(gt.KindError, match="only 'lr'"):
        opt.param_groups[0]["momentum"] = 0.5
    with pytest.raises(gt.ArgumentError, match="at least 0"):
        opt.param_groups[0]["lr"] = -1
    assert opt.state_dict()["lr"].tolist() == [0, 0.2]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda p: optim.SGD(p), gt.KindError, "list of parameters"),
        (lambda p: optim.SGD([]), gt.ArgumentError, "no parameters"),
        (lambda p: optim.SGD([("name", p)]), gt.KindError, "must be a tensor"),
        (lambda p: optim.SGD([gt.tensor([1])]), gt.KindError, "must be Float"),
        (lambda p: optim.SGD([p * 2]), gt.AutogradError, "only leaves"),
        (lambda p: optim.SGD([p, p.detach()]), gt.ArgumentError, "same memory"),
        (lambda p: optim.SGD([p.detach().broadcast_as((2, 3))]), gt.ShapeError, "broadcast"),
        (lambda p: optim.SGD([p, p.to_device("emulated")]), gt.DeviceError, "each device"),
        (lambda p: optim.SGD([{"params": p}, {"params": p}]), gt.ArgumentError, "two groups"),
        (lambda p: optim.SGD([{"params": p}, p]), gt.KindError, "each group"),
        (lambda p: optim.SGD([{"params": p, "decay": 0}]), gt.KindError, "'decay'"),
        (lambda p: optim.SGD([{"params": p, "momentum": -1}]), gt.ArgumentError, "momentum"),
        (lambda p: optim.SGD([p], nesterov=True), gt.ArgumentError, "nesterov"),
        (lambda p: optim.SGD([p], lr="1"), gt.KindError, "lr"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), gt.ArgumentError, "below 1"),
        (lambda p: optim.Adam([p], betas=0.9), gt.ArgumentError, "2 numbers"),
        (lambda p: optim.Adam([p], amsgrad=1), gt.KindError, "True or False"),
        (lambda p: optim.RMSprop([p], alpha=2), gt.ArgumentError, "at most 1"),
        (lambda p: optim.Muon([p]), gt.ShapeError, "only matrices"),
        (lambda p: optim.Muon([p], adjust_lr_fn="rms"), gt.ArgumentError, "adjust_lr_fn"),
        (lambda p: optim.SGD([p]).step(p), gt.KindError, "GradStore"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make(parameters([(3,)])[0])


def test_parameters_of_any_layout(device):
    values = np.arange(34 * 3, dtype=np.float32).reshape(34, 3)
    layouts = ("contiguous", "transposed", "offset", "stepped", "contiguous")
    params = [place(values, device, layout).requires_grad_() for layout in layouts]
    opt = optim.SGD(params, 0.5, momentum=0.5)
    for _ in range(2):
        opt.step(sum((p * tensor(values)).sum() for p in params).backward())
    for p in params:
        assert np.array_equal(fetch(p), values * -0.25)


def test_a_gradient_may_be_another_parameter(device):
    a, b = tensor([1.0]).requires_grad_(), tensor([10.0]).requires_grad_()
    grads = gt.GradStore()
    grads.insert(a, b.detach())
    grads.insert(b, a.detach())
    optim.SGD([a, b], 1.0).step(grads)
    assert (a.item(), b.item()) == (-9, 9)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16])
def test_a_graph_from_before_the_step_is_refused(dtype):
    [p] = parameters([(2,)], dtype)
    loss = (p * p).sum()
    optim.SGD([p]).step(gradients([p], 0))
    with pytest.raises(gt.AutogradError, match="written in place"):
        loss.backward()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_bad_index_leaves_everything_as_it_was(device, scaled):
    params = table, matrix, _, bias = parameters([(3, 6), (6, 6), (1,), (6,)], gt.f16)
    optimizers = [optim.AdamW([table, *params[2:]]), optim.Muon([matrix], ns_steps=1)]
    schedule, scaler = optim.LinearSchedule(optimizers[0], 10), optim.LossScaler(4.0)

    def step(index):
        loss = (table[gt.tensor([index])] @ matrix + bias).sum()
        if scaled:
            scaler.step(optimizers, scaler.backward(loss))
        else:
            grads = loss.backward()
            for opt in optimizers:
                opt.step(grads)
        schedule.step()

    step(0)
    before = bits(params, *optimizers, schedule, scaler), schedule.lr.item()
    with pytest.raises(gt.IndexRangeError, match="index 3"):
        step(3)
        gt.synchronize()
    assert (bits(params, *optimizers, schedule, scaler), schedule.lr.item()) == before
    step(1)
    assert optimizers[0].state_dict()["step"].tolist() == [2, 0, 2]


def test_a_step_that_trains_nothing_warns():
    model = gt.nn.Sequential(gt.nn.Linear(2, 2))
    opt = optim.SGD(model.parameters())
    gt.nn.add_lora(model)
    with pytest.warns(UserWarning, match="none of its parameters has a gradient") as caught:
        opt.step(model(gt.ones((1, 2))).sum().backward())
    assert caught[0].filename == __file__


def test_a_model_or_its_named_parameters_are_told_the_fix():
    model = gt.nn.Sequential(gt.nn.Linear(2, 2))
    for given in (model, model.named_parameters()):
        with pytest.raises(gt.KindError, match=r"model\.parameters\(\)"):
            optim.SGD(given)
