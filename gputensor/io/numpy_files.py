"""NumPy's NPY and NPZ files."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import BytesIO
from math import prod
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from gputensor.core.dtypes import Array, as_dtype, bf16
from gputensor.core.errors import DTypeError, Error
from gputensor.io.atomic import replacing
from gputensor.io.reader import TIES_KEY, Reader
from gputensor.tensors import Tensor

_MOST_HEADER_BYTES = 10_000  # NumPy's own limit, which it applies only after reading them all
# How many times its size in the archive a member can be.
_GREATEST_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_TIE_COMMENT = f"{TIES_KEY}=".encode()
# zipfile raises RuntimeError for encryption and for unknown compression.
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class _NumpyReader(Reader):
    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except _DAMAGE as error:
            kind = self.path.suffix[1:].upper()
            raise self._bad(f"it is cut short, damaged or not {kind} ({error})") from None

    def _add_header(self, name: str, file: IO[bytes], size: int) -> None:
        """Check an array's header against its `size` in bytes, before anything is allocated."""
        old = npy.read_magic(file) == (1, 0)
        length = file.read(2 if old else 4)
        if (claimed := int.from_bytes(length, "little")) > _MOST_HEADER_BYTES:
            raise ValueError(f"a header claims {claimed:,} bytes")
        header = BytesIO(length + file.read(claimed))
        shape, _, stored = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(header)
        if stored.hasobject:
            raise self._bad(f"{name!r} holds pickled objects, which are never unpickled")
        try:
            dtype = as_dtype(stored)
        except DTypeError:
            raise self._unsupported(name, stored) from None
        self._add(name, shape, dtype)
        needed, present = prod(shape) * stored.itemsize, size - file.tell()
        if needed != present:
            raise self._bad(
                f"it is cut short or damaged: shape {shape} of {dtype} takes {needed:,} bytes, "
                f"and {name!r} has {present:,}"
            )


class NpyReader(_NumpyReader):
    """Its one tensor is named after the file."""

    def _open(self, resources: ExitStack) -> None:
        self._file = resources.enter_context(self.path.open("rb"))
        with self._parsing():
            self._add_header(self.path.stem, self._file, self.path.stat().st_size)

    def _array(self, name: str) -> Array:
        self._file.seek(0)
        with self._parsing():
            return npy.read_array(self._file, allow_pickle=False)


class NpzReader(_NumpyReader):
    def _open(self, resources: ExitStack) -> None:
        with self._parsing():
            self._archive = resources.enter_context(zipfile.ZipFile(self.path))
            self._members = {m.filename.removesuffix(".npy"): m for m in self._archive.infolist()}
            for name, member in self._members.items():
                if member.header_offset < 0:
                    raise zipfile.BadZipFile(f"{name!r} starts before the file does")
                ratio = _GREATEST_RATIOS.get(member.compress_type)
                if ratio and member.file_size > ratio * self.path.stat().st_size:
                    raise zipfile.BadZipFile(f"{name!r} claims more bytes than the file can hold")
                with self._archive.open(member) as file:
                    self._add_header(name, file, member.file_size)
                if member.comment.startswith(_TIE_COMMENT):
                    self._tie(name, member.comment.removeprefix(_TIE_COMMENT).decode())

    def _tie(self, name: str, first: str) -> None:
        """Both are stored in full, so a tie that an edit has broken is simply dropped."""
        earlier = first != name and first in self.specs and first not in self.ties
        if earlier and self._members[first].CRC == self._members[name].CRC:
            self.ties[name] = first

    def _array(self, name: str) -> Array:
        with self._parsing(), self._archive.open(self._members[name]) as file:
            return npy.read_array(file, allow_pickle=False)


def _refuse_bf16(what: str, tensor: Tensor) -> None:
    if tensor.dtype is bf16:
        raise DTypeError(
            f"save: {what} is bf16, which NumPy's files cannot hold; "
            "save to .safetensors, or use cast(gt.f32)"
        )


def _write_array(file: IO[bytes], array: Array) -> None:
    """NumPy's `write_array` can lose the end of the data on a full disk, and raise nothing."""
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view("u1").data)


def write_npy(path: Path, tensor: Tensor) -> None:
    _refuse_bf16("the tensor", tensor)
    with replacing(path) as temporary, temporary.open("wb") as file:
        _write_array(file, tensor.numpy())


def write_npz(path: Path, tensors: Mapping[str, Tensor], ties: Mapping[str, str]) -> None:
    """`numpy.savez` would need every array at once, and takes some names for its own arguments."""
    for name, tensor in tensors.items():
        _refuse_bf16(repr(name), tensor)
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, tensor in tensors.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            if name in ties:
                member.comment = _TIE_COMMENT + ties[name].encode()
            with archive.open(member, "w", force_zip64=True) as file:
                _write_array(file, tensor.numpy())
