"""What `torch.save` writes, read by PyTorch's weights-only loader and by no other unpickler."""

import importlib
import pickle
import pickletools
import re
import zipfile
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from gputensor.core.dtypes import Array, as_dtype
from gputensor.core.errors import DTypeError, Error
from gputensor.io.reader import Reader
from gputensor.io.safetensors_file import ShardedReader
from gputensor.tensors import Tensor
from gputensor.tensors.interop.foreign import locate
from gputensor.tensors.interop.importing import host_view

_OLDEST_TORCH = "2.6"  # before it, a file could make the weights-only loader run code
_ZIP_MAGIC = b"PK\3\4"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LEGACY_PICKLES = 5  # three headers, the state and the storages' keys; the values follow
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_PLAIN = (type(None), int, float, complex, str, bytes, bytearray)
_ONLY_DATA = "save only tensors, numbers and text, such as a model's state_dict()"


class TorchNeededError(Error, ImportError):
    """PyTorch is not installed, or is too old."""


@dataclass(frozen=True)
class _Slot:
    """Where a tensor goes in the state."""

    name: str


class TorchReader(Reader):
    """A tensor is named by its path in the state, such as `model/weight`."""

    def _open(self, resources: ExitStack) -> None:
        can_map = self._check_container()
        self._torch = self._import_torch()
        self._stored: dict[str, Any] = {}
        self._first_names: dict[object, str] = {}
        resources.callback(self._stored.clear)  # which unmaps the file
        try:
            # TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD affects only calls that leave weights_only out.
            state = self._torch.load(self.path, map_location="cpu", weights_only=True, mmap=can_map)
        except Exception as error:  # a damaged pickle can raise anything
            raise self._bad(_cause(error)) from None
        try:
            self._outline = _mapped(state, self._outlined, "", {})
        except RecursionError:
            raise self._bad("its state holds itself, or is nested too deeply") from None

    def rebuilt(self, tensors: Mapping[str, Tensor]) -> Any:
        """The saved state, with these tensors in it."""

        def filled(value: object, _path: str) -> object:
            return tensors[value.name] if isinstance(value, _Slot) else value

        return _mapped(self._outline, filled, "", {})

    def _array(self, name: str) -> Array:
        spec = self.specs[name]
        if 0 in spec.shape:
            return np.empty(spec.shape, spec.dtype._numpy)
        return host_view(locate("load", self._stored[name].detach().resolve_neg()))

    def _free(self, name: str) -> None:
        self._stored.pop(name, None)

    def _check_container(self) -> bool:
        """Whether the file can be mapped. One that is not PyTorch's is refused without torch."""
        with self.path.open("rb") as file:
            start = file.read(_TAR_MAGIC_AT + len(_TAR_MAGIC))
        if start.startswith(_ZIP_MAGIC):
            return self._check_archive()
        if _LEGACY_MAGIC in start:
            self._check_legacy()
            return False
        if start[_TAR_MAGIC_AT:] == _TAR_MAGIC:
            raise self._bad(
                "it is a tar archive, as the first versions of PyTorch wrote, and those cannot be "
                "read safely; get a newer copy of the weights"
            )
        raise self._bad("it is cut short, damaged or not from torch.save")

    def _check_legacy(self) -> None:
        """torch would take a name that is cut short for a forbidden one. This runs nothing."""
        with self.path.open("rb") as file:
            try:
                for _ in range(_LEGACY_PICKLES):
                    deque(pickletools.genops(file), maxlen=0)
            except (ValueError, MemoryError) as error:  # a damaged length may be huge
                raise self._bad(f"it is cut short or damaged ({error})") from None

    def _check_archive(self) -> bool:
        try:
            with zipfile.ZipFile(self.path) as archive:
                records = {m.filename.partition("/")[2]: m for m in archive.infolist()}
                # torch checks no CRC, and this record has the shapes. It can be told to write none.
                if "data.pkl" in records and records["data.pkl"].CRC:
                    archive.read(records["data.pkl"])
        except Exception as error:  # zipfile and its codecs have many errors for a damaged file
            raise self._bad(f"it is cut short or damaged ({error})") from None
        if "constants.pkl" in records:
            raise self._bad(
                "it is a TorchScript archive, which holds code; save the model's state_dict() "
                "with torch.save"
            )
        if "data.pkl" not in records:
            raise self._bad("it is a ZIP archive, but not from torch.save")
        # In a mapped file, torch would take compressed bytes for the values.
        return all(record.compress_type == zipfile.ZIP_STORED for record in records.values())

    def _import_torch(self) -> Any:
        try:
            torch = importlib.import_module("torch")
        except ImportError as error:
            raise TorchNeededError(
                f"reading {self.path} needs PyTorch ({error}); install it with: pip install torch"
            ) from None
        if torch.__version__ < _OLDEST_TORCH:  # it compares as a version, not as text
            raise TorchNeededError(
                f"cannot load {self.path}: a file can run code in the weights-only loader of "
                f"PyTorch {torch.__version__}; upgrade it: pip install 'torch>={_OLDEST_TORCH}'"
            )
        return torch

    def _outlined(self, value: Any, path: str) -> object:
        """What stands for a value that is no container."""
        torch = self._torch
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, torch.dtype | torch.device):
            return _text(value)
        name = path or self.path.stem
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise self._bad(f"{name!r} is of type {type(value).__name__}; {_ONLY_DATA}")
        while name in self.specs:  # as for the keys 1 and "1"
            name += "+"
        self._add_tensor(name, value)
        return _Slot(name)

    def _add_tensor(self, name: str, tensor: Any) -> None:
        if tensor.is_nested:
            raise self._bad(f"{name!r} is a nested tensor; save its unbind()")
        if tensor.layout != self._torch.strided:
            raise self._bad(f"{name!r} is a {_text(tensor.layout)} tensor; save its to_dense()")
        if tensor.is_quantized:
            raise self._bad(f"{name!r} is quantized ({_text(tensor.dtype)}); save its dequantize()")
        if tensor.is_meta:
            raise self._bad(f"{name!r} is a meta tensor, which has no values")
        try:
            dtype = as_dtype(_text(tensor.dtype))
        except DTypeError:
            raise self._unsupported(name, _text(tensor.dtype)) from None
        self._add(name, tensor.shape, dtype)
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, tensor.is_neg())
        # Empty tensors all have one address.
        first = self._first_names.setdefault(view if tensor.numel() else id(tensor), name)
        if first == name:
            self._stored[name] = tensor
        else:
            self.ties[name] = first


