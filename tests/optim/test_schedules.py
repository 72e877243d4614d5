import pytest

import gputensor as gt
from gputensor import optim
from tests.optim.helpers import tensor

HALF_ROOT = 0.5**1.5


@pytest.mark.parametrize(
    ("make", "factors"),
    [
        (lambda opt: optim.WarmupSchedule(opt, 4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (lambda opt: optim.WarmupSchedule(opt, 0), [1, 1]),
        (lambda opt: optim.LinearSchedule(opt, 4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (
            lambda opt: optim.LinearSchedule(opt, 4, warmup_steps=2, final_factor=0.2),
            [0.5, 1, 1, 0.6, 0.2, 0.2],
        ),
        (
            lambda opt: optim.CosineSchedule(opt, 4),
            [1, 0.5 + HALF_ROOT, 0.5, 0.5 - HALF_ROOT, 0, 0],
        ),
        (lambda opt: optim.CosineSchedule(opt, 2, warmup_steps=2, final_factor=0.1), [0.5, 1, 0.1]),
    ],
)
def test_the_rate_of_each_step(device, make, factors):
    a, b = (tensor(0.0, gt.f64).requires_grad_() for _ in range(2))
    opt = optim.SGD([{"params": a}, {"params": b, "lr": 3.0}], 2.0)
    schedule, grads = make(opt), (a + b).backward()
    for factor in factors:
        assert schedule.lr.item() == pytest.approx(2 * factor, abs=1e-14)
        opt.step(grads)
        schedule.step()
    assert (a.item(), b.item()) == pytest.approx((-2 * sum(factors), -3 * sum(factors)), abs=1e-14)
    assert (opt.lr, schedule.state_dict()["step"].item()) == (2.0, len(factors))


def test_misuse():
    opt = optim.SGD([tensor(0.0).requires_grad_()], 1.0)
    first = optim.WarmupSchedule(opt, 4)
    with pytest.raises(gt.ArgumentError, match="more than total_steps"):
        optim.CosineSchedule(opt, 3, warmup_steps=4)
    with pytest.raises(gt.KindError, match="needs an optimizer"):
        optim.CosineSchedule(100, 3)
    with pytest.raises(gt.FormatError, match="negative"):
        first.load_state_dict({"step": gt.tensor(-1)})
    first.step()
    assert first.lr.item() == 0.5
    assert optim.WarmupSchedule(opt, 8).lr.item() == 0.125
    with pytest.raises(gt.ArgumentError, match="another schedule"):
        first.step()
