"""The gradients of attention, from weights that are computed again block by block.

With weights P, dP = grad @ v.T and along = sum(grad * out) for each row, the scores' gradient is
dS = P * (dP - along). Then dq = dS @ k * scale, dk = dS.T @ q * scale and dv = P.T @ grad.

One kernel owns blocks of queries and another blocks of keys. That computes P and dP twice, but no
sum is shared between programs, so it needs no atomics and repeats bit for bit. The first kernel
leaves `alongs` for the second. Tensors and sizes are as in `attention_tiles`.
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
from gputensor.triton_kernels.common import quick_exp2, widen


@triton.jit
def attention_query_gradient(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    offset: tl.tensor,
    dropout: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    alongs: tl.tensor,
    q_grad: tl.tuple,
    sizes: tl.tuple,
    slices: tl.tensor,
    together: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    batches, heads, group, queries, _keys = sizes
    program, column = split_program(slices, FORM)
    blocks = tl.cdiv(queries, FORM.queries)
    number, turn = schedule(program, batches * heads, blocks, together)
    batch, head, first = number // heads, number % heads, (blocks - 1 - turn) * FORM.queries
    place = batch, head, first, queries
    shift, seen = causal_limits(offset, sizes, FORM)
    edge, stop = key_range(first, shift, seen, FORM)

    q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
    grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
    row, inside = row_numbers(place, sizes, FORM)
    along = _along(grad, out, place, FORM)
    tl.store(alongs + row, along, inside & (column == 0))
    peak = tl.load(peaks + row, inside, 0)[:, None]
    log_total = tl.load(log_totals + row, inside, 0)[:, None]

    query = first + tl.arange(0, FORM.queries)[:, None]
    q_sums = tl.full((FORM.queries, FORM.key_width), 0, FORM.compute)
    for EDGE in tl.static_range(2):
        for first_key in range(edge if EDGE else 0, stop if EDGE else edge, FORM.keys):
            key_place = batch, head // group, first_key, seen
            key = first_key + tl.arange(0, FORM.keys)[None, :]
            k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width, EDGE)
            v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width, EDGE)
            scores = row_products(q_tile, k_tile, q, place, k, key_place, FORM)
            scores = masked_scores(scores, mask, place, query, key, shift, seen, scale, EDGE, FORM)
            weights = quick_exp2(exponent(scores, peak, scale, FORM) - log_total)
            weights_grad = row_products(grad_tile, v_tile, grad, place, v, key_place, FORM)
            if dropout is not None:
                kept = kept_weights(dropout, row, first_key, sizes, FORM)
                weights_grad = tl.where(kept, weights_grad * dropout[2], 0.0)
            q_sums = multiply_add(weights * (weights_grad - along[:, None]), k_tile, q_sums, FORM)
    store_tile(q_grad, place, column, q_sums * scale)


@triton.jit
def _along(grad: tl.tuple, out: tl.tuple, place: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    along = tl.full((FORM.queries,), 0, FORM.compute)
    for column in range(0, out[5] if FORM.sliced else 1, FORM.value_width):
        grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
        out_tile = load_tile(out, place, column, FORM.queries, FORM.value_width)
        along += tl.sum(widen(grad_tile) * widen(out_tile), 1)
    return along


@triton.jit
def attention_key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    offset: tl.tensor,
    dropout: tl.tuple,
    grad: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    alongs: tl.tensor,
    k_grad: tl.tuple,
    v_grad: tl.tuple,
    sizes: tl.tuple,
    slices: tl.tensor,
    together: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Blocks here are (keys, queries), which is how the two sums take them."""
    batches, heads, group, queries, keys = sizes
    program, column = split_program(slices, FORM)
    blocks, key_heads = tl.cdiv(keys, FORM.keys), heads // group
    number, turn = schedule(program, batches * key_heads, blocks, together)
    batch, key_head, first_key = number // key_heads, number % key_heads, turn * FORM.keys
    shift, seen = causal_limits(offset, sizes, FORM)
    key_place = batch, key_head, first_key, seen

    # Queries from `start` see some of these keys, and those from `clear` see them all.
    start, clear = 0, 0
    if FORM.causal:
        start = tl.maximum(first_key - shift, 0) // FORM.queries * FORM.queries
        clear = tl.cdiv(tl.maximum(first_key + FORM.keys - 1 - shift, 0), FORM.queries)
        clear *= FORM.queries

    k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width)
    v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width)
    key = first_key + tl.arange(0, FORM.keys)[:, None]
    k_sums = tl.full((FORM.keys, FORM.key_width), 0, FORM.compute)
    v_sums = tl.full((FORM.keys, FORM.value_width), 0, FORM.compute)
    for EDGE in tl.static_range(2 if FORM.causal else 1):
        low, high = start if EDGE else clear, tl.minimum(clear, queries) if EDGE else queries
        steps = tl.cdiv(tl.maximum(high - low, 0), FORM.queries)
        # One loop over the group's heads and their queries keeps the loads' pipeline full.
        head, first = key_head * group, tl.full((), low, FORM.index)
        for _ in range(group * steps):
            place = batch, head, first, queries
            query = first + tl.arange(0, FORM.queries)[None, :]
            q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
            grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
            # Past the last query `grad` is 0, so whatever weights those get add nothing.
            row, inside = row_numbers(place, sizes, FORM)
            peak = tl.load(peaks + row, inside, 0)[None, :]
            log_total = tl.load(log_totals + row, inside, 0)[None, :]
            along = tl.load(alongs + row, inside, 0)[None, :]

            scores = row_products(k_tile, q_tile, k, key_place, q, place, FORM)
            scores = masked_scores(scores, mask, place, query, key, shift, seen, scale, EDGE, FORM)
            weights = quick_exp2(exponent(scores, peak, scale, FORM) - log_total)
            used = weights
            if dropout is not None:
                kept = tl.trans(kept_weights(dropout, row, first_key, sizes, FORM))
                used = tl.where(kept, weights, 0.0)
            v_sums = multiply_add(used, grad_tile, v_sums, FORM)
            weights_grad = row_products(v_tile, grad_tile, v, key_place, grad, place, FORM)
            if dropout is not None:
                weights_grad = tl.where(kept, weights_grad * dropout[2], 0.0)
            k_sums = multiply_add(weights * (weights_grad - along), q_tile, k_sums, FORM)
            more = first + FORM.queries < high
            head, first = tl.where(more, head, head + 1), tl.where(more, first + FORM.queries, low)

    if dropout is not None:
        v_sums *= dropout[2]
    store_tile(k_grad, (batch, key_head, first_key, keys), column, k_sums * scale)
    store_tile(v_grad, (batch, key_head, first_key, keys), column, v_sums)
