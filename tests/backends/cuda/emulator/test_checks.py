"""Each check catches a planted fault, and passes the same kernel without it."""

import tracemalloc

import numpy as np
import pytest
import triton
import triton.language as tl

from gputensor.backends.cuda.emulator.runtime import EmulatedRuntime, interpret
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Access, Int, Launch, Operand
from gputensor.backends.cuda.plan import reads, writes
from gputensor.core.dtypes import f32
from gputensor.core.errors import DeviceError
from gputensor.core.layout import row_major
from tests.backends.cuda.emulator.emulation import run


def caught(pattern):
    return pytest.raises(DeviceError, match=pattern)


def floats(count):
    return np.arange(count, dtype=np.float32)


@triton.jit
def copy(source, target, count):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


@triton.jit
def store_at(target, offsets):
    tl.store(target + tl.load(offsets + tl.arange(0, 2)), 1)


def test_an_overrun_names_the_kernel_the_line_and_the_argument():
    memory = np.zeros(12, np.float32)
    with caught("kernel copy, program 1: out-of-bounds store at .* 10 of `target`") as error:
        run(copy, floats(11), memory[:10], 11, programs=2)
    line = copy.fn.__code__.co_firstlineno + 3
    assert f"{__file__}:{line}: tl.store(target + at" in str(error.value)
    assert memory[10] == 0
    with caught("out-of-bounds load .* `source`"):
        run(copy, floats(9), memory[:10], 10, programs=2)
    run(copy, floats(11), memory[:10], 10, programs=2)
    assert memory.tolist() == [*range(10), 0, 0]


@pytest.mark.parametrize(("dtype", "bad"), [("i1", -128), ("i2", -2), ("u1", 128)])
def test_padding_that_the_compiler_would_pack_wrongly(dtype, bad):
    @triton.jit
    def kernel(x, OTHER: tl.constexpr):
        at = tl.arange(0, 4)
        tl.store(x + at, tl.load(x + at, at < 2, OTHER))

    x = np.zeros(4, dtype)
    with caught("miscompile this `other`"):
        run(kernel, x, bad)
    run(kernel, x, np.iinfo(dtype).max)
    assert x[3] == np.iinfo(dtype).max


def test_an_error_in_a_helper_names_both_lines():
    @triton.jit
    def outer(x):
        copy(x, x + 1, 2)

    with caught(r"(?s)kernel outer.*copy\(x, x \+ 1, 2\).*tl.store\(target"):
        run(outer, floats(2))


def test_an_access_that_lands_in_another_argument():
    @triton.jit
    def kernel(pair, offset):
        tl.store(pair[0] + offset, 1)

    memory = floats(8)
    run(kernel, (memory[:4], memory[4:]), 3)
    for offset in (4, -1):
        with caught(r"out-of-bounds store .* `pair\[0\]`"):
            run(kernel, (memory[:4], memory[4:]), offset)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 2), (8, 1)),
        ((2, 3), (2, 9)),
        ((3, 2), (2, 3)),
        ((2, 4, 2), (10, 0, 1)),
        ((3, 2), (2, 2)),
    ],
)
def test_the_gaps_of_a_strided_operand(shape, strides):
    view = np.lib.stride_tricks.as_strided(floats(24), shape, [4 * s for s in strides])
    elements = set(view.ravel().tolist())
    for offset in range(1, 24):
        if offset in elements:
            run(store_at, view, np.array([0, offset]))
        else:
            with caught("out-of-bounds store"):
                run(store_at, view, np.array([0, offset]))


def test_a_pointer_chosen_from_two_arguments():
    @triton.jit
    def kernel(a, b, out, shift):
        at = tl.arange(0, 4)
        tl.store(out + at, tl.load(tl.where(at < 2, a + at, b + at - shift)))

    out = floats(4)
    run(kernel, floats(2) + 5, floats(2) + 7, out, 2)
    assert out.tolist() == [5, 6, 7, 8]
    with caught("out-of-bounds load .* `b`"):
        run(kernel, floats(2), floats(3)[:2], out, 1)


def test_a_pointer_made_from_an_int():
    @triton.jit
    def kernel(table, offset, other):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + offset, 9)

    target, decoy = floats(5)[:4], floats(5)[:4]
    table = np.array([target.ctypes.data], np.int64)
    run(kernel, table, 3, None, indirect=[decoy, target])
    assert target[3] == 9
    with caught(r"out-of-bounds store .* `indirect\[1\]`"):
        run(kernel, table, 4, None, indirect=[decoy, target])
    with caught("declares nothing `indirect`"):
        run(kernel, table, 3, target)


