"""A user's optimizer, Adadelta, L-BFGS and the decaying schedules, beside PyTorch's."""

import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import gputensor as gt
from gputensor import optim
from tests.compiler.test_python_runs import python_runs as python_runs
from tests.optim.helpers import bits, gradients, parameters

SHAPES = [(3, 4), (5,)]


class MyAdam(optim.Optimizer):
    state_names = ("mean", "square")

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999)):
        super().__init__(params, {"lr": lr, "betas": betas})

    def update(self, weight, grad, state, group):
        a, b = group["betas"]
        state["mean"] = a * state["mean"] + (1 - a) * grad
        state["square"] *= b
        state["square"] += (1 - b) * grad * grad
        root = (state["square"] / (1 - b ** state["step"])).sqrt()
        return weight - group["lr"] * state["mean"] / (1 - a ** state["step"]) / (root + 1e-8)


def twins(params):
    return [torch.tensor(p.cast(gt.f64).numpy(), requires_grad=True) for p in params]


def through_a_file(tmp_path, **owners):
    gt.save(tmp_path / "s.safetensors", {name: x.state_dict() for name, x in owners.items()})
    return gt.load(tmp_path / "s.safetensors", device="cpu")


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (MyAdam, torch.optim.Adam, {"betas": (0.8, 0.9)}),
        (optim.Adadelta, torch.optim.Adadelta, {}),
        (optim.Adadelta, torch.optim.Adadelta, {"rho": 0.5, "weight_decay": 0.1, "maximize": True}),
    ],
)
def test_steps_track_pytorch_across_a_resume(device, tmp_path, ours, theirs, options):
    def build(make, params, **options):
        return make([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], 0.1, **options)

    with gt.Device(device):
        params = parameters(SHAPES)
        expected = twins(params)
        optimizer, reference = build(ours, params, **options), build(theirs, expected, **options)
        for step in range(3):
            grads = gradients(params, step)
            for p, twin in zip(params, expected):
                twin.grad = torch.tensor(grads.get(p).numpy()).double()
            optimizer.step(grads)
            reference.step()
            saved, optimizer = through_a_file(tmp_path, own=optimizer), build(ours, params)
            optimizer.load_state_dict(saved["own"])
    for p, twin in zip(params, expected):
        np.testing.assert_allclose(p.numpy(), twin.detach().numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16])
def test_a_users_optimizer_compiles_with_a_schedule_and_master_weights(python_runs, dtype):
    def train(make):
        params = parameters(SHAPES, dtype)
        optimizer = make(params)
        schedule = optim.FunctionSchedule(optimizer, lambda t: 1 / (1 + t), 10)

        @gt.compile
        def step():
            optimizer.step((params[0].sin().sum() + params[1].sin().sum()).backward())
            schedule.step()

        for _ in range(5):
            step()
        return optimizer.state_dict().get("state.0.master", params[0]).numpy()

    np.testing.assert_allclose(train(MyAdam), train(optim.Adam), atol=2e-6)
    assert len(python_runs) == 4


def test_a_compiled_step_notices_what_update_reads():
    class Scaled(optim.Optimizer):
        def update(self, weight, grad, state, group):
            return weight - self.scale * grad

    x = gt.zeros((), requires_grad=True)
    optimizer = Scaled([x], {"lr": 1})
    step = gt.compile(lambda: optimizer.step((x * 1).backward()))
    for optimizer.scale in 1, 1, 1, 1, 10, 10:
        step()
    assert x.item() == -24


def test_a_skipped_step_of_a_users_optimizer_changes_nothing():
    params = parameters(SHAPES, gt.f16)
    optimizer, scaler = MyAdam(params), optim.LossScaler(1.0)
    scaler.step(optimizer, scaler.backward(params[0].sum()))
    before = bits(params, optimizer)
    scaler.step(optimizer, scaler.backward(params[0].sum() * math.inf))
    assert bits(params, optimizer) == before


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, weight, grad, state, group: weight.sub_(grad).shape, "a tensor"),
        (lambda self, weight, grad, state, group: weight.sum(), "parameter's shape"),
        (lambda self, weight, grad, state, group: state.setdefault("v", grad), "state_names"),
    ],
)
def test_a_wrong_update_changes_nothing(update, message):
    params = parameters(SHAPES)
    optimizer = type("Wrong", (MyAdam,), {"update": update})(params)
    before = bits(params, optimizer)
    with pytest.raises(gt.Error, match=message):
        optimizer.step(gradients(params, 0))
    assert bits(params, optimizer) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.Optimizer(p, {"lr": 1}), "define update"),
        (lambda p: type("A", (optim.Adam,), {"update": MyAdam.update})(p), "Optimizer itself"),
        (lambda p: type("A", (MyAdam,), {"state_names": "mean"})(p), "tuple of distinct"),
        (lambda p: MyAdam(p, betas=print), "settings are saved"),
        (lambda p: MyAdam(p).load_state_dict(type("B", (MyAdam,), {})(p).state_dict()), "by B"),
        (lambda p: optim.LBFGS(p, line_search_fn="armijo"), "strong_wolfe"),
        (lambda p: optim.LBFGS([{"params": [x]} for x in p]), "one group"),
        (lambda p: optim.LBFGS(p).step(gradients(p, 0)), "function that gives the loss"),
        (lambda p: gt.compile(lambda: optim.LBFGS(p).step(p[0].sum))(), "only its closure"),
        (lambda p: optim.PlateauSchedule(optim.SGD(p)).step(), r"step\(metric\)"),
        (lambda p: optim.FunctionSchedule(optim.SGD(p), lambda t: 2 - t, 5), r"function\(3\)"),
        (lambda p: optim.MultiStepSchedule(optim.SGD(p), range(10**12)), "up to 64"),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises(gt.Error, match=message):
        make(parameters(SHAPES))


