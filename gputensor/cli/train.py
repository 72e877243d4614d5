"""`gputensor train`: trains or fine-tunes a language model on text."""

import argparse
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from gputensor.cli import flags, settings
from gputensor.cli.corpus import check_readable
from gputensor.cli.errors import CommandError, UsageError
from gputensor.cli.generate import continuation, show
from gputensor.cli.joining import joined_ranks
from gputensor.cli.loop import Loop
from gputensor.cli.loss_log import LossLog
from gputensor.cli.preparation import Run, new_run, resumed_run
from gputensor.cli.run_folder import RunFolder
from gputensor.cli.signals import StopRequest
from gputensor.core.device import usable_device
from gputensor.core.ranks import known_ranks
from gputensor.ops.generator import Generator

_SAMPLE_PROMPT, _SAMPLE_MOST = 16, 200  # tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Train a small byte-level Llama, or fine-tune --model, on UTF-8 text. With no file, the "
        "text is the language reference that ships with Python. Under mpiexec or srun, the ranks "
        "share each batch."
    )
    add = parser.add_argument
    add("files", nargs="*", type=flags.path, metavar="TEXT_FILE")
    flags.add_device(parser)
    flags.add_eager(parser)
    flags.add_shard_optimizer(parser)
    add("--out", type=flags.path, metavar="DIR", help="a folder for checkpoints and the model")
    add("--resume", action="store_true", help="go on with the run in --out, if there is one")
    add("--log", type=flags.path, metavar="FILE", help="write each step's loss as JSON Lines")
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    ranks = joined_ranks(arguments)
    leads = ranks.rank == 0  # and so prints, logs and saves
    folder = RunFolder(arguments.out) if arguments.out else None
    check_readable(arguments.files)
    _check_outputs(arguments, folder)
    device = usable_device(arguments.device)
    if not arguments.resume:
        settings.for_new_run(arguments, device)  # wrong flags must not leave files behind
    with ExitStack() as held:
        log, newest = LossLog(None, None), None
        if leads:
            if folder:
                held.enter_context(folder.claim(arguments.resume))
                newest = folder.newest_checkpoint()
            log = held.enter_context(LossLog(arguments.log, folder.history if folder else None))
        newest = ranks.share("train", newest)[0]
        if folder and newest:
            ready = resumed_run(arguments, device, folder, newest)
        else:
            ready = new_run(arguments, device, folder)
            if arguments.resume and leads:
                print(f"{arguments.out} held no run to resume, so this is a new one")
        if not arguments.eager:
            ready.trainer.compile_step()
        if leads:
            log.start_after(ready.step)
        loop = Loop(ready.trainer, ready.batches, log, ready.save if folder else None)
        with StopRequest() as stop:
            ranks.share("the first step", None)  # from here on, every rank can take a signal
            if leads:
                _introduce(ready, ranks.size)
            step = loop.run(ready.step, stop)
            if stop.signal and step < ready.trainer.settings.steps:
                ranks.share("the stop", None)  # however long rank 0 takes to save
                stopped = f"stopped by {stop.signal.name} after step {step}"
                raise CommandError(f"{stopped}; {_way_on(arguments)}", 128 + stop.signal)
            # The model of a run that had already finished may have been edited since.
            saving = leads and folder and (step > ready.step or not folder.has_model())
            if folder and saving:
                with folder.adding_model() as staging:
                    ready.trainer.model.save(staging)
                    ready.tokenizer.save(staging)
            ranks.share("the end of training", None)
        validation_loss = loop.validation_loss
        if leads:
            print(f"Validation loss: {validation_loss:.4f}")
            if folder:
                print(f"{'Saved the model' if saving else 'The model is already'} in {folder.path}")
            _show_sample(ready, compiled=not arguments.eager)
    return 0


def _check_outputs(arguments: argparse.Namespace, folder: RunFolder | None) -> None:
    for flag, given in (("--resume", arguments.resume), ("--save-every", arguments.save_every)):
        if given and not folder:
            raise UsageError(f"{flag} needs --out, the folder for checkpoints")
    if log := arguments.log:
        if log.exists() and any(map(log.samefile, arguments.files)):
            raise UsageError(f"--log {log} is one of the text files; choose another")
        if log.is_file() and any(os.path.samestat(log.stat(), os.fstat(fd)) for fd in (1, 2)):
            # Each writer would have a position of its own, and write over the other.
            raise UsageError(f"--log {log} is the file that the output goes to; choose another")
        if folder and folder.writes(log):
            raise UsageError(f"--log {log} is a name that --out needs; choose another")


def _introduce(ready: Run, ranks: int) -> None:
    model, chosen = ready.trainer.model, ready.trainer.settings
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in ready.trainer.trained)
    adapters = f", {trained:,} of them in LoRA adapters" if chosen.lora else ""
    name = chosen.model or "a byte-level Llama"
    where = f"{ranks} ranks of {model.device.type}" if ranks > 1 else model.device
    print(f"Training {name} on {where} in {chosen.dtype}: {total:,} parameters{adapters}")
    source = ", ".join(ready.corpus.files[:3]) + (" and more" if ready.corpus.files[3:] else "")
    epochs = chosen.steps * chosen.batch * chosen.context / ready.batches.training_tokens
    text = source or "Python's own text"
    print(f"Data: {ready.corpus.tokens:,} tokens of {text}; {epochs:.3g} epochs")
    if ready.step:
        print(f"Resuming after step {ready.step} of {chosen.steps}")
    if not ready.folder:
        print("Nothing will be saved; --out DIR keeps the model")
    sys.stdout.flush()


def _way_on(arguments: argparse.Namespace) -> str:
    if not arguments.out:
        return "nothing was saved, as there is no --out"
    command = ["gputensor", "train", "--resume"]
    for flag in ("out", "log", "device"):
        value: Path | str | None = getattr(arguments, flag)
        command += [f"--{flag}", str(value)] if value else []
    command += ["--eager"] if arguments.eager else []
    command += ["--shard-optimizer"] if arguments.shard_optimizer else []
    if (size := known_ranks().size) > 1:
        command = ["mpiexec", "-n", str(size), *command]
    return f"saved; go on with: {shlex.join(command)}"


def _show_sample(ready: Run, compiled: bool) -> None:
    """Continue some held-out text. A short run gets a short sample."""
    chosen = ready.trainer.settings
    prompt = ready.batches.held_out(1)[0, : min(_SAMPLE_PROMPT, chosen.context // 2 + 1)].tolist()
    count = min(chosen.steps // 3 + 1, _SAMPLE_MOST)
    ids = continuation(
        ready.trainer.model,
        prompt,
        count,
        0.8,
        Generator(chosen.seed),
        stop_ids=(),
        compiled=compiled,
    )
    print("Sample:")
    show(ready.tokenizer.decode_stream([*prompt, *ids]))
