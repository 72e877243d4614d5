"""Flash attention: a program holds a block of queries, and walks over the keys that they see.

The scores never leave the registers. Tensors, sizes and the blocks that are skipped are
as in `attention_tiles`.

A key's weight is exp(score - peak), and softmax is the same whatever the peak. It is usually the
row's greatest score so far, and the sums are rescaled when that rises. But bf16 has the range of
f32, so there a first walk takes 0 as the peak, which needs no maximum, subtraction or rescaling.
That holds for rows whose greatest scaled score is from about -40 to 75. Any other row takes a
second walk. For backward, `peaks` gets the peak and `log_totals` log2 of the sum of weights.

Decoding has too few queries to fill a GPU, so there `splits` programs share a row's keys. Each
writes its raw sums as a batch of its own, and `merge_splits` joins them.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.attention_tiles import (
    any_of,
    capped,
    causal_limits,
    chained,
    first_keys,
    kept_words,
    key_range,
    load_tile,
    locate,
    log2_scale,
    masked_scores,
    multiply_add,
    read_dropout,
    row_numbers,
    row_products,
    schedule,
    select,
    split_program,
    store_tile,
    without_padding,
)
from gputensor.triton_kernels.common import quick_exp2
from gputensor.triton_kernels.dropout import spread_flags


@triton.jit
def attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    offset: tl.tensor,
    window: tl.tensor,
    starts: tl.tuple,
    slope: tl.tensor,
    dropout: tl.tuple,
    out: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    sizes: tl.tuple,
    slices: tl.tensor,
    together: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    ZERO_PEAK_FIRST: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    batches, heads, group, queries, _keys = sizes
    program, column = split_program(slices, FORM)
    blocks = tl.cdiv(queries, FORM.queries)
    all_heads = batches * heads * (1 if splits is None else splits)
    number, turn = schedule(program, all_heads, blocks, together)
    out_batch, head, first = number // heads, number % heads, (blocks - 1 - turn) * FORM.queries
    batch = out_batch if splits is None else out_batch % batches
    place, out_place = (batch, head, first, queries), (out_batch, head, first, queries)

    shift, seen = causal_limits(offset, sizes, FORM)
    edge, stop = key_range(first, shift, seen, FORM)
    firsts, earliest_first, latest_first = first_keys(offset, window, starts, place, sizes, FORM)
    start = earliest_first // FORM.keys * FORM.keys
    if splits is not None:
        share = tl.cdiv(tl.maximum(stop - start, 0), splits * FORM.keys) * FORM.keys
        start += out_batch // batches * share
        stop = tl.minimum(start + share, stop)

    q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
    start, stop, first_padded, last_padded = without_padding(mask, batch, start, stop, FORM)
    limits = shift, seen, edge, first_padded, last_padded, firsts, latest_first
    walk = q_tile, place, head // group, column, start, stop, limits
    sums, peak, total = _walk(
        q, k, v, mask, dropout, sizes, slope, scale, walk, ZERO_PEAK_FIRST, FORM
    )
    results = out, peaks, log_totals, out_place, column
    wanted = tl.arange(0, FORM.queries) < queries - first
    if ZERO_PEAK_FIRST:
        # Nothing may have overflowed, and what underflowed must be negligible. NaN fails too.
        size = tl.sum(tl.abs(sums), 1)
        in_range = (tl.minimum(total, size) > 2.0**-60) & (total + size < 2.0**120)
        _store(results, sums, peak, total, wanted & in_range, dropout, sizes, False, FORM)
        # The other rows keep what they have, so that no row's bits depend on its neighbours.
        wanted &= ~in_range
        if any_of(wanted):
            sums, peak, total = _walk(
                q, k, v, mask, dropout, sizes, slope, scale, walk, False, FORM
            )
            _store(results, sums, peak, total, wanted, dropout, sizes, False, FORM)
    else:
        _store(results, sums, peak, total, wanted, dropout, sizes, splits is not None, FORM)


@triton.jit
def _store(
    results: tl.tuple,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    wanted: tl.tensor,
    dropout: tl.tuple,
    sizes: tl.tuple,
    RAW: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    out, peaks, log_totals, place, column = results
    if not RAW:
        total = _nonzero(total)
        sums, peak, total = sums * (1 / total)[:, None], _finite(peak), tl.log2(total)
    if dropout is not None:
        sums *= dropout[2]
    address, inside = locate(out, place, column, FORM.queries, FORM.value_width)
    tl.store(address, sums, inside & wanted[:, None])
    rows = row_numbers(place, sizes, FORM)[0]
    tl.store(peaks + rows, peak, wanted & (column == 0))
    tl.store(log_totals + rows, total, wanted & (column == 0))


@triton.jit
def _walk(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    dropout: tl.tuple,
    sizes: tl.tuple,
    slope: tl.tensor,
    scale: tl.tensor,
    walk: tl.tuple,
    ZERO_PEAK: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Each row's weighted sum of values, its peak, and its sum of weights."""
    q_tile, place, key_head, column, start, stop, limits = walk
    peak = tl.full((FORM.queries,), 0 if ZERO_PEAK else -float("inf"), FORM.compute)
    total = tl.full((FORM.queries,), 0, FORM.compute)
    sums = tl.full((FORM.queries, FORM.value_width), 0, FORM.compute)
    if dropout is not None:
        dropout = read_dropout(dropout)
    if start < stop:
        for walked in range(0, stop - start, FORM.keys):
            first_key = start + walked
            key_place = place[0], key_head, first_key, limits[1]
            k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width)
            v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width)
            products = capped(row_products(q_tile, k_tile, q, place, k, key_place, FORM), slope)
            scores = masked_scores(products, mask, place, first_key, limits, scale, FORM)
            scores = chained(scores, products)
            if ZERO_PEAK:
                # No weight is exactly 1 here. Summing them as rounded cancels the greatest's error.
                used = quick_exp2(scores * log2_scale(scale, FORM)).to(tl.bfloat16)
                weights = _widen_pairs(used)
            else:
                risen = tl.maximum(peak, tl.max(scores, 1))
                level = _finite(risen)
                weights = _weight(scores, level[:, None], scale, FORM)
                used = weights
                fading = _weight(peak, level, scale, FORM)
                peak, total, sums = risen, total * fading, sums * fading[:, None]
            if dropout is not None:
                kept = spread_flags(kept_words(dropout, place, first_key, sizes, FORM), 16)
                used = select(kept, weights, 0.0)
            sums = multiply_add(used, v_tile, sums, FORM)
            total += tl.sum(weights, 1)
    return sums, peak, total


