import math
from collections import defaultdict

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


def test_checkpoint_refuses_a_second_run_that_leaves_out_a_step():
    x, shifted = f64([1], requires_grad=True), True
    h = gt.checkpoint(lambda y: (y * 2 + 1 if shifted else y * 2).sin(), x)
    shifted = False
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()


def test_checkpoint_refuses_a_cache_that_has_changed_since():
    x, cache = f64([1], requires_grad=True), []

    def f(y):
        if not cache:
            cache.append(f64([2]))
        return y * cache[0]

    h = gt.checkpoint(f, x)
    cache[0] += 1
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()


@pytest.mark.parametrize("write", [lambda c: c.add_scalar_(1), lambda c: c.fill_(2)])
def test_checkpoint_never_repeats_a_write_to_an_older_tensor(write):
    x, counter = f64([1], requires_grad=True), f64([1])
    h = gt.checkpoint(lambda y: y * write(counter), x)
    with pytest.raises(gt.AutogradError, match="repeat the write"):
        h.backward()
    assert counter.item() == 2


def test_checkpoint_with_a_generator_that_the_function_makes_or_seeds(device):
    x, outer = gt.ones(2, requires_grad=True), gt.Generator(0)
    x.rand_like(generator=outer)
    for source in (
        gt.Generator,
        lambda: gt.Generator(1),
        lambda: outer.manual_seed(1),
        lambda: outer,
    ):
        h = gt.checkpoint(lambda y, source: y * y.rand_like(generator=source()), x, source)
        assert h.backward()[x].tolist() == h.tolist()
    counts = iter([1, 2])
    h = gt.checkpoint(lambda y: y * sum(y.rand_like() for _ in range(next(counts))), x)
    with pytest.raises(gt.AutogradError, match="did something else"):
        h.backward()


def test_grad_inside_a_checkpoint():
    x = f64([1, 2], requires_grad=True)
    assert gt.checkpoint(gt.grad(lambda y: y**3), x).sqr().backward()[x].tolist() == [36, 288]
    h = gt.checkpoint(lambda y: gt.grad(lambda z: z**3)(y).sqr(), x)
    assert h.backward()[x].tolist() == [36, 288]


def test_a_dict_argument_keeps_its_class():
    x = f64([3], requires_grad=True)
    h = gt.checkpoint(lambda y, table: y * table["scale"], x, defaultdict(lambda: f64([2])))
    assert h.backward()[x].tolist() == [2]
    assert type(gt.grad(lambda table: table["x"])(defaultdict(list, x=x))) is defaultdict


@pytest.mark.parametrize("recorded", [False, True])
def test_grad_refuses_a_write_to_its_argument(recorded):
    def f(y):
        y[0] = 0
        return y

    with pytest.raises(gt.AutogradError, match="write to a copy"):
        gt.grad(f)(f64([1, 2], requires_grad=recorded) * 1)


def test_gradcheck_does_not_pass_on_an_infinite_difference():
    with pytest.raises(gt.AutogradError, match="inf"):
        gt.gradcheck(lambda x: (x > 1).pick(gt.inf, x), f64([1]))
