import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from gputensor.ops.op import decomposed
from tests.nn.twins import (
    assert_close,
    assert_same,
    ints,
    placed,
    seeded_cases,
    to_torch,
    twins,
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape)


def test_batch_norm_matches_pytorch(device):
    for rng, dtype, layout, grad_layout in seeded_cases(device, 120, 10):
        channels, spatial = (
            int(rng.choice([1, 3, 8, 70])),
            ints(rng, 1, 6, rng.choice([0, 1, 2, 2])),
        )
        options = 1e-3, [0.1, 0.5, None][rng.integers(3)], *(rng.random(2) < 0.8).tolist()
        pair = twins(f"BatchNorm{max(len(spatial), 1)}d", channels, *options, dtype=dtype)
        for training in (True, bool(rng.integers(2))):
            x = placed(rng.normal(1, 2, (*ints(rng, 4, 9, 1), channels, *spatial)), dtype, layout)
            assert_same(*(layer.train(training) for layer in pair), x, grad_layout)
            pair[1].load_state_dict({k: to_torch(t) for k, t in pair[0].state_dict().items()})


def test_group_norm_matches_pytorch(device):
    for rng, dtype, layout, grad_layout in seeded_cases(device, 100, 10):
        groups, members = ints(rng, (1, 1), (4, 9))
        shape = (*ints(rng, 1, 3, 1), groups * members, *ints(rng, 3, 6, rng.integers(1, 4)))
        pair = twins("GroupNorm", groups, shape[1], 1e-3, bool(rng.integers(4)), dtype=dtype)
        assert_same(*pair, placed(rng.normal(1, 2, shape), dtype, layout), grad_layout)


LAYERS = pytest.mark.parametrize("layer", [("BatchNorm2d", 4), ("GroupNorm", 2, 4)], ids=str)


@LAYERS
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_split_sums_stay_accurate_far_from_zero(device, layer, layout):
    x = placed(normal(2, 4, 97, 99) + 1e5, gt.f32, layout)
    assert_same(*twins(*layer), x, layout)


def test_a_mean_that_falls_between_two_floats_leaves_the_variance_right(device):
    x = gt.tensor([[[1e7, 1e7 + 1] * 4]])  # f32 counts in ones here
    np.testing.assert_allclose(F.group_norm(x, 1, eps=1e-12).to_vec(), [-1, 1] * 4, 1e-6)


@LAYERS
def test_parameters_may_stay_f32_beside_halves(device, layer):
    assert_same(*twins(*layer), placed(normal(3, 4, 5, 5) * 300, gt.f16, "channels last"))


@LAYERS
def test_the_decomposition_agrees_and_has_second_derivatives(layer):
    ours, theirs = twins(*layer, dtype=gt.f64)
    x = placed(normal(2, 4, 2, 3), gt.f64, "channels last")
    with decomposed():
        assert_same(ours, theirs, x)
    assert gt.gradcheck(gt.grad(lambda x: (ours(x) ** 3).sum()), x)


@LAYERS
def test_the_result_may_be_written_to(layer):
    ours, theirs = twins(*layer)
    x, their_x = placed(normal(2, 4, 2, 3)).requires_grad_(), torch.tensor(normal(2, 4, 2, 3))
    (theirs(their_x.requires_grad_()) + their_x).square().sum().backward()
    out = ours(x)
    out += x
    assert_close((out * out).sum().backward()[x], their_x.grad)


@LAYERS
def test_an_empty_batch_changes_no_statistics(device, layer):
    assert_same(*twins(*layer), gt.zeros((0, 4, 2, 2)))


def test_a_meta_input_gives_a_shape_and_is_not_counted():
    layer = nn.BatchNorm2d(4)
    assert layer(gt.phantom((2, 4, 3, 3))).shape == (2, 4, 3, 3)
    assert layer.num_batches_tracked.item() == 0


