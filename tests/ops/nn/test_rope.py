import pytest
import torch

import gputensor as gt
from gputensor.core.tensor import empty
from gputensor.nn.functional.transformer import rope
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import LAYOUTS
from tests.compile_check import check_compiles, collecting_launches
from tests.ops.nn.attention_reference import check, leaf

CPU = gt.Device("cpu")


def reference(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def tables(shape, dtype, device, layout="contiguous"):
    return [leaf(shape, dtype, device, layout, seed) for seed in (1, 2)]


@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [(gt.f32, gt.f32), (gt.f64, gt.f64), (gt.bf16, gt.f32), (gt.f16, gt.f16)],
    ids=str,
)
def test_dtypes(device, dtype, table_dtype):
    inputs = leaf((2, 3, 23, 16), dtype, device, "projected"), *tables((23, 8), table_dtype, device)
    check(rope, reference, *inputs)
    with decomposed():
        check(rope, reference, *inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    inputs = (
        leaf((2, 3, 5, 6), gt.f32, device, layout),
        *tables((2, 1, 5, 3), gt.f32, device, layout),
    )
    check(rope, reference, *inputs, grad_layout=layout)


@pytest.mark.parametrize(
    ("shape", "table"),
    [((2,), ()), ((2050,), (1025,)), ((1023, 2), (1023, 1)), ((3, 8), (3, 1)), ((0, 4), (2,))],
)
def test_shapes(device, shape, table):
    check(rope, reference, leaf(shape, gt.f32, device), *tables(table, gt.f32, device))


def test_the_result_lies_as_the_input_does():
    x = leaf((2, 3, 5, 8), gt.f32, CPU, "projected")
    assert rope(x, *tables((5, 4), gt.f32, CPU))._layout == x._layout


def test_second_derivatives():
    inputs = leaf((2, 3, 4), gt.f64, CPU), *tables((3, 2), gt.f64, CPU)
    for argument in range(3):
        assert gt.gradcheck(gt.grad(lambda *xs: rope(*xs).sin(), argument), *inputs)


def test_meta():
    x = empty((2, 5, 8), gt.f32, CPU, meta=True).requires_grad_()
    grad = rope(x, *tables((5, 4), gt.f32, CPU)).backward()[x]
    assert (grad.is_meta, grad.shape) == (True, x.shape)


def test_errors():
    x, table = gt.zeros((5, 8)), gt.zeros((5, 4))
    with pytest.raises(gt.ShapeError, match=r"rope: .* even size"):
        rope(gt.zeros((5, 7)), table, table)
    with pytest.raises(gt.ShapeError, match=r"rope: sin .* broadcast to \(5, 4\)"):
        rope(x, table, x)
    with pytest.raises(gt.DTypeError, match="rope: dtypes"):
        rope(x, table.cast(gt.f64), table)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("h100", gt.f32), ("h100", gt.bf16), ("a100", gt.bf16)], ids=str
)
def test_compiled_code(gpu, dtype):
    x, table = leaf((2, 3, 5, 64), dtype, CPU, "projected"), gt.ones((5, 32))
    with collecting_launches(gpu) as launches:
        rope(x, table, table)
    [(_, found)] = check_compiles(launches, gpu)
    assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)
