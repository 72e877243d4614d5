"""Work that the CPU cuts into blocks: right against float64, and the same on any thread count."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import gputensor as gt
from gputensor.backends.cpu.arrays import widen
from gputensor.nn import functional as F

WIDE, TALL, DEEP = (1031, 601), (70001, 9), (3, 67, 3001)
HEADS, SHARED_HEADS = (3, 4, 150, 8), (3, 2, 150, 8)
LABELS = np.where(np.arange(WIDE[0]) % 9, np.arange(WIDE[0]) % WIDE[1], -100)


def same(shapes, work):
    return shapes, work, work


# The shapes of the inputs, our function and PyTorch's.
CASES = {
    "broadcast": same([DEEP, (67, 1), (3001,)], lambda a, b, c: a * b + c),
    "transposed": same([WIDE, WIDE[::-1]], lambda a, b: (a.T * b).relu()),
    "gelu": ([WIDE], lambda x: x.gelu_erf(), TF.gelu),
    "swiglu": ([WIDE, WIDE], F.swiglu, lambda a, b: TF.silu(a) * b),
    "row sums": same([WIDE], lambda x: x.sum(1)),
    "column means": same([TALL], lambda x: x.mean(0)),
    "long columns": same([TALL[::-1]], lambda x: x.sum(0)),
    "middle sums": same([DEEP], lambda x: x.sum(1)),
    "outer sums": same([DEEP], lambda x: x.sum((0, 2))),
    "transposed sums": same([WIDE], lambda x: x.T.sum(1)),
    "greatest": ([DEEP], lambda x: x.max(0), lambda x: x.amax(0)),
    "softmax": same([DEEP], lambda x: x.softmax(-1)),
    "log_softmax of columns": same([WIDE], lambda x: x.log_softmax(0)),
    "rms_norm": (
        [TALL, (9,)],
        lambda x, w: x.rms_norm(w, 1e-6),
        lambda x, w: TF.rms_norm(x, (9,), w, 1e-6),
    ),
    "layer_norm": (
        [DEEP, (3001,), (3001,)],
        lambda x, w, b: F.layer_norm(x, (3001,), w, b),
        lambda x, w, b: TF.layer_norm(x, (3001,), w, b),
    ),
    "cross_entropy": (
        [WIDE],
        lambda x: F.cross_entropy(x, gt.tensor(LABELS, device="cpu"), reduction="none"),
        lambda x: TF.cross_entropy(x, torch.tensor(LABELS), reduction="none"),
    ),
    "deep matmul": same([(517, 1000), (1000, 731)], lambda a, b: a @ b),
    "one row": same([(1, 577), (3531, 577)], lambda a, b: a @ b.T),
    "one row, untransposed": same([(1, 5000), (5000, 301)], lambda a, b: a @ b),
    "few rows": same([(7, 577), (1531, 577)], lambda a, b: a @ b.T),
    "few columns": same([(20, 4000), (9, 4000)], lambda a, b: a @ b.T),
    "matmul": same([(301, 200), (333, 200)], lambda a, b: a @ b.T),
    "broadcast matmul": same([(2, 1, 130, 140), (3, 140, 150)], lambda a, b: a @ b),
    "attention": (
        [HEADS, SHARED_HEADS, SHARED_HEADS],
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        lambda *x: TF.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
    ),
}


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_gradients(work, arrays):
    inputs = [gt.tensor(x, device="cpu", requires_grad=True) for x in arrays]
    out = work(*inputs)
    grads = (out * gt.tensor(normal(out.shape, 9), device="cpu")).sum_all().backward()
    return [out.detach().numpy(), *(grads[x].numpy() for x in inputs)]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, use_threads):
    shapes, ours, theirs = CASES[name]
    arrays = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    out = theirs(*inputs)
    out.backward(torch.tensor(normal(out.shape, 9)))
    use_threads(4)
    results = with_gradients(ours, arrays)
    for result, expected in zip(results, [out.detach(), *(x.grad for x in inputs)], strict=True):
        np.testing.assert_allclose(result, expected, 0, 2e-6 * expected.abs().max().item())
    use_threads(1)
    for alone, result in zip(with_gradients(ours, arrays), results):
        np.testing.assert_array_equal(alone, result)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16])
def test_an_update_in_place_equals_that_of_small_pieces(dtype, three_threads):
    def trained(parts):
        def pieces(seed):
            whole = np.split(normal((8, 40_000), seed), parts)
            return [gt.tensor(x, dtype=dtype, device="cpu") for x in whole]

        weights = [gt.nn.Parameter(x) for x in pieces(0)]
        optimizer = gt.optim.AdamW(weights, 0.1, amsgrad=True)
        for seed in (1, 2):
            optimizer.step(sum((w * g).sum_all() for w, g in zip(weights, pieces(seed))).backward())
        return np.concatenate([w.detach().cast(gt.f32).numpy() for w in weights])

    np.testing.assert_array_equal(trained(1), trained(8))


def test_compiled_results_may_replace_each_others_inputs(three_threads):
    @gt.compile
    def turn(a, b):
        first, second = a + b, a - b
        a.copy_(first)
        b.copy_(second)

    x, y = normal(WIDE, 1), normal(WIDE, 2)
    a, b = gt.tensor(x, device="cpu"), gt.tensor(y, device="cpu")
    for _ in range(3):
        turn(a, b)
        x, y = x + y, x - y
    np.testing.assert_array_equal([a.numpy(), b.numpy()], [x, y])


def test_pick_keeps_every_bit():
    values = np.resize(np.array([np.nan, -0.0, np.inf, 1, -2], np.float32), WIDE)
    mask = normal(WIDE) > 0
    picked = gt.tensor(mask, device="cpu").pick(gt.tensor(values, device="cpu"), -np.inf)
    assert picked.numpy().tobytes() == np.where(mask, values, -np.inf).tobytes()


def test_every_bf16_is_widened_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256).T
    assert widen(halves).tobytes() == halves.astype(np.float32).tobytes()


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_products_of_halves_are_rounded_once(rows, three_threads):
    a, b = (normal(shape).astype(ml_dtypes.bfloat16) for shape in [(rows, 500), (3001, 500)])
    product = gt.tensor(a, device="cpu") @ gt.tensor(b, device="cpu").T
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_allclose(product.cast(gt.f32).numpy(), expected, 2**-8, 1e-4)


def test_int_reductions_are_exact(three_threads):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, TALL)
    x = gt.tensor(values, device="cpu")
    assert x.sum(0).tolist() == values.sum(0).tolist()
    assert x.min(0).tolist() == values.min(0).tolist()


def test_a_sum_down_long_rows_needs_little_memory(use_threads):
    use_threads(1)
    x = gt.ones((64, 200_000), dtype=gt.f16, device="cpu")
    tracemalloc.start()
    total = x.sum(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # widening all of x would take 51 MB
    assert (total.numpy() == 64).all()


def test_the_blocks_of_a_draw_are_one_stream(three_threads):
    gt.manual_seed(5)
    words = np.random.Philox(counter=0, key=5).random_raw(150_000).view(np.uint32)
    np.testing.assert_array_equal(gt.rand(300_000, device="cpu").numpy(), (words >> 8) * 2.0**-24)


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 4), (np.float64, 2)])
def test_erf_is_good_to_a_few_ulps(dtype, ulps):
    x = np.concatenate([np.linspace(-7, 7, 100_001), np.geomspace(1e-30, 1, 20_000)]).astype(dtype)
    expected = np.array([math.erf(value) for value in x.tolist()])
    error = gt.tensor(x, device="cpu").erf().numpy() - expected
    assert (np.abs(error) <= ulps * np.spacing(np.abs(expected).astype(dtype))).all()
    edges = gt.tensor(np.array([-np.inf, -1e30, -6, -0.0, 6, np.inf], dtype), device="cpu").erf()
    assert edges.numpy().tobytes() == np.array([-1, -1, -1, -0.0, 1, 1], dtype).tobytes()
    assert math.isnan(gt.tensor(dtype("nan"), device="cpu").erf().item())
