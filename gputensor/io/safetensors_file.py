"""One safetensors file."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from gputensor.core.dtypes import ALL_DTYPES, Array
from gputensor.io.atomic import replacing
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
