"""Temporaries round convolutions, stored channels-last."""

import random

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.compiler.passes import fusion
from gputensor.compiler.passes.memory_order import with_channels_last
from gputensor.nn import functional as F
from tests.compiler.rewrites import assert_close


class UNet(nn.Module):
    def __init__(self, width):
        self.stem, self.norm = nn.Conv2d(8, width, 3, padding=1), nn.GroupNorm(2, width)
        self.down, self.batch_norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.up, self.head = nn.Conv2d(2 * width, width, 1), nn.Conv2d(width, 8, 1)

    def forward(self, x):
        skip = self.norm(self.stem(x)).silu()
        low = self.batch_norm(self.down(F.max_pool2d(skip, 2))).relu()
        return self.head(self.up(gt.cat([F.interpolate(low, scale_factor=2), skip], 1)) + skip)


def gradients_of(model):
    def gradients(x):
        out = model(x)
        grads = out.sqr().mean_all().backward()
        return out.detach(), grads[model.stem.weight], grads[model.up.weight]

    return gradients


def test_a_unet_gives_eager_results(kernel_device):
    gt.manual_seed(0)
    gradients, x = gradients_of(UNet(8)), gt.randn((2, 8, 4, 6))
    got = gt.compile(gradients)(x)
    assert_close(got, gradients(x), gt.f32)
    assert got[0].is_contiguous()


def test_only_the_argument_and_the_result_are_copied_for_its_convolutions():
    with gt.dry_run("h100"):
        model, x = UNet(64).to(gt.bf16), gt.zeros((32, 8, 64, 64), dtype=gt.bf16)
        (part,) = gt.compile(gradients_of(model)).explain(x)._parts
    forward = [out for op, out, *_ in part.rows if op == "Convolution"]
    backward = [out for op, out, *_ in part.rows if op == "TransposedConvolution"]
    # A launch to convolve, and one to turn a weight that is not of 1 x 1.
    assert [out.partition(", in ")[2] for out in forward] == [
        "3 launches",
        "2 launches",
        "",
        "2 launches",
    ]
    assert all(out.endswith("2 launches") for out in backward)


STEPS = [
    lambda x, conv: conv(x),
    lambda x, conv: conv(x) + x,
    lambda x, conv: x.tanh() * x.mean((2, 3), True),
    lambda x, conv: x * x.max(1, True),
    lambda x, conv: F.group_norm(x, 2),
    lambda x, conv: F.batch_norm(x, None, None, training=True),
    lambda x, conv: F.avg_pool2d(x, 3, 1, 1),
    lambda x, conv: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
    lambda x, conv: gt.cat([x[:, 1:], x[:, :1] * 2], 1),
    lambda x, conv: gt.cat([x[:, :, 2:], x[:, :, :2]], 2),
    lambda x, conv: x.transpose(1, 2) + 1,
    lambda x, conv: x.transpose(2, 3).contiguous(),
    lambda x, conv: x.flatten(1).softmax(-1).reshape(x.shape),
    lambda x, conv: x.flatten(2).softmax(1).reshape(x.shape),
    lambda x, conv: x.flatten()[3:].sum_all() * 0.01 + x,
    lambda x, conv: x[[1, 0]] @ x,
    lambda x, conv: x.copy().add_(x[:1].broadcast_as(x.shape)),
    lambda x, conv: x + x.argmax(1, True).cast_float(x.dtype),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_image_programs(monkeypatch, seed):
    """The rewrite is the same for any backend, so the CPU can check many of them quickly."""
    fused, changed = fusion.fused, []

    def fused_channels_last(calls, visible, sizes, supports):
        rewritten = with_channels_last(calls, visible, sizes)
        changed.append(rewritten != calls)
        return fused(rewritten, visible, sizes, supports)

    monkeypatch.setattr(fusion, "fused", fused_channels_last)
    gt.manual_seed(seed)
    conv = nn.Conv2d(4, 4, 3, padding=1).to(gt.f64)
    steps = random.Random(seed).choices(STEPS, k=6)

    def gradients(x):
        x = conv(conv(x).tanh())
        for step in steps:
            x = step(x, conv)
        return [conv(x).sin().sum_all().backward()[conv.weight]]

    x = gt.randn((2, 4, 4, 4), dtype=gt.f64)
    assert_close(gt.compile(gradients)(x), gradients(x), gt.f32)
    assert any(changed)
