"""A mixture of experts on the CuPy runtime, where one CUDA graph serves any routing."""

import numpy as np
import pytest

import gputensor as gt


def stepper(device):
    layer = gt.nn.Experts(3, 8, 8, device=device)
    rng = np.random.default_rng(0)
    for weight in layer.parameters():
        weight.detach().copy_(gt.tensor(rng.random(weight.shape, np.float32), device=device))
    x = gt.tensor(rng.random((2, 8), np.float32), device=device, requires_grad=True)

    def step(ids):
        out = layer(x, ids, x[:, :2])
        grads = out.sum().backward()
        return out.detach(), grads[x], *(grads[weight] for weight in layer.parameters())

    return step


def test_replays_follow_the_ids(machine):
    compiled, reference = gt.compile(stepper("cuda")), stepper("cpu")
    graphs = machine.graphs.launch_count
    for ids in [[0, 1], [1, 2]], [[2, 2], [2, 2]], [[1, 0], [0, 1]], [[2, 0], [1, 0]]:
        got = compiled(gt.tensor(ids, device="cuda"))
        for ours, wanted in zip(got, reference(gt.tensor(ids, device="cpu")), strict=True):
            np.testing.assert_allclose(ours.numpy(), wanted.numpy(), 1e-5)
    assert machine.graphs.launch_count > graphs
    with pytest.raises(gt.IndexRangeError, match="expert id 3"):
        compiled(gt.tensor([[0, 1], [3, 2]], device="cuda"))[0].numpy()
