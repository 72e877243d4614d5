"""A compiled training step on the CuPy runtime."""

from dataclasses import replace

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.backends.cuda import plan
from gputensor.backends.cuda.runtimes import cupy_runtime
from gputensor.backends.cuda.tuning import tuner
from gputensor.nn import functional as F
from tests.backends.cuda.kernels import scale_launch, scaled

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


@pytest.mark.parametrize("is_chosen", [False, True])
def test_its_launches_start_early_only_if_that_was_chosen(machine, monkeypatch, is_chosen):
    table = {tuner.EARLY_START: "True"} if is_chosen else {}
    monkeypatch.setattr(plan, "measured_choices", lambda gpu: table)
    before = machine.kernels.early_count
    train("cuda:1", gt.compile)
    assert (machine.kernels.early_count > before) == is_chosen


def test_an_early_launch_that_does_not_wait_is_a_misuse(machine, first, monkeypatch):
    monkeypatch.setattr(cupy_runtime, "waiting_first", lambda kernel: kernel)
    launcher = first.prepare(replace(scale_launch(3), early=True))
    with pytest.raises(gt.DeviceError):
        scaled(first, launcher, np.arange(3, dtype="f4"), 2)
    assert "does not wait" in machine.take_misuses()[0]
