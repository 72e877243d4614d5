"""LoRA adapters in the folders that peft reads and writes."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gputensor.core.errors import FormatError, KindError
from gputensor.io import files
from gputensor.io.atomic import finish_replacing, replacing_files
from gputensor.models.config import require
from gputensor.models.fingerprint import Fingerprint, fingerprint_of
from gputensor.models.language_model import LanguageModel, without_prefix
from gputensor.models.source import (
    ADAPTER_CONFIG,
    Name,
    Source,
    UnavailableError,
    json_text,
    locate,
    read_json,
)
from gputensor.nn import lora
from gputensor.nn.loading import load_into
from gputensor.nn.lora import LoRALinear
from gputensor.nn.nf4 import NF4Experts, NF4Linear
from gputensor.nn.targets import HEAD, is_named, refuse_tied, replace_layer, tied_layers
from gputensor.ops.checks import describe
from gputensor.tensors import Tensor

L = TypeVar("L", bound=LanguageModel[Any])

_WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."
_INNER_PREFIX = "model.language_model."
_A = ".lora_A.weight"
# These are in the weights' metadata: peft warns of a config key that it lacks.
_NF4_KEY, _BASE_KEY = "gputensor.nf4", "gputensor.base"

# peft gains options with each release, and all are off when they are empty. So one that is set,
# and is not listed here, is refused.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "modules_to_save", "base_model_name_or_path"),
    # The file's keys tell what these did.
    *("layers_to_transform", "layers_pattern"),
    # These have no effect on the result, or none without an option that is refused.
    *("fan_in_fan_out", "inference_mode", "auto_mapping", "peft_version", "revision"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # The others, such as PiSSA, take their first update out of the base weights.
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva", "nora"),
}


def save_adapter(model: LanguageModel[Any], folder: Name, base: Name | None = None) -> None:
    """Write the model's LoRA adapters as peft does. An older adapter is replaced, all or nothing.

    `base` is the name or folder of the model that they adapt, and a folder is recorded by its
    absolute path. Other parameters that are being trained are saved whole, as peft's
    `modules_to_save`.
    """
    _check_model("save_adapter", model)
    folder, wrappers = Path(folder).expanduser(), lora.adapted_layers("save_adapter", model)
    finish_replacing(folder)
    if (folder / "config.json").exists():
        raise FileExistsError(
            f"cannot save to {folder}: it holds a model, which other libraries would apply this "
            "adapter to; choose another folder, such as its adapter/"
        )
    adapters = lora.adapter_weights(wrappers)
    whole = _whole_parameters(model, adapters)
    state = {
        _PREFIX + _stored_name(model, name): _as_stored(model, name, tensor.detach())
        for name, tensor in (adapters | whole).items()
    }
    if base and os.path.isdir(path := os.path.expanduser(base)):
        base = os.path.abspath(path)
    config = _config(model, wrappers, whole) | {"base_model_name_or_path": base and str(base)}
    layers = (name for name, layer in model._walk() if isinstance(layer, NF4Linear | NF4Experts))
    quantized = [name.removesuffix(".base_layer") for name in layers]
    metadata = {"format": "pt"} | ({_NF4_KEY: json.dumps(quantized)} if quantized else {})
    frozen = {n: x.base_layer for n, x in wrappers.items() if f"{n}.base_layer.weight" not in whole}
    metadata[_BASE_KEY] = json.dumps(fingerprint_of(frozen))
    with replacing_files(folder, ADAPTER_CONFIG, lambda: [_PICKLED]) as new:
        (new / ADAPTER_CONFIG).write_text(json_text(config))
        files.save(new / _WEIGHTS, state, metadata=metadata)


def load_adapter(model: L, name_or_folder: Name) -> L:
    """Give a model the LoRA adapters in a folder of peft's, or on the hub, in place.

    They take the model's dtype, and all else is frozen, as by `add_lora`. An option that would be
    computed differently is refused by name, and then the model is as it was. Any model that they
    fit will do, while `load` insists on the base that they were trained on.
    """
    return Adapter(locate(name_or_folder)).add_to(model)


def is_adapter(source: Source) -> bool:
    return not source.find("config.json") and bool(source.find(ADAPTER_CONFIG))


@contextmanager
def base_of(adapter: Source) -> Iterator[Source]:
    """The model that an adapter is for. A failure to read it says why it was needed."""
    config = read_json(adapter.get(ADAPTER_CONFIG))
    base, revision = map(config.get, ("base_model_name_or_path", "revision"))
    failure = f"cannot load {adapter.name}"
    advice = "load the base model, and give it to load_adapter"
    if not (base and isinstance(base, str)):
        raise FormatError(f"{failure}: it names no base_model_name_or_path; {advice}")
    if revision not in (None, "main"):
        raise FormatError(f"{failure}: it is for the revision {revision!r} of {base}; {advice}")
    try:
        if is_adapter(source := locate(base)):
            raise FormatError("that is an adapter too")
        yield source
    except (UnavailableError, FormatError) as error:
        is_lost = not (os.path.isabs(base) or os.path.isdir(base))
        where = f" (no such folder is in {os.getcwd()})" if is_lost else ""
        raise type(error)(
            f"{failure}: it is an adapter for {base!r}{where}: {error}. Correct "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}, or {advice}"
        ) from None


class Adapter:
    """An adapter's files, read and checked as far as they can be without the model."""

    def __init__(self, source: Source) -> None:
        self._failure = f"cannot load {source.name}"
        self._config = read_json(source.get(ADAPTER_CONFIG))
        try:
            _check_options(self._config)
        except FormatError as error:
            raise FormatError(f"{self._failure}: {error}") from None
        if (path := source.find(_WEIGHTS) or source.find(_PICKLED)) is None:
            raise source.lacks(f"{_WEIGHTS} or {_PICKLED}")
        with files.open_tensors(path) as reader:
            source.check_unchanged()
            tensors, self._metadata = reader.take_all("cpu"), reader.metadata
        self._tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}

    @property
    def nf4_layers(self) -> list[str]:
        """The layers that were in 4 bits when it was saved, as `quantize_nf4` takes them."""
        with self._reading(_NF4_KEY) as names:
            return list(map(str, json.loads(names)))

    @property
    def fingerprint(self) -> Fingerprint:
        """Of the base that it was trained on. peft's own adapters have an empty one."""
        with self._reading(_BASE_KEY) as weights:
            return {name: dict(digests) for name, digests in dict(json.loads(weights)).items()}

    @contextmanager
    def _reading(self, key: str) -> Iterator[str]:
        try:
            yield self._metadata.get(key, "[]")
        except (ValueError, TypeError):
            raise FormatError(f"{self._failure}: its metadata {key} is damaged") from None

    def add_to(self, model: L) -> L:
        _check_model("load_adapter", model)
        lora.refuse_adapted("load_adapter", model)
        # Those of a vision tower go with it.
        tensors = {
            key: tensor
            for key, tensor in self._tensors.items()
            if not re.fullmatch(model.derived_keys, without_prefix(model, key))
        }
        paths = [key.removesuffix(_A) for key in tensors if key.endswith(_A)]
        if not paths:
            raise FormatError(f"{self._failure}: it has no lora_A weights of Linear layers")
        layers = dict(model._walk())
        wrappers = {
            without_prefix(model, path): self._wrapper(model, layers, path) for path in paths
        }
        refuse_tied(self._failure, tied_layers(model, {name: layers[name] for name in wrappers}))

        state = {without_prefix(model, key): tensor for key, tensor in tensors.items()}
        # What `modules_to_save` names is stored whole, and so is an adapted head's own weight.
        parameters = {_wrapped_name(n, wrappers): p for n, p in model._tensors("parameter")}
        whole = {name: parameters[name] for name in state if name in parameters}
        _refuse_tied_parameters(self._failure, model, whole)
        state |= {name: _as_stored(model, name, state[name]) for name in whole}
        targets = lora.adapter_weights(wrappers) | whole
        for what, names in (("lacks", targets.keys() - state), ("has", state.keys() - targets)):
            if names:
                raise FormatError(
                    f"{self._failure}: it does not fit the model: it {what} {min(names)}"
                )
        load_into(self._failure, targets, state, strict=True, unsaved={})

        model.requires_grad_(False)
        for name, wrapper in wrappers.items():
            replace_layer(model, name, wrapper)
        for name, parameter in whole.items():
            parameter.requires_grad_(".base_layer." not in name)
        setattr(model, lora.REPLACED, tuple(whole))
        return model

    def _wrapper(self, model: L, layers: Mapping[str, Any], path: str) -> LoRALinear:
        config, name = self._config, without_prefix(model, path)
        if not isinstance(layers.get(name), lora.ADAPTABLE):
            why = ", which is tied" if name == HEAD else ""
            raise FormatError(f"{self._failure}: the model has no Linear layer {path}{why}")
        if not _is_target(config, path):
            raise FormatError(
                f"{self._failure}: it has weights for {path}, which its target_modules and "
                "exclude_modules leave out"
            )
        rank = _for_layer(config.get("rank_pattern"), path, config.get("r", 8))
        alpha = _for_layer(config.get("alpha_pattern"), path, config.get("lora_alpha", 8))
        if self._tensors[path + _A].shape[:1] != (rank,):
            raise FormatError(f"{self._failure}: {path}{_A} does not have the config's rank {rank}")
        if config.get("use_rslora"):  # whose scale is alpha / √rank
            alpha *= math.sqrt(rank)
        return LoRALinear(layers[name], rank, alpha, config.get("lora_dropout") or 0.0)


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, LanguageModel):
        raise KindError(f"{op}: needs a LanguageModel, not {describe(model)}")


