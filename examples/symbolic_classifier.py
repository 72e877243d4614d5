"""Trains a two-layer classifier on three interleaved spirals, as one symbolic graph.

Run it with `python examples/symbolic_classifier.py`.
"""

import numpy as np
from numpy.typing import NDArray

import gputensor as gt
from gputensor import symbolic

CLASSES, HIDDEN, BATCH, STEPS = 3, 64, 128, 400
LEARNING_RATE, MOMENTUM = 0.3, 0.9


def spirals(rng: np.random.Generator, count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    labels = rng.integers(CLASSES, size=count)
    radius = rng.uniform(0.1, 1.0, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), labels


def main() -> None:
    rng = np.random.default_rng(0)
    points = symbolic.placeholder((-1, 2))
    labels = symbolic.placeholder((-1,), gt.i64)
    shapes = [(2, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
    weights = [symbolic.variable(rng.normal(0, s[0] ** -0.5, s), dtype=gt.f32) for s in shapes]
    w1, b1, w2, b2 = weights

    logits = (points @ w1 + b1).relu() @ w2 + b2
    chosen = logits.log_softmax(-1).gather(labels.unsqueeze(1), 1)
    losses: list[gt.FloatTensor] = []
    loss = (-chosen.sum() / points.size(0)).with_fn(losses.append)

    updates = []
    for weight, gradient, shape in zip(weights, symbolic.grad([loss], weights), shapes):
        velocity = symbolic.variable(gt.zeros(shape))
        step = MOMENTUM * velocity + gradient
        updates.append(symbolic.assign(velocity, step))
        updates.append(symbolic.assign(weight, weight - LEARNING_RATE * step))

    for number in range(1, STEPS + 1):
        batch, answers = spirals(rng, BATCH)
        symbolic.eval(updates, {points: batch, labels: answers})
        if number % 100 == 0:
            print(f"step {number}: loss {gt.stack(losses[-100:]).mean():.3f}")

    # The same graph takes a batch of another size. `ps()` prints the shape that passes through.
    accuracy = logits.ps().argmax(-1).eq(labels).cast_float().mean()
    batch, answers = spirals(rng, 1000)
    print(f"accuracy on new points: {accuracy.eval({points: batch, labels: answers}):.3f}")


if __name__ == "__main__":
    main()
