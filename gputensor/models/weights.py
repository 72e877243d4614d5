"""A model's files, in the layout of transformers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputensor import nn
from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import FormatError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import Shape
from gputensor.io import files, shards
from gputensor.io.atomic import replacing
from gputensor.io.reader import Reader
from gputensor.io.ties import split_ties
from gputensor.models.source import Name, Source, json_text, read_json
from gputensor.tensors import FloatTensor

if TYPE_CHECKING:
    from gputensor.models.language_model import LanguageModel

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HEAD = "lm_head.weight"
_LISTED = 4


def _as_stored(model: LanguageModel[Any], name: str, tensor: FloatTensor) -> FloatTensor:
    """The view of a parameter that files hold."""
    return tensor.T if re.fullmatch(model._transposed_keys, name) else tensor


def _check_fit(model: LanguageModel[Any], shapes: Mapping[str, Shape], failure: str) -> None:
    """Refuse tensors, as files hold them, that are not exactly the model's."""
    needed = {name: _as_stored(model, name, p).shape for name, p in model.named_parameters()}
    faults = []
    for what, names in (
        ("missing", [name for name in needed if name not in shapes]),
        ("unexpected", [name for name in shapes if name not in needed]),
    ):
        if names:
            more = f" and {len(names) - _LISTED} more" if names[_LISTED:] else ""
            faults.append(f"{what} keys {', '.join(names[:_LISTED])}{more}")
    if faults:
        raise FormatError(f"{failure}: the weights do not fit the config: {'; '.join(faults)}")
    for name, shape in needed.items():
        if shapes[name] != shape:
            raise ShapeError(
                f"{failure}: {name} has shape {shapes[name]}, but the config needs {shape}"
            )


def _open(source: Source) -> Reader:
    path = source.find(_SINGLE) or source.find(_INDEX)
    if path is None:
        raise source.lacks(
            _SINGLE,
            "; pickled weights such as pytorch_model.bin can run code and are never read, so "
            "convert them with save_pretrained in transformers",
        )
    if path.name == _INDEX:
        for shard in dict.fromkeys(shards.read_weight_map(path).values()):
            source.get(shard)
    return files.open_tensors(path)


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
    with _open(source) as reader:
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


def _merged_state(model: nn.Module) -> dict[str, FloatTensor]:
    """The state dict that `merge_lora` would leave. The device holds one more layer at most."""
    state = model.state_dict()
    for path, layer in model.named_modules():
        if isinstance(layer, nn.LoRALinear):
            for name in layer.state_dict():
                del state[f"{path}.{name}"]
            merged = nn.merge_lora(nn.Sequential(deepcopy(layer)))[0]
            state |= {f"{path}.{name}": t.cpu() for name, t in merged.state_dict().items()}
    return {name: tensor.into_float() for name, tensor in state.items()}


def _check_replaceable(config: Path) -> None:
    """An experiment's own settings often have the same name."""
    with suppress(FormatError):
        if not config.exists() or "model_type" in read_json(config):
            return
    raise FileExistsError(
        f"cannot save to {config.parent}: its {config.name} is not a model's, and would be lost; "
        "move it, or choose another folder"
    )


def save(model: LanguageModel[Any], folder: Name) -> None:
    folder = Path(folder).expanduser()
    _check_replaceable(folder / "config.json")
    state = {name: _as_stored(model, name, t) for name, t in _merged_state(model).items()}
    plain = object.__new__(type(model))  # the model as its config describes it
    plain.config = model.config
    with model.device, nn.meta_parameters():
        plain._build(model.config)
    _check_fit(plain, {name: t.shape for name, t in state.items()}, f"cannot save to {folder}")
    # transformers knows no ties but the config's, so any other is written out twice.
    state |= {name: state[name].copy() for name in split_ties(state)[1]}
    stored = {name if name == _HEAD else model._key_prefix + name: t for name, t in state.items()}

    config = model.config.to_dict() | dict.fromkeys(
        ("dtype", "torch_dtype"), model.dtype._long_name
    )
    special = ("bos_token_id", "eos_token_id", "pad_token_id")
    generation = model._generation_config or {
        k: config[k] for k in special if config[k] is not None
    }
    single, index = folder / _SINGLE, folder / _INDEX
    sharded = sum(t.numel() * t.dtype.size_in_bytes for t in stored.values()) > files.SHARD_BYTES
    folder.mkdir(parents=True, exist_ok=True)
    # No file takes its name until all are written, and config.json is the last.
    with ExitStack() as staged:
        for name, contents in (("config.json", config), ("generation_config.json", generation)):
            staged.enter_context(replacing(folder / name)).write_text(json_text(contents))
        if sharded:
            files.save(index, stored, metadata={"format": "pt"}, max_shard_bytes=files.SHARD_BYTES)
        else:
            files.save(single, stored, metadata={"format": "pt"})
        for stale in [single] if sharded else [index, *shards.own_shards(index)]:
            stale.unlink(missing_ok=True)
