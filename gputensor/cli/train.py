"""`gputensor train`: trains or fine-tunes a language model on text."""

import argparse
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from gputensor.backends.cuda.tuning.switch import is_tuning, set_tuning
from gputensor.cli import flags, settings
from gputensor.cli.generate import show
from gputensor.core.device import usable_device
from gputensor.core.ranks import DistributedError, ProcessGroup, job, known_ranks
from gputensor.data.corpus import check_readable
from gputensor.distributed.startup import join, launched_ranks
from gputensor.models.language_model import continuation
from gputensor.ops.generator import Generator
from gputensor.train import Run, Stopped, text_run
from gputensor.train.checkpoints import RunFolder, unnamed_folder
from gputensor.train.recipe import UsageError, count_parameters
from gputensor.train.reporting import FLAGS
from gputensor.train.text_run import Execution, TextRun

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
    add(
        "--tune", action="store_true", help="time the kernels' blocks on the GPU, and keep the best"
    )
    flags.add_shard_optimizer(parser)
    add("--out", type=flags.path, metavar="DIR", help="a folder for checkpoints and the model "
        "(default: a new gputensor-run-N)")  # fmt: skip
    add("--no-save", action="store_true", help="keep neither checkpoints nor the model")
    add("--resume", action="store_true", help="go on with the run in --out, if there is one")
    add("--log", type=flags.path, metavar="FILE", help="write each step's figures as JSON Lines")
    add("--tensorboard", type=flags.path, metavar="DIR", help="write them for TensorBoard")
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    ranks = _joined_ranks(arguments)
    leads = ranks.rank == 0  # and so prints, logs and saves
    folder = RunFolder(arguments.out) if arguments.out else None
    check_readable(arguments.files)
    _check_outputs(arguments, folder)
    device = usable_device(arguments.device)
    if not arguments.resume:
        settings.for_new_run(arguments, device)  # wrong flags must not leave files behind
    with ExitStack() as held:
        if arguments.tune:
            held.callback(set_tuning, is_tuning())
            set_tuning(True)
        if not folder and not arguments.no_save:
            made = held.enter_context(unnamed_folder()) if leads else None
            folder = ranks.share("train", made)[0]
        run = held.enter_context(
            Run(
                folder,
                resume=arguments.resume,
                log=arguments.log,
                tensorboard=arguments.tensorboard,
                save_initial_state=False,  # the settings make it again
                names=FLAGS,
            )
        )
        how = Execution(device, arguments.shard_optimizer, compiled=not arguments.eager)
        ready = _prepared(arguments, how, run)
        with run.stop:
            ranks.share("the first step", None)  # from here on, every rank can take a signal
            if leads:
                _introduce(ready, ranks.size)
            try:
                ready.train()
            except Stopped as stopped:
                stopped.args = (f"{stopped}; {_way_on(arguments, folder)}",)
                raise
            saved = bool(leads and folder and ready.save_model())
            ranks.share("the model", None)
        if leads:
            _conclude(run.log.last_validation_loss(), folder, saved)
            if ready.windows:
                _show_sample(ready, how.compiled)
    return 0


def _prepared(arguments: argparse.Namespace, how: Execution, run: Run) -> TextRun:
    if not run.checkpoint:
        chosen = settings.for_new_run(arguments, how.device)
        ready = text_run.new_run(chosen, bool(arguments.context), arguments.files, how, run)
        if arguments.resume and known_ranks().rank == 0:
            print(f"{arguments.out} held no run to resume, so this is a new one")
        return ready
    manifest = text_run.read_manifest(run)
    chosen = settings.for_resumed_run(arguments, manifest.settings)
    ready = text_run.resumed_run(manifest, chosen, arguments.files, how, run)
    if not ready.tokens_checked:
        print(
            "gputensor: warning: this older checkpoint's tokens.bin can be checked only "
            "against the text; name the text files to have that done",
            file=sys.stderr,
        )
    return ready


def _joined_ranks(arguments: argparse.Namespace) -> ProcessGroup:
    """The processes that a launcher has started train one model, or else one each."""
    if job.ranks is None:
        _join_unless_separate(arguments)
    ranks = known_ranks()
    own = ("run", "parser", "device")
    given = [f"{name}={value}" for name, value in vars(arguments).items() if name not in own]
    ranks.agree("train", "flags", given)
    return ranks


