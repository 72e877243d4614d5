"""Layer norm, a block of rows at a time so that its several passes stay in the cache."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.backends.cpu.blocking import by_rows
from gputensor.backends.cpu.rows import dense, inverse_rms, workspace
from gputensor.backends.cpu.sums import column_sums, row_dot, row_sums
from gputensor.core.backend import Array
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward


def _row_mean(x: Array) -> Array:
    means: Array = row_sums(x) / x.shape[-1]
    return means


def _normalized(x: Array, eps: float, out: Array) -> tuple[Array, Array]:
    x = dense(x)
    normed = np.subtract(x, _row_mean(x), workspace(out))
    normed -= _row_mean(normed)  # takes out the rounding of the first mean
    scale = inverse_rms(normed, eps)
    normed *= scale
    return normed, scale


@computes(LayerNorm)
def layer_norm(primitive: LayerNorm, x: Array, *rest: Any) -> None:
    *parameters, out, eps = rest
    parameters = [widen(values) for values in parameters]

    def of_rows(x: Array, out: Array) -> None:
        normed, _ = _normalized(x, eps, out)
        if primitive.weighted:
            normed *= parameters[0]
        if primitive.biased:
            normed += parameters[-1]
        if normed is not out:
            out[...] = normed

    by_rows(of_rows, x, out)


@computes(LayerNormBackward)
def layer_norm_backward(primitive: LayerNormBackward, grad: Array, x: Array, *rest: Any) -> None:
    optional_count = primitive.weighted + primitive.adds
    optional, (grad_x, *wanted, eps) = rest[:optional_count], rest[optional_count:]
    weight, addend = optional[: primitive.weighted], optional[primitive.weighted :]

    def of_rows(grad: Array, x: Array, grad_x: Array, *addend: Array) -> list[Array]:
        grad = dense(grad)
        normed, scale = _normalized(x, eps, grad_x)
        sums = [column_sums(grad, normed)] if primitive.wants_weight else []
        sums += [column_sums(grad)] if primitive.wants_bias else []
        weighted = grad * widen(weight[0]) if weight else grad
        normed *= row_dot(weighted, normed) / -x.shape[-1]
        normed += weighted
        normed -= _row_mean(weighted)
        np.multiply(normed, scale, grad_x, casting="unsafe")
        if addend:
            grad_x += addend[0]
        return sums

    for out, sums in zip(wanted, zip(*by_rows(of_rows, grad, x, grad_x, *addend))):
        store(out, np.sum(sums, 0))
