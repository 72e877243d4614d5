"""What `gputensor train` trains, and how: its settings, its model and its optimizer."""

import os
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from gputensor import distributed, nn, optim
from gputensor.core.device import Device
from gputensor.core.dtypes import as_dtype, f16
from gputensor.core.errors import Error
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.markup.units import size_text
from gputensor.models import LanguageModel, Llama, LlamaConfig, from_scratch, load
from gputensor.models.tokenizer import ByteTokenizer
from gputensor.ops.generator import manual_seed
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.train.trainer import Trainer

TextTrainer: TypeAlias = Trainer[LanguageModel[Any]]

OPTIMIZERS = ("adamw", "muon")
# Beyond any real run. A step's ids are all held at once, and a part's activations too.
_MOST_STEP_TOKENS, _MOST_PART_TOKENS = 2**27, 2**24
# Backward keeps at least this many vectors of the model's width for a token in a layer.
_SAVED_PER_LAYER = 8


class UsageError(Error):
    """The command's flags are wrong, whatever the files hold."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A checkpoint holds all of these, so that new defaults never change a run in progress."""

    model: str | None = None
    from_scratch: bool = False
    width: int | None = None
    layers: int | None = None
    lora: bool = False
    lora_rank: int | None = None
    dtype: str = "f32"
    steps: int
    batch: int
    accumulate: int = 1
    context: int
    lr: float
    seed: int = 0
    save_every: int = 500
    eval_every: int | None = None
    optimizer: str = "adamw"

    # These have no flag.
    warmup_share: float = 0.05
    final_lr_share: float = 0.1
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    lora_scale: float = 2.0

    def __post_init__(self) -> None:
        if self.batch % self.accumulate:
            raise UsageError(
                f"--accumulate {self.accumulate} must divide --batch {self.batch}, which is the "
                "whole batch of a step"
            )
        if self.optimizer not in OPTIMIZERS:
            raise UsageError(f"--optimizer must be adamw or muon, not {self.optimizer!r}")

    @property
    def part_tokens(self) -> int:
        """The most that a rank runs at once."""
        return ceil_div(self.batch, self.accumulate * known_ranks().size) * self.context


def check_sizes(settings: Settings) -> None:
    """Refuse a step that no machine could take, or the ranks could not share."""
    sizes = f"--batch {settings.batch} and --context {settings.context}"
    if (tokens := settings.batch * settings.context) > _MOST_STEP_TOKENS:
        raise UsageError(
            f"{sizes} make {tokens:,} tokens a step, and the most is {_MOST_STEP_TOKENS:,}"
        )
    if settings.part_tokens > _MOST_PART_TOKENS:
        raise UsageError(
            f"{sizes} make {settings.part_tokens:,} tokens at once, and the most is "
            f"{_MOST_PART_TOKENS:,}; use smaller ones, or a larger --accumulate"
        )
    if settings.batch < (ranks := known_ranks().size):
        raise UsageError(
            f"--batch {settings.batch} is the whole batch of a step, so it leaves some of "
            f"{ranks} ranks nothing to do; use a larger one, or fewer ranks"
        )


def check_host_memory(settings: Settings, config: Any, device: Device) -> None:
    """A full GPU raises an error, but a full host swaps or is killed. These are lower bounds."""
    if device.type == "cuda" or not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes, element = config.to_dict(), as_dtype(settings.dtype).size_in_bytes
    width = sizes.get("hidden_size") or sizes.get("n_embd", 0)
    layers = sizes.get("num_hidden_layers") or sizes.get("n_layer", 0)
    # The small model has 13 squares in a layer, each with a gradient and a moment.
    model = 0 if settings.model else 13 * width**2 * layers * 3 * element
    activations = settings.part_tokens * _SAVED_PER_LAYER * (layers + 1) * width * element
    if model + activations > memory:
        fix = "--width or --layers" if model > activations else "--batch or --context"
        raise UsageError(
            f"a step needs over {size_text(model + activations)} of memory, and this machine has "
            f"{size_text(memory)}; use a smaller {fix}"
            + ("" if model > activations else ", or a larger --accumulate")
        )


