import numpy as np
import pytest
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dtypes import bf16, f16, f32, f64
from gputensor.nn.functional import losses as F
from tests.backends.cuda.planners.harness import fetch, place
from tests.compile_check import check_compiles, collecting_launches
from tests.ops.nn.against_torch import compare, leaf

CASES = [
    ("mse_loss", {}),
    ("l1_loss", {}),
    ("smooth_l1_loss", {"beta": 0.3}),
    ("huber_loss", {"delta": 0.3}),
    ("binary_cross_entropy", {}),
    ("binary_cross_entropy_with_logits", {}),
    ("kl_div", {}),
    ("kl_div", {"log_target": True}),
]
every_loss = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


def probabilities(seed, dtype, shape=(4, 5)):
    return np.random.default_rng(seed).uniform(0.05, 0.95, shape).astype(dtype._numpy)


def check(name, *arguments, **options):
    return compare(getattr(F, name), getattr(T, name), *arguments, **options)


@every_loss
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(f32, "none"), (f64, "sum"), (bf16, "mean")], ids=str
)
def test_values_and_gradients(device, name, options, dtype, reduction):
    x, target = (leaf(probabilities(seed, dtype), device) for seed in (0, 1))
    assert check(name, x, target, reduction=reduction, **options).dtype is dtype._compute


@pytest.mark.parametrize(("name", "options"), [c for c in CASES if c[0] != "l1_loss"], ids=str)
def test_second_derivatives(name, options):
    x, target = (place(probabilities(seed, f64), gt.Device("cpu")) for seed in (0, 1))
    if name == "kl_div":
        target.requires_grad_()
    check(name, x.requires_grad_(), target, second=True, tolerance=1e-9, **options)


def test_weights_and_other_options(device):
    x = leaf(probabilities(0, f32), device)
    target, weight, positive = (
        place(probabilities(seed, f32, shape), device)
        for seed, shape in enumerate([(4, 5), (4, 1), (5,)], 1)
    )
    check("binary_cross_entropy", x, target, weight)
    check("binary_cross_entropy_with_logits", x, target, weight, pos_weight=positive)
    check("kl_div", x, target, reduction="batchmean")
    check("smooth_l1_loss", x, target, beta=0.0)


def test_halves_are_squared_in_f32_and_take_f32_targets(device):
    assert F.mse_loss(gt.tensor([1000.0], dtype=f16), gt.tensor([0.0])).item() == 1e6


def test_saturated_probabilities(device):
    p = gt.tensor([0.0, 1.0, 0.0, 1.0, 1.5], requires_grad=True)
    losses = F.binary_cross_entropy(p, gt.tensor([1.0, 0.0, 0.0, 1.0, 1.0]), reduction="none")
    np.testing.assert_array_equal(fetch(losses), [100, 100, 0, 0, np.nan])
    np.testing.assert_allclose(fetch(losses.backward()[p])[:4], [-1e12, 1e12, 1, -1], 1e-6)


def test_extreme_logits(device):
    x = gt.tensor([200.0, -200.0, 0.0, np.inf, -np.inf], requires_grad=True)
    target = gt.tensor([0.0, 1.0, 1.0, 1.0, 0.0])
    losses = F.binary_cross_entropy_with_logits(x, target, reduction="none")
    np.testing.assert_allclose(fetch(losses), [200, 200, np.log(2), 0, 0], 1e-6)
    assert fetch(losses.backward()[x]).tolist() == [1, -1, -0.5, 0, 0]


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_where_the_target_is_zero(device, log_target):
    x = gt.tensor([-np.inf, -1.0, -2.0], requires_grad=True)
    target = gt.tensor([0.0, 0.0, 1.0])
    loss = F.kl_div(
        x, target.ln() if log_target else target, reduction="sum", log_target=log_target
    )
    assert (loss.item(), fetch(loss.backward()[x]).tolist()) == (2, [0, 0, -1])


@every_loss
def test_errors(name, options):
    loss, x = getattr(F, name), gt.ones((3, 1))
    with pytest.raises(gt.ShapeError, match=rf"{name}: shapes \(3, 1\) and \(3,\)"):
        loss(x, gt.ones(3), **options)
    with pytest.raises(gt.KindError, match=f"{name}: the target must be Float"):
        loss(x, x.cast_int(), **options)
    with pytest.raises(gt.ArgumentError, match=f"{name}: reduction"):
        loss(x, x, reduction=None, **options)


def test_bad_settings():
    x = gt.ones(3)
    with pytest.raises(gt.ArgumentError, match="beta"):
        F.smooth_l1_loss(x, x, beta=-1)
    with pytest.raises(gt.ArgumentError, match="delta"):
        F.huber_loss(x, x, delta=0)
    with pytest.raises(gt.ShapeError, match="does not broadcast"):
        F.binary_cross_entropy(x, x, gt.ones((2, 3)))


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_compiled_code(dtype):
    x = leaf(probabilities(0, dtype, (64,)), gt.Device("cpu"))
    with collecting_launches("h100") as launches:
        # The first is the only loss with functions of its own.
        F.binary_cross_entropy(x, x.detach(), reduction="none").backward(gt.ones(64))
        F.cross_entropy(x, gt.tensor(1))
    assert not any(found.spill_bytes for _, found in check_compiles(launches, "h100"))
