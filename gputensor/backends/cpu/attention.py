"""Attention in blocks of whole rows of scores, so that memory is linear in the length.

Arrays here have the dims (batch, key head, head in its group, row, column).
"""

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.random import kept_mask
from gputensor.backends.cpu.threads import SHARE, cut, in_parallel
from gputensor.core.dtypes import Array
from gputensor.core.layout import rounded_up
from gputensor.core.primitives import WORDS_PER_BLOCK, Attention, AttentionBackward, AttentionForm

_MOST_QUERIES = 128  # enough for BLAS, and few enough to skip most of a causal mask's hidden half
_NARROW_HEAD = 32  # BLAS takes up to three times as long over such short rows as over columns


class _Block(NamedTuple):
    """Indexes of some queries, and of the keys that they see."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]


class _AttentionArrays:
    def __init__(self, form: AttentionForm, operands: tuple[Any, ...]) -> None:
        q, k, v = operands[:3]
        scalars = 4 + form.capped
        (mask, offset, self.rng_key, starts), self.rest = form.optional(operands[3:-scalars])
        self.scale, scalar_offset, self.threshold, self.gain = operands[-scalars:][:4]
        self.slope = operands[-1] if form.capped else None
        self.query_scale = self.scale if self.slope is None else self.slope
        self.key_heads, self.keys = k.shape[1:3]
        self.offset = scalar_offset if offset is None else int(offset)
        self.firsts = self._first_keys(q, form.window, starts)
        if not form.causal or self.offset > self.keys:
            self.offset = self.keys
        self.used = self._seen_in(slice(None), slice(0, q.shape[2]))
        self.q = self.grouped(q)
        self.k, self.v = (self.grouped(widen(x[:, :, self.used])) for x in (k, v))
        self.mask = None if mask is None else self.grouped(mask)

    def grouped(self, x: Array) -> Array:
        """A view with the heads split by key head."""
        return x.reshape(len(x), self.key_heads, x.shape[1] // self.key_heads, *x.shape[2:])

    def _first_keys(self, q: Array, window: int | None, starts: Array | None) -> Array | None:
        """(batch, queries): the first key that each query sees, unless that is always key 0."""
        if window is None and starts is None:
            return None
        batches, _, queries, _ = q.shape
        firsts = np.zeros((batches, queries), np.int64)
        if window is not None:
            firsts += np.arange(queries) + max(min(self.offset - window + 1, self.keys), -queries)
        if starts is not None:
            np.maximum(firsts, starts, out=firsts)
        return firsts.clip(0, self.keys)

    def _seen_in(self, batches: slice, queries: slice) -> slice:
        """The keys that these queries see between them."""
        stop = self._seen_by(queries.stop)
        start = 0 if self.firsts is None else self.firsts[batches, queries].min(initial=stop)
        return slice(int(start), stop)

    def _seen_by(self, queries: int) -> int:
        """How many keys the first queries see between them."""
        return int(max(min(queries + self.offset, self.keys), 0))

    def blocks(self) -> list[list[_Block]]:
        """In lists that share no keys with each other."""
        batches, key_heads, group, queries, _ = self.q.shape
        rows = min(queries, _MOST_QUERIES)
        room = max(SHARE // (group * rows * max(self.k.shape[3], 1)), 1)
        every = slice(None)
        return [
            [
                _Block((*heads, every, some), (*heads, every, self._seen_in(heads[0], some)))
                for some in cut(queries, rows)
            ]
            for heads in product(cut(batches, max(room // key_heads, 1)), cut(key_heads, room))
        ]

    def keys_and_values(self, block: _Block) -> tuple[Array, Array]:
        *heads, seen = block.keys
        index = *heads, slice(*(max(end - self.used.start, 0) for end in (seen.start, seen.stop)))
        return self.k[index], self.v[index]

    def scaled_queries(self, block: _Block) -> Array:
        scaled: Array = widen(self.q[block.queries]) * self.query_scale
        return scaled

    def products(self, queries: Array, keys: Array) -> Array:
        products = _row_products(queries, keys)
        return products if self.slope is None else np.tanh(products, out=products)

    def scores(self, block: _Block, products: Array) -> Array:
        """In the place of the products."""
        scores, seen = products, block.keys[-1]
        if self.slope is not None:
            scores *= self.scale
        if self.mask is not None:
            mask = self.mask[(*block.queries, seen)]
            if mask.dtype == np.bool_:
                np.copyto(scores, -np.inf, where=~mask)
            else:
                scores += widen(mask)
        first = block.queries[-1].start
        edge = max(self._seen_by(first + 1), seen.start)
        diagonal = scores[..., edge - seen.start :]
        if diagonal.size:
            limits = _limits(*diagonal.shape[-2:], first + self.offset - edge, scores.dtype)
            np.fmin(diagonal, limits, out=diagonal)
        if self.firsts is not None:
            firsts = self.firsts[block.queries[0], None, None, block.queries[-1], None]
            early = np.arange(seen.start, min(firsts.max(), seen.stop))
            np.copyto(scores[..., : len(early)], -np.inf, where=early < firsts)
        return scores

    def kept(self, block: _Block, weights: Array) -> Array:
        """Dropout's mask for a block of weights, laid out as they are."""
        assert self.rng_key is not None
        _, key_heads, group, queries, _ = self.q.shape
        batch, head, _, query = block.queries
        padded = rounded_up(self.keys, WORDS_PER_BLOCK)
        first = (batch.start * key_heads + head.start) * group * queries + query.start
        *heads, rows, _ = weights.shape
        # Whole heads follow each other in the stream. Parts of heads have gaps between them.
        runs, length = (1, prod(heads) * rows) if rows == queries else (prod(heads), rows)
        parts = [
            kept_mask(
                self.rng_key, (first + run * queries) * padded, length * padded, self.threshold
            )
            for run in range(runs)
        ]
        kept = np.empty_like(weights, np.bool_)
        kept[...] = np.concatenate(parts).reshape(*heads, rows, padded)[..., block.keys[-1]]
        return kept


