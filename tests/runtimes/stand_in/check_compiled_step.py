"""A compiled training step on the CuPy runtime."""

import numpy as np

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

STEPS = 6


def train(device, compile, watch=lambda: None):
    rng = np.random.default_rng(0)
    with gt.Device(device):
        gt.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.25), nn.Linear(32, 16))
        optimizer = gt.optim.AdamW(model.parameters(), lr=0.01)

        @compile
        def step(x, labels):
            loss = F.cross_entropy(model(x), labels)
            optimizer.step(loss.backward())
            return loss

        losses = []
        for number in range(STEPS):
            optimizer.lr = 0.01 / (1 + number)
            x = gt.tensor(rng.normal(size=(16, 16)), dtype=gt.f32)
            labels = gt.tensor(rng.integers(16, size=16))
            watch()
            losses.append(step(x, labels))
            watch()
    return [tensor.detach().numpy() for tensor in (*losses, *model.parameters())]


def test_it_equals_the_cpus_and_is_one_graph_launch(machine):
    counts = []

    def watch():
        counts.append((machine.graphs.launch_count, machine.kernels.launch_count))

    for got, expected in zip(train("cuda:1", gt.compile, watch), train("cpu", lambda f: f)):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    # The first steps trace and capture. Beside the graph, two arguments and the loss are copied.
    each_step = np.diff(counts, axis=0)[::2].tolist()
    assert each_step[3:] == [[1, 3]] * (STEPS - 3)
