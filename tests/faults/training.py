"""A small training run that can be wound back, to fail at one point after another."""

import gputensor as gt
from gputensor import nn, optim


class Run:
    """Two optimizers with several groups and stacks, so that a step is many separate writes."""

    def __init__(self, compiled):
        gt.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
        first, _, last = self.model
        self.x, self.scaler = gt.randn((5, 4)), optim.LossScaler(4.0, growth_interval=2)
        self.optimizers = [
            optim.AdamW([{"params": [first.bias]}, {"params": [last.bias], "lr": 0.1}]),
            optim.Muon([first.weight, last.weight], ns_steps=1),
        ]
        self.step = gt.compile(self.step) if compiled else self.step
        self._parts = [self.model, self.scaler, *self.optimizers]
        self._start = [x.copy() for x in self._tensors()]

    def loss(self):
        return self.model(self.x).sqr().mean()

    def step(self):
        self.scaler.step(self.optimizers, self.scaler.backward(self.loss()))

    def state(self):
        return [x.to_bytes() for x in self._tensors()]

    def rewind(self):
        for x, start in zip(self._tensors(), self._start):
            x.copy_(start)

    def _tensors(self):
        return [x for part in self._parts for x in part.state_dict().values()]
