"""gt.custom_op gives the gradient that its user wrote, or an error."""

import gc
import weakref

import numpy as np
import pytest

import gputensor as gt
from examples.custom_kernel import softsign


def leaf(*values):
    return gt.tensor(values, dtype=gt.f64, requires_grad=True)


def product(**options):
    return gt.custom_op(
        lambda a, b, power=1: (a * b**power, (a, b, power)),
        lambda grad, a, b, power: (grad * b**power, grad * a * power * b ** (power - 1)),
        **options,
    )


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, gt.compile, lambda f: lambda x: gt.checkpoint(f, x)],
    ids=["eager", "compiled", "checkpointed"],
)
def test_a_kernel_and_its_gradient_on_a_strided_input(kernel_device, wrap):
    values = np.random.default_rng(0).normal(size=(3, 5))
    f = wrap(lambda x: softsign(x.T * 2).sum(0))
    for shift in range(4):
        v = values + shift
        x = gt.tensor(v, requires_grad=True)
        y = f(x)
        np.testing.assert_allclose(y.numpy(), (2 * v / (1 + 2 * abs(v))).sum(1))
        np.testing.assert_allclose(y.backward()[x].numpy(), 2 / (1 + 2 * abs(v)) ** 2)


def test_meta_tensors_and_a_dry_run():
    x = gt.phantom((4, 5), device="emulated", requires_grad=True)
    assert softsign(x).backward()[x].shape == (4, 5)
    with gt.dry_run("h100") as report:
        x, seed = gt.empty(10**8, requires_grad=True), gt.empty(10**8)
        softsign(x).backward(seed)
    assert report.launches >= 2 and report.bytes_moved >= 5 * 4 * 10**8


def test_keywords_and_one_tensor_given_twice():
    op = product()
    assert gt.gradcheck(lambda a, b: op(b=b, a=a, power=3), leaf(1, 2), leaf(3, 4))
    assert gt.gradcheck(lambda a: op(a, a), leaf(1, 2))


def test_several_results_of_which_some_are_unused_or_ints():
    op = gt.custom_op(
        lambda x: ((x * 2, x.argmax(), x * 3), ()), lambda grads: grads[0] * 2 + grads[2] * 3
    )
    x = leaf(1, 2)
    twice, place, thrice = op(x)
    assert place.item() == 1 and thrice.backward(retain_graph=True)[x].tolist() == [3, 3]
    assert (twice + thrice).backward()[x].tolist() == [5, 5]


def test_gradcheck_finds_a_wrong_backward():
    with pytest.raises(gt.AutogradError, match="gradcheck"):
        gt.gradcheck(gt.custom_op(lambda x: (x * 2, ()), lambda grad: grad), leaf(1))


def test_second_derivatives_need_a_promise():
    def slope(op):
        return gt.grad(lambda x: op(x, x, 2).sum())

    assert gt.gradcheck(slope(product(higher_order=True)), leaf(1, 2))
    with pytest.raises(gt.AutogradError, match=r"no second derivative.*higher_order"):
        gt.gradcheck(slope(product()), leaf(1, 2))

    def forward(x):
        y = x.exp()
        return y, (y,)

    exp = gt.custom_op(forward, lambda grad, y: grad * y, higher_order=True)
    assert gt.gradcheck(gt.grad(lambda x: exp(x).sum()), leaf(1, 2))
    sin = gt.custom_op(lambda x: (x.sin(), (x.cos(),)), lambda g, c: g * c, higher_order=True)
    with pytest.raises(gt.AutogradError, match="a value that forward computed"):
        gt.gradcheck(gt.grad(lambda x: sin(x).sum()), leaf(1, 2))


def test_results_and_gradients_share_memory_with_nothing_older():
    fixed = gt.tensor([3.0, 4.0], dtype=gt.f64)
    x = leaf(1, 2)
    y = gt.custom_op(lambda x: (x, ()), lambda grad: fixed)(x)
    y *= 2
    grads = y.backward()
    grads.clip_grad_norm(1.0)
    assert x.tolist() == [1, 2] and fixed.tolist() == [3, 4]


def test_a_write_to_what_was_saved_is_noticed():
    a, b = leaf(1, 2), gt.ones(2, dtype=gt.f64)
    y = product()(a, b)
    b += 1
    with pytest.raises(gt.AutogradError, match="written in place"):
        y.backward()


def test_backward_frees_what_was_saved_without_the_collector():
    x = leaf(1, 2)
    gc.disable()
    try:
        hidden = x * 2
        y, memory = product()(hidden, x), weakref.ref(hidden.storage())
        del hidden
        assert memory() is not None
        y.backward()
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda x: x * 2, gt.KindError, r"must give \(result, saved\)"),
        (lambda x: (x * 2, x), gt.KindError, r"must give \(result, saved\)"),
        (lambda x: (x * 2, ([x],)), gt.KindError, "save each tensor directly"),
        (lambda x: (x * leaf(2), ()), gt.AutogradError, "not one of its own arguments"),
        (lambda x: (x.exp_(), ()), gt.AutogradError, "wrote in place to an argument"),
    ],
)
def test_mistakes_in_forward(forward, error, message):
    with pytest.raises(error, match=message):
        gt.custom_op(forward, lambda grad: grad)(leaf(1, 2) * 1)


def test_a_tensor_in_a_list_is_not_left_without_its_gradient():
    op = gt.custom_op(lambda xs: (gt.tensor(xs[0].numpy()), ()), lambda grad: None)
    with pytest.raises(gt.AutogradError, match="inside a list"):
        op([leaf(1)])
    assert op([leaf(1).detach()]).tolist() == [1]


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda grad: None, gt.AutogradError, "argument 0 is None"),
        (lambda grad: (), gt.AutogradError, "and gave 0"),
        (lambda grad: (grad, None, None), gt.AutogradError, "and gave 3"),
        (lambda grad: (grad, grad), gt.AutogradError, "argument 1 is no Float tensor"),
        (lambda grad: grad.numpy(), gt.AutogradError, "give a tensor"),
        (lambda grad: grad.sum(), gt.ShapeError, r"shape \(\), not the argument's \(2,\)"),
        (lambda grad: grad.cast(gt.f16), gt.DTypeError, "cast it"),
        (lambda grad: grad.to("emulated"), gt.DeviceError, "emulated"),
        (lambda grad: grad.mul_scalar_(2), gt.AutogradError, "wrote in place to its grad"),
    ],
)
def test_mistakes_in_backward(backward, error, message):
    y = gt.custom_op(lambda x, factor: (x * factor, ()), backward)(leaf(1, 2), 2)
    with pytest.raises(error, match=message):
        y.backward()


def test_a_tensor_that_backward_reaches_through_a_closure_is_watched(device):
    scale, calls = gt.full((2,), 3.0), gt.zeros(())

    def forward(x):
        calls.add_scalar_(1)
        return x * scale, ()

    op = gt.custom_op(forward, lambda grad: grad * scale + 0 * calls)
    x = gt.ones(2, requires_grad=True)
    assert op(op(x)).backward()[x].tolist() == [9, 9]
    y = op(x)
    scale.fill_(5)
    with pytest.raises(gt.AutogradError, match="written in place since forward"):
        y.backward()
