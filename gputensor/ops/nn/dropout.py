"""Dropout. It keeps 16 bytes for backward, from which the mask is made again."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind, f64, i32, i64, u16
from gputensor.core.errors import ArgumentError
from gputensor.core.layout import Shape, TensorSpec, ceil_div, row_major, spec_of
from gputensor.core.primitives import WORD_VALUES, Primitive, Random, RngKeys
from gputensor.core.ranks import known_ranks
from gputensor.core.tensor import TensorImpl, new_tensor
from gputensor.ops.batching.levels import levels_that_draw, per_sample
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_scalar, check_tensor
from gputensor.ops.generator import Draw, Generator, as_generator, taken
from gputensor.ops.op import Op, ShapePreserving
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, ge, pick


class Rate(NamedTuple):
    """A probability of dropping, as the scalars that the primitives take."""

    threshold: int
    gain: float


def as_rate(op: str, what: str, p: object) -> Rate:
    p = as_scalar(op, f64, p)
    if not 0 <= p <= 1:
        raise ArgumentError(f"{op}: {what} is a probability, so it must be from 0 to 1, not {p}")
    threshold = round(p * WORD_VALUES)
    return Rate(threshold, 1 / (1 - p) if 0 < threshold < WORD_VALUES else 1.0)


def draw_rng_key(generator: Generator, like: TensorImpl) -> TensorImpl:
    # Ranks share a seed so that they shuffle alike, but each needs masks of its own.
    op, salt = Draw(RngKeys(), spec_of((2,), i64)), known_ranks().rank
    levels = levels_that_draw()
    return per_sample(taken(lambda: generator._draw(op, like.device, like.is_meta, salt)), levels)


def dropout(x: R, p: float, training: bool, generator: Generator | None) -> R:
    check_tensor("dropout", x, Kind.FLOAT)
    rate, generator = as_rate("dropout", "p", p), as_generator("dropout", generator)
    if not training or not rate.threshold:
        return x
    return bind(Dropout(), x, draw_rng_key(generator, x), *rate)


class Dropout(ShapePreserving):
    name = "dropout"

    def primitive(self, *_: Any) -> Primitive:
        return prims.Dropout()

    def decompose(
        self, x: TensorImpl, rng_key: TensorImpl, threshold: int, gain: float
    ) -> TensorImpl:
        return apply(dropped, x, kept_mask(rng_key, x.shape, Rate(threshold, gain)), gain)

    def save(self, out: TensorImpl, x: TensorImpl, *others: Any) -> Sequence[Any]:
        return others

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *others: Any) -> tuple[TensorImpl]:
        return (bind(self, grad, *others),)


class RandomWords(Op):
    """The 16-bit words of an RNG key's stream."""

    name = "dropout"
    shape: Shape

    def infer(self, rng_key: TensorImpl) -> TensorSpec:
        return spec_of(self.shape, u16)

    def forward(self, rng_key: TensorImpl) -> Any:
        bits = bind(Draw(Random("bits"), spec_of((ceil_div(prod(self.shape), 4),), i64)), rng_key)
        return new_tensor(bits._storage, row_major(self.shape), u16)


def kept_mask(rng_key: TensorImpl, shape: Shape, rate: Rate) -> TensorImpl:
    """The mask as a Bool tensor, from plain primitives."""
    words: TensorImpl = bind(RandomWords(shape), rng_key)
    return apply(ge, words, rate.threshold, working=i32)


def dropped(x: Expr, kept: Expr, gain: Expr) -> Expr:
    return pick(kept, x * gain, 0)
