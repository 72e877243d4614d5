"""The kernels of 4-bit weights get their arguments on the CuPy runtime, in graphs too."""

import copy

import numpy as np

import gputensor as gt
from gputensor import nn


def test_eagerly_and_in_a_graph(machine):
    on_cpu = nn.Sequential(nn.Linear(64, 6), nn.Tanh(), nn.Linear(6, 3)).cpu()
    model = nn.quantize_nf4(copy.deepcopy(on_cpu).to("cuda").requires_grad_(False))
    nn.quantize_nf4(on_cpu)
    compiled, graphs = gt.compile(model), machine.graphs.launch_count
    for function in (model, *[compiled] * 4):
        x = gt.randn((1, 64), device="cpu")
        np.testing.assert_allclose(function(x.cuda()).numpy(), on_cpu(x).numpy(), atol=1e-5)
    assert machine.graphs.launch_count > graphs
