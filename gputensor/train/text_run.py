"""A run of `gputensor train`: starting or resuming it, training, and saving its model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gputensor.core.device import Device
from gputensor.core.dtypes import Array
from gputensor.core.errors import ArgumentError, FormatError
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.data.corpus import Corpus, digest_of, scratch_file, write_tokens
from gputensor.data.windows import TokenWindows
from gputensor.models import LanguageModel, from_scratch
from gputensor.models.source import json_text
from gputensor.models.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from gputensor.nn.parameter import meta_parameters
from gputensor.train import recipe
from gputensor.train.checkpoints import RunFolder
from gputensor.train.recipe import Settings, UsageError
from gputensor.train.reporting import Diverged, TrainingError
from gputensor.train.run import Run
from gputensor.train.stopping import Stopped


class Execution(NamedTuple):
    """How the steps are carried out. A checkpoint holds none of this."""

    device: Device
    shard: bool
    compiled: bool


@dataclass(frozen=True)
class Manifest:
    """What the command keeps in run.json."""

    settings: Settings
    corpus: Corpus
    tokens_digest: str | None  # the first release recorded none


@dataclass
class TextRun:
    """`step` is the last one taken before this process began. A finished run has no `tokens`."""

    step: int
    settings: Settings
    model: LanguageModel[Any]
    tokenizer: Tokenizer
    corpus: Corpus
    tokens: Array | None
    run: Run
    how: Execution
    tokens_checked: bool = True

    def __post_init__(self) -> None:
        chosen, device = self.settings, self.model.device
        self.windows: TokenWindows | None = None
        self.tokens_digest: str | None = None
        if self.tokens is None:
            return
        try:
            self.windows = TokenWindows(
                self.tokens, chosen.context, chosen.batch, seed=chosen.seed, device=device
            )
        except ArgumentError as error:  # the text is too short
            raise ArgumentError(str(error).replace("context", "--context")) from None
        if self.run.folder and known_ranks().rank == 0:
            self.tokens_digest = digest_of(self.tokens)
        self.trainer = recipe.new_trainer(self.model, chosen, self.how.shard, self.how.compiled)

    def train(self) -> None:
        """The remaining steps. A short run gets a short validation, in parts like a step's."""
        chosen, run = self.settings, self.run
        if not self.windows:
            run.start_log()  # a lost log is written again
            return
        run.facts = asdict(Manifest(chosen, self.corpus, self.tokens_digest))
        run.files = {
            "config.json": json_text(self.model.config.to_dict()).encode(),
            "generation_config.json": json_text(self.model._generation_config).encode(),
            **self.tokenizer.files(),
        }
        most, part = ceil_div(chosen.steps * chosen.batch, 4), chosen.batch // chosen.accumulate
        try:
            self.trainer.fit(
                self.windows,
                chosen.steps,
                validation=self.windows.validation(most, part),
                eval_every=chosen.eval_every,
                out=run,
                save_every=chosen.save_every,
                tokens_per_example=chosen.context,
            )
        except Stopped as stopped:
            if stopped.step < chosen.steps:  # otherwise only the model is left to save
                raise
        except Diverged as error:
            wider = ", or with --dtype bf16" if chosen.dtype == "f16" else ""
            where = " in another --out" if run.folder else ""
            advice = f"start again{where} with --lr below {chosen.lr:g}{wider}"
            raise Diverged(f"{error}; {advice}") from None

    def save_model(self) -> bool:
        """False if the run had finished before, and has its model. That may have been edited."""
        folder = self.run.folder
        assert folder
        saving = self.step < self.settings.steps or not folder.has_model()
        if saving:
            with folder.adding_model() as staging:
                self.model.save(staging)
                self.tokenizer.save(staging)
        folder.finish()
        return saving


def new_run(
    chosen: Settings, context_asked: bool, files: Sequence[Path], how: Execution, run: Run
) -> TextRun:
    if chosen.model:
        RunFolder(Path(chosen.model)).check_finished()
    tokenizer = load_tokenizer(chosen.model) if chosen.model else ByteTokenizer()
    model = recipe.new_model(chosen, how.device)
    chosen = recipe.within_positions(chosen, model.max_positions, context_asked)
    if chosen.model and os.path.isdir(chosen.model):
        chosen = replace(chosen, model=os.path.abspath(chosen.model))
    recipe.check_host_memory(chosen, model.config, how.device)
    corpus, tokens = _tokenized(files, tokenizer, model.config.vocab_size, run.folder)
    return TextRun(0, chosen, model, tokenizer, corpus, tokens, run, how)


