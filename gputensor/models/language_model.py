"""What every family shares: the output layer, fresh weights, the loss, generating and files."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, overload

from gputensor import nn
from gputensor.autograd.checkpoint import checkpoint
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DTypeLike, Kind, i64
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import Shape
from gputensor.models import folders
from gputensor.models.attention import Context
from gputensor.models.config import Config, token_ids
from gputensor.models.generation import Generation, Sampler, StopIds, kept_decodings
from gputensor.models.inputs import IGNORED, positions_and_context
from gputensor.models.recomputation import TransformerBlock
from gputensor.models.source import Name
from gputensor.models.tokenizer_files import Origin
from gputensor.nn import functional as F
from gputensor.nn.hooks import is_hooked
from gputensor.nn.lora import deferred_merged_state
from gputensor.nn.parameter import building, meta_parameters
from gputensor.ops.checks import check_tensor, describe
from gputensor.ops.generator import Generator
from gputensor.ops.nn.cross_entropy import Labels, check_reduction, mean_over
from gputensor.ops.nn.linear_cross_entropy import soft_capped
from gputensor.tensors import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.joining import cat

C = TypeVar("C", bound=Config)
Mask: TypeAlias = BoolTensor | IntTensor
Reduction: TypeAlias = Literal["mean", "sum", "none"]

HEAD_WEIGHT = "lm_head.weight"
_LOGIT_SETTINGS = ("head_input_scale", "logit_softcap")
# A wrapped output layer holds a few copies of its logits, so its chunks are smaller than usual.
_WHOLE_LOGITS_BYTES, _CHUNK_BYTES = 512 * 2**20, 256 * 2**20
_DEFAULT_RESETS = (nn.Linear.reset_parameters, nn.Embedding.reset_parameters)


class LanguageModel(nn.Module, Generic[C]):
    """Predicts each next token. It has its `config`, and takes up to `max_positions` tokens.

    A family sets `config_class`, defines `build`, `get_input_embeddings` and `run_layers`, and is
    given to `register`.
    """

    config: C
    max_positions: int
    lm_head: nn.Linear | None = None  # None where the embedding is also the output layer
    head_input_scale: float = 1.0  # multiplies the hidden states, for the output layer only
    logit_softcap: float | None = None  # logits become cap * tanh(logits / cap)
    _origin: Origin | None = None
    _is_inner = False  # whether it was read from a larger model, such as one that also sees images
    _switch_position: int | None = None  # see `rotary.switch_position`

    config_class: ClassVar[type[Config]]
    # How checkpoints differ from the module. The patterns match names without the prefix.
    key_prefix: ClassVar[str] = "model."
    derived_keys: ClassVar[str] = ""  # masks and angles that older files hold
    transposed_keys: ClassVar[str] = ""
    head_key: ClassVar[str] = HEAD_WEIGHT
    _outer_prefix: ClassVar[str] = ""  # a pattern for where a larger model's files hold this one

    def __init__(
        self, config: C, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> None:
        if not isinstance(config, self.config_class):
            needed = self.config_class.__name__
            raise KindError(f"{type(self).__name__}: needs a {needed}, not {describe(config)}")
        self.config = config
        self._generation_config: dict[str, Any] = {}
        with usable_device(device), meta_parameters():
            self.build(config)
        self._thaw_special_row()
        self.to(dtype=dtype)
        if not building.meta:
            with no_grad():
                self._initialize(self, "")

    def build(self, config: C) -> None:
        """A family's hook: make the layers, and set `max_positions` and any untied `lm_head`.

        Parameters get no values here. A module that holds some of its own fills them in its
        `reset_parameters`, which is called after its children's.
        """
        raise NotImplementedError

    def get_input_embeddings(self) -> nn.Embedding:
        """The tokens' embedding. Without an `lm_head`, it is also the output layer."""
        raise NotImplementedError

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor:
        """A family's hook: (batch, length, width) from (batch, length) ids and their positions.

        The positions broadcast to the ids. The `context` is for `attend`.
        """
        raise NotImplementedError

    def run_with_auxiliary_loss(
        self, ids: IntTensor, positions: IntTensor, context: Context, targets: IntTensor
    ) -> tuple[FloatTensor, FloatTensor | None]:
        """A family's hook: what `run_layers` gives, and any term to add to the mean loss."""
        return self.run_layers(ids, positions, context), None

    def stored_parts(self, name: str, tensor: FloatTensor) -> dict[str, FloatTensor]:
        """A family's hook: the views of a parameter that files hold, by key without the prefix."""
        return {name: tensor.T if re.fullmatch(self.transposed_keys, name) else tensor}

    def initial_std(self, name: str) -> float:
        """A family's hook: the std of the fresh weight of this `nn.Linear` or `nn.Embedding`."""
        return self.config.initializer_range

    def _thaw_special_row(self) -> None:
        """The padding's row gets no gradient, which is wrong if its id also begins or ends text."""
        embedding, config = self.get_input_embeddings(), self.config
        ends = token_ids("eos_token_id", config.eos_token_id)
        if embedding.padding_idx in (config.bos_token_id, *ends, *self.stop_ids):
            embedding.padding_idx = None

    def _initialize(
        self, module: nn.Module, name: str, after_block: Callable[[str], None] | None = None
    ) -> None:
        """Each module fills its own parameters. Linear layers and embeddings follow the config."""
        for child_name, child in module.named_children():
            self._initialize(child, f"{name}.{child_name}".lstrip("."), after_block)
        fresh = {n: p for n, p in module.named_parameters(recurse=False) if p.is_meta}
        versions = {n: p.copy_(0)._storage._version for n, p in fresh.items()}  # type: ignore[arg-type]
        reset = getattr(type(module), "reset_parameters", None)
        if reset in _DEFAULT_RESETS:
            if "weight" in fresh:
                nn.init.normal_(fresh["weight"], std=self.initial_std(name))
                if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                    module.weight[module.padding_idx] = 0
            fresh = {n: p for n, p in fresh.items() if n not in ("weight", "bias")}
        elif reset and (fresh or module is not self):
            reset(module)
        for own, parameter in fresh.items():
            if parameter._storage._version == versions[own]:
                raise KindError(
                    f"{type(self).__name__}: {f'{name}.{own}'.lstrip('.')} got no values; fill it "
                    f"in {type(module).__name__}.reset_parameters(), as with nn.init.normal_"
                )
        if after_block and isinstance(module, TransformerBlock):
            after_block(name)

    @property
    def device(self) -> Device:
        """Where the weights are."""
        return self.get_input_embeddings().weight.device

    @property
    def dtype(self) -> AnyDType:
        """The dtype of the weights."""
        return self.get_input_embeddings().weight.dtype

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The end-of-text ids: those in generation_config.json, else the config's."""
        named = token_ids("eos_token_id", self._generation_config.get("eos_token_id"))
        return named or token_ids("eos_token_id", self.config.eos_token_id)

    def _before_conversion(self) -> None:
        kept_decodings.pop(self, None)

    def forward(
        self,
        ids: IntTensor,
        attention_mask: Mask | None = None,
        position_ids: IntTensor | None = None,
    ) -> FloatTensor:
        """Logits (batch, length, vocabulary) for ids (batch, length). The batch dim is optional.

        Nothing attends to a token whose `attention_mask` is 0. Where `position_ids` restart at 0
        a new document begins, and nothing attends across.
        """
        return self._logits(self._encoded(type(self).__name__, ids, attention_mask, position_ids))

    def hidden_states(
        self,
        ids: IntTensor,
        attention_mask: Mask | None = None,
        position_ids: IntTensor | None = None,
    ) -> FloatTensor:
        """(batch, length, width): the last layer's output, after the final norm."""
        return self._encoded("hidden_states", ids, attention_mask, position_ids)

    def loss(
        self,
        ids: IntTensor,
        targets: IntTensor,
        attention_mask: Mask | None = None,
        position_ids: IntTensor | None = None,
        *,
        reduction: Reduction = "mean",
    ) -> FloatTensor:
        """The cross-entropy of `targets`, which hold the token after each id.

        A target of -100 is skipped. Only a hook on `lm_head` makes it hold all logits at once. A
        family's auxiliary loss is added to the mean, once for each target to the sum, and not to
        "none".
        """
        check_reduction("loss", reduction)
        inputs = self._inputs("loss", ids, attention_mask, position_ids)
        _check_targets("loss", ids, targets)
        hidden, auxiliary = self.run_with_auxiliary_loss(*inputs, targets)
        loss = self._cross_entropy(hidden if ids.rank == 2 else hidden[0], targets, reduction)
        if auxiliary is None or reduction == "none":
            return loss
        if reduction == "sum":
            auxiliary = auxiliary * (targets.cast(i64) != IGNORED).cast(auxiliary.dtype).sum_all()
        return loss + auxiliary

    def log_probs(
        self,
        ids: IntTensor,
        targets: IntTensor,
        attention_mask: Mask | None = None,
        position_ids: IntTensor | None = None,
    ) -> FloatTensor:
        """The log probability of each target, and 0 for one of -100, without holding the logits."""
        hidden = self._encoded("log_probs", ids, attention_mask, position_ids)
        _check_targets("log_probs", ids, targets)
        return 0 - self._cross_entropy(hidden, targets, "none")

    def _inputs(
        self, op: str, ids: IntTensor, mask: Mask | None, position_ids: IntTensor | None
    ) -> tuple[IntTensor, IntTensor, Context]:
        """The arguments of `run_layers`."""
        self._check_ids(op, ids, packed=position_ids is not None)
        positions, context = positions_and_context(op, ids, mask, position_ids, self.max_positions)
        return ids if ids.rank == 2 else ids.unsqueeze(0), positions, context

    def _encoded(
        self, op: str, ids: IntTensor, mask: Mask | None, position_ids: IntTensor | None
    ) -> FloatTensor:
        hidden = self.run_layers(*self._inputs(op, ids, mask, position_ids))
        return hidden if ids.rank == 2 else hidden.squeeze(0)

    def _logits(self, hidden: FloatTensor) -> FloatTensor:
        return self._capped_head(
            hidden if self.head_input_scale == 1 else hidden * self.head_input_scale
        )

    def _capped_head(self, hidden: FloatTensor) -> FloatTensor:
        if self.lm_head is None:
            logits = F.linear(hidden, self.get_input_embeddings().weight)
        else:
            logits = self.lm_head(hidden)
        return soft_capped(logits, self.logit_softcap)

    def _cross_entropy(
        self, hidden: FloatTensor, targets: IntTensor, reduction: Reduction
    ) -> FloatTensor:
        if self.head_input_scale != 1:
            hidden = hidden * self.head_input_scale
        if self.lm_head is None:
            weight, bias = self.get_input_embeddings().weight, None
        elif any(map(is_hooked, self.lm_head.modules())):
            # In one piece, so that a hook runs once and sees what it sees in `forward`.
            logits = self._capped_head(hidden).flatten(0, -2)
            loss = F.cross_entropy(logits, targets.flatten(), reduction=reduction)
            return loss.reshape(targets.shape) if reduction == "none" else loss
        elif type(self.lm_head) is nn.Linear:
            weight, bias = self.lm_head.weight, self.lm_head.bias
        else:  # A wrapped layer, as in LoRA, is more than its weight.
            loss = self._through_head(hidden.flatten(0, -2), targets.flatten(), reduction)
            return loss.reshape(targets.shape) if reduction == "none" else loss
        return F.linear_cross_entropy(
            hidden, weight, targets, bias, reduction=reduction, softcap=self.logit_softcap
        )

    def _through_head(
        self, rows: FloatTensor, targets: IntTensor, reduction: Reduction
    ) -> FloatTensor:
        """Large logits are computed a chunk at a time, and again in backward."""

        def loss_of(rows: FloatTensor, targets: IntTensor, reduction: Reduction) -> FloatTensor:
            return F.cross_entropy(self._capped_head(rows), targets, reduction=reduction)

        row_bytes = len(self.get_input_embeddings().weight) * rows.dtype.size_in_bytes
        if len(rows) * row_bytes <= _WHOLE_LOGITS_BYTES:
            return loss_of(rows, targets, reduction)
        size = 1 << (max(_CHUNK_BYTES // row_bytes, 1).bit_length() - 1)
        chunks = [slice(start, start + size) for start in range(0, len(rows), size)]
        losses = cat([checkpoint(loss_of, rows[c], targets[c], "none") for c in chunks], 0)
        if reduction == "mean":
            return mean_over(
                "loss", losses.sum_all(), Labels(targets, targets.cast(i64) != IGNORED)
            )
        return losses.sum_all() if reduction == "sum" else losses

    def _check_ids(self, op: str, ids: IntTensor, packed: bool = False) -> None:
        _check_ints(op, ids, "ids")
        if ids.rank not in (1, 2) or 0 in ids.shape:
            raise ShapeError(
                f"{op}: ids must have shape (batch, length) or (length,) and at least one token, "
                f"not shape {ids.shape}"
            )
        if ids.shape[-1] > self.max_positions and not packed:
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
        one `gt.compile` trace, which the next call reuses if its sizes and sampling are alike.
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
            raise ArgumentError(f"stream: takes one prompt, not {count}; use generate for a batch")
        return (tokens.item() for tokens in generation.steps())

    def save(self, folder: Name) -> None:
        """Write the config and the weights, for `gt.models.load` and transformers to read.

        LoRA layers are merged in what is written; the model itself does not change. A model that
        is in the folder already is replaced, wholly or not at all. A tokenizer that is there
        stays, unless it is another model's.
        """
        folder = Path(folder).expanduser()
        folders.check_replaceable(folder)
        # A subclass inherits the `config_class` of the family that its folder will load as.
        family = next(cls for cls in type(self).__mro__ if "config_class" in vars(cls))
        folders.check_computes_as(family, self, folder)
        merged, makers = deferred_merged_state(self)
        parts = {name: self.stored_parts(name, x.into_float()) for name, x in merged.items()}
        state = {key: part for each in parts.values() for key, part in each.items()}
        plain: LanguageModel[Any] = object.__new__(family)  # the model as its config describes it
        plain.config = self.config
        with self.device, nn.meta_parameters():
            plain.build(self.config)
        shapes = {key: part.shape for key, part in state.items()}
        folders.check_fit(stored_shapes(plain, ()), shapes, f"cannot save to {folder}")
        keys = {
            key: self.head_key if key == HEAD_WEIGHT else self.key_prefix + key for key in state
        }
        stored = {keys[key]: part for key, part in state.items()}
        made = lru_cache(1)(lambda name: self.stored_parts(name, makers[name]().cpu()))
        later = {
            keys[key]: partial(lambda name, key: made(name)[key], name, key)
            for name in makers
            for key in parts[name]
        }

        config = self.config.to_dict() | dict.fromkeys(
            ("dtype", "torch_dtype"), self.dtype._long_name
        )
        special = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = self._generation_config or {
            k: config[k] for k in special if config[k] is not None
        }
        configs = {"config.json": config, "generation_config.json": generation}
        changed = folders.changed_layers(self, plain)
        changed += [n for n in _LOGIT_SETTINGS if getattr(self, n) != getattr(plain, n)]
        folders.write(folder, stored, configs, self.config, changed, 3, self._origin, later)


def _check_ints(op: str, value: object, what: str) -> None:
    if not isinstance(value, IntTensor):  # or each compiled call would guard all of the enum Kind
        check_tensor(op, value, Kind.INT, what)


def _check_targets(op: str, ids: IntTensor, targets: IntTensor) -> None:
    _check_ints(op, targets, "targets")
    if targets.shape != ids.shape:
        raise ShapeError(f"{op}: targets need the ids' shape {ids.shape}, not {targets.shape}")


def without_prefix(model: LanguageModel[Any], key: str) -> str:
    return re.sub(f"^({model._outer_prefix})", "", key).removeprefix(model.key_prefix)


def parts_in(
    model: LanguageModel[Any], name: str, tensor: FloatTensor, keys: Container[str]
) -> dict[str, FloatTensor]:
    """A file may also hold whole, under the parameter's name, what is usually split or renamed."""
    parts = model.stored_parts(name, tensor)
    return {name: tensor} if name in keys and name not in parts else parts


def stored_shapes(model: LanguageModel[Any], keys: Container[str]) -> dict[str, Shape]:
    return {
        key: part.shape
        for name, parameter in model.named_parameters()
        for key, part in parts_in(model, name, parameter.detach(), keys).items()
    }


def continuation(
    model: LanguageModel[Any],
    prompt: Sequence[int],
    count: int,
    temperature: float,
    generator: Generator,
    *,
    stop_ids: Sequence[int],
    compiled: bool,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Iterator[int]:
    """Up to `count` new ids. Whenever the model's positions fill, it keeps the later half."""
    positions = model.max_positions
    seen = list(prompt)
    while count:
        if len(seen) >= positions:
            seen = seen[-(positions // 2) :]
        room = min(count, positions - len(seen))
        for id_ in model.stream(
            seen,
            room,
            temperature,
            top_k=top_k,
            top_p=top_p,
            stop_ids=(),
            generator=generator,
            compiled=compiled,
        ):
            if id_ in stop_ids:
                return
            seen.append(id_)
            yield id_
        count -= room
