"""Inner loops and epilogues are found in the machine code, and each has its own costs."""

import pytest
import triton
import triton.language as tl

from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const, Launch
from gputensor.backends.cuda.plan import hinted, reads, writes
from gputensor.core.dtypes import bf16
from tests.backends.cuda.kernels import matmul_launch, scale_launch, vector

H100 = KNOWN_GPUS["h100"]
PER_THREAD = 64 * 64 // 128


@triton.jit
def product(a, b, out, depth, EXTRA: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(depth):
        total = tl.dot(tl.load(a + step * 4096 + at), tl.load(b + step * 4096 + at), total)
        if EXTRA == "exp in the loop":
            total = tl.exp2(total)
    if EXTRA == "roots after it":
        total = tl.sqrt_rn(total)  # which has a slow path for each element
    tl.store(out + at, total)


def regions(extra=None, gpu=H100):
    a, b, out = (vector(slot, 4096, bf16) for slot in range(3))
    launch = Launch(product, 1, (reads(a), reads(b), writes(out), hinted(16), Const(extra)))
    return {region.kind: region for region in audit(launch, gpu, with_regions=True).regions}


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_product_has_a_loop_and_then_an_epilogue(gpu):
    loop, epilogue = regions(gpu=KNOWN_GPUS[gpu]).values()
    assert (loop.kind, loop.units, loop.branches, loop.bank_conflicts) == ("products", 1, 1, 1)
    assert (epilogue.kind, epilogue.units, epilogue.branches) == ("epilogue", PER_THREAD, 0)
    assert loop.address < epilogue.address


def test_branches_after_the_loop_count_in_the_epilogue_alone():
    plain, slow = regions(), regions("roots after it")
    assert slow["products"].branches == 1
    assert slow["epilogue"].branches >= PER_THREAD
    assert slow["epilogue"].stall_cycles > 5 * plain["epilogue"].stall_cycles


def test_a_loop_with_exponentials_is_counted_by_the_score():
    scores = regions("exp in the loop")["scores"]
    assert scores.units == PER_THREAD
    assert scores.instructions >= regions()["products"].instructions + PER_THREAD


def test_a_kernel_without_products_is_counted_by_the_byte():
    [stream] = audit(scale_launch(4096), H100, with_regions=True).regions
    assert (stream.kind, stream.units) == ("stream", 2 * 4 * 1024 // 128)


def test_there_are_none_unless_asked_for_or_for_tcgen05():
    assert not audit(matmul_launch(), H100).regions
    assert not audit(matmul_launch(), KNOWN_GPUS["b200"], with_regions=True).regions
