import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.record import empty
from gputensor.nn.functional.transformer import dropout
from gputensor.ops.fusion import decomposed
from tests.compile_check import check_compiles, collecting_launches
from tests.fused.attention_reference import check, leaf
from tests.kernels.harness import LAYOUTS, fetch

CPU = gt.Device("cpu")


def seeded(x):
    return dropout(x, 0.25, generator=gt.Generator(7))


def reference(x):
    seed, call = np.random.Philox(key=7).random_raw(2).tolist()
    words = np.random.Philox(counter=call << 64, key=seed).random_raw(x.numel()).view(np.uint16)
    return x * torch.tensor(words[: x.numel()] >= 2**14).reshape(x.shape) / 0.75


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16, gt.f16], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2047,), (3, 683)])
def test_every_device_has_the_same_mask(device, dtype, shape):
    check(seeded, reference, leaf(shape, dtype, device))


def test_the_decomposition_has_it_too(device):
    with decomposed():
        check(seeded, reference, leaf((5, 7), gt.bf16, device))


def test_many_cpu_blocks():
    check(seeded, reference, leaf((300_001,), gt.f32, CPU))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    check(seeded, reference, leaf((3, 5, 8), gt.f32, device, layout), grad_layout=layout)


def test_each_call_drops_its_share_afresh():
    gt.manual_seed(0)
    first, second = (fetch(dropout(gt.ones(100_000), 0.1)) == 0 for _ in range(2))
    assert first.mean() == pytest.approx(0.1, abs=0.004)
    assert (first & second).mean() == pytest.approx(0.01, abs=0.002)


def test_the_ends_of_the_range(device):
    x = gt.tensor([1.0, np.nan, -np.inf])
    assert dropout(x, 0.0) is x
    assert dropout(x, 0.5, training=False) is x
    assert fetch(dropout(x, 1.0)).tolist() == [0, 0, 0]


def test_no_mask_is_kept(device):
    x = leaf((4096,), gt.f32, device)
    dropout(x)  # the generator's state is made on first use
    before = gt.memory_stats().allocated_bytes
    out = dropout(x)
    assert gt.memory_stats().allocated_bytes - before <= 4 * out.shape[0] + 16


@pytest.mark.parametrize("fused", [True, False])
def test_a_checkpoint_repeats_the_mask(device, fused):
    def block(x):
        if fused:
            return dropout(x) * x
        with decomposed():
            return dropout(x) * x

    x = gt.ones(64).requires_grad_()
    out = gt.checkpoint(block, x)
    np.testing.assert_equal(fetch(out.backward()[x]), 2 * fetch(out))


def test_second_derivatives():
    assert gt.gradcheck(gt.grad(lambda x: seeded(x).sin()), leaf((9,), gt.f64, CPU))


def test_meta():
    x = empty((2, 5), gt.f32, CPU, meta=True).requires_grad_()
    grad = dropout(x).backward()[x]
    assert (grad.is_meta, grad.shape) == (True, x.shape)


@pytest.mark.parametrize("p", [-0.1, 1.1, np.nan])
def test_p_must_be_a_probability(p):
    with pytest.raises(gt.ShapeError, match=r"dropout: p .* from 0 to 1"):
        dropout(gt.ones(2), p, training=False)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("h100", gt.f32), ("h100", gt.bf16), ("a100", gt.bf16)], ids=str
)
def test_compiled_code(gpu, dtype):
    x = leaf((4, 64), dtype, CPU)
    with collecting_launches(gpu) as launches:
        dropout(x)
    [(_, found)] = check_compiles([x for x in launches if x.kernel.__name__ == "dropout"], gpu)
    assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)