def _stored_name(model: LanguageModel[Any], name: str) -> str:
    """What transformers calls a layer or a parameter."""
    prefix = _INNER_PREFIX if model._is_inner else model.key_prefix
    return name if name.partition(".")[0] == HEAD else prefix + name


def _is_transposed(model: LanguageModel[Any], name: str) -> bool:
    """As GPT-2's Conv1D weights are. Their adapters are not."""
    return bool(re.fullmatch(model.transposed_keys, name.replace(".base_layer.", ".")))


def _as_stored(model: LanguageModel[Any], name: str, tensor: Tensor) -> Tensor:
    return tensor.T if _is_transposed(model, name) else tensor


def _wrapped_name(name: str, wrapped: Collection[str]) -> str:
    layer, _, own = name.rpartition(".")
    return f"{layer}.base_layer.{own}" if layer in wrapped else name


def _whole_parameters(model: LanguageModel[Any], adapters: Collection[str]) -> dict[str, Tensor]:
    """Those that may differ from the base model's, which the adapter would be wrong without."""
    replaced = getattr(model, lora.REPLACED, ())
    whole: dict[str, Tensor] = {
        name: parameter
        for name, parameter in model._tensors("parameter")
        if name not in adapters and (parameter.requires_grad or name in replaced)
    }
    _refuse_tied_parameters("save_adapter", model, whole)
    return whole


