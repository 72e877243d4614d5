"""Dropout joined to the product before it and the add after it, with eager code's masks."""

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import shrunk
from tests.compiler.rewrites import assert_close, audited, ops_of


def residual_block(shape, depth, dtype):
    gt.manual_seed(0)
    layer, generator = nn.Linear(depth, shape[-1]).to(dtype), gt.Generator(1)
    x, residual = gt.randn((*shape[:-1], depth)).cast(dtype), gt.randn(shape).cast(dtype)
    gt.rand(1, generator=generator)

    def step():
        out = residual + F.dropout(layer(x), 0.3, generator=generator)
        grads = out.sqr().sum_all().backward()
        return out.detach(), (out == residual).cast_float(), grads[layer.weight]

    return step


@pytest.mark.parametrize(
    ("shape", "depth", "dtype", "joined"),
    [
        ((2, 70, 272), 24, gt.bf16, True),  # through descriptors
        ((5, 48), 7, gt.f32, True),  # through pointers
        ((4, 16), 2048, gt.f32, True),  # in splits
        ((1, 32), 9, gt.f32, True),  # by a vector
        ((4, 20), 8, gt.f32, False),  # rows that end within a Philox block
    ],
)
def test_the_masks_are_those_of_eager_code(kernel_device, shape, depth, dtype, joined):
    with gt.Device(shrunk(kernel_device)):
        eager, step = (residual_block(shape, depth, dtype) for _ in range(2))
        compiled = gt.compile(step)
        for _ in range(2):
            assert_close(compiled(), eager(), dtype)
        ops = ops_of(compiled)
    assert "Dropout" not in ops
    assert (
        any(op.startswith("MatmulThenPointwise(add_bias + dropout + add") for op in ops) == joined
    )


def test_the_epilogue_does_not_spill():
    def build():
        layer, x = nn.Linear(768, 768).to(gt.bf16), gt.zeros((16384, 768), dtype=gt.bf16)
        return gt.no_grad()(lambda: x + F.dropout(layer(x), 0.1))

    [found] = audited(build, "matmul_persistent")
    assert found.spill_bytes == 0, found
