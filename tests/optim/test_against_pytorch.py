import inspect

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import optim
from tests.backends.cuda.planners.harness import fetch
from tests.optim.helpers import gradients, parameters

SHAPES = [(7, 5), (), (16,), (0, 3)]
MATRICES = [(12, 5), (12, 5), (4, 9)]

USUAL = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01}),
]
OTHERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.5, "eps": 0.1, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.0), "eps": 0.1, "maximize": True}),
    ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("AdamW", {"weight_decay": 0.5, "eps": 0.1, "amsgrad": True}),
]


def twin(x):
    return torch.tensor(fetch(x).astype(x.dtype._compute._numpy))


def run_both(name, settings, params, grouped=list, stepped=lambda step, params: params, steps=20):
    """Step ours, and PyTorch's on f32 or f64 twins. Gives our optimizer and the twins' values."""
    twins = [twin(p).requires_grad_() for p in params]
    ours = getattr(optim, name)(grouped(params), **settings)
    theirs = getattr(torch.optim, name)(grouped(twins), **settings)
    for step in range(steps):
        grads = gradients(stepped(step, params), step)
        for p, other in zip(params, twins):
            other.grad = twin(grads[p]) if p in grads else None
        ours.step(grads)
        theirs.step()
    return ours, [other.detach().numpy() for other in twins]


def assert_tracks(params, expected, tolerance=3e-6):
    for p, values in zip(params, expected, strict=True):
        np.testing.assert_allclose(fetch(p), values, tolerance, tolerance)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "AdamW", "Muon"])
def test_arguments_have_the_names_order_and_defaults_of_pytorch(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (optim, torch.optim))
    ours = {n: p for n, p in ours.items() if n != "shard"}  # which PyTorch's lack
    assert {n: p.default for n, p in ours.items()} == {n: theirs[n].default for n in ours}
    positional = [n for n, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


@pytest.mark.parametrize(("name", "settings"), USUAL)
def test_twenty_steps(device, name, settings):
    params = parameters(SHAPES)
    assert_tracks(params, run_both(name, settings, params)[1])


@pytest.mark.parametrize(("name", "settings"), USUAL + OTHERS)
def test_every_setting_in_f64(name, settings):
    params = parameters(SHAPES, gt.f64)
    assert_tracks(params, run_both(name, settings, params)[1], 1e-13)


def test_mixed_dtypes_are_each_updated_at_full_precision(device):
    halves = [*parameters([(19,)], gt.bf16), *parameters([(3, 2)], gt.f16)]
    double = parameters([(5,)], gt.f64)
    opt, expected = run_both("AdamW", {"lr": 1e-4}, halves + double, steps=5)
    masters = [opt.state_dict()[f"state.{index}.master"] for index in range(2)]
    assert_tracks(masters, expected[:2], 5e-7)
    assert_tracks(double, expected[2:], 1e-14)
    for half, master in zip(halves, masters):
        assert np.array_equal(fetch(half), fetch(master).astype(half.dtype._numpy))


@pytest.mark.parametrize(("name", "settings"), [USUAL[0], USUAL[3]])
def test_groups_and_missing_gradients(device, name, settings):
    def grouped(p):
        return [{"params": p[:3]}, {"params": p[3], "lr": 0.03, "weight_decay": 0}]

    def stepped(step, p):
        return [p[0], p[2], p[3]] if step < 2 else p[1:]

    params = parameters([(3,), (4,), (5,), (6,)])
    opt, expected = run_both(name, settings, params, grouped, stepped, steps=5)
    assert_tracks(params, expected)
    assert opt.state_dict()["step"].tolist() == [2, 3, 5, 5]


def assert_muon_tracks(settings):
    params = parameters(MATRICES)
    before = [fetch(p) for p in params]
    _, expected = run_both("Muon", settings, params)
    for p, start, values in zip(params, before, expected):
        # Both round to bf16 all through the Newton-Schulz steps, at slightly different places.
        assert np.linalg.norm(fetch(p) - values) < 0.02 * np.linalg.norm(values - start)


def test_twenty_steps_of_muon(device):
    assert_muon_tracks({"lr": 0.02, "ns_steps": 5 if device == "cpu" else 2})


@pytest.mark.parametrize(
    "settings",
    [
        {"nesterov": False, "weight_decay": 0, "momentum": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0), "eps": 10},
    ],
)
def test_settings_of_muon(settings):
    assert_muon_tracks(settings)


def test_muon_gives_the_same_in_stacks_of_any_height(monkeypatch):
    results = []
    for limit in (1, 2**25):
        monkeypatch.setattr("gputensor.optim.muon._STACKED_ELEMENTS", limit)
        params = parameters([*MATRICES, (0, 2)])
        optim.Muon(params).step(gradients(params, 0))
        results.append([fetch(p) for p in params])
    assert_tracks(params, results[0])


@pytest.mark.parametrize("factor", [2.0**45, 2.0**70, 2.0**120])
def test_muons_step_does_not_depend_on_the_size_of_a_gradient(device, factor):
    """The squares of these overflow f32. A matrix of usual size shares their stack."""
    results = []
    for scale in (1.0, factor):
        params = huge, _ = parameters([(12, 5), (12, 5)])
        grads = gradients(params, 0)
        grads[huge].mul_scalar_(scale)
        optim.Muon(params, lr=0.1, ns_steps=1).step(grads)
        results.append([fetch(p) for p in params])
    np.testing.assert_array_equal(*results)
