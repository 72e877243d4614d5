import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import gputensor as gt
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, reads, writes
from gputensor.core.layout import row_major
from gputensor.core.tensor import empty
from gputensor.nn.functional.transformer import dropout
from gputensor.ops.op import decomposed
from gputensor.triton_kernels.dropout import kept_tile
from tests.backends.cuda.emulator import emulation
from tests.backends.cuda.planners.harness import LAYOUTS, fetch
from tests.compile_check import check_compiles, collecting_launches
from tests.ops.nn.attention_reference import check, leaf

CPU = gt.Device("cpu")


def seeded(x):
    return dropout(x, 0.25, generator=gt.Generator(7))


def reference(x):
    seed, call = np.random.Philox(key=7).random_raw(2).tolist()
    words = np.random.Philox(counter=call << 64, key=seed).random_raw(x.numel()).view(np.uint16)
    return x * torch.tensor(words[: x.numel()] >= 2**14).reshape(x.shape) / 0.75


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16, gt.f16], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (4095,), (17, 241)])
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
    with pytest.raises(gt.ArgumentError, match=r"dropout: p .* from 0 to 1"):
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


@triton.jit
def store_flags(rng_key, first_blocks, out, threshold):
    row = tl.arange(0, 4)
    kept = kept_tile(rng_key, tl.load(first_blocks + row), 32, threshold)
    tl.store(out + row[:, None] * 32 + tl.arange(0, 32)[None, :], kept.to(tl.int32))


def test_a_tile_compares_all_16_bits_of_each_draw():
    first_blocks, out = np.array([0, 7, 2**32 - 2, 2**45]), np.empty((4, 32), np.int32)
    streams = [np.random.Philox(counter=(5 << 64) + int(first), key=3) for first in first_blocks]
    draws = np.array([stream.random_raw(8).view(np.uint16) for stream in streams], np.int32)
    ties = [int(draw) + above for draw in draws[0, :16] for above in (0, 1)]
    for threshold in 0, 1, 2**15 - 1, 2**15, 2**15 + 1, 2**16 - 1, 2**16, *ties:
        emulation.run(store_flags, np.array([3, 5]), first_blocks, out, threshold)
        np.testing.assert_array_equal(out, draws >= threshold)


@triton.jit
def drop_a_square(x, rng_key, out, threshold):
    row = tl.arange(0, 128)
    offsets = row[:, None] * 128 + row[None, :]
    tile = tl.load(x + offsets)
    kept = kept_tile(rng_key, row * 8, 128, threshold)
    tl.store(out + offsets, tl.where(kept, tl.dot(tile, tile), 0.0))


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_no_two_threads_compute_a_block_beside_an_accumulator(gpu):
    x, rng_key, out = (
        Operand(slot, dtype, row_major((128, 128)), True)
        for slot, dtype in enumerate((gt.bf16, gt.i64, gt.bf16))
    )
    plan = Plan(KNOWN_GPUS[gpu], 3)
    tensors = {"x": reads(x), "rng_key": reads(rng_key), "out": writes(out)}
    plan.launch(drop_a_square, 1, warps=8, threshold=9, **tensors)
    blocks_for_each_thread = 128 * 128 // 16 // 256
    products = compile_launch(plan.launches[0], plan.gpu).ptx.count("mul.hi.u64")
    assert 16 * blocks_for_each_thread <= products <= 20 * blocks_for_each_thread
