"""The transforms against torch.func, in each other, under gt.compile, and what they refuse."""

import itertools
import operator
import pickle

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.autograd.trees import leaves_in, map_leaves
from gputensor.core.dispatch import observing
from gputensor.nn import functional as F


def randn(*shape):
    return gt.tensor(np.random.default_rng(shape).normal(size=shape))


def close(found, expected):
    assert map_leaves(lambda x: tuple(x.shape), found) == map_leaves(
        lambda x: tuple(x.shape), expected
    )
    for x, y in zip(leaves_in(found), leaves_in(expected)):
        np.testing.assert_allclose(x.detach().numpy(), y.detach().numpy(), rtol=1e-8, atol=1e-10)


def agrees_with_torch(run, *args):
    close(run(gt, *args), run(torch.func, *map_leaves(lambda x: torch.tensor(x.numpy()), args)))


# Each takes a function of a tensor to another, and says how many dims it adds to the argument.
TRANSFORMS = {
    "vmap": lambda lib, f: lib.vmap(f, -1, -1),
    "grad": lambda lib, f: lib.grad(lambda x: f(x).sin().sum()),
    "jvp": lambda lib, f: lambda x: lib.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda lib, f: lib.jacrev(f),
    "jacfwd": lambda lib, f: lib.jacfwd(f),
}


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=3)), ids="-".join)
def test_any_nesting_agrees_with_torch_and_so_does_an_outer_backward(names):
    def run(lib, x, w):
        def f(x):
            y = (w @ x).tanh() * x
            y[1:] += x[:1] * w[0, 1:]
            return y.softmax(0)

        w.requires_grad_()
        for name in names:
            f = TRANSFORMS[name](lib, f)
        out = f(x)
        grads = out.sin().sum().backward()
        return out, grads[w] if lib is gt else w.grad

    agrees_with_torch(run, randn(2, *[2] * names.count("vmap")), randn(2, 2))


def pair(d, y):
    return {"sum": d["a"].sin().sum() * y, "both": (d["a"] * d["b"][0], y.exp())}


def with_aux(x):
    return (x**3).sum(), {"twice": x * 2}


@pytest.mark.parametrize(
    "run",
    [
        lambda lib, d, y: lib.jacrev(pair, (1, 0))(d, y),
        lambda lib, d, y: lib.jacrev(pair, chunk_size=2)(d, y),
        lambda lib, d, y: lib.jacfwd(pair, (0, 1))(d, y),
        lambda lib, d, y: lib.hessian(pair, 1)(d, y),
        lambda lib, d, y: lib.jvp(pair, (d, y), (d, y)),
        lambda lib, d, y: lib.vjp(pair, d, y)[1](pair(d, y)),
        lambda lib, d, y: lib.vmap(pair, ({"a": 1, "b": None}, None), {"sum": 1, "both": 0})(d, y),
        lambda lib, d, y: lib.vmap(pair, (0, None), chunk_size=1)(d, y),
        lambda lib, d, y: lib.vmap(lambda x, k: (x * k, k), out_dims=(0, None))(y, k=y),
        lambda lib, d, y: lib.grad(with_aux, has_aux=True)(y),
        lambda lib, d, y: lib.jacrev(with_aux, has_aux=True)(y),
        lambda lib, d, y: lib.jacfwd(with_aux, has_aux=True)(y),
        lambda lib, d, y: lib.jvp(with_aux, (y,), (y,), has_aux=True),
        lambda lib, d, y: lib.vjp(with_aux, y, has_aux=True)[::2],
        lambda lib, d, y: lib.grad(lambda x: lib.grad(with_aux, has_aux=True)(x)[1]["twice"][0])(y),
    ],
)
def test_containers_and_options(run):
    agrees_with_torch(run, {"a": randn(2, 3), "b": [randn(2, 1)]}, randn(3))


def test_no_samples():
    assert gt.vmap(gt.grad(lambda x: (x @ x.T)[0].sum()))(randn(0, 2, 3)).shape == (0, 2, 3)


def test_writes_reach_a_mapped_argument_and_a_tensor_made_inside(device):
    def f(x):
        out = gt.zeros(3, dtype=gt.f64)
        tail = out[1:]
        out[1] = x.mul_scalar_(2).sum()
        return tail

    x = randn(4, 2)
    expected = gt.stack([2 * x.sum(1), gt.zeros(4, dtype=gt.f64)], 1), 2 * x
    close((gt.vmap(f)(x), x), expected)


def test_results_share_no_memory():
    x = randn(2, 3)
    results = gt.vmap(lambda x: (x, (y := x * 2), y))(x)
    assert len({id(y.storage()) for y in (x, *results)}) == 4


def test_a_shared_weight_gets_one_gradient_and_not_one_for_each_sample():
    w, sizes = randn(8, 8).requires_grad_(), []
    with observing(lambda _, inputs, outputs, scalars: sizes.append(outputs[0].numel())):
        gt.vmap(lambda x: (w @ x) @ w)(randn(5, 8)).backward()[w]
    assert max(sizes) == 64


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sum().item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x.numpy(),
        lambda x: np.from_dlpack(x),
        lambda x: x[x > 0],
        lambda x: x.to_bytes(),
        lambda x: pickle.dumps(x),
    ],
)
def test_a_batched_tensor_cannot_be_read(f):
    with pytest.raises(gt.TransformError, match="cannot be read"):
        gt.vmap(f)(randn(2, 3))


