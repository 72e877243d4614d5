"""The gradient of a tensor that is used through several slices."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dispatch import observing

TILINGS = {
    "chunks": lambda x: x.chunk(3, 1),
    "uneven and out of order": lambda x: [x[..., 1:], x[..., :0], x[..., :1]],
    "unbound": lambda x: x.unbind(2),
    "unbound first": lambda x: x.unbind(0),
    "transposed later": lambda x: [part.transpose(0, 2) for part in x.chunk(2, 1)],
}
OTHERS = {
    "a gap": lambda x: [x[:, :2], x[:, 3:]],
    "an overlap as large as the gap": lambda x: [x[:, :3], x[:, 2:5]],
    "twice the same half": lambda x: [x[:, :3], x[:, :3]],
    "steps": lambda x: [x[:, ::2], x[:, 1::2]],
    "two dims": lambda x: [x[:1], x[1:, :2], x[1:, 2:]],
    "twice over": lambda x: [*x.chunk(3, 1), *x.unbind(0), x[0, 0]],
    "with the whole": lambda x: [*x.chunk(2, 2), x],
    "only empty": lambda x: [x[:0], x[:, :0]],
}


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)
@pytest.mark.parametrize("name", TILINGS | OTHERS)
def test_slices_gradients_add_up(device, name, dtype):
    slices, rng = (TILINGS | OTHERS)[name], np.random.default_rng(0)
    x = gt.zeros((2, 6, 4), dtype=dtype, requires_grad=True)
    reference = torch.zeros(x.shape, dtype=torch.float64, requires_grad=True)
    pulls = [rng.integers(-9, 9, part.shape).astype(np.float32) for part in slices(reference)]
    sum((p * torch.tensor(pull)).sum() for p, pull in zip(slices(reference), pulls)).backward()
    loss = sum((p * gt.tensor(pull).cast(dtype)).sum() for p, pull in zip(slices(x), pulls))

    fills = []

    def observe(primitive, inputs, outputs, _scalars):
        if not inputs and outputs[0].shape == x.shape:
            fills.append(primitive)

    with observing(observe):
        assert loss.backward()[x].tolist() == reference.grad.tolist()
    assert bool(fills) == (name in OTHERS and name != "with the whole")
