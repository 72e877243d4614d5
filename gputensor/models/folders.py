"""Reading and writing a model's folder, whatever its family."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from gputensor import nn
from gputensor.core.errors import FormatError, KindError, ShapeError
from gputensor.core.layout import Shape
from gputensor.io import files, safetensors_file
from gputensor.io.atomic import finish_replacing, replacing_files
from gputensor.io.reader import Reader, split_ties
from gputensor.models import tokenizer_files
from gputensor.models.config import CHANGED_LAYERS, require
from gputensor.models.source import ADAPTER_CONFIG, Source, json_text, read_json
from gputensor.models.tokenizer_files import TOKENIZER_FILES, Origin
from gputensor.nn.lora import plain_form
from gputensor.ops.checks import first_few
from gputensor.tensors import Tensor

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# In the order of preference. A later one is not even downloaded if an earlier one exists.
_WEIGHTS = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_METADATA = {"format": "pt"}
_LISTED = 4
_ONLY_FOR_TRAINING = ("training", "momentum", "p", "padding_idx")
# The methods that a model's result passes through. A test compares them with a real call.
_COMPUTING = (
    *("__call__", "forward", "forward_features"),
    *("_encoded", "run_layers", "_embedded", "_logits", "_capped_head"),
)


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


def check_computes_as(family: type[nn.Module], model: nn.Module, folder: Path) -> None:
    """A folder holds no code, so it loads as the family's class."""
    for name in _COMPUTING:
        if usual := getattr(family, name, None):
            own = inspect.unwrap(getattr(model, name))  # it may be compiled
            if getattr(own, "__func__", own) is not inspect.unwrap(usual):
                raise KindError(
                    f"cannot save to {folder}: this {type(model).__name__} has its own {name}, and "
                    f"would load as a plain {family.__name__}; use "
                    "gt.save('model.safetensors', model.state_dict())"
                )


def changed_layers(model: nn.Module, plain: nn.Module) -> list[str]:
    """`plain` is as the config builds it. No file holds a stride, or a layer without weights."""
    return list(_changed_layers(model, plain, ""))


def warn_of_changed_layers(changed: list[str], name: object, level: int) -> None:
    if changed:
        warnings.warn(
            f"the model in {name} loads as its config describes it, without the changes made to "
            f"{', '.join(map(str, changed[:_LISTED]))}; make them again after loading",
            stacklevel=level,
        )


def _changed_layers(module: nn.Module, plain: nn.Module, prefix: str) -> Iterator[str]:
    layers, usual = dict(module._children()), dict(plain._children())
    for name in usual | layers:
        layer, built = layers.get(name), usual.get(name)
        if layer is not None:
            layer = plain_form(layer)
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
    """The weights that transformers would read, which are of the same save as the configs."""
    if source.find(ADAPTER_CONFIG):
        raise FormatError(
            f"cannot load {source.name}: it holds an adapter too, which would be left out; merge "
            f"it with peft's merge_and_unload, or move {ADAPTER_CONFIG} away to load the base model"
        )
    if (named := read_json(source.get(_CONFIG)).get("transformers_weights")) is not None:
        plain = re.fullmatch(r"[^/\\\0]+\.safetensors(\.index\.json)?", str(named))
        require("transformers_weights", named, bool(plain), "a safetensors file beside the config")
    path = source.get(named) if named else next(filter(None, map(source.find, _WEIGHTS)), None)
    if path is None:
        raise source.lacks(f"{_SINGLE} or pytorch_model.bin")
    if path.name.endswith(".index.json"):
        for shard in dict.fromkeys(safetensors_file.read_weight_map(path).values()):
            source.get(shard)
    with ExitStack() as opened:
        reader = opened.enter_context(files.open_tensors(path))
        source.check_unchanged()
        opened.pop_all()
    return reader


def check_replaceable(folder: Path) -> None:
    """An experiment's own settings often have the same name as a model's."""
    finish_replacing(folder)
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"cannot save to {folder}: it holds an adapter, which other libraries would apply to "
            "this model; move it, or choose another folder"
        )
    config = folder / _CONFIG
    with suppress(FormatError):
        if config.exists() and {"model_type", "vision_config"} <= read_json(config).keys():
            raise FileExistsError(
                f"cannot save to {folder}: its model also reads images, and those weights would be "
                "lost; choose another folder"
            )
        if not config.exists() or read_json(config).keys() & {"model_type", "pretrained_cfg"}:
            return
    raise FileExistsError(
        f"cannot save to {folder}: its {config.name} is not a model's, and would be lost; "
        "move it, or choose another folder"
    )


def write(
    folder: Path,
    state: Mapping[str, Tensor],
    configs: Mapping[str, dict[str, Any]],
    config: Any,
    changed: list[str],
    level: int,
    origin: Origin | None = None,
    later: Mapping[str, Callable[[], Tensor]] | None = None,
) -> None:
    """Replace the folder's model. `configs` are the JSON files that describe `config`.

    `level` is the `stacklevel` of the user's call. `later` makes the tensors that are meta in
    `state`, a shard at a time, since a model that was tuned in 4 bits may not fit the host in 16.
    """
    # Other libraries know no ties but a config's, so any other is written out twice.
    stored = {**state, **{name: state[name].copy() for name in split_ties(state)[1]}}
    sharded = sum(t.numel() * t.dtype.size_in_bytes for t in stored.values()) > files.SHARD_BYTES
    if changed:
        configs = {**configs, _CONFIG: configs[_CONFIG] | {CHANGED_LAYERS: changed}}
    foreign: list[str] = []

    def stale() -> list[str]:
        old_shards = [path.name for path in safetensors_file.own_shards(folder / _INDEX)]
        return [_GENERATION, _SINGLE, _INDEX, *old_shards, *foreign]

    def filled(shard: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: later[key]() if later and key in later else x for key, x in shard.items()}

    with replacing_files(folder, _CONFIG, stale) as new:
        for name, contents in configs.items():
            (new / name).write_text(json_text(contents))
        path, limit = (new / _INDEX, files.SHARD_BYTES) if sharded else (new / _SINGLE, None)
        if limit and later:
            safetensors_file.write_shards(path, stored, {}, _METADATA, limit, filled)
        else:
            files.save(path, filled(stored), metadata=_METADATA, max_shard_bytes=limit)
        paired = tokenizer_files.awaits_model(folder)
        present = [name for name in TOKENIZER_FILES if (folder / name).exists()]
        if present and not tokenizer_files.fits(folder, config, origin):
            foreign += present
        aside = tokenizer_files.set_aside(folder, foreign, new)
    tokenizer_files.note_save(folder, "model", paired and not aside)
    if aside:
        warnings.warn(
            f"the tokenizer in {folder} was another model's, so its files are now "
            f"{', '.join(aside)}; put this model's own there",
            stacklevel=level,
        )
    warn_of_changed_layers(changed, folder, level + 1)
