"""A run of `gputensor train`: starting or resuming it, training, and saving its model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gputensor.core.device import Device
from gputensor.core.dtypes import Array
from gputensor.core.errors import ArgumentError, FormatError
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.data.corpus import Corpus, digest_of, scratch_file, write_tokens
from gputensor.data.windows import TokenWindows
from gputensor.models import from_scratch
from gputensor.models.source import json_text
from gputensor.models.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from gputensor.nn.parameter import meta_parameters
from gputensor.train import checkpoints, recipe
from gputensor.train.checkpoints import RunFolder
from gputensor.train.recipe import Settings, TextTrainer, UsageError
from gputensor.train.reporting import FLAGS, Diverged, LossLog, Progress, TrainingError
from gputensor.train.trainer import StopRequest


class Execution(NamedTuple):
    """How the steps are carried out. A checkpoint holds none of this."""

    device: Device
    shard: bool
    compiled: bool


@dataclass(frozen=True)
class Manifest:
    """What the command keeps in run.json."""

    step: int
    settings: Settings
    corpus: Corpus
    tokens_digest: str | None  # the first release recorded none


@dataclass
class Run:
    """`step` is the last one taken before this process began. A finished run has no `tokens`."""

    step: int
    settings: Settings
    trainer: TextTrainer
    tokenizer: Tokenizer
    corpus: Corpus
    tokens: Array | None
    folder: RunFolder | None
    tokens_checked: bool = True

    def __post_init__(self) -> None:
        chosen, device = self.settings, self.trainer.model.device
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
        if self.folder and known_ranks().rank == 0:
            self.tokens_digest = digest_of(self.tokens)

    def train(self, log: LossLog, stop: StopRequest) -> None:
        """The remaining steps. A short run gets a short validation, in parts like a step's."""
        assert self.windows
        chosen = self.settings
        most, part = ceil_div(chosen.steps * chosen.batch, 4), chosen.batch // chosen.accumulate
        try:
            self.trainer._loop(
                self.windows,
                range(self.step + 1, chosen.steps + 1),
                log,
                stop,
                Progress(self.step, chosen.steps, "tokens", chosen.context, shown=True),
                validation=self.windows.validation(most, part),
                eval_every=chosen.steps,
                save=self.save if self.folder else None,
                save_every=chosen.save_every,
                names=FLAGS,
            )
        except Diverged as error:
            wider = ", or with --dtype bf16" if chosen.dtype == "f16" else ""
            where = " in another --out" if self.folder else ""
            advice = f"start again{where} with --lr below {chosen.lr:g}{wider}"
            raise Diverged(f"{error}; {advice}") from None

    def save(self, step: int) -> None:
        assert self.folder
        model = self.trainer.model
        others = {
            "config.json": json_text(model.config.to_dict()).encode(),
            "generation_config.json": json_text(model._generation_config).encode(),
            **self.tokenizer.files(),
        }
        manifest = Manifest(step, self.settings, self.corpus, self.tokens_digest)
        parts = self.trainer._parts if step else {}  # the settings make step 0's again
        self.folder.save(step, parts, asdict(manifest), others)

    def save_model(self) -> bool:
        """False if the run had finished before, and has its model. That may have been edited."""
        assert self.folder
        saving = self.step < self.settings.steps or not self.folder.has_model()
        if saving:
            with self.folder.adding_model() as staging:
                self.trainer.model.save(staging)
                self.tokenizer.save(staging)
        self.folder.finish()
        return saving