def test_a_batched_tensor_can_be_printed():
    seen = []
    gt.vmap(lambda x: seen.append(repr(x)))(randn(2, 3))
    assert "batched by vmap, shape=(3,)" in seen[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x[1:].sum(),
        lambda x: x.tolist(),
        lambda x: x.add_scalar_(1),
        lambda x: gt.vmap(lambda y: x * y)(randn(2, 3)),
        gt.compile(lambda x: x * 2),
    ],
)
def test_a_tensor_that_escapes_raises(use):
    for _ in range(3):  # so that the op has been specialized
        use(randn(2, 3)[0])
    kept = []
    gt.vmap(kept.append)(randn(2, 3))
    with pytest.raises(gt.TransformError, match="escaped"):
        use(kept[0])


def test_refused_writes_change_nothing():
    total, x = gt.zeros(3, dtype=gt.f64), randn(2, 3).requires_grad_()
    with pytest.raises(gt.TransformError, match="each sample"):
        gt.vmap(total.add_)(x.detach())
    with pytest.raises(gt.TransformError, match="argument"):
        gt.vmap(lambda row: row.mul_scalar_(2))(x)
    with pytest.raises(gt.TransformError, match="eval mode"):
        gt.vmap(nn.BatchNorm1d(3))(gt.randn((2, 4, 3)))
    close((total, x), (total * 0, randn(2, 3)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: gt.vmap(operator.add)(x, x.T), gt.ShapeError, "one size"),
        (lambda x: gt.vmap(operator.add, (0,))(x, x), gt.ArgumentError, "in_dims"),
        (lambda x: gt.vmap(operator.add)(x, 1.0), gt.KindError, "None"),
        (lambda x: gt.vmap(gt.sin, 2)(x), gt.IndexRangeError, "dim"),
        (lambda x: gt.vmap(gt.sin, None)(x), gt.ArgumentError, "to map over"),
        (lambda x: gt.vmap(gt.sin, 0, None)(x), gt.TransformError, "out_dims"),
        (lambda x: gt.vmap(lambda r: r + r[:2])(x), gt.ShapeError, r"\(3,\) and \(2,\)"),
        (lambda x: gt.vmap(lambda r: r.copy().add_(r.cast(gt.f32)))(x), gt.DTypeError, "f32"),
        (lambda x: gt.vmap(lambda r, i: r[i])(x, gt.tensor([3, 0])), gt.IndexRangeError, "3"),
        (lambda x: gt.vmap(lambda r: r.backward())(x.requires_grad_()), gt.TransformError, "grad"),
        (lambda x: gt.jvp(gt.sin, x, x), gt.KindError, "tuples"),
        (lambda x: gt.jvp(gt.sin, (x,), (x[0],)), gt.ShapeError, "tangent"),
        (lambda x: gt.jvp(lambda _: x, (x,), (x,), strict=True), gt.AutogradError, "strict"),
        (lambda x: gt.vjp(gt.sin, x)[1]([x]), gt.KindError, "cotangent"),
        (lambda x: gt.grad(gt.sin, has_aux=True)(x), gt.KindError, "has_aux"),
        (lambda x: gt.jacfwd(F.dropout)(x), gt.TransformError, "randomness"),
    ],
)
def test_bad_calls(call, error, words):
    with pytest.raises(error, match=words):
        call(randn(2, 3))


@pytest.mark.parametrize("inner", ["same", "different"])
@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("draw", [lambda x: gt.rand(64), F.dropout, lambda x: gt.randperm(64)])
def test_randomness_of_each_level(draw, outer, inner):
    out = gt.vmap(gt.vmap(draw, randomness=inner), randomness=outer)(gt.ones((2, 2, 64))).numpy()
    assert (out[0] == out[1]).all() == (outer == "same")
    assert (out[:, 0] == out[:, 1]).all() == (inner == "same")


def cube(**options):
    return gt.custom_op(
        lambda x, w: (x**3 * w, (x, w)), lambda g, x, w: (3 * g * x**2 * w, g * x**3), **options
    )


def block(x, w):
    return (x * w).sin() * x


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=2)), ids="-".join)
@pytest.mark.parametrize(
    ("special", "plain"),
    [
        (cube(higher_order=True), lambda x, w: x**3 * w),
        (cube(higher_order=True, batchable=True), lambda x, w: x**3 * w),
        (lambda x, w: gt.checkpoint(block, x, w), block),
        (lambda x, w: gt.checkpoint(lambda: gt.vmap(gt.vmap(block))(x[None], w[None]))[0], block),
    ],
    ids=["custom", "batchable", "checkpoint", "vmap in checkpoint"],
)
def test_custom_ops_and_checkpoints(special, plain, names):
    def run(op):
        w = randn(2).requires_grad_()
        f = TRANSFORMS[names[0]](gt, TRANSFORMS[names[1]](gt, lambda x: op(x, w)))
        out = f(randn(2, *[3] * names.count("vmap")))
        return out, out.backward()[w]

    close(run(special), run(plain))


