"""The training loop: one step, then the run around it, then how a signal stops it."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from signal import Signals
from types import FrameType
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from gputensor import distributed
from gputensor.autograd.trees import flatten, unflatten
from gputensor.compiler import compile
from gputensor.core.dtypes import Kind, f32
from gputensor.core.errors import ArgumentError, KindError, OutOfMemoryError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.ranks import known_ranks
from gputensor.data.loader import DataLoader, draw
from gputensor.nn.module import Module, in_eval_mode
from gputensor.ops.checks import as_count, as_int, check_tensor, describe
from gputensor.ops.generator import manual_seed
from gputensor.optim import LossScaler, Optimizer, Schedule
from gputensor.optim.checks import as_setting
from gputensor.tensors import FloatTensor, GradStore, Tensor
from gputensor.train import checkpoints
from gputensor.train.checkpoints import RunFolder, Stateful
from gputensor.train.reporting import (
    ARGUMENTS,
    Diverged,
    LossLog,
    OptionNames,
    Progress,
    TrainingError,
)

M = TypeVar("M", bound=Module)

# Reading a loss waits for the GPU, so the losses of this long a time are read together.
_READ_SECONDS = 1.0
# The host can queue steps far faster than they run, and a stop has to wait for those queued.
_MOST_UNREAD = 20
# A run can be killed without warning, so it also saves by the clock: this often, unless that would
# take more than this share of its time.
_SAVE_SECONDS, _SAVING_SHARE = 300.0, 0.1
# A wrapper such as `timeout` passes on the Ctrl-C that its child has just had from the terminal.
_ECHO_SECONDS = 1.0
# A closed terminal, and the warnings that schedulers send ahead of a time limit.
_ALSO_ENDING = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Batches(Protocol):
    def batch(self, step: int, /) -> Any: ...


Data: TypeAlias = Batches | Callable[[int], Any]


class Trainer(Generic[M]):
    """Trains `model` on `loss_fn(model, batch)`, which gives the mean loss of a batch's examples.

    A batch is a tensor, or tuples, lists and dicts of them, with the examples along dim 0. A step
    runs it in `accumulate` parts, averages the gradients over the ranks, clips them to
    `max_grad_norm`, and steps each optimizer and schedule. f16 needs a `scaler`. A model in eval
    mode is put in training mode, and on several ranks it is replicated if it has not been.
    """

    def __init__(
        self,
        model: M,
        loss_fn: Callable[[M, Any], FloatTensor],
        optimizer: Optimizer | Sequence[Optimizer],
        schedule: Schedule | Sequence[Schedule] = (),
        *,
        scaler: LossScaler | None = None,
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        seed: int = 0,
        compiled: bool = True,
    ) -> None:
        op = "Trainer"
        if not isinstance(model, Module):
            raise KindError(f"{op}: model must be an nn.Module, not {describe(model)}")
        if not callable(loss_fn):
            raise KindError(f"{op}: loss_fn must be a function, not {describe(loss_fn)}")
        self.model, self._loss_fn, self._scaler = model, loss_fn, scaler
        self._optimizers: list[Optimizer] = _one_or_more("optimizer", optimizer, Optimizer)
        self._schedules: list[Schedule] = _one_or_more("schedule", schedule, Schedule)
        self._accumulate = as_count(op, "accumulate", accumulate, least=1)
        self._seed, self._max_grad_norm = as_int(op, "seed", seed), max_grad_norm
        if max_grad_norm is not None:
            self._max_grad_norm = as_setting(op, "max_grad_norm", max_grad_norm)

        distinct = set(self._optimizers)
        if len(distinct) < len(self._optimizers) or len(set(self._schedules)) < len(
            self._schedules
        ):
            raise TrainingError(f"{op}: an optimizer or schedule is listed twice")
        if not distinct.issuperset(each._optimizer for each in self._schedules):
            raise TrainingError(f"{op}: a schedule belongs to an optimizer that is not this one's")
        trained = {p._id for each in self._optimizers for p in each._parameters()}
        if not trained or not trained <= {p._id for p in model.parameters()}:
            raise TrainingError(
                f"{op}: needs an optimizer whose parameters are all in the model, which is what a "
                "checkpoint holds; put several modules in an nn.ModuleDict"
            )
        ranks = known_ranks()
        self._alone = ranks.size == 1
        if not self._alone and not trained <= ranks.numbers.keys():
            if not trained.isdisjoint(ranks.separate):
                raise TrainingError(f"{op}: the ranks train one model, so none can keep_separate")
            distributed.replicate(model)
        if not model.training:
            model.train()

        # What a checkpoint holds, by the names of its files.
        self._parts: dict[str, Stateful] = {"weights": model}
        self._parts |= {f"optimizer{n or ''}": each for n, each in enumerate(self._optimizers)}
        self._parts |= {f"schedule{n or ''}": each for n, each in enumerate(self._schedules)}
        if scaler:
            self._parts["scaler"] = scaler
        self._run_update = compile(self._update) if compiled else self._update
        self._examples = 0  # in the last step, on all ranks

    def take_step(self, step: int, data: Data) -> FloatTensor:
        """Queue the update from the batch of `step`, and give its loss. It waits for no device.

        It seeds the default generator, so only the seed, `step` and the rank decide dropout.
        """
        if not self.model.training:
            self.model.train()
        manual_seed(draw(self._seed, "step", step))
        batch = data.batch(step) if hasattr(data, "batch") else data(step)
        counts = known_ranks().share(f"the batch of step {step}", _count_examples(batch))
        if not all(counts):
            raise ArgumentError(f"step {step} has no examples for rank {counts.index(0)}")
        self._examples = sum(counts)
        return self._run_update(batch, self._examples)

    def _update(self, batch: Any, all_examples: int) -> FloatTensor:
        loss, grads = self.gradients(batch)
        if not self._alone:
            examples = _count_examples(batch)
            distributed.average_gradients(grads, weight=examples)
            loss = distributed.all_reduce(loss * (examples / all_examples))
        if self._max_grad_norm is not None:
            grads.clip_grad_norm(self._max_grad_norm)
        if self._scaler:
            self._scaler.step(self._optimizers, grads)
        else:
            for optimizer in self._optimizers:
                optimizer.step(grads)
        for schedule in self._schedules:
            schedule.step()
        return loss

    def gradients(self, batch: Any) -> tuple[FloatTensor, GradStore]:
        """This rank's mean loss of a batch, and its gradients, one part of the batch at a time."""
        in_parts = self._accumulate > 1
        grads = GradStore(f32 if in_parts or self._scaler else None)
        losses = []
        for part in _split(batch, self._accumulate) if in_parts else [batch]:
            loss = self._loss(part)
            if in_parts:  # which may be unequal
                loss = loss / (_count_examples(batch) / _count_examples(part))
            if self._scaler:
                self._scaler.backward(loss, grads)
            else:
                loss.backward_into(grads)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0]), grads

    def _loss(self, batch: Any) -> FloatTensor:
        loss = self._loss_fn(self.model, batch)
        check_tensor("Trainer", loss, Kind.FLOAT, "the result of loss_fn")
        if loss.shape:
            raise ShapeError(f"Trainer: loss_fn gave shape {loss.shape}; return the mean")
        return loss

    @no_grad()
    def evaluate(self, batches: Iterable[Any]) -> float:
        """The mean loss, in eval mode, over the examples in every rank's batches."""
        if isinstance(batches, DataLoader):  # always its first epoch, so that runs compare
            batches = map(batches.batch, range(1, len(batches) + 1))
        losses = [(in_eval_mode(partial(self._loss, b)), _count_examples(b)) for b in batches]
        own = sum(loss.item() * count for loss, count in losses), sum(n for _, n in losses)
        totals, counts = zip(*known_ranks().share("validation", own))
        if not sum(counts):
            raise ArgumentError(
                "evaluate: there are no examples; an iterator can be read only once"
            )
        return float(sum(totals) / sum(counts))

    def fit(
        self,
        data: Data,
        steps: int,
        *,
        validation: Iterable[Any] | None = None,
        eval_every: int | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        save_every: int = 500,
        log: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Take steps 1 to `steps`. Gives the log: each `step`, its `loss` and any `val_loss`.

        `data` is a loader of `gt.data`, or a function from the step to this rank's batch.
        `validation` is evaluated every `eval_every` steps and after the last. Checkpoints go to the
        folder `out`, and with `resume` the run goes on from the newest. `log` gets JSON Lines.
        Ctrl-C or SIGTERM finishes the step, saves, and raises `Stopped`.
        """
        steps = as_count("fit", "steps", steps, least=1)
        save_every = as_count("fit", "save_every", save_every, least=1)
        if not (hasattr(data, "batch") or callable(data)):
            raise KindError(
                f"fit: data must be a gt.data.DataLoader or a function of the step, not "
                f"{describe(data)}"
            )
        if eval_every is not None:
            eval_every = as_count("fit", "eval_every", eval_every, least=1)
            if validation is None:
                raise TrainingError("fit: eval_every needs `validation`")
        if validation is not None and hasattr(validation, "__next__"):
            validation = list(validation)  # it is read more than once
        if validation is not None:  # a fault in it must not wait for the end of the run
            self.evaluate(islice(validation, 1))
        if resume and out is None:
            raise TrainingError("fit: resume needs `out`, the folder for checkpoints")
        folder = None if out is None else RunFolder(Path(out).expanduser(), names=ARGUMENTS)
        log_path = None if log is None else Path(log).expanduser()
        if folder and log_path and folder.writes(log_path):
            raise TrainingError(f"fit: the log {log_path} is a name that `out` needs")
        facts: dict[str, Any] = {"seed": self._seed, "max_grad_norm": self._max_grad_norm}
        facts["schedules"] = [each._settings for each in self._schedules]
        facts["optimizers"] = [
            [group._fixed() | {"lr": lr} for group, lr in zip(each.param_groups, each._first_lrs)]
            for each in self._optimizers
        ]
        script = facts | {"state": sorted(self._parts), "data": getattr(data, "settings", None)}

        def save(step: int) -> None:
            assert folder
            folder.save(step, self._parts, {"script": script}, {})

        with checkpoints.opened(folder, resume, log_path, ARGUMENTS) as (losses, newest):
            done = self._restore(newest, script, steps) if newest else 0
            if folder and not newest:
                save(0)
            if known_ranks().rank == 0:
                losses.start_after(done)
            with StopRequest() as stop:
                self._loop(
                    data,
                    range(done + 1, steps + 1),
                    losses,
                    stop,
                    Progress(done, steps, "examples", 1, progress),
                    validation=validation,
                    eval_every=eval_every or steps,
                    save=save if folder else None,
                    save_every=save_every,
                )
                own = losses.lines, stop.signal
                lines, signals = zip(*known_ranks().share("the end of training", own))
        if late := next(filter(None, (*signals, stop.signal)), None):
            raise Stopped(f"stopped by {late.name} after step {steps}, the last", late)
        return [json.loads(line) for line in lines[0].splitlines()]

    def _restore(self, checkpoint: Path, script: dict[str, Any], steps: int) -> int:
        """Load a checkpoint that `fit` wrote with these settings, and give its step."""
        facts = checkpoints.read_facts(checkpoint)
        step: int = facts["step"]
        if not isinstance(before := facts.get("script"), dict):
            raise TrainingError(f"{checkpoint} is not a script's; try `gputensor train --resume`")
        for name, value in json.loads(json.dumps(script)).items():
            if before.get(name) != value:
                raise TrainingError(
                    f"cannot resume with {name} {value}: the run began with {before.get(name)}"
                )
        if step > steps:
            raise TrainingError(f"cannot resume for {steps} steps: the run has taken {step}")
        checkpoints.check_digests(checkpoint)
        for name, part in self._parts.items():
            part.load_state_dict(checkpoints.read_state(checkpoint, name))
        return step

    def _loop(
        self,
        data: Data,
        steps: range,
        log: LossLog,
        stop: "StopRequest",
        progress: Progress,
        *,
        validation: Iterable[Any] | None,
        eval_every: int,
        save: Callable[[int], None] | None,
        save_every: int,
        names: OptionNames = ARGUMENTS,
    ) -> None:
        """The loop of `fit` and of the command."""
        ranks = known_ranks()
        unread: list[FloatTensor] = []
        examples, read_at = 0, time.monotonic()
        save_at = read_at + _SAVE_SECONDS
        with progress:
            for step in steps:
                try:
                    unread.append(self.take_step(step, data))
                except MemoryError as error:
                    raise OutOfMemoryError(
                        f"step {step} ran out of memory ({error}); a larger {names.accumulate} "
                        "needs less"
                    ) from None
                examples += self._examples

                # Each rank has a clock of its own, and a signal may reach only one.
                due = len(unread) == _MOST_UNREAD or time.monotonic() - read_at > _READ_SECONDS
                own = stop.signal, due, time.monotonic() >= save_at
                signals, dues, lates = zip(*ranks.share(f"step {step}", own))
                stop.adopt(next(filter(None, signals), None))
                last = step == steps[-1]
                stopping = any(signals) or last
                saving = save and (stopping or any(lates) or step % save_every == 0)
                held_out = validation if last or step % eval_every == 0 else None

                if stopping or saving or any(dues) or held_out is not None:
                    losses = [loss.item() for loss in unread]
                    progress.advance(losses, examples)
                    unread, examples, read_at = [], 0, time.monotonic()
                    for number, loss in enumerate(losses, step - len(losses) + 1):
                        self._record(log, number, loss, held_out if number == step else None)
                    if log.reader_left:
                        stop.adopt(signal.SIGPIPE)

                if save and saving:
                    began = time.monotonic()
                    self._check_weights(step)
                    log.sync()
                    save(step)
                    ended = time.monotonic()
                    save_at = ended + max(_SAVE_SECONDS, (ended - began) / _SAVING_SHARE)

                if stop.signal and stopping and not last:
                    ranks.share("the stop", None)  # however long rank 0 takes to save
                    raise Stopped(f"stopped by {stop.signal.name} after step {step}", stop.signal)

    def _record(self, log: LossLog, step: int, loss: float, held_out: Iterable[Any] | None) -> None:
        losses = {"loss": loss}
        if held_out is not None and math.isfinite(loss):
            losses["val_loss"] = self.evaluate(held_out)
        log.write(step, **losses)
        for name, value in losses.items():
            if not math.isfinite(value):
                raise Diverged(f"training diverged: {name} is {value} at step {step}")

    def _check_weights(self, step: int) -> None:
        """A loss comes from before its step's update, so it does not vouch for the weights."""
        trained = (p for p in self.model.parameters() if p.requires_grad)
        if not all(parameter.detach().isfinite().all_all() for parameter in trained):
            raise Diverged(f"training diverged: some weights are not finite after step {step}")


def _one_or_more(name: str, given: Any, kind: type) -> list[Any]:
    listed = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    for each in listed:
        if not isinstance(each, kind):
            raise KindError(f"Trainer: {name} must be from gt.optim, not {describe(each)}")
    return listed


def _count_examples(batch: Any) -> int:
    leaves: list[Any] = []
    flatten(batch, leaves)
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.rank:
            return len(leaf)
    raise KindError(f"Trainer: a batch needs a tensor with examples along dim 0: {describe(batch)}")


def _split(batch: Any, parts: int) -> list[Any]:
    """Each tensor in parts along dim 0. Names, numbers and rank-0 tensors go to every part."""
    leaves: list[Any] = []
    structure, examples = flatten(batch, leaves), _count_examples(batch)
    chunks = {}
    for n, leaf in enumerate(leaves):
        if getattr(leaf, "shape", None):
            if not isinstance(leaf, Tensor) or len(leaf) != examples:
                raise ShapeError(
                    f"Trainer: accumulate needs tensors that each have the batch's {examples} "
                    f"examples along dim 0, not {describe(leaf)}"
                )
            chunks[n] = leaf.chunk(parts, 0)
    return [
        unflatten(structure, iter((dict(enumerate(leaves)) | dict(zip(chunks, part))).values()))
        for part in zip(*chunks.values())
    ]


class Stopped(KeyboardInterrupt):
    """A `signal` ended the run early. If the run has a folder, its last step has been saved.

    Like Ctrl-C itself, it passes through `except Exception`.
    """

    def __init__(self, message: str, signal: Signals) -> None:
        super().__init__(message)
        self.signal = signal


class StopRequest:
    """Inside `with`, the first signal is only noted in `signal`. A second Ctrl-C interrupts."""

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._noted_at = 0.0

    def __enter__(self) -> Self:
        others = (getattr(signal, name) for name in _ALSO_ENDING if hasattr(signal, name))
        # Under nohup, a closed terminal must not stop the run.
        ending = [number for number in others if signal.getsignal(number) is signal.SIG_DFL]
        numbers = [signal.SIGINT, signal.SIGTERM, *ending]
        if threading.current_thread() is not threading.main_thread():  # which alone gets signals
            numbers = []
        self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def adopt(self, number: Signals | None) -> None:
        """Take a signal that another rank has had for this one's own."""
        if number and self.signal is None:
            self._note(number, None)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._noted_at = Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
