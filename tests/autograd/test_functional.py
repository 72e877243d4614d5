import math

import numpy as np
import pytest

import gputensor as gt


def f64(values, **options):
    return gt.tensor(values, dtype=gt.f64, **options)


def test_derivatives_of_any_order(device):
    f, x = (lambda x: x.sin()), f64(0.3)
    for expected in (math.cos(0.3), -math.sin(0.3), -math.cos(0.3)):
        f = gt.grad(f)
        assert f(x).item() == pytest.approx(expected) and not f(x).requires_grad


def test_the_gradient_has_the_form_of_its_argument():
    def f(params, scale, unused):
        return params["w"][0] * params["w"][1] * scale

    params, scale = {"w": [f64(2), f64(3)], "b": (f64([1, 1]),)}, f64(10)
    value, (by_params, by_scale) = gt.value_and_grad(f, argnums=(0, 1))(params, scale, unused=1)
    assert (value.item(), by_scale.item(), value.requires_grad) == (60, 6, False)
    assert [g.item() for g in by_params["w"]] == [30, 20] and by_params["b"][0].tolist() == [0, 0]


def test_an_inner_gradient_is_not_confused_with_an_outer_one():
    def outer(x):
        return x * gt.grad(lambda y: x + y)(x)

    assert gt.grad(outer)(f64(1)).item() == 1
    assert gt.grad(lambda x: gt.grad(lambda y: x * x * y)(f64(5)))(f64(3)).item() == 6


def test_a_gradient_penalty_reaches_the_weights_and_nothing_else():
    w = f64([1, 2], requires_grad=True)
    slope = gt.grad(lambda x: (w * x * x).sum())(f64([3, 4]))
    grads = slope.sum().backward()
    assert len(grads) == 1 and grads[w].tolist() == [6, 8]


def test_grad_works_under_no_grad_and_leaves_outer_graphs_whole():
    w = f64(2, requires_grad=True)
    shared = w * w
    with gt.no_grad():
        assert gt.grad(lambda x: x * shared)(w).item() == 4
    assert shared.backward()[w].item() == 4


def test_gradcheck_passes_a_right_gradient_and_names_a_wrong_one(device):
    assert gt.gradcheck(lambda a, b: (a * b, a.exp()), f64([1, 2]), f64([3, 4]))
    assert gt.gradcheck(lambda a: a.tanh(), gt.tensor([0.5]))
    with pytest.raises(gt.AutogradError, match=r"element \(1,\) of argument 1"):
        gt.gradcheck(lambda n, x: x * gt.cat([x[:1], x[1:].detach()]) * n, 2, f64([1, 2]))


def test_gradcheck_is_not_fooled_by_outputs_whose_sum_is_constant():
    with pytest.raises(gt.AutogradError):
        gt.gradcheck(lambda x: x.softmax(0).detach() + 0 * x, f64([1, 2]))


def block(x, w):
    noise = x.rand_like()
    hidden = (x @ w).tanh() * noise
    return hidden.sin() @ w, hidden.softmax(-1)


@pytest.mark.parametrize("depth", [1, 2])
def test_checkpoint_gives_the_same_gradients_and_the_same_later_draws(device, depth):
    def run(levels):
        gt.manual_seed(1)
        x, w = (gt.randn((3, 3), dtype=gt.f64, requires_grad=True) for _ in range(2))

        def call(x, level):
            if level:
                return gt.checkpoint(lambda y: call(y.sin(), level - 1), x)
            return block(x, w)

        def plain(x, level):
            return plain(x.sin(), level - 1) if level else block(x, w)

        a, b = (call if levels else plain)(x, depth)
        between = gt.rand(2)
        first = (a * b).sum().backward(create_graph=True)
        second = first[x].sqr().sum().backward()
        return [t.tolist() for t in (between, first[x], first[w], second[w], gt.rand(2))]

    assert run(depth) == run(0)


def test_checkpoint_keeps_no_activations():
    x = gt.ones(10_000, requires_grad=True)

    def deep(y):
        for _ in range(20):
            y = y.sin()
        return y

    before = gt.memory_stats().allocated_bytes
    y = gt.checkpoint(deep, x)
    assert gt.memory_stats().allocated_bytes - before <= 40_000
    assert y.backward()[x].allclose(deep(x).backward()[x])


def test_checkpoint_refuses_a_function_that_would_not_repeat():
    x, shifts = f64([1], requires_grad=True), [f64([1]), f64([2])]
    h = x
    for shift in shifts:
        h = gt.checkpoint(lambda y: (y + shift).sin(), h)  # noqa: B023 (the fault under test)
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()

    scale = 2.0
    h = gt.checkpoint(lambda y: (y * scale).sin(), x)
    scale = 3.0
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()

    h = gt.checkpoint(lambda y: (y + shifts[0]).sin(), x)
    shifts[0] += 1
    with pytest.raises(gt.AutogradError, match="written in place"):
        h.backward()


def test_checkpoint_refuses_host_data_that_changes():
    x, rng = f64([1], requires_grad=True), np.random.default_rng(0)
    h = gt.checkpoint(lambda y: y * gt.tensor(rng.random(1)), x)
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()


def test_checkpoint_allows_a_cache_that_the_first_run_fills():
    x, cache = f64([1, 2], requires_grad=True), []

    def f(y):
        if not cache:
            cache.append(gt.arange(2, dtype=gt.f64) + f64([1, 1]))
        return y * cache[0]

    assert gt.checkpoint(f, x).backward()[x].tolist() == [1, 2]
