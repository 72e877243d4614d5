"""The emulator runs tensor descriptors, and stops at each fault that is planted here."""

from dataclasses import replace

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

from gputensor.backends.cuda.emulator.memory import Heap
from gputensor.backends.cuda.emulator.runtime import interpret
from gputensor.backends.cuda.emulator.values import KernelError
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Access, Operand
from gputensor.backends.cuda.plan import Plan, reads, writes
from gputensor.core.dtypes import f32
from gputensor.core.layout import row_major
from tests.backends.cuda.emulator.emulation import run


@triton.jit
def move(x, out, shape, stride, source, target, PADDING: tl.constexpr):
    blocks = tl.make_tensor_descriptor(x, [shape[0], shape[1]], [stride, 1], [4, 4], PADDING)
    targets = tl.make_tensor_descriptor(out, [shape[0], shape[1]], [stride, 1], [4, 4])
    targets.store([target[0], target[1]], blocks.load([source[0], source[1]]))


def numbers(rows=6, columns=8):
    return np.arange(1, 1 + rows * columns, dtype=np.float32).reshape(rows, columns)


def moved(x, out, shape=(6, 8), stride=8, source=(0, 0), target=(0, 0), padding="zero", **launch):
    run(move, x, out, shape, stride, source, target, padding, **{"descriptors": 2} | launch)
    return out


@pytest.mark.parametrize(("padding", "fill"), [("zero", 0), ("nan", np.nan)])
@pytest.mark.parametrize("source", [(0, 4), (-1, 0), (3, 4), (1, -4), (8, 0)])
def test_a_load_is_padded_on_every_side(source, padding, fill):
    out = moved(numbers(), np.zeros((6, 8), np.float32), source=source, padding=padding)
    row, column = (start + 8 for start in source)
    expected = np.pad(numbers(), 8, constant_values=fill)[row : row + 4, column : column + 4]
    assert_array_equal(out, np.pad(expected, ((0, 2), (0, 4))))


def test_a_store_is_clipped():
    out = moved(numbers(), np.zeros((6, 8), np.float32), target=(4, 4))
    assert_array_equal(out, np.pad(numbers()[:2, :4], ((4, 0), (4, 0))))


def test_a_ragged_row_is_loaded_exactly_and_stored_to_a_whole_16_bytes():
    out = moved(numbers()[:, :6], -numbers(), (6, 6), source=(0, 4), target=(0, 4))
    assert_array_equal(out[0], [-1, -2, -3, -4, 5, 6, 0, 0])
    with pytest.raises(KernelError, match=r"out-of-bounds store .* `out`.* whole 16 bytes"):
        moved(numbers(), numbers()[:, :6], (6, 6), target=(0, 4))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"x": numbers(7).ravel()[1:]}, "`x` does not start at a multiple of 16 bytes"),
        ({"stride": 6}, "stride of 24 bytes"),
        ({"stride": -8}, "stride of -32 bytes"),
        ({"stride": 2**38}, f"stride of {2**40} bytes"),
        ({"shape": (0, 8)}, "each size must be positive"),
        ({"source": (0, 2)}, r"`x` starts at \[0, 2\]"),
        ({"target": (0, 1)}, r"`out` starts at \[0, 1\]"),
        ({"target": (-1, 0)}, "before the tensor"),
        ({"shape": (7, 8), "source": (4, 0)}, "out-of-bounds load at element offset 48 of `x`"),
        ({"shape": (7, 8), "target": (4, 0)}, "out-of-bounds store at element offset 48 of `out`"),
        ({"x": numbers()[:, :4], "source": (0, 4)}, "out-of-bounds load at element offset 4 of"),
        ({"access": {"out": Access.READ}}, "declared read-only"),
        ({"programs": 2}, "program 1: race: this store through `out` meets another program's"),
        ({"descriptors": 0}, "no scratch"),
    ],
)
def test_a_broken_rule_names_itself_and_the_line(fault, message):
    with pytest.raises(KernelError, match=message) as raised:
        moved(**{"x": numbers(), "out": numbers()} | fault)
    assert "test_descriptors.py:" in str(raised.value)


@triton.jit
def in_turn(x, FIRST: tl.constexpr, SECOND: tl.constexpr):
    blocks = tl.make_tensor_descriptor(x, [4], [1], [4])
    touch(x, blocks, FIRST)
    if FIRST != "load":
        tl.debug_barrier()
    touch(x, blocks, SECOND)


@triton.jit
def touch(x, blocks, HOW: tl.constexpr):
    if HOW == "load":
        tl.load(x + 3 - tl.arange(0, 4))
    elif HOW == "store":
        tl.store(x + tl.arange(0, 4), 1)
    elif HOW == "tma load":
        blocks.load([0])
    elif HOW == "tma add":
        blocks.atomic_add([0], tl.full((4,), 2, x.dtype.element_ty))
    else:
        blocks.store([0], tl.full((4,), 2, x.dtype.element_ty))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("tma store", second) for second in ("load", "store", "tma load", "tma store")),
        ("store", "tma load"),
        ("store", "tma store"),
    ],
)
def test_no_barrier_orders_the_tma_after_a_store_or_anything_after_its_own(first, second):
    with pytest.raises(KernelError, match=r"race: .*descriptor's"):
        run(in_turn, np.zeros(4, np.float32), first, second, descriptors=1)


@pytest.mark.parametrize("first", ["load", "tma load"])
def test_what_was_loaded_may_be_stored_in_place(first):
    run(in_turn, x := np.zeros(4, np.float32), first, "tma store", descriptors=1)
    assert_array_equal(x, [2] * 4)


def test_only_ints_are_added_atomically():
    run(in_turn, x := np.ones(4, np.int32), "tma add", "tma add", descriptors=1, programs=2)
    assert_array_equal(x, [9] * 4)
    with pytest.raises(KernelError, match="float atomic"):
        run(in_turn, np.ones(4, np.float32), "tma add", "tma add", descriptors=1)


@pytest.mark.parametrize(
    ("start", "message"), [(512 + 64, "not aligned to 128"), (256, "overlaps `out`"), (896, "past")]
)
def test_scratch_must_be_aligned_live_and_its_own(start, message):
    x, plan, heap = Operand(0, f32, row_major((6, 8)), True), Plan(KNOWN_GPUS["h100"], 2), Heap()
    places = {"shape": (6, 8), "stride": 8, "source": (0, 0), "target": (0, 0), "PADDING": "zero"}
    plan.launch(move, 1, descriptors=2, x=reads(x), out=writes(replace(x, slot=1)), **places)
    memory, base = heap.allocate(1024)
    memory[:] = 0

    interpret(plan.launches[0], [base, base + 256, 0, base + 512], (), heap.holds)
    assert memory[512:768].all() and not memory[768:].any()
    with pytest.raises(KernelError, match=message):
        interpret(plan.launches[0], [base, base + 256, 0, base + start], (), heap.holds)
