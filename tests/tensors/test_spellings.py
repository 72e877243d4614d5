"""The same line of code runs here and in PyTorch: eager, compiled and batched."""

import numpy as np
import pytest
import torch

import gputensor as gt

X = np.array([[0.5, -1.0, 2.0], [2.0, 2.0, -3.5]])
INDEX = np.array([[2, 0, 2], [1, 1, 0]])

LINES = """
x.repeat(2, 1, 2)
x.unfold(1, 2, 1)
x.unfold(1, 1, 2)
x.repeat(3, 2).unfold(0, 3, 2).unfold(1, 4, 1).sum(1)
x.repeat(1, 2).unfold(1, 3, 1) @ x.T
x.diagonal(1).diag_embed(-1)
x.roll((1, -1), (0, 1))
x.gather(1, index=i)
T.gather(input=x, dim=1, index=i)
x.index_select(1, i[0])
x.clone().index_add_(1, i[0], x, alpha=2)
x.clone().index_fill_(1, i[0], 7)
x.clone().index_put_((i[1], i[0]), x[0], accumulate=True)
x.clone().scatter_add_(1, i[:1, :2], x[1:, 1:])
x.clone().scatter_(1, i[:, :1], 9.0)
x.new_zeros(2, 3).scatter_reduce(1, i, x, "amax", include_self=False)
(x / 2).scatter_reduce(1, i, x, "amin")
x.scatter_reduce(1, i, x, "prod")
x.scatter_reduce(1, i, x, "mean")
x.masked_scatter(i > 0, x.T * 2)
x.clone().masked_fill_(i == 1, T.finfo(T.bfloat16).min)
x.clone().fill_diagonal_(4).triu_(1)
x.repeat_interleave(i[0], dim=1, output_size=4)
T.max(x, 1).values + T.min(x, dim=1, keepdim=True)[0]
T.var(x, 1) + T.std(x, 1, False) + x.var(1, unbiased=True)
T.div(x, 0.7, rounding_mode="trunc") + T.add(x, x[0], alpha=3) + x.mul(2).sub(1, alpha=2)
T.tril(x, diagonal=-1) + T.triu(x) + T.full_like(x, 2) + T.ones(2, 3).type_as(x)
T.cat([x.new_zeros(0), x, x], axis=1)
x.softmax(-1, dtype=T.float).to(x) * (i > 0).sum(1, keepdim=True).double()
""".strip().splitlines()


def function_of(line, package):
    return eval(f"lambda x, i: {line}", {"T": package})


def assert_close(got, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("line", LINES)
def test_values_and_gradients(device, line):
    theirs, x = torch.tensor(X, requires_grad=True), gt.tensor(X, requires_grad=True)
    expected = function_of(line, torch)(theirs, torch.tensor(INDEX))
    got = function_of(line, gt)(x, gt.tensor(INDEX))
    assert_close(got, expected)
    seed = np.cos(np.arange(got.numel())).reshape(got.shape)
    expected.backward(torch.tensor(seed))
    assert_close(got.backward(gt.tensor(seed))[x], theirs.grad)


@pytest.mark.parametrize("line", LINES)
def test_compiled_batched_and_forward(line):
    ours, theirs = function_of(line, gt), function_of(line, torch)
    x, i = gt.tensor(X), gt.tensor(INDEX)
    expected = [theirs(torch.tensor(X * scale), torch.tensor(INDEX)) for scale in (1, -2)]
    assert_close(gt.compile(ours)(x, i), expected[0])
    assert_close(gt.vmap(ours, (0, None))(gt.stack([x, -2 * x]), i), torch.stack(expected))
    forward, reverse = (jacobian(ours)(x, i) for jacobian in (gt.jacfwd, gt.jacrev))
    np.testing.assert_allclose(forward.numpy(), reverse.numpy(), atol=1e-6)


def test_writes_in_place_reach_the_base_and_its_gradient():
    w = gt.ones(2, 3, requires_grad=True)
    base = w * 1
    base[1].scatter_(0, gt.tensor([2, 2]), gt.tensor([5.0, 7.0]))
    assert base.tolist() == [[1, 1, 1], [1, 1, 7]]
    assert base.backward()[w].tolist() == [[1, 1, 1], [1, 1, 0]]
    with pytest.raises(gt.AutogradError, match="leaf"):
        w.index_fill_(0, gt.tensor([0]), 0)
    w.data -= 1
    assert w.to_vec() == [0] * 6 and w.requires_grad


def test_overlapping_windows_are_a_view(device):
    w = gt.ones(4, requires_grad=True)
    base = w * 1
    base.unfold(0, 2, 1)[1].mul_(3)
    assert base.tolist() == base.backward()[w].tolist() == [1, 3, 3, 1]
    x = gt.zeros(4)
    windows = x.unfold(0, 2, 1)
    x[1] = 5
    assert windows.tolist() == [[0, 5], [5, 0], [0, 0]]
    with pytest.raises(gt.ShapeError, match="overlapping windows"):
        windows.add_(1)


def test_compiled_windows_of_a_convolution(device):
    def patches(T, x, w):
        y = T.nn.functional.conv2d(x, w).relu().unfold(2, 3, 1).unfold(3, 2, 1)
        return T.nn.functional.conv2d((y * y).sum((4, 5)), w), y * 2

    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(2, 4, 5, 5)), rng.normal(size=(4, 4, 1, 1))
    got = gt.compile(patches)(gt, *map(gt.tensor, arrays))
    for ours, theirs in zip(got, patches(torch, *map(torch.tensor, arrays))):
        assert_close(ours, theirs)


