import pytest
import torch

import gputensor as gt
from gputensor.core.tensor import empty
from gputensor.nn.functional.transformer import swiglu
from tests.backends.cuda.planners.harness import LAYOUTS, fetch
from tests.compile_check import check_compiles, collecting_launches
from tests.ops.nn.attention_reference import check, leaf

CPU = gt.Device("cpu")


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


def pair(shape, dtype, device, layout="contiguous"):
    return leaf(shape, dtype, device, layout), leaf(shape, dtype, device, seed=1)


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16, gt.f16], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 205)])
def test_values(device, dtype, shape):
    check(swiglu, reference, *pair(shape, dtype, device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    check(swiglu, reference, *pair((3, 7), gt.f32, device, layout), grad_layout=layout)


def test_one_gradient_alone():
    gate, up = pair((3, 7), gt.f32, CPU)
    check(swiglu, reference, gate.detach(), up)
    check(swiglu, reference, gate, up.detach())


def test_a_saturated_gate(device):
    gate = gt.tensor([-1e4, 1e4]).requires_grad_()
    out = swiglu(gate, gt.ones(2))
    assert (fetch(out).tolist(), fetch(out.backward()[gate]).tolist()) == ([0, 1e4], [0, 1])


def test_second_derivatives():
    for argument in range(2):
        assert gt.gradcheck(gt.grad(swiglu, argument), *pair((5,), gt.f64, CPU))


def test_meta():
    x = empty((2, 5), gt.f32, CPU, meta=True).requires_grad_()
    grad = swiglu(x, x).backward()[x]
    assert (grad.is_meta, grad.shape) == (True, x.shape)


def test_errors():
    with pytest.raises(gt.ShapeError, match="swiglu: shapes"):
        swiglu(gt.zeros((2, 3)), gt.zeros(3))
    with pytest.raises(gt.KindError, match="swiglu: gate must be Float"):
        swiglu(gt.tensor([1]), gt.tensor([1]))


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("h100", gt.f32), ("h100", gt.bf16), ("a100", gt.bf16)], ids=str
)
def test_one_launch_each_way(gpu, dtype):
    gate, up = pair((4, 64), dtype, CPU)
    with collecting_launches(gpu) as launches:
        swiglu(gate, up).backward(up.detach())
    assert len(launches) == 2
    for _, found in check_compiles(launches, gpu):
        assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)
