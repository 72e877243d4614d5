import copy

import numpy as np
import pytest
from safetensors.numpy import load, save

import gputensor as gt
from gputensor import nn, optim
from tests.kernels.harness import fetch
from tests.optim.helpers import bits, gradients, on_host, parameters, tensor

MAKERS = {
    "SGD": lambda params: optim.SGD(params, 0.01, momentum=0.9, dampening=0.5),
    "RMSprop": optim.RMSprop,
    "AdamW": optim.AdamW,
    "Muon": lambda params: optim.Muon(params, ns_steps=1),
}


def overwrite(p, values):
    with gt.no_grad():
        p.copy_(tensor(values, p.dtype))


def through_safetensors(owner):
    data = save({key: fetch(value) for key, value in owner.state_dict().items()})
    return {key: gt.tensor(value, device="cpu") for key, value in load(data).items()}


@pytest.mark.parametrize("name", MAKERS)
def test_resuming_gives_the_same_bits(device, name):
    def start():
        params = parameters([(4, 5)], gt.bf16)
        opt = MAKERS[name](params)
        return params, opt, optim.CosineSchedule(opt, 6, warmup_steps=1)

    def run(params, opt, schedule, steps):
        for step in steps:
            opt.step(gradients(params, step))
            schedule.step()
        return bits(params, opt, schedule)

    params, opt, schedule = start()
    opt.lr = 0.002
    run(params, opt, schedule, range(2))
    weights, saved = fetch(params[0]), [through_safetensors(opt), through_safetensors(schedule)]
    unbroken = run(params, opt, schedule, range(2, 4))
    for model_first in (True, False):
        params, opt, schedule = start()
        if model_first:
            overwrite(params[0], weights)
        opt.load_state_dict(saved[0])
        schedule.load_state_dict(saved[1])
        if not model_first:
            opt.state_dict()  # looking must not make the master follow the old weights
            overwrite(params[0], weights)
        assert run(params, opt, schedule, range(2, 4)) == unbroken


def test_an_f32_moment_beside_a_bf16_parameter_is_not_rounded(device):
    opt = optim.Adam(parameters([(1,)], gt.bf16))
    opt.load_state_dict(on_host(opt) | {"state.0.exp_avg": tensor([1.001])})
    assert opt.state_dict()["state.0.exp_avg"].item() == np.float32(1.001)


def test_the_keys():
    params = [*parameters([(2,)], gt.bf16), *parameters([(3,)])]
    opt = optim.AdamW([{"params": params[0]}, {"params": params[1], "amsgrad": True}])
    assert {key: (x.shape, x.dtype.name) for key, x in opt.state_dict().items()} == {
        "lr": ((2,), "f64"),
        "step": ((2,), "i64"),
        **{f"state.0.{name}": ((2,), "f32") for name in ("master", "exp_avg", "exp_avg_sq")},
        **{f"state.1.exp_avg{end}": ((3,), "f32") for end in ("", "_sq")},
        "state.1.max_exp_avg_sq": ((3,), "f32"),
    }


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("step", None, gt.FormatError),
        ("state.1.exp_avg_sq", None, gt.FormatError),
        ("state.2.exp_avg", lambda: gt.zeros(3), gt.FormatError),
        ("state.1.exp_avg_sq", lambda: gt.zeros(1), gt.ShapeError),
        ("state.1.exp_avg_sq", lambda: gt.zeros(3, dtype=gt.bf16), gt.DTypeError),
        ("state.1.exp_avg_sq", lambda: gt.phantom((3,)), gt.MetaTensorError),
        ("state.1.exp_avg_sq", lambda: np.zeros(3), gt.KindError),
        ("step", lambda: gt.tensor([1, 1, 1]), gt.ShapeError),
        ("step", lambda: gt.tensor([1, -1]), gt.FormatError),
        ("lr", lambda: tensor([np.nan], gt.f64), gt.ShapeError),
    ],
)
def test_a_bad_state_is_named_and_changes_nothing(key, value, error):
    params = parameters([(2,), (3,)])
    opt = optim.Adam(params)
    opt.step(gradients(params, 0))
    saved = on_host(opt)
    opt.step(gradients(params, 1))
    before = bits(params, opt)
    saved.pop(key, None)
    with pytest.raises(error, match=key):
        opt.load_state_dict(saved | ({key: value()} if value else {}))
    assert bits(params, opt) == before


def test_the_state_of_another_optimizer_is_refused():
    params = parameters([(2,)])
    with pytest.raises(gt.FormatError, match=r"unknown 'state\.0\.exp_avg'"):
        optim.RMSprop(params).load_state_dict(optim.Adam(params).state_dict())
    with pytest.raises(gt.KindError, match="state_dict"):
        copy.deepcopy(optim.Adam(params))


def test_small_steps_add_up_in_the_master_and_an_outside_write_is_followed(device):
    p = tensor([1, 1], gt.bf16).requires_grad_()
    opt, grads = optim.SGD([p], 2**-10), gt.GradStore(gt.f32)
    grads.insert(p, tensor([-1 - 2**-12] * 2))  # bf16 would round it
    for _ in range(5):
        opt.step(grads)
    assert p.tolist() == [1 + 2**-7] * 2
    with gt.no_grad():
        p[1] = 0.25
    change = 2**-10 + 2**-22
    opt.step(grads)
    assert opt.state_dict()["state.0.master"].tolist() == [1 + 6 * change, 0.25 + change]


def test_a_frozen_parameter_has_no_state_until_it_is_stepped():
    params = parameters([(2,), (3,)], gt.bf16)
    params[1].requires_grad = False
    opt, start = optim.AdamW(params, 0.5), fetch(params[1])
    opt.step(gradients(params[:1], 0))
    frozen = on_host(opt)
    assert not any(key.startswith("state.1") for key in frozen)
    assert np.array_equal(fetch(params[1]), start)

    params[1].requires_grad = True
    opt.step(gradients(params[1:], 1))
    thawed = bits(params, opt)
    opt.load_state_dict(frozen)
    overwrite(params[1], start)
    opt.step(gradients(params[1:], 1))
    assert bits(params, opt) == thawed

    saved = on_host(opt)
    params[1].requires_grad = False
    opt = optim.AdamW(params)
    opt.load_state_dict(saved)
    assert bits(params, opt) == thawed


def test_a_meta_parameter_is_refused_until_it_is_filled():
    p = gt.phantom((2,), dtype=gt.bf16).requires_grad_()
    opt = optim.SGD([p], 1.0)
    with pytest.raises(gt.MetaTensorError, match="parameter 0"):
        opt.step(p.sum().backward())
    overwrite(p, [3, 5])
    opt.step(p.sum().backward())
    assert p.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("target", "error"), [(gt.bf16, gt.DTypeError), ("emulated", gt.DeviceError)]
)
def test_a_model_converted_afterwards_is_refused(target, error):
    model = nn.Linear(2, 2)
    opt = optim.AdamW(model.parameters())
    model.to(target)
    with pytest.raises(error, match="has changed from"):
        opt.step(model.weight.sum().backward())


def test_a_model_converted_there_and_back_is_followed():
    model = nn.Linear(1, 1, bias=False, dtype=gt.bf16)
    opt = optim.SGD(model.parameters(), 1.0)
    overwrite(model.to(gt.f32).weight, [[8]])
    model.to(gt.bf16)
    opt.step(model.weight.sum().backward())
    assert model.weight.item() == 7
