import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import optim
from tests.optim.helpers import bits, on_host, parameters, tensor


def loss_with_gradient(p, value):
    return p.cast(gt.f32).sum() * value


def test_gradients_too_small_for_f16_come_back_unscaled_and_add_up(device):
    a, b = parameters([(3,), (2,)], gt.f16)
    assert loss_with_gradient(a, 2.0**-30).backward()[a].tolist() == [0] * 3
    scaler = optim.LossScaler()
    grads = scaler.backward(loss_with_gradient(a, 2.0**-30))
    both = loss_with_gradient(a, 2.0**-31) + loss_with_gradient(b, 2.0**-32)
    assert scaler.backward(both, grads) is grads
    assert (grads[a].tolist(), grads[b].tolist()) == ([3 * 2.0**-31] * 3, [2.0**-32] * 2)


def test_skips_and_scales_as_pytorch_does(device):
    p, twin = tensor([1.0], gt.f16).requires_grad_(), torch.ones(1, requires_grad=True)
    opt, scaler = optim.Adam([p], 0.01), optim.LossScaler(256.0, 4.0, 0.5, 2)
    their_opt = torch.optim.Adam([twin], 0.01)
    their_scaler = torch.amp.GradScaler("cpu", 256.0, 4.0, 0.5, 2)
    for value in (1, 2, 100, 100, np.nan, 0.5, -np.inf, 3, 1):
        grads = scaler.backward(loss_with_gradient(p, value))
        grads.clip_grad_norm(2.5)
        scaler.step(opt, grads)
        their_opt.zero_grad()
        their_scaler.scale(twin.half().float().sum() * value).backward()
        their_scaler.unscale_(their_opt)
        torch.nn.utils.clip_grad_norm_([twin], 2.5)
        their_scaler.step(their_opt)
        their_scaler.update()
        assert scaler.scale.item() == their_scaler.get_scale()
        assert opt.state_dict()["state.0.master"].item() == pytest.approx(twin.item(), abs=1e-6)
    assert opt.state_dict()["step"].tolist() == [6]


@pytest.mark.parametrize("fault", ["hidden by clamping", "added afterwards"])
def test_a_skipped_step_changes_no_optimizer(device, fault):
    params = a, b = parameters([(2, 3), (2,)], gt.f16)
    optimizers, scaler = [optim.Muon([a], ns_steps=1), optim.AdamW([b])], optim.LossScaler(4.0)
    before = bits(params, *optimizers)
    value = 1e6 if fault == "hidden by clamping" else 1
    grads = scaler.backward(loss_with_gradient(a, 1) + loss_with_gradient(b, value))
    grads.insert(b, grads[b].clamp(-1, 1) if value > 1 else grads[b] / 0.0)
    scaler.step(optimizers, grads)
    assert bits(params, *optimizers) == before
    assert scaler.scale.item() == 2


def test_the_state_resumes_and_the_scale_stays_usable():
    [p] = parameters([(2,)])
    opt, scaler = optim.SGD([p]), optim.LossScaler(8.0, 2.0**200, 2.0**-300, 2)
    scaler.step(opt, scaler.backward(p.sum()))
    saved, scaler = on_host(scaler), optim.LossScaler(1.0, 2.0**200, 2.0**-300, 2)
    scaler.load_state_dict(saved)
    assert scaler.scale.item() == 8
    for value, scale in ((1, 2.0**126), (np.nan, 2.0**-126)):
        scaler.step(opt, scaler.backward(p.sum() * value))
        assert scaler.scale.item() == scale
    assert scaler.backward(p.sum())[p].tolist() == [1, 1]


def test_misuse():
    [p] = parameters([(2,)], gt.f16)
    scaler = optim.LossScaler()
    with pytest.raises(gt.DTypeError, match=r"GradStore\(gt.f32\)"):
        scaler.backward(p.sum(), gt.GradStore())
    with pytest.raises(gt.DeviceError, match="device='cpu'"):
        optim.LossScaler(device="emulated").backward(p.sum())
    with pytest.raises(gt.KindError, match="needs an optimizer"):
        scaler.step(None, gt.GradStore())
    with pytest.raises(gt.ArgumentError, match="at least 1"):
        optim.LossScaler(growth_factor=0.5)
    with pytest.raises(gt.FormatError, match="scale 0"):
        scaler.load_state_dict(on_host(scaler) | {"scale": gt.tensor(0.0)})
