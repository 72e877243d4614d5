"""Copies and residual adds that the compiler folds into the kernel before them."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.compiler.passes.simplify import may_share
from gputensor.core.backend import BufferView
from gputensor.core.layout import Layout
from gputensor.nn import functional as F


def drawn(*shape, seed=0, dtype=gt.f32):
    return gt.tensor(np.random.default_rng(seed).standard_normal(shape)).cast(dtype)


def values(tensor):
    return np.array(tensor.cast(gt.f64).tolist())


def calls_of(function, *args):
    table = gt.compile(function).explain(*args)._table
    return [line.split()[2] for line in table.splitlines()[1:]]


def assert_same_as_eager(function, *args):
    """Each run gets its own arguments, whose final values must agree too."""
    compiled = gt.compile(function)
    for _ in range(3):
        mine, theirs = ([x.copy() for x in args] for _ in range(2))
        for got, expected in zip([*compiled(*mine), *mine], [*function(*theirs), *theirs]):
            np.testing.assert_array_equal(values(got), values(expected))


def gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    grads = function(*leaves).backward()
    return [grads[leaf] for leaf in leaves]


def packed_attention(qkv, pull, functional=F):
    heads = qkv.reshape(2, 20, 6, 16).transpose(1, 2).chunk(3, 1)
    return (functional.scaled_dot_product_attention(*heads, is_causal=True) * pull).sum()


def test_attention_writes_its_gradients_where_the_projection_reads_them(device):
    def step(qkv, pull):
        return gradients(lambda qkv: packed_attention(qkv, pull), qkv)

    args = drawn(2, 20, 96), drawn(2, 2, 20, 16, seed=1)
    assert calls_of(step, *args)[-1] == "AttentionBackward"
    qkv, pull = (torch.tensor(values(x), requires_grad=True) for x in args)
    packed_attention(qkv, pull, torch.nn.functional).backward()
    np.testing.assert_allclose(values(gt.compile(step)(*args)[0]), qkv.grad, atol=1e-5)


def test_results_go_straight_into_interleaved_slices(device):
    def function(x, y):
        return [gt.cat([x.softmax(1), y.log_softmax(1)], 1)]

    args = drawn(4, 8), drawn(4, 5, seed=1)
    assert calls_of(function, *args) == ["Softmax", "Softmax"]
    assert_same_as_eager(function, *args)


def read_in_between(x, out):
    result, before = x.softmax(1), out.cumsum(1)
    out[...] = result
    return [before]


def written_in_between(x, out):
    result = x.softmax(1)
    out[:, 2:5] = 7.0
    out[...] = result
    return []


def over_its_own_input(x, out):
    x[1:] = x[:-1].softmax(1)
    return []


def also_returned(x, out):
    out[...] = result = x.softmax(1)
    return [result]


def changed_before_the_copy(x, out):
    result = x.softmax(1)
    result[0] = 3.0
    out[...] = result
    return []


def copied_in_part(x, out):
    out[:2] = x.softmax(1)[2:4]
    return []


def copied_transposed(x, out):
    out[...] = x.softmax(1).T
    return []


@pytest.mark.parametrize(
    "function",
    [
        read_in_between,
        written_in_between,
        over_its_own_input,
        also_returned,
        changed_before_the_copy,
        copied_in_part,
        copied_transposed,
    ],
)
def test_a_copy_stays_where_folding_it_would_show(device, function):
    args = drawn(8, 8), drawn(8, 8, seed=1)
    assert calls_of(function, *args)[-1] == "Pointwise(copy)"
    assert_same_as_eager(function, *args)


def test_layouts_that_share_an_element_are_never_taken_for_apart():
    rng, apart = np.random.default_rng(0), 0
    for _ in range(3000):
        layouts = [
            Layout((int(rng.integers(1, 4)), int(rng.integers(1, 4))), strides, offset)
            for strides, offset in zip(
                map(tuple, rng.choice([0, 1, 2, 6, 12], (2, 2)).tolist()),
                rng.integers(12, size=2).tolist(),
            )
        ]
        a, b = ({x.offset + np.dot(i, x.strides) for i in np.ndindex(x.shape)} for x in layouts)
        if not may_share(*(BufferView(0, gt.f32, layout) for layout in layouts)):
            assert a.isdisjoint(b), layouts
            apart += min(a) < max(b) and min(b) < max(a)
    assert apart > 100


NORMS = {
    "LayerNormBackward": lambda f, x, weight: f.layer_norm(x, x.shape[-1:], weight, None, 1e-5),
    "RmsNormBackward": lambda f, x, weight: f.rms_norm(x, x.shape[-1:], weight, 1e-5),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 7, 24), gt.bf16), ((2, 9000), gt.f32)], ids=str)
def test_the_residuals_gradient_is_added_by_the_norms_kernel(device, name, shape, dtype):
    def step(x, weight, pull):
        leaves = [t.detach().requires_grad_() for t in (x, weight)]
        grads = (leaves[0] + NORMS[name](F, *leaves)).backward(pull)
        return [grads[leaf] for leaf in leaves]

    args = [drawn(*s, seed=n, dtype=dtype) for n, s in enumerate([shape, shape[-1:], shape])]
    assert calls_of(step, *args) == [name]
    x, weight, pull = (torch.tensor(values(x), requires_grad=True) for x in args)
    (x + NORMS[name](torch.nn.functional, x, weight)).backward(pull)
    tolerance = 2e-2 if dtype is gt.bf16 else 1e-5
    for got, eager, exact in zip(gt.compile(step)(*args), step(*args), (x.grad, weight.grad)):
        np.testing.assert_allclose(values(got), exact, tolerance, tolerance)
        np.testing.assert_allclose(values(got), values(eager), 1e-5, 1e-5)


def norm_gradient(x, pull):
    leaf = x.detach().requires_grad_()
    return F.layer_norm(leaf, 8).backward(pull)[leaf]


def addend_changes_in_between(x, other):
    grad = norm_gradient(x, x.cumsum(0))
    other[0] = 5.0
    return [grad + other]


def addend_comes_later(x, other):
    return [norm_gradient(x, other) + other.cumsum(1)]


def added_in_place(x, other):
    other += norm_gradient(x, x.cumsum(0))
    return []


def addend_is_smaller(x, other):
    return [norm_gradient(x, other) + other[0]]


@pytest.mark.parametrize(
    "function", [addend_changes_in_between, addend_comes_later, added_in_place, addend_is_smaller]
)
def test_an_add_stays_where_folding_it_would_show(device, function):
    args = drawn(6, 8), drawn(6, 8, seed=1)
    assert calls_of(function, *args)[-1] == "Pointwise(add)"
    assert_same_as_eager(function, *args)