def test_declared_access():
    run(copy, floats(4), floats(4), 4, access={"source": Access.READ, "target": Access.WRITE})
    with caught("store through `target`, which is declared read-only"):
        run(copy, floats(4), floats(4), 4, access={"target": Access.READ})
    with caught("load through `source`, which is declared write-only"):
        run(copy, floats(4), floats(4), 4, access={"source": Access.WRITE})


@triton.jit
def touch(pointer, how: tl.constexpr):
    if how == "load":
        tl.load(pointer)
    elif how == "store":
        tl.store(pointer, 1)
    else:
        tl.atomic_add(pointer, 1)


TOUCHES = ("load", "store", "atomic")


@pytest.mark.parametrize("second", TOUCHES)
@pytest.mark.parametrize("first", TOUCHES)
def test_two_programs_at_one_address(first, second):
    @triton.jit
    def kernel(a, b, first: tl.constexpr, second: tl.constexpr):
        if tl.program_id(0) == 0:
            touch(a, first)
            tl.debug_barrier()
        else:
            touch(b, second)

    x = np.zeros(2, np.int32)
    run(kernel, x, x[1:], first, second, programs=2)
    if first == second != "store":
        run(kernel, x, x[:1], first, second, programs=2)
    else:
        with caught(f"race: this {second} through `b` meets another program's {first}"):
            run(kernel, x, x[:1], first, second, programs=2)


def test_a_programs_own_load_does_not_hide_an_earlier_programs():
    @triton.jit
    def kernel(x):
        value = tl.load(x)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            tl.store(x, value + 1)

    run(kernel, floats(1))
    with caught("another program's load"):
        run(kernel, floats(1), programs=2)


@pytest.mark.parametrize(
    ("first", "second"), [("store", "load"), ("store", "store"), ("load", "store")]
)
def test_two_lanes_at_one_address(first, second):
    @triton.jit
    def kernel(x, flip, barrier, first: tl.constexpr, second: tl.constexpr):
        at = tl.arange(0, 4)
        touch(x + at, first)
        if barrier:
            tl.debug_barrier()
        touch(x + (at ^ flip), second)

    run(kernel, floats(4), 0, 0, first, second)
    run(kernel, floats(4), 1, 1, first, second)
    with caught(f"this {second} through `x` meets another lane's {first}"):
        run(kernel, floats(4), 1, 0, first, second)


@pytest.mark.parametrize("stored", [0, 1])
def test_a_store_to_what_two_lanes_loaded(stored):
    @triton.jit
    def kernel(x, stride, stored):
        at = tl.arange(0, 2)
        tl.store(x + at * stride, tl.load(x + at * stride), mask=at == stored)

    run(kernel, floats(2), 1, stored)
    with caught("another lane's load"):
        run(kernel, floats(2), 0, stored)


def test_two_lanes_of_one_store():
    run(store_at, floats(2), np.array([1, 0]))
    with caught("two lanes of this store through `target`"):
        run(store_at, floats(2), np.array([1, 1]))


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_race_between_accesses_of_different_widths(size):
    @triton.jit
    def kernel(x, word, byte):
        if tl.program_id(0) == 0:
            tl.store(x + word, 1)
        else:
            tl.store(x.to(tl.pointer_type(tl.uint8)) + byte, 1)

    x, word = np.zeros(size, np.int32), size - 2
    for byte in (4 * word - 1, 4 * word + 4):
        run(kernel, x, word, byte, programs=2)
    with caught("another program's store"):
        run(kernel, x, word, 4 * word + 3, programs=2)


def test_a_few_rows_of_a_huge_operand_need_little_shadow():
    @triton.jit
    def kernel(x, period):
        row = (tl.program_id(0) % period).to(tl.int64)
        tl.store(x + row * (1 << 28) + tl.arange(0, 2048), 7)

    x = np.zeros(1 << 31, np.uint8)  # only the touched pages are ever mapped
    run(kernel, x, 8)
    tracemalloc.start()
    try:
        run(kernel, x, 8, programs=8)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes // 64
    assert x[:: 1 << 28].tolist() == [7] * 8
    with caught("program 7: race"):
        run(kernel, x, 7, programs=8)


def test_int32_overflow():
    @triton.jit
    def kernel(out, n, how: tl.constexpr):
        if how == "operator":
            tl.store(out, n * n)
        elif how == "function":
            tl.store(out, tl.mul(n, n))
        elif how == "wide":
            tl.store(out, n.to(tl.int64) * n)
        elif how == "wrap":
            tl.store(out, tl.mul(n, n, sanitize_overflow=False))
        else:
            tl.store(out, n.to(tl.int8) * n.to(tl.int8))

    out, n = np.zeros(1, np.int64), 2**16 + 20
    for how, expected in (("wide", n * n), ("wrap", n * n - 2**32), ("narrow", 400 - 512)):
        run(kernel, out, n, how)
        assert out[0] == expected
    for how in ("operator", "function"):
        run(kernel, out, 46340, how)
        with caught(f"int32 overflow: multiply gives {46341**2}"):
            run(kernel, out, 46341, how)


