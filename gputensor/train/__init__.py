"""The training loop of `gputensor train`, for any model, loss, optimizer and data."""

from gputensor.train.reporting import TrainingError
from gputensor.train.run import Run
from gputensor.train.stopping import Stopped
from gputensor.train.trainer import Trainer

__all__ = ["Run", "Stopped", "Trainer", "TrainingError"]
