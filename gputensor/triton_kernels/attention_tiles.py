"""What attention's kernels share: tiles of heads, and the scores of a block of queries and keys.

A tensor is (pointer, its four strides, the size of its last dim). A `place` in one is (batch, head,
first row, number of rows). `sizes` is (batches, heads, heads in a group, queries, keys).

Each kernel walks in one loop, so that its loads' pipeline fills only once. Work that few tiles need
is in branches of that loop, which all threads take or skip together. Each loop stands under an
`if`: where one may be empty, ptxas sometimes makes every product in it wait for the last.
Each counts from 0: Triton does not pipeline a loop whose start comes out of another loop.

A walk runs from the first tile that holds a visible key to the last. Its ends are found on the
device, from the causal offset, the `window`, the padding, and the documents' `starts`, which are
(pointer, batch stride, query stride). With a `slope`, the products go through a soft cap.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gputensor.triton_kernels import quick_math
from gputensor.triton_kernels.common import LOG2_E
from gputensor.triton_kernels.dropout import kept_bits, spread_flags

SCANNED = tl.constexpr(1024)  # elements in one step of a search that comes before a walk


@dataclass(frozen=True)
class Form:
    """All that is fixed when a kernel is compiled.

    Heads wider than a tile are `sliced`: a program then owns one slice of its result's columns, and
    walks over all the slices for each product of rows. If `packed`, the queries of a "head" are
    really the heads of a group, at one position, so that they share each tile of keys and values.
    A mask `by_key` is the same for all queries. One that is Bool too is `padding`, and must be the
    same for all heads. Queries are `bounded` if a window or a document hides earlier keys.
    """

    queries: int
    keys: int
    key_width: int
    value_width: int
    sliced: bool
    causal: bool
    bounded: bool
    grouped: bool
    packed: bool
    additive: bool
    by_key: bool
    padding: bool
    half: bool
    precision: str
    compute: Any
    index: Any


@triton.jit
def load_tile(
    x: tl.tuple, place: tl.tuple, first_column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Zero outside the tensor."""
    address, inside = locate(x, place, first_column, ROWS, COLUMNS)
    return tl.load(address, inside, 0)


@triton.jit
def store_tile(x: tl.tuple, place: tl.tuple, first_column: tl.tensor, tile: tl.tensor) -> None:
    address, inside = locate(x, place, first_column, tile.shape[0], tile.shape[1])
    tl.store(address, tile, inside)


