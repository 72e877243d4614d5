"""Clipping inside the update, and dropout's draws in one launch."""

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.compiler.rewrites import ops_of

OPTIMIZERS = {
    "adamw": lambda groups: gt.optim.AdamW(groups, 0.1),
    "sgd": lambda groups: gt.optim.SGD(groups, 0.1, momentum=0.9),
    "rmsprop": lambda groups: gt.optim.RMSprop(groups, 0.1),
}


def training(optimizer_name, dtype, after_clipping=lambda grads, weights: ()):
    gt.manual_seed(0)
    weights = [nn.Parameter(gt.randn(shape).cast(dtype)) for shape in ((5, 7), (3,), (), (40,))]
    groups = [{"params": weights[::-2]}, {"params": weights[::2], "weight_decay": 0.5}]
    optimizer = OPTIMIZERS[optimizer_name](groups)

    def step():
        grads = sum(weight.sqr().sum_all() for weight in weights).backward()
        norm = grads.clip_grad_norm(0.7)
        kept = after_clipping(grads, weights)
        optimizer.step(grads)
        return norm, *kept

    return step, weights


def assert_same_bits(build):
    (eager, theirs), (step, ours) = build(), build()
    compiled = gt.compile(step)
    for _ in range(3):
        got, expected = [*compiled(), *ours], [*eager(), *theirs]
        assert [x.tolist() for x in got] == [x.tolist() for x in expected]
    return ops_of(compiled)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_clipped_gradients_are_never_stored(kernel_device, optimizer, dtype):
    ops = assert_same_bits(lambda: training(optimizer, dtype))
    assert "PointwiseEach(clip)" not in ops
    assert sum(op.startswith("PointwiseEach(clip + ") for op in ops) == 2


def test_a_clipped_gradient_that_is_returned_or_written_is_stored(kernel_device):
    def returned(grads, weights):
        return (grads[weights[0]],)

    def written(grads, weights):
        grads[weights[3]].mul_scalar_(2)
        return ()

    for use in (returned, written):
        ops = assert_same_bits(lambda use=use: training("adamw", gt.bf16, use))
        assert "PointwiseEach(clip)" in ops and "PointwiseEach(clip + adam)" in ops


def test_rng_keys_are_drawn_together_and_are_those_of_eager_code(device):
    def drawing():
        generator, x = gt.Generator(3), gt.ones(64)
        gt.rand(1, generator=generator)

        def step():
            before = [F.dropout(x, 0.5, generator=generator) for _ in range(50)]
            noise = gt.rand(4, generator=generator)
            return *before, noise, F.dropout(x, 0.5, generator=generator)

        return step, []

    assert assert_same_bits(drawing).count("RngKeys") == 2
