"""What attention's kernels share: tiles of heads, and the scores of a block of queries and keys.

A tensor is (pointer, its four strides, the size of its last dim). A `place` in one is (batch, head,
first row, number of rows). `sizes` is (batches, heads, heads in a group, queries, keys).
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from gputensor.triton_kernels.common import LOG2_E
from gputensor.triton_kernels.dropout import kept_mask


@dataclass(frozen=True)
class Form:
    """All that is fixed when a kernel is compiled.

    Heads wider than a tile are `sliced`: a program then owns one slice of its result's columns, and
    walks over all the slices for each product of rows. If `packed`, the queries of a "head" are
    really the heads of a group, at one position, so that they share each tile of keys and values.
    """

    queries: int
    keys: int
    key_width: int
    value_width: int
    sliced: bool
    causal: bool
    packed: bool
    additive: bool
    precision: str
    compute: Any
    index: Any


@triton.jit
def load_tile(
    x: tl.tuple,
    place: tl.tuple,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EDGE: tl.constexpr = True,
) -> tl.tensor:
    """Zero outside the tensor. Only a tile at the EDGE may reach past the last row."""
    address, row_inside, column_inside = _locate(x, place, first_column, ROWS, COLUMNS)
    if EDGE:
        return tl.load(address, row_inside & column_inside, 0)
    else:
        return tl.load(address, column_inside, 0)


@triton.jit
def store_tile(x: tl.tuple, place: tl.tuple, first_column: tl.tensor, tile: tl.tensor) -> None:
    address, row_inside, column_inside = _locate(
        x, place, first_column, tile.shape[0], tile.shape[1]
    )
    tl.store(address, tile, row_inside & column_inside)


@triton.jit
def _locate(
    x: tl.tuple, place: tl.tuple, first_column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    batch, head, first, rows = place
    row = tl.arange(0, ROWS).to(batch.dtype)[:, None]
    column = first_column + tl.arange(0, COLUMNS).to(batch.dtype)[None, :]
    # The offsets within a tile are the same at every step, and only its corner moves.
    corner = x[0] + (batch * x[1] + head * x[2] + first * x[3])
    return corner + (row * x[3] + column * x[4]), row < rows - first, column < x[5]


@triton.jit
def split_program(slices: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """This program's number among those of its slice, and the slice's first column."""
    program = tl.program_id(0).to(FORM.index)
    if FORM.sliced:
        return program // slices, program % slices * FORM.key_width
    else:
        return program, 0


@triton.jit
def schedule(
    program: tl.tensor, heads: tl.tensor, blocks: tl.tensor, together: tl.tensor
) -> tl.tuple:
    """This program's head, counted over all batches, and its turn among that head's blocks.

    Heads take their turns `together`. With the longest causal walks first, the launch then ends on
    short ones, and the heads that are in progress still fit the L2 cache.
    """
    first_head = program // blocks // together * together
    count = tl.minimum(together, heads - first_head)
    program -= first_head * blocks
    return first_head + program % count, program // count


@triton.jit
def causal_limits(offset: tl.tensor, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The offset as a number, and how many keys some query sees."""
    queries, keys = sizes[3].to(FORM.index), sizes[4].to(FORM.index)
    if FORM.causal:
        if offset.dtype.is_ptr():
            stored = tl.load(offset).to(tl.int64)
            shift = tl.minimum(tl.maximum(stored, -queries), keys).to(FORM.index)
        else:
            shift = offset.to(FORM.index)
        if FORM.packed:
            return keys, tl.minimum(tl.maximum(shift + 1, 0), keys)
        else:
            return shift, tl.minimum(queries + shift, keys)
    else:
        return keys, keys


@triton.jit
def key_range(first: tl.tensor, shift: tl.tensor, seen: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """For a block of queries: where the key blocks that all see end, and where those of any do."""
    by_all = tl.minimum(tl.maximum(first + shift + 1, 0), seen)
    by_any = tl.minimum(tl.maximum(first + shift + FORM.queries, 0), seen)
    if not FORM.causal:
        by_all, by_any = seen, seen
    return by_all // FORM.keys * FORM.keys, by_any


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision=FORM.precision, out_dtype=FORM.compute)


@triton.jit
def row_products(
    a_tile: tl.tensor,
    b_tile: tl.tensor,
    a: tl.tuple,
    a_place: tl.tuple,
    b: tl.tuple,
    b_place: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Each row of a tile times each row of another, over the whole head."""
    total = tl.full((a_tile.shape[0], b_tile.shape[0]), 0, FORM.compute)
    if FORM.sliced:
        for column in range(0, a[5], FORM.key_width):
            a_slice = load_tile(a, a_place, column, a_tile.shape[0], FORM.key_width)
            b_slice = load_tile(b, b_place, column, b_tile.shape[0], FORM.key_width)
            total = multiply_add(a_slice, tl.trans(b_slice), total, FORM)
    else:
        total = multiply_add(a_tile, tl.trans(b_tile), total, FORM)
    return total


@triton.jit
def masked_scores(
    products: tl.tensor,
    mask: tl.tuple,
    place: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    shift: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    EDGE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """-inf where a key is hidden. `query` and `key` broadcast to the block, either way round."""
    scores = products
    if mask is not None:
        address = mask[0] + (place[0] * mask[1] + place[1] * mask[2])
        inside = (query < place[3]) & (key < mask[5])
        entries = tl.load(address + (query * mask[3] + key * mask[4]), inside, 0)
        if FORM.additive:
            scores = scores * scale + entries.to(FORM.compute)
        else:
            scores = tl.where(entries != 0, scores, -float("inf"))
    if EDGE:
        if FORM.causal:
            scores = tl.where(key <= tl.minimum(query + shift, seen - 1), scores, -float("inf"))
        else:
            scores = tl.where(key < seen, scores, -float("inf"))
    return scores


@triton.jit
def exponent(score: tl.tensor, peak: tl.tensor, scale: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """log2 of a score's weight beside the peak's.

    Subtracting before scaling keeps the peak's own exponent exactly 0, however large the scores,
    and keeps a mask of the least finite number from overflowing.
    """
    factor = tl.full((), LOG2_E, FORM.compute)
    if not FORM.additive:
        factor *= scale
    return (score - peak) * factor


@triton.jit
def row_numbers(place: tl.tuple, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A block of queries' row-major numbers in (batches, heads, queries), and which exist."""
    batch, head, first, queries = place
    query = first + tl.arange(0, FORM.queries)
    return (batch * sizes[1] + head) * queries + query, query < queries


@triton.jit
def kept_weights(
    dropout: tl.tuple, row: tl.tensor, first_key: tl.tensor, sizes: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    """The (queries, keys) mask of a block. `dropout` is (ticket, threshold, gain)."""
    row_start = row.to(tl.int64) * tl.cdiv(sizes[4], 16) + first_key // 16
    blocks = row_start[:, None] + tl.arange(0, FORM.keys // 16)[None, :]
    return kept_mask(dropout[0], blocks, dropout[1])
