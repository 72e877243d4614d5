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


def loss(model: nn.Module, batch: tuple[gt.FloatTensor, gt.IntTensor]) -> gt.FloatTensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def main(seed: int = 0) -> None:
    gt.manual_seed(seed)
    rng, digits = np.random.default_rng(seed), load_digits()
    images = (digits.images[:, None] / 8 - 1).astype(np.float32)  # (1797, 1, 8, 8), -1 to 1
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])
    examples = [(images[row], digits.target[row]) for row in training]
    loader = gt.data.DataLoader(examples, BATCH, shuffle=True, drop_last=True, seed=seed)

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
    steps = EPOCHS * len(loader)
    schedule = gt.optim.CosineSchedule(optimizer, steps, warmup_steps=len(loader))
    gt.train.Trainer(model, loss, optimizer, schedule, seed=seed).fit(loader, steps)

    model.eval()  # batch norm now uses its running statistics
    with gt.no_grad():
        guesses = model(gt.tensor(images[held_out])).argmax(-1).numpy()
    accuracy = (guesses == digits.target[held_out]).mean()
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
