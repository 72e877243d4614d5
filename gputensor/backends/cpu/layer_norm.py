"""Layer norm, a block of rows at a time so that its several passes stay in the cache."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.backends.cpu.row_blocks import as_rows, row_blocks
from gputensor.backends.cpu.rows import dense, row_dot
from gputensor.core.backend import Array
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward

_MOST_F32_TERMS = 256


def _row_mean(x: Array) -> Array:
    mean: Array = row_dot(x, np.ones(x.shape[-1], x.dtype)) / x.shape[-1]  # BLAS beats np.sum
    return mean


def _column_sums(x: Array) -> Array:
    """NumPy adds rows one after another, so many of them need the slower f64."""
    sums: Array = x.sum(0, np.float64 if len(x) > _MOST_F32_TERMS else None)
    return sums


def _normalized(x: Array, eps: float) -> tuple[Array, Array]:
    x = dense(x)
    normed = x - _row_mean(x)
    normed -= _row_mean(normed)  # takes out the rounding of the first mean
    scale = 1 / np.sqrt(row_dot(normed, normed) / x.shape[-1] + eps)
    normed *= scale
    return normed, scale


@computes(LayerNorm)
def layer_norm(primitive: LayerNorm, x: Array, *rest: Any) -> None:
    *parameters, out, eps = rest
    x, out, parameters = as_rows(x), as_rows(out), [widen(values) for values in parameters]
    for block in row_blocks(x):
        normed, _ = _normalized(x[block], eps)
        if primitive.weighted:
            normed *= parameters[0]
        if primitive.biased:
            normed += parameters[-1]
        out[block] = normed


@computes(LayerNormBackward)
def layer_norm_backward(primitive: LayerNormBackward, grad: Array, x: Array, *rest: Any) -> None:
    optional_count = primitive.weighted + primitive.adds
    optional, (grad_x, *wanted, eps) = rest[:optional_count], rest[optional_count:]
    weight, addend = optional[: primitive.weighted], optional[primitive.weighted :]
    grad, x, grad_x = as_rows(grad), as_rows(x), as_rows(grad_x)
    sums = np.zeros((len(wanted), x.shape[-1]), np.float64)
    for block in row_blocks(x):
        grads = dense(grad[block])
        normed, scale = _normalized(x[block], eps)
        if primitive.wants_weight:
            sums[0] += _column_sums(grads * normed)
        if primitive.wants_bias:
            sums[-1] += _column_sums(grads)
        weighted = grads * widen(weight[0]) if weight else grads
        normed *= row_dot(weighted, normed) / -x.shape[-1]
        normed += weighted
        normed -= _row_mean(weighted)
        np.multiply(normed, scale, out=grad_x[block], casting="unsafe")
    if addend:
        grad_x += as_rows(addend[0])
    for out, total in zip(wanted, sums):
        store(out, total)
