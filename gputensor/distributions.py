"""Probability distributions, with PyTorch's arguments. Nothing here waits for the GPU."""

import math
from typing import Any, Self

import numpy as np

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.layout import Shape
from gputensor.ops import checks
from gputensor.ops.checks import ShapeLike
from gputensor.ops.generator import Generator
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.nn.cross_entropy import times_or_zero
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, filled, upcast
from gputensor.ops.pointwise.expression import Expr, Formula, Literal, checked, eq, pick
from gputensor.ops.precision import widened
from gputensor.tensors import FloatTensor, IntTensor, Tensor
from gputensor.tensors.creation import scalar
from gputensor.tensors.sampling import multinomial, rand, randn

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal", "kl_divergence"]

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def _requirement(name: str, message: str, holds: Formula) -> Formula:
    """A formula that gives x back. Where `holds(x)` is false, it reports as a bad index does."""

    def fault(*_: object) -> ArgumentError:
        return ArgumentError(f"{name}: {message}")

    def formula(x: Expr) -> Expr:
        is_valid: Any = holds(x)
        return pick(checked(is_valid, ~is_valid, fault, Literal(0), Literal(0)), x, 0)

    formula.__name__ = name
    return formula


_SCALE = _requirement("Normal", "scale must be above 0", lambda x: x > 0)
_WEIGHT = _requirement("Categorical", "probs must be at least 0", lambda x: x >= 0)
_TOTAL = _requirement(
    "Categorical", "each row needs a possible class, and no NaN or +inf", fn.isfinite
)
_CLASS = _requirement("Categorical", "a class must be at least 0", lambda x: x >= 0)
_CHANCE = _requirement("Bernoulli", "probs must be from 0 to 1", lambda x: (x >= 0) & (x <= 1))
_LOGIT = _requirement("Bernoulli", "logits must not be NaN", lambda x: eq(x, x))
_OUTCOME = _requirement("Bernoulli", "a value must be 0 or 1", lambda x: eq(x, 0) | eq(x, 1))


def _floats(op: str, **values: Any) -> list[FloatTensor]:
    """Tensors of one dtype and shape. A number follows the others, and autocast gives f32."""
    tensors = {name: widened(x) for name, x in values.items() if checks.python_number(x) is None}
    for name, x in tensors.items():
        checks.check_tensor(op, x, Kind.FLOAT, name)
    like = next(iter(tensors.values())) if tensors else scalar(0.0)
    shape = like.shape
    for x in tensors.values():
        checks.check_same_dtype(op, like, x)
        checks.check_same_device(op, like, x)
        shape = checks.broadcast_shapes(op, shape, x.shape)
    return [
        (tensors[name] if name in tensors else filled(like, float(x), ())).broadcast_as(shape)
        for name, x in values.items()
    ]


def _one_of(op: str, probs: Any, logits: Any) -> FloatTensor:
    if (probs is None) == (logits is None):
        raise ArgumentError(f"{op}: needs either probs or logits, and not both")
    return (_floats(op, logits=logits) if probs is None else _floats(op, probs=probs))[0]


def _off_the_ends(probs: FloatTensor) -> FloatTensor:
    """Within a rounding error of 0 and 1, so that logarithms are finite; in f32 for a half."""
    eps = float(np.finfo(probs.dtype._compute._numpy).eps)
    return upcast(probs).clamp(eps, 1 - eps)