def _join_unless_separate(arguments: argparse.Namespace) -> None:
    """srun also starts sweeps, and shells. As --batch is the whole batch, a lone run is right."""
    try:
        ranks = launched_ranks("train")
    except DistributedError as error:
        if arguments.shard_optimizer:
            raise
        print(f"gputensor: warning: {error}. This is a separate run", file=sys.stderr)
        return
    if ranks is None:
        return
    folder = None if arguments.shard_optimizer or not arguments.out else arguments.out
    folders = ranks.share("train", folder and os.path.abspath(folder))
    if len(set(folders) - {None}) < ranks.size:
        join(ranks, arguments.device)
        return
    if ranks.rank == 0:
        print(f"gputensor: {ranks.size} separate runs, as each has its own --out", file=sys.stderr)
    ranks.disband()


def _conclude(validation_loss: float, folder: RunFolder | None, saved: bool) -> None:
    print(f"Validation loss: {validation_loss:.4f}")
    if folder:
        print(f"{'Saved the model' if saved else 'The model is already'} in {folder.path}")


def _check_outputs(arguments: argparse.Namespace, folder: RunFolder | None) -> None:
    for flag, given in (("--resume", arguments.resume), ("--save-every", arguments.save_every)):
        if given and not folder:
            raise UsageError(f"{flag} needs --out, the folder for checkpoints")
    if folder and arguments.no_save:
        raise UsageError("--no-save cannot go with --out")
    if log := arguments.log:
        if log.exists() and any(map(log.samefile, arguments.files)):
            raise UsageError(f"--log {log} is one of the text files; choose another")
        if log.is_file() and any(os.path.samestat(log.stat(), os.fstat(fd)) for fd in (1, 2)):
            # Each writer would have a position of its own, and write over the other.
            raise UsageError(f"--log {log} is the file that the output goes to; choose another")
        if folder and folder.writes(log):
            raise UsageError(f"--log {log} is a name that --out needs; choose another")


def _introduce(ready: TextRun, ranks: int) -> None:
    model, chosen = ready.model, ready.settings
    total, trained = count_parameters(model)
    adapters = f", {trained:,} of them in LoRA adapters" if chosen.lora else ""
    name = chosen.model or "a byte-level Llama"
    where = f"{ranks} ranks of {model.device.type}" if ranks > 1 else model.device
    print(f"Training {name} on {where} in {chosen.dtype}: {total:,} parameters{adapters}")
    source = ", ".join(ready.corpus.files[:3]) + (" and more" if ready.corpus.files[3:] else "")
    if ready.windows:
        epochs = chosen.steps * chosen.batch * chosen.context / ready.windows.training_tokens
        text = source or "Python's own text"
        print(f"Data: {ready.corpus.tokens:,} tokens of {text}; {epochs:.3g} epochs")
    if ready.step:
        print(f"Resuming after step {ready.step} of {chosen.steps}")
    if not (folder := ready.run.folder):
        print("Nothing will be saved")
    elif not folder.named:
        print(f"Checkpoints and the model go to {folder.path}; --out DIR chooses the folder")
    sys.stdout.flush()


def _way_on(arguments: argparse.Namespace, folder: RunFolder | None) -> str:
    if not folder:
        return "nothing was saved, because of --no-save"
    command = ["gputensor", "train", "--resume", "--out", str(folder.path)]
    for flag in ("log", "tensorboard", "device"):
        value: Path | str | None = getattr(arguments, flag)
        command += [f"--{flag}", str(value)] if value else []
    command += ["--eager"] if arguments.eager else []
    command += ["--tune"] if arguments.tune else []
    command += ["--shard-optimizer"] if arguments.shard_optimizer else []
    if (size := known_ranks().size) > 1:
        command = ["mpiexec", "-n", str(size), *command]
    return f"saved; go on with: {shlex.join(command)}"


def _show_sample(ready: TextRun, compiled: bool) -> None:
    """Continue some held-out text. A short run gets a short sample."""
    chosen = ready.settings
    assert ready.windows
    prompt = ready.windows._held_out_windows(1)[
        0, : min(_SAMPLE_PROMPT, chosen.context // 2 + 1)
    ].tolist()
    count = min(chosen.steps // 3 + 1, _SAMPLE_MOST)
    ids = continuation(
        ready.model,
        prompt,
        count,
        0.8,
        Generator(chosen.seed),
        stop_ids=(),
        compiled=compiled,
    )
    print("Sample:")
    show(ready.tokenizer.decode_stream([*prompt, *ids]))
