"""What only a notebook needs."""

from gputensor.notebook.loss_curve import LossCurve
from gputensor.notebook.tracebacks import release_tensors, running_shell

if (_shell := running_shell()) is not None:
    _shell.events.register("post_run_cell", release_tensors)

__all__ = ["LossCurve"]
