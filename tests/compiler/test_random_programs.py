"""Compiled equals eager on seeded random programs with views, broadcasts and in-place writes."""

import random

import numpy as np
import pytest

import gputensor as gt


def fitted(a, b):
    """b if it broadcasts to a's shape; else a reshaped, transposed or reduced b that does."""
    for candidate in (b, b.T):
        if candidate.ndim <= a.ndim and all(
            n in (1, m) for m, n in zip(a.shape[::-1], candidate.shape[::-1])
        ):
            return candidate
    return b.reshape(a.shape) if b.numel() == a.numel() else b.mean()


def writable(a):
    return a.copy() if 0 in [s for s, n in zip(a.stride(), a.shape) if n > 1] else a


def assign(a, key, value):
    a[key] = value
    return a


def matrix(a):
    return a.reshape(-1, a.shape[-1])


STEPS = {
    "T": lambda a, b: a.T,
    "row": lambda a, b: a[-1:],
    "head": lambda a, b: a[: (len(a) + 1) // 2],
    "tail": lambda a, b: a[..., a.shape[-1] // 2 :],
    "stepped": lambda a, b: a[::2],
    "flat": lambda a, b: a.reshape(-1),
    "folded": lambda a, b: a.reshape(2, -1) if a.numel() % 2 == 0 else a[None],
    "broadcast": lambda a, b: a.broadcast_as((2, *a.shape)) if a.ndim < 3 else a,
    "detach": lambda a, b: a.detach(),
    "copy": lambda a, b: a.copy(),
    "ones": lambda a, b: a.ones_like(),
    "constant": lambda a, b: gt.tensor(np.full(a.shape, 0.25), dtype=a.dtype),
    "range": lambda a, b: gt.arange(a.numel(), dtype=a.dtype).reshape(a.shape) / 16,
    "random": lambda a, b: a.rand_like(),
    "tanh": lambda a, b: a.tanh(),
    "sin": lambda a, b: a.sin(),
    "affine": lambda a, b: a * 0.5 + 0.25,
    "add": lambda a, b: a + fitted(a, b),
    "mul": lambda a, b: a * fitted(a, b).cos(),
    "pick": lambda a, b: (a.ones_like().cast_int().cumsum(-1) % 2 == 0).pick(a, fitted(a, b)),
    "f64": lambda a, b: (a.cast(gt.f64) / 3).cast(a.dtype),
    "sum": lambda a, b: (a * a).tanh().mean(0, keepdim=True),
    "total": lambda a, b: (a - fitted(a, b)).mean().reshape(1),
    "softmax": lambda a, b: a.softmax(-1),
    "gram": lambda a, b: matrix(a).T @ matrix(a) / a.numel() if a.shape[-1] < 20 else a,
    "layer": lambda a, b: (matrix(a) @ matrix(a).T + b.mean()).tanh() if a.numel() < 20 else a,
    "cat": lambda a, b: gt.cat([a.sin(), a]) if a.numel() < 30 else a,
    "take": lambda a, b: a[[0, -1, 0]],
    "add_": lambda a, b: writable(a).__iadd__(fitted(a, b)),
    "mul_": lambda a, b: writable(a).__imul__(fitted(a, b).cos()),
    "sin_": lambda a, b: writable(a).sin_(),
    "copy_": lambda a, b: writable(a).copy_(fitted(a, b)),
    "fill_": lambda a, b: writable(a).fill_(0.5),
    "shift": lambda a, b: assign(writable(a), slice(1, None), a[:-1] * 0.5),
    "put": lambda a, b: assign(writable(a), [-1], b.mean()),
}
NAMES = sorted(STEPS)
TOLERANCES = {gt.f32: 1e-4, gt.f64: 1e-9, gt.bf16: 4e-2, gt.f16: 6e-3}


def run(seed, wrap, gradients):
    """All that a caller can see over four calls: results, gradients, arguments and state."""
    rng = random.Random(seed)
    dtype = rng.choice([gt.f32, gt.f32, gt.f64, gt.bf16, gt.f16])
    dtype = gt.f64 if gradients else dtype
    program = [
        (rng.choice(NAMES), rng.randint(1, 3), rng.randint(1, 7))
        for _ in range(rng.randint(3, 10 if gradients else 24))
    ]
    picks, overlapping = [rng.randint(1, 9) for _ in range(2)], rng.random() < 0.3
    gt.manual_seed(seed)
    state = gt.randn((4, 4), dtype=dtype)
    weight = gt.randn((4, 4), dtype=dtype, requires_grad=gradients)

    def function(x, y):
        pool = [weight * 1, state * 1, x * 1, y * 1] if gradients else [weight, state, x, y]
        for name, *backs in program:
            pool.append(STEPS[name](*(pool[-min(back, len(pool))] for back in backs)))
        results = [pool[-min(back, len(pool))] * 1 for back in picks] + [pool[-1] * x.sum()]
        if gradients == "inside":
            return sum(result.sum() for result in [*results, weight]).backward()[weight]
        return results

    function, seen = wrap(function), []
    for call in range(4):
        whole = gt.randn((7, 4), dtype=dtype, requires_grad=bool(gradients))
        x = whole[call % 3 :][:4]
        y = whole[call % 3 + 1 :][:4].T if overlapping else gt.randn(4, dtype=dtype)
        if gradients == "inside":
            seen.append(function(x.detach(), y.detach()))
            continue
        results = function(x, y)
        seen += [*results, whole, y.copy(), state.copy(), weight.copy()]
        if gradients:
            grads = sum(t.sin().sum() for t in [*results[1:], whole, weight]).backward()
            seen += [grads[whole], grads[weight]]
    return dtype, [tensor.cast(gt.f64).numpy() for tensor in [*seen, gt.rand(1)]]


def agrees(seed, gradients):
    """False if eager refuses the program."""
    try:
        dtype, expected = run(seed, lambda function: function, gradients)
    except gt.AutogradError:
        return False
    _, got = run(seed, gt.compile, gradients)
    for mine, theirs in zip(got, expected, strict=True):
        tolerance = TOLERANCES[dtype]
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance, err_msg=f"seed {seed}")
    return True


@pytest.mark.parametrize("gradients", [False, "inside", "outside"])
def test_compiled_equals_eager(device, gradients, pytestconfig):
    count = (150 if device == "cpu" else 6) * (20 if pytestconfig.getoption("--full") else 1)
    assert sum(agrees(seed, gradients) for seed in range(count)) >= count / 2