def rosenbrock(a, b):
    return (100 * (b - a * a) ** 2 + (1 - a) ** 2).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 4, "history_size": 3},
        {"max_iter": 6, "line_search_fn": "strong_wolfe"},
        {"lr": 0.001, "max_iter": 4, "max_eval": 40, "line_search_fn": "strong_wolfe"},
        {"lr": 30.0, "max_iter": 4, "max_eval": 40, "line_search_fn": "strong_wolfe"},
    ],
)
def test_lbfgs_evaluates_where_pytorch_does_across_a_resume(tmp_path, options, seed):
    values = np.random.default_rng(seed).normal(size=(3, 3))
    params = [gt.tensor(row, requires_grad=True) for row in values]  # the last gets no gradient
    expected, losses = twins(params), ([], [])
    optimizer, reference = optim.LBFGS(params, **options), torch.optim.LBFGS(expected, **options)

    def ours():
        losses[0].append((loss := rosenbrock(*params[:2])).item())
        return loss

    def theirs():
        reference.zero_grad()
        losses[1].append((loss := rosenbrock(*expected[:2])).item())
        loss.backward()
        return loss

    for _ in range(3):
        assert optimizer.step(ours).item() == pytest.approx(reference.step(theirs).item())
        saved, optimizer = through_a_file(tmp_path, own=optimizer), optim.LBFGS(params)
        optimizer.load_state_dict(saved["own"])
    np.testing.assert_allclose(*losses, rtol=1e-6)
    for p, twin in zip(params, expected):
        np.testing.assert_allclose(p.numpy(), twin.detach().numpy(), rtol=1e-6)


def test_lbfgs_backs_off_from_nan_with_a_compiled_closure(device):
    x = gt.tensor([0.5], device=device, requires_grad=True)

    @gt.compile
    def closure():
        loss = (10 * x - x.log()).sum()
        return loss.detach(), loss.backward()

    optim.LBFGS([x], line_search_fn="strong_wolfe").step(closure)
    assert x.item() == pytest.approx(0.1, rel=1e-3)


def test_lbfgs_leaves_no_trial_weights_when_its_closure_raises():
    x = gt.tensor([3.0], requires_grad=True)
    with pytest.raises(ZeroDivisionError):
        optim.LBFGS([x]).step(lambda: (x * x).sum() * (1 / (x.item() == 3)))
    assert x.item() == 3


def wave(t):
    return min(1, t / 3) * (1 + math.cos(t))


METRICS = [5, 4, 4, 4.5, math.nan, 3.9, 3, 3, 3, 3, 6, 7, 7, 7]


@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        (optim.StepSchedule, lr_scheduler.StepLR, (3, 0.5)),
        (optim.MultiStepSchedule, lr_scheduler.MultiStepLR, ([7, 2, 2, 0],)),
        (optim.MultiStepSchedule, lr_scheduler.MultiStepLR, ([],)),
        (optim.ExponentialSchedule, lr_scheduler.ExponentialLR, (0.9,)),
        (lambda o, f: optim.FunctionSchedule(o, f, 14), lr_scheduler.LambdaLR, (wave,)),
        (optim.PlateauSchedule, lr_scheduler.ReduceLROnPlateau, ("min", 0.5, 1, 0.1)),
        (optim.PlateauSchedule, lr_scheduler.ReduceLROnPlateau, ("max", 0.5, 0, 1.0, "abs", 2)),
    ],
)
def test_schedules_track_pytorch_across_a_resume(device, tmp_path, ours, theirs, arguments):
    def build():
        return ours(optim.SGD([gt.zeros(1, device=device)], 0.3), *arguments)

    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    schedule, reference = build(), theirs(optimizer, *arguments)
    for step, metric in enumerate(METRICS):
        assert schedule.lr.item() == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        given = [metric] * (ours is optim.PlateauSchedule)
        optimizer.step()
        reference.step(*given)
        schedule.step(*(gt.tensor([float(x)]) if step % 2 else x for x in given))
        if step in (3, 8):
            saved, schedule = through_a_file(tmp_path, own=schedule), build()
            schedule.load_state_dict(saved["own"])


def test_a_function_schedule_stays_at_its_end_and_refuses_another_functions_state():
    optimizer = optim.SGD(parameters(SHAPES), 1.0)
    schedule = optim.FunctionSchedule(optimizer, lambda t: t + 1, 1)
    for _ in range(3):
        schedule.step()
    assert schedule.lr.item() == 2
    with pytest.raises(gt.FormatError, match="checksum"):
        optim.FunctionSchedule(optimizer, float, 1).load_state_dict(schedule.state_dict())
