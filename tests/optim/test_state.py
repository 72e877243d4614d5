import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load, save

import gputensor as gt
from gputensor import nn, optim
from tests.backends.cuda.planners.harness import fetch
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


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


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
    state = opt.state_dict()
    assert json.loads(state.pop("settings").to_bytes())["class"] == "AdamW"
    assert {key: (x.shape, x.dtype.name) for key, x in state.items()} == {
        "samples": ((2, 16), "f32"),
        "order": ((2,), "i64"),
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
        ("settings", lambda: gt.zeros(3, dtype=gt.u8), gt.FormatError),
        ("samples", lambda: gt.zeros(3), gt.ShapeError),
        ("lr", lambda: tensor([np.nan], gt.f64), gt.ArgumentError),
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
    params = parameters([(2, 2)])
    with pytest.raises(gt.FormatError, match=r"unknown 'state\.0\.exp_avg'"):
        optim.RMSprop(params).load_state_dict(without(optim.Adam(params).state_dict(), "settings"))
    with pytest.raises(gt.FormatError, match="saved by SGD"):
        optim.Muon(params).load_state_dict(optim.SGD(params, momentum=0.9).state_dict())
    opt = optim.SGD(params)
    with pytest.raises(gt.FormatError, match="saved by CosineSchedule"):
        state = optim.CosineSchedule(opt, 5).state_dict()
        optim.LinearSchedule(opt, 5).load_state_dict(state)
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


both_ways = pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
OTHER_SETTINGS = {
    "AdamW": {"betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.5},
    "SGD": {"momentum": 0.5, "nesterov": True},
    "RMSprop": {"alpha": 0.5, "centered": True},
    "Muon": {"ns_steps": 1, "adjust_lr_fn": "match_rms_adamw"},
}


@both_ways
@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_settings_are_restored(wrap, name):
    def start(settings, interval):
        params = parameters([(2, 3)])
        opt = getattr(optim, name)(params, 0.1, **settings)
        schedule = optim.CosineSchedule(opt, 8)
        scaler = optim.LossScaler(growth_interval=interval)

        @wrap
        def step():
            scaler.step(opt, scaler.backward(params[0].sin().sum()))
            schedule.step()

        for _ in range(3):
            step()
        return params, (opt, schedule, scaler), step

    params, parts, step = start(OTHER_SETTINGS[name], 2)
    resumed, new_parts, new_step = start({}, 50)
    overwrite(resumed[0], fetch(params[0]))
    for part, new in zip(parts, new_parts):
        new.load_state_dict(through_safetensors(part))
    for _ in range(3):
        step(), new_step()
    assert bits(resumed, *new_parts) == bits(params, *parts)
    assert new_parts[0].param_groups[0].items() >= OTHER_SETTINGS[name].items()


def test_a_schedule_with_other_settings_is_refused_unless_they_are_left_out():
    opt = optim.SGD(parameters([(2,)]), 1.0)
    finished = optim.CosineSchedule(opt, total_steps=4)
    for _ in range(4):
        finished.step()
    state, longer = finished.state_dict(), optim.CosineSchedule(opt, total_steps=100)
    with pytest.raises(gt.FormatError, match=r'steps=4 .*steps=100.*del state\["settings"\]'):
        longer.load_state_dict(state)
    assert longer.lr.item() == 1
    del state["settings"]
    longer.load_state_dict(state)
    assert longer.lr.item() == pytest.approx((1 + np.cos(np.pi * 0.04)) / 2)


def test_without_their_key_the_settings_stay():
    params = parameters([(2,)])
    opt = optim.AdamW(params, betas=(0.8, 0.9))
    opt.load_state_dict(without(optim.AdamW(params).state_dict(), "settings"))
    assert opt.param_groups[0]["betas"] == (0.8, 0.9)


def test_other_groups_and_a_newer_format_are_refused():
    a, b, c = parameters([(1,), (2,), (3,)])
    opt = optim.SGD([{"params": [a]}, {"params": [b, c]}])
    with pytest.raises(gt.ArgumentError, match="group 0 has 1 parameters, and had 2"):
        opt.load_state_dict(optim.SGD([{"params": [a, b]}, {"params": [c]}]).state_dict())
    state = opt.state_dict()
    text = state["settings"].to_bytes().replace(b'"version": 2', b'"version": 3')
    with pytest.raises(gt.FormatError, match="version 3"):
        opt.load_state_dict(state | {"settings": gt.tensor(list(text), dtype=gt.u8)})


def trained_pair(weights):
    """Two parameters of one shape, and the state after a step that tells them apart."""
    a, b = (tensor(values).requires_grad_() for values in weights)
    opt = optim.Adam([a, b], eps=0)
    opt.step((a + 4 * b).sum().backward())
    return a, b, on_host(opt)


@pytest.mark.parametrize("weights", [([1, 2], [3, 4]), ([1, 1], [1, 1])], ids=["unequal", "equal"])
def test_parameters_in_another_order_are_refused(device, weights):
    a, b, state = trained_pair(weights)
    optim.Adam([a, b]).load_state_dict(state)
    with pytest.raises(gt.FormatError, match="another parameter"):
        optim.Adam([b, a]).load_state_dict(state)
    for loads_weights in (True, False):
        c, d = parameters([(2,), (2,)])
        right, wrong = optim.Adam([c, d]), optim.Adam([d, c])
        right.load_state_dict(state), wrong.load_state_dict(state)
        if loads_weights:
            overwrite(c, fetch(a)), overwrite(d, fetch(b))
        with pytest.raises(gt.FormatError, match="another parameter"):
            wrong.step((c + d).sum().backward()), gt.synchronize()
        right.step((c + d).sum().backward())
        assert right.state_dict()["step"].tolist() == [2, 2]
    optim.Adam([b, a]).load_state_dict(without(state, "samples", "order"))
    plain = optim.SGD([a, b])
    plain.step((a + b).sum().backward())
    optim.SGD([b, a]).load_state_dict(plain.state_dict())  # it has no state to mix up


@both_ways
def test_parameters_that_are_made_in_another_order_are_known_by_their_values(device, wrap):
    a, b, state = trained_pair(([1, 2], [3, 4]))
    b, a = copy.deepcopy([b, a])
    optim.Adam([a, b]).load_state_dict(state)
    with pytest.raises(gt.FormatError, match="another parameter"):
        optim.Adam([b, a]).load_state_dict(state)

    params = parameters([(2,), (2,)])
    opt = optim.Adam(params)
    step = wrap(lambda: opt.step((params[0] + params[1]).sum().backward()))
    step(), step(), step()
    opt.load_state_dict(state)  # before the weights
    overwrite(params[0], fetch(b)), overwrite(params[1], fetch(a))
    with pytest.raises(gt.FormatError, match="another parameter"):
        step(), gt.synchronize()
    assert params[0].tolist() == b.tolist()
    overwrite(params[0], fetch(a)), overwrite(params[1], fetch(b))
    step(), step(), step()
    assert opt.state_dict()["step"].tolist() == [4, 4]


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_run_with_a_replaced_layer_resumes_in_a_plainly_built_model(device, weights_first):
    def start(replaces):
        model = gt.nn.Sequential(gt.nn.Linear(4, 4), gt.nn.Linear(4, 4))
        if replaces:
            model[0] = gt.nn.Linear(4, 4)
        return model, optim.Adam(model.parameters())

    def step(model, opt):
        opt.step(model(gt.ones((1, 4))).sin().sum().backward())
        return bits(list(model.parameters())), fetch(opt.state_dict()["state.0.exp_avg"]).tolist()

    first, second = start(True), start(False)
    step(*first)
    for old, new in list(zip(first, second))[:: 1 if weights_first else -1]:
        new.load_state_dict(old.state_dict())
    assert step(*second) == step(*first)


def test_assigning_the_rate_keeps_the_groups_present_proportions():
    def make():
        return optim.SGD([{"params": [p], "lr": lr} for p, lr in zip(params, (1, 2, 4))])

    def rates():
        return [group["lr"] for group in opt.param_groups]

    params = parameters([(1,)] * 3)
    opt = make()
    opt.param_groups[1]["lr"] = 0
    opt.lr *= 0.5
    assert rates() == [0.5, 0, 2]
    opt.lr = 0
    state, opt = opt.state_dict(), make()
    opt.load_state_dict(state)
    opt.lr = 2
    assert rates() == opt.state_dict()["lr"].tolist() == [2, 0, 8]
    opt.lr = opt.param_groups[2]["lr"] = 0
    opt.lr = 1
    assert rates() == [1, 0, 0]