def test_a_nan_stays_in_its_channel(device):
    values = normal(5, 3)
    values[2, 1] = np.nan
    assert_same(*twins("BatchNorm1d", 3, track_running_stats=False), placed(values))


def test_a_constant_channel_gives_the_bias(device):
    layer = nn.BatchNorm1d(2)
    assert not layer(gt.full((7, 2, 300), 1234.567)).numpy().any()


def nested(layer, x):
    return gt.checkpoint(lambda x: gt.checkpoint(layer, x).tanh(), x)


def twice(layer, x):
    return gt.checkpoint(lambda x: layer(layer(x).tanh()), x)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("run", "reference"),
    [
        (lambda layer, x: layer(x), lambda layer, x: layer(x)),
        (gt.checkpoint, lambda layer, x: layer(x)),
        (nested, lambda layer, x: layer(x).tanh()),
        (twice, lambda layer, x: layer(layer(x).tanh())),
    ],
    ids=["plain", "checkpoint", "nested", "twice"],
)
def test_each_call_updates_the_statistics_once(run, reference, compiled, momentum):
    ours, theirs = twins("BatchNorm2d", 3, momentum=momentum)

    def step(x):
        return (run(ours, x) ** 3).mean().backward()[ours.weight]

    step = gt.compile(step) if compiled else step
    for seed, training in enumerate([True, True, True, False, True]):
        ours.train(training), theirs.train(training).zero_grad()
        x = placed(normal(4, 3, 2, 2, seed=seed))
        (reference(theirs, to_torch(x)) ** 3).mean().backward()
        assert_close(step(x), theirs.weight.grad)
        for name, buffer in ours.named_buffers():
            assert_close(buffer, theirs.get_buffer(name))


def test_backward_in_eval_mode_survives_a_later_update():
    ours, theirs = twins("BatchNorm1d", 3)
    x = placed(normal(4, 3))
    out, expected = ours.eval()(x), theirs.eval()(to_torch(x))
    expected.sum().backward()
    ours.train()(x)
    assert_close(out.sum().backward()[ours.weight], theirs.weight.grad)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.BatchNorm2d(3)(x), gt.ShapeError, "rank 4 with 3 channels"),
        (lambda x: nn.BatchNorm1d(4)(x), gt.ShapeError, "rank 2 or 3"),
        (lambda x: nn.BatchNorm2d(4)(x[:1, :, :1, :1]), gt.ShapeError, "one value for each"),
        (lambda x: nn.BatchNorm2d(4, dtype=gt.f64)(x), gt.DTypeError, "BatchNorm2d"),
        (lambda x: nn.GroupNorm(3, 4), gt.ShapeError, "4 channels do not divide into 3"),
        (lambda x: F.group_norm(x, 2, gt.ones(3)), gt.ShapeError, r"weight has shape \(3,\)"),
        (lambda x: F.group_norm(x, 2, eps=-1), gt.ArgumentError, "eps"),
        (lambda x: F.batch_norm(x, None, None), gt.KindError, "running_mean and running_var"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(gt.zeros((2, 4, 3, 3)))


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [gt.f32, gt.f16], ids=str)
def test_a_step_that_overflows_leaves_the_statistics_finite(device, wrap, dtype):
    norm = nn.BatchNorm1d(3, dtype=dtype)
    optimizer, scaler = gt.optim.SGD(norm.parameters()), gt.optim.LossScaler(1.0)
    step = wrap(lambda x: scaler.step(optimizer, scaler.backward(norm(x * 10).sum())))
    step(gt.tensor([[6e4, 0.1, 3000], [1, 0.3, -3000]], dtype=gt.f16))
    assert scaler.scale.item() == 0.5
    large = 65504 if dtype is gt.f16 else 0.9 + 0.1 * 2 * 3e4**2
    np.testing.assert_allclose(norm.running_mean.tolist(), [0, 0.2, 0], rtol=2e-3)
    np.testing.assert_allclose(norm.running_var.tolist(), [1, 1.1, large], rtol=2e-3)
