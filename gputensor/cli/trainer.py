"""A model with its optimizer, and the training step."""

from typing import Any

from gputensor import distributed, nn, optim
from gputensor.autograd.grad_store import GradStore
from gputensor.cli.batches import draw
from gputensor.cli.errors import UsageError
from gputensor.cli.settings import Settings
from gputensor.compiler import compile
from gputensor.core.backend import Array
from gputensor.core.device import Device
from gputensor.core.dtypes import f16, f32
from gputensor.core.grad_mode import no_grad
from gputensor.core.ranks import known_ranks
from gputensor.core.rounding import ceil_div
from gputensor.models import LanguageModel, Llama, LlamaConfig, from_scratch, load
from gputensor.models.tokenizer import ByteTokenizer
from gputensor.ops.generator import manual_seed
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.tensors.creation import tensor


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


class Trainer:
    """AdamW with a warm-up, a cosine decay and clipping. `parts` hold all the state it has.

    Each rank takes its `own_rows` of a batch. Rank 0 has the most.
    """

    def __init__(self, model: LanguageModel[Any], settings: Settings, shard: bool = False) -> None:
        self.model, self.settings = model.train(), settings
        ranks = known_ranks()
        self.own_rows = slice(ranks.rank, None, ranks.size)
        if settings.batch < ranks.size:
            raise UsageError(
                f"--batch {settings.batch} is the whole batch of a step, so it leaves some of "
                f"{ranks.size} ranks nothing to do; use a larger one, or fewer ranks"
            )
        self._alone = ranks.size == 1
        if not self._alone:
            distributed.replicate(model)
        # Saved state is matched by position, so the order must not depend on a model's code.
        named = dict(model.named_parameters())
        self.trained = [named[name] for name in sorted(named) if named[name].requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.trained if p.rank > 1]},
            {"params": [p for p in self.trained if p.rank <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = optim.AdamW(
            groups, settings.lr, settings.betas, weight_decay=settings.weight_decay, shard=shard
        )
        self._schedule = optim.CosineSchedule(
            self._optimizer,
            settings.steps,
            warmup_steps=int(settings.steps * settings.warmup_share),
            final_factor=settings.final_lr_share,
        )
        # A rank's loss is a mean over fewer tokens, so each token's gradient is that much larger.
        scale = 2.0**16 / ranks.size
        self._scaler = optim.LossScaler(scale, device=model.device) if model.dtype is f16 else None
        self.parts: dict[str, optim.AdamW | optim.CosineSchedule | optim.LossScaler] = {
            "optimizer": self._optimizer,
            "schedule": self._schedule,
            **({"scaler": self._scaler} if self._scaler else {}),
        }

    def compile_step(self) -> None:
        self.step = compile(self.step)  # type: ignore[method-assign]

    def take_step(self, number: int, windows: Array) -> FloatTensor:
        """Queue a step and give its loss. Only the seed, `number` and the rank decide dropout."""
        manual_seed(draw(self.settings.seed, "step", number))
        return self.step(*self._upload(windows))

    def step(self, ids: IntTensor, targets: IntTensor) -> FloatTensor:
        """One update from a (batch, context) pair. It never waits for the device."""
        loss, grads = self.gradients(ids, targets)
        if not self._alone:
            distributed.average_gradients(grads, weight=len(ids))
            loss = distributed.all_reduce(loss * (len(ids) / self.settings.batch))
        grads.clip_grad_norm(self.settings.max_grad_norm)
        if self._scaler:
            self._scaler.step(self._optimizer, grads)
        else:
            self._optimizer.step(grads)
        self._schedule.step()
        return loss

    def gradients(self, ids: IntTensor, targets: IntTensor) -> tuple[FloatTensor, GradStore]:
        """The mean loss of the batch and its gradients, one part of the batch at a time."""
        parts = self.settings.accumulate
        grads = GradStore(f32 if parts > 1 or self._scaler else None)
        losses = []
        for part in zip(ids.chunk(parts, 0), targets.chunk(parts, 0)):
            loss = self.model.loss(*part)
            if parts > 1:
                loss = loss / (len(ids) / len(part[0]))  # a rank's parts may be unequal
            if self._scaler:
                self._scaler.backward(loss, grads)
            else:
                loss.backward_into(grads)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0]), grads

    @no_grad()
    def evaluate(self, windows: Array) -> float:
        """The mean loss without dropout, in parts no larger than those of a step."""
        ranks, own = known_ranks(), windows[self.own_rows]
        rows = ceil_div(self.settings.batch, self.settings.accumulate * ranks.size)
        parts = [own[start : start + rows] for start in range(0, len(own), rows)]
        self.model.eval()
        losses = [self.model.loss(*self._upload(part)) for part in parts]
        self.model.train()
        total = sum(loss.item() * len(part) for loss, part in zip(losses, parts))
        return sum(ranks.share("validation", total)) / len(windows)

    def help_to_save(self) -> None:
        """What the other ranks do while rank 0 takes the `state_dict` of the parts."""
        self._optimizer._whole_state(keep=False)

    def is_finite(self) -> bool:
        return all(parameter.detach().isfinite().all_all() for parameter in self.trained)

    def _upload(self, windows: Array) -> tuple[IntTensor, IntTensor]:
        ids, targets = (
            tensor(x, device=self.model.device) for x in (windows[:, :-1], windows[:, 1:])
        )
        return ids.into_int(), targets.into_int()
