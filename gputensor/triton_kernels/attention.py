"""Flash attention: a program holds a block of queries, and walks over the keys that they see.

It keeps each row's greatest score so far, and rescales its sums when that rises, so the scores
never leave the registers. Key blocks above the causal diagonal are skipped, and only those on it
are compared with it. For backward, `peaks` gets each row's greatest score and `log_totals` log2 of
its sum of weights. Tensors and sizes are as in `attention_tiles`.

Decoding has too few queries to fill a GPU, so there `splits` programs share a row's keys. Each
writes its raw sums as a batch of its own, and `merge_splits` joins them.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.attention_tiles import (
    causal_limits,
    exponent,
    kept_weights,
    key_range,
    load_tile,
    masked_scores,
    multiply_add,
    row_numbers,
    row_products,
    schedule,
    split_program,
    store_tile,
)
from gputensor.triton_kernels.common import quick_exp2


@triton.jit
def attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    offset: tl.tensor,
    dropout: tl.tuple,
    out: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    sizes: tl.tuple,
    slices: tl.tensor,
    together: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    batches, heads, group, queries, _keys = sizes
    program, column = split_program(slices, FORM)
    blocks = tl.cdiv(queries, FORM.queries)
    all_heads = batches * heads * (1 if splits is None else splits)
    number, turn = schedule(program, all_heads, blocks, together)
    out_batch, head, first = number // heads, number % heads, (blocks - 1 - turn) * FORM.queries
    batch = out_batch % batches
    place = batch, head, first, queries

    shift, seen = causal_limits(offset, sizes, FORM)
    edge, stop = key_range(first, shift, seen, FORM)
    start = 0
    if splits is not None:
        share = tl.cdiv(stop, splits * FORM.keys) * FORM.keys
        start = out_batch // batches * share
        stop = tl.minimum(start + share, stop)
        edge = tl.minimum(tl.maximum(edge, start), start + share)

    q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
    query = first + tl.arange(0, FORM.queries)[:, None]
    peak = tl.full((FORM.queries,), -float("inf"), FORM.compute)
    total = tl.full((FORM.queries,), 0, FORM.compute)
    sums = tl.full((FORM.queries, FORM.value_width), 0, FORM.compute)
    for EDGE in tl.static_range(2):
        for first_key in range(edge if EDGE else start, stop if EDGE else edge, FORM.keys):
            key_place = batch, head // group, first_key, seen
            key = first_key + tl.arange(0, FORM.keys)[None, :]
            k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width, EDGE)
            scores = row_products(q_tile, k_tile, q, place, k, key_place, FORM)
            scores = masked_scores(scores, mask, place, query, key, shift, seen, scale, EDGE, FORM)
            risen = tl.maximum(peak, tl.max(scores, 1))
            level = _finite(risen)
            weights = quick_exp2(exponent(scores, level[:, None], scale, FORM))
            fading = quick_exp2(exponent(peak, level, scale, FORM))
            peak, total = risen, total * fading + tl.sum(weights, 1)
            if dropout is not None:
                row = row_numbers(place, sizes, FORM)[0]
                weights *= kept_weights(dropout, row, first_key, sizes, FORM).to(FORM.compute)
            v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width, EDGE)
            sums = multiply_add(weights, v_tile, sums * fading[:, None], FORM)

    if dropout is not None:
        sums *= dropout[2]
    if splits is None:
        total = _nonzero(total)
        sums, peak, total = sums * (1 / total)[:, None], _finite(peak), tl.log2(total)
    out_place = out_batch, head, first, queries
    store_tile(out, out_place, column, sums)
    rows, inside = row_numbers(out_place, sizes, FORM)
    tl.store(peaks + rows, peak, inside & (column == 0))
    tl.store(log_totals + rows, total, inside & (column == 0))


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
    fading = quick_exp2(exponent(split_peak, peak, scale, FORM))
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
def _finite(peak: tl.tensor) -> tl.tensor:
    """With `_nonzero`, this gives a query that sees no key weights of 0 in place of NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _nonzero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 1.0, total)
