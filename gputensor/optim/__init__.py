"""Optimizers, learning-rate schedules and loss scaling. Only L-BFGS waits for the GPU."""

from gputensor.optim.adadelta import Adadelta
from gputensor.optim.adam import Adam, AdamW
from gputensor.optim.lbfgs import LBFGS
from gputensor.optim.loss_scaler import LossScaler
from gputensor.optim.muon import Muon
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.plateau import PlateauSchedule
from gputensor.optim.rmsprop import RMSprop
from gputensor.optim.schedules import (
    CosineSchedule,
    ExponentialSchedule,
    FunctionSchedule,
    LinearSchedule,
    MultiStepSchedule,
    Schedule,
    StepSchedule,
    WarmupSchedule,
)
from gputensor.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "CosineSchedule",
    "ExponentialSchedule",
    "FunctionSchedule",
    "LinearSchedule",
    "LossScaler",
    "MultiStepSchedule",
    "Muon",
    "Optimizer",
    "PlateauSchedule",
    "RMSprop",
    "Schedule",
    "StepSchedule",
    "WarmupSchedule",
]
