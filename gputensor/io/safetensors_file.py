"""Safetensors: one file, or shards with an index."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from gputensor.core.dtypes import ALL_DTYPES, Array
from gputensor.core.errors import FormatError
from gputensor.io.atomic import locked, replacing, stamp, write_text
from gputensor.io.reader import TIES_KEY, Reader
from gputensor.tensors import Tensor

_DTYPES = {dtype._safetensors_name: dtype for dtype in ALL_DTYPES}


class SafetensorsReader(Reader):
    def _open(self, resources: ExitStack) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            self._file = resources.enter_context(safe_open(self.path, framework="np"))
        except SafetensorError as error:
            raise self._bad(f"it is cut short, damaged or not safetensors ({error})") from None
        for name in self._file.keys():  # noqa: SIM118 (it is no dict)
            entry = self._file.get_slice(name)
            if entry.get_dtype() not in _DTYPES:
                raise self._unsupported(name, entry.get_dtype())
            self._add(name, entry.get_shape(), _DTYPES[entry.get_dtype()])
        self.metadata = dict(self._file.metadata() or {})
        try:
            ties = json.loads(self.metadata.pop(TIES_KEY, "{}"))
            # Another tool may have kept the metadata and stored a name: then that copy counts.
            self.ties = {name: first for name, first in ties.items() if name not in self.specs}
            self.specs |= {name: self.specs[first] for name, first in self.ties.items()}
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            raise self._bad(f"its metadata {TIES_KEY!r} does not name its tensors") from None

    def _array(self, name: str) -> Array:
        _ = self.specs[name].dtype._numpy  # this teaches NumPy bf16, which the library asks it for
        array: Array = self._file.get_tensor(name)
        return array


def write_safetensors(
    path: Path,
    stored: Mapping[str, Tensor],
    ties: Mapping[str, str],
    metadata: Mapping[str, str],
    like: Path | None = None,
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    header = {**metadata, TIES_KEY: json.dumps(ties)} if ties else dict(metadata)
    with replacing(path, like) as temporary:
        # The library needs contiguous arrays, which these copies are.
        arrays = {name: tensor.numpy() for name, tensor in stored.items()}
        try:
            save_file(arrays, temporary, header or None)
        except SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from None
        if len(header) > 1:
            _sort_metadata(temporary)


def _sort_metadata(path: Path) -> None:
    """The library writes it in random order, and equal contents should give equal bytes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))


# Sharded checkpoints: a JSON index, and safetensors files beside it.

INDEX_SUFFIX = ".safetensors.index.json"


class ShardedReader(Reader):
    _shard_reader: type[Reader] = SafetensorsReader

    def _open(self, resources: ExitStack) -> None:
        before, weight_map = stamp(self.path), read_weight_map(self.path)
        shards = {
            file: resources.enter_context(self._shard_reader(self.path.with_name(file)))
            for file in dict.fromkeys(weight_map.values())
        }
        if stamp(self.path) != before:  # later saves use the shards' names again
            raise self._bad("it was replaced while its shards were being opened; load it again")
        self._homes = {name: shards[file] for name, file in weight_map.items()}
        for name, shard in self._homes.items():
            if name not in shard.specs:
                raise self._bad(f"it places {name!r} in {shard.path.name}, which lacks it")
            self.specs[name] = shard.specs[name]
        for shard in shards.values():
            self.metadata |= shard.metadata
            for name, first in shard.ties.items():
                if self._homes.get(first) is shard and self._homes.get(name, shard) is shard:
                    self.ties[name], self.specs[name] = first, shard.specs[name]

    def _array(self, name: str) -> Array:
        shard = self._homes[name]
        return shard._array(shard.ties.get(name, name))

    def _free(self, name: str) -> None:
        if name in self._homes:  # an index need not list a tied name
            self._homes[name]._free(name)


def read_weight_map(index: Path) -> dict[str, str]:
    try:
        weight_map = dict(json.loads(index.read_bytes())["weight_map"].items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"cannot load {index}: it is not JSON with a 'weight_map'") from None
    kind = index.name.split(".")[-3]  # as in model.KIND.index.json
    for file in weight_map.values():
        if not (isinstance(file, str) and re.fullmatch(rf"[^/\\\0]+\.{kind}", file)):
            raise FormatError(
                f"cannot load {index}: a shard must be a .{kind} file in the same folder, "
                f"not {file!r}"
            )
    return weight_map


def write_shards(
    index: Path,
    stored: Mapping[str, Tensor],
    ties: Mapping[str, str],
    metadata: Mapping[str, str],
    max_shard_bytes: int,
    filled: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> None:
    """No existing shard is written over, so replacing the index switches sets in one step.

    `filled` gives a shard's values when its turn comes, if `stored` has meta tensors for them.
    """
    groups = _grouped(stored, max_shard_bytes)
    total = sum(map(_size, stored.values()))
    with locked(index):
        old, paths = own_shards(index), _unused_paths(index, len(groups))
        weight_map = {name: path.name for path, group in zip(paths, groups) for name in group}
        try:
            for path, group in zip(paths, groups):
                tied_here = {name: first for name, first in ties.items() if first in group}
                write_safetensors(path, filled(group), tied_here, metadata, like=index)
            contents = {"metadata": {"total_size": total}, "weight_map": weight_map}
            write_text(index, json.dumps(contents, indent=2) + "\n")
        finally:
            # An interrupt may come just after the switch, so the index says which set is in use.
            for path in {*old, *paths} - own_shards(index):
                path.unlink(missing_ok=True)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.dtype.size_in_bytes


def _grouped(tensors: Mapping[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = []
    used = 0
    for name, tensor in tensors.items():
        if not groups or used + _size(tensor) > limit:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += _size(tensor)
    return groups


def _unused_paths(index: Path, count: int) -> list[Path]:
    stem, named = index.name.removesuffix(INDEX_SUFFIX), own_shards(index)
    for attempt in itertools.count():
        tag = f".{attempt}" if attempt else ""
        paths = [
            index.with_name(f"{stem}-{number:05}-of-{count:05}{tag}.safetensors")
            for number in range(1, count + 1)
        ]
        if not any(path in named or os.path.lexists(path) for path in paths):
            break
    return paths


def own_shards(index: Path) -> set[Path]:
    """The files that this index lists and that are named after it. Others may be shared."""
    stem = re.escape(index.name.removesuffix(INDEX_SUFFIX))
    with suppress(FileNotFoundError, FormatError):
        return {
            index.with_name(file)
            for file in read_weight_map(index).values()
            if re.fullmatch(rf"{stem}-\d+-of-\d+(\.\d+)?\.safetensors", file)
        }
    return set()
