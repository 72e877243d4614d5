"""Optimizers, learning-rate schedules and loss scaling. None of their steps waits for the GPU."""

from gputensor.optim.adam import Adam, AdamW
from gputensor.optim.loss_scaler import LossScaler
from gputensor.optim.muon import Muon
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.rmsprop import RMSprop
from gputensor.optim.schedules import CosineSchedule, LinearSchedule, Schedule, WarmupSchedule
from gputensor.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CosineSchedule",
    "LinearSchedule",
    "LossScaler",
    "Muon",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "WarmupSchedule",
]
