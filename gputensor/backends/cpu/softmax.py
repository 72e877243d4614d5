"""Softmax and cross-entropy."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gputensor.backends.cpu.arrays import computes, dense, widen, workspace
from gputensor.backends.cpu.reductions import row_dot, row_sums
from gputensor.backends.cpu.threads import SHARE, by_rows, cut, in_parallel
from gputensor.core.dtypes import Array
from gputensor.core.primitives import (
    ClassLoss,
    CrossEntropy,
    CrossEntropyBackward,
    CrossEntropyWithGradient,
    Softmax,
    SoftmaxBackward,
)

# Softmax, with as few passes and temporaries as NumPy allows.

_TINY = 64
_TAME_SQUARES = 60.0**2  # below this no power overflows or vanishes, so rows need no shift


@computes(Softmax)
def softmax(primitive: Softmax, x: Array, out: Array) -> None:
    if primitive.log:
        by_rows(_log_softmax, x, out)
    elif x.size <= _TINY and x.itemsize > 2 and np.vdot(x, x) < _TAME_SQUARES:
        # Here NumPy's time goes on starting reductions and broadcasts, and this needs none.
        powers = np.exp(x)
        np.divide(powers, powers.dot(_ones(x.shape[-1], x.dtype)), out)
    else:
        by_rows(_softmax, x, out)


@cache
def _ones(width: int, dtype: np.dtype[Any]) -> Array:
    return np.ones((width, width), dtype)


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


# Cross-entropy, a block of rows at a time so that its several passes stay in the cache.


class _Target(NamedTuple):
    """The distribution that each row is held to: `kept` on its label, plus `shares`."""

    labels: Array
    kept: Array
    shares: Array | None

    def of(self, block: slice) -> "_Target":
        return _Target(self.labels[block], self.kept[block], self.shares)

    @property
    def at_labels(self) -> tuple[Array, Array]:
        return np.arange(len(self.labels)), self.labels


def _prepare(
    primitive: ClassLoss, x: Array, labels: Array, weight: list[Array], keep: float, share: float
) -> tuple[Array, _Target]:
    """The logits as a matrix without its padding, and their target."""
    x, labels = x.reshape(-1, x.shape[-1])[:, : x.shape[-1] - primitive.padding], labels.reshape(-1)
    weights = widen(weight[0] if weight else np.ones(x.shape[-1], x.dtype))
    shares = share * weights if primitive.smoothed else None
    return x, _Target(labels, keep * weights[labels], shares)


def _scan(
    x: Array, target: _Target, room: Array | None = None
) -> tuple[Array, Array, Array, Array]:
    """Each row's loss, peak and scale, and exp(x - peak)."""
    x = widen(x)
    peaks = x.max(-1)
    shifted = np.subtract(x, peaks[:, None], room, order="C")
    masses, matched = target.kept, target.kept * shifted[target.at_labels]
    if target.shares is not None:
        masses = masses + target.shares.sum()
        shared = shifted if target.shares.all() else np.where(target.shares == 0, 0, shifted)
        matched += shared @ target.shares
    powers = np.exp(shifted, out=shifted)
    totals = row_sums(powers)[:, 0]
    losses = np.where(target.labels < 0, 0, masses * np.log(totals) - matched)
    return losses, peaks, masses / totals, powers


def _write_gradient(powers: Array, scales: Array, grad: Array, target: _Target, out: Array) -> None:
    powers *= (scales * grad)[:, None]
    powers[target.at_labels] -= target.kept * grad
    if target.shares is not None:
        powers -= np.outer(grad, target.shares)
    powers[target.labels < 0] = 0
    if powers is not out:
        out[:, : powers.shape[1]] = powers
        out[:, powers.shape[1] :] = 0


def _blocks(x: Array) -> list[slice]:
    return cut(len(x), max(SHARE // x.shape[1], 1))


def _fill_gradient(
    x: Array, grad_x: Array, fill: Callable[[slice, Array, Array | None], None]
) -> None:
    """`fill` is given a block, those rows of the gradient, and room for the powers or None."""
    dense = grad_x if grad_x.flags.c_contiguous else np.empty(grad_x.shape, grad_x.dtype)
    matrix = dense.reshape(len(x), -1)

    def fill_block(block: slice) -> None:
        out = matrix[block]
        fill(block, out, workspace(out) if matrix.shape == x.shape else None)

    in_parallel(fill_block, _blocks(x))
    if dense is not grad_x:
        grad_x[...] = dense


@computes(CrossEntropy)
def cross_entropy(primitive: CrossEntropy, x: Array, labels: Array, *rest: Any) -> None:
    *weight, losses, peaks, scales, keep, share = rest
    x, target = _prepare(primitive, x, labels, weight, keep, share)

    def scan(block: slice) -> None:
        for out, values in zip((losses, peaks, scales), _scan(x[block], target.of(block))):
            out.reshape(-1)[block] = values

    in_parallel(scan, _blocks(x))


@computes(CrossEntropyBackward)
def cross_entropy_backward(primitive: CrossEntropyBackward, *operands: Any) -> None:
    grad, x, labels, peaks, scales, *weight, grad_x, keep, share = operands
    x, target = _prepare(primitive, x, labels, weight, keep, share)
    grad, peaks, scales = (values.reshape(-1) for values in (grad, peaks, scales))

    def fill(block: slice, out: Array, room: Array | None) -> None:
        powers = np.subtract(widen(x[block]), peaks[block, None], room)
        np.exp(powers, out=powers)
        _write_gradient(powers, scales[block], grad[block], target.of(block), out)

    _fill_gradient(x, grad_x, fill)


@computes(CrossEntropyWithGradient)
def cross_entropy_with_gradient(primitive: CrossEntropyWithGradient, *operands: Any) -> None:
    grad, x, labels, *weight, losses, grad_x, keep, share = operands
    x, target = _prepare(primitive, x, labels, weight, keep, share)
    grad, losses = grad.reshape(-1), losses.reshape(-1)

    def fill(block: slice, out: Array, room: Array | None) -> None:
        losses[block], _, scales, powers = _scan(x[block], target.of(block), room)
        _write_gradient(powers, scales, grad[block], target.of(block), out)

    _fill_gradient(x, grad_x, fill)
