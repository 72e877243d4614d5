"""What `gputensor train` trains, and how: its settings, its model and its optimizer."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from gputensor import distributed, nn, optim
from gputensor.core.device import Device
from gputensor.core.dtypes import f16
from gputensor.core.errors import Error
from gputensor.core.ranks import known_ranks
from gputensor.models import LanguageModel, Llama, LlamaConfig, from_scratch, load
from gputensor.models.tokenizer import ByteTokenizer
from gputensor.ops.generator import manual_seed
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.train.trainer import Trainer

TextTrainer: TypeAlias = Trainer[LanguageModel[Any]]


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
        model = Llama(_small_config(settings), settings.dtype, device)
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
    """AdamW with a warm-up, a cosine decay and clipping, on the next token's cross-entropy."""
    ranks = known_ranks()
    if settings.batch < ranks.size:
        raise UsageError(
            f"--batch {settings.batch} is the whole batch of a step, so it leaves some of "
            f"{ranks.size} ranks nothing to do; use a larger one, or fewer ranks"
        )
    if ranks.size > 1:
        distributed.replicate(model)
    # Saved state is matched by position, so the order must not depend on a model's code.
    named = dict(model.named_parameters())
    trained = [named[name] for name in sorted(named) if named[name].requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.rank > 1]},
        {"params": [p for p in trained if p.rank <= 1], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(
        groups, settings.lr, settings.betas, weight_decay=settings.weight_decay, shard=shard
    )
    schedule = optim.CosineSchedule(
        optimizer,
        settings.steps,
        warmup_steps=int(settings.steps * settings.warmup_share),
        final_factor=settings.final_lr_share,
    )
    # A rank's loss is a mean over fewer tokens, so each token's gradient is that much larger.
    scale = 2.0**16 / ranks.size
    return Trainer(
        model.train(),
        _next_token_loss,
        optimizer,
        schedule,
        scaler=optim.LossScaler(scale, device=model.device) if model.dtype is f16 else None,
        accumulate=settings.accumulate,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        compiled=compiled,
    )


def _next_token_loss(model: LanguageModel[Any], batch: tuple[IntTensor, IntTensor]) -> FloatTensor:
    return model.loss(*batch)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """All of them, and those that are trained."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
