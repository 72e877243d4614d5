"""Small kernels, and launches of them, for testing the runtimes apart from any op."""

import triton
import triton.language as tl

from gputensor.backends.cuda.launch import CallScalar, Const, Launch, Operand
from gputensor.backends.cuda.plan import hinted, reads, updates, writes
from gputensor.core.dtypes import bf16, f32
from gputensor.core.layout import Layout, row_major


@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count, other=0) * factor, at < count)


@triton.jit
def matmul(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        left = tl.load(a + rows * depth + start + inner[None, :])
        total = tl.dot(left, tl.load(b + (start + inner[:, None]) * N + columns), total)
    tl.store(c + rows * N + columns, total)


@triton.jit
def floor_of_quadratic(x):
    value = tl.load(x)
    tl.store(x, tl.floor(value * value + 0.5))


@triton.jit
def store_each(targets, values):
    for i in tl.static_range(len(values)):
        tl.store(targets[i], values[i])


@triton.jit
def accumulate(total):
    at = tl.arange(0, 1024)
    tl.atomic_add(total + at, at.to(total.dtype.element_ty))


def vector(slot, count, dtype=f32, offset=0):
    return Operand(slot, dtype, Layout((count,), (1,), offset), True)


def scale_launch(count, block=1024, offset=0, dtype=f32):
    """Slot 1 becomes slot 0, from `offset` on, times scalar 0."""
    source, target = vector(0, count, dtype, offset), vector(1, count, dtype)
    arguments = (reads(source), writes(target), hinted(count), CallScalar(0, dtype), Const(block))
    return Launch(scale, -(-count // block), arguments)


def matmul_launch(m=128, n=128, k=64, depth=256, warps=8, stages=3):
    a = Operand(0, bf16, row_major((m, depth)), True)
    b = Operand(1, bf16, row_major((depth, n)), True)
    c = Operand(2, f32, row_major((m, n)), True)
    arguments = (reads(a), reads(b), writes(c), hinted(depth), Const(m), Const(n), Const(k))
    return Launch(matmul, 1, arguments, warps, stages)


def floor_launch():
    return Launch(floor_of_quadratic, 1, (updates(vector(0, 1)),))


def put(runtime, values):
    """A new array that holds these values, and its address."""
    array, address = runtime.allocate(values.nbytes)
    runtime.upload(array, values.reshape(-1).view("u1"))
    return array, address


def fetch(runtime, array, dtype="f4"):
    return runtime.download(array, 0, array.nbytes).view(dtype)


def scaled(runtime, launcher, values, factor):
    """Queue a prepared `scale_launch`, and free its source before it has run."""
    (_source, source_address), (target, address) = (
        put(runtime, values),
        runtime.allocate(values.nbytes),
    )
    launcher([source_address, address], [factor])
    return target
