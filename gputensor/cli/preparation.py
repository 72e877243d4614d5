"""Gets a new or a resumed run ready for its next step."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gputensor.cli import checkpoint, settings
from gputensor.cli.batches import Batches
from gputensor.cli.checkpoint import Manifest
from gputensor.cli.corpus import Corpus, scratch_file, write_tokens
from gputensor.cli.errors import CommandError
from gputensor.cli.run_folder import RunFolder
from gputensor.cli.trainer import Trainer, new_model
from gputensor.core.backend import Array
from gputensor.core.device import Device
from gputensor.core.ranks import known_ranks
from gputensor.models.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer


@dataclass
class Run:
    """`step` is the last one taken before this process began."""

    step: int
    trainer: Trainer
    tokenizer: Tokenizer
    corpus: Corpus
    tokens: Array
    folder: RunFolder | None

    def __post_init__(self) -> None:
        chosen = self.trainer.settings
        self.batches = Batches(self.tokens, chosen.context, chosen.batch, chosen.seed)

    def save(self, step: int) -> None:
        assert self.folder
        if known_ranks().rank:
            if step:
                self.trainer.help_to_save()
            return
        manifest = Manifest(step, self.trainer.settings, self.corpus)
        with self.folder.adding_checkpoint(step) as staging:
            checkpoint.write(staging, manifest, self.trainer, self.tokenizer)


def new_run(arguments: argparse.Namespace, device: Device, folder: RunFolder | None) -> Run:
    chosen = settings.for_new_run(arguments, device)
    if chosen.model:
        RunFolder(Path(chosen.model)).check_finished()
    tokenizer = load_tokenizer(chosen.model) if chosen.model else ByteTokenizer()
    model = new_model(chosen, device)
    chosen = settings.within_positions(arguments, chosen, model.max_positions)
    if chosen.model and os.path.isdir(chosen.model):
        chosen = replace(chosen, model=os.path.abspath(chosen.model))
    trainer = Trainer(model, chosen, arguments.shard_optimizer)
    corpus, tokens = _tokenized(arguments.files, tokenizer, model.config.vocab_size, folder)
    run = Run(0, trainer, tokenizer, corpus, tokens, folder)
    if folder:
        run.save(0)
    return run


def _tokenized(
    files: Sequence[Path], tokenizer: Tokenizer, vocabulary: int, folder: RunFolder | None
) -> tuple[Corpus, Array]:
    """Rank 0 writes the tokens into the folder. Without one, each rank writes its own."""
    ranks, corpus = known_ranks(), None
    if not folder:
        with scratch_file() as file:
            corpus = write_tokens(files, file, tokenizer.encode, vocabulary, tokenizer.eos_id)
            ranks.agree("train", "texts", [f"text with the SHA-256 {d}" for d in corpus.digests])
            return corpus, corpus.map(file)
    if ranks.rank == 0:
        with folder.tokens.open("wb") as file:
            corpus = write_tokens(files, file, tokenizer.encode, vocabulary, tokenizer.eos_id)
            os.fsync(file.fileno())
    corpus = ranks.share("train", corpus)[0]
    assert corpus
    _check_visible(folder.tokens)
    with folder.tokens.open("rb") as file:
        return corpus, corpus.map(file)


def _check_visible(path: Path) -> None:
    if known_ranks().rank and not path.exists():
        raise CommandError(f"cannot see rank 0's {path}; --out must be on a shared file system")


def resumed_run(arguments: argparse.Namespace, device: Device, folder: RunFolder, at: Path) -> Run:
    _check_visible(at)
    manifest = checkpoint.read_manifest(at)
    chosen = settings.for_resumed_run(arguments, manifest.settings)
    files: Sequence[Path] = arguments.files
    if files:
        manifest.corpus.check_same_text(files)
    with folder.tokens.open("rb") as file:
        tokens = manifest.corpus.map(file)
    if manifest.step:
        trainer = checkpoint.read_trainer(at, chosen, device, arguments.shard_optimizer)
    else:
        trainer = Trainer(new_model(chosen, device), chosen, arguments.shard_optimizer)
    return Run(manifest.step, trainer, load_tokenizer(at), manifest.corpus, tokens, folder)