class Distribution:
    """The base of the distributions. Each holds a batch of them, of `batch_shape`."""

    batch_shape: Shape
    event_shape: Shape = ()
    has_rsample = False

    @property
    def mean(self) -> FloatTensor:
        """The expected value of each."""
        raise NotImplementedError

    @property
    def variance(self) -> FloatTensor:
        """The variance of each."""
        raise NotImplementedError

    @property
    def stddev(self) -> FloatTensor:
        """The root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: ShapeLike = (), *, generator: Generator | None = None) -> Tensor:
        """Draws of shape (*sample_shape, *batch_shape), through which no gradient flows."""
        return self.rsample(sample_shape, generator=generator).detach()

    def rsample(
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> FloatTensor:
        """Draws that are differentiable in the parameters, if the class `has_rsample`."""
        raise KindError(
            f"{type(self).__name__}: its draws have no gradient, so it has no rsample; use sample, "
            "and differentiate log_prob"
        )

    def log_prob(self, value: Any) -> FloatTensor:
        """The logarithm of the probability or the density. `value` broadcasts with the batch."""
        raise NotImplementedError

    def entropy(self) -> FloatTensor:
        """In nats, for each."""
        raise NotImplementedError

    def _divergence(self, other: Self) -> FloatTensor:
        raise NotImplementedError

    def _shape_of(self, sample_shape: ShapeLike) -> Shape:
        return checks.as_shape("sample", sample_shape) + self.batch_shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape})"


class Normal(Distribution):
    """Gaussians with the mean `loc` and the standard deviation `scale`, which broadcast."""

    has_rsample = True

    def __init__(self, loc: FloatTensor | float, scale: FloatTensor | float) -> None:
        self.loc, given = _floats("Normal", loc=loc, scale=scale)
        self.scale, self.batch_shape = apply(_SCALE, given), given.shape
        is_of_numbers = not any(isinstance(x, Tensor) for x in (loc, scale))
        self._numbers: Any = (loc, scale) if is_of_numbers else None

    def _beside(self, x: object) -> "Normal":
        """One made of two numbers, such as a prior, takes the dtype and device of what it meets."""
        if self._numbers is None or not isinstance(x, FloatTensor):
            return self
        return Normal(filled(x, float(self._numbers[0]), ()), self._numbers[1])

    @property
    def mean(self) -> FloatTensor:
        """`loc`."""
        return self.loc

    @property
    def variance(self) -> FloatTensor:
        """The square of `scale`."""
        return self.scale.sqr()

    def rsample(
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> FloatTensor:
        """loc + scale * noise."""
        shape, loc = self._shape_of(sample_shape), self.loc
        noise = randn(shape, dtype=loc.dtype, device=loc.device, generator=generator)
        return apply(fn.affine, noise, self.scale, loc)

    def log_prob(self, value: FloatTensor | float) -> FloatTensor:
        """The logarithm of the density."""
        p = self._beside(value)
        given = _floats("Normal.log_prob", loc=p.loc, value=value)[1]
        return apply(_normal_log_prob, p.loc, p.scale, given)

    def entropy(self) -> FloatTensor:
        """ln(scale · √(2πe))."""
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)

    def _divergence(self, other: Self) -> FloatTensor:
        p = self._beside(other.loc)
        q = other._beside(p.loc)
        checks.check_same_dtype("kl_divergence", p.loc, q.loc)
        return apply(_normal_divergence, p.loc, p.scale, q.loc, q.scale)


def _normal_log_prob(loc: Expr, scale: Expr, value: Expr) -> Expr:
    return -0.5 * fn.sqr((value - loc) / scale) - fn.ln(scale) - _LOG_ROOT_TAU


def _normal_divergence(loc: Expr, scale: Expr, other_loc: Expr, other_scale: Expr) -> Expr:
    ratio = scale / other_scale
    return 0.5 * (fn.sqr(ratio) + fn.sqr((loc - other_loc) / other_scale) - 1) - fn.ln(ratio)


class Categorical(Distribution):
    """A choice among the classes along the last dim, by `probs` or `logits`.

    Neither need be normalized, and the attributes of those names are. A logit of -inf rules its
    class out. Classes are no numbers, so the mean and the variance are NaN, as in PyTorch.
    """

    def __init__(self, probs: FloatTensor | None = None, logits: FloatTensor | None = None) -> None:
        given = _one_of("Categorical", probs, logits)
        if not given.shape or not given.shape[-1]:
            raise ShapeError(f"Categorical: shape {given.shape} has no classes along a last dim")
        self.batch_shape = given.shape[:-1]
        if probs is None:
            self.logits = apply(_if_valid, given.log_softmax(-1), _peak(given))
            self.probs = self.logits.exp()
        else:
            weights = apply(_WEIGHT, given)
            self.probs = apply(_TOTAL, weights / weights.sum(-1, keepdim=True))
            self.logits = _off_the_ends(self.probs).log().cast(given.dtype)

    @property
    def mean(self) -> FloatTensor:
        """NaN."""
        return filled(self.probs, math.nan, self.batch_shape)

    @property
    def variance(self) -> FloatTensor:
        """NaN."""
        return self.mean

    def sample(
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> IntTensor:
        """Classes, as i64."""
        shape, count = (
            self._shape_of(sample_shape),
            math.prod(checks.as_shape("sample", sample_shape)),
        )
        rows = self.probs.detach().reshape((math.prod(self.batch_shape), self.probs.shape[-1]))
        return multinomial(rows, count, True, generator=generator).T.reshape(shape)

    def log_prob(self, value: IntTensor) -> FloatTensor:
        """The normalized logit of each class in `value`."""
        op = "Categorical.log_prob"
        checks.check_tensor(op, value, Kind.INT, "the value")
        shape = checks.broadcast_shapes(op, value.shape, self.batch_shape)
        classes = apply(_CLASS, value.cast_int()).broadcast_as(shape).unsqueeze(-1)
        logits = self.logits.broadcast_as((*shape, self.logits.shape[-1]))
        return gather(logits, classes, -1).squeeze(-1)

    def entropy(self) -> FloatTensor:
        """-Σ p · ln(p)."""
        return -apply(_weighted, self.probs, self.logits).sum(-1)

    def _divergence(self, other: Self) -> FloatTensor:
        checks.check_same_dtype("kl_divergence", self.probs, other.probs)
        if self.probs.shape[-1] != other.probs.shape[-1]:
            raise ShapeError(
                f"kl_divergence: p has {self.probs.shape[-1]} classes and q {other.probs.shape[-1]}"
            )
        return apply(_outcome_divergence, self.probs, self.logits, other.probs, other.logits).sum(
            -1
        )


def _peak(logits: FloatTensor) -> FloatTensor:
    return logits.detach().max(-1, keepdim=True)


def _if_valid(normalized: Expr, peak: Expr) -> Expr:
    """The first, once each row's greatest logit has been checked."""
    checked_peak: Any = _TOTAL(peak)
    return pick(fn.isfinite(checked_peak), normalized, 0)


