"""The gradients of attention, from weights that are computed again block by block.

With weights P, dP = grad @ v.T and along = sum(grad * out) for each row, the scores' gradient is
dS = P * (dP - along). Then dq = dS @ k * scale, dk = dS.T @ q * scale and dv = P.T @ grad.
Dropout's gain is left out of dP and `along`, and multiplies the results.

One kernel owns blocks of queries and another blocks of keys. That computes P and dP twice, but no
sum is shared between programs, so it needs no atomics and repeats bit for bit. Tensors and sizes
are as in `attention_tiles`. The first kernel leaves three things for the second:

- `by_query` is (peaks, log totals, alongs, length). Each is (batches, heads, length), where the
  length is the queries in whole blocks, so they are loaded without a mask.
- `bounds`, with documents, is the first key that each query sees, (batches, length), and the least
  and the greatest of those in each run of 16 queries. A block of keys finds its queries from them.
- `flags`, unless it is None, is (dropout's words of flags, runs): (batches, heads, runs, length),
  with a word for each run of 16 keys. Loading a word costs a fifth as much as computing it.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.attention_tiles import (
    SCANNED,
    any_of,
    apply_mask,
    capped,
    causal_limits,
    chained,
    columns_up_to,
    first_keys,
    kept_words,
    key_range,
    load_mask,
    load_row,
    load_tile,
    locate_keys,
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
    window_shift,
    without_padding,
)
from gputensor.triton_kernels.common import quick_exp2, widen
from gputensor.triton_kernels.dropout import spread_flags


@triton.jit
def attention_query_gradient(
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
    grad: tl.tuple,
    peaks: tl.tensor,
    log_totals: tl.tensor,
    by_query: tl.tuple,
    bounds: tl.tuple,
    flags: tl.tuple,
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
    head_number, turn = schedule(program, batches * heads, blocks, together)
    batch, head = head_number // heads, head_number % heads
    first = (blocks - 1 - turn) * FORM.queries
    place, key_head = (batch, head, first, queries), head // group
    shift, seen = causal_limits(offset, sizes, FORM)
    edge, stop = key_range(first, shift, seen, FORM)

    row, inside = row_numbers(place, sizes, FORM)
    peak = tl.load(peaks + row, inside, 0)
    log_total = tl.load(log_totals + row, inside, float("inf"))  # so later rows have weights of 0
    q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
    grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
    along = _along(grad, out, place, FORM)
    if dropout is not None:
        dropout = read_dropout(dropout)
        along /= dropout[2]
    # Moving a peak into its log total saves a subtraction for each score. Below 2**10, that errs
    # by 2**-14 of a weight at most, which a half cannot hold.
    has_peaks = any_of(tl.abs(peak * log2_scale(scale, FORM)) >= 2**10) if FORM.half else True
    if not has_peaks:
        peak, log_total = tl.zeros_like(peak), log_total + peak * log2_scale(scale, FORM)
    left = head_number * by_query[3] + first + tl.arange(0, FORM.queries)
    tl.store(by_query[0] + left, peak, column == 0)
    tl.store(by_query[1] + left, log_total, column == 0)
    tl.store(by_query[2] + left, along, column == 0)

    firsts, earliest_first, latest_first = first_keys(offset, window, starts, place, sizes, FORM)
    if bounds is not None:
        _store_bounds(bounds, batch * by_query[3] + first, firsts, (head == 0) & (column == 0))
    start = earliest_first // FORM.keys * FORM.keys
    start, stop, first_padded, last_padded = without_padding(mask, batch, start, stop, FORM)
    limits = shift, seen, edge, first_padded, last_padded, firsts, latest_first
    q_sums = tl.full((FORM.queries, FORM.key_width), 0, FORM.compute)
    if stop > start:
        for walked in range(0, stop - start, FORM.keys):
            first_key = start + walked
            key_place = batch, key_head, first_key, seen
            k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width)
            v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width)
            products = capped(row_products(q_tile, k_tile, q, place, k, key_place, FORM), slope)
            scores = masked_scores(products, mask, place, first_key, limits, scale, FORM)
            if has_peaks:  # without a load in it, this branch would become a select for each score
                scores -= tl.load(peaks + row, inside, 0)[:, None]
            scores = chained(scores, products)
            weights = quick_exp2(scores * log2_scale(scale, FORM) - log_total[:, None])
            if slope is not None:
                weights *= 1 - products * products
            weights_grad = row_products(grad_tile, v_tile, grad, place, v, key_place, FORM)
            if dropout is not None:
                words = kept_words(dropout, place, first_key, sizes, FORM)
                if flags is not None:
                    address = _locate_flags(flags, by_query[3], head_number, first, first_key, FORM)
                    tl.store(address, words, column == 0)
                weights_grad = select(spread_flags(words, 16), weights_grad, 0.0)
            q_sums = multiply_add(weights * (weights_grad - along[:, None]), k_tile, q_sums, FORM)
    if slope is not None:
        scale *= slope
    store_tile(q_grad, place, column, q_sums * (scale if dropout is None else scale * dropout[2]))


@triton.jit
def _store_bounds(bounds: tl.tuple, row: tl.tensor, firsts: tl.tensor, wanted: tl.tensor) -> None:
    RUNS: tl.constexpr = firsts.shape[0] // 16
    tl.store(bounds[0] + row + tl.arange(0, firsts.shape[0]), firsts, wanted)
    by_run, run = tl.reshape(firsts, (RUNS, 16)), row // 16 + tl.arange(0, RUNS)
    tl.store(bounds[1] + run, tl.min(by_run, 1), wanted)
    tl.store(bounds[2] + run, tl.max(by_run, 1), wanted)


@triton.jit
def _along(grad: tl.tuple, out: tl.tuple, place: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    along = tl.full((FORM.queries,), 0, FORM.compute)
    for column in range(0, out[5] if FORM.sliced else 1, FORM.value_width):
        grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
        out_tile = load_tile(out, place, column, FORM.queries, FORM.value_width)
        along += tl.sum(widen(grad_tile) * widen(out_tile), 1)
    return along


@triton.jit
def _locate_flags(
    flags: tl.tuple,
    length: tl.tensor,
    head_number: tl.tensor,
    first: tl.tensor,
    first_key: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The addresses of a block's (queries, runs) words. Heads are counted over all batches."""
    corner = flags[0] + ((head_number * flags[1] + first_key // 16) * length + first)
    run = tl.arange(0, FORM.keys // 16).to(FORM.index)
    return corner + (tl.arange(0, FORM.queries)[:, None] + run[None, :] * length)


@triton.jit
def attention_key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    offset: tl.tensor,
    window: tl.tensor,
    slope: tl.tensor,
    dropout: tl.tuple,
    grad: tl.tuple,
    by_query: tl.tuple,
    bounds: tl.tuple,
    flags: tl.tuple,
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
    peaks, log_totals, alongs, length = by_query
    program, column = split_program(slices, FORM)
    blocks, key_heads = tl.cdiv(keys, FORM.keys), heads // group
    number, turn = schedule(program, batches * key_heads, blocks, together)
    batch, key_head = number // key_heads, number % key_heads
    first_key, head = turn * FORM.keys, key_head * group
    shift, seen = causal_limits(offset, sizes, FORM)
    key_place = batch, key_head, first_key, seen

    # Queries from `start` see some of these keys, and those from `clear` see them all.
    start, clear = 0, first_key + FORM.keys - 1 - shift
    if FORM.causal:
        start = tl.maximum(first_key - shift, 0) // FORM.queries * FORM.queries
    # Queries from `leaving` may have lost sight of some, and those from `stop` of all.
    leaving, stop = queries, queries
    if bounds is not None:
        leaving, stop = _in_documents(bounds, batch * length, start, queries, first_key, FORM)
    elif window is not None:
        back = window_shift(offset, window, sizes, FORM)
        leaving, stop = first_key - back + 1, tl.minimum(first_key + FORM.keys - back, queries)
    if FORM.padding:
        address, inside = locate_keys(mask, key_place, first_key, FORM)
        stop = tl.where(any_of(tl.load(address, inside, 0)), stop, 0)
    head_steps = tl.cdiv(stop - start, FORM.queries)

    k_tile = load_tile(k, key_place, column, FORM.keys, FORM.key_width)
    v_tile = load_tile(v, key_place, column, FORM.keys, FORM.value_width)
    group_peaks = peaks + (batch * heads + head) * length
    if not FORM.half:
        has_peaks = True
    elif FORM.bounded:  # a search of all queries could take longer than the walk
        has_peaks = _any_nonzero(group_peaks + start, head_steps * FORM.queries, group, length)
    else:
        has_peaks = _any_nonzero(group_peaks, group * length, 1, 0)
    k_sums = tl.full((FORM.keys, FORM.key_width), 0, FORM.compute)
    v_sums = tl.full((FORM.keys, FORM.value_width), 0, FORM.compute)
    first = tl.full((), start, FORM.index)
    steps = group * head_steps
    if dropout is not None:
        dropout = read_dropout(dropout)
    if steps > 0:
        for _ in range(steps):
            place, head_number = (batch, head, first, queries), batch * heads + head
            left = head_number * length + first + tl.arange(0, FORM.queries)
            q_tile = load_tile(q, place, column, FORM.queries, FORM.key_width)
            grad_tile = load_tile(grad, place, column, FORM.queries, FORM.value_width)
            products = capped(row_products(k_tile, q_tile, k, key_place, q, place, FORM), slope)
            scores = products
            if FORM.by_key:
                if FORM.additive:
                    address, inside = locate_keys(mask, place, first_key, FORM)
                    scores = apply_mask(scores, tl.load(address, inside, 0)[:, None], scale, FORM)
            elif mask is not None:
                entries = load_mask(mask, place, first_key, FORM)
                scores = tl.trans(apply_mask(tl.trans(scores), entries, scale, FORM))
            if FORM.causal and first < clear:
                last_blind = first_key + tl.arange(0, FORM.keys)[:, None] - shift - 1
                hidden = columns_up_to(last_blind - first, FORM.queries)
                scores = tl.where(hidden, -float("inf"), scores)
            if FORM.bounded and first + FORM.queries > leaving:
                key = first_key + tl.arange(0, FORM.keys)[:, None]
                if bounds is None:
                    in_sight = columns_up_to(key - back - first, FORM.queries)
                else:
                    firsts = bounds[0] + (batch * length + first) + tl.arange(0, FORM.queries)
                    in_sight = load_row(firsts, None, FORM.keys) <= key
                scores = tl.where(in_sight, scores, -float("inf"))
            if has_peaks:
                scores -= load_row(peaks + left, None, FORM.keys)
            log_total = load_row(log_totals + left, None, FORM.keys)
            scores = chained(scores, products)
            weights = quick_exp2(scores * log2_scale(scale, FORM) - log_total)

            # The exponentials overlap this product, and what follows overlaps the next.
            weights_grad = row_products(v_tile, grad_tile, v, key_place, grad, place, FORM)
            used = weights
            if dropout is not None:
                if flags is None:
                    words = kept_words(dropout, place, first_key, sizes, FORM)
                else:
                    address = _locate_flags(flags, length, head_number, first, first_key, FORM)
                    words = tl.load(address, _written(first, first_key, shift, seen, FORM), 0)
                used = select(tl.trans(spread_flags(words, 16)), weights, 0.0)
            along = load_row(alongs + left, None, FORM.keys)
            if dropout is None:
                scores_grad = weights * (weights_grad - along)
            else:
                scores_grad = used * weights_grad - weights * along
            if slope is not None:
                scores_grad *= 1 - products * products
            scores_grad = scores_grad.to(q_tile.dtype)
            v_sums = multiply_add(used, grad_tile, v_sums, FORM)
            k_sums = multiply_add(scores_grad, q_tile, k_sums, FORM)

            first += FORM.queries
            if FORM.grouped:
                more = first < stop
                head, first = tl.where(more, head, head + 1), tl.where(more, first, start)

    if FORM.padding:  # each key's sums are its own, so the loop can ignore the mask
        address, inside = locate_keys(mask, key_place, first_key, FORM)
        visible = tl.load(address, inside, 0)[:, None] != 0
        k_sums, v_sums = tl.where(visible, k_sums, 0.0), tl.where(visible, v_sums, 0.0)
    if slope is not None:
        scale *= slope
    if dropout is not None:
        scale, v_sums = scale * dropout[2], v_sums * dropout[2]
    store_tile(k_grad, (batch, key_head, first_key, keys), column, k_sums * scale)
    store_tile(v_grad, (batch, key_head, first_key, keys), column, v_sums)


@triton.jit
def _in_documents(
    bounds: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The first query from `start` that may miss a key of this block, and the end of those that
    may see one. Starts need not rise, so this looks at every run of queries.
    """
    runs = tl.cdiv(queries, 16).to(FORM.index)
    leaving, stop = tl.full((SCANNED,), runs, FORM.index), tl.full((SCANNED,), 0, FORM.index)
    for first_run in range(start // 16, runs, SCANNED):
        run = first_run + tl.arange(0, SCANNED)
        least = tl.load(bounds[1] + row // 16 + run, run < runs, 0)
        greatest = tl.load(bounds[2] + row // 16 + run, run < runs, 0)
        leaving = tl.where(greatest > first_key, tl.minimum(leaving, run), leaving)
        stop = tl.where((run < runs) & (least < first_key + FORM.keys), run + 1, stop)
    return tl.min(leaving, 0) * 16, tl.max(stop, 0) * 16


@triton.jit
def _written(
    first: tl.tensor, first_key: tl.tensor, shift: tl.tensor, seen: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """The words of a block that the other kernel is sure to reach: it takes 16 queries or more."""
    end = first + (tl.arange(0, FORM.queries)[:, None] // 16 + 1) * 16
    return first_key + 16 * tl.arange(0, FORM.keys // 16)[None, :] < tl.minimum(end + shift, seen)


@triton.jit
def _any_nonzero(
    values: tl.tensor, count: tl.tensor, rows: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    found = tl.full((SCANNED,), False, tl.int1)
    for _ in range(rows):
        for first in range(0, count, SCANNED):
            position = first + tl.arange(0, SCANNED)
            found |= tl.load(values + position, position < count, 0) != 0
        values += stride
    return any_of(found)
