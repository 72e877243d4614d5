"""A user's script: a small classifier. Run as a program, it trains on every rank."""

import signal
import sys

import numpy as np

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

POINTS = np.random.default_rng(0).normal(size=(35, 4)).astype(np.float32)
EXAMPLES = [{"x": point, "y": int(point.sum() > 0)} for point in POINTS]
STEPS = 9  # into the third epoch, each of which ends in a batch of 5


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"].cast(model[0].weight.dtype)), batch["y"])


def classifier(*middle):
    gt.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


class Loader(gt.data.DataLoader):
    """Ctrl-C comes in the step `stop_at`."""

    def __init__(self, stop_at=None, batch_size=10):
        super().__init__(EXAMPLES, batch_size, shuffle=True)
        self.stop_at = stop_at

    def batch(self, step):
        if step == self.stop_at:
            signal.raise_signal(signal.SIGINT)
        return super().batch(step)


def train(stop_at=None, shard=False, **options):
    model = classifier()
    if shard:
        gt.distributed.replicate(model)
    optimizer = gt.optim.AdamW(model.parameters(), lr=0.05, shard=shard)
    trainer = gt.train.Trainer(model, loss_fn, optimizer, accumulate=2, max_grad_norm=0.5)
    validation = gt.data.DataLoader(EXAMPLES[:13], 5)
    return trainer.fit(Loader(stop_at), STEPS, validation=validation, eval_every=4, **options)


if __name__ == "__main__":
    gt.distributed.init()
    whole = train(out="whole")
    assert train(shard=True, out="sharded")[-1]["val_loss"] < whole[0]["loss"]
    try:
        train(stop_at=5 if gt.distributed.rank else None, out="cut")
        sys.exit("it did not stop")
    except gt.train.Stopped as stopped:
        assert "after step 5" in str(stopped)
    assert train(out="cut", resume=True) == whole
    try:
        Loader(batch_size=17).batch(1)
        sys.exit("a rank would get nothing")
    except gt.ArgumentError as error:
        assert "a batch of 1 would leave some of 2 ranks" in str(error)
