"""Special functions, under the names of `torch.special`."""

from gputensor.core.dtypes import Kind
from gputensor.ops.checks import check_tensor
from gputensor.ops.pointwise import special
from gputensor.ops.pointwise.arithmetic import compute
from gputensor.ops.pointwise.expression import Formula, name_of
from gputensor.tensors.function_forms import erf, expm1, log1p, log_softmax, logsumexp, softmax
from gputensor.tensors.kinds import FloatTensor
from gputensor.tensors.math_forms import digamma, erfc, erfinv, exp2, logit, sinc, xlogy
from gputensor.tensors.spelling import function_form

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammaln",
    "log1p",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
]

expit = function_form(FloatTensor.sigmoid, "expit")
gammaln = function_form(FloatTensor.lgamma, "gammaln")
expit.__module__ = gammaln.__module__ = __name__


def _of_floats(formula: Formula, x: FloatTensor, *others: FloatTensor | float) -> FloatTensor:
    check_tensor(name_of(formula), x, Kind.FLOAT)
    return compute(formula, x, *others)


def entr(input: FloatTensor) -> FloatTensor:
    """-x · ln x, which is 0 at 0 and -inf below."""
    return _of_floats(special.entr, input)


def ndtr(input: FloatTensor) -> FloatTensor:
    """The standard normal distribution function, accurate far into its lower tail."""
    return _of_floats(special.ndtr, input)


def ndtri(input: FloatTensor) -> FloatTensor:
    """The inverse of `ndtr`."""
    return _of_floats(special.ndtri, input)


def xlog1py(input: FloatTensor, other: FloatTensor | float) -> FloatTensor:
    """x · ln(1 + other), which is 0 where x is."""
    return _of_floats(special.xlog1py, input, other)