@triton.jit
def merge_splits(
    split_sums: tl.tensor,
    split_peaks: tl.tensor,
    split_totals: tl.tensor,
    out: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    sizes: tl.tuple,
    slices: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    SPLITS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A program finishes one slice of one query."""
    batches, heads, _group, queries, _keys = sizes
    row, first_column = split_program(slices, FORM)
    split = tl.arange(0, SPLITS)
    parts = split.to(FORM.index) * batches * heads * queries + row
    split_peak = tl.load(split_peaks + parts, split < splits, -float("inf"))
    peak = _finite(tl.max(split_peak))
    fading = _weight(split_peak, peak, scale, FORM)
    total = _nonzero(tl.sum(tl.load(split_totals + parts, split < splits, 0) * fading))

    column = first_column + tl.arange(0, FORM.value_width)[None, :]
    inside = (split < splits)[:, None] & (column < out[5])
    sums = tl.load(split_sums + parts[:, None] * out[5] + column, inside, 0)
    merged = tl.sum(sums * fading[:, None], 0, keep_dims=True) / total
    place = row // queries // heads, row // queries % heads, row % queries, queries
    store_tile(out, place, first_column, merged)
    if first_column == 0:
        tl.store(peaks + row, peak)
        tl.store(log_totals + row, tl.log2(total))


@triton.jit
def _weight(score: tl.tensor, peak: tl.tensor, scale: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Subtracting before scaling keeps the peak's own weight exactly 1, however large the scores,
    and keeps a mask of the least finite number from overflowing.
    """
    return quick_exp2((score - peak) * log2_scale(scale, FORM))


@triton.jit
def _widen_pairs(x: tl.tensor) -> tl.tensor:
    """bf16 as f32. Before a `.to`, each would be rounded alone, on the busy unit that does exp2."""
    return tl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], tl.float32, True, 2
    )


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """With `_nonzero`, this gives a query that sees no key weights of 0 in place of NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _nonzero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 1.0, total)
