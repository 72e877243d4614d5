"""Attention and its gradients from plain primitives, which hold all the scores."""

import math
from typing import NamedTuple

from gputensor.core.dtypes import bool_
from gputensor.core.fused.dropout import WORDS_PER_BLOCK
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.core.rounding import rounded_up
from gputensor.ops import functions
from gputensor.ops.dropout import Rate, dropped, kept_mask
from gputensor.ops.elementwise import apply, cast, widened
from gputensor.ops.expression import Expr, add, eq, mul, pick
from gputensor.ops.matmul import product
from gputensor.ops.patterns import positions
from gputensor.ops.reductions import reduce
from gputensor.ops.views import narrow, reshape, transpose


class Problem(NamedTuple):
    """Checked arguments. `offset` is None unless it is causal, and `ticket` unless it drops."""

    query: Record
    key: Record
    value: Record
    mask: Record | None
    offset: Record | int | None
    ticket: Record | None
    scale: float
    rate: Rate

    @property
    def scores_shape(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])


def attend(problem: Problem) -> Record:
    query, key, value = _operands(problem)
    weights = _drop(problem, _weights(problem, query, key))
    out: Record = cast(_by_head(problem, product(weights, value)), problem.query.dtype)
    return out


def gradients(problem: Problem, grad: Record) -> list[Record]:
    """Those of the query, the key, the value and the scores, which is an additive mask's."""
    query, key, value = _operands(problem)
    grad, weights = _by_group(problem, widened(grad)), _weights(problem, query, key)
    weights_grad = _drop(problem, product(grad, transpose(value)))
    along = reduce("sum", apply(mul, weights, weights_grad), -1, keepdim=True)
    scores_grad = apply(_scores_gradient, weights, weights_grad, along)
    scaled = apply(mul, scores_grad, problem.scale)
    return [
        _by_head(problem, product(scaled, key)),
        product(transpose(scaled), query),
        product(transpose(_drop(problem, weights)), grad),
        _by_head(problem, scores_grad),
    ]


def _by_group(problem: Problem, x: Record) -> Record:
    """With the rows of the heads that share a key head stacked into one matrix."""
    (batch, heads, queries, width), groups = x.shape, problem.key.shape[1]
    return reshape(x, (batch, groups, heads // (groups or 1) * queries, width))


def _by_head(problem: Problem, x: Record) -> Record:
    return reshape(x, (*problem.query.shape[:3], x.shape[3]))


def _operands(problem: Problem) -> tuple[Record, Record, Record]:
    query, key, value = map(widened, problem[:3])
    if problem.offset is not None:
        # A cache may hold NaN past the offset, which a weight of 0 would not hide.
        places = positions((key.shape[2], 1), key)
        filled = apply(_is_seen, places, query.shape[2] - 1, problem.offset)
        key, value = apply(pick, filled, key, 0), apply(pick, filled, value, 0)
    return _by_group(problem, query), key, value


def _weights(problem: Problem, query: Record, key: Record) -> Record:
    scores = apply(mul, _by_head(problem, product(query, transpose(key))), problem.scale)
    queries, keys = scores.shape[2:]
    if problem.mask is not None and problem.mask.dtype is bool_:
        scores = apply(pick, problem.mask, scores, -math.inf)
    elif problem.mask is not None:
        scores = apply(add, scores, problem.mask)
    if problem.offset is not None:
        places = positions((keys,), key), positions((queries, 1), key)
        scores = apply(pick, apply(_is_seen, *places, problem.offset), scores, -math.inf)
    if keys:
        powers = apply(_power, scores, reduce("max", alias(scores), -1, keepdim=True))
        scores = apply(_share, powers, reduce("sum", powers, -1, keepdim=True))
    return _by_group(problem, scores)


def _drop(problem: Problem, weights: Record) -> Record:
    if problem.ticket is None:
        return weights
    *rows, keys = weights.shape
    kept = kept_mask(problem.ticket, (*rows, rounded_up(keys, WORDS_PER_BLOCK)), problem.rate)
    return apply(dropped, weights, narrow(kept, -1, 0, keys), problem.rate.gain)


def _is_seen(key: Expr, query: Expr, offset: Expr) -> Expr:
    return key - query <= offset


def _power(score: Expr, peak: Expr) -> Expr:
    return functions.exp(score - pick(eq(peak, -math.inf), 0, peak))


def _share(power: Expr, total: Expr) -> Expr:
    return power / pick(eq(total, 0), 1, total)


def _scores_gradient(weight: Expr, weight_grad: Expr, along: Expr) -> Expr:
    return weight * (weight_grad - along)
