"""Saving and loading, in the format that a path's suffix names."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.device_control import synchronize
from gputensor.core.errors import FormatError, KindError, MetaTensorError
from gputensor.io.atomic import finish_replacing
from gputensor.io.nested import OUTLINE_KEY, flattened, is_flat, rebuilt
from gputensor.io.numpy_files import NpyReader, NpzReader, write_npy, write_npz
from gputensor.io.reader import TIES_KEY, Reader, split_ties
from gputensor.io.safetensors_file import (
    INDEX_SUFFIX,
    SafetensorsReader,
    ShardedReader,
    write_safetensors,
    write_shards,
)
from gputensor.io.torch_files import TorchReader, TorchShardsReader
from gputensor.ops.checks import as_count, describe
from gputensor.tensors import Tensor

PathLike: TypeAlias = str | os.PathLike[str]

_WRITTEN: dict[str, type[Reader]] = {
    ".safetensors": SafetensorsReader,
    INDEX_SUFFIX: ShardedReader,
    ".npy": NpyReader,
    ".npz": NpzReader,
}
_ONLY_READ: dict[str, type[Reader]] = {
    ".pt": TorchReader,
    ".pth": TorchReader,
    ".bin": TorchReader,
    ".bin.index.json": TorchShardsReader,
}
_READERS = _WRITTEN | _ONLY_READ
SHARD_BYTES = 5 * 10**9


def save(
    path: PathLike,
    tensors: Tensor | Mapping[Any, Any] | Sequence[Any],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Write a dict of tensors to `.safetensors` or `.npz`, or one tensor to `.npy`.

    Safetensors also takes nested state: tensors, numbers, text and None in dicts, lists and tuples.
    A path that ends in `.safetensors.index.json` gets shards beside it, of at most
    `max_shard_bytes` (5 GB by default) unless one tensor is larger. Safetensors files can carry
    text `metadata`. If the save fails, whatever was at `path` is intact.
    """
    path, suffix = _prepared("save", path, _WRITTEN)
    if metadata and "safetensors" not in suffix:
        raise FormatError(f"save: {suffix} files hold no metadata; save to .safetensors")
    if max_shard_bytes is not None and suffix != INDEX_SUFFIX:
        raise FormatError(f"save: max_shard_bytes needs a path that ends in {INDEX_SUFFIX}")
    if suffix == ".npy":
        if not isinstance(tensors, Tensor):
            raise KindError(
                f"save: .npy holds one tensor, not {describe(tensors)}; "
                "save a dict to .safetensors or .npz"
            )
        _check_ready({"the tensor": tensors})
        write_npy(path, tensors)
        return
    if not isinstance(tensors, Mapping | list | tuple):
        raise KindError(
            f"save: {suffix} holds a dict of tensors, not {describe(tensors)}; "
            "pass {name: tensor} or model.state_dict()"
        )
    metadata = metadata or {}
    _check_metadata(metadata)
    if isinstance(tensors, Mapping) and is_flat(tensors):
        tensors = dict(tensors)
    elif suffix == ".npz":
        raise FormatError("save: .npz holds a flat dict of tensors; save others to .safetensors")
    else:
        tensors, outline = flattened(tensors)
        metadata = {**metadata, OUTLINE_KEY: outline}
        if suffix == INDEX_SUFFIX and not tensors:
            raise FormatError("save: there are no tensors to make shards of; save to .safetensors")
    _check_names(tensors)
    _check_ready(tensors)
    stored, ties = split_ties(tensors)
    if suffix == ".npz":
        write_npz(path, tensors, ties)
    elif suffix == INDEX_SUFFIX:
        limit = SHARD_BYTES if max_shard_bytes is None else max_shard_bytes
        write_shards(path, stored, ties, metadata, as_count("save", "max_shard_bytes", limit, 1))
    else:
        write_safetensors(path, stored, ties, metadata)


def load(path: PathLike, device: DeviceLike | None = None) -> Any:
    """The dict, nested state or one tensor in a file that `save` or `torch.save` wrote.

    Tensors go to `device`, or the default one, and pass through the host one at a time. `.pt`,
    `.pth` and `.bin` files need PyTorch, and go through its weights-only loader. Nothing else is
    ever unpickled. A file that is damaged or of another format raises FormatError.
    """
    with open_tensors(path) as reader:
        tensors = reader.take_all(usable_device(device))
    if isinstance(reader, TorchReader):
        return reader.rebuilt(tensors)
    if OUTLINE_KEY in reader.metadata:
        return rebuilt(reader.path, reader.metadata[OUTLINE_KEY], tensors)
    return tensors.popitem()[1] if isinstance(reader, NpyReader) else tensors


def load_metadata(path: PathLike) -> dict[str, str]:
    """The text that was saved as `metadata`. No tensor is read."""
    with open_tensors(path) as reader:
        return {key: text for key, text in reader.metadata.items() if key != OUTLINE_KEY}


def open_tensors(path: PathLike) -> Reader:
    """A lazy reader, to be used in a `with` block."""
    path, suffix = _prepared("load", path, _READERS)
    return _READERS[suffix](path)


def _prepared(op: str, path: PathLike, suffixes: Collection[str]) -> tuple[Path, str]:
    """The path and the suffix of its format."""
    if not isinstance(path, str | os.PathLike):
        raise KindError(f"{op}: the first argument must be a path, not {describe(path)}")
    path = Path(path)
    for suffix in suffixes:
        if path.name.endswith(suffix):
            finish_replacing(path.parent)  # it may be a model's folder
            return path, suffix
    if path.name.endswith(tuple(_ONLY_READ)):
        raise FormatError(
            f"cannot {op} {path}: that suffix is for PyTorch's pickles, which gputensor reads but "
            "does not write; use .safetensors"
        )
    raise FormatError(f"cannot {op} {path}: the name must end in one of {', '.join(suffixes)}")


def _check_names(tensors: Mapping[str, Tensor]) -> None:
    for name in tensors:
        if name == "__metadata__" or "\0" in name:
            raise FormatError(f"save: a file cannot hold the name {name!r}; choose another")


def _check_metadata(metadata: Mapping[str, str]) -> None:
    if not isinstance(metadata, Mapping):
        raise KindError(f"save: metadata must be a dict of text, not {describe(metadata)}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise KindError(
                f"save: metadata maps text to text, not {key!r} to {describe(value)}; "
                "use str() or json.dumps()"
            )
        if key in (TIES_KEY, OUTLINE_KEY):
            raise FormatError(f"save: the metadata key {key!r} is reserved; choose another")


def _check_ready(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise MetaTensorError(f"save: {name} is a meta tensor, which has no values")
    synchronize()  # a fault that a device has yet to report must not reach a file
