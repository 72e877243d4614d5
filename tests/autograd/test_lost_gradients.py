"""Ways in which a term of a gradient, or its precision, could go missing without a message."""

import copy
import pickle
import threading
import warnings

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn, optim
from gputensor.nn import functional as F
from gputensor.ops.op import decomposed

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
CUT = r"to\(device\).*detach\(\)"


@pytest.fixture
def other(device):
    return "emulated" if device.type == "cpu" else "cpu"


@both_ways
@pytest.mark.parametrize("move", [gt.FloatTensor.to, lambda x, to: gt.asarray(x, device=to)])
def test_to_is_differentiable(device, other, wrap, move):
    w, penalty = gt.ones(2, requires_grad=True), wrap(lambda x: (x**2).sum())
    for _ in range(3):
        grads = (w.sum() + 100 * move(penalty(move(w, other)), device)).backward()
        assert grads[w].tolist() == [201, 201] and grads[w].device is device and len(grads) == 1


def test_to_has_higher_derivatives_and_can_be_checkpointed(device, other):
    def cube(x):
        return (x.to(other, gt.f64) ** 3).to(device)

    x = gt.tensor(2.0, requires_grad=True)
    assert gt.grad(gt.grad(cube))(x).item() == 12
    assert gt.checkpoint(cube, x).backward()[x].item() == 12
    with gt.no_grad():
        assert not x.to(other).requires_grad


@both_ways
@pytest.mark.parametrize(
    "make",
    [lambda: gt.ones(2, requires_grad=True) * 2, lambda: nn.Parameter(gt.ones(2))],
    ids=["computed", "parameter"],
)
def test_backward_refuses_a_leaf_that_cuts_off_a_gradient(device, other, wrap, make):
    step = wrap(lambda x: (x * x).sum().backward()[x])
    for _ in range(3):
        assert step(make().detach().to_device(other).requires_grad_()).device.type == other
    with pytest.raises(gt.AutogradError, match=CUT):
        step(make().to_device(other))
    with pytest.raises(gt.AutogradError, match=CUT):
        make().to_device(other).to_device(device).sum().backward()


def test_a_leaf_and_its_copy_cannot_both_be_trained(device, other):
    w, v = (gt.ones(2, requires_grad=True) for _ in range(2))
    moved = w.to_device(other)
    assert (3 * moved).sum().backward()[moved].tolist() == [3, 3]
    for attempt in (
        lambda: (w.sum() + moved.sum().to(device)).backward(),
        lambda: (w * moved.to_device(device)).sum().backward(),
        lambda: moved.sum().backward_into(w.sum().backward()),
        lambda: w.sum().backward_into(moved.sum().backward()),
        lambda: optim.SGD([w, v]).step((v.sum() + moved.sum().to(device)).backward()),
        lambda: gt.grad(lambda x: x.to_device(other).sum())(gt.ones(2)),
        lambda: gt.grad(lambda x: (x * x).to_device(other).sum())(gt.ones(2)),
    ):
        with pytest.raises(gt.AutogradError, match=CUT):
            attempt()


def test_a_copy_that_is_cut_off_on_purpose_is_trained(other):
    p = nn.Parameter(gt.ones(2))
    assert gt.grad(lambda x: (3 * x).sum())(p.to_device(other)).tolist() == [3, 3]
    with gt.no_grad():
        snapshot = p.to_device(other)
    assert snapshot in snapshot.sum().backward()
    offloaded, grads = p.to_device(other), gt.GradStore()
    grads[offloaded] = p.sum().backward()[p].to(other)
    optim.SGD([offloaded], 0.5).step(grads)
    assert offloaded.tolist() == [0.5, 0.5]


@both_ways
def test_a_backward_whose_result_is_dropped_warns(wrap):
    w, scaler = gt.ones(2, requires_grad=True), optim.LossScaler()

    def as_in_pytorch():
        w.sum().backward()

    def scaled():
        scaler.backward(w.sum())

    def kept():
        grads = w.sum().backward()
        w.sum().backward_into(grads)
        scaler.backward(w.sum(), gt.GradStore(gt.f32))
        return w.sum().backward()

    with pytest.warns(UserWarning, match=r"optimizer\.step\(loss\.backward\(\)\)") as caught:
        wrap(as_in_pytorch)()
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"scaler\.step"):
        wrap(scaled)()
    with warnings.catch_warnings(action="error"):
        wrap(kept)()


