"""The fused ops under each transform, against loops of plain backward passes."""

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.core.dispatch import observing
from gputensor.nn import functional as F

attend = F.scaled_dot_product_attention
HEADS, IMAGE = (2, 2, 3, 4), (2, 4, 4, 3)
EXPERTS = nn.Experts(3, 2, 2, device="cpu")


def ints(*values):
    return lambda: gt.tensor(values)


def experts(x, ids, weights, gate_up, down):
    tensors = {"gate_up_proj": gate_up, "down_proj": down}
    return gt.functional_call(EXPERTS, tensors, (x, ids, weights))


# A function, and the shape of each Float argument or what makes any other.
CASES = {
    "linear": (F.linear, (2, 3), (4, 3), (4,)),
    "swiglu": (F.swiglu, (2, 3), (2, 3)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, 3, w, b), (2, 3), (3,), (3,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, 3, w), (2, 3), (3,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 2), (4,), (4,)),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, None, True), (3, 2, 2), (2,)),
    "rope": (F.rope, (2, 3, 4), (3, 2), (2,)),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=1), ints(2, 1, 2, 0), (3, 2)),
    "cross_entropy": (
        lambda x, t, w: F.cross_entropy(x, t, w.exp(), label_smoothing=0.1),
        *((3, 4), ints(1, -100, 3), (4,)),
    ),
    "plain cross_entropy": (F.cross_entropy, (3, 4), ints(1, 0, 3)),
    "linear_cross_entropy": (
        lambda *xs: F.linear_cross_entropy(*xs, reduction="none"),
        *((3, 2), (4, 2), ints(1, 0, 3), (4,)),
    ),
    "attention": (attend, HEADS, (2, 1, 3, 4), (2, 1, 3, 4), (3, 3)),
    "documents": (
        lambda q, k, s: attend(q, k, k, is_causal=True, document_starts=s[None]),
        *(HEADS, HEADS, ints(0, 0, 1)),
    ),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=1), (2, 4), (3, 2, 2)),
    "conv2d": (lambda *xs: F.conv2d(*xs, stride=2, groups=2), IMAGE, (2, 2, 2, 2), (2,)),
    "channels last": (lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w), IMAGE, (2, 3, 2, 2)),
    "conv_transpose2d": (F.conv_transpose2d, (1, 2, 2, 2), (2, 3, 2, 2), (3,)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2, padding=1, count_include_pad=False), IMAGE),
    "interpolate": (lambda x: F.interpolate(x, size=(3, 5)), (1, 2, 2, 3)),
    "grouped_mm": (
        lambda a, b, n: F.grouped_mm(a, b, offs=n.cumsum(0).cast(gt.i32)),
        *((5, 2), (3, 2, 2), ints(1, 0, 3)),
    ),
    "conv3d": (F.conv3d, (1, 2, 3, 2, 2), (2, 2, 2, 1, 2)),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w), (2, 2, 3), (2,)),
    "grid_sample": (lambda *xs: F.grid_sample(*xs, align_corners=True), (1, 2, 3, 3), (1, 2, 2, 2)),
    "solve": (gt.linalg.solve, (3, 3), (3, 2)),
    "factors": (
        lambda a: gt.linalg.svdvals(a) * gt.linalg.det(gt.linalg.cholesky(a @ a.T)),
        (2, 3),
    ),
    "cumprod": (lambda x: x.cumprod(1) + x.cummax(0)[0], (2, 3)),
    "experts": (experts, (3, 2), ints([0, 1], [2, 0], [0, 1]), (3, 2), (3, 4, 2), (3, 2, 2)),
}


def close(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=1e-8, atol=1e-9)


def samples_for(forms):
    gt.manual_seed(0)
    return [
        [form(), form().flip(0)] if callable(form) else list(gt.randn((2, *form), dtype=gt.f64))
        for form in forms
    ]


ON_EVERY_DEVICE = "layer_norm", "rope", "embedding", "attention", "conv2d", "grouped_mm"


@pytest.mark.parametrize("name", CASES)
def test_vmap_inside_and_outside_grad(name, device, exhaustive):
    if not (exhaustive or name in ON_EVERY_DEVICE):
        pytest.skip("needs --full")
    f, *forms = CASES[name]
    samples, places = samples_for(forms), tuple(range(len(forms)))
    floats = tuple(n for n in places if not callable(forms[n]))

    def loss(*xs):
        return f(*xs).sin().sum()

    for mapped in {places, *((n,) for n in places)} if exhaustive else [(0,)]:
        dims = tuple(0 if n in mapped else None for n in places)
        given = [gt.stack(x) if n in mapped else x[0] for n, x in enumerate(samples)]
        rows = [[x[i if n in mapped else 0] for n, x in enumerate(samples)] for i in (0, 1)]
        close([gt.vmap(f, dims)(*given)], [gt.stack([f(*row) for row in rows])])
        each = [gt.stack(gs) for gs in zip(*(gt.grad(loss, floats)(*row) for row in rows))]
        close(gt.vmap(gt.grad(loss, floats), dims)(*given), each)
        summed = [g if n in mapped else g.sum(0) for n, g in zip(floats, each)]
        close(gt.grad(gt.vmap(loss, dims), floats)(*given), summed)


@pytest.mark.parametrize("name", CASES)
def test_jacobians_in_both_modes(name):
    f, *forms = CASES[name]
    given = [x[0] for x in samples_for(forms)]
    floats = tuple(n for n, form in enumerate(forms) if not callable(form))
    reverse, seed = gt.jacrev(f, floats)(*given), f(*given).randn_like()
    close(gt.jacfwd(f, floats)(*given), reverse)
    with gt.no_grad():
        weighted = [gt.tensor(np.tensordot(seed.numpy(), j.numpy(), seed.ndim)) for j in reverse]
    close(weighted, gt.grad(lambda *xs: f(*xs) * seed, floats)(*given))


@pytest.mark.parametrize("name", CASES)
def test_the_number_of_launches_does_not_grow_with_the_batch(name):
    f, *forms = CASES[name]

    def launches(size):
        given, seen = [gt.stack(x * size) for x in samples_for(forms)], []
        with observing(lambda primitive, *_: seen.append(primitive)):
            gt.vmap(f)(*given)
        return len(seen)

    assert launches(1) == launches(4) > 0


def test_a_recurrent_layer():
    layer, x = nn.LSTM(2, 3, dtype=gt.f64), gt.randn((4, 5, 2), dtype=gt.f64)
    close([gt.vmap(lambda x: layer(x)[0], 1, 1)(x)], [layer(x)[0]])


def test_a_layer_in_4_bits():
    layer, x = nn.NF4Linear(nn.Linear(64, 3)), gt.randn((2, 64))
    assert gt.vmap(layer)(x).allclose(layer(x), atol=1e-5)
    assert gt.jacrev(layer)(x[0]).allclose(gt.jacfwd(layer)(x[0]), atol=1e-5)


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize(
    "f", [lambda x: F.dropout(x), lambda x: attend(x.detach(), x.detach(), x, dropout_p=0.5)]
)
def test_dropout_uses_one_mask_forward_and_backward(f, randomness, device):
    x = gt.ones((2, 1, 1, 8, 4), dtype=gt.f64)
    out, grads = gt.vmap(gt.value_and_grad(lambda x: f(x).sum(-1)), randomness=randomness)(x)
    assert out[0].allclose(out[1]) == (randomness == "same")
    close([out.flatten(1).sum(1)], [grads.flatten(1).sum(1)])  # as f is linear
    with pytest.raises(gt.TransformError, match="randomness"):
        gt.vmap(f)(x)
