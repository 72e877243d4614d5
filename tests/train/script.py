"""A user's script: a small classifier. Run as a program, it trains on every rank."""

import signal
import sys

import numpy as np

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.cli.commands import repeatable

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


# Rows have 0 to 4 targets. Step 2 has none, and in step 3 the odd rows, of rank 1, have none.
TOKENS = np.random.default_rng(1).normal(size=(4, 6, 4, 4)).astype(np.float32)
TARGETS = np.where(np.random.default_rng(2).random((4, 6, 4)) < 0.6, TOKENS.sum(-1) > 0, -100)
TARGETS[0, :3] = TARGETS[1] = TARGETS[2, 1::2] = -100


def masked_batch(step):
    own = slice(gt.distributed.rank, None, gt.distributed.world_size)
    return gt.tensor(TOKENS[step - 1, own]), gt.tensor(TARGETS[step - 1, own])


def summed_loss(model, batch):
    logits = model(batch[0].cast(model[0].weight.dtype))
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="sum")


def is_target(batch):
    return batch[1] != -100


def train_masked(dtype=gt.f32, out=None, **options):
    model = classifier().to(dtype)
    optimizer = gt.optim.SGD(model.parameters(), lr=0.5)
    trainer = gt.train.Trainer(model, summed_loss, optimizer, normalize_by=is_target, **options)
    return trainer.fit(masked_batch, 4, validation=map(masked_batch, (2, 1, 3)), out=out)


if __name__ == "__main__":
    gt.distributed.init()
    whole = train(out="whole")
    assert train(shard=True, out="sharded")[-1]["val_loss"] < whole[0]["loss"]
    try:
        train(stop_at=5 if gt.distributed.rank else None, out="cut")
        sys.exit("it did not stop")
    except gt.train.Stopped as stopped:
        assert "after step 5" in str(stopped)
    assert repeatable(train(out="cut", resume=True, tensorboard="board")) == repeatable(whole)
    for accumulate in (1, 2):
        train_masked(accumulate=accumulate, out=f"masked{accumulate}")
    try:
        Loader(batch_size=17).batch(1)
        sys.exit("a rank would get nothing")
    except gt.ArgumentError as error:
        assert "a batch of 1 would leave some of 2 ranks" in str(error)