def _tokenized(
    files: Sequence[Path], tokenizer: Tokenizer, vocabulary: int, folder: RunFolder | None
) -> tuple[Corpus, Array]:
    """Rank 0 writes the tokens into the folder. The others share them only if it is `--out`."""
    ranks, corpus = known_ranks(), None
    shared = folder is not None and folder.named
    if ranks.rank == 0 or not shared:
        with folder.tokens.open("w+b") if folder and ranks.rank == 0 else scratch_file() as file:
            corpus = write_tokens(files, file, tokenizer.encode, vocabulary, tokenizer.eos_id)
            if folder:
                os.fsync(file.fileno())
            if not shared:
                texts = [f"text with the SHA-256 {digest}" for digest in corpus.digests]
                ranks.agree("train", "texts", texts)
                return corpus, corpus.map(file)
    corpus = ranks.share("train", corpus)[0]
    assert corpus and folder
    folder.check_visible(folder.tokens)
    with folder.tokens.open("rb") as file:
        return corpus, corpus.map(file)


def read_manifest(run: Run) -> Manifest:
    at, stored = run.checkpoint, run.saved
    if "script" in stored and "corpus" not in stored:
        raise TrainingError(f"{at} was written by a script's gt.train; resume it with that script")
    try:
        chosen, corpus = Settings(**stored["settings"]), Corpus(**stored["corpus"])
        return Manifest(chosen, corpus, stored.get("tokens_digest"))
    except (KeyError, TypeError, ValueError, UsageError) as error:
        raise FormatError(f"{at}/run.json is damaged: {error}") from None


def resumed_run(
    manifest: Manifest, chosen: Settings, files: Sequence[Path], how: Execution, run: Run
) -> TextRun:
    at, folder = run.checkpoint, run.folder
    assert at and folder
    if files:
        manifest.corpus.check_same_text(files)
    tokenizer, tokens = load_tokenizer(at), None
    if run.step < chosen.steps:
        with folder.tokens.open("rb") as file:
            tokens = manifest.corpus.map(file)
    if run.step:  # it needs neither the network nor the original model
        with meta_parameters():
            model = recipe.with_adapters(from_scratch(at, chosen.dtype, how.device), chosen)
        run.restore("weights", model)
    else:
        if chosen.model and load_tokenizer(chosen.model).files() != tokenizer.files():
            raise TrainingError(
                f"cannot resume: {chosen.model} has another tokenizer than when the run began; "
                "start a new run with another --out"
            )
        model = recipe.new_model(chosen, how.device)
    if tokens is not None:
        recipe.check_host_memory(chosen, model.config, how.device)
    text = TextRun(run.step, chosen, model, tokenizer, manifest.corpus, tokens, run, how)
    if text.tokens_digest and tokens is not None:
        expected = manifest.tokens_digest or _digest_from_text(text, files)
        whole = text.tokens_digest == expected if expected else tokens.any()
        if not whole:
            raise TrainingError(
                f"{folder.tokens} is damaged: it does not hold the tokens that the run began "
                "with; restore it, or start a new run with another --out"
            )
        text.tokens_checked = bool(expected)
    return text


def _digest_from_text(run: TextRun, files: Sequence[Path]) -> str | None:
    """The first release recorded only the texts' digests. None if the texts are needed and gone."""
    corpus, tokenizer = run.corpus, run.tokenizer
    if isinstance(tokenizer, ByteTokenizer) and len(corpus.digests) == 1:
        return corpus.digests[0]
    files = files or list(map(Path, corpus.files))
    if all(file.is_file() for file in files):
        vocabulary = run.model.config.vocab_size
        with scratch_file() as file, suppress(FormatError):
            encode = partial(tokenizer.encode, add_special_tokens=False)  # as that release did
            again = write_tokens(files, file, encode, vocabulary, tokenizer.eos_id)
            if again.digests == corpus.digests:
                return digest_of(again.map(file))
    return None