def _weighted(p: Expr, log: Expr) -> Expr:
    """Masked first, so that an impossible outcome puts no NaN in the gradient."""
    return p * pick(eq(p, 0), 0, log)


def _outcome_divergence(p: Expr, log_p: Expr, q: Expr, log_q: Expr) -> Expr:
    is_possible = ~eq(p, 0)
    difference = pick(is_possible & ~eq(q, 0), log_p - log_q, 0)
    return pick(is_possible & eq(q, 0), math.inf, p * difference)


class Bernoulli(Distribution):
    """1 with the probability `probs`, or sigmoid(`logits`), and else 0."""

    def __init__(
        self, probs: FloatTensor | float | None = None, logits: FloatTensor | float | None = None
    ) -> None:
        given = _one_of("Bernoulli", probs, logits)
        self.batch_shape = given.shape
        if probs is None:
            self.logits = apply(_LOGIT, given)
            self.probs = self.logits.sigmoid()
        else:
            self.probs = apply(_CHANCE, given)
            self.logits = apply(_logit, _off_the_ends(self.probs), dtype=given.dtype)

    @property
    def mean(self) -> FloatTensor:
        """`probs`."""
        return self.probs

    @property
    def variance(self) -> FloatTensor:
        """p · (1 - p)."""
        return self.probs * (1 - self.probs)

    def sample(
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> FloatTensor:
        """Ones and zeros, in the dtype of `probs`."""
        shape, probs = self._shape_of(sample_shape), upcast(self.probs.detach())
        draws = rand(shape, dtype=probs.dtype, device=probs.device, generator=generator)
        return (draws < probs).cast_float(self.probs.dtype)

    def log_prob(self, value: FloatTensor | float) -> FloatTensor:
        """ln(p) where the value is 1, and ln(1 - p) where it is 0."""
        given = _floats("Bernoulli.log_prob", logits=self.logits, value=value)[1]
        return -apply(_binary_cross_entropy, self.logits, apply(_OUTCOME, given))

    def entropy(self) -> FloatTensor:
        """-p · ln(p) - (1 - p) · ln(1 - p)."""
        return apply(_binary_cross_entropy, self.logits, self.probs)

    def _divergence(self, other: Self) -> FloatTensor:
        checks.check_same_dtype("kl_divergence", self.probs, other.probs)
        return apply(_bernoulli_divergence, self.probs, self.logits, other.probs, other.logits)


def _logit(p: Expr) -> Expr:
    return fn.ln(p) - fn.log1p(-p)


def _binary_cross_entropy(logit: Expr, p: Expr) -> Expr:
    return times_or_zero(p, fn.softplus(-logit)) + times_or_zero(1 - p, fn.softplus(logit))


def _bernoulli_divergence(p: Expr, p_logit: Expr, q: Expr, q_logit: Expr) -> Expr:
    one = _outcome_divergence(p, -fn.softplus(-p_logit), q, -fn.softplus(-q_logit))
    return one + _outcome_divergence(1 - p, -fn.softplus(p_logit), 1 - q, -fn.softplus(q_logit))


def kl_divergence(p: Distribution, q: Distribution) -> FloatTensor:
    """KL(p ‖ q) of two distributions of one class, whose batches broadcast."""
    for family in Normal, Categorical, Bernoulli:
        if isinstance(p, family) and isinstance(q, family):
            return p._divergence(q)  # type: ignore[arg-type]
    raise KindError(
        "kl_divergence: needs two Normals, two Categoricals or two Bernoullis, not "
        f"{type(p).__name__} and {type(q).__name__}"
    )
