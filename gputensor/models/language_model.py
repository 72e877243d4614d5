"""What every family shares: the output layer, the loss, generating and saving."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar, overload

from gputensor import nn
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DTypeLike, Kind
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.models import weights
from gputensor.models.attention import Cache
from gputensor.models.config import Config, token_ids
from gputensor.models.generation import Generation, StopIds
from gputensor.models.sampling import Sampler
from gputensor.models.source import Name
from gputensor.nn import functional as F
from gputensor.nn.parameter import building, meta_parameters
from gputensor.ops.checks import check_tensor, describe
from gputensor.ops.generator import Generator
from gputensor.tensors import FloatTensor, IntTensor, Tensor
from gputensor.tensors.function_forms import cat
from gputensor.tensors.ranges import arange

C = TypeVar("C", bound=Config)


class LanguageModel(nn.Module, Generic[C]):
    """Predicts each next token. It has its `config`, and takes up to `max_positions` tokens."""

    config: C
    max_positions: int
    lm_head: nn.Linear | None = None  # None where the embedding is also the output layer

    _config_class: ClassVar[type[Config]]
    # How checkpoints differ from the module. The patterns match names without the prefix.
    _key_prefix: ClassVar[str]
    _derived_keys: ClassVar[str]  # masks and angles that older files hold
    _transposed_keys: ClassVar[str] = ""

    def __init__(
        self, config: C, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> None:
        if not isinstance(config, self._config_class):
            needed = self._config_class.__name__
            raise KindError(f"{type(self).__name__}: needs a {needed}, not {describe(config)}")
        self.config = config
        self._generation_config: dict[str, Any] = {}
        with usable_device(device), meta_parameters():
            self._build(config)
        self.to(dtype=dtype)
        if not building.meta:
            self._initialize()

    def _build(self, config: C) -> None:
        raise NotImplementedError

    @property
    def _embedding(self) -> nn.Embedding:
        raise NotImplementedError

    def _hidden_states(
        self, ids: IntTensor, positions: IntTensor, cache: Cache | None
    ) -> FloatTensor:
        """(batch, length, width) from (batch, length) ids, whose positions broadcast to them."""
        raise NotImplementedError

    @no_grad()
    def _initialize(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.copy_(1 if parameter.rank == 1 and name.endswith("weight") else 0)  # type: ignore[arg-type]
            if parameter.rank == 2:
                nn.init.normal_(parameter, std=self._initial_std(name))
        if self._embedding.padding_idx is not None:
            self._embedding.weight[self._embedding.padding_idx] = 0

    def _initial_std(self, name: str) -> float:
        return self.config.initializer_range

    @property
    def device(self) -> Device:
        """Where the weights are."""
        return self._embedding.weight.device

    @property
    def dtype(self) -> AnyDType:
        """The dtype of the weights."""
        return self._embedding.weight.dtype

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The end-of-text ids: those in generation_config.json, else the config's."""
        named = token_ids("eos_token_id", self._generation_config.get("eos_token_id"))
        return named or token_ids("eos_token_id", self.config.eos_token_id)

    def forward(self, ids: IntTensor) -> FloatTensor:
        """Logits (batch, length, vocabulary) for ids (batch, length). The batch dim is optional."""
        return self._logits(self._encoded(type(self).__name__, ids))

    def loss(self, ids: IntTensor, targets: IntTensor) -> FloatTensor:
        """The mean cross-entropy of `targets`, which hold the token after each id.

        A target of -100 is skipped. The logits are never all held at once.
        """
        hidden, head = self._encoded("loss", ids), self.lm_head
        check_tensor("loss", targets, Kind.INT, "targets")
        if targets.shape != ids.shape:
            raise ShapeError(f"loss: targets need the ids' shape {ids.shape}, not {targets.shape}")
        if head is None:
            return F.linear_cross_entropy(hidden, self._embedding.weight, targets)
        if type(head) is nn.Linear:
            return F.linear_cross_entropy(hidden, head.weight, targets, head.bias)
        # A wrapped layer, as in LoRA, is more than its weight.
        return F.cross_entropy(head(hidden).flatten(0, -2), targets.flatten())

    def _encoded(self, op: str, ids: IntTensor) -> FloatTensor:
        self._check_ids(op, ids)
        positions = arange(ids.shape[-1], device=ids.device).unsqueeze(0)
        if ids.rank == 1:
            return self._hidden_states(ids.unsqueeze(0), positions, None).squeeze(0)
        return self._hidden_states(ids, positions, None)

    def _logits(self, hidden: FloatTensor) -> FloatTensor:
        if self.lm_head is None:
            return F.linear(hidden, self._embedding.weight)
        return self.lm_head(hidden)

    def _check_ids(self, op: str, ids: IntTensor) -> None:
        check_tensor(op, ids, Kind.INT, "ids")
        if ids.rank not in (1, 2) or 0 in ids.shape:
            raise ShapeError(
                f"{op}: ids must have shape (batch, length) or (length,) and at least one token, "
                f"not shape {ids.shape}"
            )
        if ids.shape[-1] > self.max_positions:
            raise ShapeError(
                f"{op}: {ids.shape[-1]} tokens exceed the model's {self.max_positions} positions; "
                "use a shorter sequence"
            )

    @overload
    def generate(
        self,
        ids: IntTensor,
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_ids: StopIds | None = None,
        generator: Generator | None = None,
        compiled: bool = True,
    ) -> IntTensor: ...
    @overload
    def generate(
        self,
        ids: Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_ids: StopIds | None = None,
        generator: Generator | None = None,
        compiled: bool = True,
    ) -> list[list[int]]: ...
    def generate(
        self,
        ids: IntTensor | Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_ids: StopIds | None = None,
        generator: Generator | None = None,
        compiled: bool = True,
    ) -> IntTensor | list[list[int]]:
        """Each prompt, then its new ids: an i64 tensor for a tensor, and lists for lists.

        Lists may differ in length. Temperature 0 takes the likeliest token; any other samples from
        the `top_k` likeliest, and of those the fewest that hold `top_p` of the probability.
        A row ends with the first of `stop_ids` that it generates: by default the model's own, and
        `()` never stops. In a tensor, a row that ends before the others repeats its last id.
        No graph is recorded, and dropout is off. If `compiled`, every token after the first replays
        one `gt.compile` trace.
        """
        sampler = Sampler(temperature, top_k, top_p, generator)
        generation = Generation(self, ids, max_new_tokens, sampler, stop_ids, compiled)
        rows = cat([generation.prompts, *generation.steps()], 1)
        if not isinstance(ids, Tensor):
            return generation.trimmed(rows.tolist())
        return rows if ids.rank == 2 else rows.squeeze(0)

    def stream(
        self,
        ids: IntTensor | Sequence[int],
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_ids: StopIds | None = None,
        generator: Generator | None = None,
        compiled: bool = True,
    ) -> Iterator[int]:
        """The new ids that `generate` gives one prompt, each as soon as it is chosen."""
        sampler = Sampler(temperature, top_k, top_p, generator)
        prompts = ids if isinstance(ids, Tensor) else [ids]
        generation = Generation(self, prompts, max_new_tokens, sampler, stop_ids, compiled)
        if (count := len(generation.prompts)) != 1:
            raise ShapeError(f"stream: takes one prompt, not {count}; use generate for a batch")
        return (tokens.item() for tokens in generation.steps())

    def save(self, folder: Name) -> None:
        """Write the config and the weights, for `gt.models.load` and transformers to read.

        LoRA layers are merged in what is written; the model itself does not change. A model that
        is in the folder already is replaced, and stays intact if writing fails.
        """
        weights.save(self, folder)
