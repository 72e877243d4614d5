"""Reading and writing a model's folder, whatever its family."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from gputensor import nn
from gputensor.core.errors import FormatError, ShapeError
from gputensor.core.layout import Shape
from gputensor.io import files, shards
from gputensor.io.atomic import replacing
from gputensor.io.reader import Reader
from gputensor.io.ties import split_ties
from gputensor.models.source import Source, json_text, read_json
from gputensor.ops.checks import first_few
from gputensor.tensors import Tensor

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LISTED = 4
_ONLY_FOR_TRAINING = ("training", "momentum", "p")


def is_from_timm(config: Mapping[str, Any]) -> bool:
    """Whether the contents of a config.json are in timm's form, which names no `model_type`."""
    return "architecture" in config and "model_type" not in config


def check_fit(needed: Mapping[str, Shape], shapes: Mapping[str, Shape], failure: str) -> None:
    """Refuse tensors that are not exactly those needed."""
    faults = []
    for what, names in (
        ("missing", [name for name in needed if name not in shapes]),
        ("unexpected", [name for name in shapes if name not in needed]),
    ):
        if names:
            faults.append(f"{what} keys {first_few(names, _LISTED)}")
    if faults:
        raise FormatError(f"{failure}: the weights do not fit the config: {'; '.join(faults)}")
    for name, shape in needed.items():
        if shapes[name] != shape:
            raise ShapeError(
                f"{failure}: {name} has shape {shapes[name]}, but the config needs {shape}"
            )


def warn_of_changed_layers(model: nn.Module, plain: nn.Module, folder: Path, level: int) -> None:
    """`plain` is as the config builds it. No file holds a stride, or a layer without weights."""
    if changed := list(_changed_layers(model, plain, "")):
        warnings.warn(
            f"the model in {folder} will load as its config describes it, without the changes "
            f"made to {', '.join(changed[:_LISTED])}; make them again after loading",
            stacklevel=level,
        )


def _changed_layers(module: nn.Module, plain: nn.Module, prefix: str) -> Iterator[str]:
    layers, usual = dict(module._children()), dict(plain._children())
    for name in usual | layers:
        layer, built = layers.get(name), usual.get(name)
        if isinstance(layer, nn.LoRALinear):
            layer = layer.base_layer
        if layer is None or built is None or not _has_settings_of(layer, built):
            yield prefix + name
        else:
            yield from _changed_layers(layer, built, f"{prefix}{name}.")


def _has_settings_of(layer: nn.Module, built: nn.Module) -> bool:
    return type(layer) is type(built) and all(
        getattr(layer, name, None) == value
        for name, value in vars(built).items()
        if isinstance(value, int | float | tuple) and name not in _ONLY_FOR_TRAINING
    )


def open_weights(source: Source) -> Reader:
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


def merged_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that `merge_lora` would leave. The device holds one more layer at most."""
    state = model.state_dict()
    for path, layer in model.named_modules():
        if isinstance(layer, nn.LoRALinear):
            for name in layer.state_dict():
                del state[f"{path}.{name}"]
            merged = nn.merge_lora(nn.Sequential(deepcopy(layer)))[0]
            state |= {f"{path}.{name}": t.cpu() for name, t in merged.state_dict().items()}
    return state


def check_replaceable(folder: Path) -> None:
    """An experiment's own settings often have the same name as a model's."""
    config = folder / "config.json"
    with suppress(FormatError):
        if not config.exists() or read_json(config).keys() & {"model_type", "pretrained_cfg"}:
            return
    raise FileExistsError(
        f"cannot save to {folder}: its {config.name} is not a model's, and would be lost; "
        "move it, or choose another folder"
    )


def write(folder: Path, state: Mapping[str, Tensor], configs: Mapping[str, Any]) -> None:
    """No file takes its name until all are written, and the first of `configs` is the last."""
    # Other libraries know no ties but a config's, so any other is written out twice.
    stored = {**state, **{name: state[name].copy() for name in split_ties(state)[1]}}
    single, index = folder / _SINGLE, folder / _INDEX
    sharded = sum(t.numel() * t.dtype.size_in_bytes for t in stored.values()) > files.SHARD_BYTES
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as staged:
        for name, contents in configs.items():
            staged.enter_context(replacing(folder / name)).write_text(json_text(contents))
        if sharded:
            files.save(index, stored, metadata={"format": "pt"}, max_shard_bytes=files.SHARD_BYTES)
        else:
            files.save(single, stored, metadata={"format": "pt"})
        for stale in [single] if sharded else [index, *shards.own_shards(index)]:
            stale.unlink(missing_ok=True)