class TorchShardsReader(ShardedReader):
    _shard_reader = TorchReader


def _text(value: object) -> str:
    return str(value).removeprefix("torch.")


def _mapped(
    value: object, leaf: Callable[[Any, str], object], path: str, done: dict[int, object]
) -> Any:
    """A copy in plain containers, with `leaf(value, path)` for all else, keys included.

    `done` has the containers copied so far, since a pickle can refer to one any number of times.
    """
    if not isinstance(value, dict | list | tuple | set):
        return leaf(value, path)

    def inner(label: object, item: object) -> Any:
        return _mapped(item, leaf, f"{path}/{label}" if path else str(label), done)

    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {
                inner("key", key): inner(key if isinstance(key, str | int) else place, item)
                for place, (key, item) in enumerate(value.items())
            }
        else:
            plain = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
            done[id(value)] = plain([inner(place, item) for place, item in enumerate(value)])
    return done[id(value)]


def _cause(error: Exception) -> str:
    """Why the loader failed, without its advice to load the file unsafely."""
    is_refusal = isinstance(error, pickle.UnpicklingError)
    # torch wraps its unpickler's own error in that advice.
    text = str(error.__context__ or error) if is_refusal else str(error)
    if named := re.search(r"GLOBAL (\S+)", text):
        return (
            f"it needs {named[1]}, which PyTorch's weights-only loader refuses, since unpickling "
            f"it could run code; {_ONLY_DATA}"
        )
    detail = re.split(r"\.\s|\n", text)[0]
    if not detail or "weights_only" in detail:
        detail = type(error).__name__
    if is_refusal:
        return (
            f"PyTorch's weights-only loader refuses it ({detail}); unless it is cut short or "
            f"damaged, {_ONLY_DATA}, with the default pickle_protocol"
        )
    return f"PyTorch cannot read it, so it may be cut short or damaged ({detail})"
