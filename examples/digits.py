"""Trains a small convolutional network on scikit-learn's 8 x 8 handwritten digits.

Run it with `python examples/digits.py`, after `pip install scikit-learn`. It uses a GPU if there
is one.
"""

import numpy as np
from sklearn.datasets import load_digits

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

EPOCHS, BATCH, HELD_OUT = 12, 64, 450


def layer(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def main(seed: int = 0) -> None:
    gt.manual_seed(seed)
    rng, digits = np.random.default_rng(seed), load_digits()
    images = gt.tensor(digits.images[:, None] / 8 - 1, dtype=gt.f32)  # (1797, 1, 8, 8), -1 to 1
    labels = gt.tensor(digits.target, dtype=gt.i64)
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])
    batches = len(training) // BATCH

    model = nn.Sequential(
        layer(1, 16),
        layer(16, 32),
        nn.MaxPool2d(2),
        layer(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = gt.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = gt.optim.CosineSchedule(optimizer, EPOCHS * batches, warmup_steps=batches)

    @gt.compile
    def step(rows: gt.IntTensor) -> gt.FloatTensor:
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimizer.step(loss.backward())
        schedule.step()
        return loss

    for epoch in range(1, EPOCHS + 1):
        order = rng.permutation(training)[: batches * BATCH].reshape(batches, BATCH)
        losses = [step(gt.tensor(rows, dtype=gt.i64)) for rows in order]
        print(f"epoch {epoch}: loss {gt.stack(losses).mean():.3f}")

    model.eval()  # batch norm now uses its running statistics
    with gt.no_grad():
        rows = gt.tensor(held_out, dtype=gt.i64)
        accuracy = model(images[rows]).argmax(-1).eq(labels[rows]).cast_float().mean()
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy.item():.1%}")


if __name__ == "__main__":
    main()
