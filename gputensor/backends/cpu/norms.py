"""RMS and layer norm, a block of rows at a time so that their passes stay in the cache."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, store, widen
from gputensor.backends.cpu.blocking import by_rows
from gputensor.backends.cpu.rows import dense, workspace
from gputensor.backends.cpu.sums import column_sums, row_dot, row_sums
from gputensor.core.backend import Array
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward


def _inverse_rms(x: Array, eps: float) -> Array:
    scale: Array = 1 / np.sqrt(row_dot(x, x) / x.shape[-1] + eps)
    return scale


@computes(RmsNorm)
def rms_norm(primitive: RmsNorm, x: Array, weight: Array, out: Array, eps: float) -> None:
    def of_rows(x: Array, out: Array) -> None:
        x = dense(x)
        normed = np.multiply(x, _inverse_rms(x, eps), workspace(out))
        np.multiply(normed, widen(weight), out, casting="unsafe")

    by_rows(of_rows, x, out)


@computes(RmsNormBackward)
def rms_norm_backward(
    primitive: RmsNormBackward, grad: Array, x: Array, weight: Array, *rest: Any
) -> None:
    *addend, x_grad, weight_grad, eps = rest

    def of_rows(grad: Array, x: Array, x_grad: Array, *addend: Array) -> Array:
        grad, x = dense(grad), dense(x)
        scale = _inverse_rms(x, eps)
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


def _row_mean(x: Array) -> Array:
    means: Array = row_sums(x) / x.shape[-1]
    return means


def _normalized(x: Array, eps: float, out: Array) -> tuple[Array, Array]:
    x = dense(x)
    normed = np.subtract(x, _row_mean(x), workspace(out))
    normed -= _row_mean(normed)  # takes out the rounding of the first mean
    scale = _inverse_rms(normed, eps)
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
