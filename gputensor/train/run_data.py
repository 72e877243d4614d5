"""The data of `gputensor train`: preparing it for all ranks, and the defaults that suit it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gputensor.core.device import Device
from gputensor.core.errors import ArgumentError
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.data import PackedBatches, Prepared, TokenWindows, prepare
from gputensor.data.prepared import has_records
from gputensor.data.records import read_records
from gputensor.data.sources import Source, find_files
from gputensor.models import LanguageModel, Tokenizer
from gputensor.train.checkpoints import STATE, RunFolder
from gputensor.train.recipe import Settings, UsageError, check_sizes

# The defaults for fine-tuning on records.
LONGEST_CONTEXT, _SHORTEST_CONTEXT = 2048, 128
_EPOCHS, _MOST_EPOCHS = 3, 10
_WANTED_STEPS, _WANTED_STEPS_AN_EPOCH = 100, 8  # a few large steps teach a small file nothing
_LORA_LR, _LORA_LR_WIDTH = 1e-3, 1024  # the same step changes a wider layer's output more


class Inputs(NamedTuple):
    """The data as the user names it. `outputs` are never taken for data in a folder."""

    files: Sequence[Path]
    validation: Path | None = None
    outputs: Sequence[Path] = ()

    @property
    def held_out(self) -> list[Path]:
        return [self.validation] if self.validation else []

    def excluded(self, from_training: bool = True) -> list[Path]:
        folders = (path for path in (*self.files, *self.held_out) if path.is_dir())
        runs = [state.parent for folder in folders for state in folder.rglob(STATE)]
        return [*self.outputs, *runs, *(self.held_out if from_training else ())]

    def found(self) -> tuple[list[Path], list[Path]]:
        """The files to train on, and those to validate on."""
        training = find_files(self.files, self.excluded())[0]
        return training, find_files(self.held_out, self.excluded(False))[0]

    def check(self, field: str | None) -> None:
        """Find the quick faults before a model is fetched, or hours go into the first file."""
        files = [file for some in self.found() for file in some]
        if files.count(Path("-")) > 1:
            raise UsageError("standard input can be read only once; name - once")
        for file in files:
            if str(file) != "-" and file.is_file() and (read := Source(file, field)).kind == "text":
                next(read.blocks())

    def check_records(self, field: str | None) -> None:
        """Read each file's first record, so that wrong fields do not wait for the files before."""
        for file in (file for some in self.found() for file in some):
            if str(file) != "-" and file.is_file() and has_records([read := Source(file, field)]):
                next(read_records(read, field), None)


