"""Random tensors."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind, f64, i64
from gputensor.core.errors import ArgumentError, Error, ShapeError
from gputensor.core.layout import Shape, check_limits, spec_of
from gputensor.core.primitives import Random
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import as_int, as_scalar, as_size, check_tensor, out_of_range
from gputensor.ops.generator import Draw, Generator, as_generator
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.ordering import argsort, cumsum, topk
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, detach, filled
from gputensor.ops.pointwise.expression import Expr, checked, div, le, mul, pick
from gputensor.ops.reductions import reduce


class Draws(NamedTuple):
    """Draws tensors of one shape from one generator."""

    generator: Generator
    shape: Shape
    device: Device
    meta: bool = False

    @staticmethod
    def like(op: str, x: TensorImpl, generator: Generator | None) -> "Draws":
        return Draws(as_generator(op, generator), x.shape, x.device, x.is_meta)

    def standard(self, distribution: Literal["bits", "uniform", "normal"], dtype: AnyDType) -> Any:
        op = Draw(Random(distribution), spec_of(self.shape, dtype._compute))
        return self.generator._draw(op, self.device, self.meta)

    def normal(self, mean: Any, std: Any, dtype: AnyDType) -> Any:
        mean, std = as_scalar("randn", f64, mean), as_scalar("randn", f64, std)
        if not std >= 0:
            raise ArgumentError(f"randn: std must be at least 0, not {std}")
        values = self.standard("normal", dtype)
        if (mean, std) == (0, 1):
            return cast(values, dtype)
        return apply(functions.affine, values, std, mean, dtype=dtype)

    def uniform(self, low: Any, high: Any, dtype: AnyDType) -> Any:
        low, high = as_scalar("rand", f64, low), as_scalar("rand", f64, high)
        # Rounding must not carry a draw out of [low, high).
        with np.errstate(all="ignore"):
            least, most, up, down = np.array([low, high, math.inf, -math.inf]).astype(dtype._numpy)
            finite = math.isfinite(float(most) - float(least))
            least = float(np.nextafter(least, up) if float(least) < low else least)
            most = float(np.nextafter(most, down) if float(most) >= high else most)
        if not (least <= most and finite):
            raise ArgumentError(
                f"rand: [{low}, {high}) must hold some {dtype}, and be finite in it"
            )
        unit = self.standard("uniform", dtype)
        return apply(_between, unit, low, high, least, most, dtype=dtype)

    def integers(self, low: Any, high: Any, dtype: AnyDType) -> Any:
        low, high = as_int("randint", "lo", low), as_int("randint", "hi", high)
        width = high - low
        if not 0 < width < 2**63:
            raise ArgumentError(f"randint: [{low}, {high}) must hold from 1 to 2**63 - 1 ints")
        for bound in (low, high - 1):
            if bound not in dtype._int_range:
                raise out_of_range("randint", bound, dtype)
        # Words beyond the last whole multiple of the width would favour small values. They are
        # drawn again until that is less likely than 2**-32, which for most widths is at once.
        excess = 2**63 % width
        words, unfair = self.standard("bits", i64), excess / 2**63
        while unfair > 2**-32:
            words = apply(_redrawn, words, self.standard("bits", i64), 2**63 - 1 - excess)
            unfair *= excess / 2**63
        return apply(_within, words, low, width, dtype=dtype)

    def permutation(self, dtype: AnyDType) -> Any:
        if self.shape[0] - 1 > dtype._int_range[-1]:
            raise out_of_range("randperm", self.shape[0] - 1, dtype)
        return cast(argsort(self.standard("bits", i64), 0, False), dtype)


def _between(unit: Expr, low: Expr, high: Expr, least: Expr, most: Expr) -> Expr:
    return functions.clamp(low * (1 - unit) + high * unit, least, most)


def _redrawn(word: Expr, spare: Expr, last_fair: Expr) -> Expr:
    return pick((word & 2**63 - 1) <= last_fair, word, spare)


def _within(word: Expr, low: Expr, width: Expr) -> Expr:
    return low + functions.mod(word & 2**63 - 1, width)


def _bad_weights(op: str, positive: int, needed: int) -> Error:
    return ArgumentError(
        f"multinomial: each row needs finite probabilities, none negative and at least {needed} "
        f"above 0; a row has {'an invalid one' if positive < 0 else f'{positive} above 0'}"
    )


def _weight_score(weight: Expr, size: Expr) -> Expr:
    """Sums to a row's number of positive weights, or to less than 0 if one is invalid."""
    return pick(functions.isfinite(weight) & (weight >= 0), pick(weight > 0, 1, 0), -size)


def _valid_weights(weight: Expr, score: Expr, needed: Expr) -> Expr:
    return checked(weight, score < needed, _bad_weights, score, needed)


def _race(weight: Expr, unit: Expr) -> Expr:
    """The inverse of an exponential waiting time: the first to arrive are the sample."""
    return pick(weight > 0, weight / -functions.log1p(-unit), -1)


def _probe(found: Expr, step: Expr, last: Expr) -> Expr:
    return functions.minimum(found + step - 1, last)


def _advanced(passed: Expr, probe: Expr, found: Expr, last: Expr) -> Expr:
    return pick(passed, functions.minimum(probe + 1, last), found)


def multinomial(
    probs: TensorImpl, n: int, replacement: bool, dtype: AnyDType, generator: Generator
) -> Any:
    check_tensor("multinomial", probs, Kind.FLOAT, "probs")
    n = as_size("multinomial", "n", n)
    needed = 1 if replacement else max(n, 1)
    if not probs.shape or probs.shape[-1] < needed:
        raise ShapeError(
            f"multinomial: the last dim of shape {probs.shape} must have at least {needed} "
            "entries; to draw one more than once, pass replacement=True"
        )
    if probs.shape[-1] - 1 not in dtype._int_range:
        raise out_of_range("multinomial", probs.shape[-1] - 1, dtype)
    check_limits((*probs.shape[:-1], n))
    size, weights = probs.shape[-1], cast(detach(probs), f64)
    score = reduce("sum", apply(_weight_score, weights, size), -1, keepdim=True)
    weights = apply(_valid_weights, weights, score, needed)
    shape = (*probs.shape[:-1], n if replacement else size)
    unit = Draws(generator, shape, probs.device, probs.is_meta).standard("uniform", f64)
    if not replacement:
        keys = apply(_race, weights, unit)
        first = reduce("argmax", keys, -1, keepdim=True) if n == 1 else topk(keys, n, -1, True)[1]
        return cast(first, dtype)
    if probs.dtype is f64:  # whose running totals could overflow
        weights = apply(div, weights, reduce("max", weights, -1, keepdim=True))
    return cast(_search(weights, unit), dtype)


def _search(weights: TensorImpl, unit: TensorImpl) -> TensorImpl:
    """A binary search for the first running total above each draw."""
    size, totals = weights.shape[-1], cumsum(weights, -1)
    targets = apply(mul, unit, views.narrow(totals, -1, -1, 1))
    found: TensorImpl = filled(unit, 0, dtype=i64)
    for bit in reversed(range((size - 1).bit_length())):
        probe = apply(_probe, found, 1 << bit, size - 1)
        passed = apply(le, gather(totals, probe, -1), targets)
        found = apply(_advanced, passed, probe, found, size - 1)
    return found
