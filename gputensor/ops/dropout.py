"""Dropout. It keeps 16 bytes for backward, from which the mask is made again."""

from math import prod
from typing import NamedTuple

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, f64, i32, i64, u16
from gputensor.core.errors import ShapeError
from gputensor.core.fused.dropout import WORD_VALUES, Dropout
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape, row_major
from gputensor.core.primitives import Random
from gputensor.core.ranks import known_ranks
from gputensor.core.record import Record, new_record
from gputensor.core.rounding import ceil_div
from gputensor.ops.checks import R, as_scalar, check_tensor, result_of
from gputensor.ops.elementwise import apply, copy
from gputensor.ops.expression import Expr, ge, pick, xor
from gputensor.ops.fusion import has_fast_form
from gputensor.ops.generator import Generator, as_generator
from gputensor.ops.random import Draws


class Rate(NamedTuple):
    """A probability of dropping, as the scalars that the primitives take."""

    threshold: int
    gain: float


def as_rate(op: str, what: str, p: object) -> Rate:
    p = as_scalar(op, f64, p)
    if not 0 <= p <= 1:
        raise ShapeError(f"{op}: {what} is a probability, so it must be from 0 to 1, not {p}")
    threshold = round(p * WORD_VALUES)
    return Rate(threshold, 1 / (1 - p) if 0 < threshold < WORD_VALUES else 1.0)


def draw_ticket(generator: Generator, like: Record) -> Record:
    ticket: Record = Draws(generator, (2,), like.device, like.is_meta).standard("bits", i64)
    # Ranks share a seed so that they shuffle alike, but each needs masks of its own.
    rank = known_ranks().rank
    return apply(xor, ticket, rank) if rank else ticket


def dropout(x: R, p: float, training: bool, generator: Generator | None) -> R:
    check_tensor("dropout", x, Kind.FLOAT)
    rate, generator = as_rate("dropout", "p", p), as_generator("dropout", generator)
    if not training or not rate.threshold:
        return x
    return _drop(x, draw_ticket(generator, x), rate)


def _drop(x: R, ticket: Record, rate: Rate) -> R:
    out: R
    if not has_fast_form(Dropout(), x):
        out = apply(dropped, x, kept_mask(ticket, x.shape, rate), rate.gain)  # type: ignore[assignment]
        return out
    out = result_of("dropout", x.shape, x.dtype, x, ticket)
    dispatch(Dropout(), (x, ticket), (out,), rate)
    if tracked(x):
        attach("dropout", out, (x,), lambda grad, _, ticket: (_drop(grad, ticket, rate),), ticket)
    return out


def kept_mask(ticket: Record, shape: Shape, rate: Rate) -> Record:
    """The mask as a Bool tensor, from plain primitives."""
    bits = result_of("dropout", (ceil_div(prod(shape), 4),), i64, ticket)
    # A checkpoint writes to the states that were drawn from, and the ticket may be saved.
    dispatch(Random("bits"), (copy(ticket),), (bits,))
    words: Record = new_record(bits._storage, row_major(shape), u16)
    return apply(ge, words, rate.threshold, working=i32)


def dropped(x: Expr, kept: Expr, gain: Expr) -> Expr:
    return pick(kept, x * gain, 0)