class RunData(NamedTuple):
    training: Prepared
    validation: Prepared | None

    def batches(self, chosen: Settings, device: Device | str) -> PackedBatches | TokenWindows:
        try:
            return self.training.batches(
                chosen.batch, seed=chosen.seed, hold_out=not self.validation, device=device
            )
        except ArgumentError as error:  # the text is too short
            raise ArgumentError(str(error).replace("context", "--context")) from None

    def held_out(
        self, batches: PackedBatches | TokenWindows, chosen: Settings, device: Device | str
    ) -> Iterable[Any] | None:
        """In parts like a step's. A short run on text gets a short validation."""
        part = max(chosen.batch // chosen.accumulate, known_ranks().size)
        if self.validation:
            return self.validation.evaluation(part, device=device)
        if isinstance(batches, TokenWindows):
            return batches.validation(ceil_div(chosen.steps * chosen.batch, 4), part)
        if chosen.eval_every and not batches.held_out:
            raise UsageError(
                f"--eval-every needs --validation here: {len(self.training)} examples are too few "
                "to hold any out"
            )
        return batches.validation(part) if batches.held_out else None


def longest_example(chosen: Settings, asked: Collection[str], positions: int) -> int:
    """The context at which records are cut."""
    if "context" in asked or not chosen.fine_tunes:
        return chosen.context
    return min(LONGEST_CONTEXT, positions)


def snug_context(datasets: Iterable[Prepared], most: int) -> int:
    """The least power of two that holds each example. `most` is what they were prepared for."""
    longest = max(most if data.summary.too_long else data.summary.longest for data in datasets)
    return min(max(1 << (longest - 1).bit_length(), _SHORTEST_CONTEXT), most)


def prepared_for(
    chosen: Settings,
    asked: Collection[str],
    inputs: Inputs,
    tokenizer: Tokenizer,
    outline: LanguageModel[Any],
    folder: RunFolder | None,
) -> tuple[RunData, Settings]:
    """The data, and the settings with all that was not `asked` for suited to it."""
    inputs.check_records(chosen.text_field)
    context = longest_example(chosen, asked, outline.max_positions)
    options = {"text_field": chosen.text_field, "vocab_size": outline.config.vocab_size}
    paths = (folder.tokens, folder.validation) if folder else (None, None)

    def read(files: Sequence[Path], out: Path | None, context: int, training: bool) -> Prepared:
        exclude = inputs.excluded(training)
        return _on_all_ranks(files, tokenizer, context, folder, out, exclude=exclude, **options)

    training, validation = read(inputs.files, paths[0], context, True), None
    context = context if len(training) else chosen.context
    if inputs.validation:
        validation = read(inputs.held_out, paths[1], context, False)
    data = RunData(training, validation)
    if len(training) and chosen.fine_tunes:
        if "context" not in asked:
            context = snug_context(filter(None, data), context)
        chosen = _for_records(
            replace(chosen, context=context), asked, training.summary.tokens, outline
        )
    for each in filter(None, data):
        each.context = chosen.context
    check_sizes(chosen)

    batches = data.batches(chosen, "cpu")
    if len(training) and chosen.fine_tunes and not {"steps", "epochs"} & set(asked):
        epochs = math.ceil(_WANTED_STEPS / batches.steps_per_epoch)
        chosen = replace(chosen, epochs=float(min(max(epochs, _EPOCHS), _MOST_EPOCHS)))
    if chosen.epochs:
        steps = math.ceil(round(chosen.epochs * batches.steps_per_epoch, 6))
        chosen = replace(chosen, steps=max(steps, 1))
    data.held_out(batches, chosen, "cpu")  # any refusal comes before the weights are fetched
    return data, chosen


def _for_records(
    chosen: Settings, asked: Collection[str], tokens: int, outline: LanguageModel[Any]
) -> Settings:
    batch = chosen.batch
    while (
        "batch" not in asked
        and tokens < _WANTED_STEPS_AN_EPOCH * batch * chosen.context
        and batch % (2 * chosen.accumulate) == 0
        and batch // 2 >= known_ranks().size
    ):
        batch //= 2
    if chosen.lora and "lr" not in asked:
        wider = max(outline.get_input_embeddings().weight.shape[1] / _LORA_LR_WIDTH, 1)
        chosen = replace(chosen, lr=round(_LORA_LR / math.sqrt(wider), 5))
    return replace(chosen, batch=batch)


def _on_all_ranks(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    context: int,
    folder: RunFolder | None,
    out: Path | None,
    **options: Any,
) -> Prepared:
    """Rank 0 writes the tokens into the folder. The others share them only if it is `--out`."""
    ranks, data = known_ranks(), None
    shared = folder is not None and folder.named
    if ranks.rank == 0 or not shared:
        if own := out if ranks.rank == 0 else None:
            own.unlink(missing_ok=True)  # of a run that ended before its first step
        data = prepare(files, tokenizer, context, out=own, **options)
        if not shared:
            texts = [f"data with the SHA-256 {digest}" for digest in data.summary.digests]
            ranks.agree("train", "texts", texts)
            return data
    summary = ranks.share("train", data.summary if data else None)[0]
    assert summary and folder and out
    folder.check_visible(out)
    return data or Prepared(out, summary, context, check=False)
