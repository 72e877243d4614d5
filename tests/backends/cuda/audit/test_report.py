import re
from dataclasses import replace

import pytest
import triton
import triton.language as tl

from gputensor.backends.cuda.audit import audit, serializes_products
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const, Int, Launch
from gputensor.backends.cuda.plan import Plan, hinted, reads, updates, writes
from gputensor.core.dtypes import bool_, f16, f32, f64, i32
from gputensor.core.errors import DeviceError
from gputensor.core.primitives import Matmul
from tests.backends.cuda.kernels import accumulate, matmul_launch, scale_launch, vector
from tests.backends.cuda.planners.harness import plan_for, signature
from tests.edited_kernels import edited

H100 = KNOWN_GPUS["h100"]


@triton.jit
def sine(x):
    at = tl.arange(0, 128)
    tl.store(x + at, tl.sin(tl.load(x + at)))


@triton.jit
def normalize(x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)
    tl.store(x + at, values / tl.sum(values))


@triton.jit
def strided_copy(pointers, geometry, unused):
    at = tl.arange(0, 2048)
    inside = at < geometry[1][1]
    tl.store(pointers[2] + at, tl.load(pointers[1] + at * geometry[0], inside, other=0), inside)


@pytest.mark.parametrize(
    ("launch", "widths"),
    [
        (scale_launch(4096), (16, 16)),
        (scale_launch(4096, dtype=f64), (16, 16)),
        (scale_launch(4095), (4, 4)),
        (scale_launch(4096, offset=1), (4, 16)),
    ],
)
def test_access_widths_follow_the_hints(launch, widths):
    found = audit(launch, H100)
    assert (found.widest_load, found.widest_store) == widths
    assert (found.matrix_instruction, found.uses_cp_async, found.spill_bytes) == (None, False, 0)
    assert 0 < found.registers < 64


@pytest.mark.parametrize(
    ("stride", "count", "width"),
    [(Const(1), hinted(32), 16), (Const(1), Int(32), 1), (Int(1), hinted(32), 1)],
)
def test_tuple_entries_have_their_own_hints_and_constants(stride, count, width):
    pointers = (Const(None), reads(vector(0, 32, bool_)), writes(vector(1, 32, bool_)))
    launch = Launch(strided_copy, 1, (pointers, (stride, (Int(2**40), count)), ()))
    assert audit(launch, H100).widest_load == width


@pytest.mark.parametrize(
    ("gpu", "instruction"), [("a100", "mma.sync"), ("h100", "wgmma"), ("b200", "tcgen05")]
)
def test_matmul_shows_its_tensor_cores(gpu, instruction):
    found = audit(matmul_launch(), KNOWN_GPUS[gpu])
    assert (found.matrix_instruction, found.widest_load) == (instruction, 16)
    assert found.uses_cp_async
    assert found.shared_memory >= 64 * 1024


@triton.jit
def through_descriptors(x, LOADS: tl.constexpr, STORES: tl.constexpr):
    blocks, at = tl.make_tensor_descriptor(x, [256], [1], [128]), tl.arange(0, 128)
    values = blocks.load([0]) if LOADS else tl.load(x + 127 - at)
    if STORES:
        blocks.store([0], values)
    else:
        tl.store(x + 128 + at, values)


def descriptor_launch(loads, stores, descriptors=1):
    plan, x = Plan(H100, 1), updates(vector(0, 256))
    plan.launch(through_descriptors, 1, descriptors=descriptors, x=x, LOADS=loads, STORES=stores)
    return plan.launches[0]


@pytest.mark.parametrize(("loads", "stores"), [(True, False), (False, True)])
def test_the_tma_is_seen_in_each_direction_where_there_is_one(loads, stores):
    found = audit(descriptor_launch(loads, stores), H100)
    assert (found.tma_loads, found.tma_stores, found.loads_asynchronously) == (loads, stores, loads)
    assert (found.widest_load, found.widest_store) == ((16, 4) if loads else (4, 16))
    older = audit(descriptor_launch(loads, stores), KNOWN_GPUS["a100"])
    assert not (older.tma_loads or older.tma_stores)


def test_descriptors_without_scratch_are_refused():
    with pytest.raises(DeviceError, match="needs 128 bytes of scratch"):
        audit(descriptor_launch(True, True, descriptors=0), H100)


def test_a_descriptor_stores_only_once_every_thread_has_loaded():
    """An epilogue whose output is also its input relies on this, as the emulator does."""
    ptx = compile_launch(descriptor_launch(False, True), H100).ptx
    between = ptx[ptx.rindex("ld.global") : ptx.index("cp.async.bulk.tensor")]
    assert re.search(r"\bst\S*\.shared.*\bbar(rier)?\.", between, re.DOTALL)


def test_products_that_wait_for_each_other_are_found():
    x = signature((4096, 4096), f16)
    (launch,) = plan_for("h100", Matmul(False), x, x, x).launches
    product = "total = tl.dot(a_tile, b_tile, total)"
    branching = edited(launch.kernel, product, f"{product}\n{' ' * 12}if step == 7: total *= 2")
    assert not serializes_products(launch, H100)
    assert serializes_products(replace(launch, kernel=branching), H100)


@pytest.mark.parametrize(("dtype", "found"), [(f32, True), (f16, True), (f64, True), (i32, False)])
def test_float_atomics_are_told_from_int_ones(dtype, found):
    launch = Launch(accumulate, 1, (updates(vector(0, 1024, dtype)),))
    assert audit(launch, H100).has_float_atomics == found


def test_spills_are_counted():
    launch = Launch(normalize, 1, (updates(vector(0, 65536)), Const(65536)), warps=32)
    assert audit(launch, H100).spill_bytes > 0


def test_a_local_array_is_no_spill():
    assert audit(Launch(sine, 1, (updates(vector(0, 128, f64)),)), H100).spill_bytes == 0
