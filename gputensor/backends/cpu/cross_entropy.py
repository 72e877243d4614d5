"""Cross-entropy, a block of rows at a time so that its several passes stay in the cache."""

from typing import Any, NamedTuple

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.row_blocks import as_rows, row_blocks, writing_rows
from gputensor.core.backend import Array
from gputensor.core.fused.cross_entropy import (
    ClassLoss,
    CrossEntropy,
    CrossEntropyBackward,
    CrossEntropyWithGradient,
)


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
    x, labels = as_rows(x)[:, : x.shape[-1] - primitive.padding], labels.reshape(-1)
    weights = widen(weight[0] if weight else np.ones(x.shape[-1], x.dtype))
    shares = share * weights if primitive.smoothed else None
    return x, _Target(labels, keep * weights[labels], shares)


def _scan(x: Array, target: _Target) -> tuple[Array, Array, Array, Array]:
    """Each row's loss, peak and scale, and exp(x - peak)."""
    x = widen(x)
    peaks = x.max(-1)
    shifted = np.subtract(x, peaks[:, None], order="C")
    masses, matched = target.kept, target.kept * shifted[target.at_labels]
    if target.shares is not None:
        masses = masses + target.shares.sum()
        shared = shifted if target.shares.all() else np.where(target.shares == 0, 0, shifted)
        matched += shared @ target.shares
    powers = np.exp(shifted, out=shifted)
    totals = powers.sum(-1)
    losses = np.where(target.labels < 0, 0, masses * np.log(totals) - matched)
    return losses, peaks, masses / totals, powers


def _write_gradient(powers: Array, scales: Array, grad: Array, target: _Target, out: Array) -> None:
    powers *= (scales * grad)[:, None]
    powers[target.at_labels] -= target.kept * grad
    if target.shares is not None:
        powers -= np.outer(grad, target.shares)
    powers[target.labels < 0] = 0
    out[:, : powers.shape[1]] = powers
    out[:, powers.shape[1] :] = 0


@computes(CrossEntropy)
def cross_entropy(primitive: CrossEntropy, x: Array, labels: Array, *rest: Any) -> None:
    *weight, losses, peaks, scales, keep, share = rest
    x, target = _prepare(primitive, x, labels, weight, keep, share)
    for block in row_blocks(x):
        for out, values in zip((losses, peaks, scales), _scan(x[block], target.of(block))):
            out.reshape(-1)[block] = values


@computes(CrossEntropyBackward)
def cross_entropy_backward(primitive: CrossEntropyBackward, *operands: Any) -> None:
    grad, x, labels, peaks, scales, *weight, grad_x, keep, share = operands
    x, target = _prepare(primitive, x, labels, weight, keep, share)
    grad, peaks, scales = (values.reshape(-1) for values in (grad, peaks, scales))
    with writing_rows(grad_x) as out:
        for block in row_blocks(x):
            powers = widen(x[block]) - peaks[block, None]
            np.exp(powers, out=powers)
            _write_gradient(powers, scales[block], grad[block], target.of(block), out[block])


@computes(CrossEntropyWithGradient)
def cross_entropy_with_gradient(primitive: CrossEntropyWithGradient, *operands: Any) -> None:
    grad, x, labels, *weight, losses, grad_x, keep, share = operands
    x, target = _prepare(primitive, x, labels, weight, keep, share)
    grad, losses = grad.reshape(-1), losses.reshape(-1)
    with writing_rows(grad_x) as out:
        for block in row_blocks(x):
            losses[block], _, scales, powers = _scan(x[block], target.of(block))
            _write_gradient(powers, scales, grad[block], target.of(block), out[block])
