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
        (mask, offset, self.rng_key), self.rest = form.optional(operands[3:-4])
        self.scale, scalar_offset, self.threshold, self.gain = operands[-4:]
        self.key_heads, self.keys = k.shape[1:3]
        self.offset = scalar_offset if offset is None else int(offset)
        if not form.causal or self.offset > self.keys:
            self.offset = self.keys
        seen = self._seen_by(q.shape[2])
        self.q = self.grouped(q)
        self.k, self.v = (self.grouped(widen(x[:, :, :seen])) for x in (k, v))
        self.mask = None if mask is None else self.grouped(mask)

    def grouped(self, x: Array) -> Array:
        """A view with the heads split by key head."""
        return x.reshape(len(x), self.key_heads, x.shape[1] // self.key_heads, *x.shape[2:])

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
                _Block((*heads, every, some), (*heads, every, slice(self._seen_by(some.stop))))
                for some in cut(queries, rows)
            ]
            for heads in product(cut(batches, max(room // key_heads, 1)), cut(key_heads, room))
        ]

    def scaled_queries(self, block: _Block) -> Array:
        scaled: Array = widen(self.q[block.queries]) * self.scale
        return scaled

    def scores(self, block: _Block, queries: Array) -> Array:
        scores = _row_products(queries, self.k[block.keys])
        if self.mask is not None:
            mask = self.mask[(*block.queries, block.keys[-1])]
            if mask.dtype == np.bool_:
                np.copyto(scores, -np.inf, where=~mask)
            else:
                scores += widen(mask)
        first = block.queries[-1].start
        edge = self._seen_by(first + 1)
        diagonal = scores[..., edge:]
        if diagonal.size:
            limits = _limits(*diagonal.shape[-2:], first + self.offset - edge, scores.dtype)
            np.fmin(diagonal, limits, out=diagonal)
        return scores

    def kept(self, block: _Block, weights: Array) -> Array:
        """Dropout's mask for a block of weights, laid out as they are."""
        assert self.rng_key is not None
        _, key_heads, group, queries, _ = self.q.shape
        batch, head, _, query = block.queries
        padded = rounded_up(self.keys, WORDS_PER_BLOCK)
        first = (batch.start * key_heads + head.start) * group * queries + query.start
        *heads, rows, keys = weights.shape
        # Whole heads follow each other in the stream. Parts of heads have gaps between them.
        runs, length = (1, prod(heads) * rows) if rows == queries else (prod(heads), rows)
        parts = [
            kept_mask(
                self.rng_key, (first + run * queries) * padded, length * padded, self.threshold
            )
            for run in range(runs)
        ]
        kept = np.empty_like(weights, np.bool_)
        kept[...] = np.concatenate(parts).reshape(*heads, rows, padded)[..., :keys]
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
        weights = problem.scores(block, problem.scaled_queries(block))
        # The least finite peak gives a query that sees no key weights of 0.
        peak = weights.max(-1, keepdims=True, initial=np.finfo(weights.dtype).min)
        weights -= peak
        np.exp(weights, out=weights)
        total = np.maximum(weights.sum(-1, keepdims=True), 1)  # the peak's own weight is 1
        peaks[block.queries], totals[block.queries] = peak, total
        if problem.rng_key is not None:
            weights *= problem.kept(block, weights)
        sums = weights @ problem.v[block.keys]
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
        weights = problem.scores(block, queries)
        weights -= peaks[block.queries]
        np.exp(weights, out=weights)
        scores_grad = _row_products(grad, problem.v[block.keys])
        if problem.rng_key is not None:
            kept = problem.kept(block, weights)
            scores_grad *= kept
        scores_grad -= along
        scores_grad *= weights
        if problem.rng_key is not None:
            weights *= kept
        q_grad[block.queries] = scores_grad @ problem.k[block.keys] * problem.scale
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
