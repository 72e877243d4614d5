"""What only a notebook needs."""

from gputensor.notebook.loss_curve import LossCurve
from gputensor.notebook.shell import running_shell
from gputensor.notebook.tracebacks import release_tensors

if (_shell := running_shell()) is not None:
    _shell.events.register("post_run_cell", release_tensors)

__all__ = ["LossCurve"]
