"""A language model's files, in the layout of transformers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputensor import nn
from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import FormatError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import Shape
from gputensor.io.reader import Reader
from gputensor.models import folders
from gputensor.models.source import Name, Source
from gputensor.tensors import FloatTensor

if TYPE_CHECKING:
    from gputensor.models.language_model import LanguageModel

_HEAD = "lm_head.weight"


def _as_stored(model: LanguageModel[Any], name: str, tensor: FloatTensor) -> FloatTensor:
    """The view of a parameter that files hold."""
    return tensor.T if re.fullmatch(model._transposed_keys, name) else tensor


def _check_fit(model: LanguageModel[Any], shapes: Mapping[str, Shape], failure: str) -> None:
    """Refuse tensors, as files hold them, that are not exactly the model's."""
    needed = {name: _as_stored(model, name, p).shape for name, p in model.named_parameters()}
    folders.check_fit(needed, shapes, failure)


def _keys_by_name(model: LanguageModel[Any], reader: Reader) -> dict[str, str]:
    """The file's key for each parameter's name."""
    keys: dict[str, str] = {}
    for key, spec in reader.specs.items():
        name = key.removeprefix(model._key_prefix)
        if re.fullmatch(model._derived_keys, name):
            continue
        if keys.setdefault(name, key) != key:
            raise FormatError(f"cannot load {reader.path}: it has both {keys[name]} and {key}")
        if spec.dtype.kind is not Kind.FLOAT:
            raise FormatError(f"cannot load {reader.path}: {key} is {spec.dtype}, not a Float")
    return keys


@no_grad()
def fill(model: LanguageModel[Any], source: Source, dtype: DTypeLike | None) -> None:
    """Give a meta model its weights, one at a time, after checking every name and shape."""
    parameters = dict(model.named_parameters())
    embedding = next(name for name, p in parameters.items() if p is model._embedding.weight)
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


def save(model: LanguageModel[Any], folder: Name) -> None:
    folder = Path(folder).expanduser()
    folders.check_replaceable(folder)
    merged = folders.merged_state(model)
    state = {name: _as_stored(model, name, t.into_float()) for name, t in merged.items()}
    plain = object.__new__(type(model))  # the model as its config describes it
    plain.config = model.config
    with model.device, nn.meta_parameters():
        plain._build(model.config)
    _check_fit(plain, {name: t.shape for name, t in state.items()}, f"cannot save to {folder}")
    stored = {name if name == _HEAD else model._key_prefix + name: t for name, t in state.items()}

    config = model.config.to_dict() | dict.fromkeys(
        ("dtype", "torch_dtype"), model.dtype._long_name
    )
    special = ("bos_token_id", "eos_token_id", "pad_token_id")
    generation = model._generation_config or {
        k: config[k] for k in special if config[k] is not None
    }
    folders.write(folder, stored, {"config.json": config, "generation_config.json": generation})
    folders.warn_of_changed_layers(model, plain, folder, level=4)
