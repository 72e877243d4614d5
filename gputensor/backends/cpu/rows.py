"""Softmax and RMS norm, with as few passes and temporaries as NumPy allows."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.core.backend import Array
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward

# BLAS adds a dot product in a few running sums, which drift on longer rows.
_LONGEST_DOT = 2**13


def dense(x: Array) -> Array:
    """Widened and contiguous: only then does NumPy add a row pairwise."""
    return np.ascontiguousarray(widen(x))


def row_dot(a: Array, b: Array) -> Array:
    products: Array = np.vecdot(a, b) if a.shape[-1] <= _LONGEST_DOT else (a * b).sum(-1)
    return products[..., None]


@computes(Softmax)
def softmax(primitive: Softmax, x: Array, out: Array) -> None:
    x = dense(x)
    shifted = x - x.max(-1, keepdims=True)
    if primitive.log:
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    else:
        np.exp(shifted, out=shifted)
        shifted /= shifted.sum(-1, keepdims=True)
    out[...] = shifted


@computes(SoftmaxBackward)
def softmax_backward(primitive: SoftmaxBackward, grad: Array, y: Array, out: Array) -> None:
    grad, y = dense(grad), dense(y)
    if primitive.log:
        out[...] = grad - np.exp(y) * grad.sum(-1, keepdims=True)
    else:
        centered = grad - row_dot(grad, y)
        centered *= y
        out[...] = centered


def _inverse_rms(x: Array, eps: float) -> Array:
    scale: Array = 1 / np.sqrt(row_dot(x, x) / x.shape[-1] + eps)
    return scale


@computes(RmsNorm)
def rms_norm(primitive: RmsNorm, x: Array, weight: Array, out: Array, eps: float) -> None:
    x = dense(x)
    normed = x * _inverse_rms(x, eps)
    normed *= widen(weight)
    out[...] = normed


@computes(RmsNormBackward)
def rms_norm_backward(
    primitive: RmsNormBackward, grad: Array, x: Array, weight: Array, *rest: Any
) -> None:
    *addend, x_grad, weight_grad, eps = rest
    grad, x = dense(grad), dense(x)
    columns = x.shape[-1]
    scale = _inverse_rms(x, eps)
    normed = x * scale
    store(weight_grad, (grad * normed).reshape(-1, columns).sum(0, np.float64))
    weighted = grad * widen(weight)
    normed *= row_dot(weighted, normed) / columns
    weighted -= normed
    weighted *= scale
    x_grad[...] = weighted
    if addend:
        x_grad += addend[0]
