"""Activations, with PyTorch's meanings."""

from typing import Literal

from gputensor.core.dtypes import Kind
from gputensor.ops.checks import as_scalar, check_choice, check_tensor
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, Formula, pick
from gputensor.tensors import FloatTensor


def _each(op: str, formula: Formula, input: FloatTensor, *settings: float) -> FloatTensor:
    check_tensor(op, input, Kind.FLOAT)
    return apply(formula, input, *[as_scalar(op, input.dtype, value) for value in settings])


def relu(input: FloatTensor) -> FloatTensor:
    """max(x, 0)."""
    return _each("relu", functions.relu, input)


def leaky_relu(input: FloatTensor, negative_slope: float = 0.01) -> FloatTensor:
    """x where it is positive, else negative_slope · x."""
    return _each("leaky_relu", functions.leaky_relu, input, negative_slope)


def _elu(x: Expr, alpha: Expr) -> Expr:
    # The branch that is not taken must stay finite, or its zero gradient would become NaN.
    return pick(x > 0, x, alpha * functions.expm1(pick(x > 0, 0, x)))


def elu(input: FloatTensor, alpha: float = 1.0) -> FloatTensor:
    """x where it is positive, else alpha · (exp(x) - 1)."""
    return _each("elu", _elu, input, alpha)


def gelu(input: FloatTensor, approximate: Literal["none", "tanh"] = "none") -> FloatTensor:
    """x · Φ(x): exact unless `approximate="tanh"`. The tensor method `gelu` is the tanh form."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return _each("gelu", functions.gelu if approximate == "tanh" else functions.gelu_erf, input)


def silu(input: FloatTensor) -> FloatTensor:
    """x · sigmoid(x)."""
    return _each("silu", functions.silu, input)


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
    return _each("softplus", _softplus, input, beta, threshold)


def softmax(input: FloatTensor, dim: int) -> FloatTensor:
    """exp(x), scaled to sum to 1 along `dim`."""
    check_tensor("softmax", input, Kind.FLOAT)
    return input.softmax(dim)


def log_softmax(input: FloatTensor, dim: int) -> FloatTensor:
    """ln(softmax(x)), without overflow."""
    check_tensor("log_softmax", input, Kind.FLOAT)
    return input.log_softmax(dim)