def test_a_negative_variance_raises(device):
    x, loss = gt.zeros(2), gt.nn.functional.gaussian_nll_loss
    assert loss(x, x, gt.tensor([0.0, 1.0]), eps=1.0).item() == 0
    for var in gt.tensor([1.0, -1.0]), -1.0:
        with pytest.raises(gt.ArgumentError, match="var must be at least 0"):
            loss(x, x, var).item()


def test_a_prior_of_numbers_follows_the_dtype_and_device(device):
    def results(T, x):
        prior, q = T.distributions.Normal(0.5, 2), T.distributions.Normal(x, 1.5)
        kl = T.distributions.kl_divergence
        return kl(q, prior), kl(prior, q), prior.log_prob(x)

    for ours, theirs in zip(
        results(gt, gt.tensor(X, device="cpu")), results(torch, torch.tensor(X))
    ):
        assert_close(ours, theirs)


def test_an_empty_list_of_dims_is_not_guessed():
    x = gt.tensor(X)
    calls = x.sum, x.mean, x.var, x.std, x.norm, (x > 0).sum
    for call in (*calls, lambda dim: gt.sum(x, dim), lambda dim: gt.linalg.norm(x, dim=dim)):
        with pytest.raises(gt.ArgumentError, match="empty list of dims"):
            call(dim=())
    assert x.sum_dims(()).equal(x) and x[0, 0].sum(()).item() == X[0, 0]
    assert x.__array_namespace__().mean(x, axis=(), keepdims=True).equal(x)


def test_scattered_extremes_keep_nan_and_infinity():
    values, index = gt.tensor([gt.inf, 1, np.nan, 2, -gt.inf]), gt.tensor([0, 0, 1, 1, 2])
    for reduce, expected in ("amax", [np.inf, np.nan, 0]), ("amin", [0, np.nan, -np.inf]):
        got = gt.zeros(3).scatter_reduce(0, index, values, reduce)
        np.testing.assert_array_equal(got.numpy(), expected)


@pytest.mark.parametrize("name", ["float", "double", "half", "bfloat16", "long", "int", "uint8"])
def test_the_limits_of_a_dtype(name):
    info = "finfo" if getattr(gt, name).is_floating_point else "iinfo"
    ours, theirs = (getattr(T, info)(getattr(T, name)) for T in (gt, torch))
    for field in set(ours._fields) - {"dtype"}:
        assert getattr(ours, field) == getattr(theirs, field), field


def test_draws_have_their_shapes_and_moments():
    gt.manual_seed(0)
    x = gt.empty(4000)
    for drawn, mean, std in [
        (x.clone().uniform_(1, 3), 2, 3**-0.5),
        (x.clone().normal_(1, 2), 1, 2),
        (x.clone().exponential_(2), 0.5, 0.5),
        (x.clone().bernoulli_(0.2), 0.2, 0.4),
        (gt.bernoulli(gt.full_like(x, 0.8)), 0.8, 0.4),
        (gt.normal(gt.ones_like(x), 3.0), 1, 3),
        (gt.randn_like(x), 0, 1),
        (gt.rand_like(x), 0.5, 12**-0.5),
        (gt.randint_like(x, 2), 0.5, 0.5),
        (gt.randint(2, (4000,)).float(), 0.5, 0.5),
        (gt.tensor([1.0, 4.0]).multinomial(4000, True).float(), 0.8, 0.4),
    ]:
        assert drawn.shape == x.shape and drawn.dtype is gt.f32
        assert abs(drawn.mean().item() - mean) < std / 10 > abs(drawn.std().item() - std)
    assert gt.randn(2, 3, 4).shape == gt.rand(size=(2, 3, 4)).shape == (2, 3, 4)