@pytest.mark.parametrize(("dtype", "start"), [(gt.bf16, 256), (gt.f16, 2048)], ids=str)
@both_ways
def test_half_gradients_are_added_up_in_f32(device, wrap, dtype, start):
    w = gt.ones(2, dtype=dtype, requires_grad=True)

    def accumulated():
        store = (w * start).sum().backward()
        for _ in range(8):
            w.sum().backward_into(store)
        return store

    grad = wrap(accumulated)()[w]
    assert grad.dtype is dtype and grad.tolist() == [start + 8] * 2


def test_the_f32_sum_survives_reads_and_copies_and_follows_writes():
    w, store = gt.ones(2, dtype=gt.bf16, requires_grad=True), gt.GradStore()
    for _ in range(512):
        grad = w.sum().backward_into(store)[w]
    assert grad.tolist() == [512, 512]
    grad[1] = 0
    for _ in range(8):
        w, store = pickle.loads(pickle.dumps((w, copy.deepcopy(store))))
        w.sum().backward_into(store)
    assert store[w].tolist() == [520, 8]


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [(gt.f32, 1e19), (gt.bf16, 2.0**70), (gt.f32, 8e37), (gt.f32, 1e-30), (gt.f64, 1e200)],
    ids=str,
)
@pytest.mark.parametrize("way", ["eager", "compiled", "decomposed"])
def test_gradients_whose_squares_are_out_of_range_are_clipped(device, way, dtype, unit):
    params = [gt.zeros(size, dtype=dtype, requires_grad=True) for size in (17, 1)]
    values = gt.tensor([3 * unit, 4 * unit], dtype=dtype)

    def clip(values):
        grads = (params[0][-1] * values[0] + params[1][0] * values[1]).backward()
        norms = grads.global_norm(), grads.clip_grad_norm(1)
        return norms, gt.stack([grads[p][-1] for p in params])

    if way == "decomposed":
        with decomposed():
            norms, clipped = clip(values)
    else:
        norms, clipped = (gt.compile(clip) if way == "compiled" else clip)(values)
    wanted = np.inf if unit == 8e37 else 5 * unit  # beyond f32
    np.testing.assert_allclose([norm.item() for norm in norms], wanted, rtol=1e-6)
    rtol = 4e-3 if dtype is gt.bf16 else 1e-6
    np.testing.assert_allclose(clipped.tolist(), np.array([3, 4]) * min(unit, 0.2), rtol=rtol)


@pytest.mark.parametrize("noise", [lambda x: F.dropout(x, 0.5), lambda x: x * gt.rand(x.shape)])
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_repeats_its_draws_while_another_thread_draws(device, noise, nested):
    runs = []

    def draw_elsewhere():
        thread = threading.Thread(target=lambda: runs.append(gt.rand(4, device=device).tolist()))
        thread.start()
        thread.join()

    def f(x):
        first = noise(x)
        for _ in range(len(runs) + 1):
            draw_elsewhere()
        return gt.checkpoint(noise, first) if nested else noise(first)

    gt.manual_seed(0)
    x = gt.ones(64, requires_grad=True)
    y = gt.checkpoint(f, x)
    np.testing.assert_allclose(y.sum().backward()[x].numpy(), y.detach().numpy(), rtol=1e-6)
    draw_elsewhere()
    assert len(set(map(tuple, runs))) == len(runs)  # the other thread saw no rewound stream


@both_ways
def test_a_checkpoint_may_seed_or_make_a_generator(wrap):
    def f(x):
        gt.manual_seed(1)
        return F.dropout(x, 0.5) * gt.rand(32) * gt.rand(32, generator=gt.Generator(2))

    def step(x, call):
        y = call(x)
        between = gt.rand(2)
        return y.sum().backward()[x].tolist(), between.tolist(), gt.rand(2).tolist()

    x = gt.ones(32, requires_grad=True)
    assert step(x, lambda x: gt.checkpoint(wrap(f), x)) == step(x, f)