def new_run(
    chosen: Settings,
    context_asked: bool,
    files: Sequence[Path],
    how: Execution,
    folder: RunFolder | None,
) -> Run:
    if chosen.model:
        RunFolder(Path(chosen.model)).check_finished()
    tokenizer = load_tokenizer(chosen.model) if chosen.model else ByteTokenizer()
    model = recipe.new_model(chosen, how.device)
    chosen = recipe.within_positions(chosen, model.max_positions, context_asked)
    if chosen.model and os.path.isdir(chosen.model):
        chosen = replace(chosen, model=os.path.abspath(chosen.model))
    trainer = recipe.new_trainer(model, chosen, how.shard, how.compiled)
    corpus, tokens = _tokenized(files, tokenizer, model.config.vocab_size, folder)
    run = Run(0, chosen, trainer, tokenizer, corpus, tokens, folder)
    if folder:
        run.save(0)
    return run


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


def read_manifest(at: Path) -> Manifest:
    stored = checkpoints.read_facts(at)
    if "script" in stored:
        raise TrainingError(f"{at} was written by a script's gt.train; resume it with that script")
    try:
        chosen, corpus = Settings(**stored["settings"]), Corpus(**stored["corpus"])
        return Manifest(stored["step"], chosen, corpus, stored.get("tokens_digest"))
    except (KeyError, TypeError, ValueError, UsageError) as error:
        raise FormatError(f"{at / 'run.json'} is damaged: {error}") from None


def resumed_run(
    at: Path,
    manifest: Manifest,
    chosen: Settings,
    files: Sequence[Path],
    how: Execution,
    folder: RunFolder,
) -> Run:
    if files:
        manifest.corpus.check_same_text(files)
    tokenizer, tokens = load_tokenizer(at), None
    if manifest.step < chosen.steps:
        with folder.tokens.open("rb") as file:
            tokens = manifest.corpus.map(file)
    if manifest.step:
        trainer = _read_trainer(at, chosen, how)
    else:
        if chosen.model and load_tokenizer(chosen.model).files() != tokenizer.files():
            raise TrainingError(
                f"cannot resume: {chosen.model} has another tokenizer than when the run began; "
                "start a new run with another --out"
            )
        model = recipe.new_model(chosen, how.device)
        trainer = recipe.new_trainer(model, chosen, how.shard, how.compiled)
    run = Run(manifest.step, chosen, trainer, tokenizer, manifest.corpus, tokens, folder)
    if run.tokens_digest and tokens is not None:
        expected = manifest.tokens_digest or _digest_from_text(run, files)
        whole = run.tokens_digest == expected if expected else tokens.any()
        if not whole:
            raise TrainingError(
                f"{folder.tokens} is damaged: it does not hold the tokens that the run began "
                "with; restore it, or start a new run with another --out"
            )
        run.tokens_checked = bool(expected)
    return run


def _read_trainer(at: Path, settings: Settings, how: Execution) -> TextTrainer:
    """Needs nothing outside the folder: neither the network nor the original model."""
    checkpoints.check_digests(at)
    with meta_parameters():
        model = recipe.with_adapters(from_scratch(at, settings.dtype, how.device), settings)
    model.load_state_dict(checkpoints.read_state(at, "weights"))
    trainer = recipe.new_trainer(model, settings, how.shard, how.compiled)
    for name, part in trainer._parts.items():
        if part is not model:
            state = checkpoints.read_state(at, name)
            state.pop("order", None)  # the recipe goes by names, whatever a model's own order
            part.load_state_dict(state)
    return trainer


def _digest_from_text(run: Run, files: Sequence[Path]) -> str | None:
    """The first release recorded only the texts' digests. None if the texts are needed and gone."""
    corpus, tokenizer = run.corpus, run.tokenizer
    if isinstance(tokenizer, ByteTokenizer) and len(corpus.digests) == 1:
        return corpus.digests[0]
    files = files or list(map(Path, corpus.files))
    if all(file.is_file() for file in files):
        vocabulary = run.trainer.model.config.vocab_size
        with scratch_file() as file, suppress(FormatError):
            encode = partial(tokenizer.encode, add_special_tokens=False)  # as that release did
            again = write_tokens(files, file, encode, vocabulary, tokenizer.eos_id)
            if again.digests == corpus.digests:
                return digest_of(again.map(file))
    return None
