"""Pieces that kernels of every family share."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """A loaded value in the type that it is computed in: f32 for the halves."""
    if x.dtype == tl.float16 or x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return x


@triton.jit
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """2**x, but 0 for an f32 denormal: one instruction, where `tl.exp2` takes four."""
    if x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )
    else:
        return tl.exp2(x)


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp`, for shares of a total that is at least 1."""
    return quick_exp2(x * LOG2_E) if x.dtype == tl.float32 else tl.exp(x)


@triton.jit
def pick(arguments: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`arguments[index]`, for an index that is known only at run time."""
    chosen = arguments[0]
    for place in tl.static_range(1, len(arguments)):
        chosen = tl.where(index == place, arguments[place], chosen)
    return chosen


@triton.jit
def strided_offset(position: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The element offset of a row-major position. `sizes[0]` is not used."""
    offset = position * 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += position % sizes[dim] * strides[dim]
        position = position // sizes[dim]
    return offset + position * strides[0]


@triton.jit
def report_fault(
    record: tl.tensor, site: tl.tensor, failed: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    """If a lane has failed, and nothing had before, store the site and that lane's two details.

    `failed` is a block of any rank. The details are Ints that broadcast to it.
    """
    if tl.max(failed.to(tl.int32)) != 0:
        lowest = tl.full((), -(2**63), tl.int64)
        chosen = tl.max(tl.where(failed, first.to(tl.int64), lowest))
        failed = failed & (first.to(tl.int64) == chosen)
        other = tl.max(tl.where(failed, second.to(tl.int64), lowest))
        if tl.atomic_cas(record, tl.full((), 0, tl.int64), site.to(tl.int64)) == 0:
            tl.store(record + 1, chosen)
            tl.store(record + 2, other)


@triton.jit
def locate_tile(sizes: tl.tuple, SHAPE: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """This program's (matrix, rows, columns) in a stack of matrices, and which elements exist."""
    program = tl.program_id(0).to(INDEX)
    rows, columns = sizes[len(sizes) - 2], sizes[len(sizes) - 1]
    down, along = tl.cdiv(rows, SHAPE[0]), tl.cdiv(columns, SHAPE[1])
    row = program // along % down * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    column = program % along * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
    return (program // along // down, row, column), (row < rows) & (column < columns)


@triton.jit
def tile_offsets(place: tl.tuple, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    matrix, row, column = place
    offsets = row * strides[len(sizes) - 2] + column * strides[len(sizes) - 1]
    for dim in tl.static_range(len(sizes) - 3, -1, -1):
        offsets += matrix % sizes[dim] * strides[dim]
        matrix = matrix // sizes[dim]
    return offsets
