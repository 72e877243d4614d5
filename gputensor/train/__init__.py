"""The training loop of `gputensor train`, for any model, loss, optimizer and data."""

from gputensor.train.reporting import TrainingError
from gputensor.train.trainer import Stopped, Trainer

__all__ = ["Stopped", "Trainer", "TrainingError"]
