"""Layer norm, a block of rows at a time so that its several passes stay in the cache."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.backends.cpu.row_blocks import as_rows, row_blocks
from gputensor.backends.cpu.rows import dense, row_dot
from gputensor.core.backend import Array
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward


def _row_mean(x: Array) -> Array:
    mean: Array = x.sum(-1, keepdims=True) / x.shape[-1]
    return mean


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
    *weight, grad_x, grad_parameters, eps = rest
    grad, x, grad_x = as_rows(grad), as_rows(x), as_rows(grad_x)
    sums = np.zeros(grad_parameters.shape, np.float64)
    for block in row_blocks(x):
        grads = dense(grad[block])
        normed, scale = _normalized(x[block], eps)
        if primitive.wants_weight:
            sums[0] += (grads * normed).sum(0, np.float64)
        if primitive.wants_bias:
            sums[-1] += grads.sum(0, np.float64)
        weighted = grads * widen(weight[0]) if weight else grads
        normed *= row_dot(weighted, normed) / -x.shape[-1]
        normed += weighted
        normed -= _row_mean(weighted)
        normed *= scale
        grad_x[block] = normed
    store(grad_parameters, sums)
