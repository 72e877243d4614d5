"""Activations, with PyTorch's meanings. With `inplace` the result is written to the input."""

from typing import Any, Literal

from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.ops.checks import as_dim, as_scalar, check_choice, check_companion, check_tensor
from gputensor.ops.indexing.joining import positions
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.arithmetic import compute_in_place
from gputensor.ops.pointwise.elementwise import apply, upcast
from gputensor.ops.pointwise.expression import Expr, Formula, eq, pick
from gputensor.ops.precision import lowered, widened
from gputensor.tensors import FloatTensor

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _each(
    op: str, formula: Formula, input: FloatTensor, *settings: float, inplace: bool = False
) -> FloatTensor:
    check_tensor(op, input, Kind.FLOAT)
    numbers = [as_scalar(op, input.dtype, value) for value in settings]
    return (
        compute_in_place(formula, input, *numbers) if inplace else apply(formula, input, *numbers)
    )


def relu(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """max(x, 0)."""
    return _each("relu", functions.relu, input, inplace=inplace)


def leaky_relu(
    input: FloatTensor, negative_slope: float = 0.01, inplace: bool = False
) -> FloatTensor:
    """x where it is positive, else negative_slope · x."""
    return _each("leaky_relu", functions.leaky_relu, input, negative_slope, inplace=inplace)


def _elu(x: Expr, alpha: Expr) -> Expr:
    # The branch that is not taken must stay finite, or its zero gradient would become NaN.
    return pick(x > 0, x, alpha * functions.expm1(pick(x > 0, 0, x)))


def elu(input: FloatTensor, alpha: float = 1.0, inplace: bool = False) -> FloatTensor:
    """x where it is positive, else alpha · (exp(x) - 1)."""
    return _each("elu", _elu, input, alpha, inplace=inplace)


def gelu(input: FloatTensor, approximate: Literal["none", "tanh"] = "none") -> FloatTensor:
    """x · Φ(x): exact unless `approximate="tanh"`. The tensor method `gelu` is the tanh form."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return _each("gelu", functions.gelu if approximate == "tanh" else functions.gelu_erf, input)


def silu(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """x · sigmoid(x)."""
    return _each("silu", functions.silu, input, inplace=inplace)


def sigmoid(input: FloatTensor) -> FloatTensor:
    """1 / (1 + exp(-x))."""
    return _each("sigmoid", functions.sigmoid, input)


def _logsigmoid(x: Expr) -> Expr:
    return -functions.softplus(-x)


def logsigmoid(input: FloatTensor) -> FloatTensor:
    """ln(sigmoid(x)), without overflow."""
    return _each("logsigmoid", _logsigmoid, input)


def tanh(input: FloatTensor) -> FloatTensor:
    """The hyperbolic tangent."""
    return _each("tanh", functions.tanh, input)


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return pick(x * beta > threshold, x, functions.softplus(x * beta) / beta)


def softplus(input: FloatTensor, beta: float = 1.0, threshold: float = 20.0) -> FloatTensor:
    """ln(1 + exp(beta · x)) / beta; or x itself, where beta · x is above `threshold`."""
    return _each("softplus", _softplus, widened(input), beta, threshold)


def _selu(x: Expr) -> Expr:
    return SELU_SCALE * pick(x > 0, x, SELU_ALPHA * functions.expm1(pick(x > 0, 0, x)))


def selu(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """1.0507 · elu(x, 1.6733), which keeps a mean of 0 and a variance of 1."""
    return _each("selu", _selu, input, inplace=inplace)


def _celu(x: Expr, alpha: Expr) -> Expr:
    return pick(x > 0, x, alpha * functions.expm1(pick(x > 0, 0, x) / alpha))


def celu(input: FloatTensor, alpha: float = 1.0, inplace: bool = False) -> FloatTensor:
    """x where it is positive, else alpha · (exp(x / alpha) - 1)."""
    if alpha == 0:
        raise ArgumentError("celu: alpha must not be 0")
    return _each("celu", _celu, input, alpha, inplace=inplace)


def hardtanh(
    input: FloatTensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> FloatTensor:
    """x, clamped to between the two values."""
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _each("hardtanh", functions.clamp, input, min_val, max_val, inplace=inplace)


def relu6(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """min(max(x, 0), 6)."""
    return _each("relu6", functions.clamp, input, 0, 6, inplace=inplace)


def _hardsigmoid(x: Expr) -> Expr:
    return functions.clamp_max(functions.clamp_min(x + 3, 0), 6) / 6


def hardsigmoid(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """relu6(x + 3) / 6."""
    return _each("hardsigmoid", _hardsigmoid, input, inplace=inplace)


def _hardswish(x: Expr) -> Expr:
    return x * _hardsigmoid(x)


def hardswish(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """x · hardsigmoid(x)."""
    return _each("hardswish", _hardswish, input, inplace=inplace)


def _mish(x: Expr) -> Expr:
    return x * functions.tanh(functions.softplus(x))


def mish(input: FloatTensor, inplace: bool = False) -> FloatTensor:
    """x · tanh(softplus(x))."""
    return _each("mish", _mish, input, inplace=inplace)


def _threshold(x: Expr, threshold: Expr, value: Expr) -> Expr:
    return pick(x <= threshold, value, x)


def threshold(
    input: FloatTensor, threshold: float, value: float, inplace: bool = False
) -> FloatTensor:
    """x where it is above `threshold`, else `value`."""
    return _each("threshold", _threshold, input, threshold, value, inplace=inplace)


def _hardshrink(x: Expr, lambd: Expr) -> Expr:
    return pick(functions.abs_(x) <= lambd, 0, x)


def hardshrink(input: FloatTensor, lambd: float = 0.5) -> FloatTensor:
    """0 where |x| is at most `lambd`, else x."""
    return _each("hardshrink", _hardshrink, input, lambd)


def _softshrink(x: Expr, lambd: Expr) -> Expr:
    return pick(functions.abs_(x) <= lambd, 0, x - functions.sign(x) * lambd)


def softshrink(input: FloatTensor, lambd: float = 0.5) -> FloatTensor:
    """x moved towards 0 by `lambd`, and no further."""
    if lambd < 0:
        raise ArgumentError(f"softshrink: lambd must be at least 0, not {lambd}")
    return _each("softshrink", _softshrink, input, lambd)


def _tanhshrink(x: Expr) -> Expr:
    return x - functions.tanh(x)


def tanhshrink(input: FloatTensor) -> FloatTensor:
    """x - tanh(x)."""
    return _each("tanhshrink", _tanhshrink, input)


def _softsign(x: Expr) -> Expr:
    return x / (1 + functions.abs_(x))


def softsign(input: FloatTensor) -> FloatTensor:
    """x / (1 + |x|)."""
    return _each("softsign", _softsign, input)


def prelu(input: FloatTensor, weight: FloatTensor) -> FloatTensor:
    """`leaky_relu` whose slope is a tensor: one value, or one for each channel in dim 1."""
    input, weight = lowered(input), lowered(weight)
    check_tensor("prelu", input, Kind.FLOAT)
    check_companion("prelu", input, weight, "the weight")
    if weight.shape not in ((), (1,), input.shape[1:2]):
        raise ShapeError(
            f"prelu: needs one slope, or one for each channel in dim 1 of shape {input.shape}, "
            f"not a weight of shape {weight.shape}"
        )
    slopes = weight.reshape((-1, *[1] * (input.rank - 2)) if input.rank else ())
    return apply(functions.leaky_relu, input, slopes)


def rrelu(
    input: FloatTensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> FloatTensor:
    """`leaky_relu` with slopes drawn from `lower` to `upper` in training, else with their mean."""
    check_tensor("rrelu", input, Kind.FLOAT)
    if lower > upper:
        raise ArgumentError(f"rrelu: lower {lower} is above upper {upper}")
    if not training or lower == upper:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    run: Any = compute_in_place if inplace else apply
    out: FloatTensor = run(functions.leaky_relu, input, input.rand_like(lower, upper))
    return out


def _glu(value: Expr, gate: Expr) -> Expr:
    return value * functions.sigmoid(gate)


def glu(input: FloatTensor, dim: int = -1) -> FloatTensor:
    """a · sigmoid(b), for the two halves a and b along `dim`."""
    check_tensor("glu", input, Kind.FLOAT)
    half, odd = divmod(input.shape[as_dim("glu", input, dim)], 2)
    if odd:
        raise ShapeError(f"glu: dim {dim} of shape {input.shape} must have an even size")
    return apply(_glu, input.narrow(dim, 0, half), input.narrow(dim, half, half))


def _logits(op: str, input: FloatTensor, dtype: DTypeLike | None) -> FloatTensor:
    check_tensor(op, input, Kind.FLOAT if dtype is None else None)
    return input if dtype is None else input.cast_float(dtype)


def softmax(input: FloatTensor, dim: int, *, dtype: DTypeLike | None = None) -> FloatTensor:
    """exp(x), scaled to sum to 1 along `dim`. The input is first cast to any `dtype`."""
    return _logits("softmax", input, dtype).softmax(dim, dtype=dtype)


def log_softmax(input: FloatTensor, dim: int, *, dtype: DTypeLike | None = None) -> FloatTensor:
    """ln(softmax(x)), without overflow."""
    return _logits("log_softmax", input, dtype).log_softmax(dim, dtype=dtype)


def softmin(input: FloatTensor, dim: int, *, dtype: DTypeLike | None = None) -> FloatTensor:
    """softmax(-x)."""
    return (-_logits("softmin", input, dtype)).softmax(dim, dtype=dtype)


def _perturbed(logit: Expr, uniform: Expr, tau: Expr) -> Expr:
    return (logit - functions.ln(-functions.ln(functions.maximum(uniform, 1e-30)))) / tau


def _straight_through(soft: Expr, same: Expr, chosen: Expr) -> Expr:
    return pick(chosen, 1, 0) + (soft - same)


def gumbel_softmax(
    logits: FloatTensor, tau: float = 1.0, hard: bool = False, *, dim: int = -1
) -> FloatTensor:
    """softmax((logits + Gumbel noise) / tau): a draw of a class that has a gradient.

    With `hard` the result is one-hot, and its gradient is still the soft one's.
    """
    check_tensor("gumbel_softmax", logits, Kind.FLOAT)
    wide = upcast(logits)
    soft = apply(_perturbed, wide, wide.rand_like(), tau).softmax(dim)
    if hard:
        dim = as_dim("gumbel_softmax", logits, dim)
        classes = positions((soft.shape[dim], *[1] * (soft.rank - dim - 1)), soft)
        chosen: Any = apply(eq, classes, soft.argmax(dim, keepdim=True))
        soft = apply(_straight_through, soft, soft.detach(), chosen)
    return soft.cast_float(logits.dtype)
