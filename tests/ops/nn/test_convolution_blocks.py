"""How the CPU cuts a convolution into blocks."""

import tracemalloc

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cpu import convolution as routines
from gputensor.backends.cpu import threads
from gputensor.nn import functional as F
from tests.ops.nn.test_convolution import NAMES, check, leaf, random_case

CPU = gt.Device("cpu")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("elements", [100, 3000])
def test_blocks_that_cut_rows_and_images(monkeypatch, name, elements):
    monkeypatch.setattr(routines, "_BLOCK_ELEMENTS", elements)
    monkeypatch.setattr(routines, "_FEWEST_PIXELS", 1)
    for seed in range(18):
        tensors, options = random_case(name, seed, CPU)
        check(name, *tensors, **options)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "groups"),
    [
        ((4, 16, 48, 48), (24, 16, 3, 3), 1),
        ((1, 200, 9, 9), (300, 200, 3, 3), 1),
        ((4, 32, 48, 48), (32, 1, 3, 3), 32),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, x_shape, weight_shape, groups):
    x, weight = leaf(x_shape, gt.f32, CPU), leaf(weight_shape, gt.f32, CPU, seed=1)

    def results(count):
        monkeypatch.setattr(threads, "thread_count", lambda: count)
        out = check("conv2d", x, weight, groups=groups)
        grads = F.conv2d(x, weight, groups=groups).backward(out.detach())
        return [each.to_bytes() for each in (out, grads[x], grads[weight])]

    assert results(1) == results(3)


@pytest.mark.parametrize("shape", [(1, 8, 400, 400), (1, 8, 1, 160_000), (1600, 8, 10, 10)])
def test_the_unfolded_input_is_never_whole(monkeypatch, shape):
    monkeypatch.setattr(threads, "thread_count", lambda: 1)
    x, weight = gt.ones(shape, requires_grad=True), gt.ones((1, 8, 5, 5), requires_grad=True)
    tracemalloc.start()
    try:
        F.conv2d(x, weight, padding=2).backward()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * 4 * np.prod(shape)  # its gradient is 1 of those 3, and its windows 25
