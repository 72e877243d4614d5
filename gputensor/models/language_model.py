"""What every family shares: the output layer, fresh weights, the loss, generating and files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, overload

from gputensor import nn
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DTypeLike, Kind
from gputensor.core.errors import ArgumentError, FormatError, KindError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import Shape
from gputensor.io.reader import Reader
from gputensor.models import folders
from gputensor.models.attention import Cache
from gputensor.models.config import Config, token_ids
from gputensor.models.generation import Generation, Sampler, StopIds
from gputensor.models.source import Name, Source
from gputensor.models.tokenizer_files import Origin
from gputensor.nn import functional as F
from gputensor.nn.parameter import building, meta_parameters
from gputensor.ops.checks import check_tensor, describe
from gputensor.ops.generator import Generator
from gputensor.tensors import FloatTensor, IntTensor, Tensor
from gputensor.tensors.function_forms import cat
from gputensor.tensors.ranges import arange

C = TypeVar("C", bound=Config)

_HEAD = "lm_head.weight"
_DEFAULT_RESETS = (nn.Linear.reset_parameters, nn.Embedding.reset_parameters)


class LanguageModel(nn.Module, Generic[C]):
    """Predicts each next token. It has its `config`, and takes up to `max_positions` tokens.

    A family sets `config_class`, defines `build`, `get_input_embeddings` and `run_layers`, and is
    given to `register`.
    """

    config: C
    max_positions: int
    lm_head: nn.Linear | None = None  # None where the embedding is also the output layer
    _origin: Origin | None = None

    config_class: ClassVar[type[Config]]
    # How checkpoints differ from the module. The patterns match names without the prefix.
    key_prefix: ClassVar[str] = "model."
    derived_keys: ClassVar[str] = ""  # masks and angles that older files hold
    transposed_keys: ClassVar[str] = ""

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

    def run_layers(self, ids: IntTensor, positions: IntTensor, cache: Cache | None) -> FloatTensor:
        """A family's hook: (batch, length, width) from (batch, length) ids and their positions.

        The positions broadcast to the ids. While generating there is a `cache`, for `attend`.
        """
        raise NotImplementedError

    def initial_std(self, name: str) -> float:
        """A family's hook: the std of the fresh weight of this `nn.Linear` or `nn.Embedding`."""
        return self.config.initializer_range

    def _initialize(self, module: nn.Module, name: str) -> None:
        """Each module fills its own parameters. Linear layers and embeddings follow the config."""
        for child_name, child in module.named_children():
            self._initialize(child, f"{name}.{child_name}".lstrip("."))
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
            return F.linear_cross_entropy(hidden, self.get_input_embeddings().weight, targets)
        if type(head) is nn.Linear:
            return F.linear_cross_entropy(hidden, head.weight, targets, head.bias)
        # A wrapped layer, as in LoRA, is more than its weight.
        return F.cross_entropy(head(hidden).flatten(0, -2), targets.flatten())

    def _encoded(self, op: str, ids: IntTensor) -> FloatTensor:
        self._check_ids(op, ids)
        positions = arange(ids.shape[-1], device=ids.device).unsqueeze(0)
        if ids.rank == 1:
            return self.run_layers(ids.unsqueeze(0), positions, None).squeeze(0)
        return self.run_layers(ids, positions, None)

    def _logits(self, hidden: FloatTensor) -> FloatTensor:
        if self.lm_head is None:
            return F.linear(hidden, self.get_input_embeddings().weight)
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
        merged = folders.merged_state(self)
        state = {name: _as_stored(self, name, t.into_float()) for name, t in merged.items()}
        plain: LanguageModel[Any] = object.__new__(family)  # the model as its config describes it
        plain.config = self.config
        with self.device, nn.meta_parameters():
            plain.build(self.config)
        _check_fit(plain, {name: t.shape for name, t in state.items()}, f"cannot save to {folder}")
        stored = {name if name == _HEAD else self.key_prefix + name: t for name, t in state.items()}

        config = self.config.to_dict() | dict.fromkeys(
            ("dtype", "torch_dtype"), self.dtype._long_name
        )
        special = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = self._generation_config or {
            k: config[k] for k in special if config[k] is not None
        }
        configs = {"config.json": config, "generation_config.json": generation}
        changed = folders.changed_layers(self, plain)
        folders.write(folder, stored, configs, self.config, changed, level=3, origin=self._origin)


def _as_stored(model: LanguageModel[Any], name: str, tensor: FloatTensor) -> FloatTensor:
    """The view of a parameter that files hold."""
    return tensor.T if re.fullmatch(model.transposed_keys, name) else tensor


def _check_fit(model: LanguageModel[Any], shapes: Mapping[str, Shape], failure: str) -> None:
    """Refuse tensors, as files hold them, that are not exactly the model's."""
    needed = {name: _as_stored(model, name, p).shape for name, p in model.named_parameters()}
    folders.check_fit(needed, shapes, failure)


def _keys_by_name(model: LanguageModel[Any], reader: Reader) -> dict[str, str]:
    """The file's key for each parameter's name."""
    keys: dict[str, str] = {}
    for key, spec in reader.specs.items():
        name = key.removeprefix(model.key_prefix)
        if re.fullmatch(model.derived_keys, name):
            continue
        if keys.setdefault(name, key) != key:
            raise FormatError(f"cannot load {reader.path}: it has both {keys[name]} and {key}")
        if spec.dtype.kind is not Kind.FLOAT:
            raise FormatError(f"cannot load {reader.path}: {key} is {spec.dtype}, not a Float")
    return keys


@no_grad()
def fill_from_files(model: LanguageModel[Any], source: Source, dtype: DTypeLike | None) -> None:
    """Give a meta model its weights, one at a time, after checking every name and shape."""
    parameters = dict(model.named_parameters())
    embedding = next(
        name for name, p in parameters.items() if p is model.get_input_embeddings().weight
    )
    with folders.open_weights(source) as reader:
        keys, failure = _keys_by_name(model, reader), f"cannot load {reader.path}"
        # A tied weight may be stored under either of its names, or under both.
        head = keys.pop(_HEAD, None) if model.lm_head is None else None
        if head and keys.setdefault(embedding, head) != head:
            first, second = (reader.read(key, "cpu").to_bytes() for key in (keys[embedding], head))
            if first != second:
                raise FormatError(
                    f"{failure}: the config ties {head} to {keys[embedding]}, but their values "
                    "differ; set tie_word_embeddings to false"
                )
        _check_fit(model, {name: reader.specs[key].shape for name, key in keys.items()}, failure)
        model.to(dtype=reader.specs[keys[embedding]].dtype if dtype is None else dtype)
        for name, parameter in parameters.items():
            values = reader.read(keys[name], parameter.device).cast_float(parameter.dtype)
            parameter.copy_(_as_stored(model, name, values))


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
