"""A linear layer, whose bias and its gradient are computed inside the matrix products."""

import itertools

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.nn import functional as F
from gputensor.ops.op import decomposed


def operands(shape, outputs, dtype, tracked=(True, True, True)):
    rng = np.random.default_rng(0)
    shapes = shape, (outputs, shape[-1]), (outputs,), (*shape[:-1], outputs)
    ours = [gt.tensor(rng.standard_normal(each)).cast(dtype) for each in shapes]
    theirs = [torch.tensor(values(x), requires_grad=True) for x in ours]
    return [x.requires_grad_(track) for x, track in zip(ours, (*tracked, False))], theirs


def values(x):
    return np.array(x.detach().cast(gt.f64).tolist()).reshape(x.shape)


def check(shape, outputs, dtype, tracked=(True, True, True)):
    (*ours, pull), (*theirs, their_pull) = operands(shape, outputs, dtype, tracked)
    out, expected = F.linear(*ours), torch.nn.functional.linear(*theirs)
    grads = out.backward(pull)
    expected.backward(their_pull)
    pairs = [(grads[x], their.grad) for x, their in zip(ours, theirs) if x.requires_grad]
    assert len(pairs) == len(grads)
    for got, wanted in [(out, expected.detach()), *pairs]:
        assert (got.dtype, got.shape) == (dtype, wanted.shape)
        np.testing.assert_allclose(values(got), wanted, 4e-3 if dtype is gt.bf16 else 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((2, 9, 24), 40), ((24,), 5), ((7, 1), 1), ((0, 4), 3), ((3, 0), 2), ((3, 4), 0)],
)
def test_each_result_is_rounded_once(device, shape, outputs, dtype):
    check(shape, outputs, dtype)


@pytest.mark.parametrize("tracked", list(itertools.product([True, False], repeat=3))[:-1])
def test_any_operands_may_be_frozen(device, tracked):
    check((5, 8), 3, gt.f32, tracked)


def test_the_decomposition_rounds_alike(device):
    with decomposed():
        check((5, 8), 3, gt.bf16)


def test_second_derivatives(device):
    (*ours, _), (*theirs, _) = operands((5, 4), 3, gt.f64)
    first = F.linear(*ours).tanh().sum().backward(create_graph=True)
    second = sum(first[x].sqr().sum() for x in ours).backward()
    loss = torch.nn.functional.linear(*theirs).tanh().sum()
    sum(g.square().sum() for g in torch.autograd.grad(loss, theirs, create_graph=True)).backward()
    for x, their in zip(ours, theirs):
        np.testing.assert_allclose(values(second[x]), their.grad, 1e-10)