@lru_cache(maxsize=16)
def _limits(queries: int, keys: int, offset: int, dtype: np.dtype[Any]) -> Array:
    """-inf where a key is hidden, and elsewhere NaN, which fmin passes over."""
    hidden = np.arange(keys)[:, None] - np.arange(queries) > offset
    return np.where(hidden, -np.inf, np.nan).astype(dtype).T


def _row_products(a: Array, b: Array) -> Array:
    """a @ b.T, laid out so that NumPy's passes along and across its rows make long runs."""
    rows, keys = a.shape[:-1], b.shape[-2]
    if prod(rows) < keys:
        out = np.empty((*rows, keys), a.dtype)
    else:
        out = np.empty((keys, *rows), a.dtype).transpose(1, 2, 3, 4, 0)
        if a.shape[-1] <= _NARROW_HEAD:
            a = np.ascontiguousarray(a.mT).mT
    np.matmul(a, b.mT, out=out)
    return out


@computes(Attention)
def attention(primitive: Attention, *operands: Any) -> None:
    problem = _AttentionArrays(primitive.form, operands)
    out, statistics = problem.rest
    out, peaks, totals = map(problem.grouped, (out, *statistics[..., None]))

    def attend(block: _Block) -> None:
        keys, values = problem.keys_and_values(block)
        weights = problem.scores(block, problem.products(problem.scaled_queries(block), keys))
        # The least finite peak gives a query that sees no key weights of 0.
        peak = weights.max(-1, keepdims=True, initial=np.finfo(weights.dtype).min)
        weights -= peak
        np.exp(weights, out=weights)
        total = np.maximum(weights.sum(-1, keepdims=True), 1)  # the peak's own weight is 1
        peaks[block.queries], totals[block.queries] = peak, total
        if problem.rng_key is not None:
            weights *= problem.kept(block, weights)
        sums = weights @ values
        sums *= problem.gain / total
        out[block.queries] = sums

    in_parallel(attend, [block for blocks in problem.blocks() for block in blocks])


@computes(AttentionBackward)
def attention_backward(primitive: AttentionBackward, *operands: Any) -> None:
    problem = _AttentionArrays(primitive.form, operands)
    out, statistics, grad, q_grad, k_grad, v_grad = problem.rest
    out, all_grads, q_grad, k_grad, v_grad, peaks, totals = map(
        problem.grouped, (out, grad, q_grad, k_grad, v_grad, *statistics[..., None])
    )

    def add_gradients(block: _Block, k_sum: Array, v_sum: Array) -> None:
        queries, seen = problem.scaled_queries(block), block.keys[-1]
        # The weights are left undivided by their totals, and the far smaller gradient is divided.
        grad, total = widen(all_grads[block.queries]), totals[block.queries]
        along = np.einsum("...i,...i->...", grad, widen(out[block.queries]))[..., None] / total
        grad = grad * (problem.gain / total)
        keys, values = problem.keys_and_values(block)
        products = problem.products(queries, keys)
        through_cap = None if problem.slope is None else (1 - products * products) * problem.scale
        weights = problem.scores(block, products)
        weights -= peaks[block.queries]
        np.exp(weights, out=weights)
        scores_grad = _row_products(grad, values)
        if problem.rng_key is not None:
            kept = problem.kept(block, weights)
            scores_grad *= kept
        scores_grad -= along
        scores_grad *= weights
        if through_cap is not None:
            scores_grad *= through_cap
        if problem.rng_key is not None:
            weights *= kept
        q_grad[block.queries] = scores_grad @ keys * problem.query_scale
        k_sum[..., seen, :] += _group_sum(scores_grad.mT @ queries)
        v_sum[..., seen, :] += _group_sum(weights.mT @ grad)

    def of_heads(blocks: list[_Block]) -> None:
        heads = blocks[0].keys[:2]
        k_sum, v_sum = (np.zeros(x[heads].shape, problem.k.dtype) for x in (k_grad, v_grad))
        for block in blocks:
            add_gradients(block, k_sum, v_sum)
        k_grad[heads], v_grad[heads] = k_sum, v_sum

    in_parallel(of_heads, problem.blocks())


def _group_sum(x: Array) -> Array:
    return x if x.shape[2] == 1 else x.sum(2, keepdims=True)
