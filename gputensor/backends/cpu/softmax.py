"""Softmax, with as few passes and temporaries as NumPy allows."""

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.blocking import SHARE, by_rows
from gputensor.backends.cpu.rows import dense, workspace
from gputensor.backends.cpu.sums import row_dot, row_sums
from gputensor.core.backend import Array
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward


@computes(Softmax)
def softmax(primitive: Softmax, x: Array, out: Array) -> None:
    of_rows = _log_softmax if primitive.log else _softmax
    if x.size <= SHARE:
        of_rows(x, out)
    else:
        by_rows(of_rows, x, out)


def _shifted(x: Array, out: Array) -> Array:
    x = dense(x)
    shifted: Array = np.subtract(x, np.maximum.reduce(x, -1, keepdims=True), workspace(out))
    return shifted


def _softmax(x: Array, out: Array) -> None:
    powers = _shifted(x, out)
    np.exp(powers, powers)
    np.divide(powers, row_sums(powers), out, casting="unsafe")


def _log_softmax(x: Array, out: Array) -> None:
    shifted = _shifted(x, out)
    np.subtract(shifted, np.log(row_sums(np.exp(shifted))), out, casting="unsafe")


@computes(SoftmaxBackward)
def softmax_backward(primitive: SoftmaxBackward, grad: Array, y: Array, out: Array) -> None:
    def of_rows(grad: Array, y: Array, out: Array) -> None:
        grad, y = dense(grad), dense(y)
        if primitive.log:
            shares = np.exp(y, workspace(out))
            shares *= row_sums(grad)
            np.subtract(grad, shares, out, casting="unsafe")
        else:
            centered = np.subtract(grad, row_dot(grad, y), workspace(out))
            np.multiply(centered, y, out, casting="unsafe")

    by_rows(of_rows, grad, y, out)