def _refuse_tied_parameters(
    op: str, model: LanguageModel[Any], whole: Mapping[str, Tensor]
) -> None:
    uses = Counter(parameter for _, parameter in model._tensors("parameter"))
    if model.lm_head is None:
        uses[model.get_input_embeddings().weight] += 1
    for name, parameter in whole.items():
        if uses[parameter] > 1:
            raise FormatError(
                f"{op}: {name} is tied, and peft's modules_to_save would replace only one of its "
                "uses; save and load the merged model instead"
            )


def _config(
    model: LanguageModel[Any], wrappers: Mapping[str, LoRALinear], whole: Iterable[str]
) -> dict[str, Any]:
    layers = {_stored_name(model, name): wrapper for name, wrapper in wrappers.items()}
    ranks = {path: layer.rank for path, layer in layers.items()}
    alphas = {path: x.alpha if x.alpha % 1 else int(x.alpha) for path, x in layers.items()}
    rank, alpha = _commonest(ranks.values()), _commonest(alphas.values())
    # Servers match by the last part of a name, so that is written wherever it says the same.
    endings = {name.rpartition(".")[2] for name in wrappers}
    named = {name for name, _ in model._walk() if name.rpartition(".")[2] in endings}
    is_same = named == wrappers.keys() and not model._is_inner  # a vision tower has those names too
    owners = {_stored_name(model, n).rpartition(".")[0] for n in whole if ".base_layer." not in n}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "target_modules": sorted(endings if is_same else layers),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {path: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {path: own for path, own in alphas.items() if own != alpha},
        "lora_dropout": _commonest(layer.dropout.p for layer in layers.values()),
        "fan_in_fan_out": any(_is_transposed(model, f"{name}.weight") for name in wrappers),
        "bias": "none",
        "modules_to_save": sorted(owners) or None,
    }


def _commonest(values: Iterable[float]) -> float:
    return Counter(values).most_common(1)[0][0]


def _check_options(config: Mapping[str, Any]) -> None:
    for name, value in {"peft_type": None, **config}.items():
        if value not in _CHOICES[name] if name in _CHOICES else value and name not in _UNDERSTOOD:
            raise FormatError(
                f"its option {name}={value!r} is not supported; merge the adapter with peft's "
                "merge_and_unload, and load that model"
            )
    for name, patterns in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
        by_layer = config.get(patterns) or {}
        require(patterns, by_layer, isinstance(by_layer, dict), "a dict")
        for option, value in (
            (name, config.get(name, 8)),
            *((patterns, x) for x in by_layer.values()),
        ):
            if name == "r":
                require(option, value, type(value) is int and value > 0, "a positive integer")
            else:
                require(option, value, _is_number(value), "a number")
        for pattern in by_layer:
            _check_pattern(patterns, _ending(pattern))
    rate = config.get("lora_dropout") or 0
    require("lora_dropout", rate, _is_number(rate) and 0 <= rate <= 1, "from 0 to 1")
    for name in "target_modules", "exclude_modules":
        if isinstance(value := config.get(name) or [], str):
            _check_pattern(name, value)
        else:
            require(name, value, isinstance(value, list), "a list of names, or a pattern")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _check_pattern(option: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error:
        require(option, pattern, False, "a regular expression")


def _is_target(config: Mapping[str, Any], path: str) -> bool:
    def selects(option: str | list[str]) -> bool:
        if isinstance(option, str):
            return option.lower() == "all-linear" or bool(re.fullmatch(option, path))
        return any(is_named(path, target) for target in option)

    targets = config.get("target_modules") or ".*"  # peft has a default for each family
    return selects(targets) and not selects(config.get("exclude_modules") or [])


def _for_layer(patterns: Mapping[str, Any] | None, path: str, usual: Any) -> Any:
    """The value of the first pattern that matches the path, or its end from some dot on."""
    matching = (x for key, x in (patterns or {}).items() if re.fullmatch(_ending(key), path))
    return next(matching, usual)


def _ending(pattern: str) -> str:
    return rf"(?:.*\.)?(?:{pattern})"
