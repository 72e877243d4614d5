import math

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.distributions import Bernoulli, Categorical, Normal, kl_divergence
from tests.compiler.test_python_runs import python_runs as python_runs

INF = math.inf
CASES = [
    ("Normal", {"loc": [[0.5], [-2.0]], "scale": [0.1, 1.0, 3.0]}, [1.0, 0.0, -4.0]),
    ("Categorical", {"logits": [[1.0, -3.0, 0.5], [9.0, 2.0, 2.0]]}, [[0], [2], [1]]),
    ("Categorical", {"probs": [[1.0, 3.0, 0.5], [0.2, 0.1, 0.7]]}, [2, 0]),
    ("Bernoulli", {"logits": [-9.0, 0.0, 2.0]}, [[0.0], [1.0]]),
    ("Bernoulli", {"probs": [0.01, 0.5, 0.8]}, [1.0, 0.0, 1.0]),
]


def results(library, name, parameters, value):
    given = {k: library.tensor(np.array(x), requires_grad=True) for k, x in parameters.items()}
    family = getattr(library.distributions, name)
    p, q = family(**given), family(**{k: x * x * 0.5 + 0.1 for k, x in given.items()})
    outputs = [p.log_prob(library.tensor(np.array(value))), p.entropy()]
    outputs.append(library.distributions.kl_divergence(p, q))
    total = sum((x * x).sum() for x in outputs)
    if library is gt:
        grads = map(total.backward().get, given.values())
    else:
        grads = torch.autograd.grad(total, list(given.values()))
    return [x.detach().numpy() for x in (*outputs, p.mean, p.variance, p.stddev, *grads)]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(device, case):
    with gt.Device(device):
        found = results(gt, *case)
    for got, wanted in zip(found, results(torch, *case), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12, strict=True)


def test_impossible_outcomes_give_no_nan():
    logits = gt.tensor([0.0, -INF, 1.0], requires_grad=True)
    p, q = Categorical(logits=logits), Categorical(gt.tensor([1.0, 1.0, 1.0]))
    total = p.entropy() + kl_divergence(p, q)
    assert total.item() == pytest.approx(math.log(3))
    np.testing.assert_allclose(total.backward().get(logits).numpy(), 0, atol=1e-6)
    assert kl_divergence(q, p).item() == INF
    sure = Bernoulli(logits=gt.tensor([-INF, INF]))
    assert sure.log_prob(1).tolist() == [-INF, 0] and sure.entropy().tolist() == [0, 0]
    assert kl_divergence(Bernoulli(0.5), Bernoulli(gt.tensor([0.0, 1.0]))).tolist() == [INF, INF]


def test_samples_have_their_shapes_and_moments():
    gt.manual_seed(0)
    loc = gt.tensor([1.0, -2.0], requires_grad=True)
    for p in Normal(loc, 0.5), Bernoulli(logits=loc), Bernoulli(gt.tensor([0.0, 1.0])):
        draws = p.sample((200, 100))
        assert draws.shape == (200, 100, 2) and not draws.requires_grad
        np.testing.assert_allclose(draws.mean((0, 1)).numpy(), p.mean.numpy(), atol=0.02)
        np.testing.assert_allclose(draws.var((0, 1)).numpy(), p.variance.numpy(), atol=0.02)
    p = Categorical(gt.tensor([[1.0, 0.0, 3.0], [2.0, 2.0, 0.0]]))
    shares = (p.sample((20000,)).unsqueeze(-1) == gt.arange(3)).cast_float().mean(0)
    np.testing.assert_allclose(shares.numpy(), p.probs.numpy(), atol=0.02)
    assert p.sample().shape == (2,) and Categorical(loc.exp()).sample().shape == ()


def test_rsample_is_differentiable_and_follows_its_generator():
    loc, scale = gt.scalar(1.0, requires_grad=True), gt.scalar(2.0, requires_grad=True)
    grads = Normal(loc, scale).rsample((5,), generator=gt.Generator(3)).sum().backward()
    assert grads.get(loc).item() == 5
    noise = gt.randn((5,), generator=gt.Generator(3))
    assert grads.get(scale).item() == pytest.approx(noise.sum().item())


def test_a_policy_compiles_under_autocast(python_runs):
    layer, x = gt.nn.Linear(4, 3), gt.randn((64, 4))

    @gt.compile
    @gt.autocast(gt.bf16)
    def act(x):
        out = layer(x)
        policies = Categorical(logits=out), Normal(out, out.exp()), Bernoulli(logits=out)
        return [p.log_prob(p.sample()).detach() for p in policies]

    draws = [act(x) for _ in range(4)]
    assert len(python_runs) == 2
    for earlier, later in zip(*draws[2:]):
        assert later.dtype is gt.f32 and earlier.tolist() != later.tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Normal(0, -1), "above 0"),
        (lambda: Normal(gt.zeros(2), gt.ones(2, dtype=gt.f64)), "never promote"),
        (lambda: Categorical(), "either probs or logits"),
        (lambda: Categorical(gt.tensor([1.0, -0.5])), "at least 0"),
        (lambda: Categorical(gt.zeros(2)), "possible class"),
        (lambda: Categorical(logits=gt.tensor([-INF, -INF])), "possible class"),
        (lambda: Categorical(logits=gt.tensor([0.0, math.nan])), "possible class"),
        (lambda: Categorical(gt.ones(2)).log_prob(gt.tensor(-1)), "at least 0"),
        (lambda: Categorical(gt.ones(2)).log_prob(gt.tensor(2)), "out of range"),
        (lambda: Categorical(gt.ones(2)).rsample(), "no rsample"),
        (lambda: Bernoulli(1.5), "from 0 to 1"),
        (lambda: Bernoulli(0.5).log_prob(0.5), "0 or 1"),
        (lambda: kl_divergence(Normal(0, 1), Bernoulli(0.5)), "two Normals"),
    ],
)
def test_bad_parameters_and_values_are_refused(device, make, message):
    with gt.Device(device), pytest.raises(gt.Error, match=message):
        make()
        gt.synchronize()