def test_a_false_multiple_in_an_argument():
    run(copy, floats(8), floats(8), Int(8, multiple_of=8))
    with caught("false hint: `count` is 8, no multiple of 16"):
        run(copy, floats(8), floats(8), Int(8, multiple_of=16))


@pytest.mark.parametrize(
    ("hint", "true", "false"),
    [
        ("multiple_of", [4, 5, 8, 9], [4, 5, 7, 8]),
        ("max_contiguous", [3, 4, 9, 10], [3, 4, 9, 11]),
        ("max_constancy", [3, 3, 9, 9], [3, 3, 9, 10]),
    ],
)
def test_a_false_hint_in_a_kernel(hint, true, false):
    @triton.jit
    def kernel(x, hint: tl.constexpr):
        getattr(tl, hint)(tl.load(x + tl.arange(0, 4)), 2)

    run(kernel, np.array(true), hint)
    with caught(f"false hint: tl.{hint}"):
        run(kernel, np.array(false), hint)


def test_a_pointers_multiple_counts_bytes():
    @triton.jit
    def kernel(x, offset):
        tl.multiple_of(x + offset + tl.arange(0, 4), 16)

    memory, _ = EmulatedRuntime(KNOWN_GPUS["h100"]).allocate(64)
    run(kernel, memory.view(np.float32), 4)
    with caught("false hint: .* `x`"):
        run(kernel, memory.view(np.float32), 2)


def test_atomics_are_bounded_and_never_float():
    @triton.jit
    def kernel(x, offset):
        tl.atomic_max(x + offset, 1)

    run(kernel, np.zeros(1, np.int32), 0)
    with caught("out-of-bounds atomic"):
        run(kernel, np.zeros(1, np.int32), 1)
    with caught("float atomic through `x`"):
        run(kernel, floats(1), 0)


def copy_launch():
    source, target = (Operand(slot, f32, row_major((4,)), True) for slot in range(2))
    return Launch(copy, 1, (reads(source), writes(target), Int(4)))


def test_an_operand_that_is_falsely_aligned():
    _memory, address = EmulatedRuntime(KNOWN_GPUS["h100"]).allocate(64)
    interpret(copy_launch(), [address, address + 16], [])
    with caught("false hint: `target` is not aligned"):
        interpret(copy_launch(), [address, address + 20], [])


def test_memory_is_aligned_poisoned_and_unusable_once_dropped():
    runtime = EmulatedRuntime(KNOWN_GPUS["h100"])
    launcher = runtime.prepare(copy_launch())
    (source, source_address), (target, target_address) = runtime.allocate(16), runtime.allocate(16)
    assert source_address % 512 == target_address % 512 == 0
    assert np.isnan(runtime.download(target, 0, 16).view(np.float32)).all()
    runtime.upload(source, floats(4).view(np.uint8))
    launcher([source_address, target_address], [])
    assert runtime.download(target, 4, 8).view(np.float32).tolist() == [1, 2]
    with caught("`target` .* runs past its allocation"):
        launcher([source_address, target_address + 16], [])

    del source
    _successor = runtime.allocate(16)
    with caught("`source` is in freed memory"):
        launcher([source_address, target_address], [])
    assert runtime.cached_bytes() > 0
    runtime.empty_cache()
    assert runtime.cached_bytes() == 0


def test_a_sum_that_overflows_int32():
    @triton.jit
    def kernel(x):
        tl.sum(tl.load(x + tl.arange(0, 4)))

    run(kernel, np.full(4, 2**29 - 1, np.int32))
    with caught("int32 overflow"):
        run(kernel, np.full(4, 2**29, np.int32))


def test_a_gather_outside_its_block():
    @triton.jit
    def kernel(shift):
        tl.gather(tl.arange(0, 4), tl.arange(0, 2) + shift, 0)

    run(kernel, 2)
    for shift in (-1, 3):
        with caught("out-of-bounds index in tl.gather"):
            run(kernel, shift)


def test_assumptions_and_assertions():
    @triton.jit
    def kernel(assumed, asserted):
        tl.assume(assumed > 0)
        tl.device_assert(tl.arange(0, 2) < asserted, "too small")

    run(kernel, 1, 2)
    with caught("false hint: .*tl.assume"):
        run(kernel, 0, 2)
    with caught("too small"):
        run(kernel, 1, 1)
