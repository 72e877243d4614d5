"""Short runs whose state version 1 of the format holds, in tests/released_files/optim.

The release wrote those files by running this one as a script. Never write them again.
"""

import pickle
from pathlib import Path

import numpy as np

import gputensor as gt
from gputensor import optim

FOLDER = Path(__file__).parents[1] / "released_files" / "optim"
RUNS = {
    "sgd": (optim.SGD, {"momentum": 0.9, "nesterov": True}, optim.WarmupSchedule, 5),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}, optim.LinearSchedule, 9),
    "adam": (optim.Adam, {"betas": (0.8, 0.9), "amsgrad": True}, optim.CosineSchedule, 9),
    "adamw": (optim.AdamW, {"weight_decay": 0.1}, optim.CosineSchedule, 7),
    "muon": (optim.Muon, {"ns_steps": 2}, optim.LinearSchedule, 7),
}


class Run:
    def __init__(self, name):
        make, settings, schedule, steps = RUNS[name]
        values = np.random.default_rng(0).normal(size=(4, 2, 3))
        dtypes = gt.f32, gt.f32, gt.bf16, gt.f32
        self.weights = [gt.nn.Parameter(gt.tensor(x, dtype=t)) for x, t in zip(values, dtypes)]
        self.weights[-1].requires_grad_(False)
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:], "lr": 0.02}]
        self.optimizer = make(groups, 0.01, **settings)
        self.parts = {
            "model": gt.nn.ParameterList(self.weights),
            "optimizer": self.optimizer,
            "schedule": schedule(self.optimizer, steps),
            "scaler": optim.LossScaler(8.0, growth_interval=2),
        }

    def take_three_steps(self):
        for _ in range(3):
            loss = sum((weight.cast(gt.f32) ** 2).sum() for weight in self.weights)
            self.parts["scaler"].step(self.optimizer, self.parts["scaler"].backward(loss))
            self.parts["schedule"].step()

    def state(self, moment):
        return {
            f"{moment}/{name}/{key}": tensor.copy()
            for name, part in self.parts.items()
            for key, tensor in part.state_dict().items()
        }


def write_pickles():
    """Optimizers cannot be pickled, and so neither can their schedules."""
    weight = gt.ones(2, dtype=gt.bf16, requires_grad=True)
    scaler, optimizer = optim.LossScaler(8.0, 4.0, 0.25, 3), optim.SGD([weight], 0.0)
    scaler.step(optimizer, scaler.backward(weight.sum()))
    objects = {
        "weight": weight,
        "scaler": scaler,
        "grads": (weight * 256).sum().backward(),
        "wide": scaler.backward((weight * 256).sum()),
        "group": optimizer.param_groups[0],
    }
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    write_pickles()
    for name in RUNS:
        run = Run(name)
        run.optimizer.lr = 0.03
        run.take_three_steps()
        saved = run.state("saved")
        run.take_three_steps()
        gt.save(FOLDER / f"{name}.safetensors", saved | run.state("later"))