def test_a_custom_backward_that_takes_a_gradient_takes_each_samples():
    op = gt.custom_op(
        lambda x, w: (block(x, w), (x, w)),
        lambda g, x, w: gt.grad(lambda x, w: block(x, w) * g, (0, 1))(x, w),
    )
    x, w = randn(3, 2), randn(2).requires_grad_()
    close(gt.vmap(op, (0, None), chunk_size=2)(x, w).backward()[w], block(x, w).backward()[w])


def test_under_autocast():
    model, x = network().to(gt.f32), gt.randn((2, 3))

    def loss(w, x):
        with gt.autocast(gt.bf16):
            return gt.functional_call(model, {"0.weight": w}, x).sum()

    w = model[0].weight
    each = gt.vmap(gt.grad(loss), (None, 0))(w, x)
    assert each.allclose(gt.stack([gt.grad(loss)(w, row) for row in x]), atol=0.02)
    with gt.autocast(gt.bf16):
        assert gt.vmap(model)(x).dtype is gt.jvp(model, (x,), (x,))[1].dtype is gt.bf16


def test_a_checkpoint_repeats_each_samples_dropout():
    x = gt.ones((2, 16), requires_grad=True)
    for f in (
        gt.vmap(lambda x: gt.checkpoint(lambda: F.dropout(x).sqr()), randomness="different"),
        lambda x: gt.checkpoint(gt.vmap(lambda x: F.dropout(x).sqr(), randomness="different"), x),
    ):
        out = f(x)
        close(out.backward()[x], 2 * out)


def test_a_kernel_of_ones_own_must_be_batchable():
    from examples.custom_kernel import backward, forward, softsign

    x, op = randn(2, 3).to("emulated"), gt.custom_op(forward, backward, batchable=True)
    close(gt.vmap(op)(x), softsign(x))
    close(gt.vmap(gt.jacrev(op))(x).sum(1), gt.grad(softsign)(x))
    with pytest.raises(gt.TransformError, match="launch of softsign_kernel has no batching rule"):
        gt.vmap(softsign)(x)
    with pytest.raises(gt.AutogradError, match="softsign"):
        gt.jvp(softsign, (x,), (x,))


def network():
    gt.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.LayerNorm(3), nn.Linear(3, 3)).to(gt.f64)


def test_functional_call_replaces_tied_weights_and_puts_them_back():
    model, x, w = network(), randn(2, 3), randn(3, 3)
    own = model[3].weight = model[0].weight
    grad = gt.grad(lambda w: gt.functional_call(model, {"0.weight": w}, x).sin())(w)
    for tensors, options, words in [
        ({"0.weigth": w}, {}, "0.weigth"),
        ({"0.weight": w}, {"strict": True}, "0.bias"),
        ({"0.weight": w, "3.weight": w * 2}, {}, "tied"),
        (({"0.weight": w}, {"0.weight": w}), {}, "more than one"),
        ({"0.weight": w[:, :2]}, {}, "shape"),
    ]:
        with pytest.raises(gt.Error, match=words):
            gt.functional_call(model, tensors, x, **options)
    assert model[0].weight is model[3].weight is own
    with gt.no_grad():
        own.copy_(w)
    close(grad, model(x).sin().backward()[own])


def test_functional_call_holds_when_a_checkpoint_runs_again():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return gt.checkpoint(super().forward, x)

    def gradients(model):
        params = {name: p.detach() * 2 for name, p in model.named_parameters()}
        each = gt.grad(lambda params, x: gt.functional_call(model, params, x).sin())
        return gt.vmap(each, (None, 0))(params, randn(2, 3))

    close(gradients(Checkpointed(*network())), gradients(network()))


def rearranged(x):
    out = gt.zeros(4, dtype=gt.f64)
    out[1:] = x.sin()
    return out * out


@pytest.mark.parametrize("name", ["per sample", "hessian", "writes", "compiled inside"])
def test_compiled_transforms_replay(name, device):
    model = network()
    params = dict(model.named_parameters())
    each = gt.grad(lambda params, x: gt.functional_call(model, params, x).sin())
    inner = gt.compile(model)
    f = {
        "per sample": lambda x: gt.vmap(each, (None, 0))(params, x)["0.weight"],
        "hessian": lambda x: gt.vmap(gt.hessian(lambda x: model(x)[0]))(x),
        "writes": lambda x: gt.vmap(rearranged)(model(x)),
        "compiled inside": lambda x: gt.jacfwd(inner)(x[0]),
    }[name]
    compiled = gt.compile(f)
    for scale in (1, 2, 3, 4) if device.type == "cpu" else (1,):
        x = randn(2, 3) * scale
        results = [(out := g(x), out.backward()[model[0].weight]) for g in (compiled, f)]
        close(*results)
    assert device.type != "cpu" or compiled.explain(x).why_python is None
