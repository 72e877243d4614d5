"""Pooling and the channel norms as a GPU would run them: compiled, counted and audited."""

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from tests.compile_check import check_compiles, collecting_launches
from tests.nn.twins import assert_close, placed, to_torch

LAYERS = {
    "max": lambda channels: nn.MaxPool2d(3, 2, 1),
    "average": lambda channels: nn.AvgPool2d(2),
    "adaptive": lambda channels: nn.AdaptiveAvgPool2d(1),
    "upsample": lambda channels: nn.Upsample(scale_factor=2),
    "batch norm": nn.BatchNorm2d,
    "group norm": lambda channels: nn.GroupNorm(channels // 8, channels),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def forward_and_backward(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    return out.detach(), out.backward(out.detach())[x]


def large_images():
    return gt.zeros((64, 56, 56, 64), dtype=gt.bf16).permute(0, 3, 1, 2)


@each_layer
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_compiled_layers_give_eager_results(device, make, layout):
    eager, replayed = make(8).to(gt.bf16), make(8).to(gt.bf16)
    step = gt.compile(lambda x: forward_and_backward(replayed, x))
    for seed in range(2):
        x = placed(np.random.default_rng(seed).normal(size=(2, 8, 4, 6)), gt.bf16, layout)
        for ours, expected in zip(step(x), forward_and_backward(eager, x)):
            assert_close(ours, to_torch(expected))
    for ours, expected in zip(replayed.buffers(), eager.buffers()):
        assert_close(ours, to_torch(expected))


@each_layer
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_channels_last_kernels_move_16_bytes_and_do_not_spill(make, gpu):
    with gt.dry_run(gpu):
        layer, x = make(64).to(gt.bf16), large_images()
        with collecting_launches(gpu) as launches:
            out, _ = forward_and_backward(layer, x)
    assert out.permute(0, 2, 3, 1).is_contiguous()
    audited = check_compiles(launches, gpu)
    assert not any(found.spill_bytes for _, found in audited)
    large = [found for launch, found in audited if launch.programs >= 132]
    assert large and {max(found.widest_load, found.widest_store) for found in large} == {16}


@pytest.mark.parametrize("name", ["max", "batch norm", "group norm"])
def test_row_major_kernels_do_not_spill(name):
    with gt.dry_run("h100"), collecting_launches("h100") as launches:
        forward_and_backward(LAYERS[name](64), gt.zeros((64, 64, 56, 56)))
    assert not any(found.spill_bytes for _, found in check_compiles(launches, "h100"))
