"""`symbolic.grad` and users' ops, against finite differences and closed forms."""

import gc

import numpy as np
import pytest

import gputensor as gt
from gputensor import symbolic as sym

DATA = np.random.default_rng(0).uniform(0.5, 1.5, (2, 3))


class Op:
    def __init__(self, name, compute, grad):
        self.name, self.function, self.grad, self.runs = name, compute, grad, 0

    def compute(self, *inputs):
        self.runs += 1
        return self.function(*[x.numpy() for x in inputs])

    def __call__(self, *inputs):
        return sym.Tensor.builder().set_inputs(inputs).build(self)


sin = Op("sin", np.sin, lambda gy, xs, y: [gy * cos(xs[0])])
cos = Op("cos", np.cos, lambda gy, xs, y: [-gy * sin(xs[0])])
exp = Op("exp", np.exp, lambda gy, xs, y: [times(gy, y)])
times = Op("times", np.multiply, lambda gy, xs, y: [times(gy, xs[1]), times(xs[0], gy)])
tanh = Op("tanh", np.tanh, lambda gy, xs, y: [gy * sym.grad([xs[0].tanh()], xs)[0]])


def finite_differences(y, x):
    steps = 1e-6 * np.eye(DATA.size).reshape(-1, *DATA.shape)
    rises = [(y.eval({x: DATA + h}) - y.eval({x: DATA - h})).sum().item() for h in steps]
    return np.reshape(rises, DATA.shape) / 2e-6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x.T).tanh() / x.size(),
        lambda x: x.softmax(-1) * x.rms_norm(x[0], 1e-5),
        lambda x: x.topk(2).values.prod() * x.chunk(2, 1)[1].exp() * x.get(-2),
        lambda x: sin(x * cos(x)) + x,
        lambda x: times(exp(x.sin()), x[0]),
        lambda x: times(x, x) * tanh(x * x),
        lambda x: x * x.sin() * exp(x).cast_int().cast(gt.f64),
    ],
)
def test_three_orders_against_finite_differences(function):
    x = sym.placeholder((-1, 3), gt.f64)
    y = function(x)
    for _ in range(3):
        (gradient,) = sym.grad([y], [x])
        expected = finite_differences(y, x)
        np.testing.assert_allclose(gradient.eval({x: DATA}).numpy(), expected, rtol=1e-5, atol=1e-6)
        y = gradient * x.cos()


def test_intermediate_unreached_and_repeated_xs_and_several_ys(device):
    x, unused = sym.placeholder(2), sym.variable([[1.0]], dtype=gt.bf16)
    h, same = x * x, x.cast(gt.f32)
    ys = [h * 3, h.sum(), x, sym.stop_gradient(h) * x]
    grads = sym.eval(sym.grad(ys, [x, h, unused, same, x, ys[0]]), {x: [1, 2]})
    assert [g.tolist() for g in grads] == [[10, 21], [4, 4], [[0]], [0, 0], [10, 21], [1, 1]]
    assert grads[2].dtype is gt.bf16 and not any(g.requires_grad for g in grads)


def test_no_node_runs_twice_under_nested_and_sibling_gradients(device):
    fired = []
    scale = sym.constant(2.0).with_fn(lambda _: fired.append("scale"))
    cube = Op(
        "cube",
        lambda x: 2 * x**3,
        lambda gy, xs, y: [gy.with_fn(lambda _: fired.append("gy")) * 3 * scale * xs[0] ** 2],
    )
    x = sym.placeholder(())
    y = cube(x.with_fn(lambda _: fired.append("x")))
    (first,), (other,) = sym.grad([y], [x]), sym.grad([y * y], [x])
    (second,) = sym.grad([first], [x])
    with gt.no_grad():
        results = sym.eval([second, y, first, other, scale], {x: 2})
    assert [r.item() for r in results] == [24, 16, 24, 768, 2]
    assert cube.runs == 1 and sorted(fired) == ["gy", "gy", "scale", "x"]  # a gy for each pass


def test_a_long_chain_of_users_ops_neither_recurses_nor_leaks():
    counter, held = gt.Device("cpu")._memory, []

    def rule(gy, xs, y):
        return [-gy.with_fn(lambda _: held.append(counter.held()))]

    negate = Op("negate", np.negative, rule)
    y = x = sym.placeholder(())
    for _ in range(1501):
        y = negate(y)
    (gradient,) = sym.grad([y], [x])
    gc.collect()
    before = counter.held()
    assert gradient.eval({x: 1}).item() == -1 and negate.runs == 1501
    assert counter.held() == before and max(held) - before < 100


def test_builder_options():
    x, picks = sym.variable([1.0, 2.0]), sym.constant([1, 0])
    swap = Op("swap", lambda x, i, _: x[i], lambda gy, xs, y: [gy[xs[1]], None, None])
    assert sym.grad([swap(x, picks, x) * x], [x])[0].eval().tolist() == [4, 2]

    class Doubling:
        name = "doubling"

        def compute(self, x):
            return x.mul_scalar_(2)

    builder = sym.Tensor.builder().set_inputs(x)
    with pytest.raises(gt.AutogradError, match="no grad method"):
        sym.grad([builder.build(Doubling())], [x])
    y = builder.set_differentiable(False).set_shape(x.shape()).build(Doubling())
    assert sym.grad([y * x], [x])[0].eval().tolist() == [2, 4]
    assert [piece.eval().item() for piece in y.unbind()] == [2, 4]
    with pytest.raises(gt.ShapeError, match=r"set_shape says \(-1, 2\)"):
        builder.set_shape((-1, 2)).build(Doubling()).eval()


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda gy, xs, y: [gy, gy], gt.AutogradError, "2 gradients for 1 inputs"),
        (lambda gy, xs, y: [1.0], gt.KindError, "must be a symbolic tensor"),
        (lambda gy, xs, y: [gy.sum()], gt.ShapeError, "the grad of bad"),
        (lambda gy, xs, y: [gy.cast_int()], gt.KindError, "the grad of bad"),
        (lambda gy, xs, y: sym.grad([gy * xs[0]], xs), gt.AutogradError, "depends on gy"),
    ],
)
def test_a_faulty_rule_is_refused(rule, error, message):
    x = sym.ones(2)
    with pytest.raises(error, match=message):
        sym.eval(sym.grad([Op("bad", np.abs, rule)(x)], [x]))


def test_only_floats_have_gradients():
    x, ints = sym.ones(2), sym.ones(2, gt.i64)
    for y, by in [(x, ints), (ints, x), (x, x.size())]:
        with pytest.raises(gt.KindError, match="must be Float"):
            sym.eval(sym.grad([y], [by]))
