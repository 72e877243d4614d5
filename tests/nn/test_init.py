import math

import numpy as np
import pytest
import torch
from scipy import stats

import gputensor as gt
from gputensor import nn
from gputensor.nn import init


@pytest.mark.parametrize(
    ("mean", "std", "a", "b"),
    [(0, 0.02, -2, 2), (1, 2, -3, 6), (0, 1, -1, 0.5), (0, 1, 9, math.inf), (3, 0.1, -1, 2)],
)
def test_trunc_normal_has_the_right_distribution(mean, std, a, b):
    gt.manual_seed(0)
    values = init.trunc_normal_(nn.Parameter(gt.zeros(20_000)), mean, std, a, b).numpy()
    expected = stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)
    assert a < values.min() and values.max() <= b
    assert stats.kstest(values, expected.cdf).pvalue > 0.01


@pytest.mark.parametrize("bound", [1.0, 3.0])
def test_trunc_normal_in_a_half(device, bound):
    values = init.trunc_normal_(gt.zeros(200, dtype=gt.bf16), a=-bound, b=bound).cast(gt.f32)
    assert 0.4 < values.std().item() < values.abs().max().item() <= bound


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [("eye_", (2, 3), ()), ("dirac_", (3, 2, 4), ()), ("dirac_", (4, 3, 3, 2), (2,))],
)
def test_identities_match_pytorch(device, name, shape, args):
    expected = getattr(torch.nn.init, name)(torch.ones(shape), *args)
    assert getattr(init, name)(nn.Parameter(gt.ones(shape)), *args).tolist() == expected.tolist()


@pytest.mark.parametrize(("shape", "dtype"), [((5, 3), gt.f32), ((3, 2, 4), gt.bf16)])
def test_orthogonal(device, shape, dtype):
    weight = init.orthogonal_(nn.Parameter(gt.zeros(shape, dtype=dtype)), gain=2)
    singular = np.linalg.svd(weight.cast(gt.f64).flatten(1).numpy(), compute_uv=False)
    np.testing.assert_allclose(singular, [2, 2, 2], atol=1e-5 if dtype is gt.f32 else 0.02)


def test_orthogonal_favours_no_direction():
    gt.manual_seed(0)
    draws = [init.orthogonal_(gt.zeros((2, 2))).numpy() for _ in range(200)]
    assert np.abs(np.mean(draws, 0)).max() < 0.2


def test_sparse_zeroes_its_own_rows_in_each_column():
    gt.manual_seed(0)
    values = init.sparse_(gt.ones((10, 500)), 0.25, std=2.0).numpy()
    assert set((values == 0).sum(0)) == {3}
    np.testing.assert_allclose((values == 0).mean(1), 0.3, atol=0.08)
    assert values[values != 0].std() == pytest.approx(2.0, rel=0.05)


def test_a_meta_tensor_stays_meta():
    for fill in (init.trunc_normal_, init.orthogonal_, init.eye_, lambda x: init.sparse_(x, 0.5)):
        assert fill(gt.phantom((2, 3))).is_meta
    assert init.dirac_(gt.phantom((2, 3, 1))).is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: init.trunc_normal_(x, a=1, b=1), "a < b"),
        (lambda x: init.trunc_normal_(x, a=50, b=60), "never lie"),
        (lambda x: init.orthogonal_(x[0, 0]), "rank 2 or more"),
        (lambda x: init.eye_(x), "rank 2"),
        (lambda x: init.dirac_(x, 2), "2 groups"),
        (lambda x: init.sparse_(x[0], 2), "from 0 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gt.Error, match=message):
        call(gt.zeros((3, 2, 2)))
