import copy
import subprocess
import sys

import numpy as np
import pytest

import gputensor as gt


def draws(device=None):
    options = {"device": device}
    weights = gt.tensor([[1.0, 0.0, 2.0, 4.0, 1.0]] * 3, **options)
    exact = [
        gt.rand(5, **options),
        gt.rand(3, dtype=gt.f64, **options),
        gt.randint(-5, 2**62 + 2**61, (7,), **options),
        gt.randperm(9, **options),
        gt.multinomial(weights, 3),
        gt.multinomial(weights, 1),
        gt.multinomial(weights, 6, replacement=True),
    ]
    rounded = [gt.randn(1.0, 2.0, (2, 3), **options), weights.rand_like(-3, 7)]
    return [x.tolist() for x in exact], np.concatenate([x.to_vec() for x in rounded])


def test_a_seed_gives_the_same_draws_on_every_device(device):
    gt.manual_seed(2**64 - 3)
    expected = draws("cpu")
    gt.manual_seed(2**64 - 3)
    got = draws()
    assert got[0] == expected[0] and got[0] != draws()[0]
    np.testing.assert_allclose(got[1], expected[1], atol=1e-5)


def test_the_stream_is_numpys_philox(device):
    generator = gt.Generator(42)
    for call in range(2):
        reference = np.random.Generator(np.random.Philox(counter=[0, call, 0, 0], key=42))
        assert (
            gt.rand(9, dtype=gt.f64, generator=generator).tolist() == reference.random(9).tolist()
        )


def test_a_generator_leaves_the_default_stream_alone():
    gt.manual_seed(0)
    own = gt.randn(3, generator=gt.Generator(0))
    assert gt.randn(3).tolist() == own.tolist()


def test_distributions():
    gt.manual_seed(0)
    n = 200_000
    normal, uniform = gt.randn(3.0, 2.0, (n,)).numpy(), gt.rand(-1.0, 3.0, (n,)).numpy()
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-1, 3, 5], atol=0.05)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, 0, 3], atol=0.02)
    assert abs(np.corrcoef(normal[::2], normal[1::2])[0, 1]) < 0.01
    counts = np.bincount(gt.randint(-1, 4, (n,), dtype=gt.i8).numpy() + 1)
    np.testing.assert_allclose(counts / n, [0.2] * 5, atol=0.005)
    assert sorted(gt.randperm(1000).tolist()) == list(range(1000))


def test_a_huge_range_is_not_biased():
    gt.manual_seed(0)
    lower_third = gt.randint(0, 3 * 2**61, (20_000,)) < 2**61
    assert lower_third.true_count() / 20_000 == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize("dtype", [gt.bf16, gt.f16, gt.f32])
def test_rounding_never_carries_a_draw_out_of_its_range(dtype):
    for low, high in ((0.0, 1.0), (100.1, 101.0), (-1.0, -0.3)):
        values = gt.rand(low, high, (100_000,), dtype=dtype).cast(gt.f64)
        assert low <= values.min().item() and values.max().item() < high


def test_multinomial_follows_its_weights():
    gt.manual_seed(0)
    n, weights = 50_000, gt.tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])
    pairs = gt.multinomial(weights.broadcast_as((n, 6)), 2).numpy()
    for drawn in (gt.multinomial(weights, n, replacement=True).numpy(), pairs[:, 0]):
        np.testing.assert_allclose(np.bincount(drawn) / n, [0, 1 / 8, 0, 3 / 8, 1 / 2], atol=0.01)
    assert (pairs[:, 0] != pairs[:, 1]).all() and set(pairs.flat) == {1, 3, 4}
    assert np.mean(pairs[pairs[:, 0] == 4, 1] == 3) == pytest.approx(3 / 4, abs=0.015)


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, 1, np.nan], [1, 1, np.inf], [1, 0, 0]])
def test_multinomial_refuses_impossible_weights(device, weights):
    with pytest.raises(gt.ArgumentError, match="multinomial"):
        gt.multinomial(gt.tensor(weights, dtype=gt.f32), 2).tolist()


def test_forked_children_draw_differently_and_repeatably():
    script = """
import os, gputensor as gt
gt.set_default_device("cpu")
gt.manual_seed(0)
gt.rand(1)
for _ in range(2):
    if not os.fork():
        print(gt.rand(2).tolist(), flush=True)
        os._exit(0)
    os.wait()
print(gt.rand(2).tolist())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second and len(set(first.splitlines())) == 3


def test_a_copied_generator_repeats_the_draws(device):
    generator = gt.Generator(0)
    gt.rand(1, generator=generator)
    twin = copy.copy(generator)
    assert gt.rand(2, generator=generator).tolist() == gt.rand(2, generator=twin).tolist()


def test_weights_whose_total_overflows_are_drawn_fairly(device):
    weights = gt.tensor([1e308, 1e308, 0, 1e308], dtype=gt.f64)
    assert set(gt.multinomial(weights, 60, True, generator=gt.Generator(0)).tolist()) == {0, 1, 3}
