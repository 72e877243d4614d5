"""The training loop: steps, their losses, checkpoints, and stopping."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gputensor.cli.batches import Batches
from gputensor.cli.errors import CommandError
from gputensor.cli.loss_log import LossLog
from gputensor.cli.progress import Progress
from gputensor.cli.signals import StopRequest
from gputensor.cli.trainer import Trainer
from gputensor.core.ranks import known_ranks
from gputensor.core.rounding import ceil_div
from gputensor.tensors import FloatTensor

# Reading a loss waits for the GPU, so the losses of this long a time are read together.
_READ_SECONDS = 1.0
# The host can queue steps far faster than they run, and a stop has to wait for those queued.
_MOST_UNREAD = 20


@dataclass
class Loop:
    """`save` writes a checkpoint of a step. It is None if the run has no folder."""

    trainer: Trainer
    batches: Batches
    log: LossLog
    save: Callable[[int], None] | None

    def run(self, step: int, stop: StopRequest) -> int:
        """Go on after `step` until the end or a signal, and give the last step taken."""
        settings = self.trainer.settings
        unread: list[FloatTensor] = []
        read_at = time.monotonic()
        with Progress(step, settings.steps, settings.batch * settings.context) as progress:
            while step < settings.steps:
                step += 1
                unread.append(self._take(step))
                due = len(unread) == _MOST_UNREAD or time.monotonic() - read_at > _READ_SECONDS
                # Each rank has a clock of its own, and a signal may reach only one.
                signals, dues = zip(*known_ranks().share(f"step {step}", (stop.signal, due)))
                stop.adopt(next(filter(None, signals), None))
                stopping, due = any(signals) or step == settings.steps, any(dues)
                saving = self.save and (stopping or step % settings.save_every == 0)
                if stopping or saving or due:
                    losses = [loss.item() for loss in unread]
                    unread, read_at = [], time.monotonic()
                    progress.advance(losses)
                    for number, loss in enumerate(losses, step - len(losses) + 1):
                        self._record(number, loss)
                if saving:
                    self._save(step)
                if stopping:
                    break
        return step

    @cached_property
    def validation_loss(self) -> float:
        """For the end of the run. A short run gets a short validation."""
        settings = self.trainer.settings
        return self.trainer.evaluate(
            self.batches.held_out(ceil_div(settings.steps * settings.batch, 4))
        )

    def _take(self, step: int) -> FloatTensor:
        try:
            return self.trainer.take_step(step, self.batches.training(step, self.trainer.own_rows))
        except MemoryError as error:
            raise CommandError(
                f"step {step} ran out of memory ({error}); a larger --accumulate needs less"
            ) from None

    def _record(self, step: int, loss: float) -> None:
        losses = {"loss": loss}
        if step == self.trainer.settings.steps and math.isfinite(loss):
            losses["val_loss"] = self.validation_loss
        self.log.write(step, **losses)
        for name, value in losses.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} is {value} at step {step}")

    def _save(self, step: int) -> None:
        assert self.save
        # A loss comes from before its step's update, so it does not vouch for the weights.
        if not self.trainer.is_finite():
            raise self._diverged(f"some weights are not finite after step {step}")
        self.log.sync()
        self.save(step)

    def _diverged(self, symptom: str) -> CommandError:
        settings = self.trainer.settings
        wider = ", or with --dtype bf16" if settings.dtype == "f16" else ""
        where = " in another --out" if self.save else ""
        return CommandError(
            f"training diverged: {symptom}; start again{where} with --lr below "
            f"{settings.lr:g}{wider}"
        )