def within_positions(chosen: Settings, positions: int, asked: bool) -> Settings:
    """A default context shrinks to what the model has. One that was asked for must fit."""
    if asked and chosen.context > positions:
        raise UsageError(
            f"--context {chosen.context} is more than the {positions} positions of {chosen.model}"
        )
    return replace(chosen, context=min(chosen.context, positions))


def new_model(settings: Settings, device: Device) -> LanguageModel[Any]:
    """The model that a run starts from."""
    manual_seed(settings.seed)
    model: LanguageModel[Any]
    if settings.model is None:
        check_host_memory(settings, config := _small_config(settings), device)
        model = Llama(config, settings.dtype, device)
    else:
        model = (from_scratch if settings.from_scratch else load)(
            settings.model, settings.dtype, device, expect=LanguageModel
        )
    return with_adapters(model, settings)


def with_adapters(model: LanguageModel[Any], settings: Settings) -> LanguageModel[Any]:
    if rank := settings.lora_rank:
        nn.add_lora(model, rank=rank, alpha=rank * settings.lora_scale)
    return model


def _small_config(settings: Settings) -> LlamaConfig:
    assert settings.width and settings.layers
    width = settings.width
    # Heads of 16 until there are four, and of 64 in a wide model; each of an even size.
    most_heads = max(min(width // 16, 4), width // 64, 1)
    return LlamaConfig(
        vocab_size=ByteTokenizer.vocab_size,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=settings.layers,
        num_attention_heads=max(n for n in range(1, most_heads + 1) if width % (2 * n) == 0),
        max_position_embeddings=max(settings.context, 2),
        tie_word_embeddings=True,
    )


def new_trainer(
    model: LanguageModel[Any], settings: Settings, shard: bool = False, compiled: bool = False
) -> TextTrainer:
    """A warm-up, a cosine decay and clipping, on the next token's cross-entropy."""
    ranks = known_ranks()
    if ranks.size > 1:
        distributed.replicate(model)
    optimizers = _optimizers(model, settings, shard)
    warmup, final = int(settings.steps * settings.warmup_share), settings.final_lr_share
    schedules = [
        optim.CosineSchedule(each, settings.steps, warmup_steps=warmup, final_factor=final)
        for each in optimizers
    ]
    # A rank's loss is a mean over fewer tokens, so each token's gradient is that much larger.
    scale = 2.0**16 / ranks.size
    return Trainer(
        model.train(),
        _next_token_loss,
        optimizers,
        schedules,
        scaler=optim.LossScaler(scale, device=model.device) if model.dtype is f16 else None,
        accumulate=settings.accumulate,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        compiled=compiled,
    )


def _optimizers(
    model: LanguageModel[Any], settings: Settings, shard: bool
) -> list[optim.Optimizer]:
    # Saved state is matched by position, so the order must not depend on a model's code.
    named = dict(model.named_parameters())
    trained = [named[name] for name in sorted(named) if named[name].requires_grad]
    hidden = []
    if settings.optimizer == "muon":
        ends = [m for m in model.modules() if isinstance(m, nn.Embedding) or m is model.lm_head]
        outer = {id(p) for module in ends for p in module.parameters()}
        hidden = [p for p in trained if p.rank == 2 and id(p) not in outer]
    taken = set(map(id, hidden))
    rest = [p for p in trained if id(p) not in taken]

    lr, decay = settings.lr, settings.weight_decay
    optimizers: list[optim.Optimizer] = []
    if rest:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in rest if p.rank > 1]},
            {"params": [p for p in rest if p.rank <= 1], "weight_decay": 0.0},
        ]
        optimizers.append(optim.AdamW(groups, lr, settings.betas, weight_decay=decay, shard=shard))
    if hidden:  # its updates are scaled to the size of AdamW's, so one rate suits both
        muon = optim.Muon(hidden, lr, decay, adjust_lr_fn="match_rms_adamw", shard=shard)
        optimizers.append(muon)
    return optimizers


def _next_token_loss(model: LanguageModel[Any], batch: tuple[IntTensor, IntTensor]) -> FloatTensor:
    return model.loss(*batch)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """All of them, and those that are trained."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