@triton.jit
def locate(
    x: tl.tuple, place: tl.tuple, first_column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    batch, head, first, rows = place
    row = tl.arange(0, ROWS).to(batch.dtype)[:, None]
    column = first_column + tl.arange(0, COLUMNS).to(batch.dtype)[None, :]
    # The offsets within a tile are the same at every step, and only its corner moves.
    corner = x[0] + (batch * x[1] + head * x[2] + first * x[3])
    offsets = row * x[3] + column * x[4]
    if offsets.dtype == tl.int32:
        offsets = offsets.to(tl.uint32)  # a sign would take a second register for each address
    return corner + offsets, (row < rows - first) & (column < x[5])


@triton.jit
def load_row(address: tl.tensor, inside: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A tile whose rows all hold what these addresses do. `inside` may be None.

    A load with fewer elements than threads is repeated in each thread that uses an element. This
    one has a copy for each warp's 16 rows, which a thread fetches with one instruction.
    """
    COPIES: tl.constexpr = ROWS // 16
    address = tl.broadcast_to(address[None, :], (COPIES, address.shape[0]))
    copies = tl.load(address) if inside is None else tl.load(address, inside[None, :], 0)
    tile = tl.broadcast_to(copies[:, None, :], (COPIES, 16, copies.shape[1]))
    return tl.reshape(tile, (ROWS, copies.shape[1]))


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
def window_shift(
    offset: tl.tensor, window: tl.tensor, sizes: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    """The first key of a query's window, less the query's number."""
    queries, keys = sizes[3].to(FORM.index), sizes[4].to(FORM.index)
    if offset.dtype.is_ptr():
        given = tl.load(offset).to(tl.int64)
    else:
        given = offset
    shift = tl.maximum(given, -queries) - window + 1
    return tl.minimum(tl.maximum(shift, -queries), keys).to(FORM.index)


@triton.jit
def first_keys(
    offset: tl.tensor,
    window: tl.tensor,
    starts: tl.tuple,
    place: tl.tuple,
    sizes: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The first key that each query of a block sees, then the least and the greatest of those."""
    if FORM.bounded:
        batch, _head, first, queries = place
        last = 0 if FORM.packed else queries - 1  # which stands in for the rows past the end
        query = tl.minimum(first + tl.arange(0, FORM.queries), last)
        if window is not None:
            shift = window_shift(offset, window, sizes, FORM)
            firsts = tl.maximum(query + shift, 0)
            least = tl.maximum(tl.minimum(first, last) + shift, 0)
            greatest = tl.minimum(first + FORM.queries - 1, last) + shift
        if starts is not None:
            given = tl.load(starts[0] + (batch * starts[1] + query * starts[2])).to(tl.int64)
            own = tl.minimum(tl.maximum(given, 0), sizes[4]).to(FORM.index)
            firsts = own if window is None else tl.maximum(own, firsts)
            least, greatest = tl.min(firsts, 0), tl.max(firsts, 0)
        return firsts, least, greatest
    else:
        return 0, 0, 0


@triton.jit
def without_padding(
    mask: tl.tuple, batch: tl.tensor, start: tl.tensor, stop: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """A walk's ends, less the blocks of padding there, then its first and last padded keys."""
    if FORM.padding:
        first_seen = tl.full((SCANNED,), stop, FORM.index)
        last_seen = tl.full((SCANNED,), -1, FORM.index)
        first_padded, last_padded = first_seen, last_seen
        for first_key in range(start, stop, SCANNED):
            key = first_key + tl.arange(0, SCANNED)
            flags = tl.load(mask[0] + (batch * mask[1] + key * mask[4]), key < stop, 0)
            seen, padded = flags != 0, (flags == 0) & (key < stop)
            first_seen = tl.where(seen, tl.minimum(first_seen, key), first_seen)
            first_padded = tl.where(padded, tl.minimum(first_padded, key), first_padded)
            last_seen = tl.where(seen, key, last_seen)
            last_padded = tl.where(padded, key, last_padded)
        start, stop = tl.min(first_seen, 0) // FORM.keys * FORM.keys, tl.max(last_seen, 0) + 1
        return start, stop, tl.min(first_padded, 0), tl.max(last_padded, 0)
    else:
        return start, stop, stop, -1


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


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
def capped(products: tl.tensor, slope: tl.tensor) -> tl.tensor:
    if slope is None:
        return products
    elif products.dtype == tl.float32:
        return quick_math.tanh(products * slope)
    else:
        return libdevice.tanh(products * slope)


@triton.jit
def masked_scores(
    products: tl.tensor,
    mask: tl.tuple,
    place: tl.tuple,
    first_key: tl.tensor,
    limits: tl.tuple,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A (queries, keys) block with -inf where a key is hidden."""
    shift, seen, edge, first_padded, last_padded, firsts, latest_first = limits
    scores = products
    if mask is not None:
        if not FORM.padding or (first_padded < first_key + FORM.keys and first_key <= last_padded):
            if FORM.by_key:
                address, inside = locate_keys(mask, place, first_key, FORM)
                entries = load_row(address, inside, FORM.queries)
            else:
                entries = load_mask(mask, place, first_key, FORM)
            scores = apply_mask(scores, entries, scale, FORM)
    if first_key >= edge:
        last = seen - 1
        if FORM.causal:
            last = tl.minimum(place[2] + shift + tl.arange(0, FORM.queries)[:, None], last)
        scores = tl.where(columns_up_to(last - first_key, FORM.keys), scores, -float("inf"))
    if FORM.bounded and first_key < latest_first:
        hidden = columns_up_to(firsts[:, None] - 1 - first_key, FORM.keys)
        scores = tl.where(hidden, -float("inf"), scores)
    return scores


@triton.jit
def chained(scores: tl.tensor, products: tl.tensor) -> tl.tensor:
    """The scores, at no cost. Triton lays out two products alike only if it sees that one feeds
    the other, and it does not see through a branch. The scores would go through shared memory.
    """
    return tl.where(tl.program_id(0) >= 0, scores, products)


@triton.jit
def load_mask(
    mask: tl.tuple, place: tl.tuple, first_key: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """A (queries, keys) block. A u32 holds four Bools, which are tested where they lie."""
    if mask[0].dtype.element_ty == tl.uint32:
        words = load_tile(mask, place, first_key // 4, FORM.queries, FORM.keys // 4)
        return spread_flags(words, 4, 8)
    else:
        return load_tile(mask, place, first_key, FORM.queries, FORM.keys)


@triton.jit
def locate_keys(
    mask: tl.tuple, place: tl.tuple, first_key: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The addresses of a block's entries in a mask by key, and which exist."""
    key = first_key + tl.arange(0, FORM.keys)
    return mask[0] + (place[0] * mask[1] + place[1] * mask[2]) + key * mask[4], key < mask[5]


@triton.jit
def apply_mask(
    products: tl.tensor, entries: tl.tensor, scale: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    if FORM.additive:
        return products * scale + entries.to(FORM.compute)
    else:
        return select(entries.to(tl.uint32), products, -float("inf"))


@triton.jit
def columns_up_to(last: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """column <= last. Beside tensor cores only bits 1 and 2 of a column depend on the thread."""
    column = tl.arange(0, COLUMNS)[None, :]
    return (column & ~6) <= last - (column & 6)  # so the left is a constant, and takes no register


@triton.jit
def log2_scale(scale: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """What turns a score into log2 of its weight. With an additive mask it is scaled already."""
    factor = tl.full((), LOG2_E, FORM.compute)
    return factor if FORM.additive else factor * scale


@triton.jit
def row_numbers(place: tl.tuple, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A block of queries' row-major numbers in (batches, heads, queries), and which exist."""
    batch, head, first, queries = place
    query = first + tl.arange(0, FORM.queries)
    return (batch * sizes[1] + head) * queries + query, query < queries


@triton.jit
def read_dropout(dropout: tl.tuple) -> tl.tuple:
    """(rng_key, threshold, gain), with the rng_key loaded before a loop."""
    return (tl.load(dropout[0]), tl.load(dropout[0] + 1)), dropout[1], dropout[2]


@triton.jit
def select(flags: tl.tensor, x: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """x where a u32 is not 0. Given `tl.where`, LLVM moves flags or halves in and out of words."""
    if x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.f32 $0, $2, $3, p; }",
            "=f,r,f,f",
            [flags, x, tl.full((), other, x.dtype)],
            x.dtype,
            True,
            1,
        )
    else:
        return tl.where(flags != 0, x, other)


@triton.jit
def kept_words(
    dropout: tl.tuple, place: tl.tuple, first_key: tl.tensor, sizes: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    """A block's (queries, keys / 16) words of flags. `dropout` is from `read_dropout`."""
    row = row_numbers(place, sizes, FORM)[0].to(tl.int64)
    block = row[:, None] * tl.cdiv(sizes[4], 16) + tl.arange(0, FORM.keys // 16)[None, :]
    return kept_bits(dropout[0], block + first_key // 16, dropout[1])
