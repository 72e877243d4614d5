"""Softmax and RMS norm, with as few passes and temporaries as NumPy allows."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.backends.cpu.blocking import SHARE, by_rows
from gputensor.backends.cpu.sums import column_sums, row_dot, row_sums
from gputensor.core.backend import Array
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward


def dense(x: Array) -> Array:
    """Widened and contiguous: only then does NumPy add a row pairwise."""
    return np.ascontiguousarray(widen(x))


def workspace(out: Array) -> Array | None:
    """`out` if a result can be worked out in it, which spares the cache a temporary."""
    return out if out.itemsize > 2 and out.flags.c_contiguous else None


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


def inverse_rms(x: Array, eps: float) -> Array:
    scale: Array = 1 / np.sqrt(row_dot(x, x) / x.shape[-1] + eps)
    return scale


@computes(RmsNorm)
def rms_norm(primitive: RmsNorm, x: Array, weight: Array, out: Array, eps: float) -> None:
    def of_rows(x: Array, out: Array) -> None:
        x = dense(x)
        normed = np.multiply(x, inverse_rms(x, eps), workspace(out))
        np.multiply(normed, widen(weight), out, casting="unsafe")

    by_rows(of_rows, x, out)


@computes(RmsNormBackward)
def rms_norm_backward(
    primitive: RmsNormBackward, grad: Array, x: Array, weight: Array, *rest: Any
) -> None:
    *addend, x_grad, weight_grad, eps = rest

    def of_rows(grad: Array, x: Array, x_grad: Array, *addend: Array) -> Array:
        grad, x = dense(grad), dense(x)
        scale = inverse_rms(x, eps)
        normed = x * scale
        sums = column_sums(grad, normed)
        weighted = np.multiply(grad, widen(weight), workspace(x_grad))
        normed *= row_dot(weighted, normed) / x.shape[-1]
        weighted -= normed
        np.multiply(weighted, scale, x_grad, casting="unsafe")
        if addend:
            x_grad += addend[0]
        return sums

    store(weight_grad, np.sum(by_rows(of_rows, grad, x, x_grad, *addend), 0))
