"""RMS, layer, batch and group norm."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, dense, store, widen, workspace
from gputensor.backends.cpu.reductions import column_sums, row_dot, row_sums
from gputensor.backends.cpu.threads import by_rows, in_parallel
from gputensor.core import primitives as prims
from gputensor.core.dtypes import Array
from gputensor.core.layout import Shape

# RMS and layer norm, a block of rows at a time so that their passes stay in the cache.


def _inverse_rms(x: Array, eps: float) -> Array:
    scale: Array = 1 / np.sqrt(row_dot(x, x) / x.shape[-1] + eps)
    return scale


@computes(prims.RmsNorm)
def rms_norm(primitive: prims.RmsNorm, x: Array, weight: Array, out: Array, eps: float) -> None:
    def of_rows(x: Array, out: Array) -> None:
        x = dense(x)
        normed = np.multiply(x, _inverse_rms(x, eps), workspace(out))
        np.multiply(normed, widen(weight), out, casting="unsafe")

    by_rows(of_rows, x, out)


@computes(prims.RmsNormBackward)
def rms_norm_backward(
    primitive: prims.RmsNormBackward, grad: Array, x: Array, weight: Array, *rest: Any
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


@computes(prims.LayerNorm)
def layer_norm(primitive: prims.LayerNorm, x: Array, *rest: Any) -> None:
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


@computes(prims.LayerNormBackward)
def layer_norm_backward(
    primitive: prims.LayerNormBackward, grad: Array, x: Array, *rest: Any
) -> None:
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


# The reductions of batch and group norm: blocks that fit the cache, added up in f64.

_BLOCK = 2**17
# einsum may add a block's values one after another, which drifts in f32 if they are many.
_MOST_TERMS = 2**12


def _blocks(shape: Shape, dims: Shape) -> list[tuple[slice, ...]]:
    cuts, elements, terms = [], 1, 1
    for dim, size in reversed(list(enumerate(shape))):
        room = min(_BLOCK // elements, _MOST_TERMS // terms if dim in dims else size)
        length = min(max(room, 1), size)
        elements, terms = elements * length, terms * (length if dim in dims else 1)
        cuts.append([slice(start, start + length) for start in range(0, size, length)])
    return list(product(*cuts[::-1]))


def _sums(products: Callable[..., Sequence[Sequence[Array]]], dims: Shape, *arrays: Array) -> Array:
    """Sums over `dims`, stacked. `products` takes a block of each array and gives their factors."""
    shape = arrays[0].shape
    axes = list(range(len(shape)))
    kept = [dim for dim in axes if dim not in dims]
    whole = [np.broadcast_to(array, shape) for array in arrays]

    def work(block: tuple[slice, ...]) -> list[Array]:
        each = products(*(widen(array[block]) for array in whole))
        return [np.einsum(*(a for f in factors for a in (f, axes)), kept) for factors in each]

    blocks = _blocks(shape, dims)
    parts = in_parallel(work, blocks)
    totals = np.zeros((len(parts[0]), *(shape[dim] for dim in kept)))
    for block, part in zip(blocks, parts):
        totals[(slice(None), *(block[dim] for dim in kept))] += part
    return np.expand_dims(totals, [dim + 1 for dim in dims])


@computes(prims.Moments)
def moments(
    primitive: prims.Moments, x: Array, center: Array, residual: Array, variance: Array
) -> None:
    def distances(x: Array, center: Array) -> Sequence[Sequence[Array]]:
        distance = x - center
        return [distance], [distance, distance]

    dims, count = primitive.dims, prod(x.shape[dim] for dim in primitive.dims)
    center[...] = _sums(lambda x: [[x]], dims, x)[0] / count
    residual[...], mean_square = rest = _sums(distances, dims, x, center) / count
    variance[...] = np.maximum(mean_square - rest[0] ** 2, 0)


@computes(prims.CenteredSums)
def centered_sums(
    primitive: prims.CenteredSums, grad: Array, x: Array, center: Array, out: Array
) -> None:
    out[...] = _sums(lambda g, x, c: ([g], [g, x - c]), primitive.dims, grad, x, center)
