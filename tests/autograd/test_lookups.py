"""The gradient of a table that is both looked up and used whole, as a tied embedding is."""

import numpy as np
import pytest
import torch

import gputensor as gt

TABLE = np.random.default_rng(0).normal(size=(5, 3))
ROWS = [4, 0, 4]

USES = {
    "lookup first": lambda w: [w[ROWS], w * w],
    "lookup last": lambda w: [w * w, w[ROWS]],
    "two lookups": lambda w: [w[ROWS], w[[1, 4]], w * w],
    "only lookups": lambda w: [w[ROWS], w[[1, 4]]],
    "with a slice": lambda w: [w[1:3], w[ROWS], w.T],
}


def loss(use, w):
    return sum((part**3).sum() for part in use(w))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_two_orders_of_gradients_equal_pytorchs(device, use):
    ours, theirs = gt.tensor(TABLE, device=device, requires_grad=True), torch.tensor(TABLE)
    first = torch.func.grad(lambda w: loss(use, w))
    np.testing.assert_allclose(loss(use, ours).backward()[ours].numpy(), first(theirs))
    got = gt.grad(lambda w: gt.grad(lambda w: loss(use, w))(w).sqr().sum())(ours)
    expected = torch.func.grad(lambda w: first(w).square().sum())(theirs)
    np.testing.assert_allclose(got.detach().numpy(), expected)


def test_a_gradient_that_is_passed_through_is_not_written(device):
    w = gt.zeros((2, 1), device=device, requires_grad=True)
    other, seed = (
        gt.zeros((2, 1), device=device, requires_grad=True),
        gt.ones((2, 1), device=device),
    )
    grads = (w + other + w[[0, 0]]).backward(seed)
    assert grads[w].tolist() == [[3], [1]]
    assert grads[other].tolist() == seed.tolist() == [[1], [1]]
